//! A layer as its difference from other layers. `docs/deltas.md` specifies the format.
//!
//! A delta has two parts. *Patches* give the unpacked layer from the unpacked bases. For a gzip layer, *recipes* then
//! give its exact compressed bytes from that.
//!
//! A released delta must open for ever. So all that [`Delta::rebuild`] runs is frozen, down to each constant of the
//! predictors and the range coder. How a delta is found (`bases`, `diff`, `create`) may change.

mod bases;
mod create;
mod diff;
mod file;
mod gzip;
#[cfg(any(test, fuzzing))]
pub mod invariants;
mod patch;
#[cfg(test)]
mod tests;
mod varint;
mod words;

use std::io;

pub use self::bases::BaseSet;
pub use self::create::Differ;
pub use self::file::{Base, CHECKSUM_BYTES, Delta, Header};
use crate::util::scratch::Scratch;

/// What the work needs from the command that runs it.
pub trait Workspace: Sync {
    fn scratch(&self) -> io::Result<Box<dyn Scratch>>;

    /// `done` of `total` bytes have been through this stage. Fails once the command has been abandoned.
    fn report(&self, stage: &str, done: u64, total: u64) -> io::Result<()>;
}
