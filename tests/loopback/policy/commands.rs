//! `warm`, `pin`, `export` and `import` under a policy, and pinned and imported content.

use testkit::{Launch, assert_mentions};

use super::support::{NO_RULES, WAIT, listing, move_tag, set_policy, site_under, with_policy};
use crate::site::{APP, Site, hub, pullgate};

fn export(site: &Site, name: &str, what: &str) -> String {
    let bundle = site.gate.launch().path(name).display().to_string();
    site.gate.launch().run(&format!("export {what} -o {bundle}"));
    bundle
}

fn offline_under(policy: &str) -> Launch {
    with_policy(pullgate(), policy).arg("--offline")
}

#[test]
fn warm_pin_and_export_take_the_former_digest_and_say_so_with_or_without_a_server() {
    for has_server in [true, false] {
        let mut site = site_under(WAIT, &[]).warmed();
        let (next, launch) = (move_tag(&site.upstream, "next"), site.gate.launch());
        if !has_server {
            site.gate.stop();
        }
        assert_mentions(&launch.remarks(&format!("warm {APP}:v1")), &["minAge", &next.manifest.digest]);
        assert_eq!(site.upstream.count(&next.layers[0]), 0);
        for (name, what) in [("named.tar", format!("{APP}:v1")), ("all.tar", "--all".into())] {
            let far = pullgate().arg("--offline");
            far.run(&format!("import {}", export(&site, name, &what)));
            let far = far.start();
            hub(&far, APP).pull("v1", &site.image);
        }
        launch.run(&format!("pin {APP}:v1"));
        site.gate.restart();
        site.pull();
    }
}

#[test]
fn a_denied_image_is_not_warmed_pinned_or_exported_and_is_left_out_of_everything() {
    let site = site_under(NO_RULES, &[]).warmed();
    let (other, launch) = (testkit::Image::small("other"), site.gate.launch());
    site.upstream.add_image(APP, "other", &other);
    site.app().pull("other", &other);
    set_policy(&site.gate, &listing("deny", &site.image.manifest.digest));
    for command in ["warm".into(), "pin".into(), format!("export -o {}", launch.path("no.tar").display())] {
        assert_mentions(&launch.fails(&format!("{command} {APP}:v1")), &["denied by line 1"]);
    }
    for (name, what) in [("all.tar", "--all"), ("pulled.tar", "--pulled-since 1h")] {
        let far = pullgate();
        far.run(&format!("import {}", export(&site, name, what)));
        assert_eq!(far.image_names(), [format!("docker.io/{APP}:other")]);
    }
}

#[test]
fn a_pinned_or_imported_image_is_refused_once_it_is_denied() {
    let site = site_under(NO_RULES, &[]);
    site.gate.launch().run(&format!("pin {APP}:v1"));
    let far = offline_under(NO_RULES).start();
    far.launch().run(&format!("import {}", export(&site, "app.tar", &format!("{APP}:v1"))));
    for gate in [&site.gate, &far] {
        hub(gate, APP).pull("v1", &site.image);
        set_policy(gate, &listing("deny", &site.image.manifest.digest));
        hub(gate, APP).manifest("v1").has_status(403);
        hub(gate, APP).blob(site.layer()).has_status(403);
    }
}

#[test]
fn import_refuses_a_denied_image_and_takes_the_rest() {
    let site = Site::start();
    site.upstream.add_image(APP, "other", &testkit::Image::small("other"));
    let bundle = export(&site, "both.tar", &format!("{APP}:v1 {APP}:other"));
    let far = offline_under(&listing("deny", &site.image.manifest.digest));
    assert_mentions(&far.fails(&format!("import {bundle}")), &["team/app:v1", "denied by line 1"]);
    assert_eq!(far.image_names(), [format!("docker.io/{APP}:other")]);
}

#[test]
fn an_import_does_not_move_a_tag_that_must_wait_or_is_frozen_until_that_is_approved() {
    let site = Site::start();
    let first = export(&site, "first.tar", &format!("{APP}:v1"));
    let next = move_tag(&site.upstream, "next");
    let second = export(&site, "second.tar", &format!("{APP}:v1"));
    for (policy, word) in [(WAIT, "minAge"), ("images: [{match: docker.io, frozenTags: v*}]\n", "frozenTags")]
    {
        // The first import predates the policy.
        let far = pullgate().arg("--offline");
        far.run(&format!("import {first}"));
        let far = with_policy(far, policy).start();
        assert_mentions(&far.launch().fails(&format!("import {second}")), &[word, &next.manifest.digest]);
        hub(&far, APP).pull("v1", &site.image);
        set_policy(&far, &(listing("approve", &next.manifest.digest) + policy));
        far.launch().run(&format!("import {second}"));
        hub(&far, APP).pull("v1", &next);
    }
}
