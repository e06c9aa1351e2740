//! Tests that need root: small file systems, programs to install, and network namespaces with and without a network.

mod certificates;
mod cluster;
mod full_disk;
mod guard;
mod names;
mod no_network;
mod private;
mod standby;

use std::process::Command;

use testkit::Launch;

fn pullgate() -> Launch {
    Launch::new(env!("CARGO_BIN_EXE_pullgate"))
}

#[track_caller]
fn run(command: &mut Command) {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    assert!(output.status.success(), "{command:?} failed (these tests need root): {output:?}");
}
