//! The flags that decide where a name is pulled from, and with which login.

use std::path::{Path, PathBuf};

use anyhow::anyhow;

use super::settings::variable;
use super::watched::DefaultFile;
use super::{
    Credentials, DockerConfig, Finding, ImagePattern, Loaded, Pattern, PolicyFlags, Registries, Secret,
};
use crate::oci::Host;

const DEFAULT_REGISTRIES: &str = "/etc/pullgate/registries.yaml";

#[derive(Clone, Debug, clap::Args)]
pub struct RoutingFlags {
    /// A k3s or RKE2 registries.yaml [default: /etc/pullgate/registries.yaml, if present]
    #[arg(long, value_name = "FILE")]
    registries: Option<PathBuf>,
    /// A Docker config.json or mounted pull Secret, for upstream logins and credential helpers
    #[arg(long, value_name = "FILE")]
    docker_config: Option<PathBuf>,
    /// Dial only listed endpoints, and hosts that they redirect to or take tokens from
    #[arg(long)]
    pub no_default_endpoint: bool,
    /// Another name for this registry, on any port; repeats
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = |text: &str| text.trim().parse::<Host>())]
    pub alias: Vec<Host>,
    /// Repositories that are never looked for upstream, such as 'team/*'; repeats
    #[arg(long, value_name = "PATTERN", value_delimiter = ',')]
    pub local: Vec<Pattern>,
    /// Serve only upstream repositories that match, such as quay.io or 'docker.io/rancher/*'; repeats
    #[arg(long, value_name = "PATTERN", value_delimiter = ',')]
    pub allow: Vec<ImagePattern>,
    /// Refuse upstream repositories that match, even if they are allowed or cached; repeats
    #[arg(long, value_name = "PATTERN", value_delimiter = ',')]
    pub deny: Vec<ImagePattern>,
    #[command(flatten)]
    pub policy: PolicyFlags,
    #[arg(skip)]
    default_file: DefaultFile,
}

impl RoutingFlags {
    pub fn registries_file(&self) -> Option<&Path> {
        self.registries.as_deref().or_else(|| self.default_file.at(DEFAULT_REGISTRIES))
    }

    pub fn load(&self) -> Loaded<Registries> {
        let logins = self.docker_logins()?;
        let (mut registries, warnings) = match self.registries_file() {
            Some(file) => logins.with_file(file)?,
            None => (logins, Vec::new()),
        };
        if let Some(remote) = variable("REGISTRY_PROXY_REMOTEURL") {
            let remote = remote.parse().map_err(|why| anyhow!("REGISTRY_PROXY_REMOTEURL: {why}"))?;
            let password = Secret::new(variable("REGISTRY_PROXY_PASSWORD").unwrap_or_default());
            let login = variable("REGISTRY_PROXY_USERNAME")
                .map(|username| Credentials::Password { username, password });
            registries.add_proxy_remote(remote, login);
        }
        Ok((registries, warnings))
    }

    /// Everything that there is to say about `registries.yaml`.
    pub fn review(&self) -> Vec<Finding> {
        let review = |file| self.docker_logins().unwrap_or_default().review(file);
        self.registries_file().map(review).unwrap_or_default()
    }

    /// Read first, so that no endpoint is said to lack a login that it has here.
    fn docker_logins(&self) -> anyhow::Result<Registries> {
        let docker = self.docker_config.as_deref().map(DockerConfig::load).transpose()?.unwrap_or_default();
        Ok(Registries { docker, ..Registries::default() })
    }
}

/// This machine's name, in lower case.
pub fn hostname() -> String {
    rustix::system::uname().nodename().to_string_lossy().to_ascii_lowercase()
}
