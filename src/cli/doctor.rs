//! `pullgate doctor`: tries what pulls depend on, and says what to do about each failure.

mod disk;
mod server;

use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, ensure};
use futures_util::{StreamExt, stream};
use serde::Serialize;

use crate::config::{CacheFlags, DialFlags, Endpoint, ListenFlags, PeerFlags, RoutingFlags};
use crate::node::setup::Address;
use crate::node::{self, KubeletRuntime, Node, containerd, engines, rancher};
use crate::oci::Host;
use crate::routing::{Resolver, Route};
use crate::telemetry::diagnosis::{Check, Verdict};
use crate::upstream::Upstreams;

const ENDPOINTS_AT_ONCE: usize = 16;

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// Endpoints to try [default: those that the configuration lists]
    #[arg(value_name = "ENDPOINT")]
    endpoints: Vec<String>,
    /// Where this node's runtime should reach pullgate: HOST[:PORT] or a URL [default: this machine, on the --listen ports]
    #[arg(long)]
    address: Option<Address>,
    /// Where the node's files are, such as /host in a pod
    #[arg(long, value_name = "DIR", default_value = "/")]
    node_root: PathBuf,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten, next_help_heading = "As for serve")]
    routing: RoutingFlags,
    #[command(flatten)]
    dial: DialFlags,
    #[command(flatten)]
    listen: ListenFlags,
    #[command(flatten)]
    cache: CacheFlags,
    #[command(flatten)]
    peers: PeerFlags,
}

#[derive(Serialize)]
struct Section {
    subject: String,
    checks: Vec<Check>,
}

pub fn run(args: &Args) -> Result<()> {
    ensure!(args.node_root.is_dir(), "--node-root {} is not a directory", args.node_root.display());
    let sections = examine(args)?;
    let mut out = io::stdout().lock();
    if args.json {
        super::outcome::print_json(&mut out, &sections)?;
    } else {
        sections.iter().try_for_each(|section| print(&mut out, section))?;
    }
    let checks = sections.iter().flat_map(|section| &section.checks);
    let failed = checks.filter(|check| matches!(check.verdict, Verdict::Failed(_))).count();
    ensure!(failed == 0, "{failed} of the checks failed");
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn examine(args: &Args) -> Result<Vec<Section>> {
    let (resolver, upstreams) = super::load_upstreams(&args.routing, &args.dial)?;
    let examined =
        endpoints(args, &resolver)?.into_iter().map(|endpoint| examine_endpoint(&upstreams, endpoint));
    let mut sections: Vec<_> = stream::iter(examined).buffered(ENDPOINTS_AT_ONCE).collect().await;
    if sections.is_empty() {
        let why = if args.dial.offline { "--offline is set" } else { "the configuration lists none" };
        let check = Check::skipped("all", format!("{why}; name one, as in `pullgate doctor docker.io`"));
        sections.push(Section { subject: "endpoints".into(), checks: vec![check] });
    }

    let directory = args.listen.store.data_dir()?;
    let checks = disk::examine(&directory, (&args.cache).into(), args.dial.offline);
    sections.push(Section { subject: format!("data directory {}", directory.display()), checks });

    if let Some(address) = &args.listen.store.bucket.bucket {
        let checks = crate::storage::s3::examine(address, args.dial.upstream_timeout).await;
        sections.push(Section { subject: format!("bucket {address}"), checks });
    }

    let checks = examine_peers(args).await?;
    if !checks.is_empty() {
        sections.push(Section { subject: "peers".into(), checks });
    }

    let mut node = Node::new(args.node_root.clone(), own_addresses(args, &resolver)?);
    sections.extend(examine_runtimes(&mut node));
    sections.extend(examine_policy(args));
    for (base, authorities) in &node.in_use {
        let checks = server::examine(&node, base, authorities, &directory, upstreams.timeout).await?;
        sections.push(Section { subject: format!("pullgate at {base}"), checks });
    }
    for (base, mirror) in &node.standbys {
        sections
            .push(Section { subject: format!("standby at {base}"), checks: vec![server::standby(mirror)] });
    }
    Ok(sections)
}

fn endpoints(args: &Args, resolver: &Resolver) -> Result<Vec<Endpoint>> {
    if !args.endpoints.is_empty() {
        // Parsed here, because clap would quote a URL with a login in it.
        return args.endpoints.iter().map(|text| text.parse().map_err(anyhow::Error::msg)).collect();
    }
    let mut listed: Vec<_> =
        resolver.registries.endpoints().filter(|_| !args.dial.offline).cloned().collect();
    listed.sort_by(|one, other| one.as_str().cmp(other.as_str()));
    listed.dedup();
    Ok(listed)
}

async fn examine_endpoint(upstreams: &Arc<Upstreams>, endpoint: Endpoint) -> Section {
    let subject = format!("endpoint {endpoint}");
    let repository = "unused".parse().expect("the name is valid");
    let route = Route { endpoint, repository, namespace: None, guarded: false };
    Section { subject, checks: upstreams.client(&route, &upstreams.own_requester()).examine().await }
}

async fn examine_peers(args: &Args) -> Result<Vec<Check>> {
    let (flags, listen) = (&args.peers, args.listen.addresses()?);
    if let Err(error) = flags.validate(&listen, args.dial.offline) {
        return Ok(vec![Check::failed("flags", error, "correct them: `serve` would not start")]);
    }
    let (Some(secret_file), Some(first)) = (&flags.peer_secret_file, listen.first()) else {
        return Ok(Vec::new());
    };
    Ok(crate::tiers::peer::examine(flags, secret_file, first.reachable()).await)
}

fn examine_policy(args: &Args) -> Option<Section> {
    let subject = format!("policy {}", args.routing.policy.file()?.display());
    let (policy, warnings) = match crate::policy::load(&args.routing.policy, &Default::default()) {
        Ok(loaded) => loaded,
        Err(error) => {
            let check = Check::failed("file", error, "correct it; `pullgate check` lists every mistake");
            return Some(Section { subject, checks: vec![check] });
        }
    };
    let mut checks = vec![Check::ok("file", "it is valid, and its keys can be read")];
    checks.extend(
        warnings.iter().map(|warning| Check::warning("file", warning, "correct or remove the entry")),
    );
    checks.push(match policy.refuses_pulls() {
        true => Check::warning(
            "fallback",
            "deny, signedBy and newTags: wait bind only where nodes have no fallback. A node that has one gets a \
             refused image from the registry itself",
            "`pullgate setup --no-fallback`, or node.fallback=false in the chart; ignore this if that is so",
        ),
        false => Check::ok("fallback", "minAge and frozenTags hold on nodes that have one, while the former digest can be served"),
    });
    Some(Section { subject, checks })
}

fn own_addresses(args: &Args, resolver: &Resolver) -> Result<Vec<Host>> {
    if let Some(address) = &args.address {
        return Ok(vec![address.host.clone()]);
    }
    let mut addresses = Vec::new();
    for listen in args.listen.addresses()? {
        let names = [&resolver.hostname, "localhost"].map(|name| format!("{name}:{}", listen.port()));
        addresses.extend([listen.reachable().to_string()].into_iter().chain(names).flat_map(|it| it.parse()));
    }
    // An alias holds on any port.
    addresses.extend(resolver.aliases.iter().flat_map(|alias| alias.name().parse()));
    Ok(addresses)
}

fn examine_runtimes(node: &mut Node) -> Vec<Section> {
    let (has_crio, kubelet) = (node.has("/etc/crio"), node.kubelet_runtime());
    // Docker and Podman are also on machines that are no nodes, such as the one that serves them.
    let runtimes = [
        ("k3s", "k3s", true, rancher::examine(node, "k3s")),
        ("RKE2", "rke2", true, rancher::examine(node, "rke2")),
        ("containerd", "containerd", true, containerd::standalone(node)),
        ("Docker", "docker", kubelet == Some(KubeletRuntime::Docker), engines::docker(node)),
        (if has_crio { "CRI-O" } else { "Podman" }, "podman", has_crio, engines::containers(node)),
    ];
    let (mut sections, mut has_essential) = (Vec::new(), false);
    for (name, setup_target, is_essential, found) in runtimes {
        let Some(mut checks) = found.unwrap_or_else(|error| Some(vec![node::unreadable(error)])) else {
            continue;
        };
        has_essential |= is_essential;
        // The entry for images that were pushed to pullgate mirrors nothing.
        let is_mirrored = |check: &Check| check.is_ok() && !node.is_own_name(&check.name);
        let is_settled =
            checks.iter().any(|check| is_mirrored(check) || matches!(check.verdict, Verdict::Failed(_)));
        if checks.is_empty() || (is_essential && !is_settled) {
            let verdict = if is_essential { Verdict::Failed } else { Verdict::Warning };
            let advice = verdict(node.setup_advice(setup_target));
            checks.push(Check::new("mirrors", "no registry is sent wholly through pullgate", advice));
        }
        sections.push(Section { subject: format!("runtime {name}"), checks });
    }
    if kubelet.is_some() && !has_essential {
        let detail = "there is a kubelet, but the files of its runtime are not at the usual paths";
        let check =
            Check::warning("all", detail, "pull an image on the node, and look for it in pullgate's log");
        sections.push(Section { subject: "runtimes".into(), checks: vec![check] });
    } else if sections.is_empty() {
        let check = Check::skipped("all", "found no k3s, RKE2, containerd, Docker, CRI-O or Podman");
        sections.push(Section { subject: "runtimes".into(), checks: vec![check] });
    }
    sections
}

fn print(out: &mut impl Write, section: &Section) -> io::Result<()> {
    writeln!(out, "{}", section.subject)?;
    let width = section.checks.iter().map(|check| check.name.len()).max().unwrap_or_default();
    for Check { name, detail, verdict } in &section.checks {
        let (word, advice) = match verdict {
            Verdict::Ok => ("ok", None),
            Verdict::Skipped => ("-", None),
            Verdict::Warning(advice) => ("warn", Some(advice)),
            Verdict::Failed(advice) => ("FAIL", Some(advice)),
        };
        writeln!(out, "  {word:4}  {name:width$}  {detail}")?;
        advice.iter().try_for_each(|advice| writeln!(out, "  {:4}  {:width$}  try: {advice}", "", ""))?;
    }
    Ok(())
}
