//! Who gets a private image while its registry cannot say.

use std::time::Duration;

use testkit::{Reply, wait_until};

use super::support::*;
use crate::site::throttled;

#[test]
fn a_login_that_has_worked_goes_on_working_and_no_other_does_even_after_a_restart() {
    let faults: [fn(&Registry); 3] = [
        |registry| registry.server.stop(),
        |registry| registry.server.answer("", Reply::status(503)),
        |registry| registry.server.answer("/token", Reply::status(500)),
    ];
    for fault in faults {
        let (registry, carol) = (Registry::start(Scheme::Token), ("carol", "carols-password"));
        let mut gate = registry.gate(NO_TTL);
        registry.accounts.allow(carol, SECRET);
        registry.pull_as_alice(&gate);
        registry.repo_as(&gate, BOB, OTHER).pull("v1", &registry.other);
        fault(&registry);
        gate.kill();
        gate.restart();

        registry.read_everything(&registry.repo(gate.client(), SECRET)).into_iter().for_each(is_challenge);
        let alice = registry.repo_as(&gate, ALICE, SECRET);
        alice.pull("v1", &registry.image);
        alice.get("tags/list").has_status(200).mentions(&["v1"]);
        for login in [BOB, carol, ("alice", "wrong")] {
            let repo = registry.repo_as(&gate, login, SECRET);
            repo.manifest("v1").has_status(503).mentions(&["cannot be checked", "has not worked here"]);
            repo.blob(&registry.image.layers[0]).has_status(503);
        }
    }
}

#[test]
fn a_silent_registry_is_not_waited_for() {
    let registry = Registry::start(Scheme::Token);
    let gate = registry.gate(&[NO_TTL, crate::site::NEVER_GIVE_UP].concat());
    registry.pull_as_alice(&gate);
    registry.server.fall_silent();
    let_verdicts_expire();
    registry.pull_as_alice(&gate);
}

#[test]
fn an_offline_server_challenges_and_goes_by_what_it_has_seen() {
    let registry = Registry::start(Scheme::Basic);
    let mut gate = registry.gate(NO_TTL);
    registry.pull_as_alice(&gate);
    gate.restart_with(|launch| launch.arg("--offline"));
    registry.server.forget_requests();
    registry.read_everything(&registry.repo(gate.client(), SECRET)).into_iter().for_each(is_challenge);
    registry.pull_as_alice(&gate);
    [None, Some(BOB)]
        .into_iter()
        .for_each(|login| registry.assert_gets_nothing(&registry.repo_as(&gate, login, SECRET)));
    assert_eq!(registry.server.count(""), 0);
}

#[test]
fn a_429_is_no_outage() {
    let registry = Registry::start(Scheme::Basic);
    let gate = registry.gate(NO_TTL);
    registry.pull_as_alice(&gate);
    registry.server.answer("", throttled(60));
    let_verdicts_expire();
    registry.repo_as(&gate, ALICE, SECRET).blob(&registry.image.layers[0]).has_status(429);
}

#[test]
fn a_client_cannot_make_an_outage_by_asking_for_something_that_fails() {
    let registry = Registry::start(Scheme::Basic);
    let gate = registry.gate(NO_TTL);
    registry.pull_as_alice(&gate);
    // As from a registry that hides what a user may no longer read.
    registry.server.answer("/manifests/", Reply::error(404, "NAME_UNKNOWN"));
    registry.server.answer("/blobs/", Reply::status(500));
    let_verdicts_expire();
    registry.repo_as(&gate, ALICE, SECRET).blob(&registry.image.layers[0]).has_status(404);
}

#[test]
fn the_grace_ends() {
    let registry = Registry::start(Scheme::Basic);
    let gate = registry.gate(&["--access-ttl", "1ms", "--access-grace", "2s"]);
    registry.pull_as_alice(&gate);
    registry.server.stop();
    let alice = registry.repo_as(&gate, ALICE, SECRET);
    wait_until("the grace to end", || {
        std::thread::sleep(Duration::from_millis(100));
        alice.blob(&registry.image.layers[0]).status == 503
    });
}
