//! One mirror that speaks for several registries.

use testkit::{FakeRegistry, Image, Reply};

use crate::site::{APP, Site, pullgate, registry_with};
use crate::yaml;

#[test]
fn a_mirrors_word_for_one_registry_does_not_open_bytes_held_for_another() {
    let site = Site::with_yaml(|mirror| yaml::mirror("*", &[mirror.url("")]));
    site.gate.repo(APP).ns("private.test").pull_blob(site.layer());
    site.gate.wait_until_cached(site.layer());

    // The other registry claims the blob, but cannot supply it.
    site.upstream.answer("GET /blobs/", Reply::error(404, "BLOB_UNKNOWN"));
    site.gate.repo(APP).ns("other.test").blob(site.layer()).is_error(404);
}

#[test]
fn a_refusal_from_a_parent_pullgate_is_not_asked_again_as_docker_hub() {
    let (hub, other) = (registry_with(&Image::small("hub")), FakeRegistry::start());
    other.answer("/manifests/", Reply::json(200, &serde_json::json!({"schemaVersion": 1})));
    let parent = pullgate()
        .registries(yaml::hub_at(&[&hub]) + &yaml::another_mirror("other.test", &[other.url("")]))
        .start();
    let child = pullgate().registries(yaml::mirror("*", &[format!("http://{}", parent.addr())])).start();

    child.repo(APP).ns("other.test").manifest("v1").is_error(400).mentions(&["schema 1"]);
    assert_eq!(hub.count(""), 0);
}
