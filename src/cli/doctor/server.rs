//! Whether a runtime finds a pullgate at the address that it was given, and trusts it.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use url::Url;

use crate::config::{TlsSettings, read_certificates};
use crate::net::outbound::{Dialer, Proxies};
use crate::node::cache_dir::{DEFAULT_CACHE_DIR, has_running_server};
use crate::node::{Mirror, Node, standby};
use crate::telemetry::diagnosis::Check;
use crate::upstream::is_pullgate;

const MEANWHILE: &str = "until then the runtime falls back in silence";
/// Where distributions keep the system's CAs. A pod's own are not the node's.
const SYSTEM_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    "/var/lib/ca-certificates/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

/// `authorities` has each list of CA files that a runtime verifies `base` by.
pub async fn examine(
    node: &Node,
    base: &str,
    authorities: &BTreeSet<Vec<PathBuf>>,
    data_dir: &Path,
    timeout: Duration,
) -> Result<Vec<Check>> {
    let url = base.parse()?;
    let server = match is_pullgate(&url, timeout).await {
        Ok(true) => Check::ok("server", "it answers"),
        Ok(false) => {
            Check::failed("server", "something else answers", format!("check the port; {MEANWHILE}"))
        }
        Err(failure) if [&node.path(DEFAULT_CACHE_DIR), data_dir].into_iter().any(has_running_server) => {
            Check::failed(
                "server",
                format!("the chart's pod runs on this node, but its hostPort is not mapped: {failure}"),
                format!(
                    "the CNI needs the portmap plugin; Cilium needs kubeProxyReplacement, Linux 5.7 and a node.port \
                     outside the NodePort range. In a pod, run doctor with hostNetwork; {MEANWHILE}"
                ),
            )
        }
        Err(failure) => {
            Check::failed("server", failure, format!("start pullgate, or check --listen; {MEANWHILE}"))
        }
    };
    let mut checks = Vec::new();
    for files in authorities.iter().filter(|_| server.is_ok()) {
        let names: Vec<_> = files.iter().map(|file| file.display().to_string()).collect();
        let trusted = if names.is_empty() { "the system's CAs".into() } else { names.join(", ") };
        checks.push(match verify(node, &url, files, timeout).await {
            Ok(()) => Check::ok("certificate", format!("verified with {trusted}")),
            Err(error) => Check::failed(
                "certificate",
                format!("not verified with {trusted}: {}", error.root_cause()),
                format!("give `pullgate setup` the CA as --ca-file, and pullgate this name as --alias; {MEANWHILE}"),
            ),
        });
    }
    checks.push(server);
    Ok(checks)
}

pub fn standby(mirror: &Mirror) -> Check {
    match standby::drops_packets(&mirror.host, mirror.https) {
        _ if mirror.host.ip().is_none() => Check::skipped("route", "only an IP address is tried"),
        true => Check::failed(
            "route",
            standby::COST_OF_SILENCE,
            "let this node reach it, or do without it: node.standby=false in the chart",
        ),
        false => Check::ok("route", "it answers or refuses at once"),
    }
}

async fn verify(node: &Node, url: &Url, files: &[PathBuf], timeout: Duration) -> Result<()> {
    let system = SYSTEM_BUNDLES.iter().find_map(|bundle| read_certificates(&node.path(bundle)).ok());
    let mut settings = TlsSettings { authorities: system.unwrap_or_default(), ..TlsSettings::default() };
    for file in files {
        settings.authorities.extend(read_certificates(file)?);
    }
    let client =
        Dialer::new(Proxies::default(), timeout).client(url, Some(Arc::new(settings)).as_ref(), false);
    client.map_err(|error| anyhow!(error))?.head(url.clone()).timeout(timeout).send().await?;
    Ok(())
}
