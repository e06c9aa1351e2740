//! `Range` on cold, filling and cached blobs.

use testkit::{Call, KIB, MIB, Response};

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
fn a_range_that_cannot_be_understood_never_gets_a_wrong_slice() {
    let site = Site::with_layer(64 * KIB, &[]).warmed();
    for header in ["lines=1-2", "bytes=a-b", "bytes=9-1", "bytes=99999999999999999999-"] {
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

/// Asserts that the reply is `multipart/byteranges` with exactly these parts.
#[track_caller]
fn assert_parts(site: &Site, response: Response, parts: &[(usize, usize)]) {
    let response = response.has_status(206);
    let boundary = response.header("content-type").strip_prefix("multipart/byteranges; boundary=").unwrap();
    let mut expected = Vec::new();
    for &(first, last) in parts {
        let extent = format!("Content-Range: bytes {first}-{last}/{}", site.layer().size());
        expected.extend(
            format!("--{boundary}\r\nContent-Type: application/octet-stream\r\n{extent}\r\n\r\n").bytes(),
        );
        expected.extend([&site.layer().bytes[first..=last], b"\r\n"].concat());
    }
    expected.extend(format!("--{boundary}--\r\n").bytes());
    assert!(response.body == expected, "wrong parts in {response:?}");
}

#[test]
fn several_ranges_come_as_one_part_each_whether_the_blob_is_cold_or_cached() {
    let site = Site::with_layer(SIZE, NEVER_GIVE_UP);
    let mut parts = vec![(3, 3), (4, 9), (MIB, 4 * MIB)];
    parts.extend((0..1000).map(|number| 5 * MIB + number * 3000).map(|first| (first, first + 999)));
    let list: Vec<_> = parts.iter().map(|(first, last)| format!("{first}-{last}")).collect();
    let call = ranged(&site, &format!("bytes={}", list.join(",")));

    let rest = site.upstream.hold(site.layer(), 6 * MIB);
    let download = call.open().read_to(3 * MIB + 100 * KIB);
    rest.open();
    assert_parts(&site, download.finish(), &parts);
    site.gate.wait_until_cached(site.layer());
    assert_parts(&site, call.send().has_cache_status("hit"), &parts);
    assert_eq!(site.upstream.count(site.layer()), 1);
}

#[test]
fn ranges_that_overlap_or_lie_beyond_the_end_are_joined_or_left_out() {
    let site = Site::with_layer(100, &[]);
    assert_parts(&site, ranged(&site, "bytes=-10,0-9,5-19,500-").send(), &[(0, 19), (90, 99)]);
    ranged(&site, "bytes=0-9,500-600").send().delivers_range(site.layer(), 0..10);
    ranged(&site, "bytes=0-,0-,0-").send().delivers_range(site.layer(), 0..100);
    ranged(&site, "bytes=100-,500-600").send().has_status(416);
}

#[test]
fn several_ranges_of_wrong_bytes_never_complete() {
    let site = Site::with_layer(SIZE, &[]);
    site.upstream.on(site.layer(), |_, reply| reply.corrupt());
    assert!(!ranged(&site, "bytes=0-9,20-29").send().is_clean_success());
}

#[test]
fn ollama_is_told_where_to_fetch_its_ranges() {
    let site = Site::start();
    let call = site.gate.repo("docker.io/team/app").blob_call("GET", site.layer());
    let response =
        call.header("user-agent", "ollama/0.24.0 (amd64 linux) Go/go1.25").send().delivers(site.layer());
    let part = site.gate.client().call("GET", response.header("location")).header("range", "bytes=1-9");
    part.send().delivers_range(site.layer(), 1..10);
}
