//! Commands against an upstream that throttles or stumbles.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use testkit::{Image, Reply, ReservedPort, assert_mentions};

use super::support::{V1, ending, far_with, holds, image_set, unpack};
use crate::site::{APP, Site, hub, throttled, timed};
use crate::yaml;

/// `PULLGATE_SET_SIZE=3000 cargo test --test loopback large_set -- --nocapture` prints what a larger set takes.
#[test]
fn a_large_set_is_exported_with_every_signature_through_429s_and_503s() {
    let count = std::env::var("PULLGATE_SET_SIZE").map_or(300, |it| it.parse().unwrap());
    let (site, requests) = (Site::start(), AtomicUsize::new(0));
    let add = |number: usize| {
        let (repository, image) = (format!("team/app{}", number / 3), Image::small(&number.to_string()));
        let referrer = Image::referring_to(&image.manifest, "application/vnd.dev.sigstore.bundle.v0.3+json");
        let signature = Image::small(&format!("signature {number}"));
        site.upstream.add_image(&repository, &format!("1.{number}"), &image);
        site.upstream.add_image(&repository, &referrer.manifest.digest, &referrer);
        site.upstream.add_image(
            &repository,
            &format!("{}.sig", image.manifest.digest.replace(':', "-")),
            &signature,
        );
        [image, referrer, signature]
    };
    let images: Vec<_> = (0..count).flat_map(add).collect();
    // Single failures, and spells that outlast the one retry of a pull.
    let spell = Mutex::new((Instant::now(), Reply::status(503)));
    site.upstream.on("", move |_, reply| {
        let (number, mut spell) = (requests.fetch_add(1, Relaxed), spell.lock().unwrap());
        match number % 2000 {
            500 => *spell = (Instant::now() + Duration::from_millis(600), Reply::status(503)),
            1500 => *spell = (Instant::now() + Duration::from_secs(1), throttled(1)),
            _ => {}
        }
        match number % 97 {
            _ if Instant::now() < spell.0 => spell.1.clone(),
            1 => Reply::status(503),
            50 => Reply::status(429),
            _ => reply,
        }
    });
    let entries: String =
        (0..count / 3).map(|it| format!("- {{repository: team/app{it}, semver: '1'}}\n")).collect();
    site.gate.launch().write("set.yaml", image_set(&format!("images:\n{entries}")));
    let time = timed(|| drop(site.run("export -f set.yaml -o all.tar")));
    println!("{count} images: {time:?}, and at most {} MiB", site.gate.peak_memory() >> 20);
    let files: std::collections::HashSet<_> =
        unpack(&site.gate.launch().path("all.tar")).into_iter().map(|it| it.0).collect();
    let mut blobs = images.iter().flat_map(|image| image.blobs().chain([&image.manifest]));
    assert!(blobs.all(|blob| files.contains(&super::support::blob_path(blob))));
}

#[test]
fn a_command_waits_longer_than_a_pull_does_and_then_takes_the_tag_as_it_is_now() {
    let (site, moved) = (Site::start().warmed(), Image::small("moved"));
    site.upstream.add_image(APP, "v1", &moved);
    site.upstream.once("/manifests/v1", |_, _| throttled(4));
    assert_mentions(&site.run(&format!("warm {V1}")), &[&moved.manifest.digest]);
}

#[test]
fn a_wait_of_an_hour_is_a_failure_at_once() {
    let site = Site::start();
    site.upstream.answer("", throttled(3600));
    assert_mentions(&site.gate.launch().fails(&format!("warm {V1}")), &["429"]);
}

#[test]
fn an_image_whose_signatures_cannot_be_looked_up_fails_and_no_other_does() {
    let (site, other) = (Site::start(), Image::small("other"));
    site.upstream.add_image(APP, "v2", &other);
    let signatures = [site.sign(&site.image.manifest), site.sign(&other.manifest)];
    site.upstream.answer(&*signatures[0].tag, Reply::status(503));
    let (code, remarks) =
        ending(&site.gate.launch(), "export team/app:v1 team/app:v2 --skip-missing -o out.tar");
    assert_eq!(code, Some(3), "{remarks}");
    assert_mentions(&remarks, &[&format!("left out: {V1}: cannot look for its signatures"), "1 of 2"]);
    assert!(!holds(&unpack(&site.gate.launch().path("out.tar")), &site.image.manifest));
    signatures[1].are_served_by(&hub(&far_with(&site.gate.launch().path("out.tar")), APP));
}

#[test]
fn a_mirrors_word_on_signatures_counts_where_the_registry_cannot_be_reached() {
    let closed = ReservedPort::on_loopback();
    let site = Site::with_yaml(|upstream| {
        yaml::mirror("docker.io", &[upstream.url(""), format!("http://{}", closed.addr)])
    });
    let other = Image::small("other");
    site.upstream.add_image(APP, "v2", &other);
    let signatures = site.sign(&other.manifest);
    signatures.are_served_by(&hub(&far_with(&site.export("team/app:v1 team/app:v2")), APP));
}

#[test]
fn skip_missing_also_finds_a_lost_layer_of_a_set_that_is_larger_than_the_cache() {
    let (site, lost) = (Site::with_layer(2 << 20, &["--cache-size", "1MiB"]), Image::small("lost"));
    site.upstream.add_image(APP, "v2", &lost);
    site.upstream.answer(&*lost.layers[0].digest, Reply::status(404));
    let (code, remarks) =
        ending(&site.gate.launch(), "export team/app:v1 team/app:v2 --skip-missing -o out.tar");
    assert_eq!(code, Some(3), "{remarks}");
    hub(&far_with(&site.gate.launch().path("out.tar")), APP).pull("v1", &site.image);
    assert_eq!(ending(&site.gate.launch(), "export team/app:v2 --skip-missing -o none.tar").0, Some(1));
    assert!(!site.gate.launch().path("none.tar").exists());
}
