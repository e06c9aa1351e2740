//! `/v2/token`: Docker's bearer flow, by GET with a Basic login or by OAuth's POST. It never dials an upstream.

use http::header::{AUTHORIZATION, CACHE_CONTROL};
use http::request::Parts;
use http::{HeaderValue, Method, StatusCode};

use super::offers::basic_login;
use super::{BASIC, identify, refusal, uses_tokens};
use crate::api::access::{Access, Login, TOKEN_LIFETIME};
use crate::api::body::RequestBody;
use crate::api::error::ApiError;
use crate::api::query::Query;
use crate::api::{Api, JSON, Response, document, host_of};
use crate::config::{Credentials, Secret};
use crate::net::Client;
use crate::oci::{Code, Host, Name};

const MAX_FORM_BYTES: usize = 16 << 10;

struct TokenRequest {
    login: Option<Credentials>,
    scopes: Vec<String>,
}

impl TokenRequest {
    async fn read(head: &Parts, body: &mut RequestBody) -> Result<Self, ApiError> {
        let (login, scopes) = match head.method {
            Method::GET => (basic_login(head), Query::of(head).all("scope")),
            Method::POST => {
                let form = body.collect(MAX_FORM_BYTES).await.ok().and_then(Result::ok).ok_or_else(|| {
                    let message =
                        format!("the form is incomplete, or over the limit of {MAX_FORM_BYTES} bytes");
                    ApiError::new(StatusCode::BAD_REQUEST, Code::Unsupported, message)
                })?;
                let field = |wanted: &str| {
                    let mut fields = form_urlencoded::parse(form.as_slice());
                    fields.find(|(name, _)| name == wanted).map(|(_, value)| value.into_owned())
                };
                let password = field("username").zip(field("password").map(Secret::new));
                let password =
                    password.map(|(username, password)| Credentials::Password { username, password });
                let token =
                    || field("refresh_token").map(|token| Credentials::IdentityToken(Secret::new(token)));
                (password.or_else(token), field("scope").into_iter().collect())
            }
            _ => return Err(ApiError::wrong_method(&head.method, "GET, POST")),
        };
        let scopes = scopes.iter().flat_map(|scope| scope.split([' ', '+'])).map(String::from).collect();
        Ok(Self { login, scopes })
    }

    fn only_pulls(&self) -> bool {
        !self.scopes.is_empty() && self.scopes.iter().all(|scope| scope.ends_with(":pull"))
    }

    /// For a client that has had no challenge but the ping's: the registry in the path that it is about to pull.
    fn registry_in_scope(&self) -> Option<Host> {
        match self.scopes.first()?.strip_prefix("repository:")?.strip_suffix(":pull")?.parse().ok()? {
            Name::Hosted { host, .. } => Some(host),
            Name::Plain(_) => None,
        }
    }
}

impl Api {
    pub(in crate::api) async fn token(
        &self,
        head: &Parts,
        client: &Client,
        body: &mut RequestBody,
    ) -> Result<Response, ApiError> {
        if !self.forwards_credentials && !self.access.as_ref().is_some_and(uses_tokens) {
            return Err(ApiError::new(
                StatusCode::NOT_FOUND,
                Code::Unsupported,
                "this pullgate gives out no tokens",
            ));
        }
        let request = TokenRequest::read(head, body).await?;
        let named = Query::of(head).host("registry")?.filter(|_| self.forwards_credentials);
        if named.is_some() && !client.may_send_passwords() {
            let message = "pullgate takes a registry's login only over HTTPS or from its own node";
            return Err(ApiError::new(StatusCode::FORBIDDEN, Code::Denied, message));
        }
        let is_for_registry = named.is_some() || (self.may_ask_for_logins(client) && request.only_pulls());
        let token = match self.access.as_ref().filter(|access| access.takes_passwords()) {
            Some(access) if !is_for_registry => own_token(access, head, client, &request).await?,
            _ => {
                let registry = named.or_else(|| request.registry_in_scope()).or_else(|| host_of(head));
                let login = request.login.as_ref().filter(|_| is_for_registry);
                self.registry_token(registry.map(Host::canonical).as_ref().zip(login), client).await?
            }
        };
        let reply = serde_json::json!({"token": token, "access_token": token, "expires_in": TOKEN_LIFETIME.as_secs()});
        let mut response = document(JSON, reply.to_string());
        response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
        Ok(response)
    }

    /// The login is checked when it is used, for each repository.
    async fn registry_token(
        &self,
        login: Option<(&Host, &Credentials)>,
        client: &Client,
    ) -> Result<String, ApiError> {
        if let (Some((_, login)), Some(access)) = (login, &self.access)
            && let Some(user) = self.own_user(login, client).await?
        {
            return Ok(access.token(Some(user)));
        }
        self.tokens.seal(login).ok_or_else(|| {
            ApiError::new(
                StatusCode::INTERNAL_SERVER_ERROR,
                Code::Unavailable,
                "the system gives no random numbers",
            )
        })
    }
}

/// A token for a user of `--htpasswd`, or for nobody.
async fn own_token(
    access: &Access,
    head: &Parts,
    client: &Client,
    request: &TokenRequest,
) -> Result<String, ApiError> {
    let login = match &request.login {
        _ if head.method == Method::GET => identify(access, head, AUTHORIZATION, client).await,
        Some(Credentials::Password { username, password }) => {
            access.log_in(username, password.expose().as_bytes(), client.address.ip()).await
        }
        _ => Login::Absent,
    };
    match login {
        Login::User(user) => Ok(access.token(Some(&user))),
        Login::Absent | Login::Anonymous => Ok(access.token(None)),
        // dockerd offers its Docker Hub login to mirrors, and must still be able to pull.
        Login::Wrong | Login::Unchecked if request.only_pulls() => Ok(access.token(None)),
        refused => Err(refusal(&refused, BASIC)),
    }
}
