//! `users`.

use testkit::{Client, Image, TestCa, assert_mentions, basic};

use super::support::{NO_RULES, set_policy, with_policy};
use crate::operate::files::user;
use crate::site::{APP, Site, pullgate};

const USERS: &str = "users:
  - {name: admin, pull: ['*'], push: ['*'], delete: ['*']}
  - {name: ci, push: ['ci/*']}
  - {name: 'node*', pull: ['docker.io/team/*', 'ci/*']}
";

fn site(flags: &[&str]) -> Site {
    Site::launched(Image::small("app"), |launch, _| {
        let lines = ["admin", "ci", "node", "stranger"].map(|name| user(name, "letmein"));
        let file = launch.write("htpasswd", lines.concat());
        with_policy(launch, USERS).env("PULLGATE_HTPASSWD", file).args(flags)
    })
}

fn as_user(site: &Site, name: &str) -> Client {
    site.gate.client().authorized(basic(name, "letmein"))
}

#[test]
fn each_user_pulls_pushes_and_deletes_only_what_is_listed_and_the_log_says_who_asked() {
    let (site, build) = (site(&[]), Image::small("build"));
    let [admin, ci, node, stranger] = ["admin", "ci", "node", "stranger"].map(|name| as_user(&site, name));
    ci.repo("ci/app").head_blob(&build.layers[0]).has_status(404);
    ci.repo("ci/app").push("v1", &build).has_status(201);
    [&ci, &node].iter().for_each(|user| user.repo("ci/app").pull("v1", &build));
    node.repo(APP).ns("docker.io").pull("v1", &site.image);

    for repo in [ci.repo(APP), ci.repo(APP).ns("docker.io"), stranger.repo(APP)] {
        repo.manifest("v1")
            .has_error(403, "DENIED")
            .mentions(&["does not let this user pull docker.io/team/app"]);
        for reply in [repo.blob(site.layer()), repo.get("tags/list"), repo.referrers(&site.image.manifest)] {
            reply.has_status(403);
        }
    }
    stranger.repo("ci/app").manifest("v1").has_status(403).mentions(&["no entry under users"]);
    for (who, name) in [(&ci, "dev/app"), (&node, "ci/app"), (&stranger, "ci/app")] {
        who.repo(name).call("POST", "blobs/uploads/").send().has_error(403, "DENIED");
        who.repo(name).put_manifest("v2", &build.manifest).has_status(403);
    }
    ci.repo("ci/app").delete_manifest("v1").has_status(403);
    ci.repo("ci/app").blob_call("DELETE", &build.layers[0]).send().has_status(403);
    admin.repo("ci/app").delete_manifest("v1").has_status(202);

    for line in [
        ["method=PUT", "status=201", "user=ci", &build.manifest.digest],
        ["method=DELETE", "status=202", "user=admin", &build.manifest.digest],
        ["method=DELETE", "status=403", "user=ci", "delete from ci/app"],
        ["method=GET", "status=403", "user=stranger", "name=ci/app"],
    ] {
        site.gate.wait_for_log(&line);
    }
    assert!(site.gate.metric(r#"policy_decisions_total reason="user""#) >= 21.0);
    set_policy(&site.gate, NO_RULES);
    stranger.repo(APP).pull("v1", &site.image);
}

#[test]
fn nothing_can_be_mounted_or_adopted_from_what_the_user_may_not_pull() {
    let (site, secret) = (site(&[]), Image::small("secret"));
    let [admin, ci] = ["admin", "ci"].map(|name| as_user(&site, name));
    site.upstream.add_image("ci/app", "v1", &site.image);
    admin.repo("ci/app").ns("docker.io").pull("v1", &site.image);
    admin.repo(APP).pull("v1", &site.image);
    admin.repo("secret/app").push("v1", &secret).has_status(201);

    ci.repo("ci/app").mount(&secret.layers[0], "secret/app").has_status(202);
    ci.repo("ci/app").mount(site.layer(), APP).has_status(202);
    ci.repo("ci/app").manifest("v1").has_status(404);
    ci.repo("ci/app").put_manifest("v1", &site.image.manifest).has_error(400, "MANIFEST_BLOB_UNKNOWN");
    ci.repo("localhost/secret/app").manifest("v1").has_status(403);
    admin.repo("ci/app").mount(&secret.layers[0], "secret/app").has_status(201);
}

#[test]
fn offline_a_pushed_repository_does_not_stand_in_for_a_user_who_may_not_pull_it() {
    let site = site(&["--offline"]);
    set_policy(&site.gate, &format!("{USERS}  - {{name: stranger, pull: [docker.io]}}"));
    as_user(&site, "admin").repo("secret/app").push("v1", &site.image).has_status(201);
    as_user(&site, "admin").repo("secret/app").ns("docker.io").pull("v1", &site.image);
    as_user(&site, "stranger").repo("secret/app").ns("docker.io").manifest("v1").has_status(403);
}

#[test]
fn a_right_to_an_upstreams_name_opens_no_upload_under_that_name() {
    let (site, upload) = (site(&[]), testkit::Blob::seeded("upload", 100));
    as_user(&site, "admin").repo(APP).upload(&upload).has_status(201);
    as_user(&site, "admin").repo(APP).pull_blob(&upload);
    set_policy(&site.gate, "users: [{name: node, pull: [docker.io]}]");
    as_user(&site, "node").repo(APP).blob(&upload).has_status(404);
}

#[test]
fn the_catalog_and_the_status_page_show_a_user_no_other_names() {
    let site = site(&[]);
    let [admin, ci] = ["admin", "ci"].map(|name| as_user(&site, name));
    ["a/hidden", "ci/one", "ci/two", "z/hidden"]
        .iter()
        .for_each(|name| drop(admin.repo(name).push("v1", &site.image)));
    let page = ci.get("/v2/_catalog?n=1");
    assert_eq!(page.json()["repositories"], serde_json::json!(["ci/one"]));
    let last = ci.get(&page.next_page().unwrap());
    assert_eq!((&last.json()["repositories"], last.next_page()), (&serde_json::json!(["ci/two"]), None));
    admin.get("/").mentions(&["a/hidden"]);
    assert!(!String::from_utf8_lossy(&ci.get("/").mentions(&["may pull"]).body).contains("a/hidden"));
}

#[test]
fn anonymous_pull_opens_pulls_and_leaves_pushes_to_the_roles() {
    let site = site(&["--anonymous-pull"]);
    site.pull();
    as_user(&site, "ci").repo("ci/app").mount(site.layer(), APP).has_status(201);
    as_user(&site, "ci").repo("dev/app").call("POST", "blobs/uploads/").send().has_status(403);
    site.gate.wait_for_log(&["WARN", "pull limits nothing"]);
}

#[test]
fn a_client_certificate_has_the_role_of_its_name() {
    let clients = TestCa::generate();
    let site = Site::launched(Image::small("app"), |it, _| {
        with_policy(it, USERS).arg("--client-ca").arg(clients.cert_file())
    });
    let secure = site.gate.client().tls("localhost", &site.gate.get("/ca.crt").body);
    let [node, other] = ["node-7", "laptop"].map(|name| secure.clone().presenting(&clients.issue_to(name)));
    node.repo(APP).pull("v1", &site.image);
    node.repo("ci/app").call("POST", "blobs/uploads/").send().has_status(403);
    other.repo(APP).manifest("v1").has_status(403);
    site.gate.wait_for_log(&["status=403", "user=laptop"]);
}

#[test]
fn users_without_any_login_stops_the_start() {
    assert_mentions(
        &with_policy(pullgate(), USERS).refusal(),
        &["policy.yaml:1", "--htpasswd or --client-ca"],
    );
}
