//! A standby address that drops packets.

use testkit::assert_mentions;
use testkit::real::Sandbox;

use crate::pullgate;

#[test]
fn setup_leaves_out_a_standby_that_drops_packets_and_doctor_finds_one() {
    let (sandbox, gate) = (Sandbox::enter(), pullgate().start());
    let registry = "[plugins.'io.containerd.grpc.v1.cri'.registry]\nconfig_path = '/etc/containerd/certs.d'";
    sandbox.write("node/etc/containerd/config.toml", format!("version = 2\n{registry}\n"));
    let node = format!("--node-root {} --address {}", sandbox.path("node").display(), gate.addr());
    let (standby, cli) = (format!("{}:5999", Sandbox::ADDRESS), pullgate());
    let apply =
        || cli.remarks(&format!("setup containerd --apply --standby {standby} --probe-standby {node}"));
    let has_standby = || sandbox.read("node/etc/containerd/certs.d/_default/hosts.toml").contains(&standby);
    let doctor = || String::from_utf8(cli.cli(&format!("doctor {node}")).output().unwrap().stdout).unwrap();

    // Nothing listens there, as before the first pod is ready.
    assert!(!apply().contains("standby") && has_standby());
    assert_mentions(&doctor(), &[&format!("standby at http://{standby}"), "ok    route"]);

    let rules = "table ip test { chain in { type filter hook input priority 0; tcp dport 5999 drop; }; }";
    sandbox.run(&format!("nft --file {}", sandbox.write("rules.nft", rules).display()));
    assert_mentions(&doctor(), &["FAIL  route", "drops packets", "node.standby=false"]);
    assert_mentions(&apply(), &[&standby, "left out", "30 s"]);
    assert!(!has_standby());
}
