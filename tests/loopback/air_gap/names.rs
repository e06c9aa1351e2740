//! What a name means to a command.

use std::process::Stdio;

use serde_json::{Value, json};
use testkit::{Image, Index, assert_mentions, wait_until};

use super::support::{V1, blob_path, far, far_with, holds, pack, unpack};
use crate::site::{APP, MINE, Site, hub};

#[test]
fn a_name_with_a_tag_and_a_digest_keeps_both_in_a_bundle_and_in_a_pin() {
    let (site, moved) = (Site::start(), Image::small("moved"));
    let name = format!("{V1}@{}", site.image.manifest.digest);
    site.upstream.add_image(APP, "v1", &moved);
    hub(&far_with(&site.export(&name)), APP).pull("v1", &site.image);
    // A tag that is named by itself too is the upstream's.
    let far = far_with(&site.export(&format!("{name} {V1}")));
    hub(&far, APP).pull("v1", &moved);
    hub(&far, APP).pull(&site.image.manifest.digest, &site.image);

    site.run(&format!("pin {name}"));
    site.pull();
    site.run(&format!("unpin {name}"));
    site.app().pull("v1", &moved);
}

#[test]
fn a_platform_that_an_image_lacks_is_replaced_as_containerd_would() {
    let site = Site::start();
    let mut index = Index::seeded("arms", &["v5", "v6", "s390x"]);
    index.manifest = index.manifest.edited(|it| {
        for (at, variant) in ["v5", "v6"].iter().enumerate() {
            it["manifests"][at]["platform"] =
                json!({"os": "linux", "architecture": "arm", "variant": variant});
        }
    });
    site.upstream.add_index(APP, "arms", &index);
    for platform in ["linux/arm/v7", "linux/arm64"] {
        let remarks =
            site.gate.launch().remarks(&format!("export team/app:arms --platform {platform} -o out.tar"));
        assert_mentions(&remarks, &["linux/arm/v6 is taken"]);
        let files = unpack(&site.gate.launch().path("out.tar"));
        assert!(index.images.iter().map(|it| holds(&files, &it.manifest)).eq([false, true, false]));
    }
    assert_mentions(
        &site.gate.launch().fails("export team/app:arms --platform linux/amd64 -o out.tar"),
        &["it has no"],
    );
}

#[test]
fn what_is_denied_is_not_exported_by_tag_by_digest_or_with_all() {
    let mut site = Site::start().warmed();
    site.upstream.add_image("other/app", "1", &Image::small("other"));
    site.run("warm other/app:1");
    site.gate.restart_with(|launch| launch.args(["--deny", "docker.io/team/*", "--offline"]));
    for name in [V1.into(), format!("{APP}@{}", site.image.manifest.digest)] {
        assert_mentions(&site.gate.launch().fails(&format!("export {name} -o out.tar")), &["--deny"]);
    }
    assert_mentions(
        &site.gate.launch().remarks("export --all -o out.tar"),
        &["is left out", "--deny", "1 image"],
    );
    assert!(!holds(&unpack(&site.gate.launch().path("out.tar")), site.layer()));
}

#[test]
fn a_pushed_name_means_the_pushed_image_and_its_pulls_are_recorded() {
    let (mut site, mine, hubs) = (Site::start(), Image::small("mine"), Image::small("hub's"));
    site.upstream.add_image(MINE, "v1", &hubs);
    site.upstream.add_image(MINE, "v2", &hubs);
    let signature = Image::referring_to(&mine.manifest, "application/vnd.example.signature");
    site.gate.repo(MINE).push("v1", &mine);
    site.gate.repo(MINE).push_by_digest(&signature);
    site.gate.repo(MINE).pull("v1", &mine);
    site.gate.stop();
    site.gate.restart();
    for arguments in ["dev/mine:v1", "--pulled-since 1h"] {
        let far = far_with(&site.export(arguments));
        far.repo(MINE).pull("v1", &mine);
        far.repo(MINE).pull(&signature.manifest.digest, &signature);
    }
    assert_mentions(
        &site.gate.launch().fails("export dev/mine:v2 -o out.tar"),
        &["not in the local repository"],
    );
    assert_mentions(&site.gate.launch().remarks("pin dev/mine:v1"), &["was pushed here"]);
    assert!(site.gate.launch().images().is_empty());
    assert!(holds(&unpack(&site.export("docker.io/dev/mine:v1")), &hubs.manifest));
}

#[test]
fn rm_only_mentions_the_forms_that_it_used_to_pass_over() {
    let site = Site::start();
    site.upstream.add_image("team/db", "1", &Image::small("db"));
    site.gate
        .launch()
        .write("app.yaml", "kind: Cluster\nspec: {image: 'team/app:v1', imageName: 'team/db:1'}\n");
    site.run("pin -f app.yaml");
    for command in ["unpin", "rm"] {
        assert_mentions(
            &site.gate.launch().remarks(&format!("{command} -f app.yaml")),
            &["team/db:1 is left alone"],
        );
    }
    assert_eq!(site.gate.launch().image_names(), ["docker.io/team/db:1"]);
}

#[test]
fn a_zarf_package_with_an_indexs_nameless_platforms_imports_with_its_digest() {
    let (index, far) = (Index::seeded("multi", &["s390x", "riscv64"]), far());
    let mut named = index.manifest.descriptor();
    named["annotations"] =
        json!({"org.opencontainers.image.base.name": format!("{V1}@{}", index.manifest.digest)});
    let entries: Vec<_> = index.images.iter().map(|it| it.manifest.descriptor()).chain([named]).collect();
    let blobs = index.images.iter().flat_map(|it| it.blobs().chain([&it.manifest])).chain([&index.manifest]);
    let mut files: Vec<_> =
        blobs.map(|blob| (format!("images/{}", blob_path(blob)), blob.bytes.to_vec())).collect();
    files.push(("images/index.json".into(), json!({"manifests": entries}).to_string().into()));
    far.write("package.tar", pack(&files));
    assert_eq!(far.remarks("import package.tar"), "1 image imported\n");
    hub(&far.start(), APP).pull_index("v1", &index);
}

#[test]
fn with_json_an_early_error_is_one_json_object_too() {
    let launch = far();
    for line in [
        "import absent.tar",
        "export -f absent.txt -o x.tar",
        "ls",
        "inspect absent.tar",
        "prune --keep absent.txt",
        "verify",
    ] {
        let output = launch.cli(&format!("{line} --json")).output().unwrap();
        let printed: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert!(output.status.code() == Some(1) && printed["error"].is_string(), "{line}: {printed}");
    }
    let failed = launch.cli("warm --offline team/app:1 --json").output().unwrap();
    assert!(serde_json::from_slice::<Value>(&failed.stdout).unwrap()["images"][0]["error"].is_string());
}

#[test]
fn an_export_that_is_interrupted_leaves_no_file() {
    for signal in [rustix::process::Signal::INT, rustix::process::Signal::TERM] {
        let site = Site::start();
        let (launch, _held) = (site.gate.launch(), site.upstream.hold_headers(site.layer()));
        std::fs::create_dir(launch.path("out")).unwrap();
        let count = || std::fs::read_dir(launch.path("out")).unwrap().count();
        let mut export = launch
            .cli(&format!("export {V1} --lock out/lock -o out/site.tar"))
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        site.upstream.wait_for_request("/manifests/v1");
        wait_until("both files to be begun", || count() == 2);
        rustix::process::kill_process(rustix::process::Pid::from_child(&export), signal).unwrap();
        assert_eq!((export.wait().unwrap().code(), count()), (Some(128 + signal.as_raw()), 0));
    }
}
