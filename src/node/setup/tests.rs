use clap::{Parser, ValueEnum};
use serde_json::{Value, json};

use super::plan::{Action, Plan};
use super::{SetupArgs, SetupTarget, plan_for};

const PEM: &str = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n";

#[derive(Parser)]
struct Command {
    #[command(flatten)]
    args: SetupArgs,
}

fn try_plan(line: &str) -> Result<Plan, String> {
    let words = ["setup"].into_iter().chain(line.split_whitespace());
    let command = Command::try_parse_from(words).map_err(|error| error.to_string())?;
    plan_for(&command.args).map_err(|error| format!("{error:#}"))
}

fn plan(line: &str) -> Plan {
    try_plan(line).unwrap()
}

fn try_plan_with_ca(line: &str, pem: &str) -> Result<Plan, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, pem).unwrap();
    try_plan(&format!("{line} --ca-file {}", file.path().display()))
}

fn targets() -> impl Iterator<Item = String> {
    SetupTarget::value_variants().iter().map(|target| target.to_possible_value().unwrap().get_name().into())
}

fn file<'a>(plan: &'a Plan, wanted: &str) -> &'a str {
    let found = plan.steps.iter().find_map(|step| match &step.action {
        Action::File { path, content } if path == wanted => Some(content),
        _ => None,
    });
    found.unwrap_or_else(|| panic!("no {wanted} in:\n{plan}"))
}

fn yaml(text: &str) -> Value {
    serde_saphyr::from_str(text).unwrap()
}

fn k3d_registries(config: &Value) -> Value {
    yaml(config["registries"]["config"].as_str().unwrap())
}

fn rancher_spec(plan: &Plan) -> Value {
    let snippet = plan.steps.iter().find_map(|step| match &step.action {
        Action::Snippet { content } => Some(content),
        _ => None,
    });
    yaml(snippet.unwrap())["spec"]["rkeConfig"].take()
}

#[test]
fn an_address_for_every_interface_is_refused_and_never_printed() {
    for target in targets() {
        assert!(!plan(&target).to_string().contains("0.0.0.0"));
        for address in ["0.0.0.0:5000", "https://0.0.0.0", "[::]:5000"] {
            let error = try_plan(&format!("{target} --address {address}")).unwrap_err();
            assert!(error.contains("every interface") && !error.contains("0.0.0.0"), "{error}");
        }
    }
}

#[test]
fn loopback_draws_a_warning_where_a_node_or_builder_would_read_it() {
    for target in targets() {
        let runs_elsewhere = !["docker", "podman"].contains(&target.as_str());
        for address in ["localhost:5000", "127.0.0.1:5000", "[::1]:5000"] {
            let warnings = plan(&format!("{target} --address {address}")).warnings;
            assert_eq!(warnings.iter().any(|warning| warning.contains(address)), runs_elsewhere, "{target}");
        }
        assert!(plan(&format!("{target} --address gate.test")).warnings.is_empty());
    }
    assert!(plan("k3d").warnings.is_empty());
    assert!(!plan("k3s --address registry.localhost:5001").warnings.is_empty());
}

#[test]
fn a_bare_host_gets_the_default_port_and_a_url_stands_as_written() {
    for (given, endpoint) in [
        ("gate.test", "http://gate.test:5000"),
        ("[fd00::1]", "http://[fd00::1]:5000"),
        ("gate.test:8080", "http://gate.test:8080"),
        ("https://gate.test/", "https://gate.test"),
    ] {
        let registries =
            yaml(file(&plan(&format!("k3s --address {given}")), "/etc/rancher/k3s/registries.yaml"));
        assert_eq!(registries, json!({ "mirrors": { "*": { "endpoint": [endpoint] } } }));
    }
}

#[test]
fn what_cannot_work_is_refused_with_the_reason() {
    for (line, reason) in [
        ("k3s --address ftp://gate.test", "expected HOST"),
        ("k3s --address https://gate.test/v2", "no path"),
        ("k3s --address gate.test --ca-file ca.crt", "https://"),
        ("k3s --address https://gate.test --ca-file /nowhere/ca.crt", "cannot read /nowhere/ca.crt"),
        ("k3s --address gate.test:5000 --mirror gate.test:5000", "itself"),
        ("docker --no-fallback", "falling back"),
        ("docker --mirror quay.io", "only docker.io"),
        ("buildkit --no-fallback", "falling back"),
        ("podman --mirror other.test:8443", "port"),
        ("openshift --mirror other.test:8443", "port"),
        ("docker --standby other.test", "is for containerd"),
        ("k3s --address gate.test --standby gate.test", "another pullgate"),
        ("k3s --address gate.test --standby https://other.test", "same scheme"),
        ("crio --apply --node-root /nowhere", "are for containerd"),
        ("k3s --apply --node-root /nowhere", "not a directory"),
        ("k3s --undo --node-root /nowhere --hosts-dir certs.d", "absolute"),
    ] {
        let error = try_plan(line).unwrap_err();
        assert!(error.contains(reason), "{line}: {error}");
    }
}

#[test]
fn a_ca_file_must_hold_certificates_and_no_key() {
    let error = |pem: &str| try_plan_with_ca("k3s --address https://gate.test", pem).unwrap_err();
    assert!(error("hello").contains("no PEM certificate"));
    assert!(error(&format!("{PEM}-----BEGIN PRIVATE KEY-----\n")).contains("private key"));
}

#[test]
fn every_target_places_the_ca_or_says_how_to_give_one() {
    for target in targets() {
        let line = format!("{target} --address https://gate.test");
        assert!(plan(&line).to_string().contains("--ca-file"), "{target}");
        assert!(try_plan_with_ca(&line, PEM).unwrap().to_string().contains(PEM), "{target}");
    }
}

#[test]
fn named_mirrors_replace_the_wildcard_and_keep_pushed_images_reachable() {
    let plan = plan("k3s --address gate.test --mirror index.docker.io,quay.io --mirror docker.io");
    let entry = json!({ "endpoint": ["http://gate.test:5000"] });
    assert_eq!(
        yaml(file(&plan, "/etc/rancher/k3s/registries.yaml")),
        json!({ "mirrors": { "docker.io": entry, "quay.io": entry, "gate.test:5000": entry } })
    );
}

#[test]
fn rke2_covers_the_node_the_agent_and_the_cluster_spec() {
    let plan = try_plan_with_ca("rke2 --address https://gate.test:5000 --no-fallback", PEM).unwrap();
    let mirrors = json!({ "*": { "endpoint": ["https://gate.test:5000"] } });
    let ca_file = "/etc/rancher/rke2/pullgate-ca.crt";
    for path in ["/etc/rancher/rke2/registries.yaml", "/etc/rancher/agent/registries.yaml"] {
        let configs = json!({ "gate.test:5000": { "tls": { "ca_file": ca_file } } });
        assert_eq!(yaml(file(&plan, path)), json!({ "mirrors": mirrors, "configs": configs }));
    }
    assert_eq!(file(&plan, ca_file), PEM);

    let no_fallback = json!({ "disable-default-registry-endpoint": true });
    assert_eq!(yaml(file(&plan, "/etc/rancher/rke2/config.yaml.d/50-pullgate.yaml")), no_fallback);
    let bundle = "LS0tLS1CRUdJTiBDRVJUSUZJQ0FURS0tLS0tCkFBQUEKLS0tLS1FTkQgQ0VSVElGSUNBVEUtLS0tLQo=";
    let registries = json!({ "mirrors": mirrors, "configs": { "gate.test:5000": { "caBundle": bundle } } });
    assert_eq!(rancher_spec(&plan), json!({ "registries": registries, "machineGlobalConfig": no_fallback }));
}

#[test]
fn rke2_keeps_the_fallback_unless_asked_and_says_what_stays_on_pullgate() {
    let text = plan("rke2 --address gate.test").to_string();
    assert!(!text.contains("disable-default-registry-endpoint"));
    for advice in ["--no-fallback", "rewrites and upstream passwords", "outside the cluster"] {
        assert!(text.contains(advice), "{advice}");
    }
}

#[test]
fn k3d_by_default_prints_the_shipped_cluster_config() {
    assert_eq!(yaml(file(&plan("k3d"), "k3d.yaml")), yaml(include_str!("../../../deploy/k3d.yaml")));
}

#[test]
fn an_unusual_port_is_also_opened_inside_the_cluster() {
    let config = yaml(file(&plan("k3d --address dev.localhost:5111"), "k3d.yaml"));
    let create = &config["registries"]["create"];
    assert_eq!((&create["hostPort"], &create["enforcePortMatch"]), (&json!("5111"), &json!(true)));
    assert_eq!(k3d_registries(&config)["mirrors"]["*"]["endpoint"], json!(["http://dev.localhost:5000"]));
    assert!(plan("kind --address dev.localhost:5111").to_string().contains("REGISTRY_HTTP_ADDR=:5111"));
}

#[test]
fn k3d_creates_no_registry_for_a_pullgate_elsewhere() {
    let plan = try_plan_with_ca("k3d --address https://gate.test --no-fallback", PEM).unwrap();
    let config = yaml(file(&plan, "k3d.yaml"));
    assert_eq!(config["registries"].get("create"), None);
    let ca_on_node = k3d_registries(&config)["configs"]["gate.test"]["tls"]["ca_file"].take();
    assert_eq!(
        config["volumes"][0]["volume"],
        format!("${{PWD}}/pullgate-ca.crt:{}", ca_on_node.as_str().unwrap())
    );
    assert_eq!(config["options"]["k3s"]["extraArgs"][0]["arg"], "--disable-default-registry-endpoint");
}

#[test]
fn kind_mounts_its_hosts_files_where_containerd_is_told_to_look() {
    let plan = plan("kind");
    let config = yaml(file(&plan, "kind.yaml"));
    let mount = json!({ "hostPath": "./kind-hosts", "containerPath": "/etc/containerd/certs.d" });
    assert_eq!(config["nodes"][0]["extraMounts"], json!([mount]));
    assert!(config["containerdConfigPatches"][0].as_str().unwrap().contains("\"/etc/containerd/certs.d\""));
    for registry in ["_default", "registry.localhost:5001"] {
        let hosts = file(&plan, &format!("kind-hosts/{registry}/hosts.toml"));
        assert!(hosts.contains("[host.\"http://registry.localhost:5000\"]"), "{hosts}");
    }
}

#[test]
fn buildkit_gives_the_mirror_a_table_of_its_own() {
    assert_eq!(
        file(&plan("buildkit --address gate.test --mirror quay.io"), "/etc/buildkit/buildkitd.toml"),
        "[registry.\"gate.test:5000\"]\n  http = true\n\n[registry.\"quay.io\"]\n  mirrors = [\"gate.test:5000\"]\n"
    );
}

#[test]
fn buildkit_is_told_whose_cache_it_reads_before_the_first_push() {
    let text = plan("buildkit --address gate.test").to_string();
    assert!(text.contains("--cache-from gate.test:5000/myteam/cache") && text.contains("--local"), "{text}");
}

#[test]
fn every_hosts_file_names_its_last_resort() {
    for (line, directory) in
        [("containerd --standby other.test", "/etc/containerd/certs.d"), ("kind", "kind-hosts")]
    {
        for (option, server) in [("", ""), ("--no-fallback", "http://gate.test:5000")] {
            let plan = plan(&format!("{line} --address gate.test --mirror quay.io {option}"));
            let hosts: toml::Table = file(&plan, &format!("{directory}/quay.io/hosts.toml")).parse().unwrap();
            assert_eq!(hosts["server"].as_str(), Some(server));
        }
    }
}

#[test]
fn json_lists_files_and_commands_in_order() {
    let document = serde_json::to_value(plan("docker")).unwrap();
    assert_eq!(document["steps"][0]["path"], "/etc/docker/daemon.json");
    assert_eq!(
        serde_json::from_str::<Value>(document["steps"][0]["content"].as_str().unwrap()).unwrap(),
        json!({ "registry-mirrors": ["http://localhost:5000"], "insecure-registries": ["localhost:5000"] })
    );
    assert_eq!(document["steps"][1]["command"], "systemctl restart docker");
    assert_eq!(document["warnings"], json!([]));
}

#[test]
fn a_standby_follows_the_address_and_shares_its_ca() {
    let line = "--address https://gate.test --standby https://[192.0.2.7]:5000";
    let plan = try_plan_with_ca(&format!("k3s {line}"), PEM).unwrap();
    let registries = yaml(file(&plan, "/etc/rancher/k3s/registries.yaml"));
    assert_eq!(
        registries["mirrors"]["*"]["endpoint"],
        json!(["https://gate.test", "https://192.0.2.7:5000"])
    );
    assert_eq!(registries["configs"]["192.0.2.7:5000"]["tls"]["ca_file"], "/etc/rancher/k3s/pullgate-ca.crt");

    let plan = try_plan_with_ca(&format!("containerd {line}"), PEM).unwrap();
    let hosts: toml::Table = file(&plan, "/etc/containerd/certs.d/_default/hosts.toml").parse().unwrap();
    let hosts = hosts["host"].as_table().unwrap();
    assert_eq!(hosts.keys().collect::<Vec<_>>(), ["https://gate.test", "https://192.0.2.7:5000"]);
    assert!(hosts.values().all(|host| host.get("ca").is_some()));
}

#[test]
fn crio_gets_podmans_file_and_a_reload() {
    let path = "/etc/containers/registries.conf.d/50-pullgate.conf";
    let [crio, podman] = ["crio", "podman"].map(|target| plan(&format!("{target} --address gate.test")));
    assert_eq!(file(&crio, path), file(&podman, path));
    assert!(crio.to_string().contains("systemctl reload crio"));
}

#[test]
fn openshift_mirrors_tags_and_digests_with_the_registry_in_the_path() {
    for (option, policy) in [("", "AllowContactingSource"), ("--no-fallback", "NeverContactSource")] {
        let plan = plan(&format!("openshift --address gate.test --mirror quay.io {option}"));
        let sets: Vec<_> = file(&plan, "pullgate-mirrors.yaml").split("---\n").map(yaml).collect();
        let entries = json!([{ "source": "quay.io", "mirrors": ["gate.test:5000/quay.io"], "mirrorSourcePolicy": policy }]);
        assert_eq!(
            (&sets[0]["kind"], &sets[1]["kind"]),
            (&json!("ImageDigestMirrorSet"), &json!("ImageTagMirrorSet"))
        );
        assert_eq!(sets[0]["spec"], json!({ "imageDigestMirrors": entries }));
        assert_eq!(sets[1]["spec"], json!({ "imageTagMirrors": entries }));
        assert!(plan.to_string().contains("insecureRegistries:\n      - \"gate.test:5000\""));
    }
    let secure = try_plan_with_ca("openshift --address https://gate.test:5000", PEM).unwrap().to_string();
    assert!(secure.contains("--from-file=gate.test..5000=") && !secure.contains("insecure"), "{secure}");
}
