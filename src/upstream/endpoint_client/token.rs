//! Fetches a bearer token.

use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue, Method};
use serde_json::Value;
use url::Url;

use super::EndpointClient;
use crate::config::Credentials;
use crate::upstream::challenge::Bearer;
use crate::upstream::failure::{Cause, Failure};
use crate::upstream::reply;
use crate::upstream::transport::{Body, UpstreamRequest};
use crate::util::buffer::Buffer;

const MAX_REPLY_BYTES: usize = 256 << 10;
const MAX_TOKEN_BYTES: usize = 32 << 10;
/// What the token specification says to assume.
const DEFAULT_LIFETIME: Duration = Duration::from_secs(60);
const MAX_LIFETIME: Duration = Duration::from_secs(24 * 3600);

pub struct Issued {
    pub header: HeaderValue,
    pub lifetime: Duration,
}

pub fn basic(credentials: &Credentials) -> Option<HeaderValue> {
    let Credentials::Password { username, password } = credentials else { return None };
    sensitive(&format!("Basic {}", STANDARD.encode(format!("{username}:{}", password.expose()))))
}

/// What a server must not get into our messages by echoing it.
pub fn secrets(credentials: Option<&Credentials>, authorization: Option<&HeaderValue>) -> Vec<String> {
    let sent = authorization.and_then(|value| value.to_str().ok()?.split_once(' ')).map(|(_, secret)| secret);
    let configured = credentials.map(|credentials| match credentials {
        Credentials::Password { password: secret, .. } | Credentials::IdentityToken(secret) => {
            secret.expose()
        }
    });
    // Blanking a very short one would point at it, by mangling the words around it.
    sent.into_iter().chain(configured).filter(|secret| secret.len() >= 4).map(str::to_owned).collect()
}

fn sensitive(text: &str) -> Option<HeaderValue> {
    let mut value = HeaderValue::from_str(text).ok()?;
    value.set_sensitive(true);
    Some(value)
}

/// `asked` is the URL that drew the challenge. A token without `scopes` only proves the login.
pub async fn fetch(
    client: &EndpointClient,
    asked: &Url,
    challenge: &Bearer,
    scopes: &[String],
    credentials: Option<&Credentials>,
) -> Result<Issued, Failure> {
    let realm = asked.join(&challenge.realm).ok().filter(|realm| matches!(realm.scheme(), "http" | "https"));
    let realm =
        realm.ok_or_else(|| Failure::at(asked, Cause::Nonsense, "the challenge's realm is not a URL"))?;
    if credentials.is_some()
        && asked.scheme() == "https"
        && realm.scheme() == "http"
        && !client.is_listed(&realm)
    {
        let why =
            "the login would travel unencrypted; to allow that, name the token server's host under configs";
        return Err(Failure::at(&realm, Cause::LoginRefused, why).after(asked, "token from"));
    }
    let request = request(realm, challenge, scopes, credentials);
    let secrets = secrets(credentials, request.headers.get(AUTHORIZATION));
    let exchange = async {
        let mut response = client.follow_redirects(request).await?;
        if !response.status().is_success() {
            let mut failure = reply::failure(response, &secrets).await;
            failure.cause = match (failure.cause, failure.status.take().map(|status| status.as_u16())) {
                (_, Some(400 | 401)) if credentials.is_some() => Cause::LoginRefused,
                // Some token servers answer for an unknown repository; a page means there is no server.
                (Cause::NotFound, _) if !failure.to_string().contains("UNKNOWN") => Cause::Nonsense,
                (cause, _) => cause,
            };
            return Err(failure);
        }
        let mut body = Buffer::new(MAX_REPLY_BYTES);
        client.read_document(&mut response, &mut body).await?;
        parse(body.as_slice())
            .ok_or_else(|| Failure::at(response.url(), Cause::Nonsense, "the reply holds no token"))
    };
    exchange.await.map_err(|failure| failure.after(asked, "token from"))
}

fn request(
    mut url: Url,
    challenge: &Bearer,
    scopes: &[String],
    credentials: Option<&Credentials>,
) -> UpstreamRequest {
    // OAuth takes them in one field, and a GET takes one in each.
    let joined = Vec::from_iter((!scopes.is_empty()).then(|| scopes.join(" ")));
    let scopes = if matches!(credentials, Some(Credentials::IdentityToken(_))) { &joined } else { scopes };
    let mut fields = Vec::from_iter(scopes.iter().map(|scope| ("scope", scope.as_str())));
    fields.extend(challenge.service.as_deref().map(|service| ("service", service)));
    let mut headers = HeaderMap::new();
    if let Some(Credentials::IdentityToken(token)) = credentials {
        fields.extend([
            ("grant_type", "refresh_token"),
            ("client_id", "pullgate"),
            ("refresh_token", token.expose()),
        ]);
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/x-www-form-urlencoded"));
        let form = form_urlencoded::Serializer::new(String::new()).extend_pairs(fields).finish();
        return UpstreamRequest { method: Method::POST, url, headers, body: Some(Body::Whole(form.into())) };
    }
    url.query_pairs_mut().extend_pairs(fields);
    headers.extend(credentials.and_then(basic).map(|value| (AUTHORIZATION, value)));
    UpstreamRequest { method: Method::GET, url, headers, body: None }
}

pub fn parse(body: &[u8]) -> Option<Issued> {
    let reply: Value = serde_json::from_slice(body).ok()?;
    let mut tokens = ["token", "access_token"].into_iter().filter_map(|field| reply.get(field)?.as_str());
    let token = tokens.find(|token| (1..=MAX_TOKEN_BYTES).contains(&token.len()))?;
    let seconds =
        reply.get("expires_in").and_then(|value| value.as_f64().or_else(|| value.as_str()?.parse().ok()));
    let lifetime =
        seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).filter(|time| !time.is_zero());
    Some(Issued {
        header: sensitive(&format!("Bearer {}", token.trim()))?,
        lifetime: lifetime.unwrap_or(DEFAULT_LIFETIME).min(MAX_LIFETIME),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn token_replies_vary() {
        for (body, seconds) in [
            (r#"{"token":"t"}"#, 60),
            (r#"{"token":"","access_token":"t","expires_in":"300"}"#, 300),
            (r#"{"token":"t","expires_in":-1}"#, 60),
            (r#"{"token":"t","expires_in":1e15}"#, 86400),
        ] {
            let issued = parse(body.as_bytes()).unwrap();
            assert_eq!((issued.header.to_str().unwrap(), issued.lifetime.as_secs()), ("Bearer t", seconds));
        }
        for body in ["<html>", "[]", r#"{"token":"a\nb"}"#] {
            assert!(parse(body.as_bytes()).is_none(), "{body}");
        }
    }
}
