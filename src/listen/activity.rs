//! Tells an idle or stalled client from one that is waiting for us.

use std::pin::Pin;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};
use std::time::Duration;

use http_body::{Body, Frame};
use parking_lot::Mutex;

/// Looking at flags a few times per time-out is cheaper than resetting a timer for every request.
const LOOKS_PER_TIMEOUT: u32 = 4;
const OUR_MOVE: u32 = u32::MAX;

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
    /// For each long reply under HTTP/2, how many looks have found it waiting for the client. One
    /// stream can stall there, and hold its blob, while the connection stays busy.
    streams: Option<Mutex<Vec<Weak<AtomicU32>>>>,
}

impl Activity {
    pub fn multiplexed() -> Self {
        Self { streams: Some(Mutex::default()), ..Self::default() }
    }

    fn has_stalled_stream(&self) -> bool {
        let Some(mut streams) = self.streams.as_ref().map(Mutex::lock) else { return false };
        streams.retain(|stream| stream.strong_count() > 0);
        let look = |looks: Arc<AtomicU32>| {
            looks.try_update(Relaxed, Relaxed, |n| (n != OUR_MOVE).then(|| n + 1)).ok()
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

/// A body that reports when it has nothing to give yet.
pub struct Watched<B> {
    body: B,
    activity: Arc<Activity>,
    waiting: Option<OurTurn>,
    looks: Option<Arc<AtomicU32>>,
}

impl<B> Watched<B> {
    pub fn new(body: B, turn: &OurTurn) -> Self {
        let looks = turn.0.streams.as_ref().map(|streams| {
            let (looks, mut streams) = (Arc::default(), streams.lock());
            if streams.len() == streams.capacity() {
                streams.retain(|stream| stream.strong_count() > 0);
            }
            streams.push(Arc::downgrade(&looks));
            looks
        });
        turn.0.bodies.fetch_add(1, Relaxed);
        Self { body, activity: turn.0.clone(), waiting: None, looks }
    }
}

impl<B> Drop for Watched<B> {
    fn drop(&mut self) {
        self.activity.bodies.fetch_sub(1, Relaxed);
    }
}

impl<B: Body + Unpin> Body for Watched<B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        let frame = Pin::new(&mut self.body).poll_frame(context);
        self.activity.note_progress();
        self.waiting = frame.is_pending().then(|| self.activity.our_turn());
        self.looks
            .iter()
            .for_each(|looks| looks.store(if frame.is_pending() { OUR_MOVE } else { 0 }, Relaxed));
        frame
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
        let mut body = Watched::new(http_body_util::Full::new(&b"unread"[..]), &activity.our_turn());
        let client = async {
            for second in 0..100 {
                activity.note_progress();
                if second < 20 {
                    body.frame().await;
                }
                sleep(Duration::from_secs(1)).await;
            }
        };
        tokio::select! { () = activity.lapsed(Duration::from_secs(8)) => {}, () = client => {} }
        assert!((27..=30).contains(&began.elapsed().as_secs()), "{:?}", began.elapsed());
    }
}
