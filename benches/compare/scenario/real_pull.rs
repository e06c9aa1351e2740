//! `ctr images pull` into an empty containerd, which verifies and unpacks each layer: first through an empty
//! cache, and then through the same cache into another empty containerd. The image has layers of 80, 24 and 8 MiB
//! and five of 1 MiB, none compressible. The upstream is a 50 ms round trip away and gives each connection
//! 32 MiB/s. Needs root.

use std::time::Duration;

use testkit::real::images::{ARCHITECTURE, Layer, runnable};
use testkit::real::{Containerd, Release, Run, Sandbox};
use testkit::{Image, MIB, seeded_bytes};

use super::in_sandbox;
use crate::client::{REGISTRY, REPOSITORY, TAG};
use crate::contender::Contender::Direct;
use crate::contender::{Field, Server, Setup};
use crate::report::Row;
use crate::rounds::{medians, ready_page_cache, seconds};
use crate::upstream::{Link, Upstream};

const LAYER_MIB: [usize; 8] = [80, 24, 8, 1, 1, 1, 1, 1];

pub fn run(field: &Field) -> Vec<Row> {
    let layer = |(number, size)| {
        let name = format!("file-{number}");
        Layer::of_file(&name, seeded_bytes(&name, size * MIB))
    };
    let layers: Vec<_> = LAYER_MIB.into_iter().enumerate().map(layer).collect();
    let image = runnable(ARCHITECTURE, &layers, &["none"]);
    let link =
        Link { round_trip: Duration::from_millis(50), connection_rate: Some(32 * MIB), shared_rate: None };

    let [cold, warm] = in_sandbox(|sandbox| {
        medians(&field.contenders, 3, |contender| {
            let upstream = Upstream::start(link, [(TAG, &image)]);
            let server = field.start(contender, &upstream, Setup::default());
            let cold = pull(sandbox, &server, &image);
            if contender == Direct {
                return [cold, cold];
            }
            server.warm(&upstream, &image);
            [cold, upstream.unused_by(|| pull(sandbox, &server, &image))]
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

/// Returns the seconds that `ctr` ran.
fn pull(sandbox: &Sandbox, server: &Server, image: &Image) -> f64 {
    let url = format!("http://{}", server.addr);
    sandbox.write(format!("hosts/{REGISTRY}/hosts.toml"), format!("server = {url:?}\n[host.{url:?}]\n"));
    let containerd = Containerd::start(Release::System);
    let mut pull = containerd.pull(&sandbox.path("hosts"), &format!("{REGISTRY}/{REPOSITORY}:{TAG}"));
    // The cache and containerd each store the layers, and containerd unpacks them too.
    ready_page_cache(3 * LAYER_MIB.iter().sum::<usize>() * MIB);
    let time = seconds(|| pull.succeeds());
    let listing = containerd.ctr("images list").succeeds();
    assert!(listing.contains(&image.manifest.digest), "containerd got another image:\n{listing}");
    time
}
