//! What a client skips, because it has it from another repository, is there in an outage too.

use testkit::{Blob, FakeRegistry, Image, Index, KIB, MIB, Pullgate, Reply, Repo, wait_until};

use crate::site::{MINE, NEVER_GIVE_UP, Site, hub, let_background_work_run};
use crate::yaml;

const OTHER: &str = "team/other";

/// An image that adds a layer to the site's.
fn derived(site: &Site) -> Image {
    Image::of_layers("derived", vec![site.layer().clone(), Blob::seeded("on top", KIB)])
}

fn pull_without_the_base(repo: &Repo, image: &Image) {
    repo.pull_manifest("v1", &image.manifest);
    repo.pull_blob(&image.config);
    repo.pull_blob(&image.layers[1]);
}

/// `name` is `registry/repository`.
pub fn is_linked(gate: &Pullgate, name: &str, blob: &Blob) -> bool {
    let records =
        [gate.record_file(blob), gate.data_dir().join("kept/records").join(blob.digest.replace(':', "/"))];
    records.iter().flat_map(std::fs::read_to_string).any(|record| record.contains(&format!("\"{name}\"")))
}

#[track_caller]
fn wait_until_linked(gate: &Pullgate, name: &str, blob: &Blob) {
    wait_until(&format!("{blob:?} to be linked to {name}"), || is_linked(gate, name, blob));
}

#[test]
fn a_skipped_base_layer_is_confirmed_and_not_downloaded_again() {
    for flags in [&[][..], &["--no-prefetch"]] {
        let mut site = Site::with_flags(flags).warmed();
        let image = derived(&site);
        site.upstream.add_image(OTHER, "v1", &image);
        pull_without_the_base(&hub(&site.gate, OTHER), &image);
        wait_until_linked(&site.gate, "docker.io/team/other", site.layer());
        assert_eq!(site.upstream.count(site.layer()), 0);
        site.upstream.stop();
        site.gate.restart();
        hub(&site.gate, OTHER).pull("v1", &image);
    }
}

#[test]
fn a_skipped_layer_from_another_registry_or_from_a_push_is_downloaded() {
    for was_pushed in [false, true] {
        let other = FakeRegistry::start();
        let site =
            Site::with_yaml(|hub| yaml::hub_at(&[hub]) + &yaml::another_mirror("b.test", &[other.url("")]));
        if was_pushed {
            site.gate.repo(MINE).push("v1", &site.image);
        } else {
            site.pull();
        }
        let (image, repo) = (derived(&site), site.gate.repo(OTHER).ns("b.test"));
        other.add_image(OTHER, "v1", &image);
        pull_without_the_base(&repo, &image);
        wait_until_linked(&site.gate, "b.test/team/other", site.layer());
        other.stop();
        repo.pull("v1", &image);
    }
}

#[test]
fn two_images_pulled_at_once_both_get_the_layer_that_is_asked_for_under_one() {
    for manifest_comes_first in [true, false] {
        let site = Site::with_layer(MIB, NEVER_GIVE_UP);
        let (image, other) = (derived(&site), hub(&site.gate, OTHER));
        site.upstream.add_image(OTHER, "v1", &image);
        let rest = site.upstream.hold(site.layer(), KIB);
        if manifest_comes_first {
            pull_without_the_base(&other, &image);
            let_background_work_run();
        }
        let download = site.app().blob_call("GET", site.layer()).open();
        if !manifest_comes_first {
            pull_without_the_base(&other, &image);
        }
        rest.open();
        download.finish().delivers(site.layer());
        wait_until_linked(&site.gate, "docker.io/team/other", site.layer());
        assert_eq!(site.upstream.count(site.layer()), 1);
    }
}

#[test]
fn an_image_that_the_client_has_under_another_name_needs_only_its_tag_resolved() {
    let site = Site::start();
    let index = Index::seeded("multi", &["amd64", "arm64"]);
    let [pulled, other_platform] = &index.images[..] else { unreachable!() };
    for repository in ["team/first", OTHER] {
        site.upstream.add_index(repository, "v1", &index);
    }
    let (first, other) = (hub(&site.gate, "team/first"), hub(&site.gate, OTHER));
    first.pull_manifest("v1", &index.manifest);
    first.pull(&pulled.manifest.digest, pulled);

    other.head_manifest("v1").describes(&index.manifest);
    pulled.blobs().for_each(|blob| wait_until_linked(&site.gate, "docker.io/team/other", blob));
    assert_eq!(site.upstream.count(other_platform.manifest.digest.as_str()), 0);
    site.upstream.stop();
    other.pull_manifest("v1", &index.manifest);
    other.pull(&pulled.manifest.digest, pulled);
}

#[test]
fn a_confirmation_that_fails_is_tried_again() {
    let site = Site::start().warmed();
    let image = derived(&site);
    site.upstream.add_image(OTHER, "v1", &image);
    site.upstream.times(4, format!("/{OTHER}/ {}", site.layer().digest), |_, _| Reply::status(503));
    pull_without_the_base(&hub(&site.gate, OTHER), &image);
    wait_until_linked(&site.gate, "docker.io/team/other", site.layer());
}

#[test]
fn naming_a_cached_layer_links_it_only_if_the_registry_has_it() {
    let liar = FakeRegistry::start();
    let site = Site::with_yaml(|hub| yaml::hub_at(&[hub]) + &yaml::another_mirror("b.test", &[liar.url("")]))
        .warmed();
    let image = derived(&site);
    liar.add_image(OTHER, "v1", &image);
    liar.on(site.layer(), |_, reply| reply.corrupt());
    site.upstream.add_manifest(OTHER, "v1", &image.manifest);

    for (registry, upstream) in [("b.test", &liar), ("docker.io", &site.upstream)] {
        let repo = site.gate.repo(OTHER).ns(registry);
        repo.pull_manifest("v1", &image.manifest);
        upstream.wait_for_request(format!("/{OTHER}/ {}", site.layer().digest));
        let_background_work_run();
        upstream.stop();
        repo.blob(site.layer()).is_error(503);
    }
}

#[test]
fn a_layer_that_clients_keep_skipping_is_not_the_first_to_be_evicted() {
    let site = Site::with_flags(&["--cache-size", "1MiB"]).warmed();
    let later = site.cache_blob("later", 100 * KIB);
    // Pulls within a second of each other count as one use.
    std::thread::sleep(std::time::Duration::from_millis(1100));
    site.pull_tag();
    let_background_work_run();
    for number in 0.. {
        if !site.gate.cached_file(&later).exists() {
            break;
        }
        site.cache_blob(&format!("crowd {number}"), 32 * KIB);
    }
    assert!(site.gate.has_cached(site.layer()));
}

#[test]
fn a_link_that_was_refused_once_is_made_at_a_later_pull() {
    let site = Site::with_flags(&["--no-prefetch"]).warmed();
    let (image, other) = (derived(&site), hub(&site.gate, OTHER));
    site.upstream.add_image(OTHER, "v1", &image);
    let path = format!("/{OTHER}/blobs/{}", site.layer().digest);
    site.upstream.answer(path.as_str(), Reply::error(403, "DENIED"));
    pull_without_the_base(&other, &image);
    site.upstream.wait_for_request(path.as_str());
    let_background_work_run();
    site.upstream.behave();
    wait_until("a pull to link the layer", || {
        other.pull_manifest("v1", &image.manifest);
        is_linked(&site.gate, "docker.io/team/other", site.layer())
    });
}
