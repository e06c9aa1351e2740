//! containerd on several nodes, with the reference registry behind their pullgates.

use testkit::cluster::Addresses;
use testkit::real::{Containerd, DockerRegistry, Release, Run, Sandbox};

use crate::content::BUSYBOX;
use crate::support::{mirrors_yaml, pullgate};

#[test]
fn an_image_that_one_node_pulled_runs_on_the_others_with_the_registry_gone() {
    let sandbox = Sandbox::enter();
    let mut upstream = Some(DockerRegistry::start());
    let registry = upstream.as_ref().unwrap();
    BUSYBOX.add_to(registry);
    let mirrors = mirrors_yaml(&["upstream.test"], &format!("http://{}", registry.addr()));
    let addresses = Addresses::reserve(3);
    let nodes = addresses.start(|_| pullgate().registries(&mirrors));

    let reference = format!("upstream.test/{}:1", BUSYBOX.repository);
    for (node, release) in nodes.iter().zip([Release::System, Release::Two, Release::System]) {
        let hosts = format!("[host.\"http://{}\"]\ncapabilities = [\"pull\", \"resolve\"]\n", node.addr());
        sandbox.write("hosts/upstream.test/hosts.toml", hosts);
        let containerd = Containerd::start(release);
        containerd.pull(&sandbox.path("hosts"), &reference).succeeds();
        let run = format!("run --rm {reference} pullgate-test-{}", uuid::Uuid::new_v4());
        assert_eq!(containerd.ctr(&run).succeeds(), BUSYBOX.output);
        drop(upstream.take());
    }
}
