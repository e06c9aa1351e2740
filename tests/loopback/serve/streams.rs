//! Clients that read slowly take bounded memory and descriptors, and others are still served.

use testkit::{Client, Image, KIB, MIB, Reply, wait_until};

use crate::site::{APP, Site, let_background_work_run};

const STREAMS: usize = 128;

fn over_tls(site: &Site) -> Client {
    site.gate.client().tls("localhost", &site.gate.get("/ca.crt").body)
}

fn with_descriptors(limit: usize, layer: usize) -> Site {
    let script = format!(r#"ulimit -n {limit} && exec "$@""#);
    let image = Image::seeded("app", &[layer]);
    Site::launched(image, |launch, _| launch.wrapped_in(["sh", "-c", &script, "sh"])).warmed()
}

#[test]
fn slow_http2_streams_take_bounded_memory_and_other_connections_go_on() {
    let site = Site::with_layer(MIB, &[]).warmed();
    let get = over_tls(&site).repo(APP).blob_call("GET", site.layer());
    get.send_http2().delivers(site.layer());
    let before = site.gate.peak_memory();
    let mut slow: Vec<_> = (0..6).map(|_| get.open_http2(STREAMS, KIB)).collect();
    slow.iter_mut().for_each(|connection| connection.wait_for_headers(STREAMS));
    get.send_http2().delivers(site.layer());
    let_background_work_run();
    // Two chunks for each stream would be 192 MiB.
    let grown = site.gate.peak_memory() - before;
    assert!(grown < 64 * MIB, "grew by {} MiB", grown / MIB);
}

#[test]
fn a_client_may_read_its_streams_in_any_order() {
    let site = Site::with_layer(300 * KIB, &[]).warmed();
    let get = over_tls(&site).repo(APP).blob_call("GET", site.layer());
    let mut connection = get.open_http2(STREAMS, 64 * KIB);
    connection.wait_for_headers(STREAMS);
    for _ in 0..STREAMS {
        assert!(connection.read_last() == site.layer().bytes);
    }
}

#[test]
fn slow_http2_streams_leave_descriptors_for_others_and_finish_in_turn() {
    let site = with_descriptors(256, 300 * KIB);
    let get = over_tls(&site).repo(APP).blob_call("GET", site.layer());
    let mut slow: Vec<_> = (0..3).map(|_| get.open_http2(100, 16 * KIB)).collect();
    slow.iter_mut().for_each(|connection| connection.wait_for_headers(1));
    let_background_work_run();
    site.gate.get("/healthz").has_status(200);
    site.pull();
    get.send_http2().delivers(site.layer());
    assert!(slow.pop().unwrap().read_all().iter().all(|body| *body == site.layer().bytes));
    assert!(!site.gate.log().contains("Too many open files"));
}

#[test]
fn slow_http1_readers_leave_descriptors_for_others_and_finish_in_turn() {
    let site = with_descriptors(64, 16 * MIB);
    let mut slow: Vec<_> = (0..28).map(|_| site.app().blob_call("GET", site.layer()).begin()).collect();
    wait_until("the readers to arrive", || site.gate.metric("connections") > 28.0);
    let_background_work_run();
    let open = std::fs::read_dir(format!("/proc/{}/fd", site.gate.pid())).unwrap().flatten();
    let layer = site.gate.cached_file(site.layer());
    assert_eq!(open.filter(|file| file.path().read_link().is_ok_and(|to| to == layer)).count(), 64 / 4);
    site.pull_tag();
    let last = slow.split_off(27);
    drop(slow);
    last.into_iter().for_each(|mut reader| drop(reader.response().delivers(site.layer())));
}

#[test]
fn a_connection_whose_streams_are_never_read_is_closed() {
    let site = Site::with_layer(MIB, &["--client-timeout", "1s"]).warmed();
    let _slow = over_tls(&site).repo(APP).blob_call("GET", site.layer()).open_http2(STREAMS, KIB);
    wait_until("every stream to end", || site.gate.log().matches("the client left").count() == STREAMS);
}

#[test]
fn large_listings_for_slow_clients_do_not_pile_up() {
    let site = Site::start();
    let tags: Vec<_> = (0..8000).map(|number| format!("{number:0128}")).collect();
    site.upstream.answer("/tags/list", Reply::json(200, &serde_json::json!({"name": APP, "tags": tags})));
    let list = over_tls(&site).repo(APP).ns("docker.io").call("GET", "tags/list");
    assert!(list.send().body.len() > MIB - 64 * KIB);
    let slow = list.open_http2(80, KIB);
    site.gate.wait_for_log(&["waiting for slow clients"]);
    site.pull();
    drop(slow);
    wait_until("room for a listing", || list.try_send().is_ok_and(|reply| reply.is_clean_success()));
}
