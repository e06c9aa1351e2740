//! A client cannot aim pullgate at an address that the operator did not list.

use testkit::{FakeRegistry, Image};

use crate::site::{APP, pullgate};
use crate::yaml;

fn inside_service(image: &Image) -> FakeRegistry {
    let service = FakeRegistry::start_on([127, 0, 0, 2]);
    service.add_image(APP, "v1", image);
    service
}

#[test]
fn an_unlisted_private_address_is_not_dialled_and_the_refusal_shows_how_to_list_it() {
    let image = Image::small("inside");
    let inside = inside_service(&image);
    let gate = pullgate().with_default_endpoint().start();
    for repo in [gate.repo(APP).ns(inside.host()), gate.repo(&format!("{}/{APP}", inside.host()))] {
        repo.manifest("v1").has_error(403, "DENIED").mentions(&["mirrors:", &inside.host()]);
        repo.blob(&image.config).has_error(403, "DENIED");
        repo.get("tags/list").has_error(403, "DENIED");
        repo.referrers(&image.manifest).has_error(403, "DENIED");
    }
    let mapped = format!("[::ffff:127.0.0.2]:{}", inside.addr().port());
    gate.repo(APP).ns(mapped).manifest("v1").has_error(403, "DENIED");
    assert_eq!(inside.connections(), 0);
}

#[test]
fn naming_a_registry_under_mirrors_or_configs_lists_it() {
    let image = Image::small("inside");
    let inside = inside_service(&image);
    for file in [format!("mirrors:\n  {:?}:\n", inside.host()), yaml::login(&inside, "robot", "hunter2")] {
        let gate = pullgate().with_default_endpoint().registries(file).start();
        gate.repo(APP).ns(inside.host()).pull("v1", &image);
    }
}

#[test]
fn neither_the_wildcard_nor_another_port_of_the_host_lists_a_registry() {
    let inside = inside_service(&Image::small("inside"));
    let neighbour = FakeRegistry::start_on([127, 0, 0, 2]);
    let gate = pullgate().with_default_endpoint().registries(yaml::mirror("*", &[neighbour.url("")])).start();
    gate.repo(APP).ns(inside.host()).manifest("v1").is_error(404);
    assert!(neighbour.count("/manifests/v1") > 0);
    assert_eq!(inside.connections(), 0);
}
