//! The two sides of a gap, and archives taken apart and put together.

use std::io::Read;
use std::path::PathBuf;

use testkit::{Blob, Image, Index, Launch, Pullgate};

use crate::site::{APP, Site, pullgate};

/// [`APP`] at `v1`, in full.
pub const V1: &str = "docker.io/team/app:v1";

pub type Files = Vec<(String, Vec<u8>)>;

/// A store on the far side, whose server has not been started.
pub fn far() -> Launch {
    pullgate().arg("--offline")
}

/// A running far side that has imported `archive`.
#[track_caller]
pub fn far_with(archive: &std::path::Path) -> Pullgate {
    let far = far().start();
    far.launch().run(&format!("import {}", archive.display()));
    far
}

impl Site {
    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        self.gate.launch().run(line)
    }

    /// Exports into a new file.
    #[track_caller]
    pub fn export(&self, arguments: &str) -> PathBuf {
        let path = self.gate.launch().path(&format!("{}.tar", fastrand::u64(..)));
        self.run(&format!("export {arguments} -o {}", path.display()));
        path
    }

    /// Adds `team/app:multi`, whose platforms no test machine is.
    pub fn add_platforms(&self) -> Index {
        let index = Index::seeded("multi", &["s390x", "riscv64"]);
        self.upstream.add_index(APP, "multi", &index);
        index
    }

    /// Signs a manifest in both of cosign's ways: by a referrer, and by a tag.
    pub fn sign(&self, subject: &Blob) -> Signatures {
        let referrer = Image::referring_to(subject, "application/vnd.dev.sigstore.bundle.v0.3+json");
        self.upstream.add_image(APP, &referrer.manifest.digest, &referrer);
        let tag = format!("{}.sig", subject.digest.replace(':', "-"));
        let tagged = Image::small(&tag);
        self.upstream.add_image(APP, &tag, &tagged);
        Signatures { subject: subject.clone(), referrer, tag, tagged }
    }
}

pub struct Signatures {
    pub subject: Blob,
    pub referrer: Image,
    pub tag: String,
    pub tagged: Image,
}

impl Signatures {
    #[track_caller]
    pub fn are_served_by(&self, repo: &testkit::Repo) {
        let listed = repo.referrers(&self.subject).has_status(200).json();
        assert_eq!(listed["manifests"][0]["digest"], self.referrer.manifest.digest);
        repo.pull(&self.referrer.manifest.digest, &self.referrer);
        repo.pull(&self.tag, &self.tagged);
    }
}

pub fn blob_path(blob: &Blob) -> String {
    format!("blobs/{}", blob.digest.replace(':', "/"))
}

pub fn unpack(path: &std::path::Path) -> Files {
    let mut archive = tar::Archive::new(std::fs::File::open(path).unwrap());
    let read = |entry: std::io::Result<tar::Entry<'_, _>>| {
        let (mut entry, mut bytes) = (entry.unwrap(), Vec::new());
        entry.read_to_end(&mut bytes).unwrap();
        (entry.path().unwrap().display().to_string(), bytes)
    };
    archive.entries().unwrap().map(read).collect()
}

pub fn holds(files: &Files, blob: &Blob) -> bool {
    files.iter().any(|(path, _)| *path == blob_path(blob))
}

/// Content that starts with `-> ` makes a symbolic link. Short paths are written unchecked.
pub fn pack(files: &Files) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for (path, bytes) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(0);
        if let Some(target) = bytes.strip_prefix(b"-> ") {
            header.set_entry_type(tar::EntryType::Symlink);
            archive.append_link(&mut header, path, str::from_utf8(target).unwrap()).unwrap();
            continue;
        }
        header.set_size(bytes.len() as u64);
        if path.len() < 100 {
            header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
            header.set_cksum();
            archive.append(&header, &bytes[..]).unwrap();
        } else {
            archive.append_data(&mut header, path, &bytes[..]).unwrap();
        }
    }
    archive.into_inner().unwrap()
}

/// The exit code and the standard error.
pub fn ending(launch: &Launch, line: &str) -> (Option<i32>, String) {
    let output = launch.cli(line).output().unwrap();
    (output.status.code(), String::from_utf8_lossy(&output.stderr).into())
}

pub fn image_set(body: &str) -> String {
    format!("apiVersion: pullgate/v1\nkind: ImageSet\n{body}\n")
}
