//! A publisher with a key, and a pullgate whose policy asks for that key.

use testkit::sigstore::{Form, Key};
use testkit::{Blob, FakeRegistry, Image, Launch, Pullgate, Repo};

use crate::site::{APP, hub, pullgate};
use crate::yaml;

pub const RULE: &str = "images: [{match: docker.io, signedBy: [{key: cosign.pub}]}]";

pub struct Publisher {
    pub upstream: FakeRegistry,
    pub key: Key,
    pub form: Form,
}

impl Publisher {
    pub fn start(form: Form) -> Self {
        Self { upstream: FakeRegistry::start(), key: Key::generate(), form }
    }

    /// A new image under `tag`.
    pub fn add(&self, tag: &str) -> Image {
        let image = Image::small(&format!("{tag} {}", fastrand::u64(..)));
        self.upstream.add_image(APP, tag, &image);
        image
    }

    /// Returns the signature's own manifest and blobs.
    pub fn sign(&self, manifest: &Blob) -> Image {
        self.upstream.attach(APP, manifest, &self.key.sign(self.form, manifest))
    }

    pub fn add_signed(&self, tag: &str) -> Image {
        let image = self.add(tag);
        self.sign(&image.manifest);
        image
    }

    /// It has the key as `cosign.pub`, and no policy yet.
    pub fn mirror(&self) -> Launch {
        let launch = pullgate().registries(yaml::hub_at(&[&self.upstream]));
        launch.write("cosign.pub", self.key.public_pem());
        launch
    }

    #[track_caller]
    pub fn gate(&self) -> Pullgate {
        under(self.mirror(), RULE).start()
    }
}

pub fn under(launch: Launch, policy: &str) -> Launch {
    let file = launch.write("policy.yaml", policy);
    launch.env("PULLGATE_POLICY", file)
}

pub fn app(gate: &Pullgate) -> Repo {
    hub(gate, APP)
}

#[track_caller]
pub fn is_refused(gate: &Pullgate, reference: &str, why: &str) {
    app(gate).manifest(reference).has_error(403, "DENIED").mentions(&["signedBy", why]);
    app(gate).head_manifest(reference).has_status(403);
}
