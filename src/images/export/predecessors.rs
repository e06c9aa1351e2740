//! Chooses the layers that an image's deltas are made from. Which parts of them are used, their content decides.

use std::collections::HashSet;

use crate::oci::{Digest, ImageName, Reference};
use crate::storage::disk::LayerList;

const MAX_PREDECESSORS: usize = 2;
/// The bases' packed size is at most this, plus so many times that of the layers that are sent.
const BUDGET: (u64, u64) = (256 << 20, 8);

/// Why the exporter knows of an image, from the weakest claim to be a predecessor to the strongest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Origin {
    /// It is earlier in this bundle.
    Bundle,
    /// It is stored here, or was exported.
    Store,
    /// `--base`
    Named,
}

pub struct Known {
    pub list: LayerList,
    pub origin: Origin,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Candidate {
    pub image: ImageName,
    pub digest: Digest,
    pub size: u64,
}

/// How many characters the two tags share at their starts and ends, as `1.27.1-alpine` and `1.27.2-alpine` do.
fn tag_likeness(one: &ImageName, other: &ImageName) -> usize {
    let (Reference::Tag(one), Reference::Tag(other)) = (&one.reference, &other.reference) else { return 0 };
    let (one, other) = (one.as_str().bytes(), other.as_str().bytes());
    let is_same = |(one, other): &(u8, u8)| one == other;
    one.clone().zip(other.clone()).take_while(is_same).count()
        + one.rev().zip(other.rev()).take_while(is_same).count()
}

fn last_component(image: &ImageName) -> Option<&str> {
    image.name.repository.as_str().rsplit('/').next()
}

/// Larger is likelier. `None` if nothing suggests that `old` is an earlier version of `new`. Unless it `is_whole` at
/// the site, it may never have gone there.
fn likelihood(
    new: &LayerList,
    Known { list: old, origin }: &Known,
    is_whole: bool,
) -> Option<impl Ord + use<>> {
    let is_same_platform =
        new.platform.as_ref().zip(old.platform.as_ref()).is_none_or(|(new, old)| new.covers(old));
    let is_same_repository = new.image.name.public() == old.image.name.public();
    let is_same_name = last_component(&new.image) == last_component(&old.image);
    let pairs = || new.layers.iter().zip(&old.layers);
    let shared = pairs().filter(|(new, old)| new == old).count();
    // Such as two builds of one operating system's layer, under unrelated images.
    let alike = pairs().filter(|(new, old)| new.0 != old.0 && new.1.abs_diff(old.1) <= new.1 / 50).count();
    let is_related = match origin {
        _ if is_same_repository => true,
        Origin::Named => true,
        // A bundle gives the names of its bases.
        Origin::Store => !old.image.name.is_private && (is_same_name || shared + alike > 0),
        Origin::Bundle => false,
    };
    let by_name = (*origin == Origin::Named, is_same_repository, is_same_name, is_whole, *origin);
    (is_same_platform && is_related).then(|| (by_name, shared, tag_likeness(&new.image, &old.image), alike))
}

/// The likeliest first. Of equally likely images, the one earlier in `known` is taken.
pub fn choose(new: &LayerList, known: &[Known], is_at_site: impl Fn(&Digest) -> bool) -> Vec<Candidate> {
    let rank = |it: &Known| match it.list.layers.iter().filter(|(digest, _)| is_at_site(digest)).count() {
        0 => None,
        count => likelihood(new, it, count == it.list.layers.len()),
    };
    let mut ranked: Vec<_> = known.iter().filter_map(|it| Some((rank(it)?, it))).collect();
    ranked.sort_by(|(one, _), (other, _)| other.cmp(one));
    let mut manifests = HashSet::new();
    let ranked = ranked.into_iter().map(|(_, it)| it).filter(|it| manifests.insert(&it.list.manifest));

    let sent = new.layers.iter().filter(|(digest, _)| !is_at_site(digest));
    let mut budget = sent.fold(BUDGET.0, |sum, (_, size)| sum.saturating_add(size.saturating_mul(BUDGET.1)));
    let (mut candidates, mut seen, mut best) = (Vec::new(), HashSet::new(), None);
    for (rank, Known { list, origin }) in ranked.enumerate() {
        // Another repository's image is a guess, which is not worth a download beside a real predecessor.
        let is_same_repository = list.image.name.public() == new.image.name.public();
        let is_as_good = *best.get_or_insert(is_same_repository) == is_same_repository;
        let is_certain = *origin == Origin::Named && is_same_repository;
        if !is_as_good || (rank >= MAX_PREDECESSORS && *origin != Origin::Named) {
            continue;
        }
        // Layers that were replaced go before those that the new image still has.
        let mut layers: Vec<_> = list.layers.iter().filter(|(digest, _)| is_at_site(digest)).collect();
        layers.sort_by_key(|layer| new.layers.contains(layer));
        for (digest, size) in layers {
            if (is_certain || *size <= budget) && seen.insert(digest) {
                budget = budget.saturating_sub(*size);
                let image = ImageName::by_digest(&list.image.name, &list.manifest);
                candidates.push(Candidate { image, digest: digest.clone(), size: *size });
            }
        }
    }
    candidates
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::oci::Algorithm;

    fn digest(text: &str) -> Digest {
        Digest::of(Algorithm::Sha256, text.as_bytes())
    }

    /// A layer's name gives its size in MiB after a colon.
    fn list(image: &str, layers: &str) -> LayerList {
        let layer =
            |name: &str| (digest(name), name.split_once(':').unwrap().1.parse::<u64>().unwrap() << 20);
        let (manifest, layers) = (digest(layers), layers.split(' ').map(layer).collect());
        LayerList { image: image.parse().unwrap(), manifest, platform: "linux/amd64".parse().ok(), layers }
    }

    fn stored(image: &str, layers: &str) -> Known {
        Known { list: list(image, layers), origin: Origin::Store }
    }

    #[track_caller]
    fn assert_chosen(new: &LayerList, known: &[Known], expected: &[&str]) {
        let last = &new.layers.last().unwrap().0;
        let chosen: Vec<_> = choose(new, known, |it| it != last).into_iter().map(|it| it.digest).collect();
        assert_eq!(chosen, expected.iter().map(|it| digest(it)).collect::<Vec<_>>());
    }

    #[test]
    fn the_two_nearest_versions_of_the_same_variant_and_platform_are_chosen() {
        let mut other_platform = stored("app:1.27.1-alpine", "arm:9");
        other_platform.list.platform = "linux/arm64".parse().ok();
        let known = [
            other_platform,
            stored("other:1.27.2-alpine", "other:9"),
            stored("app:1.27.1", "debian:9"),
            stored("app:1.26.0-alpine", "older:9"),
            stored("app:1.27.1-alpine", "old:9"),
        ];
        assert_chosen(&list("app:1.27.2-alpine", "new:9"), &known, &["old:9", "older:9"]);
    }

    #[test]
    fn another_repository_is_tried_only_if_something_relates_it() {
        let new = list("r.test/team/app:2", "os:30 new:100");
        assert_chosen(&new, &[stored("r.test/db:1", "a:7 b:9")], &[]);
        assert_chosen(&new, &[stored("old.test/app:1", "a:7")], &["a:7"]);
        assert_chosen(&new, &[stored("r.test/db:1", "os:30 b:9")], &["b:9", "os:30"]);
        assert_chosen(&new, &[stored("r.test/db:1", "a:7 b:101")], &["a:7", "b:101"]);
        let mut private = stored("old.test/app:1", "a:7");
        private.list.image = private.list.image.private();
        assert_chosen(&new, &[private], &[]);
    }

    #[test]
    fn a_small_change_reads_a_huge_base_only_if_that_is_named() {
        let (new, mut known) = (list("app:2", "model:5000 new:1"), [stored("app:1", "model:5000 old:1")]);
        assert_chosen(&new, &known, &["old:1"]);
        known[0].origin = Origin::Named;
        assert_chosen(&new, &known, &["old:1", "model:5000"]);
    }
}
