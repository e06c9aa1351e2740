//! Identities, under a trusted root that the test makes.

use serde_json::{Value, json};
use testkit::sigstore::{FORMS, Form, ISSUER, Key, Signature, Signing, Sigstore, WORKFLOW};
use testkit::{Blob, Pullgate, assert_mentions, wait_until};

use super::support::{Publisher, app, is_refused, under};
use crate::site::APP;

const DAY: u64 = 86_400;
const NOT_VALID: &str = "a keyless signature is not valid";

fn rule() -> String {
    let signers =
        ["https://git.test/acme/*", "release@acme.test"].map(|it| json!({"issuer": ISSUER, "subject": it}));
    format!("images: [{{match: docker.io, signedBy: {}}}]", json!(signers))
}

struct Site {
    publisher: Publisher,
    sigstore: Sigstore,
    gate: Pullgate,
}

impl Site {
    /// Its root lists all but the `omitted` parts of the instance.
    fn start(form: Form, omitted: &[&str]) -> Self {
        let (publisher, sigstore) = (Publisher::start(form), Sigstore::generate());
        let mut root = sigstore.trusted_root();
        omitted.iter().for_each(|part| root[part] = json!([]));
        let launch = under(publisher.mirror(), &format!("trustedRoot: root.json\n{}", rule()));
        launch.write("root.json", root.to_string());
        Self { publisher, sigstore, gate: launch.start() }
    }

    fn publish(&self, sign: impl FnOnce(Form, &Blob) -> Signature) -> Blob {
        let manifest = self.publisher.add("any").manifest;
        self.publisher.upstream.attach(APP, &manifest, &sign(self.publisher.form, &manifest));
        manifest
    }

    #[track_caller]
    fn accepts(&self, signing: Signing) -> Blob {
        let manifest = self.publish(|form, image| self.sigstore.sign(form, image, signing));
        app(&self.gate).pull_manifest(&manifest.digest, &manifest);
        manifest
    }

    #[track_caller]
    fn refuses(&self, signing: Signing, why: &str) {
        self.refuses_from(&self.sigstore, signing, why);
    }

    #[track_caller]
    fn refuses_from(&self, sigstore: &Sigstore, signing: Signing, why: &str) {
        is_refused(&self.gate, &self.publish(|form, image| sigstore.sign(form, image, signing)).digest, why);
    }

    /// `spoil` also gets another good signature, of another image.
    #[track_caller]
    fn refuses_spoilt(&self, signing: Signing, spoil: impl FnOnce(&mut Signature, Signature)) {
        let manifest = self.publish(|form, image| {
            let mut signature = self.sigstore.sign(form, image, signing);
            spoil(&mut signature, self.sigstore.sign(form, &Blob::seeded("other", 1), signing));
            signature
        });
        is_refused(&self.gate, &manifest.digest, NOT_VALID);
    }
}

#[test]
fn only_the_listed_identities_pull() {
    for form in FORMS {
        let (site, usual) = (Site::start(form, &[]), Signing::default());
        let manifest = site.accepts(usual);
        site.accepts(Signing { subject: "release@acme.test", ..usual });
        for subject in
            ["https://git.test/acme-evil/app", "https://evil.test/https://git.test/acme/a", "a@acme.test"]
        {
            site.refuses(Signing { subject, ..usual }, &format!("is by {subject} at {ISSUER}"));
        }
        let issuer = "https://tokens.ci.test.evil.test";
        site.refuses(Signing { issuer, ..usual }, &format!("is by {WORKFLOW} at {issuer}"));
        let copied = site.publish(|form, _| site.sigstore.sign(form, &manifest, usual));
        is_refused(&site.gate, &copied.digest, "for another image");
        is_refused(
            &site.gate,
            &site.publish(|form, image| Key::generate().sign(form, image)).digest,
            "no certificate",
        );

        let explained = site.gate.launch().run(&format!("explain docker.io/{APP}@{}", manifest.digest));
        assert_mentions(&explained, &[&format!("signed by https://git.test/acme/* at {ISSUER}")]);
    }
}

#[test]
fn a_certificate_must_have_been_valid_at_the_signed_time() {
    for form in FORMS {
        let (site, old) = (Site::start(form, &[]), Signing { certified_ago: DAY, ..Signing::default() });
        let in_time = Some(DAY - 10);
        site.accepts(Signing { logged_ago: in_time, ..old });
        site.accepts(Signing { logged_ago: in_time, stamped_ago: in_time, ..old });
        site.refuses(Signing { logged_ago: Some(DAY - 700), ..old }, "expired");
        site.refuses(Signing { logged_ago: Some(DAY + 100), ..old }, NOT_VALID);
        site.refuses(Signing { logged_ago: in_time, stamped_ago: Some(10), ..old }, "expired");
        site.refuses_spoilt(old, |it, _| it.entry.as_mut().unwrap().time -= DAY - 60);
    }
}

#[test]
fn every_authority_must_be_in_the_root() {
    for form in FORMS {
        let (site, stamped) =
            (Site::start(form, &[]), Signing { stamped_ago: Some(30), ..Signing::default() });
        site.accepts(stamped);
        site.refuses_from(&site.sigstore.with_another_ca(), stamped, NOT_VALID);
        site.refuses_from(&site.sigstore.with_another_ct_log(), stamped, NOT_VALID);
        site.refuses_from(&site.sigstore.with_another_rekor(), stamped, NOT_VALID);
        site.refuses_from(&site.sigstore.with_another_timestamper(), stamped, NOT_VALID);
    }
}

#[test]
fn the_log_must_have_promised_this_very_signature() {
    for form in FORMS {
        let (site, usual) = (Site::start(form, &[]), Signing::default());
        site.refuses(Signing { logged_ago: None, ..usual }, NOT_VALID);
        site.refuses(Signing { logged_ago: None, stamped_ago: Some(30), ..usual }, NOT_VALID);
        site.refuses_spoilt(usual, |it, _| it.entry.as_mut().unwrap().promise = None);
        site.refuses_spoilt(usual, |it, other| {
            it.entry.as_mut().unwrap().promise = other.entry.unwrap().promise
        });
        site.refuses_spoilt(usual, |it, other| it.entry = other.entry);
        site.refuses_spoilt(usual, |it, other| (it.certificate, it.entry) = (other.certificate, other.entry));
        site.refuses_spoilt(usual, |it, other| *it = Signature { payload: it.payload.clone(), ..other });
        if form == Form::Bundle {
            site.refuses_spoilt(usual, |it, _| it.entry.as_mut().unwrap().sibling[0] ^= 1);
        }
    }
}

#[test]
fn a_root_without_logs_goes_by_timestamps() {
    for form in FORMS {
        let site = Site::start(form, &["tlogs", "ctlogs"]);
        let old = Signing {
            certified_ago: DAY,
            logged_ago: None,
            stamped_ago: Some(DAY - 10),
            ..Signing::default()
        };
        site.accepts(old);
        site.refuses(Signing { stamped_ago: Some(10), ..old }, "expired");
        site.refuses(Signing { stamped_ago: None, ..old }, NOT_VALID);
        site.refuses(Signing { stamped_ago: None, logged_ago: Some(DAY - 10), ..old }, NOT_VALID);
        site.refuses_spoilt(old, |it, other| it.timestamp = other.timestamp);
        site.refuses_spoilt(old, |it, other| it.certificate = other.certificate);
    }
}

#[test]
fn a_verdict_ends_with_its_root_and_the_public_root_knows_no_other_instance() {
    for form in FORMS {
        let mut site = Site::start(form, &[]);
        let manifest = site.accepts(Signing::default());
        site.gate.launch().write("policy.yaml", rule());
        site.gate.hang_up();
        wait_until("the public root to apply", || app(&site.gate).manifest(&manifest.digest).status == 403);
        site.refuses(Signing::default(), NOT_VALID);
    }
}

#[test]
fn a_root_that_could_verify_nothing_is_an_error() {
    let launch =
        under(Publisher::start(Form::Bundle).mirror(), &format!("trustedRoot: root.json\n{}", rule()));
    let without = |parts: &[&str]| {
        let mut root = Sigstore::generate().trusted_root();
        parts.iter().for_each(|part| root[part] = json!([]));
        root
    };
    let cases = [
        (Value::Null, "not a Sigstore trusted_root.json"),
        (without(&["certificateAuthorities"]), "no certificate authority"),
        (without(&["tlogs", "timestampAuthorities"]), "could be dated"),
    ];
    for (root, why) in cases {
        launch.write("root.json", root.to_string());
        assert_mentions(&launch.clone().refusal(), &["policy.yaml:1", "root.json", why]);
    }
}
