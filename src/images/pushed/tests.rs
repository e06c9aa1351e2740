use std::collections::HashSet;

use super::prune::Limits;
use super::remove::removing;
use crate::oci::{Algorithm, Digest, Reference};
use crate::registry::transfers::InUse;
use crate::storage::pushed::{Deletion, ManifestEntry, RepositoryContents};

fn digest(name: &str) -> Digest {
    Digest::of(Algorithm::Sha256, name.as_bytes())
}

/// Each push takes ten milliseconds.
#[derive(Default)]
struct Pushes {
    contents: RepositoryContents,
    now: u64,
}

impl Pushes {
    /// Parts that are no manifests are uploaded as blobs.
    fn push(&mut self, name: &str, tag: &str, parts: &[&str]) -> &mut ManifestEntry {
        self.now += 10;
        let RepositoryContents { manifests, tags, blobs, .. } = &mut self.contents;
        let parts: Vec<_> = parts.iter().map(|it| digest(it)).collect();
        blobs.extend(
            parts.iter().filter(|it| !manifests.contains_key(it)).map(|it| (it.clone(), self.now - 1)),
        );
        let former = tag.parse().ok().and_then(|tag| tags.insert(tag, digest(name)));
        former.and_then(|it| manifests.get_mut(&it)).into_iter().for_each(|it| it.used = Some(self.now));
        let entry = manifests.entry(digest(name)).or_default();
        (entry.parts, entry.was_tagged) = (Some(parts.into()), !tag.is_empty());
        (entry.pushed, entry.used) = (self.now, Some(self.now));
        entry
    }

    fn prune(&self) -> Deletion {
        Limits::default().decide(&self.contents, &InUse::default())
    }

    fn retain(&self, used_since: u64, keep_last: Option<usize>) -> Deletion {
        let limits =
            Limits { used_since: Some(used_since), keep_last, is_retention: true, ..Limits::default() };
        limits.decide(&self.contents, &InUse::default())
    }
}

#[track_caller]
fn assert_deletes(deletion: &Deletion, names: &[&str]) {
    let expected: HashSet<_> = names.iter().map(|it| digest(it)).collect();
    assert_eq!(deletion.content().cloned().collect::<HashSet<_>>(), expected);
}

fn signature_tag(name: &str) -> String {
    format!("{}.sig", digest(name).dashed())
}

fn two_signed_builds() -> Pushes {
    let mut pushes = Pushes::default();
    pushes.push("arm", "", &["base"]);
    for build in ["1", "2"] {
        let named = |name: &str| format!("{name}{build}");
        pushes.push(&named("amd"), "", &["base", &named("layer")]);
        pushes.push(&named("index"), "dev", &[&named("amd"), "arm"]);
        pushes.push(&named("sig"), &signature_tag(&named("index")), &[&named("payload")]);
        pushes.push(&named("sbom"), "", &[&named("list")]).subject = Some(digest(&named("amd")));
    }
    pushes
}

const FIRST_BUILD: [&str; 7] = ["index1", "amd1", "layer1", "sig1", "payload1", "sbom1", "list1"];

#[test]
fn an_overwritten_index_goes_with_what_only_it_has_and_attachments_go_first() {
    let deletion = two_signed_builds().prune();
    assert_deletes(&deletion, &FIRST_BUILD);
    assert_eq!(deletion.manifests, ["sbom1", "sig1", "index1", "amd1"].map(digest));
    assert_eq!(deletion.tags, [signature_tag("index1").parse().unwrap()]);
}

#[test]
fn a_push_under_way_keeps_its_children_and_the_blobs_that_it_asked_about() {
    let mut pushes = two_signed_builds();
    pushes.push("amd3", "", &["layer3"]);
    pushes.contents.blobs.extend([(digest("layer1"), pushes.now), (digest("uploaded"), pushes.now)]);
    let without_layer: Vec<_> = FIRST_BUILD.into_iter().filter(|it| *it != "layer1").collect();
    assert_deletes(&pushes.prune(), &without_layer);
    let later =
        Limits { push_began: pushes.now, ..Limits::default() }.decide(&pushes.contents, &InUse::default());
    assert_deletes(&later, &[&FIRST_BUILD[..], &["amd3", "layer3", "uploaded"]].concat());
}

#[test]
fn signatures_of_an_image_that_is_not_here_stay_and_so_does_a_damaged_repository() {
    let mut pushes = Pushes::default();
    pushes.push("sig", &signature_tag("elsewhere"), &["payload"]);
    pushes.push("bundle", "", &["statement"]).subject = Some(digest("elsewhere"));
    let limits = Limits { push_began: u64::MAX, ..Limits::default() };
    assert!(limits.decide(&pushes.contents, &InUse::default()).is_empty());

    let mut pushes = two_signed_builds();
    pushes.contents.manifests.get_mut(&digest("index2")).unwrap().parts = None;
    assert!(pushes.prune().is_empty());
}

#[test]
fn recent_images_stay_while_an_upload_is_running() {
    let contents = two_signed_builds().contents;
    for (is_being_pushed_to, push_began, is_spared) in
        [(false, 0, false), (true, 0, true), (true, u64::MAX, false)]
    {
        let in_use = InUse { is_being_pushed_to, ..InUse::default() };
        assert_eq!(
            Limits { push_began, ..Limits::default() }.decide(&contents, &in_use).is_empty(),
            is_spared
        );
    }
}

#[test]
fn retention_counts_from_the_last_use_and_keeps_the_latest_tags() {
    let mut pushes = Pushes::default();
    for (name, tag) in [("a", "1"), ("b", "2"), ("c", "dev"), ("d", "dev"), ("d", "latest")] {
        pushes.push(name, tag, &[]);
    }
    assert_deletes(&pushes.retain(39, None), &[]);
    assert_deletes(&pushes.retain(40, None), &["c"]);
    assert_deletes(&pushes.retain(40, Some(2)), &["a", "c"]);
    assert_eq!(pushes.retain(40, Some(2)).tags, ["1".parse().unwrap()]);
    for used in [Some(41), None] {
        pushes.contents.manifests.get_mut(&digest("a")).unwrap().used = used;
        assert_deletes(&pushes.retain(40, Some(1)), &["b", "c"]);
    }
}

#[test]
fn removing_a_digest_takes_its_family_and_refuses_a_child() {
    let contents = two_signed_builds().contents;
    let remove = |name| removing(&contents, Some(&Reference::Digest(digest(name))), 0);
    assert_deletes(&remove("index1").unwrap(), &FIRST_BUILD);
    assert_deletes(&remove("sbom2").unwrap(), &["sbom2", "list2"]);
    assert!(remove("amd1").unwrap_err().to_string().contains(&digest("index1").to_string()));
}

#[test]
fn whatever_was_pushed_pruning_leaves_every_tag_whole_and_nothing_else() {
    for seed in 0..200 {
        let (mut rng, mut pushes) = (fastrand::Rng::with_seed(seed), Pushes::default());
        for number in 0..20 {
            let part = |_| {
                if rng.bool() { format!("m{}", rng.usize(..=number)) } else { format!("b{}", rng.u8(..9)) }
            };
            let parts: Vec<_> = (0..3).map(part).filter(|it| *it != format!("m{number}")).collect();
            let tag = rng.choice(["", "a", "b", "c"]).unwrap();
            pushes.push(&format!("m{number}"), tag, &parts.iter().map(String::as_str).collect::<Vec<_>>());
        }
        let contents = &pushes.contents;
        let (mut needed, mut pending) = (HashSet::new(), contents.tags.values().collect::<Vec<_>>());
        while let Some(digest) = pending.pop() {
            let parts = contents.manifests.get(digest).and_then(|it| it.parts.as_deref());
            pending.extend(parts.filter(|_| !needed.contains(digest)).unwrap_or_default());
            needed.insert(digest);
        }
        let deletion =
            Limits { push_began: u64::MAX, ..Limits::default() }.decide(contents, &InUse::default());
        let all: HashSet<_> = contents.manifests.keys().chain(contents.blobs.keys()).collect();
        assert_eq!(deletion.content().collect::<HashSet<_>>(), &all - &needed, "seed {seed}");
    }
}
