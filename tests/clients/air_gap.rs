//! Carrying images to a site with no route out, and archives that other tools write and read.

use std::process::Command;

use serde_json::Value;
use testkit::real::images::ARCHITECTURE;
use testkit::real::{Containerd, DockerRegistry, Dockerd, Release, Run, Sandbox};
use testkit::{Launch, Pullgate, assert_mentions};

use crate::content::{BUSYBOX, MULTI_PLATFORM, Sample};
use crate::image::wait_until_listening;
use crate::support::{assert_layout_holds, load_busybox, mirrors_yaml, pullgate, shell};

const MIRROR: &str = "[host.\"http://localhost:5000\"]\ncapabilities = [\"pull\", \"resolve\"]\n";

fn name(sample: &Sample) -> String {
    format!("upstream.test/{}:1", sample.repository)
}

/// A registry with both samples, and a pullgate that mirrors it as `upstream.test`.
pub fn near_side() -> (DockerRegistry, Pullgate) {
    let upstream = DockerRegistry::start();
    [&BUSYBOX, &MULTI_PLATFORM].iter().for_each(|sample| sample.add_to(&upstream));
    let yaml = mirrors_yaml(&["upstream.test"], &format!("http://{}", upstream.addr()));
    (upstream, pullgate().registries(yaml).listen(["127.0.0.1:5000"]).start())
}

pub fn far_side() -> Launch {
    pullgate().arg("--offline").listen(["127.0.0.1:5000"])
}

/// Runs `work` on another machine, which shares only temporary files with this one.
pub fn across_the_gap(work: impl FnOnce(&Sandbox) + Send) {
    std::thread::scope(|scope| scope.spawn(|| work(&Sandbox::enter())).join().unwrap());
}

pub fn pull(sandbox: &Sandbox, containerd: &Containerd, reference: &str) -> Command {
    sandbox.write("hosts/_default/hosts.toml", MIRROR);
    containerd.pull(&sandbox.path("hosts"), reference)
}

#[track_caller]
fn assert_runs(containerd: &Containerd, reference: &str, sample: &Sample) {
    let run = format!("run --rm {reference} pullgate-test-{}", uuid::Uuid::new_v4());
    assert_eq!(containerd.ctr(&run).succeeds(), sample.output);
}

#[track_caller]
fn assert_digest(containerd: &Containerd, reference: &str, sample: &Sample) {
    assert_mentions(
        &containerd.ctr(&format!("images list name=={reference}")).succeeds(),
        &[sample.digest()],
    );
}

#[test]
fn what_was_pulled_runs_on_the_far_side_and_a_miss_drives_the_next_export() {
    let sandbox = Sandbox::enter();
    let (_upstream, near) = near_side();
    let (recorded, forgotten) = (name(&MULTI_PLATFORM), name(&BUSYBOX));
    pull(&sandbox, &Containerd::start(Release::Two), &recorded).succeeds();
    let (near, far) = (near.launch(), far_side());
    near.run("export --pulled-since 1h -o first.tar");

    across_the_gap(|sandbox| {
        let mut server = far.clone().start();
        far.run_on("import -", &near.path("first.tar"));
        assert_eq!(far.image_names(), [recorded.as_str()]);
        let containerd = Containerd::start(Release::Two);
        pull(sandbox, &containerd, &recorded).succeeds();
        assert_runs(&containerd, &recorded, &MULTI_PLATFORM);
        assert_digest(&containerd, &recorded, &MULTI_PLATFORM);
        pull(sandbox, &containerd, &forgotten).fails();
        server.stop();
        assert_eq!(far.run("missing"), forgotten);
        near.write("missing.txt", far.run("missing"));
        near.write("inventory.txt", far.run("inventory"));
    });

    near.run("export -f missing.txt --without inventory.txt -o second.tar");
    // The two images share their busybox layer.
    assert!(near.path("second.tar").metadata().unwrap().len() < 16 << 10);

    across_the_gap(|sandbox| {
        let _server = far.clone().start();
        far.run_on("import -", &near.path("second.tar"));
        let containerd = Containerd::start(Release::System);
        pull(sandbox, &containerd, &forgotten).succeeds();
        assert_runs(&containerd, &forgotten, &BUSYBOX);
        assert_eq!(far.run("missing"), "");
    });
}

#[test]
fn signatures_verify_on_the_far_side_and_other_tools_read_the_bundle() {
    let sandbox = Sandbox::enter();
    let (upstream, near) = near_side();
    let (near, far) = (near.launch(), far_side());
    let cosign = |sandbox: &Sandbox, line: String| {
        sandbox
            .command(&format!("cosign {line}"))
            .current_dir(near.path(""))
            .env("COSIGN_PASSWORD", "")
            .succeeds()
    };
    cosign(&sandbox, "generate-key-pair".into());
    // Signatures are referrers in the bundle format, and a tag beside the image in the older one.
    let signed = [(&*MULTI_PLATFORM, true), (&*BUSYBOX, false)];
    for (sample, format) in signed {
        let image = format!("{}/{}@{}", upstream.addr(), sample.repository, sample.digest());
        let options = "--yes --key cosign.key --use-signing-config=false --tlog-upload=false";
        cosign(&sandbox, format!("sign {options} --new-bundle-format={format} {image}"));
    }
    near.run(&format!("export {} {} -o bundle.tar", name(&MULTI_PLATFORM), name(&BUSYBOX)));
    let bundle = near.path("bundle.tar").display().to_string();

    across_the_gap(|sandbox| {
        far.run(&format!("import {bundle}"));
        let _server = far.clone().start();
        assert_eq!(far.images()[1]["platforms"], serde_json::json!([format!("linux/{ARCHITECTURE}")]));
        for (sample, format) in signed {
            let options = format!("--key cosign.pub --insecure-ignore-tlog --new-bundle-format={format}");
            let verified = cosign(sandbox, format!("verify {options} localhost:5000/{}", name(sample)));
            let verified: Value = serde_json::from_str(&verified).unwrap();
            assert_eq!(verified[0]["critical"]["image"]["docker-manifest-digest"], sample.digest());
        }
    });

    for release in [Release::System, Release::Two] {
        let containerd = Containerd::start(release);
        containerd.ctr(&format!("images import {bundle}")).succeeds();
        for (sample, _) in signed {
            assert_runs(&containerd, &name(sample), sample);
            assert_digest(&containerd, &name(sample), sample);
        }
    }
    sandbox.run(&format!("skopeo copy oci-archive:{bundle}:{} oci:one:1", name(&BUSYBOX)));
    assert_layout_holds(&sandbox, "one", &BUSYBOX);
    sandbox.run(&format!("skopeo copy oci-archive:{bundle}:{} oci:other:1", name(&MULTI_PLATFORM)));
}

/// Imports into a new store, and runs the image from it.
#[track_caller]
fn import_and_run(sandbox: &Sandbox, arguments: &str, sample: &Sample, keeps_digest: bool) {
    let far = far_side();
    let remarks = far.remarks(&format!("import {}", sandbox.path(arguments).display()));
    assert_eq!(far.image_names(), [name(sample)], "{arguments}");
    let _server = far.start();
    let containerd = Containerd::start(Release::System);
    pull(sandbox, &containerd, &name(sample)).succeeds();
    assert_runs(&containerd, &name(sample), sample);
    if keeps_digest {
        assert_digest(&containerd, &name(sample), sample);
    }
    assert_eq!(remarks.contains("do not keep the original digests"), !keeps_digest, "{arguments}: {remarks}");
}

#[test]
fn what_docker_saves_imports_plain_and_compressed_as_k3s_ships_it() {
    let sandbox = Sandbox::enter();
    let docker = Dockerd::start(&sandbox);
    load_busybox(&docker, &name(&BUSYBOX));
    docker.run(&format!("save --output saved.tar {}", name(&BUSYBOX)));
    shell(&sandbox, "gzip --keep saved.tar && zstd --quiet --long=25 <saved.tar >saved.tar.zst");
    for archive in ["saved.tar", "saved.tar.gz", "saved.tar.zst"] {
        import_and_run(&sandbox, archive, &BUSYBOX, false);
    }
}

#[test]
fn what_ctr_exports_imports() {
    let sandbox = Sandbox::enter();
    let (_upstream, mut near) = near_side();
    let reference = name(&MULTI_PLATFORM);
    for release in [Release::System, Release::Two] {
        let containerd = Containerd::start(release);
        pull(&sandbox, &containerd, &reference).succeeds();
        // Through its transfer service, containerd 2's ctr now and then exits before it has written the end.
        containerd
            .ctr(if matches!(release, Release::Two) { "images export --local" } else { "images export" })
            .arg(sandbox.path(format!("{release:?}.tar")))
            .arg(&reference)
            .succeeds();
    }
    near.stop();
    for archive in ["System.tar", "Two.tar"] {
        import_and_run(&sandbox, archive, &MULTI_PLATFORM, true);
    }
}

#[test]
fn what_skopeo_and_crane_write_imports() {
    let sandbox = Sandbox::enter();
    let upstream = DockerRegistry::start();
    [&BUSYBOX, &MULTI_PLATFORM].iter().for_each(|sample| sample.add_to(&upstream));
    let source = |sample: &Sample| format!("{}/{}:1", upstream.addr(), sample.repository);
    let copy = |options: &str, sample: &Sample, target: &str| {
        sandbox.run(&format!(
            "skopeo copy --src-tls-verify=false {options} docker://{} {target}",
            source(sample)
        ))
    };
    copy("--all", &MULTI_PLATFORM, &format!("oci-archive:oci.tar:{}", name(&MULTI_PLATFORM)));
    import_and_run(&sandbox, "oci.tar", &MULTI_PLATFORM, true);
    copy("", &BUSYBOX, "oci:layout:1");
    import_and_run(&sandbox, "layout --name upstream.test/library/busybox", &BUSYBOX, true);
    copy("", &BUSYBOX, &format!("docker-archive:docker.tar:{}", name(&BUSYBOX)));
    import_and_run(&sandbox, "docker.tar", &BUSYBOX, false);

    sandbox.run(&format!("crane pull {} crane.tar", source(&BUSYBOX)));
    let far = far_side();
    far.run_on("import -", &sandbox.path("crane.tar"));
    assert_eq!(far.image_names(), [source(&BUSYBOX)]);
}

#[test]
fn a_registrys_storage_directory_imports() {
    let sandbox = Sandbox::enter();
    let upstream = DockerRegistry::start();
    MULTI_PLATFORM.add_to(&upstream);
    let storage = serde_json::json!({"filesystem": {"rootdirectory": sandbox.path("storage")}});
    let registry = DockerRegistry::options().section("storage", storage).start();
    let [from, to] =
        [&upstream, &registry].map(|it| format!("{}/{}:1", it.addr(), MULTI_PLATFORM.repository));
    sandbox.run(&format!("crane copy {from} {to}"));
    import_and_run(&sandbox, "storage --name upstream.test", &MULTI_PLATFORM, true);
}

#[test]
fn the_starter_kit_loads_into_docker_and_containerd_and_takes_an_import() {
    let sandbox = Sandbox::enter();
    let (_upstream, mut near) = near_side();
    near.launch().run(&format!("export {} -o {}", name(&BUSYBOX), sandbox.path("bundle.tar").display()));
    near.stop();
    let docker = Dockerd::start(&sandbox);
    let binary = std::env::var("STATIC_PULLGATE").expect("scripts/test sets STATIC_PULLGATE");
    sandbox.script("starter-kit").args(["--binary", &binary, "kit"]).succeeds();
    shell(&sandbox, "cd kit && sha256sum --check SHA256SUMS");
    let (image, version) =
        (concat!("pullgate:", env!("CARGO_PKG_VERSION")), sandbox.run("kit/pullgate --version"));

    let containerd = Containerd::start(Release::System);
    containerd.ctr("images import").arg(sandbox.path("kit/pullgate-image.tar")).succeeds();
    let run = format!("run --rm docker.io/library/{image} {} /bin/pullgate --version", uuid::Uuid::new_v4());
    assert_eq!(containerd.ctr(&run).succeeds(), version);

    docker.run(&format!("rmi {image}"));
    docker.run("load --input kit/pullgate-image.tar");
    docker.run(&format!("run --detach --name gate --publish 5000:5000 --env PULLGATE_OFFLINE=true {image}"));
    wait_until_listening(&sandbox, "gate", 5000);
    shell(&sandbox, "docker exec --interactive gate pullgate import - <bundle.tar");
    pull(&sandbox, &containerd, &name(&BUSYBOX)).succeeds();
    assert_runs(&containerd, &name(&BUSYBOX), &BUSYBOX);
}
