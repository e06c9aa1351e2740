//! The policy file, and what follows from it. `docs/policy.md` gives its meaning.
//!
//! Nothing here reads an image or the clock. `registry::admission` gathers the facts and acts on the decision.

mod decision;
mod file;
mod history;
mod review;
mod roles;
pub mod signatures;
mod standing;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

pub use self::decision::{Objection, TagRule, Violation, decide, timestamp};
pub use self::history::{Seconds, Sighting, TagHistory};
pub use self::review::{Surroundings, follow, load, review};
use self::roles::Role;
pub use self::roles::{Action, NotPermitted, Rights};
use self::signatures::Signer;
pub use self::standing::{DigestRecord, MAX_PARENTS, Standing, Verdict, Waiting};
use crate::config::{Glob, ImagePattern, Pattern};
use crate::oci::{Digest, ImageName, Manifest, Reference, RemoteName, Repository, Tag};

/// The default is that of no file, which allows everything.
#[derive(Default)]
pub struct PolicyFile {
    pub path: Option<PathBuf>,
    /// Differs for each reading of a file, so that nothing decided under one is used under the next.
    pub generation: u64,
    images: Vec<ImageRule>,
    deny: ImageList,
    approve: ImageList,
    /// `None` lets every user do everything.
    users: Option<Vec<Arc<Role>>>,
    retention: Vec<RetentionRule>,
}

/// An entry of `retention`. With neither limit, it only exempts its repositories from later entries.
pub struct RetentionRule {
    pub line: u64,
    pattern: Pattern,
    /// The pattern as written.
    text: String,
    pub untagged: Option<Duration>,
    pub keep_last: Option<usize>,
}

impl RetentionRule {
    /// How long an image without a tag stays after its last use. `None` for ever.
    pub fn lifetime(&self, gc_grace: Duration) -> Option<Duration> {
        self.untagged.or(self.keep_last.map(|_| gc_grace))
    }
}

/// An entry of `images`.
pub struct ImageRule {
    pub line: u64,
    pub pattern: ImagePattern,
    pub min_age: Duration,
    /// `newTags: wait`.
    pub new_tags_wait: bool,
    pub frozen_tags: Vec<Glob>,
    /// Any one of them will do. Empty if no signature is needed.
    pub signers: Arc<[Signer]>,
    /// `mode: warn`.
    pub only_warns: bool,
}

/// `deny` or `approve`.
#[derive(Default)]
struct ImageList {
    by_repository: HashMap<Repository, Vec<Listed>>,
    /// With the line of each.
    digests: HashMap<Digest, u64>,
}

struct Listed {
    image: ImageName,
    /// Also if a digest follows it.
    tag: Option<Tag>,
    line: u64,
}

impl ImageList {
    fn add(&mut self, entry: Listed) {
        if let Reference::Digest(digest) = &entry.image.reference {
            self.digests.entry(digest.clone()).or_insert(entry.line);
        }
        self.by_repository.entry(entry.image.name.repository.clone()).or_default().push(entry);
    }

    /// As with patterns, an entry without a port covers every port.
    fn of(&self, name: &RemoteName) -> impl Iterator<Item = &Listed> {
        let entries = self.by_repository.get(&name.repository).into_iter().flatten();
        let spellings = [name.registry.as_str(), name.registry.name()];
        entries.filter(move |entry| spellings.contains(&entry.image.name.registry.as_str()))
    }
}

impl PolicyFile {
    /// The generation when there is no file.
    pub const ABSENT: u64 = 0;

    pub fn is_present(&self) -> bool {
        self.generation != Self::ABSENT
    }

    /// The first that matches.
    pub fn rule_for(&self, name: &RemoteName) -> Option<&ImageRule> {
        self.images.iter().find(|rule| rule.pattern.matches(name))
    }

    pub fn retention(&self) -> &[RetentionRule] {
        &self.retention
    }

    /// The first that matches.
    pub fn retention_for(&self, repository: &Repository) -> Option<&RetentionRule> {
        self.retention.iter().find(|rule| rule.pattern.matches(repository))
    }

    /// What the file says about moves of this tag. With no `rule`, it may move at once.
    pub fn tag_rule(&self, rule: Option<&ImageRule>, name: &RemoteName, tag: &Tag) -> TagRule {
        let approvals = self.approve.of(name).filter(|entry| entry.tag.as_ref().is_none_or(|it| it == tag));
        let digests = approvals.filter_map(|entry| entry.image.reference.digest().cloned());
        rule.map_or_else(TagRule::default, |rule| TagRule {
            min_age: rule.min_age.as_secs_f64().ceil() as Seconds,
            new_tags_wait: rule.new_tags_wait,
            is_frozen: rule.frozen_tags.iter().any(|glob| glob.matches(tag.as_str())),
            approved: digests.collect(),
        })
    }

    pub fn has_denials(&self) -> bool {
        !self.deny.by_repository.is_empty()
    }

    /// A listed digest is denied in every repository, since it is the same content there.
    pub fn denial_of_digest(&self, digest: &Digest) -> Option<Objection> {
        self.deny.digests.get(digest).map(|&line| Objection::Denied { line, through: None })
    }

    /// No pull could complete a manifest that names something denied, so it is denied too.
    pub fn denial_of_manifest(&self, manifest: &Manifest) -> Option<Objection> {
        let mut parts = manifest.blobs().chain(&manifest.children);
        self.denial_of_digest(&manifest.digest)
            .or_else(|| parts.find_map(|it| self.denial_through(&it.digest)))
    }

    /// For what contains `listed`, or is part of it.
    pub fn denial_through(&self, listed: &Digest) -> Option<Objection> {
        self.deny.digests.get(listed).map(|&line| Objection::Denied { line, through: Some(listed.clone()) })
    }

    pub fn denial_of_name(&self, name: &RemoteName, reference: &Reference) -> Option<Objection> {
        match reference {
            Reference::Digest(digest) => self.denial_of_digest(digest),
            Reference::Tag(_) => {
                let line = self.deny.of(name).find(|entry| entry.image.reference == *reference)?.line;
                Some(Objection::Denied { line, through: None })
            }
        }
    }

    /// The digests that are listed under this repository's name.
    pub fn denied_in(&self, name: &RemoteName) -> impl Iterator<Item = &Digest> {
        self.deny.of(name).filter_map(|entry| entry.image.reference.digest())
    }

    /// `None` if `users` is absent. `may_pull_all` is for `--anonymous-pull`.
    pub fn rights_of(&self, user: Option<&str>, may_pull_all: bool) -> Option<Rights> {
        let roles = self.users.as_ref()?;
        let role = user.and_then(|user| roles.iter().find(|role| role.name.matches(user)));
        Some(Rights::new(role.cloned(), may_pull_all))
    }

    /// Whether some rule refuses pulls, which holds only on nodes that cannot go to the registry themselves.
    pub fn refuses_pulls(&self) -> bool {
        let refuses = |rule: &ImageRule| !rule.only_warns && (rule.new_tags_wait || !rule.signers.is_empty());
        self.has_denials() || self.images.iter().any(refuses)
    }
}

impl ImageRule {
    /// False for a rule that only exempts its images from later rules.
    pub fn has_conditions(&self) -> bool {
        !(self.min_age.is_zero() && self.frozen_tags.is_empty() && self.signers.is_empty())
    }
}

/// Its conditions, in the file's words.
impl fmt::Display for ImageRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let globs: Vec<_> = self.frozen_tags.iter().map(|glob| &*glob.0).collect();
        let signers: Vec<_> = self.signers.iter().map(|signer| &*signer.label).collect();
        let conditions = [
            (!self.min_age.is_zero()).then(|| format!("minAge {}", humantime::format_duration(self.min_age))),
            self.new_tags_wait.then(|| "newTags wait".into()),
            (!globs.is_empty()).then(|| format!("frozenTags {}", globs.join(" "))),
            (!signers.is_empty()).then(|| format!("signedBy {}", signers.join(" or "))),
            self.only_warns.then(|| "mode warn".into()),
        ];
        let conditions: Vec<_> = conditions.into_iter().flatten().collect();
        f.write_str(&if conditions.is_empty() { "no conditions".into() } else { conditions.join(", ") })
    }
}
