//! Asks clients for a login where one is required, and gives out tokens.

mod forwarded;

use http::header::{AUTHORIZATION, CACHE_CONTROL, RETRY_AFTER, WWW_AUTHENTICATE};
use http::request::Parts;
use http::{HeaderValue, Method, StatusCode};

pub use self::forwarded::{public_host, scheme_of};
use super::body::RequestBody;
use super::error::ApiError;
use super::query::Query;
use super::{Api, JSON, Response, document, header_value};
use crate::api::access::{Access, Login, TOKEN_LIFETIME};
use crate::net::Client;
use crate::oci::Code;

const BASIC: HeaderValue = HeaderValue::from_static("Basic realm=\"pullgate\"");
const MAX_FORM_BYTES: usize = 16 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// `/v2/`, from which clients learn how to log in.
    Ping,
    Pull,
    Push,
    /// The status page, in a browser.
    Look,
}

impl Api {
    /// The user's name, if the request gave one and it mattered.
    pub(super) async fn authenticate(
        &self,
        head: &Parts,
        client: &Client,
        purpose: Purpose,
    ) -> Result<Option<String>, ApiError> {
        match &self.access {
            Some(access) if !(client.is_certified || (access.anonymous_pull && purpose == Purpose::Pull)) => {
                Box::pin(demand_login(access, head, client, purpose)).await
            }
            _ => Ok(None),
        }
    }

    /// The token endpoint of Docker's bearer flow, by GET with a Basic login or by OAuth's POST.
    pub(super) async fn token(
        &self,
        head: &Parts,
        client: &Client,
        body: &mut RequestBody,
    ) -> Result<Response, ApiError> {
        let access = self.access.as_ref().filter(|access| uses_tokens(access));
        let access = access.ok_or_else(|| {
            ApiError::new(StatusCode::NOT_FOUND, Code::Unsupported, "this pullgate gives out no tokens")
        })?;
        let (login, scopes) = match head.method {
            Method::GET => (identify(access, head, client).await, Query::of(head).all("scope")),
            Method::POST => {
                let form = body
                    .collect(MAX_FORM_BYTES)
                    .await
                    .ok()
                    .and_then(Result::ok)
                    .map(|form| form.to_bytes())
                    .unwrap_or_default();
                let field = |wanted: &str| {
                    form_urlencoded::parse(&form)
                        .find(|(name, _)| name == wanted)
                        .map(|(_, value)| value.into_owned())
                };
                let login = match (field("username"), field("password")) {
                    (Some(user), Some(password)) => {
                        access.log_in(&user, password.as_bytes(), client.address.ip()).await
                    }
                    _ => Login::Absent,
                };
                (login, field("scope").into_iter().collect())
            }
            _ => return Err(ApiError::wrong_method(&head.method, "GET, POST")),
        };
        // dockerd offers its Docker Hub login to mirrors, and must still be able to pull.
        let only_pulls = !scopes.is_empty()
            && scopes.iter().flat_map(|scope| scope.split([' ', '+'])).all(|scope| scope.ends_with(":pull"));
        let token = match login {
            Login::User(user) => access.token(Some(&user)),
            Login::Absent | Login::Anonymous => access.token(None),
            Login::Wrong | Login::Unchecked if only_pulls => access.token(None),
            refused => return Err(refusal(&refused, BASIC)),
        };
        let reply = serde_json::json!({"token": token, "access_token": token, "expires_in": TOKEN_LIFETIME.as_secs()});
        let mut response = document(JSON, reply.to_string());
        response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
        Ok(response)
    }
}

fn uses_tokens(access: &Access) -> bool {
    access.anonymous_pull && access.takes_passwords()
}

async fn identify(access: &Access, head: &Parts, client: &Client) -> Login {
    access
        .identify(head.headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()), client.address.ip())
        .await
}

async fn demand_login(
    access: &Access,
    head: &Parts,
    client: &Client,
    purpose: Purpose,
) -> Result<Option<String>, ApiError> {
    let may_be_nobody = access.anonymous_pull && purpose == Purpose::Ping;
    if !access.takes_passwords() {
        let message = "this pullgate needs a client certificate, over HTTPS";
        return match purpose {
            _ if may_be_nobody => Ok(None),
            // Clients take any other answer to a ping to mean that this is not a registry.
            Purpose::Ping => Err(ApiError::new(StatusCode::UNAUTHORIZED, Code::Unauthorized, message)
                .with(WWW_AUTHENTICATE, BASIC)),
            _ => Err(ApiError::new(StatusCode::FORBIDDEN, Code::Denied, message)),
        };
    }
    match identify(access, head, client).await {
        Login::User(user) => Ok(Some(user)),
        Login::Anonymous if may_be_nobody => Ok(None),
        login if uses_tokens(access) && purpose != Purpose::Look => {
            Err(refusal(&login, bearer_challenge(head, client, &login)))
        }
        login => Err(refusal(&login, BASIC)),
    }
}

/// The realm is the one place where we must say what the client calls us.
fn bearer_challenge(head: &Parts, client: &Client, login: &Login) -> HeaderValue {
    let Some(host) = public_host(head) else { return BASIC };
    let error = match login {
        Login::Anonymous => ",error=\"insufficient_scope\"",
        Login::Wrong => ",error=\"invalid_token\"",
        _ => "",
    };
    header_value(format_args!(
        "Bearer realm=\"{}://{host}/v2/token\",service=\"pullgate\"{error}",
        scheme_of(head, client)
    ))
}

fn refusal(login: &Login, challenge: HeaderValue) -> ApiError {
    let message = match login {
        Login::Unchecked => {
            let message = "too many logins are waiting to be checked; try again shortly";
            return ApiError::new(StatusCode::TOO_MANY_REQUESTS, Code::TooManyRequests, message)
                .with(RETRY_AFTER, 1.into());
        }
        Login::Wrong => "the login was not accepted",
        _ => "this needs a login",
    };
    ApiError::new(StatusCode::UNAUTHORIZED, Code::Unauthorized, message).with(WWW_AUTHENTICATE, challenge)
}
