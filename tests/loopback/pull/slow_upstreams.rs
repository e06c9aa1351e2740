//! Upstreams that answer, but too slowly, and downloads that nobody waits for.

use std::time::Duration;

use testkit::{Blob, Image, KIB, MIB, Reply, wait_until};

use crate::site::{APP, IMPATIENT, NEVER_GIVE_UP, Site, hub, in_parallel, registry_with};
use crate::yaml;

/// The limit for one endpoint.
const CONNECTIONS: usize = 64;

fn trickling(reply: Reply) -> Reply {
    reply.drip(1, Duration::from_millis(200))
}

#[test]
fn an_endpoint_that_trickles_gives_way_to_the_next() {
    let image = Image::seeded("app", &[MIB]);
    let first = registry_with(&image);
    first.on("/team/", |_, reply| trickling(reply));
    let site = Site::launched(image, |launch, second| {
        launch.registries(yaml::hub_at(&[&first, second])).args(IMPATIENT)
    });
    site.pull_layer();
    site.pull_tag();
    assert_eq!(first.count(site.layer()), 1);
}

#[test]
fn the_only_endpoint_gets_one_new_connection_and_may_then_be_as_slow_as_it_is() {
    let site = Site::with_flags(IMPATIENT);
    let blob = site.add_blob("slow", 20);
    site.upstream.on(&blob, |_, reply| trickling(reply));
    site.app().pull_blob(&blob);
    assert_eq!(site.upstream.count(&blob), 2);
}

/// Downloads that take every connection, held half way until the gate opens.
fn crowd(site: &Site) -> (testkit::Gate, Vec<(Blob, testkit::client::Download)>) {
    let gate = testkit::Gate::default();
    let begin = |number| {
        let (blob, held) = (site.add_blob(&format!("crowd {number}"), 300 * KIB), gate.clone());
        site.upstream.once(&blob, move |_, reply| reply.hold_at(KIB, &held));
        let download = site.app().blob_call("GET", &blob).open();
        (blob, download)
    };
    let downloads = (0..CONNECTIONS).map(begin).collect();
    (gate, downloads)
}

#[test]
fn downloads_whose_clients_have_left_give_way_to_a_wanted_one_and_still_finish() {
    let site = Site::with_flags(NEVER_GIVE_UP);
    let (rest, downloads) = crowd(&site);
    let blobs: Vec<_> = downloads.into_iter().map(|(blob, _client)| blob).collect();
    site.pull_layer();
    rest.open();
    blobs.iter().for_each(|blob| site.gate.wait_until_cached(blob));
}

#[test]
fn one_repository_s_downloads_do_not_shut_out_another_s() {
    let site = Site::with_flags(NEVER_GIVE_UP);
    site.upstream.add_blob("team/other", site.layer());
    let (rest, downloads) = crowd(&site);
    hub(&site.gate, "team/other").pull_blob(site.layer());
    rest.open();
    for (blob, download) in downloads {
        download.finish().delivers(&blob);
    }
}

/// It takes the 25 s for which a client is kept waiting, so the cases run together.
#[test]
fn however_long_the_time_out_a_client_gets_its_headers_before_containerd_would_leave() {
    let [slow, silent] = [(); 2].map(|()| Site::with_layer(MIB, NEVER_GIVE_UP));
    silent.pull_tag();
    silent.upstream.fall_silent();
    slow.pull_tag();
    let (undescribed, late) = (slow.add_blob("undescribed", KIB), Image::small("late"));
    slow.upstream.add_image(APP, "late", &late);
    let answers = slow.upstream.hold_headers("/team/");

    let calls = [
        slow.app().blob_call("GET", slow.layer()),
        slow.app().blob_call("GET", &undescribed),
        slow.app().manifest_call("GET", "late"),
        silent.app().blob_call("GET", silent.layer()),
    ];
    let mut opened = in_parallel(calls.len(), |number| calls[number].open()).into_iter();
    answers.open();
    let mut finish = || opened.next().unwrap().finish();
    finish().delivers(slow.layer()).describes(slow.layer());
    finish().delivers(&undescribed);
    finish().is_error(503);
    // No 200 is promised here, since the client may have a fallback.
    finish().is_error(503);
    wait_until("the manifest's fetch to end", || slow.gate.has_cached(&late.manifest));
}
