//! What is served, and for how long a verdict holds.

use testkit::cluster::Addresses;
use testkit::sigstore::{FORMS, Form, Key, signature_tag};
use testkit::{Accounts, Index, Reply, wait_until};

use super::support::{Publisher, RULE, app, is_refused, under};
use crate::site::APP;
use crate::yaml;

#[test]
fn a_tag_that_moves_to_an_unsigned_digest_keeps_the_signed_one_until_that_is_signed() {
    for publisher in FORMS.map(Publisher::start) {
        let (former, gate) = (publisher.add_signed("v1"), publisher.gate());
        app(&gate).pull("v1", &former);
        let new = publisher.add("v1");
        app(&gate).pull("v1", &former);
        app(&gate).head_manifest("v1").describes(&former.manifest);
        is_refused(&gate, &new.manifest.digest, "none was found");
        gate.wait_for_metric(r#"policy_decisions_total action="held_back" reason="unsigned""#, 2);

        publisher.sign(&new.manifest);
        wait_until("the new digest", || app(&gate).manifest("v1").has_status(200).body == new.manifest.bytes);
        app(&gate).pull(&new.manifest.digest, &new);
    }
}

#[test]
fn a_verdict_outlives_an_outage_a_crash_and_the_signature() {
    for publisher in FORMS.map(Publisher::start) {
        let (image, mut gate) = (publisher.add("v1"), publisher.gate());
        let signature = publisher.sign(&image.manifest);
        app(&gate).pull("v1", &image);
        let parts = image.blobs().chain([&image.manifest, &signature.manifest, &signature.layers[0]]);
        parts.for_each(|blob| gate.wait_until_cached(blob));
        publisher.upstream.stop();
        app(&gate).pull("v1", &image);

        gate.kill();
        for blob in [&signature.manifest, &signature.layers[0]] {
            std::fs::remove_file(gate.cached_file(blob)).unwrap();
        }
        gate.restart();
        app(&gate).pull("v1", &image);
        app(&gate).pull(&image.manifest.digest, &image);
    }
}

#[test]
fn a_verdict_outlives_rm() {
    for publisher in FORMS.map(Publisher::start) {
        let (image, mut gate) = (publisher.add("v1"), publisher.gate());
        let signature = publisher.sign(&image.manifest);
        app(&gate).pull("v1", &image);
        gate.wait_until_cached(&signature.manifest);
        gate.launch().run(&format!("rm docker.io/{APP}@{}", signature.manifest.digest));
        gate.restart();
        app(&gate).manifest("other").has_status(404);
        for gone in ["/referrers/", ".sig", &signature.manifest.digest] {
            publisher.upstream.answer(gone, Reply::error(404, "MANIFEST_UNKNOWN"));
        }
        app(&gate).manifest(&signature.manifest.digest).has_status(404);
        app(&gate).pull("v1", &image);
    }
}

#[test]
fn a_verdict_ends_when_its_key_leaves_the_rule() {
    for publisher in FORMS.map(Publisher::start) {
        let (image, index) = (publisher.add_signed("v1"), Index::seeded("multi", &["amd64"]));
        publisher.upstream.add_index(APP, "multi", &index);
        publisher.sign(&index.manifest);
        let mut gate = publisher.gate();
        app(&gate).pull("v1", &image);
        app(&gate).pull_index("multi", &index);

        gate.launch().write("cosign.pub", Key::generate().public_pem());
        gate.hang_up();
        wait_until("the new key to apply", || app(&gate).manifest("v1").status == 403);
        is_refused(&gate, &image.manifest.digest, "by another key");
        is_refused(&gate, "multi", "by another key");
        is_refused(&gate, &index.images[0].manifest.digest, "");
    }
}

#[test]
fn signatures_that_cannot_be_fetched_never_let_the_image_through() {
    for form in FORMS {
        for failing in ["list", "manifest", "layer"] {
            let publisher = Publisher::start(form);
            let (former, gate) = (publisher.add_signed("v1"), publisher.gate());
            app(&gate).pull("v1", &former);
            let new = publisher.add("v1");
            publisher.upstream.add_image(APP, "v2", &new);
            let signature = publisher.sign(&new.manifest);
            let pattern = match (failing, form) {
                ("list", Form::Bundle) => "/referrers/".into(),
                ("list", Form::Tag) => ".sig".into(),
                ("manifest", Form::Bundle) => signature.manifest.digest,
                ("manifest", Form::Tag) => continue,
                _ => signature.layers[0].digest.clone(),
            };
            publisher.upstream.answer(&*pattern, Reply::error(500, "UNKNOWN"));

            for reference in ["v2", &new.manifest.digest] {
                app(&gate).manifest(reference).is_error(503).mentions(&["could not be checked"]);
            }
            app(&gate).pull_manifest("v1", &former.manifest);
            assert!(gate.metric(r#"policy_decisions_total action="refused" reason="unchecked""#) > 0.0);
        }
    }
}

#[test]
fn an_image_pulls_once_its_signature_can_be_fetched_again() {
    let publisher = Publisher::start(Form::Tag);
    let (image, gate) = (publisher.add_signed("v1"), publisher.gate());
    publisher.upstream.answer(&*signature_tag(&image.manifest), Reply::error(500, "UNKNOWN"));
    app(&gate).manifest("v1").is_error(503);
    publisher.upstream.behave();
    wait_until("the image", || app(&gate).manifest("v1").body == image.manifest.bytes);
}

#[test]
fn only_a_signed_index_vouches_for_its_children_also_after_a_restart_and_on_a_peer() {
    for publisher in FORMS.map(Publisher::start) {
        let [signed, unsigned] = ["signed", "unsigned"].map(|tag| {
            let index = Index::seeded(tag, &["amd64", "arm64"]);
            publisher.upstream.add_index(APP, tag, &index);
            index
        });
        publisher.sign(&signed.manifest);
        let addresses = Addresses::reserve(2);
        let mut nodes = addresses.start(|_| under(publisher.mirror(), RULE));
        app(&nodes[0]).pull_manifest("signed", &signed.manifest);
        is_refused(&nodes[0], "unsigned", "none was found");

        app(&nodes[1]).pull(&signed.images[0].manifest.digest, &signed.images[0]);
        is_refused(&nodes[1], &unsigned.images[0].manifest.digest, "none was found");
        nodes[1].kill();
        nodes[0].restart();
        app(&nodes[0]).pull(&signed.images[1].manifest.digest, &signed.images[1]);
        is_refused(&nodes[0], &unsigned.images[1].manifest.digest, "none was found");
    }
}

#[test]
fn an_unsigned_image_is_refused_though_it_is_cached_or_pinned() {
    let publisher = Publisher::start(Form::Bundle);
    let (cached, pinned, signed) =
        (publisher.add("cached"), publisher.add("pinned"), publisher.add_signed("v1"));
    let mut gate = publisher.mirror().start();
    app(&gate).pull("cached", &cached);
    gate.wait_until_cached(&cached.manifest);
    gate.launch().run(&format!("pin docker.io/{APP}:pinned docker.io/{APP}:v1"));

    gate.restart_with(|launch| under(launch, RULE));
    for reference in ["cached", &cached.manifest.digest, "pinned", &pinned.manifest.digest] {
        is_refused(&gate, reference, "none was found");
    }
    app(&gate).pull("v1", &signed);
}

#[test]
fn mode_warn_serves_logs_and_counts() {
    let publisher = Publisher::start(Form::Bundle);
    let (signed, unsigned) = (publisher.add_signed("signed"), publisher.add("unsigned"));
    let gate = under(publisher.mirror(), &RULE.replace("signedBy", "mode: warn, signedBy")).start();
    app(&gate).pull("signed", &signed);
    app(&gate).pull("unsigned", &unsigned);
    app(&gate).pull(&unsigned.manifest.digest, &unsigned);

    for reference in ["unsigned", &unsigned.manifest.digest] {
        gate.wait_for_log(&[&format!("manifests/{reference}"), "policy=", "mode: warn", "none was found"]);
    }
    assert!(!gate.wait_for_log(&["manifests/signed"]).contains("policy="));
    assert_eq!(gate.metric(r#"policy_decisions_total action="warned" reason="unsigned""#), 2.0);
    assert_eq!(gate.metric("policy_decisions_total"), 2.0);
}

#[test]
fn a_private_image_is_verified_with_the_clients_login() {
    const ALICE: testkit::Login = ("alice", "alices-password");
    for publisher in FORMS.map(Publisher::start) {
        let (signed, _) = (publisher.add_signed("signed"), publisher.add("unsigned"));
        Accounts::default().allow(ALICE, APP).guard_with_tokens(&publisher.upstream);
        let host = publisher.upstream.host();
        let launch = publisher.mirror().registries(yaml::mirror(&host, &[publisher.upstream.url("")]));
        let gate = under(launch, &RULE.replace("docker.io", "'*'")).arg("--forward-credentials").start();
        let (anyone, alice) = (gate.client(), gate.client().logged_in(&host, Some(ALICE)));
        let [anyone, alice] = [anyone, alice].map(|client| client.repo(APP).ns(&host));

        anyone.manifest("signed").has_status(401);
        alice.pull("signed", &signed);
        alice.manifest("unsigned").has_error(403, "DENIED").mentions(&["none was found"]);
        for reference in ["signed", &signed.manifest.digest, &signature_tag(&signed.manifest)] {
            anyone.manifest(reference).has_status(401);
        }
    }
}
