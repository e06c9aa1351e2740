//! Answers challenges, with one token fetch for each scope however many requests need it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use http::header::AUTHORIZATION;
use http::{HeaderValue, StatusCode};
use quick_cache::sync::Cache;
use reqwest::Response;
use tokio::sync::{Mutex, RwLock};
use tokio::time::{Instant, timeout};
use url::{Origin, Url};

use super::EndpointClient;
use super::token;
use crate::config::{Credentials, Endpoint};
use crate::oci::Repository;
use crate::routing::Route;
use crate::upstream::LoginId;
use crate::upstream::challenge::{Bearer, Challenge};
use crate::upstream::failure::{Cause, Failure};
use crate::upstream::reply;
use crate::upstream::transport::UpstreamRequest;
use crate::util::memo::Memo;

/// At a few kilobytes a token, a few megabytes in all.
const MAX_SESSIONS: usize = 1024;
/// Others can use up each new token first, but not for ever.
const MAX_TOKENS_PER_REQUEST: usize = 32;
/// How long to wait to learn whether a refused token worked for another request.
const VERDICT_TIME: Duration = Duration::from_secs(1);

/// The origin differs from the endpoint's after a redirect. A new login gets a new token.
type SessionKey = (Endpoint, Origin, Repository, Option<LoginKey>, Access);

/// What a token must allow.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub enum Access {
    #[default]
    Pull,
    /// With the repository that a blob is mounted from.
    Push(Option<Repository>),
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum LoginKey {
    Own(Credentials),
    Client(LoginId),
}

pub struct Logins(Cache<SessionKey, Arc<Mutex<Session>>>);

impl Default for Logins {
    fn default() -> Self {
        Self(Cache::new(MAX_SESSIONS))
    }
}

impl Logins {
    /// Makes the next request with a client's login fetch a new token, since an old one outlives its password.
    pub fn forget_token(&self, route: &Route, login: LoginId) {
        let is_that = |(_, _, repository, key, _): &SessionKey| {
            *repository == route.repository && *key == Some(LoginKey::Client(login))
        };
        self.0.retain(|key, _| !is_that(key));
    }
}

/// Locked while a token is fetched, so that others wait for that one.
#[derive(Default)]
struct Session {
    challenge: Option<Bearer>,
    token: Option<Arc<Token>>,
    failure: Option<(Instant, Failure)>,
}

struct Token {
    header: HeaderValue,
    fetched: Instant,
    renew_at: Instant,
    has_worked: AtomicBool,
    /// Held by each request that awaits an answer to this token.
    in_use: RwLock<()>,
}

impl Token {
    /// Whether a newer token could fare better than this one, which has just been refused.
    async fn is_worth_replacing(&self, request_began: Instant) -> bool {
        if self.fetched >= request_began && !self.has_worked.load(Relaxed) {
            let _ = timeout(VERDICT_TIME, self.in_use.write()).await;
        }
        self.fetched < request_began || self.has_worked.load(Relaxed)
    }
}

struct Login<'a> {
    client: &'a EndpointClient,
    url: &'a Url,
    credentials: Option<&'a Credentials>,
    key: SessionKey,
    began: Instant,
}

/// Sends one request, and again with whatever login the server asks for. Does not follow redirects.
pub async fn send(
    client: &EndpointClient,
    request: UpstreamRequest,
    credentials: Option<&Credentials>,
) -> Result<Response, Failure> {
    let client_login = client.requester.login_id();
    let key = (
        client.route.endpoint.clone(),
        request.url.origin(),
        client.route.repository.clone(),
        credentials.map(|own| client_login.map_or_else(|| LoginKey::Own(own.clone()), LoginKey::Client)),
        client.access.clone(),
    );
    let login = Login { client, url: &request.url, credentials, key, began: Instant::now() };
    let basic = credentials.and_then(token::basic);
    let mut use_basic = basic.is_some() && client.health.wants_basic.load(Relaxed);
    let mut token = if use_basic { None } else { login.token(None, None).await? };

    for _ in 0..MAX_TOKENS_PER_REQUEST {
        let authorization =
            if use_basic { basic.clone() } else { token.as_ref().map(|it| it.header.clone()) };
        let mut attempt = request.clone();
        attempt.headers.extend(authorization.clone().map(|value| (AUTHORIZATION, value)));
        let in_use = token.as_ref().and_then(|token| token.in_use.try_read().ok());
        let mut response = client.send_once(attempt).await?;
        let status = response.status();
        let is_refusal = matches!(status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN);
        token.iter().filter(|_| !is_refusal).for_each(|token| token.has_worked.store(true, Relaxed));
        drop(in_use);
        if status.is_success() || reply::is_redirect(status) || client.is_loop(&response) {
            return Ok(response);
        }

        match (reply::challenge(&response), &token) {
            (Some(Challenge::Basic), _) if basic.is_some() && !use_basic => {
                reply::drain(&mut response).await;
                (use_basic, token) = (true, None);
            }
            (Some(Challenge::Bearer(bearer)), None) => {
                reply::drain(&mut response).await;
                (use_basic, token) = (false, login.token(Some(bearer), None).await?);
            }
            (challenge, Some(refused))
                if status == StatusCode::UNAUTHORIZED && refused.is_worth_replacing(login.began).await =>
            {
                reply::drain(&mut response).await;
                let bearer = challenge
                    .and_then(|it| if let Challenge::Bearer(bearer) = it { Some(bearer) } else { None });
                token = login.token(bearer, Some(refused)).await?;
            }
            _ => {
                let mut failure =
                    reply::failure(response, &token::secrets(credentials, authorization.as_ref())).await;
                if use_basic && client_login.is_some() && status == StatusCode::UNAUTHORIZED {
                    failure.cause = Cause::LoginRefused;
                }
                return Err(failure);
            }
        }
        if credentials.is_some() {
            client.health.wants_basic.store(use_basic, Relaxed);
        }
    }
    Err(Failure::at(&request.url, Cause::Broken, "every new token was refused"))
}

impl Login<'_> {
    /// A current token other than `refused`, or none if this server has never asked for one.
    async fn token(
        &self,
        challenge: Option<Bearer>,
        refused: Option<&Arc<Token>>,
    ) -> Result<Option<Arc<Token>>, Failure> {
        let sessions = &self.client.upstreams.logins.0;
        let session = match challenge {
            Some(_) => Some(sessions.get_or_make(&self.key, Arc::default)),
            None => sessions.get(&self.key),
        };
        let Some(session) = session else { return Ok(None) };
        let mut session = session.lock().await;
        if let Some(token) = &session.token
            && Instant::now() < token.renew_at
            && !refused.is_some_and(|refused| Arc::ptr_eq(refused, token))
        {
            return Ok(Some(token.clone()));
        }
        if let Some((failed, failure)) = &session.failure
            && *failed >= self.began
        {
            return Err(failure.clone());
        }
        let Some(challenge) = challenge.or(session.challenge.take()) else { return Ok(None) };
        session.token = None;
        // After a failure the challenge stays forgotten, in case the server's has changed.
        let name = self.client.route.server_side_name();
        let scopes = match &self.client.access {
            Access::Pull => vec![challenge.pull_scope(&name)],
            Access::Push(source) => {
                let source = source.iter().map(|source| format!("repository:{source}:pull"));
                [format!("repository:{name}:pull,push")].into_iter().chain(source).collect()
            }
        };
        let issued = token::fetch(self.client, self.url, &challenge, &scopes, self.credentials).await;
        let issued =
            issued.inspect_err(|failure| session.failure = Some((Instant::now(), failure.clone())))?;
        let now = Instant::now();
        session.challenge = Some(challenge);
        session.token = Some(Arc::new(Token {
            header: issued.header,
            fetched: now,
            renew_at: now + issued.lifetime * 9 / 10,
            has_worked: AtomicBool::new(false),
            in_use: RwLock::new(()),
        }));
        Ok(session.token.clone())
    }
}
