//! `--bandwidth-limit`: one budget for all downloads, in which those that have a reader go first.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until};

use crate::upstream::Demand;

/// Unused time that may be made up, so that timer rounding does not lower the rate.
const BURST: Duration = Duration::from_millis(50);
/// A download without readers goes on once none that has one has used the link for this long.
const QUIET: Duration = Duration::from_millis(100);

pub struct Bandwidth {
    bytes_per_second: u64,
    state: Mutex<State>,
}

struct State {
    booked_until: Instant,
    reserved_until: Instant,
}

impl Bandwidth {
    pub fn new(bytes_per_second: u64) -> Self {
        let now = Instant::now();
        Self { bytes_per_second, state: Mutex::new(State { booked_until: now, reserved_until: now }) }
    }

    /// The most to pass on at once, so that bytes flow evenly.
    pub fn step(&self) -> usize {
        (self.bytes_per_second / 20).max(1) as usize
    }

    /// Waits for as long as `bytes` take.
    pub async fn spend(&self, bytes: usize, demand: &Demand) {
        while !demand.is_wanted() && self.state.lock().reserved_until > Instant::now() {
            sleep(QUIET).await;
        }
        let until = {
            let mut state = self.state.lock();
            let cost = Duration::from_secs_f64(bytes as f64 / self.bytes_per_second as f64);
            state.booked_until = state.booked_until.max(Instant::now() - BURST) + cost;
            if demand.is_wanted() {
                state.reserved_until = state.booked_until + QUIET;
            }
            state.booked_until
        };
        sleep_until(until).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn an_asked_for_blob_gets_the_whole_rate_and_a_prefetch_what_is_left() {
        let (bandwidth, began) = (Bandwidth::new(1000), Instant::now());
        let download = async |asked_for: bool| {
            let demand = Demand::default();
            let _reader = asked_for.then(|| demand.add_reader());
            for _ in 0..100 {
                bandwidth.spend(50, &demand).await;
            }
            began.elapsed().as_secs()
        };
        assert_eq!(tokio::join!(download(true), download(false)), (5, 10));
    }
}
