//! Small ranges of a large blob whose download has not reached them.

use std::sync::LazyLock;

use testkit::{Call, Gate, Image, KIB, MIB, Ranges};

use crate::site::{Site, let_background_work_run};

const SIZE: usize = 64 * MIB;

/// The download stalls early.
fn stalled(flags: &[&str]) -> (Site, Gate) {
    static IMAGE: LazyLock<Image> = LazyLock::new(|| Image::seeded("lazy", &[SIZE]));
    let flags = [flags, &["--no-parallel-ranges", "--upstream-timeout", "10m"]].concat();
    let (site, rest) = (Site::serving(IMAGE.clone(), &flags), Gate::default());
    let held = rest.clone();
    site.upstream.once(site.layer(), move |_, reply| reply.hold_at(MIB, &held));
    (site, rest)
}

fn ranged(site: &Site, range: impl std::fmt::Display) -> Call {
    site.app().blob_call("GET", site.layer()).header("range", format!("bytes={range}"))
}

#[test]
fn the_tail_comes_before_the_download_which_still_ends_in_the_cache() {
    let (site, rest) = stalled(&[]);
    ranged(&site, "-4096").send().delivers_range(site.layer(), SIZE - 4 * KIB..SIZE);
    ranged(&site, "9000000-9000099").send().delivers_range(site.layer(), 9_000_000..9_000_100);
    rest.open();
    site.gate.wait_until_cached(site.layer());
    site.pull_layer().has_cache_status("hit");
    assert_eq!(site.upstream.count(site.layer()), 3);
}

#[test]
fn with_verify_ranges_and_for_containerds_chunks_a_range_waits_for_the_download() {
    for (flags, agent) in [(&["--verify-ranges"][..], "stargz"), (&[], "containerd/2.1.4")] {
        let (site, rest) = stalled(flags);
        let tail = ranged(&site, format_args!("{}-", SIZE - KIB)).header("user-agent", agent).open();
        let_background_work_run();
        rest.open();
        tail.finish().delivers_range(site.layer(), SIZE - KIB..SIZE);
        assert_eq!(site.upstream.count(site.layer()), 1, "{agent}");
    }
}

#[test]
fn an_upstream_without_ranges_leaves_the_range_to_the_download() {
    for ranges in [Ranges::Ignored, Ranges::Refused(400)] {
        let (site, rest) = stalled(&[]);
        site.upstream.set_ranges(ranges);
        let tail = ranged(&site, "-4096").open();
        rest.open();
        tail.finish().delivers_range(site.layer(), SIZE - 4 * KIB..SIZE);
    }
}

#[test]
fn wrong_bytes_cannot_be_pieced_together_into_a_whole_blob() {
    let (site, rest) = stalled(&[]);
    site.upstream.on(site.layer(), |_, reply| reply.corrupt());
    let part = |start| ranged(&site, format_args!("{start}-{}", start + 8 * MIB - 1)).open();
    let parts: Vec<_> = (0..SIZE).step_by(8 * MIB).map(part).collect();
    rest.open();
    let complete = parts.into_iter().map(|part| part.finish()).filter(|it| it.is_clean_success()).count();
    assert!((1..8).contains(&complete), "{complete} of 8 parts");
}
