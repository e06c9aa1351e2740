//! Manifests arrive as the exact bytes, whatever the upstream and the client get wrong about types.

use serde_json::json;
use testkit::media_type::{DOCKER_LIST, DOCKER_MANIFEST, OCI_INDEX, OCI_MANIFEST};
use testkit::{Blob, FakeRegistry, Image, Index, KIB, Reply, sha256};

use crate::site::{APP, MINE, NEVER_GIVE_UP, Site, let_background_work_run};

#[test]
fn a_manifest_keeps_its_exact_bytes_and_type_even_across_a_restart() {
    let image = Image::small("exact");
    let text = format!(
        "{{\n   \"schemaVersion\": 2,\n   \"mediaType\": \"{DOCKER_MANIFEST}\",\n   \"unknown\": 1.50,\n   \
         \"config\": {},\n   \"layers\": []\n}}\n",
        image.config.descriptor(),
    );
    let manifest = Blob::new(DOCKER_MANIFEST, text);
    for first_reference in ["v1", &manifest.digest] {
        let mut site = Site::serving(Image { manifest: manifest.clone(), ..image.clone() }, &[]);
        site.app().pull_manifest(first_reference, &manifest);
        site.pull_tag();
        site.gate.stop();
        site.upstream.stop();
        site.gate.restart();
        site.pull_tag();
        site.app().pull_manifest(&manifest.digest, &manifest);
    }
}

#[test]
fn the_digest_header_is_supplied_when_the_upstream_leaves_it_out() {
    for without_header in ["GET", ""] {
        let site = Site::start();
        site.upstream.on(without_header, |_, reply| reply.without("docker-content-digest"));
        site.app().head_manifest("v1").describes(&site.image.manifest);
        site.pull();
        let moved = Image::small("moved");
        site.upstream.add_image(APP, "v1", &moved);
        site.app().head_manifest("v1").describes(&moved.manifest);
        site.app().pull("v1", &moved);
    }
}

#[test]
fn a_useless_answer_to_a_manifest_head_is_followed_by_a_get() {
    let artifactory =
        Reply::with_content(200, "application/octet-stream", "").header("etag", "ab".repeat(20));
    for head in [artifactory, Reply::status(404), Reply::status(405), Reply::status(403), Reply::status(501)]
    {
        let site = Site::start();
        site.upstream.answer("HEAD /manifests/", head);
        site.app().head_manifest("v1").describes(&site.image.manifest);
        let moved = Image::small("moved");
        site.upstream.add_image(APP, "v1", &moved);
        site.app().pull_manifest("v1", &moved.manifest);
    }
}

#[test]
fn a_generic_content_type_is_replaced_by_what_the_manifest_says_or_implies() {
    let site = Site::start();
    let index = Index::seeded("generic", &["amd64"]).manifest;
    let untyped =
        |manifest: &Blob| manifest.edited(|json| drop(json.as_object_mut().unwrap().remove("mediaType")));
    let docker = site.image.manifest.edited(|json| json["mediaType"] = DOCKER_MANIFEST.into());
    let cases = [
        (docker, "application/json", DOCKER_MANIFEST),
        (index.clone(), "application/octet-stream", OCI_INDEX),
        (untyped(&site.image.manifest), "application/json", OCI_MANIFEST),
        (untyped(&index), "text/plain; charset=utf-8", OCI_INDEX),
        (site.image.manifest.clone(), &format!("{OCI_MANIFEST}; charset=utf-8"), OCI_MANIFEST),
    ];
    for (number, (manifest, sent_as, real_type)) in cases.into_iter().enumerate() {
        let tag = format!("t{number}");
        site.upstream.add_manifest(APP, &tag, &Blob::new(sent_as, manifest.bytes.clone()));
        site.app().manifest(&tag).delivers(&manifest).has_header("content-type", real_type);
        site.app().head_manifest(&tag).has_header("content-type", real_type);
    }
}

#[test]
fn a_manifest_sent_in_chunks_gets_its_length() {
    let site = Site::start();
    site.upstream.on("/manifests/", |_, reply| reply.chunked());
    site.app().head_manifest("v1").describes(&site.image.manifest);
    site.pull_tag().describes(&site.image.manifest);
}

#[test]
fn a_held_tag_is_found_however_the_accept_header_is_written() {
    let site = Site::start().warmed();
    site.upstream.stop();
    let weighted = format!("{OCI_INDEX} ; q=1,{OCI_MANIFEST};q=0.5");
    let accepts: [&[&str]; 4] =
        [&[OCI_INDEX, OCI_MANIFEST, DOCKER_LIST, DOCKER_MANIFEST], &[&weighted], &["*/*"], &[]];
    for lines in accepts {
        let call = lines
            .iter()
            .fold(site.app().call("GET", "manifests/v1"), |call, line| call.header("accept", line));
        call.send().delivers(&site.image.manifest);
    }
}

#[test]
fn the_upstream_is_offered_every_manifest_type_whatever_the_client_accepts() {
    let site = Site::start();
    let _tokens = site.token_service();
    let index = Index::seeded("ghcr", &["amd64"]);
    site.upstream.add_index(APP, "multi", &index);
    site.upstream.on("/manifests/", |request, reply| match request.header("accept") {
        Some(accept) if accept.contains(OCI_INDEX) => reply,
        _ => Reply::error(404, "MANIFEST_UNKNOWN"),
    });
    site.app().get("manifests/multi").delivers(&index.manifest);
    site.app().pull_manifest("multi", &index.manifest);

    assert_eq!(site.upstream.count("HEAD /manifests/"), 1);
    for request in site.upstream.requests("/manifests/") {
        testkit::assert_mentions(
            request.header("accept").unwrap(),
            &[OCI_INDEX, OCI_MANIFEST, DOCKER_LIST, DOCKER_MANIFEST],
        );
    }
}

#[test]
fn a_client_that_accepts_no_lists_does_not_turn_a_tag_into_one_platform() {
    let site = Site::start();
    let index = Index::seeded("flatten", &["amd64", "arm64"]);
    let list =
        Blob::new(DOCKER_LIST, index.manifest.edited(|json| json["mediaType"] = DOCKER_LIST.into()).bytes);
    site.upstream.add_manifest(APP, "multi", &list);
    let amd64 = index.images[0].manifest.clone();
    site.upstream.on("/manifests/multi", move |request, reply| match request.header("accept") {
        Some(accept) if accept.contains(DOCKER_LIST) => reply,
        _ => Reply::with_content(200, DOCKER_MANIFEST, amd64.bytes.clone()),
    });
    site.app().call("GET", "manifests/multi").header("accept", DOCKER_MANIFEST).send();
    site.upstream.stop();
    site.app().pull_manifest("multi", &list);
}

#[test]
fn only_the_platform_asked_for_is_fetched() {
    let site = Site::with_flags(NEVER_GIVE_UP);
    let index = Index::seeded("seven", &["amd64", "arm64", "arm", "386", "ppc64le", "s390x", "riscv64"]);
    site.upstream.add_index(APP, "multi", &index);
    let (amd64, others) = index.images.split_first().unwrap();
    for other in others {
        site.upstream.answer(&other.manifest, Reply::silence());
    }
    let pull = || {
        site.app().pull_manifest("multi", &index.manifest);
        site.app().pull(&amd64.manifest.digest, amd64);
        let_background_work_run();
    };
    pull();
    assert_eq!(site.upstream.count("GET /manifests/"), 2);
    assert_eq!(site.upstream.count("/blobs/"), amd64.blobs().count());
    site.upstream.forget_requests();
    pull();
    assert_eq!((site.upstream.count("HEAD"), site.upstream.count("GET")), (1, 0));
}

#[test]
fn schema_1_is_refused_by_name_and_not_retried() {
    let site = Site::start();
    let payload = json!({ "schemaVersion": 1, "name": APP, "tag": "old", "fsLayers": [], "history": [] });
    let signed = Blob::json("application/vnd.docker.distribution.manifest.v1+prettyjws", &payload)
        .edited(|json| json["signatures"] = json!([{ "signature": "c2ln", "protected": "e30" }]));
    site.upstream.add_manifest(
        APP,
        "old",
        &Blob { digest: sha256(payload.to_string().as_bytes()), ..signed },
    );
    let refusal = site.app().manifest("old").mentions(&["schema 1"]);
    assert!(
        refusal.status >= 400 && !String::from_utf8_lossy(&refusal.body).contains("mismatch"),
        "{refusal:?}"
    );
    assert_eq!(site.upstream.count("GET /manifests/"), 1);
    site.pull();
}

#[test]
fn a_helm_chart_pulls_and_a_plus_in_its_tag_gets_a_hint() {
    let site = Site::start();
    let config =
        Blob::json("application/vnd.cncf.helm.config.v1+json", &json!({ "version": "100.2.0+up40.1.2" }));
    let chart =
        Image::new(config, vec![Blob::new("application/vnd.cncf.helm.chart.content.v1.tar+gzip", "chart")]);
    site.upstream.add_image(APP, "100.2.0_up40.1.2", &chart);
    site.app().pull("100.2.0_up40.1.2", &chart);
    site.app().get("tags/list").has_status(200).mentions(&["100.2.0_up40.1.2"]);

    site.upstream.forget_requests();
    for tag in ["100.2.0+up40.1.2", "100.2.0%2Bup40.1.2"] {
        site.app().manifest(tag).is_error(404).mentions(&["Helm", "'_'"]);
    }
    assert_eq!(site.upstream.count(""), 0);
}

#[test]
fn artifacts_with_an_empty_config_or_an_empty_layer_pull() {
    let empty_config = Blob::new("application/vnd.oci.empty.v1+json", "{}");
    let layers = vec![Blob::new("application/vnd.ocm.software.component-descriptor.v2+yaml+tar", "")];
    let artifact =
        Image::new(empty_config, layers).edited(|json| json["artifactType"] = "application/x.test".into());
    Site::serving(artifact, &[]).warmed().pull();
}

#[test]
fn foreign_layers_are_neither_fetched_nor_required() {
    let site = Site::start();
    let elsewhere = FakeRegistry::start();
    let types = [
        "application/vnd.docker.image.rootfs.foreign.diff.tar.gzip",
        "application/vnd.oci.image.layer.nondistributable.v1.tar+gzip",
    ];
    for media_type in types {
        let foreign = Blob::new(media_type, format!("{media_type} kept elsewhere"));
        let image = Image::small(media_type).edited(|json| {
            let mut descriptor = foreign.descriptor();
            descriptor["urls"] = json!([elsewhere.url("/layer")]);
            json["layers"].as_array_mut().unwrap().insert(1, descriptor);
        });
        site.upstream.add_image(APP, "windows", &image);
        site.app().pull("windows", &image);
        site.gate.repo(MINE).push("windows", &image);
        assert_eq!(site.upstream.count(&foreign), 0);
        site.app().blob(&foreign).has_error(404, "BLOB_UNKNOWN");
    }
    assert_eq!(elsewhere.connections(), 0);
}

#[test]
fn content_named_by_sha512_is_verified_and_cached() {
    let layer = Blob::seeded("sha512", 64 * KIB).by_sha512();
    let mut image = Image::of_layers("sha512", vec![layer.clone()]);
    image.manifest = image.manifest.by_sha512();
    let mut site = Site::serving(image.clone(), &[]);
    site.upstream.on("", |_, reply| {
        let digest = sha256(&reply.body);
        reply.header("docker-content-digest", digest)
    });

    let damaged = Blob::seeded("damaged", 64 * KIB).by_sha512();
    site.upstream.add_blob(APP, &damaged);
    site.upstream.on(&damaged, |_, reply| reply.corrupt());
    site.app().pull(&image.manifest.digest, &image);
    assert!(!site.app().blob(&damaged).is_clean_success());

    site.gate.stop();
    site.upstream.stop();
    site.gate.restart();
    site.app().pull(&image.manifest.digest, &image);
}
