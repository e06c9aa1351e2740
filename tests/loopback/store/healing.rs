//! Damage on disk is a miss, never a wrong answer.

use std::fs;
use std::path::Path;
use std::process::Output;

use rustix::process::{Pid, Resource, Rlimit, prlimit};
use testkit::disk::{flip_a_byte, truncate};
use testkit::{Image, Index, KIB, MIB, Pullgate, assert_mentions, wait_until};

use crate::site::{MINE, Site, hub};

const DAMAGES: [fn(&Path); 5] = [
    |file| fs::remove_file(file).unwrap(),
    |file| truncate(file, 0),
    |file| truncate(file, 10),
    |file| fs::write(file, [fs::read(file).unwrap(), b"more".into()].concat()).unwrap(),
    |file| fs::write(file, vec![b'x'; file.metadata().unwrap().len() as usize]).unwrap(),
];

pub fn verify(gate: &Pullgate, flags: &[&str]) -> Output {
    gate.launch().command().arg("verify").args(flags).output().unwrap()
}

#[test]
fn a_cached_blob_that_is_deleted_truncated_or_overwritten_is_refetched_once() {
    for (damage, while_running) in DAMAGES.into_iter().flat_map(|damage| [(damage, true), (damage, false)]) {
        let mut site = Site::with_layer(MIB, &[]).warmed();
        site.pull_layer();
        if !while_running {
            site.gate.stop();
        }
        // A change within the file system's tick would leave the file's time as it was.
        std::thread::sleep(std::time::Duration::from_millis(20));
        damage(&site.gate.cached_file(site.layer()));
        if !while_running {
            site.gate.restart();
        }
        site.pull_layer();
        site.gate.wait_until_cached(site.layer());
        site.pull_layer();
        assert_eq!(site.upstream.count(site.layer()), 1);
    }
}

#[test]
fn damaged_manifests_records_and_tags_are_misses() {
    for damage in DAMAGES {
        for directory in ["cache/blobs", "cache/records", "cache/tags"] {
            let mut site = Site::start().warmed();
            site.gate.stop();
            site.gate.files(directory).iter().for_each(|file| damage(file));
            site.gate.restart();
            let site = site.warmed();
            site.upstream.stop();
            site.pull();
        }
    }
}

#[test]
fn a_cache_directory_that_is_removed_while_serving_comes_back() {
    let site = Site::start().warmed();
    fs::remove_dir_all(site.gate.data_dir().join("cache")).unwrap();
    site.pull();
    site.gate.wait_until_cached(site.layer());
}

#[test]
fn the_start_sweeps_its_own_temporary_files_and_steps_over_strays() {
    let mut site = Site::start().warmed();
    site.gate.kill();
    let empty_download = format!("cache/partial/{}.0", site.layer().digest.replace(':', "-"));
    let temporary = ["staging/pullgate-left-over", &empty_download];
    let strays =
        ["staging/notes.txt", "cache/partial/notes", "cache/blobs/sha256/notes.txt", "cache/tags/.DS_Store"];
    for name in temporary.iter().chain(&strays) {
        fs::write(site.gate.data_dir().join(name), "").unwrap();
    }
    site.upstream.stop();
    site.gate.restart();
    site.pull();
    assert_eq!(temporary.map(|name| site.gate.data_dir().join(name).exists()), [false; 2]);
}

#[test]
fn a_slow_read_completes_when_its_file_is_deleted_and_both_repositories_recover() {
    let site = Site::with_layer(32 * MIB, &[]).warmed();
    site.upstream.add_blob("team/other", site.layer());
    let slow_read = hub(&site.gate, "team/other").blob_call("GET", site.layer()).open().read_to(KIB);
    fs::remove_file(site.gate.cached_file(site.layer())).unwrap();
    site.pull_layer();
    slow_read.finish().delivers(site.layer());
    hub(&site.gate, "team/other").pull_blob(site.layer());
    assert_eq!(site.upstream.count(site.layer()), 1);
}

#[test]
fn a_file_truncated_under_a_reader_cuts_that_response_and_nothing_else() {
    for flags in [&[][..], &["--no-sendfile"]] {
        let site = Site::with_layer(32 * MIB, flags).warmed();
        let slow_read = site.app().blob_call("GET", site.layer()).open().read_to(KIB);
        truncate(&site.gate.cached_file(site.layer()), 16 * MIB);
        assert!(!slow_read.finish().whole);
        site.pull_layer();
    }
}

#[test]
fn a_write_that_fails_part_way_does_not_reach_the_client_and_caching_comes_back() {
    // Ignoring the signal turns the file size limit into an error from `write`.
    let ignoring_sigxfsz = ["sh", "-c", r#"trap "" XFSZ; exec "$@""#, "sh"];
    let site =
        Site::launched(Image::seeded("app", &[8 * MIB]), |launch, _| launch.wrapped_in(ignoring_sigxfsz));
    let limit_files_to = |current| {
        prlimit(Pid::from_raw(site.gate.pid() as i32), Resource::Fsize, Rlimit { current, maximum: None })
    };
    limit_files_to(Some(MIB as u64)).unwrap();
    crate::site::in_parallel(3, |_| site.pull_layer());
    assert!(!site.gate.has_cached(site.layer()));

    limit_files_to(None).unwrap();
    wait_until("caching to come back", || site.pull_layer().header("cache-status") == "pullgate; hit");
}

#[test]
fn links_that_cannot_be_saved_do_not_keep_the_upstream_busy() {
    let ignoring_sigxfsz = ["sh", "-c", r#"trap "" XFSZ; exec "$@""#, "sh"];
    let site = Site::launched(Image::small("app"), |launch, _| launch.wrapped_in(ignoring_sigxfsz));
    let (index, names) = (Index::seeded("shared", &["amd64"]), ["team/a", "team/b", "team/c"]);
    names.iter().for_each(|name| site.upstream.add_index(name, "v1", &index));
    hub(&site.gate, names[0]).pull_index("v1", &index);
    let nothing = Rlimit { current: Some(0), maximum: None };
    prlimit(Pid::from_raw(site.gate.pid() as i32), Resource::Fsize, nothing).unwrap();

    let child = &index.images[0].manifest;
    site.upstream.forget_requests();
    for name in &names[1..] {
        hub(&site.gate, name).pull_manifest("v1", &index.manifest);
    }
    site.upstream.wait_for_request(child);
    crate::site::let_background_work_run();
    assert!(site.upstream.count(child) <= 8, "{} requests", site.upstream.count(child));
}

#[test]
fn the_scrub_finds_silent_corruption() {
    let site = Site::with_layer(MIB, &["--scrub-interval", "1s"]).warmed();
    flip_a_byte(&site.gate.cached_file(site.layer()));
    wait_until("the scrub to remove the blob", || !site.gate.cached_file(site.layer()).exists());
    site.pull();
    assert_eq!(site.upstream.count("/blobs/"), 1);
}

#[test]
fn verify_finds_silent_corruption_beside_a_server_and_without_one() {
    for beside_a_server in [true, false] {
        let mut site = Site::start().warmed();
        if !beside_a_server {
            site.gate.stop();
        }
        assert!(verify(&site.gate, &[]).status.success());
        flip_a_byte(&site.gate.cached_file(site.layer()));
        let report = verify(&site.gate, &["--json"]);
        assert!(!report.status.success());
        let findings: serde_json::Value = serde_json::from_slice(&report.stdout).unwrap();
        assert_mentions(&findings.to_string(), &[&site.layer().digest]);

        if !beside_a_server {
            site.gate.restart();
        }
        site.pull();
        assert!(verify(&site.gate, &[]).status.success());
    }
}

#[test]
fn damaged_pushed_content_is_reported_never_served_and_repaired_by_pushing_again() {
    for damage in DAMAGES.into_iter().chain([flip_a_byte as fn(&Path)]) {
        let (site, image) = (Site::start(), Image::small("mine"));
        let (mine, layer) = (site.gate.repo(MINE), &image.layers[0]);
        mine.push("v1", &image);
        damage(&site.gate.kept_file(layer));
        for _ in ["found", "still reported"] {
            let report = verify(&site.gate, &[]);
            assert!(!report.status.success());
            assert_mentions(&String::from_utf8_lossy(&report.stdout), &[&layer.digest]);
        }
        mine.blob(layer).is_error(404).mentions(&["damaged"]);
        mine.head_blob(layer).has_status(404);

        mine.push("v1", &image);
        mine.pull("v1", &image);
        assert!(verify(&site.gate, &[]).status.success());
    }
}

#[test]
fn damaged_pushed_content_is_not_served_even_before_any_check() {
    for damage in DAMAGES {
        let (mut site, image) = (Site::start(), Image::small("mine"));
        site.gate.repo(MINE).push("v1", &image);
        site.gate.stop();
        for blob in [&image.manifest, &image.layers[0]] {
            damage(&site.gate.kept_file(blob));
        }
        site.gate.restart();
        site.gate.repo(MINE).manifest("v1").is_error(404).mentions(&["damaged"]);
        site.gate.repo(MINE).blob(&image.layers[0]).is_error(404).mentions(&["damaged"]);
    }
}
