//! Which logins the registries have accepted for which repositories. It is saved, so that a restart in an
//! outage locks nobody out.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use aws_lc_rs::hmac;
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout};

use super::AccessOptions;
use crate::config::Credentials;
use crate::oci::{Host, RemoteName};
use crate::storage::disk::Store;
use crate::upstream::{LoginId, Readable};
use crate::util::clock::seconds_now;

/// Beyond this, the eighth that was accepted longest ago is dropped.
const MAX_GRANTS: usize = 32_768;
/// While only times change, the file is written this seldom.
const SAVE_TIMES_AFTER_SECONDS: u64 = 300;
/// A slow disk does not hold up a pull.
const SAVE_WAIT: Duration = Duration::from_secs(1);

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct PrivateRepository {
    /// Something that the registry refuses without a login. Checks ask for this, since anyone passes a check
    /// of something public.
    proof: Readable,
    /// Times are in seconds since 1970.
    last_accepted: u64,
    logins: HashMap<HexKey, Grant, ahash::RandomState>,
    #[serde(skip)]
    refused_anonymous: Option<Instant>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
struct HexKey([u8; 32]);

impl From<HexKey> for String {
    fn from(key: HexKey) -> Self {
        hex::encode(key.0)
    }
}

impl TryFrom<String> for HexKey {
    type Error = hex::FromHexError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        hex::decode_to_array(text).map(Self)
    }
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Grant {
    accepted: u64,
    #[serde(skip)]
    saved: u64,
    #[serde(skip)]
    fresh_until: Option<Instant>,
}

type Repositories = HashMap<RemoteName, PrivateRepository, ahash::RandomState>;

#[derive(Serialize, Deserialize)]
struct SavedGrants {
    key: HexKey,
    repositories: Repositories,
}

/// What is known of a private repository, as far as one client is concerned.
#[derive(Clone, Copy)]
pub struct Standing {
    pub has_grant: bool,
    /// Within `--access-ttl`, a request without a client's login was refused.
    pub was_refused_lately: bool,
}

/// Repositories go by their public names here.
pub struct Grants {
    store: Arc<Store>,
    options: AccessOptions,
    key: HexKey,
    hasher: hmac::Key,
    repositories: Arc<RwLock<Repositories>>,
    /// Held while the file is written, or an older state could be written last.
    saving: Arc<parking_lot::Mutex<()>>,
}

impl Grants {
    pub fn load(store: &Arc<Store>, options: AccessOptions) -> Result<Self> {
        let saved = store.dir.read_grants().unwrap_or_else(|error| {
            tracing::warn!(%error, "cannot read grants.json, so logins must be checked again before an outage");
            None
        });
        let SavedGrants { key, repositories } = match saved {
            Some(saved) => saved,
            None => {
                let mut key = [0; 32];
                aws_lc_rs::rand::fill(&mut key).map_err(|_| anyhow!("the system gives no random numbers"))?;
                SavedGrants { key: HexKey(key), repositories: Repositories::default() }
            }
        };
        let (hasher, repositories) =
            (hmac::Key::new(hmac::HMAC_SHA256, &key.0), Arc::new(repositories.into()));
        Ok(Self { store: store.clone(), options, key, hasher, repositories, saving: Arc::default() })
    }

    pub fn id_of(&self, registry: &Host, credentials: &Credentials) -> LoginId {
        let (kind, user, secret) = match credentials {
            Credentials::Password { username, password } => (b'p', username.as_str(), password),
            Credentials::IdentityToken(token) => (b't', "", token),
        };
        let mut hash = hmac::Context::with_key(&self.hasher);
        for part in [registry.as_str().as_bytes(), &[b' ', kind], &user.len().to_be_bytes(), user.as_bytes()]
        {
            hash.update(part);
        }
        hash.update(secret.expose().as_bytes());
        let mut id = LoginId::default();
        id.copy_from_slice(hash.sign().as_ref());
        id
    }

    /// `None` if no login has been accepted for the repository.
    pub fn standing(&self, name: &RemoteName, login: Option<&LoginId>) -> Option<Standing> {
        self.repositories.read().get(name).map(|repository| Standing {
            has_grant: login.is_some_and(|login| repository.logins.contains_key(&HexKey(*login))),
            was_refused_lately: repository
                .refused_anonymous
                .is_some_and(|at| at.elapsed() < self.options.ttl),
        })
    }

    pub fn proof(&self, name: &RemoteName) -> Option<Readable> {
        self.repositories.read().get(name).map(|repository| repository.proof.clone())
    }

    /// A repository that has accepted the login, and its proof.
    pub fn any_granted_to(&self, login: &LoginId) -> Option<(RemoteName, Readable)> {
        let repositories = self.repositories.read();
        let (name, repository) =
            repositories.iter().find(|(_, it)| it.logins.contains_key(&HexKey(*login)))?;
        Some((name.clone(), repository.proof.clone()))
    }

    fn grant(&self, name: &RemoteName, login: &LoginId) -> Option<Grant> {
        self.repositories.read().get(name)?.logins.get(&HexKey(*login)).copied()
    }

    fn change(&self, name: &RemoteName, login: &LoginId, change: impl FnOnce(&mut Grant)) {
        self.repositories.write().get_mut(name).and_then(|it| it.logins.get_mut(&HexKey(*login))).map(change);
    }

    pub fn is_fresh(&self, name: &RemoteName, login: &LoginId) -> bool {
        self.grant(name, login)
            .and_then(|grant| grant.fresh_until)
            .is_some_and(|until| Instant::now() < until)
    }

    pub fn holds_in_outage(&self, name: &RemoteName, login: &LoginId) -> bool {
        self.grant(name, login).is_some_and(|grant| self.is_within_grace(grant.accepted))
    }

    fn is_within_grace(&self, accepted: u64) -> bool {
        accepted > 0 && seconds_now().saturating_sub(accepted) < self.options.grace.as_secs()
    }

    /// Spares a client the same wait for a silent registry at each request of a pull.
    pub fn postpone_check(&self, name: &RemoteName, login: &LoginId, time: Duration) {
        let until = Instant::now() + time.min(self.options.ttl);
        self.change(name, login, |grant| grant.fresh_until = Some(until).filter(|_| grant.accepted > 0));
    }

    /// Notes how the registry answered a request without a client's login.
    pub fn note_anonymous(&self, name: &RemoteName, was_refused: bool) {
        if let Some(repository) = self.repositories.write().get_mut(name) {
            repository.refused_anonymous = was_refused.then(Instant::now);
        }
    }

    /// `asked` is when the check began.
    pub async fn accept(&self, name: &RemoteName, login: &LoginId, proof: Readable, asked: Instant) {
        let now = seconds_now();
        let is_save_due = {
            let mut repositories = self.repositories.write();
            let repository = repositories.entry(name.clone()).or_insert_with(|| PrivateRepository {
                proof: proof.clone(),
                last_accepted: now,
                logins: HashMap::default(),
                refused_anonymous: Some(asked),
            });
            (repository.proof, repository.last_accepted) = (proof, now);
            let grant = repository.logins.entry(HexKey(*login)).or_default();
            (grant.accepted, grant.fresh_until) = (now, Some(asked + self.options.ttl));
            let is_due =
                now.abs_diff(grant.saved) >= SAVE_TIMES_AFTER_SECONDS.min(self.options.grace.as_secs() / 8);
            grant.saved = if is_due { now } else { grant.saved };
            is_due
        };
        if is_save_due {
            self.save().await;
        }
    }

    /// The login has met a refusal. It works again, even in an outage, only once it has been accepted again.
    pub async fn suspend(&self, name: &RemoteName, login: &LoginId) {
        self.change(name, login, |grant| *grant = Grant::default());
        self.save().await;
    }

    /// Ends the login's grant for one repository, or with `None` for all.
    pub async fn revoke(&self, name: Option<&RemoteName>, login: &LoginId) {
        let remove = |repository: &mut PrivateRepository| repository.logins.remove(&HexKey(*login));
        let removed = match name {
            Some(name) => self.repositories.write().get_mut(name).and_then(remove).into_iter().count(),
            None => self.repositories.write().values_mut().filter_map(remove).count(),
        };
        if removed > 0 {
            self.save().await;
        }
    }

    /// Drops what is past its grace, and what is over the bound.
    fn prune(&self) {
        let mut repositories = self.repositories.write();
        let mut times: Vec<u64> = Vec::new();
        for repository in repositories.values() {
            times.extend(repository.logins.values().map(|grant| grant.accepted));
            times.extend(repository.logins.is_empty().then_some(repository.last_accepted));
        }
        let is_full = times.len() > MAX_GRANTS;
        let crowded_out = if is_full { *times.select_nth_unstable(MAX_GRANTS / 8).1 } else { 0 };
        let lifetime = self.options.grace.max(self.options.ttl).as_secs() + 1;
        let cutoff = crowded_out.max(seconds_now().saturating_sub(lifetime + 1));
        repositories.retain(|_, repository| {
            // A suspended grant awaits its check.
            repository.logins.retain(|_, grant| grant.accepted > cutoff || (grant.accepted == 0 && !is_full));
            repository.last_accepted > cutoff
        });
    }

    async fn save(&self) {
        self.prune();
        if self.store.dir.is_read_only() {
            return;
        }
        let (key, repositories, saving) = (self.key, self.repositories.clone(), self.saving.clone());
        let write = self.store.run(move |store| {
            let _saving = saving.lock();
            let repositories = repositories.read().clone();
            if let Err(error) = store.dir.write_grants(&SavedGrants { key, repositories }) {
                tracing::warn!(%error, "cannot save grants.json, so after a restart logins must be checked again");
            }
        });
        let _ = timeout(SAVE_WAIT, write).await;
    }
}
