//! One try at connecting to an endpoint for a blob.

use std::sync::Arc;

use parking_lot::Mutex;
use url::Url;

use super::suspicions::Suspicion;
use super::{DownloadSpec, Downloads};
use crate::routing::Route;
use crate::upstream::{BlobBody, BlobRequest, Cause, EndpointClient, Failure};

/// Where an endpoint last redirected a download. Its ranges share this, and so spare the registry a request each.
pub type RedirectTarget = Arc<Mutex<Option<(Route, Url)>>>;

#[derive(Clone)]
pub struct BlobFetch {
    pub downloads: Arc<Downloads>,
    pub spec: Arc<DownloadSpec>,
    pub position: u64,
    pub range_end: Option<u64>,
    pub size: Option<u64>,
    pub decoding: Option<bool>,
    pub redirect_target: RedirectTarget,
}

impl BlobFetch {
    /// The body, and whether it is being decoded if it is labelled gzip.
    pub async fn send(self, client: EndpointClient) -> Result<(BlobBody, Option<bool>), Failure> {
        let spec = &self.spec;
        let mut decode = match self.downloads.suspicions.about(&spec.digest, &client.route) {
            Some(Suspicion::Decode(decode)) => Some(decode),
            _ => self.decoding,
        };
        // Offsets into compressed bytes are no use.
        let offset = if decode == Some(true) { 0 } else { self.position };
        let known = self.redirect_target.lock().clone();
        let known = known.filter(|(route, _)| self.range_end.is_some() && *route == client.route);
        let blob =
            BlobRequest { digest: &spec.digest, demand: &spec.demand, redirect_target: known.map(|it| it.1) };
        let mut body = match self.range_end {
            None => client.blob(&blob, offset, self.size.or(spec.described_size)).await?,
            Some(end) => {
                let body =
                    client.blob_range(&blob, offset, Some(end)).await?.filter(|body| body.start == offset);
                body.ok_or_else(|| {
                    Failure::new(Cause::Rejected, &client.route.endpoint, "it does not serve ranges")
                })?
            }
        };
        *self.redirect_target.lock() =
            body.redirect_target(&spec.digest).map(|url| (client.route.clone(), url));
        // A server that compresses on the fly cannot know the length, or gives another than the manifest's.
        let seems_compressed =
            body.size.is_none_or(|size| spec.described_size.is_some_and(|described| described != size));
        decode = body.claims_gzip.then(|| decode.unwrap_or(seems_compressed && body.start == 0));
        if decode == Some(true) {
            body = body.gunzipped();
        }
        match (self.size, body.size) {
            (Some(before), Some(now)) if before != now => {
                Err(body
                    .failure(Cause::Nonsense, &format!("a blob of {now} bytes, where it had been {before}")))
            }
            _ => Ok((body, decode)),
        }
    }
}
