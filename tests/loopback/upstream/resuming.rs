//! Downloads carry on after a cut, a stall or a restart, and the client notices nothing.

use std::time::Duration;

use testkit::{FakeRegistry, Image, KIB, MIB, Ranges, Reply, Request};

use super::endpoints::behind;
use crate::site::{IMPATIENT, NEVER_GIVE_UP, Site, registry_with};

const SIZE: usize = 24 * MIB;
const BREAK: usize = 5 * MIB;

/// A site whose storage service cuts the first download.
fn cut_once() -> (Site, FakeRegistry) {
    let site = Site::with_layer(SIZE, &[]);
    let storage = site.storage_service();
    storage.once("", |_, reply| reply.cut_at(BREAK));
    (site, storage)
}

fn ranges_asked(server: &FakeRegistry) -> Vec<Option<(usize, Option<usize>)>> {
    server.requests("GET /blobs/").iter().map(Request::range).collect()
}

#[test]
fn a_cut_download_resumes_with_a_closed_range() {
    let (site, storage) = cut_once();
    storage.on(
        "",
        |request, reply| if matches!(request.range(), Some((_, None))) { Reply::status(416) } else { reply },
    );
    site.pull_layer();
    assert_eq!(ranges_asked(&storage), [None, Some((BREAK, Some(SIZE - 1)))]);
}

#[test]
fn a_cut_download_resumes_when_range_is_ignored_or_refused() {
    for (ranges, requests) in [
        (Ranges::Ignored, 2),
        (Ranges::Refused(400), 3),
        (Ranges::Refused(416), 3),
        (Ranges::Refused(501), 3),
    ] {
        let (site, storage) = cut_once();
        storage.set_ranges(ranges);
        site.pull_layer();
        assert_eq!(storage.count(""), requests, "{ranges:?}");
    }
}

#[test]
fn a_cut_download_resumes_when_the_range_comes_from_the_wrong_offset() {
    for offset in [BREAK - 1000, BREAK + 1000] {
        let (site, storage) = cut_once();
        let misplaced = site.layer().bytes.slice(offset..);
        storage.on("", move |request, reply| match request.range() {
            Some(_) => reply
                .header("content-range", format!("bytes {offset}-{}/{SIZE}", SIZE - 1))
                .body(misplaced.clone()),
            None => reply,
        });
        site.pull_layer();
    }
}

#[test]
fn an_upstream_that_sends_less_than_the_range_asked_for_is_asked_for_the_rest() {
    let (site, storage) = cut_once();
    storage.on("", |request, reply| {
        let Some((first, _)) = request.range() else { return reply };
        let part = reply.body.slice(..reply.body.len().min(4 * MIB));
        reply.header("content-range", format!("bytes {first}-{}/{SIZE}", first + part.len() - 1)).body(part)
    });
    site.pull_layer();
}

#[test]
fn a_cut_download_of_unknown_length_resumes() {
    let site = Site::with_layer(SIZE, &[]);
    site.upstream.once(site.layer(), |_, reply| reply.chunked().cut_at(BREAK));
    site.pull_layer();
}

#[test]
fn a_link_that_drops_again_and_again_still_delivers() {
    for (size, between_drops, requests) in [(45 * MIB, 10 * MIB, 5), (2 * MIB, 100 * KIB, 21)] {
        let site = Site::with_layer(size, &[]);
        site.upstream.on(site.layer(), move |_, reply| reply.cut_at(between_drops));
        site.pull_layer();
        assert_eq!(site.upstream.count(site.layer()), requests);
    }
}

#[test]
fn a_download_that_never_gets_further_is_given_up() {
    let site = Site::with_layer(2 * MIB, &[]);
    site.upstream.set_ranges(Ranges::Ignored);
    site.upstream.on(site.layer(), |_, reply| reply.cut_at(MIB));
    assert!(!site.app().blob(site.layer()).is_clean_success());
    assert!(site.upstream.count(site.layer()) <= 10);
}

#[test]
fn a_stalled_download_resumes() {
    let site = Site::with_layer(4 * MIB, IMPATIENT);
    site.upstream.once(site.layer(), |_, reply| reply.stall_at(MIB));
    site.pull_layer();
    assert_eq!(ranges_asked(&site.upstream)[..2], [None, Some((MIB, Some(4 * MIB - 1)))]);
}

#[test]
fn a_slow_download_is_not_timed_out_while_it_makes_progress() {
    let site = Site::with_layer(100 * KIB, IMPATIENT);
    site.upstream.on(site.layer(), |_, reply| reply.drip(KIB, Duration::from_millis(50)));
    site.pull_layer();
    assert_eq!(site.upstream.count(site.layer()), 1);
}

#[test]
fn a_download_resumes_on_the_next_endpoint_when_the_first_dies() {
    let image = Image::seeded("app", &[SIZE]);
    let first = registry_with(&image);
    first.once("", |_, reply| reply.cut_at(BREAK));
    first.on("", |request, reply| if request.serial == 0 { reply } else { Reply::hang_up() });
    let site = behind(&first, image, &[]);
    site.pull_layer();
    assert_eq!(ranges_asked(&site.upstream), [Some((BREAK, Some(SIZE - 1)))]);
}

/// Kills pullgate when it has written a good part of the layer.
fn killed_while_filling() -> Site {
    let mut site = Site::with_layer(SIZE, NEVER_GIVE_UP);
    site.upstream.once(site.layer(), |_, reply| reply.stall_at(20 * MIB));
    let _download = site.app().blob_call("GET", site.layer()).open().read_to(19 * MIB);
    site.gate.kill();
    site.upstream.forget_requests();
    site
}

#[test]
fn a_download_resumes_after_a_kill_and_leaves_no_temporary_file() {
    let mut site = killed_while_filling();
    site.gate.restart();
    site.pull_layer();
    assert!(matches!(ranges_asked(&site.upstream)[..], [Some((first, _))] if first >= 8 * MIB));
    site.gate.wait_until_cached(site.layer());
    site.gate.stop();
    assert_eq!(
        [site.gate.files("cache/partial"), site.gate.files("staging")].concat(),
        [""; 0].map(std::path::PathBuf::from)
    );
}

#[test]
fn an_unfinished_download_that_was_damaged_meanwhile_is_never_completed_wrongly() {
    let mut site = killed_while_filling();
    let partial =
        site.gate.files("cache/partial").into_iter().max_by_key(|file| file.metadata().unwrap().len());
    std::os::unix::fs::FileExt::write_all_at(
        &std::fs::File::options().write(true).open(partial.unwrap()).unwrap(),
        b"damage",
        1000,
    )
    .unwrap();
    site.gate.restart();
    let first_try = site.app().blob(site.layer());
    assert!(!first_try.is_clean_success() || first_try.body == site.layer().bytes);
    site.pull_layer();
}
