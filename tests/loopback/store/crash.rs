//! Random pulls, pushes, evictions, pruning, retention and upstream faults, with `kill -9` at random moments.
//!
//! `PULLGATE_CRASH_KILLS` sets the length of the run and `PULLGATE_CRASH_SEED` its choices. The seed
//! does not fix how the threads interleave. `--nocapture` shows the figures.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use fastrand::Rng;
use testkit::{Blob, Call, Client, FakeRegistry, Image, KIB, Launch, MIB, Reply, ReservedPort, wait_until};

use super::healing::verify;
use crate::push::retention::retaining;
use crate::site::{APP, IMPATIENT, MINE, pullgate};
use crate::yaml;

/// A third of what the upstream holds, so that eviction never rests.
const CAP: usize = 3 * MIB;
const CLIENTS: usize = 4;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().expect(name))
}

#[derive(Debug, Default)]
struct Figures {
    downloads_verified: AtomicUsize,
    requests_failed_or_cut: AtomicUsize,
    layers_mounted: AtomicUsize,
    prunes_completed: AtomicUsize,
}

struct Run {
    client: Client,
    /// Upstream, tagged with their positions.
    images: Vec<Image>,
    acknowledged: Mutex<Vec<(String, Image)>>,
    /// The builds that the tag `dev` may stand for: the last that was acknowledged, and later ones.
    rebuilds: Mutex<Vec<Image>>,
    commands: Launch,
    figures: Figures,
}

impl Run {
    fn act(&self, rng: &mut Rng) {
        let outcome = match rng.u8(..14) {
            0..2 => self.push(rng),
            2..4 => self.pull_range(rng),
            4..7 => self.rebuild(rng),
            7 => self.prune(rng),
            _ => self.pull(rng),
        };
        if outcome.is_none() {
            self.figures.requests_failed_or_cut.fetch_add(1, SeqCst);
        }
    }

    /// A download may fail, but one that completes must be right.
    fn download(&self, call: Call, expected: &[u8]) -> Option<()> {
        let response = call.try_send().ok().filter(|response| response.is_clean_success())?;
        assert!(response.body == expected, "a client completed wrong bytes: {response:?}");
        self.figures.downloads_verified.fetch_add(1, SeqCst);
        Some(())
    }

    fn pull(&self, rng: &mut Rng) -> Option<()> {
        let (app, position) = (self.client.repo(APP), rng.usize(..self.images.len()));
        let image = &self.images[position];
        self.download(app.manifest_call("GET", &position.to_string()), &image.manifest.bytes)?;
        image.blobs().try_for_each(|blob| self.download(app.blob_call("GET", blob), &blob.bytes))
    }

    fn pull_range(&self, rng: &mut Rng) -> Option<()> {
        let layer = self.any_layer(rng);
        let first = rng.usize(..layer.size());
        let last = rng.usize(first..layer.size());
        let call =
            self.client.repo(APP).blob_call("GET", layer).header("range", format!("bytes={first}-{last}"));
        self.download(call, &layer.bytes[first..=last])
    }

    /// Pushes a new image on top of one of the upstream's layers, which is mounted if it is cached.
    fn push(&self, rng: &mut Rng) -> Option<()> {
        let status = |call: Call| Some(call.try_send().ok()?.status);
        let created = |call| (status(call)? == 201).then_some(());
        let (mine, tag) = (self.client.repo(MINE), format!("{:016x}", rng.u64(..)));
        let base = rng.choice(&self.images[..3]).unwrap().layers[0].clone();
        let image = Image::of_layers(&tag, vec![base.clone(), Blob::seeded(&tag, rng.usize(1..32 * KIB))]);

        let mount =
            mine.call("POST", &format!("blobs/uploads/?mount={}&from={APP}", base.digest)).try_send().ok()?;
        if mount.status == 201 {
            self.figures.layers_mounted.fetch_add(1, SeqCst);
        } else {
            created(mine.closing_call(mount.headers.get("location")?, &base).body(base.bytes))?;
        }
        created(mine.post_call(&image.config))?;
        created(mine.post_call(&image.layers[1]))?;
        created(mine.put_manifest_call(&tag, &image.manifest))?;
        self.acknowledged.lock().unwrap().push((tag, image));
        Some(())
    }

    /// Overwrites a tag of the same repository, with a layer that earlier builds or tagged images may have too.
    fn rebuild(&self, rng: &mut Rng) -> Option<()> {
        let (mut rebuilds, mine) = (self.rebuilds.try_lock().ok()?, self.client.repo(MINE));
        let shared = [Blob::seeded(&rng.u8(..4).to_string(), KIB), self.images[0].layers[0].clone()];
        let image = Image::of_layers(&rng.u64(..).to_string(), vec![rng.choice(shared).unwrap()]);
        let created = |call: Call| (call.try_send().ok()?.status == 201).then_some(());
        for blob in image.blobs() {
            created(mine.post_call(blob))?;
        }
        rebuilds.push(image.clone());
        created(mine.put_manifest_call("dev", &image.manifest))?;
        *rebuilds = vec![image];
        Some(())
    }

    /// If the server has just died, the command opens the store itself.
    fn prune(&self, rng: &mut Rng) -> Option<()> {
        let line = if rng.u8(..8) == 0 { "prune --cache" } else { "prune --untagged" };
        self.commands.cli(line).output().unwrap().status.success().then_some(())?;
        self.figures.prunes_completed.fetch_add(1, SeqCst);
        Some(())
    }

    fn any_layer(&self, rng: &mut Rng) -> &Blob {
        let image = rng.choice(&self.images).unwrap();
        rng.choice(&image.layers).unwrap()
    }

    /// Checks the acknowledged pushes from position `first` on, and returns how many there are in all.
    fn assert_pushes_kept(&self, first: usize) -> usize {
        let acknowledged = self.acknowledged.lock().unwrap();
        for (tag, image) in &acknowledged[first..] {
            self.client.repo(MINE).pull(tag, image);
        }
        let served = self.client.repo(MINE).manifest("dev").has_status(200);
        let rebuilds = self.rebuilds.lock().unwrap();
        let image = rebuilds.iter().find(|it| it.manifest.bytes == served.body).expect("the tag went back");
        image.blobs().for_each(|blob| drop(self.client.repo(MINE).pull_blob(blob)));
        acknowledged.len()
    }
}

fn misbehave(reply: Reply, rng: &mut Rng) -> Reply {
    let offset = rng.usize(..=reply.body.len());
    match rng.u8(..40) {
        0..3 => reply.cut_at(offset),
        3..5 => reply.corrupt(),
        5..8 => reply.chunked(),
        8..16 => reply.drip(32 * KIB, Duration::from_millis(2)),
        16 => Reply::status(503),
        17 => Reply::hang_up(),
        _ => reply,
    }
}

#[test]
fn no_kill_lets_a_wrong_byte_through_loses_a_push_or_breaks_the_cap() {
    let (kills, seed) = (setting("PULLGATE_CRASH_KILLS", 30), setting("PULLGATE_CRASH_SEED", 1));
    let (mut rng, started) = (Rng::with_seed(seed), Instant::now());
    let images: Vec<_> = (0..20)
        .map(|number| Image::seeded(&number.to_string(), &[rng.usize(1..64 * KIB), rng.usize(1..800 * KIB)]))
        .collect();
    let upstream = FakeRegistry::start();
    for (position, image) in images.iter().enumerate() {
        upstream.add_image(APP, &position.to_string(), image);
    }
    let upstream_rng = Mutex::new(rng.fork());
    upstream.on("", move |_, reply| misbehave(reply, &mut upstream_rng.lock().unwrap()));

    // The port stays ours between processes, so that clients never reach a stranger.
    let port = ReservedPort::on_loopback();
    let launch = retaining(pullgate(), "{match: dev, untagged: 0s}")
        .listen([port.addr])
        .registries(yaml::hub_at(&[&upstream]));
    let mut gate = launch.args(IMPATIENT).args(["--cache-size", &CAP.to_string()]).start();
    let first = Image::small("first");
    gate.repo(MINE).push("dev", &first);
    let (acknowledged, figures) = Default::default();
    let (client, commands, rebuilds) = (gate.client(), gate.launch(), vec![first].into());
    let run = Run { client, images, acknowledged, rebuilds, commands, figures };

    let (mut pushes, mut fullest, mut expiries) = (0, 0, 0);
    for kill in 1..=kills {
        let (actions, killed) = (AtomicUsize::new(0), AtomicBool::new(false));
        let logged = gate.log().matches("retention removed").count();
        std::thread::scope(|scope| {
            for _ in 0..CLIENTS {
                let (mut rng, run, actions, killed) = (rng.fork(), &run, &actions, &killed);
                scope.spawn(move || {
                    while !killed.load(SeqCst) && actions.load(SeqCst) < 1000 {
                        run.act(&mut rng);
                        actions.fetch_add(1, SeqCst);
                    }
                });
            }
            // Counting actions, not time, gives a busy machine the same run.
            let (goal, delay) = (rng.usize(..12), Duration::from_micros(rng.u64(..10_000)));
            wait_until("the clients to get on", || actions.load(SeqCst) >= goal);
            // Retention's first pass comes a second after the start, and frees the bytes after this line.
            if kill % 5 == 0 {
                wait_until("retention", || {
                    gate.log().matches("retention removed").count() > logged || actions.load(SeqCst) >= 1000
                });
                expiries += gate.log().matches("retention removed").count() - logged;
            }
            std::thread::sleep(delay);
            killed.store(true, SeqCst);
            gate.kill();
        });
        fullest = fullest.max(gate.cache_usage());
        assert!(fullest <= CAP, "{fullest} bytes were cached at kill {kill} of seed {seed}");
        upstream.forget_requests();
        gate.restart();
        pushes = run.assert_pushes_kept(pushes);
    }

    upstream.behave();
    for (position, image) in run.images.iter().enumerate() {
        // What was left unfinished may hold wrong bytes, which cost one failed download.
        image.blobs().for_each(|blob| drop(gate.repo(APP).blob(blob)));
        gate.repo(APP).pull(&position.to_string(), image);
    }
    upstream.stop();
    run.assert_pushes_kept(0);
    let report = verify(&gate, &[]);
    assert!(report.status.success(), "{report:?}");

    println!("seed {seed}, {kills} kills in {:.0?}: {:?}", started.elapsed(), run.figures);
    println!("{pushes} acknowledged pushes, all kept; at most {fullest} of {CAP} bytes cached");
    assert!(expiries > 0 && run.figures.prunes_completed.load(SeqCst) > 0, "nothing was pruned");
    assert!(pushes > 0 && fullest > CAP / 2, "the run was too short to show anything");
}
