//! Signatures that are malformed, huge or very many cost a bounded number of requests.

use serde_json::json;
use testkit::sigstore::{FORMS, Form, Key, Layer, Signature, signature_tag};
use testkit::{Blob, Index, MIB, Reply};

use super::support::{Publisher, app, is_refused};
use crate::site::APP;

/// How many are looked at in each form.
const LIMIT: usize = 64;

/// Returns the digest of a new image that has these as its signatures.
fn publish(publisher: &Publisher, layers: impl FnOnce(Signature) -> Vec<Layer>) -> String {
    let manifest = publisher.add("v1").manifest;
    let layers = layers(publisher.key.sign(publisher.form, &manifest));
    publisher.upstream.attach_layers(APP, &manifest, publisher.form, &layers);
    manifest.digest
}

fn with_content(signature: &Signature, content: impl Into<Vec<u8>>) -> Layer {
    let (blob, annotations) = signature.layer();
    (Blob::new(&blob.media_type, content.into()), annotations)
}

#[test]
fn a_malformed_signature_is_refused_and_hides_no_good_one() {
    for publisher in FORMS.map(Publisher::start) {
        let gate = publisher.gate();
        for content in [b"".into(), b"{}".into(), b"null".into(), b"\xff\0".into(), b"[".repeat(100_000)] {
            is_refused(&gate, &publish(&publisher, |it| vec![with_content(&it, content)]), "malformed");
        }
        let cut_short = |mut it: Signature| {
            it.value.pop();
            vec![it.layer()]
        };
        is_refused(&gate, &publish(&publisher, cut_short), "by another key");
        let among_others = |it| vec![with_content(&it, "{"), it.layer(), with_content(&it, "}")];
        app(&gate).manifest(&publish(&publisher, among_others)).has_status(200);
    }
}

#[test]
fn a_huge_signature_is_not_fetched_and_an_understated_one_is_not_read_whole() {
    for publisher in FORMS.map(Publisher::start) {
        let (gate, manifest) = (publisher.gate(), publisher.add("v1").manifest);
        let huge = with_content(&publisher.key.sign(publisher.form, &manifest), vec![b' '; 2 * MIB]);
        publisher.upstream.attach_layers(APP, &manifest, publisher.form, std::slice::from_ref(&huge));
        is_refused(&gate, "v1", "none was found");
        assert_eq!(publisher.upstream.count(&huge.0), 0);

        let manifest = publisher.add("v2").manifest;
        let understated = (Blob { bytes: huge.0.bytes.slice(..100), ..huge.0.clone() }, huge.1);
        publisher.upstream.attach_layers(APP, &manifest, publisher.form, &[understated]);
        publisher.upstream.add_blob(APP, &huge.0);
        let _never_opened = publisher.upstream.hold(&huge.0, MIB);
        is_refused(&gate, "v2", "malformed");
    }
}

#[test]
fn only_so_many_layers_are_looked_at() {
    for publisher in FORMS.map(Publisher::start) {
        let any = publisher.key.sign(publisher.form, &Blob::seeded("any", 1));
        let many: Vec<_> = (0..300).map(|number| with_content(&any, number.to_string())).collect();
        is_refused(&publisher.gate(), &publish(&publisher, |_| many.clone()), "malformed");
        assert_eq!(many.iter().filter(|(blob, _)| publisher.upstream.count(blob) > 0).count(), LIMIT);
    }
}

#[test]
fn only_so_many_referrers_are_looked_at() {
    let publisher = Publisher::start(Form::Bundle);
    let (manifest, other) = (publisher.add("v1").manifest, Key::generate());
    let attach = |_| publisher.upstream.attach(APP, &manifest, &other.sign(Form::Bundle, &manifest));
    let many: Vec<_> = (0..200).map(attach).collect();
    is_refused(&publisher.gate(), &manifest.digest, "by another key");
    assert_eq!(many.iter().filter(|it| publisher.upstream.count(&it.manifest) > 0).count(), LIMIT);
    assert!(
        publisher.upstream.count(&*signature_tag(&manifest)) > 0,
        "the other form has a limit of its own"
    );
}

#[test]
fn later_attestations_do_not_crowd_out_the_signature() {
    let publisher = Publisher::start(Form::Bundle);
    let manifest = publisher.add("v1").manifest;
    let mut listed = vec![publisher.sign(&manifest).manifest.descriptor()];
    listed.extend((0..2 * LIMIT).map(|number| {
        let mut descriptor = Blob::new(&manifest.media_type, number.to_string()).descriptor();
        descriptor["annotations"] = json!({ "dev.sigstore.bundle.predicateType": "https://scans.test/v1" });
        descriptor
    }));
    let list = Index::listing(listed);
    publisher.upstream.answer("/referrers/", Reply::with_content(200, &list.media_type, list.bytes));
    app(&publisher.gate()).pull_manifest("v1", &manifest);
}
