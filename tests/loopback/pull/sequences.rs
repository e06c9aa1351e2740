//! Seeded random sequences, checked against the two rules of `docs/pulls.md`.
//!
//! `PULLGATE_SEQUENCES=200` runs that many seeds. A failure prints its seed and steps.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

use fastrand::Rng;
use testkit::{Blob, FakeRegistry, Image, Index, KIB, Pullgate, Reply, Repo, wait_until};

use super::skipped_parts::is_linked;
use crate::site::{in_parallel, login_page, pullgate, throttled};
use crate::yaml;

const STEPS: usize = 40;

fn for_each_seed(run: impl Fn(Rng) + Sync) {
    let count: u64 = std::env::var("PULLGATE_SEQUENCES").map_or(3, |count| count.parse().unwrap());
    in_parallel(3, |lane| {
        for seed in (lane as u64..count).step_by(3) {
            println!("seed {seed}");
            run(Rng::with_seed(seed));
        }
    });
}

fn pick<'a, T>(rng: &mut Rng, items: &'a [T]) -> &'a T {
    &items[rng.usize(..items.len())]
}

/// Two registries behind one mirror, and a third with an endpoint of its own.
struct World {
    gate: Pullgate,
    mirror: FakeRegistry,
    direct: FakeRegistry,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Name {
    registry: &'static str,
    repository: &'static str,
}

const NAMES: [Name; 6] = [
    Name { registry: "docker.io", repository: "team/one" },
    Name { registry: "docker.io", repository: "team/two" },
    Name { registry: "a.test", repository: "team/three" },
    Name { registry: "a.test", repository: "team/four" },
    Name { registry: "b.test", repository: "team/five" },
    Name { registry: "b.test", repository: "team/six" },
];

impl World {
    fn start() -> Self {
        let (mirror, direct) = (FakeRegistry::start(), FakeRegistry::start());
        let file = yaml::mirror("*", &[mirror.url("")]) + &yaml::another_mirror("b.test", &[direct.url("")]);
        Self { gate: pullgate().registries(file).args(["--gc-grace", "1s"]).start(), mirror, direct }
    }

    fn upstream(&self, name: Name) -> &FakeRegistry {
        if name.registry == "b.test" { &self.direct } else { &self.mirror }
    }

    fn repo(&self, name: Name) -> Repo {
        self.gate.repo(name.repository).ns(name.registry)
    }

    /// Pushes `layers` by mounting them from `from`, and either finishes and deletes the image, or leaves.
    fn push_and_drop(&self, rng: &mut Rng, from: Name, layers: &[Blob]) {
        let (mine, image) =
            (self.gate.repo("dev/mine"), Image::of_layers(&rng.u64(..).to_string(), layers.to_vec()));
        for layer in layers {
            if mine.mount(layer, &format!("{}/{}", from.registry, from.repository)).status != 201 {
                mine.upload(layer).has_status(201);
            }
        }
        if rng.bool() {
            mine.upload(&image.config).has_status(201);
            // Collection may have taken an upload of a push that was slower than its grace.
            if mine.put_manifest("v1", &image.manifest).status == 201 {
                mine.delete_manifest(&image.manifest.digest).has_status(202);
            }
        }
    }
}

/// Whatever fails elsewhere, a request that the upstream would answer is answered, and with the current content.
#[test]
fn no_failure_reaches_a_request_that_it_does_not_prove_anything_about() {
    for_each_seed(|mut rng| {
        let mut world = World::start();
        let faults = Arc::<Mutex<HashMap<(&str, &str), Reply>>>::default();
        for upstream in [&world.mirror, &world.direct] {
            let faults = faults.clone();
            upstream.on("", move |request, reply| {
                let faults = faults.lock().unwrap();
                let applies = |(repository, kind): &(&str, &str)| {
                    request.repository() == Some(*repository)
                        && format!("{} {}", request.method, request.path()).contains(kind)
                };
                faults.iter().find(|(scope, _)| applies(scope)).map_or(reply, |(_, fault)| fault.clone())
            });
        }
        // A 429 goes on counting after the upstream has recovered, until a restart.
        let mut limited = HashSet::new();
        for step in 0..STEPS {
            let name = *pick(&mut rng, &NAMES);
            let kinds = ["/manifests/", "/blobs/", "/tags/"];
            let image = Image::small(&format!("{}", rng.u64(..)));
            let action = rng.u8(..12);
            println!("step {step}: {action} on {name:?}");
            match action {
                0..4 => {
                    let failures = [
                        Reply::status(502),
                        Reply::hang_up(),
                        login_page(),
                        throttled(600),
                        Reply::error(403, "DENIED"),
                    ];
                    let (kind, fault) = (*pick(&mut rng, &kinds), pick(&mut rng, &failures).clone());
                    limited.extend((fault.status == 429).then_some((name.repository, kind)));
                    faults.lock().unwrap().insert((name.repository, kind), fault);
                }
                4 => faults.lock().unwrap().retain(|(repository, _), _| *repository != name.repository),
                5 => world.push_and_drop(&mut rng, name, &image.layers),
                6 => {
                    world.gate.restart();
                    let faults = faults.lock().unwrap();
                    limited.retain(|scope| faults.get(scope).is_some_and(|fault| fault.status == 429));
                }
                _ => {}
            }
            let is_well = |kind| {
                let scope = (name.repository, kind);
                !faults.lock().unwrap().contains_key(&scope) && !limited.contains(&scope)
            };
            world.upstream(name).add_image(name.repository, "v1", &image);
            let repo = world.repo(name);
            let (manifest, layer, tags) =
                (repo.manifest("v1"), repo.blob(&image.layers[0]), repo.get("tags/list"));
            if is_well("/manifests/") {
                manifest.delivers(&image.manifest);
            }
            if is_well("/blobs/") {
                layer.delivers(&image.layers[0]);
            }
            if is_well("/tags/") {
                tags.has_cache_status("fwd=miss");
            }
        }
    });
}

/// A client with a content store, which asks only for what it lacks.
#[derive(Default)]
struct Node(HashSet<String>);

impl Node {
    fn pull(&mut self, repo: &Repo, tag: &str, index: &Index) {
        repo.head_manifest(tag).describes(&index.manifest);
        let image = &index.images[0];
        for manifest in [&index.manifest, &image.manifest] {
            if self.0.insert(manifest.digest.clone()) {
                repo.pull_manifest(&manifest.digest, manifest);
            }
        }
        for blob in image.blobs().filter(|blob| self.0.insert(blob.digest.clone())) {
            repo.pull_blob(blob);
        }
    }
}

/// What a client pulled whole, a client with nothing can pull with every upstream down.
#[test]
fn every_completed_pull_can_be_repeated_in_an_outage() {
    for_each_seed(|mut rng| {
        let mut world = World::start();
        let layers: Vec<_> =
            (0..6).map(|number| Blob::seeded(&format!("layer {number}"), 20 * KIB)).collect();
        let build = |number| {
            let parts = (0..3).map(|_| pick(&mut rng, &layers).clone()).collect();
            Index::new([
                ("amd64", Image::of_layers(&format!("image {number}"), parts)),
                ("arm64", Image::small("unused")),
            ])
        };
        let images: Vec<_> = (0..5).map(build).collect();
        let (mut nodes, mut pulled) = ([Node::default(), Node::default()], HashMap::new());
        let assert_all_pull_again = |world: &World, pulled: &HashMap<(Name, &str), &Index>| {
            [&world.mirror, &world.direct].into_iter().for_each(FakeRegistry::stop);
            for (&(name, tag), index) in pulled {
                Node::default().pull(&world.repo(name), tag, index);
            }
            [&world.mirror, &world.direct].into_iter().for_each(FakeRegistry::resume);
        };
        for step in 0..STEPS {
            let (name, index, tag) =
                (*pick(&mut rng, &NAMES), pick(&mut rng, &images), *pick(&mut rng, &["v1", "v2"]));
            let action = rng.u8(..12);
            println!("step {step}: {action} on {name:?} {tag} {}", index.manifest.digest);
            match action {
                0..2 => world.push_and_drop(&mut rng, name, &index.images[0].layers),
                2 => world.gate.restart(),
                3 => {
                    assert_all_pull_again(&world, &pulled);
                    // So that the endpoints no longer count as down.
                    world.gate.restart();
                }
                _ => {
                    let upstream = world.upstream(name);
                    upstream.add_index(name.repository, tag, index);
                    let faults = [Reply::status(503), Reply::hang_up()];
                    if let Some(fault) = faults.get(rng.usize(..6)).cloned() {
                        upstream.once(format!("/{}/blobs/", name.repository), move |_, _| fault.clone());
                    }
                    nodes[rng.usize(..2)].pull(&world.repo(name), tag, index);
                    // What was skipped is confirmed in the background.
                    let (image, full_name) =
                        (&index.images[0], format!("{}/{}", name.registry, name.repository));
                    for part in image.blobs().chain([&image.manifest]) {
                        wait_until(&format!("{part:?} in {full_name}"), || {
                            is_linked(&world.gate, &full_name, part)
                        });
                    }
                    upstream.behave();
                    pulled.insert((name, tag), index);
                }
            }
        }
        wait_until("collection to take what was pushed", || world.gate.files("kept/blobs").is_empty());
        assert_all_pull_again(&world, &pulled);
    });
}
