//! `export --delta`: writes each layer as a delta from layers that the site has, or whole if that is no gain.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::io::Write;

use anyhow::{Context, Result, ensure};

use super::bundle_writer::BundleWriter;
use super::predecessors::{self, Candidate, Known, Origin};
use crate::delta::{BaseSet, Delta, Differ};
use crate::images::gather::shown;
use crate::images::named::{NamedImage, Platforms};
use crate::images::report::{Savings, SentLayer};
use crate::images::tree::Image;
use crate::images::workspace::LayerWorkspace;
use crate::images::{CommandContext, Inventory};
use crate::oci::{Digest, RemoteName};
use crate::storage::disk::LayerList;

/// A delta's header and the padding of its tar entry take about 1 KiB.
const MIN_LAYER_BYTES: u64 = 2 << 10;
/// Of an index's entries that are not images, such as BuildKit's attestations. They are compared only with each other.
const NO_PLATFORM: &str = "unknown/unknown";

impl CommandContext<'_> {
    /// One for each platform. A signature or referrer has none.
    pub(super) fn layer_lists(&self, image: &Image) -> Vec<LayerList> {
        let platforms = self.platforms(image);
        let manifests =
            image.tree.manifests.iter().filter(|it| !it.layers.is_empty() && image.subject().is_none());
        let platform_of = |manifest: &Digest| match platforms.iter().find(|(_, digest)| digest == manifest) {
            Some((platform, _)) => Some(platform.clone()),
            None => NO_PLATFORM.parse().ok().filter(|_| *manifest != image.tree.root().digest),
        };
        let list = manifests.map(|manifest| LayerList {
            image: image.name.clone(),
            manifest: manifest.digest.clone(),
            platform: platform_of(&manifest.digest),
            layers: manifest
                .layers
                .iter()
                .filter(|it| !it.foreign)
                .map(|it| (it.digest.clone(), it.size))
                .collect(),
        });
        list.collect()
    }
}

pub struct DeltaExport<'a> {
    context: &'a CommandContext<'a>,
    site: &'a Inventory,
    known: Vec<Known>,
    sent: BTreeMap<Digest, SentLayer>,
}

impl<'a> DeltaExport<'a> {
    /// `named` are the images of `--base`, and `lists` those to export.
    pub fn new(
        context: &'a CommandContext<'a>,
        site: &'a Inventory,
        named: &[NamedImage],
        lists: &[LayerList],
    ) -> Result<Self> {
        let is_at_site = |list: &LayerList| list.layers.iter().any(|(digest, _)| site.has(digest));
        let platforms: BTreeSet<_> = lists
            .iter()
            .filter_map(|list| list.platform.clone())
            .filter(|it| it.to_string() != NO_PLATFORM)
            .collect();
        let platforms = (!platforms.is_empty()).then(|| Platforms::Only(platforms.into_iter().collect()));
        let wanted: Vec<_> = named.iter().map(|image| context.wanted(image, platforms.as_ref())).collect();
        let mut known = Vec::new();
        for (NamedImage { name, .. }, family) in named.iter().zip(context.gather(&wanted)) {
            let family = family.with_context(|| format!("--base {name}"))?;
            let lists: Vec<_> = family.iter().flat_map(|image| context.layer_lists(image)).collect();
            if !lists.iter().any(is_at_site) {
                context.warn(format_args!("the site has no layer of --base {name}"));
            }
            known.extend(lists.into_iter().map(|list| Known { list, origin: Origin::Named }));
        }
        let stored = context.catalog()?.into_iter().flat_map(|it| context.layer_lists(&it.image));
        let earlier = context.store.dir.exports()?.into_iter().chain(stored).filter(is_at_site);
        // An image shares all of its layers with itself, and is no predecessor.
        let new = lists.iter().filter(|list| !list.layers.iter().all(|(digest, _)| site.has(digest)));
        let new: HashSet<_> = new.map(|list| &list.manifest).collect();
        let earlier = earlier.filter(|list| !new.contains(&list.manifest));
        known.extend(earlier.map(|list| Known { list, origin: Origin::Store }));
        Ok(Self { context, site, known, sent: BTreeMap::new() })
    }

    /// Whether the site can use this layer as a base. One that comes as a delta would make a failure spread.
    fn is_at_site(&self, digest: &Digest) -> bool {
        self.site.has(digest) || self.sent.get(digest).is_some_and(|layer| layer.whole.is_some())
    }

    /// Writes those layers of `lists` that `bundle` still needs.
    pub fn write(&mut self, lists: &[LayerList], bundle: &mut BundleWriter<'_, impl Write>) -> Result<()> {
        // A layer that several images have is sent with the one that has a predecessor.
        let repositories: HashSet<_> = self.known.iter().map(|it| it.list.image.name.public()).collect();
        let has_predecessor = |list: &&LayerList| repositories.contains(&list.image.name.public());
        let (first, rest): (Vec<_>, Vec<_>) = lists.iter().partition(has_predecessor);
        for list in first.into_iter().chain(rest) {
            self.write_layers(list, bundle)?;
            self.known.push(Known { list: list.clone(), origin: Origin::Bundle });
        }
        Ok(())
    }

    fn write_layers(&mut self, list: &LayerList, bundle: &mut BundleWriter<'_, impl Write>) -> Result<()> {
        let wanted =
            list.layers.iter().find(|(digest, size)| bundle.needs(digest) && *size >= MIN_LAYER_BYTES);
        let bases =
            wanted.context("no layer is large enough").and_then(|(digest, _)| self.bases_for(list, digest));
        let differ = shown(&bases).and_then(Differ::new);
        for (digest, size) in &list.layers {
            if !bundle.needs(digest) {
                continue;
            }
            let (sent, whole) = match self.create(&differ, &list.image.name, digest, *size) {
                Ok(delta) => bundle.write_delta(&delta).map(|()| (delta.size(), None))?,
                Err(why) => bundle.write_blob(digest).map(|()| (*size, Some(format!("{why:#}"))))?,
            };
            self.sent.insert(digest.clone(), SentLayer { digest: digest.clone(), size: *size, sent, whole });
        }
        Ok(())
    }

    /// An error says why the layer goes whole.
    fn create(
        &self,
        differ: &Result<Differ<'_>>,
        name: &RemoteName,
        digest: &Digest,
        size: u64,
    ) -> Result<Delta> {
        ensure!(size >= MIN_LAYER_BYTES, "it is too small to gain");
        let differ = shown(differ)?;
        differ.create(
            digest,
            size,
            self.context.open_blob(name, digest)?,
            &LayerWorkspace::new(self.context, digest),
        )
    }

    fn bases_for(&self, list: &LayerList, layer: &Digest) -> Result<BaseSet> {
        let context = self.context;
        let candidates = predecessors::choose(list, &self.known, |digest| self.is_at_site(digest));
        ensure!(!candidates.is_empty(), "no earlier image is known to be at the site; name one with --base");
        let _naming = context.reader.router.name_registries(candidates.iter().map(|it| &it.image));
        let mut bases =
            BaseSet::new(&LayerWorkspace::new(context, layer)).context("no temporary file can be made")?;
        for Candidate { image, digest, size } in &candidates {
            let unpack = |packed| {
                LayerWorkspace::new(context, digest).unpack_into(&mut bases, &image.public(), *size, packed)
            };
            if let Err(error) = context.open_blob(&image.name, digest).and_then(unpack) {
                context.warn(format_args!(
                    "cannot use the layer {digest} of {} as a base: {error:#}",
                    image.public()
                ));
            }
        }
        ensure!(!bases.is_empty(), "none of its bases could be read");
        Ok(bases)
    }

    pub fn savings(&self, image: &Image) -> Savings {
        let layers: Vec<_> =
            image.tree.blobs().into_keys().filter_map(|it| self.sent.get(it)).cloned().collect();
        Savings { saved: layers.iter().map(|it| it.size.saturating_sub(it.sent)).sum(), layers }
    }
}
