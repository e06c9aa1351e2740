//! The flags for private images.

use std::time::Duration;

use anyhow::{Result, bail};

use super::ListenAddress;
use super::settings::{duration, positive_duration};

#[derive(Clone, Debug, clap::Args)]
pub struct PrivateFlags {
    /// Fetch private images with the client's own login, and serve them only to clients whom their registry accepts
    #[arg(long)]
    pub forward_credentials: bool,
    /// How long the registry's verdict on a client's login is trusted
    #[arg(long, value_name = "TIME", default_value = "1m", value_parser = positive_duration)]
    pub access_ttl: Duration,
    /// How long after it was last accepted a client's login works while the registry is down; 0s for never
    #[arg(long, value_name = "TIME", default_value = "7d", value_parser = duration)]
    pub access_grace: Duration,
    /// Another address to serve on, which only this machine can use, so that it may ask for passwords without TLS; repeats
    #[arg(long, value_name = "ADDR", value_delimiter = ',')]
    pub node_local_listen: Vec<ListenAddress>,
}

impl PrivateFlags {
    pub fn validate(&self, listen: &[ListenAddress]) -> Result<()> {
        let overlap = |local: &&ListenAddress| {
            let shares_address = |other: &ListenAddress| {
                let ips = [local.ips().0, other.ips().0];
                other.port() == local.port() && (ips[0] == ips[1] || ips.iter().any(|ip| ip.is_unspecified()))
            };
            local.port() != 0 && listen.iter().any(shares_address)
        };
        match self.node_local_listen.iter().find(overlap) {
            Some(local) => {
                bail!("port {} is in both --listen and --node-local-listen; give each its own", local.port())
            }
            None => Ok(()),
        }
    }
}
