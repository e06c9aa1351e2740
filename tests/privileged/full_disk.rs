//! A disk that is really full, or read-only.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;
use testkit::{Blob, FakeRegistry, Image, KIB, MIB, Pullgate, Repo, wait_until};

use crate::{pullgate, run};

const APP: &str = "team/app";
const MINE: &str = "dev/mine";

/// A tmpfs of 16 MiB.
struct Disk(TempDir);

impl Disk {
    fn mount() -> Self {
        let disk = Self(TempDir::new().unwrap());
        run(Command::new("mount")
            .args(["-t", "tmpfs", "-o", "size=16m,nr_inodes=1000", "tmpfs"])
            .arg(disk.0.path()));
        disk
    }

    fn ballast(&self) -> PathBuf {
        self.0.path().join("ballast")
    }

    /// Takes all the free space, as another program would.
    fn fill(&self) {
        fs::create_dir_all(self.ballast()).unwrap();
        let mut file = File::create(self.ballast().join("bytes")).unwrap();
        let failure = std::iter::repeat_with(|| file.write_all(&[1; 4 * KIB])).find_map(Result::err).unwrap();
        assert_eq!(failure.kind(), ErrorKind::StorageFull);
    }

    fn use_up_inodes(&self) {
        fs::create_dir_all(self.ballast()).unwrap();
        let failure =
            (0..).find_map(|number| File::create(self.ballast().join(number.to_string())).err()).unwrap();
        assert_eq!(failure.kind(), ErrorKind::StorageFull);
    }

    fn make_room(&self) {
        fs::remove_dir_all(self.ballast()).unwrap();
    }

    fn free(&self) -> usize {
        let statistics = rustix::fs::statvfs(self.0.path()).unwrap();
        (statistics.f_bavail * statistics.f_frsize) as usize
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(self.0.path()).status();
    }
}

/// A mirror of one upstream, on a disk far smaller than its cap.
struct Site {
    gate: Pullgate,
    upstream: FakeRegistry,
    disk: Disk,
}

impl Site {
    fn start(min_free: &str) -> Self {
        let (upstream, disk) = (FakeRegistry::start(), Disk::mount());
        let launch = pullgate()
            .registries(format!("mirrors: {{ docker.io: {{ endpoint: [{:?}] }} }}", upstream.url("")));
        let gate = launch.data_dir(disk.0.path().join("data")).args(["--min-free", min_free]).start();
        Self { gate, upstream, disk }
    }

    fn app(&self) -> Repo {
        self.gate.repo(APP)
    }

    fn offer(&self, tag: &str, layer_size: usize) -> Image {
        let image = Image::seeded(tag, &[layer_size]);
        self.upstream.add_image(APP, tag, &image);
        image
    }
}

#[test]
fn images_stream_from_a_full_disk_and_caching_comes_back_unaided() {
    for exhaust in [Disk::fill, Disk::use_up_inodes] {
        let site = Site::start("0");
        let image = site.offer("v1", 4 * MIB);
        exhaust(&site.disk);
        site.app().pull("v1", &image);
        assert!(!site.gate.has_cached(&image.layers[0]));

        site.disk.make_room();
        wait_until("caching to come back", || {
            site.app().pull("v1", &image);
            image.blobs().chain([&image.manifest]).all(|blob| site.gate.has_cached(blob))
        });
        site.upstream.stop();
        site.app().pull("v1", &image);
    }
}

#[test]
fn a_disk_that_fills_during_a_download_fails_no_reader() {
    let site = Site::start("0");
    let layer = &site.offer("v1", 8 * MIB).layers[0];
    let rest = site.upstream.hold(layer, 2 * MIB);
    let readers = [(); 3].map(|()| site.app().blob_call("GET", layer).open().read_to(MIB));
    site.disk.fill();
    rest.open();
    for reader in readers {
        reader.finish().delivers(layer);
    }
}

#[test]
fn a_layer_larger_than_the_disk_streams() {
    let site = Site::start("0");
    site.app().pull("v1", &site.offer("v1", 24 * MIB));
}

#[test]
fn old_content_makes_way_so_that_the_free_space_floor_holds() {
    let site = Site::start("6MiB");
    for number in 0..24 {
        let layer = &site.offer(&number.to_string(), MIB).layers[0];
        site.app().pull_blob(layer);
        site.gate.wait_until_cached(layer);
        assert!(site.disk.free() >= 6 * MIB, "{} bytes are free", site.disk.free());
    }
}

#[test]
fn a_push_to_a_full_disk_gets_507_and_earlier_pushes_stay_intact() {
    let mut site = Site::start("0");
    let (earlier, later) = (Image::small("earlier"), Image::seeded("later", &[2 * MIB]));
    let mine = site.gate.repo(MINE);
    mine.push("v1", &earlier);
    let session = mine.start_upload();
    site.disk.fill();

    let layer = &later.layers[0];
    mine.closing_call(&session, layer).body(layer.bytes.clone()).send().is_error(507).mentions(&["space"]);
    mine.post_call(layer).send().is_error(507);
    let successor = earlier.manifest.edited(|json| json["annotations"] = serde_json::json!({ "new": "yes" }));
    mine.put_manifest("v1", &successor).is_error(507);
    mine.pull("v1", &earlier);

    site.gate.restart();
    site.gate.repo(MINE).pull("v1", &earlier);
    site.disk.make_room();
    site.gate.repo(MINE).push("v2", &later);
}

#[test]
fn a_push_larger_than_the_disk_gives_its_space_back() {
    let site = Site::start("0");
    site.gate.repo(MINE).upload(&Blob::seeded("too large", 24 * MIB)).is_error(507);
    site.gate.repo(MINE).push("v1", &Image::seeded("fits", &[10 * MIB]));
}

#[test]
fn a_push_takes_its_room_from_the_cache() {
    let site = Site::start("0");
    let cached = &site.offer("v1", 12 * MIB).layers[0];
    site.app().pull_blob(cached);
    site.gate.wait_until_cached(cached);
    site.gate.repo(MINE).push("v1", &Image::seeded("mine", &[8 * MIB]));
}

#[test]
fn a_read_only_data_directory_stops_the_start_and_is_named() {
    let disk = Disk::mount();
    run(Command::new("mount").args(["-o", "remount,ro"]).arg(disk.0.path()));
    let message = pullgate().data_dir(disk.0.path()).refusal();
    testkit::assert_mentions(&message, &[disk.0.path().to_str().unwrap(), "read-only", "--data-dir"]);
}

impl Site {
    fn cache(&self, tag: &str, layer_size: usize) -> Image {
        let image = self.offer(tag, layer_size);
        self.app().pull(tag, &image);
        image.blobs().for_each(|blob| self.gate.wait_until_cached(blob));
        image
    }

    /// An upload that does not state its length, as Docker's do not.
    fn stream(&self, blob: &Blob) -> testkit::Response {
        let mine = self.gate.repo(MINE);
        let call = mine.closing_call(&mine.start_upload(), blob).header("transfer-encoding", "chunked");
        let mut connection = call.begin();
        connection
            .write([format!("{:x}\r\n", blob.size()).as_bytes(), &blob.bytes, b"\r\n0\r\n\r\n"].concat());
        connection.response()
    }
}

#[test]
fn a_download_of_unknown_size_evicts_only_if_it_fits_above_the_floor() {
    for (min_free, floor) in [("0", 0), ("8MiB", 8 * MIB)] {
        let site = Site::start(min_free);
        let older = site.cache("older", 3 * MIB);
        site.upstream.on("/blobs/", |_, reply| reply.chunked());
        site.app().pull_blob(&site.offer("too large", 24 * MIB).layers[0]);
        assert!(older.blobs().all(|blob| site.gate.has_cached(blob)));

        wait_until("the space to come back", || site.disk.free() > 12 * MIB);
        let filler = site.cache("filler", 12 * MIB - floor);
        let fitting = &site.offer("fits", 2 * MIB).layers[0];
        site.app().pull_blob(fitting);
        site.gate.wait_until_cached(fitting);
        assert!(!site.gate.has_cached(&older.layers[0]) && site.gate.has_cached(&filler.layers[0]));
        assert!(site.disk.free() >= floor);
    }
}

#[test]
fn an_upload_or_import_evicts_only_if_it_fits_above_the_floor() {
    let site = Site::start("8MiB");
    let (cached, large) = (site.cache("cached", 3 * MIB), site.offer("large", 9 * MIB));
    let mine = site.gate.repo(MINE);
    mine.upload(&large.layers[0]).is_error(507);
    mine.post_call(&large.layers[0]).send().is_error(507);
    site.stream(&large.layers[0]).is_error(507);
    let exporter = site.gate.launch().data_dir(site.gate.launch().path("other"));
    exporter.run("export team/app:large -o large.tar");
    testkit::assert_mentions(&site.gate.launch().fails("import large.tar"), &["--min-free"]);
    assert!(cached.blobs().all(|blob| site.gate.has_cached(blob)));

    site.stream(&Blob::seeded("fits", 7 * MIB)).has_status(201);
    assert!(site.disk.free() >= 8 * MIB);
}

#[test]
fn an_upload_that_states_a_length_beyond_the_disk_evicts_nothing() {
    let site = Site::start("0");
    let cached = site.cache("cached", 12 * MIB);
    site.gate.repo(MINE).upload(&Blob::seeded("too large", 17 * MIB)).is_error(507);
    assert!(cached.blobs().all(|blob| site.gate.has_cached(blob)));
}

#[test]
fn old_content_makes_way_when_inodes_run_out_and_doctor_says_so() {
    let site = Site::start("0");
    let old: Vec<_> = (0..16).map(|number| site.cache(&format!("old{number}"), KIB)).collect();
    site.disk.use_up_inodes();
    let doctor =
        site.gate.launch().cli("doctor --min-free 0 --cache-size 1MiB --node-root .").output().unwrap();
    testkit::assert_mentions(&String::from_utf8_lossy(&doctor.stdout), &["of 1000 inodes"]);

    let new: Vec<_> = (0..20).map(|number| site.cache(&format!("new{number}"), KIB)).collect();
    site.gate.repo(MINE).push("v1", &Image::small("mine"));
    assert!(!site.gate.has_cached(&old[0].layers[0]));
    site.upstream.stop();
    for (number, image) in new.iter().enumerate().skip(16) {
        site.app().pull(&format!("new{number}"), image);
    }
}

#[test]
fn a_store_on_a_read_only_mount_is_served_and_read_by_commands() {
    let mut site = Site::start("0");
    let (cached, mine) = (site.cache("v1", MIB), Image::small("mine"));
    let uncached = site.offer("v2", MIB);
    site.gate.repo(MINE).push("v1", &mine);
    site.gate.kill();
    run(Command::new("mount").args(["-o", "remount,ro"]).arg(site.disk.0.path()));
    let launch = site.gate.launch();
    testkit::assert_mentions(&launch.clone().refusal(), &["Read-only", "--offline --read-only"]);

    site.gate.restart_with(|launch| launch.args(["--offline", "--read-only"]));
    site.app().pull("v1", &cached);
    site.gate.repo(MINE).pull("v1", &mine);
    assert_eq!(launch.image_names(), ["docker.io/team/app:v1"]);
    launch.run("verify");
    let doctor = launch.cli("doctor --offline --node-root .").output().unwrap();
    testkit::assert_mentions(&String::from_utf8_lossy(&doctor.stdout), &["serve it with --read-only"]);
    launch.run("export team/app:v1 team/app:v2 -o out.tar");
    assert!(!site.gate.log().contains("WARN"));

    let far = pullgate().arg("--offline").start();
    far.launch().run(&format!("import {}", launch.path("out.tar").display()));
    far.repo(APP).pull("v1", &cached);
    far.repo(APP).pull("v2", &uncached);
}

#[test]
fn a_bind_mount_that_cannot_be_written_to_is_named_as_the_host_knows_it() {
    let (disk, inside) = (Disk::mount(), Disk(TempDir::new().unwrap()));
    let outside = disk.0.path().join("srv/registry");
    fs::create_dir_all(&outside).unwrap();
    std::os::unix::fs::chown(&outside, Some(1234), None).unwrap();
    run(Command::new("mount").arg("--bind").args([&outside, inside.0.path()]));
    let launch =
        pullgate().wrapped_in(["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]);
    let message = launch.data_dir(inside.0.path()).refusal();
    testkit::assert_mentions(&message, &["user 1234", "the host's /srv/registry", "sudo chown -R "]);
}

#[test]
fn with_a_percentage_the_cache_gives_way_even_if_that_cannot_restore_the_floor() {
    let site = Site::start("50%");
    let images = ["first", "second", "third"].map(|tag| site.cache(tag, 3 * MIB));
    assert!(site.disk.free() >= 8 * MIB && !site.gate.has_cached(&images[0].layers[0]));
    site.disk.fill();
    wait_until("the cache to give way", || site.disk.free() >= 5 * MIB);
}

#[test]
fn a_percentage_holds_for_inodes_too() {
    let site = Site::start("80%");
    (0..60).for_each(|number| drop(site.cache(&format!("v{number}"), KIB)));
    let statistics = rustix::fs::statvfs(site.disk.0.path()).unwrap();
    assert!((780..830).contains(&statistics.f_favail), "{} inodes are free", statistics.f_favail);
}
