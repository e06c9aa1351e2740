//! The bodies of requests and replies.

use std::io;
use std::pin::Pin;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{Stream, StreamExt};
use http_body::{Body as _, Frame};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::time::timeout;

use crate::util::buffer::{Buffer, Full};
use crate::util::task::Tasks;

/// How long an unwanted body is read and thrown away.
const DISCARD_TIME: Duration = Duration::from_secs(5);
/// For all the large documents, such as listings, that were made for one reply and are not yet sent.
const MAX_UNSENT_BYTES: usize = 64 << 20;
const SMALL_BYTES: usize = 64 << 10;

static UNSENT_BYTES: AtomicUsize = AtomicUsize::new(0);

pub enum Body {
    Empty,
    Full(Bytes),
    /// An error aborts the reply, so that the client cannot take it for complete.
    Stream(BoxStream<'static, io::Result<Bytes>>),
}

impl http_body::Body for Body {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        match &mut *self {
            Self::Empty => Poll::Ready(None),
            Self::Full(bytes) => {
                let frame = counted(std::mem::take(bytes)).map(Frame::data);
                *self = Self::Empty;
                Poll::Ready(Some(frame))
            }
            Self::Stream(chunks) => chunks.poll_next_unpin(context).map_ok(Frame::data),
        }
    }

    fn is_end_stream(&self) -> bool {
        matches!(self, Self::Empty)
    }
}

/// Refuses a document that slow clients have left no room for. One that is shared costs nothing more.
fn counted(bytes: Bytes) -> io::Result<Bytes> {
    if bytes.len() <= SMALL_BYTES || !bytes.is_unique() {
        return Ok(bytes);
    }
    let before = UNSENT_BYTES.fetch_add(bytes.len(), Relaxed);
    let document = Unsent(bytes);
    if before >= MAX_UNSENT_BYTES {
        return Err(io::Error::other("too many large replies are waiting for slow clients"));
    }
    Ok(Bytes::from_owner(document))
}

struct Unsent(Bytes);

impl AsRef<[u8]> for Unsent {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Unsent {
    fn drop(&mut self) {
        UNSENT_BYTES.fetch_sub(self.0.len(), Relaxed);
    }
}

pub struct RequestBody {
    incoming: Incoming,
    stall_timeout: Duration,
    ended: bool,
}

impl RequestBody {
    pub fn new(incoming: Incoming, stall_timeout: Duration) -> Self {
        Self { ended: incoming.is_end_stream(), incoming, stall_timeout }
    }

    pub async fn next(&mut self) -> io::Result<Option<Bytes>> {
        while !self.ended {
            let frame = timeout(self.stall_timeout, self.incoming.frame()).await;
            self.ended = !matches!(frame, Ok(Some(Ok(_))));
            let frame = frame.map_err(|_| io::Error::new(io::ErrorKind::TimedOut, "the client stalled"))?;
            if let Some(Ok(chunk)) = frame.transpose().map_err(io::Error::other)?.map(Frame::into_data) {
                return Ok(Some(chunk));
            }
        }
        Ok(None)
    }

    pub fn chunks(&mut self) -> impl Stream<Item = io::Result<Bytes>> {
        stream::try_unfold(self, |body| async { Ok(body.next().await?.map(|chunk| (chunk, body))) })
    }

    pub async fn collect(&mut self, limit: usize) -> io::Result<Result<Buffer, Full>> {
        if self.incoming.size_hint().lower() > limit as u64 {
            return Ok(Err(Full::TooLarge(limit)));
        }
        let mut all = Buffer::new(limit);
        while let Some(chunk) = self.next().await? {
            if let Err(full) = all.extend(&chunk) {
                return Ok(Err(full));
            }
        }
        Ok(Ok(all))
    }

    /// Closing on a client that is still sending resets the connection, and it would never see our error.
    pub fn discard(mut self, tasks: &Tasks) {
        if !self.ended {
            tasks.spawn(
                "discarding a body",
                timeout(DISCARD_TIME, async move { while let Ok(Some(_)) = self.next().await {} }),
            );
        }
    }
}
