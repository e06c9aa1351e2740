//! `signedBy`, with what the real cosign signs.

mod keyless;
mod support;

use serde_json::Value;
use testkit::real::images::{ARCHITECTURE, greeter};
use testkit::real::{Containerd, Release, Run, Sandbox};
use testkit::sigstore::{FORMS, Form, Key};
use testkit::{Blob, FakeRegistry, Index, assert_mentions};

use self::support::{KEY_RULE, Publisher, cosign, form_flag, gate_for, is_refused, repo, under_policy};
use crate::content::{BUSYBOX, MULTI_PLATFORM};
use crate::support::{podman_run, pullgate, shell};

fn only_what_the_key_signed_pulls(form: Form, release: Release) {
    let sandbox = Sandbox::enter();
    let publisher = Publisher::start(&sandbox, form);
    for sample in [&*BUSYBOX, &*MULTI_PLATFORM] {
        sample.add_to(&publisher.registry);
        publisher.sign("cosign.key", &format!("{}:1", sample.repository));
    }
    let [signed, unsigned, by_another, with_a_copy, attested] =
        ["signed", "unsigned", "by-another", "with-a-copy", "attested"].map(|tag| publisher.add(tag));
    publisher.sign("cosign.key", "app:signed");
    cosign(&sandbox, "generate-key-pair --output-key-prefix other").succeeds();
    publisher.sign("other.key", "app:by-another");
    publisher.copy_signature(&signed.manifest, &with_a_copy.manifest);
    publisher.attest("app:attested");
    let gate = gate_for(&sandbox, &publisher.url(), KEY_RULE);

    let mirror = format!("[host.\"http://{}\"]\ncapabilities = [\"pull\", \"resolve\"]\n", gate.addr());
    sandbox.write("hosts/_default/hosts.toml", mirror);
    let containerd = Containerd::start(release);
    for sample in [&*BUSYBOX, &*MULTI_PLATFORM] {
        let name = format!("upstream.test/{}:1", sample.repository);
        containerd.pull(&sandbox.path("hosts"), &name).succeeds();
        let run = format!("run --rm {name} pullgate-test-{}", uuid::Uuid::new_v4());
        assert_eq!(containerd.ctr(&run).succeeds(), sample.output);
    }

    // The old form keeps attestations under a tag of their own, where no signature is looked for.
    let only_attested = if form == Form::Bundle { "an attestation is not" } else { "none was found" };
    let refused = [
        ("unsigned", unsigned, "none was found"),
        ("by-another", by_another, "by another key"),
        ("with-a-copy", with_a_copy, "for another image"),
        ("attested", attested, only_attested),
    ];
    for (tag, image, why) in refused {
        let pull = format!("crane pull {}/upstream.test/app:{tag} {tag}.tar", gate.addr());
        assert_mentions(&sandbox.command(&pull).fails(), &["DENIED", why]);
        is_refused(&gate, &image.manifest.digest, why);
    }
    sandbox.run(&format!("crane pull {}/upstream.test/app:signed signed.tar", gate.addr()));
}

#[test]
fn only_what_the_key_signed_pulls_with_bundles() {
    only_what_the_key_signed_pulls(Form::Bundle, Release::Two);
}

#[test]
fn only_what_the_key_signed_pulls_with_signature_tags() {
    only_what_the_key_signed_pulls(Form::Tag, Release::System);
}

#[test]
fn keys_of_every_kind_that_cosign_imports_verify() {
    let sandbox = Sandbox::enter();
    let kinds = [
        ("rsa2048", "RSA -pkeyopt rsa_keygen_bits:2048"),
        ("rsa3072", "RSA -pkeyopt rsa_keygen_bits:3072"),
        ("p384", "EC -pkeyopt ec_paramgen_curve:P-384"),
        ("p521", "EC -pkeyopt ec_paramgen_curve:P-521"),
        ("ed25519", "ED25519"),
    ];
    for (name, algorithm) in kinds {
        shell(&sandbox, &format!("openssl genpkey -out {name}.pem -algorithm {algorithm}"));
        cosign(&sandbox, &format!("import-key-pair --key {name}.pem --output-key-prefix {name}")).succeeds();
    }
    let keys = kinds.map(|(name, _)| format!("{{key: {name}.pub}}")).join(", ");
    for form in FORMS {
        let publisher = Publisher::start(&sandbox, form);
        let rule = format!("images: [{{match: upstream.test, signedBy: [{keys}]}}]");
        let gate = gate_for(&sandbox, &publisher.url(), &rule);
        for (name, _) in kinds {
            let image = publisher.add(name);
            publisher.sign(&format!("{name}.key"), &format!("app:{name}"));
            repo(&gate).pull(name, &image);
        }
    }
}

#[test]
fn cosign_verifies_through_pullgate_while_new_tags_wait() {
    let sandbox = Sandbox::enter();
    for form in FORMS {
        let publisher = Publisher::start(&sandbox, form);
        let image = publisher.add("v1");
        publisher.sign("cosign.key", "app:v1");
        publisher.attest("app:v1");
        let rule = KEY_RULE.replace("signedBy", "minAge: 72h, newTags: wait, signedBy");
        let gate = gate_for(&sandbox, &publisher.url(), &rule);
        is_refused(&gate, "v1", "minAge");

        let name = format!("{}/upstream.test/app@{}", gate.addr(), image.manifest.digest);
        let options = format!("--key cosign.pub --insecure-ignore-tlog {} {name}", form_flag(form));
        let verified: Value =
            serde_json::from_str(&cosign(&sandbox, &format!("verify {options}")).succeeds()).unwrap();
        assert_eq!(verified[0]["critical"]["image"]["docker-manifest-digest"], image.manifest.digest);
        let attestation = cosign(&sandbox, &format!("verify-attestation {options}")).succeeds();
        assert_mentions(&attestation, &["application/vnd.in-toto+json"]);
    }
}

#[test]
fn an_offline_site_goes_by_the_signatures_that_it_imports() {
    let sandbox = Sandbox::enter();
    for form in FORMS {
        let publisher = Publisher::start(&sandbox, form);
        let (signed, _, _) = (publisher.add("signed"), publisher.add("unsigned"), publisher.add("attested"));
        let index = Index::seeded("multi", &["amd64", "arm64"]);
        publisher.registry.add_index("app", "multi", &index);
        ["app:signed", "app:multi"].iter().for_each(|name| publisher.sign("cosign.key", name));
        publisher.attest("app:attested");
        let (near, careless) = (
            gate_for(&sandbox, &publisher.url(), KEY_RULE).launch(),
            gate_for(&sandbox, &publisher.url(), "images: []").launch(),
        );
        near.run("export upstream.test/app:signed upstream.test/app:multi --platform all -o good.tar");
        assert_mentions(&near.fails("export upstream.test/app:unsigned -o bad.tar"), &["signedBy"]);
        careless.run("export upstream.test/app:unsigned upstream.test/app:attested -o bad.tar");
        drop(publisher);

        let far = under_policy(&sandbox, pullgate().arg("--offline"), KEY_RULE);
        let refusal = far.fails(&format!("import {}", careless.path("bad.tar").display()));
        assert_mentions(&refusal, &["app:unsigned", "app:attested", "signedBy"]);
        assert_eq!(far.image_names(), [""; 0]);
        far.run(&format!("import {}", near.path("good.tar").display()));

        // Without the policy, this site has no verdict from the import, only the signatures.
        let later = pullgate().arg("--offline");
        later.run(&format!("import {}", near.path("good.tar").display()));
        for site in [far, under_policy(&sandbox, later, KEY_RULE)] {
            let gate = site.start();
            repo(&gate).pull("signed", &signed);
            repo(&gate).pull_index("multi", &index);
            repo(&gate).manifest("unsigned").has_status(404);
        }
    }
}

/// Each is first run straight from the registry, to show that Podman takes it for an image.
#[test]
fn images_that_pose_as_signatures_are_refused() {
    const SIMPLE_SIGNING: &str = "application/vnd.dev.cosign.simplesigning.v1+json";
    let (sandbox, registry) = (Sandbox::enter(), FakeRegistry::start());
    let image = greeter(ARCHITECTURE, "hello");
    let relabelled = image.clone().edited(|manifest| {
        for layer in manifest["layers"].as_array_mut().unwrap() {
            layer["mediaType"] = SIMPLE_SIGNING.into();
        }
    });
    registry.add_image("app", "relabelled", &relabelled);
    let decoy = Blob::new(SIMPLE_SIGNING, "{}");
    let text = String::from_utf8_lossy(&image.manifest.bytes).replace("layers", "Layers");
    let two_faced = format!(r#"{{"layers":[{}],{}"#, decoy.descriptor(), &text[1..]);
    registry.add_blob("app", &decoy);
    registry.add_manifest("app", "two-faced", &Blob::new(&image.manifest.media_type, two_faced));

    sandbox.write("cosign.pub", Key::generate().public_pem());
    let gate = gate_for(&sandbox, &registry.url(""), KEY_RULE);
    for tag in ["relabelled", "two-faced"] {
        let direct = format!("{}/app:{tag}", registry.addr());
        sandbox.run(&format!("podman pull --tls-verify=false {direct}"));
        assert_eq!(podman_run(&sandbox, &direct), "hello");
        sandbox.run(&format!("podman rmi {direct}"));
        let pull = format!("podman pull --tls-verify=false {}/upstream.test/app:{tag}", gate.addr());
        assert_mentions(&sandbox.command(&pull).fails(), &["signedBy"]);
    }
}
