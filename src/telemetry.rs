//! Logs, metrics, and the findings that `doctor` prints.

pub mod diagnosis;
pub mod log;
pub mod metrics;
