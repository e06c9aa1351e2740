//! A real S3 server on loopback, with one bucket.

use std::net::SocketAddr;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;
use serde_json::json;
use tempfile::TempDir;

use super::process::{Daemon, find_program};
use crate::{Client, Launch, ReservedPort, wait_until};

const BUCKET: &str = "images";
const USER: &str = "pullgate";
const PASSWORD: &str = "not-a-real-secret";

pub struct Minio {
    daemon: Option<Daemon>,
    port: ReservedPort,
    directory: TempDir,
    prefixes: AtomicUsize,
}

/// A part of the bucket that nothing else uses. The test reads and writes it without signing.
#[derive(Clone)]
pub struct Prefix {
    pub server: SocketAddr,
    name: String,
}

impl Minio {
    #[track_caller]
    pub fn start() -> Self {
        Self::start_on(ReservedPort::on_loopback())
    }

    #[track_caller]
    pub fn start_on(port: ReservedPort) -> Self {
        let directory = TempDir::with_prefix("minio-").unwrap();
        let mut minio = Self { daemon: None, port, directory, prefixes: 0.into() };
        minio.spawn();
        let resources = [format!("arn:aws:s3:::{BUCKET}"), format!("arn:aws:s3:::{BUCKET}/*")];
        let open = json!({"Effect": "Allow", "Principal": "*", "Action": "s3:*", "Resource": resources});
        let policy = json!({"Version": "2012-10-17", "Statement": [open]});
        wait_until("MinIO to make the bucket", || minio.put_signed("", ""));
        wait_until("MinIO to take the policy", || minio.put_signed("?policy=", &policy.to_string()));
        minio
    }

    fn put_signed(&self, query: &str, body: &str) -> bool {
        let mut curl = Command::new(find_program("curl"));
        curl.env_clear().args(["--silent", "--fail", "--request", "PUT", "--data-binary", body]);
        curl.args(["--aws-sigv4", "aws:amz:us-east-1:s3", "--user", &format!("{USER}:{PASSWORD}")]);
        curl.args(["--header", &format!("x-amz-content-sha256: {}", &crate::sha256(body.as_bytes())[7..])]);
        curl.arg(format!("http://{}/{BUCKET}{query}", self.port.addr)).output().unwrap().status.success()
    }

    fn spawn(&mut self) {
        let mut command = Command::new(find_program("minio"));
        command.env_clear().env("HOME", self.directory.path());
        command.envs([("MINIO_ROOT_USER", USER), ("MINIO_ROOT_PASSWORD", PASSWORD)]);
        // The last lets it use the machine's root file system.
        command.envs([("MINIO_UPDATE", "off"), ("MINIO_BROWSER", "off"), ("MINIO_CI_CD", "on")]);
        command.args(["server", "--quiet", "--address", &self.port.addr.to_string()]);
        self.daemon = Some(Daemon::spawn("minio", command.arg(self.directory.path().join("data"))));
    }

    /// `kill -9`.
    pub fn kill(&mut self) {
        self.daemon = None;
    }

    /// On the same port, with what it had stored.
    #[track_caller]
    pub fn restart(&mut self) {
        self.kill();
        self.spawn();
        let list = Client::new(self.port.addr).call("GET", &format!("/{BUCKET}?list-type=2&max-keys=1"));
        wait_until("MinIO to serve", || list.try_send().is_ok_and(|reply| reply.status == 200));
    }

    pub fn prefix(&self) -> Prefix {
        Prefix { server: self.port.addr, name: format!("site/{}", self.prefixes.fetch_add(1, Relaxed)) }
    }
}

impl Prefix {
    pub fn url(&self) -> String {
        format!("s3://{BUCKET}/{}", self.name)
    }

    /// With keys and an endpoint, so that the S3 client looks for neither anywhere else.
    pub fn variables(&self) -> [(&'static str, String); 5] {
        [
            ("PULLGATE_BUCKET", self.url()),
            ("AWS_ENDPOINT_URL", format!("http://{}", self.server)),
            ("AWS_ALLOW_HTTP", "true".into()),
            ("AWS_ACCESS_KEY_ID", USER.into()),
            ("AWS_SECRET_ACCESS_KEY", PASSWORD.into()),
        ]
    }

    /// Makes `launch` a replica.
    pub fn attach(&self, launch: Launch) -> Launch {
        self.variables().into_iter().fold(launch, |launch, (name, value)| launch.env(name, value))
    }

    /// The path of an object's URL.
    pub fn path(&self, key: &str) -> String {
        format!("/{BUCKET}/{}/{key}", self.name)
    }

    fn call(&self, method: &str, key: &str) -> crate::Call {
        Client::new(self.server).call(method, &self.path(key))
    }

    #[track_caller]
    pub fn read(&self, key: &str) -> Option<Bytes> {
        Some(self.call("GET", key).send())
            .filter(|it| it.status != 404)
            .map(|it| it.has_status(200).body.into())
    }

    #[track_caller]
    pub fn write(&self, key: &str, bytes: impl Into<Bytes>) {
        self.call("PUT", key).body(bytes).send().has_status(200);
    }

    #[track_caller]
    pub fn delete(&self, key: &str) {
        self.call("DELETE", key).send().has_status(204);
    }

    /// The keys that start with `start`, with their sizes.
    #[track_caller]
    pub fn list(&self, start: &str) -> Vec<(String, usize)> {
        let target = format!("/{BUCKET}?list-type=2&prefix={}/{start}", self.name);
        let xml =
            String::from_utf8(Client::new(self.server).get(&target).has_status(200).body.to_vec()).unwrap();
        assert!(xml.contains("<IsTruncated>false"), "the listing has more than one page");
        let field = |entry: &str, name: &str| -> String {
            entry.split_once(&format!("<{name}>")).unwrap().1.split_once('<').unwrap().0.into()
        };
        let entry = |it| (field(it, "Key")[self.name.len() + 1..].into(), field(it, "Size").parse().unwrap());
        xml.split("<Contents>").skip(1).map(entry).collect()
    }
}
