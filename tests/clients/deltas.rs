//! Deltas of layers that real builders have packed.

use serde_json::Value;
use testkit::real::images::{ARCHITECTURE, Layer, runnable};
use testkit::real::{Containerd, Dockerd, Release, Run, Sandbox};
use testkit::{Blob, Image, assert_mentions, media_type, source_files};

use crate::air_gap::{across_the_gap, far_side, near_side, pull};
use crate::support::shell;

#[test]
fn a_signed_image_is_updated_by_a_delta_and_then_verifies_and_runs_by_its_digest() {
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
    let [old, new] = [0, 1].map(|version| {
        let layers = [Layer::busybox(), Layer::of_files(source_files(40, version))];
        runnable(ARCHITECTURE, &layers, &["cat", "/src/0020.txt"])
    });
    upstream.add_image("team/app", "1", &old);
    near.run("export upstream.test/team/app:1 -o first.tar");
    far.run_on("import -", &near.path("first.tar"));
    near.write("inventory.txt", far.run("inventory"));

    upstream.add_image("team/app", "2", &new);
    let digest = &new.manifest.digest;
    cosign(&sandbox, "generate-key-pair".into());
    let options = "--yes --key cosign.key --use-signing-config=false --tlog-upload=false";
    cosign(&sandbox, format!("sign {options} {}/team/app@{digest}", upstream.addr()));
    near.run("export upstream.test/team/app:2 --without inventory.txt --delta -o update.tar");
    assert!(near.path("update.tar").metadata().unwrap().len() < new.layers[1].size() as u64 / 8);

    across_the_gap(|sandbox| {
        let _server = far.clone().start();
        far.run_on("import -", &near.path("update.tar"));
        let (containerd, reference) =
            (Containerd::start(Release::Two), format!("upstream.test/team/app@{digest}"));
        pull(sandbox, &containerd, &reference).succeeds();
        let run = format!("run --rm {reference} pullgate-test-{}", uuid::Uuid::new_v4());
        assert_mentions(&containerd.ctr(&run).succeeds(), &["Changed in version 1 of file 20."]);
        let verify = "verify --key cosign.pub --insecure-ignore-tlog localhost:5000/upstream.test/team/app:2";
        let verified: Value = serde_json::from_str(&cosign(sandbox, verify.into())).unwrap();
        assert_eq!(verified[0]["critical"]["image"]["docker-manifest-digest"], *digest);
    });
}

#[test]
fn a_source_tree_costs_under_8_percent_whichever_program_has_packed_it() {
    let sandbox = Sandbox::enter();
    let (upstream, near) = near_side();
    let (near, far, docker) = (near.launch(), far_side(), Dockerd::start(&sandbox));
    let old: Vec<u8> = source_files(240, 0).into_iter().flat_map(|(_, bytes)| bytes).collect();
    upstream.add_image(
        "team/app",
        "old",
        &Image::of_layers("old", vec![Blob::new(media_type::OCI_LAYER, old)]),
    );
    near.run("export upstream.test/team/app:old -o first.tar");
    far.run_on("import -", &near.path("first.tar"));
    near.write("inventory.txt", far.run("inventory"));

    source_files(240, 1).into_iter().for_each(|(name, bytes)| drop(sandbox.write(name, bytes)));
    shell(&sandbox, "tar --sort=name --mtime=@1742345678 --owner=0 --group=0 -cf new.tar src");
    shell(&sandbox, "gzip <new.tar >gzip.tgz && libdeflate-gzip <new.tar >libdeflate.tgz");
    let name = |packer: &str| format!("{}/team/app:{packer}", upstream.addr());
    docker.run(&format!("import new.tar {}", name("docker")));
    docker.run(&format!("push {}", name("docker")));
    // crane leaves a packed layer as it is.
    for (packer, file) in [("crane", "new.tar"), ("gzip", "gzip.tgz"), ("libdeflate", "libdeflate.tgz")] {
        sandbox.run(&format!("crane append --oci-empty-base --new_layer {file} --new_tag {}", name(packer)));
    }
    sandbox.run(&format!("skopeo copy --dest-tls-verify=false tarball:new.tar docker://{}", name("skopeo")));
    let plain =
        Blob::new("application/vnd.oci.image.layer.v1.tar", std::fs::read(sandbox.path("new.tar")).unwrap());
    upstream.add_image("team/app", "plain", &Image::of_layers("plain", vec![plain]));

    // No predictor is modelled on libdeflate.
    for packer in ["crane", "docker", "gzip", "libdeflate", "plain", "skopeo"] {
        let flags = "--without inventory.txt --delta --base upstream.test/team/app:old -o update.tar --json";
        let report: Value =
            serde_json::from_str(&near.run(&format!("export upstream.test/team/app:{packer} {flags}")))
                .unwrap();
        let layer = &report["images"][0]["delta"]["layers"][0];
        assert!(
            layer["sent"].as_u64().unwrap() * 100 < layer["size"].as_u64().unwrap() * 8,
            "{packer}: {layer}"
        );
        far.run_on("import -", &near.path("update.tar"));
    }
    far.run("verify");
}
