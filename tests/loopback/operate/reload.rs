//! Files change under a running server.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use testkit::{Blob, FakeRegistry, Image, KIB, Pullgate, Reply, TestCa, basic, wait_until};

use super::files::{File, Mounted, tls_files, user};
use crate::site::{APP, NEVER_GIVE_UP, hub, in_parallel, pullgate, registry_with};
use crate::yaml;

fn registries(text: String) -> [File; 1] {
    [("registries.yaml", text)]
}

fn start(mounted: &Mounted) -> Pullgate {
    pullgate().env("PULLGATE_REGISTRIES", mounted.path("registries.yaml")).start()
}

#[track_caller]
fn wait_for_reloads(gate: &Pullgate, count: u32) {
    let done = || gate.metric(r#"reloads_total result="ok" configuration="registries""#);
    wait_until("a reload", || done() >= count.into());
}

/// Returns the logins that the upstream takes, for the test to change.
fn take_passwords(upstream: &FakeRegistry, passwords: &[&str]) -> Arc<Mutex<Vec<String>>> {
    let logins = Arc::new(Mutex::new(passwords.iter().map(|it| basic("robot", it)).collect::<Vec<_>>()));
    let accepted = logins.clone();
    upstream.on("", move |request, reply| {
        let is_accepted =
            accepted.lock().unwrap().iter().any(|it| request.header("authorization") == Some(it));
        if is_accepted { reply } else { Reply::challenge(r#"Basic realm="fake""#) }
    });
    logins
}

#[test]
fn a_password_and_a_certificate_are_rotated_under_load_with_no_failed_request() {
    const PULLERS: usize = 4;
    let (ca, image) = (TestCa::generate(), Image::small("app"));
    let (upstream, long) = (registry_with(&image), Blob::seeded("long", 512 * KIB));
    upstream.add_blob(APP, &long);
    let (logins, release) = (take_passwords(&upstream, &["old", "new"]), upstream.hold(&long, 256 * KIB));
    let secret = |password, names| {
        let file = yaml::hub_at(&[&upstream]) + &yaml::login(&upstream, "robot", password);
        [&registries(file)[..], &tls_files(&ca.issue(names))].concat()
    };
    let mounted = Mounted::with(&secret("old", &["localhost"]));
    let launch = pullgate().env("PULLGATE_REGISTRIES", mounted.path("registries.yaml"));
    let launch = launch.env("PULLGATE_TLS_CERT", mounted.path("tls.crt"));
    // A held tag must not stand in for a request that failed.
    let gate = launch
        .env("PULLGATE_TLS_KEY", mounted.path("tls.key"))
        .arg("--strict-tags")
        .args(NEVER_GIVE_UP)
        .start();
    let client = |name| gate.client().tls(name, ca.pem().as_bytes());
    let app = client("localhost").repo(APP);
    let download = app.blob_call("GET", &long).open().read_to(KIB);
    assert!(client("renewed.test").connect().is_err());

    let (pulls, done) = (AtomicUsize::new(0), AtomicBool::new(false));
    let wait_for_pulls = || {
        let enough = pulls.load(SeqCst) + 5 * PULLERS;
        wait_until("more pulls", || pulls.load(SeqCst) >= enough);
    };
    let rotate = || {
        wait_for_pulls();
        mounted.swap(&secret("new", &["localhost", "renewed.test"]));
        logins.lock().unwrap().remove(0);
        wait_until("the new certificate", || client("renewed.test").connect().is_ok());
        wait_for_pulls();
    };
    in_parallel(PULLERS + 1, |number| {
        if number == PULLERS {
            let rotated = std::panic::catch_unwind(std::panic::AssertUnwindSafe(rotate));
            done.store(true, SeqCst);
            return rotated.unwrap();
        }
        while !done.load(SeqCst) {
            let cold = Blob::seeded(&format!("cold {}", pulls.fetch_add(1, SeqCst)), KIB);
            upstream.add_blob(APP, &cold);
            app.pull_manifest("v1", &image.manifest);
            app.pull_blob(&cold);
        }
    });
    release.open();
    download.finish().delivers(&long);
}

#[test]
fn a_refusal_has_the_files_read_again_at_once() {
    for status in [401, 403] {
        let image = Image::small("app");
        let upstream = registry_with(&image);
        let file =
            |password| registries(yaml::hub_at(&[&upstream]) + &yaml::login(&upstream, "robot", password));
        let (mounted, rotated) = (Arc::new(Mounted::with(&file("old"))), file("new"));
        let gate = start(&mounted);
        // The file changes while the request is under way, too late for any poll.
        upstream.on("", move |request, reply| match request.header("authorization") {
            None => Reply::challenge(r#"Basic realm="fake""#),
            Some(login) if login == basic("robot", "new") => reply,
            Some(_) => {
                mounted.swap(&rotated);
                Reply::error(status, "DENIED")
            }
        });
        hub(&gate, APP).pull_manifest("v1", &image.manifest);
    }
}

#[test]
fn a_hang_up_reloads_and_does_not_end_the_server() {
    let unchanged = Mounted::with(&registries(String::new()));
    let mut gate = start(&unchanged);
    gate.hang_up();
    wait_for_reloads(&gate, 1);
}

#[test]
fn a_broken_file_is_reported_and_the_old_configuration_stays() {
    let image = Image::small("app");
    let upstream = registry_with(&image);
    let mounted = Mounted::with(&registries(yaml::hub_at(&[&upstream])));
    let gate = start(&mounted);
    mounted.swap(&registries("mirrors:\n\tdocker.io:\n".into()));
    gate.wait_for_log(&["ERROR", "registries.yaml:2", "tab"]);
    hub(&gate, APP).pull("v1", &image);
    gate.get("/readyz").has_status(200);
    assert!(String::from_utf8_lossy(&gate.get("/").body).contains("registries.yaml:2"));
    let is_ok = || gate.metric(r#"configuration_ok configuration="registries""#);
    assert_eq!(is_ok(), 0.0);

    mounted.swap(&registries(yaml::hub_at(&[&upstream]) + "  a.test:\n    endpoints: []\n"));
    gate.wait_for_log(&["WARN", "registries.yaml:5", "endpoints"]);
    assert_eq!(is_ok(), 1.0);
}

#[test]
fn a_changed_rewrite_leaves_no_old_tag_answering() {
    let (old, new, upstream) = (Image::small("old"), Image::small("new"), FakeRegistry::start());
    upstream.add_image("old/app", "v1", &old);
    upstream.add_image("new/app", "v1", &new);
    let file = |to| registries(yaml::hub_at(&[&upstream]) + &yaml::rewrite(&[("^team/", to)]));
    let mounted = Mounted::with(&file("old/"));
    let gate = pullgate()
        .env("PULLGATE_REGISTRIES", mounted.path("registries.yaml"))
        .args(["--tag-ttl", "1h"])
        .start();
    hub(&gate, APP).pull("v1", &old);

    mounted.swap(&file("new/"));
    wait_for_reloads(&gate, 1);
    hub(&gate, APP).pull("v1", &new);
    mounted.swap(&file("absent/"));
    wait_for_reloads(&gate, 2);
    hub(&gate, APP).manifest("v1").is_error(404);
}

#[test]
fn a_certificate_that_the_file_names_is_followed() {
    let (ca, image) = (TestCa::generate(), Image::small("app"));
    let upstream = registry_with(&image).with_tls(&ca.issue_for_loopback(), None);
    let mounted = Mounted::with(&[("ca.crt", TestCa::generate().pem())]);
    let settings =
        yaml::config(&upstream.host(), &format!("tls: {{ ca_file: {:?} }}", mounted.path("ca.crt")));
    let gate = pullgate().registries(yaml::hub_at(&[&upstream]) + &settings).start();
    hub(&gate, APP).manifest("v1").is_error(503);
    mounted.swap(&[("ca.crt", ca.pem())]);
    wait_for_reloads(&gate, 1);
    hub(&gate, APP).pull("v1", &image);
}

#[test]
fn a_changed_htpasswd_file_ends_the_old_password() {
    let mounted = Mounted::with(&[("htpasswd", user("ci", "old"))]);
    let gate = pullgate().env("PULLGATE_HTPASSWD", mounted.path("htpasswd")).start();
    let ping = |password| gate.client().authorized(basic("ci", password)).get("/v2/").status;
    assert_eq!([ping("old"), ping("new")], [200, 401]);
    mounted.swap(&[("htpasswd", user("ci", "new"))]);
    wait_until("the new password to work", || ping("new") == 200);
    assert_eq!(ping("old"), 401);
}
