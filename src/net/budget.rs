//! Bounds the files and the memory that blob transfers take, however slowly their clients read.
//!
//! An HTTP/2 connection can always use what an HTTP/1.1 one would. For more, it draws on pools that all of
//! them share. So slow streams may slow other streams, but leave every connection a way forward.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_util::future::BoxFuture;
use http::{Method, Request};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Unsent chunks, of 128 KiB, that an HTTP/2 connection can always have.
const OWN_CHUNKS: usize = 3;
/// Beyond those, each stream can have one of these.
const SHARED_CHUNKS: usize = 256;

/// Given back when it is dropped.
pub type Allowance = [Option<OwnedSemaphorePermit>; 2];

pub fn is_blob_transfer<B>(request: &Request<B>) -> bool {
    request.method() != Method::HEAD && request.uri().path().contains("/blobs/")
}

/// The server's pools, and one connection's own.
#[derive(Clone)]
pub struct Budget {
    /// For one transfer on each connection.
    first_files: Arc<Semaphore>,
    more_files: Arc<Semaphore>,
    chunks: Arc<Semaphore>,
    own: Option<Own>,
}

#[derive(Clone)]
struct Own {
    file: Arc<Semaphore>,
    chunks: Arc<Semaphore>,
}

fn pool(size: usize) -> Arc<Semaphore> {
    Arc::new(Semaphore::new(size.max(1)))
}

impl Budget {
    /// Connections take half of `descriptors`. An eighth is left for upstreams and everything else.
    pub fn new(descriptors: usize) -> Self {
        let (first_files, more_files) = (pool(descriptors / 4), pool(descriptors / 8));
        Self { first_files, more_files, chunks: pool(SHARED_CHUNKS), own: None }
    }

    pub fn multiplexed(&self) -> Self {
        Self { own: Some(Own { file: pool(1), chunks: pool(OWN_CHUNKS) }), ..self.clone() }
    }

    /// Leave to open a blob's file.
    pub async fn file(&self) -> Allowance {
        let Some(own) = &self.own else { return [take(&self.first_files).await, None] };
        either(&self.more_files, [&own.file, &self.first_files]).await
    }

    /// `None` under HTTP/1, where hyper itself reads at most one chunk ahead.
    pub fn chunks(&self) -> Option<BudgetedChunks> {
        let own = self.own.as_ref()?.chunks.clone();
        Some(BudgetedChunks { pools: Arc::new([own, pool(1), self.chunks.clone()]), waiting: None })
    }
}

/// One stream's way to its chunks.
pub struct BudgetedChunks {
    /// The connection's, the stream's and the server's.
    pools: Arc<[Arc<Semaphore>; 3]>,
    waiting: Option<BoxFuture<'static, Allowance>>,
}

impl BudgetedChunks {
    pub fn poll_permit(&mut self, context: &mut Context<'_>) -> Poll<Allowance> {
        let waiting = self.waiting.get_or_insert_with(|| {
            let pools = self.pools.clone();
            Box::pin(async move { either(&pools[0], [&pools[1], &pools[2]]).await })
        });
        let permit = ready!(Pin::new(waiting).poll(context));
        self.waiting = None;
        Poll::Ready(permit)
    }
}

async fn take(pool: &Arc<Semaphore>) -> Option<OwnedSemaphorePermit> {
    pool.clone().acquire_owned().await.ok()
}

/// From `one`, or else from each of `both`.
async fn either(one: &Arc<Semaphore>, both: [&Arc<Semaphore>; 2]) -> Allowance {
    tokio::select! {
        biased;
        permit = take(one) => [permit, None],
        permits = async { [take(both[0]).await, take(both[1]).await] } => permits,
    }
}
