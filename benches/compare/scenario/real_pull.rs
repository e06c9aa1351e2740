//! `ctr images pull` into an empty containerd, which verifies and unpacks each layer: first through an empty
//! cache, and then through the same cache into another empty containerd. The image has layers of 80, 24 and 8 MiB
//! and five of 1 MiB, none compressible. The upstream is a 50 ms round trip away and gives each connection
//! 32 MiB/s. Needs root.

use std::net::SocketAddr;
use std::time::Duration;

use testkit::real::images::{ARCHITECTURE, Layer, runnable};
use testkit::real::{Containerd, Release, Run, Sandbox};
use testkit::{Image, MIB, seeded_bytes};

use super::in_sandbox;
use crate::client::{REGISTRY, REPOSITORY, TAG};
use crate::contender::Contender::Direct;
use crate::contender::{BUILDS, Field, Setup};
use crate::report::Row;
use crate::rounds::{medians, medians_within, ready_page_cache, seconds};
use crate::upstream::{Link, Upstream};

const LAYER_MIB: [usize; 8] = [80, 24, 8, 1, 1, 1, 1, 1];
const LINK: Link =
    Link { round_trip: Duration::from_millis(50), connection_rate: Some(32 * MIB), shared_rate: None };

pub fn run(field: &Field) -> Vec<Row> {
    let layer = |(number, size)| {
        let name = format!("file-{number}");
        Layer::of_file(&name, seeded_bytes(&name, size * MIB))
    };
    let layers: Vec<_> = LAYER_MIB.into_iter().enumerate().map(layer).collect();
    let image = runnable(ARCHITECTURE, &layers, &["none"]);

    let [cold, warm] = in_sandbox(|sandbox| {
        medians(&field.contenders, 3, |contender| {
            let upstream = Upstream::start(LINK, [(TAG, &image)]);
            let server = field.start(contender, &upstream, Setup::default());
            let cold = pull(sandbox, &Containerd::start(Release::System), server.addr, &image);
            if contender == Direct {
                return [cold, cold];
            }
            server.warm(&upstream, &image);
            [
                cold,
                upstream
                    .unused_by(|| pull(sandbox, &Containerd::start(Release::System), server.addr, &image)),
            ]
        })
    });
    vec![
        Row::new(
            "`ctr` pulls and unpacks 117 MiB, 50 ms away, 32 MiB/s for each connection: cold",
            "s",
            cold,
        )
        .against(Direct),
        Row::new("`ctr` pulls and unpacks 117 MiB: warm", "s", warm).against(Direct),
    ]
}

/// containerd 2 pulls one layer of 128 MiB through an empty cache, in ranges of 8 MiB and in one piece.
pub fn client_ranges(field: &Field) -> Vec<Row> {
    const IN_RANGES: &str = "[plugins.'io.containerd.transfer.v1.local']\n\
        max_concurrent_downloads = 4\nconcurrent_layer_fetch_buffer = 8388608\n";
    let image =
        runnable(ARCHITECTURE, &[Layer::of_file("model", seeded_bytes("model", 128 * MIB))], &["none"]);
    let [ratio, copies] = in_sandbox(|sandbox| {
        medians_within(Duration::from_secs(60), &field.among(BUILDS), 5, |contender| {
            let [(whole, _), (in_ranges, copies)] = ["", IN_RANGES].map(|config| {
                let upstream = Upstream::start(LINK, [(TAG, &image)]);
                let gate = field.build(contender, &upstream).start();
                let time = pull(
                    sandbox,
                    &Containerd::start_with_config(Release::Two, &format!("version = 3\n{config}")),
                    gate.addr(),
                    &image,
                );
                let copies = upstream.copies_sent(&image.layers[0]);
                assert_eq!(
                    gate.log().matches("status=206").count() > 8,
                    config == IN_RANGES,
                    "{}",
                    gate.log()
                );
                (time, copies)
            });
            [in_ranges / whole, copies]
        })
    });
    vec![
        Row::new("`ctr` 2 pulls a cold 128 MiB layer in parallel ranges, over the time without", "", ratio)
            .at_most(1.0),
        Row::new("`ctr` 2 in parallel ranges: copies sent by the upstream", "", copies).at_most(1.05),
    ]
}

/// Returns the seconds that `ctr` ran.
fn pull(sandbox: &Sandbox, containerd: &Containerd, server: SocketAddr, image: &Image) -> f64 {
    let url = format!("http://{server}");
    sandbox.write(format!("hosts/{REGISTRY}/hosts.toml"), format!("server = {url:?}\n[host.{url:?}]\n"));
    let mut pull = containerd.pull(&sandbox.path("hosts"), &format!("{REGISTRY}/{REPOSITORY}:{TAG}"));
    // The cache and containerd each store the layers, and containerd unpacks them too.
    ready_page_cache(3 * LAYER_MIB.iter().sum::<usize>() * MIB);
    let time = seconds(|| pull.succeeds());
    let listing = containerd.ctr("images list").succeeds();
    assert!(listing.contains(&image.manifest.digest), "containerd got another image:\n{listing}");
    time
}
