//! An `ImageSet`, its lock file, and `extract`. The tests in `clients` and `kubernetes` render charts with Helm.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};
use testkit::{Blob, FakeRegistry, Image, Reply, assert_mentions, sha256};

use super::support::{ending, far, far_with, image_set, pack};
use crate::site::{APP, Site, gzip, hub};
use crate::yaml;

fn chart_archive(version: &str) -> Vec<u8> {
    let metadata = format!("apiVersion: v2\nname: wiki\nversion: {version}\nappVersion: 1.10\n");
    gzip(&pack(&vec![
        ("wiki/charts/db/Chart.yaml".into(), b"name: db".into()),
        ("wiki/Chart.yaml".into(), metadata.into()),
    ]))
}

/// A classic repository under `/stable`, and a file at `/get`.
fn web_server() -> FakeRegistry {
    let server = FakeRegistry::start();
    let release = |version: &str| {
        let archive = chart_archive(version);
        server.answer(
            format!("/stable/files/wiki-{version}.tgz"),
            Reply::with_content(200, "application/gzip", archive.clone()),
        );
        json!({"version": version, "urls": [format!("files/wiki-{version}.tgz")], "digest": sha256(&archive)[7..]})
    };
    let releases = ["3.0.0", "3.1.0+up1", "4.0.0"].map(release);
    server.answer("/stable/index.yaml", Reply::json(200, &json!({"entries": {"wiki": releases}})));
    server.answer("/get", Reply::with_content(200, "text/plain", "downloaded"));
    server
}

fn add_versions(site: &Site, tags: &str) {
    tags.split(' ').for_each(|tag| site.upstream.add_image(APP, tag, &Image::small(tag)));
}

#[test]
fn a_set_arrives_whole_and_its_lock_file_repeats_it_after_everything_has_moved() {
    let (site, web) = (Site::start(), web_server());
    let (near, index) = (site.gate.launch(), site.add_platforms());
    add_versions(&site, "1.8.0 1.9.0 1.10.0 1.11.0 1.12.0-rc1 2.0.0");
    site.sign(&Image::small("1.10.0").manifest);
    fs::create_dir(near.path("site")).unwrap();
    fs::set_permissions(near.write("site/Install.sh", "#!/bin/sh\n"), fs::Permissions::from_mode(0o755))
        .unwrap();
    let set = format!(
        "platforms: [linux/s390x]
images:
  - team/app:multi
  - {{repository: team/app, semver: '>=1.8 <2', latest: 2}}
exclude: ['team/app:1.11*']
charts: [{{repo: '{}', chart: wiki, version: 3.x, render: false}}]
files: [{{name: site/install, path: Install.sh}}, {{name: 'site/get:1', url: '{}'}}]",
        web.url("/stable"),
        web.url("/get")
    );
    near.write("site/set.yaml", image_set(&set));
    let bundle = site.export("-f site/set.yaml --lock site/set.lock");
    let far = far_with(&bundle);
    let names =
        "charts/wiki:3.1.0_up1 site/get:1 site/install:latest team/app:1.10.0 team/app:1.9.0 team/app:multi";
    assert_eq!(far.launch().image_names().join(" ").replace("docker.io/", ""), names);
    assert_eq!(far.launch().images()[5]["platforms"], json!(["linux/s390x"]));
    assert!(!near.image_names().iter().any(|name| name.contains("site/")));

    for name in ["charts/wiki:3.1.0_up1", "site/get:1", "site/install"] {
        far.launch().run(&format!("extract {name} -o out"));
    }
    let read = |name: &str| fs::read(far.launch().path("out").join(name)).unwrap();
    assert!(read("wiki-3.1.0+up1.tgz") == chart_archive("3.1.0+up1") && read("get") == b"downloaded");
    let is_executable =
        |name: &str| far.launch().path(name).metadata().unwrap().permissions().mode() & 0o100 != 0;
    assert_eq!(["out/Install.sh", "out/get"].map(is_executable), [true, false]);
    let config = hub(&far, "charts/wiki").manifest("3.1.0_up1").json()["config"]["digest"].take();
    assert_eq!(
        hub(&far, "charts/wiki").get(&format!("blobs/{}", config.as_str().unwrap())).json()["appVersion"],
        "1.10"
    );

    add_versions(&site, "1.13.0");
    site.upstream.add_image(APP, "1.9.0", &Image::small("moved"));
    site.sign(&Image::small("1.9.0").manifest);
    site.sign(&index.manifest);
    let lock = fs::read_to_string(near.path("site/set.lock")).unwrap();
    near.write("site/windows.lock", format!("\u{feff}{}", lock.replace('\n', "\r\n")));
    assert!(
        fs::read(site.export("-f site/windows.lock --lock site/again.lock")).unwrap()
            == fs::read(&bundle).unwrap()
    );
    assert_eq!(fs::read_to_string(near.path("site/again.lock")).unwrap(), lock);

    // The far side has all of it, and none of the sources.
    far.launch().write("set.lock", &lock);
    far.launch().write("set.yaml", image_set(&set));
    for list in ["set.lock", "set.yaml"] {
        far.launch().run(&format!("export -f {list} -o onward.tar"));
        assert!(fs::read(far.launch().path("onward.tar")).unwrap() == fs::read(&bundle).unwrap(), "{list}");
    }
    near.write("site/Install.sh", "changed");
    assert_mentions(&near.fails("export -f site/set.lock -o x.tar"), &["site/install", "it has changed"]);
}

#[test]
fn an_entry_that_cannot_be_resolved_stops_an_export_unless_it_is_to_be_skipped() {
    let (site, web) = (Site::start(), web_server());
    let (near, repo) = (site.gate.launch().env("PATH", ""), web.url("/stable"));
    let set = format!(
        "images: [team/app:v1, team/app:absent, {{repository: team/app, semver: '9'}}]
charts: [{{repo: '{repo}', chart: wiki}}, {{repo: '{repo}', chart: wikki}}, {{repo: '{repo}', chart: wiki, version: '7'}}]
files: [{{name: site/lost, path: lost.txt}}]"
    );
    near.write("set.yaml", image_set(&set));
    let causes = [
        "none of its 1 tags matches",
        "no helm on the PATH",
        "did you mean wiki?",
        "its latest is 4.0.0",
        "lost.txt",
    ];
    assert_mentions(&near.fails("export -f set.yaml -o out.tar"), &causes);
    assert!(!near.path("out.tar").exists());

    let output = near.cli("export -f set.yaml --skip-missing --json -o out.tar").output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let failed = report["images"].as_array().unwrap().iter().filter(|image| image["error"].is_string());
    assert_eq!((output.status.code(), failed.count()), (Some(3), 6));
    assert_eq!(
        far_with(&near.path("out.tar")).launch().image_names(),
        ["docker.io/charts/wiki:4.0.0", "docker.io/team/app:v1"]
    );
    assert_eq!(ending(&near, "export team/app:v1 --skip-missing -o out.tar").0, Some(0));
}

#[test]
fn a_few_cached_tags_do_not_pass_for_all_of_them_in_an_outage() {
    let site = Site::start().warmed();
    site.gate.launch().write("set.yaml", image_set("images: [{repository: team/app, tags: 'v*'}]"));
    site.upstream.stop();
    assert_mentions(&site.gate.launch().fails("export -f set.yaml -o out.tar"), &["cannot list its tags"]);
}

#[test]
fn a_chart_repository_gets_its_login_and_an_archive_must_match_its_index() {
    let web = web_server();
    let site = Site::with_yaml(|upstream| yaml::hub_at(&[upstream]) + &yaml::login(&web, "ci", "letmein"));
    web.on("", |request, reply| match request.header("authorization") {
        Some(login) if login == testkit::basic("ci", "letmein") => reply,
        _ => Reply::challenge("Basic realm=charts"),
    });
    let set = |version| {
        image_set(&format!(
            "charts: [{{repo: '{}', chart: wiki, version: {version}, name: team/wiki, render: false}}]",
            web.url("/stable")
        ))
    };
    site.gate.launch().write("set.yaml", set("3.0.0"));
    assert_mentions(&site.gate.launch().remarks("warm -f set.yaml"), &["team/wiki:3.0.0 is in no registry"]);
    site.run("pin -f set.yaml");
    hub(&site.gate, "team/wiki").pull_blob(&Blob::new("", chart_archive("3.0.0")));
    web.answer("wiki-4.0.0.tgz", Reply::with_content(200, "application/gzip", chart_archive("6.6.6")));
    site.gate.launch().write("set.yaml", set("4.0.0"));
    assert_mentions(&site.gate.launch().fails("pin -f set.yaml"), &["does not have the digest"]);
}

#[test]
fn haulers_manifests_are_exported_under_haulers_names() {
    let (site, web) = (Site::start(), web_server());
    site.add_platforms();
    let document = |kind: &str, entry: String| {
        format!(
            "---\napiVersion: content.hauler.cattle.io/v1\nkind: {kind}\nspec:\n  {}: [{entry}]\n",
            kind.to_lowercase()
        )
    };
    let manifests = document("Images", "{name: 'team/app:multi', key: cosign.pub}".into())
        + &document("Charts", format!("{{name: wiki, repoURL: '{}'}}", web.url("/stable")))
        + &document("Files", format!("{{path: '{}', name: install.sh}}", web.url("/get")));
    site.gate.launch().write("hauler.yaml", manifests);
    assert_mentions(
        &site.gate.launch().remarks("export -f hauler.yaml -o out.tar"),
        &["hauler.yaml: line 5: key is not honoured"],
    );
    let far = far_with(&site.gate.launch().path("out.tar"));
    assert_eq!(far.launch().images()[2]["platforms"], json!(["linux/riscv64", "linux/s390x"]));
    assert_eq!(far.launch().run("extract hauler/install.sh -o ."), "./install.sh");
    assert_eq!(far.launch().image_names()[1], "docker.io/hauler/wiki:4.0.0");
}

#[test]
fn extract_writes_nothing_outside_its_directory_and_nothing_for_an_image() {
    let site = Site::start();
    for title in ["../escaped", "/tmp/escaped", "a/../../escaped", ""] {
        let artifact = Image::seeded(title, &[10, 20]).edited(|it| {
            it["layers"][0]["annotations"] = json!({"org.opencontainers.image.title": "harmless"});
            it["layers"][1]["annotations"] = json!({"org.opencontainers.image.title": title});
        });
        site.upstream.add_image(APP, "files", &artifact);
        assert_mentions(&site.gate.launch().fails("extract team/app:files -o out"), &["would not be inside"]);
    }
    assert_mentions(&site.gate.launch().fails("extract team/app:v1 -o out"), &["it has no files"]);
    assert!(!site.gate.launch().path("out").exists());
    assert_mentions(&far().fails("extract --offline site/absent"), &["site/absent", "offline"]);
}

#[test]
fn offline_an_entry_means_what_was_imported_for_it_and_not_a_newer_chart_or_a_stale_file() {
    let (near, far) = (far(), far());
    let set = |version: &str| {
        image_set(&format!(
            "charts: [{{chart: wiki-{version}.tgz, render: false}}]\nfiles: [{{name: site/notes, path: notes}}]"
        ))
    };
    near.write("notes", "imported");
    for version in ["2.0.0", "1.0.0"] {
        near.write(&format!("wiki-{version}.tgz"), chart_archive(version));
        near.write("set.yaml", set(version));
        near.run("export --offline -f set.yaml -o out.tar");
        far.run_on("import -", &near.path("out.tar"));
    }
    far.write("set.yaml", set("1.0.0"));
    far.write("notes", "stale");
    far.run("export --offline -f set.yaml -o out.tar");
    assert!(fs::read(far.path("out.tar")).unwrap() == fs::read(near.path("out.tar")).unwrap());
    assert!(far.run("prune --keep set.yaml").starts_with("docker.io/charts/wiki:2.0.0\t"));
}

#[test]
fn a_missing_tag_a_shared_name_and_a_lock_over_another_file_are_refused() {
    let site = Site::start();
    let near = site.gate.launch();
    for (set, flags, words) in [
        ("images: [{repository: team/app, tags: ['v*', '8.0']}]", "", "none of its tags matches 8.0"),
        ("files: [{name: 'team/app:v1', path: set.yaml}]", "team/app:v1", "two entries are named"),
        ("images: [team/app:v1]", "--lock set.yaml", "which is no lock file"),
        ("images: [team/app:v1]", "--lock ./out.tar", "name one file"),
    ] {
        near.write("set.yaml", image_set(set));
        assert_mentions(&near.fails(&format!("export -f set.yaml {flags} -o out.tar")), &[words]);
    }
    assert_eq!(near.fails("warm team/app:absent").matches("404 Not Found").count(), 1);
}
