//! `export`: writes images as an OCI layout in a tar archive, the same bytes for the same images.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::io::{self, Read, Write};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::archive::bundle::{ATTACHMENT_NAME, ATTACHMENT_SUBJECT, BundleHeader, FORMAT, HEADER_FILE};
use super::archive::file_header;
use super::archive::oci_layout::{CONTAINERD_NAME, REF_NAME};
use super::catalog::drop_contained;
use super::gather::{Family, Platforms, WantedImage};
use super::report::{CommandReport, Meter, some_of};
use super::tap::Tap;
use super::tree::Image;
use super::{CommandContext, Inventory};
use crate::oci::{Algorithm, Digest, Hasher, INDEX, ImageName, RemoteName};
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
}

fn blob_path(digest: &Digest) -> String {
    format!("blobs/{}/{}", digest.algorithm().as_str(), digest.hex())
}

impl CommandContext<'_> {
    /// Writes nothing if an image is known not to be whole.
    pub fn export(&self, export: &Export, output: impl Write) -> Result<CommandReport> {
        let _naming = self.reader.router.name_registries(&export.images);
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
        self.write_bundle(&images, &export.without, output)?;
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

    /// Names and manifests go first, so that what is left of a cut bundle says what it should have held.
    fn write_bundle(
        &self,
        images: &BTreeMap<String, &Image>,
        without: &Inventory,
        output: impl Write,
    ) -> Result<()> {
        let (mut manifests, mut blobs) = (BTreeMap::new(), BTreeMap::new());
        for Image { name, tree } in images.values() {
            manifests.extend(tree.manifests.iter().map(|it| (&it.digest, &it.bytes)));
            blobs.extend(tree.blobs().into_iter().map(|(digest, size)| (digest, (name, size))));
        }
        blobs.retain(|digest, _| !without.has(digest) && !manifests.contains_key(digest));
        let index = index_of(images);
        let bundle_header = BundleHeader {
            format: FORMAT,
            index: Digest::of(Algorithm::Sha256, index.as_bytes()),
            manifests: manifests.keys().copied().cloned().collect(),
        };

        let mut archive = tar::Builder::new(output);
        let mut add =
            |path: &str, bytes: &[u8]| archive.append_data(&mut file_header(bytes.len() as u64), path, bytes);
        add(HEADER_FILE, &serde_json::to_vec(&bundle_header)?)?;
        add("oci-layout", br#"{"imageLayoutVersion":"1.0.0"}"#)?;
        add("index.json", index.as_bytes())?;
        manifests.iter().try_for_each(|(digest, bytes)| add(&blob_path(digest), bytes))?;
        let total = blobs.values().fold(0_u64, |sum, (_, size)| sum.saturating_add(*size));
        let meter = Meter::new(self, "writing", total);
        for (digest, (image, size)) in blobs {
            self.write_blob(&mut archive, &image.name, digest, size, &meter)
                .with_context(|| format!("cannot export {digest} of {image}"))?;
        }
        Ok(archive.into_inner()?.flush()?)
    }

    /// Damage is better found here than on the far side.
    fn write_blob(
        &self,
        archive: &mut tar::Builder<impl Write>,
        name: &RemoteName,
        digest: &Digest,
        described_size: u64,
        meter: &Meter<'_>,
    ) -> Result<()> {
        let blob = self.open_blob(name, digest)?;
        let size = blob.size.unwrap_or(described_size);
        let (mut hasher, mut count) = (Hasher::new(digest.algorithm()), 0);
        let watch = |bytes: &[u8]| -> io::Result<()> {
            hasher.update(bytes);
            count += bytes.len() as u64;
            meter.add(bytes.len() as u64)
        };
        archive.append_data(&mut file_header(size), blob_path(digest), Tap(blob.take(size), watch))?;
        if hasher.digest() != *digest {
            self.store.blobs.rehash(digest)?;
            anyhow::bail!("the stored copy was damaged and has been set aside; export again to fetch it");
        }
        ensure!(count == size, "it has {count} bytes, and its manifest says {size}");
        Ok(())
    }
}

fn index_of(images: &BTreeMap<String, &Image>) -> String {
    let describe = |(name, image): (&String, &&Image)| {
        // containerd unpacks whatever has a name that it knows, and fails on a signature.
        let annotations = match image.subject() {
            Some(subject) => json!({ATTACHMENT_NAME: name, ATTACHMENT_SUBJECT: subject}),
            None => json!({CONTAINERD_NAME: name, REF_NAME: name}),
        };
        let root = image.tree.root();
        json!({"annotations": annotations, "digest": root.digest, "mediaType": root.media_type, "size": root.bytes.len()})
    };
    let manifests: Vec<_> = images.iter().map(describe).collect();
    json!({"manifests": manifests, "mediaType": INDEX, "schemaVersion": 2}).to_string()
}
