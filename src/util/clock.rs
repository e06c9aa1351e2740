//! The wall clock, for times that outlive the process or leave it.

use std::sync::LazyLock;
use std::time::{Duration, Instant, UNIX_EPOCH};

/// Zero if the clock is set earlier than that.
pub fn since_1970() -> Duration {
    UNIX_EPOCH.elapsed().unwrap_or_default()
}

pub fn milliseconds_now() -> u64 {
    since_1970().as_millis() as u64
}

pub fn seconds_now() -> u64 {
    since_1970().as_secs()
}

/// The wall clock, and how far it is from a clock that is never set. That changes when the wall clock jumps.
pub struct Reading {
    pub seconds: i64,
    pub offset: i64,
}

impl Reading {
    pub fn now() -> Self {
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        let seconds = seconds_now() as i64;
        Self { seconds, offset: seconds - START.elapsed().as_secs() as i64 }
    }
}
