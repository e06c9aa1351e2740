//! `deny`.

use testkit::{Image, Index};

use super::support::{NO_RULES, WAIT, listing, move_tag, set_policy, site_under};
use crate::site::{APP, MINE, hub};

#[test]
fn a_denied_digest_is_refused_outright_under_every_tag_and_repository_even_when_cached() {
    let site = site_under(NO_RULES, &[]).warmed();
    let digest = &site.image.manifest.digest;
    site.upstream.add_image(APP, "alias", &site.image);
    site.upstream.add_image("other/copy", "v1", &site.image);
    site.app().pull(digest, &site.image);
    set_policy(&site.gate, &(listing("deny", digest) + &listing("approve", digest)));
    for (repo, reference) in [(APP, "v1"), (APP, "alias"), (APP, digest), ("other/copy", "v1")] {
        hub(&site.gate, repo)
            .manifest(reference)
            .has_error(403, "DENIED")
            .mentions(&["denied by line 1", digest]);
        hub(&site.gate, repo).head_manifest(reference).has_status(403);
    }
    for blob in site.image.blobs().chain([&site.image.manifest]) {
        site.app().blob(blob).has_status(403);
        site.app().head_blob(blob).has_status(403);
    }
    site.gate.wait_for_log(&["status=403", "fallback=policy"]);
    set_policy(&site.gate, NO_RULES);
    site.pull();
}

#[test]
fn a_tag_at_a_denied_digest_goes_back_to_the_one_before_in_either_mode() {
    for rules in [NO_RULES, "images: [{match: docker.io, frozenTags: x, mode: warn}]\n"] {
        let site = site_under(rules, &[]).warmed();
        let bad = move_tag(&site.upstream, "bad");
        site.app().pull("v1", &bad);
        set_policy(&site.gate, &(listing("deny", &bad.manifest.digest) + rules));
        site.pull();
        assert_eq!(site.gate.metric(r#"policy_waiting_tags mode="enforce" reason="denied""#), 1.0);
        let fixed = move_tag(&site.upstream, "fixed");
        site.app().pull("v1", &fixed);
    }
}

#[test]
fn a_denied_tag_is_refused_without_a_request_and_its_digest_is_not() {
    let site = site_under(&format!("deny: ['{APP}:v1']"), &[]);
    site.app().manifest("v1").has_error(403, "DENIED");
    assert_eq!(site.upstream.count(""), 0);
    site.app().pull(&site.image.manifest.digest, &site.image);
}

#[test]
fn the_children_of_a_denied_index_are_denied_unless_an_accepted_index_names_them() {
    let (shared, own, bad) = (Image::small("shared"), Image::small("own"), Image::small("bad"));
    let good_index = Index::new([("amd64", shared.clone()), ("arm64", own)]);
    let bad_index = Index::new([("amd64", shared.clone()), ("arm64", bad.clone())]);
    let denial = listing("deny", &bad_index.manifest.digest);
    for good_was_pulled_first in [true, false] {
        let mut site = site_under(NO_RULES, &[]);
        site.upstream.add_index(APP, "good", &good_index);
        site.upstream.add_index(APP, "bad", &bad_index);
        site.upstream.add_image(APP, "retagged", &bad);
        if good_was_pulled_first {
            site.app().pull_index("good", &good_index);
        }
        set_policy(&site.gate, &denial);
        if !good_was_pulled_first {
            site.app().manifest(&shared.manifest.digest).has_status(403);
            site.app().pull_index("good", &good_index);
        }
        for _ in 0..2 {
            site.app().pull(&shared.manifest.digest, &shared);
            site.app().manifest(&bad.manifest.digest).has_status(403).mentions(&[&bad_index.manifest.digest]);
            site.app().manifest("retagged").has_status(403);
            site.gate.launch().cli(&format!("rm {APP}@{}", bad_index.manifest.digest)).output().unwrap();
            site.upstream.stop();
            site.gate.restart();
        }
    }
}

#[test]
fn a_layer_that_a_denied_image_shares_with_a_good_one_is_still_served() {
    let site = site_under(NO_RULES, &[]);
    let bad = Image::of_layers("bad", vec![site.layer().clone(), testkit::Blob::seeded("payload", 100)]);
    site.upstream.add_image(APP, "bad", &bad);
    set_policy(&site.gate, &listing("deny", &bad.manifest.digest));
    site.pull();
    site.app().blob(&bad.layers[1]).has_status(403);
}

#[test]
fn a_tag_whose_index_names_a_denied_manifest_stays_at_its_former_digest() {
    let site = site_under(NO_RULES, &[]).warmed();
    let index = Index::seeded("next", &["amd64", "arm64"]);
    site.upstream.add_index(APP, "v1", &index);
    set_policy(&site.gate, &listing("deny", &index.images[1].manifest.digest));
    site.pull();
}

#[test]
fn a_denied_image_cannot_be_mounted_pushed_or_pulled_from_a_pushed_repository() {
    let site = site_under(WAIT, &[]).warmed();
    let (mine, from) = (site.gate.repo(MINE), format!("docker.io/{APP}"));
    site.gate.repo("dev/before").mount(site.layer(), &from).has_status(201);
    site.gate.repo("dev/before").push("v1", &site.image).has_status(201);
    set_policy(&site.gate, &listing("deny", &site.image.manifest.digest));
    mine.mount(site.layer(), &from).has_status(202);
    mine.push_blobs(&site.image);
    mine.put_manifest("v1", &site.image.manifest).has_error(403, "DENIED");
    site.gate.repo("dev/before").manifest("v1").has_status(403);
    let wrapper = Index::new([("amd64", site.image.clone())]);
    site.gate.repo(APP).put_manifest("v2", &wrapper.manifest).has_status(403);
    site.gate.repo("dev/before").delete_manifest(&site.image.manifest.digest).has_status(202);
}

#[test]
fn a_tag_whose_platform_has_a_denied_layer_stays_at_its_former_digest() {
    let site = site_under(NO_RULES, &[]).warmed();
    let index = Index::seeded("next", &["amd64", "arm64"]);
    site.upstream.add_index(APP, "v1", &index);
    set_policy(&site.gate, &listing("deny", &index.images[1].layers[0].digest));
    site.pull();
}

#[test]
fn listed_digests_that_the_registry_lacks_are_asked_for_once_and_hide_no_other_entry() {
    let index = Index::seeded("bad", &["amd64"]);
    let gone: Vec<_> = (0..200_u8).map(|number| testkit::sha256(&[number])).collect();
    let entries = [&index.manifest.digest].into_iter().chain(&gone).map(|it| format!("- {APP}@{it}\n"));
    let mut site = site_under(&format!("deny:\n{}", entries.collect::<String>()), &[]);
    site.upstream.add_index(APP, "bad", &index);
    testkit::wait_until("the child", || site.app().manifest(&index.images[0].manifest.digest).status == 403);
    testkit::wait_until("every entry", || {
        site.pull_tag().status == 200 && gone.iter().all(|it| site.upstream.count(&**it) > 0)
    });
    site.gate.restart();
    site.upstream.forget_requests();
    site.pull();
    // A few may have been under way.
    assert!(gone.iter().filter(|it| site.upstream.count(&***it) > 0).count() <= 8);
}
