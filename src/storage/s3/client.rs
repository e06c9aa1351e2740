//! Objects by key: reading, writing on a condition, listing and deleting.

use std::error::Error;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use object_store::path::Path;
use object_store::{GetOptions, GetRange, ObjectStore, PutMode, PutOptions, UpdateVersion};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::{Mutex, Semaphore};
use tokio::time::Instant;

use super::throttle::Throttled;
use super::{BucketError, Result};
use crate::config::BucketAddress;
use crate::oci::{Algorithm, Digest, excerpt};
use crate::telemetry::metrics::METRICS;
use crate::util::task::Tasks;

/// Well above the largest snapshot that a replica could hold in memory.
const MAX_DOCUMENT_BYTES: u64 = 1 << 30;
/// For the parts of all transfers together.
pub const MEMORY_BYTES: usize = 48 << 20;

pub struct Client {
    pub objects: Arc<dyn ObjectStore>,
    pub address: BucketAddress,
    pub time_limit: Duration,
    /// For parts on their way to the bucket.
    pub memory: Semaphore,
    setup: Setup,
    pub tasks: Tasks,
}

/// Gives a new bucket its format, and checks that of any other.
pub type WriteFormat = for<'a> fn(&'a Client) -> BoxFuture<'a, Result<()>>;

struct Setup {
    write_format: WriteFormat,
    is_done: AtomicBool,
    /// The last attempt that failed, with when it began. Locked during an attempt.
    failure: Mutex<Option<(Instant, BucketError)>>,
}

/// An object's ETag.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Version(pub Option<String>);

pub enum Replaced {
    Written(Version),
    Conflict,
    Throttled,
}

pub struct Reading {
    /// Of the whole object.
    pub size: u64,
    pub version: Version,
    pub chunks: BoxStream<'static, Result<Bytes>>,
}

pub struct Listed {
    /// Without the prefix that was listed.
    pub name: String,
    pub size: u64,
    /// Milliseconds since 1970, by the bucket's clock.
    pub written: u64,
}

impl Client {
    pub fn new(
        objects: Arc<dyn ObjectStore>,
        address: BucketAddress,
        time_limit: Duration,
        write_format: WriteFormat,
        tasks: &Tasks,
    ) -> Self {
        Self {
            objects,
            address,
            time_limit,
            memory: Semaphore::new(MEMORY_BYTES),
            setup: Setup { write_format, is_done: false.into(), failure: Mutex::default() },
            tasks: tasks.clone(),
        }
    }

    /// Returns once the bucket has the format, which is written if the bucket is new.
    pub async fn set_up(&self) -> Result<()> {
        if self.setup.is_done.load(SeqCst) { Ok(()) } else { Box::pin(self.attempt_setup()).await }
    }

    async fn attempt_setup(&self) -> Result<()> {
        let asked = Instant::now();
        let mut failure = self.setup.failure.lock().await;
        match &*failure {
            _ if self.setup.is_done.load(SeqCst) => return Ok(()),
            // Otherwise each caller would wait for the timeouts of all those before it.
            Some((began, error)) if *began > asked => return Err(error.clone()),
            _ => {}
        }
        let began = Instant::now();
        let result = (self.setup.write_format)(self).await;
        self.setup.is_done.store(result.is_ok(), SeqCst);
        *failure = result.clone().err().map(|error| (began, error));
        result
    }

    pub fn path(&self, key: &str) -> Result<Path> {
        Path::parse(format!("{}{key}", self.address.prefix)).map_err(|error| failed(error.into()))
    }

    /// `None` if there is no such object, or it is still the version that `options` names.
    async fn get(&self, key: &str, options: GetOptions) -> Result<Option<Option<Reading>>> {
        let found = match self.objects.get_opts(&self.path(key)?, options).await {
            Err(object_store::Error::NotModified { .. }) => None,
            Err(error) if is_absence(&error) => Some(None),
            found => Some(Some(found.map_err(failed)?)),
        };
        count("read");
        Ok(found.map(|found| {
            found.map(|found| Reading {
                size: found.meta.size,
                version: Version(found.meta.e_tag.clone()),
                chunks: found.into_stream().map_err(failed).inspect_ok(|it| count_bytes("in", it)).boxed(),
            })
        }))
    }

    pub async fn open(&self, key: &str, offset: u64) -> Result<Option<Reading>> {
        let range = (offset > 0).then_some(GetRange::Offset(offset));
        Ok(self.get(key, GetOptions { range, ..Default::default() }).await?.flatten())
    }

    pub async fn size_of(&self, key: &str) -> Result<Option<u64>> {
        let found = self.get(key, GetOptions { head: true, ..Default::default() }).await?;
        Ok(found.flatten().map(|found| found.size))
    }

    pub async fn read(&self, key: &str, limit: u64) -> Result<Option<(Bytes, Version)>> {
        match self.open(key, 0).await? {
            Some(reading) => reading.whole(key, limit).await.map(Some),
            None => Ok(None),
        }
    }

    /// The value is `None` if the object is damaged.
    pub async fn read_sealed<T: DeserializeOwned>(&self, key: &str) -> Result<Option<(Option<T>, Version)>> {
        Ok(self.read(key, MAX_DOCUMENT_BYTES).await?.map(|(bytes, version)| (unseal(&bytes), version)))
    }

    /// An object that must exist. `None` if it is still the version `known`.
    pub async fn read_changed(&self, key: &str, known: Option<&Version>) -> Result<Option<(Bytes, Version)>> {
        let if_none_match = known.and_then(|version| version.0.clone());
        match self.get(key, GetOptions { if_none_match, ..Default::default() }).await? {
            Some(Some(reading)) => reading.whole(key, MAX_DOCUMENT_BYTES).await.map(Some),
            Some(None) => Err(BucketError::Damaged(key.into())),
            None => Ok(None),
        }
    }

    pub async fn write(&self, key: &str, bytes: Bytes) -> Result<()> {
        self.set_up().await?;
        self.put(key, bytes, PutMode::Overwrite.into()).await.map(drop)
    }

    /// Writes if the object is still the version `expected`, or for `None` does not exist. A refusal
    /// may follow a first try that succeeded unseen, so it says only that the object has changed.
    pub async fn replace(
        &self,
        key: &str,
        expected: Option<&Version>,
        bytes: Bytes,
    ) -> Result<Option<Version>> {
        self.set_up().await?;
        self.put(key, bytes, put_mode(expected).into()).await
    }

    /// Like [`Self::replace`], for a caller that would write something else after backing off.
    pub async fn try_replace(&self, key: &str, expected: &Version, bytes: Bytes) -> Result<Replaced> {
        self.set_up().await?;
        let (mut options, throttled) = (PutOptions::from(put_mode(Some(expected))), Throttled::default());
        options.extensions.insert(throttled.clone());
        match self.put(key, bytes, options).await? {
            Some(version) => Ok(Replaced::Written(version)),
            None if throttled.is_set() => Ok(Replaced::Throttled),
            None => Ok(Replaced::Conflict),
        }
    }

    /// Does not wait for the format, so it is only for setting the bucket up and for testing its server.
    pub async fn put(&self, key: &str, bytes: Bytes, options: PutOptions) -> Result<Option<Version>> {
        use object_store::Error::{AlreadyExists, Precondition};
        let is_conditional = options.mode != PutMode::Overwrite;
        let throttled = options.extensions.get::<Throttled>().cloned();
        let written = match self.objects.put_opts(&self.path(key)?, bytes.clone().into(), options).await {
            Err(_) if throttled.is_some_and(|it| it.is_set()) => None,
            Err(AlreadyExists { .. } | Precondition { .. }) if is_conditional => None,
            written => Some(Version(written.map_err(failed)?.e_tag)),
        };
        count(if written.is_some() { "write" } else { "conflict" });
        count_bytes("out", &bytes);
        Ok(written)
    }

    /// Everything under `directory`, which has no slash at its end.
    pub async fn list(&self, directory: &str) -> Result<Vec<Listed>> {
        self.listing(directory)?.try_collect().await.inspect(|_| count("list"))
    }

    pub fn listing(&self, directory: &str) -> Result<BoxStream<'static, Result<Listed>>> {
        let path = self.path(directory)?;
        let listed = self.objects.list(Some(&path)).map_ok(move |object| Listed {
            name: object.location.as_ref().get(path.as_ref().len() + 1..).unwrap_or_default().into(),
            size: object.size,
            written: object.last_modified.timestamp_millis().try_into().unwrap_or(0),
        });
        Ok(listed.map_err(failed).boxed())
    }

    pub async fn is_empty(&self, directory: &str) -> Result<bool> {
        self.listing(directory)?.try_next().await.map(|first| first.is_none()).inspect(|_| count("list"))
    }

    pub async fn delete(&self, keys: Vec<String>) -> Result<()> {
        self.set_up().await?;
        self.delete_unchecked(keys).await
    }

    /// Does not wait for the format.
    pub async fn delete_unchecked(&self, keys: Vec<String>) -> Result<()> {
        let paths = keys.iter().map(|key| self.path(key)).collect::<Result<Vec<_>>>()?;
        let mut deleted = self.objects.delete_stream(stream::iter(paths).map(Ok).boxed());
        while let Some(result) = deleted.next().await {
            match result {
                Err(error) if !is_absence(&error) => return Err(failed(error)),
                _ => count("delete"),
            }
        }
        Ok(())
    }
}

impl Reading {
    async fn whole(mut self, key: &str, limit: u64) -> Result<(Bytes, Version)> {
        if self.size > limit {
            return Err(BucketError::Damaged(key.into()));
        }
        let mut bytes = Vec::with_capacity(self.size as usize);
        while let Some(chunk) = self.chunks.try_next().await? {
            bytes.extend_from_slice(&chunk);
        }
        Ok((bytes.into(), self.version))
    }
}

/// The condition that an object is the version `expected`, or for `None` does not exist.
pub fn put_mode(expected: Option<&Version>) -> PutMode {
    expected
        .map_or(PutMode::Create, |it| PutMode::Update(UpdateVersion { e_tag: it.0.clone(), version: None }))
}

/// JSON under a line with its digest.
pub fn seal(value: &impl Serialize) -> Result<Bytes> {
    let json = serde_json::to_string(value).map_err(std::io::Error::from)? + "\n";
    Ok(format!("{}\n{json}", Digest::of(Algorithm::Sha256, json.as_bytes())).into())
}

pub fn unseal<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    let (digest, json) = str::from_utf8(bytes).ok()?.split_once('\n')?;
    digest.parse::<Digest>().ok()?.matches(json.as_bytes()).then(|| serde_json::from_str(json).ok())?
}

fn is_absence(error: &object_store::Error) -> bool {
    matches!(error, object_store::Error::NotFound { .. }) && !error.to_string().contains("NoSuchBucket")
}

pub fn count(outcome: &'static str) {
    METRICS.bucket_operations.get_or_create(&[("outcome", outcome)]).inc();
}

pub fn count_bytes(direction: &'static str, bytes: &Bytes) {
    METRICS.bucket_bytes.get_or_create(&[("direction", direction)]).inc_by(bytes.len() as u64);
}

pub fn failed(error: object_store::Error) -> BucketError {
    count("error");
    BucketError::Unavailable(describe(&error))
}

/// Only the code and message of a reply: the rest can quote the request, and so a session token.
pub fn describe(error: &object_store::Error) -> String {
    let causes = std::iter::successors(Some(error as &(dyn Error + 'static)), |&it| it.source());
    let text = causes.last().map(ToString::to_string).unwrap_or_default();
    let field = |name: &str| Some(text.split_once(&format!("<{name}>"))?.1.split_once('<')?.0);
    excerpt(&match field("Code") {
        Some(code) => format!("{code}: {}", field("Message").unwrap_or_default()),
        None => text.split('<').next().unwrap_or_default().into(),
    })
}
