//! Cached content. Each server is started once and warmed, and the upstream must then send nothing.
//!
//! In a round, 64 keep-alive connections ask for one manifest by digest, or 8 for one 64 MiB blob, each as fast
//! as it is answered. The server's CPU time is divided by the replies or bytes delivered. Peak memory is read at
//! the end, so it covers the warming too.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use serde_json::json;
use testkit::real::Prefix;
use testkit::{Blob, FakeRegistry, Image, KIB, Launch, MIB, TestCa};

use super::GIB;
use crate::client::{Get, REGISTRY, REPOSITORY, TAG, block_on};
use crate::contender::Contender::{self, Nginx, Pullgate};
use crate::contender::{Field, PROXIES, Server, Setup};
use crate::report::Row;
use crate::rounds::{Figures, medians_within};
use crate::upstream::{Link, Upstream};

const ROUND: Duration = Duration::from_millis(300);
const ROUNDS: usize = 15;
/// With fewer, a ratio moves by a tenth from run to run, which is too much to judge a target by.
const ROUNDS_FOR_TARGETS: usize = 61;
const BLOB_SIZE: usize = 64 * MIB;

pub fn plain(field: &Field) -> Vec<Row> {
    let caches =
        WarmCaches { rounds: ROUNDS_FOR_TARGETS, ..WarmCaches::start(field, PROXIES, Setup::default()) };
    let [manifest_cpu, manifest_rate] = caches.manifests();
    let [blob_cpu, blob_rate] = caches.blobs();
    vec![
        Row::new("Cached manifest, 64 connections: CPU per request", "µs", manifest_cpu)
            .against(Nginx)
            .at_most(0.8),
        Row::new("Cached manifest, 64 connections: requests", "k/s", manifest_rate).against(Nginx),
        Row::new("Cached 64 MiB blob, 8 connections: CPU per GiB", "s", blob_cpu).against(Nginx).at_most(1.1),
        Row::new("Cached 64 MiB blob, 8 connections: throughput", "GiB/s", blob_rate).against(Nginx),
        Row::new("Cached manifest and blob: peak memory", "MiB", caches.peak_memory()).at_most(25.0),
    ]
}

pub fn over_tls(field: &Field) -> Vec<Row> {
    let ca = TestCa::generate();
    let caches = WarmCaches::start(field, &[Pullgate, Nginx], Setup { tls: Some(&ca), ..Setup::default() });
    let [manifest_cpu, _] = caches.manifests();
    let [blob_cpu, _] = caches.blobs();
    vec![
        Row::new("Cached manifest over TLS: CPU per request", "µs", manifest_cpu).against(Nginx),
        Row::new("Cached blob over TLS: CPU per GiB", "s", blob_cpu).against(Nginx),
        Row::new("Cached manifest and blob over TLS: peak memory", "MiB", caches.peak_memory()),
    ]
}

/// One server with `--forward-credentials` answers for a public and a private manifest in turn.
pub fn private(field: &Field) -> Vec<Row> {
    let image = Image::seeded("hits", &[KIB; 5]);
    let upstream = Upstream::start(Link::default(), [(TAG, &image)]);
    let (host, manifest) = (upstream.addr.to_string(), &image.manifest);
    let mirrors = format!("mirrors: {{'{host}': {{endpoint: ['http://{host}']}}}}");
    let server = Server::pullgate(field.pullgate(&upstream).registries(mirrors).args([
        "--forward-credentials",
        "--access-ttl",
        "1h",
    ]));
    let token = testkit::Client::new(server.addr)
        .token_for(&host, Some(("robot$bench", "a-password-of-a-usual-length-0123")));
    let path = |repository| format!("/v2/{repository}/manifests/{}?ns={host}", manifest.digest);
    let public = server.client.get_path(&path("public/app"), manifest);
    let private = server.client.get_authorized(&path("private/app"), &token, manifest);
    let cpu = |get| {
        let load = Load::apply(&server, 64, get);
        load.cpu * 1e6 / load.replies
    };
    // The prefetch of the config and the linking of it happen here.
    (0..4).for_each(|_| _ = [&public, &private].map(cpu));
    let warm = upstream.requests();
    let [public, private, ratio] =
        medians_within(Duration::MAX, &field.among(&[Pullgate]), ROUNDS_FOR_TARGETS, |_| {
            let [public, private] = [&public, &private].map(cpu);
            [public, private, private / public]
        });
    assert_eq!(upstream.requests(), warm, "a hit dialled the upstream");
    vec![
        Row::new("With `--forward-credentials`, a cached public manifest: CPU per request", "µs", public),
        Row::new("The same for a private manifest", "µs", private),
        Row::new("The private over the public", "×", ratio).at_most(1.3),
    ]
}

/// Two servers of one binary take turns, and only one has the policy of [`hundred_rules`]. Both run with
/// `--tag-ttl 1h`, without which a request for a tag is no hit.
pub fn under_policy(field: &Field) -> Vec<Row> {
    let [image, moved, denied] = ["hits", "moved", "denied"].map(|seed| Image::seeded(seed, &[KIB; 5]));
    let upstream = FakeRegistry::start();
    upstream.add_image(REPOSITORY, TAG, &image);
    upstream.add_image(REPOSITORY, "denied", &denied);
    let launch = |has_policy: bool| {
        let mirrors = json!({ "mirrors": { REGISTRY: { "endpoint": [upstream.url("")] } } });
        let launch = Launch::new(&field.binary).registries(mirrors.to_string()).arg("--no-prefetch");
        let policy = has_policy.then(|| launch.write("policy.yaml", hundred_rules(&denied.manifest)));
        launch.args(policy.map(|path| format!("--policy={}", path.display())))
    };
    let app = |addr| testkit::Client::new(addr).repo(REPOSITORY).ns(REGISTRY);

    // The last rule applies to the image. This needs a server that looks at the tag again.
    let probe = launch(true).start();
    app(probe.addr()).pull_manifest(TAG, &image.manifest);
    upstream.add_image(REPOSITORY, TAG, &moved);
    app(probe.addr()).pull_manifest(TAG, &image.manifest);
    probe.wait_for_metric(r#"policy_decisions_total action="held_back" reason="frozen""#, 1);
    upstream.add_image(REPOSITORY, TAG, &image);
    drop(probe);

    let servers =
        [false, true].map(|has_policy| Server::pullgate(launch(has_policy).args(["--tag-ttl", "1h"])));
    for (server, status) in servers.iter().zip([200, 403]) {
        app(server.addr).manifest(&denied.manifest.digest).has_status(status);
    }
    let rows = [("tag", TAG), ("digest", &image.manifest.digest)].map(|(kind, reference)| {
        let cpu = |server: &Server| {
            let get = server.client.get(REPOSITORY, &format!("manifests/{reference}"), &image.manifest);
            let load = Load::apply(server, 64, &get);
            load.cpu * 1e6 / load.replies
        };
        (0..2).for_each(|_| _ = servers.each_ref().map(cpu));
        upstream.forget_requests();
        let mut order = [0, 1];
        let [without, with, ratio] =
            medians_within(Duration::MAX, &field.among(&[Pullgate]), ROUNDS_FOR_TARGETS, |_| {
                let mut costs = [0.0; 2];
                order.reverse();
                order.iter().for_each(|&at| costs[at] = cpu(&servers[at]));
                [costs[0], costs[1], costs[1] / costs[0]]
            });
        assert_eq!(upstream.count(""), 0, "a hit dialled the upstream");
        [
            Row::new(format!("Cached manifest by {kind}, no policy: CPU per request"), "µs", without),
            Row::new(format!("The same by {kind} under a policy of 100 rules"), "µs", with),
            Row::new(format!("By {kind}, the policy over none"), "×", ratio).at_most(1.1),
        ]
    });
    rows.into_iter().flatten().collect()
}

/// Only the last rule matches the benchmark's repository. Of the 100 entries of `deny`, a tag and a digest are in it.
fn hundred_rules(denied: &Blob) -> String {
    let others =
        (1..100).map(|number| json!({ "match": format!("{REGISTRY}/team{number}/*"), "minAge": "24h" }));
    let last = json!({ "match": format!("{REGISTRY}/bench/*"), "minAge": "72h", "frozenTags": ["v*", TAG] });
    let elsewhere = (2..100).map(|number| match number % 2 {
        0 => format!("{REGISTRY}/team{number}/app@sha256:{number:064}"),
        _ => format!("{REGISTRY}/team{number}/app:1.{number}"),
    });
    let here =
        [":withdrawn".into(), format!("@{}", denied.digest)].map(|it| format!("{REGISTRY}/{REPOSITORY}{it}"));
    json!({ "images": Vec::from_iter(others.chain([last])), "deny": Vec::from_iter(elsewhere.chain(here)) })
        .to_string()
}

/// nginx goes without `sendfile` too.
pub fn without_sendfile(field: &Field) -> Vec<Row> {
    let caches = WarmCaches::start(field, &[Pullgate, Nginx], Setup { sendfile: false, ..Setup::default() });
    let [blob_cpu, _] = caches.blobs();
    vec![Row::new("Cached blob without sendfile: CPU per GiB", "s", blob_cpu).against(Nginx)]
}

/// nginx has no bucket, and stands here as the same yardstick.
pub fn of_replica(field: &Field, bucket: &Prefix) -> Vec<Row> {
    let caches =
        WarmCaches::start(field, &[Pullgate, Nginx], Setup { bucket: Some(bucket), ..Setup::default() });
    let [_, manifest_rate] = caches.manifests();
    let [_, blob_rate] = caches.blobs();
    vec![
        Row::new("Warm replica, manifest, 64 connections: requests", "k/s", manifest_rate).against(Nginx),
        Row::new("Warm replica, 64 MiB blob, 8 connections: throughput", "GiB/s", blob_rate).against(Nginx),
    ]
}

struct WarmCaches {
    image: Image,
    servers: BTreeMap<Contender, Server>,
    upstream: Upstream,
    rounds: usize,
}

impl WarmCaches {
    fn start(field: &Field, contenders: &[Contender], setup: Setup) -> Self {
        // The small layers only give the manifest a usual size.
        let image = Image::seeded("hits", &[KIB, KIB, KIB, KIB, BLOB_SIZE]);
        let upstream = Upstream::start(Link::default(), [(TAG, &image)]);
        let start = |contender| {
            let server = field.start(contender, &upstream, setup);
            server.warm(&upstream, &image);
            (contender, server)
        };
        let servers = field.among(contenders).into_iter().map(start).collect();
        Self { image, servers, upstream, rounds: ROUNDS }
    }

    /// Microseconds of CPU per request, and thousands of requests per second.
    fn manifests(&self) -> [Figures; 2] {
        self.rounds(|server| {
            let load = Load::apply(server, 64, &server.client.get_manifest(&self.image.manifest));
            [load.cpu * 1e6 / load.replies, load.replies / 1e3 / load.seconds]
        })
    }

    /// Seconds of CPU per GiB, and GiB per second.
    fn blobs(&self) -> [Figures; 2] {
        self.rounds(|server| {
            let load = Load::apply(server, 8, &server.client.get_blob(self.image.layers.last().unwrap()));
            let gibibytes = load.replies * BLOB_SIZE as f64 / GIB as f64;
            [load.cpu / gibibytes, gibibytes / load.seconds]
        })
    }

    fn rounds(&self, measure: impl Fn(&Server) -> [f64; 2]) -> [Figures; 2] {
        let contenders: Vec<_> = self.servers.keys().copied().collect();
        medians_within(2 * ROUND * self.rounds as u32, &contenders, self.rounds, |contender| {
            self.upstream.unused_by(|| measure(&self.servers[&contender]))
        })
    }

    fn peak_memory(&self) -> Figures {
        self.servers.iter().map(|(&contender, server)| (contender, server.usage().peak_memory())).collect()
    }
}

struct Load {
    replies: f64,
    seconds: f64,
    cpu: f64,
}

impl Load {
    /// Connections are opened before the clocks start, and replies under way are finished before they stop.
    fn apply(server: &Server, connections: usize, get: &Get) -> Self {
        block_on(async {
            let mut connections = join_all((0..connections).map(|_| server.client.connect())).await;
            let cpu_before = server.usage().cpu();
            let started = Instant::now();
            let replies = join_all(connections.iter_mut().map(async |connection| {
                let mut replies = 0.0;
                while started.elapsed() < ROUND {
                    connection.fetch(get).await;
                    replies += 1.0;
                }
                replies
            }))
            .await;
            let seconds = started.elapsed().as_secs_f64();
            Self { replies: replies.iter().sum(), seconds, cpu: server.usage().cpu() - cpu_before }
        })
    }
}
