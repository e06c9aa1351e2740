//! Makes OCI artifacts of files and chart archives, the same bytes for the same content.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tempfile::TempPath;

use crate::images::archive::{decompress, file_header};
use crate::images::extract::{CHART_LAYER, EXECUTABLE, TITLE};
use crate::oci::{Algorithm, Digest, Hasher, IMAGE};

const MAX_CHART_YAML_BYTES: u64 = 1 << 20;

/// A file on this machine.
pub enum LocalFile {
    Own(PathBuf),
    Downloaded(TempPath),
}

impl LocalFile {
    pub fn written_by(write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<Self> {
        let mut file = tempfile::Builder::new()
            .prefix("pullgate-")
            .tempfile()
            .context("cannot make a temporary file")?;
        write(&mut file).map(|()| Self::Downloaded(file.into_temp_path()))
    }

    pub fn path(&self) -> &Path {
        match self {
            Self::Own(path) => path,
            Self::Downloaded(path) => path,
        }
    }

    pub fn open(&self) -> Result<File> {
        let file =
            File::open(self.path()).with_context(|| format!("cannot read {}", self.path().display()))?;
        ensure!(
            file.metadata()?.is_file(),
            "{} is not a file; pack a directory with tar",
            self.path().display()
        );
        Ok(file)
    }
}

pub struct Artifact {
    pub digest: Digest,
    /// Its manifest and config.
    documents: [Vec<u8>; 2],
    pub file: LocalFile,
    layer: (Digest, u64),
}

/// The fields of `Chart.yaml` that Helm and registries read from a chart's config.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct ChartMetadata {
    name: String,
    version: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    api_version: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    app_version: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    description: Option<String>,
}

fn chart_metadata(archive: File) -> Result<ChartMetadata> {
    for entry in tar::Archive::new(decompress(archive)?.1).entries()? {
        let entry = entry?;
        if entry.path()?.iter().skip(1).eq(["Chart.yaml"]) {
            return Ok(serde_saphyr::from_str(&io::read_to_string(entry.take(MAX_CHART_YAML_BYTES))?)?);
        }
    }
    anyhow::bail!("it has no Chart.yaml")
}

impl Artifact {
    /// As `oras push` makes it.
    pub fn of_file(file: LocalFile, title: &str) -> Result<Self> {
        let mut annotations = json!({TITLE: title});
        if file.open()?.metadata()?.permissions().mode() & 0o100 != 0 {
            annotations[EXECUTABLE] = "true".into();
        }
        let layer = json!({"mediaType": "application/octet-stream", "annotations": annotations});
        let manifest = json!({"artifactType": "application/vnd.pullgate.file.v1", "layers": [layer]});
        Self::new(manifest, ("application/vnd.oci.empty.v1+json", b"{}".into()), file)
    }

    /// As `helm push` makes it. Returns its version too.
    pub fn of_chart(file: LocalFile) -> Result<(Self, String)> {
        let metadata = chart_metadata(file.open()?).context("it is not a packaged chart")?;
        let config = ("application/vnd.cncf.helm.config.v1+json", serde_json::to_vec(&metadata)?);
        let annotations = json!({TITLE: metadata.name, "org.opencontainers.image.version": metadata.version});
        let manifest = json!({"annotations": annotations, "layers": [{"mediaType": CHART_LAYER}]});
        Ok((Self::new(manifest, config, file)?, metadata.version))
    }

    /// Completes `manifest`, whose one layer is `file`.
    fn new(mut manifest: Value, (config_type, config): (&str, Vec<u8>), file: LocalFile) -> Result<Self> {
        let mut hasher = Hasher::new(Algorithm::Sha256);
        let size = hasher.update_from(file.open()?)?;
        (manifest["schemaVersion"], manifest["mediaType"]) = (2.into(), IMAGE.into());
        manifest["config"] = json!({"mediaType": config_type, "digest": Digest::of(Algorithm::Sha256, &config), "size": config.len()});
        (manifest["layers"][0]["digest"], manifest["layers"][0]["size"]) =
            (json!(hasher.digest()), size.into());
        manifest.sort_all_objects();
        let manifest = manifest.to_string().into_bytes();
        let digest = Digest::of(Algorithm::Sha256, &manifest);
        Ok(Self { digest, documents: [manifest, config], file, layer: (hasher.digest(), size) })
    }

    pub fn layer(&self) -> &Digest {
        &self.layer.0
    }

    pub fn append_to(&self, archive: &mut tar::Builder<impl Write>) -> Result<()> {
        let mut add = |digest: &Digest, size: u64, content: &mut dyn Read| {
            // Padded, so that a file that has shrunk is found out by its digest.
            let content = content.chain(io::repeat(0)).take(size);
            archive.append_data(&mut file_header(size), format!("blobs/sha256/{}", digest.hex()), content)
        };
        for document in &self.documents {
            add(&Digest::of(Algorithm::Sha256, document), document.len() as u64, &mut &document[..])?;
        }
        Ok(add(&self.layer.0, self.layer.1, &mut self.file.open()?)?)
    }
}
