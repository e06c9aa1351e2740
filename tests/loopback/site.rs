//! The arrangement that most tests start from.

use std::io::Write;
use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use testkit::{Blob, FakeRegistry, Image, Launch, Pullgate, Reply, Repo};

pub(crate) use crate::pullgate;
use crate::yaml;

pub const APP: &str = "team/app";

/// A name that no upstream has, for pushing to.
pub const MINE: &str = "dev/mine";

/// Flags that cut short the wait for a stalled upstream.
pub const IMPATIENT: &[&str] = &["--upstream-timeout", "1s"];

/// Flags with which any wait for an upstream outlasts the test's patience, and so fails the test.
pub const NEVER_GIVE_UP: &[&str] = &["--upstream-timeout", "10m"];

/// A registry that holds `image` as `team/app:v1`.
pub fn registry_with(image: &Image) -> FakeRegistry {
    let registry = FakeRegistry::start();
    registry.add_image(APP, "v1", image);
    registry
}

/// A repository of Docker Hub, named as containerd names it to a mirror.
pub fn hub(gate: &Pullgate, name: &str) -> Repo {
    gate.repo(name).ns("docker.io")
}

/// A pullgate that mirrors Docker Hub from one upstream, which holds `image` as `team/app:v1`.
pub struct Site {
    pub gate: Pullgate,
    pub upstream: FakeRegistry,
    pub image: Image,
}

impl Site {
    pub fn start() -> Self {
        Self::with_flags(&[])
    }

    pub fn with_flags(flags: &[&str]) -> Self {
        Self::serving(Image::small("app"), flags)
    }

    /// The image has one layer, of `size` bytes.
    pub fn with_layer(size: usize, flags: &[&str]) -> Self {
        Self::serving(Image::seeded("app", &[size]), flags)
    }

    pub fn serving(image: Image, flags: &[&str]) -> Self {
        Self::launched(image, |launch, _| launch.args(flags))
    }

    /// pullgate has this login for the upstream.
    pub fn with_login(user: &str, password: &str) -> Self {
        Self::with_yaml(|upstream| yaml::hub_at(&[upstream]) + &yaml::login(upstream, user, password))
    }

    pub fn with_yaml(yaml: impl FnOnce(&FakeRegistry) -> String) -> Self {
        Self::launched(Image::small("app"), |launch, upstream| launch.registries(yaml(upstream)))
    }

    pub fn launched(image: Image, change: impl FnOnce(Launch, &FakeRegistry) -> Launch) -> Self {
        let upstream = registry_with(&image);
        let gate = change(pullgate().registries(yaml::hub_at(&[&upstream])), &upstream).start();
        Self { gate, upstream, image }
    }

    /// Caches the image, then forgets the requests that this took.
    #[track_caller]
    pub fn warmed(self) -> Self {
        self.pull();
        self.image.blobs().chain([&self.image.manifest]).for_each(|blob| self.gate.wait_until_cached(blob));
        self.upstream.forget_requests();
        self
    }

    pub fn app(&self) -> Repo {
        hub(&self.gate, APP)
    }

    pub fn layer(&self) -> &Blob {
        &self.image.layers[0]
    }

    #[track_caller]
    pub fn pull(&self) {
        self.app().pull("v1", &self.image);
    }

    #[track_caller]
    pub fn pull_tag(&self) -> testkit::Response {
        self.app().pull_manifest("v1", &self.image.manifest)
    }

    #[track_caller]
    pub fn pull_layer(&self) -> testkit::Response {
        self.app().pull_blob(self.layer())
    }

    /// Adds a blob to the upstream's repository.
    pub fn add_blob(&self, seed: &str, size: usize) -> Blob {
        let blob = Blob::seeded(seed, size);
        self.upstream.add_blob(APP, &blob);
        blob
    }

    /// Adds a blob to the upstream's repository, and pulls it into the cache.
    #[track_caller]
    pub fn cache_blob(&self, seed: &str, size: usize) -> Blob {
        let blob = self.add_blob(seed, size);
        self.app().pull_blob(&blob);
        self.gate.wait_until_cached(&blob);
        blob
    }

    /// Pulls other blobs until `blob` has been evicted. The cache must be small.
    #[track_caller]
    pub fn crowd_out(&self, blob: &Blob) {
        let evicted = (0..100).any(|number| {
            self.cache_blob(&format!("crowd {number} for {}", blob.digest), 256 * testkit::KIB);
            !self.gate.cached_file(blob).exists()
        });
        assert!(evicted, "{blob:?} is never evicted");
    }

    /// Makes the upstream ask for tokens from a new token service.
    pub fn token_service(&self) -> FakeRegistry {
        let tokens = FakeRegistry::start();
        self.upstream.require_token_from(&tokens);
        tokens
    }

    /// Makes the upstream redirect blob GETs to a new storage service.
    pub fn storage_service(&self) -> FakeRegistry {
        let storage = registry_with(&self.image);
        self.upstream.redirect("GET /blobs/", &storage);
        storage
    }
}

pub fn throttled(seconds: u32) -> Reply {
    Reply::with_content(429, "text/plain", "slow down").header("retry-after", seconds)
}

pub fn login_page() -> Reply {
    Reply::with_content(200, "text/html", "<html><body>Sign in to use this network</body></html>")
}

/// Runs `work` on `count` threads at once, giving each its number.
pub fn in_parallel<T: Send>(count: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let work = &work;
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..count).map(|number| scope.spawn(move || work(number))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

pub fn timed(work: impl FnOnce()) -> Duration {
    let started = Instant::now();
    work();
    started.elapsed()
}

/// Gives pullgate time to do something that it must not do. A busy machine can make this hide a
/// fault, but never report one.
pub fn let_background_work_run() {
    std::thread::sleep(Duration::from_millis(300));
}

/// For this process, which holds the clients' ends.
pub fn allow_many_connections() {
    let descriptors = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: descriptors.maximum, ..descriptors }).unwrap();
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).and_then(|()| encoder.finish()).unwrap()
}
