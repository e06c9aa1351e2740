//! Plans the configuration that sends a client's pulls through pullgate, and applies it.

mod address;
mod apply;
mod args;
mod containerd;
mod engines;
mod identity;
mod k3s;
mod local_cluster;
mod marked;
mod plan;
mod request;
#[cfg(test)]
mod tests;

use anyhow::Result;

pub use self::address::Address;
pub use self::args::SetupArgs;
use self::args::SetupTarget;
use self::plan::Plan;
use self::request::SetupRequest;

pub fn plan_for(args: &SetupArgs) -> Result<Plan> {
    let request = SetupRequest::new(args)?;
    match args.target {
        _ if args.apply => apply::apply(args, &request),
        _ if args.undo => apply::undo(args, &request),
        SetupTarget::K3d => Ok(local_cluster::k3d(&request)),
        SetupTarget::Kind => Ok(local_cluster::kind(&request)),
        SetupTarget::K3s => Ok(k3s::k3s(&request)),
        SetupTarget::Rke2 => Ok(k3s::rke2(&request)),
        SetupTarget::Containerd => Ok(containerd::plan(&request)),
        SetupTarget::Docker => engines::docker(&request),
        SetupTarget::Podman => engines::podman(&request),
        SetupTarget::Crio => engines::crio(&request),
        SetupTarget::Openshift => engines::openshift(&request),
        SetupTarget::Buildkit => engines::buildkit(&request),
    }
}
