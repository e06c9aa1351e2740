//! Hashes a fast download on a thread of its own, while the next bytes are received and written.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::oci::Hasher;
use crate::util::task::blocking;

/// How far writing may run ahead of hashing.
const MAX_QUEUED_BYTES: usize = 2 << 20;
/// Less is hashed sooner than another thread wakes.
const WORTH_A_THREAD_BYTES: usize = 96 << 10;

pub struct Hashing(Arc<Shared>);

struct Shared {
    state: Mutex<State>,
    progressed: Condvar,
}

struct State {
    /// Absent while a thread is using it.
    hasher: Option<Hasher>,
    queue: VecDeque<Bytes>,
    queued_bytes: usize,
    is_helper_due: bool,
}

impl Shared {
    /// Hashes the queue, unless another thread is doing so.
    fn drain(&self, state: &mut MutexGuard<'_, State>) {
        let Some(mut hasher) = state.hasher.take() else { return };
        while let Some(chunk) = state.queue.pop_front() {
            let length = chunk.len();
            MutexGuard::unlocked(state, || {
                hasher.update(&chunk);
                drop(chunk);
            });
            state.queued_bytes -= length;
            self.progressed.notify_one();
        }
        state.hasher = Some(hasher);
    }

    /// A helper that has not begun is never waited for, since every thread of the pool may be waiting too.
    fn reduce_to(&self, bytes: usize, state: &mut MutexGuard<'_, State>) {
        while state.queued_bytes > bytes {
            match state.hasher {
                Some(_) => self.drain(state),
                None => self.progressed.wait(state),
            }
        }
    }
}

/// These may wait for the hash.
impl Hashing {
    pub fn new(hasher: Hasher) -> Self {
        let state =
            State { hasher: Some(hasher), queue: VecDeque::new(), queued_bytes: 0, is_helper_due: false };
        Self(Arc::new(Shared { state: state.into(), progressed: Condvar::new() }))
    }

    pub fn add(&self, chunks: &[Bytes]) {
        let mut state = self.0.state.lock();
        state.queue.extend(chunks.iter().filter(|chunk| !chunk.is_empty()).cloned());
        state.queued_bytes += chunks.iter().map(Bytes::len).sum::<usize>();
        if state.queued_bytes < WORTH_A_THREAD_BYTES {
            self.0.drain(&mut state);
        } else if state.hasher.is_some() && !std::mem::replace(&mut state.is_helper_due, true) {
            let shared = self.0.clone();
            drop(blocking(move || {
                let mut state = shared.state.lock();
                state.is_helper_due = false;
                shared.drain(&mut state);
            }));
        }
        self.0.reduce_to(MAX_QUEUED_BYTES, &mut state);
    }

    /// Gives `work` the hash of all that has been added.
    pub fn with_hasher<T>(&self, work: impl FnOnce(&mut Hasher) -> T) -> T {
        let mut state = self.0.state.lock();
        self.0.reduce_to(0, &mut state);
        work(state.hasher.as_mut().expect("it is put back with the last chunk"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::oci::{Algorithm, Digest};

    #[test]
    fn chunks_of_any_size_are_hashed_in_order_even_with_no_thread_to_spare() {
        for threads in [1, 4] {
            let runtime =
                tokio::runtime::Builder::new_current_thread().max_blocking_threads(threads).build().unwrap();
            let check = || {
                let mut rng = fastrand::Rng::with_seed(1);
                let bytes = Bytes::from_iter((0..8 << 20).map(|at: u32| (at / 251) as u8));
                let (hashing, mut rest) = (Hashing::new(Hasher::new(Algorithm::Sha256)), bytes.clone());
                while !rest.is_empty() {
                    let limit = rng.choice([1, 1000, 400_000]).unwrap();
                    hashing.add(&[rest.split_to(rng.usize(..=limit).min(rest.len()))]);
                }
                assert_eq!(hashing.with_hasher(|it| it.digest()), Digest::of(Algorithm::Sha256, &bytes));
            };
            runtime.block_on(async { blocking(check).await });
        }
    }
}
