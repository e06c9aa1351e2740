//! Wrong bytes never reach a client as a success, and never replace good content.

use testkit::media_type::OCI_LAYER;
use testkit::{Blob, Image, KIB, MIB, Reply};

use super::endpoints::behind;
use crate::site::{APP, Site, gzip, login_page, registry_with};

fn gzipped(reply: Reply) -> Reply {
    let body = gzip(&reply.body);
    reply.body(body).header("content-encoding", "gzip")
}

#[test]
fn a_wrong_blob_is_aborted_and_not_stored_and_the_retry_succeeds() {
    let faults: [fn(Reply) -> Reply; 6] = [
        Reply::corrupt,
        |reply| reply.corrupt().chunked(),
        |reply| reply.clone().body(reply.body.slice(1..)),
        |reply| reply.clone().body([&reply.body[..], b"more"].concat()),
        |reply| reply.body(""),
        |_| login_page(),
    ];
    for size in [100, 2 * MIB] {
        for fault in faults {
            let site = Site::with_layer(size, &[]);
            site.upstream.on(site.layer(), move |_, reply| fault(reply));
            assert!(!site.app().blob(site.layer()).is_clean_success());
            assert!(!site.gate.cached_file(site.layer()).exists());
            site.upstream.behave();
            site.pull_layer();
        }
    }
}

#[test]
fn no_reader_of_a_wrong_blob_completes_not_even_of_a_range_or_over_http2() {
    let site = Site::with_layer(4 * MIB, &[]);
    site.upstream.on(site.layer(), |_, reply| reply.corrupt());
    let rest = site.upstream.hold(site.layer(), 3 * MIB);
    let call = site.app().blob_call("GET", site.layer());
    let readers =
        [call.open().read_to(MIB), call.open(), call.clone().header("range", "bytes=2097000-2098000").open()];
    crate::site::let_background_work_run();
    rest.open();
    for reader in readers {
        assert!(!reader.finish().whole);
    }
    site.gate.wait_for_log(&[&site.upstream.host(), &site.layer().digest, "WARN"]);

    let secure = site.gate.client().tls("localhost", &site.gate.get("/ca.crt").body);
    assert!(!secure.repo(APP).blob_call("GET", site.layer()).send_http2().is_clean_success());
}

#[test]
fn after_wrong_bytes_from_one_endpoint_the_next_supplies_the_blob() {
    let image = Image::seeded("app", &[2 * MIB]);
    let first = registry_with(&image);
    first.on("/blobs/", |_, reply| reply.corrupt());
    let site = behind(&first, image, &[]);
    let first_try = site.app().blob(site.layer());
    assert!(!first_try.is_clean_success() || first_try.body == site.layer().bytes);
    site.gate.wait_until_cached(site.layer());
    site.pull_layer();
}

#[test]
fn a_reply_that_is_no_manifest_is_an_error_that_names_the_endpoint() {
    let faults: [fn(Reply) -> Reply; 5] = [
        |_| login_page(),
        |reply| reply.body("").without("docker-content-digest"),
        |reply| reply.body(r#"{"status":"ok"}"#).without("docker-content-digest"),
        |reply| reply.clone().body(reply.body.slice(..100)),
        Reply::corrupt,
    ];
    for fault in faults {
        let site = Site::start();
        site.upstream.on("/manifests/", move |_, reply| fault(reply));
        for reference in ["v1", &site.image.manifest.digest] {
            site.app().manifest(reference).is_error(502).mentions(&[&site.upstream.host()]);
        }
        site.upstream.behave();
        site.pull();
    }
}

#[test]
fn another_manifest_is_not_accepted_for_a_digest() {
    let site = Site::start();
    let wanted = Image::small("wanted").manifest;
    site.upstream.add_manifest(APP, &wanted.digest, &site.image.manifest);
    site.app().manifest(&wanted.digest).is_error(502);
}

#[test]
fn a_tag_that_moves_to_rubbish_keeps_its_last_good_manifest() {
    let mut site = Site::start().warmed();
    site.upstream.add_manifest(APP, "v1", &Blob::new("text/html", "<html>Sign in</html>"));
    site.pull_tag().has_cache_status("hit; detail=stale");
    site.upstream.stop();
    site.gate.restart();
    site.pull();
}

#[test]
fn compression_is_never_offered_to_the_upstream() {
    let site = Site::start();
    site.upstream.on("", |request, reply| {
        if request.header("accept-encoding") == Some("identity") { reply } else { gzipped(reply) }
    });
    site.app()
        .blob_call("GET", &site.image.config)
        .header("accept-encoding", "zstd, gzip")
        .send()
        .delivers(&site.image.config);
    site.pull();
    assert!(
        site.upstream
            .requests("")
            .iter()
            .all(|request| request.header("accept-encoding") == Some("identity"))
    );
}

#[test]
fn content_that_the_upstream_compresses_unasked_is_decoded() {
    let already_compressed = Blob::new(OCI_LAYER, gzip(&testkit::seeded_bytes("tar", 300 * KIB)));
    for manifest_first in [true, false] {
        let site = Site::serving(
            Image::of_layers("app", vec![Blob::seeded("plain", MIB), already_compressed.clone()]),
            &[],
        );
        site.upstream.on("", |_, reply| gzipped(reply));
        if manifest_first {
            site.pull_tag();
        }
        for blob in site.image.blobs() {
            assert_eq!(site.app().pull_blob(blob).headers.get("content-encoding"), None);
        }
    }
}

#[test]
fn a_compressed_layer_that_is_merely_labelled_as_encoded_is_left_as_it_is() {
    let layer = Blob::new(OCI_LAYER, gzip(&testkit::seeded_bytes("tar", 300 * KIB)));
    for label in ["gzip", "x-gzip"] {
        let site = Site::serving(Image::of_layers("app", vec![layer.clone()]), &[]);
        site.upstream.on(&layer, move |_, reply| reply.header("content-encoding", label));
        assert_eq!(site.pull_layer().headers.get("content-encoding"), None);
    }
}

#[test]
fn a_blob_head_does_not_report_the_compressed_length() {
    let site = Site::start();
    site.upstream.on("", |_, reply| gzipped(reply));
    site.app().head_blob(site.layer()).describes(site.layer());
}
