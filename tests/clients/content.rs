//! The images and the chart that the tests pull, each built once.

use std::sync::LazyLock;

use serde_json::json;
use testkit::real::images::{ARCHITECTURE, Layer, greeter, runnable};
use testkit::real::{DockerRegistry, Sandbox};
use testkit::{Blob, Image, Index, MIB, seeded_bytes, sha256};

/// An image, and how to tell that a client got it whole.
pub struct Sample {
    pub repository: &'static str,
    content: Content,
    /// What it prints when it is run.
    pub output: String,
}

enum Content {
    Image(Image),
    Index(Index),
}

impl Sample {
    /// The digest that the tag stands for.
    pub fn digest(&self) -> &str {
        match &self.content {
            Content::Image(image) => &image.manifest.digest,
            Content::Index(index) => &index.manifest.digest,
        }
    }

    /// Every manifest, config and layer, of all platforms.
    pub fn parts(&self) -> Vec<&Blob> {
        let (index, images) = match &self.content {
            Content::Image(image) => (None, std::slice::from_ref(image)),
            Content::Index(index) => (Some(&index.manifest), index.images.as_slice()),
        };
        images.iter().flat_map(|image| image.blobs().chain([&image.manifest])).chain(index).collect()
    }

    /// Stores the sample as `<its repository>:1`.
    pub fn add_to(&self, registry: &DockerRegistry) {
        self.add_as(self.repository, registry);
    }

    /// Stores the sample as `<repository>:1`.
    pub fn add_as(&self, repository: &str, registry: &DockerRegistry) {
        match &self.content {
            Content::Image(image) => registry.add_image(repository, "1", image),
            Content::Index(index) => registry.add_index(repository, "1", index),
        }
    }
}

pub static BUSYBOX: LazyLock<Sample> = LazyLock::new(|| Sample {
    repository: "library/busybox",
    content: Content::Image(greeter(ARCHITECTURE, "hello")),
    output: "hello".into(),
});

/// 110 MiB of noise in three layers, one of them large enough to be fetched as parallel ranges.
pub static LARGE: LazyLock<Sample> = LazyLock::new(|| {
    let files = [("a", 70), ("b", 30), ("c", 10)].map(|(name, size)| (name, seeded_bytes(name, size * MIB)));
    let mut layers = vec![Layer::busybox()];
    layers.extend(files.iter().map(|(name, bytes)| Layer::of_file(name, bytes)));
    let sums = files.map(|(name, bytes)| format!("{}  /{name}", sha256(&bytes).replace("sha256:", "")));
    Sample {
        repository: "team/large",
        content: Content::Image(runnable(ARCHITECTURE, &layers, &["sha256sum", "/a", "/b", "/c"])),
        output: sums.join("\n"),
    }
});

/// Each platform prints its own name, and this machine's is not the first.
pub static MULTI_PLATFORM: LazyLock<Sample> = LazyLock::new(|| Sample {
    repository: "team/platforms",
    content: Content::Index(Index::new(["s390x", "arm64", "amd64"].map(|name| (name, greeter(name, name))))),
    output: ARCHITECTURE.into(),
});

pub fn samples() -> [&'static Sample; 3] {
    [&BUSYBOX, &LARGE, &MULTI_PLATFORM]
}

/// A version with build metadata, whose `+` Helm turns into `_` for the tag.
pub const CHART_VERSION: &str = "1.2.0+up3";

/// Has Helm package its starter chart as `demo`, and returns the archive's name.
pub fn package_chart(sandbox: &Sandbox) -> String {
    sandbox.run("helm create demo");
    sandbox.run(&format!("helm package demo --version {CHART_VERSION}"));
    format!("demo-{CHART_VERSION}.tgz")
}

/// The artifact that `helm push` makes of a chart archive.
pub fn chart_artifact(archive: Vec<u8>) -> Image {
    let metadata = json!({ "apiVersion": "v2", "name": "demo", "version": CHART_VERSION });
    Image::new(
        Blob::json("application/vnd.cncf.helm.config.v1+json", &metadata),
        vec![Blob::new("application/vnd.cncf.helm.chart.content.v1.tar+gzip", archive)],
    )
}
