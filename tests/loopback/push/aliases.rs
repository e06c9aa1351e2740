//! One namespace under every name and port, and no loops.

use std::net::TcpListener;

use testkit::{Client, Image, Index, ReservedPort};

use crate::site::{APP, MINE, Site, hub, pullgate};
use crate::yaml;

#[test]
fn an_image_pushed_by_one_name_and_port_pulls_by_any_other_with_or_without_ns() {
    let site = Site::launched(Image::small("app"), |launch, _| {
        launch.listen(["127.0.0.1:0"; 2]).args(["--alias", "registry.test"])
    });
    let (image, port) = (Image::small("mine"), site.gate.addr().port());
    site.gate.client().host(format!("localhost:{port}")).repo(APP).push("v1", &image);

    let hostname = rustix::system::uname().nodename().to_str().unwrap().to_owned();
    let other_port = Client::new(site.gate.addrs()[1]);
    for name in ["localhost", "k3d-reg.localhost", "registry.test", &hostname] {
        for host in [name.to_owned(), format!("{name}:{port}"), format!("{name}:12345")] {
            other_port.clone().host(&host).repo(APP).pull("v1", &image);
            other_port.repo(APP).ns(&host).pull("v1", &image);
        }
    }
    other_port.host("k3d-reg:5000").repo(APP).ns("k3d-reg:12345").pull("v1", &image);
    assert_eq!(site.upstream.connections(), 0);
}

#[test]
fn an_ns_that_names_this_registry_leaves_hub_and_host_prefixed_names_as_they_are() {
    let site = Site::with_yaml(|upstream| {
        yaml::hub_at(&[upstream]) + &yaml::another_mirror("a.test", &[upstream.url("/a")])
    });
    let other = Image::small("other");
    site.upstream.add_image("/a/team/app", "v1", &other);
    site.gate.repo(APP).ns("registry.localhost:5001").pull("v1", &site.image);
    site.gate.repo("a.test/team/app").ns("registry.localhost:5001").pull("v1", &other);
}

#[test]
fn mirrors_can_send_a_localhost_name_elsewhere() {
    let site = Site::with_yaml(|upstream| yaml::mirror("other.localhost:5000", &[upstream.url("")]));
    site.gate.repo(APP).push("v1", &Image::small("mine"));
    site.gate.repo(APP).ns("other.localhost:5000").pull("v1", &site.image);
}

#[test]
fn a_push_that_carries_this_registry_s_name_as_ns_is_local() {
    let (gate, image) = (pullgate().start(), Image::small("mine"));
    gate.repo(MINE).ns("registry.localhost:5001").push("v1", &image);
    gate.repo(MINE).pull("v1", &image);
}

#[test]
fn locations_and_links_are_paths_so_that_a_port_forward_works() {
    let (gate, image) = (pullgate().start(), Image::small("mine"));
    let forwarder = TcpListener::bind("127.0.0.1:0").unwrap();
    let (forwarded, target) = (Client::new(forwarder.local_addr().unwrap()).repo("a"), gate.addr());
    std::thread::spawn(move || {
        forwarder.incoming().try_for_each(|client| testkit::net::relay(&client?, target))
    });

    assert!(forwarded.start_upload().starts_with("/v2/a/blobs/uploads/"));
    assert!(forwarded.upload(&image.config).header("location").starts_with("/v2/a/blobs/"));
    for tag in ["v1", "v2"] {
        assert!(forwarded.push(tag, &image).header("location").starts_with("/v2/a/manifests/"));
    }
    assert!(forwarded.get("tags/list?n=1").next_page().unwrap().starts_with("/v2/a/tags/list?"));
}

#[test]
fn the_file_that_k3d_generates_can_be_handed_to_pullgate_itself() {
    let port = ReservedPort::on_loopback();
    let inner_name = format!("k3d-reg.localhost:{}", port.addr.port());
    let itself = [format!("http://{inner_name}")];
    let site = Site::launched(Image::small("app"), |launch, upstream| {
        let generated = yaml::another_mirror("k3d-reg.localhost:12345", &itself)
            + &yaml::another_mirror(&inner_name, &itself);
        launch.listen([port.addr]).registries(yaml::hub_at(&[upstream]) + &generated)
    });
    let (image, node) = (Image::small("mine"), site.gate.client().host(&inner_name));
    site.gate.repo(MINE).push("v1", &image);
    for repo in [node.repo(MINE).ns("k3d-reg.localhost:12345"), node.repo(MINE)] {
        repo.pull("v1", &image);
        repo.manifest("missing").is_error(404);
    }
    node.repo(APP).ns("k3d-reg.localhost:12345").pull("v1", &site.image);
}

#[test]
fn a_push_to_a_name_that_k3d_s_file_mirrors_to_pullgate_is_local_from_the_start() {
    let port = ReservedPort::on_loopback();
    let name = format!("k3d-reg.localhost:{}", port.addr.port());
    let gate =
        pullgate().listen([port.addr]).registries(yaml::mirror(&name, &[format!("http://{name}")])).start();
    let (mine, image) = (gate.client().host(&name).repo(MINE), Image::small("mine"));
    mine.head_blob(&image.config).has_status(404);
    mine.push("v1", &image);
    mine.pull("v1", &image);
}

#[test]
fn docker_hub_mirrored_to_pullgate_itself_goes_on_to_the_next_endpoint() {
    let port = ReservedPort::on_loopback();
    let site = Site::launched(Image::small("app"), |launch, upstream| {
        launch
            .listen([port.addr])
            .registries(yaml::mirror("docker.io", &[format!("http://{}", port.addr), upstream.url("")]))
    });
    site.pull();
    site.gate.repo(APP).pull("v1", &site.image);
}

#[test]
fn two_pullgates_that_mirror_each_other_do_not_go_round() {
    let ports = [(); 2].map(|()| ReservedPort::on_loopback());
    let mut gates = [0, 1].map(|number| {
        let file = yaml::mirror("*", &[format!("http://{}", ports[1 - number].addr)]);
        pullgate().listen([ports[number].addr]).registries(file).args(crate::site::NEVER_GIVE_UP).start()
    });
    let app = hub(&gates[0], APP);
    for response in [app.manifest("v1"), app.blob(&Image::small("app").config)] {
        assert!(response.status >= 400, "{response:?}");
    }
    gates[1].stop();
    assert!(gates[1].log().matches("method=").count() <= 10);
}

#[test]
fn a_push_under_one_of_our_names_makes_its_own_repository_whatever_was_pushed_before() {
    for flags in [&[][..], &["--local", "app"]] {
        let gate = pullgate().args(flags).start();
        let (first, app, prefixed) =
            (Index::seeded("first", &["amd64"]), gate.repo("app"), gate.repo("localhost/app"));
        app.push_by_digest(&first.images[0]);
        app.put_manifest("v1", &first.manifest).has_status(201);
        prefixed.pull_index("v1", &first);
        prefixed.delete_manifest("v1").is_error(404);

        // The client skips the platform that a HEAD finds, and checks what it has uploaded.
        let added = Image::small("added");
        prefixed.head_manifest(&first.images[0].manifest.digest).has_status(200);
        prefixed.push_blobs(&added);
        prefixed.head_blob(&added.config).describes(&added.config);
        let second = Index::new([("arm64", first.images[0].clone())]);
        prefixed.put_manifest("v1", &second.manifest).has_status(201);
        prefixed.put_manifest("v2", &added.manifest).has_status(201);

        prefixed.pull_index("v1", &second);
        app.pull_index("v1", &first);
        app.manifest("v2").is_error(404);
    }
}

#[test]
fn what_a_client_skipped_pushing_under_one_of_our_names_stays_after_a_real_push_there() {
    let gate = pullgate().start();
    let (app, prefixed) = (gate.repo("app"), gate.repo("localhost/app"));
    let (skipped, pushed) = (Image::small("skipped"), Image::small("pushed"));
    app.push("v1", &skipped);
    prefixed.head_manifest("v1").has_status(200);
    prefixed.push("v2", &pushed);
    prefixed.pull("v1", &skipped);

    // Its HEADs still find the blobs, so a manifest alone is a whole push.
    prefixed.put_manifest("v3", &skipped.manifest).has_status(201);
    app.delete_manifest(&skipped.manifest.digest).has_status(202);
    prefixed.pull("v3", &skipped);
}
