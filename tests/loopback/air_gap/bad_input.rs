//! Bundles that are cut, altered or hostile.

use std::fs;

use testkit::{Image, KIB, MIB, Pullgate, assert_mentions};

use super::support::{Files, V1, blob_path, far, far_with, pack, unpack};
use crate::site::{APP, Site, hub};

/// A far side that holds `v1`, and a bundle that would move that tag to `update`.
struct Update {
    site: Site,
    far: Pullgate,
    update: Image,
    files: Files,
}

impl Update {
    fn new() -> Self {
        let site = Site::start();
        let far = far_with(&site.export(V1));
        let update = Image::seeded("update", &[300 * KIB]);
        site.upstream.add_image(APP, "v1", &update);
        Self { files: unpack(&site.export(V1)), site, far, update }
    }

    /// Checks that the import fails, says `words`, and changes nothing.
    #[track_caller]
    fn refuses(&self, name: &str, words: &[&str]) {
        let before = self.far.files("kept");
        assert_mentions(&self.far.launch().fails(&format!("import {name}")), words);
        assert_eq!(self.far.files("kept"), before);
        assert!(self.far.files("staging").iter().all(|file| file.metadata().is_ok_and(|it| it.len() < 4096)));
        hub(&self.far, APP).pull("v1", &self.site.image);
    }

    #[track_caller]
    fn refuses_bytes(&self, bytes: &[u8], words: &[&str]) {
        self.far.launch().write("bad.tar", bytes);
        self.refuses("bad.tar", words);
    }

    fn edited(&self, path: &str, edit: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
        let mut files = self.files.clone();
        edit(&mut files.iter_mut().find(|(name, _)| name == path).unwrap().1);
        pack(&files)
    }
}

#[test]
fn a_cut_bundle_is_refused_wherever_it_is_cut() {
    let it = Update::new();
    let bytes = pack(&it.files);
    it.refuses_bytes(&bytes[..bytes.len() / 2], &["cut short", V1, &it.update.layers[0].digest]);
    for length in [0, 100, 512, 1024, 3072, bytes.len() - 1024] {
        it.refuses_bytes(&bytes[..length], &["cut short"]);
    }
    let compressed = zstd::encode_all(&bytes[..], 1).unwrap();
    it.refuses_bytes(&compressed[..compressed.len() - 2], &["nothing was imported"]);
}

#[test]
fn an_altered_bundle_is_refused() {
    let it = Update::new();
    for blob in it.update.blobs().chain([&it.update.manifest]) {
        it.refuses_bytes(
            &it.edited(&blob_path(blob), |bytes| bytes[20] ^= 1),
            &[V1, &blob.digest, "damaged"],
        );
    }
    let replace = |from: &'static str, to: &'static str| {
        move |bytes: &mut Vec<u8>| *bytes = String::from_utf8_lossy(bytes).replace(from, to).into_bytes()
    };
    it.refuses_bytes(&it.edited("index.json", replace(":v1", ":v9")), &["altered"]);
    let newer = it.edited("pullgate-bundle.json", replace("\"format\":1", "\"format\":3"));
    it.refuses_bytes(&newer, &["format 3", "newer"]);
    it.refuses_bytes(&pack(&it.files).repeat(2), &["data after the end"]);
    it.refuses_bytes("<html>Sign in</html>".repeat(100).as_bytes(), &["not a tar archive"]);
    it.refuses_bytes(&pack(&vec![("notes.txt".into(), "hello".into())]), &["no images"]);
}

#[test]
fn a_missing_part_is_named() {
    let it = Update::new();
    let bytes = pack(&it.files);
    let lost = [V1, &it.update.layers[0].digest];
    for (absent, words) in
        [(1, &["part 001"][..]), (2, &["part 002", lost[0], lost[1]]), (3, &["last part", lost[0]])]
    {
        for (number, part) in (1..).zip(bytes.chunks(110 * KIB)).filter(|(number, _)| *number != absent) {
            it.far.launch().write(&format!("b{absent}.tar.{number:03}"), part);
        }
        it.refuses(&format!("b{absent}.tar"), words);
    }
}

#[test]
fn an_incremental_bundle_without_its_base_publishes_only_the_images_that_are_whole() {
    let site = Site::start();
    site.gate.launch().write("inventory", far_with(&site.export(V1)).launch().run("inventory"));
    let signatures = site.sign(&site.image.manifest);
    site.upstream.add_image(APP, "v2", &Image::small("v2"));
    let delta = site.export("team/app:v1 team/app:v2 --without inventory");
    let far = far().start();
    let refusal = far.launch().fails(&format!("import {}", delta.display()));
    assert_mentions(&refusal, &[V1, &site.layer().digest, "inventory"]);
    assert_eq!(far.launch().image_names(), ["docker.io/team/app:v2"]);
    hub(&far, APP).manifest(&signatures.tag).is_error(404);
    assert!(!far.kept_file(&site.image.manifest).exists());
}

#[test]
fn an_image_is_not_published_without_a_platform_or_signature_that_was_exported() {
    let site = Site::start();
    let index = site.add_platforms();
    let signatures = site.sign(&index.manifest);
    let files = unpack(&site.export("team/app:multi --platform all"));
    let (tagged, referrer) = (&signatures.tagged, &signatures.referrer);
    for lost in [&index.images[0].manifest, &tagged.layers[0], &tagged.manifest, &referrer.manifest] {
        let far = far();
        far.write(
            "b.tar",
            pack(&files.iter().filter(|(path, _)| *path != blob_path(lost)).cloned().collect()),
        );
        assert_mentions(&far.fails("import b.tar"), &["team/app:multi", &lost.digest]);
        assert!(far.images().is_empty());
    }
}

#[test]
fn no_path_in_an_archive_is_written_to() {
    let it = Update::new();
    let launch = it.far.launch();
    let outside = launch.path("escaped");
    let mut files: Files = vec![("blobs/link".into(), format!("-> {}", launch.path("").display()).into())];
    let paths = ["../escaped", "../../escaped/layer.tar", "blobs/link/escaped", outside.to_str().unwrap()];
    files.extend(paths.map(|path| (path.into(), "escaped".into())));
    files.extend(it.files.clone());
    launch.write("b.tar", pack(&files));
    launch.run("import b.tar");
    hub(&it.far, APP).pull("v1", &it.update);
    let all = testkit::disk::files_under(&launch.path(""));
    assert!(all.iter().all(|file| !fs::read(file).is_ok_and(|bytes| bytes == b"escaped")));
}

#[test]
fn decompression_and_headers_are_bounded() {
    let it = Update::new();
    let mut header = tar::Header::new_gnu();
    header.set_path("zeros").unwrap();
    header.set_size(1 << 40);
    header.set_cksum();
    let mut bomb = zstd::encode_all(&header.as_bytes()[..], 1).unwrap();
    bomb.extend(zstd::encode_all(&vec![0; 16 * MIB][..], 1).unwrap().repeat(1000));
    it.refuses_bytes(&bomb, &["expands more than"]);

    let long = vec![it.files[0].clone(), ("a/".repeat(MIB) + "a", Vec::new())];
    it.refuses_bytes(&pack(&long), &["header is too long"]);
}

#[test]
fn a_bad_list_or_inventory_is_refused_with_its_line() {
    let site = Site::start();
    let near = site.gate.launch();
    near.write("list", "team/app:v1\n\nTeam App\n");
    assert_mentions(&near.fails("warm -f list"), &["list", "line 3"]);
    for (text, words) in [
        ("team/app:v1", "not what"),
        ("pullgate inventory 2", "format 2"),
        ("pullgate inventory 1\nabc", "line 2"),
    ] {
        near.write("inventory", text);
        assert_mentions(&near.fails("export team/app:v1 --without inventory -o b.tar"), &[words]);
    }
    assert_eq!(site.upstream.count("/"), 0);
}

#[test]
fn a_platform_cannot_be_dropped_by_altering_the_list_of_manifests() {
    let mut update = Update::new();
    let index = update.site.add_platforms();
    update.files = unpack(&update.site.export("team/app:multi --platform all"));
    let child = &index.images[1].manifest.digest;
    let other = format!("sha256:{}", "0".repeat(64));
    let altered = update.edited("pullgate-bundle.json", |seal| {
        *seal = str::from_utf8(seal).unwrap().replace(child, &other).into()
    });
    update.refuses_bytes(&altered, &["altered", child]);
}
