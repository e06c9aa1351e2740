//! Every limit gives a quick, clear refusal, and lets through what stays within it.

use std::io::Write;

use rustix::process::{Pid, Resource, Rlimit, prlimit};
use testkit::wire::encode_chunk;
use testkit::{Blob, Image, Index, KIB, MIB, Reply, wait_until};

use crate::site::{
    APP, MINE, NEVER_GIVE_UP, Site, allow_many_connections, hub, in_parallel, let_background_work_run,
    pullgate,
};
use crate::yaml;

const MAX_MANIFEST: usize = 4_393_216;

/// The image's manifest, padded to exactly `size` bytes.
fn manifest_of_size(image: &Image, size: usize) -> Blob {
    let mut bytes = image.manifest.bytes.to_vec();
    bytes.resize(size, b' ');
    Blob::new(&image.manifest.media_type, bytes)
}

#[test]
fn names_may_have_255_characters_and_tags_128() {
    let site = Site::start();
    let (name, tag) = (format!("team/{}", "n".repeat(250)), "t".repeat(128));
    site.upstream.add_image(&name, &tag, &site.image);
    hub(&site.gate, &name).pull(&tag, &site.image);
    site.gate.repo(&"m".repeat(255)).push(&tag, &site.image);

    site.upstream.forget_requests();
    hub(&site.gate, &format!("{name}n")).manifest("v1").has_error(400, "NAME_INVALID").mentions(&["255"]);
    hub(&site.gate, &name).manifest(&format!("{tag}t")).is_error(404).mentions(&["128"]);
    assert_eq!(site.upstream.count("/manifests/"), 0);
}

#[test]
fn an_upstream_s_manifest_may_reach_the_limit_and_not_pass_it() {
    let site = Site::with_flags(NEVER_GIVE_UP);
    let largest = manifest_of_size(&site.image, MAX_MANIFEST);
    site.upstream.add_manifest(APP, "largest", &largest);
    site.app().pull_manifest("largest", &largest);

    site.upstream.add_manifest(APP, "oversized", &manifest_of_size(&site.image, MAX_MANIFEST + 1));
    site.upstream.add_manifest(APP, "endless", &manifest_of_size(&site.image, 2 * MAX_MANIFEST));
    site.upstream.on("GET /endless", |_, reply| reply.chunked().stall_at(2 * MAX_MANIFEST));
    for tag in ["oversized", "endless"] {
        site.app().manifest(tag).is_error(502);
    }
}

#[test]
fn a_pushed_manifest_may_reach_the_limit_and_not_pass_it() {
    let (gate, image) = (pullgate().start(), Image::small("mine"));
    let mine = gate.repo(MINE);
    mine.push_blobs(&image);
    for size in [3 * MIB, MAX_MANIFEST] {
        let manifest = manifest_of_size(&image, size);
        mine.put_manifest("large", &manifest).has_status(201);
        mine.pull_manifest("large", &manifest);
    }

    let oversized = manifest_of_size(&image, MAX_MANIFEST + 1);
    mine.put_manifest("oversized", &oversized).is_error(413);
    let call = mine.call("PUT", "manifests/oversized").header("content-type", &oversized.media_type);
    let mut endless = call.header("transfer-encoding", "chunked").begin();
    endless.write(encode_chunk(&oversized.bytes));
    endless.response().is_error(413);
    mine.manifest("oversized").is_error(404);
}

#[test]
fn indexes_may_be_nested_eight_deep_and_not_without_end() {
    let site = Site::start();
    let wrap = |inner: &Blob| Some(Index::listing(vec![inner.descriptor()]));
    let chain: Vec<_> = std::iter::successors(Some(site.image.manifest.clone()), wrap).take(11).collect();
    for manifest in &chain {
        site.upstream.add_manifest(APP, &manifest.digest, manifest);
        site.gate.repo(APP).pull_manifest(&manifest.digest, manifest);
    }
    // The children were never pushed, so pullgate has to descend to all of them.
    site.gate.repo(APP).put_manifest("too-deep", &chain[10]).is_error(400).mentions(&["nest"]);
    site.gate.repo(APP).put_manifest("deep", &chain[8]).has_status(201);
}

#[test]
fn request_headers_are_limited() {
    let gate = pullgate().start();
    let with_header_of =
        |size: usize| gate.client().call("GET", "/v2/").header("authorization", "x".repeat(size)).send();
    with_header_of(60 * KIB).has_status(200);
    with_header_of(70 * KIB).has_status(431);
}

#[test]
fn upload_sessions_are_limited_and_a_cancelled_one_makes_room() {
    let gate = pullgate().start();
    let mine = gate.repo(MINE);
    let sessions: Vec<_> = (0..1024).map(|_| mine.start_upload()).collect();
    mine.call("POST", "blobs/uploads/").send().has_error(429, "TOOMANYREQUESTS");
    gate.client().call("DELETE", &sessions[0]).send().has_status(204);
    mine.start_upload();
}

#[test]
fn connections_beyond_the_limit_get_a_503_until_one_closes() {
    let gate = pullgate().args(["--max-connections", "8"]).start();
    let ping = gate.client().call("GET", "/v2/");
    let mut held: Vec<_> = (0..8).map(|_| ping.begin()).collect();
    for connection in &mut held {
        connection.response().has_status(200);
    }
    ping.send().is_error(503);
    held.pop();
    wait_until("room for a connection", || ping.send().status == 200);
}

#[test]
fn clients_that_stay_idle_or_stop_half_way_through_a_request_are_hung_up_on() {
    let gate = pullgate().args(["--client-timeout", "1s"]).start();
    let upload = format!(
        "PATCH {} HTTP/1.1\r\nhost: x\r\ncontent-length: 9\r\n\r\nhalf",
        gate.repo(MINE).start_upload()
    );
    let beginnings =
        ["", "\x16\x03\x01", "GET /v2/ HTTP/1.1\r\nhost:", "GET /v2/ HTTP/1.1\r\nhost: x\r\n\r\n", &upload];
    let connections = beginnings.map(|beginning| {
        let mut connection = gate.client().connect().unwrap();
        connection.write(beginning);
        connection
    });
    let after_handshake = gate.client().tls("localhost", &gate.get("/ca.crt").body).connect().unwrap();
    for connection in connections.into_iter().chain([after_handshake]) {
        connection.wait_for_close();
    }
}

#[test]
fn a_client_that_stops_reading_is_hung_up_on() {
    let site = Site::with_layer(32 * MIB, &["--client-timeout", "1s", "--log-format", "json"]).warmed();
    let stalled = site.app().blob_call("GET", site.layer()).header("range", "bytes=0-").open();
    site.gate.wait_for_log(&[r#""status":206"#]);
    assert!(!stalled.finish().whole);
}

#[test]
fn a_client_that_waits_for_a_slow_upstream_is_not_taken_for_idle() {
    let site = Site::with_layer(MIB, &["--client-timeout", "500ms"]);
    site.upstream.on(site.layer(), |_, reply| {
        let pause = std::time::Duration::from_secs(1);
        std::thread::sleep(pause);
        reply.drip(MIB / 2, pause)
    });
    site.pull_layer();
}

#[test]
fn downloads_beyond_the_limit_are_refused_and_the_others_finish() {
    const LIMIT: usize = 1024;
    allow_many_connections();
    let site = Site::with_flags(NEVER_GIVE_UP).warmed();
    let answer = site.upstream.hold_headers("/blobs/");
    let blobs: Vec<_> = (0..LIMIT + 20).map(|number| site.add_blob(&number.to_string(), 16)).collect();
    let clients: Vec<_> = blobs.iter().map(|blob| site.app().blob_call("GET", blob).begin()).collect();
    wait_until("the surplus to be refused", || site.gate.log().matches("status=429").count() >= 20);
    site.pull_layer();

    answer.open();
    let responses = clients.into_iter().map(|mut client| client.response());
    let delivered = responses.zip(&blobs).filter(|(response, blob)| response.body == blob.bytes).count();
    assert_eq!(delivered, LIMIT);
}

#[test]
fn made_up_names_tags_and_registries_leave_nothing_on_disk() {
    let site = Site::with_yaml(|upstream| yaml::mirror("*", &[upstream.url("")]));
    // Refused names are listed in this one file, whose size is bounded.
    let is_record = |file: &std::path::PathBuf| file.ends_with("history.json");
    let everything = || {
        (
            site.gate.files("").into_iter().filter(|file| !is_record(file)).collect::<Vec<_>>(),
            std::fs::read_dir(site.gate.data_dir().join("cache/tags")).map(Iterator::count).ok(),
        )
    };
    let before = everything();
    site.upstream.answer("/denied", Reply::error(403, "DENIED"));
    for number in 0..50 {
        let repo = site.gate.repo(&format!("made/up{number}")).ns(format!("r{number}.test"));
        repo.manifest(&format!("t{number}")).is_error(404);
        repo.manifest("denied").is_error(403);
        repo.blob(&Blob::seeded(&number.to_string(), 8)).is_error(404);
        repo.get("tags/list").is_error(404);
    }
    wait_until("the disk to be as it was", || everything() == before);
}

#[test]
fn running_out_of_file_descriptors_slows_the_server_and_costs_it_nothing() {
    let mut site = Site::with_layer(MIB, &[]).warmed();
    let mut regular = site.gate.client().call("GET", "/v2/").begin();
    regular.response().has_status(200);
    let limit = Rlimit { current: Some(64), maximum: Some(64) };
    prlimit(Pid::from_raw(site.gate.pid() as i32), Resource::Nofile, limit).unwrap();

    let crowd: Vec<_> = (0..100).map(|_| site.gate.client().connect().unwrap()).collect();
    let descriptors = format!("/proc/{}/fd", site.gate.pid());
    wait_until("the descriptors to run out", || std::fs::read_dir(&descriptors).unwrap().count() >= 64);
    regular.send(&site.app().blob_call("GET", site.layer()));
    let mut queued = site.gate.client().call("GET", "/v2/").begin();
    let_background_work_run();
    drop(crowd);

    let answer = regular.response();
    assert!(answer.status == 503 || answer.body == site.layer().bytes, "{answer:?}");
    queued.response().has_status(200);
    assert!(site.gate.is_running());
    site.upstream.stop();
    wait_until("the cache to serve again", || site.app().blob(site.layer()).body == site.layer().bytes);
}

#[test]
fn a_client_that_drips_its_headers_for_ever_is_hung_up_on() {
    let gate = pullgate().args(["--client-timeout", "1s"]).start();
    let mut connection = std::net::TcpStream::connect(gate.addr()).unwrap();
    connection.write_all(b"GET /v2/ HTTP/1.1\r\nx-slow: ").unwrap();
    wait_until("the server to hang up", || connection.write_all(b"x").is_err());
}

#[test]
fn tokens_for_made_up_names_do_not_pile_up_in_memory() {
    const NAMES: usize = 1200;
    const TOKEN_SIZE: usize = 12 * KIB;
    let (site, tokens) = (Site::start(), testkit::FakeRegistry::start());
    tokens.answer("", Reply::json(200, &serde_json::json!({ "token": "t".repeat(TOKEN_SIZE) })));
    let challenge = Reply::challenge(&format!(r#"Bearer realm="{}""#, tokens.url("/token")));
    site.upstream
        .on("", move |request, reply| request.header("authorization").map_or(challenge.clone(), |_| reply));
    let [before, after] = ["first", "second"].map(|round| {
        in_parallel(4, |first| {
            for number in (first..NAMES).step_by(4) {
                hub(&site.gate, &format!("{round}/n{number}")).manifest("v1").has_status(404);
            }
        });
        site.gate.peak_memory()
    });
    assert!(after < before + NAMES * TOKEN_SIZE / 2, "grew from {before} to {after} bytes");
}
