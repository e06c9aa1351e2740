//! The steps that the chart's pods run as root on a directory of the node's.

use std::fs;

use testkit::disk::snapshot;
use testkit::{assert_mentions, wait_until};

use crate::site::pullgate;

#[test]
fn a_directory_with_other_files_in_it_is_neither_taken_over_nor_removed() {
    for name in ["database", "format"] {
        let launch = pullgate();
        fs::create_dir(launch.path("other")).unwrap();
        launch.write(&format!("other/{name}"), "theirs");
        let before = snapshot(&launch.path(""));
        for step in ["own-cache other 1000", "remove-cache other"] {
            assert_mentions(&launch.fails(&format!("chart {step}")), &["not pullgate's"]);
        }
        assert_eq!(snapshot(&launch.path("")), before);
    }
}

#[test]
fn a_cache_is_removed_only_once_its_server_has_stopped() {
    let mut server = pullgate().start();
    let launch = server.launch();
    let mut removal = launch
        .cli("chart remove-cache data")
        .stdout(fs::File::create(launch.path("said")).unwrap())
        .spawn()
        .unwrap();
    wait_until("the removal to wait", || {
        fs::read_to_string(launch.path("said")).unwrap().contains("waiting")
    });
    assert!(server.data_dir().join("format").exists());

    server.stop();
    assert!(removal.wait().unwrap().success());
    assert!(!server.data_dir().exists());
    launch.run("chart remove-cache data");
}
