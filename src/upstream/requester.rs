//! What a request to an upstream carries on behalf of whoever caused it.

use std::sync::{Arc, OnceLock};

use http::HeaderValue;

use super::Failure;
use crate::config::Credentials;

#[derive(Clone, Debug)]
pub struct Requester {
    pub via: HeaderValue,
    /// Sent in place of pullgate's own login. Only reads of a private name have one.
    pub login: Option<Arc<ClientLogin>>,
    /// Not even pullgate's own login is sent.
    pub is_anonymous: bool,
}

impl Requester {
    pub fn new(via: HeaderValue) -> Self {
        Self { via, login: None, is_anonymous: false }
    }

    pub fn anonymous(via: HeaderValue) -> Self {
        Self { is_anonymous: true, ..Self::new(via) }
    }

    pub fn login_id(&self) -> Option<LoginId> {
        self.login.as_ref().map(|login| login.id)
    }
}

/// A keyed hash of a login and its registry. Whatever outlives a read holds this, and not the password.
pub type LoginId = [u8; 32];

/// The login that a client gave with one request.
#[derive(Debug)]
pub struct ClientLogin {
    pub id: LoginId,
    pub credentials: Credentials,
    /// The registry's first refusal of it. A stale copy or a tier may hide that from the read's result.
    pub refusal: OnceLock<Failure>,
}

impl ClientLogin {
    pub fn new(id: LoginId, credentials: Credentials) -> Arc<Self> {
        Arc::new(Self { id, credentials, refusal: OnceLock::new() })
    }

    /// The same login, without its refusal.
    pub fn copy(&self) -> Arc<Self> {
        Self::new(self.id, self.credentials.clone())
    }
}
