//! Turns lists into images: chooses tags, fetches and renders charts, and packs files.

use std::collections::HashMap;
use std::collections::hash_map::Entry as Slot;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use url::Url;

use super::artifacts::{Artifact, LocalFile};
use super::chart_repository::{ChartIndex, MAX_INDEX_BYTES};
use super::entry::{Chart, ChartOrigin, Entry, File, Location, Source};
use super::lock::{self, Origin};
use super::versions::{TagFilter, latest_chart};
use super::{ImageList, helm, parse_list};
use crate::config::decode_text;
use crate::images::extract::{CHART_LAYER, read_layer};
use crate::images::named::merge;
use crate::images::query::{self, Queried, Query};
use crate::images::{CommandReport, NamedImage};
use crate::oci::{ImageName, Reference, excerpt};

/// What the images are wanted for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Lookup {
    /// All of it is to be had, from wherever it is.
    Everything,
    /// Only what the cache can hold, which is what a registry has.
    Cacheable,
    /// Only the names of what is stored, for `prune` to keep. Nothing is dialled.
    ToKeep,
    /// The same, for a command that removes them.
    ToRemove,
}

#[derive(Default)]
pub struct Resolved {
    pub images: Vec<NamedImage>,
    /// The entries that could not be resolved, or not in full.
    pub failures: Vec<(String, anyhow::Error)>,
    artifacts: Vec<Artifact>,
    origins: HashMap<ImageName, Origin>,
}

impl Resolved {
    pub fn of(lists: &[&ImageList], store: &dyn Queried, lookup: Lookup) -> Result<Self> {
        let mut resolver =
            Resolver { store, lookup, is_offline: false, indexes: HashMap::new(), resolved: Self::default() };
        let entries = || lists.iter().flat_map(|list| &list.entries);
        if entries().any(|entry| !matches!(entry.source, Source::Image(_))) {
            resolver.is_offline = resolver.only_stored() || store.ask(Query::IsOffline)?;
        }
        // All at once, since the store asks for several at a time.
        let listed = entries().filter_map(|entry| match &entry.source {
            Source::Tags(repository, filter) if filter.literal().is_none() => Some(repository.clone()),
            _ => None,
        });
        let mut tag_lists = resolver.tags(listed.collect())?.into_iter();
        for entry in entries() {
            let added = match &entry.source {
                source if entry.is_new_form && lookup == Lookup::ToRemove => {
                    resolver.pass_over(source, entries);
                    Ok(())
                }
                Source::Image(image) => {
                    resolver.add(entry, image.clone());
                    Ok(())
                }
                Source::Tags(repository, filter) => {
                    let literal =
                        filter.literal().map(|tags| Ok(tags.into_iter().map(String::from).collect()));
                    let tags = literal
                        .or_else(|| tag_lists.next())
                        .context("the store gave too few lists of tags")?;
                    tags.and_then(|tags| resolver.add_tags(entry, repository, filter, &tags))
                }
                Source::Chart(chart) => resolver.add_chart(entry, chart),
                Source::File(file) => resolver.add_file(file),
            };
            resolver.resolved.failures.extend(added.err().map(|error| (entry.source.to_string(), error)));
        }
        let mut resolved = resolver.resolved;
        for made in resolved.images.iter().filter(|image| image.options.is_supplied) {
            let is_other = |other: &NamedImage| other.name == made.name && other.digest != made.digest;
            ensure!(
                !resolved.images.iter().any(is_other),
                "two entries are named {}; give one another name",
                made.name
            );
        }
        resolved.images = merge(resolved.images, |warning| store.warn(warning));
        Ok(resolved)
    }

    /// What a command's input must be, if some of the images are files or charts.
    pub fn take_input(&mut self) -> impl FnOnce(&mut dyn Write) -> Result<()> + Send + use<> {
        let artifacts = std::mem::take(&mut self.artifacts);
        move |output| {
            if artifacts.is_empty() {
                return Ok(());
            }
            let mut archive = tar::Builder::new(std::io::BufWriter::with_capacity(256 << 10, output));
            artifacts.iter().try_for_each(|artifact| artifact.append_to(&mut archive))?;
            drop(artifacts);
            Ok(archive.into_inner()?.flush()?)
        }
    }

    /// The text of a lock file in `directory`, for what an export has reported.
    pub fn lock_file(&self, report: &CommandReport, directory: &Path, store: &dyn Queried) -> String {
        for (name, _) in self.origins.iter().filter(|(_, origin)| origin.has_query()) {
            store.warn(format!(
                "the lock file has the URL of {name} with its query; check that this holds no secret"
            ));
        }
        let failed = report.images.iter().filter(|image| image.error.is_some()).map(|image| &*image.name);
        let images = report.lock.iter().map(|image| (image, self.origins.get(&image.name)));
        lock::write(images, failed.chain(self.failures.iter().map(|(name, _)| &**name)), directory)
    }
}

struct Resolver<'a> {
    store: &'a dyn Queried,
    lookup: Lookup,
    /// Charts and files are then looked for in the store, under the names that an export gave them.
    is_offline: bool,
    indexes: HashMap<Url, ChartIndex>,
    resolved: Resolved,
}

impl Resolver<'_> {
    fn only_stored(&self) -> bool {
        matches!(self.lookup, Lookup::ToKeep | Lookup::ToRemove)
    }

    fn pass_over<'e, I: Iterator<Item = &'e Entry>>(&self, source: &Source, entries: impl Fn() -> I) {
        let is_same = |other: &Entry| matches!((source, &other.source), (Source::Image(one), Source::Image(other)) if one == other);
        if !entries().any(|other| !other.is_new_form && is_same(other)) {
            self.store.warn(format!(
                "{source} is left alone: to be removed it must be in a plain list, an ImageSet or a pod"
            ));
        }
    }

    fn tags(&self, repositories: Vec<NamedImage>) -> Result<Vec<Result<Vec<String>>>> {
        if repositories.is_empty() {
            return Ok(Vec::new());
        }
        let lists: Vec<Result<_, String>> =
            self.store.ask(Query::Tags { repositories, lookup: self.lookup })?;
        Ok(lists.into_iter().map(|list| list.map_err(anyhow::Error::msg)).collect())
    }

    fn add(&mut self, entry: &Entry, mut image: NamedImage) {
        if !entry.exclude.iter().any(|exclusion| exclusion.covers(&image.name)) {
            image.options.platforms = image.options.platforms.or(entry.platforms.clone());
            self.resolved.images.push(image);
        }
    }

    fn add_tags(
        &mut self,
        entry: &Entry,
        repository: &NamedImage,
        filter: &TagFilter,
        tags: &[String],
    ) -> Result<()> {
        let image = |tag: &str| tag.parse().ok().map(|tag| repository.sibling(Reference::Tag(tag)));
        let is_candidate = |NamedImage { name, .. }: NamedImage| {
            name.attached_to().is_none() && !entry.exclude.iter().any(|exclusion| exclusion.covers(&name))
        };
        let chosen =
            filter.choose(tags.iter().map(String::as_str).filter(|tag| image(tag).is_some_and(is_candidate)));
        let all = || tags.iter().map(String::as_str);
        let unmatched = filter.globs.iter().filter(|glob| !all().any(|tag| glob.matches(tag)));
        let unmatched: Vec<_> = unmatched.map(|glob| &*glob.0).collect();
        if let Some(tag) = filter.passed_over(all()) {
            self.store.warn(format!(
                "{}: {tag} is passed over for its suffix, which tags can ask for",
                entry.source
            ));
        }
        chosen.into_iter().filter_map(image).for_each(|image| self.add(entry, image));
        if self.lookup != Lookup::ToRemove {
            ensure!(!filter.choose(all()).is_empty(), "none of its {} tags matches", tags.len());
            ensure!(unmatched.is_empty(), "none of its tags matches {}", unmatched.join(" or "));
        }
        Ok(())
    }

    fn fetch(&self, location: &Location) -> Result<LocalFile> {
        match location {
            Location::Path(path) => Ok(LocalFile::Own(path.clone())),
            Location::Url(url) => LocalFile::written_by(|file| {
                self.store.answer(Query::Download { url: url.to_string() }, file).map(drop)
            }),
        }
    }

    /// Whether `image`, which would be made from `location`, is to be taken from the store instead.
    fn is_taken_from_store(&self, location: &Location, image: impl FnOnce() -> Result<NamedImage>) -> bool {
        let is_at_hand = matches!(location, Location::Path(path) if path.exists());
        let is_stored =
            || image().and_then(|image| self.store.ask::<query::Artifact>(Query::Artifact { image })).is_ok();
        self.only_stored() || (self.is_offline && (!is_at_hand || is_stored()))
    }

    fn add_artifact(&mut self, image: NamedImage, artifact: Artifact, origin: Origin) -> Result<()> {
        let is_unchanged = image.exact().reference.digest().is_none_or(|digest| *digest == artifact.digest);
        ensure!(is_unchanged, "it has changed since its digest was written down");
        let mut image = image.at(&artifact.digest);
        image.options.is_supplied = true;
        self.resolved.origins.insert(image.name.clone(), origin);
        self.resolved.images.push(image);
        self.resolved.artifacts.push(artifact);
        Ok(())
    }

    fn is_uncacheable(&self, image: &NamedImage) -> bool {
        if self.lookup == Lookup::Cacheable {
            self.store
                .warn(format!("{} is in no registry, so it cannot be cached; `pin` stores it", image.name));
        }
        self.lookup == Lookup::Cacheable
    }

    fn add_file(&mut self, File { image, title, location }: &File) -> Result<()> {
        if self.is_taken_from_store(location, || Ok(image.clone())) {
            self.resolved.images.push(image.clone());
        } else if !self.is_uncacheable(image) {
            let artifact = Artifact::of_file(self.fetch(location)?, title)?;
            self.add_artifact(image.clone(), artifact, Origin::File(title.clone(), location.clone()))?;
        }
        Ok(())
    }

    fn index(&mut self, repository: &Url) -> Result<&ChartIndex> {
        let Slot::Vacant(slot) = self.indexes.entry(repository.clone()) else {
            return Ok(&self.indexes[repository]);
        };
        let (url, mut bytes) = (
            repository.join("index.yaml")?,
            std::io::Cursor::new(vec![0; MAX_INDEX_BYTES].into_boxed_slice()),
        );
        let downloaded = self.store.answer(Query::Download { url: url.to_string() }, &mut bytes);
        let length = bytes.position() as usize;
        ensure!(length < MAX_INDEX_BYTES, "{url} is over the limit of {} MiB", MAX_INDEX_BYTES >> 20);
        downloaded?;
        slot.insert(ChartIndex::parse(&decode_text(&bytes.get_ref()[..length])?).context(url)?);
        Ok(&self.indexes[repository])
    }

    fn add_chart(&mut self, entry: &Entry, chart: &Chart) -> Result<()> {
        let (location, promised) = match &chart.origin {
            ChartOrigin::Repository(repository, name) if !self.is_offline => {
                let (url, digest) = self.index(repository)?.find(repository, name, chart.version.as_ref())?;
                // A repository that has moved to a registry may still list its charts.
                if let Some(name) = url.as_str().strip_prefix("oci://") {
                    return self.add_chart_from_registry(entry, chart, name.parse()?);
                }
                (Location::new(url.as_str(), Path::new(""))?, digest)
            }
            ChartOrigin::Archive(location)
                if !self.is_taken_from_store(location, || self.chart_version(chart)) =>
            {
                (location.clone(), None)
            }
            _ => return self.add_chart_from_registry(entry, chart, self.chart_version(chart)?),
        };
        let (artifact, version) = Artifact::of_chart(self.fetch(&location)?)?;
        ensure!(
            promised.is_none_or(|it| it == *artifact.layer()),
            "its archive does not have the digest in the repository's index"
        );
        let is_wanted = |range| latest_chart([&*version].into_iter(), Some(range)).is_some();
        ensure!(
            chart.version.as_ref().is_none_or(is_wanted),
            "its archive has the version {}",
            excerpt(&version)
        );
        let tag = Reference::Tag(version.replace('+', "_").parse()?);
        let image = NamedImage { digest: chart.image.digest.clone(), ..chart.image.sibling(tag) };
        let rendered = self.add_rendered(entry, chart, artifact.file.path());
        if !self.is_uncacheable(&image) {
            self.add_artifact(image, artifact, Origin::Chart(location))?;
        }
        rendered
    }

    /// Among those that its registry, or this store, has.
    fn chart_version(&self, Chart { image, version, origin, .. }: &Chart) -> Result<NamedImage> {
        if image.digest.is_some() {
            return Ok(image.clone());
        }
        let is_vague = matches!(origin, ChartOrigin::Archive(_)) && version.is_none();
        ensure!(!is_vague, "its file name does not say which version it is; add version");
        let tags = match version.as_ref().and_then(|it| it.exact()).filter(|_| !self.is_offline) {
            Some(exact) => vec![exact.replace('+', "_")],
            None => self.tags(vec![image.clone()])?.pop().transpose()?.unwrap_or_default(),
        };
        let tag = latest_chart(tags.iter().map(String::as_str), version.as_ref());
        let tag = tag.ok_or_else(|| anyhow!("none of its {} versions matches", tags.len()))?;
        Ok(image.sibling(Reference::Tag(tag.parse()?)))
    }

    fn add_chart_from_registry(&mut self, entry: &Entry, chart: &Chart, image: NamedImage) -> Result<()> {
        if chart.rendering.is_none() {
            self.resolved.images.push(image);
            return Ok(());
        }
        let query::Artifact { digest, layers } = self.store.ask(Query::Artifact { image: image.clone() })?;
        let Some(layer) = layers.iter().find(|layer| layer.media_type == CHART_LAYER) else {
            bail!("it is not a chart")
        };
        let fixed = image.clone().at(&digest);
        let archive = LocalFile::written_by(|file| read_layer(self.store, &fixed, layer, file))?;
        // What is exported is what was rendered. A cache must have the tag itself.
        self.resolved.images.push(if self.lookup == Lookup::Everything { fixed } else { image });
        self.add_rendered(entry, chart, archive.path())
    }

    fn add_rendered(&mut self, entry: &Entry, chart: &Chart, archive: &Path) -> Result<()> {
        let Some(rendering) = &chart.rendering else { return Ok(()) };
        let list = helm::template(archive, rendering)
            .and_then(|text| parse_list(&format!("---\n{text}"), Path::new("")));
        let list = list.context("its images cannot be found")?;
        list.warnings.iter().for_each(|warning| self.store.warn(format!("{}: {warning}", entry.source)));
        list.images().for_each(|image| self.add(entry, image.clone()));
        Ok(())
    }
}
