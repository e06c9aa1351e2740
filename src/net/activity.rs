//! Tells an idle or stalled client from one that is waiting for us.

use std::pin::Pin;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http_body::{Body, Frame};
use parking_lot::Mutex;

use super::budget::{Allowance, BudgetedChunks};

/// Looking at flags a few times per time-out is cheaper than resetting a timer for every request.
const LOOKS_PER_TIMEOUT: u32 = 4;

#[derive(Default)]
pub struct Activity {
    progressed: AtomicBool,
    /// Requests on which the next move is ours.
    waiting_for_us: AtomicU32,
    /// Replies that have begun and not ended.
    bodies: AtomicU32,
    rests_after_reply: AtomicBool,
    /// It has rested, and no request has come since.
    is_rested: AtomicBool,
    is_socket_full: AtomicBool,
    /// Under HTTP/2 one stream can stall, and hold its blob, while the connection stays busy.
    streams: Option<Mutex<Vec<Weak<Stream>>>>,
}

/// Lasts until the reply's last chunk is sent, which may be long after its body has ended.
#[derive(Default)]
struct Stream {
    unsent_chunks: AtomicU32,
    /// How many looks have found it waiting for the client to take a chunk.
    looks: AtomicU32,
}

impl Activity {
    pub fn multiplexed() -> Self {
        Self { streams: Some(Mutex::default()), ..Self::default() }
    }

    fn has_stalled_stream(&self) -> bool {
        let Some(mut streams) = self.streams.as_ref().map(Mutex::lock) else { return false };
        streams.retain(|stream| stream.strong_count() > 0);
        let look = |stream: Arc<Stream>| {
            (stream.unsent_chunks.load(Relaxed) > 0).then(|| stream.looks.fetch_add(1, Relaxed))
        };
        streams.iter().filter_map(Weak::upgrade).filter_map(look).max() >= Some(LOOKS_PER_TIMEOUT)
    }

    fn note_progress(&self) {
        self.progressed.store(true, Relaxed);
    }

    pub fn note_write(&self, is_taken: bool) {
        self.is_socket_full.store(!is_taken, Relaxed);
        if is_taken {
            self.note_progress();
        }
    }

    pub fn our_turn(self: &Arc<Self>) -> OurTurn {
        self.waiting_for_us.fetch_add(1, Relaxed);
        OurTurn(self.clone())
    }

    /// Said at each request.
    pub fn plan_rest(&self, after_reply: bool) {
        self.rests_after_reply.store(after_reply, Relaxed);
        self.is_rested.store(false, Relaxed);
    }

    /// True once, when a planned rest is due because every request has been answered.
    pub fn take_rest(&self) -> bool {
        self.rests_after_reply.load(Relaxed)
            && self.waiting_for_us.load(Relaxed) + self.bodies.load(Relaxed) == 0
            && !self.is_socket_full.load(Relaxed)
            && !self.is_rested.swap(true, Relaxed)
    }

    pub fn is_rested(&self) -> bool {
        self.is_rested.load(Relaxed)
    }

    /// Ends when the client has let `timeout` pass without completing a request or taking a byte.
    pub async fn lapsed(&self, timeout: Duration) {
        let mut quiet = 0;
        while quiet < LOOKS_PER_TIMEOUT && !self.has_stalled_stream() {
            tokio::time::sleep(timeout / LOOKS_PER_TIMEOUT).await;
            let is_alive = self.progressed.swap(false, Relaxed) || self.waiting_for_us.load(Relaxed) > 0;
            quiet = if is_alive { 0 } else { quiet + 1 };
        }
    }
}

pub struct OurTurn(Arc<Activity>);

impl Drop for OurTurn {
    fn drop(&mut self) {
        self.0.note_progress();
        self.0.waiting_for_us.fetch_sub(1, Relaxed);
    }
}

/// A body that reports when it has nothing to give yet, and stays within the server's budget.
pub struct Monitored<B> {
    body: B,
    activity: Arc<Activity>,
    waiting: Option<OurTurn>,
    stream: Option<Arc<Stream>>,
    file: Option<Arc<Allowance>>,
    chunks: Option<BudgetedChunks>,
    /// For the chunk that is being read.
    memory: Option<Allowance>,
}

impl<B> Monitored<B> {
    pub fn new(body: B, turn: &OurTurn) -> Self {
        let stream = turn.0.streams.as_ref().map(|streams| {
            let (stream, mut streams) = (Arc::default(), streams.lock());
            if streams.len() == streams.capacity() {
                streams.retain(|stream| stream.strong_count() > 0);
            }
            streams.push(Arc::downgrade(&stream));
            stream
        });
        turn.0.bodies.fetch_add(1, Relaxed);
        Self { body, activity: turn.0.clone(), waiting: None, stream, file: None, chunks: None, memory: None }
    }

    pub fn metered(mut self, file: Allowance, chunks: Option<BudgetedChunks>) -> Self {
        (self.file, self.chunks) = (Some(Arc::new(file)), chunks);
        self
    }

    fn track(&mut self, bytes: Bytes) -> Bytes {
        if self.stream.is_none() && self.file.is_none() {
            return bytes;
        }
        if let Some(stream) = &self.stream {
            stream.unsent_chunks.fetch_add(1, Relaxed);
        }
        let (stream, file) = (self.stream.clone(), self.file.clone());
        Bytes::from_owner(Unsent { bytes, stream, _file: file, _memory: self.memory.take() })
    }
}

/// A chunk, until hyper has written it.
struct Unsent {
    bytes: Bytes,
    stream: Option<Arc<Stream>>,
    /// A chunk for `sendfile` keeps its file open.
    _file: Option<Arc<Allowance>>,
    _memory: Option<Allowance>,
}

impl AsRef<[u8]> for Unsent {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Unsent {
    fn drop(&mut self) {
        if let Some(stream) = &self.stream {
            stream.unsent_chunks.fetch_sub(1, Relaxed);
            stream.looks.store(0, Relaxed);
        }
    }
}

impl<B> Drop for Monitored<B> {
    fn drop(&mut self) {
        self.activity.bodies.fetch_sub(1, Relaxed);
    }
}

impl<B: Body<Data = Bytes> + Unpin> Body for Monitored<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        let this = &mut *self;
        if let (Some(chunks), None) = (&mut this.chunks, &this.memory) {
            this.memory = Some(ready!(chunks.poll_permit(context)));
        }
        let frame = Pin::new(&mut this.body).poll_frame(context);
        this.activity.note_progress();
        this.waiting = frame.is_pending().then(|| this.activity.our_turn());
        frame.map_ok(|frame| frame.map_data(|bytes| this.track(bytes)))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }
}

#[cfg(test)]
mod tests {
    use http_body_util::BodyExt;
    use tokio::time::{Instant, sleep};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_stream_that_is_not_read_ends_a_connection_that_is_otherwise_busy() {
        let (activity, began) = (Arc::new(Activity::multiplexed()), Instant::now());
        let chunks = futures_util::stream::repeat_with(|| Ok::<_, ()>(Frame::data(Bytes::from("unread"))));
        let mut body = Monitored::new(http_body_util::StreamBody::new(chunks), &activity.our_turn());
        let client = async {
            let mut _unsent = None;
            for second in 0..100 {
                activity.note_progress();
                if second < 20 {
                    _unsent = body.frame().await;
                }
                sleep(Duration::from_secs(1)).await;
            }
        };
        tokio::select! { () = activity.lapsed(Duration::from_secs(8)) => {}, () = client => {} }
        assert!((27..=30).contains(&began.elapsed().as_secs()), "{:?}", began.elapsed());
    }
}
