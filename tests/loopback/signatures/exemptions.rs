//! Signatures pull without a signature of their own. Images that pose as one do not.

use serde_json::{Value, json};
use testkit::sigstore::{FORMS, Form, signature_tag};
use testkit::{Blob, Image, Index, media_type};

use super::support::{Publisher, app, is_refused, under};
use crate::site::{APP, gzip};

const SIMPLE_SIGNING: &str = "application/vnd.dev.cosign.simplesigning.v1+json";

/// With more fields after its own.
fn followed_by(manifest: &Blob, fields: Value) -> Blob {
    let own = str::from_utf8(&manifest.bytes).unwrap().strip_suffix('}').unwrap();
    Blob::new(&manifest.media_type, format!("{own},{}", &fields.to_string()[1..]))
}

#[test]
fn signatures_are_served() {
    for publisher in FORMS.map(Publisher::start) {
        let (image, gate) = (publisher.add("v1"), publisher.gate());
        let signature = publisher.sign(&image.manifest);
        app(&gate).pull(&signature.manifest.digest, &signature);
        if publisher.form == Form::Tag {
            app(&gate).pull(&signature_tag(&image.manifest), &signature);
        }
    }
}

#[test]
fn a_binary_signature_is_served_if_its_config_is_not_an_images() {
    let publisher = Publisher::start(Form::Bundle);
    let config = Blob::new("application/vnd.cncf.notary.signature", "{}");
    let signature = Image::new(config, vec![Blob::new("application/cose", vec![0xd2, 0x84, 0])]);
    publisher.upstream.add_image(APP, &signature.manifest.digest, &signature);
    app(&publisher.gate()).pull(&signature.manifest.digest, &signature);
}

#[test]
fn an_image_is_not_exempt_for_its_tag_its_subject_or_its_labels() {
    let publisher = Publisher::start(Form::Tag);
    let (signed, real) = (publisher.add("v1"), publisher.add("real"));
    let signature = publisher.sign(&signed.manifest);
    let labelled = |content: Vec<u8>| Image::of_layers("labelled", vec![Blob::new(SIMPLE_SIGNING, content)]);
    let text_then_program = [&[b' '; 100_000][..], b"\x7fELF\x02\x01"].concat();
    let with_fields =
        |fields| Image { manifest: followed_by(&signature.manifest, fields), ..signature.clone() };
    let layer = real.layers[0].descriptor();
    let mut two_faced_layer = signature.layers[0].descriptor();
    two_faced_layer["dige\u{17f}t"] = layer["digest"].clone();
    let posers = [
        Image::small("only the tag"),
        Image::referring_to(&signed.manifest, "application/vnd.dev.sigstore.bundle.v0.3+json"),
        Image::of_layers("mixed", vec![signature.layers[0].clone(), real.layers[0].clone()]),
        labelled(gzip(b"an archive")),
        labelled(text_then_program.clone()),
        labelled(text_then_program).edited(|it| it["layers"][0]["size"] = 10.into()),
        labelled(gzip(b"typed")).edited(|it| it["artifactType"] = "application/vnd.oci.empty.v1+json".into()),
        with_fields(json!({ "Layers": [layer] })),
        signature.clone().edited(|it| it["layers"][0] = two_faced_layer),
    ];
    let gate = publisher.gate();
    for poser in posers {
        let tag = signature_tag(&Blob::seeded(&poser.manifest.digest, 1));
        publisher.upstream.add_image(APP, &tag, &poser);
        is_refused(&gate, &tag, "");
        is_refused(&gate, &poser.manifest.digest, "");
    }
}

#[test]
fn a_list_is_exempt_only_if_it_has_nothing_but_signatures() {
    let publisher = Publisher::start(Form::Bundle);
    let (image, gate) = (publisher.add("v1"), publisher.gate());
    let [signature, real] = [&publisher.sign(&image.manifest), &publisher.add("real")].map(|it| {
        let mut descriptor = it.manifest.descriptor();
        descriptor["artifactType"] = media_type::OCI_CONFIG.into();
        descriptor
    });
    let honest = Index::listing(vec![signature.clone()]);
    let two_faced = followed_by(&honest, json!({ "Manifests": [real] }));
    let mixed = Index::listing(vec![signature, real]);
    for (tag, list) in [("honest", &honest), ("two-faced", &two_faced), ("mixed", &mixed)] {
        publisher.upstream.add_manifest(APP, tag, list);
    }
    app(&gate).pull_manifest("honest", &honest);
    is_refused(&gate, "two-faced", "");
    is_refused(&gate, "mixed", "");
}

#[test]
fn a_poser_waits_like_any_new_image() {
    let publisher = Publisher::start(Form::Tag);
    let poser = Image::of_layers("poser", vec![Blob::new(SIMPLE_SIGNING, gzip(b"an archive"))]);
    publisher.upstream.add_image(APP, "v1", &poser);
    let gate = under(publisher.mirror(), "images: [{match: docker.io, minAge: 72h, newTags: wait}]").start();
    app(&gate).manifest("v1").has_error(403, "DENIED").mentions(&["minAge"]);
}
