//! Keeps wrong passwords from reaching a registry often, since it may lock the account.

use std::sync::Arc;
use std::time::Duration;

use quick_cache::sync::Cache;
use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::config::Credentials;
use crate::oci::{Algorithm, Digest, Host, RemoteName};
use crate::upstream::LoginId;
use crate::util::memo::Memo;

const MAX_REMEMBERED: usize = 4096;
/// A refusal is remembered for `--access-ttl`, and twice as long each time it is repeated, up to this factor.
const MAX_BACKOFF_FACTOR: u32 = 8;
/// How many refusals one user name may meet in a row, and how often one more after that.
const BURST: u32 = 5;
const REFILL_INTERVAL: Duration = Duration::from_secs(30);
/// A 404 or a 5xx is seldom about the password, so it costs less.
const ERRORS_PER_REFUSAL: u32 = 5;

#[derive(Clone)]
struct Refusal {
    reply: String,
    at: Instant,
    wait: Duration,
}

pub struct Lockout {
    ttl: Duration,
    /// By repository, since some registries answer a lack of permission as they do a wrong password.
    refusals: Cache<(RemoteName, LoginId), Refusal>,
    accepted: Cache<LoginId, Instant>,
    /// By a hash, as a user name can be long, or be the secret.
    accounts: Cache<(Host, Digest), Arc<Mutex<Allowance>>>,
}

/// A token bucket of refusals.
pub struct Allowance {
    full_at: Instant,
}

impl Allowance {
    pub fn is_used_up(&self) -> bool {
        self.full_at > Instant::now() + REFILL_INTERVAL * (BURST - 1)
    }

    pub fn spend_on_refusal(&mut self) {
        self.spend(REFILL_INTERVAL);
    }

    pub fn spend_on_other_error(&mut self) {
        self.spend(REFILL_INTERVAL / ERRORS_PER_REFUSAL);
    }

    fn spend(&mut self, time: Duration) {
        self.full_at = self.full_at.max(Instant::now()) + time;
    }
}

impl Lockout {
    pub fn new(ttl: Duration) -> Self {
        let (refusals, accepted) = (Cache::new(MAX_REMEMBERED), Cache::new(MAX_REMEMBERED));
        Self { ttl, refusals, accepted, accounts: Cache::new(MAX_REMEMBERED) }
    }

    /// The registry's reply, if it refused this login too lately to be asked again.
    pub fn recent_refusal(&self, name: &RemoteName, login: &LoginId) -> Option<String> {
        let refusal = self.refusals.get(&(name.clone(), *login))?;
        (refusal.at.elapsed() < refusal.wait).then_some(refusal.reply)
    }

    pub fn note_refused(&self, name: &RemoteName, login: &LoginId, reply: &str) {
        let (key, longest) = ((name.clone(), *login), self.ttl * MAX_BACKOFF_FACTOR);
        let last = self.refusals.get(&key).filter(|last| last.at.elapsed() < last.wait + longest);
        let wait = last.map_or(self.ttl, |last| longest.min(last.wait * 2));
        self.refusals.insert(key, Refusal { reply: reply.into(), at: Instant::now(), wait });
    }

    pub fn note_accepted(&self, name: &RemoteName, login: &LoginId) {
        self.refusals.remove(&(name.clone(), *login));
        self.accepted.insert(*login, Instant::now());
    }

    pub fn note_revoked(&self, login: &LoginId) {
        self.accepted.remove(login);
    }

    /// Whether it has lately been accepted for any repository.
    pub fn is_right_password(&self, login: &LoginId) -> bool {
        self.accepted.get(login).is_some_and(|at| at.elapsed() < self.ttl)
    }

    /// Locked during a check, so that guesses cannot all be sent before the first is refused.
    pub fn allowance(&self, registry: &Host, credentials: &Credentials) -> Arc<Mutex<Allowance>> {
        let user = match credentials {
            // In Basic authentication the user name ends at its first colon.
            Credentials::Password { username, .. } => {
                username.split(':').next().unwrap_or_default().trim().to_lowercase()
            }
            Credentials::IdentityToken(_) => String::new(),
        };
        let key = (registry.clone(), Digest::of(Algorithm::Sha256, user.as_bytes()));
        self.accounts.get_or_make(&key, || Arc::new(Mutex::new(Allowance { full_at: Instant::now() })))
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;
    use crate::config::Secret;

    #[tokio::test(start_paused = true)]
    async fn a_repeated_refusal_is_remembered_longer_each_time_until_the_login_is_accepted() {
        let (minute, name) = (Duration::from_secs(60), "r.test/app".parse().unwrap());
        let lockout = Lockout::new(minute);
        let minutes_until_asked_again = async || {
            lockout.note_refused(&name, &[1; 32], "401");
            assert_eq!(lockout.recent_refusal(&name, &[2; 32]), None);
            let mut minutes = 0;
            while lockout.recent_refusal(&name, &[1; 32]).is_some() {
                advance(minute).await;
                minutes += 1;
            }
            minutes
        };
        for expected in [1, 2, 4, 8, 8] {
            assert_eq!(minutes_until_asked_again().await, expected);
        }
        lockout.note_accepted(&name, &[1; 32]);
        assert_eq!(minutes_until_asked_again().await, 1);
    }

    #[tokio::test(start_paused = true)]
    async fn a_user_name_gets_five_refusals_and_then_two_a_minute() {
        let mut allowance = Allowance { full_at: Instant::now() };
        let mut spend_all =
            || std::iter::from_fn(|| (!allowance.is_used_up()).then(|| allowance.spend_on_refusal())).count();
        assert_eq!(spend_all(), 5);
        advance(Duration::from_secs(60)).await;
        assert_eq!(spend_all(), 2);
        advance(Duration::from_secs(3600)).await;
        assert_eq!(spend_all(), 5);
    }

    #[test]
    fn spellings_of_one_user_name_share_an_allowance() {
        let (lockout, registry) = (Lockout::new(Duration::ZERO), "r.test".parse().unwrap());
        let of = |user: &str| {
            let login = Credentials::Password { username: user.into(), password: Secret::new("guess") };
            lockout.allowance(&registry, &login)
        };
        assert!(["Alice ", "alice:1"].iter().all(|user| Arc::ptr_eq(&of("alice"), &of(user))));
        assert!(!Arc::ptr_eq(&of("alice"), &of("bob")));
    }
}
