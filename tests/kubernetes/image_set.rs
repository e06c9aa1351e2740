//! The guide in `docs/image-sets.md`, followed as it is written, with no network between its two sides.

use std::fs;
use std::path::Path;
use std::sync::mpsc;

use serde_json::json;
use testkit::real::images::{ARCHITECTURE, Layer, runnable};
use testkit::real::{Cluster, DockerRegistry, Release, Run, Sandbox};
use testkit::{FakeRegistry, Image, Index, Launch, Reply, assert_mentions};

use crate::support::PROJECT;

const POD: &str = "apiVersion: v1
kind: Pod
metadata: {name: 'wiki-{{ .Release.Revision }}'}
spec:
  terminationGracePeriodSeconds: 0
  containers: [{name: wiki, image: '{{ .Values.repository }}:{{ .Chart.Version }}'}]
";

/// The guide's block of code that has `words`, with this test's hosts and sizes.
#[track_caller]
fn code_with(words: &str) -> String {
    let guide = fs::read_to_string(format!("{PROJECT}/docs/image-sets.md")).unwrap();
    let block = guide
        .split("```")
        .skip(1)
        .step_by(2)
        .find(|code| code.contains(words))
        .expect("the guide has no such code");
    let code = block.split_once('\n').unwrap().1.replace("https://harbor", "http://harbor");
    let hosts = [
        ("harbor.example.com", "localhost:7000"),
        ("mirror.internal", "mirror.test"),
        ("example.com", "test"),
    ];
    hosts.iter().fold(code.replace("4GB", "300KiB"), |code, (from, to)| code.replace(from, to))
}

/// Both sides work in `directory`, as if it were carried to and fro.
#[track_caller]
fn follow(sandbox: &Sandbox, launch: &Launch, directory: &Path, code: &str) -> String {
    let mut shell = sandbox.command("bash -euc");
    let command = launch.cli("");
    let variables = command.get_envs().filter(|(name, _)| name.to_string_lossy().starts_with("PULLGATE_"));
    shell.envs(variables.filter_map(|(name, value)| Some((name, value?)))).env("COSIGN_PASSWORD", "");
    let prelude = format!("pullgate() {{ '{}' \"$@\"; }}\n", env!("CARGO_BIN_EXE_pullgate"));
    shell.current_dir(directory).arg(prelude + code).succeeds()
}

/// Publishes a release and exports the site, twice.
fn connected_side(directory: &Path, turns: &mpsc::Receiver<()>, done: &mpsc::Sender<()>) {
    let (sandbox, web) = (Sandbox::enter(), FakeRegistry::start());
    let registry = DockerRegistry::start();
    let mirrors =
        json!({"mirrors": {"registry.test": {"endpoint": [format!("http://{}", registry.addr())]}}});
    let launch = Launch::new(env!("CARGO_BIN_EXE_pullgate")).registries(mirrors.to_string());
    let run = |code: &str| follow(&sandbox, &launch, directory, code);
    fs::write(
        directory.join("site.yaml"),
        code_with("# site.yaml").replace("https://charts.test", &web.url("")),
    )
    .unwrap();
    run(
        "echo 'repository: registry.test/team/wiki' >values.yaml && echo 'echo installed' >install.sh && chmod +x install.sh",
    );
    run("cosign generate-key-pair");
    sandbox.write("wiki/templates/pod.yaml", POD);
    let (charts, busybox) = (sandbox.path("").display().to_string(), Layer::busybox());
    let add = |repository: &str, version: &str| {
        let image = runnable(
            ARCHITECTURE,
            &[busybox.clone(), Layer::of_file(repository, version)],
            &["sleep", "600"],
        );
        let index = Index::new([("s390x", Image::small(version)), (ARCHITECTURE, image)]);
        registry.add_index(repository, version, &index);
        index.manifest.digest
    };
    let releases = [
        (&["1.3.0", "1.4.0", "1.5.0", "2.0.0"][..], "3.1.0", "openssl genpkey"),
        (&["1.6.0"], "3.2.0", "--delta"),
    ];
    for (agents, wiki, export) in releases {
        turns.recv().unwrap();
        for digest in agents.iter().map(|version| add("team/agent", version)) {
            let options = "--yes --key cosign.key --use-signing-config=false --tlog-upload=false";
            run(&format!("cosign sign {options} {}/team/agent@{digest}", registry.addr()));
        }
        add("team/wiki", wiki);
        sandbox.write("wiki/Chart.yaml", format!("apiVersion: v2\nname: wiki\nversion: {wiki}\n"));
        run(&format!("cd {charts} && helm package wiki && helm repo index ."));
        for file in ["index.yaml".into(), format!("wiki-{wiki}.tgz")] {
            web.answer(
                &*file,
                Reply::with_content(200, "application/octet-stream", fs::read(sandbox.path(&file)).unwrap()),
            );
        }
        run(&code_with(export));
        done.send(()).unwrap();
    }
}

#[test]
fn the_guide_installs_updates_prunes_and_copies_a_site() {
    let site = Launch::new(env!("CARGO_BIN_EXE_pullgate"));
    let (directory, (turn, turns), (done, exported)) = (site.path(""), mpsc::channel(), mpsc::channel());
    std::thread::scope(|scope| {
        let (directory, turn) = (&directory, turn);
        scope.spawn(move || connected_side(directory, &turns, &done));
        turn.send(()).unwrap();
        let sandbox = Sandbox::enter();
        let cluster = Cluster::start(&sandbox, &[Release::Two]);
        let run = |words: &str| follow(&sandbox, &site, directory, &code_with(words));
        exported.recv().unwrap();
        assert!(directory.join("site.tar.003").exists());

        assert_mentions(
            &run("pullgate inspect"),
            &["signature: verified", "intact: yes", "registry.test/team/wiki:3.1.0"],
        );
        assert_eq!(follow(&sandbox, &site, directory, "bin/install.sh"), "installed");
        sandbox.add_host("mirror.test", Sandbox::ADDRESS);
        let _mirror = site.clone().args(["--offline", "--alias", "mirror.test"]).listen([":5000"]).start();
        let hosts = format!("server = \"http://{}:5000\"\n", Sandbox::ADDRESS);
        cluster.nodes[0].write("/etc/containerd/certs.d/_default/hosts.toml", &hosts);
        let running_image = |pod: &str| {
            cluster.wait_for(pod, "condition=Ready");
            cluster.get(pod)["spec"]["containers"][0]["image"].take()
        };
        run("helm install");
        assert_eq!(running_image("pod/wiki-1"), "registry.test/team/wiki:3.1.0");

        run("pullgate inventory");
        turn.send(()).unwrap();
        exported.recv().unwrap();
        run("helm upgrade");
        assert_eq!(running_image("pod/wiki-2"), "registry.test/team/wiki:3.2.0");
        let names = "docker.io/charts/wiki:3.2.0 docker.io/site/install.sh:latest registry.test/team/agent:1.5.0 \
                     registry.test/team/agent:1.6.0 registry.test/team/wiki:3.2.0";
        assert_eq!(site.image_names().join(" "), names);

        let _registry = DockerRegistry::options().listen("127.0.0.1:7000").start();
        assert_mentions(&run("pullgate copy"), &["docker-manifest-digest"]);
        assert_mentions(
            &fs::read_to_string(directory.join("nodes.yaml")).unwrap(),
            &["registry.test", "site/$1"],
        );
    });
}
