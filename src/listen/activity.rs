//! Tells an idle or stalled client from one that is waiting for us.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::Duration;

use http_body::{Body, Frame};

/// Looking at flags a few times per time-out is cheaper than resetting a timer for every request.
const LOOKS_PER_TIMEOUT: u32 = 4;

#[derive(Default)]
pub struct Activity {
    progressed: AtomicBool,
    /// Requests on which the next move is ours.
    waiting_for_us: AtomicU32,
}

impl Activity {
    pub fn note_progress(&self) {
        self.progressed.store(true, Relaxed);
    }

    pub fn our_turn(self: &Arc<Self>) -> OurTurn {
        self.waiting_for_us.fetch_add(1, Relaxed);
        OurTurn(self.clone())
    }

    /// Ends when the client has let `timeout` pass without completing a request or taking a byte.
    pub async fn lapsed(&self, timeout: Duration) {
        let mut quiet = 0;
        while quiet < LOOKS_PER_TIMEOUT {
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
}

impl<B> Watched<B> {
    pub fn new(body: B, turn: &OurTurn) -> Self {
        Self { body, activity: turn.0.clone(), waiting: None }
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
        frame
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }
}
