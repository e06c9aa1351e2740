//! Other tools' archives, built to their descriptions. `tests/clients` has those that the tools can write here.

use std::io::Write;

use serde_json::{Value, json};
use testkit::{Blob, Image, Index, Launch, assert_mentions, sha256};

use super::support::{Files, blob_path, far, pack};
use crate::site::{gzip, hub};

const CONTAINERD: &str = "io.containerd.image.name";
const REF: &str = "org.opencontainers.image.ref.name";

fn file(path: impl Into<String>, document: &Value) -> (String, Vec<u8>) {
    (path.into(), document.to_string().into())
}

/// Blobs first and names last, as most tools write them.
fn layout(prefix: &str, entries: &[(&Image, Value)]) -> Files {
    let blobs = entries.iter().flat_map(|(image, _)| image.blobs().chain([&image.manifest]));
    let mut files: Files =
        blobs.map(|it| (format!("{prefix}{}", blob_path(it)), it.bytes.to_vec())).collect();
    let describe = |(image, annotations): &(&Image, Value)| {
        let mut descriptor = image.manifest.descriptor();
        descriptor["annotations"] = annotations.clone();
        descriptor
    };
    let index = Index::listing(entries.iter().map(describe).collect());
    files.push((format!("{prefix}index.json"), index.bytes.to_vec()));
    files
}

fn zstd(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = zstd::Encoder::new(Vec::new(), 1).unwrap();
    encoder.window_log(25).unwrap();
    encoder.write_all(bytes).and_then(|()| encoder.finish()).unwrap()
}

/// Returns the store, and what the import said.
#[track_caller]
fn import(archive: &[u8], flags: &str) -> (Launch, String) {
    let far = far();
    far.write("archive", archive);
    let remarks = far.remarks(&format!("import archive {flags}"));
    (far, remarks)
}

/// As Docker before 25 saves two tags of `image`, whose last layer repeats its first.
fn docker_save(image: &Image, encode: fn(&[u8]) -> Vec<u8>) -> Files {
    let config = format!("{}.json", &image.config.digest[7..]);
    let layers = ["a/layer.tar", "b/layer.tar", "c/layer.tar"];
    vec![
        (layers[2].into(), "-> ../a/layer.tar".into()),
        (layers[0].into(), encode(&image.layers[0].bytes)),
        (layers[1].into(), encode(&image.layers[1].bytes)),
        (config.clone(), image.config.bytes.to_vec()),
        file(
            "manifest.json",
            &json!([{"Config": config, "RepoTags": ["pause:3", "r.test/pause:3"], "Layers": layers}]),
        ),
    ]
}

fn repeating_image() -> Image {
    Image::of_layers("saved", ["a", "b", "a"].map(|seed| Blob::seeded(seed, 2000)).into())
}

#[test]
fn k3s_and_rke2_archives_import_and_say_that_digests_are_lost() {
    let image = repeating_image();
    let plain = pack(&docker_save(&image, <[u8]>::to_vec));
    let archives =
        [(gzip(&plain), "tar"), (zstd(&plain), "tar"), (pack(&docker_save(&image, gzip)), "tar+gzip")];
    for (archive, layer_type) in archives {
        let (far, remarks) = import(&archive, "");
        assert_mentions(&remarks, &["do not keep the original digests"]);
        assert_eq!(far.image_names(), ["docker.io/library/pause:3", "r.test/pause:3"]);
        let gate = far.start();
        let manifest = hub(&gate, "library/pause").manifest("3").has_status(200).json();
        hub(&gate, "library/pause").pull_blob(&image.config);
        assert_eq!(manifest["layers"].as_array().unwrap().len(), 3);
        for layer in manifest["layers"].as_array().unwrap() {
            assert_eq!(layer["mediaType"], format!("application/vnd.oci.image.layer.v1.{layer_type}"));
            let reply =
                hub(&gate, "library/pause").get(&format!("blobs/{}", layer["digest"].as_str().unwrap()));
            assert_eq!(
                (json!(sha256(&reply.body)), json!(reply.body.len())),
                (layer["digest"].clone(), layer["size"].clone())
            );
        }
    }
}

#[test]
fn a_saved_layer_is_checked_against_the_config() {
    let image = repeating_image();
    let mut files = docker_save(&image, <[u8]>::to_vec);
    files[2].1[100] ^= 1;
    let far = far();
    far.write("archive", pack(&files));
    assert_mentions(&far.fails("import archive"), &["pause:3", &image.layers[1].digest]);
    assert!(far.images().is_empty());
}

#[test]
fn docker_25_is_read_as_a_layout() {
    let image = Image::small("new");
    let mut files = layout("", &[(&image, json!({CONTAINERD: "docker.io/library/app:1", REF: "1"}))]);
    files.push(file("manifest.json", &json!([{"Config": blob_path(&image.config), "RepoTags": ["app:1"]}])));
    assert!(!import(&pack(&files), "").1.contains("warning"));
    files.push(file("repositories", &json!({"app": {"1": "0"}})));
    let (far, remarks) = import(&pack(&files), "");
    assert_mentions(&remarks, &["do not keep the original digests"]);
    far.start().repo("app").pull("1", &image);
}

#[test]
fn a_haul_keeps_its_signatures_apart_from_their_image() {
    let (image, signature, chart) = (Image::small("image"), Image::small("signature"), Image::small("chart"));
    let referrer = Image::referring_to(&image.manifest, "application/spdx+json");
    for prefix in ["dev.hauler", "dev.cosignproject.cosign"] {
        let named = |kind| json!({CONTAINERD: "index.docker.io/team/app:1", REF: "team/app:1", "kind": format!("{prefix}/{kind}")});
        let entries = [
            (&image, named("image")),
            (&signature, named("sigs")),
            (&referrer, named("referrers/0")),
            (&chart, json!({REF: "hauler/chart:2", "kind": format!("{prefix}/image")})),
        ];
        let gate = import(&zstd(&pack(&layout("", &entries))), "").0.start();
        let repo = hub(&gate, "team/app");
        repo.pull("1", &image);
        repo.pull(&format!("{}.sig", image.manifest.digest.replace(':', "-")), &signature);
        repo.referrers(&image.manifest).has_status(200).mentions(&[&referrer.manifest.digest]);
        gate.repo("hauler/chart").pull("2", &chart);
    }
}

#[test]
fn a_zarf_package_imports_whole_or_split() {
    let (new, old) = (Image::small("new"), Image::small("old"));
    let base = "org.opencontainers.image.base.name";
    let entries =
        [(&new, json!({REF: "r.test/new:1", base: "r.test/new:1"})), (&old, json!({base: "r.test/old:1"}))];
    let mut files = layout("images/", &entries);
    files.extend(
        ["zarf.yaml", "checksums.txt", "components/app.tar", "sboms.tar"].map(|it| file(it, &json!(it))),
    );
    let package = zstd(&pack(&files));
    assert_mentions(&import(&package, "").1, &["Zarf", "original digest"]);

    let far = far();
    far.write("zarf.tar.zst.part000", json!({"Count": 2, "Bytes": package.len()}).to_string());
    far.write("zarf.tar.zst.part001", &package[..5000]);
    far.write("zarf.tar.zst.part002", &package[5000..]);
    far.run("import zarf.tar.zst.part000");
    let gate = far.start();
    gate.repo("r.test/new").pull("1", &new);
    gate.repo("r.test/old").pull("1", &old);
}

#[test]
fn a_layout_without_full_names_takes_them_from_the_flag() {
    let (tagged, bare, short) = (Image::small("tagged"), Image::small("bare"), Image::small("short"));
    let archive = pack(&layout(
        "./",
        &[(&tagged, json!({REF: "v1"})), (&bare, json!({})), (&short, json!({REF: "b:2"}))],
    ));
    let expected =
        ["r.test/a/b:2".into(), "r.test/a:v1".into(), format!("r.test/a@{}", bare.manifest.digest)];
    assert_eq!(import(&archive, "--name r.test/a").0.image_names(), expected);
    let far = far();
    far.write("archive", archive);
    assert_mentions(&far.fails("import archive"), &[":v1", &bare.manifest.digest, "--name"]);
}

#[test]
fn an_image_saved_from_a_developers_registry_pulls_by_the_name_it_had() {
    let image = Image::small("dev");
    let files = layout("", &[(&image, json!({CONTAINERD: "registry.localhost:5001/app:1", REF: "1"}))]);
    import(&pack(&files), "").0.start().repo("registry.localhost:5001/app").pull("1", &image);
}
