//! Pushes that are wrong, cut short or not allowed, and very large ones that are fine.

use testkit::wire::encode_chunk;
use testkit::{Blob, Image, KIB, MIB, media_type, wait_until};

use crate::site::{APP, MINE, Site, in_parallel, pullgate};

#[test]
fn a_wrong_digest_stores_nothing() {
    let gate = pullgate().start();
    let (claimed, sent) = (Blob::seeded("claimed", KIB), Blob::seeded("sent", KIB));
    let (mine, forged) = (gate.repo(MINE), Blob { bytes: sent.bytes.clone(), ..claimed.clone() });
    mine.upload(&forged).has_error(400, "DIGEST_INVALID");
    mine.post_call(&forged).send().has_error(400, "DIGEST_INVALID");
    for blob in [&claimed, &sent] {
        mine.head_blob(blob).has_status(404);
    }
    wait_until("the uploads to go", || gate.files("kept").is_empty());
}

#[test]
fn a_body_that_is_no_manifest_is_refused() {
    let (gate, image) = (pullgate().start(), Image::small("mine"));
    let mine = gate.repo(MINE);
    mine.push_blobs(&image);
    let bad = [
        Blob::new(media_type::OCI_MANIFEST, ""),
        Blob::new(media_type::OCI_MANIFEST, "not json"),
        Blob::new(media_type::OCI_MANIFEST, "{}"),
        Blob::new(media_type::OCI_MANIFEST, "[".repeat(100_000)),
        image.manifest.edited(|json| json["schemaVersion"] = 1.into()),
        image.manifest.edited(|json| json["layers"][0]["digest"] = "sha256:../../format".into()),
        image.manifest.edited(|json| json["layers"][0]["size"] = (-1).into()),
    ];
    for manifest in bad {
        mine.put_manifest("v1", &manifest).has_error(400, "MANIFEST_INVALID");
    }
    mine.manifest("v1").is_error(404);
}

#[test]
fn a_session_is_unknown_once_closed_or_cancelled_and_under_another_repository() {
    let gate = pullgate().start();
    let (mine, blob) = (gate.repo(MINE), Blob::seeded("blob", KIB));
    let [closed, cancelled, open] = [(); 3].map(|()| mine.start_upload());
    mine.closing_call(&closed, &blob).body(blob.bytes.clone()).send().has_status(201);
    gate.client().call("PATCH", &cancelled).body("part").send().has_status(202);
    gate.client().call("DELETE", &cancelled).send().has_status(204);

    let made_up = format!("/v2/{MINE}/blobs/uploads/..");
    for location in [closed, cancelled, open.replace(MINE, "dev/other"), made_up] {
        for method in ["GET", "PATCH", "DELETE"] {
            gate.client().call(method, &location).send().has_error(404, "BLOB_UPLOAD_UNKNOWN");
        }
    }
    gate.get(&open).has_status(204);
}

#[test]
fn an_upload_that_was_cut_goes_on_from_where_its_status_says() {
    let gate = pullgate().start();
    let (mine, blob) = (gate.repo(MINE), Blob::seeded("blob", 4 * MIB));
    let location = mine.start_upload();
    gate.client().call("PATCH", &location).body(blob.bytes.slice(..MIB)).send().has_status(202);
    gate.client()
        .call("PATCH", &location)
        .header("content-length", 3 * MIB)
        .begin()
        .write(&blob.bytes[MIB..2 * MIB]);
    wait_until("the cut request to end", || gate.log().matches("PATCH").count() == 2);

    let status = gate.get(&location).has_status(204);
    let next = status.header("range").strip_prefix("0-").unwrap().parse::<usize>().unwrap() + 1;
    let closing =
        mine.closing_call(&location, &blob).header("content-range", format!("{next}-{}", blob.size() - 1));
    closing.body(blob.bytes.slice(next..)).send().has_status(201);
    mine.pull_blob(&blob);
}

#[test]
fn one_image_pushed_by_many_clients_at_once_arrives_whole() {
    let (gate, image) = (pullgate().start(), Image::small("mine"));
    in_parallel(8, |number| {
        let repo = gate.repo(["dev/a", "dev/b"][number % 2]);
        repo.push("v1", &image);
        repo.pull("v1", &image);
    });
}

#[test]
fn read_only_refuses_pushes_and_deletes_with_advice_and_serves_on() {
    let (mut site, image) = (Site::start(), Image::small("mine"));
    site.gate.repo(MINE).push("v1", &image);
    site.gate.restart_with(|launch| launch.arg("--read-only"));
    let mine = site.gate.repo(MINE);
    let calls = [
        mine.call("POST", "blobs/uploads/"),
        mine.post_call(&image.config),
        mine.put_manifest_call("v2", &image.manifest),
        mine.manifest_call("DELETE", "v1"),
        mine.blob_call("DELETE", &image.config),
    ];
    for call in calls {
        call.send().is_error(405).mentions(&["--read-only"]);
    }
    mine.pull("v1", &image);
    site.pull();
}

#[test]
fn nothing_is_ever_written_to_an_upstream() {
    let site = Site::start().warmed();
    assert!(site.app().delete_manifest("v1").status >= 400);
    assert!(site.gate.repo(APP).blob_call("DELETE", site.layer()).send().status >= 400);
    site.app().put_manifest("v1", &Image::of_layers("other", Vec::new()).manifest);
    site.pull();
    assert!(
        site.upstream.requests("").iter().all(|request| ["GET", "HEAD"].contains(&request.method.as_str()))
    );
}

#[test]
fn a_streamed_upload_of_256_mebibytes_takes_no_more_memory_than_a_small_one() {
    let gate = pullgate().start();
    let (mine, blob) = (gate.repo(MINE), Blob::seeded("large", 256 * MIB));
    mine.upload(&Blob::seeded("warm-up", 8 * MIB)).has_status(201);
    let before = gate.peak_memory();

    let mut patch =
        gate.client().call("PATCH", &mine.start_upload()).header("transfer-encoding", "chunked").begin();
    blob.bytes.chunks(MIB).chain([&[][..]]).for_each(|chunk| patch.write(encode_chunk(chunk)));
    let accepted = patch.response().has_status(202).has_header("range", format!("0-{}", blob.size() - 1));
    mine.closing_call(accepted.header("location"), &blob).send().has_status(201);
    let growth = gate.peak_memory().saturating_sub(before);
    assert!(growth < 32 * MIB, "grew by {growth} bytes");
}

#[test]
fn sha512_names_work_for_uploads_and_manifests() {
    let gate = pullgate().start();
    let (mine, layer) = (gate.repo(MINE), Blob::seeded("sha512", 3120).by_sha512());
    let patched = gate.client().call("PATCH", &mine.start_upload()).body(layer.bytes.clone()).send();
    let patched = patched.has_status(202).has_header("range", "0-3119");
    let closed = mine.closing_call(patched.header("location"), &layer).send();
    closed.has_status(201).has_header("docker-content-digest", &layer.digest);

    let mut image = Image::of_layers("sha512", vec![layer]);
    image.manifest = image.manifest.by_sha512();
    mine.push_by_digest(&image).has_header("docker-content-digest", &image.manifest.digest);
    mine.pull(&image.manifest.digest, &image);
}
