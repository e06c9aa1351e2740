//! How a node identifies itself to pullgate without a challenge. containerd answers a challenge with the pod's
//! pull secret if there is one, and with the node's login only otherwise.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::address::Address;
use super::args::SetupArgs;
use crate::config::{Secret, read_text};

#[derive(Clone, Default)]
pub struct NodeIdentity {
    /// The value of `Pullgate-Authorization`.
    pub header: Option<Secret>,
    /// The paths of a certificate and its key.
    pub certificate: Option<(String, String)>,
}

impl NodeIdentity {
    pub fn new(args: &SetupArgs, address: &Address) -> Result<Self> {
        let certificate = args.client_cert.clone().zip(args.client_key.clone());
        ensure!(
            args.target.hosts_dir().is_some() || (certificate.is_none() && args.node_login.is_none()),
            "--node-login and --client-cert are for containerd, k3s and rke2"
        );
        if let Some((cert, key)) = &certificate {
            ensure!(address.https, "--client-cert needs an --address that starts with https://");
            // They are written into TOML and YAML strings.
            let is_plain = |path: &String| {
                path.starts_with('/') && !path.contains(|c: char| c.is_control() || "\"\\".contains(c))
            };
            ensure!(is_plain(cert) && is_plain(key), "--client-cert and --client-key must be absolute paths");
        }
        let Some(file) = args.node_login.as_ref().filter(|_| !args.undo) else {
            return Ok(Self { header: None, certificate });
        };
        ensure!(args.apply, "--node-login needs --apply, since setup prints no password");
        let is_exposed =
            |it: &&Address| !(it.https || it.host.is_loopback() || it.host.name() == "localhost");
        if let Some(exposed) = [address].into_iter().chain(&args.standby).find(is_exposed) {
            bail!(
                "--node-login would send the password to {exposed} unencrypted; use https://, or a loopback address"
            );
        }
        Ok(Self { header: Some(read_login(file)?), certificate })
    }

    /// Settings for pullgate's entries in a `hosts.toml`.
    pub fn hosts_toml(&self) -> String {
        let client =
            self.certificate.iter().map(|(cert, key)| format!("client = [[\"{cert}\", \"{key}\"]]\n"));
        let header = self
            .header
            .iter()
            .map(|it| format!("header = {{ Pullgate-Authorization = \"{}\" }}\n", it.expose()));
        client.chain(header).collect()
    }
}

fn read_login(file: &Path) -> Result<Secret> {
    let text = read_text(file)?;
    let mut lines = text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
    let login = lines.next().filter(|_| lines.next().is_none());
    let parts = login.and_then(|line| line.split_once(':')).map(|(user, password)| (user.trim(), password));
    let (user, password) = parts
        .filter(|(user, password)| !user.is_empty() && !password.is_empty())
        .with_context(|| format!("{} must have one line, USER:PASSWORD", file.display()))?;
    ensure!(
        !password.starts_with(char::is_whitespace),
        "{} has a space after the colon; write USER:PASSWORD",
        file.display()
    );
    ensure!(
        password.parse::<bcrypt::HashParts>().is_err(),
        "{} has a hash, as in an htpasswd file; the node needs the password itself",
        file.display()
    );
    Ok(Secret::new(format!("Basic {}", STANDARD.encode(format!("{user}:{password}")))))
}
