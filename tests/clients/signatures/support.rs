//! A publisher who signs with cosign, and a pullgate under a policy.

use std::process::Command;

use serde_json::Value;
use testkit::real::{DockerRegistry, Run, Sandbox};
use testkit::sigstore::{Form, signature_tag};
use testkit::{Blob, Client, Image, Index, Launch, Pullgate, Repo, media_type};

use crate::support::{mirrors_yaml, pullgate};

pub const KEY_RULE: &str = "images: [{match: upstream.test, signedBy: [{key: cosign.pub}]}]";
const NO_SERVICES: &str = "--yes --use-signing-config=false --tlog-upload=false";

pub fn cosign(sandbox: &Sandbox, line: &str) -> Command {
    let mut command = sandbox.command(&format!("cosign {line}"));
    command.env("COSIGN_PASSWORD", "");
    command
}

pub fn form_flag(form: Form) -> &'static str {
    match form {
        Form::Bundle => "--new-bundle-format=true",
        Form::Tag => "--new-bundle-format=false",
    }
}

/// The policy lies beside the keys that cosign writes.
pub fn under_policy(sandbox: &Sandbox, launch: Launch, policy: &str) -> Launch {
    launch.env("PULLGATE_POLICY", sandbox.write(format!("{}.yaml", uuid::Uuid::new_v4()), policy))
}

/// It mirrors `upstream.test` from `endpoint`.
#[track_caller]
pub fn gate_for(sandbox: &Sandbox, endpoint: &str, policy: &str) -> Pullgate {
    under_policy(sandbox, pullgate().registries(mirrors_yaml(&["upstream.test"], endpoint)), policy).start()
}

pub fn repo(gate: &Pullgate) -> Repo {
    gate.repo("app").ns("upstream.test")
}

#[track_caller]
pub fn is_refused(gate: &Pullgate, reference: &str, why: &str) {
    repo(gate).manifest(reference).has_error(403, "DENIED").mentions(&[why]);
}

pub struct Publisher<'a> {
    pub registry: DockerRegistry,
    sandbox: &'a Sandbox,
    form: Form,
}

impl<'a> Publisher<'a> {
    pub fn start(sandbox: &'a Sandbox, form: Form) -> Self {
        Self { registry: DockerRegistry::start(), sandbox, form }
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.registry.addr())
    }

    /// A new image, as `app:<tag>`.
    pub fn add(&self, tag: &str) -> Image {
        let image = Image::small(tag);
        self.registry.add_image("app", tag, &image);
        image
    }

    /// `cosign.key` is made when it is first used.
    #[track_caller]
    pub fn sign(&self, key: &str, name: &str) {
        if key == "cosign.key" && !self.sandbox.path(key).exists() {
            cosign(self.sandbox, "generate-key-pair").succeeds();
        }
        self.cosign(&format!("sign {NO_SERVICES} --key {key}"), name).succeeds();
    }

    #[track_caller]
    pub fn attest(&self, name: &str) {
        self.sandbox.write("predicate.json", r#"{"scanned": true}"#);
        self.cosign(&format!("attest {NO_SERVICES} --key cosign.key --predicate predicate.json"), name)
            .succeeds();
    }

    pub fn cosign(&self, line: &str, name: &str) -> Command {
        cosign(self.sandbox, &format!("{line} {} {}/{name}", form_flag(self.form), self.registry.addr()))
    }

    /// Does what anyone who can push could do without the key.
    #[track_caller]
    pub fn copy_signature(&self, from: &Blob, to: &Blob) {
        let app = Client::new(self.registry.addr()).repo("app");
        let get = |reference: &str| app.manifest(reference).has_status(200).json();
        let put =
            |reference: &str, manifest: &Blob| drop(app.put_manifest(reference, manifest).has_status(201));
        let manifest = |document: &Value| Blob::json(media_type::OCI_MANIFEST, document);
        if self.form == Form::Tag {
            return put(&signature_tag(to), &manifest(&get(&signature_tag(from))));
        }
        // This registry has no referrers API, so a tag lists them.
        let list_of = |image: &Blob| image.digest.replace(':', "-");
        let mut listed = get(&list_of(from))["manifests"][0].take();
        let copy =
            manifest(&get(listed["digest"].as_str().unwrap())).edited(|it| it["subject"] = to.descriptor());
        put(&copy.digest, &copy);
        (listed["digest"], listed["size"]) = (copy.digest.as_str().into(), copy.size().into());
        put(&list_of(to), &Index::listing(vec![listed]));
    }
}
