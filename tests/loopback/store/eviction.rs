//! The cap on the cache, measured on disk.

use testkit::{Blob, KIB, MIB, wait_until};

use crate::site::{APP, NEVER_GIVE_UP, Site, hub, in_parallel, pullgate};

#[track_caller]
fn assert_within(site: &Site, cap: usize) {
    let usage = site.gate.cache_usage();
    assert!(usage <= cap, "{usage} bytes are on disk");
}

#[test]
fn the_cap_holds_with_default_settings_across_a_restart_and_is_put_to_use() {
    let mut site = Site::with_flags(&["--cache-size", "10MiB"]);
    for number in 0..30 {
        site.cache_blob(&number.to_string(), MIB);
        assert_within(&site, 10 * MIB);
        if number == 14 {
            site.gate.restart();
        }
    }
    assert!(site.gate.cache_usage() >= 7 * MIB);
}

#[test]
fn sizes_are_understood_as_people_type_them() {
    for size in ["20GiB", "20G", "20Gi", "20 GB", "1.5gib", "1048576"] {
        pullgate().args(["--cache-size", size]).start();
    }
}

#[test]
fn small_blobs_and_tags_count_towards_the_cap() {
    let site = Site::with_flags(&["--cache-size", "256KiB"]);
    for number in 0..60 {
        let (tag, image) = (format!("t{number}"), testkit::Image::seeded(&number.to_string(), &[10]));
        site.upstream.add_image(APP, &tag, &image);
        site.upstream.add_manifest(APP, &format!("alias{number}"), &site.image.manifest);
        site.app().pull(&tag, &image);
        site.app().pull_manifest(&format!("alias{number}"), &site.image.manifest);
    }
    let mut site = site;
    site.gate.kill();
    assert_within(&site, 256 * KIB);
}

#[test]
fn unfinished_downloads_count_towards_the_cap_and_all_still_stream() {
    let site = Site::with_flags(&[NEVER_GIVE_UP, &["--cache-size", "10MiB"]].concat());
    let blobs: Vec<_> = (0..6).map(|number| site.add_blob(&number.to_string(), 4 * MIB)).collect();
    let rest = site.upstream.hold("/blobs/", 4 * MIB - 1);
    let downloads =
        in_parallel(6, |number| site.app().blob_call("GET", &blobs[number]).open().read_to(3 * MIB));
    assert_within(&site, 10 * MIB);
    rest.open();
    for (download, blob) in downloads.into_iter().zip(&blobs) {
        download.finish().delivers(blob);
    }
}

/// Fills the cache with four blobs, reads the oldest again, and returns them, least recently used first.
fn four_blobs_used_out_of_order(site: &Site) -> [Blob; 4] {
    let [a, b, c, d] = ["a", "b", "c", "d"].map(|seed| {
        // Recency is not kept to the microsecond.
        std::thread::sleep(std::time::Duration::from_millis(20));
        site.cache_blob(seed, MIB)
    });
    std::thread::sleep(std::time::Duration::from_millis(20));
    site.app().pull_blob(&a);
    [b, c, d, a]
}

#[track_caller]
fn assert_evicted_in_order(site: &Site, blobs: &[Blob; 4]) {
    for gone in 1..blobs.len() {
        site.cache_blob(&format!("newcomer {gone}"), MIB);
        let held = blobs.each_ref().map(|blob| site.gate.has_cached(blob));
        assert_eq!(held, std::array::from_fn(|position| position >= gone));
    }
}

const ROOM_FOR_FOUR: &[&str] = &["--cache-size", "4900KiB"];

#[test]
fn the_least_recently_used_goes_first() {
    let site = Site::with_flags(ROOM_FOR_FOUR);
    assert_evicted_in_order(&site, &four_blobs_used_out_of_order(&site));
}

#[test]
fn recency_survives_a_restart() {
    let mut site = Site::with_flags(ROOM_FOR_FOUR);
    let blobs = four_blobs_used_out_of_order(&site);
    site.gate.stop();
    site.gate.restart();
    assert_evicted_in_order(&site, &blobs);
}

#[test]
fn recency_reaches_the_disk_while_serving_and_so_survives_a_kill() {
    let mut site = Site::with_flags(ROOM_FOR_FOUR);
    let blobs = four_blobs_used_out_of_order(&site);
    let used = |blob| site.gate.record_file(blob).metadata().unwrap().modified().unwrap();
    wait_until("recency to be written", || used(&blobs[3]) > used(&blobs[2]));
    site.gate.restart();
    assert_evicted_in_order(&site, &blobs);
}

#[test]
fn a_smaller_cap_is_met_after_a_restart() {
    let mut site = Site::start();
    let blobs = four_blobs_used_out_of_order(&site);
    site.gate.stop();
    site.gate.restart_with(|launch| launch.args(["--cache-size", "1500KiB"]));
    wait_until("the cache to shrink", || site.gate.cache_usage() <= 1500 * KIB);
    assert!(site.gate.has_cached(&blobs[3]));
}

#[test]
fn nothing_goes_by_age_alone() {
    let mut site = Site::start().warmed();
    site.gate.stop();
    for file in site.gate.files("cache") {
        std::fs::File::open(file).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    }
    site.upstream.stop();
    site.gate.restart();
    site.pull();
}

#[test]
fn a_blob_that_is_being_read_is_spared_and_refetched_once_after_it_does_go() {
    let site = Site::with_layer(32 * MIB, &["--cache-size", "34MiB"]).warmed();
    site.upstream.add_blob("team/other", site.layer());
    let other = hub(&site.gate, "team/other");
    let slow_read = other.blob_call("GET", site.layer()).open().read_to(KIB);
    site.crowd_out(&site.cache_blob("used later", MIB));
    assert!(site.gate.has_cached(site.layer()));
    slow_read.finish().delivers(site.layer());

    site.crowd_out(site.layer());
    other.pull_blob(site.layer());
    site.pull_layer();
    assert_eq!(site.upstream.count(site.layer()), 1);
}

#[test]
fn a_layer_larger_than_the_cache_streams_verified_and_evicts_nothing() {
    let site = Site::with_flags(&["--cache-size", "1MiB"]).warmed();
    let large = site.add_blob("large", 8 * MIB);
    site.upstream.once(&large, |_, reply| reply.cut_at(3 * MIB));
    in_parallel(3, |_| site.app().pull_blob(&large));
    site.app()
        .blob_call("GET", &large)
        .header("range", "bytes=5000000-5000099")
        .send()
        .delivers_range(&large, 5_000_000..5_000_100);
    assert_within(&site, MIB);

    site.upstream.on(&large, |_, reply| reply.corrupt());
    assert!(!site.app().blob(&large).is_clean_success());
    site.upstream.stop();
    site.pull();
}

#[test]
fn a_layer_of_unknown_length_that_outgrows_the_cache_still_streams() {
    let site = Site::with_layer(8 * MIB, &[NEVER_GIVE_UP, &["--cache-size", "2MiB"]].concat());
    site.upstream.on(site.layer(), |_, reply| reply.chunked());
    site.pull_layer();
    assert_within(&site, 2 * MIB);
}

#[test]
fn with_no_cache_at_all_or_no_free_space_images_still_pull() {
    for flags in [["--cache-size", "0"], ["--min-free", "1000TiB"]] {
        let site = Site::with_flags(&flags);
        site.pull();
        site.pull();
        assert_within(&site, 0);
    }
}

#[test]
fn a_layer_of_unknown_length_evicts_nothing_unless_it_fits() {
    let mut site = Site::with_flags(ROOM_FOR_FOUR);
    let blobs = four_blobs_used_out_of_order(&site);
    let held = |site: &Site| blobs.each_ref().map(|blob| site.gate.has_cached(blob));
    site.upstream.on("/blobs/", |_, reply| reply.chunked());
    site.app().pull_blob(&site.add_blob("too large", 12 * MIB));
    assert_eq!(held(&site), [true; 4]);

    let fitting = site.cache_blob("fits", 2 * MIB);
    assert_eq!(held(&site), [false, false, true, true]);
    assert_within(&site, 4900 * KIB);
    wait_until("the staging area to empty", || site.gate.files("staging").is_empty());
    site.upstream.stop();
    site.gate.restart();
    site.app().pull_blob(&fitting);
}

#[test]
fn a_layer_of_unknown_length_that_breaks_off_or_is_wrong_evicts_nothing() {
    let site = Site::with_flags(ROOM_FOR_FOUR);
    let blobs = four_blobs_used_out_of_order(&site);
    let (wrong, cut) = (site.add_blob("wrong", 2 * MIB), site.add_blob("cut", 3 * MIB));
    site.upstream.on(&wrong, |_, reply| reply.chunked().corrupt());
    site.upstream.on(&cut, |request, reply| match request.header("range") {
        None => reply.chunked().cut_at(2 * MIB),
        Some(_) => testkit::Reply::error(404, "BLOB_UNKNOWN"),
    });
    assert!(![wrong, cut].iter().any(|blob| site.app().blob(blob).is_clean_success()));
    assert!(blobs.iter().all(|blob| site.gate.has_cached(blob)));
    wait_until("the staging area to empty", || site.gate.files("staging").is_empty());
}

#[test]
fn a_layer_that_a_smaller_cap_cannot_hold_goes_before_older_ones() {
    let mut site = Site::start().warmed();
    let large = site.cache_blob("large", 2 * MIB);
    site.gate.stop();
    site.upstream.stop();
    site.gate.restart_with(|launch| launch.args(["--cache-size", "1MiB"]));
    assert!(!site.gate.has_cached(&large));
    site.pull();
}
