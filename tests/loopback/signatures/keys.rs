//! Key files, and what the commands say about them.

use testkit::sigstore::{Form, Key};
use testkit::{TestCa, assert_mentions};

use super::support::{Publisher, RULE, app, under};
use crate::site::APP;

#[test]
fn a_key_reads_the_same_however_it_was_saved() {
    let publisher = Publisher::start(Form::Bundle);
    let (image, pem) = (publisher.add_signed("v1"), publisher.key.public_pem());
    let utf16 = format!("\u{feff}{pem}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let texts = [
        pem.replace('\n', "\r\n"),
        format!("\u{feff}{pem}"),
        format!("\n\n{pem}\n\n"),
        pem.replace('\n', "\n\n"),
        pem.replace('\n', "\r\n\r\n"),
        pem.replace('\n', " \n  "),
        format!("# The release key\n{}", pem.trim_end()),
    ];
    for bytes in texts.map(String::into_bytes).into_iter().chain([utf16]) {
        let launch = under(publisher.mirror(), RULE);
        launch.write("cosign.pub", bytes);
        app(&launch.start()).pull_manifest("v1", &image.manifest);
    }
    let inline = RULE.replace("cosign.pub", &format!("{pem:?}"));
    app(&under(publisher.mirror(), &inline).start()).pull_manifest("v1", &image.manifest);
}

#[test]
fn check_names_a_key_that_cannot_be_read_and_the_server_does_not_start() {
    let launch = under(Publisher::start(Form::Bundle).mirror(), RULE);
    launch.run("check");
    let pem = Key::generate().public_pem();
    let cases = [
        (String::new(), "not a PUBLIC KEY"),
        (TestCa::generate().pem().to_string(), "not a PUBLIC KEY"),
        (pem.replace("PUBLIC", "ENCRYPTED SIGSTORE PRIVATE"), "private key"),
        (pem.repeat(2), "several keys"),
        (pem.replace("MFkw", "AAAA"), "invalid"),
    ];
    let complaint = || {
        let output = launch.cli("check").output().unwrap();
        assert!(!output.status.success());
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
    };
    for (text, why) in cases {
        launch.write("cosign.pub", text);
        assert_mentions(&complaint(), &["policy.yaml:1", "cosign.pub", why]);
    }
    std::fs::remove_file(launch.path("cosign.pub")).unwrap();
    assert_mentions(&complaint(), &["policy.yaml:1", "cannot read", "cosign.pub"]);
    assert_mentions(&launch.refusal(), &["cosign.pub"]);
}

#[test]
fn any_signer_will_do_and_explain_names_the_one_that_did() {
    let publisher = Publisher::start(Form::Bundle);
    let (image, _) = (publisher.add_signed("v1"), publisher.add("unsigned"));
    let launch = under(publisher.mirror(), &RULE.replace("[{key", "[{key: other.pub}, {key"));
    launch.write("other.pub", Key::generate().public_pem());
    let gate = launch.clone().start();
    app(&gate).pull("v1", &image);
    app(&gate).manifest("unsigned").has_status(403);

    let explained = launch.run(&format!("explain docker.io/{APP}:v1"));
    assert_mentions(&explained, &[&format!("serves {}", image.manifest.digest), "signed by cosign.pub"]);
    let refused = launch.cli(&format!("explain docker.io/{APP}:unsigned")).output().unwrap();
    assert_mentions(&String::from_utf8_lossy(&refused.stdout), &["refuses", "none was found"]);
}
