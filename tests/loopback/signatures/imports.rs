//! An offline site, which has only the signatures that archives bring.

use testkit::sigstore::{FORMS, Form, Key, signature_tag};
use testkit::{Blob, Image, Launch, assert_mentions};

use super::support::{Publisher, RULE, app, is_refused, under};
use crate::site::{APP, gzip, pullgate};

fn offline_site(key: &Key) -> Launch {
    let site = under(pullgate().arg("--offline"), RULE);
    site.write("cosign.pub", key.public_pem());
    site
}

/// Writes `site`'s `app.tar`, under no policy.
fn export(publisher: &Publisher, site: &Launch, options: &str) {
    let archive = site.path("app.tar");
    let _ = std::fs::remove_file(&archive);
    publisher.mirror().run(&format!("export docker.io/{APP}:v1 {options} -o {}", archive.display()));
}

/// In the old form both signatures are of the same payload, which the second archive leaves out.
#[test]
fn a_signature_by_a_new_key_comes_in_an_archive_of_what_the_site_lacks() {
    for mut publisher in FORMS.map(Publisher::start) {
        let (image, site) = (publisher.add_signed("v1"), offline_site(&publisher.key));
        export(&publisher, &site, "");
        site.run("import app.tar");

        publisher.key = Key::generate();
        site.write("cosign.pub", publisher.key.public_pem());
        assert_mentions(&site.fails("import app.tar"), &["by another key"]);
        is_refused(&site.clone().start(), "v1", "by another key");

        publisher.sign(&image.manifest);
        let inventory = site.write("inventory.txt", site.run("inventory"));
        export(&publisher, &site, &format!("--without {}", inventory.display()));
        site.run("import app.tar");
        app(&site.start()).pull("v1", &image);
    }
}

#[test]
fn an_image_that_is_imported_as_anothers_signature_is_not_served() {
    let publisher = Publisher::start(Form::Bundle);
    let (image, site) = (publisher.add_signed("v1"), offline_site(&publisher.key));
    let layer = Blob::new("application/vnd.dev.cosign.simplesigning.v1+json", gzip(b"an archive"));
    let (tag, poser) = (signature_tag(&image.manifest), Image::of_layers("poser", vec![layer]));
    publisher.upstream.add_image(APP, &tag, &poser);
    export(&publisher, &site, "");
    site.run("import app.tar");

    let gate = site.start();
    app(&gate).pull("v1", &image);
    is_refused(&gate, &tag, "none was found");
    is_refused(&gate, &poser.manifest.digest, "none was found");
}
