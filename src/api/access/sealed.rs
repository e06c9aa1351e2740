//! Tokens that carry a client's login for a registry, encrypted. The client presents the login with each request,
//! so pullgate need not store it, and any replica can read it.

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use aws_lc_rs::hmac;
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;

use crate::config::{Credentials, Secret};
use crate::oci::Host;
use crate::proxy::Offer;

const PREFIX: &str = "sealed~";

pub struct SealingKey(LessSafeKey);

impl SealingKey {
    pub fn new(secret: hmac::Tag) -> Self {
        Self(LessSafeKey::new(
            UnboundKey::new(&AES_256_GCM, secret.as_ref()).expect("SHA-256 gives 32 bytes"),
        ))
    }

    /// The plain text is `EXPIRY`, or `EXPIRY REGISTRY LENGTH USERSECRET` with `-` as an identity token's length.
    pub fn seal(&self, expiry: u64, login: Option<(&Host, &Credentials)>) -> Option<String> {
        let mut text = match login {
            None => expiry.to_string(),
            Some((registry, Credentials::Password { username, password })) => {
                format!("{expiry} {registry} {} {username}{}", username.len(), password.expose())
            }
            Some((registry, Credentials::IdentityToken(token))) => {
                format!("{expiry} {registry} - {}", token.expose())
            }
        }
        .into_bytes();
        let mut nonce = [0; NONCE_LEN];
        aws_lc_rs::rand::fill(&mut nonce).ok()?;
        self.0.seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::empty(), &mut text).ok()?;
        Some(format!("{PREFIX}{}", URL_SAFE_NO_PAD.encode([&nonce[..], &text].concat())))
    }

    pub fn open(&self, token: &str, now: u64) -> Option<Offer> {
        let mut bytes = URL_SAFE_NO_PAD.decode(token.strip_prefix(PREFIX)?).ok()?;
        let (nonce, sealed) = bytes.split_first_chunk_mut()?;
        let text = self.0.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::empty(), sealed).ok()?;
        let mut fields = str::from_utf8(text).ok()?.splitn(4, ' ');
        fields.next()?.parse().ok().filter(|&expiry: &u64| now < expiry)?;
        let Some(registry) = fields.next() else { return Some(Offer::Anonymous) };
        let credentials = match (fields.next()?, fields.next()?) {
            ("-", token) => Credentials::IdentityToken(Secret::new(token)),
            (length, both) => {
                let (username, password) = both.split_at_checked(length.parse().ok()?)?;
                Credentials::Password { username: username.into(), password: Secret::new(password) }
            }
        };
        Some(Offer::Login(credentials, Some(registry.parse().ok()?)))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn key(name: &str) -> SealingKey {
        SealingKey::new(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, b"test"), name.as_bytes()))
    }

    proptest! {
        #![proptest_config(crate::invariants::seeded())]

        #[test]
        fn a_login_comes_back_only_with_its_key_unchanged_and_in_time(
            username in prop::option::of("[a :é0-]{0,6}"),
            secret in "[b :é\n-]{0,9}",
            place: prop::sample::Index,
        ) {
            let (registry, password) = ("[::1]:5000".parse().unwrap(), Secret::new(secret));
            let login = match username {
                Some(username) => Credentials::Password { username, password },
                None => Credentials::IdentityToken(password),
            };
            let token = key("a").seal(10, Some((&registry, &login))).unwrap();
            prop_assert!(matches!(key("a").open(&token, 9), Some(Offer::Login(it, Some(host))) if it == login && host == registry));
            prop_assert!(key("a").open(&token, 10).is_none() && key("b").open(&token, 9).is_none());
            let (before, after) = token.split_at(place.index(token.len()));
            let changed = format!("{before}{}{}", if after.starts_with('A') { 'B' } else { 'A' }, &after[1..]);
            prop_assert!(key("a").open(&changed, 9).is_none() && key("a").open(before, 9).is_none());
        }
    }
}
