//! Asks clients for a login to pullgate itself, where one is required.

mod forwarded;
mod offers;
mod token_route;

use http::header::{AUTHORIZATION, RETRY_AFTER, WWW_AUTHENTICATE};
use http::request::Parts;
use http::{HeaderName, HeaderValue, StatusCode};

pub use self::forwarded::{public_host, scheme_of};
use super::error::ApiError;
use super::fallback::Fallback;
use super::{Api, header_value};
use crate::api::access::{Access, Login};
use crate::net::Client;
use crate::oci::Code;
use crate::policy::Rights;

const BASIC: HeaderValue = HeaderValue::from_static("Basic realm=\"pullgate\"");
/// A node's login, which leaves `Authorization` free for the pod's.
const NODE_AUTHORIZATION: HeaderName = HeaderName::from_static("pullgate-authorization");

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
            Some(_) if client.certified_as.is_some() => Ok(client.certified_as.clone()),
            Some(access) if !(access.anonymous_pull && purpose == Purpose::Pull) => {
                Box::pin(self.demand_login(access, head, client, purpose)).await
            }
            _ => Ok(None),
        }
    }

    /// `None` unless the policy has `users`.
    pub(super) fn rights_of(&self, user: Option<&str>) -> Option<Rights> {
        let may_pull_all = self.access.as_ref()?.anonymous_pull;
        self.reader.admission.policy.get().rights_of(user, may_pull_all)
    }

    async fn demand_login(
        &self,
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
                _ => Err(forbidden(message)),
            };
        }
        let is_node = head.headers.contains_key(NODE_AUTHORIZATION);
        match identify(access, head, if is_node { NODE_AUTHORIZATION } else { AUTHORIZATION }, client).await {
            Login::User(user) => Ok(Some(user)),
            Login::Anonymous if may_be_nobody => Ok(None),
            Login::Unchecked => Err(refusal(&Login::Unchecked, BASIC)),
            _ if is_node => Err(forbidden("the node's login in Pullgate-Authorization was not accepted")),
            // containerd would answer a challenge with the pod's secret.
            _ if purpose == Purpose::Pull && self.forwards_credentials && !client.may_send_passwords() => {
                Err(forbidden(
                    "this needs a login, which pullgate asks for only over HTTPS or from its own node",
                ))
            }
            login if uses_tokens(access) && purpose != Purpose::Look => {
                let error = match login {
                    Login::Anonymous => Some("insufficient_scope"),
                    Login::Wrong => Some("invalid_token"),
                    _ => None,
                };
                Err(refusal(&login, bearer_challenge(head, client, ("", ""), error)))
            }
            login => Err(refusal(&login, BASIC)),
        }
    }
}

fn uses_tokens(access: &Access) -> bool {
    access.anonymous_pull && access.takes_passwords()
}

async fn identify(access: &Access, head: &Parts, header: HeaderName, client: &Client) -> Login {
    access.identify(head.headers.get(header).and_then(|value| value.to_str().ok()), client.address.ip()).await
}

/// The realm is the one place where we must say what the client calls us. `query` goes into the realm, and
/// `scope` after it.
fn bearer_challenge(
    head: &Parts,
    client: &Client,
    (query, scope): (&str, &str),
    error: Option<&str>,
) -> HeaderValue {
    let Some(host) = public_host(head) else { return BASIC };
    let error = error.map(|error| format!(",error=\"{error}\"")).unwrap_or_default();
    header_value(format_args!(
        "Bearer realm=\"{}://{host}/v2/token{query}\",service=\"pullgate\"{scope}{error}",
        scheme_of(head, client)
    ))
}

fn forbidden(message: &str) -> ApiError {
    ApiError::new(StatusCode::FORBIDDEN, Code::Denied, message).falling_back(Fallback::NodeLogin)
}

fn refusal(login: &Login, challenge: HeaderValue) -> ApiError {
    let challenge = |message| {
        ApiError::new(StatusCode::UNAUTHORIZED, Code::Unauthorized, message).with(WWW_AUTHENTICATE, challenge)
    };
    match login {
        Login::Unchecked => {
            let message = "too many logins are waiting to be checked; try again shortly";
            ApiError::new(StatusCode::TOO_MANY_REQUESTS, Code::TooManyRequests, message)
                .with(RETRY_AFTER, 1.into())
                .falling_back(Fallback::Busy)
        }
        Login::Wrong => challenge("the login was not accepted").falling_back(Fallback::NodeLogin),
        _ => challenge("this needs a login"),
    }
}
