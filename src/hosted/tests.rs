//! One suite for every [`HostedStore`]. The bucket is in memory here; `tests/bucket` has a real one.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use serde_json::json;
use tempfile::TempDir;

use super::*;
use crate::oci::{IMAGE_CONFIG, INDEX};
use crate::storage::disk::{Limits, Provenance, Store};
use crate::storage::s3::Bucket;

macro_rules! on_disk_and_s3 {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[tokio::test(start_paused = true)]
            async fn on_disk() {
                let (store, _directory) = super::store();
                super::$test(&super::DiskStore::new(store.clone()), &store).await;
            }

            #[tokio::test(start_paused = true)]
            async fn on_s3() {
                let (store, _directory) = super::store();
                let bucket = super::Bucket::in_memory(&store).await;
                super::$test(&super::S3Store::new(bucket, store.clone()), &store).await;
            }
        }
    )*};
}

on_disk_and_s3!(
    a_repository_exists_from_its_first_manifest,
    a_manifest_needs_its_parts_in_the_same_repository,
    deleting_a_tag_leaves_the_manifest_and_deleting_that_takes_its_tags,
    an_upload_goes_on_in_chunks_and_only_in_its_own_repository,
    wrong_bytes_are_never_stored,
    a_cached_blob_can_be_linked,
    children_and_referrers_are_stored_with_their_manifest,
);

fn store() -> (Arc<Store>, TempDir) {
    let directory = TempDir::new().unwrap();
    (Store::open(directory.path(), Limits::NONE).unwrap(), directory)
}

fn app() -> Repository {
    "app".parse().unwrap()
}

fn digest(bytes: &str) -> Digest {
    Digest::of(Algorithm::Sha256, bytes.as_bytes())
}

fn body(bytes: &'static str) -> ByteStream<'static> {
    stream::iter([Ok(Bytes::from(bytes))]).boxed()
}

fn manifest(document: serde_json::Value) -> Arc<Manifest> {
    let text = document.to_string();
    Arc::new(Manifest::parse(text.clone().into(), digest(&text), None).unwrap())
}

fn image(config: &str) -> serde_json::Value {
    let config = json!({ "mediaType": IMAGE_CONFIG, "digest": digest(config), "size": config.len() });
    json!({ "schemaVersion": 2, "config": config, "layers": [] })
}

fn reference(text: impl ToString) -> Reference {
    text.to_string().parse().unwrap()
}

async fn push(hosted: &dyn HostedStore, config: &'static str, tag: &str) -> Arc<Manifest> {
    let manifest = manifest(image(config));
    hosted.put_blob(&app(), &digest(config), body(config)).await.unwrap();
    hosted.put_manifest(&app(), &[], &manifest, Some(&tag.parse().unwrap())).await.unwrap();
    manifest
}

async fn tags(hosted: &dyn HostedStore) -> Vec<String> {
    hosted.tags(&app(), NamesQuery::ALL).await.unwrap().iter().map(Tag::to_string).collect()
}

async fn blob_size(hosted: &dyn HostedStore, repository: &str, content: &str) -> Option<u64> {
    match hosted
        .blob(&repository.parse().unwrap(), &digest(content), true, Lookup::Required)
        .await
        .unwrap()?
    {
        HostedBlob::OnDisk(stored) => Some(stored.size),
        HostedBlob::Remote(size) => size,
    }
}

async fn a_repository_exists_from_its_first_manifest(hosted: &dyn HostedStore, _: &Arc<Store>) {
    hosted.put_blob(&app(), &digest("one"), body("one")).await.unwrap();
    assert!(!hosted.has_repository(&app()));
    assert_eq!(
        (blob_size(hosted, "app", "one").await, blob_size(hosted, "other", "one").await),
        (Some(3), None)
    );

    let pushed = push(hosted, "one", "b").await;
    push(hosted, "two", "a").await;
    assert!(hosted.has_repository(&app()));
    assert_eq!(hosted.catalog(NamesQuery::ALL).await.unwrap(), [app()]);
    assert_eq!(tags(hosted).await, ["a", "b"]);
    assert_eq!(hosted.manifest(&app(), &reference("b")).await.unwrap().unwrap().bytes, pushed.bytes);
}

async fn a_manifest_needs_its_parts_in_the_same_repository(hosted: &dyn HostedStore, _: &Arc<Store>) {
    let (pushed, other) = (push(hosted, "one", "v1").await, "other".parse().unwrap());
    let refusal = hosted.put_manifest(&other, &[], &pushed, None).await;
    assert!(matches!(refusal, Err(WriteError::Missing(part)) if part == digest("one")));
    assert!(!hosted.has_repository(&other));
    assert_eq!(hosted.missing_parts(&other, &pushed).await.unwrap().len(), 1);
    assert!(hosted.part_sizes(&other, &pushed).await.unwrap().is_empty());

    assert!(hosted.link_blob(&other, &digest("one")).await.unwrap());
    assert_eq!(hosted.part_sizes(&other, &pushed).await.unwrap(), [(digest("one"), 3)].into());
    hosted.put_manifest(&other, &[], &pushed, None).await.unwrap();
}

async fn deleting_a_tag_leaves_the_manifest_and_deleting_that_takes_its_tags(
    hosted: &dyn HostedStore,
    _: &Arc<Store>,
) {
    let by_digest = reference(&push(hosted, "one", "a").await.digest);
    push(hosted, "one", "b").await;
    push(hosted, "two", "c").await;
    assert!(hosted.delete_manifest(&app(), &reference("a")).await.unwrap());
    assert!(hosted.manifest(&app(), &by_digest).await.unwrap().is_some());
    for existed in [true, false] {
        assert_eq!(hosted.delete_manifest(&app(), &by_digest).await.unwrap(), existed);
        assert_eq!(hosted.delete_blob(&app(), &digest("one")).await.unwrap(), existed);
    }
    assert_eq!(tags(hosted).await, ["c"]);
    assert_eq!(blob_size(hosted, "app", "one").await, None);
}

async fn an_upload_goes_on_in_chunks_and_only_in_its_own_repository(
    hosted: &dyn HostedStore,
    _: &Arc<Store>,
) {
    let chunk = |bytes, range| Chunk { bytes: body(bytes), range: Some(range), is_last: false };
    let id = hosted.start_upload(&app(), Algorithm::Sha256).await.unwrap();
    let resume = async || hosted.upload(&app(), id).await.unwrap();
    resume().await.unwrap().append(chunk("on", 0..2)).await.unwrap();
    assert!(hosted.upload(&"other".parse().unwrap(), id).await.unwrap().is_none());
    assert!(matches!(resume().await.unwrap().append(chunk("ce", 2..3)).await, Err(WriteError::WrongLength)));

    let upload = resume().await.unwrap().append(chunk("e", 2..3)).await.unwrap();
    assert_eq!(upload.length(), 3);
    upload.finish(&app(), &digest("one")).await.unwrap();
    assert_eq!(blob_size(hosted, "app", "one").await, Some(3));
    assert!(resume().await.is_none());
}

async fn wrong_bytes_are_never_stored(hosted: &dyn HostedStore, _: &Arc<Store>) {
    let refusal = hosted.put_blob(&app(), &digest("one"), body("two")).await;
    assert!(matches!(refusal, Err(WriteError::Upload(UploadError::WrongDigest { .. }))));
    let cut = body("one").chain(stream::iter([Err(io::ErrorKind::BrokenPipe.into())])).boxed();
    assert!(matches!(hosted.put_blob(&app(), &digest("one"), cut).await, Err(WriteError::Body(_))));
    assert_eq!((blob_size(hosted, "app", "one").await, blob_size(hosted, "app", "two").await), (None, None));
}

async fn a_cached_blob_can_be_linked(hosted: &dyn HostedStore, store: &Arc<Store>) {
    assert!(!hosted.link_blob(&app(), &digest("one")).await.unwrap());
    let provenance = Provenance { name: "r.test/app".parse().unwrap(), supplier: None, media_type: None };
    store.blobs.cache_bytes(b"one", &digest("one"), &provenance).unwrap();
    assert!(hosted.link_blob(&app(), &digest("one")).await.unwrap());
    assert_eq!(blob_size(hosted, "app", "one").await, Some(3));
}

async fn children_and_referrers_are_stored_with_their_manifest(hosted: &dyn HostedStore, _: &Arc<Store>) {
    hosted.put_blob(&app(), &digest("one"), body("one")).await.unwrap();
    let child = manifest(image("one"));
    let (children, subject) = ([child.descriptor()], json!({ "digest": digest("subject") }));
    let index = manifest(
        json!({ "schemaVersion": 2, "mediaType": INDEX, "manifests": children, "subject": subject }),
    );
    hosted.put_manifest(&app(), std::slice::from_ref(&child), &index, None).await.unwrap();
    assert!(hosted.manifest(&app(), &reference(&child.digest)).await.unwrap().is_some());
    let query = ReferrersQuery { last: None, artifact_type: None };
    assert_eq!(hosted.referrers(&app(), &digest("subject"), &query).await.unwrap(), [index.descriptor()]);
}
