//! Images that a runtime can unpack and run, built around the machine's static busybox.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use serde_json::json;
use tempfile::TempDir;

use super::process::{Run, find_program};
use crate::content::{Blob, Image, media_type, sha256};

/// This machine's architecture, as image configurations spell it.
pub const ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };

/// A gzipped tar archive.
#[derive(Clone, Debug)]
pub struct Layer {
    pub blob: Blob,
    /// The digest before compression.
    diff_id: String,
}

impl Layer {
    /// A layer with one file, at a relative `path`.
    pub fn of_file(path: &str, contents: impl AsRef<[u8]>) -> Self {
        Self::of_files([(path, contents)])
    }

    pub fn of_files(files: impl IntoIterator<Item = (impl AsRef<Path>, impl AsRef<[u8]>)>) -> Self {
        Self::build(|root| {
            for (path, contents) in files {
                let file = root.join(path);
                fs::create_dir_all(file.parent().unwrap()).unwrap();
                fs::write(file, contents).unwrap();
            }
        })
    }

    pub fn busybox() -> Self {
        Self::build(|root| {
            let (busybox, bin) = (find_program("busybox"), root.join("bin"));
            fs::create_dir(&bin).unwrap();
            fs::copy(&busybox, bin.join("busybox")).unwrap();
            for applet in ["cat", "sh", "sha256sum", "sleep"] {
                symlink("busybox", bin.join(applet)).unwrap();
            }
        })
    }

    fn build(fill: impl FnOnce(&Path)) -> Self {
        let scratch = TempDir::new().unwrap();
        let file = |name| scratch.path().join(name);
        fs::create_dir(file("root")).unwrap();
        fill(&file("root"));
        let script =
            "tar --sort=name --mtime=@0 --owner=0 --group=0 -cf layer -C root . && gzip -1 -kn layer";
        Command::new("sh").args(["-c", script]).current_dir(&scratch).succeeds();
        Self {
            blob: Blob::new(media_type::OCI_LAYER, fs::read(file("layer.gz")).unwrap()),
            diff_id: sha256(&fs::read(file("layer")).unwrap()),
        }
    }
}

/// An image of `layers` that runs `command`.
pub fn runnable(architecture: &str, layers: &[Layer], command: &[&str]) -> Image {
    let diff_ids: Vec<_> = layers.iter().map(|layer| &layer.diff_id).collect();
    let config = json!({
        "architecture": architecture,
        "os": "linux",
        "config": { "Cmd": command, "Env": ["PATH=/bin"] },
        "rootfs": { "type": "layers", "diff_ids": diff_ids },
    });
    let blobs = layers.iter().map(|layer| layer.blob.clone()).collect();
    Image::new(Blob::json(media_type::OCI_CONFIG, &config), blobs)
}

/// Busybox, and a second layer that holds the `greeting` which the image prints.
pub fn greeter(architecture: &str, greeting: &str) -> Image {
    runnable(architecture, &[Layer::busybox(), Layer::of_file("greeting", greeting)], &["cat", "/greeting"])
}
