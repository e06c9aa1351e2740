//! Somewhere nearer than the upstream that may have its content: the cluster's peers, or a bucket.
//!
//! Such a place only ever helps. It keeps its own deadlines, reports its own trouble, and answers
//! `None` to everything that it cannot supply. What it gives for a name must be linked to that name.

use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::Stream;
use futures_util::future::{BoxFuture, Either};

use crate::oci::{Digest, Manifest, RemoteName, Repository};
use crate::resolve::Route;
use crate::store::{Pointer, TagRecord};
use crate::upstream::{CHECK_DEADLINE, Cause, Failures};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum When {
    BeforeUpstream,
    /// The upstream has failed, or is slow to answer. This may be cancelled at any point.
    InOutage,
}

pub trait Nearby: Send + Sync {
    /// Begins a download's dealings with this place. `size` is what a manifest said.
    fn search(self: Arc<Self>, name: &RemoteName, digest: &Digest, size: Option<u64>) -> Box<dyn Search>;

    /// A manifest that has been checked against `digest`.
    fn manifest<'a>(
        &'a self,
        name: &'a RemoteName,
        digest: &'a Digest,
        when: When,
    ) -> BoxFuture<'a, Option<(Manifest, Place)>>;

    /// Where a pointer stands under the same rewrite. Before the upstream, an answer not confirmed
    /// within `--tag-ttl` is only a last resort. In an outage this is asked only if no copy is held.
    fn tag<'a>(
        &'a self,
        name: &'a RemoteName,
        pointer: &'a Pointer,
        rewritten: &'a Repository,
        when: When,
    ) -> BoxFuture<'a, Option<(Tagged, Place)>>;

    /// How much longer a tag check may take because this place is asked first.
    fn check_delay(&self, _name: &RemoteName, _pointer: &Pointer) -> Duration {
        Duration::ZERO
    }

    /// A blob or manifest has been linked to `name`. A blob is in the store. Must not wait.
    fn note_content(&self, _name: &RemoteName, _content: Content<'_>, _source: Option<&Source>) {}

    /// The upstream has given or confirmed a tag, or (`None`) withdrawn it under `--strict-tags`. Must not wait.
    fn note_tag(&self, _name: &RemoteName, _pointer: &Pointer, _tag: Option<(&TagRecord, &Arc<Manifest>)>) {}
}

/// Remembers, over one download, what has been tried. So it runs out of places in the end.
pub trait Search: Send + Sync {
    /// The blob from `offset` on. Called again if that supply has the wrong size or breaks off.
    fn open(&mut self, offset: u64, when: When) -> BoxFuture<'_, Option<(Supply, Place)>>;

    /// The download had the wrong digest. No place that contributed to it may be offered again.
    fn blame(&mut self);
}

pub struct Supply {
    /// Of the whole blob.
    pub size: Option<u64>,
    /// Fails rather than stalls.
    pub chunks: Pin<Box<dyn Stream<Item = io::Result<Bytes>> + Send + Sync>>,
}

pub struct Tagged {
    pub manifest: Arc<Manifest>,
    pub record: TagRecord,
    /// How long before the question the upstream confirmed it. `None` for a copy that may be stale.
    pub confirmed_ago: Option<Duration>,
}

pub enum Content<'a> {
    Blob(&'a Digest),
    Manifest(&'a Arc<Manifest>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Place {
    /// For logs, such as `peer 10.0.0.7:5000`.
    pub label: Arc<str>,
    /// The [`Route::supplier`] that the bytes first came from, if known.
    pub supplier: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    Upstream(Route),
    Nearby(Place),
}

impl Source {
    pub fn route(&self) -> Option<&Route> {
        match self {
            Self::Upstream(route) => Some(route),
            Self::Nearby(_) => None,
        }
    }

    pub fn supplier(&self) -> Option<String> {
        match self {
            Self::Upstream(route) => Some(route.supplier()),
            Self::Nearby(place) => place.supplier.clone(),
        }
    }

    /// The endpoint or place.
    pub fn label(&self) -> &str {
        match self {
            Self::Upstream(route) => route.endpoint.as_str(),
            Self::Nearby(place) => &place.label,
        }
    }
}

/// A verdict on a name is none: Docker Hub denies every name that it does not know.
fn is_out(failures: &Failures) -> bool {
    let has_no_endpoint = failures.0.is_empty();
    (has_no_endpoint || failures.is_outage() || failures.any(Cause::LoginRefused))
        && !failures.any(Cause::Loop)
}

/// The upstream's answer, or `None` if it is slow or out and there is somewhere else to look.
pub async fn unless_out<T>(
    upstream: impl Future<Output = Result<T, Failures>>,
    has_nearby: bool,
) -> Result<Option<T>, Failures> {
    let answer = upstream_or(upstream, std::future::ready(has_nearby.then_some(()))).await?;
    Ok(match answer {
        Either::Left(answer) => Some(answer),
        Either::Right(()) => None,
    })
}

/// Asks the upstream, and turns to `nearby` as well once it is slow or out.
pub async fn upstream_or<U, N>(
    upstream: impl Future<Output = Result<U, Failures>>,
    nearby: impl Future<Output = Option<N>>,
) -> Result<Either<U, N>, Failures> {
    let (mut upstream, mut nearby) = (pin!(upstream), pin!(nearby));
    let failures = tokio::select! {
        biased;
        result = &mut upstream => match result {
            Ok(answer) => return Ok(Either::Left(answer)),
            Err(failures) => failures,
        },
        found = async { tokio::time::sleep(CHECK_DEADLINE).await; nearby.as_mut().await } => {
            return match found {
                Some(found) => Ok(Either::Right(found)),
                None => upstream.await.map(Either::Left),
            };
        }
    };
    let found = if is_out(&failures) { nearby.await } else { None };
    found.map(Either::Right).ok_or(failures)
}
