//! pullgate with real registries, runtimes and clients. Each test runs in a sandbox with no route out, so these
//! need root. Run them with `scripts/test clients`, which installs the programs and builds the static binary.

mod air_gap;
mod builds;
mod content;
mod deltas;
mod image;
mod k3d;
mod logins;
mod monitoring;
mod page;
mod partial_pulls;
mod peers;
mod private;
mod pulls;
mod pushes;
mod release;
mod replicas;
mod rewrites;
mod sets;
mod setup;
mod signatures;
mod support;
mod systemd;
