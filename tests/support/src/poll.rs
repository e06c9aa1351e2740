//! Waiting for a condition, in place of sleeping.

use std::time::{Duration, Instant};

/// How long anything may take before a test gives up. Generous, because the machine may be busy.
pub const PATIENCE: Duration = Duration::from_secs(60);

const INTERVAL: Duration = Duration::from_millis(5);

/// Polls until `probe` yields a value. `what` completes the sentence "gave up waiting for".
#[track_caller]
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(value) = probe() {
            return value;
        }
        assert!(started.elapsed() < PATIENCE, "gave up waiting for {what}");
        // A slow condition is polled ever more rarely, so that it gets the processor.
        std::thread::sleep((started.elapsed() / 10).clamp(INTERVAL, 40 * INTERVAL));
    }
}

/// Polls until `condition` holds.
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for(what, || condition().then_some(()));
}
