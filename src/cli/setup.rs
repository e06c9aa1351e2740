//! `pullgate setup`: prints the configuration that sends a client's pulls through pullgate. It changes nothing,
//! except with `--apply` and `--undo`.

mod apply;
mod containerd;
mod engines;
mod k3s;
mod local_cluster;
mod marked;
mod plan;
mod request;
#[cfg(test)]
mod tests;

use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;

use self::plan::Plan;
pub use self::request::Address;
use self::request::Request;
use super::node::containerd::HOSTS_DIR;
use super::node::rancher::usual_hosts_dir;
use crate::oci::Host;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The client to configure
    target: Target,

    /// Where the client reaches pullgate: HOST[:PORT] for plain HTTP, or a URL
    /// [default: registry.localhost:5001 for k3d and kind, otherwise localhost:5000]
    #[arg(long)]
    address: Option<Address>,

    /// A second pullgate, to try when the first fails (containerd, k3s and rke2)
    #[arg(long, value_name = "ADDRESS")]
    standby: Option<Address>,

    /// The CA certificate to trust for an https:// address; pullgate offers its own at /ca.crt
    #[arg(long, value_name = "FILE")]
    ca_file: Option<PathBuf>,

    /// Send only this registry through pullgate (repeats)
    /// [default: every registry, or the well-known ones where the client needs a list]
    #[arg(long, value_name = "REGISTRY", value_delimiter = ',')]
    mirror: Vec<Host>,

    /// Keep the client from going to the registry itself when pullgate fails or refuses
    #[arg(long)]
    no_fallback: bool,

    /// Write this node's hosts.toml files, and print only what is left to do (containerd, k3s and rke2)
    #[arg(long)]
    apply: bool,

    /// Remove what --apply wrote
    #[arg(long, conflicts_with = "apply")]
    undo: bool,

    /// Where the node's files are, such as /host in a pod
    #[arg(long, value_name = "DIR", default_value = "/")]
    node_root: PathBuf,

    /// The config_path of the node's containerd, for --apply and --undo [default: the target's usual one]
    #[arg(long, value_name = "DIR")]
    hosts_dir: Option<String>,

    /// A name to mark the files of --apply with; --apply and --undo leave those of other owners alone
    #[arg(long, value_name = "NAME")]
    owner: Option<String>,

    /// Print the steps as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
enum Target {
    K3d,
    K3s,
    Rke2,
    Kind,
    Containerd,
    Docker,
    Podman,
    Crio,
    Openshift,
    Buildkit,
}

impl Target {
    /// The name of a distribution that writes `hosts.toml` files of its own.
    fn distribution(self) -> Option<&'static str> {
        match self {
            Self::K3s => Some("k3s"),
            Self::Rke2 => Some("rke2"),
            _ => None,
        }
    }

    /// Where a node of this kind usually keeps its `hosts.toml` files.
    fn hosts_dir(self) -> Option<String> {
        self.distribution().map(usual_hosts_dir).or((self == Self::Containerd).then(|| HOSTS_DIR.into()))
    }
}

pub fn run(args: &Args) -> Result<()> {
    let plan = plan_for(args)?;
    let text = if args.json { serde_json::to_string_pretty(&plan)? + "\n" } else { plan.to_string() };
    std::io::stdout().write_all(text.as_bytes())?;
    for warning in &plan.warnings {
        eprintln!("warning: {warning}");
    }
    Ok(())
}

fn plan_for(args: &Args) -> Result<Plan> {
    let request = Request::new(args)?;
    match args.target {
        _ if args.apply => apply::apply(args, &request),
        _ if args.undo => apply::undo(args, &request),
        Target::K3d => Ok(local_cluster::k3d(&request)),
        Target::Kind => Ok(local_cluster::kind(&request)),
        Target::K3s => Ok(k3s::k3s(&request)),
        Target::Rke2 => Ok(k3s::rke2(&request)),
        Target::Containerd => Ok(containerd::plan(&request)),
        Target::Docker => engines::docker(&request),
        Target::Podman => engines::podman(&request),
        Target::Crio => engines::crio(&request),
        Target::Openshift => engines::openshift(&request),
        Target::Buildkit => engines::buildkit(&request),
    }
}
