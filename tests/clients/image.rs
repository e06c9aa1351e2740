//! The container image and the Compose file, under a real Docker.

use std::net::Ipv4Addr;

use testkit::real::{DockerRegistry, Dockerd, Run, Sandbox};
use testkit::{Client, Image, assert_mentions, wait_until};

use crate::support::{PROJECT, load_busybox, pullgate, shell};

pub const IMAGE: &str = "pullgate:latest";

/// Starts Docker, and builds [`IMAGE`] in it.
#[track_caller]
pub fn docker_with_image(sandbox: &Sandbox) -> Dockerd<'_> {
    let binary = std::env::var_os("STATIC_PULLGATE")
        .expect("STATIC_PULLGATE must name the binary from scripts/build-static; scripts/test sets it");
    let docker = Dockerd::start(sandbox);
    sandbox.script("build-image").arg("--binary").arg(binary).succeeds();
    docker
}

/// Waits as k3d does, by reading the log. Returns a client of the published `port`.
#[track_caller]
pub fn wait_until_listening(sandbox: &Sandbox, container: &str, port: u16) -> Client {
    wait_until("the container to listen", || logs(sandbox, container).contains("listening on"));
    Client::new((Ipv4Addr::LOCALHOST, port).into())
}

fn logs(sandbox: &Sandbox, container: &str) -> String {
    shell(sandbox, &format!("docker logs {container} 2>&1"))
}

fn inspect(docker: &Dockerd, name: &str, field: &str) -> String {
    docker.run(&format!("inspect --format {{{{{field}}}}} {name}"))
}

#[test]
fn the_image_is_at_most_14_mb_compressed() {
    let sandbox = Sandbox::enter();
    let docker = docker_with_image(&sandbox);
    let server = pullgate().start();
    docker.run(&format!("tag {IMAGE} {}/pullgate:1", server.addr()));
    docker.run(&format!("push {}/pullgate:1", server.addr()));

    let manifest = server.repo("pullgate").manifest("1").json();
    let size: u64 =
        manifest["layers"].as_array().unwrap().iter().map(|layer| layer["size"].as_u64().unwrap()).sum();
    println!("compressed size of the image: {size} bytes");
    assert!(size <= 14_000_000);
}

#[test]
fn the_image_has_ca_roots_licences_one_exposed_port_and_no_root_user() {
    let sandbox = Sandbox::enter();
    let docker = docker_with_image(&sandbox);
    assert_eq!(inspect(&docker, IMAGE, ".Config.ExposedPorts"), "map[5000/tcp:{}]");
    assert_eq!(inspect(&docker, IMAGE, ".Config.User"), "65532:0");
    docker.run(&format!("create --name gate {IMAGE}"));
    docker.run("cp gate:/etc/ssl/certs/ca-certificates.crt roots");
    assert!(sandbox.read("roots").matches("BEGIN CERTIFICATE").count() > 50);
    docker.run("cp gate:/usr/share/doc/pullgate doc");
    assert_mentions(
        &sandbox.read("doc/THIRD-PARTY-LICENSES"),
        &["==== hyper ", "Permission is hereby granted"],
    );
}

#[test]
fn any_user_can_run_it_without_privileges_and_it_reports_healthy() {
    let sandbox = Sandbox::enter();
    let docker = docker_with_image(&sandbox);
    let confined = "--user 1000680000 --read-only --cap-drop ALL";
    docker.run(&format!(
        "run --detach --name gate {confined} --health-interval 1s --publish 5000:5000 {IMAGE}"
    ));

    let (app, image) = (wait_until_listening(&sandbox, "gate", 5000).repo("app"), Image::small("app"));
    app.push("1", &image);
    app.pull("1", &image);
    wait_until("the container to be healthy", || {
        inspect(&docker, "gate", ".State.Health.Status") == "healthy"
    });
    docker.run("stop --time 60 gate");
    assert_eq!(inspect(&docker, "gate", ".State.ExitCode"), "0");
}

#[test]
fn the_health_check_fails_where_nothing_listens() {
    let sandbox = Sandbox::enter();
    let _docker = docker_with_image(&sandbox);
    let complaint = sandbox.command(&format!("docker run --rm --network none {IMAGE} healthcheck")).fails();
    assert_mentions(&complaint, &["5000"]);
}

#[test]
fn on_a_volume_of_the_stock_registry_it_prints_a_fix_and_leaves_the_old_data() {
    let sandbox = Sandbox::enter();
    let docker = docker_with_image(&sandbox);
    let old_file = sandbox.write("volume/docker/registry/v2/blobs/old", "old");
    let volume = format!("--volume {}:/var/lib/registry", sandbox.path("volume").display());

    let refusal = sandbox.command(&format!("docker run --rm {volume} {IMAGE}")).fails();
    assert_mentions(&refusal, &["/var/lib/registry", "chown", "65532"]);

    sandbox.run("chown 65532 volume");
    docker.run(&format!("run --detach --name gate {volume} --publish 5000:5000 {IMAGE}"));
    wait_until_listening(&sandbox, "gate", 5000).repo("app").push("1", &Image::small("app"));
    assert_eq!(sandbox.read(old_file), "old");
}

#[test]
fn under_k3d_a_host_directory_of_root_s_is_named_with_a_remedy_that_brings_it_up() {
    let sandbox = Sandbox::enter();
    let docker = docker_with_image(&sandbox);
    sandbox.run("mkdir images");
    docker.run(&format!(
        "run --detach --name registry.localhost --hostname registry.localhost --privileged --init
         --restart unless-stopped --publish 5000:5000 --volume {}:/var/lib/registry {IMAGE}",
        sandbox.path("images").display()
    ));
    wait_until("the refusal", || logs(&sandbox, "registry.localhost").contains("chown"));
    // The sandbox's /run is a file system of its own.
    let remedy = ["sudo chown -R 65532:0 /home/images", "put its mount point in front"];
    assert_mentions(&logs(&sandbox, "registry.localhost"), &remedy);

    // The guide's other remedy, which needs no path.
    load_busybox(&docker, "busybox");
    docker.run("run --rm --volumes-from registry.localhost busybox busybox chown 65532:0 /var/lib/registry");
    wait_until_listening(&sandbox, "registry.localhost", 5000).repo("app").push("1", &Image::small("app"));
}

#[test]
fn the_stock_registrys_variables_add_a_port_and_an_upstream() {
    let sandbox = Sandbox::enter();
    let docker = docker_with_image(&sandbox);
    let address = format!("{}:7000", Sandbox::ADDRESS);
    let upstream = DockerRegistry::options().listen(&address).htpasswd("dev", "s3cret").start();
    let image = Image::small("app");
    upstream.add_image("team/app", "1", &image);

    let variables = format!(
        "REGISTRY_HTTP_ADDR=:5111\nREGISTRY_PROXY_REMOTEURL=http://{address}\nREGISTRY_PROXY_USERNAME=dev\n\
         REGISTRY_PROXY_PASSWORD=s3cret\nPULLGATE_NO_DEFAULT_ENDPOINT=true\n"
    );
    sandbox.write("variables", variables);
    docker.run(&format!("run --detach --name gate --env-file variables --publish 5111:5111 {IMAGE}"));
    wait_until_listening(&sandbox, "gate", 5111).repo("team/app").pull("1", &image);
    docker.run("exec gate pullgate healthcheck");
}

#[test]
fn the_compose_file_starts_it_with_a_volume_that_outlives_the_container() {
    let sandbox = Sandbox::enter();
    let _docker = docker_with_image(&sandbox);
    let compose = |arguments: &str| {
        let mut command = sandbox.command("docker-compose --project-name test --file");
        command.arg(format!("{PROJECT}/deploy/compose.yaml")).args(arguments.split(' ')).succeeds()
    };
    let up = || {
        compose("up --detach --no-build");
        wait_until_listening(&sandbox, &compose("ps --quiet"), 5000).repo("app")
    };

    let image = Image::small("app");
    up().push("1", &image);
    compose("down");
    up().pull("1", &image);
}
