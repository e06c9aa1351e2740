//! "Pull", for pushed and for proxied content.

use testkit::{Blob, Image, Index, Repo};

use crate::site::{MINE, Site};

/// Runs `check` on a repository that holds the image as `v1`: pushed, then upstream, cold and warm.
fn for_each_source(check: impl Fn(&Repo, &Image)) {
    let site = Site::start();
    site.gate.repo(MINE).push("v1", &site.image);
    check(&site.gate.repo(MINE), &site.image);

    let site = Site::start();
    check(&site.app(), &site.image);
    let site = site.warmed();
    check(&site.app(), &site.image);
}

#[test]
fn the_base_endpoint_gives_200() {
    Site::start().gate.get("/v2/").has_status(200);
}

#[test]
fn a_manifest_get_by_tag_or_digest_gives_200_with_the_manifest_and_its_type() {
    for_each_source(|repo, image| {
        repo.pull_manifest(&image.manifest.digest, &image.manifest);
        repo.pull_manifest("v1", &image.manifest);
    });
}

#[test]
fn an_index_is_pulled_like_any_manifest() {
    let (site, index) = (Site::start(), Index::seeded("multi", &["amd64", "arm64"]));
    site.upstream.add_index(crate::site::APP, "multi", &index);
    site.app().pull_index("multi", &index);
}

#[test]
fn a_reference_is_a_digest_or_a_tag_and_nothing_else() {
    for_each_source(|repo, image| {
        for reference in
            [".hidden", "-dash", "sp%20ace", &format!("v1@{}", image.manifest.digest), &"t".repeat(129)]
        {
            let status = repo.manifest(reference).status;
            assert!([400, 404].contains(&status), "{reference} gave {status}");
            repo.put_manifest(reference, &image.manifest).is_error(400);
        }
    });
}

#[test]
fn every_form_of_name_and_tag_that_the_grammar_allows_works() {
    let site = Site::start();
    for (name, tag) in [("a", "_"), ("0/1/2/3", "A.b-c_D"), ("x/a.b_c__d---e", "0..__--"), ("a_b", "_a")] {
        site.gate.repo(name).push(tag, &site.image);
        site.gate.repo(name).pull(tag, &site.image);
    }
}

#[test]
fn a_name_outside_the_grammar_is_invalid() {
    let site = Site::start();
    for name in ["x/A", "x/a___b", "x/a..b", "x/a._b", "x/_a", "x/a-", "x/a+b"] {
        site.gate.repo(name).manifest("v1").has_error(400, "NAME_INVALID");
    }
}

#[test]
fn a_missing_manifest_gives_404() {
    for_each_source(|repo, _| {
        for reference in ["missing", &Blob::seeded("missing", 8).digest] {
            repo.manifest(reference).has_error(404, "MANIFEST_UNKNOWN");
        }
    });
}

#[test]
fn a_blob_get_gives_200_with_the_blob_and_a_digest_header_that_matches_it() {
    for_each_source(|repo, image| {
        repo.pull_blob(&image.layers[0]).has_header("content-type", "application/octet-stream");
    });
}

#[test]
fn a_missing_blob_gives_404() {
    for_each_source(|repo, _| {
        repo.blob(&Blob::seeded("missing", 8)).has_error(404, "BLOB_UNKNOWN");
    });
}

#[test]
fn a_blob_get_honours_range() {
    for_each_source(|repo, image| {
        let layer = &image.layers[0];
        repo.blob_call("GET", layer)
            .header("range", "bytes=500-1499")
            .send()
            .delivers_range(layer, 500..1500);
    });
}

#[test]
fn a_head_of_existing_content_gives_200_with_its_size_and_digest() {
    for_each_source(|repo, image| {
        repo.head_blob(&image.layers[0]).describes(&image.layers[0]);
        for reference in [&image.manifest.digest, "v1"] {
            repo.head_manifest(reference)
                .describes(&image.manifest)
                .has_header("content-type", &image.manifest.media_type);
        }
    });
}

#[test]
fn a_head_of_missing_content_gives_404() {
    for_each_source(|repo, _| {
        let missing = Blob::seeded("missing", 8);
        for response in
            [repo.head_blob(&missing), repo.head_manifest(&missing.digest), repo.head_manifest("missing")]
        {
            response.has_status(404);
        }
    });
}

#[test]
fn a_repository_that_does_not_exist_gives_404() {
    let site = Site::start();
    let nowhere = site.gate.repo("does/not/exist");
    for response in [nowhere.manifest("v1"), nowhere.blob(site.layer()), nowhere.get("tags/list")] {
        response.is_error(404);
    }
}
