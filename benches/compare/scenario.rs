//! The work that is measured. Client, upstream and server all run on this machine, over loopback, and every
//! server keeps its files under `TMPDIR`.

mod bucket;
mod cluster;
mod cold_layer;
mod connections;
mod far_image;
mod hash_speed;
mod hits;
mod large_layer;
mod large_store;
mod latency;
mod page;
mod push;
mod real_pull;
mod rebuild;
mod slow_links;

use std::panic::resume_unwind;
use std::sync::LazyLock;
use std::thread;

use testkit::real::Sandbox;
use testkit::{Image, MIB};

use crate::contender::Field;
use crate::report::Row;

const GIB: usize = 1024 * MIB;

static TWO_GIB_IMAGE: LazyLock<Image> = LazyLock::new(|| Image::seeded("large", &[2 * GIB]));

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Scenario {
    /// CPU and memory for cached manifests and blobs
    Hits,
    /// 32 clients ask for one cold layer
    Herd,
    /// A cold image of many layers, 100 ms away
    FarImage,
    /// A cold layer from an upstream that limits each connection
    Ranges,
    /// The hits over TLS
    HitsTls,
    /// Manifest hits on a private repository, beside a public one
    HitsPrivate,
    /// Manifest hits under a policy of 100 rules, beside none
    HitsPolicy,
    /// The blob hits without sendfile
    HitsNoSendfile,
    /// Manifest latency while large downloads run
    Latency,
    /// Memory at 1,000 and 10,000 connections
    Connections,
    /// A cold 2 GiB layer at full speed
    LargeLayer,
    /// A 1 GiB layer from the upstream and from a peer, beside the time to hash it
    HashSpeed,
    /// The last 4 KiB of a cold layer
    Tail,
    /// 12 clients ask for a layer that is larger than the cache
    Oversized,
    /// containerd 2 pulls a cold layer with and without its parallel ranges
    ClientRanges,
    /// 16 and 64 peers pull one cold layer, over links as slow as the upstream's
    SlowLinks,
    /// A 2 GiB push
    Push,
    /// containerd pulls and unpacks an image, cold and warm
    RealPull,
    /// From `docker build` to containerd: through the socket, by a push, and by an import
    Rebuild,
    /// The status page with 10,000 images
    Page,
    /// Start-up time and memory at 10,000 and 100,000 blobs
    LargeStore,
    /// 8 and 64 peers pull one cold image together
    Cluster,
    /// A replica over MinIO: warm hits, a layer from the bucket, and a push
    Bucket,
}

impl Scenario {
    pub fn run(self, field: &Field) -> Vec<Row> {
        match self {
            Self::Hits => hits::plain(field),
            Self::Herd => cold_layer::herd(field),
            Self::FarImage => far_image::run(field),
            Self::Ranges => cold_layer::ranges(field),
            Self::HitsTls => hits::over_tls(field),
            Self::HitsPrivate => hits::private(field),
            Self::HitsPolicy => hits::under_policy(field),
            Self::HitsNoSendfile => hits::without_sendfile(field),
            Self::Latency => latency::run(field),
            Self::Connections => connections::run(field),
            Self::LargeLayer => large_layer::run(field),
            Self::HashSpeed => hash_speed::run(field),
            Self::Tail => cold_layer::tail(field),
            Self::Oversized => cold_layer::oversized(field),
            Self::ClientRanges => real_pull::client_ranges(field),
            Self::SlowLinks => slow_links::run(field),
            Self::Push => push::run(field),
            Self::RealPull => real_pull::run(field),
            Self::Rebuild => rebuild::run(field),
            Self::Page => page::run(field),
            Self::LargeStore => large_store::run(field),
            Self::Cluster => cluster::run(field),
            Self::Bucket => bucket::run(field),
        }
    }
}

/// Runs `work` on a thread that has network and mount namespaces of its own.
fn in_sandbox<T: Send>(work: impl FnOnce(&Sandbox) -> T + Send) -> T {
    thread::scope(|scope| {
        scope.spawn(|| work(&Sandbox::enter())).join().unwrap_or_else(|panic| resume_unwind(panic))
    })
}
