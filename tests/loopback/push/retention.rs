//! The policy's `retention`. These run on a bucket too.

use std::time::{Duration, Instant};

use testkit::{Launch, Pullgate, assert_mentions, wait_until};

use super::pruning::{assert_gone, build, push_build, pushed_names};
use crate::site::{MINE, pullgate};

pub fn retaining(launch: Launch, rules: &str) -> Launch {
    let file = launch.write("policy.yaml", format!("retention: [{rules}]\n"));
    launch.env("PULLGATE_POLICY", file)
}

#[track_caller]
fn wait_for_removal(gate: &Pullgate, number: usize) {
    gate.wait_for_log(&["retention removed a manifest", &build(number).manifest.digest]);
}

#[test]
fn only_the_first_matching_rule_applies_and_without_one_nothing_expires() {
    let rules = "{match: dev/exempt}, {match: dev/slow, untagged: 1h}, {match: 'dev/*', untagged: 1s}";
    let gate = retaining(pullgate(), rules).start();
    let kept = ["dev/exempt", "dev/slow", "prod/app"];
    for name in kept.into_iter().chain([MINE]) {
        (0..2).for_each(|number| push_build(&gate.repo(name), "dev", &build(number)));
    }
    wait_for_removal(&gate, 0);
    assert_gone(&gate.repo(MINE), &build(0));
    gate.repo(MINE).pull("dev", &build(1));
    kept.into_iter().for_each(|name| gate.repo(name).pull(&build(0).manifest.digest, &build(0)));
}

#[test]
fn time_counts_from_the_loss_of_the_tag_and_from_the_last_pull_also_across_a_restart() {
    const LIFETIME: Duration = Duration::from_secs(4);
    let mut gate = retaining(pullgate(), "{match: dev, untagged: 4s}").start();
    push_build(&gate.repo(MINE), "dev", &build(0));
    (1..3).for_each(|number| push_build(&gate.repo(MINE), "other", &build(number)));
    wait_for_removal(&gate, 1);

    let moved = Instant::now();
    push_build(&gate.repo(MINE), "dev", &build(2));
    std::thread::sleep(LIFETIME / 2);
    let (pulled, answer) = (Instant::now(), gate.repo(MINE).head_manifest(&build(0).manifest.digest));
    // On a very busy machine its time may really be up.
    assert!(answer.status == 200 || moved.elapsed() >= LIFETIME, "{answer:?}");
    if answer.status == 200 {
        gate.stop();
        gate.restart();
        wait_until("it to expire", || pushed_names(&gate.launch()).len() == 2);
        assert!(pulled.elapsed() >= LIFETIME);
    }
}

#[test]
fn keep_last_removes_older_tags_unless_they_are_in_use() {
    let mut gate = pullgate().start();
    (0..5).for_each(|number| push_build(&gate.repo(MINE), &format!("v{}", 9 - number), &build(number)));
    gate.repo(MINE).put_manifest("latest", &build(4).manifest).has_status(201);
    gate.restart_with(|launch| retaining(launch, "{match: dev, keepLast: 2, untagged: 2s}"));
    wait_until("the older tags to go", || {
        gate.repo(MINE).pull("v9", &build(0));
        pushed_names(&gate.launch()).len() <= 4
    });
    assert_eq!(
        gate.repo(MINE).get("tags/list").json()["tags"],
        serde_json::json!(["latest", "v5", "v6", "v9"])
    );
    wait_for_removal(&gate, 0);
    assert_eq!(pushed_names(&gate.launch()).len(), 3);
}

#[test]
fn check_names_mistakes_and_shadowed_entries() {
    for (rules, words) in [
        ("{match: dev, keeplats: 3}", "did you mean keepLast"),
        ("{match: dev, keepLast: 0}", "a whole number from 1"),
        ("{match: dev, untagged: 24}", "with its unit"),
        ("{match: 'dev:latest', untagged: 1h}", "matches no repository name"),
        ("{untagged: 1h}", "needs match"),
        ("{match: dev, untagged: 1h}, {match: 'dev/*'}", "shadowed"),
    ] {
        let output = retaining(pullgate(), rules).cli("check --strict").output().unwrap();
        assert!(!output.status.success());
        assert_mentions(&String::from_utf8_lossy(&output.stdout), &["policy.yaml:1", words]);
    }
}
