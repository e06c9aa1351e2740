//! What only Linux can do, and what stands in for it elsewhere. No other module asks for Linux by name.
//!
//! The `portable` feature selects the stand-ins on Linux too, so that they can be tested there.

#[cfg(all(target_os = "linux", not(feature = "portable")))]
#[path = "os/linux.rs"]
mod calls;
#[cfg(any(not(target_os = "linux"), feature = "portable"))]
#[path = "os/portable.rs"]
mod calls;

pub use calls::{
    HAS_SENDFILE, about_process, lower_thread_priority, read_if_in_memory, sendfile, short_path, write_behind,
};
