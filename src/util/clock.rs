//! The wall clock, for times that outlive the process or leave it.

use std::time::{Duration, UNIX_EPOCH};

/// Zero if the clock is set earlier than that.
pub fn since_1970() -> Duration {
    UNIX_EPOCH.elapsed().unwrap_or_default()
}

pub fn seconds_now() -> u64 {
    since_1970().as_secs()
}
