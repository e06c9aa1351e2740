//! "Push".

use std::ops::Range;

use serde_json::json;
use testkit::{Blob, Call, Image, Index, KIB, Pullgate, Repo, Response, media_type};

use crate::site::{MINE, pullgate};

struct Pusher {
    gate: Pullgate,
    mine: Repo,
    blob: Blob,
}

impl Pusher {
    fn start() -> Self {
        let gate = pullgate().start();
        Self { mine: gate.repo(MINE), gate, blob: Blob::seeded("blob", 300) }
    }

    fn with_chunk(&self, call: Call, range: Range<usize>) -> Response {
        let call = call.header("content-type", "application/octet-stream");
        call.header("content-range", format!("{}-{}", range.start, range.end - 1))
            .body(self.blob.bytes.slice(range))
            .send()
    }

    fn patch(&self, location: &str, range: Range<usize>) -> Response {
        self.with_chunk(self.gate.client().call("PATCH", location), range)
    }

    /// Opens a session, uploads the first `size` bytes, and returns the location to go on with.
    fn upload_first(&self, size: usize) -> String {
        self.patch(&self.mine.start_upload(), 0..size).has_status(202).header("location").into()
    }

    #[track_caller]
    fn assert_created(&self, response: Response, content: &Blob) {
        let response = response.has_status(201).has_header("docker-content-digest", &content.digest);
        self.gate.get(response.header("location")).delivers(content);
    }
}

#[test]
fn a_post_gives_202_and_a_location_with_a_uuid_of_its_own() {
    let pusher = Pusher::start();
    let [first, second] = [(); 2].map(|()| pusher.mine.start_upload());
    uuid::Uuid::parse_str(first.split('?').next().unwrap().rsplit('/').next().unwrap()).unwrap();
    assert_ne!(first, second);
}

#[test]
fn post_then_put_gives_201_and_a_pullable_location() {
    let pusher = Pusher::start();
    for blob in [&pusher.blob, &Blob::seeded("empty", 0)] {
        pusher.assert_created(pusher.mine.upload(blob), blob);
    }
}

#[test]
fn a_single_post_gives_201_and_a_pullable_location() {
    let pusher = Pusher::start();
    pusher.assert_created(pusher.mine.post_call(&pusher.blob).send(), &pusher.blob);
}

#[test]
fn a_single_post_must_match_its_length_and_digest() {
    let Pusher { mine, blob, .. } = &Pusher::start();
    mine.post_call(&Blob { bytes: blob.bytes.slice(1..), ..blob.clone() })
        .send()
        .has_error(400, "DIGEST_INVALID");
    let promises_more =
        mine.call("POST", &format!("blobs/uploads/?digest={}", blob.digest)).header("content-length", 301);
    promises_more.begin().write(&blob.bytes);
    crate::site::let_background_work_run();
    mine.head_blob(blob).has_status(404);
}

#[test]
fn each_chunk_gives_202_with_a_location_and_the_range_so_far() {
    let pusher = Pusher::start();
    let mut location = pusher.mine.start_upload();
    for range in [0..1, 1..200, 200..300] {
        let accepted = pusher
            .patch(&location, range.clone())
            .has_status(202)
            .has_header("range", format!("0-{}", range.end - 1));
        location = accepted.header("location").into();
    }
    pusher.assert_created(pusher.mine.closing_call(&location, &pusher.blob).send(), &pusher.blob);
}

#[test]
fn the_first_chunk_must_begin_at_zero() {
    let pusher = Pusher::start();
    pusher.patch(&pusher.mine.start_upload(), 100..200).is_error(416);
}

#[test]
fn a_chunk_out_of_order_gives_416_and_leaves_the_session_as_it_was() {
    let pusher = Pusher::start();
    let location = pusher.upload_first(100);
    for range in [0..100, 99..200, 101..200] {
        pusher.patch(&location, range.clone()).is_error(416);
        pusher.with_chunk(pusher.mine.closing_call(&location, &pusher.blob), range).is_error(416);
    }
    pusher.patch(&location, 100..300).has_status(202).has_header("range", "0-299");
}

#[test]
fn a_chunk_s_range_must_be_two_numbers_that_match_its_length() {
    let pusher = Pusher::start();
    for range in ["0-", "-9", "a-b", "9-0", "0-10", "0-8", "0-99999999999999999999"] {
        let call = pusher.gate.client().call("PATCH", &pusher.mine.start_upload());
        let status = call.header("content-range", range).body("0123456789").send().status;
        assert!([400, 416].contains(&status), "{range} gave {status}");
    }
}

#[test]
fn the_last_chunk_may_come_with_the_closing_put() {
    let pusher = Pusher::start();
    let closing = pusher.mine.closing_call(&pusher.upload_first(100), &pusher.blob);
    pusher.assert_created(pusher.with_chunk(closing, 100..300), &pusher.blob);
}

#[test]
fn a_blob_does_not_exist_until_its_session_is_closed() {
    let pusher = Pusher::start();
    pusher.upload_first(300);
    pusher.mine.head_blob(&pusher.blob).has_status(404);
}

#[test]
fn the_closing_put_must_carry_the_digest_of_the_whole_blob() {
    let pusher = Pusher::start();
    pusher.gate.client().call("PUT", &pusher.upload_first(300)).send().has_error(400, "DIGEST_INVALID");
    let last_chunk = Blob::new("", pusher.blob.bytes.slice(100..));
    let closing = pusher.mine.closing_call(&pusher.upload_first(100), &last_chunk);
    pusher.with_chunk(closing, 100..300).has_error(400, "DIGEST_INVALID");
}

#[test]
fn the_status_of_a_session_is_204_with_a_location_and_the_range_so_far() {
    let pusher = Pusher::start();
    let status = pusher.gate.get(&pusher.upload_first(100)).has_status(204).has_header("range", "0-99");
    pusher.patch(status.header("location"), 100..200).has_status(202);
}

#[test]
fn a_mount_gives_201_and_a_location_in_the_new_repository() {
    let pusher = Pusher::start();
    pusher.mine.upload(&pusher.blob).has_status(201);
    let mounted = pusher.gate.repo("dev/other").mount(&pusher.blob, MINE);
    assert_eq!(mounted.header("location"), format!("/v2/dev/other/blobs/{}", pusher.blob.digest));
    pusher.assert_created(mounted, &pusher.blob);
}

#[test]
fn a_mount_that_cannot_be_made_begins_an_upload() {
    let pusher = Pusher::start();
    let without_from =
        pusher.mine.call("POST", &format!("blobs/uploads/?mount={}", pusher.blob.digest)).send();
    for begun in [without_from, pusher.mine.mount(&pusher.blob, "dev/absent")] {
        let closing = pusher.mine.closing_call(begun.has_status(202).header("location"), &pusher.blob);
        pusher.assert_created(closing.body(pusher.blob.bytes.clone()).send(), &pusher.blob);
    }
}

#[test]
fn a_manifest_put_by_tag_or_digest_gives_201_its_digest_and_a_pullable_location() {
    let pusher = Pusher::start();
    let [tagged, untagged] = ["tagged", "untagged"].map(Image::small);
    pusher.assert_created(pusher.mine.push("v1", &tagged), &tagged.manifest);
    pusher.assert_created(pusher.mine.push_by_digest(&untagged), &untagged.manifest);
}

#[test]
fn a_manifest_put_by_digest_must_have_that_digest() {
    let (pusher, image) = (Pusher::start(), Image::small("mine"));
    pusher.mine.push_blobs(&image);
    pusher.mine.put_manifest(&pusher.blob.digest, &image.manifest).has_error(400, "DIGEST_INVALID");
    pusher.mine.manifest(&image.manifest.digest).is_error(404);
}

#[test]
fn a_manifest_is_stored_in_the_exact_bytes_given() {
    let (mut pusher, image) = (Pusher::start(), Image::small("mine"));
    let text = String::from_utf8_lossy(&image.manifest.bytes).replace(',', " ,\r\n\t").replacen(
        '{',
        r#"{"x":"\u00e9","#,
        1,
    );
    let manifest = Blob::new(media_type::OCI_MANIFEST, text + "\n\n");
    pusher.mine.push("v1", &Image { manifest: manifest.clone(), ..image });
    pusher.gate.restart();
    pusher.gate.repo(MINE).pull_manifest("v1", &manifest);
}

#[test]
fn the_pushed_content_type_comes_back_without_its_parameters() {
    let pusher = Pusher::start();
    let image = Image::small("mine").edited(|json| drop(json.as_object_mut().unwrap().remove("mediaType")));
    pusher.mine.push_blobs(&image);
    let manifest = Blob::new(media_type::DOCKER_MANIFEST, image.manifest.bytes);
    let with_charset = Blob::new(&format!("{}; charset=utf-8", manifest.media_type), manifest.bytes.clone());
    pusher.mine.put_manifest("v1", &with_charset).has_status(201);
    pusher.mine.pull_manifest("v1", &manifest);
}

#[test]
fn the_list_of_layers_or_of_children_may_be_empty() {
    let pusher = Pusher::start();
    pusher.mine.push("image", &Image::seeded("no layers", &[]));
    pusher.mine.put_manifest("index", &Index::listing(Vec::new())).has_status(201);
}

#[test]
fn a_manifest_that_names_missing_content_gives_manifest_blob_unknown() {
    let (pusher, index) = (Pusher::start(), Index::new([("amd64", Image::seeded("mine", &[KIB]))]));
    let image = &index.images[0];
    for (manifest, uploaded_next) in [
        (&image.manifest, &image.config),
        (&image.manifest, &image.layers[0]),
        (&index.manifest, &pusher.blob),
    ] {
        pusher.mine.put_manifest("v1", manifest).has_error(400, "MANIFEST_BLOB_UNKNOWN");
        pusher.mine.upload(uploaded_next).has_status(201);
    }
    pusher.mine.manifest("v1").is_error(404);
}

#[test]
fn a_manifest_whose_subject_is_missing_is_accepted_and_answered_with_oci_subject() {
    let (pusher, subject) = (Pusher::start(), Image::small("not yet pushed").manifest);
    let signature = Image::referring_to(&subject, "application/vnd.test.signature");
    pusher.mine.push_by_digest(&signature).has_header("oci-subject", &subject.digest);
    let index = Index::listing(Vec::new()).edited(|json| json["subject"] = subject.descriptor());
    pusher.mine.put_manifest("index", &index).has_status(201).has_header("oci-subject", &subject.digest);
    assert_ne!(pusher.mine.referrers(&subject).json()["manifests"], json!([]));
}

#[test]
fn a_manifest_that_gives_a_wrong_size_is_refused_with_both_sizes() {
    let (Pusher { mine, gate: _gate, .. }, image) = (Pusher::start(), Image::small("sized"));
    mine.push_by_digest(&image);
    let index = Index::listing(vec![image.manifest.descriptor()]);
    let twice = image.manifest.edited(|json| json["layers"][1] = json["layers"][0].clone());
    for (manifest, pointer, part) in [
        (&image.manifest, "/config/size", &image.config),
        (&image.manifest, "/layers/1/size", &image.layers[1]),
        (&twice, "/layers/1/size", &image.layers[0]),
        (&index, "/manifests/0/size", &image.manifest),
    ] {
        for stated in [0, part.size() - 1, part.size() + 1] {
            let wrong = manifest.edited(|json| *json.pointer_mut(pointer).unwrap() = json!(stated));
            let sizes = format!("as {stated} bytes, but it has {}", part.size());
            mine.put_manifest("v1", &wrong)
                .has_error(400, "MANIFEST_INVALID")
                .mentions(&[&part.digest, &sizes]);
            mine.manifest(&wrong.digest).is_error(404);
        }
    }
    mine.manifest("v1").is_error(404);
    mine.put_manifest("v1", &index).has_status(201);
}
