//! `export --delta`, and the import of what it writes.

use std::fs;
use std::path::PathBuf;

use serde_json::{Value, json};
use testkit::{Blob, Image, Index, KIB, Pullgate, assert_mentions, media_type, seeded_bytes, source_files};

use super::support::{Files, V1, far, far_with, holds, pack, unpack};
use crate::site::{APP, Site, gzip, hub};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/bundle-v2");

fn layer(bytes: Vec<u8>) -> Blob {
    Blob::new(media_type::OCI_LAYER, bytes)
}

/// Files that do not compress, so that any saving comes from a base. Each is given as its name and its seed.
fn files(names_and_seeds: &[(&str, &str)]) -> Blob {
    let file = |(name, seed): &(&str, &str)| (name.to_string(), seeded_bytes(seed, 40 * KIB));
    layer(gzip(&pack(&names_and_seeds.iter().map(file).collect())))
}

fn version(number: usize) -> Image {
    Image::of_layers(&number.to_string(), vec![files(&[(&format!("app-{number}"), "app")])])
}

/// A site that has imported `v1`.
struct Gap {
    near: Site,
    far: Pullgate,
}

impl Gap {
    fn new(old: Image) -> Self {
        let near = Site::serving(old, &[]);
        let far = far_with(&near.export(V1));
        near.gate.launch().write("inventory", far.launch().run("inventory"));
        Self { near, far }
    }

    fn bundle(&self) -> PathBuf {
        self.near.gate.launch().path("update.tar")
    }

    /// Returns what it printed to standard error.
    #[track_caller]
    fn export(&self, arguments: &str) -> String {
        self.near
            .gate
            .launch()
            .remarks(&format!("export {arguments} --without inventory --delta -o update.tar"))
    }

    /// Carries `image` across as `name`, in a bundle with less than half of a file.
    #[track_caller]
    fn assert_crosses_as_deltas(&self, name: &str, image: &Image, flags: &str) {
        let (repository, tag) = name.split_once(':').unwrap();
        self.near.upstream.add_image(repository, tag, image);
        let remarks = self.export(&format!("{name} {flags}"));
        assert!(self.bundle().metadata().unwrap().len() < 20 << 10, "{remarks}");
        self.far.launch().run_on("import -", &self.bundle());
        hub(&self.far, repository).pull(tag, image);
    }

    #[track_caller]
    fn refusal(&self, files: &Files) -> String {
        self.far.launch().write("edited.tar", pack(files));
        self.far.launch().fails("import edited.tar")
    }
}

#[test]
fn a_rebuilt_layer_crosses_as_a_delta_with_its_digest_and_signatures() {
    let (gap, new) = (Gap::new(version(1)), version(2));
    let signatures = gap.near.sign(&new.manifest);
    gap.near.upstream.add_image(APP, "v1", &new);
    gap.near.run(&format!("rm {V1}"));
    assert_mentions(&gap.export(V1), &[&format!("{V1}: saved 3"), "%)"]);
    let bundle = unpack(&gap.bundle());
    assert!(!holds(&bundle, &new.layers[0]) && holds(&bundle, &new.config));
    assert_eq!(serde_json::from_slice::<Value>(&bundle[0].1).unwrap()["format"], 2);
    for _ in 0..2 {
        gap.far.launch().run_on("import -", &gap.bundle());
        hub(&gap.far, APP).pull("v1", &new);
    }
    signatures.are_served_by(&hub(&gap.far, APP));
    gap.far.launch().run("verify");
    assert_eq!(fs::read_dir(gap.far.data_dir().join("staging")).unwrap().count(), 0);
}

#[test]
fn files_find_their_base_when_they_are_renamed_and_layers_are_split_joined_added_and_reordered() {
    let kept = files(&[("etc/os", "os")]);
    let old =
        vec![kept.clone(), files(&[("a", "a"), ("b", "b")]), files(&[("c", "c")]), files(&[("d", "d")])];
    let new =
        [&[("lib/d2", "d"), ("c", "c")][..], &[("b", "b")], &[("opt/a", "a")], &[("etc/os.copy", "os")]];
    let new = Image::of_layers("new", [kept].into_iter().chain(new.map(files)).collect());
    Gap::new(Image::of_layers("old", old)).assert_crosses_as_deltas("team/app:v2", &new, "");
}

#[test]
fn a_base_that_has_left_the_cache_is_fetched_again_though_its_tag_has_moved() {
    let mut gap = Gap::new(version(1));
    gap.near.gate.stop();
    fs::remove_dir_all(gap.near.gate.data_dir().join("cache")).unwrap();
    gap.near.gate.restart();
    gap.assert_crosses_as_deltas("team/app:v1", &version(2), "");
}

#[test]
fn a_cached_image_is_a_base_and_so_is_one_that_is_named_or_has_changed_its_repository() {
    let gap = Gap::new(version(1));
    let forget_exports = || fs::remove_file(gap.near.gate.data_dir().join("exports.json")).unwrap();
    forget_exports();
    gap.assert_crosses_as_deltas("moved/app:v2", &version(2), "");
    forget_exports();
    gap.near.run(&format!("rm {V1}"));
    gap.near.upstream.add_image("team/other", "v3", &version(3));
    assert_mentions(&gap.export("team/other:v3"), &["went whole", "--base"]);
    gap.assert_crosses_as_deltas("team/other:v3", &version(3), "--base team/app:v1");
}

#[test]
fn versions_that_never_reached_the_site_do_not_hide_the_one_that_did() {
    let system = files(&[("etc/os", "os")]);
    let image = |number| Image::of_layers("any", vec![system.clone(), version(number).layers.remove(0)]);
    let gap = Gap::new(image(1));
    for number in 20..24 {
        gap.near.upstream.add_image(APP, &format!("v{number}"), &image(number));
        gap.export(&format!("team/app:v{number}"));
    }
    gap.assert_crosses_as_deltas("team/app:v24", &image(24), "");
}

#[test]
fn each_platform_is_compared_with_its_own_predecessor() {
    let platforms = ["s390x", "riscv64", "ppc64le"];
    let image = |name: &str, platform: &str| Image::of_layers(name, vec![files(&[(name, platform)])]);
    let index = |name| Index::new(platforms.map(|platform| (platform, image(name, platform))));
    let (gap, new) = (Gap::new(version(1)), index("new"));
    gap.near.upstream.add_index(APP, "old", &index("old"));
    gap.far.launch().run_on("import -", &gap.near.export("team/app:old --platform all"));
    gap.near.gate.launch().write("inventory", gap.far.launch().run("inventory"));
    gap.near.upstream.add_index(APP, "new", &new);
    assert!(!gap.export("team/app:new --platform all").contains("went whole"));
    gap.far.launch().run_on("import -", &gap.bundle());
    new.images.iter().for_each(|image| hub(&gap.far, APP).pull(&image.manifest.digest, image));
}

#[test]
fn plain_layers_sha512_digests_and_zstd_bases_work() {
    let content = |name: &str| pack(&vec![(name.into(), seeded_bytes("app", 40 * KIB))]);
    let gap =
        Gap::new(Image::of_layers("old", vec![layer(zstd::bulk::compress(&content("old"), 3).unwrap())]));
    let new =
        Image::of_layers("new", vec![layer(content("plain")), layer(gzip(&content("packed"))).by_sha512()]);
    gap.assert_crosses_as_deltas("team/app:v2", &new, "");
}

#[test]
fn a_layer_that_goes_whole_is_explained_and_the_bundle_is_no_larger() {
    let gap = Gap::new(version(1));
    let related = pack(&vec![("new".into(), seeded_bytes("app", 40 * KIB))]);
    let cases = [
        (layer(zstd::bulk::compress(&related, 3).unwrap()), "it is packed with zstd"),
        (files(&[("other", "other")]), "it has too little in common with its bases"),
        (layer(gzip(&related)[..30 * KIB].into()), "its gzip cannot be undone: it is cut short"),
        (Blob::seeded("tiny", 100), "it is too small to gain"),
    ];
    let new = Image::of_layers("new", cases.iter().map(|(layer, _)| layer.clone()).collect());
    gap.near.upstream.add_image(APP, "v2", &new);
    let report = gap.near.run("export team/app:v2 --without inventory --delta -o update.tar --json");
    let report = &serde_json::from_str::<Value>(&report).unwrap()["images"][0]["delta"];
    assert_eq!(report["saved"], 0);
    for (Blob { digest, bytes, .. }, why) in &cases {
        let expected = json!({"digest": digest, "size": bytes.len(), "sent": bytes.len(), "whole": why});
        assert!(report["layers"].as_array().unwrap().contains(&expected), "{expected} in {report}");
    }
    let plain = gap.near.export("team/app:v2 --without inventory");
    assert_eq!(gap.bundle().metadata().unwrap().len(), plain.metadata().unwrap().len());
    gap.far.launch().run_on("import -", &gap.bundle());
    hub(&gap.far, APP).pull("v2", &new);
}

#[test]
fn a_base_that_nobody_has_any_more_costs_a_warning_and_a_whole_layer() {
    let gap = Gap::new(version(1));
    gap.near.run(&format!("rm {V1}"));
    gap.near.upstream.answer(&*format!("/blobs/{}", gap.near.layer().digest), testkit::Reply::status(404));
    gap.near.upstream.add_image(APP, "v2", &version(2));
    assert_mentions(&gap.export("team/app:v2"), &["warning", &gap.near.layer().digest, "went whole"]);
    assert!(holds(&unpack(&gap.bundle()), &version(2).layers[0]));
}

#[test]
fn a_site_that_lacks_a_base_imports_the_rest_and_its_missing_list_mends_that() {
    let (gap, new, other) = (Gap::new(version(1)), version(2), Image::small("other"));
    gap.near.upstream.add_image(APP, "v2", &new);
    gap.near.upstream.add_image("team/other", "1", &other);
    gap.export("team/app:v2 team/other:1");
    let (site, base) = (far(), format!("docker.io/{APP}@{}", gap.near.image.manifest.digest));
    let refusal = site.fails(&format!("import {}", gap.bundle().display()));
    assert_mentions(&refusal, &["team/app:v2", &gap.near.layer().digest, &base, "1 imported"]);
    assert_eq!(site.image_names(), ["docker.io/team/other:1"]);
    assert_eq!(site.run("missing"), format!("docker.io/{APP}:v2\n{base}"));

    gap.near.gate.launch().write("missing", site.run("missing"));
    gap.near.gate.launch().write("inventory", site.run("inventory"));
    gap.export("-f missing");
    // One of the two is the other's base.
    assert!(gap.bundle().metadata().unwrap().len() < 60 << 10);
    site.run_on("import -", &gap.bundle());
    assert_eq!(site.run("missing"), "");
    hub(&site.start(), APP).pull("v2", &new);
}

#[test]
fn a_damaged_base_is_set_aside_and_listed_as_missing() {
    let gap = Gap::new(version(1));
    gap.near.upstream.add_image(APP, "v2", &version(2));
    gap.export("team/app:v2");
    let stored = gap.far.data_dir().join("kept/blobs").join(gap.near.layer().digest.replace(':', "/"));
    let mut bytes = fs::read(&stored).unwrap();
    bytes[5000] ^= 1;
    fs::remove_file(&stored).and_then(|()| fs::write(&stored, bytes)).unwrap();
    assert_mentions(&gap.refusal(&unpack(&gap.bundle())), &["which this site lacks"]);
    assert_mentions(&gap.far.launch().run("missing"), &[&gap.near.image.manifest.digest]);
}

#[test]
fn a_damaged_or_misplaced_delta_publishes_nothing() {
    let gap = Gap::new(version(1));
    (2..4).for_each(|number| gap.near.upstream.add_image(APP, &format!("v{number}"), &version(number)));
    gap.export("team/app:v2 team/app:v3");
    let inventory = gap.far.launch().run("inventory");
    type Damage = fn(&mut Vec<u8>, &mut Vec<u8>);
    let cases: [(Damage, &str); 3] = [
        (|one, other| (one[400], other[9]) = (!one[400], !other[9]), "its delta is damaged"),
        (|one, other| (*one, *other) = (one[..100].into(), Vec::new()), "its delta is damaged"),
        (std::mem::swap, "its delta is for another layer"),
    ];
    for (damage, words) in cases {
        let mut files = unpack(&gap.bundle());
        let mut deltas = files.iter_mut().filter(|(path, _)| path.starts_with("deltas/"));
        damage(&mut deltas.next().unwrap().1, &mut deltas.next().unwrap().1);
        assert_mentions(&gap.refusal(&files), &[words, "2 of 2 images failed"]);
        assert_eq!(gap.far.launch().run("inventory"), inventory);
    }
    assert_eq!(gap.far.launch().run("missing"), "");
}

#[test]
fn the_flags_need_each_other_and_a_wrong_base_is_named() {
    let gap = Gap::new(version(1));
    let near = gap.near.gate.launch();
    assert_mentions(&near.fails(&format!("export {V1} --delta -o x.tar")), &["--without"]);
    assert_mentions(
        &near.fails(&format!("export {V1} --without inventory --base {V1} -o x.tar")),
        &["--delta"],
    );
    let absent =
        near.fails(&format!("export {V1} --without inventory --delta --base team/app:typo -o x.tar"));
    assert_mentions(&absent, &["--base docker.io/team/app:typo"]);
    assert!(!near.path("x.tar").exists());
    gap.near.upstream.add_image(APP, "v2", &version(2));
    assert_mentions(
        &gap.export(&format!("{V1} --base team/app:v2")),
        &["no layer of --base", "has all of its layers"],
    );
}

/// The fixtures were written by the first release of format 2, and must never change. Each has a tar of
/// `source_files(240, 1)`, packed by the program that it is named for.
#[test]
fn the_bundles_of_format_2_open() {
    let old = source_files(240, 0).into_iter().flat_map(|(_, bytes)| bytes).collect();
    let gap = Gap::new(Image::of_layers("old", vec![layer(old)]));
    for packer in ["crane", "docker", "gzip", "libdeflate", "plain", "skopeo"] {
        let bundle = PathBuf::from(format!("{FIXTURES}/{packer}.tar"));
        assert!(unpack(&bundle).iter().any(|(path, _)| path.starts_with("deltas/")));
        assert_mentions(&gap.far.launch().run_on("import -", &bundle), &[&format!("/{APP}:{packer}\t")]);
    }
    gap.far.launch().run("verify");
}
