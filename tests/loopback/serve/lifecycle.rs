//! Starting, refusing to start, and stopping.

use std::fs;
use std::net::TcpStream;

use testkit::{Blob, FakeRegistry, KIB, MIB, ReservedPort, assert_mentions, wait_until};

use crate::site::{MINE, NEVER_GIVE_UP, Site, pullgate};

#[test]
fn the_start_says_where_it_listens_where_it_stores_and_what_to_try() {
    let gate = pullgate().start();
    gate.wait_for_log(&[&format!("listening on {}", gate.addr())]);
    gate.wait_for_log(&[gate.data_dir().to_str().unwrap()]);
    gate.wait_for_log(&["pull ", &format!(":{}/", gate.addr().port())]);
}

#[test]
fn nothing_is_dialled_until_a_request_needs_it() {
    let site = Site::start();
    for path in ["/", "/healthz", "/readyz", "/v2/", "/v2/_catalog"] {
        site.gate.get(path).has_status(200);
        site.gate.client().call("HEAD", path).send().has_status(200);
    }
    site.gate.get("/v2/").has_header("docker-distribution-api-version", "registry/2.0");
    crate::site::let_background_work_run();
    assert_eq!(site.upstream.connections(), 0);
}

#[test]
fn a_busy_port_is_named_with_what_to_do() {
    let occupant = FakeRegistry::start();
    assert_mentions(
        &pullgate().listen([occupant.addr()]).refusal(),
        &[&occupant.host(), "in use", "--listen"],
    );
}

#[test]
fn an_unusable_data_directory_is_named_with_what_to_do() {
    let launch = pullgate();
    let file = launch.write("a-file", "");
    for directory in [file.clone(), file.join("below")] {
        assert_mentions(&launch.clone().data_dir(directory).refusal(), &["a-file", "--data-dir"]);
    }
}

#[test]
fn a_second_process_on_one_data_directory_is_refused_and_disturbs_nothing() {
    let site = Site::with_layer(4 * MIB, NEVER_GIVE_UP);
    let rest = site.upstream.hold(site.layer(), 2 * MIB);
    let download = site.app().blob_call("GET", site.layer()).open().read_to(MIB);
    assert_mentions(&site.gate.launch().refusal(), &[site.gate.data_dir().to_str().unwrap(), "another"]);
    rest.open();
    download.finish().delivers(site.layer());
    site.gate.wait_until_cached(site.layer());
}

#[test]
fn a_store_of_a_later_format_is_refused_and_left_alone() {
    let mut site = Site::start().warmed();
    site.gate.stop();
    let format = site.gate.data_dir().join("format");
    fs::write(&format, fs::read_to_string(&format).unwrap().replace('1', "99")).unwrap();
    let files = site.gate.files("");
    assert_mentions(&site.gate.launch().refusal(), &["format", "99"]);
    assert_eq!(site.gate.files(""), files);
}

#[test]
fn a_bad_flag_value_is_refused_by_name() {
    let cases = [
        ("--cache-size", "lots"),
        ("--tag-ttl", "soon"),
        ("--listen", "127.0.0.1:99999"),
        ("--tls", "maybe"),
    ];
    for (flag, value) in cases {
        assert_mentions(&pullgate().args([flag, value]).refusal(), &[flag, value]);
    }
}

#[test]
fn a_flag_outranks_a_variable_which_outranks_the_env_file() {
    let logs_json = |launch: testkit::Launch| launch.start().wait_for_log(&["listening on"]).starts_with('{');
    let launch = pullgate();
    let file = launch.write("settings", "# for machines\n\nPULLGATE_LOG_FORMAT=json\n");
    let launch = launch.env("PULLGATE_ENV_FILE", file);
    assert!(logs_json(launch.clone()));
    let launch = launch.env("PULLGATE_LOG_FORMAT", "text");
    assert!(!logs_json(launch.clone()));
    assert!(logs_json(launch.args(["--log-format", "json"])));
}

#[test]
fn sigterm_lets_downloads_and_uploads_finish_and_then_exits() {
    let port = ReservedPort::on_loopback();
    let image = testkit::Image::seeded("app", &[4 * MIB]);
    let mut site = Site::launched(image, |launch, _| {
        launch.listen([port.addr]).args(NEVER_GIVE_UP).args(["--drain-timeout", "10m"])
    });
    let rest = site.upstream.hold(site.layer(), 2 * MIB);
    let download = site.app().blob_call("GET", site.layer()).open().read_to(KIB);
    let (pushed, mine) = (Blob::seeded("pushed", KIB), site.gate.repo(MINE));
    let closing = mine.closing_call(&mine.start_upload(), &pushed);
    let mut upload = closing.header("content-length", KIB).header("expect", "100-continue").begin();
    upload.response().has_status(100);
    let mut idle = site.gate.client().call("GET", "/v2/").begin();
    idle.response().has_status(200);

    site.gate.terminate();
    wait_until("the port to close", || TcpStream::connect(port.addr).is_err());
    idle.wait_for_close();
    assert!(site.gate.is_running());
    rest.open();
    download.finish().delivers(site.layer());
    upload.write(&pushed.bytes);
    upload.response().has_status(201);
    drop(upload);
    assert!(site.gate.wait().success());
}

#[test]
fn a_drain_ends_at_its_deadline() {
    let mut site = Site::with_layer(4 * MIB, &[NEVER_GIVE_UP, &["--drain-timeout", "300ms"]].concat());
    site.upstream.on(site.layer(), |_, reply| reply.stall_at(MIB));
    let download = site.app().blob_call("GET", site.layer()).open();
    site.gate.stop();
    assert!(!download.finish().whole);
}

#[test]
fn healthcheck_tells_whether_the_server_answers() {
    let port = ReservedPort::on_loopback();
    let launch = pullgate().env("PULLGATE_LISTEN", port.addr.to_string());
    let healthy = || launch.command().arg("healthcheck").output().unwrap().status.success();
    assert!(!healthy());
    let _gate = launch.clone().listen([port.addr]).start();
    assert!(healthy());
}
