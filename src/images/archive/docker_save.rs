//! The archives of `docker save` before version 25, and of tools that write the same. They have no
//! registry manifests, so these are made here.

use std::io::{Read, Seek};

use anyhow::{Context, Result, anyhow, ensure};
use serde::Deserialize;
use serde_json::json;

use super::compression::{Compression, decompress};
use super::contents::{Contents, Role};
use super::entry::ArchiveEntry;
use crate::oci::{Digest, Hasher, IMAGE, IMAGE_CONFIG, excerpt};
use crate::storage::disk::StagedContent;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct SavedImage {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct ImageConfig {
    rootfs: RootFs,
}

#[derive(Deserialize)]
struct RootFs {
    diff_ids: Vec<Digest>,
}

pub fn role_of(path: &[&str]) -> Option<Role> {
    match path {
        ["manifest.json"] => Some(Role::DockerList),
        ["repositories"] => Some(Role::DockerRepositories),
        [_, "layer.tar"] => Some(Role::Content(None)),
        // Docker, skopeo and crane name configs and layers after their digests.
        [file] => Role::content("sha256", file.trim_start_matches("sha256:").split('.').next()?),
        _ => None,
    }
}

pub fn entries(contents: &Contents, staged: &StagedContent) -> Result<Vec<ArchiveEntry>> {
    let Some(list) = &contents.docker_list else { return Ok(Vec::new()) };
    let list: Vec<SavedImage> = serde_json::from_slice(list)
        .map_err(|error| anyhow!("manifest.json is damaged: {}", excerpt(&error.to_string())))?;
    let mut entries = Vec::new();
    for saved in list {
        let digest = make_manifest(&saved, contents, staged).map_err(|error| format!("{error:#}"));
        let labels = saved.repo_tags.filter(|tags| !tags.is_empty()).unwrap_or(vec![String::new()]);
        entries.extend(
            labels.iter().map(|it| ArchiveEntry::new(it, digest.clone().map_err(anyhow::Error::msg))),
        );
    }
    Ok(entries)
}

fn make_manifest(saved: &SavedImage, contents: &Contents, staged: &StagedContent) -> Result<Digest> {
    let find = |path: &str| {
        let digest = contents.file(path).with_context(|| format!("the archive lacks {}", excerpt(path)))?;
        let size = staged.size_of(digest).filter(|_| !contents.damaged.contains(digest));
        size.map(|size| (digest, size)).with_context(|| format!("{digest} is damaged"))
    };
    let (config, config_size) = find(&saved.config)?;
    let document = staged.document(config).and_then(|it| serde_json::from_slice::<ImageConfig>(&it).ok());
    let (diff_ids, paths) =
        (document.map(|it| it.rootfs.diff_ids).unwrap_or_default(), saved.layers.as_deref());
    let paths = paths.unwrap_or_default();
    ensure!(diff_ids.len() == paths.len(), "its config {config} does not list its {} layers", paths.len());

    let mut layers = Vec::new();
    for (path, diff_id) in paths.iter().zip(&diff_ids) {
        let (digest, size) = find(path)?;
        let suffix = check_layer(staged, digest, diff_id)
            .with_context(|| format!("{diff_id} is damaged, in {}", excerpt(path)))?;
        let media_type = format!("application/vnd.oci.image.layer.v1.tar{suffix}");
        layers.push(json!({"digest": digest, "mediaType": media_type, "size": size}));
    }
    let config = json!({"digest": config, "mediaType": IMAGE_CONFIG, "size": config_size});
    let manifest = json!({"config": config, "layers": layers, "mediaType": IMAGE, "schemaVersion": 2});
    Ok(staged.receive(manifest.to_string().as_bytes(), None)?)
}

/// Only the config says what a layer should be, and it says so of the uncompressed bytes. Returns the
/// suffix of the layer's media type.
fn check_layer(staged: &StagedContent, digest: &Digest, diff_id: &Digest) -> Result<&'static str> {
    if digest == diff_id {
        return Ok("");
    }
    let mut file = staged.open(digest).context("it cannot be opened")?;
    file.rewind()?;
    let (compression, layer) = decompress(file.by_ref())?;
    let mut hasher = Hasher::new(diff_id.algorithm());
    hasher.update_from(layer)?;
    ensure!(hasher.digest() == *diff_id, "its bytes have the digest {}", hasher.digest());
    Ok(match compression {
        Compression::None => "",
        Compression::Gzip => "+gzip",
        Compression::Zstd => "+zstd",
    })
}
