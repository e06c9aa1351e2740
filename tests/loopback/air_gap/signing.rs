//! `--sign-key` and `--verify-key`, and `inspect`. The tests in `clients` use the keys of OpenSSL and cosign.

use std::fs;

use serde_json::{Value, json};
use testkit::{Blob, Image, Launch, assert_mentions, media_type, seeded_bytes};

use super::support::{V1, blob_path, far, far_with, pack, unpack};
use crate::site::{APP, Site, gzip, hub};

/// Writes `NAME.key` on the near side, and `NAME.pub` on the far one.
fn make_key(name: &str, algorithm: &'static rcgen::SignatureAlgorithm, near: &Launch, far: &Launch) {
    let key = rcgen::KeyPair::generate_for(algorithm).unwrap();
    near.write(
        &format!("{name}.key"),
        format!("Our key\r\n\r\n{}", key.serialize_pem().replace('\n', "\r\n")),
    );
    far.write(&format!("{name}.pub"), key.public_key_pem());
}

#[test]
fn a_bundle_that_is_unsigned_altered_or_signed_by_another_key_imports_nothing() {
    let (site, other, far) = (Site::start(), Image::small("other"), far());
    site.upstream.add_image(APP, "v2", &other);
    make_key("ours", &rcgen::PKCS_ECDSA_P256_SHA256, &site.gate.launch(), &far);
    make_key("theirs", &rcgen::PKCS_ED25519, &site.gate.launch(), &far);
    let export = |flags: &str| site.export(&format!("team/app:v1 team/app:v2 {flags}"));
    let (path, refuses) = (export("--sign-key ours.key"), |bytes: &[u8], words: &str| {
        far.write("bad.tar", bytes);
        assert_mentions(&far.fails("import bad.tar --verify-key ours.pub"), &[words]);
        assert_mentions(&far.fails("inspect bad.tar --verify-key ours.pub"), &["bad.tar"]);
    });
    let (signed, files) = (fs::read(&path).unwrap(), unpack(&path));
    refuses(&fs::read(export("")).unwrap(), "it is not signed");
    refuses(&fs::read(export("--sign-key theirs.key")).unwrap(), "another key");
    let signature_end = signed.len() - 1024;
    for at in (0..signed.len()).step_by(signed.len() / 20).chain([
        signature_end - 512,
        signature_end - 1,
        signed.len() - 1,
    ]) {
        let mut altered = signed.clone();
        altered[at] ^= 4;
        refuses(&altered, "nothing was imported");
    }
    refuses(
        &pack(&files.iter().filter(|it| it.0 != blob_path(&other.layers[0])).cloned().collect()),
        "altered",
    );
    refuses(&[&signed[..signature_end], &pack(&files[2..3].into())].concat(), "data after the end");
    refuses(&signed[..signature_end - 600], "nothing was imported");
    assert_mentions(&far.fails("import . --verify-key ours.pub"), &["a directory is not signed"]);
    assert_eq!(far.run("inventory"), "pullgate inventory 1");

    far.write("packed.tgz", gzip(&[&signed[..], &[0; 4096]].concat()));
    far.run("import packed.tgz --verify-key theirs.pub --verify-key ours.pub");
    hub(&far.start(), APP).pull("v2", &other);
    hub(&far_with(&path), APP).pull("v1", &site.image);
}

#[test]
fn a_wrong_kind_of_key_is_named_and_never_printed() {
    let site = Site::start();
    let near = site.gate.launch();
    make_key("ours", &rcgen::PKCS_ED25519, &near, &near);
    assert_mentions(
        &near.fails(&format!("export {V1} --sign-key ours.pub -o x.tar")),
        &["ours.pub", "not a PRIVATE KEY"],
    );
    let refusal = near.fails("import registries.yaml --verify-key ours.key");
    assert_mentions(&refusal, &["ours.key", "it is a private key"]);
    assert!(!refusal.contains(fs::read_to_string(near.path("ours.key")).unwrap().lines().nth(3).unwrap()));
}

#[test]
fn a_signed_delta_in_parts_is_inspected_without_a_store_and_then_imported() {
    let content = seeded_bytes("app", 400_000);
    let layer = |bytes: &[u8]| Blob::new(media_type::OCI_LAYER, gzip(bytes));
    let (kept, base, fresh) = (Blob::seeded("kept", 3000), layer(&content), Blob::seeded("fresh", 150_000));
    let site = Site::serving(Image::of_layers("old", vec![kept.clone(), base.clone()]), &[]);
    let (near, far) = (site.gate.launch(), far_with(&site.export(V1)));
    let new = Image::of_layers("new", vec![kept.clone(), layer(&content[9..]), fresh]);
    site.upstream.add_image(APP, "v2", &new);
    site.sign(&new.manifest);
    make_key("ours", &rcgen::PKCS_ED25519, &near, &near);
    near.write("inventory", far.launch().run("inventory"));
    site.run(
        "export team/app:v2 --without inventory --delta --sign-key ours.key --split 64KiB -o update.tar",
    );

    let (visitor, parts) = (super::support::far(), near.path("update.tar").display().to_string());
    let verify = format!("{parts} --verify-key {}", near.path("ours.pub").display());
    let report: Value = serde_json::from_str(&visitor.run(&format!("inspect {verify} --json"))).unwrap();
    assert_eq!(
        [&report["format"], &report["signed"], &report["verified"]],
        [&json!(2), &json!(true), &json!(true)]
    );
    let (image, mut needs) = (&report["images"][0], [&kept.digest, &base.digest]);
    needs.sort();
    assert_eq!(
        [&image["digest"], &image["needs"], &image["attachments"]],
        [&json!(new.manifest.digest), &json!(needs), &json!(2)]
    );
    assert!(image["carried"].as_u64().unwrap() + 390_000 < image["size"].as_u64().unwrap());
    assert_mentions(
        &visitor.run(&format!("inspect {parts}")),
        &["team/app:v2", "not verified", "intact: yes", &base.digest],
    );
    assert!(!visitor.path("data").exists());
    far.launch().run(&format!("import {verify}"));
    hub(&far, APP).pull("v2", &new);

    site.run("export team/app:v2 --without inventory --delta -o whole.tar");
    let mut files = unpack(&near.path("whole.tar"));
    files.iter_mut().find(|it| it.0.starts_with("deltas/")).unwrap().1[500] ^= 1;
    visitor.write("damaged.tar", pack(&files));
    let output = visitor.cli("inspect damaged.tar").output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert_mentions(&String::from_utf8_lossy(&output.stdout), &["intact: no", &new.layers[1].digest]);
}
