//! The alerts and the dashboard, as Prometheus reads them, and `doctor` on a machine without a network.

use serde_json::{Value, json};
use testkit::assert_mentions;
use testkit::real::Sandbox;

use crate::support::{PROJECT, pullgate};

fn read(name: &str) -> String {
    std::fs::read_to_string(format!("{PROJECT}/deploy/monitoring/{name}")).unwrap()
}

#[test]
fn the_alerts_are_valid_and_each_passes_a_test() {
    let sandbox = Sandbox::enter();
    let [alerts, cases] = ["alerts.yaml", "alerts.test.yaml"].map(read);
    for alert in alerts.lines().filter_map(|line| line.split_once("- alert: ")) {
        assert_mentions(&cases, &[&format!("alertname: {}\n", alert.1)]);
    }
    sandbox.write("alerts.yaml", alerts);
    sandbox.write("cases.yaml", cases);
    sandbox.run("promtool check rules alerts.yaml");
    sandbox.run("promtool test rules cases.yaml");
}

#[test]
fn every_query_of_the_dashboard_is_valid() {
    let sandbox = Sandbox::enter();
    let text = read("dashboard.json").replace("$__rate_interval", "1m").replace("$__range", "1h");
    let dashboard: Value = serde_json::from_str(&text).unwrap();
    let targets =
        dashboard["panels"].as_array().unwrap().iter().flat_map(|it| it["targets"].as_array().unwrap());
    let rule =
        |(target, number): (&Value, u32)| json!({ "record": format!("q{number}"), "expr": target["expr"] });
    let rules: Vec<_> = targets.zip(0..).map(rule).collect();
    sandbox.write("rules.yaml", json!({ "groups": [{ "name": "dashboard", "rules": rules }] }).to_string());
    assert_mentions(
        &sandbox.run("promtool check rules rules.yaml"),
        &[&format!("{} rules found", rules.len())],
    );
}

#[test]
fn doctor_reports_a_name_that_does_not_resolve() {
    let _sandbox = Sandbox::enter();
    let launch = pullgate();
    let output =
        launch.command().args(["doctor", "nowhere.test", "--upstream-timeout", "1s"]).output().unwrap();
    assert!(!output.status.success());
    assert_mentions(&String::from_utf8_lossy(&output.stdout), &["FAIL  dns", "try: check the spelling"]);
}
