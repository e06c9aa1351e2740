//! pullgate starts on a store of 100,000 blobs and 10,000 tags, and on a tenth of that. Needs root.
//!
//! pullgate caches one image of ten small blobs, and its files are then copied for each further image, with
//! other digests, repository and tag. The store is on an ext4 image of its own. For a cold start that is mounted
//! anew, with the image dropped from the page cache; a warm start follows it.
//!
//! The time runs from starting the process until it has logged its port and served a blob. Then 100 images from
//! all over the store are pulled by tag, each reply must be marked as a hit, and peak memory is read.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use rustix::fs::{Advice, fadvise};
use tempfile::TempDir;
use testkit::real::Run;
use testkit::{Blob, Image, Launch};

use super::{GIB, in_sandbox};
use crate::client::{Client, Head, block_on};
use crate::contender::Contender::Pullgate;
use crate::contender::{Field, Server};
use crate::report::Row;
use crate::rounds::medians;
use crate::upstream::{Link, Upstream};

const TAGS_PER_REPOSITORY: usize = 10;
const SAMPLES: usize = 100;

pub fn run(field: &Field) -> Vec<Row> {
    if !field.contenders.contains(&Pullgate) {
        return Vec::new();
    }
    let mut rows = Vec::new();
    for (images, label) in [(1_000, "10,000 blobs and 1,000 tags"), (10_000, "100,000 blobs and 10,000 tags")]
    {
        let [cold, warm, memory] = in_sandbox(|_| {
            let samples: Vec<_> = (0..images).step_by(images / SAMPLES).map(Tagged::numbered).collect();
            let upstream = Upstream::start(Link::default(), samples.iter().map(|it| (&*it.tag, &it.image)));
            let volume = Volume::create();
            let launch = field.pullgate(&upstream).data_dir(volume.data_dir());
            populate(&launch, &volume.data_dir().join("cache"), images);
            // The first time writes everything out, which should not use up the time for rounds.
            volume.remount_cold();
            medians(&[Pullgate], 3, |_| {
                volume.remount_cold();
                let (cold, cold_memory) = upstream.unused_by(|| start(&launch, &samples));
                let (warm, warm_memory) = upstream.unused_by(|| start(&launch, &samples));
                [cold, warm, cold_memory.max(warm_memory)]
            })
        });
        let target = |limit| (images == 10_000).then_some(limit);
        rows.extend([
            Row::new(format!("{label}: ready, page cache warm"), "s", warm).at_most(target(2.0)),
            Row::new(format!("{label}: ready, page cache cold"), "s", cold).at_most(target(2.0)),
            Row::new(format!("{label}: peak memory"), "MiB", memory).at_most(target(64.0)),
        ]);
    }
    rows
}

/// Returns the seconds until the first hit, and the peak memory after all samples.
fn start(launch: &Launch, samples: &[Tagged]) -> (f64, f64) {
    let started = Instant::now();
    let server = Server::pullgate(launch.clone());
    let Tagged { repository, image, .. } = samples.last().unwrap();
    let config = server.client.get(repository, &format!("blobs/{}", image.config.digest), &image.config);
    let mut replies = vec![block_on(server.client.fetch(&config))];
    let ready = started.elapsed().as_secs_f64();

    replies.extend(samples.iter().flat_map(|sample| block_on(sample.pull(&server.client))));
    for status in replies.iter().map(|reply| reply.header("cache-status")) {
        assert!(status.is_some_and(|status| status.starts_with("pullgate; hit")), "not a hit: {status:?}");
    }
    (ready, server.usage().peak_memory())
}

fn populate(launch: &Launch, cache: &Path, images: usize) {
    let model = Tagged::numbered(0);
    let mut pullgate = launch.clone().start();
    block_on(model.pull(&Client::plain(pullgate.addr())));
    pullgate.stop();

    let listing = Command::new("find").arg(cache).args(["-type", "f", "-printf", "%P\n"]).succeeds();
    let files: Vec<_> = listing.lines().map(|path| (path, fs::read(cache.join(path)).unwrap())).collect();
    for copy in (1..images).map(Tagged::numbered) {
        let renames: Vec<_> = model.names().zip(copy.names()).collect();
        let rename =
            |text: &str| renames.iter().fold(text.to_owned(), |text, (old, new)| text.replace(old, new));
        for (path, contents) in &files {
            let path = cache.join(rename(path));
            if !path.parent().unwrap().exists() {
                fs::create_dir_all(path.parent().unwrap()).unwrap();
            }
            match model.blobs().zip(copy.blobs()).find(|(old, _)| old.bytes == contents) {
                Some((_, new)) => fs::write(path, &new.bytes).unwrap(),
                None => fs::write(path, rename(str::from_utf8(contents).unwrap())).unwrap(),
            }
        }
    }
}

/// One of the store's images. All have blobs of the same sizes, so that one's records fit another.
struct Tagged {
    repository: String,
    tag: String,
    image: Image,
}

impl Tagged {
    fn numbered(number: usize) -> Self {
        let tag = format!("build-{number:05}");
        let repository = format!("team/service-{:04}", number / TAGS_PER_REPOSITORY);
        Self { image: Image::seeded(&tag, &[512; 8]), repository, tag }
    }

    fn blobs(&self) -> impl Iterator<Item = &Blob> {
        self.image.blobs().chain([&self.image.manifest])
    }

    /// The words that tell this image's files from another's, however the store joins them.
    fn names(&self) -> impl Iterator<Item = &str> {
        let digests = self.blobs().map(|blob| blob.digest.split_once(':').unwrap().1);
        digests.chain(self.repository.split('/')).chain([&*self.tag])
    }

    async fn pull(&self, client: &Client) -> Vec<Head> {
        let manifest = (format!("manifests/{}", self.tag), &self.image.manifest);
        let blobs = self.image.blobs().map(|blob| (format!("blobs/{}", blob.digest), blob));
        let (mut connection, mut replies) = (client.connect().await, Vec::new());
        for (resource, expected) in [manifest].into_iter().chain(blobs) {
            replies.push(connection.fetch(&client.get(&self.repository, &resource, expected)).await);
        }
        replies
    }
}

/// A file system in a file, whose cached pages can be dropped without touching the rest of the machine's.
struct Volume {
    directory: TempDir,
}

impl Volume {
    fn create() -> Self {
        let volume = Self { directory: TempDir::with_prefix("volume-").unwrap() };
        File::create(volume.image()).unwrap().set_len(8 * GIB as u64).unwrap();
        // Left to the kernel, initialising the inode tables would go on during the measurement.
        Command::new("mkfs.ext4").args(["-q", "-E", "lazy_itable_init=0"]).arg(volume.image()).succeeds();
        fs::create_dir(volume.mount_point()).unwrap();
        volume.mount();
        volume
    }

    fn data_dir(&self) -> PathBuf {
        self.mount_point().join("data")
    }

    fn remount_cold(&self) {
        Command::new("umount").arg(self.mount_point()).succeeds();
        let image = File::open(self.image()).unwrap();
        image.sync_all().unwrap();
        fadvise(&image, 0, None, Advice::DontNeed).unwrap();
        self.mount();
    }

    fn mount(&self) {
        Command::new("mount").args(["-o", "loop"]).arg(self.image()).arg(self.mount_point()).succeeds();
    }

    fn image(&self) -> PathBuf {
        self.directory.path().join("ext4")
    }

    fn mount_point(&self) -> PathBuf {
        self.directory.path().join("mounted")
    }
}

impl Drop for Volume {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg(self.mount_point()).output();
    }
}
