//! The reference registry, which Debian packages as `docker-registry`.

use std::fs;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::process::{Daemon, Run, find_program};
use crate::ca::Identity;
use crate::content::{Blob, Image, Index};

/// How to start a [`DockerRegistry`]. By default: plain HTTP on a free loopback port, open to all.
#[must_use]
pub struct RegistryOptions {
    config: Value,
    directory: TempDir,
}

impl RegistryOptions {
    pub fn listen(mut self, address: &str) -> Self {
        self.config["http"]["addr"] = address.into();
        self
    }

    pub fn tls(mut self, identity: &Identity) -> Self {
        self.config["http"]["tls"] = json!({ "certificate": identity.cert_file, "key": identity.key_file });
        self
    }

    pub fn htpasswd(self, user: &str, password: &str) -> Self {
        let path = self.directory.path().join("htpasswd");
        Command::new("htpasswd").arg("-Bbc").arg(&path).args([user, password]).succeeds();
        self.section("auth", json!({ "htpasswd": { "realm": "test", "path": path } }))
    }

    /// Sets a top-level section of the registry's configuration, such as `auth` or `proxy`.
    pub fn section(mut self, name: &str, value: Value) -> Self {
        self.config[name] = value;
        self
    }

    #[track_caller]
    pub fn start(self) -> DockerRegistry {
        self.start_as(Command::new(find_program("docker-registry")))
    }

    /// Runs it by `docker run` with the words of `options`, which end with any image. The container gets the
    /// machine's libraries and temporary directory.
    #[track_caller]
    pub fn start_in_container(self, options: &str) -> DockerRegistry {
        let (program, mut docker) = (find_program("docker-registry"), Command::new(find_program("docker")));
        let shared = ["/usr".into(), "/lib".into(), "/lib64".into(), std::env::temp_dir(), program.clone()];
        docker.args(["run", "--rm"]);
        for path in shared.iter().filter(|path| path.exists()) {
            docker.arg(format!("--volume={0}:{0}:ro", path.display()));
        }
        docker.args(options.split_whitespace()).arg(program);
        self.start_as(docker)
    }

    #[track_caller]
    fn start_as(self, mut command: Command) -> DockerRegistry {
        let config_file = self.directory.path().join("config.yml");
        fs::write(&config_file, self.config.to_string()).unwrap();
        let mut daemon = Daemon::spawn("docker-registry", command.env_clear().arg("serve").arg(config_file));
        let addr = daemon.wait_for_log("listening on ").split(['"', ',']).next().unwrap().parse().unwrap();
        DockerRegistry { daemon, addr, directory: self.directory }
    }
}

/// A running registry. Content is written straight into its storage, whatever login it asks of clients.
pub struct DockerRegistry {
    daemon: Daemon,
    addr: SocketAddr,
    directory: TempDir,
}

impl DockerRegistry {
    pub fn options() -> RegistryOptions {
        let directory = TempDir::with_prefix("docker-registry-").unwrap();
        let config = json!({
            "version": "0.1",
            "storage": { "filesystem": { "rootdirectory": directory.path() } },
            "http": { "addr": "127.0.0.1:0", "secret": "test" },
        });
        RegistryOptions { config, directory }
    }

    #[track_caller]
    pub fn start() -> Self {
        Self::options().start()
    }

    pub fn addr(&self) -> SocketAddr {
        self.addr
    }

    /// The process, whose log has a line for each request.
    pub fn daemon(&self) -> &Daemon {
        &self.daemon
    }

    pub fn add_image(&self, repository: &str, tag: &str, image: &Image) {
        self.add_untagged(repository, image);
        self.tag(repository, tag, &image.manifest);
    }

    pub fn add_index(&self, repository: &str, tag: &str, index: &Index) {
        for image in &index.images {
            self.add_untagged(repository, image);
        }
        self.add(repository, "_manifests/revisions", &index.manifest);
        self.tag(repository, tag, &index.manifest);
    }

    fn add_untagged(&self, repository: &str, image: &Image) {
        for blob in image.blobs() {
            self.add(repository, "_layers", blob);
        }
        self.add(repository, "_manifests/revisions", &image.manifest);
    }

    fn add(&self, repository: &str, links: &str, blob: &Blob) {
        let (algorithm, hex) = blob.digest.split_once(':').unwrap();
        self.write(&format!("blobs/{algorithm}/{}/{hex}/data", &hex[..2]), &blob.bytes);
        self.write(&format!("repositories/{repository}/{links}/{algorithm}/{hex}/link"), &blob.digest);
    }

    fn tag(&self, repository: &str, tag: &str, manifest: &Blob) {
        self.write(
            &format!("repositories/{repository}/_manifests/tags/{tag}/current/link"),
            &manifest.digest,
        );
    }

    fn write(&self, path: &str, contents: impl AsRef<[u8]>) {
        let path: PathBuf = self.directory.path().join("docker/registry/v2").join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
    }
}
