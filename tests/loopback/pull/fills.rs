//! One download for each digest, with every client reading behind it.

use std::time::Duration;

use testkit::{KIB, MIB, Reply};

use crate::site::{APP, IMPATIENT, NEVER_GIVE_UP, Site, hub, in_parallel};

#[test]
fn thirty_two_clients_stream_behind_one_download_and_the_first_may_leave() {
    let site = Site::with_layer(4 * MIB, NEVER_GIVE_UP);
    let rest = site.upstream.hold(site.layer(), 2 * MIB);
    let start = || site.app().blob_call("GET", site.layer()).open().read_to(MIB);
    let first = start();
    let others = in_parallel(31, |_| start());
    drop(first);
    rest.open();
    for download in others {
        download.finish().delivers(site.layer()).has_cache_status("fwd=miss; collapsed");
    }
    assert_eq!(site.upstream.count(site.layer()), 1);
}

#[test]
fn clients_that_arrive_before_the_upstream_answers_share_the_download() {
    let site = Site::with_layer(MIB, NEVER_GIVE_UP);
    let answer = site.upstream.hold_headers(site.layer());
    let waiting: Vec<_> = (0..32).map(|_| site.app().blob_call("GET", site.layer()).begin()).collect();
    site.upstream.wait_for_request(site.layer());
    answer.open();
    for mut client in waiting {
        client.response().delivers(site.layer());
    }
    assert_eq!(site.upstream.count("/blobs/"), 1);
}

#[test]
fn late_joiners_are_not_held_up_by_a_client_that_left_or_one_that_never_reads() {
    let site = Site::with_layer(16 * MIB, &[]);
    site.upstream.on(site.layer(), |_, reply| reply.drip(256 * KIB, Duration::from_millis(15)));
    let call = site.app().blob_call("GET", site.layer());
    let leaver = call.open();
    let _never_reads = call.open();
    drop(leaver.read_to(MIB));
    in_parallel(18, |number| {
        std::thread::sleep(Duration::from_millis(40) * number as u32);
        call.send().delivers(site.layer());
    });
    assert_eq!(site.upstream.count(site.layer()), 1);
}

#[test]
fn headers_are_sent_as_soon_as_the_upstream_sends_its_own() {
    let site = Site::with_layer(MIB, NEVER_GIVE_UP);
    let body = site.upstream.hold(site.layer(), 0);
    let downloads = ["first", "late"].map(|_| site.app().blob_call("GET", site.layer()).open());
    body.open();
    for download in downloads {
        download.finish().delivers(site.layer()).describes(site.layer());
    }
}

#[test]
fn a_download_finishes_after_its_only_client_has_left() {
    for leaves_before_headers in [true, false] {
        let site = Site::with_layer(4 * MIB, NEVER_GIVE_UP);
        let call = site.app().blob_call("GET", site.layer());
        let rest;
        if leaves_before_headers {
            rest = site.upstream.hold_headers(site.layer());
            let _client = call.begin();
            site.upstream.wait_for_request(site.layer());
        } else {
            rest = site.upstream.hold(site.layer(), 2 * MIB);
            call.open().read_to(KIB);
        }
        crate::site::let_background_work_run();
        rest.open();
        site.gate.wait_until_cached(site.layer());
        site.pull_layer().has_cache_status("hit");
        assert_eq!(site.upstream.count(site.layer()), 1);
    }
}

#[test]
fn two_repositories_pulling_one_cold_layer_share_the_download() {
    let site = Site::with_layer(4 * MIB, NEVER_GIVE_UP);
    site.upstream.add_blob("team/other", site.layer());
    let rest = site.upstream.hold(site.layer(), 2 * MIB);
    let downloads = [APP, "team/other"]
        .map(|name| hub(&site.gate, name).blob_call("GET", site.layer()).open().read_to(KIB));
    rest.open();
    for download in downloads {
        download.finish().delivers(site.layer());
    }
    assert_eq!(site.upstream.count(site.layer()), 1);
}

#[test]
fn a_repository_that_lacks_a_blob_does_not_fail_a_client_of_one_that_has_it() {
    let site = Site::with_flags(NEVER_GIVE_UP);
    let answer = site.upstream.hold_headers("/team/lacking/");
    let mut unlucky = hub(&site.gate, "team/lacking").blob_call("GET", site.layer()).begin();
    site.upstream.wait_for_request("/team/lacking/");
    let mut entitled = site.app().blob_call("GET", site.layer()).begin();
    crate::site::let_background_work_run();
    answer.open();
    unlucky.response().is_error(404);
    entitled.response().delivers(site.layer());
}

#[test]
fn a_blob_of_unknown_length_streams_and_is_cached() {
    let site = Site::with_layer(4 * MIB, &[]);
    site.upstream.on(site.layer(), |_, reply| reply.chunked());
    site.pull_layer();
    site.gate.wait_until_cached(site.layer());
    site.pull_layer().describes(site.layer());
    assert_eq!(site.upstream.count(site.layer()), 1);
}

#[test]
fn a_download_that_fails_for_good_aborts_every_reader_and_can_start_again() {
    let site = Site::with_layer(4 * MIB, IMPATIENT);
    let rest = site.upstream.hold(site.layer(), 2 * MIB);
    let downloads = in_parallel(4, |_| site.app().blob_call("GET", site.layer()).open());
    site.upstream.stop();
    rest.open();
    for download in downloads {
        assert!(!download.finish().whole);
    }
    site.upstream.resume();
    site.pull_layer();
}

#[test]
fn a_blob_head_gives_the_size_cold_and_warm_and_downloads_nothing() {
    let site = Site::with_layer(3120, &[]);
    let secure =
        site.gate.client().tls("localhost", &site.gate.get("/ca.crt").body).repo(APP).ns("docker.io");
    secure.blob_call("HEAD", site.layer()).send_http2().describes(site.layer());
    site.app().head_blob(site.layer()).describes(site.layer());
    assert_eq!(site.upstream.count("GET"), 0);

    site.pull_layer();
    secure.blob_call("HEAD", site.layer()).send_http2().describes(site.layer());
    secure.manifest_call("HEAD", "v1").send_http2().describes(&site.image.manifest);
    site.app().head_blob(site.layer()).describes(site.layer());
}

#[test]
fn a_blob_head_that_the_upstream_refuses_is_answered_from_a_get() {
    for status in [401, 403, 405] {
        let site = Site::start();
        let (tokens, _storage) = (site.token_service(), site.storage_service());
        let challenge = format!(r#"Bearer realm="{}",service="fake.test""#, tokens.url("/token"));
        site.upstream.answer("HEAD /blobs/", Reply::status(status).header("www-authenticate", challenge));
        site.app().head_blob(site.layer()).describes(site.layer());
        site.pull_layer().describes(site.layer());
        assert!(tokens.count("") <= 2);
    }
}

#[test]
fn a_blob_get_is_never_preceded_by_a_head() {
    let site = Site::start();
    site.pull();
    assert_eq!(site.upstream.count("HEAD"), 0);
}

#[test]
fn memory_does_not_grow_with_the_size_of_a_layer_even_behind_a_stalled_reader() {
    let site = Site::with_layer(256 * MIB, &[]);
    site.cache_blob("warm-up", 8 * MIB);
    let before = site.gate.peak_memory();
    let _never_reads = site.app().blob_call("GET", site.layer()).open();
    site.pull_layer();
    site.gate.wait_until_cached(site.layer());
    site.pull_layer();
    let growth = site.gate.peak_memory().saturating_sub(before);
    assert!(growth < 32 * MIB, "grew by {growth} bytes");
}
