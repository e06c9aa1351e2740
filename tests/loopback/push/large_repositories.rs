//! What a request costs does not grow with the repository, nor with how a document is put together.

use serde_json::{Value, json};
use testkit::media_type::OCI_INDEX;
use testkit::{Blob, Image, Index, MIB, Pullgate, Reply, Repo};

use crate::site::{APP, MINE, Site, hub, pullgate};

/// One of the kernel's counts of what the process has read: `syscr` for calls, `rchar` for bytes.
fn reads(gate: &Pullgate, counter: &str) -> usize {
    let counts = std::fs::read_to_string(format!("/proc/{}/io", gate.pid())).unwrap();
    counts.lines().find_map(|line| line.strip_prefix(counter)?.strip_prefix(": ")).unwrap().parse().unwrap()
}

/// Follows every page from `target` on.
fn all_pages(gate: &Pullgate, target: &str, key: &str) -> Vec<Value> {
    let (mut next, mut entries) = (Some(target.to_owned()), Vec::new());
    while let Some(target) = next {
        let page = gate.get(&target).has_status(200);
        entries.extend(page.json()[key].as_array().unwrap().clone());
        next = page.next_page();
    }
    entries
}

fn tags(gate: &Pullgate) -> Vec<Value> {
    all_pages(gate, &format!("/v2/{MINE}/tags/list?n=2"), "tags")
}

/// The same manifest with one more member, which is too large to go through a `Value` quickly.
fn with_member(manifest: &Blob, member: &str) -> Blob {
    Blob::new(&manifest.media_type, [b"{", member.as_bytes(), b",", &manifest.bytes[1..]].concat())
}

/// About 2 MiB of them.
fn short_annotations() -> String {
    let entries: Vec<_> = (0..200_000).map(|number| format!(r#""{number:x}":"""#)).collect();
    format!(r#""annotations":{{{}}}"#, entries.join(","))
}

fn referrer(subject: &Blob, kind: &str, member: &str) -> Image {
    let image = Image::referring_to(subject, kind);
    Image { manifest: with_member(&image.manifest, member), ..image }
}

#[track_caller]
fn assert_takes_little_memory(gate: &Pullgate, work: impl FnOnce()) {
    let before = gate.peak_memory();
    work();
    let taken = gate.peak_memory() - before;
    assert!(taken < 32 * MIB, "it took {} MiB", taken / MIB);
}

fn has_annotations(repo: &Repo, subject: &Blob) -> bool {
    repo.referrers(subject).has_status(200).body.len() > MIB
}

#[test]
fn short_annotations_take_about_their_size_whether_pushed_upstream_or_imported() {
    let mut site = Site::start().warmed();
    let subject = site.image.manifest.clone();
    let signature = referrer(&subject, "x/signature", &short_annotations());
    site.gate.repo(MINE).push_by_digest(&signature);
    site.upstream.add_image(APP, &signature.manifest.digest, &signature);
    let list = site.gate.repo(MINE).referrers(&subject).body;
    site.upstream.answer(format!("/referrers/{}", subject.digest), Reply::with_content(200, OCI_INDEX, list));
    site.gate.restart();
    assert_takes_little_memory(&site.gate, || assert!(has_annotations(&site.gate.repo(MINE), &subject)));
    site.gate.restart();
    assert_takes_little_memory(&site.gate, || assert!(has_annotations(&site.app(), &subject)));

    let (far, bundle) = (pullgate().arg("--offline").start(), site.export("team/app:v1"));
    assert_takes_little_memory(&far, || {
        far.launch().run(&format!("import {}", bundle.display()));
        assert!(has_annotations(&hub(&far, APP), &subject));
    });
}

#[test]
fn an_index_or_config_of_many_short_values_takes_about_its_size() {
    let site = Site::start().warmed();
    let padding = format!(r#""padding":[{}0]"#, "[0],".repeat(MIB / 2));
    let image = Image::new(with_member(&site.image.config, &padding), site.image.layers.clone());
    site.upstream.add_image(APP, "config", &image);
    let listing = Index::listing(vec![site.image.manifest.descriptor()]);
    site.upstream.add_manifest(APP, "index", &with_member(&listing, &padding));
    site.upstream.add_manifest(APP, &site.image.manifest.digest, &site.image.manifest);
    assert_takes_little_memory(&site.gate, || {
        site.run("warm team/app:config team/app:index --platform linux/amd64");
        assert_eq!(site.gate.launch().images().len(), 3);
    });
}

#[test]
fn a_page_of_referrers_reads_only_that_page() {
    let (gate, subject) = (pullgate().start(), Image::small("subject").manifest);
    let note = format!(r#""annotations":{{"note":"{}"}}"#, "x".repeat(3 * MIB / 2));
    let mut digests: Vec<_> = (0..8)
        .map(|number| {
            let image = referrer(&subject, &format!("x/{number}"), &note);
            gate.repo(MINE).push_by_digest(&image);
            image.manifest.digest
        })
        .collect();
    let (target, before) = (format!("/v2/{MINE}/referrers/{}", subject.digest), reads(&gate, "rchar"));
    assert!(gate.get(&target).next_page().is_some());
    assert!(reads(&gate, "rchar") - before < 5 * MIB);

    let listed = |target: &str| {
        Vec::from_iter(all_pages(&gate, target, "manifests").iter().map(|it| it["digest"].clone()))
    };
    assert_eq!(listed(&format!("{target}?artifactType=x/7")), digests[7..]);
    digests.sort();
    assert_eq!(listed(&target), digests);
}

#[test]
fn deletes_by_digest_read_the_tags_once_and_follow_those_that_change() {
    let (mut gate, image) = (pullgate().start(), Image::small("mine"));
    let manifest = |number: usize| {
        image.manifest.edited(|json| json["annotations"] = json!({ "n": number.to_string() }))
    };
    gate.repo(MINE).push("base", &image);
    for number in 0..12 {
        gate.repo(MINE).put_manifest(&format!("t{number}"), &manifest(number)).has_status(201);
    }
    gate.stop();
    let directory = gate.data_dir().join("kept/pushed/dev+mine/tags");
    for number in 0..300 {
        std::fs::copy(directory.join("base"), directory.join(format!("alias{number}"))).unwrap();
    }
    gate.restart();
    let mine = gate.repo(MINE);
    mine.delete_manifest(&manifest(0).digest).has_status(202);
    let before = reads(&gate, "syscr");
    (1..10).for_each(|number| _ = mine.delete_manifest(&manifest(number).digest).has_status(202));
    assert!(reads(&gate, "syscr") - before < 300);

    mine.delete_manifest(&image.manifest.digest).has_status(202);
    assert_eq!(tags(&gate), ["t10", "t11"]);
    for (tag, number) in [("t10", 11), ("New", 10), ("other", 11)] {
        mine.put_manifest(tag, &manifest(number)).has_status(201);
    }
    assert_eq!(tags(&gate), ["New", "other", "t10", "t11"]);
    mine.delete_manifest(&manifest(10).digest).has_status(202);
    mine.delete_manifest("t11").has_status(202);
    assert_eq!(tags(&gate), ["other", "t10"]);
}

#[test]
fn later_pages_of_the_catalog_and_of_tags_read_no_directory() {
    let (gate, image) = (pullgate().start(), Image::small("mine"));
    let catalog = || all_pages(&gate, "/v2/_catalog?n=2", "repositories");
    for name in ["dev/a", "dev/b", MINE] {
        gate.repo(name).push("v1", &image);
    }
    assert_eq!(catalog(), ["dev/a", "dev/b", MINE]);
    gate.repo("dev/c").push("v1", &image);
    gate.repo("dev/a").delete_manifest(&image.manifest.digest).has_status(202);
    assert_eq!(tags(&gate), ["v1"]);

    std::fs::rename(gate.data_dir().join("kept"), gate.data_dir().join("out of reach")).unwrap();
    assert_eq!(catalog(), ["dev/b", "dev/c", MINE]);
    assert_eq!(tags(&gate), ["v1"]);
}
