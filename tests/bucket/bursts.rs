//! Many pushes at once, and servers that limit how often a key is written.

use serde_json::Value;
use testkit::{Blob, Image, Pullgate, assert_mentions, wait_until};

use crate::site::{MINE, NEVER_GIVE_UP, in_parallel, let_background_work_run};
use crate::support::{Fault, Fleet, RateLimit, Relay};

fn blob(number: usize) -> Blob {
    Blob::seeded(&format!("burst {number}"), 100)
}

fn journal_entries(fleet: &Fleet) -> usize {
    let sealed = String::from_utf8(fleet.bucket.read("journal").unwrap().into()).unwrap();
    let journal: Value = serde_json::from_str(sealed.split_once('\n').unwrap().1).unwrap();
    journal["entries"].as_array().unwrap().len()
}

#[test]
fn pushes_that_wait_share_a_write_even_if_the_first_is_cancelled() {
    const PUSHES: usize = 30;
    let fleet = Fleet::new();
    let (gate, relay) = fleet.relayed(NEVER_GIVE_UP);
    let mine = gate.repo(MINE);
    mine.upload(&blob(0)).has_status(201);
    let before = journal_entries(&fleet);

    let held = relay.hold("\r\nif-match:");
    let cancelled = mine.post_call(&blob(1)).begin();
    relay.wait_for_strike();
    let waiting: Vec<_> = (2..PUSHES).map(|number| mine.post_call(&blob(number)).begin()).collect();
    wait_until("the uploads", || (2..PUSHES).all(|number| gate.cached_file(&blob(number)).exists()));
    drop(cancelled);
    let_background_work_run();
    held.open();

    waiting.into_iter().for_each(|mut push| _ = push.response().has_status(201));
    let writes = journal_entries(&fleet) - before;
    assert!(writes < PUSHES / 3, "{writes} writes");
    let other = fleet.replica();
    (2..PUSHES).for_each(|number| _ = other.repo(MINE).pull_blob(&blob(number)));
}

/// On a new bucket, so that the format, the secrets and the test of conditions are limited too.
fn burst_under_a_rate_limit(replicas: usize, status: u16) {
    const IMAGES: usize = 24;
    let fleet = Fleet::new();
    let (relay, limit) = (Relay::to(fleet.bucket.server), RateLimit::new(status));
    relay.set(Fault::Throttle(limit.clone()));
    let launches: Vec<_> = (0..replicas).map(|_| relay.attach(fleet.launch())).collect();
    let gates: Vec<Pullgate> = launches.into_iter().map(|launch| launch.start()).collect();
    let image = |number| Image::seeded(&format!("burst {number}"), &[100]);
    in_parallel(IMAGES, |number| {
        let (mine, image) = (gates[number % replicas].repo(MINE), image(number));
        // As Docker uploads, and as containerd does.
        let location = mine.start_upload();
        let patch = gates[(number + 1) % replicas].client().call("PATCH", &location);
        patch.body(image.config.bytes.clone()).send().has_status(202);
        mine.closing_call(&location, &image.config).body("").send().has_status(201);
        mine.upload(&image.layers[0]).has_status(201);
        mine.put_manifest(&format!("v{number}"), &image.manifest).has_status(201);
    });

    assert!(limit.refusals("/journal") > 0, "the limit was never reached");
    let writes = journal_entries(&fleet);
    assert!(writes < IMAGES * 3 / 2, "{writes} writes for {} changes", IMAGES * 3);
    // One for the second write of each key, and one for its deletion.
    assert!(limit.refusals("/probe-") <= replicas * 3 * 2);
    assert_eq!(fleet.bucket.list("probe-"), []);
    let newcomer = fleet.replica();
    (0..IMAGES).for_each(|number| newcomer.repo(MINE).pull(&format!("v{number}"), &image(number)));
}

#[test]
fn a_burst_is_accepted_where_a_key_takes_one_write_a_second() {
    burst_under_a_rate_limit(1, 429);
}

#[test]
fn a_burst_on_two_replicas_is_accepted_where_a_key_takes_one_write_a_second() {
    burst_under_a_rate_limit(2, 429);
}

#[test]
fn slow_down_counts_as_a_rate_limit() {
    burst_under_a_rate_limit(2, 503);
}

#[test]
fn doctor_passes_a_server_that_takes_one_write_a_second_to_a_key() {
    let fleet = Fleet::new();
    let relay = Relay::to(fleet.bucket.server);
    relay.set(Fault::Throttle(RateLimit::new(429)));
    let output = relay.attach(fleet.launch()).cli("doctor --offline --node-root .").output().unwrap();
    assert_mentions(&String::from_utf8_lossy(&output.stdout), &["are enforced"]);
    assert_eq!(fleet.bucket.list(""), []);
}

#[test]
fn the_request_that_closes_an_upload_does_not_rewrite_its_session() {
    let fleet = Fleet::new();
    let (gate, relay) = fleet.relayed(&[]);
    let location = gate.repo(MINE).start_upload();
    // Only a session has this field.
    let _held = relay.hold(r#""pieces":"#);
    gate.repo(MINE).closing_call(&location, &blob(0)).body(blob(0).bytes).send().has_status(201);
    assert!(!relay.has_struck());
    fleet.replica().repo(MINE).pull_blob(&blob(0));
}
