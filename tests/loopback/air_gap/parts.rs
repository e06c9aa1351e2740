//! A bundle in parts, on media that fail or are mounted one at a time.

use std::fs;

use testkit::{Image, KIB, Launch, assert_mentions};

use super::support::{V1, ending, far};
use crate::site::{APP, Site, hub};

const CHECKSUMS: &str = "SHA256SUMS-site.tar.txt";

/// Four parts, with one layer across all of them.
fn exported() -> Site {
    let site = Site::with_layer(220 * KIB, &[]);
    site.run(&format!("export {V1} --split 64KiB -o site.tar"));
    site
}

/// Replaces the medium, and returns the path of its part.
fn mount(site: &Site, far: &Launch, number: usize, has_checksums: bool) -> String {
    let _ = fs::remove_dir_all(far.path("stick"));
    fs::create_dir(far.path("stick")).unwrap();
    let part = format!("site.tar.00{number}");
    for name in [&*part].into_iter().chain(has_checksums.then_some(CHECKSUMS)) {
        fs::copy(site.gate.launch().path(name), far.path("stick").join(name)).unwrap();
    }
    format!("stick/{part}")
}

fn damage(launch: &Launch, name: &str) {
    let mut bytes = fs::read(launch.path(name)).unwrap();
    bytes[20_000] ^= 1;
    launch.write(name, bytes);
}

#[test]
fn a_damaged_or_missing_part_is_named() {
    let site = exported();
    let near = site.gate.launch();
    let checked = std::process::Command::new("sha256sum")
        .args(["--check", "--quiet", CHECKSUMS])
        .current_dir(near.path(""))
        .status();
    assert!(checked.unwrap().success());
    near.run(&format!("inspect {CHECKSUMS} site.tar.001 site.tar.002"));
    damage(&near, "site.tar.002");
    for command in ["import", "inspect"] {
        assert!(
            near.fails(&format!("{command} site.tar")).trim_end().ends_with("again; damaged: site.tar.002")
        );
    }
    fs::rename(near.path("site.tar.004"), near.path("aside")).unwrap();
    assert_mentions(&near.fails("import site.tar"), &["damaged: site.tar.002; missing: site.tar.004"]);

    fs::rename(near.path("aside"), near.path("site.tar.004")).unwrap();
    fs::remove_file(near.path(CHECKSUMS)).unwrap();
    assert_mentions(&near.fails("import site.tar"), &["one of site.tar.001 to site.tar.004", CHECKSUMS]);
    near.write("site.tar.003", "cut");
    assert_mentions(&near.fails("import site.tar"), &["cut short: site.tar.003"]);
}

#[test]
fn parts_are_collected_in_any_order_and_only_a_damaged_one_is_carried_again() {
    let (site, far) = (exported(), far());
    let give = |part: &str| ending(&far, &format!("import {part} --collect parts"));
    // Nothing tells yet that it is damaged.
    damage(&far, &mount(&site, &far, 4, false));
    assert_eq!(give("stick/site.tar.004").0, Some(3));
    let (code, remarks) = give(&mount(&site, &far, 2, true));
    assert_eq!(code, Some(3));
    assert_mentions(&remarks, &["still to come: site.tar.001, site.tar.003, site.tar.004"]);
    damage(&far, &mount(&site, &far, 1, false));
    let (code, remarks) = give("stick/site.tar.001");
    assert!(code == Some(1) && remarks.contains("again; damaged: site.tar.001;"), "{remarks}");
    // Nor does a part pass unread because one of its number is there.
    damage(&far, &mount(&site, &far, 2, false));
    assert_eq!(give("stick/site.tar.002").0, Some(1));
    assert_eq!([1, 4, 3].map(|number| give(&mount(&site, &far, number, false)).0), [3, 3, 0].map(Some));
    assert_eq!(fs::read_dir(far.path("parts")).unwrap().count(), 0);
    assert_eq!(ending(&far, "import stick/site.tar.003 --collect stick").0, Some(3));
    assert!(far.path("stick/site.tar.003").exists());
    hub(&far.start(), APP).pull("v1", &site.image);
}

#[test]
fn parts_are_collected_without_their_checksums_too() {
    let (site, far) = (exported(), far());
    let give =
        |number| ending(&far, &format!("import {} --collect parts", mount(&site, &far, number, false))).0;
    assert_eq!([1, 2, 4, 3].map(give), [3, 3, 3, 0].map(Some));
    assert_eq!(far.image_names(), [V1]);
}

#[test]
fn haulers_chunks_are_joined_and_archives_that_are_only_named_like_them_are_not() {
    let (site, far) = (exported(), far());
    let packed = |name: &str| zstd::bulk::compress(&fs::read(site.export(name)).unwrap(), 1).unwrap();
    for (number, chunk) in packed(V1).chunks(18 * KIB).enumerate() {
        far.write(&format!("haul_{number}.tar.zst"), chunk);
    }
    assert!(far.path("haul_10.tar.zst").exists());
    far.run("import haul_0.tar.zst haul_10.tar.zst");
    for number in 0..2 {
        site.upstream.add_image(APP, &number.to_string(), &Image::small(&number.to_string()));
        far.write(&format!("own_{number}.tar.zst"), packed(&format!("team/app:{number}")));
    }
    far.run("import own_1.tar.zst");
    assert_eq!(far.image_names(), ["docker.io/team/app:1", V1]);
}
