//! Who a client is: its password, or a token that stands for one.

mod passwords;
mod sealed;
mod tokens;

use std::net::IpAddr;
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use self::passwords::Passwords;
pub use self::tokens::{TOKEN_LIFETIME, Tokens};
use crate::config::{Users, Watched};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Login {
    Absent,
    /// A token of ours, given to someone without a password.
    Anonymous,
    User(String),
    Wrong,
    /// Too many passwords are waiting to be checked.
    Unchecked,
}

/// Exists only when logins are required.
pub struct Access {
    /// Absent if only client certificates count.
    users: Option<Arc<Watched<Users>>>,
    pub anonymous_pull: bool,
    passwords: Passwords,
    tokens: Arc<Tokens>,
}

impl Access {
    pub fn new(
        users: Option<Arc<Watched<Users>>>,
        anonymous_pull: bool,
        tokens: Arc<Tokens>,
    ) -> anyhow::Result<Self> {
        Ok(Self { users, anonymous_pull, passwords: Passwords::new()?, tokens })
    }

    pub fn takes_passwords(&self) -> bool {
        self.users.is_some()
    }

    /// Judges an `Authorization` header.
    pub async fn identify(&self, header: Option<&str>, client: IpAddr) -> Login {
        let Some((scheme, value)) = header.and_then(|header| header.trim().split_once(' ')) else {
            return Login::Absent;
        };
        if scheme.eq_ignore_ascii_case("bearer") {
            return self.tokens.read(value.trim(), |user| self.hash_of(user));
        }
        let decoded = STANDARD
            .decode(value.trim())
            .ok()
            .filter(|_| scheme.eq_ignore_ascii_case("basic"))
            .unwrap_or_default();
        let mut parts = decoded.splitn(2, |&byte| byte == b':');
        match (parts.next().map(str::from_utf8), parts.next()) {
            // Some clients send this for "nobody".
            (Some(Ok("")), Some(b"")) => Login::Absent,
            (Some(Ok(user)), Some(password)) => self.log_in(user, password, client).await,
            _ => Login::Wrong,
        }
    }

    pub async fn log_in(&self, user: &str, password: &[u8], client: IpAddr) -> Login {
        match self.passwords.check(user, password, self.hash_of(user), client).await {
            Some(true) => Login::User(user.to_owned()),
            Some(false) => Login::Wrong,
            None => Login::Unchecked,
        }
    }

    /// A token for `user`, or for nobody.
    pub fn token(&self, user: Option<&str>) -> String {
        self.tokens.issue(user.and_then(|user| Some((user, self.hash_of(user)?))))
    }

    /// Whether a login that may be meant for a registry is one of ours. `None` if the queue is too long.
    pub async fn recognises(&self, user: &str, password: &[u8], client: IpAddr) -> Option<bool> {
        match self.takes_passwords() {
            true => self.passwords.recognises(user, password, self.hash_of(user), client).await,
            false => Some(false),
        }
    }

    fn hash_of(&self, user: &str) -> Option<crate::config::Secret> {
        self.users.as_ref()?.get().hash_of(user).cloned()
    }
}

fn random_key() -> anyhow::Result<aws_lc_rs::hmac::Key> {
    let key =
        aws_lc_rs::hmac::Key::generate(aws_lc_rs::hmac::HMAC_SHA256, &aws_lc_rs::rand::SystemRandom::new());
    key.map_err(|_| anyhow::anyhow!("the system gives no random numbers"))
}
