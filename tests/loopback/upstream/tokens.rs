//! Bearer tokens: challenges, scopes, reuse and expiry.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use serde_json::{Value, json};
use testkit::{FakeRegistry, Image, KIB, Reply, basic, wait_until};

use crate::site::{APP, Site, hub, in_parallel, login_page, throttled};
use crate::yaml;

/// Makes the upstream send `refusal` to any request without a token.
fn challenge_with(site: &Site, refusal: Reply) {
    site.upstream
        .on("", move |request, reply| if request.token_scope().is_some() { reply } else { refusal.clone() });
}

#[test]
fn an_anonymous_token_is_fetched_once_for_each_scope() {
    let site = Site::start();
    let tokens = site.token_service();
    site.upstream.add_image("team/other", "v1", &site.image);
    for name in [APP, "team/other", APP, "team/other"] {
        hub(&site.gate, name).pull("v1", &site.image);
    }
    let requests = tokens.requests("GET service=fake.test");
    let scopes: Vec<_> = requests.iter().flat_map(|request| request.parameters("scope")).collect();
    assert_eq!(scopes, ["repository:team/app:pull", "repository:team/other:pull"]);
    assert_eq!(requests[0].header("authorization"), None);
}

#[test]
fn a_password_is_exchanged_for_a_token_by_get_and_basic() {
    let site = Site::with_login("robot", "hunter2");
    let tokens = site.token_service();
    tokens.require_login("robot", "hunter2");
    site.pull();
    assert_eq!((tokens.count("GET"), tokens.count("POST")), (1, 0));
}

#[test]
fn an_identity_token_is_exchanged_by_a_form_post_and_sent_nowhere_else() {
    for key in ["identity_token", "identitytoken"] {
        let site = Site::with_yaml(|upstream| {
            yaml::hub_at(&[upstream])
                + &yaml::config(&upstream.host(), &format!("auth: {{ {key}: 'refresh+me&' }}"))
        });
        let tokens = site.token_service();
        tokens.on("POST", |request, _| Reply::json(200, &json!({ "access_token": request.token() })));
        site.pull();

        let [exchange] = &tokens.requests("")[..] else { panic!("expected one exchange") };
        assert_eq!((exchange.method.as_str(), exchange.target.as_str()), ("POST", "/token"));
        assert_eq!(exchange.header("content-type"), Some("application/x-www-form-urlencoded"));
        let form = ["grant_type", "service", "refresh_token"].map(|name| exchange.parameter(name).unwrap());
        assert_eq!(form, ["refresh_token", "fake.test", "refresh+me&"]);
        assert!(!format!("{:?}", site.upstream.requests("")).contains("refresh"));
    }
}

#[test]
fn token_replies_are_read_in_all_their_forms() {
    let forms: [fn(String) -> Value; 6] = [
        |token| json!({ "token": token }),
        |token| json!({ "access_token": token, "expires_in": "300" }),
        |token| json!({ "token": token, "access_token": token, "expires_in": null }),
        |token| json!({ "token": "", "access_token": token, "expires_in": 300.5 }),
        |token| json!({ "token": token, "expires_in": 300, "issued_at": "2001-01-01T00:00:00Z" }),
        |token| json!({ "token": token, "expires_in": u64::MAX }),
    ];
    for form in forms {
        let site = Site::start();
        let tokens = site.token_service();
        tokens.on("", move |request, _| {
            Reply::with_content(200, "text/plain", form(request.token()).to_string())
        });
        site.pull();
        assert_eq!(tokens.count(""), 1, "{}", form("t".into()));
    }
}

#[test]
fn a_challenge_needs_only_a_realm_and_a_dollar_in_a_user_name_is_literal() {
    let (site, tokens) = (Site::with_login("$oauthtoken", "$HOME"), FakeRegistry::start());
    let challenge = format!(r#"Bearer realm="{}""#, tokens.url("/proxy_auth/token"));
    challenge_with(
        &site,
        Reply::with_content(401, "text/html", "<h1>401</h1>").header("Www-Authenticate", challenge),
    );
    site.pull();
    let request = &tokens.requests("")[0];
    assert_eq!(request.parameters("scope"), ["repository:team/app:pull"]);
    assert_eq!(request.parameter("service"), None);
    assert_eq!(request.header("authorization").unwrap(), basic("$oauthtoken", "$HOME"));
}

#[test]
fn bearer_challenges_are_understood_however_they_are_written() {
    let challenges = [
        (r#"Bearer realm="REALM",scope="repository:team/app:pull,push",service="s""#, "/token?"),
        (r#"Basic realm="r", Bearer realm="REALM?a=1,b=2",service="s""#, "/token?a=1,b=2&"),
        (r#"bearer Realm="REALM" , Service = "s""#, "/token?"),
        ("Bearer realm=REALM,service=s", "/token?"),
    ];
    for (challenge, start_of_target) in challenges {
        let (site, tokens) = (Site::with_login("robot", "hunter2"), FakeRegistry::start());
        challenge_with(&site, Reply::challenge(&challenge.replace("REALM", &tokens.url("/token"))));
        site.pull();
        let request = &tokens.requests("")[0];
        assert!(request.target.starts_with(start_of_target), "{request:?}");
        assert_eq!(request.parameters("service"), ["s"]);
        assert!(
            matches!(&request.parameters("scope")[..], [scope] if scope.starts_with("repository:team/app:pull"))
        );
    }
}

#[test]
fn the_scope_is_the_real_request_s_and_never_the_ping_s_placeholder() {
    for challenge_names_scope in [true, false] {
        let site =
            Site::with_yaml(|upstream| yaml::mirror("docker.io", &[upstream.url("/v2/docker-internal")]));
        site.upstream.add_image("docker-internal/rancher/x", "v1", &site.image);
        let tokens = FakeRegistry::start();
        let realm = format!(r#"Bearer realm="{}""#, tokens.url("/token"));
        site.upstream.on("", move |request, reply| match (request.token_scope(), request.repository()) {
            (Some(_), _) => reply,
            (None, None) => Reply::challenge(&format!(r#"{realm},scope="repository:user/image:pull""#)),
            (None, Some(name)) if challenge_names_scope => {
                Reply::challenge(&format!(r#"{realm},scope="repository:{name}:pull""#))
            }
            (None, Some(_)) => Reply::challenge(&realm),
        });
        tokens.on("", |request, reply| {
            if request.parameters("scope") == ["repository:docker-internal/rancher/x:pull"] {
                reply
            } else {
                Reply::error(403, "DENIED")
            }
        });
        hub(&site.gate, "rancher/x").pull("v1", &site.image);
    }
}

#[test]
fn fifty_cold_pulls_at_once_cost_one_token() {
    let site = Site::start();
    let tokens = site.token_service();
    tokens.on("", |request, reply| {
        std::thread::sleep(Duration::from_millis(200));
        if request.serial < 3 { reply } else { Reply::json(429, &json!({ "detail": "slow down" })) }
    });
    in_parallel(50, |number| {
        let (tag, image) = (format!("t{number}"), Image::small(&number.to_string()));
        site.upstream.add_image(APP, &tag, &image);
        site.app().pull(&tag, &image);
    });
    assert_eq!(tokens.count(""), 1);
}

#[test]
fn a_failing_token_service_is_never_reported_as_not_found() {
    let failures = [
        (throttled(60), 429),
        (Reply::json(429, &json!({ "detail": "slow down" })), 429),
        (Reply::status(500), 503),
        (Reply::hang_up(), 503),
        (login_page(), 502),
        (Reply::json(200, &json!({})), 502),
    ];
    for (failure, status) in failures {
        let site = Site::start().warmed();
        let tokens = site.token_service();
        tokens.answer("", failure);
        site.gate.repo(APP).manifest("v2").is_error(status);
        site.pull();
    }
}

#[test]
fn a_token_service_s_failure_is_not_remembered() {
    let site = Site::start();
    let tokens = site.token_service();
    tokens.stop();
    site.app().manifest("v1").is_error(503);
    tokens.resume();
    site.pull();
}

#[test]
fn tokens_that_stop_working_in_the_middle_of_a_pull_are_replaced() {
    let site = Site::serving(Image::seeded("six", &[8 * KIB; 6]), &[]);
    let tokens = site.token_service();
    let expired = format!(r#"Bearer realm="{}",error="invalid_token""#, tokens.url("/token"));
    let uses = Mutex::new(HashMap::<String, usize>::new());
    site.upstream.on("", move |request, reply| {
        let mut uses = uses.lock().unwrap();
        let used = uses.entry(request.header("authorization").unwrap().into()).or_default();
        *used += 1;
        if *used <= 2 { reply } else { Reply::challenge(&expired) }
    });
    site.pull_tag();
    in_parallel(6, |number| site.app().pull_blob(&site.image.layers[number]));
    site.pull();
}

#[test]
fn a_token_is_replaced_when_its_time_is_up() {
    let site = Site::start();
    let tokens = site.token_service();
    tokens.on("", |request, _| Reply::json(200, &json!({ "token": request.token(), "expires_in": 1 })));
    wait_until("a second token", || {
        site.pull_tag();
        tokens.count("") > 1
    });
}

#[test]
fn a_fresh_token_that_is_refused_ends_the_attempt() {
    for error in ["invalid_token", "insufficient_scope"] {
        let site = Site::start();
        let tokens = site.token_service();
        site.upstream.answer(
            "",
            Reply::challenge(&format!(r#"Bearer realm="{}",error="{error}""#, tokens.url("/token"))),
        );
        let denial = site.app().manifest("v1").has_error(403, "DENIED").mentions(&["401"]);
        assert_eq!(denial.headers.get("www-authenticate"), None);
        assert!(tokens.count("") <= 2 && site.upstream.count("") <= 3);
    }
}
