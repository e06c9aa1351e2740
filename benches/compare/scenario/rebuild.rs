//! From the end of `docker build` until containerd has the image unpacked, by three ways: a pull through
//! `--docker-socket`, `docker push` to pullgate and a pull, and `docker save | ctr import`. The image has a layer of
//! 128 MiB that stays and one of 8 MiB that changes with each build, and both compress to about a half. Each way has
//! had an earlier build. Needs root and Docker.

use testkit::real::{Containerd, Dockerd, Engine, Release, Run, Sandbox};
use testkit::{Launch, MIB, seeded_bytes, sha256};

use super::in_sandbox;
use crate::contender::Contender::Pullgate;
use crate::contender::Field;
use crate::report::Row;
use crate::rounds::{Figures, quantile, seconds};

const WAYS: [&str; 3] = ["`--docker-socket`", "`docker push` and a pull", "`docker save \\| ctr import`"];
const ROUNDS: usize = 5;

pub fn run(field: &Field) -> Vec<Row> {
    let mut rows = Vec::new();
    for (engine, store) in [(Engine::NewClassic, "classic"), (Engine::NewContainerd, "containerd")] {
        let times = in_sandbox(|sandbox| measure(field, sandbox, engine));
        rows.extend(WAYS.iter().zip(times).map(|(way, time)| {
            let work = format!("A rebuild of 8 of 136 MiB reaches containerd, {store} store: {way}");
            Row::new(work, "s", Figures::from([(Pullgate, time)]))
        }));
    }
    rows
}

fn half_compressible(seed: &str, size: usize) -> Vec<u8> {
    seeded_bytes(seed, size).into_iter().map(|byte| b'a' + byte % 16).collect()
}

fn measure(field: &Field, sandbox: &Sandbox, engine: Engine) -> [f64; 3] {
    let docker = Dockerd::start_as(sandbox, engine);
    let gate = Launch::new(&field.binary).args(["--docker-socket", "/run/docker.sock"]).start();
    let url = format!("http://{}", gate.addr());
    sandbox.write("hosts/_default/hosts.toml", format!("server = {url:?}\n[host.{url:?}]\n"));
    sandbox.write("context/Dockerfile", "FROM scratch\nCOPY base /\nCOPY app /\n");
    sandbox.write("context/base", half_compressible("base", 128 * MIB));
    let names =
        ["docker.io/library/built:dev".into(), format!("{}/pushed:dev", gate.addr()), "saved:dev".into()];
    let nodes = WAYS.map(|_| Containerd::start(Release::System));

    let mut times = WAYS.map(|_| Vec::new());
    for round in 0..=ROUNDS {
        for way in (0..WAYS.len()).cycle().skip(round).take(WAYS.len()) {
            let (name, node) = (&names[way], &nodes[way]);
            let app = half_compressible(&format!("{round} {way}"), 8 * MIB);
            sandbox.write("context/app", &app);
            sandbox.run(&format!("docker-buildx build --quiet --tag {name} context"));
            let pull = || drop(node.pull(&sandbox.path("hosts"), name).succeeds());
            let time = seconds(|| match way {
                0 => pull(),
                1 => {
                    docker.run(&format!("push {name}"));
                    pull();
                }
                _ => {
                    let mut save = sandbox.command(&format!("docker save {name}"));
                    let mut save = save.stdout(std::process::Stdio::piped()).spawn().unwrap();
                    node.ctr("images import -").stdin(save.stdout.take().unwrap()).succeeds();
                    assert!(save.wait().unwrap().success());
                }
            });
            let layers = docker.run(&format!("inspect --format {{{{.RootFS.Layers}}}} {name}"));
            let chain = sha256(layers.trim_matches(['[', ']']).as_bytes());
            assert!(node.ctr("snapshots list").succeeds().contains(&chain), "the node has another build");
            eprintln!("  {:<32} {time:.3}", WAYS[way]);
            times[way].extend((round > 0).then_some(time));
        }
    }
    times.map(|times| quantile(times, 0.5))
}
