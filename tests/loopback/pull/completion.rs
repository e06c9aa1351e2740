//! `--complete-images`: the layers that a node already had from elsewhere.

use testkit::{Image, Index, MIB};

use crate::site::{APP, Site};

const FLAG: &str = "--complete-images";

#[test]
fn the_whole_of_the_platform_that_was_pulled_is_there_in_an_outage() {
    let site = Site::with_flags(&[FLAG]);
    let index = Index::seeded("multi", &["amd64", "arm64"]);
    site.upstream.add_index(APP, "multi", &index);
    let (pulled, other) = (&index.images[0], &index.images[1]);
    site.app().head_manifest("v1").has_status(200);
    site.app().head_manifest(&other.manifest.digest).has_status(200);
    site.app().pull_manifest("multi", &index.manifest);
    site.app().head_manifest(&pulled.manifest.digest).has_status(200);
    site.app().pull_manifest(&pulled.manifest.digest, &pulled.manifest);
    pulled.blobs().for_each(|blob| site.gate.wait_until_cached(blob));
    assert!(site.image.layers.iter().chain(&other.layers).all(|layer| site.upstream.count(layer) == 0));

    site.upstream.stop();
    site.app().pull(&pulled.manifest.digest, pulled);
}

#[test]
fn nothing_is_fetched_without_the_flag_or_for_an_image_over_half_the_cache() {
    let large = || Image::seeded("large", &[3 * MIB]);
    let sites =
        [&[][..], &[FLAG, "--cache-size", "5MiB"], &[FLAG]].map(|flags| Site::serving(large(), flags));
    sites.iter().for_each(|site| drop(site.pull_tag()));
    sites[2].gate.wait_until_cached(sites[2].layer());
    crate::site::let_background_work_run();
    assert_eq!(sites.each_ref().map(|site| site.upstream.count(site.layer())), [0, 0, 1]);
}
