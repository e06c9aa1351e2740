//! `Range` on cold, filling and cached blobs.

use testkit::{Call, KIB, MIB};

use crate::site::{NEVER_GIVE_UP, Site, in_parallel};

const SIZE: usize = 8 * MIB;

/// Each header, with the bytes that it selects.
const RANGES: [(&str, usize, usize); 9] = [
    ("bytes=0-", 0, SIZE),
    ("bytes=0-2097151", 0, 2 * MIB),
    ("bytes=2097152-4194303", 2 * MIB, 4 * MIB),
    ("bytes=4194304-6291455", 4 * MIB, 6 * MIB),
    ("bytes=6291456-8388607", 6 * MIB, SIZE),
    ("bytes=-51", SIZE - 51, SIZE),
    ("bytes=7-7", 7, 8),
    ("bytes=8388000-9999999", 8388000, SIZE),
    ("bytes=-9999999", 0, SIZE),
];

fn ranged(site: &Site, range: &str) -> Call {
    site.app().blob_call("GET", site.layer()).header("range", range)
}

fn assert_unsatisfiable(site: &Site) {
    ranged(site, "bytes=8388608-").send().has_status(416).has_header("content-range", "bytes */8388608");
}

fn assert_every_range(site: &Site) {
    in_parallel(RANGES.len(), |number| {
        let (header, start, end) = RANGES[number];
        ranged(site, header).send().delivers_range(site.layer(), start..end);
    });
    assert_unsatisfiable(site);
}

#[test]
fn ranges_of_a_cold_blob_cost_one_download() {
    let site = Site::with_layer(SIZE, &[]);
    assert_every_range(&site);
    assert_eq!(site.upstream.count(site.layer()), 1);
}

#[test]
fn ranges_of_a_filling_blob_are_answered_before_their_bytes_arrive() {
    let site = Site::with_layer(SIZE, NEVER_GIVE_UP);
    let rest = site.upstream.hold(site.layer(), 3 * MIB);
    let downloads = RANGES.map(|(header, start, end)| (ranged(&site, header).open(), start..end));
    assert_unsatisfiable(&site);
    rest.open();
    for (download, range) in downloads {
        download.finish().delivers_range(site.layer(), range);
    }
    assert_eq!(site.upstream.count(site.layer()), 1);
}

#[test]
fn ranges_of_a_cached_blob_are_exact_with_and_without_sendfile() {
    for flags in [&[][..], &["--no-sendfile"]] {
        let site = Site::with_layer(SIZE, flags).warmed();
        assert_every_range(&site);
        site.pull_layer().has_header("accept-ranges", "bytes");
        assert_eq!(site.upstream.count(""), 0);
    }
}

#[test]
fn a_request_for_a_slice_caches_the_whole_blob() {
    let site = Site::with_layer(SIZE, &[]);
    ranged(&site, "bytes=100-199").send().delivers_range(site.layer(), 100..200);
    site.gate.wait_until_cached(site.layer());
    site.upstream.stop();
    site.pull_layer();
}

#[test]
fn a_range_that_cannot_be_understood_or_has_several_parts_never_gets_a_wrong_slice() {
    let site = Site::with_layer(64 * KIB, &[]).warmed();
    for header in ["lines=1-2", "bytes=a-b", "bytes=9-1", "bytes=0-9,20-29", "bytes=99999999999999999999-"] {
        let response = ranged(&site, header).send();
        if response.status != 416 {
            response.delivers(site.layer());
        }
    }
}

#[test]
fn pipelined_requests_on_one_connection_get_their_own_bytes() {
    let site = Site::with_layer(SIZE, &[]).warmed();
    let mut connection = site.gate.client().connect().unwrap();
    for (header, ..) in RANGES {
        connection.send(&ranged(&site, header));
        connection.send(&site.app().manifest_call("GET", &site.image.manifest.digest));
    }
    for (_, start, end) in RANGES {
        connection.response().delivers_range(site.layer(), start..end);
        connection.response().delivers(&site.image.manifest);
    }
}
