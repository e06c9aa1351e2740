//! Bearer tokens that pullgate gives its own clients.
//!
//! Docker decides from the answer to `/v2/` whether to send a login at all, and after a Basic
//! challenge it will not go on without one. So anonymous pulls beside authenticated pushes need tokens.

use std::time::Duration;

use arc_swap::ArcSwap;
use aws_lc_rs::hmac;
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;

use super::Login;
use super::sealed::SealingKey;
use crate::config::{Credentials, Secret};
use crate::oci::Host;
use crate::proxy::Offer;
use crate::util::clock::seconds_now;

/// Some clients do not renew a token during a push, which can be long.
pub const TOKEN_LIFETIME: Duration = Duration::from_secs(6 * 3600);

pub struct Tokens {
    keys: ArcSwap<Keys>,
}

struct Keys {
    /// What replicas share.
    text: Secret,
    signing: hmac::Key,
    sealing: SealingKey,
}

impl Keys {
    fn new(text: &str) -> Self {
        let signing = hmac::Key::new(hmac::HMAC_SHA256, text.as_bytes());
        // No token's signature covers text without a line break.
        let sealing = SealingKey::new(hmac::sign(&signing, b"sealing"));
        Self { text: Secret::new(text), signing, sealing }
    }
}

impl Tokens {
    pub fn new() -> anyhow::Result<Self> {
        let random = hmac::sign(&super::random_key()?, b"tokens");
        Ok(Self { keys: ArcSwap::from_pointee(Keys::new(&hex::encode(random))) })
    }

    pub fn key_text(&self) -> String {
        self.keys.load().text.expose().to_owned()
    }

    /// Ends the tokens that were made with another key.
    pub fn use_key(&self, text: &str) {
        self.keys.store(Keys::new(text).into());
    }

    /// A token that carries a client's login for `registry`, or the lack of one.
    pub fn seal(&self, login: Option<(&Host, &Credentials)>) -> Option<String> {
        self.keys.load().sealing.seal(seconds_now() + TOKEN_LIFETIME.as_secs(), login)
    }

    pub fn open(&self, token: &str) -> Option<Offer> {
        self.keys.load().sealing.open(token, seconds_now())
    }

    /// The user's stored hash is signed too, so changing a password ends its tokens.
    pub fn issue(&self, user: Option<(&str, Secret)>) -> String {
        self.issue_at(seconds_now(), user)
    }

    fn issue_at(&self, now: u64, user: Option<(&str, Secret)>) -> String {
        let (user, hash) = user.unzip();
        let claims = format!("{}:{}", now + TOKEN_LIFETIME.as_secs(), user.unwrap_or_default());
        let signature = hmac::sign(&self.keys.load().signing, &signed(&claims, hash));
        format!("{}.{}", URL_SAFE_NO_PAD.encode(claims), URL_SAFE_NO_PAD.encode(signature))
    }

    pub fn read(&self, token: &str, hash_of: impl Fn(&str) -> Option<Secret>) -> Login {
        let read = || {
            let (claims, signature) = token.split_once('.')?;
            let claims = String::from_utf8(URL_SAFE_NO_PAD.decode(claims).ok()?).ok()?;
            let (expiry, user) = claims.split_once(':')?;
            let hash = if user.is_empty() { None } else { Some(hash_of(user)?) };
            hmac::verify(
                &self.keys.load().signing,
                &signed(&claims, hash),
                &URL_SAFE_NO_PAD.decode(signature).ok()?,
            )
            .ok()?;
            let login = if user.is_empty() { Login::Anonymous } else { Login::User(user.to_owned()) };
            (seconds_now() < expiry.parse().ok()?).then_some(login)
        };
        read().unwrap_or(Login::Wrong)
    }
}

fn signed(claims: &str, hash: Option<Secret>) -> Vec<u8> {
    format!("{claims}\n{}", hash.as_ref().map_or("", Secret::expose)).into_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_holds_only_for_its_user_its_password_its_key_and_its_time() {
        let (tokens, hash) =
            (Tokens::new().unwrap(), |text: &'static str| move |_: &str| Some(Secret::new(text)));
        let (user, nobody) = (tokens.issue(Some(("ci", Secret::new("old")))), tokens.issue(None));
        assert_eq!(tokens.read(&user, hash("old")), Login::User("ci".into()));
        assert_eq!(tokens.read(&nobody, hash("old")), Login::Anonymous);

        let forged = format!("{}.{}", user.split_once('.').unwrap().0, nobody.split_once('.').unwrap().1);
        assert_eq!(tokens.read(&forged, hash("old")), Login::Wrong);
        assert_eq!(tokens.read(&user, hash("new")), Login::Wrong);
        assert_eq!(tokens.read(&user, |_| None), Login::Wrong);
        assert_eq!(Tokens::new().unwrap().read(&user, hash("old")), Login::Wrong);
        let expired =
            tokens.issue_at(seconds_now() - TOKEN_LIFETIME.as_secs(), Some(("ci", Secret::new("old"))));
        assert_eq!(tokens.read(&expired, hash("old")), Login::Wrong);
    }
}
