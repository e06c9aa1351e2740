//! Files at plain URLs, such as a chart repository's, with the proxies, logins and certificates of `registries.yaml`.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use tokio::time::timeout;
use url::Url;

use super::failure::{Cause, Failure};
use super::transport::UpstreamRequest;
use super::{Upstreams, reply};
use crate::config::Endpoint;
use crate::routing::Route;

impl Upstreams {
    /// For a URL that the operator has named, so it may be private.
    pub async fn download(
        self: &Arc<Self>,
        url: &Url,
    ) -> Result<BoxStream<'static, io::Result<Bytes>>, Failure> {
        let endpoint: Endpoint = url
            .origin()
            .ascii_serialization()
            .parse()
            .map_err(|why| Failure::at(url, Cause::Rejected, why))?;
        let repository = "files".parse().expect("the name is valid");
        let route = Route { endpoint, repository, namespace: None, guarded: false };
        let response =
            self.client(&route, &self.own_requester()).ask_url(UpstreamRequest::get(url.clone())).await?;
        let time_limit = 2 * self.timeout;
        let next = move |mut chunks: BoxStream<'static, _>| async move {
            let chunk = timeout(time_limit, chunks.next())
                .await
                .map_err(|_| io::Error::other("the reply stalled"))?;
            Ok(chunk.transpose()?.map(|chunk| (chunk, chunks)))
        };
        Ok(stream::try_unfold(reply::chunks(response).boxed(), next).boxed())
    }
}
