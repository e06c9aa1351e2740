//! What a command's names, `--all` and `--pulled-since` stand for.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::CommandContext;
use super::named::{NamedImage, Platforms};
use super::report::some_of;
use super::tree::Image;
use crate::oci::{Digest, ImageName, RemoteName, Repository};
use crate::util::clock::seconds_now;

#[derive(Debug, Serialize, Deserialize)]
pub enum Selection {
    /// Only the images named.
    Named,
    All,
    PulledWithin(Duration),
}

/// Where an image's content is read.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Place {
    /// Under its upstream's name: stored here, or else fetched.
    Upstream,
    Pushed(Repository),
    /// In the command's input.
    Supplied,
}

pub struct WantedImage {
    pub name: ImageName,
    pub place: Place,
    /// What the name is to stand for, or stood for when it was used. Without it the upstream is asked.
    pub digest: Option<Digest>,
    /// False if it comes from the store or the record of pulls.
    pub is_named: bool,
    pub platforms: Option<Platforms>,
    /// The manifests that were used with it, which decide the platforms by default.
    pub used: Arc<HashSet<Digest>>,
    /// See [`super::named::Options`].
    pub attachments: Option<Vec<NamedImage>>,
}

impl WantedImage {
    fn recorded(name: ImageName, place: Place, digest: Digest, used: Arc<HashSet<Digest>>) -> Self {
        Self { name, place, digest: Some(digest), is_named: false, platforms: None, used, attachments: None }
    }
}

/// The name under which a site that imports a pushed repository serves it to the same requests.
pub fn name_of_pushed(repository: &Repository) -> Option<RemoteName> {
    ImageName::split(repository.as_str()).and_then(|(name, ..)| ImageName::without_localhost(name)).ok()
}

impl CommandContext<'_> {
    /// As for a client, a name that has been pushed to no longer means the upstream's repository.
    pub(super) fn place_of(&self, image: &NamedImage) -> Place {
        match &image.typed {
            _ if image.options.is_supplied => Place::Supplied,
            Some(typed) if self.reader.hosted.has_repository(typed) => Place::Pushed(typed.clone()),
            _ => Place::Upstream,
        }
    }

    /// `platforms` are the command's, which overrule those of a list but not those of a lock file.
    pub(super) fn wanted(&self, image: &NamedImage, platforms: Option<&Platforms>) -> WantedImage {
        let (place, options) = (self.place_of(image), &image.options);
        let name = match &place {
            Place::Upstream => self.meaning_of(&image.exact()).name,
            Place::Pushed(repository) => name_of_pushed(repository).unwrap_or(image.name.name.clone()),
            Place::Supplied => image.name.name.clone(),
        };
        WantedImage {
            name: ImageName { name, reference: image.name.reference.clone() },
            place,
            digest: image.digest.clone(),
            is_named: true,
            platforms: platforms
                .filter(|_| options.attachments.is_none())
                .or(options.platforms.as_ref())
                .cloned(),
            used: Arc::default(),
            attachments: options.attachments.clone(),
        }
    }

    /// For images that leave this store. Sorted by name.
    pub(super) fn select(
        &self,
        named: &[NamedImage],
        selection: &Selection,
        platforms: Option<&Platforms>,
    ) -> Result<Vec<WantedImage>> {
        let mut recorded = match selection {
            Selection::Named => Vec::new(),
            Selection::All => self.everything()?,
            Selection::PulledWithin(time) => self.pulled_since(seconds_now().saturating_sub(time.as_secs())),
        };
        let mut wanted: Vec<_> = named.iter().map(|image| self.wanted(image, platforms)).collect();
        for name in wanted.iter().filter(|it| it.name.name.is_private).map(|it| it.name.public()) {
            self.warn(format_args!("{name} is private; whoever gets the bundle, or pulls from a site that imports it, can read it"));
        }
        let names: HashSet<_> = wanted.iter().map(|it| it.name.public()).collect();
        recorded.retain(|it| !names.contains(&it.name.public()));
        let private = recorded.extract_if(.., |it| it.name.name.is_private);
        let private: BTreeSet<_> = private.map(|it| it.name.name.public().to_string()).collect();
        if !private.is_empty() {
            self.warn(format_args!(
                "private images are left out unless they are named: {}",
                some_of(private)
            ));
        }
        wanted.extend(recorded.into_iter().map(|it| WantedImage { platforms: platforms.cloned(), ..it }));
        wanted.sort_by_cached_key(|it| (it.name.to_string(), it.place == Place::Upstream));
        wanted.dedup_by(|later, first| {
            let is_same = later.name == first.name;
            if is_same && later.digest != first.digest {
                self.warn(format_args!(
                    "{} was both pushed here and pulled from its registry; the push is taken",
                    first.name
                ));
            }
            is_same
        });
        Ok(wanted)
    }

    fn everything(&self) -> Result<Vec<WantedImage>> {
        let want = |Image { name, tree }: Image| {
            let used = Arc::new(tree.manifests.iter().map(|it| it.digest.clone()).collect());
            WantedImage::recorded(name, Place::Upstream, tree.root().digest.clone(), used)
        };
        Ok(self.catalog()?.into_iter().map(|stored| want(stored.image)).collect())
    }

    fn pulled_since(&self, time: u64) -> Vec<WantedImage> {
        let history = &self.store.history;
        if !history.is_whole_since(time) {
            self.warn("the record of pulls has overflowed, and no longer reaches that far back");
        }
        let pushed = history.pushed_pulls().into_iter().filter_map(|((repository, reference), pull)| {
            Some((
                ImageName { name: name_of_pushed(&repository)?, reference },
                Place::Pushed(repository),
                pull,
            ))
        });
        let pulls =
            history.pulls().into_iter().map(|(name, pull)| (name, Place::Upstream, pull)).chain(pushed);
        let mut repositories: HashMap<_, Vec<(ImageName, Digest)>> = HashMap::new();
        for (name, place, pull) in pulls.filter(|(.., pull)| pull.time >= time) {
            repositories.entry((name.name.clone(), place)).or_default().push((name, pull.digest));
        }
        let want = |((_, place), pulls): ((_, Place), Vec<(ImageName, Digest)>)| {
            let used = Arc::new(pulls.iter().map(|(_, digest)| digest.clone()).collect::<HashSet<_>>());
            pulls
                .into_iter()
                .map(move |(name, digest)| WantedImage::recorded(name, place.clone(), digest, used.clone()))
        };
        repositories.into_iter().flat_map(want).collect()
    }
}
