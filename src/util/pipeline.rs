//! Work on a stream of items on several threads, with its order kept and its memory bounded.

use std::collections::VecDeque;
use std::sync::mpsc;

use parking_lot::Mutex;

/// Gives `work`'s results to `take` in the order of `items`. It runs on every core, or on `max_threads` of them, at a
/// priority that lets a server go on serving. One more item than there are threads is in memory at a time.
pub fn map_in_order<T: Send, R: Send, E: Send>(
    items: impl Iterator<Item = Result<T, E>>,
    max_threads: usize,
    work: impl Fn(T) -> Result<R, E> + Sync,
    mut take: impl FnMut(R) -> Result<(), E>,
) -> Result<(), E> {
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(max_threads);
    let (queue, jobs) = mpsc::channel::<(T, mpsc::Sender<Result<R, E>>)>();
    let jobs = Mutex::new(jobs);
    std::thread::scope(|scope| {
        let (queue, mut pending) = (queue, VecDeque::new());
        for _ in 0..threads {
            scope.spawn(|| {
                super::os::lower_thread_priority();
                let next = || jobs.lock().recv().ok();
                while let Some((item, result)) = next() {
                    let _ = result.send(work(item));
                }
            });
        }
        let mut finish =
            |result: mpsc::Receiver<Result<R, E>>| take(result.recv().expect("a worker panicked")?);
        for item in items {
            let (sender, result) = mpsc::channel();
            let _ = queue.send((item?, sender));
            pending.push_back(result);
            if pending.len() > threads {
                pending.pop_front().map(&mut finish).transpose()?;
            }
        }
        pending.into_iter().try_for_each(finish)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn results_come_in_order_and_the_first_error_ends_the_work() {
        let (mut taken, mut read) = (Vec::new(), 0);
        let items = (0..1000).inspect(|_| read += 1).map(Ok);
        let work = |number: usize| if number == 100 { Err(number) } else { Ok(number) };
        let take = |number| {
            taken.push(number);
            Ok(())
        };
        assert_eq!(map_in_order(items, 4, work, take), Err(100));
        assert!(taken.into_iter().eq(0..100) && read <= 105);
    }
}
