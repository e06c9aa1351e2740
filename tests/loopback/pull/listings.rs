//! Tag lists and referrers that come from an upstream.

use serde_json::{Value, json};
use testkit::media_type::OCI_INDEX;
use testkit::{FakeRegistry, Image, Index, Reply};

use crate::site::{APP, MINE, NEVER_GIVE_UP, Site, hub, pullgate, registry_with};
use crate::yaml;

const SIGNATURE: &str = "application/vnd.test.signature";

fn digests(listing: &Value) -> Vec<&str> {
    listing["manifests"].as_array().unwrap().iter().map(|entry| entry["digest"].as_str().unwrap()).collect()
}

#[test]
fn every_page_of_tags_arrives_under_the_name_that_the_client_used() {
    const INNER: &str = "docker-internal/rancher/x";
    let all: Vec<_> = (0..120).map(|number| format!("t{number:03}")).collect();
    for absolute_links in [true, false] {
        let site = Site::with_yaml(|upstream| {
            yaml::mirror("a.test", &[upstream.url("")]) + &yaml::rancher_rewrite()
        });
        let (tags, base) = (all.clone(), if absolute_links { site.upstream.url("") } else { String::new() });
        site.upstream.on(format!("/v2/{INNER}/tags/list"), move |request, _| {
            let cursor = request.parameter("next_page");
            let page = [None, Some("gA=="), Some("gQ==")]
                .iter()
                .position(|known| *known == cursor.as_deref())
                .unwrap();
            let reply = Reply::json(200, &json!({ "name": INNER, "tags": tags.chunks(50).nth(page) }));
            match ["gA%3D%3D", "gQ%3D%3D"].get(page) {
                Some(next) => reply.header(
                    "link",
                    format!(r#"<{base}{}?next_page={next}&n=50>; rel="next""#, request.path()),
                ),
                None => reply,
            }
        });

        for first_page in ["", "&n=50", "&n=7"] {
            let mut next = Some(format!("/v2/rancher/x/tags/list?ns=a.test{first_page}"));
            let mut seen = Vec::new();
            while let Some(path) = next {
                assert!(
                    path.starts_with("/v2/rancher/x/tags/list?") && !path.contains("docker-internal"),
                    "{path}"
                );
                let page = site.gate.get(&path).has_status(200);
                assert_eq!(page.json()["name"], "rancher/x");
                seen.extend(page.json()["tags"].as_array().unwrap().clone());
                assert!(seen.len() <= all.len());
                next = page.next_page();
            }
            assert_eq!(seen, all);
        }
    }
}

#[test]
fn n_and_last_apply_to_an_upstream_s_tags() {
    let site = Site::start();
    for tag in ["a", "b", "c", "d"] {
        site.upstream.add_manifest(APP, tag, &site.image.manifest);
    }
    assert_eq!(site.app().get("tags/list?n=2&last=a").json(), json!({ "name": APP, "tags": ["b", "c"] }));
    let none = site.app().get("tags/list?n=0");
    assert_eq!((&none.json()["tags"], none.next_page()), (&json!([]), None));
    hub(&site.gate, "team/unknown").get("tags/list").has_error(404, "NAME_UNKNOWN");
}

#[test]
fn a_null_tag_list_becomes_an_empty_one() {
    let site = Site::start();
    site.upstream.answer("/tags/list", Reply::json(200, &json!({ "name": APP, "tags": null })));
    assert_eq!(site.app().get("tags/list").json()["tags"], json!([]));
}

#[test]
fn pages_that_link_in_a_circle_are_not_followed_for_ever() {
    let site = Site::start();
    site.upstream.on("/tags/list", |request, reply| {
        reply.header("link", format!(r#"<{}?again>; rel="next""#, request.path()))
    });
    let listing = site.app().get("tags/list");
    assert!(listing.whole && [200, 502].contains(&listing.status), "{listing:?}");
}

#[test]
fn a_link_to_another_host_is_not_given_the_login() {
    let site = Site::with_login("robot", "hunter2");
    site.upstream.require_login("robot", "hunter2");
    let elsewhere = crate::site::registry_with(&site.image);
    let link = format!(r#"<{}>; rel="next""#, elsewhere.url("/v2/team/app/tags/list?last=v0"));
    site.upstream.once("/tags/list", move |_, reply| reply.header("link", &link));
    if let Some(next) = site.app().get("tags/list").next_page() {
        site.gate.get(&next);
    }
    assert!(!elsewhere.was_sent_a_password());
}

#[test]
fn held_tags_are_listed_while_the_upstream_is_gone() {
    let site = Site::start().warmed();
    site.upstream.stop();
    assert_eq!(site.app().get("tags/list").has_status(200).json(), json!({ "name": APP, "tags": ["v1"] }));
    hub(&site.gate, "team/never-pulled").get("tags/list").is_error(503);
}

#[test]
fn referrers_are_passed_through_with_their_filter_and_stay_fresh() {
    let site = Site::start();
    let subject = &site.image.manifest;
    assert_eq!(site.app().referrers(subject).has_status(200).json()["manifests"], json!([]));
    let [signature, sbom] =
        [SIGNATURE, "application/vnd.test.sbom"].map(|kind| Image::referring_to(subject, kind));
    for artifact in [&signature, &sbom] {
        site.upstream.add_image(APP, &artifact.manifest.digest, artifact);
    }

    assert_eq!(digests(&site.app().referrers(subject).has_header("content-type", OCI_INDEX).json()).len(), 2);
    let filtered = site.app().get(&format!("referrers/{}?artifactType={SIGNATURE}", subject.digest));
    let filtered = filtered.has_header("oci-filters-applied", "artifactType");
    assert_eq!(digests(&filtered.json()), [&signature.manifest.digest]);
    site.app().pull(&signature.manifest.digest, &signature);
}

#[test]
fn a_signature_is_found_when_the_upstream_lacks_the_referrers_api() {
    let web_site = FakeRegistry::start();
    for no_api in
        [Reply::redirect(303, &web_site.url("/docs")), Reply::with_content(404, "text/plain", "no such page")]
    {
        let site = Site::start();
        let subject = &site.image.manifest;
        let signature = Image::referring_to(subject, SIGNATURE).manifest;
        let fallback_tag = subject.digest.replace(':', "-");
        site.upstream.add_manifest(APP, &fallback_tag, &Index::listing(vec![signature.descriptor()]));
        site.upstream.answer("/referrers/", no_api);

        // A client turns to the tag only after a 404.
        let answer = site.app().referrers(subject);
        let listing = if answer.status == 404 { site.app().manifest(&fallback_tag) } else { answer };
        assert_eq!(digests(&listing.has_status(200).json()), [&signature.digest]);
    }
}

#[test]
fn an_outage_is_not_reported_as_having_no_referrers() {
    let site = Site::start().warmed();
    site.upstream.stop();
    site.app().referrers(&site.image.manifest).is_error(503);
}

#[test]
fn an_upstream_s_unsorted_tags_are_listed_in_lexical_order() {
    let site = Site::start();
    site.upstream.answer("/tags/list", Reply::json(200, &json!({ "name": APP, "tags": ["c", "a", "B"] })));
    assert_eq!(site.app().get("tags/list").json()["tags"], json!(["a", "B", "c"]));
}

#[test]
fn every_page_of_an_upstream_s_referrers_arrives() {
    let site = Site::start();
    let artifacts = ["first", "second"].map(|kind| Image::referring_to(&site.image.manifest, kind).manifest);
    let pages = artifacts.each_ref().map(|artifact| Index::listing(vec![artifact.descriptor()]).bytes);
    site.upstream.on("/referrers/", move |request, reply| match request.parameter("page") {
        None => {
            reply.body(pages[0].clone()).header("link", format!(r#"<{}?page=2>; rel="next""#, request.path()))
        }
        Some(_) => reply.body(pages[1].clone()),
    });
    let listing = site.app().referrers(&site.image.manifest).has_status(200).json();
    assert_eq!(digests(&listing).len(), artifacts.len());
}

#[test]
fn a_filter_is_announced_only_if_it_was_applied() {
    let site = Site::start();
    let sbom = Image::referring_to(&site.image.manifest, "application/vnd.test.sbom").manifest;
    let unfiltered = Index::listing(vec![sbom.descriptor()]);
    site.upstream.answer("/referrers/", Reply::with_content(200, OCI_INDEX, unfiltered.bytes));
    let listing =
        site.app().get(&format!("referrers/{}?artifactType={SIGNATURE}", site.image.manifest.digest));
    assert_eq!(listing.headers.get("oci-filters-applied").is_some(), digests(&listing.json()).is_empty());
}

#[test]
fn a_manifest_without_referrers_has_an_empty_index_whatever_the_upstream_lacks() {
    let mut site = Site::start().warmed();
    let (known, unknown) = (site.image.manifest.clone(), Image::small("unknown").manifest);
    let assert_empty = |response: testkit::Response| {
        assert_eq!(
            response.has_status(200).has_header("content-type", OCI_INDEX).json()["manifests"],
            json!([])
        );
    };
    site.upstream.answer("/referrers/", Reply::status(404));
    site.upstream.answer(MINE, Reply::error(401, "UNAUTHORIZED"));
    assert_empty(site.app().referrers(&known));
    assert_empty(site.app().referrers(&unknown));
    assert_empty(hub(&site.gate, "team/unknown").referrers(&unknown));
    assert_empty(site.gate.repo(MINE).referrers(&unknown));
    hub(&site.gate, MINE).referrers(&unknown).is_error(403);

    site.upstream.stop();
    assert_empty(site.app().referrers(&known).has_cache_status("hit; detail=stale"));
    site.gate.restart_with(|launch| launch.arg("--offline"));
    assert_empty(site.app().referrers(&unknown));
    assert_empty(pullgate().start().repo(MINE).referrers(&unknown));
}

#[test]
fn offline_the_cached_fallback_tag_still_gives_the_referrers() {
    let mut site = Site::start().warmed();
    let (subject, tag) = (site.image.manifest.clone(), site.image.manifest.digest.replace(':', "-"));
    let signature = Image::referring_to(&subject, SIGNATURE).manifest;
    let list = Index::listing(vec![signature.descriptor()]);
    site.upstream.add_manifest(APP, &tag, &list);
    site.app().pull_manifest(&tag, &list);
    site.gate.restart_with(|launch| launch.arg("--offline"));
    assert_eq!(digests(&site.app().referrers(&subject).json()), [&signature.digest]);
}

#[test]
fn an_empty_list_from_the_first_endpoint_does_not_hide_the_next_ones() {
    let image = Image::small("app");
    let cache = registry_with(&image);
    cache.answer("/tags/list", Reply::json(200, &json!({ "name": APP, "tags": [] })));
    let site = Site::launched(image, |launch, origin| launch.registries(yaml::hub_at(&[&cache, origin])));
    let signature = Image::referring_to(&site.image.manifest, SIGNATURE);
    site.upstream.add_image(APP, &signature.manifest.digest, &signature);
    let referrers = || site.app().referrers(&site.image.manifest).has_status(200).json();
    assert_eq!(site.app().get("tags/list").json()["tags"], json!(["v1"]));
    assert_eq!(digests(&referrers()), [&signature.manifest.digest]);

    site.upstream.stop();
    assert_eq!(digests(&referrers()), [&signature.manifest.digest]);
}

#[test]
fn an_empty_list_stands_when_the_next_endpoint_is_silent_and_a_full_one_is_not_added_to() {
    let (image, silent) = (Image::small("app"), FakeRegistry::start());
    silent.fall_silent();
    let site = Site::launched(image, |launch, first| {
        launch.registries(yaml::hub_at(&[first, &silent])).args(NEVER_GIVE_UP)
    });
    assert_eq!(site.app().get("tags/list").json()["tags"], json!(["v1"]));
    assert_eq!(silent.connections(), 0);
    assert_eq!(site.app().referrers(&site.image.manifest).has_status(200).json()["manifests"], json!([]));
}

#[test]
fn the_stale_list_of_a_pullgate_in_an_outage_is_completed_by_the_next_endpoint() {
    let outer = Site::start().warmed();
    outer.upstream.stop();
    let origin = FakeRegistry::start();
    origin.add_image(APP, "v2", &outer.image);
    let endpoints = [format!("http://{}", outer.gate.addr()), origin.url("")];
    let inner = pullgate().registries(yaml::mirror("docker.io", &endpoints)).start();
    assert_eq!(hub(&inner, APP).get("tags/list").json()["tags"], json!(["v1", "v2"]));
}
