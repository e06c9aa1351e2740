//! `prune --keep`

use serde_json::Value;
use testkit::{Image, assert_mentions};

use super::support::image_set;
use crate::site::{APP, MINE, Site, hub, pullgate};
use crate::yaml;

#[test]
fn only_the_imported_images_that_are_not_named_go_with_their_signatures() {
    let site = Site::start();
    let far = pullgate().registries(yaml::hub_at(&[&site.upstream])).start();
    let image =
        |tag: &str| Image::of_layers(tag, vec![site.layer().clone(), testkit::Blob::seeded(tag, 10_000)]);
    for tag in ["1.0", "1.1", "2.0", "exact", "pinned", "cached"] {
        site.upstream.add_image(APP, tag, &image(tag));
    }
    let [dropped, kept] = ["1.0", "2.0"].map(|tag| site.sign(&image(tag).manifest));
    let (launch, mine) = (far.launch(), image("mine"));
    launch.run_on("import -", &site.export("team/app:1.0 team/app:1.1 team/app:2.0 team/app:exact"));
    launch.run("pin team/app:pinned");
    launch.run("warm team/app:cached");
    far.repo(MINE).push("v1", &mine);
    site.upstream.stop();
    let names = || launch.image_names().join(" ").replace("docker.io/team/app:", "");
    let before = names();

    for empty in [
        "# nothing\n".into(),
        image_set("images: []"),
        image_set("images: [{repository: team/typo, latest: 1}]"),
    ] {
        launch.write("keep", empty);
        assert_mentions(&launch.fails("prune --keep keep"), &["nothing was removed"]);
    }
    let exact = image("exact").manifest.digest;
    launch.write(
        "keep",
        image_set(&format!("images: [{{repository: team/app, latest: 2}}, 'team/app@{exact}', team/absent]")),
    );
    let planned: Value = serde_json::from_str(&launch.run("prune --keep keep --dry-run --json")).unwrap();
    assert_eq!((names(), planned["images"].as_array().unwrap().len()), (before, 1));
    let own = [&image("1.0"), &dropped.referrer, &dropped.tagged]
        .map(|it| it.blobs().chain([&it.manifest]).map(|it| it.size()).sum::<usize>());
    // The images that stay have some of it too.
    let shared = site.layer().size()
        + dropped
            .referrer
            .blobs()
            .filter(|it| kept.referrer.blobs().any(|other| other.digest == it.digest))
            .map(|it| it.size())
            .sum::<usize>();
    assert_eq!(planned["freed"], own.iter().sum::<usize>() - shared);

    assert_mentions(
        &launch.remarks("prune --keep keep"),
        &["left alone: docker.io/team/absent", "1 image removed", "freed"],
    );
    assert_eq!(names(), "1.1 2.0 cached exact pinned");
    let inventory = launch.run("inventory");
    for gone in [&image("1.0").layers[1], &dropped.referrer.manifest, &dropped.tagged.manifest] {
        assert!(!inventory.contains(&gone.digest[7..31]));
    }
    ["1.1", "2.0", "cached", "exact", "pinned"]
        .into_iter()
        .for_each(|tag| hub(&far, APP).pull(tag, &image(tag)));
    kept.are_served_by(&hub(&far, APP));
    far.repo(MINE).pull("v1", &mine);
}

#[test]
fn nothing_goes_whose_replacement_has_not_arrived() {
    let site = Site::start();
    let far = pullgate().registries(yaml::hub_at(&[&site.upstream])).start();
    let (launch, next) = (far.launch(), Image::small("next"));
    launch.run_on("import -", &site.export("team/app:v1"));
    site.upstream.add_image(APP, "v2", &next);
    site.upstream.add_image("team/other", "1", &next);
    hub(&far, APP).pull_manifest("v2", &next.manifest);
    for keep in ["team/app:v2".into(), image_set("images: [{repository: team/app, latest: 1}]")] {
        launch.write("keep", keep);
        assert_eq!(launch.run("prune --keep keep"), "");
    }
    let near = site.gate.launch();
    super::support::ending(&near, "export team/app:lost team/other:1 --skip-missing --lock lock -o out.tar");
    assert_mentions(
        &launch.fails(&format!("prune --keep {}", near.path("lock").display())),
        &["team/app:lost was left out"],
    );
    site.upstream.stop();
    hub(&far, APP).pull("v1", &site.image);
}
