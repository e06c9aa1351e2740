//! A data directory whose permissions forbid writing. `tests/privileged` has a read-only mount.

use std::process::Command;

use testkit::disk::{copy_tree, flip_a_byte, snapshot};
use testkit::real::Run;
use testkit::{Image, Launch, MIB, assert_mentions};

use crate::site::{APP, MINE, Site, hub};

const READ_ONLY: [&str; 2] = ["--offline", "--read-only"];

/// A copy of a site's data directory, as if on other media: with new times, and without write permission.
struct Copy(Launch);

impl Copy {
    fn of(site: &mut Site, change: impl FnOnce(&std::path::Path)) -> Self {
        site.gate.stop();
        site.upstream.stop();
        let (launch, copy) = (site.gate.launch(), site.gate.launch().path("copy"));
        copy_tree(site.gate.data_dir(), &copy);
        change(&copy);
        Command::new("chmod").args(["-R", "a-w"]).arg(&copy).succeeds();
        let wrapper = match rustix::process::geteuid().is_root() {
            true => &["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"][..],
            false => &[],
        };
        Self(launch.data_dir(copy).wrapped_in(wrapper))
    }
}

impl Drop for Copy {
    fn drop(&mut self) {
        let _ = Command::new("chmod").args(["-R", "u+w"]).arg(self.0.path("copy")).status();
    }
}

#[test]
fn it_is_served_listed_verified_and_exported_as_it_is() {
    let mut site = Site::with_layer(4 * MIB, &[]).warmed();
    let [mine, pinned] = ["mine", "pinned"].map(Image::small);
    site.gate.repo(MINE).push("v1", &mine);
    site.upstream.add_image(APP, "pinned", &pinned);
    site.run("pin team/app:pinned");
    let bundle = std::fs::read(site.export("--all")).unwrap();
    let copy = Copy::of(&mut site, |copy| {
        std::fs::remove_dir_all(copy.join("tls")).unwrap();
        std::fs::remove_file(copy.join("lock")).unwrap();
        for leftover in ["staging/pullgate-left", &format!("cache/records/sha256/{:064}", 0)] {
            std::fs::create_dir_all(copy.join(leftover).parent().unwrap()).unwrap();
            std::fs::write(copy.join(leftover), "{}").unwrap();
        }
    });
    let (launch, before) = (&copy.0, snapshot(&copy.0.path("copy")));

    let mut gate = launch.clone().args(READ_ONLY).args(["--cache-size", "1MiB", "--no-sendfile"]).start();
    hub(&gate, APP).pull("v1", &site.image);
    hub(&gate, APP).pull("pinned", &pinned);
    gate.repo(MINE).pull("v1", &mine);
    let bytes_read = || {
        let counts = std::fs::read_to_string(format!("/proc/{}/io", gate.pid())).unwrap();
        counts.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap()
    };
    let read = bytes_read();
    hub(&gate, APP).head_blob(site.layer()).describes(site.layer());
    assert!(bytes_read() - read < MIB, "the layer was hashed again");

    assert_eq!(launch.image_names(), ["docker.io/team/app:pinned", "docker.io/team/app:v1"]);
    for command in ["verify", "missing", "inventory", "export --offline --all -o copy.tar"] {
        launch.run(command);
    }
    assert!(std::fs::read(launch.path("copy.tar")).unwrap() == bundle);
    gate.stop();
    assert!(gate.log().lines().filter(|line| line.contains("WARN")).all(|line| line.contains("CA")));
    assert!(snapshot(&launch.path("copy")) == before);
}

#[test]
fn whatever_has_to_write_is_refused_with_the_remedy() {
    let mut site = Site::start().warmed();
    let import = format!("import {}", site.export("--all").display());
    let copy = Copy::of(&mut site, |_| {});
    let words = ["cannot use the data directory", "chown", "--offline --read-only"];
    for flag in READ_ONLY {
        assert_mentions(&copy.0.clone().arg(flag).refusal(), &words);
    }
    for command in ["warm team/app:v1", "pin team/app:v1", "unpin team/app:v1", "rm team/app:v1", &import] {
        assert_mentions(&copy.0.fails(command), &words);
    }
}

#[test]
fn damage_is_reported_and_never_served() {
    let mut site = Site::start().warmed();
    let pinned = Image::small("pinned");
    site.upstream.add_image(APP, "pinned", &pinned);
    site.run("pin team/app:pinned");
    let damaged = [("cache", site.layer().clone()), ("kept", pinned.layers[0].clone())];
    let copy = Copy::of(&mut site, |copy| {
        for (tier, blob) in &damaged {
            flip_a_byte(&copy.join(tier).join("blobs").join(blob.digest.replace(':', "/")));
        }
    });
    let verdict = copy.0.cli("verify").output().unwrap();
    assert!(!verdict.status.success());
    assert_mentions(
        &String::from_utf8_lossy(&verdict.stdout),
        &[&site.layer().digest, "read-only", "app:pinned"],
    );
    assert_mentions(&copy.0.fails("export --offline team/app:v1 -o out.tar"), &[&site.layer().digest]);

    let gate = copy.0.clone().args(READ_ONLY).start();
    damaged.iter().for_each(|(_, blob)| _ = hub(&gate, APP).blob(blob).is_error(404));
    hub(&gate, APP).pull_blob(&pinned.layers[1]);
}
