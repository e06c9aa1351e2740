//! The status page, as it is sent. `tests/clients` looks at it in a browser.

use serde_json::json;
use testkit::cluster::Addresses;
use testkit::{Blob, Client, FakeRegistry, Image, Index, KIB, MIB, Reply, assert_mentions, basic, wait_for};

use super::files::with_users;
use crate::site::{APP, MINE, NEVER_GIVE_UP, Site, hub, pullgate};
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

#[test]
fn a_repository_shows_each_tag_with_its_digest_platforms_size_signatures_and_name() {
    let site = Site::start().warmed();
    let (mine, index) = (site.gate.repo(MINE), Index::seeded("multi", &["amd64", "arm64"]));
    index.images.iter().for_each(|image| drop(mine.push_by_digest(image)));
    mine.put_manifest("multi", &index.manifest).has_status(201);
    mine.push(&format!("{}.sig", index.manifest.digest.replace(':', "-")), &Image::small("signature"));
    mine.push_by_digest(&Image::referring_to(&index.manifest, "application/spdx+json"));

    let client = site.gate.client();
    wait_for_page(&client, "", &["?repository=dev%2Fmine&#38;kind=pushed", "kind=cached"]);
    let name = format!("{}/{MINE}:multi", site.gate.addr());
    let blobs = index.images.iter().flat_map(|it| it.blobs().chain([&it.manifest])).chain([&index.manifest]);
    let size = format!(">{:.1}\u{a0}KiB", blobs.map(Blob::size).sum::<usize>() as f64 / KIB as f64);
    let pushed = page(&client, "?repository=dev%2Fmine&kind=pushed");
    assert_mentions(
        &pushed,
        &[&name, &index.manifest.digest, "linux/arm64", ">signed<", "1 attached", &size],
    );
    assert!(!pushed.contains(".sig<"));
    let cached = page(&client, "?repository=docker.io/team/app");
    let words = [
        ">docker.io/team/app:v1<",
        &site.image.manifest.digest,
        "linux/amd64",
        "no signature stored",
        " ago",
    ];
    assert_mentions(image_list(&cached), &words);
}

#[test]
fn long_lists_come_in_pages_and_a_search_covers_them_all() {
    let (gate, image) = (pullgate().start(), Image::small("app"));
    gate.repo(MINE).push_blobs(&image);
    (100..220).for_each(|tag| drop(gate.repo(MINE).put_manifest(&format!("v{tag}"), &image.manifest)));
    let look = |query: &str, words: &[&str]| {
        wait_for_page(&gate.client(), &format!("?repository={MINE}{query}"), words)
    };
    assert!(!look("", &["1 to 50 of 120", "v149<", "page=2"]).contains("v150<"));
    for page in ["3", "18446744073709551615"] {
        assert!(!look(&format!("&page={page}"), &["101 to 120 of 120", "v219<"]).contains("Next"));
    }
    assert_eq!(look("&q=MINE:V21", &["v219<"]).matches("<strong>").count(), 10);
}

#[test]
fn the_page_says_what_takes_the_space() {
    let site = Site::start().warmed();
    for seed in ["old", "new"] {
        site.gate.repo(MINE).push("dev", &Image::seeded(seed, &[MIB]));
    }
    let page =
        wait_for_page(&site.gate.client(), "", &["Pushed</td><td class=\"end\">2", "prune --untagged"]);
    let largest = page.split_once(r#"id="largest""#).unwrap().1;
    assert!(largest.find(MINE).unwrap() < largest.find(APP).unwrap());
}

#[test]
fn the_page_shows_which_peers_are_up() {
    let addresses = Addresses::reserve(3);
    let mut nodes = addresses.start(|_| pullgate().registries(yaml::hub_at(&[&FakeRegistry::start()])));
    nodes[2].kill();
    wait_for("a peer to be found down", || {
        hub(&nodes[0], APP).blob(&Blob::seeded(&fastrand::u64(..).to_string(), 1));
        page(&nodes[0].client(), "").split_once(&nodes[2].addr().to_string())?.1[..80]
            .contains("down")
            .then_some(())
    });
    assert_mentions(&page(&nodes[0].client(), ""), &["Peers", &nodes[1].addr().to_string(), "good\">up"]);
}

#[test]
fn the_probe_before_a_push_is_no_failed_pull() {
    let site = Site::start();
    for (tag, image) in ["1", "2"].map(|tag| (tag, Image::small(tag))) {
        site.gate.repo(MINE).head_manifest(tag).has_status(404);
        site.gate.repo(MINE).push(tag, &image);
    }
    let client = site.gate.client();
    assert!(!page(&client, "").contains("failed"));
    site.gate.repo(MINE).head_manifest("3").has_status(404);
    wait_for_page(&client, "", &["failed"]);
}
