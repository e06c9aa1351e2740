//! `/metrics`, and the dashboard and alerts that read it.

use std::collections::BTreeSet;

use regex::Regex;
use testkit::disk::flip_a_byte;
use testkit::{FakeRegistry, Image, KIB, MIB};

use crate::peers::support::Cluster;
use crate::site::{MINE, Site};
use crate::yaml;

#[test]
fn hits_misses_stale_answers_and_bytes_are_counted() {
    let site = Site::with_flags(&["--no-prefetch"]);
    let (gate, layer, manifest) = (&site.gate, site.layer().size(), site.image.manifest.size());
    site.pull_tag();
    site.pull_layer();
    gate.wait_until_cached(site.layer());
    site.pull_layer();
    gate.wait_for_metric("endpoint_up", 1);
    site.upstream.stop();
    site.pull_tag();

    gate.wait_for_metric(r#"requests_total kind="blob" cache="miss" status="2xx""#, 1);
    gate.wait_for_metric(r#"requests_total kind="blob" cache="hit""#, 1);
    gate.wait_for_metric(r#"requests_total kind="manifest" cache="stale""#, 1);
    gate.wait_for_metric(r#"request_duration_seconds_count kind="blob""#, 2);
    gate.wait_for_metric("served_bytes_total", 2 * (layer + manifest));
    gate.wait_for_metric("fetched_bytes_total", layer + manifest);
    gate.wait_for_metric("endpoint_up", 0);
    for probe in ["/healthz", "/readyz"] {
        gate.get(probe).has_status(200);
    }
}

#[test]
fn a_fallback_past_a_refused_login_is_counted_and_logged() {
    let mirror = FakeRegistry::start();
    mirror.require_login("robot", "hunter2");
    let site = Site::launched(Image::small("app"), |launch, upstream| {
        launch.registries(yaml::hub_at(&[&mirror, upstream])).arg("--no-prefetch")
    });
    site.pull_tag();
    site.gate.wait_for_metric(&format!("fallbacks_total endpoint={:?}", site.upstream.url("/v2")), 1);
    site.gate.wait_for_metric(
        &format!(r#"upstream_operations_total endpoint={:?} result="denied""#, mirror.url("/v2")),
        1,
    );
    site.gate.wait_for_log(&["WARN", "fell back", &mirror.host()]);
}

#[test]
fn clients_cannot_add_series() {
    // The guard refuses these registries before anything is dialled.
    let site = Site::launched(Image::small("app"), |launch, _| launch.with_default_endpoint());
    let unlisted = [(); 8].map(|()| FakeRegistry::start_on([127, 0, 0, 2]));
    let series_after = |numbers: std::ops::Range<usize>| {
        for number in numbers {
            let repo = site.gate.repo(&format!("name{number}")).ns(unlisted[number].host());
            repo.manifest(&format!("tag{number}")).is_error(403);
            site.gate.client().call(&format!("M{number}"), &format!("/path{number}")).send();
        }
        site.gate.get("/metrics");
        site.gate.samples().into_iter().map(|(series, _)| series).collect::<BTreeSet<_>>()
    };
    series_after(0..2);
    assert_eq!(series_after(2..4), series_after(4..8));
}

/// A server that has had something to count under every metric.
fn eventful() -> Site {
    let empty = FakeRegistry::start();
    let mut site = Site::launched(Image::small("app"), |launch, upstream| {
        launch.registries(yaml::hub_at(&[&empty, upstream])).args(["--cache-size", "1MiB"])
    });
    site.upstream.on("", |_, reply| {
        reply.header("ratelimit-remaining", "76;w=21600").header("ratelimit-limit", "100;w=21600")
    });
    site.pull();
    site.crowd_out(&site.cache_blob("evicted", 256 * KIB));
    site.app().pull_blob(&site.add_blob("too large", 2 * MIB));
    let mine = Image::small("mine");
    site.gate.repo(MINE).push("v1", &mine);
    flip_a_byte(&site.gate.kept_file(&mine.layers[0]));
    crate::command::run(&site.gate.launch(), &["verify"]).failed();
    site.gate.hang_up();
    site.gate.wait_for_log(&["reloaded"]);
    site
}

#[test]
fn quota_disk_evictions_and_damage_are_reported() {
    let Site { gate, .. } = &eventful();
    gate.wait_for_metric("upstream_quota_remaining", 76);
    gate.wait_for_metric("cache_limit_bytes", MIB);
    gate.wait_for_metric("uncached_blobs_total", 1);
    gate.wait_for_metric(r#"damaged_blobs_total tier="kept""#, 1);
    for metric in ["cache_bytes", "disk_free_bytes", "evictions_total", "evicted_bytes_total"] {
        assert!(gate.metric(metric) > 0.0, "{metric}");
    }
}

#[test]
fn every_metric_and_label_in_the_dashboard_and_the_alerts_exists() {
    let cluster = Cluster::start(2);
    cluster.cache_layer(1);
    let nowhere = testkit::ReservedPort::on_loopback();
    let replica = crate::site::pullgate()
        .args(["--bucket", "s3://images"])
        .env("AWS_ENDPOINT_URL", format!("http://{}", nowhere.addr))
        .env("AWS_ALLOW_HTTP", "true")
        .env("AWS_ACCESS_KEY_ID", "key")
        .env("AWS_SECRET_ACCESS_KEY", "secret")
        .start();
    let launch = crate::site::pullgate();
    let policy = launch.write("policy.yaml", "images: []");
    let under_policy = launch.arg("--policy").arg(policy).start();
    let samples =
        [&eventful().gate, &cluster.nodes[1], &replica, &under_policy].map(|it| it.samples()).concat();
    let selector = Regex::new(r"pullgate_(\w+)(?:\{([^}]*)\})?").unwrap();
    let label = Regex::new(r"(\w+)(?:=|!=)").unwrap();
    for file in [
        include_str!("../../../deploy/monitoring/alerts.yaml"),
        include_str!("../../../deploy/monitoring/dashboard.json"),
    ] {
        assert!(selector.is_match(file));
        for used in selector.captures_iter(file) {
            let found = samples.iter().find(|(series, _)| series.split('{').next() == Some(&used[1]));
            let (series, _) = found.unwrap_or_else(|| panic!("there is no {}", &used[0]));
            for label in label.captures_iter(used.get(2).map_or("", |labels| labels.as_str())) {
                let is_from_prometheus = matches!(&label[1], "job" | "instance");
                assert!(is_from_prometheus || series.contains(&format!("{}=", &label[1])), "{}", &used[0]);
            }
        }
    }
}
