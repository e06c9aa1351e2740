//! The steps that the chart's pods run as root on a directory of the node's.

use std::fs;
use std::os::unix::fs::MetadataExt;

use testkit::disk::snapshot;
use testkit::{Launch, assert_mentions, wait_until};

use crate::site::pullgate;

/// The step that gives `data` to `owner`, and to the user who runs the tests.
fn own_cache(launch: &Launch, owner: &str) -> String {
    fs::create_dir_all(launch.path("data")).unwrap();
    format!("chart own-cache data {} {owner}", fs::metadata(launch.path("data")).unwrap().uid())
}

#[track_caller]
fn assert_is_left_alone(launch: &Launch, reason: &str) {
    let step = own_cache(launch, "ns/gate");
    let before = snapshot(&launch.path(""));
    assert_mentions(&launch.fails(&step), &[reason, "node.cacheDir"]);
    assert_mentions(&launch.run("chart remove-cache data ns/gate"), &["left alone"]);
    assert_eq!(snapshot(&launch.path("")), before);
}

#[test]
fn a_directory_with_other_files_in_it_is_neither_taken_over_nor_emptied() {
    for name in ["database", "format", "lock", "staging/theirs"] {
        let launch = pullgate();
        fs::create_dir_all(launch.path("data").join(name).parent().unwrap()).unwrap();
        launch.write(&format!("data/{name}"), "theirs");
        assert_is_left_alone(&launch, "not this release's");
    }
}

#[test]
fn the_store_of_a_server_outside_the_chart_is_left_alone() {
    let mut server = pullgate().start();
    server.stop();
    assert_is_left_alone(&server.launch(), "not this release's");
}

#[test]
fn the_cache_of_another_release_is_left_alone() {
    let launch = pullgate();
    launch.run(&own_cache(&launch, "other/gate"));
    launch.write("data/format", "pullgate store 1\n");
    assert_is_left_alone(&launch, "other/gate");
}

#[test]
fn only_the_stores_files_are_removed_and_only_once_its_server_has_stopped() {
    let launch = pullgate();
    launch.run(&own_cache(&launch, "ns/gate"));
    launch.write("data/notes", "theirs");
    let mut server = launch.start();
    let launch = server.launch();
    launch.run(&own_cache(&launch, "ns/gate"));
    let mut removal = launch
        .cli("chart remove-cache data ns/gate")
        .stdout(fs::File::create(launch.path("said")).unwrap())
        .spawn()
        .unwrap();
    wait_until("the removal to wait", || {
        fs::read_to_string(launch.path("said")).unwrap().contains("waiting")
    });
    assert!(server.data_dir().join("format").exists());

    server.stop();
    assert!(removal.wait().unwrap().success());
    launch.run("chart remove-cache data ns/gate");
    assert_eq!(snapshot(server.data_dir()).into_keys().collect::<Vec<_>>(), [launch.path("data/notes")]);
}
