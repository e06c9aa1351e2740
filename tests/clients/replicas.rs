//! Two replicas over MinIO, behind the round-robin nginx of the Compose example, with a real Docker.

use std::net::{Ipv4Addr, SocketAddr};
use std::process::Stdio;

use testkit::real::{Balancer, DockerRegistry, Dockerd, Minio, Prefix, Run, Sandbox};
use testkit::{
    Client, Image, Launch, MIB, Pullgate, ReservedPort, assert_mentions, seeded_bytes, wait_until,
};

use crate::content::BUSYBOX;
use crate::image::docker_with_image;
use crate::support::{PROJECT, load_busybox, mirrors_yaml, pullgate, pushed_digest};

fn balancer(replicas: [SocketAddr; 2]) -> Balancer {
    let example = std::fs::read_to_string(format!("{PROJECT}/deploy/replicas/nginx.conf")).unwrap();
    let [one, other] = replicas.map(|replica| replica.to_string());
    let site = example.replace("replica-1:5000", &one).replace("replica-2:5000", &other);
    Balancer::start(|addr| site.replace("listen 5000", &format!("listen {addr}")))
}

fn lose(mut replica: Pullgate) {
    replica.kill();
    std::fs::remove_dir_all(replica.data_dir()).unwrap();
}

fn forget_images(sandbox: &Sandbox) {
    sandbox.run("docker image prune --all --force");
    assert_eq!(sandbox.run("docker images --all --quiet"), "");
}

#[test]
fn what_a_lost_replica_took_or_cached_is_pulled_from_the_other_with_the_upstream_gone() {
    let sandbox = Sandbox::enter();
    let (docker, minio, upstream) = (Dockerd::start(&sandbox), Minio::start(), DockerRegistry::start());
    BUSYBOX.add_to(&upstream);
    let (bucket, mirrors) =
        (minio.prefix(), mirrors_yaml(&["docker.io"], &format!("http://{}", upstream.addr())));
    let [doomed, survivor] = [(); 2].map(|()| bucket.attach(pullgate().registries(&mirrors)).start());
    let nginx = balancer([doomed.addr(), survivor.addr()]);

    let pushed = format!("{}/dev/tool:1", nginx.addr);
    docker.run(&format!("pull {}/{}:1", doomed.addr(), BUSYBOX.repository));
    sandbox.write(
        "context/Dockerfile",
        format!("FROM {}/{}:1\nCOPY data /\n", doomed.addr(), BUSYBOX.repository),
    );
    let data = seeded_bytes("data", 10 * MIB);
    sandbox.write("context/data", &data);
    docker.run(&format!("build --network none --tag {pushed} context"));
    let digest = pushed_digest(&docker.run(&format!("push {pushed}"))).to_owned();
    for replica in [&doomed, &survivor] {
        replica.wait_for_log(&["/blobs/uploads/"]);
    }
    wait_until("the upstream's image to be written behind", || {
        let has_link = |part: &testkit::Blob| {
            !bucket.list(&format!("cache/links/{}", part.digest.replace(':', "-"))).is_empty()
        };
        BUSYBOX.parts().into_iter().all(has_link) && !bucket.list("cache/tags/").is_empty()
    });

    lose(doomed);
    drop(upstream);
    forget_images(&sandbox);
    let cached = format!("{}/{}:1", nginx.addr, BUSYBOX.repository);
    assert_eq!(docker.run(&format!("run --rm --network none {cached}")), BUSYBOX.output);
    forget_images(&sandbox);
    assert_mentions(&docker.run(&format!("pull {pushed}")), &[&digest]);
    let sum = docker.run(&format!("run --rm --network none {pushed} sha256sum /data"));
    assert_mentions(&sum, &[&testkit::sha256(&data)["sha256:".len()..]]);
}

#[test]
fn with_the_bucket_killed_in_the_middle_of_pushes_none_that_was_acknowledged_is_lost() {
    let sandbox = Sandbox::enter();
    let (docker, mut minio) = (Dockerd::start(&sandbox), Minio::start());
    let bucket = minio.prefix();
    let launch = |bucket: &Prefix| -> Launch { bucket.attach(pullgate()).args(["--local", "dev"]) };
    let replicas = [(); 2].map(|()| launch(&bucket).start());
    let nginx = balancer(replicas.each_ref().map(Pullgate::addr));
    let [before, during] = ["before", "during"].map(|name| format!("{}/dev/{name}:1", nginx.addr));
    load_busybox(&docker, &before);
    let digest = pushed_digest(&docker.run(&format!("push {before}"))).to_owned();
    sandbox.write("context/Dockerfile", format!("FROM {before}\nCOPY data /\n"));
    sandbox.write("context/data", seeded_bytes("data", 24 * MIB));
    docker.run(&format!("build --network none --tag {during} context"));

    // Small pushes go on beside Docker's, so that the kill finds requests of every kind under way.
    let image = |number: usize| Image::small(&format!("small {number}"));
    let small = nginx.client().repo("dev/small");
    let push = |number: usize| {
        let image = image(number);
        image.blobs().all(|blob| small.post_call(blob).send().status == 201)
            && small.put_manifest(&format!("v{number}"), &image.manifest).status == 201
    };
    let (acknowledged, mut pushing) = std::thread::scope(|scope| {
        let pushers = [0, 1, 2].map(|first| {
            scope.spawn(move || (first..).step_by(3).take_while(|&number| push(number)).collect::<Vec<_>>())
        });
        wait_until("some small pushes", || small.head_manifest("v3").status == 200);
        let mut command = sandbox.command(&format!("docker push {during}"));
        let pushing = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        wait_until("Docker to begin an upload", || !bucket.list("uploads/").is_empty());
        minio.kill();
        (pushers.map(|pusher| pusher.join().unwrap()).concat(), pushing)
    });
    small.post_call(&image(0).config).send().is_error(503).mentions(&["the bucket is unavailable"]);
    minio.restart();
    // Docker tries again for a while, so it may get through or give up.
    if !pushing.wait().unwrap().success() {
        docker.run(&format!("push {during}"));
    }

    replicas.into_iter().for_each(lose);
    forget_images(&sandbox);
    let newcomer = launch(&bucket).start();
    assert!(!acknowledged.is_empty());
    acknowledged
        .iter()
        .for_each(|&number| newcomer.repo("dev/small").pull(&format!("v{number}"), &image(number)));
    assert_mentions(&docker.run(&format!("pull {}/dev/before:1", newcomer.addr())), &[&digest]);
    assert_eq!(
        docker.run(&format!("run --rm --network none {}/dev/during:1", newcomer.addr())),
        BUSYBOX.output
    );
    newcomer.launch().run("verify");
}

/// The example's nginx image cannot be pulled here, so the machine's nginx runs its configuration.
#[test]
fn the_compose_example_runs_replicas_that_find_the_bucket_by_name_and_keep_nothing() {
    let sandbox = Sandbox::enter();
    let docker = docker_with_image(&sandbox);
    let minio = Minio::start_on(ReservedPort::on(Sandbox::ADDRESS.parse::<Ipv4Addr>().unwrap()));
    let bucket = minio.prefix();
    let host = format!("{{extra_hosts: ['s3.test:{}']}}", Sandbox::ADDRESS);
    sandbox.write("hosts.yaml", format!("services: {{replica-1: {host}, replica-2: {host}}}"));
    let compose = |arguments: &str| {
        let mut command = sandbox.command("docker-compose --project-name test --file");
        command.arg(format!("{PROJECT}/deploy/replicas/compose.yaml")).args(["--file", "hosts.yaml"]);
        command
            .envs(bucket.variables())
            .env("AWS_ENDPOINT_URL", format!("http://s3.test:{}", bucket.server.port()));
        command.args(arguments.split(' ')).succeeds()
    };
    let up = || {
        compose("up --detach --no-build replica-1 replica-2");
        balancer(["replica-1", "replica-2"].map(|service| {
            let format = "--format {{.NetworkSettings.Networks.test_default.IPAddress}}";
            let ip = docker.run(&format!("inspect {format} {}", compose(&format!("ps --quiet {service}"))));
            let addr = format!("{ip}:5000").parse().unwrap();
            wait_until("the replica to listen", || Client::new(addr).connect().is_ok());
            addr
        }))
    };

    let image = Image::small("app");
    up().client().repo("app").push("1", &image);
    compose("down --volumes");
    up().client().repo("app").pull("1", &image);
}
