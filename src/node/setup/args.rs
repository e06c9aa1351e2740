//! The arguments of `setup`.

use std::path::PathBuf;

use super::address::Address;
use crate::node::containerd::HOSTS_DIR;
use crate::node::rancher::usual_hosts_dir;
use crate::oci::Host;

#[derive(Debug, clap::Args)]
pub struct SetupArgs {
    /// The client to configure
    pub target: SetupTarget,

    /// Where the client reaches pullgate: HOST[:PORT] for plain HTTP, or a URL
    /// [default: registry.localhost:5001 for k3d and kind, otherwise localhost:5000]
    #[arg(long)]
    pub address: Option<Address>,

    /// A second pullgate, to try when the first fails (containerd, k3s and rke2)
    #[arg(long, value_name = "ADDRESS")]
    pub standby: Option<Address>,

    /// With --apply, leave the standby out if it drops packets, which costs containerd 1.x 30 s for each request
    #[arg(long, requires = "standby", requires = "apply")]
    pub probe_standby: bool,

    /// The CA certificate to trust for an https:// address; pullgate offers its own at /ca.crt
    #[arg(long, value_name = "FILE")]
    pub ca_file: Option<PathBuf>,

    /// With --apply, a file with the node's USER:PASSWORD for --htpasswd. It is sent in a header of its own, so
    /// that a pod's pull secret does not displace it
    #[arg(long, value_name = "FILE")]
    pub node_login: Option<PathBuf>,

    /// The node's certificate for --client-ca, as a path on the node (containerd, k3s and rke2)
    #[arg(long, value_name = "FILE", requires = "client_key")]
    pub client_cert: Option<String>,

    /// The key of --client-cert, as a path on the node
    #[arg(long, value_name = "FILE", requires = "client_cert")]
    pub client_key: Option<String>,

    /// Send only this registry through pullgate (repeats)
    /// [default: every registry, or the well-known ones where the client needs a list]
    #[arg(long, value_name = "REGISTRY", value_delimiter = ',')]
    pub mirror: Vec<Host>,

    /// Keep the client from going to the registry itself when pullgate fails or refuses
    #[arg(long)]
    pub no_fallback: bool,

    /// Write this node's hosts.toml files, and print only what is left to do (containerd, k3s and rke2)
    #[arg(long)]
    pub apply: bool,

    /// Remove what --apply wrote
    #[arg(long, conflicts_with = "apply")]
    pub undo: bool,

    /// Where the node's files are, such as /host in a pod
    #[arg(long, value_name = "DIR", default_value = "/")]
    pub node_root: PathBuf,

    /// The config_path of the node's containerd, for --apply and --undo [default: the target's usual one]
    #[arg(long, value_name = "DIR")]
    pub hosts_dir: Option<String>,

    /// A name to mark the files of --apply with; --apply and --undo leave those of other owners alone
    #[arg(long, value_name = "NAME")]
    pub owner: Option<String>,

    /// Print the steps as JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum SetupTarget {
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

impl SetupTarget {
    /// The name of a distribution that writes `hosts.toml` files of its own.
    pub fn distribution(self) -> Option<&'static str> {
        match self {
            Self::K3s => Some("k3s"),
            Self::Rke2 => Some("rke2"),
            _ => None,
        }
    }

    /// Where a node of this kind usually keeps its `hosts.toml` files.
    pub fn hosts_dir(self) -> Option<String> {
        self.distribution().map(usual_hosts_dir).or((self == Self::Containerd).then(|| HOSTS_DIR.into()))
    }
}
