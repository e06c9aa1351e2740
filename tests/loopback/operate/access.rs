//! Who may pull and push, and what.

use testkit::{Client, Image, Response, TestCa, basic, wait_until};

use super::files::{user, with_users};
use crate::site::{APP, MINE, Site, pullgate};

fn guarded(flags: &[&str]) -> Site {
    Site::launched(Image::small("app"), |launch, _| with_users(launch).args(flags))
}

fn begin_push(client: &Client) -> Response {
    client.repo(MINE).call("POST", "blobs/uploads/").send()
}

/// The client, with the token that it gets for `scope`.
fn with_token(client: Client, scope: &str) -> Client {
    let reply = client.get(&format!("/v2/token?service=pullgate&scope={scope}")).has_status(200).json();
    client.authorized(format!("Bearer {}", reply["token"].as_str().unwrap()))
}

#[test]
fn with_htpasswd_every_registry_request_needs_a_login_even_for_cached_content() {
    let site = guarded(&[]);
    let member = site.gate.client().authorized(basic("ci", "letmein"));
    member.repo(APP).pull("v1", &site.image);
    member.repo(MINE).push("v1", &Image::small("mine")).has_status(201);
    site.upstream.forget_requests();

    let strangers = [basic("ci", "wrong"), basic("nobody", "letmein"), "Bearer x".into()];
    let strangers = strangers.map(|login| site.gate.client().authorized(login));
    for client in strangers.into_iter().chain([site.gate.client()]) {
        let app = client.repo(APP);
        let reads =
            [app.manifest("v1"), app.blob(site.layer()), app.get("tags/list"), client.get("/v2/_catalog")];
        let others = [client.get("/v2/"), begin_push(&client), client.repo(MINE).delete_manifest("v1")];
        for reply in reads.into_iter().chain(others) {
            reply.has_error(401, "UNAUTHORIZED").has_header("www-authenticate", r#"Basic realm="pullgate""#);
        }
    }
    assert_eq!(site.upstream.count(""), 0);
    for probe in ["/", "/healthz", "/readyz", "/ca.crt"] {
        site.gate.get(probe).has_status(200);
    }
}

#[test]
fn with_anonymous_pull_only_writes_need_a_login() {
    let site = guarded(&["--anonymous-pull"]);
    site.pull();
    let realm = format!(r#"Bearer realm="http://{}/v2/token""#, site.gate.addr());
    assert!(site.gate.get("/v2/").has_status(401).header("www-authenticate").starts_with(&realm));

    let scope = format!("repository:{MINE}:pull,push");
    let nobody = with_token(site.gate.client(), &scope);
    nobody.repo(APP).pull("v1", &site.image);
    begin_push(&nobody).is_error(401);
    site.gate
        .client()
        .authorized(basic("ci", "wrong"))
        .get(&format!("/v2/token?scope={scope}"))
        .is_error(401);

    let (member, mine) =
        (with_token(site.gate.client().authorized(basic("ci", "letmein")), &scope), Image::small("mine"));
    member.repo(MINE).push("v1", &mine).has_status(201);
    nobody.repo(MINE).delete_manifest("v1").is_error(401);
    site.gate.repo(MINE).pull("v1", &mine);
}

#[test]
fn a_client_certificate_from_the_named_ca_is_a_login() {
    let (clients, others) = (TestCa::generate(), TestCa::generate());
    let site = Site::with_flags(&["--client-ca", clients.cert_file().to_str().unwrap()]);
    let over_tls = || site.gate.client().tls("localhost", &site.gate.get("/ca.crt").body);
    let member = over_tls().presenting(&clients.issue(&["node.test"]));
    member.repo(APP).pull("v1", &site.image);
    begin_push(&member).has_status(202);

    for client in [over_tls(), site.gate.client()] {
        client.repo(APP).manifest("v1").is_error(403).mentions(&["client certificate"]);
        client.get("/healthz").has_status(200);
    }
    let impostor = over_tls().presenting(&others.issue(&["node.test"]));
    assert!(!impostor.repo(APP).manifest_call("GET", "v1").try_send().is_ok_and(|reply| reply.status == 200));
}

#[test]
fn wrong_passwords_do_not_hold_up_a_user_who_has_logged_in() {
    const GUESSERS: usize = 16;
    // No check against this hash ends before the test does.
    let slow = user("slow", "any").replace("$04$", "$17$");
    let site = Site::launched(Image::small("app"), |launch, _| {
        let users = launch.write("htpasswd", user("ci", "letmein") + &slow);
        launch.env("PULLGATE_HTPASSWD", users)
    });
    let member = site.gate.client().authorized(basic("ci", "letmein"));
    member.get("/v2/").has_status(200);
    let guess = |number| {
        site.gate.client().authorized(basic("slow", &format!("{number}"))).call("GET", "/v2/").begin()
    };
    let _waiting: Vec<_> = (0..GUESSERS).map(guess).collect();
    wait_until("the guesses to arrive", || site.gate.metric("connections") > GUESSERS as f64);
    member.repo(APP).pull("v1", &site.image);
    assert_eq!(site.gate.metric("login_failures_total"), 0.0, "the pull waited for a guess");
}

#[test]
fn a_denied_repository_is_refused_even_from_the_cache_and_offline() {
    let mut site = Site::start().warmed();
    let launch = site.gate.launch();
    for flags in [
        &["--deny", "docker.io/team/*"][..],
        &["--allow", "docker.io/library/*,quay.io"],
        &["--allow", "docker.io", "--deny", "docker.io/team/app"],
        &["--deny", "docker.io", "--offline"],
    ] {
        site.gate.restart_with(|_| launch.clone().args(flags));
        let by_digest = site.app().manifest(&site.image.manifest.digest);
        let by_path = site.gate.repo("index.docker.io/team/app").manifest("v1");
        for reply in [
            site.app().manifest("v1"),
            by_digest,
            by_path,
            site.app().blob(site.layer()),
            site.app().get("tags/list"),
        ] {
            reply.has_error(403, "DENIED");
        }
        site.gate.repo(APP).blob(site.layer()).is_error(403);
        site.gate.repo(MINE).mount(site.layer(), APP).has_status(if flags.contains(&"--offline") {
            405
        } else {
            202
        });
    }
    assert_eq!(site.upstream.count(""), 0);
    site.gate
        .restart_with(|_| launch.args(["--allow", "docker.io/team/*", "--deny", "docker.io/team/other"]));
    site.pull();
}

#[test]
fn a_denied_repository_is_refused_even_if_it_is_pinned() {
    let mut site = Site::start();
    site.gate.launch().run("pin team/app:v1");
    site.gate.restart_with(|launch| launch.args(["--deny", "docker.io/team"]));
    for reply in [site.app().manifest("v1"), site.app().blob(site.layer()), site.app().get("tags/list")] {
        reply.has_error(403, "DENIED");
    }
}

#[test]
fn a_browser_on_another_site_can_neither_read_nor_push() {
    let site = Site::with_flags(&["--alias", "ours.test"]).warmed();
    for header in [("origin", "https://other.test"), ("origin", "null"), ("sec-fetch-site", "cross-site")] {
        for call in [site.app().manifest_call("GET", "v1"), site.gate.repo(MINE).post_call(site.layer())] {
            let reply = call.header(header.0, header.1).send().is_error(403);
            assert_eq!(reply.headers.get("access-control-allow-origin"), None);
        }
    }
    // A site that points its own name at loopback is of the same origin, as far as the browser knows.
    let browse = |host, path| {
        site.gate.client().host(host).call("GET", path).header("user-agent", "Mozilla/5.0").send()
    };
    let manifest = "/v2/team/app/manifests/v1";
    browse("rebound.test:5000", manifest).is_error(403);
    assert!(!String::from_utf8_lossy(&browse("rebound.test:5000", "/").body).contains(APP));
    browse("ours.test:5000", manifest).has_status(200);
    browse("localhost:5000", manifest).has_status(200);
}

#[test]
fn logins_for_clients_end_the_warning_about_an_open_listener() {
    let mut site = Site::with_login("robot", "hunter2");
    for (flags, expected) in [(&[][..], false), (&["--anonymous-pull"], true)] {
        site.gate.restart_with(|launch| with_users(launch).listen([":0"]).args(flags));
        assert_eq!(site.gate.log().contains("open listener"), expected, "{flags:?}");
    }
}

#[test]
fn an_htpasswd_file_with_another_kind_of_hash_stops_the_start() {
    let launch = pullgate();
    let users = launch.write("htpasswd", user("ci", "letmein") + "old:$apr1$salt$hash\n");
    testkit::assert_mentions(&launch.env("PULLGATE_HTPASSWD", users).refusal(), &["htpasswd:2", "bcrypt"]);
}
