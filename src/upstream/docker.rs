//! The Docker Engine API, over its Unix socket. Every request is a GET.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use reqwest::StatusCode;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::reply;
use crate::oci::{Digest, ImageName, excerpt};

/// Every check of a tag waits for this answer.
const INSPECT_TIMEOUT: Duration = Duration::from_secs(5);
/// The classic store copies all layers before it sends the first byte.
const EXPORT_STALL_TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Debug, thiserror::Error)]
#[error("Docker answered {0}: {1}")]
pub struct Refusal(StatusCode, String);

pub struct DockerClient {
    pub socket: PathBuf,
    http: reqwest::Client,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Inspection {
    /// The config's digest in the classic store, and the top manifest's in containerd's.
    pub id: Digest,
    pub repo_digests: Option<Vec<String>>,
    /// Only from containerd's store, since Docker 28.
    pub descriptor: Option<Annotated>,
    /// Only from containerd's store, since Docker 29.
    pub identity: Option<Identity>,
    pub graph_driver: Option<GraphDriver>,
}

#[derive(Debug, Deserialize)]
pub struct Annotated {
    pub annotations: Option<HashMap<String, String>>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Identity {
    pub pull: Option<Vec<PulledFrom>>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct PulledFrom {
    pub repository: String,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct GraphDriver {
    /// Where the classic store has the layers.
    pub data: Option<HashMap<String, IgnoredAny>>,
}

impl DockerClient {
    pub fn new(socket: &Path) -> Result<Self> {
        let builder = reqwest::Client::builder().unix_socket(socket).tls_certs_only([]);
        let http = builder.redirect(reqwest::redirect::Policy::none()).read_timeout(EXPORT_STALL_TIMEOUT);
        Ok(Self { socket: socket.into(), http: http.build()? })
    }

    /// `None` for a 404.
    async fn get(&self, path: &str, time_limit: Option<Duration>) -> Result<Option<reqwest::Response>> {
        let mut request = self.http.get(format!("http://docker/{path}")).build()?;
        *request.timeout_mut() = time_limit;
        let response = self.http.execute(request).await.map_err(|error| self.explain(error.into()))?;
        match response.status() {
            StatusCode::OK => Ok(Some(response)),
            StatusCode::NOT_FOUND => Ok(None),
            status => bail!(Refusal(status, excerpt(response.text().await?.trim()))),
        }
    }

    fn explain(&self, error: anyhow::Error) -> anyhow::Error {
        let (socket, user) = (self.socket.display(), rustix::process::geteuid().as_raw());
        let advice = match error.root_cause().downcast_ref::<io::Error>().map(io::Error::kind) {
            Some(io::ErrorKind::PermissionDenied) => {
                format!("; on the host, run `sudo setfacl -m u:{user}:rw /var/run/docker.sock`")
            }
            Some(io::ErrorKind::NotFound) => "; start Docker, or mount its socket there".into(),
            _ => String::new(),
        };
        anyhow::anyhow!("cannot reach Docker at {socket}: {}{advice}", error.root_cause())
    }

    pub async fn ping(&self) -> Result<()> {
        let answer = self.get("_ping", Some(INSPECT_TIMEOUT)).await?;
        answer.map(drop).with_context(|| format!("{} is not Docker's socket", self.socket.display()))
    }

    pub async fn inspect(&self, image: &ImageName) -> Result<Option<Inspection>> {
        let Some(response) = self.get(&format!("images/{image}/json"), Some(INSPECT_TIMEOUT)).await? else {
            return Ok(None);
        };
        serde_json::from_slice(&response.bytes().await?).context("cannot read Docker's answer")
    }

    /// What `docker save` writes.
    pub async fn save(&self, id: &Digest) -> Result<BoxStream<'static, io::Result<Bytes>>> {
        let response = self.get(&format!("images/{id}/get"), None).await?.context("it has been removed")?;
        Ok(reply::chunks(response).boxed())
    }
}
