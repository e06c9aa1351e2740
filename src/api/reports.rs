//! Decides when an exchange that has ended is reported: at once, or on a busy server with others.
//!
//! Between two system calls code runs from cold caches, so reporting many in a row costs a fraction.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::{Duration, Instant};

use http::request::Parts;
use parking_lot::Mutex;
use tokio::runtime::Handle;

use super::exchange::Exchange;
use super::status::Board;
use crate::util::task::Tasks;

/// An exchange that ends this soon after the last is queued, to be reported in a batch.
const BUSY_GAP: Duration = Duration::from_micros(500);
const MAX_WAIT: Duration = Duration::from_millis(10);
const MAX_WAITING: usize = 32;

/// Each with the time when it ended.
type Batch = Vec<(Box<Exchange>, Instant)>;

#[derive(Default)]
pub struct Reports {
    pub(super) board: Board,
    queue: Mutex<Queue>,
    /// Locked until its exchanges are reported, so that `flush` cannot return before.
    taken: Mutex<Batch>,
    tasks: Tasks,
}

#[derive(Default)]
struct Queue {
    waiting: Batch,
    busy_until: Option<Instant>,
    has_timer: bool,
}

impl Reports {
    pub fn new(tasks: &Tasks) -> Self {
        Self { tasks: tasks.clone(), ..Self::default() }
    }

    /// Afterwards the metrics and the board hold every exchange that has ended.
    pub(super) fn flush(&self) {
        let mut taken = self.taken.lock();
        std::mem::swap(&mut *taken, &mut self.queue.lock().waiting);
        taken.iter().for_each(|(exchange, ended)| exchange.report(&self.board, *ended));
        taken.clear();
    }

    fn add(self: &Arc<Self>, exchange: Box<Exchange>, now: Instant) {
        let mut queue = self.queue.lock();
        queue.waiting.push((exchange, now));
        let is_busy = queue.busy_until.replace(now + BUSY_GAP).is_some_and(|until| now < until);
        let may_wait = is_busy && queue.waiting.len() < MAX_WAITING;
        let needs_timer = may_wait && !std::mem::replace(&mut queue.has_timer, true);
        drop(queue);
        if needs_timer {
            Timer(self.clone()).start();
        } else if !may_wait {
            self.flush();
        }
    }
}

/// Flushes when it is dropped, which a shutdown does early.
struct Timer(Arc<Reports>);

impl Timer {
    fn start(self) {
        if Handle::try_current().is_ok() {
            self.0.tasks.clone().spawn("request log", async move {
                tokio::time::sleep(MAX_WAIT).await;
                drop(self);
            });
        }
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        self.0.queue.lock().has_timer = false;
        self.0.flush();
    }
}

/// What a connection's exchanges have in common.
pub struct ConnectionReporter {
    pub client: Arc<str>,
    pub reports: Arc<Reports>,
}

impl ConnectionReporter {
    pub fn open(self: &Arc<Self>, head: &Parts) -> Open {
        Open { exchange: Some(Exchange::begin(self.client.clone(), head)), reporter: self.clone() }
    }
}

/// An exchange under way. However it ends, dropping this has it reported.
pub struct Open {
    exchange: Option<Box<Exchange>>,
    reporter: Arc<ConnectionReporter>,
}

impl Drop for Open {
    fn drop(&mut self) {
        if let Some(exchange) = self.exchange.take() {
            self.reporter.reports.add(exchange, Instant::now());
        }
    }
}

impl Deref for Open {
    type Target = Exchange;

    fn deref(&self) -> &Exchange {
        self.exchange.as_ref().expect("only dropping takes it")
    }
}

impl DerefMut for Open {
    fn deref_mut(&mut self) -> &mut Exchange {
        self.exchange.as_mut().expect("only dropping takes it")
    }
}

#[cfg(test)]
mod tests {
    use super::super::exchange::tests::manifest_hit;
    use super::*;

    #[test]
    fn a_burst_is_reported_when_a_batch_is_full_when_time_is_up_and_when_the_runtime_ends() {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        let (reports, now) = (Arc::<Reports>::default(), Instant::now());
        let add = |count| (0..count).for_each(|_| reports.add(manifest_hit(), now));
        let reported = || reports.board.traffic().total.requests as usize;
        runtime.block_on(async {
            add(1);
            assert_eq!(reported(), 1);
            add(MAX_WAITING + 2);
            assert_eq!(reported(), 1 + MAX_WAITING);
            while reported() < 3 + MAX_WAITING {
                tokio::time::sleep(MAX_WAIT).await;
                assert!(now.elapsed().as_secs() < 60);
            }
            add(1);
        });
        assert_eq!(reported(), 3 + MAX_WAITING);
        drop(runtime);
        assert_eq!(reported(), 4 + MAX_WAITING);
    }
}
