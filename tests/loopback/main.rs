//! The pullgate binary, driven from outside against fake registries on loopback. Needs no root, network
//! or other registry software.

mod architecture;
mod command;
mod manual;
mod signatures;
mod site;
mod yaml;

/// The bucket's tests run some of these modules again, with a function of their own.
fn pullgate() -> testkit::Launch {
    testkit::Launch::new(env!("CARGO_BIN_EXE_pullgate"))
}

/// Running it: the commands that explain, reloads, access, metrics and the status page.
mod operate {
    mod access;
    mod chart_steps;
    mod check;
    mod credentials;
    mod doctor;
    mod doctor_on_a_node;
    mod doctor_on_k3s;
    mod explain;
    mod fallbacks;
    pub mod files;
    mod metrics;
    mod page;
    mod reload;
    mod secrets;
    mod setup_on_a_node;
}

/// Commands on whole images, and carrying them between sites.
mod air_gap {
    mod bad_input;
    mod copy;
    mod deltas;
    mod export;
    mod formats;
    mod import;
    mod keeping;
    mod missing;
    mod names;
    mod parts;
    mod patience;
    mod prune;
    mod sets;
    mod signing;
    mod support;
    mod sync;
    mod warm;
}

/// Several nodes that share what they fetch.
mod peers {
    mod faults;
    mod outages;
    mod pieces;
    mod removal;
    mod sharing;
    pub mod support;
    mod tap;
    mod trust;
}

/// The policy file.
mod policy {
    mod commands;
    mod denials;
    mod moves;
    mod peers;
    mod record;
    mod support;
    mod users;
    mod visibility;
}

/// Images that need the client's own login.
mod private {
    mod commands;
    mod isolation;
    mod logins;
    mod outages;
    mod passwords;
    mod peers;
    mod support;
}

/// Names, tags, manifests and blobs on their way to a client.
mod pull {
    mod completion;
    mod failure_scope;
    mod fills;
    mod forwarded_ranges;
    mod listings;
    mod manifests;
    mod naming;
    mod offline;
    mod outages;
    mod oversized;
    mod parallel_ranges;
    mod prefetch;
    mod ranges;
    mod sequences;
    mod skipped_parts;
    mod slow_upstreams;
    mod tags;
}

/// What pushes do beyond the specification.
mod push {
    mod aliases;
    mod beside_the_cache;
    mod collection;
    mod large_repositories;
    pub mod pruning;
    mod rebuilds;
    mod refusals;
    pub mod retention;
}

/// The process: its start, sockets, logs, limits and end.
mod serve {
    mod about;
    mod crowds;
    mod drop_in;
    mod forwarding;
    mod lifecycle;
    mod limits;
    mod listeners;
    mod logs;
    mod platform;
    mod registries_file;
    mod streams;
}

/// The requirements of the OCI distribution specification 1.1.1, by its four categories.
mod spec {
    mod discovery;
    mod management;
    mod pull;
    mod push;
}

/// The data directory.
mod store {
    mod crash;
    mod eviction;
    mod format;
    mod healing;
    mod read_only;
}

/// Talking to registries, including sloppy and broken ones.
mod upstream {
    mod endpoints;
    mod guard;
    mod k3s_rewrites;
    mod logins;
    mod proxies;
    mod redirects;
    mod resuming;
    mod rewrites;
    mod shared_mirrors;
    mod socks;
    mod tls;
    mod tokens;
    mod wrong_bytes;
}
