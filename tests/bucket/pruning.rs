//! Pruning where another replica, or no replica, takes the pulls and pushes.

use testkit::{Blob, KIB, assert_mentions, wait_until};

use crate::push::pruning::{assert_gone, build, own_bytes, push_build, pushed, while_pulling};
use crate::push::retention::retaining;
use crate::site::MINE;
use crate::support::Fleet;

#[test]
fn rebuilds_leave_the_objects_of_one_and_no_pull_from_another_replica_fails() {
    let (fleet, builds) = (Fleet::new(), (0..20).map(build).collect::<Vec<_>>());
    let (one, other) = (fleet.replica(), fleet.replica());
    let (mine, launch) = (one.repo(MINE), one.launch());
    push_build(&mine, "dev", &builds[0]);
    while_pulling(&other, &builds, || {
        std::thread::scope(|scope| {
            let pushing =
                scope.spawn(|| builds[1..].iter().for_each(|image| push_build(&mine, "dev", image)));
            while !pushing.is_finished() {
                launch.run("prune --untagged");
            }
        });
    });
    wait_until("one build to be left", || {
        fleet.launch().run("prune --untagged");
        pushed(&launch).len() == 1
    });
    let stored = builds.iter().filter(|image| !fleet.kept_keys(&image.layers[1]).is_empty());
    assert_eq!(stored.count(), 1);
    fleet.replica().repo(MINE).pull("dev", &builds[19]);
}

#[test]
fn a_pull_under_way_on_another_replica_is_spared() {
    let fleet = Fleet::new();
    let (one, other, old) = (fleet.replica(), fleet.replica(), build(0));
    push_build(&one.repo(MINE), "dev", &old);
    other.repo(MINE).pull_manifest("dev", &old.manifest);
    push_build(&one.repo(MINE), "dev", &build(1));
    assert_mentions(&one.launch().remarks("prune --untagged"), &["spared", &old.manifest.digest]);
    old.blobs().for_each(|blob| drop(other.repo(MINE).pull_blob(blob)));
    assert!(pushed(&fleet.launch())[1]["lastPull"].is_string());
}

#[test]
fn retention_spares_what_another_replica_serves() {
    let fleet = Fleet::new();
    let launch = || retaining(fleet.launch(), "{match: dev, untagged: 2s}");
    let (one, other) = (launch().start(), launch().start());
    let pull_first = || other.repo(MINE).pull(&build(0).manifest.digest, &build(0));
    for number in 0..3 {
        push_build(&one.repo(MINE), "dev", &build(number));
        pull_first();
    }
    wait_until("the unused build to go", || {
        pull_first();
        fleet.kept_keys(&build(1).layers[1]).is_empty()
    });
    wait_until("the other to go", || fleet.kept_keys(&build(0).layers[1]).is_empty());
    assert_gone(&other.repo(MINE), &build(0));
}

#[test]
fn an_upload_that_began_earlier_can_be_closed_on_any_replica_after_prune() {
    let (fleet, slow) = (Fleet::new(), Blob::seeded("slow", KIB));
    let (one, other) = (fleet.replica(), fleet.replica());
    let upload = one.repo(MINE).start_upload();
    let upload = one.client().call("PATCH", &upload).body(slow.bytes.clone()).send().has_status(202);
    (0..2).for_each(|number| push_build(&one.repo(MINE), "dev", &build(number)));
    let left = format!("{:.1}KiB more", own_bytes(&build(0)) as f64 / KIB as f64);
    assert_mentions(&one.launch().remarks("prune --untagged"), &["1 image removed", &left]);
    other.repo(MINE).closing_call(upload.header("location"), &slow).send().has_status(201);
    other.repo(MINE).pull_blob(&slow);
}
