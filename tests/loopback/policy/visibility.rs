//! What `explain`, `check`, `doctor`, the status page and the metrics say of the policy.

use serde_json::Value;
use testkit::{Accounts, assert_mentions, wait_until};

use super::support::{NO_RULES, SHORT_WAIT, WAIT, listing, move_tag, set_policy, site_under, with_policy};
use crate::site::{APP, pullgate, registry_with};
use crate::yaml;

#[test]
fn explain_says_which_rule_applies_what_is_held_back_and_until_when() {
    let site = site_under(WAIT, &[]);
    let (launch, explain) = (site.gate.launch(), format!("explain {APP}:v1"));
    assert_mentions(
        &launch.run(&explain),
        &["policy    docker.io (", "policy.yaml:1): minAge 3days", "has not been seen"],
    );
    site.pull();
    let next = move_tag(&site.upstream, "next").manifest.digest;
    let held = [
        &*format!("serves {}", site.image.manifest.digest),
        &format!("holds back {next}"),
        "under minAge until 20",
    ]
    .map(String::from);
    let held = held.each_ref().map(String::as_str);
    assert_mentions(&launch.run(&format!("{explain} --live")), &held);
    site.pull_tag();
    assert_mentions(&launch.run(&explain), &held);
    let policy = &serde_json::from_str::<Value>(&launch.run(&format!("{explain} --json"))).unwrap()["policy"];
    assert_eq!(policy["heldBack"]["approve"], format!("docker.io/{APP}@{next}"));
    let until = humantime::parse_rfc3339(policy["heldBack"]["until"].as_str().unwrap()).unwrap();
    assert!(
        (71..=72).contains(&(until.duration_since(std::time::SystemTime::now()).unwrap().as_secs() / 3600))
    );

    launch.write("policy.yaml", listing("deny", &next));
    assert_mentions(&launch.fails(&format!("explain {APP}@{next}")), &["would be refused"]);
    assert_mentions(&launch.run(&explain), &["no rule in", "denied by line 1", held[0]]);
}

#[test]
fn the_page_lists_a_waiting_tag_with_the_line_that_approves_it_and_the_metrics_count_it() {
    let mut site = site_under(WAIT, &[]).warmed();
    let next = move_tag(&site.upstream, "next");
    site.pull_tag();
    assert_eq!(site.gate.metric(r#"policy_decisions_total action="held_back" reason="min_age""#), 1.0);
    site.gate.restart();
    assert_eq!(site.gate.metric(r#"policy_waiting_tags mode="enforce" reason="min_age""#), 1.0);
    let page =
        String::from_utf8_lossy(&site.gate.get("/").mentions(&["Tags that are waiting"]).body).into_owned();
    let line = page.split_once("<pre>- ").and_then(|(_, rest)| rest.split_once("</pre>")).unwrap().0;
    set_policy(&site.gate, &format!("{WAIT}approve:\n- {line}\n"));
    assert_eq!(site.gate.metric("policy_waiting_tags"), 0.0);
    site.app().pull("v1", &next);
}

#[test]
fn a_tag_that_moves_more_often_than_min_age_stays_behind_and_is_counted_as_such() {
    let (site, mut moves) = (site_under(SHORT_WAIT, &[]).warmed(), 0);
    wait_until("the tag to have been behind for longer than minAge", || {
        moves += 1;
        move_tag(&site.upstream, &moves.to_string());
        site.pull_tag();
        site.gate.metric(r#"policy_waiting_tags reason="keeps_moving""#) == 1.0
    });
}

#[test]
fn a_private_tag_waits_too_and_is_counted_but_not_named() {
    let (image, alice) = (testkit::Image::small("app"), ("alice", "alices-password"));
    let upstream = registry_with(&image);
    let registries = yaml::mirror(&upstream.host(), &[upstream.url("")]);
    let gate = with_policy(pullgate(), "images: [{match: '*', minAge: 72h}]")
        .registries(registries)
        .arg("--forward-credentials")
        .start();
    gate.repo(APP).ns(upstream.host()).pull("v1", &image);
    Accounts::default().allow(alice, APP).guard_with_basic(&upstream);
    move_tag(&upstream, "next");
    gate.client()
        .authorized(testkit::basic(alice.0, alice.1))
        .repo(APP)
        .ns(upstream.host())
        .pull("v1", &image);
    let page = gate.get("/").mentions(&["And 1 that are private"]);
    assert!(!String::from_utf8_lossy(&page.body).contains("<pre>- "));
}

#[test]
fn check_lists_every_mistake_with_its_line_and_finds_rules_that_are_shadowed_or_match_nothing() {
    let site = site_under(NO_RULES, &[]).warmed();
    let launch = site.gate.launch();
    let rules = "images:\n  - match: team/*\n  - match: team/app\n  - match: taem/*\n";
    launch.write("policy.yaml", rules);
    let warnings = [
        "policy.yaml:3: warning: this rule is shadowed",
        "policy.yaml:4: warning: this rule matches nothing",
    ];
    assert_mentions(&launch.run("check"), &warnings);
    launch.fails("check --strict");
    launch.write(
        "policy.yaml",
        format!("{rules}  - {{match: a, minAg: 1h}}\n  - {{match: b, signedBy: {{key: gone.pub}}}}\n"),
    );
    let output = launch.cli("check").output().unwrap();
    assert!(!output.status.success());
    let errors =
        ["policy.yaml:5: error", "did you mean minAge?", "policy.yaml:6: error", "gone.pub", "errors: 2"];
    assert_mentions(&String::from_utf8_lossy(&output.stdout), &errors);
}

#[test]
fn doctor_says_which_rules_bind_only_without_a_fallback() {
    for (policy, words) in
        [(WAIT, "hold on nodes that have one"), ("deny: ['a:1']", "bind only where nodes have no fallback")]
    {
        let launch = with_policy(pullgate(), policy);
        std::fs::create_dir(launch.path("node")).unwrap();
        assert_mentions(
            &launch.run(&format!("doctor --node-root {}", launch.path("node").display())),
            &[words],
        );
    }
}
