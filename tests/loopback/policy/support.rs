//! A policy file that tests can change under a running server.

use testkit::{Image, Launch, Pullgate, wait_until};

use crate::site::{APP, Site};

pub const NO_RULES: &str = "images: []\n";
/// Longer than any test.
pub const WAIT: &str = "images: [{match: docker.io, minAge: 72h}]\n";
pub const SHORT_WAIT: &str = "images: [{match: docker.io, minAge: 1s}]\n";

pub fn with_policy(launch: Launch, policy: &str) -> Launch {
    let file = launch.write("policy.yaml", policy);
    launch.env("PULLGATE_POLICY", file)
}

/// Returns once it is in force.
#[track_caller]
pub fn set_policy(gate: &Pullgate, policy: &str) {
    let reloads = || gate.metric(r#"reloads_total result="ok" configuration="policy""#);
    let (before, launch) = (reloads(), gate.launch());
    std::fs::rename(launch.write("next.yaml", policy), launch.path("policy.yaml")).unwrap();
    wait_until("the policy to be reloaded", || reloads() > before);
}

/// A line of the policy that lists `team/app@digest` under `key`.
pub fn listing(key: &str, digest: &str) -> String {
    format!("{key}: ['docker.io/{APP}@{digest}']\n")
}

pub fn site_under(policy: &str, flags: &[&str]) -> Site {
    Site::launched(Image::small("app"), |launch, _| with_policy(launch, policy).args(flags))
}

/// Moves `team/app:v1` upstream, to a new image.
pub fn move_tag(upstream: &testkit::FakeRegistry, seed: &str) -> Image {
    let image = Image::small(seed);
    upstream.add_image(APP, "v1", &image);
    image
}
