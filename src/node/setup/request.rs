//! What the user asked `setup` for, checked.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::address::Address;
use super::args::{SetupArgs, SetupTarget};
use super::identity::NodeIdentity;
use crate::oci::Host;

#[derive(Clone)]
pub struct SetupRequest {
    pub address: Address,
    pub standby: Option<Address>,
    /// In PEM.
    pub ca: Option<String>,
    /// Empty stands for every registry.
    pub mirrors: Vec<String>,
    pub fallback: bool,
    pub identity: NodeIdentity,
}

impl SetupRequest {
    pub fn new(args: &SetupArgs) -> Result<Self> {
        let default = match args.target {
            SetupTarget::K3d | SetupTarget::Kind => "registry.localhost:5001",
            _ => "localhost",
        };
        let address = args.address.clone().unwrap_or_else(|| default.parse().expect("the default is valid"));
        ensure!(
            !address.host.is_unspecified(),
            "--address stands for every interface: give a name or address that clients can dial"
        );
        ensure!(
            address.https || args.ca_file.is_none(),
            "--ca-file needs an --address that starts with https://"
        );
        if let Some(standby) = &args.standby {
            ensure!(args.target.hosts_dir().is_some(), "--standby is for containerd, k3s and rke2");
            ensure!(
                standby.host != address.host && !standby.host.is_unspecified(),
                "--standby must name another pullgate than --address does"
            );
            ensure!(standby.https == address.https, "--standby and --address must have the same scheme");
        }

        let mut mirrors = Vec::new();
        for registry in args.mirror.iter().cloned().map(Host::canonical) {
            ensure!(registry != address.host, "--mirror {registry} names pullgate itself");
            let registry = registry.to_string();
            if !mirrors.contains(&registry) {
                mirrors.push(registry);
            }
        }
        let ca = args.ca_file.as_deref().map(read_certificates).transpose()?;
        let identity = NodeIdentity::new(args, &address)?;
        Ok(Self {
            identity,
            address,
            standby: args.standby.clone(),
            ca,
            mirrors,
            fallback: !args.no_fallback,
        })
    }

    /// `first`, and then the standby if there is one.
    pub fn endpoints<'a>(&'a self, first: &'a Address) -> impl Iterator<Item = &'a Address> {
        [first].into_iter().chain(&self.standby)
    }

    /// The registries asked for, or else `default`.
    pub fn mirrors_or<'a>(&'a self, default: &[&'a str]) -> Vec<&'a str> {
        if self.mirrors.is_empty() {
            default.into()
        } else {
            self.mirrors.iter().map(String::as_str).collect()
        }
    }
}

fn read_certificates(path: &Path) -> Result<String> {
    let pem = std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(
        !pem.contains("PRIVATE KEY"),
        "{} holds a private key: give the certificate alone",
        path.display()
    );
    ensure!(pem.contains("-----BEGIN CERTIFICATE-----"), "{} holds no PEM certificate", path.display());
    Ok(format!("{}\n", pem.trim()))
}
