//! `rm` in a cluster.

use testkit::assert_mentions;

use super::support::Cluster;

const V1: &str = "docker.io/team/app:v1";

#[test]
fn rm_says_that_peers_may_bring_an_image_back_and_everywhere_leaves_it_on_none() {
    let cluster = Cluster::start(3);
    cluster.pull_everywhere();
    cluster.nodes[1].launch().run(&format!("pin {V1}"));
    let cli = cluster.nodes[0].launch();
    assert_mentions(&cli.remarks(&format!("rm {V1}")), &["this node only", "--everywhere"]);

    assert_mentions(&cli.run(&format!("rm --everywhere {V1}")), &[&cluster.image.manifest.digest]);
    cluster.nodes[2].wait_for_log(&["rm --everywhere", V1]);
    assert_mentions(&cli.fails(&format!("rm --everywhere {V1}")), &["on any node"]);
    cluster.upstream.stop();
    for node in 0..3 {
        cluster.app(node).manifest("v1").has_status(503);
        cluster.app(node).blob(cluster.layer()).has_status(503);
    }
}

#[test]
fn everywhere_fails_with_the_nodes_that_it_could_not_reach() {
    let mut cluster = Cluster::start(3);
    cluster.pull_everywhere();
    cluster.nodes[2].stop();
    let complaint = cluster.nodes[0].launch().fails(&format!("rm --everywhere {V1}"));
    assert_mentions(&complaint, &["may still be on", &cluster.addresses.all[2].to_string()]);
    assert!(cluster.nodes[..2].iter().all(|node| node.launch().images().is_empty()));

    let stopped = cluster.nodes[2].launch();
    assert_mentions(&stopped.fails(&format!("rm --everywhere {V1}")), &["running server"]);
    assert_eq!(stopped.image_names(), [V1]);
}
