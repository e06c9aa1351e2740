//! Renders a chart with the `helm` on the `PATH`.

use std::io::ErrorKind;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};

use super::entry::Rendering;
use crate::oci::excerpt;

pub fn template(archive: &Path, Rendering { values, kube_version }: &Rendering) -> Result<String> {
    let mut helm = Command::new("helm");
    // Charts have images in their hooks and their custom resources too.
    helm.args(["template", "--include-crds"])
        .args(kube_version.iter().map(|it| format!("--kube-version={it}")));
    for path in values {
        ensure!(path.is_file(), "its values file {} is missing", path.display());
        // Helm splits this flag's value as CSV.
        helm.arg(format!(
            "--values=\"{}\"",
            std::path::absolute(path)?.display().to_string().replace('"', "\"\"")
        ));
    }
    let output = match helm.arg("release").arg(std::path::absolute(archive)?).stdin(Stdio::null()).output() {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            bail!("there is no helm on the PATH; install it, or set render: false and list the images")
        }
        output => output.context("cannot run helm")?,
    };
    let said = String::from_utf8_lossy(&output.stderr);
    let cause = said.find("Error: ").map_or(&*said, |at| &said[at + "Error: ".len()..]);
    ensure!(output.status.success(), "helm template failed: {}", excerpt(&cause.trim().replace('\n', " ")));
    Ok(String::from_utf8_lossy(&output.stdout).into())
}
