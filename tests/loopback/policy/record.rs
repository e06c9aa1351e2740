//! The record of tags: what seeds it, what it outlives, and its bound.

use std::io::Write;

use testkit::{Image, KIB, Reply};

use super::support::{WAIT, move_tag, site_under, with_policy};
use crate::site::{APP, Site, hub};

const SMALL_CACHE: &[&str] = &["--cache-size", "2MiB"];

#[test]
fn tags_that_were_cached_before_there_was_a_policy_seed_it_and_are_not_new() {
    let mut site = Site::with_flags(SMALL_CACHE).warmed();
    move_tag(&site.upstream, "next");
    site.gate.restart_with(|it| with_policy(it, "images: [{match: docker.io, minAge: 72h, newTags: wait}]"));
    site.crowd_out(&site.image.manifest);
    site.pull();
}

#[test]
fn it_outlives_eviction_removal_and_a_crash() {
    let mut site = site_under(WAIT, SMALL_CACHE).warmed();
    site.gate.launch().run(&format!("rm {APP}:v1"));
    site.gate.kill();
    move_tag(&site.upstream, "next");
    site.gate.restart();
    site.pull();
}

#[test]
fn a_former_image_stays_in_the_cache_while_it_stands_in_though_the_registry_deletes_it() {
    let mut site =
        Site::launched(Image::seeded("app", &[300 * KIB]), |it, _| with_policy(it, WAIT).args(SMALL_CACHE))
            .warmed();
    move_tag(&site.upstream, "next");
    site.pull_tag();
    site.gate.wait_for_metric("policy_waiting_tags", 1);
    for blob in site.image.blobs().chain([&site.image.manifest]) {
        site.upstream.answer(blob, Reply::error(404, "UNKNOWN"));
    }
    for round in 0..2 {
        (0..3).for_each(|it| site.crowd_out(&site.cache_blob(&format!("{round} {it}"), KIB)));
        site.pull();
        site.gate.restart();
    }
}

#[test]
fn a_former_digest_that_cannot_be_had_is_no_reason_to_serve_the_new_one() {
    let site = site_under(WAIT, &[]).warmed();
    site.gate.launch().run(&format!("rm {APP}:v1"));
    site.upstream.answer(&site.image.manifest, Reply::error(404, "MANIFEST_UNKNOWN"));
    let next = move_tag(&site.upstream, "next");
    site.app().manifest("v1").has_status(403).mentions(&[&next.manifest.digest, "minAge"]);
    site.gate.wait_for_log(&["former manifest", &site.image.manifest.digest]);
}

#[test]
fn a_flood_of_new_tags_goes_unrecorded_and_drops_no_recorded_one() {
    let mut site = site_under("images: [{match: team/*, minAge: 72h}]", &["--policy-max-tags", "6"]).warmed();
    let pull_new = |repository: &str, number: usize| {
        site.upstream.add_image(repository, &format!("t{number}"), &site.image);
        hub(&site.gate, repository).pull_manifest(&format!("t{number}"), &site.image.manifest);
    };
    (0..10).for_each(|number| pull_new("no/rule", number));
    assert_eq!(site.gate.metric("policy_recorded_tags"), 3.0);
    (0..10).for_each(|number| pull_new(APP, number));
    assert_eq!(
        ["policy_recorded_tags", "policy_unrecorded_tags_total"].map(|it| site.gate.metric(it)),
        [6.0, 15.0]
    );
    move_tag(&site.upstream, "next");
    site.gate.restart();
    site.pull();
}

#[test]
fn at_the_bound_a_tag_that_must_wait_is_refused_however_often_it_is_asked_for() {
    let site =
        site_under("images: [{match: team/*, minAge: 72h, newTags: wait}]", &["--policy-max-tags", "2"]);
    for tag in ["a", "b", "c", "c", "c"] {
        site.upstream.add_image(APP, tag, &site.image);
        site.app().manifest(tag).has_status(403);
    }
}

#[test]
fn a_damaged_or_cut_line_costs_only_that_line() {
    let mut site = site_under(WAIT, &[]).warmed();
    site.gate.stop();
    let mut file =
        std::fs::File::options().append(true).open(site.gate.data_dir().join("policy-record")).unwrap();
    file.write_all(b"\xff\x00 noise\n{\"tag\":[\"docker.io/a/b:c\",[{\"dig").unwrap();
    site.gate.restart();
    site.gate.wait_for_log(&["damaged lines"]);
    site.upstream.add_image(APP, "later", &site.image);
    site.app().pull("later", &site.image);
    site.upstream.add_image(APP, "later", &move_tag(&site.upstream, "next"));
    site.gate.launch().run(&format!("rm {APP}:v1 {APP}:later"));
    site.gate.restart();
    site.pull();
    site.app().pull("later", &site.image);
}

/// The fixture is of a released format, and must never be edited.
#[test]
fn a_record_of_format_1_is_read() {
    let mut site = site_under(WAIT, &[]);
    site.gate.stop();
    let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/policy-record-v1/policy-record");
    std::fs::copy(fixture, site.gate.data_dir().join("policy-record")).unwrap();
    move_tag(&site.upstream, "unknown to the record");
    site.gate.restart();
    site.pull();
    assert!(!site.gate.log().contains("damaged"));
}

#[test]
fn what_was_served_while_the_policy_was_off_is_not_taken_back_and_commands_warn_of_that() {
    let mut site = site_under(WAIT, &[]).warmed();
    site.gate.stop();
    let without = site.gate.launch().env("PULLGATE_POLICY", "");
    testkit::assert_mentions(&without.remarks(&format!("warm {APP}:v1")), &["only if you pass --policy"]);
    let (next, mut gate) = (move_tag(&site.upstream, "next"), without.start());
    hub(&gate, APP).pull("v1", &next);
    gate.stop();
    site.gate.restart();
    site.app().pull("v1", &next);
}
