//! Shared by the tests and benchmarks. Everything here blocks, and panics where a test should fail.

mod accounts;
pub mod ca;
pub mod client;
pub mod cluster;
mod commands;
pub mod content;
pub mod disk;
pub mod fake;
pub mod launch;
mod metrics;
pub mod net;
pub mod poll;
pub mod real;
pub mod sigstore;
pub mod wire;

pub use accounts::{Accounts, Login};
pub use ca::{Identity, TestCa};
pub use client::{Call, Client, Connection, Repo, Response, assert_mentions};
pub use content::{Blob, Image, Index, KIB, MIB, media_type, seeded_bytes, sha256, source_files};
pub use fake::{FakeRegistry, Gate, Ranges, Reply, Request, basic};
pub use launch::{Launch, Pullgate};
pub use net::ReservedPort;
pub use poll::{PATIENCE, wait_for, wait_until};
