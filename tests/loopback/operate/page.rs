//! The status page, as it is sent. `tests/clients` looks at it in a browser.

use serde_json::json;
use testkit::{Client, Image, KIB, Reply, assert_mentions, basic, wait_for};

use super::files::with_users;
use crate::site::{APP, MINE, NEVER_GIVE_UP, Site, hub};
use crate::yaml;

fn page(client: &Client, query: &str) -> String {
    String::from_utf8(client.get(&format!("/{query}")).has_status(200).body).unwrap()
}

#[track_caller]
fn wait_for_page(client: &Client, query: &str, words: &[&str]) -> String {
    wait_for(&format!("a page with {words:?}"), || {
        Some(page(client, query)).filter(|page| words.iter().all(|word| page.contains(word)))
    })
}

fn image_list(page: &str) -> &str {
    page.split_once(r#"id="images""#).unwrap().1
}

#[test]
fn the_page_shows_pulls_with_their_source_and_rewrite_and_downloads_in_progress() {
    let site = Site::launched(Image::small("app"), |launch, upstream| {
        launch
            .registries(yaml::hub_at(&[upstream]) + &yaml::rewrite(&[("^rancher/", "team/")]))
            .args(NEVER_GIVE_UP)
    });
    hub(&site.gate, "rancher/app").pull("v1", &site.image);
    let long = site.add_blob("long", 512 * KIB);
    let release = site.upstream.hold(&long, 256 * KIB);
    let download = hub(&site.gate, "rancher/app").blob_call("GET", &long).open().read_to(KIB);
    let words = ["docker.io/rancher/app", APP, &site.upstream.url("/v2"), &long.digest[..16], "1 reading"];
    let page = wait_for_page(&site.gate.client(), "", &words);
    assert_mentions(&page, &["Traffic saved", "Hit rate", &format!("docker pull {}/", site.gate.addr())]);
    release.open();
    download.finish().delivers(&long);
}

#[test]
fn images_can_be_searched() {
    let site = Site::start().warmed();
    site.gate.repo(MINE).push("v2", &Image::small("mine"));
    let client = site.gate.client();
    assert_mentions(image_list(&wait_for_page(&client, "", &[MINE, "<code>v2", "<code>v1"])), &[APP, MINE]);
    let found = page(&client, "?q=mine");
    assert!(image_list(&found).contains(MINE) && !image_list(&found).contains(APP));
}

#[test]
fn text_from_clients_and_upstreams_stays_text() {
    let site = Site::start();
    let refusal = json!({ "errors": [{ "code": "UNKNOWN", "message": "<b>from upstream</b>" }] });
    site.upstream.answer("", Reply::json(500, &refusal));
    site.app().manifest("v1").is_error(503);
    let client = site.gate.client().host("\"><b>host");
    let page = wait_for_page(&client, "?q=%22%3E%3Cb%3Esearched", &["from upstream", "searched"]);
    assert!(!page.contains("<b>"), "{page}");
    assert_mentions(client.get("/").header("content-security-policy"), &["default-src 'none'"]);
}

#[test]
fn with_logins_the_page_answers_probes_but_shows_nothing_private() {
    for flags in [&[][..], &["--anonymous-pull"]] {
        let site = Site::launched(Image::small("app"), |launch, _| with_users(launch).args(flags));
        let member = site.gate.client().authorized(basic("ci", "letmein"));
        member.repo(APP).pull("v1", &site.image);
        wait_for_page(&member, "?login", &[APP, &site.upstream.host()]);
        for client in [site.gate.client(), site.gate.client().authorized(basic("ci", "wrong"))] {
            let page = page(&client, "?q=team");
            assert!(!page.contains(APP) && !page.contains(&site.upstream.host()) && page.contains("?login"));
            assert!(client.get("/?login").has_status(401).header("www-authenticate").starts_with("Basic"));
        }
    }
}
