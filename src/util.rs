//! Small helpers that know nothing of registries.

pub mod buffer;
pub mod clock;
pub mod files;
pub mod memo;
pub mod os;
pub mod pipeline;
pub mod scratch;
pub mod tap;
pub mod task;
