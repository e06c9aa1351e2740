//! Starts background tasks, and moves disk and hash work off the runtime's threads.

use std::any::Any;
use std::cell::Cell;
use std::future::pending;
use std::io;
use std::panic::{AssertUnwindSafe, resume_unwind};
use std::pin::pin;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, Stream, StreamExt};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

/// How far reading may run ahead of writing.
pub const BATCH_BYTES: usize = 192 << 10;
/// Each chunk keeps a network buffer alive, however little of it is used.
const BATCH_CHUNKS: usize = 64;

/// Owns background tasks: it logs their panics, and ends them at shutdown. Clones share the tasks.
#[derive(Clone, Default)]
pub struct Tasks {
    tracker: TaskTracker,
    stopping: CancellationToken,
}

impl Tasks {
    /// Starts a task that [`Self::shutdown`] cancels.
    pub fn spawn(&self, name: &'static str, task: impl Future + Send + 'static) {
        // A token of its own, so that tasks do not share a lock at every poll.
        self.spawn_to_completion(name, self.stopping.child_token().run_until_cancelled_owned(task));
    }

    /// Starts a task that [`Self::shutdown`] waits for.
    pub fn spawn_to_completion(&self, name: &'static str, task: impl Future + Send + 'static) {
        self.spawn_boxed(name, task.map(drop).boxed());
    }

    /// Not generic, as [`blocking_boxed`] is not.
    fn spawn_boxed(&self, name: &'static str, task: BoxFuture<'static, ()>) {
        self.tracker.spawn(logging_panic(name, task).map(drop));
    }

    /// Cancelled when the shutdown begins.
    pub fn stopping(&self) -> &CancellationToken {
        &self.stopping
    }

    pub async fn shutdown(&self) {
        self.stopping.cancel();
        self.tracker.close();
        self.tracker.wait().await;
    }
}

/// `None` if the task panicked.
pub fn logging_panic<F: Future>(name: &'static str, task: F) -> impl Future<Output = Option<F::Output>> {
    AssertUnwindSafe(task).catch_unwind().map(move |result| result.map_err(|it| log_panic(name, &*it)).ok())
}

pub fn log_panic(name: &'static str, panic: &(dyn Any + Send)) {
    let error = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
    tracing::error!(task = name, error, "a background task panicked");
}

/// Starts `work` at once. It finishes even if the caller stops waiting.
pub fn blocking<T, F>(work: F) -> impl Future<Output = T>
where
    T: Send + 'static,
    F: FnOnce() -> T + Send + 'static,
{
    let value = blocking_boxed(Box::new(|| Box::new(work())));
    async { *value.await.downcast().expect("it is what `work` returned") }
}

type AnyValue = Box<dyn Any + Send>;

/// Not generic, because tokio's task code is compiled anew for each type that is spawned.
fn blocking_boxed(work: Box<dyn FnOnce() -> AnyValue + Send>) -> impl Future<Output = AnyValue> {
    let thread = tokio::task::spawn_blocking(|| {
        give_way_to_requests();
        work()
    });
    async {
        match thread.await.map_err(tokio::task::JoinError::try_into_panic) {
            Ok(value) => value,
            Err(Ok(panic)) => resume_unwind(panic),
            // The runtime is shutting down and is about to drop this future too.
            Err(Err(_)) => pending().await,
        }
    }
}

/// Downloads can keep dozens of these threads busy, and a cached manifest must not queue behind
/// them for a core.
fn give_way_to_requests() {
    thread_local! {
        static HAS_GIVEN_WAY: Cell<bool> = const { Cell::new(false) };
    }
    if !HAS_GIVEN_WAY.replace(true) {
        crate::util::os::lower_thread_priority();
    }
}

pub trait Sink: Send + 'static {
    /// May wait for the disk.
    fn write(&mut self, chunks: &[Bytes]) -> io::Result<()>;

    /// How much may be read while a write is under way.
    fn batch_bytes(&self) -> usize {
        BATCH_BYTES
    }
}

#[derive(Debug)]
pub enum PumpError<E> {
    Source(E),
    Sink(io::Error),
}

/// Copies `source` into `sink`, reading the next batch while the last is written. Everything read
/// before an error of the source's is written.
pub async fn pump<S: Sink, E>(
    source: impl Stream<Item = Result<Bytes, E>>,
    mut sink: S,
) -> (S, Result<(), PumpError<E>>) {
    let mut source = pin!(source);
    let mut batch = Batch { chunks: Vec::new(), bytes: 0, end: None };
    loop {
        while batch.chunks.is_empty() {
            match batch.end {
                Some(end) => return (sink, end.map_err(PumpError::Source)),
                None => batch.add(source.next().await),
            }
        }
        let (chunks, limit) = (std::mem::take(&mut batch.chunks), sink.batch_bytes());
        // A fast connection hands over 400 KiB at a time, and already holds the next such chunk.
        let reads_ahead = std::mem::take(&mut batch.bytes) < 2 * limit;
        let mut writing = pin!(blocking(move || {
            let result = sink.write(&chunks);
            (sink, result)
        }));
        let result;
        (sink, result) = loop {
            tokio::select! {
                biased;
                written = &mut writing => break written,
                next = source.next(), if reads_ahead && batch.has_room(limit) => batch.add(next),
            }
        };
        if let Err(error) = result {
            return (sink, Err(PumpError::Sink(error)));
        }
    }
}

struct Batch<E> {
    chunks: Vec<Bytes>,
    bytes: usize,
    end: Option<Result<(), E>>,
}

impl<E> Batch<E> {
    fn has_room(&self, limit: usize) -> bool {
        self.end.is_none() && self.bytes < limit && self.chunks.len() < BATCH_CHUNKS
    }

    fn add(&mut self, next: Option<Result<Bytes, E>>) {
        match next {
            Some(Ok(chunk)) => {
                self.bytes += chunk.len();
                self.chunks.push(chunk);
            }
            Some(Err(error)) => self.end = Some(Err(error)),
            None => self.end = Some(Ok(())),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use futures_util::stream;
    use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

    use super::*;

    /// Sends the fields of each event.
    struct Events(mpsc::Sender<String>);

    impl<S: tracing::Subscriber> Layer<S> for Events {
        fn on_event(&self, event: &tracing::Event<'_>, _: Context<'_, S>) {
            self.0.send(format!("{event:?}")).unwrap();
        }
    }

    #[tokio::test]
    async fn a_panic_is_logged_with_the_name_of_its_task() {
        let (sender, events) = mpsc::channel();
        let _logging = tracing::subscriber::set_default(tracing_subscriber::registry().with(Events(sender)));
        Tasks::default().spawn("example", async { panic!("it broke") });
        tokio::task::yield_now().await;
        let event = events.try_recv().unwrap();
        assert!(event.contains("example") && event.contains("it broke"), "{event}");
    }

    #[tokio::test(start_paused = true)]
    async fn shutdown_cancels_a_task_unless_it_is_to_be_completed() {
        let (tasks, (sender, finished)) = (Tasks::default(), mpsc::channel());
        let work = |name, sender: mpsc::Sender<_>| async move {
            tokio::time::sleep(std::time::Duration::from_secs(1)).await;
            sender.send(name)
        };
        tasks.spawn("example", work("cancelled", sender.clone()));
        tasks.spawn_to_completion("example", work("completed", sender));
        tasks.shutdown().await;
        assert_eq!(finished.try_recv(), Ok("completed"));
        assert_eq!(finished.try_recv(), Err(mpsc::TryRecvError::Disconnected));
    }

    /// Writes once its sender is dropped.
    struct Gated(mpsc::Receiver<()>, usize);

    impl Sink for Gated {
        fn write(&mut self, chunks: &[Bytes]) -> io::Result<()> {
            let _ = self.0.recv();
            self.1 += chunks.iter().map(Bytes::len).sum::<usize>();
            Ok(())
        }
    }

    #[tokio::test]
    async fn reading_runs_ahead_of_a_small_write_and_waits_for_a_large_one() {
        for (chunk_bytes, expected) in [(BATCH_BYTES / 4, 5), (2 * BATCH_BYTES, 1)] {
            let (taken, (gate, sink)) = (Cell::new(0), mpsc::channel());
            let chunks = stream::repeat(Ok::<_, ()>(Bytes::from(vec![0; chunk_bytes]))).take(10);
            let mut pumping = pin!(pump(chunks.inspect(|_| taken.update(|n| n + 1)), Gated(sink, 0)));
            assert!(pumping.as_mut().now_or_never().is_none());
            assert_eq!(taken.get(), expected);
            drop(gate);
            let (sink, result) = pumping.await;
            assert_eq!((sink.1, result.is_ok()), (10 * chunk_bytes, true));
        }
    }
}
