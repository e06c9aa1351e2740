//! HTTP in and out: routes, headers and errors.

pub mod access;
mod blobs;
mod body;
mod browser;
mod error;
mod exchange;
mod fallback;
mod gate;
mod hints;
mod listings;
mod multipart;
mod observe;
pub mod peer_server;
mod query;
mod range;
mod reads;
mod refusals;
mod reports;
mod request_id;
mod route;
mod status;
mod writes;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE, HOST, WWW_AUTHENTICATE};
use http::request::Parts;
use http::{HeaderValue, Method, Request, StatusCode};
use hyper::body::Incoming;
use tower::Service;

use self::body::{Body, RequestBody};
use self::error::ApiError;
use self::exchange::{Kind, Notes};
use self::gate::Purpose;
use self::observe::Observed;
use self::query::Query;
use self::reports::ConnectionReporter;
pub use self::reports::Reports;
use self::route::{HttpRoute, Resource};
pub use self::status::SyncStatus;
#[cfg(any(test, fuzzing))]
pub use self::{
    range::{ByteRange, parse_chunk_range},
    route::HttpRoute as ParsedRoute,
};
use crate::api::access::{Access, Tokens};
use crate::config::Reload;
use crate::net::{Client, MAX_HEADER_BYTES};
use crate::oci::{Code, Host};
use crate::proxy::RequestContext;
use crate::registry::Reader;
use crate::registry::writer::Writer;
use crate::routing::Caller;
use crate::routing::RequestedName;
use crate::storage::disk::Store;
use crate::tiers::peer::Peers;
use crate::upstream::{Passage, Requester, Upstreams};
use crate::util::task::Tasks;

type Response = http::Response<Body>;

/// Each pass finds one more endpoint that is this process.
const MAX_LOOP_DISCOVERIES: usize = 8;
const JSON: &str = "application/json";
const TEXT: &str = "text/plain; charset=utf-8";

pub struct Api {
    pub reader: Arc<Reader>,
    pub writer: Writer,
    pub store: Arc<Store>,
    pub upstreams: Arc<Upstreams>,
    /// In PEM, if pullgate has a CA of its own.
    pub authority: Arc<arc_swap::ArcSwapOption<Bytes>>,
    pub client_timeout: Duration,
    pub access: Option<Access>,
    pub tokens: Arc<Tokens>,
    pub forwards_credentials: bool,
    pub configuration: Vec<Arc<dyn Reload>>,
    pub reports: Arc<Reports>,
    pub sync: Option<Arc<SyncStatus>>,
    pub peers: Option<Arc<Peers>>,
    pub tasks: Tasks,
}

struct Connection {
    api: Arc<Api>,
    client: Client,
    reporter: Arc<ConnectionReporter>,
}

/// A request whose path names a repository.
struct Context<'a> {
    head: &'a Parts,
    query: Query<'a>,
    request: &'a mut RequestContext,
    client: &'a Client,
    forwards_credentials: bool,
}

impl crate::net::Application for Api {
    type Body = Observed;

    fn service(
        self: Arc<Self>,
        client: Client,
    ) -> impl Service<
        Request<Incoming>,
        Response = http::Response<Self::Body>,
        Error = Infallible,
        Future: Send + Unpin + 'static,
    > + Send
    + Clone
    + Unpin
    + 'static {
        let address = client.address.ip().to_canonical().to_string().into();
        let reporter = Arc::new(ConnectionReporter { client: address, reports: self.reports.clone() });
        // One count per connection, so that requests on different cores share none.
        let connection = Arc::new(Connection { api: self, client, reporter });
        tower::service_fn(move |request: Request<Incoming>| {
            let (connection, (head, body)) = (connection.clone(), request.into_parts());
            let mut exchange = connection.reporter.open(&head);
            let mut body = RequestBody::new(body, connection.api.client_timeout);
            // Boxed, so that an idle connection does not hold the room for it.
            Box::pin(async move {
                let notes = &mut exchange.notes;
                let result = connection.api.dispatch(&head, &mut body, &connection.client, notes).await;
                body.discard(&connection.api.tasks);
                Ok(Observed::reply(finish(result, &head.method, notes), exchange))
            })
        })
    }
}

impl Api {
    async fn dispatch(
        &self,
        head: &Parts,
        body: &mut RequestBody,
        client: &Client,
        notes: &mut Notes,
    ) -> Result<Response, ApiError> {
        if head_bytes(head) > MAX_HEADER_BYTES {
            let message = format!("the request's headers are over the limit of {MAX_HEADER_BYTES} bytes");
            return Err(ApiError::new(
                StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
                Code::Unsupported,
                message,
            ));
        }
        let route =
            HttpRoute::parse(head.uri.path()).map_err(|error| ApiError::bad_route(error, &head.method))?;
        notes.kind = Kind::of(&route, &head.method);
        let from_browser = browser::check(head, |host| self.reader.router.is_known_as(host));
        match route {
            HttpRoute::Repository(name, resource) => {
                from_browser?;
                let purpose = if notes.kind == Kind::Push { Purpose::Push } else { Purpose::Pull };
                // Before the login, so that a loop is found even when it would be asked for one.
                let via = self.via(head)?;
                notes.user = self.authenticate(head, client, purpose).await?;
                if self.reader.hosted.is_behind() {
                    Box::pin(self.reader.catch_up()).await;
                }
                let query = Query::of(head);
                let asked = RequestedName { name, namespace: query.host("ns")?, host: host_of(head) };
                let request =
                    notes.request.insert(RequestContext::new(Caller::Client, asked, Requester::new(via)));
                request.rights = self.rights_of(notes.user.as_deref());
                if purpose == Purpose::Pull && self.may_ask_for_logins(client) {
                    request.offer = Some(self.offer(head, client).await?);
                }
                let mut context =
                    Context { head, query, request, client, forwards_credentials: self.forwards_credentials };
                match purpose {
                    Purpose::Push => Box::pin(self.write(&mut context, &resource, body)).await,
                    // Two futures of under 1 KiB come from the allocator's thread cache, and one of both does not.
                    _ => Box::pin(self.read_past_loops(&mut context, &resource)).await,
                }
            }
            HttpRoute::Token => {
                Box::pin(async {
                    from_browser?;
                    self.token(head, client, body).await
                })
                .await
            }
            _ if !matches!(head.method, Method::GET | Method::HEAD) => {
                Err(ApiError::wrong_method(&head.method, "GET, HEAD"))
            }
            HttpRoute::Root => Box::pin(self.status_page(head, client, from_browser.err())).await,
            HttpRoute::Health => Ok(document(TEXT, "ok\n")),
            route => {
                Box::pin(async {
                    from_browser?;
                    self.general(head, client, &route).await
                })
                .await
            }
        }
    }

    async fn general(&self, head: &Parts, client: &Client, route: &HttpRoute) -> Result<Response, ApiError> {
        match route {
            HttpRoute::Metrics => Ok(self.metrics().await),
            HttpRoute::Catalog => {
                let user = self.authenticate(head, client, Purpose::Pull).await?;
                self.catalog(&Query::of(head), self.rights_of(user.as_deref())).await
            }
            HttpRoute::Authority => self
                .authority
                .load()
                .as_deref()
                .cloned()
                .map(|pem| document("application/x-pem-file", pem))
                .ok_or_else(|| {
                    ApiError::new(
                        StatusCode::NOT_FOUND,
                        Code::Unsupported,
                        "pullgate has no CA of its own with --tls off or --tls-cert",
                    )
                }),
            _ => {
                self.via(head)?;
                self.authenticate(head, client, Purpose::Ping).await?;
                let mut response = document(JSON, "{}");
                response
                    .headers_mut()
                    .extend(self.ping_challenge(head, client).map(|it| (WWW_AUTHENTICATE, it)));
                Ok(response)
            }
        }
    }

    async fn read_past_loops(
        &self,
        context: &mut Context<'_>,
        resource: &Resource,
    ) -> Result<Response, ApiError> {
        let mut passes = 0;
        loop {
            passes += 1;
            match self.read(context, resource).await {
                // An endpoint has turned out to be this process, so the name now resolves differently.
                Err(error) if error.found_loop() && passes < MAX_LOOP_DISCOVERIES => {}
                result => return result.map_err(|error| self.with_hint(context, error)),
            }
        }
    }

    /// The `Via` for requests made on this one's behalf.
    fn via(&self, head: &Parts) -> Result<HeaderValue, ApiError> {
        match self.upstreams.loops.passage(&head.headers) {
            Passage::Onward(via) => Ok(via),
            Passage::FromSelf(name) => Err(ApiError::looped().with(crate::upstream::LOOP_HEADER, name)),
            Passage::Circular => Err(ApiError::looped()),
        }
    }
}

fn finish(result: Result<Response, ApiError>, method: &Method, notes: &mut Notes) -> Response {
    let mut response = result.unwrap_or_else(|error| {
        (notes.error, notes.fallback) = (Some(error.to_string()), error.fallback);
        error.into_response()
    });
    // Clients look for this when they ping. Content does without it.
    if !matches!(notes.kind, Kind::Manifest | Kind::Blob) || notes.error.is_some() {
        let version = HeaderValue::from_static("registry/2.0");
        response.headers_mut().insert("docker-distribution-api-version", version);
    }
    if method == Method::HEAD {
        *response.body_mut() = Body::Empty;
    }
    response
}

/// What the client calls this server.
fn host_of(head: &Parts) -> Option<Host> {
    head.uri.authority().map(|it| it.as_str()).or_else(|| head.headers.get(HOST)?.to_str().ok())?.parse().ok()
}

/// hyper's own limit lets through whatever arrives in one read.
fn head_bytes(head: &Parts) -> usize {
    let headers = head.headers.iter().map(|(name, value)| name.as_str().len() + value.len() + 4);
    headers.sum::<usize>() + head.uri.path_and_query().map_or(0, |target| target.as_str().len())
}

fn document(content_type: &'static str, bytes: impl Into<Bytes>) -> Response {
    let bytes = bytes.into();
    let length = HeaderValue::from(bytes.len());
    let mut response = Response::new(Body::Full(bytes));
    response
        .headers_mut()
        .extend([(CONTENT_TYPE, HeaderValue::from_static(content_type)), (CONTENT_LENGTH, length)]);
    response
}

/// For text built from validated names, digests and numbers.
fn header_value(text: impl std::fmt::Display) -> HeaderValue {
    HeaderValue::try_from(text.to_string()).unwrap_or(HeaderValue::from_static(""))
}
