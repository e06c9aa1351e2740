//! `extract`: writes the files of an artifact or a chart.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::NamedImage;
use super::hashed::Hashed;
use super::query::{Artifact, Queried, Query};
use crate::oci::{Descriptor, Digest, Hasher, excerpt};

pub const TITLE: &str = "org.opencontainers.image.title";
pub const EXECUTABLE: &str = "pullgate.file.executable";
pub const CHART_LAYER: &str = "application/vnd.cncf.helm.chart.content.v1.tar+gzip";
const PROVENANCE_LAYER: &str = "application/vnd.cncf.helm.chart.provenance.v1.prov";

pub fn read_layer(
    store: &dyn Queried,
    image: &NamedImage,
    layer: &Descriptor,
    output: &mut dyn Write,
) -> Result<()> {
    let mut output = Hashed(output, Hasher::new(layer.digest.algorithm()));
    store.answer(Query::Blob { image: image.clone(), digest: layer.digest.clone() }, &mut output)?;
    ensure!(
        output.1.digest() == layer.digest,
        "the stored copy of {} is damaged; run `pullgate verify`",
        layer.digest
    );
    Ok(())
}

fn file_name(image: &NamedImage, layer: &Descriptor) -> Option<String> {
    let name = image.name.name.repository.as_str().rsplit('/').next()?;
    let version = image
        .name
        .reference
        .digest()
        .is_none()
        .then(|| format!("-{}", image.name.reference).replace('_', "+"));
    let chart = format!("{name}{}.tgz", version.unwrap_or_default());
    match (layer.annotation(TITLE), &*layer.media_type) {
        // oras packs a directory under its own name.
        (Some(title), _) if layer.annotation("io.deis.oras.content.unpack") == Some("true") => {
            Some(format!("{title}.tgz"))
        }
        (Some(title), _) => Some(title.into()),
        (None, CHART_LAYER) => Some(chart),
        (None, PROVENANCE_LAYER) => Some(chart + ".prov"),
        (None, _) => None,
    }
}

/// Returns the artifact's digest, and the files. Each replaces an earlier one only once all have been read.
pub fn extract(store: &dyn Queried, image: &NamedImage, directory: &Path) -> Result<(Digest, Vec<PathBuf>)> {
    let Artifact { digest, layers } = store.ask(Query::Artifact { image: image.clone() })?;
    let named: Vec<_> = layers.iter().filter_map(|layer| Some((file_name(image, layer)?, layer))).collect();
    ensure!(
        !named.is_empty(),
        "it has no files: it is neither a chart nor an artifact whose layers have titles"
    );
    if named.len() < layers.len() {
        store.warn(format!(
            "{} of the layers of {} have no title, and are left out",
            layers.len() - named.len(),
            image.name
        ));
    }
    for (name, _) in &named {
        let is_inside =
            Path::new(name).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        let is_plain = Path::new(name).file_name().is_some() && !name.contains(char::is_control);
        ensure!(is_inside && is_plain, "its file {:?} would not be inside the directory", excerpt(name));
    }
    let (image, mut staged) = (image.clone().at(&digest), Vec::new());
    for (name, layer) in named {
        let path = directory.join(name);
        let write = || -> Result<_> {
            let parent = path.parent().unwrap_or(directory);
            fs::create_dir_all(parent)?;
            let mode = if layer.annotation(EXECUTABLE) == Some("true") { 0o777 } else { 0o666 };
            let mut file = tempfile::Builder::new()
                .prefix("pullgate-")
                .permissions(Permissions::from_mode(mode))
                .tempfile_in(parent)?;
            read_layer(store, &image, layer, &mut file).map(|()| file.into_temp_path())
        };
        staged.push((write().with_context(|| path.display().to_string())?, path));
    }
    let persist = |(file, path): (tempfile::TempPath, PathBuf)| {
        file.persist(&path).with_context(|| path.display().to_string()).map(|()| path)
    };
    Ok((digest, staged.into_iter().map(persist).collect::<Result<_>>()?))
}
