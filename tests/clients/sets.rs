//! An `ImageSet`'s charts and files, signed bundles, and `copy`, with the real tools on the other side.

use testkit::assert_mentions;
use testkit::real::images::ARCHITECTURE;
use testkit::real::{Containerd, DockerRegistry, Release, Run, Sandbox};

use crate::air_gap::{far_side, near_side};
use crate::content::{BUSYBOX, CHART_VERSION, MULTI_PLATFORM, package_chart};
use crate::support::{assert_layout_holds, shell};

#[test]
fn helm_and_oras_read_the_charts_and_files_that_arrive_with_the_images_that_are_rendered() {
    let sandbox = Sandbox::enter();
    let (upstream, mut near) = near_side();
    let archive = package_chart(&sandbox);
    sandbox.run(&format!("helm push --plain-http {archive} oci://{}/charts", upstream.addr()));
    sandbox.write("my, values.yaml", "image: {repository: upstream.test/team/platforms, tag: '1'}");
    sandbox.write("notes.txt", "notes");
    let set = format!(
        "apiVersion: pullgate/v1
kind: ImageSet
exclude: [busybox]
charts:
  - {{chart: 'oci://upstream.test/charts/demo', values: ['my, values.yaml']}}
  - {{chart: {archive}, render: false}}
files: [{{name: site/notes, path: notes.txt}}]
"
    );
    let set = sandbox.write("set.yaml", set).display().to_string();
    near.launch().run(&format!("export -f {set} -o site.tar"));
    near.stop();

    let far = far_side();
    far.run_on("import -", &near.launch().path("site.tar"));
    let names = "docker.io/charts/demo:1.2.0_up3 docker.io/site/notes:latest upstream.test/charts/demo:1.2.0_up3 upstream.test/team/platforms:1";
    assert_eq!(far.image_names().join(" "), names);
    assert_eq!(
        far.remarks(&format!("prune --keep {set} --dry-run")).lines().rev().nth(1),
        Some("0 images would be removed")
    );
    let _server = far.start();
    for chart in ["charts/demo", "upstream.test/charts/demo"] {
        let pull = format!("helm pull --plain-http oci://localhost:5000/{chart} --version {CHART_VERSION}");
        shell(
            &sandbox,
            &format!("mkdir pulled && cd pulled && {pull} && cmp demo-*.tgz ../{archive} && rm -r ../pulled"),
        );
    }
    sandbox.run("oras pull --plain-http --output files localhost:5000/site/notes:latest");
    assert_eq!(sandbox.read("files/notes.txt"), "notes");
}

#[test]
fn the_keys_of_openssl_and_cosign_sign_a_bundle_that_other_tools_still_read() {
    let sandbox = Sandbox::enter();
    let (_upstream, near) = near_side();
    let (near, name) = (near.launch().env("COSIGN_PASSWORD", "s3cret"), "upstream.test/library/busybox:1");
    let in_directory = |script: &str| shell(&sandbox, &format!("cd {} && {script}", near.path("").display()));
    let public = "openssl pkey -in cosign.key -pubout -out cosign.pub";
    for make in [
        format!("openssl genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256 -out cosign.key && {public}"),
        format!("openssl ecparam -genkey -name secp384r1 -out cosign.key && {public}"),
        format!("openssl genpkey -algorithm ed25519 -out cosign.key && {public}"),
        "rm cosign.* && COSIGN_PASSWORD=s3cret cosign generate-key-pair".into(),
    ] {
        in_directory(&make);
        near.run(&format!("export {name} --sign-key cosign.key -o site.tar"));
        far_side().run_on(
            &format!("import - --verify-key {}", near.path("cosign.pub").display()),
            &near.path("site.tar"),
        );
    }
    let wrong = near
        .clone()
        .env("COSIGN_PASSWORD", "wrong")
        .fails(&format!("export {name} --sign-key cosign.key -o x.tar"));
    assert_mentions(&wrong, &["COSIGN_PASSWORD"]);

    // As the format is specified.
    in_directory(
        "printf 'pullgate bundle sha256:%s\\n' $(head -c -1536 site.tar | sha256sum | cut -c1-64) >message
         tar -xOf site.tar pullgate-bundle.sig | base64 -d >signature
         openssl dgst -sha256 -verify cosign.pub -signature signature message",
    );
    let bundle = near.path("site.tar").display().to_string();
    sandbox.run(&format!("skopeo copy oci-archive:{bundle}:{name} oci:layout:1"));
    assert_layout_holds(&sandbox, "layout", &BUSYBOX);
    Containerd::start(Release::System).ctr(&format!("images import {bundle}")).succeeds();
}

#[test]
fn both_forms_of_signature_verify_in_a_registry_without_the_referrers_api() {
    let sandbox = Sandbox::enter();
    let (upstream, near) = near_side();
    let cosign =
        |line: String| sandbox.command(&format!("cosign {line}")).env("COSIGN_PASSWORD", "").succeeds();
    cosign("generate-key-pair".into());
    let signed = [(&*MULTI_PLATFORM, true), (&*BUSYBOX, false)];
    for (sample, format) in signed {
        let options = format!(
            "--yes --key cosign.key --use-signing-config=false --tlog-upload=false --new-bundle-format={format}"
        );
        cosign(format!("sign {options} {}/{}@{}", upstream.addr(), sample.repository, sample.digest()));
    }
    let (names, to) =
        ("upstream.test/team/platforms:1 upstream.test/library/busybox:1", DockerRegistry::start());
    for _ in 0..2 {
        near.launch().run(&format!("copy {names} --to http://{}/site", to.addr()));
    }
    for (sample, format) in signed {
        let image = format!("{}/site/{}:1", to.addr(), sample.repository);
        let verified = cosign(format!(
            "verify --key cosign.pub --insecure-ignore-tlog --new-bundle-format={format} {image}"
        ));
        assert_mentions(&verified, &[sample.digest()]);
    }
    sandbox.run(&format!(
        "skopeo copy --all --src-tls-verify=false docker://{}/site/team/platforms:1 oci:all:1",
        to.addr()
    ));
    assert_layout_holds(&sandbox, "all", &MULTI_PLATFORM);

    // From a site that has only one of the platforms.
    near.launch().run("export upstream.test/team/platforms:1 -o one.tar");
    let (far, line) = (far_side(), format!("copy --all --offline --to http://{}/one", to.addr()));
    far.run_on("import -", &near.launch().path("one.tar"));
    assert_mentions(&far.fails(&line), &["linux/s390x", "--platform all", "--trim-index"]);
    assert_mentions(&far.remarks(&format!("{line} --trim-index")), &["its index is trimmed"]);
    assert_mentions(
        &sandbox
            .run(&format!("crane config --platform linux/{ARCHITECTURE} {}/one/team/platforms:1", to.addr())),
        &[ARCHITECTURE],
    );
}
