//! A pull-through OCI registry proxy.
//!
//! The interface is the command line and HTTP; `docs/architecture.md` maps the modules.

mod access;
mod admin;
mod api;
mod backends;
mod bucket;
mod buffer;
mod bundle;
mod cli;
mod clock;
mod config;
mod diagnosis;
mod files;
mod fill;
mod hosted;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod invariants;
mod listen;
mod log;
mod maintenance;
mod memo;
mod metrics;
mod oci;
mod os;
mod peer;
mod pull;
mod push;
mod registry;
mod replica;
mod resolve;
mod server;
mod store;
mod systemd;
mod task;
mod tiers;
mod upstream;
mod zero_copy;

pub use cli::run;
