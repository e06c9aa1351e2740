//! Files that operators hand to pullgate.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::PathBuf;

use tempfile::TempDir;
use testkit::{Identity, Launch};

/// A directory that changes as the kubelet changes a mounted Secret: all at once, by a symbolic link.
pub struct Mounted(TempDir);

pub type File = (&'static str, String);

impl Mounted {
    pub fn with(files: &[File]) -> Self {
        let mounted = Self(TempDir::new().unwrap());
        mounted.swap(files);
        files.iter().for_each(|(name, _)| symlink(format!("..data/{name}"), mounted.path(name)).unwrap());
        mounted
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn swap(&self, files: &[File]) {
        let version = TempDir::new_in(self.0.path()).unwrap().keep();
        files.iter().for_each(|(name, text)| fs::write(version.join(name), text).unwrap());
        symlink(version, self.path("..next")).unwrap();
        fs::rename(self.path("..next"), self.path("..data")).unwrap();
    }
}

pub fn tls_files(identity: &Identity) -> [File; 2] {
    [("tls.crt", &identity.cert_file), ("tls.key", &identity.key_file)]
        .map(|(name, path)| (name, fs::read_to_string(path).unwrap()))
}

/// A line of an htpasswd file.
pub fn user(name: &str, password: &str) -> String {
    format!("{name}:{}\n", bcrypt::hash(password, 4).unwrap())
}

/// Lets in `ci`, with the password `letmein`.
pub fn with_users(launch: Launch) -> Launch {
    let users = launch.write("htpasswd", user("ci", "letmein"));
    launch.env("PULLGATE_HTPASSWD", users)
}

pub fn with_docker_config(launch: Launch, config: &serde_json::Value) -> Launch {
    let file = launch.write("config.json", config.to_string());
    launch.env("PULLGATE_DOCKER_CONFIG", file)
}

/// Has a shell script give the login for `host`. It runs in the launch's scratch directory.
pub fn with_helper(launch: Launch, host: &str, script: &str) -> Launch {
    // A file that this process has had open for writing can be busy when it is run, so `cp` makes it.
    let source = launch.write("helper.sh", format!("#!/bin/sh\ncd \"$HOME\"\n{script}\n"));
    fs::set_permissions(&source, fs::Permissions::from_mode(0o755)).unwrap();
    let program = source.with_file_name("docker-credential-test");
    assert!(std::process::Command::new("cp").args([&source, &program]).status().unwrap().success());
    let path = format!("{}:{}", program.parent().unwrap().display(), std::env::var("PATH").unwrap());
    with_docker_config(launch.env("PATH", path), &serde_json::json!({ "credHelpers": { host: "test" } }))
}
