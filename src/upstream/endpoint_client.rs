//! A request to one endpoint, through its redirects to the final answer.

pub mod auth;
pub mod token;

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use http::header::{ACCEPT_ENCODING, AUTHORIZATION, LOCATION, RANGE, VIA};
use http::{HeaderMap, HeaderValue, Method, StatusCode};
use reqwest::Response;
use tokio::time::Instant;
use url::Url;

use super::credentials::Answer;
use super::failure::{Cause, Failure};
use super::health::Health;
use super::incidents::{Kind, Scope, Subject};
use super::transport::{SendOptions, UpstreamRequest, send};
use super::{ClientLogin, Requester, Upstreams, reply};
use crate::config::{Credentials, TlsSettings};
use crate::oci::Host;
use crate::routing::Route;
use crate::util::buffer::Buffer;

const MAX_REDIRECTS: usize = 10;

#[derive(Clone)]
pub struct EndpointClient {
    pub route: Route,
    pub(super) upstreams: Arc<Upstreams>,
    pub(super) requester: Requester,
    pub(super) health: Arc<Health>,
    /// How long each hop may take to answer.
    pub(super) time_limit: Duration,
    /// No other endpoint is left to ask, so a slow reply is better than none.
    pub(super) is_last_resort: bool,
    pub(super) access: auth::Access,
}

impl EndpointClient {
    /// Asks for `resource` under the repository, such as `manifests/latest`. Only a 2xx is `Ok`.
    pub(super) async fn ask(
        &self,
        kind: Kind,
        resource: &str,
        headers: HeaderMap,
    ) -> Result<Response, Failure> {
        let method =
            if matches!(kind, Kind::ManifestHead | Kind::BlobHead) { Method::HEAD } else { Method::GET };
        let text = format!("{}/{}/{resource}", self.route.endpoint, self.route.repository);
        let url: Url = text.parse().map_err(|error| Failure::new(Cause::NotFound, text, error))?;
        let request = UpstreamRequest { method, url, headers, body: None };
        self.within_rate_limit(kind, self.ask_with_namespace(request).boxed()).await
    }

    /// Sends `request` unless a 429 covers it, and learns from its answer.
    pub(super) async fn within_rate_limit(
        &self,
        kind: Kind,
        request: impl Future<Output = Result<Response, Failure>> + Unpin,
    ) -> Result<Response, Failure> {
        let login = self.client_login().map(|login| login.id);
        let (scope, sent) = (Scope::new(&self.route, Subject::any(kind)).with_login(login), Instant::now());
        if let Some(until) = self.health.rate_limits.lock().blocked_until(&scope, sent) {
            return Err(self.skipped(Cause::Throttled { until }));
        }
        let mut result = request.await;
        let (mut limits, now) = (self.health.rate_limits.lock(), Instant::now());
        match &mut result {
            Err(Failure { cause: Cause::Throttled { until }, retry_after, .. }) => {
                let is_new = !limits.has_record(&scope, now);
                *until = limits.record(&scope, *retry_after, sent, now);
                if is_new {
                    let (endpoint, repository) = (&self.route.endpoint, &self.route.repository);
                    let seconds = (*until - now).as_secs();
                    tracing::warn!(%endpoint, %repository, seconds, "endpoint asked us to wait");
                }
            }
            _ => limits.record_success(&scope, sent),
        }
        result
    }

    /// Stands for a request that was not sent.
    pub(super) fn skipped(&self, cause: Cause) -> Failure {
        let why = match cause {
            Cause::Throttled { .. } => {
                "not asked, because it answered 429 Too Many Requests and the wait is not over"
            }
            _ => "not asked, because it is down",
        };
        Failure::new(cause, format!("{}/{}", self.route.endpoint, self.route.repository), why).unsent()
    }

    pub(super) async fn read_document(
        &self,
        response: &mut Response,
        buffer: &mut Buffer,
    ) -> Result<(), Failure> {
        reply::read_document(response, buffer, self.time_limit, !self.is_last_resort).await
    }

    async fn ask_with_namespace(&self, request: UpstreamRequest) -> Result<Response, Failure> {
        let Some(namespace) =
            self.route.namespace.as_ref().filter(|ns| !self.health.refused_namespaces.contains_key(*ns))
        else {
            return self.ask_url(request).await;
        };
        let mut with_namespace = request.clone();
        with_namespace.url.query_pairs_mut().append_pair("ns", namespace.as_str());
        match self.ask_url(with_namespace).await {
            Err(Failure { cause: Cause::Rejected, status: Some(StatusCode::BAD_REQUEST), .. }) => {}
            other => return other,
        }
        // openSUSE's registry refuses any query. A range may be what was refused, so it proves nothing.
        let conclusive = !request.headers.contains_key(RANGE);
        let second = self.ask_url(request).await;
        if conclusive && second.is_ok() {
            self.health.refused_namespaces.insert(namespace.clone(), ());
        }
        second
    }

    pub(super) async fn ask_url(&self, request: UpstreamRequest) -> Result<Response, Failure> {
        let result = match self.client_login() {
            Some(login) => Box::pin(self.ask_with_client_login(request, login)).await,
            None if self.requester.is_anonymous => Box::pin(self.ask_as(request, None)).await,
            None => self.ask_with_own_login(request).await,
        };
        result.map_err(|failure| failure.set_from_registry(self.route.namespace.is_none()))
    }

    /// A mirror never gets it.
    fn client_login(&self) -> Option<&ClientLogin> {
        self.requester.login.as_deref().filter(|_| self.route.namespace.is_none())
    }

    async fn ask_with_client_login(
        &self,
        request: UpstreamRequest,
        login: &ClientLogin,
    ) -> Result<Response, Failure> {
        // Each try with a wrong password counts towards a lockout, and a prefetch would make many.
        if let Some(refusal) = login.refusal.get().filter(|refusal| refusal.cause == Cause::LoginRefused) {
            return Err(refusal.clone().unsent());
        }
        let result = self.ask_as(request, Some(&login.credentials)).await;
        if let Some(refusal) = result.as_ref().err().filter(|failure| failure.cause.is_refusal()) {
            let _ = login.refusal.set(refusal.clone());
        }
        result
    }

    /// After a refusal the login is looked up afresh, in case it has just been rotated.
    async fn ask_with_own_login(&self, request: UpstreamRequest) -> Result<Response, Failure> {
        let mut login = self.upstreams.credentials(&self.route, false).await;
        let mut result = self.ask_as(request.clone(), login.credentials.as_ref()).await;
        if result.as_ref().is_err_and(|failure| failure.cause.is_refusal()) {
            let refused = std::mem::replace(&mut login, self.upstreams.credentials(&self.route, true).await);
            if login.credentials != refused.credentials {
                result = Box::pin(self.ask_as(request, login.credentials.as_ref())).await;
            }
        }
        result.map_err(|failure| self.with_advice(failure, &login))
    }

    /// Asks at a URL that the endpoint redirected to earlier. A refusal there says nothing about the login.
    pub(super) async fn ask_redirect_target(&self, request: UpstreamRequest) -> Result<Response, Failure> {
        let credentials = match self.client_login() {
            Some(login) => Some(login.credentials.clone()),
            None => self.upstreams.credentials(&self.route, false).await.credentials,
        };
        self.ask_as(request, credentials.as_ref()).await
    }

    /// Credentials go only to the endpoint's own scheme, host and port, decided anew at each hop.
    async fn ask_as(
        &self,
        mut request: UpstreamRequest,
        credentials: Option<&Credentials>,
    ) -> Result<Response, Failure> {
        let asked = request.url.clone();
        request.headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        for hop in 0..=MAX_REDIRECTS {
            let credentials = credentials.filter(|_| self.is_home(&request.url));
            let mut response = match auth::send(self, request.clone(), credentials).await {
                Ok(response) => response,
                Err(failure) if hop == 0 => return Err(failure),
                Err(mut failure) => {
                    // Storage refuses a signed URL that has expired. The registry will sign another.
                    let is_signed = request.url.query_pairs().any(|(name, _)| name != "ns");
                    if is_signed && matches!(failure.cause, Cause::Denied | Cause::Rejected) {
                        failure.cause =
                            if request.method == Method::GET { Cause::Broken } else { Cause::Rejected };
                    }
                    return Err(failure.after(&asked, "redirected to"));
                }
            };
            if self.is_loop(&response) {
                let cause = if self.upstreams.loops.is_this_process(&self.route.endpoint) {
                    Cause::Loop
                } else {
                    Cause::Rejected
                };
                return Err(Failure::at(&asked, cause, "it leads back to this pullgate"));
            }
            if response.status().is_success() {
                return Ok(response);
            }
            request.url = location(&mut response).await?;
        }
        Err(too_many_redirects(&asked))
    }

    /// For requests that carry their own login, which is dropped on leaving its origin.
    pub(super) async fn follow_redirects(&self, mut request: UpstreamRequest) -> Result<Response, Failure> {
        let asked = request.url.clone();
        for _ in 0..=MAX_REDIRECTS {
            let mut response = self.send_once(request.clone()).await?;
            if !reply::is_redirect(response.status()) {
                return Ok(response);
            }
            request.url = location(&mut response).await?;
            if request.url.origin() != asked.origin() {
                request.headers.remove(AUTHORIZATION);
                (request.method, request.body) = (Method::GET, None);
            }
        }
        Err(too_many_redirects(&asked))
    }

    pub(super) async fn send_once(&self, request: UpstreamRequest) -> Result<Response, Failure> {
        self.transmit(request).await.inspect(|_| self.health.note_answer())
    }

    pub(super) async fn transmit(&self, mut request: UpstreamRequest) -> Result<Response, Failure> {
        let (endpoint, tls) = (&self.route.endpoint, self.tls_for(&request.url));
        request.headers.insert(VIA, self.requester.via.clone());
        let path = SendOptions { tls, guarded: self.route.guarded, time_limit: self.time_limit };
        let response = send(&self.upstreams.dialer, request, &path).await?;
        self.health.note_contact();
        self.note_quota(response.headers());
        if self.is_loop(&response) && !self.route.guarded && self.is_home(response.url()) {
            self.upstreams.loops.remember(endpoint);
        }
        Ok(response)
    }

    pub(super) fn tls_for(&self, url: &Url) -> Option<Arc<TlsSettings>> {
        let routing = self.upstreams.routing.get();
        let own = host_of(url).and_then(|host| routing.registries.named_config(&host)?.tls.clone());
        own.or_else(|| routing.registries.config_for(self.route.endpoint.host())?.tls.clone())
    }

    pub(super) fn is_listed(&self, url: &Url) -> bool {
        host_of(url).is_some_and(|host| self.upstreams.routing.get().registries.lists(&host))
    }

    pub(super) fn is_home(&self, url: &Url) -> bool {
        self.health.home == Some(url.origin())
    }

    pub(super) fn is_loop(&self, response: &Response) -> bool {
        self.upstreams.loops.is_own_refusal(response.headers())
    }

    fn with_advice(&self, failure: Failure, login: &Answer) -> Failure {
        let host = self.route.endpoint.host();
        match failure.cause {
            Cause::Guarded => {
                let registry = host.clone().canonical();
                let yaml = format!("mirrors: {{\"{registry}\": {{endpoint: [\"https://{host}\"]}}}}");
                failure.with_note(format!("to allow it, add to registries.yaml: {yaml}"))
            }
            Cause::Denied | Cause::LoginRefused if let Some(problem) = &login.problem => {
                failure.with_note(problem)
            }
            Cause::Denied if login.credentials.is_none() => {
                failure.with_note(format!("it may not exist, or need a login under configs.\"{host}\".auth"))
            }
            _ => failure,
        }
    }
}

fn host_of(url: &Url) -> Option<Host> {
    url[url::Position::BeforeHost..url::Position::AfterPort].parse().ok()
}

async fn location(response: &mut Response) -> Result<Url, Failure> {
    reply::drain(response).await;
    let target = response.headers().get(LOCATION).map(|value| String::from_utf8_lossy(value.as_bytes()));
    let target = target.and_then(|target| response.url().join(&target).ok());
    let target = target.filter(|target| matches!(target.scheme(), "http" | "https"));
    target.ok_or_else(|| Failure::at(response.url(), Cause::Nonsense, "a redirect without a usable Location"))
}

fn too_many_redirects(asked: &Url) -> Failure {
    Failure::at(asked, Cause::Nonsense, format!("more than {MAX_REDIRECTS} redirects"))
}
