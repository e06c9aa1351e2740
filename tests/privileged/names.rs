//! Names resolve as they do for glibc's `getent`, in a namespace with name servers of its own.

use std::collections::BTreeSet;
use std::net::IpAddr;

use testkit::net::NameServer;
use testkit::real::Sandbox;
use testkit::{FakeRegistry, Image, Launch};

use crate::pullgate;

const SERVERS: [&str; 2] = ["127.0.1.1", "127.0.1.2"];

struct Machine {
    sandbox: Sandbox,
    servers: [NameServer; 2],
}

/// Addresses are separated by spaces. [`NameServer::serve`] has the form of a zone.
#[derive(Clone, Copy, Debug, Default)]
struct Case<'a> {
    name: &'a str,
    expected: &'a str,
    first: &'a str,
    second: &'a str,
    /// More lines for `resolv.conf`.
    conf: &'a str,
    hosts: &'a str,
    nsswitch: Option<&'a str>,
    hostname: Option<&'a str>,
    variable: Option<(&'a str, &'a str)>,
}

fn case<'a>(name: &'a str, first: &'a str, expected: &'a str) -> Case<'a> {
    Case { name, first, expected, ..Case::default() }
}

fn addresses<'a>(words: impl Iterator<Item = &'a str>) -> BTreeSet<IpAddr> {
    words.filter_map(|word| word.trim_end_matches(',').parse().ok()).collect()
}

fn mirror(endpoint: &str) -> String {
    format!("mirrors: {{docker.io: {{endpoint: ['{endpoint}']}}}}")
}

impl Machine {
    fn start() -> Self {
        let sandbox = Sandbox::enter();
        // glibc asks only for the families that the machine has an address in.
        sandbox.run("ip address add fd00::1/128 dev lo");
        Self { sandbox, servers: SERVERS.map(NameServer::start) }
    }

    /// Sets the machine up, and returns how to run `program` on it.
    fn arrange(&self, case: &Case, program: Launch) -> Launch {
        self.servers[0].serve(case.first);
        self.servers[1].serve(case.second);
        let servers = SERVERS.map(|ip| format!("nameserver {ip}\n")).concat();
        self.sandbox.write("/etc/resolv.conf", format!("{servers}{}\n", case.conf));
        self.sandbox.write("/etc/hosts", case.hosts);
        self.sandbox
            .write("/etc/nsswitch.conf", format!("hosts: {}\n", case.nsswitch.unwrap_or("files dns")));
        self.sandbox.write("/etc/host.conf", "multi on\n");
        let script =
            format!(r#"echo {} >/proc/sys/kernel/hostname && exec "$@""#, case.hostname.unwrap_or("box"));
        let launch = program.wrapped_in(["unshare", "--uts", "sh", "-c", &script, "sh"]);
        case.variable.iter().fold(launch, |launch, (name, value)| launch.env(name, value))
    }

    #[track_caller]
    fn assert_pullgate_finds(&self, case: &Case) {
        let launch = self.arrange(case, pullgate()).registries(mirror(&format!("http://{}:9", case.name)));
        let report = String::from_utf8(launch.cli("doctor").output().unwrap().stdout).unwrap();
        let line = report.lines().find(|line| line.contains(" dns ")).expect(&report);
        let found = line.split_once(" is ").map_or("", |(_, list)| list);
        assert_eq!(addresses(found.split(' ')), addresses(case.expected.split(' ')), "{case:?}\n{report}");
    }

    #[track_caller]
    fn assert_both_find(&self, cases: &[Case]) {
        for case in cases {
            let output =
                self.arrange(case, Launch::new("getent")).command().args(["ahosts", case.name]).output();
            let found = String::from_utf8(output.unwrap().stdout).unwrap();
            let expected = addresses(case.expected.split(' '));
            assert_eq!(addresses(found.split_whitespace()), expected, "glibc differs: {case:?}");
            self.assert_pullgate_finds(case);
        }
    }
}

#[test]
fn the_search_list_is_applied_as_by_glibc() {
    let zone = "r.test 127.0.0.2; r.test.a.test 127.0.0.3; r.a.test 127.0.0.4; r.b.test 127.0.0.5; r 127.0.0.6; \
                s.b.test 127.0.0.7; t 127.0.0.8; v6.a.test ::1; v6.b.test 127.0.0.9; empty.a.test; \
                empty.b.test 127.0.0.10; f.a.test servfail; f.b.test 127.0.0.11; n.a.test refused; \
                n.b.test 127.0.0.12; n 127.0.0.13; x.test servfail; x.test.a.test 127.0.0.14";
    let with = |conf, name, expected| Case { conf, second: zone, ..case(name, zone, expected) };
    let search = "search a.test b.test";
    Machine::start().assert_both_find(&[
        with(search, "r.test", "127.0.0.2"),
        with(search, "r", "127.0.0.4"),
        with(search, "s", "127.0.0.7"),
        with(search, "t", "127.0.0.8"),
        with(search, "v6", "::1"),
        with(search, "empty", "127.0.0.10"),
        with(search, "f", "127.0.0.11"),
        with(search, "n", "127.0.0.13"),
        with(search, "x.test", "127.0.0.14"),
        with(search, "nowhere.test", ""),
        with("search a.test\noptions ndots:5", "r.test", "127.0.0.3"),
        with("search a.test\noptions ndots:0", "r", "127.0.0.6"),
        with("search a.test\noptions no-tld-query", "t", ""),
        with("search . a.test", "r", "127.0.0.6"),
        with("search a.test\ndomain b.test", "r", "127.0.0.5"),
        Case { hostname: Some("box.b.test"), ..with("", "r", "127.0.0.5") },
        Case { hostname: Some("box.b.test"), ..with("search a.test", "s", "") },
        Case { variable: Some(("LOCALDOMAIN", "b.test")), ..with(search, "r", "127.0.0.5") },
        Case { variable: Some(("RES_OPTIONS", "ndots:2")), ..with(search, "r.test", "127.0.0.3") },
    ]);
}

#[test]
fn the_next_server_is_asked_only_when_one_fails() {
    let before = |first, expected| Case { second: "r.test 127.0.0.3", ..case("r.test", first, expected) };
    let many: String = (1..=100).map(|number| format!(" 127.0.2.{number}")).collect();
    let large = format!("r.test {many}");
    Machine::start().assert_both_find(&[
        case("r.test", "r.test slow 127.0.0.2", "127.0.0.2"),
        before("r.test slow 127.0.0.2", "127.0.0.2"),
        before("", ""),
        before("r.test", ""),
        before("* servfail", "127.0.0.3"),
        before("* refused", "127.0.0.3"),
        before("* lame", "127.0.0.3"),
        Case { conf: "options timeout:1", ..before("* silent", "127.0.0.3") },
        before("r.test slow-a 127.0.0.2 ::1", "127.0.0.2 ::1"),
        before(&large, &many),
        Case { conf: "options edns0", ..before("r.test 127.0.0.2", "127.0.0.2") },
        Case { conf: "options use-vc", ..before("r.test 127.0.0.2", "127.0.0.2") },
    ]);
}

#[test]
fn the_hosts_file_and_dns_come_in_the_order_of_nsswitch() {
    let hosts =
        "# 127.0.0.9 r.test\nrubbish\n127.0.0.2\tR.Test alias # c.test\n127.0.0.3 two.test\n::1 two.test\n";
    let with = |name, expected| Case { hosts, ..case(name, "r.test 127.0.0.4 ::1", expected) };
    Machine::start().assert_both_find(&[
        with("r.test", "127.0.0.2"),
        with("alias", "127.0.0.2"),
        with("c.test", ""),
        with("two.test", "127.0.0.3 ::1"),
        Case { nsswitch: Some("dns files"), ..with("r.test", "127.0.0.4 ::1") },
        Case { nsswitch: Some("dns files"), ..with("alias", "127.0.0.2") },
    ]);
}

#[test]
fn under_k3d_s_hostname_only_a_name_under_localhost_that_nobody_knows_is_loopback() {
    let zone = "v4only.test 127.0.0.2; other.localhost 127.0.0.3";
    let k3d = |name, zone, expected| Case {
        hostname: Some("registry.localhost"),
        conf: "options ndots:0",
        second: zone,
        ..case(name, zone, expected)
    };
    let machine = Machine::start();
    machine.assert_both_find(&[
        k3d("v4only.test", zone, "127.0.0.2"),
        k3d("other.localhost", zone, "127.0.0.3"),
        k3d("other", zone, "127.0.0.3"),
        k3d("nowhere.test", zone, ""),
        Case { hosts: "127.0.0.4 other.localhost", ..k3d("other.localhost", zone, "127.0.0.4") },
    ]);
    // glibc leaves these to another module, or to the server.
    for case in [
        k3d("localhost", "* 127.0.0.2", "127.0.0.1 ::1"),
        k3d("unknown.localhost", zone, "127.0.0.1 ::1"),
        k3d("unknown.localhost", "* silent", "127.0.0.1 ::1"),
        k3d("nowhere.test", "*.localhost 127.0.0.1 ::1", ""),
    ] {
        machine.assert_pullgate_finds(&case);
    }
}

#[test]
fn a_silent_server_or_query_does_not_use_up_the_time_for_a_long_search_list() {
    let conf = "search a.test b.test c.test\noptions ndots:5 timeout:2";
    let machine = Machine::start();
    for case in [
        Case { conf, second: "r.test 127.0.0.2", ..case("r.test", "* silent", "127.0.0.2") },
        case("r.test", "r.test ignores-aaaa 127.0.0.2", "127.0.0.2"),
    ] {
        machine.assert_pullgate_finds(&case);
    }
}

#[test]
fn a_server_shares_answers_among_connections_and_follows_the_hosts_file() {
    let (machine, image) = (Machine::start(), Image::small("app"));
    let [named, listed] = [2, 3].map(|last| FakeRegistry::start_on([127, 0, 0, last]));
    [&named, &listed].iter().for_each(|registry| registry.add_image("team/app", "v1", &image));
    let yaml = format!(
        "mirrors: {{a.test: {{endpoint: ['http://r.test:{}']}}, b.test: {{endpoint: ['http://r.test:{}']}}}}",
        named.addr().port(),
        listed.addr().port()
    );
    let gate = machine.arrange(&case("r.test", "r.test 127.0.0.2", ""), pullgate()).registries(yaml).start();
    named.on("", |_, reply| reply.header("connection", "close"));
    gate.repo("team/app").ns("a.test").pull("v1", &image);
    assert!(machine.servers[0].asked().len() < named.connections() && machine.servers[1].asked().is_empty());

    machine.sandbox.add_host("r.test", "127.0.0.3");
    gate.repo("team/app").ns("b.test").pull("v1", &image);
}

#[test]
fn the_guard_refuses_an_inside_address_however_dns_gives_it() {
    let (machine, inside, proxy) = (Machine::start(), FakeRegistry::start(), FakeRegistry::start());
    let socks = format!("socks5://{}", proxy.host());
    for variable in [None, Some(("HTTPS_PROXY", &*proxy.url(""))), Some(("HTTPS_PROXY", &*socks))] {
        for case in [
            case("r.test", "r.test 127.0.0.1", ""),
            case("r.test", "r.test ::ffff:127.0.0.1", ""),
            Case { conf: "search a.test", ..case("r.test", "r.test.a.test 127.0.0.1", "") },
            Case { second: "r.test 127.0.0.1", ..case("r.test", "* servfail", "") },
        ] {
            let gate =
                machine.arrange(&Case { variable, ..case }, pullgate()).with_default_endpoint().start();
            let repo = gate.repo("app").ns(format!("{}:{}", case.name, inside.addr().port()));
            repo.manifest("v1").has_error(403, "DENIED").mentions(&["public addresses"]);
        }
    }
    assert_eq!(inside.connections() + proxy.connections(), 0);
}
