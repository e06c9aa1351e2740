//! Checks passwords, which is slow on purpose, so that wrong ones cannot hold up right ones.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use aws_lc_rs::hmac;
use parking_lot::Mutex;
use quick_cache::sync::Cache;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, timeout};

use crate::config::Secret;
use crate::telemetry::metrics::METRICS;
use crate::util::memo::Memo;

const MAX_REMEMBERED: usize = 4096;
/// After this the client is told to try again.
const MAX_QUEUE_TIME: Duration = Duration::from_secs(10);

/// A keyed hash of a password, the stored hash that it was checked against, and who sent it. Were
/// a password known for every address, a guesser could tell it by the speed of the answer.
type Fingerprint = Vec<u8>;

pub struct Passwords {
    key: hmac::Key,
    /// Apart, so that guesses cannot push out the passwords that work. A change to the file changes
    /// the fingerprint, so neither needs an expiry.
    right: Cache<Fingerprint, ()>,
    wrong: Cache<Fingerprint, ()>,
    /// Logins that are taken to be a registry's.
    foreign: Cache<Fingerprint, ()>,
    /// Each client and user has one place in the queue, however many guesses it sends.
    turns: Cache<(IpAddr, String), Arc<tokio::sync::Mutex<()>>>,
    hashing: Arc<Semaphore>,
    last_duration: Mutex<Duration>,
}

impl Passwords {
    pub fn new() -> anyhow::Result<Self> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Ok(Self {
            key: super::random_key()?,
            right: Cache::new(MAX_REMEMBERED),
            wrong: Cache::new(MAX_REMEMBERED),
            foreign: Cache::new(MAX_REMEMBERED),
            turns: Cache::new(MAX_REMEMBERED),
            hashing: Arc::new(Semaphore::new((cores / 2).max(1))),
            last_duration: Mutex::new(Duration::from_millis(50)),
        })
    }

    /// `hash` is `None` for a user who does not exist. The result is `None` if the queue is too long.
    pub async fn check(
        &self,
        user: &str,
        password: &[u8],
        hash: Option<Secret>,
        client: IpAddr,
    ) -> Option<bool> {
        let verdict = match hash {
            Some(hash) => {
                timeout(MAX_QUEUE_TIME, self.check_against(user, password, hash, client)).await.ok()??
            }
            None => self.refuse_slowly().await,
        };
        if !verdict {
            METRICS.login_failures.inc();
        }
        Some(verdict)
    }

    /// As [`Self::check`], for a login that is usually somebody else's, and comes with every request. Only its
    /// first refusal is slow.
    pub async fn recognises(
        &self,
        user: &str,
        password: &[u8],
        hash: Option<Secret>,
        client: IpAddr,
    ) -> Option<bool> {
        let stored = hash.as_ref().map_or("", Secret::expose);
        let fingerprint = self.fingerprint(&format!("{stored} {} {user}", user.len()), password, client);
        if self.foreign.get(&fingerprint).is_some() {
            return Some(false);
        }
        let is_ours = match hash {
            Some(_) => self.check(user, password, hash, client).await?,
            None => self.refuse_slowly().await,
        };
        if !is_ours {
            self.foreign.insert(fingerprint, ());
        }
        Some(is_ours)
    }

    fn fingerprint(&self, hash: &str, password: &[u8], client: IpAddr) -> Fingerprint {
        hmac::sign(&self.key, &[hash.as_bytes(), format!("{client} ").as_bytes(), password].concat())
            .as_ref()
            .to_vec()
    }

    /// Takes as long as a check does, without the work, so that the time does not say who exists.
    async fn refuse_slowly(&self) -> bool {
        let usual = *self.last_duration.lock();
        sleep(usual).await;
        false
    }

    async fn check_against(&self, user: &str, password: &[u8], hash: Secret, client: IpAddr) -> Option<bool> {
        let fingerprint = self.fingerprint(hash.expose(), password, client);
        if self.right.get(&fingerprint).is_some() {
            return Some(true);
        }
        if self.wrong.get(&fingerprint).is_some() {
            return Some(self.refuse_slowly().await);
        }
        let turn = self.turns.get_or_make(&(client, user.to_owned()), Arc::default);
        let _turn = turn.lock().await;
        // A client sends the same password on all its connections at once.
        if self.right.contains_key(&fingerprint) {
            return Some(true);
        }
        let (permit, password) = (self.hashing.clone().acquire_owned().await.ok()?, password.to_vec());
        let began = Instant::now();
        let is_right = crate::util::task::blocking(move || {
            let _permit = permit;
            bcrypt::verify(password, hash.expose()).unwrap_or(false)
        });
        let is_right = is_right.await;
        *self.last_duration.lock() = began.elapsed();
        if is_right { &self.right } else { &self.wrong }.insert(fingerprint, ());
        Some(is_right)
    }
}
