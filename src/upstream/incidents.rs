//! Recent failures at one endpoint, and how far each may count.
//!
//! A failure counts against its own request. It counts against a repository or a registry only together with
//! others like it, and only until a request of the same kind succeeds there. `docs/pulls.md` has the whole rule.

use std::fmt::Display;
use std::time::Duration;

use tokio::time::Instant;

use super::LoginId;
use crate::oci::{Digest, Host, Repository};
use crate::routing::Route;

/// Clients can name any number of repositories. The oldest are forgotten.
const MAX_INCIDENTS: usize = 256;
/// For this long after its end, a failure that comes back is not new evidence.
const MEMORY: Duration = Duration::from_secs(60);
/// Two are not enough: a scanner's two databases can both be limited while the registry is well.
pub const REPOSITORIES_FOR_REGISTRY: usize = 3;

/// Registries limit and serve these separately. Docker Hub counts only `ManifestGet`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    ManifestHead,
    ManifestGet,
    BlobHead,
    BlobGet,
    List,
}

/// What is asked of a repository.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Subject {
    pub(super) kind: Kind,
    reference: String,
}

impl Subject {
    pub fn manifest(reference: impl Display) -> Self {
        Self { kind: Kind::ManifestGet, reference: reference.to_string() }
    }

    pub fn blob(digest: &Digest) -> Self {
        Self { kind: Kind::BlobGet, reference: digest.to_string() }
    }

    pub fn blob_size(digest: &Digest) -> Self {
        Self { kind: Kind::BlobHead, reference: digest.to_string() }
    }

    pub fn referrers(subject: &Digest) -> Self {
        Self { kind: Kind::List, reference: subject.to_string() }
    }

    pub fn tags() -> Self {
        Self::any(Kind::List)
    }

    /// Stands for every request of this kind.
    pub(super) fn any(kind: Kind) -> Self {
        Self { kind, reference: String::new() }
    }
}

/// A subject in one repository of one of the registries that an endpoint serves.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Scope {
    registry: Option<Host>,
    repository: Repository,
    pub subject: Subject,
    login: Option<LoginId>,
}

impl Scope {
    pub fn new(route: &Route, subject: Subject) -> Self {
        Self { registry: route.namespace.clone(), repository: route.repository.clone(), subject, login: None }
    }

    /// Registries limit each account's rate, so one client's 429 must not hold up another's requests.
    pub fn with_login(self, login: Option<LoginId>) -> Self {
        Self { login, ..self }
    }

    /// The narrowest level that holds both. Different kinds of request share none.
    fn shares(&self, other: &Self) -> Option<Level> {
        if self.subject.kind != other.subject.kind
            || self.registry != other.registry
            || self.login != other.login
        {
            None
        } else if self.repository != other.repository {
            Some(Level::Registry)
        } else if self.subject != other.subject {
            Some(Level::Repository)
        } else {
            Some(Level::Request)
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Level {
    Request,
    Repository,
    Registry,
}

#[derive(Debug)]
pub struct Incident {
    scope: Scope,
    /// The widest level that no success has ruled out.
    reach: Level,
    pub first_seen: Instant,
    pub last_seen: Instant,
    pub until: Instant,
    /// The wait that it last caused.
    pub wait: Duration,
}

#[derive(Debug, Default)]
pub struct Incidents(Vec<Incident>);

impl Incidents {
    /// Returns when the incident ends.
    pub fn record(&mut self, scope: &Scope, wait: Duration, now: Instant) -> Instant {
        self.0.retain(|incident| now < incident.until + MEMORY);
        if let Some(known) = self.own(scope, now) {
            (known.last_seen, known.until, known.wait) = (now, known.until.max(now + wait), wait);
            return known.until;
        }
        if self.0.len() == MAX_INCIDENTS {
            self.0.remove(0);
        }
        let (scope, reach, until) = (scope.clone(), Level::Registry, now + wait);
        self.0.push(Incident { scope, reach, first_seen: now, last_seen: now, until, wait });
        until
    }

    /// A success says nothing about failures that came after it was `sent`.
    pub fn record_success(&mut self, scope: &Scope, sent: Instant) {
        self.0.retain_mut(|incident| {
            match incident.scope.shares(scope).filter(|_| incident.last_seen <= sent) {
                Some(Level::Request) => return false,
                Some(Level::Repository) => incident.reach = Level::Request,
                Some(Level::Registry) => incident.reach = incident.reach.min(Level::Repository),
                None => {}
            }
            true
        });
    }

    /// Ends the incident of exactly this scope.
    pub fn remove(&mut self, scope: &Scope) {
        self.0.retain(|incident| incident.scope != *scope);
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// The incident of exactly this scope, even if it has lately ended.
    pub fn own(&mut self, scope: &Scope, now: Instant) -> Option<&mut Incident> {
        self.0.iter_mut().find(|incident| incident.scope == *scope && now < incident.until + MEMORY)
    }

    /// How many failures still count against the repository of `scope`.
    pub fn against_repository(&self, scope: &Scope, now: Instant) -> usize {
        self.against(Level::Repository, scope, now).count()
    }

    /// One failure for each repository that still counts against the registry of `scope`, oldest first.
    pub fn against_registry(&self, scope: &Scope, now: Instant) -> Vec<&Incident> {
        let mut found: Vec<&Incident> = Vec::new();
        for incident in self.against(Level::Registry, scope, now) {
            if found.iter().all(|other| other.scope.repository != incident.scope.repository) {
                found.push(incident);
            }
        }
        found
    }

    fn against(&self, level: Level, scope: &Scope, now: Instant) -> impl Iterator<Item = &Incident> {
        self.0.iter().filter(move |incident| {
            now < incident.until
                && incident.reach >= level
                && incident.scope.shares(scope).is_some_and(|shared| shared <= level)
        })
    }

    pub fn is_any_open(&self, now: Instant) -> bool {
        self.0.iter().any(|incident| now < incident.until)
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    /// From `registry/repository`.
    pub fn scope(name: &str, subject: Subject) -> Scope {
        let (registry, repository) = name.split_once('/').unwrap();
        Scope {
            registry: registry.parse().ok(),
            repository: repository.parse().unwrap(),
            subject,
            login: None,
        }
    }

    #[test]
    fn a_success_narrows_only_older_failures_of_its_own_kind() {
        let (mut incidents, start) = (Incidents::default(), Instant::now());
        let now = start + Duration::from_secs(1);
        let failed = scope("r.test/a", Subject::manifest("v1"));
        incidents.record(&failed, MEMORY, now);
        let mut after = |name, subject, sent| {
            incidents.record_success(&scope(name, subject), sent);
            let registry = incidents.against_registry(&failed, now).len();
            (registry, incidents.against_repository(&failed, now), incidents.own(&failed, now).is_some())
        };
        assert_eq!(after("r.test/a", Subject::manifest("v1"), start), (1, 1, true));
        assert_eq!(after("r.test/a", Subject::tags(), now), (1, 1, true));
        assert_eq!(after("other.test/a", Subject::manifest("v1"), now), (1, 1, true));
        assert_eq!(after("r.test/b", Subject::manifest("v1"), now), (0, 1, true));
        assert_eq!(after("r.test/a", Subject::manifest("v2"), now), (0, 0, true));
        assert_eq!(after("r.test/a", Subject::manifest("v1"), now), (0, 0, false));
    }

    #[test]
    fn made_up_names_do_not_pile_up() {
        let (mut incidents, now) = (Incidents::default(), Instant::now());
        for number in 0..2 * MAX_INCIDENTS {
            incidents.record(&scope("r.test/a", Subject::manifest(number)), MEMORY, now);
        }
        assert_eq!(incidents.0.len(), MAX_INCIDENTS);
    }
}
