//! Replicas over one store in memory, on a paused clock, so that each interleaving is exact and repeats.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use futures_util::stream;
use object_store::memory::InMemory;
use object_store::throttle::{ThrottleConfig, ThrottledStore};
use proptest::prelude::*;
use serde_json::json;
use tempfile::TempDir;
use tokio::time::sleep;

use super::client::{Client, seal, unseal};
use super::collect::collect;
use super::journal::trial::Trial;
use super::layout::{JOURNAL, KEPT, ObjectId};
use super::repository_state::PushedManifest;
use super::state::{Change, Object, Removal, State};
use super::{Bucket, BucketError, Result, journal};
use crate::oci::{Algorithm, Digest, IMAGE_CONFIG, Manifest, Reference, RemoteName, Repository};
use crate::storage::disk::{Limits, Referrer, Store};
use crate::util::task::Tasks;

/// Everything counts as old: the collector is as eager as any clock could make it.
const EVERYTHING: u64 = u64::MAX;

struct Disk(Arc<Store>, #[expect(dead_code)] TempDir);

fn disk() -> Disk {
    let directory = TempDir::new().unwrap();
    Disk(Store::open(directory.path(), Limits::NONE).unwrap(), directory)
}

async fn replica(objects: &Arc<InMemory>, disk: &Disk, delay: u64) -> Arc<Bucket> {
    let bucket = Bucket::join(Client::in_memory(objects, delay), &disk.0, Duration::ZERO).await.unwrap();
    bucket.journal.commit(|_| Ok(Vec::new())).await.unwrap();
    bucket
}

impl Client {
    /// Each of its requests takes effect after `delay` milliseconds.
    pub fn in_memory(objects: &Arc<InMemory>, delay: u64) -> Self {
        let delay = Duration::from_millis(delay);
        let config = ThrottleConfig {
            wait_delete_per_call: delay,
            wait_get_per_call: delay,
            wait_list_per_call: delay,
            wait_put_per_call: delay,
            ..Default::default()
        };
        let objects = Arc::new(ThrottledStore::new(objects.clone(), config));
        Self::new(
            objects,
            "s3://test/site".parse().unwrap(),
            Duration::from_secs(3600),
            |it| Box::pin(super::format::write_format(it)),
            &Tasks::default(),
        )
    }
}

impl Bucket {
    pub async fn in_memory(store: &Arc<Store>) -> Arc<Self> {
        Self::join(Client::in_memory(&Arc::default(), 0), store, Duration::ZERO).await.unwrap()
    }
}

fn app() -> Repository {
    "app".parse().unwrap()
}

fn manifest_of(config: &str) -> Arc<Manifest> {
    let digest = Digest::of(Algorithm::Sha256, config.as_bytes());
    let config = json!({"mediaType": IMAGE_CONFIG, "digest": digest, "size": config.len()});
    let bytes = Bytes::from(json!({"schemaVersion": 2, "config": config}).to_string());
    Arc::new(Manifest::parse(bytes.clone(), Digest::of(Algorithm::Sha256, &bytes), None).unwrap())
}

async fn upload(bucket: &Arc<Bucket>, text: &str) -> Result<()> {
    let bytes = stream::iter([Ok::<_, ()>(Bytes::from(text.to_owned()))]);
    let (piece, _) = bucket.uploads.receive(bytes, Algorithm::Sha256).await?;
    bucket.uploads.put_blob(&app(), piece.unwrap()).await
}

/// Reads the bucket alone, as a new replica would.
async fn is_whole(objects: &Arc<InMemory>, manifest: &Manifest) -> bool {
    let client = Client::in_memory(objects, 0);
    let state = journal::read_state(&client).await.unwrap();
    for (digest, object) in &state.objects {
        let found = client.read(&object.id.key(), 1 << 20).await.unwrap();
        assert!(found.is_some_and(|(bytes, _)| digest.matches(&bytes)), "the journal names a deleted object");
    }
    state.manifest(&app(), &Reference::Digest(manifest.digest.clone())).is_some()
        && state.is_sound(&manifest.digest)
        && state.lacking(&app(), manifest).is_empty()
}

#[tokio::test(start_paused = true)]
async fn however_collection_and_a_push_interleave_the_push_is_whole_or_refused() {
    let (disks, manifest) = ([disk(), disk()], manifest_of("config"));
    // The client either relies on an old upload, as after a HEAD, or uploads again.
    for uploads_again in [false, true] {
        let mut outcomes = [0, 0];
        // From a whole push between two steps of collection, to a whole collection between two of a push.
        for (push_step, collection_step) in [(2, 40), (4, 10), (10, 10), (10, 4), (40, 2)] {
            let span = 8 * push_step.max(collection_step) as i64;
            for head_start in (-span..span).step_by(push_step.max(collection_step) as usize / 2) {
                let objects = Arc::new(InMemory::new());
                let writer = replica(&objects, &disks[0], push_step).await;
                let collector = replica(&objects, &disks[1], collection_step).await;
                upload(&writer, "config").await.unwrap();

                let wait = |time: i64| sleep(Duration::from_millis(time.max(0) as u64));
                let push = async {
                    wait(head_start).await;
                    if uploads_again {
                        upload(&writer, "config").await?;
                    }
                    writer.repositories.put_manifest(&app(), &manifest, None).await
                };
                let collection = async {
                    wait(1 - head_start).await;
                    collect(&collector.journal, EVERYTHING).await.unwrap()
                };
                let is_acknowledged = tokio::join!(biased; push, collection).0.is_ok();
                let case = (uploads_again, push_step, collection_step, head_start);
                assert_eq!(is_whole(&objects, &manifest).await, is_acknowledged, "{case:?}");
                collect(&collector.journal, EVERYTHING).await.unwrap();
                assert_eq!(is_whole(&objects, &manifest).await, is_acknowledged, "{case:?}");
                outcomes[usize::from(is_acknowledged)] += 1;
            }
        }
        assert!(outcomes.iter().all(|&count| count > 10), "the race is not being run: {outcomes:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_upload_that_was_collected_before_its_commit_is_made_again_from_the_disk() {
    let (objects, disks) = (Arc::new(InMemory::new()), [disk(), disk()]);
    let (writer, collector) = (replica(&objects, &disks[0], 0).await, replica(&objects, &disks[1], 0).await);
    let bytes = stream::iter([Ok::<_, ()>(Bytes::from("config"))]);
    let piece = writer.uploads.receive(bytes, Algorithm::Sha256).await.unwrap().0.unwrap();
    assert_eq!(collect(&collector.journal, EVERYTHING).await.unwrap().objects, 1);

    assert!(matches!(
        collector.uploads.put_blob(&app(), piece.clone()).await,
        Err(BucketError::Unavailable(_))
    ));
    writer.uploads.put_blob(&app(), piece).await.unwrap();
    writer.repositories.put_manifest(&app(), &manifest_of("config"), None).await.unwrap();
    assert!(is_whole(&objects, &manifest_of("config")).await);
}

#[tokio::test(start_paused = true)]
async fn snapshots_keep_the_journal_short_and_lose_nothing_of_racing_writers() {
    let (objects, disks) = (Arc::new(InMemory::new()), [disk(), disk(), disk()]);
    let (one, other) = (replica(&objects, &disks[0], 2).await, replica(&objects, &disks[1], 3).await);
    let absent = replica(&objects, &disks[2], 0).await;
    let manifest = manifest_of("config");
    upload(&one, "config").await.unwrap();
    let tag_often = async |bucket: &Bucket, prefix: &str| {
        for number in 0..100 {
            let tag = format!("{prefix}{number}").parse().unwrap();
            bucket.repositories.put_manifest(&app(), &manifest, Some(&tag)).await.unwrap();
        }
    };
    tokio::join!(tag_often(&one, "a"), tag_often(&other, "b"));
    collect(&one.journal, EVERYTHING).await.unwrap();

    for bucket in [&one, &other, &absent] {
        bucket.follower.refresh().await.unwrap();
        assert_eq!(bucket.repositories.tags(&app()).len(), 200);
    }
    assert!(one.client.size_of(JOURNAL).await.unwrap().unwrap() < 80 << 10);
    assert_eq!(one.client.list(KEPT).await.unwrap().len(), 3, "a blob, a manifest and one snapshot");
    assert!(is_whole(&objects, &manifest).await);
}

#[tokio::test(start_paused = true)]
async fn a_settled_write_is_seen_by_a_replica_whenever_it_last_read() {
    let (disks, manifest) = ([disk(), disk()], manifest_of("config"));
    for read_after in 0..12 {
        let objects = Arc::new(InMemory::new());
        let (writer, reader) = (replica(&objects, &disks[0], 2).await, replica(&objects, &disks[1], 1).await);
        upload(&writer, "config").await.unwrap();
        let write = async {
            writer.repositories.put_manifest(&app(), &manifest, None).await.unwrap();
            writer.follower.settle().await;
        };
        let read = async {
            sleep(Duration::from_millis(read_after)).await;
            reader.follower.refresh().await.unwrap();
        };
        tokio::join!(write, read);
        if !reader.follower.is_current() {
            reader.follower.catch_up().await;
        }
        assert!(reader.repositories.contains(&app()), "{read_after}");
    }
}

#[tokio::test(start_paused = true)]
async fn without_a_sound_journal_nothing_is_collected_and_no_new_one_is_begun() {
    let (objects, disks) = (Arc::new(InMemory::new()), [disk(), disk()]);
    let bucket = replica(&objects, &disks[0], 0).await;
    upload(&bucket, "config").await.unwrap();
    let (sound, _) = bucket.client.read(JOURNAL, 1 << 20).await.unwrap().unwrap();
    let altered = String::from_utf8_lossy(&sound).replace("app", "apq");

    bucket.client.write(JOURNAL, altered.into()).await.unwrap();
    assert!(matches!(collect(&bucket.journal, EVERYTHING).await, Err(BucketError::Damaged(_))));
    bucket.client.delete(vec![JOURNAL.into()]).await.unwrap();
    let newcomer = Bucket::join(Client::in_memory(&objects, 0), &disks[1].0, Duration::ZERO).await.unwrap();
    assert!(matches!(collect(&newcomer.journal, EVERYTHING).await, Err(BucketError::Damaged(_))));
    assert_eq!(bucket.client.list(KEPT).await.unwrap().len(), 1);

    bucket.client.write(JOURNAL, sound).await.unwrap();
    newcomer.repositories.put_manifest(&app(), &manifest_of("config"), None).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn commits_that_share_a_write_each_decide_on_what_those_before_them_did() {
    let (objects, disks) = (Arc::new(InMemory::new()), [disk(), disk()]);
    let replicas = [replica(&objects, &disks[0], 10).await, replica(&objects, &disks[1], 7).await];
    // Takes the next number, unless all are taken.
    let take = |state: &State| match state.fence {
        0..60 => Ok(vec![Change::Fence(state.fence + 1)]),
        _ => Err(BucketError::Missing(digest(0))),
    };
    let began = tokio::time::Instant::now();
    let results = join_all((0..100).map(|number| replicas[number % 2].journal.commit(take))).await;
    assert_eq!(results.iter().filter(|it| matches!(it, Ok(true))).count(), 60);
    assert_eq!(results.iter().filter(|it| matches!(it, Err(BucketError::Missing(_)))).count(), 40);
    assert_eq!(journal::read_state(&replicas[0].client).await.unwrap().fence, 60);
    assert!(began.elapsed() < Duration::from_millis(200), "more than a few requests on the paused clock");
}

#[tokio::test(start_paused = true)]
async fn whenever_a_commit_is_cancelled_the_others_are_made_once() {
    let disk = disk();
    for cancel_after in 0..30 {
        let bucket = replica(&Arc::new(InMemory::new()), &disk, 10).await;
        let add = |amount| bucket.journal.commit(move |state| Ok(vec![Change::Fence(state.fence + amount)]));
        let cancelled = tokio::time::timeout(Duration::from_millis(cancel_after), add(100));
        let other = async |start| {
            sleep(Duration::from_millis(start)).await;
            assert!(add(1).await.unwrap());
        };
        let (first, _) = tokio::join!(biased; cancelled, join_all([0, 5, 15, 25].map(other)));
        let sum = journal::read_state(&bucket.client).await.unwrap().fence;
        assert!(sum == 104 || (sum == 4 && first.is_err()), "{sum} after {cancel_after} ms");
    }
}

fn digest(number: u8) -> Digest {
    Digest::of(Algorithm::Sha256, &[number])
}

/// Over so few names that changes meet.
fn any_change() -> impl Strategy<Value = Change> {
    (0..12, 0..2, 0..3_u8, 0..3_u8, 0..50_u64, any::<bool>()).prop_map(
        |(kind, name, one, other, at, is_set)| {
            let (repository, tag) =
                (format!("r{name}").parse().unwrap(), format!("t{other}").parse().unwrap());
            match kind {
                0 => Change::Object(
                    digest(one),
                    is_set.then(|| Object { id: ObjectId::new(at), size: 1, damaged: false }),
                ),
                1 => Change::Blob(repository, digest(one), is_set.then_some(at)),
                2 | 3 => {
                    let mut descriptor = manifest_of("config").descriptor();
                    descriptor.digest = digest(one);
                    let referrer = is_set.then(|| Referrer { subject: digest(other), descriptor });
                    let manifest = PushedManifest {
                        media_type: at.to_string(),
                        parts: vec![digest(other)],
                        referrer,
                        times: None,
                    };
                    Change::Manifest(repository, digest(one), Box::new(manifest))
                }
                4 => Change::DeleteManifest(repository, digest(one), at),
                5 => Change::DeleteRepository(repository),
                6 => Change::Removal(Removal {
                    at,
                    name: RemoteName::new("r.test".parse().unwrap(), repository),
                    tags: vec![tag],
                    content: Vec::new(),
                }),
                7 => Change::ExpireRemovals(at),
                8 => Change::Fence(at),
                _ => Change::Tag(repository, tag, is_set.then(|| digest(one))),
            }
        },
    )
}

fn state_after(changes: &[Change]) -> State {
    let mut state = State::default();
    changes.iter().for_each(|change| state.apply(change));
    state
}

proptest! {
    #[test]
    fn a_trial_sees_its_changes_and_leaves_none(
        before in prop::collection::vec(any_change(), 0..30),
        tried in prop::collection::vec(any_change(), 0..10),
    ) {
        let mut state = state_after(&before);
        let mut trial = Trial::new(&mut state);
        tried.iter().for_each(|change| trial.apply(change));
        prop_assert_eq!(format!("{:?}", trial.state()), format!("{:?}", state_after(&[&before[..], &tried].concat())));
        drop(trial);
        prop_assert_eq!(format!("{state:?}"), format!("{:?}", state_after(&before)));
    }

    #[test]
    fn the_indexes_agree_with_a_scan_and_with_a_snapshot(changes in prop::collection::vec(any_change(), 0..40)) {
        let state = state_after(&changes);
        let loaded: State = unseal(&seal(&state).unwrap()).unwrap();
        prop_assert_eq!(format!("{loaded:?}"), format!("{state:?}"));
        for (pushed, digest) in state.repositories.values().flat_map(|it| (0..3).map(move |n| (it, digest(n)))) {
            let tags = pushed.tags().iter().filter(|(_, target)| **target == digest);
            prop_assert!(tags.map(|(tag, _)| tag).eq(&pushed.tags_of(&digest)));
            let referrers = pushed.manifests().values().flat_map(|it| &it.referrer).filter(|it| it.subject == digest);
            prop_assert!(referrers.map(|it| &it.descriptor).eq(pushed.referrers(&digest)));
        }
    }

    #[test]
    fn a_sealed_document_with_any_byte_changed_is_refused(text in ".{0,40}", place: usize, flip in 1..=255_u8) {
        let mut bytes = seal(&text).unwrap().to_vec();
        prop_assert_eq!(unseal::<String>(&bytes), Some(text));
        let place = place % bytes.len();
        bytes[place] ^= flip;
        prop_assert_eq!(unseal::<String>(&bytes), None);
    }

    #[test]
    fn the_name_of_an_object_reads_back(born: u64, other in "[0-9a-f+/.-]{0,50}") {
        let id = ObjectId::new(born);
        prop_assert_eq!(ObjectId::try_from(id.to_string()), Ok(id));
        if let Ok(id) = ObjectId::try_from(other.clone()) {
            prop_assert_eq!(id.to_string(), other);
        }
    }
}
