//! `export`: chooses images, and writes them as a bundle.

mod bundle_writer;
mod deltas;
mod predecessors;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use serde::{Deserialize, Serialize};

use self::bundle_writer::BundleWriter;
use self::deltas::DeltaExport;
use super::archive::bundle::{DELTA_FORMAT, FORMAT};
use super::catalog::drop_contained;
use super::gather::{Family, Platforms, WantedImage};
use super::report::{CommandReport, some_of};
use super::tree::Image;
use super::{CommandContext, Inventory};
use crate::oci::{Digest, ImageName, RemoteName};
use crate::util::clock::seconds_now;

#[derive(Debug, Serialize, Deserialize)]
pub enum Selection {
    /// Only the images named.
    Named,
    All,
    PulledWithin(Duration),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Export {
    pub images: Vec<ImageName>,
    pub selection: Selection,
    pub platforms: Option<Platforms>,
    pub without: Inventory,
    #[serde(default)]
    pub delta: bool,
    #[serde(default)]
    pub bases: Vec<ImageName>,
}

impl CommandContext<'_> {
    /// Writes nothing if an image is known not to be whole.
    pub fn export(&self, export: &Export, output: impl Write) -> Result<CommandReport> {
        let _naming = self.reader.router.name_registries(export.images.iter().chain(&export.bases));
        let mut wanted = match export.selection {
            Selection::Named => Vec::new(),
            Selection::All => self.everything()?,
            Selection::PulledWithin(time) => self.pulled_since(seconds_now().saturating_sub(time.as_secs())),
        };
        wanted.retain(|it| !export.images.contains(&it.name.public()));
        self.leave_out_private(&mut wanted);
        for name in export.images.iter().map(|name| self.meaning_of(name)) {
            if name.name.is_private {
                let name = name.public();
                self.warn(format_args!("{name} is private; whoever gets the bundle, or pulls from a site that imports it, can read it"));
            }
            wanted.push(name.into());
        }
        wanted.sort_by_cached_key(|it| it.name.to_string());
        let families = self.gather(&wanted, export.platforms.as_ref());
        let mut gathered: Vec<(&WantedImage, Result<Family>)> = wanted.iter().zip(families).collect();
        // A runtime asks for a tag, and then for its index and its platform by their digests.
        let named: Vec<_> = gathered.extract_if(.., |(it, _)| it.digest.is_none()).collect();
        drop_contained(&mut gathered, |(_, family)| family.as_ref().ok()?.first());
        gathered.extend(named);

        let images = || gathered.iter().flat_map(|(_, family)| family.iter().flatten());
        let mut stock = self.take_stock(images());
        stock.leave_out(|digest| export.without.has(digest));
        // A set that is larger than the cache passes through it while the bundle is written.
        if self.fits(&stock) {
            self.fetch(&mut stock, None);
        }
        let mut report = CommandReport::default();
        for (wanted, family) in &gathered {
            let whole = family.as_ref().map_err(|error| anyhow!("{error:#}"));
            let whole = whole.and_then(|family| stock.check(family).map(|()| family.first()));
            report
                .add(wanted.name.public(), whole.map(|image| image.map(|it| it.tree.root().digest.clone())));
        }
        if report.failures() > 0 {
            report.images.retain(|image| image.error.is_some());
            report.error = Some("no bundle was written, because these images are not whole".into());
            return Ok(report);
        }
        let images: BTreeMap<String, &Image> =
            images().map(|it| (it.name.public().to_string(), it)).collect();
        ensure!(!images.is_empty(), "there is nothing to export");
        self.warn_of_platforms(&images, &export.without);
        let lists: Vec<_> = images.values().flat_map(|image| self.layer_lists(image)).collect();
        let deltas = || DeltaExport::new(self, &export.without, &export.bases, &lists);
        let deltas = export.delta.then(deltas).transpose()?;
        let format = if export.delta { DELTA_FORMAT } else { FORMAT };
        let mut bundle = BundleWriter::start(self, format, &images, &export.without, output)?;
        if let Some(mut deltas) = deltas {
            deltas.write(&lists, &mut bundle)?;
            for outcome in &mut report.images {
                outcome.delta = images.get(&outcome.name).map(|image| deltas.savings(image));
            }
        }
        bundle.finish()?;
        if !self.store.dir.is_read_only()
            && let Err(error) = self.store.dir.note_exports(lists)
        {
            self.warn(format_args!("cannot record this export, so a later --delta may need --base: {error}"));
        }
        Ok(report)
    }

    fn leave_out_private(&self, wanted: &mut Vec<WantedImage>) {
        let private = wanted.extract_if(.., |it| it.name.name.is_private);
        let names: BTreeSet<_> = private.map(|it| it.name.name.public().to_string()).collect();
        if !names.is_empty() {
            self.warn(format_args!("private images are left out unless they are named: {}", some_of(names)));
        }
    }

    fn everything(&self) -> Result<Vec<WantedImage>> {
        let want = |Image { name, tree }: Image| WantedImage {
            name,
            digest: Some(tree.root().digest.clone()),
            used: Arc::new(tree.manifests.iter().map(|it| it.digest.clone()).collect()),
        };
        Ok(self.catalog()?.into_iter().map(|stored| want(stored.image)).collect())
    }

    fn pulled_since(&self, time: u64) -> Vec<WantedImage> {
        let history = &self.store.history;
        if !history.is_whole_since(time) {
            self.warn("the record of pulls has overflowed, and no longer reaches that far back");
        }
        let mut repositories: HashMap<RemoteName, Vec<(ImageName, Digest)>> = HashMap::new();
        for (name, pull) in history.pulls().into_iter().filter(|(_, pull)| pull.time >= time) {
            repositories.entry(name.name.clone()).or_default().push((name, pull.digest));
        }
        let want = |pulls: Vec<(ImageName, Digest)>| {
            let used = Arc::new(pulls.iter().map(|(_, digest)| digest.clone()).collect::<HashSet<_>>());
            pulls.into_iter().map(move |(name, digest)| WantedImage {
                name,
                digest: Some(digest),
                used: used.clone(),
            })
        };
        repositories.into_values().flat_map(want).collect()
    }

    fn warn_of_platforms(&self, images: &BTreeMap<String, &Image>, site: &Inventory) {
        for platform in &site.platforms {
            let lacks = |image: &&&Image| {
                let taken = self.platforms_taken(image);
                image.subject().is_none() && !taken.is_empty() && !taken.iter().any(|it| platform.covers(it))
            };
            let names: Vec<_> = images.values().filter(lacks).map(|image| image.name.public()).collect();
            if !names.is_empty() {
                self.warn(format_args!(
                    "the site uses {platform}, which the bundle lacks for {}; see --platform",
                    some_of(names)
                ));
            }
        }
    }
}
