//! The systemd unit. systemd itself is not started: its tools read the unit, and strace shows what the server needs.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::process::Command;

use testkit::real::{Daemon, Run, Sandbox};
use testkit::{Client, FakeRegistry, Image, MIB, assert_mentions, wait_until};

use crate::release::machine_with_release;
use crate::support::{mirrors_yaml, shell};

const UNIT: &str = include_str!("../../deploy/systemd/pullgate.service");

fn settings(name: &str) -> impl Iterator<Item = &'static str> {
    UNIT.lines().filter_map(move |line| line.strip_prefix(name)?.strip_prefix('='))
}

fn setting(name: &str) -> &'static str {
    settings(name).next().unwrap()
}

/// The system calls that a name or an `@group` stands for.
fn expand(sandbox: &Sandbox, name: &str) -> BTreeSet<String> {
    if !name.starts_with('@') {
        return [name.to_owned()].into();
    }
    let listing = sandbox.run(&format!("systemd-analyze syscall-filter {name}"));
    let members = listing.lines().skip(1).map(str::trim).filter(|line| !line.starts_with('#'));
    members.flat_map(|member| expand(sandbox, member)).collect()
}

fn allowed_system_calls(sandbox: &Sandbox) -> BTreeSet<String> {
    settings("SystemCallFilter").fold(BTreeSet::new(), |allowed, filter| {
        let named =
            filter.trim_start_matches('~').split(' ').flat_map(|name| expand(sandbox, name)).collect();
        if filter.starts_with('~') { &allowed - &named } else { &allowed | &named }
    })
}

/// A command with the unit's user and variables, and without privileges.
fn as_the_service(line: &str) -> Command {
    let mut command = Command::new("setpriv");
    command.args(["--reuid", setting("User"), "--regid", setting("Group"), "--clear-groups"]);
    command.args(["--no-new-privs", "--bounding-set=-all"]).args(line.split(' '));
    command.env_clear().envs(settings("Environment").filter_map(|variable| variable.split_once('=')));
    command.env("PATH", "/usr/local/bin:/usr/bin:/bin").current_dir("/");
    command
}

#[test]
fn systemd_finds_the_unit_and_no_fault_in_it_and_rates_it_well_confined() {
    let sandbox = machine_with_release();
    // A setting that it does not know is only a warning.
    assert_eq!(shell(&sandbox, "systemd-analyze verify pullgate.service 2>&1"), "");
    let unit = "/usr/local/lib/systemd/system/pullgate.service";
    sandbox.run(&format!("systemd-analyze security --offline=true --threshold=15 {unit}"));
    sandbox.run("systemctl --root=/ enable pullgate");
    assert_eq!(sandbox.read("/etc/systemd/system/multi-user.target.wants/pullgate.service"), UNIT);
}

#[test]
fn the_server_needs_nothing_that_the_unit_forbids() {
    let sandbox = machine_with_release();
    let (upstream, image) = (FakeRegistry::start(), Image::seeded("app", &[8 * MIB]));
    upstream.add_image("team/app", "1", &image);
    sandbox.add_host("upstream.test", "127.0.0.1");
    let endpoint = format!("http://upstream.test:{}", upstream.addr().port());
    sandbox.write("/etc/pullgate/registries.yaml", mirrors_yaml(&["docker.io"], &endpoint));
    sandbox.run("systemd-sysusers pullgate.conf");
    sandbox.run("mount -t tmpfs tmpfs /var/lib");
    sandbox.run(&format!("install -d -o pullgate -g pullgate /var/lib/{}", setting("StateDirectory")));
    sandbox.run("mount -t proc -o subset=pid,hidepid=invisible proc /proc");

    let traced =
        format!("strace -D -f -q -s0 -o /dev/shm/trace {} --no-default-endpoint", setting("ExecStart"));
    let mut server = Daemon::spawn("pullgate", &mut as_the_service(&traced));
    server.wait_for_log("listening on");
    let plain = Client::new((Ipv4Addr::LOCALHOST, 5000).into());
    let secure = plain.clone().tls("localhost", &plain.get("/ca.crt").body);
    plain.repo("team/app").pull("1", &image);
    secure.repo("dev/app").push("1", &image);
    for client in [&plain, &secure] {
        client.repo("dev/app").pull("1", &image);
    }
    for page in ["/", "/metrics"] {
        plain.get(page).has_status(200);
    }
    // With the example env file, commands find the service's store.
    sandbox.run("cp /usr/local/share/doc/pullgate/env /etc/pullgate/env");
    shell(&sandbox, "pullgate export team/app:1 -o app.tar && pullgate import app.tar && pullgate verify");
    assert_mentions(&sandbox.run("pullgate ls"), &["team/app:1", "imported"]);
    for line in settings("ExecReload") {
        as_the_service(&line.replace("$MAINPID", &server.pid().to_string())).succeeds();
    }
    sandbox.run(&format!("kill -TERM {}", server.pid()));
    wait_until("the trace to end", || sandbox.read("/dev/shm/trace").contains("exit_group(0"));

    let trace = sandbox.read("/dev/shm/trace");
    let calls = trace.lines().filter_map(|line| line.split_once(' ')?.1.trim_start().split_once('('));
    let calls: Vec<_> = calls.filter(|(name, _)| !name.contains(' ')).collect();
    let made: BTreeSet<String> = calls.iter().map(|(name, _)| name.to_string()).collect();
    assert!(made.contains("sendfile"), "the trace lacks the work: {made:?}");
    assert_eq!(&made - &allowed_system_calls(&sandbox), BTreeSet::new());
    for (_, arguments) in calls.iter().filter(|(name, _)| *name == "socket") {
        let family = arguments.split(',').next().unwrap();
        assert!(setting("RestrictAddressFamilies").split(' ').any(|allowed| allowed == family), "{family}");
    }
    assert!(!trace.contains("PROT_WRITE|PROT_EXEC"));
}
