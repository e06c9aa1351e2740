//! Wrong and revoked passwords.

use testkit::{Reply, basic};

use super::support::*;
use crate::site::in_parallel;

#[test]
fn a_wrong_password_gets_a_final_refusal_and_reaches_the_registry_once() {
    for registry in SCHEMES.map(Registry::start) {
        let (gate, wrong) = (registry.gate(LONG_TTL), ("alice", "not-her-password"));
        registry.pull_as_alice(&gate);
        let repo = registry.repo_as(&gate, wrong, SECRET);
        in_parallel(4, |_| registry.read_everything(&repo).into_iter().map(is_final_refusal).count());
        is_final_refusal(repo.manifest("v1")).mentions(&["refused the login", SECRET, "401"]);
        assert_eq!(registry.times_shown(wrong), 1);
        assert!(gate.metric(r#"client_fallbacks_total cause="login_refused""#) > 0.0);
    }
}

#[test]
fn guesses_at_a_password_stop_after_five_and_do_not_shut_out_the_right_one() {
    for registry in SCHEMES.map(Registry::start) {
        let gate = registry.gate(NO_TTL);
        registry.pull_as_alice(&gate);
        let guess = |number| gate.client().authorized(basic("Alice", &format!("guess-{number}")));
        let mut statuses =
            in_parallel(12, |number| registry.repo(guess(number), SECRET).manifest("v1").status);
        statuses.sort();
        assert_eq!(statuses, [&[401; 5][..], &[429; 7]].concat());
        registry.repo_as(&gate, ALICE, SECRET).pull("v1", &registry.image);
    }
}

#[test]
fn a_tenant_that_is_refused_one_repository_still_gets_its_own() {
    for registry in SCHEMES.map(Registry::start) {
        let gate = registry.gate(LONG_TTL);
        for _ in 0..2 {
            is_final_refusal(registry.repo_as(&gate, BOB, SECRET).manifest("v1"));
            registry.repo_as(&gate, BOB, OTHER).pull("v1", &registry.other);
        }
    }
}

#[test]
fn a_revoked_password_stops_working_though_its_tokens_live_and_stays_out_in_an_outage() {
    for registry in SCHEMES.map(Registry::start) {
        let mut gate = registry.gate(NO_TTL);
        registry.accounts.allow(ALICE, OTHER);
        registry.pull_as_alice(&gate);
        registry.repo_as(&gate, ALICE, OTHER).pull("v1", &registry.other);
        let repo = registry.repo_as(&gate, ALICE, SECRET);
        registry.accounts.revoke(ALICE);
        let_verdicts_expire();
        is_final_refusal(repo.blob(&registry.image.layers[0]));

        registry.server.stop();
        gate.kill();
        gate.restart();
        registry.assert_gets_nothing(&registry.repo_as(&gate, ALICE, SECRET));
        registry.repo_as(&gate, ALICE, OTHER).blob(&registry.other.layers[0]).has_status(503);
    }
}

#[test]
fn a_refusal_during_a_tag_check_ends_access_before_the_ttl_does() {
    for flags in [&[][..], &["--strict-tags"]] {
        let (registry, carol) = (Registry::start(Scheme::Basic), ("carol", "carols-password"));
        let gate = registry.gate(&[LONG_TTL, flags].concat());
        registry.accounts.allow(carol, SECRET);
        registry.pull_as_alice(&gate);
        registry.repo_as(&gate, carol, SECRET).pull("v1", &registry.image);
        registry.accounts.revoke(ALICE);
        registry.assert_gets_nothing(&registry.repo_as(&gate, ALICE, SECRET));

        registry.server.stop();
        registry.repo_as(&gate, carol, SECRET).pull("v1", &registry.image);
    }
}

#[test]
fn one_quarantined_image_does_not_cost_a_tenant_the_repository() {
    let registry = Registry::start(Scheme::Token);
    let (gate, next) = (registry.gate(NO_TTL), testkit::Image::small("next"));
    registry.server.add_image(SECRET, "v2", &next);
    registry.pull_as_alice(&gate);
    let repo = registry.repo_as(&gate, ALICE, SECRET);
    registry.server.on("/manifests/v1", |_, reply| {
        if reply.status == 200 { Reply::error(403, "DENIED") } else { reply }
    });
    let_verdicts_expire();
    repo.pull("v2", &next);
}

#[test]
fn no_password_is_stored_or_logged() {
    let registry = Registry::start(Scheme::Basic);
    let (mut gate, wrong) = (registry.gate(&["--log-level", "debug"]), ("alice", "echoed-password"));
    registry.server.on("/v2/", move |request, reply| match request.header("authorization") {
        Some(login) if login == basic(wrong.0, wrong.1) => reply.body(format!("wrong: {login} {}", wrong.1)),
        _ => reply,
    });
    registry.pull_as_alice(&gate);
    let refusal =
        is_final_refusal(registry.repo_as(&gate, wrong, OTHER).get("tags/list")).mentions(&["wrong:"]);
    gate.stop();
    let files = testkit::disk::files_under(gate.data_dir()).into_iter().flat_map(std::fs::read);
    for bytes in files.chain([gate.log().into_bytes(), refusal.body]) {
        let text = String::from_utf8_lossy(&bytes);
        for (user, password) in [ALICE, wrong] {
            assert!(!text.contains(password) && !text.contains(&basic(user, password)[6..]), "{text}");
        }
    }
    let grants = std::fs::metadata(gate.data_dir().join("grants.json")).unwrap();
    assert_eq!(std::os::unix::fs::MetadataExt::mode(&grants) & 0o777, 0o600);
}

#[test]
fn a_login_page_or_an_empty_token_for_a_revoked_password_is_a_refusal() {
    let empty_token = Reply::json(200, &serde_json::json!({ "token": "" }));
    for (scheme, disguise) in [(Scheme::Basic, crate::site::login_page()), (Scheme::Token, empty_token)] {
        let registry = Registry::start(scheme);
        let gate = registry.gate(NO_TTL);
        registry.pull_as_alice(&gate);
        registry.accounts.revoke(ALICE);
        registry.server.on("", move |request, reply| {
            let has_login = request.method == "POST"
                || request.header("authorization").is_some_and(|login| login.starts_with("Basic"));
            if has_login && reply.status == 401 { disguise.clone() } else { reply }
        });
        let_verdicts_expire();
        is_final_refusal(registry.repo_as(&gate, ALICE, SECRET).blob(&registry.image.layers[0]));
    }
}

#[test]
fn guesses_that_meet_a_404_are_limited_too() {
    for registry in SCHEMES.map(Registry::start) {
        let gate = registry.gate(LONG_TTL);
        registry.pull_as_alice(&gate);
        registry.server.on("", |request, reply| {
            let has_login = request.method == "POST"
                || request.header("authorization").is_some_and(|login| login.starts_with("Basic"));
            if has_login && reply.status == 401 { Reply::error(404, "NAME_UNKNOWN") } else { reply }
        });
        let guess = |number| gate.client().authorized(basic("alice", &format!("guess-{number}")));
        let statuses: Vec<_> =
            (0..40).map(|it| registry.repo(guess(it), SECRET).manifest("v1").status).collect();
        assert!(statuses[..20] == [404; 20] && statuses.contains(&429), "{statuses:?}");
    }
}

#[test]
fn a_password_that_is_refused_at_a_new_repository_loses_the_old_ones_if_they_refuse_it_too() {
    for registry in SCHEMES.map(Registry::start) {
        let gate = registry.gate(LONG_TTL);
        registry.pull_as_alice(&gate);
        registry.accounts.revoke(ALICE);
        is_final_refusal(registry.repo_as(&gate, ALICE, OTHER).manifest("v1"));
        registry.server.stop();
        registry.repo_as(&gate, ALICE, SECRET).blob(&registry.image.layers[0]).has_status(503);
    }
}

#[test]
fn one_tenants_429_does_not_hold_up_another() {
    let registry = Registry::start(Scheme::Basic);
    let gate = registry.gate(NO_TTL);
    registry.pull_as_alice(&gate);
    registry.server.on("/v2/", |request, reply| match request.header("authorization") {
        Some(login) if login == basic(BOB.0, BOB.1) => crate::site::throttled(600),
        _ => reply,
    });
    registry.repo_as(&gate, BOB, SECRET).manifest("v1").has_status(429);
    let_verdicts_expire();
    registry.repo_as(&gate, ALICE, SECRET).pull("v1", &registry.image);
}
