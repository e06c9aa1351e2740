//! `minAge`, `newTags`, `frozenTags`, `approve` and `mode`.

use testkit::{Image, Index, Reply, wait_until};

use super::support::{SHORT_WAIT, WAIT, listing, move_tag, set_policy, site_under};
use crate::site::{APP, Site, hub, in_parallel};

#[test]
fn a_tag_that_moves_keeps_its_former_digest_until_the_new_one_is_approved() {
    let site = site_under(WAIT, &[]).warmed();
    let next = move_tag(&site.upstream, "next");
    in_parallel(4, |_| site.pull());
    site.app().head_manifest("v1").describes(&site.image.manifest);
    site.gate.repo(APP).pull("v1", &site.image);
    site.gate.wait_for_log(&["WARN", "status=200", "policy=", &next.manifest.digest, "under minAge until"]);
    site.app().pull(&next.manifest.digest, &next);
    site.pull_tag();

    set_policy(&site.gate, &(listing("approve", &next.manifest.digest) + WAIT));
    site.app().pull("v1", &next);
    set_policy(&site.gate, WAIT);
    site.app().pull("v1", &next);
    move_tag(&site.upstream, "third");
    site.app().pull("v1", &next);
}

#[test]
fn the_new_digest_is_served_once_the_tag_has_stayed_there() {
    let site = site_under(SHORT_WAIT, &[]).warmed();
    let next = move_tag(&site.upstream, "next");
    site.pull_tag();
    wait_until("the new digest", || site.app().manifest("v1").body == next.manifest.bytes);
}

#[test]
fn a_digest_that_the_registry_has_withdrawn_never_comes_of_age() {
    for reply in [Reply::error(404, "MANIFEST_UNKNOWN"), Reply::error(503, "UNAVAILABLE")] {
        let site = site_under("images: [{match: docker.io, minAge: 2s}]", &[]).warmed();
        move_tag(&site.upstream, "bad");
        site.pull_tag();
        site.upstream.answer("/manifests/", reply);
        site.gate.wait_for_metric(r#"policy_waiting_tags reason="unconfirmed""#, 1);
        site.pull();
    }
}

#[test]
fn the_former_digest_is_served_within_the_tag_ttl_in_an_outage_and_offline() {
    let mut site = site_under(WAIT, &[]).warmed();
    move_tag(&site.upstream, "next");
    site.gate.restart_with(|launch| launch.args(["--tag-ttl", "1h"]));
    site.pull_tag();
    site.pull_tag().has_cache_status("hit");
    site.upstream.stop();
    site.gate.restart();
    site.pull();
    site.gate.restart_with(|launch| launch.arg("--offline"));
    site.pull();
}

#[test]
fn a_frozen_tag_stays_whatever_its_age_and_other_tags_move() {
    let policy = "images: [{match: team/*, frozenTags: ['v*']}]\n";
    let site = site_under(policy, &[]).warmed();
    site.upstream.add_image(APP, "latest", &site.image);
    site.app().pull("latest", &site.image);
    let next = move_tag(&site.upstream, "next");
    site.upstream.add_image(APP, "latest", &next);
    site.app().pull("latest", &next);
    site.pull();
    set_policy(&site.gate, &(listing("approve", &next.manifest.digest) + policy));
    site.app().pull("v1", &next);
}

#[test]
fn only_the_first_rule_that_matches_applies() {
    let site = site_under("images: [{match: team/app}, {match: docker.io, minAge: 72h}]", &[]).warmed();
    let (other, next) = (hub(&site.gate, "team/other"), move_tag(&site.upstream, "next"));
    site.app().pull("v1", &next);
    for image in [&site.image, &next] {
        site.upstream.add_image("team/other", "v1", image);
        other.pull("v1", &site.image);
    }
}

#[test]
fn under_new_tags_wait_a_tag_that_was_never_seen_is_refused_until_it_is_old_enough() {
    let mut site = site_under("images: [{match: docker.io, minAge: 72h, newTags: wait}]", &[]);
    in_parallel(8, |_| site.app().manifest("v1").has_error(403, "DENIED").mentions(&["under minAge until"]));
    site.app().head_manifest("v1").has_status(403);
    site.gate.restart();
    site.app().manifest("v1").has_status(403);
    set_policy(&site.gate, "images: [{match: docker.io, minAge: 1s, newTags: wait}]");
    wait_until("the tag", || site.app().manifest("v1").status == 200);
}

#[test]
fn mode_warn_serves_the_new_digest_and_shows_what_enforce_would_do() {
    let site = site_under("images: [{match: docker.io, minAge: 72h, mode: warn}]", &[]).warmed();
    let next = move_tag(&site.upstream, "next");
    (0..2).for_each(|_| drop(site.app().pull_manifest("v1", &next.manifest)));
    site.gate.wait_for_log(&["WARN", "mode: warn", &next.manifest.digest]);
    assert_eq!(site.gate.metric(r#"policy_decisions_total action="warned" reason="min_age""#), 2.0);
    assert_eq!(site.gate.metric(r#"policy_waiting_tags mode="warn""#), 1.0);
    set_policy(&site.gate, WAIT);
    site.pull();
}

#[test]
fn a_former_index_is_served_with_its_platforms() {
    let site = site_under(WAIT, &[]);
    let [first, next] = ["first", "next"].map(|seed| Index::seeded(seed, &["amd64", "arm64"]));
    for index in [&first, &next] {
        site.upstream.add_index(APP, "v1", index);
        site.app().pull_index("v1", &first);
    }
}

fn signature(seed: &str) -> Image {
    let layer = testkit::Blob::new("application/vnd.dev.cosign.simplesigning.v1+json", seed.to_owned());
    Image::of_layers(seed, vec![layer])
}

#[test]
fn signatures_do_not_wait_and_are_known_by_their_layers_alone() {
    let site = site_under("images: [{match: docker.io, minAge: 72h, newTags: wait, frozenTags: '*'}]", &[]);
    let tag = site.image.manifest.digest.replace(':', "-") + ".sig";
    for (tag, image) in [
        (&*tag, signature("one")),
        (&tag, signature("two")),
        ("any", signature("one")),
        ("any", signature("two")),
    ] {
        site.upstream.add_image(APP, tag, &image);
        site.app().pull(tag, &image);
    }
    site.upstream.add_image(APP, &tag, &site.image);
    site.app().manifest(&tag).has_status(403);
}

#[test]
fn a_signature_that_takes_an_images_tag_waits_like_any_other_digest() {
    let site = site_under(WAIT, &[]).warmed();
    site.upstream.add_image(APP, "v1", &signature("in its place"));
    site.pull();
    site.pull();
}

#[test]
fn a_broken_file_keeps_the_old_policy_and_is_reported_and_stops_a_start() {
    let mut site = site_under(WAIT, &[]).warmed();
    site.gate.launch().write("policy.yaml", "images:\n  - match: docker.io\n    minAg: 72h\n");
    let words = ["policy.yaml:3", "did you mean minAge?"];
    site.gate.wait_for_log(&words);
    assert_eq!(site.gate.metric(r#"configuration_ok configuration="policy""#), 0.0);
    site.gate.get("/").mentions(&words);
    move_tag(&site.upstream, "next");
    site.pull();
    site.gate.stop();
    testkit::assert_mentions(&site.gate.launch().refusal(), &words);
}

#[test]
fn without_a_file_nothing_is_recorded_or_measured() {
    let site = Site::start().warmed();
    let next = move_tag(&site.upstream, "next");
    site.app().pull("v1", &next);
    assert!(!site.gate.data_dir().join("policy-record").exists());
    assert!(site.gate.samples().iter().all(|(series, _)| !series.starts_with("policy_")));
}
