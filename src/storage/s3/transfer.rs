//! Sends a file to the bucket in parts, even while it is still being written.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt, TryStreamExt};
use object_store::MultipartUpload;
use tokio::sync::{SemaphorePermit, watch};

use super::client::{Client, MEMORY_BYTES, count, count_bytes, failed};
use super::{BucketError, Result};
use crate::util::task::{Tasks, blocking};

const PART_BYTES: u64 = 8 << 20;
/// S3's limit.
const MAX_PARTS: u64 = 10_000;
const PARTS_AT_ONCE: usize = 3;

/// How much of a file has been written.
#[derive(Clone, Copy, Default)]
pub struct Extent {
    pub length: u64,
    pub is_whole: bool,
}

/// The bucket keeps the parts of an upload that is neither completed nor aborted.
struct Unfinished<'a>(Option<Box<dyn MultipartUpload>>, &'a Tasks);

impl Drop for Unfinished<'_> {
    fn drop(&mut self) {
        if let Some(mut upload) = self.0.take()
            && tokio::runtime::Handle::try_current().is_ok()
        {
            self.1.spawn_to_completion("aborting an upload", async move { upload.abort().await });
        }
    }
}

/// A request's first poll hashes its body for the signature, which is too long for a runtime thread.
async fn sign_and_send<T: Send + 'static>(mut request: BoxFuture<'static, T>) -> T {
    match blocking(move || (&mut request).now_or_never().ok_or(request)).await {
        Ok(answer) => answer,
        Err(request) => request.await,
    }
}

impl Client {
    pub async fn send_file(self: &Arc<Self>, key: &str, file: Arc<File>, length: u64) -> Result<()> {
        self.send_growing(key, file, watch::channel(Extent { length, is_whole: true }).1).await
    }

    pub async fn send_growing(
        self: &Arc<Self>,
        key: &str,
        file: Arc<File>,
        mut extent: watch::Receiver<Extent>,
    ) -> Result<()> {
        self.set_up().await?;
        let first = reach(&mut extent, PART_BYTES + 1).await?;
        if first.length <= PART_BYTES {
            let (bytes, _memory) = self.read_part(&file, 0, first.length).await?;
            let (client, key) = (self.clone(), key.to_owned());
            return sign_and_send(async move { client.write(&key, bytes).await }.boxed()).await;
        }
        let part_bytes = PART_BYTES.max(first.length.div_ceil(MAX_PARTS));
        let mut unfinished = Unfinished(None, &self.tasks);
        let upload = self.objects.put_multipart_opts(&self.path(key)?, Default::default()).await;
        let upload = unfinished.0.insert(upload.map_err(failed)?);
        let (mut sending, mut offset) = (FuturesUnordered::new(), 0);
        loop {
            if sending.len() >= PARTS_AT_ONCE {
                sending.try_next().await?;
            }
            let (start, end) = (offset, offset + part_bytes);
            let next = async {
                let end = reach(&mut extent, end).await?.length.min(end);
                self.read_part(&file, start, end).await
            };
            // Parts under way must go on meanwhile: they hold the memory that the next one waits for.
            let mut next = std::pin::pin!(next);
            let (bytes, memory) = loop {
                tokio::select! {
                    part = &mut next => break part?,
                    Some(sent) = sending.next() => sent?,
                }
            };
            if bytes.is_empty() {
                break;
            }
            offset += bytes.len() as u64;
            count_bytes("out", &bytes);
            let part = upload.put_part(bytes.into());
            sending.push(async move {
                let _memory = memory;
                sign_and_send(part).await.map_err(failed)
            });
        }
        sending.try_collect::<()>().await?;
        upload.complete().await.map_err(failed)?;
        unfinished.0 = None;
        count("write");
        Ok(())
    }

    async fn read_part(
        &self,
        file: &Arc<File>,
        start: u64,
        end: u64,
    ) -> Result<(Bytes, SemaphorePermit<'_>)> {
        let length = (end - start) as usize;
        let memory = self.memory.acquire_many(length.min(MEMORY_BYTES) as u32).await;
        let (memory, file) = (memory.map_err(std::io::Error::other)?, file.clone());
        let read = blocking(move || {
            // The allocator would keep freed buffers of this size for each thread that has had one.
            let mut bytes = memmap2::MmapMut::map_anon(length)?;
            file.read_exact_at(&mut bytes, start).map(|()| Bytes::from_owner(bytes))
        });
        Ok((read.await?, memory))
    }
}

async fn reach(extent: &mut watch::Receiver<Extent>, length: u64) -> Result<Extent> {
    let reached = extent.wait_for(|extent| extent.is_whole || extent.length >= length).await;
    reached.map(|extent| *extent).map_err(|error| BucketError::Disk(std::io::Error::other(error)))
}
