//! `export`: writes images as a bundle.

mod bundle_writer;
mod deltas;
mod predecessors;

use std::collections::BTreeMap;
use std::io::Write;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use self::bundle_writer::BundleWriter;
use self::deltas::DeltaExport;
use super::archive::bundle::{DELTA_FORMAT, FORMAT};
use super::gather::{Family, shown};
use super::named::{NamedImage, Options, Platforms};
use super::report::{CommandReport, some_of};
use super::selection::{Place, Selection, WantedImage};
use super::tree::{Image, children_of};
use super::{CommandContext, Inventory};

#[derive(Debug, Serialize, Deserialize)]
pub struct Export {
    pub images: Vec<NamedImage>,
    pub selection: Selection,
    pub platforms: Option<Platforms>,
    pub without: Inventory,
    #[serde(default)]
    pub delta: bool,
    #[serde(default)]
    pub bases: Vec<NamedImage>,
    #[serde(default)]
    pub skip_missing: bool,
    /// Whether the report is to say what each name resolved to.
    #[serde(default)]
    pub lock: bool,
}

impl CommandContext<'_> {
    /// Writes nothing if an image is known not to be whole, unless those are to be skipped.
    pub fn export(&self, export: &Export, output: impl Write) -> Result<CommandReport> {
        let _naming =
            self.reader.router.name_registries(export.images.iter().chain(&export.bases).map(|it| &it.name));
        let wanted = self.select(&export.images, &export.selection, export.platforms.as_ref())?;
        let gathered = self.gather_distinct(&wanted);
        let mut stock = self.take_stock(gathered.iter().flat_map(|(_, family)| family.iter().flatten()));
        stock.leave_out(|digest| export.without.has(digest));
        // A set that is larger than the cache passes through it while the bundle is written.
        if self.fits(&stock) {
            self.fetch(&mut stock, None);
        } else if export.skip_missing {
            self.probe(&mut stock);
        }
        let (mut report, mut images) = (CommandReport::default(), BTreeMap::new());
        for (wanted, family) in &gathered {
            let whole = shown(family).and_then(|family| stock.check(family).map(|()| family));
            if let Ok(family) = whole {
                images.extend(family.iter().map(|it| (it.name.public().to_string(), it)));
                report.lock.extend(locked(wanted, family).filter(|_| export.lock));
            }
            report.add(
                wanted.name.public(),
                whole.map(|family| family.first().map(|it| it.tree.root().digest.clone())),
            );
        }
        if report.failures() > 0 && (!export.skip_missing || images.is_empty()) {
            report.images.retain(|image| image.error.is_some());
            report.error = Some("no bundle was written, because these images are not whole".into());
            return Ok(report);
        }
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

/// A name that gives exactly this family again.
fn locked(wanted: &WantedImage, family: &Family) -> Option<NamedImage> {
    let typed = if let Place::Pushed(repository) = &wanted.place { Some(repository) } else { None };
    let fixed = |image: &Image| {
        NamedImage { typed: typed.cloned(), ..image.name.public().into() }.at(&image.tree.root().digest)
    };
    let (image, attachments) = family.split_first()?;
    let entries = image.tree.manifests.iter().flat_map(|manifest| children_of(manifest));
    let taken = entries.filter(|child| image.tree.contains(&child.digest)).filter_map(|child| child.platform);
    let platforms = Some(Platforms::Only(taken.collect()).and(Platforms::Only(Vec::new())));
    let attachments = Some(attachments.iter().map(fixed).collect());
    Some(NamedImage { options: Options { platforms, attachments, is_supplied: false }, ..fixed(image) })
}
