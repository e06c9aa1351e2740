//! What reverse proxies say of a request, and which clients count as browsers.

use testkit::{Call, Image, Response};

use crate::site::Site;

/// `lines` has a `name: value` for each header, separated by `|`.
fn send(call: Call, lines: &str) -> Response {
    let headers = lines.split('|').filter_map(|line| line.split_once(": "));
    headers.fold(call, |call, (name, value)| call.header(name.trim(), value.trim())).send()
}

#[test]
fn the_token_realm_is_the_url_that_the_client_used() {
    let site = Site::launched(Image::small("app"), |launch, _| {
        let users = launch.write("htpasswd", format!("ci:{}\n", bcrypt::hash("letmein", 4).unwrap()));
        launch.env("PULLGATE_HTPASSWD", users).arg("--anonymous-pull")
    });
    for (headers, origin) in [
        ("", "http://inner.test:5000"),
        ("x-forwarded-proto: HTTPS", "https://inner.test:5000"),
        ("x-forwarded-proto: https, http", "https://inner.test:5000"),
        ("x-forwarded-proto: http,https", "http://inner.test:5000"),
        ("x-forwarded-proto: https | x-forwarded-host: a.test, b.test:81", "https://a.test"),
        ("x-forwarded-host: a.test | x-forwarded-port: 8443,80", "http://a.test:8443"),
        ("x-forwarded-host: a.test:81 | x-forwarded-port: 8443", "http://a.test:81"),
        ("x-forwarded-host: inner.test | x-forwarded-port: 81", "http://inner.test:5000"),
        ("forwarded: for=192.0.2.1;Proto=https;host=a.test, proto=http;host=b.test", "https://a.test"),
        (r#"forwarded: for="_a,b;host=c\"";host="[::1]:8443"; proto="https""#, "https://[::1]:8443"),
        ("forwarded: host=a.test | x-forwarded-host: b.test | x-forwarded-proto: https", "https://a.test"),
        (r#"x-forwarded-host: a.test",service="x | x-forwarded-proto: ftp"#, "http://inner.test:5000"),
    ] {
        let reply = send(site.gate.client().host("inner.test:5000").call("GET", "/v2/"), headers);
        let challenge = format!(r#"Bearer realm="{origin}/v2/token",service="pullgate""#);
        assert_eq!(reply.header("www-authenticate"), challenge, "{headers}");
    }
}

#[test]
fn tools_that_send_a_language_are_not_browsers_and_a_script_cannot_pass_for_one() {
    let site = Site::with_flags(&["--alias", "ours.test"]);
    let homebrew = "user-agent: Homebrew/4.6.0 (Linux; x86_64) curl/8.5.0 | accept-language: en";
    let node =
        "user-agent: node | accept-language: * | accept-encoding: gzip, deflate | connection: keep-alive";
    for (headers, status) in [
        (homebrew.into(), 200),
        (format!("{homebrew} | range: bytes=0-"), 200),
        (format!("{node} | sec-fetch-mode: cors"), 200),
        // What a browser adds to the headers that a script has set.
        (node.into(), 403),
        (format!("{node} | sec-fetch-mode: cors | sec-fetch-site: same-origin"), 403),
        (format!("{homebrew} | accept-encoding: gzip, deflate"), 403),
        (format!("{homebrew} | accept-encoding: identity | range: bytes=0-"), 403),
        (format!("{homebrew} | connection: Keep-Alive"), 403),
        (format!("{homebrew} | origin: http://other.test:5000"), 403),
        (format!("{node} | x-forwarded-host: ours.test | forwarded: host=localhost"), 403),
    ] {
        let call = site.gate.client().host("other.test:5000").call("GET", "/v2/team/app/manifests/v1");
        assert_eq!(send(call, &headers).status, status, "{headers}");
    }
}

#[test]
fn behind_a_proxy_a_page_s_origin_may_be_the_forwarded_host_if_that_is_ours() {
    let site = Site::with_flags(&["--alias", "ours.test"]);
    for (host, status) in [("ours.test", 200), ("other.test", 403)] {
        let headers = format!("origin: https://{host} | x-forwarded-host: {host}");
        send(site.app().manifest_call("GET", "v1"), &headers).has_status(status);
    }
}
