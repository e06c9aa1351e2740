//! Fuzzes the target that `PULLGATE_FUZZ_TARGET` names. `scripts/fuzz` runs each in turn.
#![no_main]

use std::sync::LazyLock;

use pullgate::invariants::{Check, TARGETS};

static CHECK: LazyLock<Check> = LazyLock::new(|| {
    let wanted = std::env::var("PULLGATE_FUZZ_TARGET").unwrap_or_default();
    TARGETS
        .iter()
        .find(|(name, _)| *name == wanted)
        .expect("PULLGATE_FUZZ_TARGET names a directory in fuzz/seeds")
        .1
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| CHECK(bytes));
