//! `missing`, and the record behind it.

use testkit::{Image, wait_until};

use super::support::{V1, far};
use crate::site::{APP, Site, hub, let_background_work_run};

#[test]
fn misses_outlive_a_crash_drive_an_export_and_go_once_imported() {
    let site = Site::start();
    let index = site.add_platforms();
    let unsigned = format!("{}.sig", site.image.manifest.digest.replace(':', "-"));
    let mut far = far().start();
    for reference in ["v1", &index.images[0].manifest.digest, &unsigned, unsigned.trim_end_matches(".sig")] {
        hub(&far, APP).head_manifest(reference).has_status(404);
    }
    far.repo("about/to/push").head_manifest("v1").has_status(404);
    let listed = far.launch().run("missing");
    let by_digest = format!("docker.io/team/app@{}", index.images[0].manifest.digest);
    assert_eq!(listed, format!("docker.io/team/app:{unsigned}\n{V1}\n{by_digest}"));
    let saved = || std::fs::read_to_string(far.data_dir().join("history.json")).unwrap_or_default();
    wait_until("the record to be saved", || saved().contains(&unsigned));
    far.kill();
    assert_eq!(far.launch().run("missing"), listed);

    site.gate.launch().write("missing", listed);
    far.launch().run_on("import -", &site.export("-f missing"));
    far.launch().run(&format!("rm team/app:{unsigned}"));
    assert_eq!(far.launch().run("missing"), "");
}

#[test]
fn a_refused_layer_is_a_miss_of_its_image() {
    let mut site = Site::serving(Image::small("app"), &["--no-prefetch"]);
    site.pull_tag();
    site.gate.restart_with(|launch| launch.arg("--offline"));
    site.pull_tag();
    site.app().blob(site.layer()).is_error(404);
    assert_eq!(site.run("missing"), format!("docker.io/team/app@{}", site.image.manifest.digest));
}

#[test]
fn hits_do_not_write_the_record() {
    let site = Site::start().warmed();
    let modified = || site.gate.data_dir().join("history.json").metadata().and_then(|it| it.modified()).ok();
    let saved = testkit::wait_for("the record to be saved", modified);
    (0..50).for_each(|_| drop(site.pull_tag()));
    let_background_work_run();
    assert_eq!(modified(), Some(saved));
}
