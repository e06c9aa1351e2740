//! A pull-through OCI registry proxy.
//!
//! The interface is the command line and HTTP; `docs/architecture.md` maps the modules.

mod admin;
mod api;
mod app;
mod cli;
mod config;
mod delta;
mod hosted;
mod images;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod invariants;
mod net;
mod node;
mod oci;
mod policy;
mod proxy;
mod registry;
mod routing;
mod storage;
mod telemetry;
mod tiers;
mod upstream;
mod util;

pub use cli::run;
