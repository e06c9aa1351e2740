//! Writes a bundle: an OCI layout in a tar archive, the same bytes for the same images.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};

use anyhow::{Context, Result, ensure};
use serde_json::json;

use crate::delta::Delta;
use crate::images::archive::bundle::{ATTACHMENT_NAME, ATTACHMENT_SUBJECT, BundleHeader, HEADER_FILE};
use crate::images::archive::file_header;
use crate::images::archive::oci_layout::{CONTAINERD_NAME, REF_NAME};
use crate::images::report::Meter;
use crate::images::tree::Image;
use crate::images::{CommandContext, Inventory};
use crate::oci::{Algorithm, Digest, Hasher, INDEX, ImageName, RemoteName};
use crate::util::tap::Tap;

pub struct BundleWriter<'a, W: Write> {
    context: &'a CommandContext<'a>,
    archive: tar::Builder<W>,
    /// The configs and layers that are still to be written, each with an image that has it and its size there.
    blobs: BTreeMap<&'a Digest, (&'a ImageName, u64)>,
    meter: Meter<'a>,
}

fn path_of(directory: &str, digest: &Digest) -> String {
    format!("{directory}/{}/{}", digest.algorithm().as_str(), digest.hex())
}

impl<'a, W: Write> BundleWriter<'a, W> {
    /// Names and manifests go first, so that what is left of a cut bundle says what it should have held.
    pub fn start(
        context: &'a CommandContext<'a>,
        format: u64,
        images: &BTreeMap<String, &'a Image>,
        without: &Inventory,
        output: W,
    ) -> Result<Self> {
        let (mut manifests, mut blobs) = (BTreeMap::new(), BTreeMap::new());
        for Image { name, tree } in images.values() {
            manifests.extend(tree.manifests.iter().map(|it| (&it.digest, &it.bytes)));
            blobs.extend(tree.blobs().into_iter().map(|(digest, size)| (digest, (name, size))));
        }
        blobs.retain(|digest, _| !without.has(digest) && !manifests.contains_key(digest));
        let index = index_of(images);
        let bundle_header = BundleHeader {
            format,
            index: Digest::of(Algorithm::Sha256, index.as_bytes()),
            manifests: manifests.keys().copied().cloned().collect(),
        };

        let mut archive = tar::Builder::new(output);
        let mut add =
            |path: &str, bytes: &[u8]| archive.append_data(&mut file_header(bytes.len() as u64), path, bytes);
        add(HEADER_FILE, &serde_json::to_vec(&bundle_header)?)?;
        add("oci-layout", br#"{"imageLayoutVersion":"1.0.0"}"#)?;
        add("index.json", index.as_bytes())?;
        manifests.iter().try_for_each(|(digest, bytes)| add(&path_of("blobs", digest), bytes))?;
        let total = blobs.values().fold(0_u64, |sum, (_, size)| sum.saturating_add(*size));
        Ok(Self { context, archive, blobs, meter: Meter::new(context, "writing", total) })
    }

    pub fn needs(&self, digest: &Digest) -> bool {
        self.blobs.contains_key(digest)
    }

    pub fn write_delta(&mut self, delta: &Delta) -> Result<()> {
        let layer = &delta.header.digest;
        self.blobs.remove(layer);
        self.archive.append_data(&mut file_header(delta.size()), path_of("deltas", layer), delta.reader())?;
        Ok(self.meter.add(delta.header.size)?)
    }

    pub fn write_blob(&mut self, digest: &Digest) -> Result<()> {
        let Some((image, size)) = self.blobs.remove(digest) else { return Ok(()) };
        self.copy_blob(&image.name, digest, size)
            .with_context(|| format!("cannot export {digest} of {image}"))
    }

    /// Writes the blobs that are left.
    pub fn finish(mut self) -> Result<()> {
        while let Some(&digest) = self.blobs.keys().next() {
            self.write_blob(digest)?;
        }
        Ok(self.archive.into_inner()?.flush()?)
    }

    /// Damage is better found here than on the far side.
    fn copy_blob(&mut self, name: &RemoteName, digest: &Digest, described_size: u64) -> Result<()> {
        let blob = self.context.open_blob(name, digest)?;
        let size = blob.size.unwrap_or(described_size);
        let (mut hasher, mut count) = (Hasher::new(digest.algorithm()), 0);
        let watch = |bytes: &[u8]| -> io::Result<()> {
            hasher.update(bytes);
            count += bytes.len() as u64;
            self.meter.add(bytes.len() as u64)
        };
        self.archive.append_data(
            &mut file_header(size),
            path_of("blobs", digest),
            Tap(blob.take(size), watch),
        )?;
        if hasher.digest() != *digest {
            self.context.store.blobs.rehash(digest)?;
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
