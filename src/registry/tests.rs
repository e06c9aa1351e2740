//! The decisions of a read, in one process: a tier in memory, and a fake upstream on loopback.

use std::path::Path;
use std::time::Duration;

use tempfile::TempDir;
use testkit::{FakeRegistry, Image, Reply};

use super::*;
use crate::config::Registries;
use crate::hosted::DiskStore;
use crate::oci::Manifest;
use crate::proxy::Outcome;
use crate::proxy::download::DownloadOptions;
use crate::routing::{Policy, Unroutable};
use crate::storage::disk::Limits;
use crate::tiers::When;
use crate::tiers::in_memory::{MemoryTier, manifest};

const NAME: &str = "r.test/app";
const HOUR: Duration = Duration::from_secs(3600);
const ALWAYS_CHECK: ProxyOptions = ProxyOptions {
    tag_ttl: Duration::ZERO,
    strict_tags: false,
    prefetch: false,
    complete_images: false,
    offline: false,
    upstream_timeout: Duration::from_secs(30),
    downloads: DownloadOptions { bytes_per_second: None, parallel_ranges: false, forwards_ranges: true },
};

/// An upstream that has `app:v1`, and a data directory that successive readers share.
struct Site {
    upstream: FakeRegistry,
    store: Arc<Store>,
    _directory: TempDir,
}

impl Site {
    fn new() -> Self {
        let (upstream, directory) = (FakeRegistry::start(), TempDir::new().unwrap());
        upstream.add_image("app", "v1", &Image::small("first"));
        Self { upstream, store: Store::open(directory.path(), Limits::NONE).unwrap(), _directory: directory }
    }

    fn reader(&self, options: ProxyOptions, tiers: &[&Arc<MemoryTier>], deny: &[&str]) -> Reader {
        let yaml = format!("mirrors: {{r.test: {{endpoint: ['{}']}}}}", self.upstream.url(""));
        let deny: Vec<_> = deny.iter().map(|pattern| pattern.parse().unwrap()).collect();
        let load = move || {
            let registries = Registries::parse(&yaml, Path::new("test.yaml"))?.0.into();
            let policy = Policy { allow: Vec::new(), deny: deny.clone() };
            Ok((
                Resolver { registries, policy, no_default_endpoint: true, ..Resolver::default() },
                Vec::new(),
            ))
        };
        let (resolver, store) = (Watched::new("registries", load).unwrap(), self.store.clone());
        let tiers = Tiers::new(tiers.iter().map(|&tier| tier.clone() as _));
        Reader::new(
            &store,
            Arc::new(DiskStore::new(store.clone())),
            tiers,
            &resolver,
            PolicyOptions::none().unwrap(),
            options,
            &Tasks::default(),
        )
        .unwrap()
    }

    fn answer(&self, status: u16) {
        self.upstream.behave();
        self.upstream.answer("/manifests/", Reply::status(status));
    }
}

async fn read(reader: &Reader, reference: &str) -> Result<(Arc<Manifest>, Outcome), PullError> {
    let mut request = reader.own_request(Caller::Client, &NAME.parse().unwrap());
    let manifest = reader.manifest(&mut request, &reference.parse().unwrap(), false).await?;
    Ok((manifest, request.trace.outcome.unwrap()))
}

async fn outcome(reader: &Reader) -> Option<Outcome> {
    read(reader, "v1").await.ok().map(|(_, outcome)| outcome)
}

#[tokio::test]
async fn a_tag_is_checked_unless_it_is_fresh() {
    for (tag_ttl, second, requests) in [(HOUR, Outcome::Hit, 1), (Duration::ZERO, Outcome::Revalidated, 2)] {
        let site = Site::new();
        let reader = site.reader(ProxyOptions { tag_ttl, ..ALWAYS_CHECK }, &[], &[]);
        assert_eq!([outcome(&reader).await, outcome(&reader).await], [Some(Outcome::Miss), Some(second)]);
        assert_eq!(site.upstream.count("/manifests/"), requests);
    }
}

#[tokio::test]
async fn an_unconfirmed_tag_is_served_stale_unless_strict_tags_withdraws_it() {
    let stale = Some(Outcome::Stale);
    for (status, strict_tags, expected) in
        [(503, false, stale), (503, true, stale), (404, false, stale), (404, true, None), (403, true, None)]
    {
        let site = Site::new();
        let reader = site.reader(ProxyOptions { strict_tags, ..ALWAYS_CHECK }, &[], &[]);
        read(&reader, "v1").await.unwrap();
        site.answer(status);
        assert_eq!(outcome(&reader).await, expected, "{status}, strict: {strict_tags}");
        site.answer(503);
        assert_eq!(outcome(&reader).await, expected, "in a later outage");
    }
}

#[tokio::test]
async fn a_refused_name_gets_nothing_from_the_cache_a_tier_or_the_upstream() {
    let (site, tier) = (Site::new(), MemoryTier::new("tier", Some(&manifest("near")), None));
    let digest = read(&site.reader(ALWAYS_CHECK, &[], &[]), "v1").await.unwrap().0.digest.to_string();
    site.upstream.forget_requests();
    let reader = site.reader(ALWAYS_CHECK, &[&tier], &[NAME]);
    let is_forbidden = |error| matches!(error, Some(PullError::Unroutable(Unroutable::Forbidden(_))));
    for reference in ["v1", &digest] {
        assert!(is_forbidden(read(&reader, reference).await.err()));
    }
    assert!(is_forbidden(reader.for_peer(NAME.parse().unwrap(), true).err()));
    assert!(is_forbidden(reader.image_manifest(&format!("{NAME}:v2").parse().unwrap()).await.err()));
    assert!(reader.image_manifest(&format!("{NAME}@{digest}").parse().unwrap()).await.is_ok());
    assert_eq!((tier.questions().len(), site.upstream.count("/")), (0, 0));
}

#[tokio::test]
async fn a_manifest_by_digest_comes_from_a_tier_once_and_then_from_the_cache() {
    let (site, near) = (Site::new(), manifest("near"));
    let tier = MemoryTier::new("tier", Some(&near), None);
    let reader = site.reader(ALWAYS_CHECK, &[&tier], &[]);
    for expected in [Outcome::Miss, Outcome::Hit] {
        assert_eq!(read(&reader, &near.digest.to_string()).await.unwrap().1, expected);
    }
    assert_eq!((tier.questions(), site.upstream.count("/")), (vec![When::BeforeUpstream], 0));
}

#[tokio::test]
async fn a_tiers_tag_stands_if_it_is_fresh_or_the_upstream_is_down() {
    let near = manifest("near");
    for (confirmed_ago, status, expected) in [
        (Some(Duration::ZERO), 200, (true, Outcome::Miss)),
        (Some(HOUR), 200, (false, Outcome::Miss)),
        (None, 200, (false, Outcome::Miss)),
        (None, 503, (true, Outcome::Stale)),
    ] {
        let site = Site::new();
        let reader = site.reader(ALWAYS_CHECK, &[&MemoryTier::new("tier", Some(&near), confirmed_ago)], &[]);
        if status != 200 {
            site.answer(status);
        }
        let (found, outcome) = read(&reader, "v1").await.unwrap();
        assert_eq!((found.digest == near.digest, outcome), expected, "{confirmed_ago:?}, {status}");
    }
}

#[tokio::test]
async fn a_tier_is_asked_again_in_an_outage_but_not_after_a_404() {
    for (status, expected) in
        [(503, &[When::BeforeUpstream, When::InOutage][..]), (404, &[When::BeforeUpstream])]
    {
        let (site, tier) = (Site::new(), MemoryTier::new("empty", None, None));
        site.answer(status);
        assert_eq!(outcome(&site.reader(ALWAYS_CHECK, &[&tier], &[])).await, None);
        assert_eq!(tier.questions(), expected);
    }
}
