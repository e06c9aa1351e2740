//! Notices a body that has stopped, or that arrives too slowly to be of use.

use std::io;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use tokio::time::{Instant, timeout};

const MIN_BYTES_PER_SECOND: u32 = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Stall {
    #[error("stalled for {0:?}")]
    Stopped(Duration),
    #[error("brought less than 1 KiB a second for {0:?}")]
    TooSlow(Duration),
}

pub struct StallTimer {
    timeout: Duration,
    /// False where there is nothing faster to turn to.
    pub needs_speed: bool,
    /// Time spent waiting for `bytes`. Time that the reader took does not count against the sender.
    waited: Duration,
    bytes: usize,
}

impl StallTimer {
    pub fn new(timeout: Duration, needs_speed: bool) -> Self {
        Self { timeout, needs_speed, waited: Duration::ZERO, bytes: 0 }
    }

    pub fn is_too_slow(&self) -> bool {
        self.needs_speed && self.waited >= self.timeout
    }

    pub async fn next(
        &mut self,
        chunks: &mut (impl Stream<Item = io::Result<Bytes>> + Unpin),
    ) -> Result<Option<io::Result<Bytes>>, Stall> {
        let began = Instant::now();
        let chunk = timeout(self.timeout, chunks.next()).await.map_err(|_| Stall::Stopped(self.timeout))?;
        if let Some(Ok(chunk)) = &chunk {
            // Judged only now, so that a body which has just ended is not thrown away.
            if self.is_too_slow() {
                return Err(Stall::TooSlow(self.timeout));
            }
            (self.waited, self.bytes) = (self.waited + began.elapsed(), self.bytes + chunk.len());
            if self.bytes as f64 >= self.timeout.as_secs_f64() * f64::from(MIN_BYTES_PER_SECOND) {
                (self.waited, self.bytes) = (Duration::ZERO, 0);
            }
        }
        Ok(chunk)
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_util::stream;
    use tokio::time::sleep;

    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(10);
    const SECOND: Duration = Duration::from_secs(1);

    /// Reads 50 chunks of `size`, each of which takes the sender and the reader the given times.
    async fn read(size: usize, sender: Duration, reader: Duration, needs_speed: bool) -> Result<(), Stall> {
        let send = async |()| {
            sleep(sender).await;
            Ok(Bytes::from(vec![0; size]))
        };
        let mut chunks = pin!(stream::repeat(()).take(50).then(send));
        let mut timer = StallTimer::new(TIMEOUT, needs_speed);
        while timer.next(&mut chunks).await?.is_some() {
            sleep(reader).await;
        }
        Ok(())
    }

    #[tokio::test(start_paused = true)]
    async fn only_the_senders_slowness_is_a_stall() {
        assert_eq!(read(1100, SECOND, Duration::ZERO, true).await, Ok(()));
        assert_eq!(read(1000, SECOND, Duration::ZERO, true).await, Err(Stall::TooSlow(TIMEOUT)));
        assert_eq!(read(1, SECOND, Duration::ZERO, false).await, Ok(()));
        assert_eq!(read(1, Duration::ZERO, 2 * TIMEOUT, true).await, Ok(()));
        assert_eq!(read(1 << 20, 2 * TIMEOUT, Duration::ZERO, false).await, Err(Stall::Stopped(TIMEOUT)));
    }
}
