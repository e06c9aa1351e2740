//! With `--forward-credentials`: asks clients for their logins to registries, and reads them.

use http::HeaderValue;
use http::header::AUTHORIZATION;
use http::request::Parts;

use super::{BASIC, bearer_challenge, identify, refusal};
use crate::api::Api;
use crate::api::access::Login;
use crate::api::error::ApiError;
use crate::config::Credentials;
use crate::net::Client;
use crate::oci::{Host, Name};
use crate::proxy::Offer;

fn authorization<'a>(head: &'a Parts, wanted_scheme: &str) -> Option<&'a str> {
    let (scheme, value) = head.headers.get(AUTHORIZATION)?.to_str().ok()?.trim().split_once(' ')?;
    scheme.eq_ignore_ascii_case(wanted_scheme).then(|| value.trim())
}

pub(super) fn basic_login(head: &Parts) -> Option<Credentials> {
    // Some clients send an empty one for "nobody".
    authorization(head, "basic").filter(|&encoded| encoded != "Og==").and_then(Credentials::from_base64)
}

impl Api {
    pub(in crate::api) fn may_ask_for_logins(&self, client: &Client) -> bool {
        self.forwards_credentials && client.may_send_passwords()
    }

    pub(in crate::api) async fn offer(&self, head: &Parts, client: &Client) -> Result<Offer, ApiError> {
        if !head.headers.contains_key(AUTHORIZATION) {
            return Ok(Offer::Nothing);
        }
        match authorization(head, "bearer").and_then(|token| self.tokens.open(token)) {
            Some(offer) => Ok(offer),
            None => Box::pin(self.unsealed_offer(head, client)).await,
        }
    }

    async fn unsealed_offer(&self, head: &Parts, client: &Client) -> Result<Offer, ApiError> {
        Ok(match (basic_login(head), &self.access) {
            (Some(login), _) if self.own_user(&login, client).await?.is_some() => Offer::Anonymous,
            (Some(login), _) => Offer::Login(login, None),
            (None, Some(access)) => match identify(access, head, AUTHORIZATION, client).await {
                Login::User(_) | Login::Anonymous => Offer::Anonymous,
                _ => Offer::Nothing,
            },
            (None, None) => Offer::Nothing,
        })
    }

    /// Set if `--htpasswd` accepts the login, which is then never sent to a registry.
    pub(super) async fn own_user<'a>(
        &self,
        login: &'a Credentials,
        client: &Client,
    ) -> Result<Option<&'a str>, ApiError> {
        let (Some(access), Credentials::Password { username, password }) = (&self.access, login) else {
            return Ok(None);
        };
        let is_ours = access.recognises(username, password.expose().as_bytes(), client.address.ip()).await;
        Ok(is_ours.ok_or_else(|| refusal(&Login::Unchecked, BASIC))?.then_some(username))
    }

    /// containerd's token request does not name the registry, so the realm does. It gives up at a second `error`.
    pub(in crate::api) fn login_challenge(
        head: &Parts,
        client: &Client,
        registry: &Host,
        requested: &Name,
        is_final: bool,
    ) -> HeaderValue {
        let query = form_urlencoded::Serializer::for_suffix("?".to_owned(), 1)
            .append_pair("registry", registry.as_str())
            .finish();
        let stale_token = head.headers.contains_key(AUTHORIZATION).then_some("invalid_token");
        let error = if is_final { Some("insufficient_scope") } else { stale_token };
        bearer_challenge(head, client, (&query, &format!(",scope=\"repository:{requested}:pull\"")), error)
    }

    /// Podman and CRI-O learn only from the ping how to log in, whatever its status.
    pub(in crate::api) fn ping_challenge(&self, head: &Parts, client: &Client) -> Option<HeaderValue> {
        self.may_ask_for_logins(client).then(|| bearer_challenge(head, client, ("", ""), None))
    }
}
