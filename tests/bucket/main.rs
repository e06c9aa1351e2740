//! Replicas over a real S3 server. Run these with `scripts/test bucket`, which installs MinIO.

mod bursts;
mod caching;
mod commands;
mod faults;
mod format;
mod policy;
mod private;
mod pruning;
mod pushes;
mod support;

#[allow(dead_code)]
#[path = "../loopback/site.rs"]
mod site;
#[allow(dead_code)]
#[path = "../loopback/yaml.rs"]
mod yaml;

/// What holds without a bucket holds with one.
#[path = "../loopback/spec"]
mod spec {
    mod discovery;
    mod management;
    mod pull;
    mod push;
}
#[path = "../loopback/push"]
mod push {
    mod aliases;
    mod beside_the_cache;
    pub mod pruning;
    pub mod retention;
}
#[path = "../loopback/pull"]
mod pull {
    mod offline;
}

/// The only replica of a bucket of its own.
fn pullgate() -> testkit::Launch {
    support::prefix().attach(support::alone())
}
