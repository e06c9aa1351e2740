//! The part of a blob that the disk does not take. Its readers share one transfer, through a window in memory.
//!
//! The window moves at the pace of its slowest reader. Those that hold the others up for too long get a window and a
//! transfer of their own. All of the blob is hashed, whatever range is wanted.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep_until, timeout_at};

use super::transfer::Transfer;
use crate::oci::Hasher;
use crate::util::task::{Tasks, blocking};

const WINDOW_BYTES: usize = 8 << 20;
/// For all windows together. Beyond it each has room for one chunk.
const TOTAL_BYTES: usize = 32 << 20;
/// A chunk keeps a network buffer alive, however little of it is used.
const MIN_CHUNK_COST: usize = 8 << 10;
/// How long faster readers wait while [`WINDOW_BYTES`] pass.
const MAX_HOLD_UP: Duration = Duration::from_secs(2);
/// How long the first bytes stay, for clients that were started at the same time.
const GATHER_TIME: Duration = Duration::from_millis(500);
/// A smaller blob costs less to fetch again than to wait for.
const MIN_GATHER_BYTES: u64 = 1 << 20;

static TOTAL: AtomicUsize = AtomicUsize::new(0);

pub struct Overflow {
    tasks: Tasks,
    position: u64,
    /// Of the bytes before `position`.
    hasher: Hasher,
    gather_until: Instant,
    /// The download's own transfer at first, and then a pattern for others.
    transfer: Mutex<Transfer>,
    latest: Mutex<Weak<Window>>,
}

impl Overflow {
    pub fn new(tasks: Tasks, position: u64, hasher: Hasher, transfer: Transfer) -> Self {
        let is_large = transfer.size.is_some_and(|size| size >= MIN_GATHER_BYTES);
        let gather_until = Instant::now() + if is_large { GATHER_TIME } else { Duration::ZERO };
        Self { tasks, position, hasher, gather_until, transfer: transfer.into(), latest: Mutex::default() }
    }

    pub async fn gather(&self) {
        if self.gather_until > Instant::now() {
            sleep_until(self.gather_until).await;
        }
    }

    /// A reader from the first byte that is not on disk.
    pub fn join(&self) -> WindowReader {
        let mut latest = self.latest.lock();
        if let Some(reader) = latest.upgrade().and_then(|window| window.join(self.position)) {
            return reader;
        }
        let window = Window::new(self.position, self.hasher.clone(), self.gather_until);
        let reader = window.join(self.position).expect("a new window begins there");
        let mut pattern = self.transfer.lock();
        let another = pattern.another(self.position);
        window.start(std::mem::replace(&mut *pattern, another), &self.tasks);
        *latest = Arc::downgrade(&window);
        reader
    }
}

struct Chunk {
    start: u64,
    bytes: Bytes,
    /// Of all that came before.
    hasher: Hasher,
}

impl Chunk {
    fn end(&self) -> u64 {
        self.start + self.bytes.len() as u64
    }

    fn cost(&self) -> usize {
        self.bytes.len().max(MIN_CHUNK_COST)
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        TOTAL.fetch_sub(self.cost(), Relaxed);
    }
}

struct Window {
    state: Mutex<State>,
    /// Wakes the readers.
    grown: watch::Sender<()>,
    /// Wakes the task that fetches.
    read: Notify,
    gather_until: Instant,
}

struct State {
    chunks: VecDeque<Chunk>,
    /// The offset after the last chunk, and the hash up to there.
    head: (u64, Hasher),
    /// Each reader's next offset.
    positions: HashMap<u64, u64>,
    /// Where the readers that fell behind go on.
    moved: HashMap<u64, WindowReader>,
    readers_so_far: u64,
    /// `Ok` once the digest has matched.
    end: Option<Result<(), String>>,
}

impl State {
    fn start(&self) -> u64 {
        self.chunks.front().map_or(self.head.0, |chunk| chunk.start)
    }

    fn is_full(&self) -> bool {
        let cost: usize = self.chunks.iter().map(Chunk::cost).sum();
        cost >= WINDOW_BYTES || (cost > 0 && TOTAL.load(Relaxed) >= TOTAL_BYTES)
    }
}

enum Step {
    Fetch,
    /// A reader wants more, and the window is full.
    HoldUp,
    Wait,
    Stop,
}

impl Window {
    fn new(position: u64, hasher: Hasher, gather_until: Instant) -> Arc<Self> {
        let (chunks, positions, moved) = Default::default();
        let state =
            State { chunks, head: (position, hasher), positions, moved, readers_so_far: 0, end: None };
        Arc::new(Self {
            state: state.into(),
            grown: watch::Sender::new(()),
            read: Notify::new(),
            gather_until,
        })
    }

    /// `None` if the window has passed that offset, or failed.
    fn join(self: &Arc<Self>, position: u64) -> Option<WindowReader> {
        let mut state = self.state.lock();
        if position < state.start() || matches!(state.end, Some(Err(_))) {
            return None;
        }
        state.readers_so_far += 1;
        let id = state.readers_so_far;
        state.positions.insert(id, position);
        self.read.notify_one();
        Some(WindowReader { window: self.clone(), id, grown: self.grown.subscribe() })
    }

    fn start(self: &Arc<Self>, mut transfer: Transfer, tasks: &Tasks) {
        /// Also after a panic or at shutdown, so that no reader waits for ever.
        struct Ending(Arc<Window>);
        impl Drop for Ending {
            fn drop(&mut self) {
                self.0.state.lock().end.get_or_insert_with(|| Err("the download was abandoned".into()));
                self.0.grown.send_replace(());
            }
        }
        transfer.is_paced_by_client = true;
        let (ending, own_tasks) = (Ending(self.clone()), tasks.clone());
        tasks.spawn("uncached download", async move {
            let window = &ending.0;
            let end = window.fetch(transfer, &own_tasks).await;
            window.state.lock().end = end;
            window.grown.send_replace(());
            sleep_until(window.gather_until).await;
        });
    }

    fn next_step(&self) -> Step {
        let (mut state, is_gathering) = (self.state.lock(), Instant::now() < self.gather_until);
        let Some(slowest) = state.positions.values().copied().min() else {
            if is_gathering {
                return Step::Wait;
            }
            state.end = Some(Err("nobody was reading it".into()));
            return Step::Stop;
        };
        while state.chunks.pop_front_if(|chunk| !is_gathering && chunk.end() <= slowest).is_some() {}
        match (state.positions.values().any(|&position| position >= state.head.0), state.is_full()) {
            (true, false) => Step::Fetch,
            (true, true) if !is_gathering => Step::HoldUp,
            _ => Step::Wait,
        }
    }

    /// `None` if every reader has left.
    async fn fetch(&self, mut transfer: Transfer, tasks: &Tasks) -> Option<Result<(), String>> {
        let (mut held_up, mut passed) = (Duration::ZERO, 0);
        loop {
            let began = Instant::now();
            match self.next_step() {
                Step::Stop => return None,
                Step::Wait if began < self.gather_until => {
                    _ = timeout_at(self.gather_until, self.read.notified()).await
                }
                Step::Wait => self.read.notified().await,
                Step::HoldUp if held_up >= MAX_HOLD_UP => {
                    self.leave_behind(&transfer, tasks);
                    held_up = Duration::ZERO;
                }
                Step::HoldUp => {
                    let _ = timeout_at(began + (MAX_HOLD_UP - held_up), self.read.notified()).await;
                    held_up += began.elapsed();
                }
                Step::Fetch => match transfer.next(u64::MAX).await {
                    Ok(Some(bytes)) => {
                        passed += bytes.len();
                        if passed >= WINDOW_BYTES {
                            (held_up, passed) = (Duration::ZERO, 0);
                        }
                        self.add(bytes).await;
                    }
                    Ok(None) => return Some(transfer.check(&self.state.lock().head.1)),
                    Err(failures) => return Some(Err(failures.to_string())),
                },
            }
        }
    }

    async fn add(&self, bytes: Bytes) {
        let (start, hasher) = self.state.lock().head.clone();
        let (mut after, hashed) = (hasher.clone(), bytes.clone());
        let after = blocking(move || {
            after.update(&hashed);
            after
        });
        let (after, chunk) = (after.await, Chunk { start, bytes, hasher });
        TOTAL.fetch_add(chunk.cost(), Relaxed);
        let mut state = self.state.lock();
        state.head = (chunk.end(), after);
        state.chunks.push_back(chunk);
        self.grown.send_replace(());
    }

    /// Moves the readers in the older half of the window to a new one.
    fn leave_behind(&self, transfer: &Transfer, tasks: &Tasks) {
        let state = &mut *self.state.lock();
        let Some(oldest) = state.chunks.front() else { return };
        let (window, middle) = (
            Self::new(oldest.start, oldest.hasher.clone(), Instant::now()),
            oldest.start.midpoint(state.head.0),
        );
        for (id, position) in state.positions.extract_if(|_, position| *position <= middle) {
            state.moved.extend(window.join(position).map(|reader| (id, reader)));
        }
        window.start(transfer.another(oldest.start), tasks);
        self.grown.send_replace(());
    }
}

pub struct WindowReader {
    window: Arc<Window>,
    id: u64,
    grown: watch::Receiver<()>,
}

impl WindowReader {
    /// The next bytes, with their offset. `None` only once the whole blob has been verified.
    pub async fn next(&mut self) -> io::Result<Option<(u64, Bytes)>> {
        loop {
            let moved = self.window.state.lock().moved.remove(&self.id);
            if let Some(moved) = moved {
                *self = moved;
            } else if let Some(next) = self.take() {
                return next;
            } else {
                let _ = self.grown.changed().await;
            }
        }
    }

    /// `None` if it has to wait.
    fn take(&self) -> Option<io::Result<Option<(u64, Bytes)>>> {
        let State { chunks, positions, end, .. } = &mut *self.window.state.lock();
        let position = positions.get_mut(&self.id)?;
        let Some(chunk) = chunks.get(chunks.partition_point(|chunk| chunk.end() <= *position)) else {
            return end.clone().map(|end| end.map(|()| None).map_err(io::Error::other));
        };
        let start = std::mem::replace(position, chunk.end());
        self.window.read.notify_one();
        Some(Ok(Some((start, chunk.bytes.slice((start - chunk.start) as usize..)))))
    }
}

impl Drop for WindowReader {
    fn drop(&mut self) {
        let mut state = self.window.state.lock();
        state.positions.remove(&self.id);
        state.moved.remove(&self.id);
        self.window.read.notify_one();
    }
}
