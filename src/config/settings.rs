//! The flags of `serve`, and the settings that they and the environment add up to.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};

use super::{
    BucketFlags, DiskShare, ListenAddress, PeerFlags, PrivateFlags, Registries, RoutingFlags, SecurityFlags,
    Size,
};

pub const DEFAULT_CACHE_SIZE: &str = "20GiB";
const DEFAULT_PORTS: [u16; 2] = [5000, 5001];

#[derive(Clone, Debug, clap::Args)]
pub struct StoreFlags {
    /// Where to store content [default: the user's data directory; /var/lib/registry in the image]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// Use the image's defaults: all interfaces, and /var/lib/registry
    #[arg(long)]
    container: bool,
    #[command(flatten)]
    pub bucket: BucketFlags,
}

impl StoreFlags {
    pub fn data_dir(&self) -> Result<PathBuf> {
        if let Some(directory) = &self.data_dir {
            return Ok(directory.clone());
        }
        if self.container {
            return Ok("/var/lib/registry".into());
        }
        let under_home =
            if cfg!(target_os = "macos") { "Library/Application Support" } else { ".local/share" };
        let base = variable("XDG_DATA_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
        let base = base.or_else(|| Some(std::env::home_dir()?.join(under_home)));
        Ok(base.context("there is no home directory to store in; pass --data-dir")?.join("pullgate"))
    }
}

#[derive(Clone, Debug, clap::Args)]
pub struct ListenFlags {
    /// Address to serve on, such as 127.0.0.1:5000, or :5000 for all interfaces; repeats [default: loopback, ports 5000 and 5001]
    #[arg(long, value_name = "ADDR", value_delimiter = ',')]
    listen: Vec<ListenAddress>,
    #[command(flatten)]
    pub store: StoreFlags,
}

impl ListenFlags {
    /// Never empty.
    pub fn addresses(&self) -> Result<Vec<ListenAddress>> {
        let mut addresses = match (self.listen.is_empty(), self.store.container) {
            (true, true) => DEFAULT_PORTS.map(ListenAddress::Everywhere).to_vec(),
            (true, false) => DEFAULT_PORTS.map(ListenAddress::Loopback).to_vec(),
            (false, _) => self.listen.clone(),
        };
        if let Some(text) = variable("REGISTRY_HTTP_ADDR") {
            let extra: ListenAddress = text.parse().map_err(|why| anyhow!("REGISTRY_HTTP_ADDR: {why}"))?;
            if extra.port() == 0 || addresses.iter().all(|address| address.port() != extra.port()) {
                addresses.push(extra);
            }
        }
        Ok(addresses)
    }
}

#[derive(Clone, Debug, clap::Args)]
pub struct CacheFlags {
    /// Hard cap on cached bytes, unfinished downloads included
    #[arg(long, value_name = "SIZE", default_value = DEFAULT_CACHE_SIZE)]
    pub cache_size: Size,
    /// Disk space that the cache leaves free, as a size or a percentage such as 22% [default: 5% of the file system, at most 2GiB]
    #[arg(long, value_name = "SIZE")]
    pub min_free: Option<DiskShare>,
}

#[derive(Clone, Debug, clap::Args)]
pub struct DialFlags {
    /// Never dial an upstream
    #[arg(long)]
    pub offline: bool,
    /// How long an upstream may make no progress
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = positive_duration)]
    pub upstream_timeout: Duration,
}

/// The flags of `serve` that a command needs in order to fetch by itself.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "When no server is running (as for serve)")]
pub struct FetchFlags {
    /// The server's cap [default: evict nothing, and warm at most 20GiB at a time]
    #[arg(long, value_name = "SIZE")]
    pub cache_size: Option<Size>,
    #[command(flatten)]
    pub routing: RoutingFlags,
    #[command(flatten)]
    pub dial: DialFlags,
}

#[derive(Clone, Debug, clap::Args)]
pub struct ServeFlags {
    #[command(flatten)]
    listen: ListenFlags,
    #[command(flatten)]
    pub routing: RoutingFlags,
    #[command(flatten)]
    pub cache: CacheFlags,
    /// How long a tag is trusted without asking the upstream
    #[arg(long, value_name = "TIME", default_value = "0s", value_parser = duration)]
    pub tag_ttl: Duration,
    /// Do not serve a cached tag that the upstream now denies or has deleted
    #[arg(long)]
    pub strict_tags: bool,
    #[command(flatten)]
    pub dial: DialFlags,
    /// Take pushes without a login while --offline
    #[arg(long)]
    pub allow_push: bool,
    /// Refuse pushes and deletes
    #[arg(long)]
    pub read_only: bool,
    #[command(flatten)]
    pub security: SecurityFlags,
    #[command(flatten)]
    pub private: PrivateFlags,
    #[command(flatten)]
    pub peers: PeerFlags,
    /// How long a client may be idle or stalled
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = positive_duration)]
    pub client_timeout: Duration,
    /// How long requests in progress get to finish after SIGTERM
    #[arg(long, value_name = "TIME", default_value = "25s", value_parser = duration)]
    pub drain_timeout: Duration,
    /// Client connections beyond this many are refused
    #[arg(long, value_name = "COUNT", default_value = "16384", value_parser = clap::value_parser!(u32).range(1..))]
    pub max_connections: u32,
    /// How long unreferenced pushed blobs and idle uploads are left before collection
    #[arg(long, value_name = "TIME", default_value = "24h", value_parser = positive_duration)]
    pub gc_grace: Duration,
    /// Time between background checks of all stored bytes; 0s for none
    #[arg(long, value_name = "TIME", default_value = "24h", value_parser = duration)]
    pub scrub_interval: Duration,
    /// Bytes per second that all blob downloads may take together
    #[arg(long, value_name = "SIZE", value_parser = rate)]
    pub bandwidth_limit: Option<Size>,
    /// Download no blob before a client asks for it
    #[arg(long)]
    pub no_prefetch: bool,
    /// Also download the layers that a client skips because it has them, so that the whole image is cached
    #[arg(long)]
    pub complete_images: bool,
    /// Keep the images of this list or ImageSet in the cache, new tags included
    #[arg(long, value_name = "FILE")]
    pub sync: Option<PathBuf>,
    /// Time between two passes over that file
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = positive_duration)]
    pub sync_interval: Duration,
    /// Serve the images that were built or loaded in the Docker engine at this socket, under their own names
    #[arg(long, value_name = "PATH", value_parser = socket_path)]
    pub docker_socket: Option<PathBuf>,
    /// Download even large blobs over one connection
    #[arg(long)]
    pub no_parallel_ranges: bool,
    /// Make a small range of a large uncached blob wait for the whole blob's digest, as every other reply does
    #[arg(long)]
    pub verify_ranges: bool,
    /// Copy blobs through memory instead of using sendfile
    #[arg(long)]
    pub no_sendfile: bool,
}

impl ServeFlags {
    pub fn bucket(&self) -> &BucketFlags {
        &self.listen.store.bucket
    }

    pub fn data_dir(&self) -> Result<PathBuf> {
        self.listen.store.data_dir()
    }

    /// A warning, if `registry:2` would have asked for a login in this environment and pullgate does not.
    pub fn dropped_login(&self) -> Option<&'static str> {
        let variables = ["REGISTRY_AUTH", "REGISTRY_AUTH_HTPASSWD_PATH", "REGISTRY_AUTH_TOKEN_REALM"];
        let was_required = variables.into_iter().filter_map(variable).any(|value| value != "none");
        (was_required && !self.security.requires_login()).then_some(
            "REGISTRY_AUTH is not read, so anyone can pull and push; require a login with --htpasswd",
        )
    }

    /// A warning, if strangers could make use of the upstream logins.
    pub fn exposure(&self, registries: &Registries) -> Option<&'static str> {
        let is_open = (!self.security.requires_login() || self.security.anonymous_pull)
            && self.listen.addresses().ok()?.iter().any(|address| !address.ips().0.is_loopback());
        (is_open && registries.has_credentials()).then_some(
            "upstream credentials meet an open listener: anyone who can reach it can pull what they allow",
        )
    }
}

#[derive(Debug)]
pub struct Settings {
    pub flags: ServeFlags,
    pub listen: Vec<ListenAddress>,
    pub data_dir: PathBuf,
    pub allow_delete: bool,
}

impl Settings {
    pub fn load(flags: ServeFlags) -> Result<Self> {
        flags.security.validate()?;
        anyhow::ensure!(
            flags.bucket().bucket.is_none() || flags.peers.peer_secret_file.is_none(),
            "--bucket and --peer cannot be used together: replicas share through the bucket"
        );
        anyhow::ensure!(
            flags.sync.is_none() || !flags.dial.offline,
            "--sync fetches images, so it cannot be used with --offline"
        );
        let listen = flags.listen.addresses()?;
        flags.private.validate(&listen)?;
        flags.peers.validate(&listen, flags.dial.offline)?;
        let allow_delete =
            match variable("REGISTRY_STORAGE_DELETE_ENABLED").map(|word| word.to_lowercase()).as_deref() {
                None | Some("true" | "yes" | "on" | "1") => true,
                Some("false" | "no" | "off" | "0") => false,
                Some(_) => anyhow::bail!("REGISTRY_STORAGE_DELETE_ENABLED must be true or false"),
            };
        Ok(Self { listen, data_dir: flags.listen.store.data_dir()?, allow_delete, flags })
    }
}

pub(super) fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

pub fn duration(text: &str) -> Result<Duration, String> {
    // Any longer could overflow a clock.
    const CENTURY: Duration = Duration::from_secs(100 * 365 * 24 * 3600);
    let parsed = humantime::parse_duration(text.trim()).ok().filter(|parsed| *parsed <= CENTURY);
    parsed.ok_or_else(|| "write a time with its unit, like 30s, 5m or 2h".into())
}

pub(super) fn positive_duration(text: &str) -> Result<Duration, String> {
    Some(duration(text)?).filter(|time| !time.is_zero()).ok_or_else(|| "it must be more than zero".into())
}

/// `DOCKER_HOST` has the same with a scheme.
fn socket_path(text: &str) -> Result<PathBuf, String> {
    let path = text.strip_prefix("unix://").unwrap_or(text);
    let is_path = !path.contains("://");
    is_path.then(|| path.into()).ok_or_else(|| "write a Unix socket's path, like /var/run/docker.sock".into())
}

fn rate(text: &str) -> Result<Size, String> {
    let size: Size = text.trim().trim_end_matches("/s").parse()?;
    Some(size)
        .filter(|size| size.0 >= 1000)
        .ok_or_else(|| "it must be at least 1kB; write it like 10MiB".into())
}
