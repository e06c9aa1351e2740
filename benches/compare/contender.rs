//! The servers that are compared, each started with an empty store.

use std::any::Any;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Command;

use serde_json::json;
use testkit::real::{DockerRegistry, Prefix, RegistryOptions};
use testkit::{Blob, Identity, Image, Launch, TestCa, wait_until};

use crate::client::{Client, REGISTRY, block_on};
use crate::nginx::Nginx;
use crate::upstream::Upstream;
use crate::usage::ProcessTree;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum Contender {
    Pullgate,
    /// The build that `--baseline` names.
    #[value(skip)]
    Baseline,
    Direct,
    DockerRegistry,
    Nginx,
}

pub const PROXIES: &[Contender] =
    &[Contender::Pullgate, Contender::Baseline, Contender::DockerRegistry, Contender::Nginx];

pub const BUILDS: &[Contender] = &[Contender::Pullgate, Contender::Baseline];
pub const BUILDS_AND_DIRECT: &[Contender] = &[Contender::Pullgate, Contender::Baseline, Contender::Direct];

impl Contender {
    pub fn name(self) -> &'static str {
        match self {
            Self::Pullgate => "pullgate",
            Self::Baseline => "baseline",
            Self::Direct => "direct",
            Self::DockerRegistry => "docker-registry",
            Self::Nginx => "nginx",
        }
    }
}

/// What a scenario may change about a server.
#[derive(Clone, Copy)]
pub struct Setup<'a> {
    /// Serve TLS, with a certificate from this CA.
    pub tls: Option<&'a TestCa>,
    pub sendfile: bool,
    /// pullgate is a replica of this bucket.
    pub bucket: Option<&'a Prefix>,
    /// nginx reads and writes files on a thread pool, which shortens its stalls and makes its hits dearer.
    pub disk_threads: bool,
    /// The most clients at once. nginx allocates for them all at its start, so it is told no more than it needs.
    pub connections: usize,
}

impl Default for Setup<'_> {
    fn default() -> Self {
        Self { tls: None, sendfile: true, bucket: None, disk_threads: false, connections: 64 }
    }
}

/// The contenders of this run.
pub struct Field {
    pub contenders: Vec<Contender>,
    pub binary: PathBuf,
    pub baseline: Option<PathBuf>,
}

impl Field {
    /// Those of `able` that take part.
    pub fn among(&self, able: &[Contender]) -> Vec<Contender> {
        self.contenders.iter().copied().filter(|contender| able.contains(contender)).collect()
    }

    fn of_baseline(&self) -> Self {
        Self { contenders: Vec::new(), binary: self.baseline.clone().unwrap(), baseline: None }
    }

    /// Starts `contender` as a cache of `upstream`.
    pub fn start(&self, contender: Contender, upstream: &Upstream, setup: Setup) -> Server {
        let identity = setup.tls.map(TestCa::issue_for_loopback);
        let server = match contender {
            Contender::Pullgate => {
                let tls_flags = identity.iter().flat_map(|Identity { cert_file, key_file }| {
                    ["--tls-cert".as_ref(), cert_file.as_os_str(), "--tls-key".as_ref(), key_file.as_os_str()]
                });
                let launch = self.pullgate(upstream).args(tls_flags);
                let launch = setup.bucket.iter().fold(launch, |launch, bucket| bucket.attach(launch));
                Server::pullgate(launch.args((!setup.sendfile).then_some("--no-sendfile")))
            }
            Contender::Baseline => return self.of_baseline().start(Contender::Pullgate, upstream, setup),
            Contender::Direct => Server::new(upstream.addr, None, ()),
            Contender::DockerRegistry => {
                let proxy = json!({ "remoteurl": format!("http://{}", upstream.addr) });
                let options = DockerRegistry::options().section("proxy", proxy);
                Server::docker_registry(identity.iter().fold(options, RegistryOptions::tls))
            }
            Contender::Nginx => {
                let nginx = Nginx::start(upstream.addr, identity.as_ref(), setup);
                Server::new(nginx.addr, Some(nginx.pid()), nginx)
            }
        };
        match setup.tls {
            Some(ca) => Server { client: Client::tls(server.addr, ca), ..server },
            None => server,
        }
    }

    /// Starts `contender` as a registry that takes pushes.
    pub fn start_without_upstream(&self, contender: Contender) -> Server {
        match contender {
            Contender::Pullgate => Server::pullgate(Launch::new(&self.binary)),
            Contender::Baseline => self.of_baseline().start_without_upstream(Contender::Pullgate),
            Contender::DockerRegistry => Server::docker_registry(DockerRegistry::options()),
            Contender::Direct | Contender::Nginx => panic!("{} takes no pushes", contender.name()),
        }
    }

    /// Default flags but for `--no-default-endpoint`, with the request log going to a file.
    pub fn pullgate(&self, upstream: &Upstream) -> Launch {
        let mirrors =
            json!({ "mirrors": { REGISTRY: { "endpoint": [format!("http://{}", upstream.addr)] } } });
        Launch::new(&self.binary).registries(mirrors.to_string())
    }

    /// As [`Self::pullgate`], for this build or the baseline.
    pub fn build(&self, contender: Contender, upstream: &Upstream) -> Launch {
        match contender {
            Contender::Baseline => self.of_baseline().pullgate(upstream),
            _ => self.pullgate(upstream),
        }
    }

    pub fn version_command(&self, contender: Contender) -> Option<Command> {
        let (mut command, flag) = match contender {
            Contender::Pullgate => (Command::new(&self.binary), "--version"),
            Contender::Baseline => return self.of_baseline().version_command(Contender::Pullgate),
            Contender::Direct => return None,
            Contender::DockerRegistry => (Command::new("docker-registry"), "--version"),
            Contender::Nginx => (Command::new("nginx"), "-v"),
        };
        command.arg(flag);
        Some(command)
    }
}

/// A running contender. Dropping it ends the processes and removes their files.
pub struct Server {
    pub addr: SocketAddr,
    pub client: Client,
    pid: Option<u32>,
    _process: Box<dyn Any>,
}

impl Server {
    fn new(addr: SocketAddr, pid: Option<u32>, process: impl Any) -> Self {
        Self { addr, client: Client::plain(addr), pid, _process: Box::new(process) }
    }

    pub fn pullgate(launch: Launch) -> Self {
        let pullgate = launch.start();
        Self::new(pullgate.addr(), Some(pullgate.pid()), pullgate)
    }

    /// Without its access log it writes one line per request, as pullgate does.
    fn docker_registry(options: RegistryOptions) -> Self {
        let registry = options.section("log", json!({ "accesslog": { "disabled": true } })).start();
        Self::new(registry.addr(), Some(registry.daemon().pid()), registry)
    }

    pub fn usage(&self) -> ProcessTree {
        ProcessTree(self.pid.expect("a direct pull has no server to measure"))
    }

    pub fn download(&self, blob: &Blob) {
        block_on(self.client.fetch(&self.client.get_blob(blob)));
    }

    /// Pulls `image` until that costs the upstream nothing, for `docker-registry` stores in the background.
    pub fn warm(&self, upstream: &Upstream, image: &Image) {
        wait_until("the image to be cached", || {
            let before = upstream.bytes_sent();
            block_on(self.client.fetch(&self.client.get_manifest(&image.manifest)));
            image.blobs().for_each(|blob| self.download(blob));
            upstream.bytes_sent() == before
        });
    }
}
