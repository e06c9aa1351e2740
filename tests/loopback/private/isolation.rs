//! No other way leads to what a client's login has fetched.

use testkit::{Image, Reply, disk::files_under};

use super::support::*;
use crate::site::{MINE, pullgate};

#[test]
fn no_read_gives_it_to_a_client_without_a_login_or_with_another_tenants() {
    for registry in SCHEMES.map(Registry::start) {
        let gate = registry.gate(LONG_TTL);
        registry.pull_as_alice(&gate);
        registry.repo_as(&gate, BOB, OTHER).pull("v1", &registry.other);
        for is_down in [false, true] {
            if is_down {
                registry.server.stop();
            }
            registry
                .read_everything(&registry.repo(gate.client(), SECRET))
                .into_iter()
                .for_each(is_challenge);
            for login in [None, Some(BOB)] {
                let repo = registry.repo_as(&gate, login, SECRET);
                registry.read_everything(&repo).into_iter().for_each(|reply| drop(is_final_refusal(reply)));
            }
            for name in [OTHER, PUBLIC] {
                let repo = registry.repo_as(&gate, BOB, name);
                assert!(repo.blob(&registry.image.layers[0]).status >= 400);
                assert!(repo.manifest(&registry.image.manifest.digest).status >= 400);
            }
        }
        let spelled_out = format!("{}~private", registry.host());
        registry.assert_gets_nothing(&gate.repo(SECRET).ns(&spelled_out));
        registry.assert_gets_nothing(&gate.repo(&format!("{spelled_out}/{SECRET}")));
    }
}

#[test]
fn a_push_can_neither_mount_nor_name_it() {
    let registry = Registry::start(Scheme::Token);
    let (gate, name) = (registry.gate(LONG_TTL), format!("{}/{SECRET}", registry.host()));
    registry.pull_as_alice(&gate);
    let (mine, layer) = (gate.repo(MINE), &registry.image.layers[0]);
    mine.mount(layer, &name).has_status(202);
    mine.put_manifest("v1", &registry.image.manifest).has_error(400, "MANIFEST_BLOB_UNKNOWN");
    mine.blob(layer).has_status(404);
    assert!(!String::from_utf8_lossy(&gate.get("/v2/_catalog").body).contains("classified"));
}

#[test]
fn something_public_in_the_repository_or_a_404_proves_no_access() {
    let registry = Registry::start(Scheme::Basic);
    let (gate, open) = (registry.gate(LONG_TTL), registry.other.manifest.clone());
    let manifest = Reply::with_content(200, &open.media_type, open.bytes.clone());
    registry.server.answer("/manifests/open", manifest.header("docker-content-digest", &open.digest));
    registry.server.answer("/manifests/absent", Reply::error(404, "MANIFEST_UNKNOWN"));
    registry.pull_as_alice(&gate);
    // So that Bob's check cannot rest on the tag that Alice's did.
    registry.server.answer("/manifests/v1", Reply::error(404, "MANIFEST_UNKNOWN"));

    let bob = registry.repo_as(&gate, BOB, SECRET);
    bob.manifest("absent").has_status(404);
    bob.pull_manifest("open", &open);
    is_final_refusal(bob.blob(&registry.image.layers[0]));
    registry.repo_as(&gate, None, SECRET).pull_manifest("open", &open);
}

#[test]
fn a_login_page_proves_no_access() {
    let registry = Registry::start(Scheme::Basic);
    let gate = registry.gate(LONG_TTL);
    registry.pull_as_alice(&gate);
    registry.server.on("/v2/", |request, reply| match request.header("authorization") {
        Some(_) if reply.status == 401 => crate::site::login_page(),
        _ => reply,
    });
    registry.assert_gets_nothing(&registry.repo_as(&gate, BOB, SECRET));
}

#[test]
fn it_stays_private_when_the_flag_is_removed() {
    let registry = Registry::start(Scheme::Token);
    let mut first = registry.gate(&[]);
    registry.pull_as_alice(&first);
    first.launch().run(&format!("pin {}/{SECRET}:v1", registry.host()));
    first.stop();
    registry.server.stop();
    for flags in [&[][..], &["--offline"]] {
        let gate = registry.listed_by(pullgate()).data_dir(first.data_dir()).args(flags).start();
        let alice = gate.client().authorized(testkit::basic(ALICE.0, ALICE.1));
        let mut replies = registry.read_everything(&registry.repo(alice, SECRET));
        let referrers = replies.pop().unwrap();
        assert!(replies.iter().all(|reply| reply.status >= 400), "{replies:?}");
        assert!(referrers.status >= 400 || referrers.json()["manifests"] == serde_json::json!([]));
        assert!(!String::from_utf8_lossy(&gate.get("/").body).contains("classified"));
    }
}

/// A release without private images serves a blob to the names in its record, and finds tags and pins by the
/// directories of their registries. It takes no name with a `~` from a request or from the disk.
#[test]
fn on_disk_it_is_only_ever_under_a_name_that_is_no_host() {
    let registry = Registry::start(Scheme::Token);
    let (mut gate, host) = (registry.gate(&[]), registry.host());
    registry.pull_as_alice(&gate);
    registry.repo_as(&gate, ALICE, SECRET).referrers(&registry.image.manifest).has_status(200);
    let assert_private = |files: Vec<std::path::PathBuf>| {
        let (public, private) = (format!("{host}/acme"), format!("{host}~private/acme"));
        let mut mentions = 0;
        for file in files.iter().filter(|file| !file.to_string_lossy().contains("/blobs/")) {
            let text = format!("{} {}", file.display(), std::fs::read_to_string(file).unwrap());
            assert!(!text.contains(&public), "{text}");
            mentions += usize::from(text.contains(&private));
        }
        assert!(mentions >= registry.image.blobs().count() + 2);
    };
    let stored = |directory: &std::path::Path| {
        ["cache", "kept"].iter().flat_map(|it| files_under(&directory.join(it))).collect()
    };
    assert_private(stored(gate.data_dir()));
    gate.launch().run(&format!("pin {host}/{SECRET}:v1"));
    gate.stop();
    assert_private(stored(gate.data_dir()));
}

#[test]
fn bytes_that_a_public_image_shares_are_stored_and_downloaded_once() {
    let registry = Registry::start(Scheme::Token);
    let gate = registry.gate(LONG_TTL);
    let base = Image::of_layers("base", vec![registry.image.layers[0].clone()]);
    registry.server.add_image(PUBLIC, "base", &base);
    registry.pull_as_alice(&gate);
    registry.repo(gate.client(), PUBLIC).pull("base", &base);
    assert_eq!(registry.server.count(&base.layers[0]), 1);
    is_final_refusal(registry.repo_as(&gate, None, SECRET).blob(&base.layers[0]));
}

#[test]
fn the_status_page_and_the_metrics_never_name_it_and_the_log_does() {
    let registry = Registry::start(Scheme::Basic);
    let gate = registry.gate(LONG_TTL);
    let assert_unnamed = || {
        for page in ["/", "/?q=acme", "/metrics"] {
            assert!(!String::from_utf8_lossy(&gate.get(page).body).contains("classified"), "{page}");
        }
    };
    // Nothing is known of the repository yet.
    registry.server.times(2, "/manifests/", |_, _| Reply::status(503));
    registry.repo(gate.client(), SECRET).manifest("v1").has_status(503);
    is_final_refusal(registry.repo_as(&gate, None, SECRET).manifest("v1"));
    assert_unnamed();
    gate.get("/").mentions(&["needs_login"]);

    let (alice, layer) = (registry.repo_as(&gate, ALICE, SECRET), &registry.image.layers[0]);
    alice.pull_manifest("v1", &registry.image.manifest);
    let held = registry.server.hold(layer, 1);
    let download = alice.blob_call("GET", layer).open();
    assert_unnamed();
    held.open();
    download.finish().delivers(layer);
    assert_unnamed();
    gate.wait_for_log(&[SECRET, "fallback=needs_login"]);
}

#[test]
fn a_repository_that_turns_private_gives_its_tenant_the_new_tag_and_others_the_old_copy() {
    let registry = Registry::start(Scheme::Basic);
    let (gate, next) = (registry.gate(LONG_TTL), Image::small("next"));
    registry.repo(gate.client(), PUBLIC).pull("v1", &registry.other);
    registry.server.add_image(PUBLIC, "v1", &next);
    registry.server.on("/v2/public/", |request, reply| match request.header("authorization") {
        Some(_) => reply,
        None => Reply::challenge(r#"Basic realm="fake""#),
    });
    is_challenge(registry.repo(gate.client(), PUBLIC).manifest("v1"));
    registry.repo_as(&gate, ALICE, PUBLIC).pull("v1", &next);
    let nobody = registry.repo_as(&gate, None, PUBLIC);
    nobody.pull("v1", &registry.other);
    is_final_refusal(nobody.blob(&next.layers[0]));
}

#[test]
fn a_tag_that_turns_public_proves_no_access_to_the_others() {
    let registry = Registry::start(Scheme::Basic);
    let (gate, next) = (registry.gate(NO_TTL), testkit::Image::small("next"));
    registry.server.add_image(SECRET, "v2", &next);
    registry.pull_as_alice(&gate);
    registry.repo_as(&gate, ALICE, SECRET).pull("v2", &next);
    make_public(&registry, "v1", &registry.image);
    let_verdicts_expire();
    is_final_refusal(registry.repo_as(&gate, BOB, SECRET).blob(&next.layers[0]));
    registry.repo_as(&gate, ALICE, SECRET).pull("v2", &next);
}

#[test]
fn a_refusal_of_pullgates_own_login_does_not_make_a_public_tag_prove_access() {
    let (registry, own) = (Registry::start(Scheme::Basic), ("gate", "expired"));
    let file = crate::yaml::mirror(&registry.host(), &[registry.server.url("")])
        + &crate::yaml::login(&registry.server, own.0, own.1);
    let gate = pullgate().registries(file).arg("--forward-credentials").args(NO_TTL).start();
    registry.pull_as_alice(&gate);
    registry.server.answer("/manifests/v1", Reply::error(404, "MANIFEST_UNKNOWN"));
    make_public(&registry, "open", &registry.other);
    registry.server.on("/v2/", move |request, reply| match request.header("authorization") {
        Some(login) if login == testkit::basic(own.0, own.1) => Reply::challenge(r#"Basic realm="fake""#),
        _ => reply,
    });
    let bob = registry.repo_as(&gate, BOB, SECRET);
    bob.manifest("open");
    registry.server.stop();
    bob.blob(&registry.image.layers[0]).has_status(503);
}

fn make_public(registry: &Registry, tag: &str, image: &testkit::Image) {
    let manifest = &image.manifest;
    let reply = Reply::with_content(200, &manifest.media_type, manifest.bytes.clone());
    registry.server.answer(
        format!("/manifests/{tag}").as_str(),
        reply.header("docker-content-digest", &manifest.digest),
    );
}
