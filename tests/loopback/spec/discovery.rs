//! "Content Discovery", and the catalog.

use serde_json::{Value, json};
use testkit::media_type::{OCI_CONFIG, OCI_INDEX};
use testkit::{Blob, Image, Index, MIB, Pullgate};

use crate::site::{MINE, pullgate};

const SIGNATURE: &str = "application/vnd.test.signature+json";
const SBOM: &str = "application/vnd.test.sbom";

/// In lexical order, which ignores case.
const TAGS: [&str; 6] = ["1.10", "1.9", "alpha", "Beta", "gamma", "Zeta"];

fn with_tags() -> Pullgate {
    let (gate, image) = (pullgate().start(), Image::small("mine"));
    gate.repo(MINE).push_blobs(&image);
    for tag in TAGS.iter().rev() {
        gate.repo(MINE).put_manifest(tag, &image.manifest).has_status(201);
    }
    gate
}

fn tags(gate: &Pullgate, query: &str) -> Value {
    gate.repo(MINE).get(&format!("tags/list{query}")).has_status(200).json()["tags"].take()
}

/// The entries under `field` on each page, from `first` on.
fn pages(gate: &Pullgate, first: &str, field: &str) -> Vec<Value> {
    let responses = std::iter::successors(Some(gate.get(first)), |page| Some(gate.get(&page.next_page()?)));
    responses.take(20).map(|page| page.has_status(200).json()[field].take()).collect()
}

fn with_subject() -> (Pullgate, Blob) {
    let (gate, image) = (pullgate().start(), Image::small("subject"));
    gate.repo(MINE).push("v1", &image);
    (gate, image.manifest)
}

fn referrers(gate: &Pullgate, subject: &Blob) -> Value {
    gate.repo(MINE).referrers(subject).has_status(200).json()["manifests"].take()
}

fn descriptor(manifest: &Blob, artifact_type: &str) -> Value {
    let mut descriptor = manifest.descriptor();
    descriptor["artifactType"] = artifact_type.into();
    descriptor
}

#[test]
fn a_tag_list_is_200_with_the_name_and_the_tags_in_lexical_order() {
    let listing = with_tags()
        .repo(MINE)
        .get("tags/list")
        .has_status(200)
        .has_header("content-type", "application/json");
    assert_eq!(listing.json(), json!({ "name": MINE, "tags": TAGS }));
}

#[test]
fn a_repository_without_tags_has_an_empty_list() {
    let gate = pullgate().start();
    gate.repo(MINE).push_by_digest(&Image::small("untagged"));
    assert_eq!(tags(&gate, ""), json!([]));
}

#[test]
fn n_gives_that_many_tags_from_the_start_or_all_if_there_are_fewer() {
    let gate = with_tags();
    assert_eq!(tags(&gate, "?n=4"), json!(TAGS[..4]));
    assert_eq!(tags(&gate, "?n=100"), json!(TAGS));
    gate.repo(MINE).get("tags/list?n=many").is_error(400);
}

#[test]
fn links_with_rel_next_lead_through_every_tag_once() {
    let pages = pages(&with_tags(), &format!("/v2/{MINE}/tags/list?n=2"), "tags");
    assert_eq!(pages, TAGS.chunks(2).map(|page| json!(page)).collect::<Vec<_>>());
}

#[test]
fn n_of_zero_gives_an_empty_list_and_no_link() {
    let listing = with_tags().repo(MINE).get("tags/list?n=0").has_status(200);
    assert_eq!((&listing.json()["tags"], listing.next_page()), (&json!([]), None));
}

#[test]
fn last_is_a_tag_and_is_itself_left_out() {
    let gate = with_tags();
    assert_eq!(tags(&gate, "?n=2&last=alpha"), json!(["Beta", "gamma"]));
    assert_eq!(tags(&gate, "?last=Beta"), json!(["gamma", "Zeta"]));
    assert_eq!(tags(&gate, "?last=3"), json!(TAGS[2..]));
    assert_eq!(tags(&gate, "?last=Zeta"), json!([]));
}

#[test]
fn paging_loses_no_tag_that_differs_from_another_only_in_case() {
    let (gate, image) = (pullgate().start(), Image::small("mine"));
    for tag in ["a", "A", "b"] {
        gate.repo(MINE).push(tag, &image);
    }
    assert_eq!(pages(&gate, &format!("/v2/{MINE}/tags/list?n=1"), "tags").len(), 3);
}

#[test]
fn the_catalog_lists_pushed_repositories_in_pages() {
    let (gate, image) = (pullgate().start(), Image::small("mine"));
    assert_eq!(gate.get("/v2/_catalog").json(), json!({ "repositories": [] }));
    for name in ["dev/b", "zoo", "dev/a"] {
        gate.repo(name).push("v1", &image);
    }
    assert_eq!(pages(&gate, "/v2/_catalog?n=2", "repositories"), [json!(["dev/a", "dev/b"]), json!(["zoo"])]);
}

#[test]
fn referrers_are_200_with_an_image_index_of_this_repository_s_manifests_with_that_subject() {
    let (gate, subject) = with_subject();
    let signature = Image::referring_to(&subject, SIGNATURE);
    gate.repo(MINE).push_by_digest(&signature);
    gate.repo(MINE).push("signed", &signature);
    gate.repo(MINE).push_by_digest(&Image::referring_to(&signature.manifest, SIGNATURE));
    gate.repo("dev/other").push_by_digest(&Image::referring_to(&subject, SBOM));

    let listing = gate.repo(MINE).referrers(&subject).has_status(200).has_header("content-type", OCI_INDEX);
    let manifests = [descriptor(&signature.manifest, SIGNATURE)];
    assert_eq!(listing.json(), json!({ "schemaVersion": 2, "mediaType": OCI_INDEX, "manifests": manifests }));
}

#[test]
fn no_referrers_is_an_empty_list_and_never_404() {
    let (gate, subject) = with_subject();
    assert_eq!(referrers(&gate, &subject), json!([]));
    assert_eq!(referrers(&gate, &Blob::seeded("never pushed", 8)), json!([]));
}

#[test]
fn referrers_of_a_malformed_digest_give_400() {
    with_subject().0.repo(MINE).get("referrers/v1").has_error(400, "DIGEST_INVALID");
}

#[test]
fn a_manifest_without_an_artifact_type_is_listed_with_its_config_s_type() {
    for artifact_type in [None, Some("")] {
        let (gate, subject) = with_subject();
        let artifact = Image::small("artifact").edited(|json| {
            json["subject"] = subject.descriptor();
            artifact_type.into_iter().for_each(|empty| json["artifactType"] = empty.into());
        });
        gate.repo(MINE).push_by_digest(&artifact);
        assert_eq!(referrers(&gate, &subject), json!([descriptor(&artifact.manifest, OCI_CONFIG)]));
    }
}

#[test]
fn an_index_is_listed_with_its_artifact_type_or_without_any() {
    for artifact_type in [None, Some(""), Some(SBOM)] {
        let (gate, subject) = with_subject();
        let index = Index::listing(Vec::new()).edited(|json| {
            json["subject"] = subject.descriptor();
            artifact_type.into_iter().for_each(|kind| json["artifactType"] = kind.into());
        });
        gate.repo(MINE).put_manifest(&index.digest, &index).has_status(201);
        let expected =
            if artifact_type == Some(SBOM) { descriptor(&index, SBOM) } else { index.descriptor() };
        assert_eq!(referrers(&gate, &subject), json!([expected]));
    }
}

#[test]
fn a_referrer_is_listed_with_its_annotations_even_after_a_restart() {
    let (mut gate, subject) = with_subject();
    let annotations = json!({ "org.example.fingerprint": "abcd", "org.example.empty": "" });
    gate.repo(MINE).push_by_digest(
        &Image::referring_to(&subject, SIGNATURE).edited(|json| json["annotations"] = annotations.clone()),
    );
    gate.restart();
    assert_eq!(referrers(&gate, &subject)[0]["annotations"], annotations);
}

#[test]
fn a_filter_by_artifact_type_is_applied_and_announced() {
    let (gate, subject) = with_subject();
    let [signature, sbom] = [SIGNATURE, SBOM].map(|kind| Image::referring_to(&subject, kind));
    gate.repo(MINE).push_by_digest(&signature);
    gate.repo(MINE).push_by_digest(&sbom);
    assert_eq!(gate.repo(MINE).referrers(&subject).headers.get("oci-filters-applied"), None);
    for filter in [SIGNATURE, "application%2Fvnd.test.signature%2Bjson"] {
        let listing = gate.repo(MINE).get(&format!("referrers/{}?artifactType={filter}", subject.digest));
        let listing = listing.has_header("oci-filters-applied", "artifactType");
        assert_eq!(listing.json()["manifests"], json!([descriptor(&signature.manifest, SIGNATURE)]));
    }
}

#[test]
fn referrers_that_do_not_fit_one_manifest_come_in_linked_pages() {
    let (gate, subject) = with_subject();
    for number in 0..5 {
        let bulky = Image::referring_to(&subject, &format!("{SBOM}{number}"));
        gate.repo(MINE)
            .push_by_digest(&bulky.edited(|json| json["annotations"] = json!({ "bulk": "x".repeat(MIB) })));
    }
    let pages = pages(&gate, &format!("/v2/{MINE}/referrers/{}", subject.digest), "manifests");
    assert!(pages.iter().all(|page| page.to_string().len() <= 4 * MIB));
    let mut digests: Vec<_> = pages
        .iter()
        .flat_map(|page| page.as_array().unwrap())
        .map(|entry| entry["digest"].to_string())
        .collect();
    digests.sort();
    assert!(digests.len() == 5 && digests.is_sorted_by(|a, b| a < b), "{digests:?}");
}
