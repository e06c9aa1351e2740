//! Shared by the tests and benchmarks. Everything here blocks, and panics where a test should fail.

pub mod ca;
pub mod content;
pub mod launch;
pub mod poll;
pub mod real;

pub use ca::{Identity, TestCa};
pub use content::{Blob, Image, Index, KIB, MIB, media_type, seeded_bytes, sha256};
pub use launch::{Launch, Pullgate};
pub use poll::{PATIENCE, wait_for, wait_until};
