//! Keyless signatures, from a Sigstore instance in the sandbox.

use testkit::real::{Run, Sandbox};
use testkit::sigstore::{FORMS, Form, ISSUER, Key, Signing, Sigstore, WORKFLOW};
use testkit::{FakeRegistry, Image};

use super::support::{Publisher, cosign, form_flag, gate_for, is_refused, repo};

fn rule(root: &str, subject: &str) -> String {
    format!(
        "{root}\nimages: [{{match: upstream.test, signedBy: [{{issuer: '{ISSUER}', subject: '{subject}'}}]}}]"
    )
}

#[test]
fn what_cosign_signs_without_a_key_pulls_for_its_identity_only() {
    let (sandbox, sigstore) = (Sandbox::enter(), Sigstore::generate());
    let (services, mut root) = (sigstore.serve(), sigstore.trusted_root());
    sandbox.write("root.json", root.to_string());
    sandbox.write("token", services.identity_token());
    root["tlogs"] = serde_json::json!([]);
    sandbox.write("root-without-log.json", root.to_string());

    for form in FORMS {
        let publisher = Publisher::start(&sandbox, form);
        let sign = |tag: &str, with_log: bool, with_timestamp: bool| {
            let (image, url) = (publisher.add(tag), services.url());
            sandbox.write("services.json", services.signing_config(with_log, with_timestamp).to_string());
            let options = match form {
                Form::Bundle => "--signing-config services.json --trusted-root root.json".into(),
                Form::Tag => format!(
                    "--use-signing-config=false --fulcio-url {url} --insecure-skip-verify --rekor-url {url} \
                     --tlog-upload={with_log} --timestamp-server-url={}",
                    if with_timestamp { services.timestamp_url() } else { String::new() }
                ),
            };
            let line = format!("sign --yes --identity-token token {options}");
            publisher.cosign(&line, &format!("app:{tag}")).succeeds();
            image
        };
        let (logged, both) = (sign("logged", true, false), sign("both", true, true));
        let stamped = sign("stamped", false, true);
        let gate = |root, subject| gate_for(&sandbox, &publisher.url(), &rule(root, subject));

        let trusting = gate("trustedRoot: root.json", "https://git.test/acme/*");
        repo(&trusting).pull("logged", &logged);
        repo(&trusting).pull("both", &both);
        is_refused(&trusting, "stamped", "not valid");
        repo(&gate("trustedRoot: root-without-log.json", WORKFLOW)).pull("stamped", &stamped);
        is_refused(&gate("trustedRoot: root.json", "https://git.test/other/*"), "both", WORKFLOW);
        is_refused(&gate("", WORKFLOW), "both", "not valid");
    }
}

/// The loopback tests rest on these.
#[test]
fn cosign_accepts_the_signatures_that_the_testkit_makes() {
    let (sandbox, sigstore, key) = (Sandbox::enter(), Sigstore::generate(), Key::generate());
    sandbox.write("root.json", sigstore.trusted_root().to_string());
    sandbox.write("cosign.pub", key.public_pem());
    let identity = format!("--certificate-identity {WORKFLOW} --certificate-oidc-issuer {ISSUER}");
    for form in FORMS {
        let registry = FakeRegistry::start();
        let [keyed, keyless] = ["keyed", "keyless"].map(|tag| {
            let image = Image::small(tag);
            registry.add_image("app", tag, &image);
            image.manifest
        });
        registry.attach("app", &keyed, &key.sign(form, &keyed));
        let signing = Signing { stamped_ago: Some(30), ..Signing::default() };
        registry.attach("app", &keyless, &sigstore.sign(form, &keyless, signing));

        let verify = |options: &str, tag: &str| {
            let line = format!("verify --trusted-root root.json {options} {}", form_flag(form));
            cosign(&sandbox, &line).arg(format!("{}/app:{tag}", registry.addr())).succeeds()
        };
        assert!(verify("--key cosign.pub --insecure-ignore-tlog", "keyed").contains(&keyed.digest));
        assert!(verify(&format!("{identity} --use-signed-timestamps"), "keyless").contains(&keyless.digest));
    }
}
