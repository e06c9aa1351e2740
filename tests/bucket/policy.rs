//! Replicas share the policy's record through the bucket.

use testkit::{Image, Index, Pullgate, wait_until};

use crate::site::{APP, hub, in_parallel};
use crate::support::Fleet;

const WAIT: &str = "images: [{match: docker.io, minAge: 72h}]";

fn replica_under(fleet: &Fleet, policy: &str) -> Pullgate {
    let launch = fleet.launch();
    let file = launch.write("policy.yaml", policy);
    launch.env("PULLGATE_POLICY", file).start()
}

#[test]
fn a_replica_with_an_empty_disk_serves_the_former_digests_that_others_recorded() {
    let (fleet, next) = (Fleet::new(), Image::small("next"));
    let tags: Vec<_> = (0..24).map(|number| format!("t{number}")).collect();
    let mut replicas = [(); 2].map(|()| replica_under(&fleet, WAIT));
    in_parallel(4, |worker| {
        for tag in tags.iter().skip(worker).step_by(4) {
            fleet.upstream.add_image(APP, tag, &fleet.image);
            hub(&replicas[worker % 2], APP).pull_manifest(tag, &fleet.image.manifest);
            fleet.upstream.add_image(APP, tag, &next);
            hub(&replicas[1 - worker % 2], APP).pull_manifest(tag, &fleet.image.manifest);
        }
    });
    replicas.iter_mut().for_each(Pullgate::kill);
    let fresh = replica_under(&fleet, WAIT);
    tags.iter().for_each(|tag| hub(&fresh, APP).pull(tag, &fleet.image));
}

#[test]
fn the_buckets_cached_tags_seed_the_record() {
    let fleet = Fleet::new();
    let gate = fleet.replica();
    hub(&gate, APP).pull("v1", &fleet.image);
    wait_until("the tag", || !fleet.bucket.list("cache/tags/").is_empty());
    fleet.upstream.add_image(APP, "v1", &Image::small("next"));
    hub(&replica_under(&fleet, WAIT), APP).pull("v1", &fleet.image);
}

#[test]
fn an_index_that_one_replica_served_vouches_for_its_children_at_another() {
    let (fleet, shared, bad) = (Fleet::new(), Image::small("shared"), Image::small("bad"));
    let good = Index::new([("amd64", shared.clone())]);
    let denied = Index::new([("amd64", shared.clone()), ("arm64", bad.clone())]);
    fleet.upstream.add_index(APP, "good", &good);
    fleet.upstream.add_index(APP, "bad", &denied);
    let [one, other] =
        [(); 2].map(|()| replica_under(&fleet, &format!("deny: ['{APP}@{}']", denied.manifest.digest)));
    hub(&other, APP).manifest(&shared.manifest.digest).has_status(403);
    hub(&one, APP).pull_manifest("good", &good.manifest);
    hub(&other, APP).pull(&shared.manifest.digest, &shared);
    hub(&other, APP).manifest(&bad.manifest.digest).has_status(403);
}

/// The fixture is of a released format, and must never be edited.
#[test]
fn a_record_of_format_1_is_read() {
    let (fleet, fixture) =
        (Fleet::new(), concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/policy-record-v1/bucket"));
    let gate = replica_under(&fleet, WAIT);
    gate.repo("dev/first").push("v1", &fleet.image);
    for file in testkit::disk::files_under(fixture.as_ref()) {
        fleet
            .bucket
            .write(file.strip_prefix(fixture).unwrap().to_str().unwrap(), std::fs::read(&file).unwrap());
    }
    fleet.upstream.add_image(APP, "v1", &Image::small("unknown to the record"));
    fleet.upstream.add_image(APP, "elsewhere", &Image::small("app"));
    hub(&gate, APP).pull("v1", &Image::small("app"));
}
