//! Large blobs are fetched as several ranges at once.

use std::collections::HashMap;
use std::sync::{LazyLock, Mutex};

use testkit::{Gate, Image, MIB, Ranges, Reply, Request, wait_until};

use crate::site::{APP, NEVER_GIVE_UP, Site, hub, pullgate};
use crate::yaml;

/// The smallest size that is fetched in parallel.
const LARGE: usize = 64 * MIB;

fn large_layer(flags: &[&str]) -> Site {
    static IMAGE: LazyLock<Image> = LazyLock::new(|| Image::seeded("large", &[LARGE]));
    Site::serving(IMAGE.clone(), flags)
}

/// A fast connection is left alone, so this one stalls until a range is asked for.
fn slow_at_first() -> Site {
    let (site, rest) = (large_layer(&[]), Gate::default());
    site.upstream.on(site.layer(), move |request, reply| match starts_later(request) {
        true => {
            rest.open();
            reply
        }
        false => reply.hold_at(MIB, &rest),
    });
    site
}

/// The upstream's requests for a pull during which it stalls.
fn requests_despite_a_stall(site: &Site) -> usize {
    let rest = site.upstream.hold(site.layer(), 2 * MIB);
    let download = site.app().blob_call("GET", site.layer()).open().read_to(MIB);
    crate::site::let_background_work_run();
    rest.open();
    download.finish().delivers(site.layer());
    site.upstream.count(site.layer())
}

fn starts_later(request: &Request) -> bool {
    request.range().is_some_and(|(first, _)| first > 0)
}

#[test]
fn a_large_blob_is_fetched_as_concurrent_ranges_that_do_not_overlap() {
    let site = large_layer(NEVER_GIVE_UP);
    let rest = site.upstream.hold(site.layer(), 2 * MIB);
    let download = site.app().blob_call("GET", site.layer()).open().read_to(MIB);
    wait_until("three downloads at once", || site.upstream.count(site.layer()) >= 3);
    rest.open();
    download.finish().delivers(site.layer());

    let mut ranges: Vec<_> = site.upstream.requests(site.layer()).iter().filter_map(Request::range).collect();
    ranges.sort();
    assert!(ranges.is_sorted_by(|(_, last), (next, _)| last.is_some_and(|last| last < *next)), "{ranges:?}");
    site.gate.wait_until_cached(site.layer());
    site.pull_layer().has_cache_status("hit");
}

#[test]
fn a_smaller_blob_is_fetched_in_one_piece() {
    assert_eq!(requests_despite_a_stall(&Site::with_layer(LARGE - 1, &[])), 1);
}

#[test]
fn parallel_ranges_can_be_switched_off() {
    assert_eq!(requests_despite_a_stall(&large_layer(&["--no-parallel-ranges"])), 1);
}

#[test]
fn an_upstream_without_ranges_gets_one_stream_after_a_few_tries() {
    for ranges in [Ranges::Ignored, Ranges::Refused(400)] {
        let site = slow_at_first();
        site.upstream.set_ranges(ranges);
        site.pull_layer();
        assert!((2..=10).contains(&site.upstream.count(site.layer())), "{ranges:?}");
    }
}

#[test]
fn ranges_that_are_cut_throttled_or_misplaced_are_made_up_for() {
    let faults: [fn(Reply) -> Reply; 3] = [
        |reply| reply.cut_at(MIB),
        |_| Reply::status(503),
        |reply| reply.corrupt().header("content-range", format!("bytes 1-{}/{LARGE}", 8 * MIB)),
    ];
    for fault in faults {
        let site = slow_at_first();
        site.upstream.times(
            3,
            site.layer(),
            move |request, reply| if starts_later(request) { fault(reply) } else { reply },
        );
        site.pull_layer();
        assert!(site.upstream.requests("").iter().any(starts_later));
    }
}

#[test]
fn a_wrong_byte_in_one_range_never_completes() {
    let site = slow_at_first();
    site.upstream
        .on(site.layer(), |request, reply| if starts_later(request) { reply.corrupt() } else { reply });
    let response = site.app().blob(site.layer());
    assert!(!response.is_clean_success() || response.body == site.layer().bytes);
    assert!(site.upstream.requests("").iter().any(starts_later));
    site.upstream.behave();
    site.pull_layer();
}

#[test]
fn a_parallel_download_with_holes_survives_a_kill() {
    let mut site = large_layer(NEVER_GIVE_UP);
    let rest = site.upstream.hold(site.layer(), 2 * MIB);
    let _download = site.app().blob_call("GET", site.layer()).open().read_to(MIB);
    wait_until("three downloads at once", || site.upstream.count(site.layer()) >= 3);
    crate::site::let_background_work_run();
    site.gate.restart();
    rest.open();
    site.pull_layer();
}

#[test]
fn ranges_go_straight_to_the_storage_service_until_it_refuses_the_signature() {
    for (uses_per_signature, requests_to_the_registry) in [(usize::MAX, 1..=1), (3, 2..=8)] {
        let site = large_layer(&[]);
        let (storage, uses) = (site.storage_service(), Mutex::new(HashMap::<_, usize>::new()));
        storage.on("", move |request, reply| {
            let mut uses = uses.lock().unwrap();
            let count = uses.entry(request.parameter("signature")).or_default();
            *count += 1;
            if *count > uses_per_signature { Reply::status(403) } else { reply }
        });
        // The first segment ends only after the ranges have begun.
        let first_segment = Gate::default();
        let held = first_segment.clone();
        storage.once("", move |_, reply| reply.hold_at(MIB, &held));
        let download = site.app().blob_call("GET", site.layer()).open();
        wait_until("every range", || {
            storage.requests("").iter().any(|it| it.range().is_some_and(|it| it.0 == LARGE - 8 * MIB))
        });
        first_segment.open();
        download.finish().delivers(site.layer());
        let asked = site.upstream.count(site.layer());
        assert!(requests_to_the_registry.contains(&asked), "{asked} requests to the registry");
    }
}

#[test]
fn a_chain_of_pullgates_streams_a_large_cold_layer_as_it_arrives() {
    let site = large_layer(&["--no-parallel-ranges", "--upstream-timeout", "10m"]);
    let outer = [format!("http://{}", site.gate.addr())];
    let inner = pullgate().registries(yaml::mirror("*", &outer)).args(NEVER_GIVE_UP).start();
    let rest = site.upstream.hold(site.layer(), 40 * MIB);
    let download = hub(&inner, APP).blob_call("GET", site.layer()).open().read_to(39 * MIB);
    rest.open();
    download.finish().delivers(site.layer());
}

#[test]
fn a_server_that_holds_ranges_back_does_not_stop_the_open_connection() {
    let site = large_layer(NEVER_GIVE_UP);
    site.upstream
        .on(site.layer(), |request, reply| if starts_later(request) { Reply::silence() } else { reply });
    let rest = site.upstream.hold(site.layer(), MIB);
    let download = site.app().blob_call("GET", site.layer()).open();
    wait_until("a range", || site.upstream.requests("").iter().any(starts_later));
    rest.open();
    download.finish().delivers(site.layer());
}
