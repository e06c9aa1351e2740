//! One HTTP request to one URL, by the right proxy and TLS settings, past the address guard.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use http::{HeaderMap, Method};
use http_body::Frame;
use http_body_util::StreamBody;
use parking_lot::Mutex;
use reqwest::Response;
use tokio::time::timeout;
use url::Url;

use super::failure::{Cause, Failure};
use crate::config::TlsSettings;
use crate::net::outbound::{Dialer, GuardError, proxy_label, with_causes};

#[derive(Clone)]
pub struct UpstreamRequest {
    pub method: Method,
    pub url: Url,
    pub headers: HeaderMap,
    pub body: Option<Body>,
}

#[derive(Clone)]
pub enum Body {
    Whole(Bytes),
    /// It can be sent once. Another try fails, and the caller starts over.
    Stream(Arc<Mutex<Option<BoxStream<'static, io::Result<Bytes>>>>>),
}

impl Body {
    fn for_one_try(&self) -> reqwest::Body {
        let chunks = match self {
            Self::Whole(bytes) => return bytes.clone().into(),
            Self::Stream(chunks) => chunks.lock().take(),
        };
        let spent = || stream::iter([Err(io::Error::other("the upload was interrupted"))]).boxed();
        // The lock is never contended. It only makes the stream `Sync`.
        let chunks = Mutex::new(chunks.unwrap_or_else(spent).map_ok(Frame::data));
        reqwest::Body::wrap(StreamBody::new(stream::poll_fn(move |context| {
            chunks.lock().poll_next_unpin(context)
        })))
    }
}

impl UpstreamRequest {
    pub fn get(url: Url) -> Self {
        Self { method: Method::GET, url, headers: HeaderMap::new(), body: None }
    }
}

/// How a request may travel.
pub struct SendOptions {
    pub tls: Option<Arc<TlsSettings>>,
    pub guarded: bool,
    pub time_limit: Duration,
}

pub async fn send(
    dialer: &Dialer,
    request: UpstreamRequest,
    path: &SendOptions,
) -> Result<Response, Failure> {
    let url = &request.url;
    if path.guarded {
        dialer.check(url).await.map_err(|refusal| refused(url, &refusal))?;
    }
    let client = dialer.client(url, path.tls.as_ref(), path.guarded);
    let client = client.map_err(|error| Failure::at(url, Cause::Broken, with_causes(&*error)))?;
    let proxy_name = dialer.proxies.choose(url).map(proxy_label);
    tracing::debug!(method = %request.method, url = super::failure::without_secrets(url), proxy = proxy_name, "asking");

    let once = || {
        let builder = client.request(request.method.clone(), url.clone()).headers(request.headers.clone());
        request.body.iter().fold(builder, |builder, body| builder.body(body.for_one_try())).send()
    };
    let sent = async {
        match once().await {
            // The server may have closed a pooled connection just as it was reused.
            Err(error) if !error.is_connect() && !error.is_timeout() => once().await,
            result => result,
        }
    };
    let through = proxy_name.map(|proxy| format!(" (through the proxy {proxy})")).unwrap_or_default();
    match timeout(path.time_limit, sent).await {
        Ok(Ok(response)) => Ok(response),
        Ok(Err(error)) => Err(explain(url, error.without_url(), &through)),
        Err(_) => {
            Err(Failure::at(url, Cause::Silent, format!("no answer in {:?}{through}", path.time_limit)))
        }
    }
}

fn refused(url: &Url, refusal: &GuardError) -> Failure {
    Failure::at(url, Cause::Guarded, format!("refused: {refusal}"))
}

fn explain(url: &Url, error: reqwest::Error, through: &str) -> Failure {
    let mut causes = std::iter::successors(Some(&error as &dyn std::error::Error), |it| it.source());
    if let Some(refusal) = causes.find_map(|cause| cause.downcast_ref()) {
        return refused(url, refusal);
    }
    let text = with_causes(&error);
    let advice = if text.contains("UnknownIssuer") {
        " (unknown issuer: give its CA as configs.<host>.tls.ca_file)"
    } else if text.contains("InvalidContentType") {
        " (it does not speak TLS: is it plain HTTP? Then write the endpoint with http://)"
    } else if text.contains("invalid HTTP version") {
        " (it does not speak plain HTTP: should the endpoint start with https://?)"
    } else {
        ""
    };
    let cause = if error.is_timeout() { Cause::Silent } else { Cause::Broken };
    Failure::at(url, cause, format!("{text}{advice}{through}"))
}
