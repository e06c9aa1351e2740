//! Which registry and repository a request means.

use testkit::{Blob, FakeRegistry, Image, Pullgate, Reply};

use crate::site::{APP, Site, hub, pullgate, registry_with};
use crate::yaml;

/// Three registries that each have their own `team/app:v1`.
struct Registries {
    gate: Pullgate,
    hub: Image,
    a: Image,
    b: Image,
    upstreams: [FakeRegistry; 3],
}

fn three_registries() -> Registries {
    let [hub, a, b] = ["hub", "a", "b"].map(Image::small);
    let upstreams = [&hub, &a, &b].map(registry_with);
    let file = yaml::hub_at(&[&upstreams[0]])
        + &yaml::another_mirror("a.test", &[upstreams[1].url("")])
        + &yaml::another_mirror("b.test:5000", &[upstreams[2].url("")]);
    Registries { gate: pullgate().registries(file).start(), hub, a, b, upstreams }
}

#[test]
fn the_ns_parameter_picks_the_registry_and_tags_do_not_mix() {
    let Registries { gate, a, b, upstreams, .. } = &three_registries();
    for _ in ["cold", "with the upstreams gone"] {
        gate.repo(APP).ns("a.test").pull("v1", a);
        gate.repo(APP).ns("b.test:5000").pull("v1", b);
        upstreams.iter().for_each(FakeRegistry::stop);
    }
}

#[test]
fn a_host_in_the_path_picks_the_registry() {
    let Registries { gate, hub, a, b, .. } = &three_registries();
    gate.repo("a.test/team/app").pull("v1", a);
    gate.repo("b.test:5000/team/app").pull("v1", b);
    gate.repo("docker.io/team/app").pull("v1", hub);
}

#[test]
fn a_host_header_that_is_a_mirrored_registry_picks_it() {
    let Registries { gate, a, b, .. } = &three_registries();
    gate.client().host("a.test").repo(APP).pull("v1", a);
    gate.client().host("b.test:5000").repo(APP).pull("v1", b);
}

#[test]
fn any_other_name_means_docker_hub() {
    let Registries { gate, hub, .. } = &three_registries();
    gate.repo(APP).pull("v1", hub);
    gate.client().host("elsewhere.test").repo(APP).pull("v1", hub);
}

#[test]
fn ns_and_a_host_in_the_path_both_outrank_the_host_header() {
    let Registries { gate, b, upstreams, .. } = &three_registries();
    gate.client().host("a.test").repo(APP).ns("b.test:5000").pull("v1", b);
    gate.client().host("a.test").repo("b.test:5000/team/app").pull("v1", b);
    assert_eq!(upstreams[1].connections(), 0);
}

#[test]
fn ns_outranks_a_first_segment_that_looks_like_a_host() {
    let Registries { gate, b, upstreams, .. } = &three_registries();
    upstreams[2].add_image("a.test/team/app", "v1", b);
    gate.repo("a.test/team/app").ns("b.test:5000").pull("v1", b);
}

#[test]
fn every_spelling_of_docker_hub_shares_one_cache_entry() {
    let site = Site::start().warmed();
    site.upstream.stop();
    for spelling in ["docker.io", "index.docker.io", "registry-1.docker.io"] {
        site.gate.repo(APP).ns(spelling).pull("v1", &site.image);
        site.gate.repo(&format!("{spelling}/{APP}")).pull("v1", &site.image);
    }
}

#[test]
fn one_part_names_get_library_on_docker_hub_only() {
    let Registries { gate, hub: alpine, a: pause, upstreams, .. } = &three_registries();
    upstreams[0].add_image("library/alpine", "3", alpine);
    upstreams[0].answer("/v2/alpine/", Reply::challenge(r#"Bearer error="insufficient_scope""#));
    upstreams[1].add_image("pause", "3", pause);

    for name in ["alpine", "library/alpine", "docker.io/alpine"] {
        gate.repo(name).pull("3", alpine);
    }
    hub(gate, "alpine").pull("3", alpine);
    assert_eq!(upstreams[0].count("/v2/alpine/"), 0);
    assert_eq!(upstreams[0].count("GET /manifests/"), 1);
    gate.repo("pause").ns("a.test").pull("3", pause);
    gate.repo("a.test/pause").pull("3", pause);
}

#[test]
fn a_mirror_endpoint_is_told_the_registry_so_that_pullgates_chain() {
    let Registries { gate: inner, a, upstreams, .. } = &three_registries();
    let outer = pullgate().registries(yaml::mirror("*", &[format!("http://{}", inner.addr())])).start();
    outer.repo(APP).ns("a.test").pull("v1", a);
    assert_eq!(upstreams[1].count("ns=a.test"), upstreams[1].count("/v2/team/app/"));
}

#[test]
fn an_endpoint_that_refuses_ns_is_asked_again_without_and_remembered() {
    let Registries { gate, a, b, upstreams, .. } = &three_registries();
    for (registry, image, upstream) in [("a.test", a, &upstreams[1]), ("b.test:5000", b, &upstreams[2])] {
        upstream.answer("?", Reply::with_content(400, "text/plain", "unknown parameter"));
        gate.repo(APP).ns(registry).pull("v1", image);
        assert_eq!(upstream.count("?"), 1);
    }
}

#[test]
fn an_unlisted_registry_is_refused_by_name_without_the_default_endpoint() {
    let site = Site::start();
    let by_ns = site.gate.repo(APP).ns("unlisted.test");
    for repo in [by_ns, site.gate.repo("unlisted.test/team/app")] {
        repo.manifest("v1").has_error(403, "DENIED").mentions(&["unlisted.test"]);
    }
    assert_eq!(site.upstream.connections(), 0);
}

#[test]
fn repositories_may_be_named_like_routes() {
    let site = Site::start();
    for name in ["team/blobs", "blobs/uploads", "team/manifests/v1", "tags/list", "v2/referrers"] {
        site.upstream.add_image(name, "list", &site.image);
        hub(&site.gate, name).pull("list", &site.image);
    }
}

#[test]
fn a_digest_is_served_only_under_a_repository_that_has_it() {
    let site = Site::start().warmed();
    site.upstream.add_blob("public/other", &Blob::seeded("other", 10));
    for other in [hub(&site.gate, "public/other"), site.gate.repo("public/other")] {
        other.blob(site.layer()).is_error(404);
        other.head_blob(site.layer()).has_status(404);
        other.manifest(&site.image.manifest.digest).is_error(404);
    }
    site.upstream.stop();
    hub(&site.gate, "public/other").blob(site.layer()).is_error(503);
}

#[test]
fn a_running_download_is_not_shared_with_a_repository_that_lacks_the_blob() {
    let site = Site::with_layer(testkit::MIB, &[]);
    let rest = site.upstream.hold(site.layer(), 512 * testkit::KIB);
    let download = site.app().blob_call("GET", site.layer()).open();
    let mut stranger = hub(&site.gate, "public/other").blob_call("GET", site.layer()).begin();
    crate::site::let_background_work_run();
    rest.open();
    stranger.response().is_error(404);
    download.finish().delivers(site.layer());
}

#[test]
fn a_manifest_that_names_a_digest_gives_no_access_to_it() {
    let site = Site::start().warmed();
    let claim = Image::of_layers("claim", vec![site.layer().clone()]);
    site.upstream.add_manifest("public/other", "v1", &claim.manifest);
    let other = hub(&site.gate, "public/other");
    other.pull_manifest("v1", &claim.manifest);
    other.blob(site.layer()).is_error(404);
}

#[test]
fn another_registry_gets_no_cached_bytes_by_merely_claiming_them() {
    let Registries { gate, a, upstreams, .. } = &three_registries();
    let layer = &a.layers[0];
    gate.repo(APP).ns("a.test").pull_blob(layer);
    upstreams[2].add_blob(APP, layer);
    upstreams[2].on(layer, |_, reply| reply.corrupt());
    assert!(!gate.repo(APP).ns("b.test:5000").blob(layer).is_clean_success());
}

#[test]
fn a_blob_that_the_same_endpoint_confirms_in_a_second_repository_is_not_downloaded_again() {
    let site = Site::start().warmed();
    site.upstream.add_blob("team/other", site.layer());
    hub(&site.gate, "team/other").pull_blob(site.layer());
    assert_eq!(site.upstream.count(site.layer()), 0);
    assert_eq!(site.upstream.count("HEAD /v2/team/other/blobs/"), 1);
}

#[test]
fn malformed_names_and_digests_reach_neither_the_upstream_nor_the_disk() {
    let site = Site::start();
    let files = site.gate.files("");
    let hex = "a".repeat(64);
    let names = [
        "Team/app",
        "team//app",
        "team/../app",
        "team/%2e%2e/app",
        "team/app%00",
        "-team",
        "a%20b",
        "caf%C3%A9",
    ];
    let digests = [
        "sha256:abc".into(),
        format!("sha256:{hex}0"),
        format!("sha256:{}", hex.to_uppercase()),
        format!("sha256:{}", "g".repeat(64)),
        format!("sha512:{hex}"),
        format!("md5:{}", &hex[..32]),
        "sha256:..".into(),
    ];
    for name in names {
        let repo = site.gate.repo(name);
        repo.manifest("v1").has_error(400, "NAME_INVALID");
        repo.call("POST", "blobs/uploads/").send().has_error(400, "NAME_INVALID");
    }
    for digest in &digests {
        for kind in ["blobs", "manifests", "referrers"] {
            site.app().get(&format!("{kind}/{digest}")).has_error(400, "DIGEST_INVALID");
        }
    }
    site.app().get("blobs/sha256:..%2f..%2fformat").is_error(404);
    for ns in ["a.test/path", "user@a.test", "a.test:port", "a.test:99999", "..", "a test", "[::1"] {
        site.gate.repo(APP).ns(ns).manifest("v1").is_error(400);
    }
    assert_eq!(site.upstream.connections(), 0);
    assert_eq!(site.gate.files(""), files);
}

#[test]
fn unknown_routes_and_methods_get_errors_that_clients_can_parse() {
    let site = Site::start();
    for path in ["/v2/team/app", "/v2/team/app/unknown/x", "/v1/_ping", "/favicon.ico"] {
        site.gate.get(path).is_error(404);
    }
    site.app().manifest_call("POST", "v1").send().has_error(405, "UNSUPPORTED");
    site.app().manifest("missing").has_error(404, "MANIFEST_UNKNOWN");
    site.app().blob(&Blob::seeded("missing", 1)).has_error(404, "BLOB_UNKNOWN");
}

#[test]
fn a_registry_named_both_in_the_path_and_in_ns_is_named_once() {
    let Registries { gate, hub, a, b, .. } = &three_registries();
    gate.repo("a.test/team/app").ns("a.test").pull("v1", a);
    gate.repo("b.test:5000/team/app").ns("b.test:5000").pull("v1", b);
    gate.repo("index.docker.io/team/app").ns("docker.io").pull("v1", hub);
}

#[test]
fn a_request_after_a_reload_does_not_join_a_fetch_under_the_old_rewrite() {
    let site = Site::with_flags(crate::site::NEVER_GIVE_UP);
    let new = Image::small("new");
    site.upstream.add_image("new/app", "v1", &new);
    site.upstream.add_image("new/app", "v2", &new);
    let paths = [
        "manifests/v1",
        "tags/list",
        &format!("manifests/{}", new.manifest.digest),
        &format!("blobs/{}", new.layers[0].digest),
    ];
    let old_answers = site.upstream.hold_headers("/team/");
    let _early = paths.map(|path| site.app().call("GET", path).begin());
    testkit::wait_until("the early requests", || site.upstream.count("/team/") == paths.len());

    site.gate.launch().write(
        "registries.yaml",
        yaml::hub_at(&[&site.upstream]) + &yaml::rewrite(&[("^team/(.*)", "new/$1")]),
    );
    site.gate.wait_for_log(&["reloaded"]);
    site.app().pull_manifest(&new.manifest.digest, &new.manifest);
    site.app().pull_manifest("v1", &new.manifest);
    assert_eq!(site.app().get("tags/list").json()["tags"], serde_json::json!(["v1", "v2"]));
    // A blob has one download at a time, so this waits for the old one to fail.
    let mut layer = site.app().blob_call("GET", &new.layers[0]).begin();
    crate::site::let_background_work_run();
    old_answers.open();
    layer.response().delivers(&new.layers[0]);
}

#[test]
fn the_head_of_a_cold_blob_agrees_with_its_get_under_a_name_without_a_registry() {
    let mut site = Site::start();
    let app = site.gate.repo(APP);
    // On a busy machine the first answer can take longer than a HEAD waits.
    testkit::wait_until("the HEAD to succeed", || app.head_blob(site.layer()).status == 200);
    app.head_blob(&Blob::seeded("missing", 1)).has_status(404);
    assert_eq!(site.upstream.count("GET /blobs/"), 0);

    // A push that relies on that answer gets the layer.
    let image = Image::of_layers("derived", vec![site.layer().clone()]);
    app.upload(&image.config).has_status(201);
    app.put_manifest("derived", &image.manifest).has_status(201);
    site.upstream.stop();
    site.gate.restart();
    site.gate.repo(APP).pull("derived", &image);
}

#[test]
fn a_push_to_a_name_that_looks_like_a_registry_s_works_or_is_told_about_local() {
    let (site, image) = (Site::start(), Image::small("mine"));
    let mine = site.gate.repo("my.team/app");
    let mut probe = site.gate.client().connect().unwrap();
    probe.write("HEAD /v2/my.team/app/manifests/v1 HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n");
    let reply = String::from_utf8(probe.wait_for_close()).unwrap();
    testkit::assert_mentions(reply.lines().next().unwrap(), &["403", "--local my.team"]);
    site.gate.wait_for_log(&["status=403", "--local my.team"]);

    mine.head_blob(&image.config).has_status(404);
    mine.push("v1", &image);
    mine.pull("v1", &image);
}

#[test]
fn through_a_chain_the_error_names_the_image_that_was_pushed_to_the_outer_pullgate() {
    let (site, image) = (Site::start(), Image::small("mine"));
    site.gate.repo("dev/mine").push("v1", &image);
    let outer = site.gate.addr().to_string();
    let inner = pullgate().registries(yaml::mirror("*", &[format!("http://{outer}")])).start();
    let client = inner.client().host("inner.test");
    let working_name = format!("{outer}/dev/mine");
    client.repo("dev/mine").manifest("v1").is_error(404).mentions(&[&working_name]);
    client.repo(&working_name).pull("v1", &image);
}

#[test]
fn the_heads_of_a_push_stop_asking_an_upstream_that_denies_the_name_is_silent_or_is_down() {
    for failure in [Reply::error(401, "UNAUTHORIZED"), Reply::silence(), Reply::status(503)] {
        let site = Site::with_flags(crate::site::NEVER_GIVE_UP);
        site.upstream.answer("", failure);
        let mut layers = (0..).map(|number| Blob::seeded(&format!("layer {number}"), 1));
        testkit::wait_until("a HEAD that is not sent on", || {
            let layer = layers.next().unwrap();
            site.gate.repo("dev/mine").head_blob(&layer).has_status(404);
            site.upstream.count(layer.digest.as_str()) == 0
        });
        assert!(site.upstream.count("HEAD /blobs/") > 0);
    }
}
