//! Private images in the bucket.

use testkit::{Accounts, Login, Pullgate, wait_until};

use crate::site::APP;
use crate::support::{Fleet, alone};
use crate::yaml;

const ALICE: Login = ("alice", "alices-password");

#[test]
fn replicas_share_a_private_image_and_its_token_and_the_bucket_has_it_under_no_public_name() {
    let fleet = Fleet::new();
    let (host, layer) = (fleet.upstream.host(), &fleet.image.layers[0]);
    Accounts::default().allow(ALICE, APP).guard_with_tokens(&fleet.upstream);
    let launch = || fleet.bucket.attach(alone().registries(yaml::mirror(&host, &[fleet.upstream.url("")])));
    let [one, other] = [(); 2].map(|()| launch().arg("--forward-credentials").start());
    let token = one.client().token_for(&host, Some(ALICE));
    let as_alice = |gate: &Pullgate| gate.client().authorized(&token).repo(APP).ns(&host);
    as_alice(&one).pull("v1", &fleet.image);
    fleet.image.blobs().for_each(|blob| fleet.wait_for_link(blob));
    wait_until("the tag", || !fleet.bucket.list("cache/tags/").is_empty());
    as_alice(&other).pull("v1", &fleet.image);
    assert_eq!(fleet.upstream.count(layer), 1);

    let name = format!("{host}/{APP}:v1");
    one.launch().run(&format!("pin {name}"));
    assert_eq!(launch().images()[0]["private"], true);
    for (key, _) in fleet.bucket.list("") {
        let text = format!("{key} {}", String::from_utf8_lossy(&fleet.bucket.read(&key).unwrap_or_default()));
        assert!(!text.contains(&format!("{host}/{APP}")) && !text.contains(ALICE.1), "{text}");
        // A release without private images must be able to parse every name in the journal.
        assert!(key != "journal" || (text.contains(".private.localhost/") && !text.contains('~')), "{text}");
    }
    fleet.upstream.stop();
    for stranger in
        [launch().start(), launch().arg("--offline").start(), launch().arg("--forward-credentials").start()]
    {
        for repo in [stranger.repo(APP).ns(&host), as_alice(&stranger)] {
            assert!(repo.manifest("v1").status >= 400 && repo.blob(layer).status >= 400);
        }
    }

    one.launch().run(&format!("rm {name}"));
    wait_until("the other replica to remove it", || !other.cached_file(layer).exists());
    assert!(as_alice(&other).blob(layer).status >= 400);
}
