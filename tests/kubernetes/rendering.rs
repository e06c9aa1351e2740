//! What the chart renders and what it refuses, without a cluster.

use std::fs;
use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use testkit::real::{Run, find_program};
use testkit::{Launch, assert_mentions};

use crate::support::{CHART, PROJECT, template};

/// Between them, these switch on every part of the chart.
const VARIANTS: [&str; 4] = [
    "",
    "--set registries.yaml=mirrors:,registries.files.ca=pem,peers.secret=0123456789abcdef,tls.existingSecret=tls \
     --set dockerConfig.existingSecret=pull,serviceMonitor.enabled=true,networkPolicy.enabled=true,node.standby=false \
     --set privateImages.forwardCredentials=true,completeImages=true,policy.yaml=images:,policy.files.key=pem,sync.yaml=alpine",
    "--set mode=site,site.offline=true,site.push=true,site.ingress.enabled=true,site.ingress.host=mirror.test \
     --set site.htpasswd.users=ci:hash,site.htpasswd.anonymousPull=true,policy.existingSecret=rules",
    "--set mode=site,site.replicas=3,site.bucket.url=s3://images/site,site.bucket.size=1TiB \
     --set site.bucket.serviceAccountAnnotations.role=mirror,site.bucket.region=north",
];

struct Objects(Vec<Value>);

#[track_caller]
fn render(arguments: &str) -> Objects {
    Objects(serde_saphyr::from_multiple(&template(arguments).succeeds()).unwrap())
}

impl Objects {
    #[track_caller]
    fn get(&self, kind: &str, name: &str) -> &Value {
        let found = self.0.iter().find(|object| object["kind"] == kind && object["metadata"]["name"] == name);
        found.unwrap_or_else(|| panic!("there is no {kind} {name} among {:?}", self.kinds()))
    }

    fn kinds(&self) -> Vec<&str> {
        self.0.iter().map(|object| object["kind"].as_str().unwrap()).collect()
    }

    fn pods(&self) -> impl Iterator<Item = &Value> {
        self.0.iter().filter_map(|object| object.pointer("/spec/template/spec"))
    }

    /// The server's variables.
    fn variables(&self) -> Value {
        let server =
            self.pods().map(|pod| &pod["containers"][0]).find(|it| it["name"] == "pullgate").unwrap();
        let pairs = server["env"].as_array().unwrap().iter();
        pairs.map(|pair| (pair["name"].as_str().unwrap(), pair["value"].clone())).collect()
    }
}

fn read_json(name: &str) -> Value {
    serde_saphyr::from_str(&fs::read_to_string(format!("{CHART}/{name}")).unwrap()).unwrap()
}

#[test]
fn the_chart_passes_helms_lint_and_has_the_programs_version() {
    Command::new(find_program("helm")).args(["lint", "--strict", CHART]).succeeds();
    let chart = read_json("Chart.yaml");
    assert_eq!([&chart["version"], &chart["appVersion"]], [env!("CARGO_PKG_VERSION"); 2]);
}

#[test]
fn rendering_is_the_same_every_time_and_on_an_upgrade() {
    for variant in VARIANTS {
        let first = template(variant).succeeds();
        for again in ["", "", "--is-upgrade"] {
            assert_eq!(template(&format!("{variant} {again}")).succeeds(), first);
        }
    }
}

#[test]
fn nothing_reaches_beyond_the_namespace_or_gets_a_token() {
    let harmless = "DaemonSet Deployment Ingress Job NetworkPolicy PersistentVolumeClaim PodDisruptionBudget Secret \
                    Service ServiceAccount ServiceMonitor";
    for objects in VARIANTS.map(render) {
        assert!(
            objects.kinds().iter().all(|kind| harmless.split(' ').any(|it| it == *kind)),
            "{:?}",
            objects.kinds()
        );
        assert!(objects.0.iter().all(|object| object["metadata"]["namespace"] == "pullgate"));
        assert_ne!(objects.pods().count(), 0);
        for pod in objects.pods() {
            assert_eq!((&pod["automountServiceAccountToken"], pod.get("hostNetwork")), (&json!(false), None));
            let confined = json!({
                "runAsNonRoot": true,
                "allowPrivilegeEscalation": false,
                "readOnlyRootFilesystem": true,
                "capabilities": { "drop": ["ALL"] },
            });
            assert_eq!(pod["containers"][0]["securityContext"], confined);
        }
    }
}

/// A variable that no flag has would be ignored in silence, and a flag that the schema lacks is refused.
#[test]
fn the_chart_and_serve_know_the_same_flags() {
    // The image sets the first two, and the chart mounts no file for the others.
    let left_out = ["data-dir", "container", "client-ca", "docker-socket"];
    let help = Launch::new(env!("CARGO_BIN_EXE_pullgate")).run("serve --help");
    let flags: Vec<_> =
        help.lines().filter_map(|line| line.trim().strip_prefix("--")?.split(' ').next()).collect();
    let names = |object: &Value| object.as_object().unwrap().keys().cloned().collect::<Vec<_>>();
    let variants = VARIANTS.into_iter().chain(["--set mode=site,site.offline=true,site.push=true"]);
    let variables = variants.flat_map(|variant| names(&render(variant).variables()));
    let set =
        variables.filter_map(|name| Some(name.strip_prefix("PULLGATE_")?.to_lowercase().replace('_', "-")));
    let known: Vec<_> =
        set.chain(names(&read_json("values.schema.json")["properties"]["flags"]["properties"])).collect();
    for flag in &known {
        assert!(flags.contains(&flag.as_str()), "serve has no --{flag}");
    }
    for flag in flags.into_iter().filter(|flag| !left_out.contains(flag)) {
        assert!(known.iter().any(|it| it == flag), "add {flag} under flags in values.schema.json");
    }
}

#[test]
fn flags_of_each_type_become_variables() {
    let flags = "--set flags.strict-tags=true,flags.no-prefetch=false,flags.allow={a.test,b.test},flags.min-free=0 \
                 --set-json flags.max-connections=2000000 --set flags.alias={gate.test},mode=site";
    let variables = render(flags).variables();
    let wanted = ["STRICT_TAGS", "NO_PREFETCH", "ALLOW", "MIN_FREE", "MAX_CONNECTIONS", "READ_ONLY"];
    assert_eq!(
        json!(wanted.map(|name| &variables[format!("PULLGATE_{name}")])),
        json!(["true", null, "a.test,b.test", "0", "2000000", "true"])
    );
    assert_mentions(variables["PULLGATE_ALIAS"].as_str().unwrap(), &["pullgate.pullgate.svc,", "gate.test"]);
}

#[test]
fn pushes_to_an_offline_site_need_the_login_if_there_is_one() {
    let open = render("--set mode=site,site.offline=true,site.push=true").variables();
    assert_eq!((open.get("PULLGATE_READ_ONLY"), &open["PULLGATE_ALLOW_PUSH"]), (None, &json!("true")));
    assert_eq!(render(VARIANTS[2]).variables().get("PULLGATE_ALLOW_PUSH"), None);
}

#[test]
fn a_registries_file_arrives_byte_for_byte_and_only_in_a_secret() {
    let file = format!("{PROJECT}/config/artifactory.yaml");
    let mut helm = template("--set-file");
    let objects = Objects(
        serde_saphyr::from_multiple(&helm.arg(format!("registries.yaml={file}")).succeeds()).unwrap(),
    );
    let stored = objects.get("Secret", "pullgate-registries")["data"]["registries.yaml"].as_str().unwrap();
    assert_eq!(BASE64_STANDARD.decode(stored).unwrap(), fs::read(file).unwrap());
    // So a change restarts no pod.
    assert_eq!(
        objects.get("DaemonSet", "pullgate"),
        render("--set registries.yaml=other").get("DaemonSet", "pullgate")
    );
}

/// Lays out the files of a pod's Secrets as the kubelet would, and has the program read them.
#[test]
fn the_server_and_the_upgrade_check_find_the_policy_and_its_key_in_both_modes() {
    const KEY: &str = "-----BEGIN PUBLIC KEY-----
MFkwEwYHKoZIzj0CAQYIKoZIzj0DAQcDQgAEdCOCPCoGykH5U3fJXMhX8IYEKVRx
lZiV8pTLvEVXJAp7l+JbFf7yOvBdxZJEftzpENhwgbVmxB+RjEQnPBcmuQ==
-----END PUBLIC KEY-----
";
    const POLICY: &str = "# Ours.\r\nimages:\r\n  - {match: a.test, signedBy: [{key: cosign.pub}]}\r\n";
    for (mode, kind) in [("daemonset", "DaemonSet"), ("site", "Deployment")] {
        let inputs = Launch::new(env!("CARGO_BIN_EXE_pullgate"));
        let (policy, key) = (inputs.write("policy", POLICY), inputs.write("key", KEY));
        let objects = render(&format!(
            r"--set mode={mode} --set-file policy.yaml={},policy.files.cosign\.pub={}",
            policy.display(),
            key.display()
        ));
        for workload in [objects.get(kind, "pullgate"), objects.get("Job", "pullgate-check")] {
            let pod = &workload["spec"]["template"]["spec"];
            let named =
                |list: &Value, name| list.as_array().unwrap().iter().find(|it| it["name"] == name).cloned();
            let mount = named(&pod["containers"][0]["volumeMounts"], "policy").unwrap();
            // The kubelet never refreshes a file that is mounted by itself.
            assert_eq!(mount.get("subPath"), None);
            let volume = named(&pod["volumes"], "policy").unwrap();
            let secret = objects.get("Secret", volume["secret"]["secretName"].as_str().unwrap());
            let launch = Launch::new(env!("CARGO_BIN_EXE_pullgate"));
            let directory = launch.path(&format!("root{}", mount["mountPath"].as_str().unwrap()));
            fs::create_dir_all(&directory).unwrap();
            for (name, content) in secret["data"].as_object().unwrap() {
                fs::write(directory.join(name), BASE64_STANDARD.decode(content.as_str().unwrap()).unwrap())
                    .unwrap();
            }
            let variable = named(&pod["containers"][0]["env"], "PULLGATE_POLICY").unwrap();
            let file = launch.path(&format!("root{}", variable["value"].as_str().unwrap()));
            assert_eq!(fs::read_to_string(&file).unwrap(), POLICY);
            let report = launch.env("PULLGATE_POLICY", &file).run("check");
            assert_mentions(&report, &["policy.yaml; errors: 0"]);
        }
        // So a change restarts no pod.
        let other = render(&format!("--set mode={mode},policy.yaml=other"));
        assert_eq!(objects.get(kind, "pullgate"), other.get(kind, "pullgate"));
    }
}

#[test]
fn a_policy_in_an_existing_secret_is_mounted_and_checked_as_it_is() {
    let objects = render("--set policy.existingSecret=rules --set-json flags.policy-max-tags=2000000");
    assert!(!objects.kinds().contains(&"Secret"));
    for workload in [objects.get("DaemonSet", "pullgate"), objects.get("Job", "pullgate-check")] {
        let volumes = workload["spec"]["template"]["spec"]["volumes"].as_array().unwrap();
        assert!(volumes.contains(&json!({ "name": "policy", "secret": { "secretName": "rules" } })));
    }
    let variables = objects.variables();
    assert_eq!(variables["PULLGATE_POLICY"], "/etc/pullgate/policy/policy.yaml");
    assert_eq!(variables["PULLGATE_POLICY_MAX_TAGS"], "2000000");
}

/// With `--reuse-values`, a chart's new defaults are absent.
#[test]
fn the_values_of_a_release_from_before_policies_render_the_same() {
    for mode in ["daemonset", "site"] {
        let rendered = |values| template(&format!("--set mode={mode},{values}")).succeeds();
        assert_eq!(rendered("policy=null"), rendered("policy.yaml="));
        assert!(!rendered("policy=null").contains("PULLGATE_POLICY"));
        assert_eq!(notes(&format!("mode={mode},policy=null")), notes(&format!("mode={mode}")));
        assert_eq!(
            rendered("policy.yaml=images:,policy.files=null,policy.existingSecret=null"),
            rendered("policy.yaml=images:")
        );
    }
}

#[track_caller]
fn notes(values: &str) -> String {
    let mut helm = Command::new(find_program("helm"));
    helm.env_clear().args(["install", "pullgate", CHART, "--dry-run=client", "--set", values]);
    helm.succeeds().split_once("\nNOTES:\n").unwrap().1.into()
}

#[test]
fn the_notes_say_where_a_policy_binds_and_whether_these_nodes_have_a_fallback() {
    const CAVEAT: &str = "deny, signedBy and newTags: wait bind only where nodes have no fallback";
    let [has, has_none, unknown, some_registries, no_peers] = [
        "nodes HAVE a fallback",
        "release's nodes have no fallback",
        "node.fallback has no effect",
        "only pulls from node.mirrors: a.test, b.test",
        "knows only the tags that it has pulled itself",
    ];
    for (values, expected) in [
        ("peers.existingSecret=a", vec![has]),
        ("peers.existingSecret=a,node.fallback=false", vec![has_none]),
        ("node.fallback=false,node.mirrors={a.test,b.test}", vec![has_none, some_registries, no_peers]),
        ("peers.existingSecret=a,node.fallback=false,node.runtime=none", vec![unknown]),
        ("mode=site,node.fallback=false", vec![unknown]),
    ] {
        assert!(!notes(values).contains("policy"));
        for policy in ["policy.yaml=images:", "policy.existingSecret=rules"] {
            let notes = notes(&format!("{values},{policy}"));
            assert_mentions(&notes, &[CAVEAT]);
            let all = [has, has_none, unknown, some_registries, no_peers];
            assert_eq!(Vec::from_iter(all.into_iter().filter(|it| notes.contains(it))), expected, "{notes}");
        }
    }
}

#[test]
fn only_the_host_port_leads_to_the_listener_that_asks_for_passwords() {
    let objects = render(VARIANTS[1]);
    let ports = &objects.get("DaemonSet", "pullgate")["spec"]["template"]["spec"]["containers"][0]["ports"];
    let node_local =
        json!({ "name": "node-local", "containerPort": 5001, "hostPort": 5050, "hostIP": "127.0.0.1" });
    assert_eq!(*ports, json!([{ "name": "registry", "containerPort": 5000 }, node_local]));
    assert_eq!(objects.variables()["PULLGATE_NODE_LOCAL_LISTEN"], ":5001");
    let services = objects.0.iter().filter(|object| object["kind"] == "Service").map(Value::to_string);
    assert!(services.into_iter().all(|service| !service.contains("5001") && !service.contains("node-local")));
    let site = render("--set mode=site,privateImages.forwardCredentials=true").variables();
    assert_eq!(
        (&site["PULLGATE_FORWARD_CREDENTIALS"], site.get("PULLGATE_NODE_LOCAL_LISTEN")),
        (&json!("true"), None)
    );
}

#[test]
fn only_the_daemonset_gives_way_before_the_kubelet_unless_told_otherwise() {
    let floors = ["", "--set flags.min-free=0", "--set mode=site"]
        .map(|it| render(it).variables()["PULLGATE_MIN_FREE"].take());
    assert_eq!(json!(floors), json!(["22%", "0", null]));
}

#[test]
fn the_check_before_an_upgrade_reads_the_new_files_and_can_be_switched_off() {
    let objects = render(&format!("{} --set checkOnUpgrade=null", VARIANTS[1]));
    let volumes =
        objects.get("Job", "pullgate-check")["spec"]["template"]["spec"]["volumes"].as_array().unwrap();
    let secrets: Vec<_> =
        volumes.iter().map(|volume| volume["secret"]["secretName"].as_str().unwrap()).collect();
    assert_eq!(
        secrets,
        [
            "pull",
            "pullgate-new-peers",
            "pullgate-new-policy",
            "pullgate-new-registries",
            "pullgate-new-sync",
            "tls"
        ]
    );
    for name in ["registries", "policy", "sync"] {
        let data = |prefix| &objects.get("Secret", &format!("{prefix}-{name}"))["data"];
        assert_eq!(data("pullgate-new"), data("pullgate"));
    }
    assert!(!template("--set checkOnUpgrade=false").succeeds().contains("pre-upgrade"));
}

#[test]
fn there_are_no_peers_without_a_secret() {
    let objects = render("");
    assert!(!objects.kinds().contains(&"Secret") && !objects.variables().to_string().contains("PEER"));
}

#[test]
fn each_preset_mounts_the_directory_that_set_up_writes_to() {
    for (values, hosts_dir) in [
        ("node.runtime=containerd", "/etc/containerd/certs.d"),
        ("node.runtime=k3s", "/var/lib/rancher/k3s/agent/etc/containerd/certs.d"),
        ("node.runtime=rke2", "/var/lib/rancher/rke2/agent/etc/containerd/certs.d"),
        ("node.hostsDir=/etc/cri/conf.d/hosts/", "/etc/cri/conf.d/hosts"),
    ] {
        let objects = render(&format!("--set {values},node.standby=false,node.mirrors={{quay.io}}"));
        let launch = Launch::new(env!("CARGO_BIN_EXE_pullgate"));
        let written = launch.path(&format!("host{hosts_dir}/quay.io/hosts.toml"));
        for (name, step, leaves_file) in [("pullgate", 1, true), ("pullgate-uninstall", 0, false)] {
            let pod = &objects.get("DaemonSet", name)["spec"]["template"]["spec"];
            let (container, volume) = (&pod["initContainers"][step], &pod["volumes"][step]);
            let mounted = format!("host{}", volume["hostPath"]["path"].as_str().unwrap());
            assert_eq!(container["volumeMounts"][0]["mountPath"], format!("/{mounted}"));
            fs::create_dir_all(launch.path(&mounted)).unwrap();
            let words: Vec<String> = serde_json::from_value(container["args"].clone()).unwrap();
            launch.run(&words.join(" ").replace("--node-root=/host", "--node-root=host"));
            let is_the_releases = fs::read_to_string(&written).map(|text| text.contains("pullgate/pullgate"));
            assert_eq!(is_the_releases.ok(), leaves_file.then_some(true), "{values}");
        }
    }
    assert!(!template("--set node.runtime=none").succeeds().contains("/host/"));
}

#[test]
fn replicas_get_a_disruption_budget_disposable_disks_and_their_service_account() {
    let objects = render(VARIANTS[3]);
    let deployment = &objects.get("Deployment", "pullgate")["spec"];
    let budget = json!({ "maxUnavailable": 1, "selector": deployment["selector"] });
    assert_eq!(objects.get("PodDisruptionBudget", "pullgate")["spec"], budget);
    assert_eq!(deployment["template"]["spec"]["volumes"], json!([{ "name": "data", "emptyDir": {} }]));
    assert_eq!(deployment["template"]["spec"]["serviceAccountName"], "pullgate");
    assert_eq!(
        objects.get("ServiceAccount", "pullgate")["metadata"]["annotations"],
        json!({ "role": "mirror" })
    );
    assert!(!objects.kinds().contains(&"PersistentVolumeClaim"));
}

#[test]
fn the_service_monitor_finds_each_pod_once() {
    let objects = render(&format!("{} --set serviceMonitor.labels.release=prometheus", VARIANTS[1]));
    let monitor = objects.get("ServiceMonitor", "pullgate");
    assert_eq!(monitor["metadata"]["labels"]["release"], "prometheus");
    let wanted = monitor["spec"]["selector"]["matchLabels"].as_object().unwrap();
    let is_found = |it: &&Value| {
        it["kind"] == "Service"
            && wanted.iter().all(|(label, value)| it["metadata"]["labels"][label] == *value)
    };
    let found: Vec<_> = objects.0.iter().filter(is_found).collect();
    assert_eq!(found, [objects.get("Service", "pullgate")]);
    assert_eq!(monitor["spec"]["endpoints"][0]["port"], found[0]["spec"]["ports"][0]["name"]);
}

#[test]
fn any_release_name_gives_valid_and_distinct_service_names() {
    for release in ["1.gate", "1pullgate", &"a".repeat(53)] {
        let rendered = Command::new(find_program("helm")).args(["template", release, CHART]).succeeds();
        let objects: Vec<Value> = serde_saphyr::from_multiple(&rendered).unwrap();
        let services = objects.iter().filter(|object| object["kind"] == "Service");
        let names: std::collections::BTreeSet<_> =
            services.map(|it| it["metadata"]["name"].as_str().unwrap()).collect();
        assert_eq!(names.len(), 3);
        assert!(
            names.iter().all(|name| name.starts_with('p') && name.len() <= 63 && !name.contains('.')),
            "{names:?}"
        );
    }
}

/// `key:` with nothing after it removes the chart's default.
#[test]
fn a_value_left_empty_is_refused_by_name_or_renders_whole() {
    fn paths(prefix: &str, values: &Value) -> Vec<String> {
        let entries = values.as_object().into_iter().flatten().filter(|(key, _)| !key.contains('.'));
        let with_children =
            |(key, value)| [vec![format!("{prefix}{key}")], paths(&format!("{prefix}{key}."), value)];
        entries.flat_map(with_children).flatten().collect()
    }
    for path in paths("", &read_json("values.yaml")) {
        let mode = if path.starts_with("site.") { "site" } else { "daemonset" };
        let values = format!("mode={mode},registries.yaml=mirrors:,serviceMonitor.enabled=true,{path}=null");
        let output = template(&format!("--set {values}")).output().unwrap();
        let [rendered, complaint] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
        if output.status.success() {
            assert!(
                ["null", "<nil>", "%!"].iter().all(|hole| !rendered.contains(hole)),
                "{path}: {rendered}"
            );
        } else {
            assert!(!complaint.contains("executing"), "{path}: {complaint}");
            assert_mentions(&complaint, &[path.rsplit('.').next().unwrap()]);
        }
    }
}

#[test]
fn mistakes_are_refused_by_name() {
    for (values, named) in [
        ("mode=cluster", "mode"),
        ("cachesize=1GiB", "cachesize"),
        ("cacheSize=plenty", "cacheSize"),
        ("node.runtime=docker", "runtime"),
        ("node.port=70000", "port"),
        ("node.cacheDir=/var", "cacheDir"),
        ("node.cacheDir=/var/lib/..", "cacheDir"),
        ("node.hostsDir=certs.d", "hostsDir"),
        ("node.mirrors={https://quay.io}", "mirrors"),
        ("flags.tag-tll=5s", "tag-tll"),
        ("flags.read-only=false", "read-only"),
        ("registries.yaml.mirrors.a=b", "yaml"),
        ("podSecurityContext.runAsUser=0", "runAsUser"),
        ("podSecurityContext.runAsUser=null", "runAsUser"),
        ("registries.yaml=a,registries.existingSecret=b", "only one of registries.yaml"),
        ("registries.files.ca=pem", "needs registries.yaml"),
        ("policy.yaml.images.a=b", "yaml"),
        ("policy.file.key=pem", "file"),
        ("policy.yaml=a,policy.existingSecret=b", "only one of policy.yaml"),
        ("policy.files.key=pem", "needs policy.yaml"),
        ("policy.files.key=pem,policy.existingSecret=b", "needs policy.yaml"),
        ("flags.policy-max-tags=1", "policy-max-tags"),
        ("peers.secret=short", "16 characters"),
        ("site.push=true", "read-only"),
        ("privateImages.forwardCredentials=true,node.expose=true", "plain HTTP"),
        ("privateImages.accessTtl=0s", "accessTtl"),
        ("site.offline=true", "needs mode=site"),
        ("networkPolicy.enabled=true", "ipBlock"),
        ("mode=site,peers.existingSecret=a", "needs mode=daemonset"),
        ("mode=site,site.replicas=2", "needs site.bucket.url"),
        ("mode=site,site.bucket.region=north", "needs site.bucket.url"),
        ("mode=site,site.bucket.url=images", "url"),
        ("mode=site,site.ingress.enabled=true", "site.ingress.host"),
        ("mode=site,site.htpasswd.anonymousPull=true", "site.htpasswd.users"),
        ("mode=site,site.service.nodePort=30500", "NodePort"),
    ] {
        assert_mentions(&template(&format!("--set {values}")).fails(), &[named]);
    }
}

#[test]
fn the_set_to_sync_is_mounted_where_the_flag_says() {
    let objects = render("--set sync.yaml=alpine:3,flags.sync-interval=2h");
    let pod = &objects.get("DaemonSet", "pullgate")["spec"]["template"]["spec"];
    let named =
        |list: &Value, name| list.as_array().unwrap().iter().find(|it| it["name"] == name).cloned().unwrap();
    let [mounts, variables] = ["volumeMounts", "env"].map(|field| &pod["containers"][0][field]);
    let file = format!("{}/images.yaml", named(mounts, "sync")["mountPath"].as_str().unwrap());
    assert_eq!(
        [
            named(variables, "PULLGATE_SYNC")["value"].take(),
            named(variables, "PULLGATE_SYNC_INTERVAL")["value"].take()
        ],
        [&*file, "2h"]
    );
    let secret =
        objects.get("Secret", named(&pod["volumes"], "sync")["secret"]["secretName"].as_str().unwrap());
    assert_eq!(secret["data"]["images.yaml"], BASE64_STANDARD.encode("alpine:3"));
}
