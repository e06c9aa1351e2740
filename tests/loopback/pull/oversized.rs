//! Clients that ask at once for a layer that is larger than the cache.

use testkit::client::Download;
use testkit::{Gate, MIB};

use crate::site::{Site, in_parallel};

/// Far more than the window and the sockets' buffers.
const SIZE: usize = 48 * MIB;

fn site() -> Site {
    Site::with_layer(SIZE, &["--cache-size", "4MiB"])
}

/// The upstream sends nothing until all have asked.
fn begin(site: &Site, clients: usize) -> Vec<Download> {
    let rest = Gate::default();
    let held = rest.clone();
    site.upstream.once(site.layer(), move |_, reply| reply.hold_at(0, &held));
    let downloads = in_parallel(clients, |_| site.app().blob_call("GET", site.layer()).open());
    rest.open();
    downloads
}

fn finish_together(downloads: Vec<Download>) -> Vec<testkit::Response> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = downloads.into_iter().map(|it| scope.spawn(|| it.finish())).collect();
        threads.into_iter().map(|it| it.join().unwrap()).collect()
    })
}

#[test]
fn twelve_clients_share_the_download() {
    let site = site();
    finish_together(begin(&site, 12)).into_iter().for_each(|it| drop(it.delivers(site.layer())));
    assert!(site.upstream.count(site.layer()) <= 2);
}

#[test]
fn a_client_that_stops_reading_is_left_behind_and_finishes_later() {
    let site = site();
    let mut downloads = begin(&site, 3);
    let stalled = downloads.remove(0);
    finish_together(downloads).into_iter().for_each(|it| drop(it.delivers(site.layer())));
    stalled.finish().delivers(site.layer());
    assert!(site.upstream.count(site.layer()) >= 2);
}

#[test]
fn a_client_that_comes_late_gets_all_of_it() {
    let site = site();
    let early = begin(&site, 1).remove(0).read_to(SIZE / 2);
    site.pull_layer();
    early.finish().delivers(site.layer());
}

#[test]
fn wrong_bytes_complete_for_none_of_them() {
    let site = site();
    site.upstream.on(site.layer(), |_, reply| reply.corrupt());
    assert!(finish_together(begin(&site, 3)).iter().all(|it| !it.whole));
}
