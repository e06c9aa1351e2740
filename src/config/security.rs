//! The flags for TLS, and for who may use the server.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use rustls::pki_types::CertificateDer;

use super::Identity;
use super::tls::read_certificates;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum TlsMode {
    Auto,
    Off,
}

#[derive(Clone, Debug, clap::Args)]
pub struct SecurityFlags {
    /// With auto, every port speaks both TLS and plain HTTP
    #[arg(long, value_name = "MODE", default_value = "auto")]
    pub tls: TlsMode,
    /// PEM certificate chain to serve, instead of one from pullgate's own CA
    #[arg(long, value_name = "FILE")]
    tls_cert: Option<PathBuf>,
    /// PEM private key of --tls-cert
    #[arg(long, value_name = "FILE")]
    tls_key: Option<PathBuf>,
    /// Require a login; users are in this file, as `htpasswd -B` writes it
    #[arg(long, value_name = "FILE")]
    pub htpasswd: Option<PathBuf>,
    /// Require a login; a client certificate from one of these PEM CAs is one
    #[arg(long, value_name = "FILE")]
    pub client_ca: Option<PathBuf>,
    /// Require the login only for pushes, deletes and the status page
    #[arg(long)]
    pub anonymous_pull: bool,
}

impl SecurityFlags {
    pub fn validate(&self) -> Result<()> {
        ensure!(self.tls_cert.is_some() == self.tls_key.is_some(), "--tls-cert and --tls-key go together");
        let needs_tls = self.tls_cert.is_some() || self.client_ca.is_some();
        ensure!(
            !needs_tls || self.tls != TlsMode::Off,
            "--tls-cert and --client-ca have no use with --tls off"
        );
        ensure!(
            !self.anonymous_pull || self.requires_login(),
            "--anonymous-pull needs --htpasswd or --client-ca; without them, pushes are open too"
        );
        Ok(())
    }

    pub fn requires_login(&self) -> bool {
        self.htpasswd.is_some() || self.client_ca.is_some()
    }

    pub fn uses_own_authority(&self) -> bool {
        self.tls == TlsMode::Auto && self.tls_cert.is_none()
    }

    /// The certificate to serve, if the operator gave one.
    pub fn identity(&self) -> Result<Option<Identity>> {
        let files = self.tls_cert.as_ref().zip(self.tls_key.as_ref());
        files.map(|(certificate, key)| Identity::read(certificate, key)).transpose()
    }

    pub fn client_authorities(&self) -> Result<Vec<CertificateDer<'static>>> {
        self.client_ca.as_deref().map_or(Ok(Vec::new()), read_certificates)
    }
}
