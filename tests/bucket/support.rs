//! Replicas, their bucket, and a way to come between them.

use std::collections::HashMap;
use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::{Duration, Instant};

use bytes::Bytes;
use testkit::real::{Minio, Prefix};
use testkit::{Blob, FakeRegistry, Gate, Image, Launch, Pullgate, wait_until};

use crate::site::registry_with;
use crate::yaml;

/// Without a bucket.
pub fn alone() -> Launch {
    Launch::new(env!("CARGO_BIN_EXE_pullgate"))
}

/// On a server that lives until the threads of all tests that use it have ended.
pub fn prefix() -> Prefix {
    static SHARED: Mutex<Weak<Minio>> = Mutex::new(Weak::new());
    thread_local! {
        static MINIO: Arc<Minio> = {
            let mut shared = SHARED.lock().unwrap();
            let minio = shared.upgrade().unwrap_or_else(|| Arc::new(Minio::start()));
            *shared = Arc::downgrade(&minio);
            minio
        };
    }
    MINIO.with(|minio| minio.prefix())
}

/// A bucket, and an upstream for Docker Hub that holds `image` as `team/app:v1`.
pub struct Fleet {
    pub bucket: Prefix,
    pub upstream: FakeRegistry,
    pub image: Image,
}

impl Fleet {
    pub fn new() -> Self {
        Self::serving(Image::small("app"))
    }

    pub fn serving(image: Image) -> Self {
        Self { bucket: prefix(), upstream: registry_with(&image), image }
    }

    /// A replica with an empty disk.
    pub fn launch(&self) -> Launch {
        self.bucket.attach(alone().registries(yaml::hub_at(&[&self.upstream])))
    }

    pub fn replica(&self) -> Pullgate {
        self.launch().start()
    }

    /// A replica that reaches the bucket through a relay of its own.
    pub fn relayed(&self, flags: &[&str]) -> (Pullgate, Relay) {
        let relay = Relay::to(self.bucket.server);
        (relay.attach(self.launch()).args(flags).start(), relay)
    }

    /// Waits for write-behind to bring `team/app:v1` to the bucket.
    #[track_caller]
    pub fn wait_until_shared(&self) {
        self.image.blobs().chain([&self.image.manifest]).for_each(|blob| self.wait_for_link(blob));
        wait_until("the tag", || self.bucket.read("cache/tags/docker.io/team/app/_tags/v1").is_some());
    }

    #[track_caller]
    pub fn wait_for_link(&self, blob: &Blob) {
        let links = format!("cache/links/{}", blob.digest.replace(':', "-"));
        wait_until("a blob to be written behind", || !self.bucket.list(&links).is_empty());
    }

    /// The keys under `kept/` that have these bytes.
    pub fn kept_keys(&self, blob: &Blob) -> Vec<String> {
        let same_size = self.bucket.list("kept/").into_iter().filter(|(_, size)| *size == blob.size());
        same_size
            .map(|(key, _)| key)
            .filter(|key| self.bucket.read(key).as_ref() == Some(&blob.bytes))
            .collect()
    }

    pub fn flip_a_byte(&self, key: &str) -> Bytes {
        let original = self.bucket.read(key).unwrap();
        let mut bytes = original.to_vec();
        bytes[original.len() / 2] ^= 1;
        self.bucket.write(key, bytes);
        original
    }
}

pub fn cached_key(blob: &Blob) -> String {
    format!("cache/blobs/{}", blob.digest.replace(':', "-"))
}

#[track_caller]
pub fn wait_until_bucket_is(is_up: bool, gate: &Pullgate) {
    wait_until("the replica to judge the bucket", || (gate.metric("bucket_up") == 1.0) == is_up);
}

#[derive(Clone, Default)]
pub enum Fault {
    #[default]
    None,
    /// Every connection is cut.
    Down,
    /// Requests that have this text wait for the gate.
    Hold(&'static str, Gate),
    /// The next request that has this text is carried out, and its reply is cut after so many bytes.
    CutReply(&'static str, usize),
    /// The server does not get to see `If-Match` and `If-None-Match`. Requests must be unsigned.
    IgnoreConditions,
    /// A key can be written or deleted once a second, as on Cloudflare R2.
    Throttle(RateLimit),
}

#[derive(Clone)]
pub struct RateLimit {
    status: u16,
    written: Arc<Mutex<HashMap<String, Instant>>>,
    refused: Arc<Mutex<Vec<String>>>,
}

impl RateLimit {
    /// The status is 429, or 503 for `SlowDown`.
    pub fn new(status: u16) -> Self {
        Self { status, written: Arc::default(), refused: Arc::default() }
    }

    /// How many writes were refused to paths that have this text.
    pub fn refusals(&self, text: &str) -> usize {
        self.refused.lock().unwrap().iter().filter(|path| path.contains(text)).count()
    }

    /// The reply, if these bytes begin a write that comes too soon.
    fn refusal(&self, bytes: &[u8]) -> Option<String> {
        let target = bytes.strip_prefix(b"PUT /").or(bytes.strip_prefix(b"DELETE /"))?;
        let path = String::from_utf8_lossy(target.split(|byte| *byte == b' ').next()?).into_owned();
        let mut written = self.written.lock().unwrap();
        if written.get(&path).is_none_or(|at| at.elapsed() >= Duration::from_secs(1)) {
            written.insert(path, Instant::now());
            return None;
        }
        self.refused.lock().unwrap().push(path);
        let code = if self.status == 503 { "SlowDown" } else { "TooManyRequests" };
        let body = format!("<Error><Code>{code}</Code><Message>Too many writes</Message></Error>");
        let head =
            format!("HTTP/1.1 {} {code}\r\nconnection: close\r\ncontent-length: {}", self.status, body.len());
        Some(format!("{head}\r\n\r\n{body}"))
    }
}

/// Passes TCP on to the S3 server.
pub struct Relay {
    addr: SocketAddr,
    /// With how many requests it has struck.
    fault: Arc<Mutex<(Fault, usize)>>,
}

impl Relay {
    pub fn to(server: SocketAddr) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let relay = Self { addr: listener.local_addr().unwrap(), fault: Arc::default() };
        let fault = relay.fault.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let fault = fault.clone();
                thread::spawn(move || carry(client, TcpStream::connect(server)?, &fault));
            }
        });
        relay
    }

    pub fn attach(&self, launch: Launch) -> Launch {
        launch.env("AWS_ENDPOINT_URL", format!("http://{}", self.addr))
    }

    pub fn set(&self, fault: Fault) {
        *self.fault.lock().unwrap() = (fault, 0);
    }

    pub fn hold(&self, text: &'static str) -> Gate {
        let gate = Gate::default();
        self.set(Fault::Hold(text, gate.clone()));
        gate
    }

    pub fn has_struck(&self) -> bool {
        self.fault.lock().unwrap().1 > 0
    }

    #[track_caller]
    pub fn wait_for_strike(&self) {
        wait_until("the relay's fault to strike", || self.has_struck());
    }
}

fn carry(mut client: TcpStream, mut server: TcpStream, fault: &Mutex<(Fault, usize)>) -> std::io::Result<()> {
    let (mut replies, mut back) = (server.try_clone()?, client.try_clone()?);
    [&client, &server].into_iter().try_for_each(|stream| stream.set_nodelay(true))?;
    let allowance = Arc::new(Mutex::new(usize::MAX));
    let left = allowance.clone();
    thread::spawn(move || {
        let mut buffer = vec![0; 64 << 10];
        while let Ok(count @ 1..) = replies.read(&mut buffer) {
            let mut left = left.lock().unwrap();
            let allowed = count.min(*left);
            *left -= allowed;
            drop(left);
            if back.write_all(&buffer[..allowed]).is_err() || allowed < count {
                break;
            }
        }
        back.shutdown(Shutdown::Both)
    });
    let mut buffer = vec![0; 64 << 10];
    while let Ok(count @ 1..) = client.read(&mut buffer) {
        let bytes = &mut buffer[..count];
        let find = |bytes: &[u8], text: &str| {
            (0..=bytes.len()).take(2048).find(|&start| bytes[start..].starts_with(text.as_bytes()))
        };
        let mut state = fault.lock().unwrap();
        match state.0.clone() {
            Fault::Down => break,
            Fault::Hold(text, gate) if find(bytes, text).is_some() => {
                state.1 += 1;
                drop(state);
                gate.wait();
            }
            Fault::CutReply(text, bytes_left) if find(bytes, text).is_some() => {
                (*state, *allowance.lock().unwrap()) = ((Fault::None, 1), bytes_left);
                drop(state);
            }
            Fault::IgnoreConditions => {
                drop(state);
                find(bytes, "\r\nif-").into_iter().for_each(|start| bytes[start + 2] = b'x');
            }
            Fault::Throttle(limit) => {
                drop(state);
                if let Some(reply) = limit.refusal(bytes) {
                    client.write_all(reply.as_bytes())?;
                    // Closing with the body unread would reset the connection.
                    std::io::copy(&mut client, &mut std::io::sink())?;
                    break;
                }
            }
            _ => drop(state),
        }
        server.write_all(bytes)?;
    }
    client.shutdown(Shutdown::Both).and(server.shutdown(Shutdown::Both))
}
