//! `pullgate setup`: prints the configuration that sends a client's pulls through pullgate. It changes nothing.

mod containerd;
mod engines;
mod k3s;
mod local_cluster;
mod plan;
mod request;
#[cfg(test)]
mod tests;

use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;

pub use self::containerd::{HOSTS_DIR, REGISTRY_TABLE_V2, REGISTRY_TABLE_V3};
use self::plan::Plan;
pub use self::request::Address;
use self::request::Request;
use crate::oci::Host;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The client to configure
    target: Target,

    /// Where the client reaches pullgate: HOST[:PORT] for plain HTTP, or a URL
    /// [default: registry.localhost:5001 for k3d and kind, otherwise localhost:5000]
    #[arg(long)]
    address: Option<Address>,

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
    Buildkit,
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
        Target::K3d => Ok(local_cluster::k3d(&request)),
        Target::Kind => Ok(local_cluster::kind(&request)),
        Target::K3s => Ok(k3s::k3s(&request)),
        Target::Rke2 => Ok(k3s::rke2(&request)),
        Target::Containerd => Ok(containerd::plan(&request)),
        Target::Docker => engines::docker(&request),
        Target::Podman => engines::podman(&request),
        Target::Buildkit => engines::buildkit(&request),
    }
}
