//! HTTP in and out: routes, headers and errors.

mod access_log;
mod body;
mod error;
mod query;
mod range;
mod reads;
mod route;
mod writes;

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE, HOST};
use http::request::Parts;
use http::{HeaderValue, Method, Request, StatusCode};
use hyper::body::Incoming;
use tower::{Service, ServiceBuilder};

use self::access_log::{AccessLogLayer, Notes};
use self::body::{Body, RequestBody};
use self::error::ApiError;
use self::query::Query;
use self::route::{Resource, Route};
#[cfg(any(test, fuzzing))]
pub use self::{
    range::{ByteRange, parse_chunk_range},
    route::Route as ParsedRoute,
};
use crate::listen::MAX_HEADER_BYTES;
use crate::oci::{Code, Name};
use crate::pull::{Call, Puller, Trace};
use crate::push::Pusher;
use crate::resolve::Asked;
use crate::store::Store;
use crate::upstream::{Passage, Upstreams};
use crate::zero_copy::Mappings;

type Response = http::Response<Body>;

/// Each pass finds one more endpoint that is this process.
const MAX_LOOP_DISCOVERIES: usize = 8;
const JSON: &str = "application/json";
const TEXT: &str = "text/plain; charset=utf-8";

pub struct Api {
    pub puller: Arc<Puller>,
    pub pusher: Pusher,
    pub store: Arc<Store>,
    pub upstreams: Arc<Upstreams>,
    /// In PEM, if pullgate has a CA of its own.
    pub authority: Option<Bytes>,
    pub client_timeout: Duration,
}

/// A request whose path names a repository.
struct Context<'a> {
    head: &'a Parts,
    query: Query<'a>,
    call: Call,
    /// Present if the connection can send files without copying them.
    mappings: Option<&'a Mappings>,
}

impl crate::listen::Application for Api {
    type Body = access_log::Logged;

    fn service(
        self: Arc<Self>,
        client: SocketAddr,
        mappings: Option<Mappings>,
    ) -> impl Service<
        Request<Incoming>,
        Response = http::Response<Self::Body>,
        Error = Infallible,
        Future: Send + 'static,
    > + Clone
    + Send
    + 'static {
        ServiceBuilder::new().layer(AccessLogLayer::new(client)).service_fn(move |request| {
            let (api, mappings) = (self.clone(), mappings.clone());
            async move { Ok(api.respond(request, mappings.as_ref()).await) }
        })
    }
}

impl Api {
    async fn respond(&self, request: Request<Incoming>, mappings: Option<&Mappings>) -> (Response, Notes) {
        let (head, body) = request.into_parts();
        let mut body = RequestBody::new(body, self.client_timeout);
        let mut notes = Notes::default();
        let result = match Route::parse(head.uri.path()) {
            _ if head_bytes(&head) > MAX_HEADER_BYTES => Err(ApiError::new(
                StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
                Code::Unsupported,
                format!("the request's headers are over the limit of {MAX_HEADER_BYTES} bytes"),
            )),
            Ok(Route::Repository(name, resource)) => {
                self.repository(&head, name, &resource, &mut body, mappings, &mut notes.trace).await
            }
            Ok(route) => Box::pin(self.general(&head, &route)).await,
            Err(error) => Err(ApiError::bad_route(error, &head.method)),
        };
        body.discard();
        let mut response = result.unwrap_or_else(|error| {
            notes.error = Some(error.to_string());
            error.into_response()
        });
        response
            .headers_mut()
            .insert("docker-distribution-api-version", const { HeaderValue::from_static("registry/2.0") });
        if head.method == Method::HEAD {
            *response.body_mut() = Body::Empty;
        }
        (response, notes)
    }

    async fn general(&self, head: &Parts, route: &Route) -> Result<Response, ApiError> {
        if !matches!(head.method, Method::GET | Method::HEAD) {
            return Err(ApiError::wrong_method(&head.method, "GET, HEAD"));
        }
        match route {
            Route::Root => Ok(document(TEXT, "pullgate: an OCI registry. The API is at /v2/.\n")),
            Route::Ping => self.via(head).map(|_| document(JSON, "{}")),
            Route::Catalog => self.catalog(&Query::of(head)).await,
            Route::Authority => {
                self.authority.clone().map(|pem| document("application/x-pem-file", pem)).ok_or_else(|| {
                    ApiError::new(
                        StatusCode::NOT_FOUND,
                        Code::Unsupported,
                        "pullgate has no CA of its own with --tls off or --tls-cert",
                    )
                })
            }
            Route::Health | Route::Repository(..) => Ok(document(TEXT, "ok\n")),
        }
    }

    async fn repository(
        &self,
        head: &Parts,
        name: Name,
        resource: &Resource,
        body: &mut RequestBody,
        mappings: Option<&Mappings>,
        trace: &mut Trace,
    ) -> Result<Response, ApiError> {
        let query = Query::of(head);
        let host =
            head.uri.authority().map(|it| it.as_str()).or_else(|| head.headers.get(HOST)?.to_str().ok());
        let asked =
            Asked { name, namespace: query.namespace()?, host: host.and_then(|host| host.parse().ok()) };
        let call = Call { asked, via: self.via(head)?, trace: Trace::default() };
        let mut context = Context { head, query, call, mappings };

        let is_read = matches!(head.method, Method::GET | Method::HEAD)
            && !matches!(resource, Resource::NewUpload | Resource::Upload(_));
        let mut passes = 0;
        let result = loop {
            let result = match is_read {
                true => self.read(&mut context, resource).await,
                false => break Box::pin(self.write(&mut context, resource, body)).await,
            };
            passes += 1;
            // An endpoint has turned out to be this process, so the name now resolves differently.
            if passes == MAX_LOOP_DISCOVERIES || !result.as_ref().is_err_and(ApiError::found_loop) {
                break result;
            }
        };
        *trace = context.call.trace;
        result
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
