//! Interleavings that cannot be arranged from outside.

use std::time::Duration;

use bytes::Bytes;
use tempfile::TempDir;

use super::*;
use crate::oci::{Algorithm, Digest, Manifest, RemoteName, Repository};
use crate::util::task::Sink;

const BLOB_BYTES: u64 = 60 << 10;
/// With its record.
const BLOB_COST: u64 = 64 << 10;

fn open(blobs: u64) -> (TempDir, Arc<Store>) {
    let directory = TempDir::new().unwrap();
    let store =
        Store::open(directory.path(), Limits { cache_size: blobs * BLOB_COST, ..Limits::NONE }).unwrap();
    (directory, store)
}

fn name() -> RemoteName {
    "r.test/app".parse().unwrap()
}

fn blob(seed: u8) -> (Digest, Bytes) {
    let bytes = Bytes::from(vec![seed; BLOB_BYTES as usize]);
    (Digest::of(Algorithm::Sha256, &bytes), bytes)
}

fn cache(store: &Arc<Store>, seed: u8) -> std::io::Result<()> {
    let (digest, bytes) = blob(seed);
    let partial = store.partials.begin(&name(), &digest, Some(BLOB_BYTES))?;
    partial.write_at(&[bytes], 0)?;
    partial.commit(&digest, &Provenance { name: name(), supplier: None, media_type: None })
}

fn held(store: &Store) -> Vec<u8> {
    (0..10).filter(|&seed| store.blobs.contains(&name(), &blob(seed).0)).collect()
}

#[test]
fn a_use_after_the_candidates_were_listed_still_counts() {
    let (_directory, store) = open(3);
    (0..4).for_each(|seed| cache(&store, seed).unwrap());
    store.blobs.touch(&blob(1).0);
    cache(&store, 4).unwrap();
    assert_eq!(held(&store), [1, 3, 4]);
    assert_eq!(store.space.cached_bytes(), 3 * BLOB_COST);
}

#[test]
fn nothing_is_evicted_for_a_download_that_cannot_fit() {
    let (_directory, store) = open(2);
    (0..2).for_each(|seed| cache(&store, seed).unwrap());
    let _reading = store.blobs.find(&blob(0).0).unwrap();
    assert!(store.partials.begin(&name(), &blob(2).0, Some(BLOB_BYTES + 1)).is_err());
    assert_eq!(held(&store), [0, 1]);
}

#[test]
fn a_download_with_gaps_is_resumed_from_before_the_first() {
    let (directory, store) = open(2);
    let (digest, bytes) = blob(1);
    let partial = store.partials.begin(&name(), &digest, Some(BLOB_BYTES)).unwrap();
    partial.write_at(&[bytes.slice(..100)], 0).unwrap();
    partial.mark_whole_up_to(100).unwrap();
    partial.write_at(&[bytes.slice(..100)], 5000).unwrap();
    drop((partial, store));

    let store = Store::open(directory.path(), Limits::NONE).unwrap();
    assert!(store.partials.resume(&"r.test/other".parse().unwrap(), &digest).unwrap().is_none());
    let (_, length, hasher) = store.partials.resume(&name(), &digest).unwrap().unwrap();
    assert_eq!((length, hasher.digest()), (100, Digest::of(Algorithm::Sha256, &bytes[..100])));
}

#[test]
fn collection_never_takes_a_blob_from_a_manifest_that_was_accepted() {
    let (_directory, store) = open(1);
    let repository: Repository = "app".parse().unwrap();
    let push = |seed: u8| {
        let (digest, bytes) = blob(seed);
        let mut upload = store.uploads.start(&repository, Algorithm::Sha256).unwrap();
        upload.write(&[bytes]).unwrap();
        upload.finish(&repository, &digest).unwrap();
        let body = serde_json::json!({"schemaVersion": 2, "config": {"digest": digest}}).to_string();
        let manifest =
            Manifest::parse(body.clone().into(), Digest::of(Algorithm::Sha256, body.as_bytes()), None);
        store.repositories.put_manifest(&repository, &manifest.unwrap(), None).ok().map(|()| digest)
    };
    // With no grace at all, a push may lose its blob before its manifest, but never after.
    let accepted: Vec<Digest> = std::thread::scope(|scope| {
        let pushing = scope.spawn(|| (0..=u8::MAX).cycle().take(5000).filter_map(push).take(40).collect());
        while !pushing.is_finished() {
            store.collector.collect(Duration::ZERO).unwrap();
            std::thread::sleep(Duration::from_millis(2));
        }
        pushing.join().unwrap()
    });
    store.collector.collect(Duration::ZERO).unwrap();
    assert_eq!(accepted.len(), 40);
    assert!(accepted.iter().all(|digest| store.repositories.blob(&repository, digest).unwrap().is_some()));
}

#[test]
fn a_download_that_had_gaps_resumes_from_where_it_was_suspended() {
    let (_directory, store) = open(1);
    let (name, digest) = (name(), Digest::of(Algorithm::Sha256, &[0; 400]));
    let partial = store.partials.begin(&name, &digest, Some(400)).unwrap();
    partial.mark_whole_up_to(100).unwrap();
    partial.write_at(&[vec![0; 300].into()], 0).unwrap();
    partial.suspend(200);
    assert_eq!(store.partials.resume(&name, &digest).unwrap().unwrap().1, 200);
}
