//! Where a tag stands according to the record alone, for `explain`, the status page and the metrics.

use serde::{Deserialize, Serialize};

use super::signatures::Signer;
use super::{ImageRule, Objection, PolicyFile, Seconds, TagHistory, decide};
use crate::oci::{Digest, RemoteName, Tag};

pub const MAX_PARENTS: usize = 8;

/// What has been found out about one digest in one repository.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct DigestRecord {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub signature: Option<Verdict>,
    /// The listed digest that it was denied together with.
    #[serde(rename = "deniedWith", skip_serializing_if = "Option::is_none")]
    pub denied_with: Option<Digest>,
    /// Manifests that name it and were served, the latest last.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub parents: Vec<Digest>,
    /// What it names, if it is denied. The manifest itself may be evicted, and deleted upstream.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub parts: Vec<Digest>,
    /// It is denied, and the registry has no such manifest. It may be a layer.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub absent: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Verdict {
    /// With [`Signer::id`].
    Signed(String),
    Unsigned(String),
    Unchecked(String),
}

impl DigestRecord {
    pub fn add_parent(&mut self, parent: &Digest) {
        if !self.parents.contains(parent) {
            self.parents.drain(..(self.parents.len() + 1).saturating_sub(MAX_PARENTS));
            self.parents.push(parent.clone());
        }
    }

    pub fn has_refusal(&self) -> bool {
        self.denied_with.is_some() || self.signature.as_ref().and_then(Verdict::objection).is_some()
    }

    /// A verdict ends when its key or identity is taken out of the rule.
    pub fn signer<'a>(&self, signers: &'a [Signer]) -> Option<&'a Signer> {
        signers.iter().find(|signer| matches!(&self.signature, Some(Verdict::Signed(id)) if *id == signer.id))
    }

    /// As far as is known. A signature that nobody has looked for yet is none.
    pub fn objection(
        &self,
        policy: &PolicyFile,
        rule: Option<&ImageRule>,
        digest: &Digest,
    ) -> Option<Objection> {
        let denial =
            policy.denial_of_digest(digest).or_else(|| policy.denial_through(self.denied_with.as_ref()?));
        denial.or_else(|| {
            self.signature.as_ref().filter(|_| rule.is_some_and(|it| !it.signers.is_empty()))?.objection()
        })
    }
}

impl Verdict {
    pub fn objection(&self) -> Option<Objection> {
        match self {
            Self::Signed(_) => None,
            Self::Unsigned(why) => Some(Objection::Unsigned(why.clone())),
            Self::Unchecked(why) => Some(Objection::Unchecked(why.clone())),
        }
    }
}

/// A tag whose current digest the policy objects to.
#[derive(Clone, Debug)]
pub struct Waiting {
    pub name: RemoteName,
    pub tag: Tag,
    pub current: Digest,
    pub objection: Objection,
    /// The digest that stands in.
    pub former: Option<Digest>,
    /// When the tag moved on from it.
    pub since: Seconds,
    /// The current digest is served all the same.
    pub only_warns: bool,
    min_age: Seconds,
}

/// What there is to go by.
pub struct Standing<'a> {
    pub policy: &'a PolicyFile,
    pub records: &'a dyn Fn(&RemoteName, &Digest) -> DigestRecord,
}

impl Standing<'_> {
    /// `rule` is the one for `name`, which is slow to find among many.
    pub fn of(
        &self,
        rule: Option<&ImageRule>,
        name: &RemoteName,
        tag: &Tag,
        history: &TagHistory,
    ) -> Option<Waiting> {
        let under = |rule: Option<&ImageRule>| {
            let (tag_rule, sightings) = (self.policy.tag_rule(rule, name, tag), history.sightings());
            let against = |digest: &Digest| (self.records)(name, digest).objection(self.policy, rule, digest);
            let decision = decide(&tag_rule, sightings, against);
            Some(Waiting {
                name: name.clone(),
                tag: tag.clone(),
                current: history.current()?.digest.clone(),
                objection: decision.objection?,
                former: decision.served.map(|it| it.digest.clone()),
                since: sightings
                    .iter()
                    .find(|it| decision.served.is_none_or(|served| it.since > served.since))?
                    .since,
                only_warns: rule.is_some_and(|rule| rule.only_warns),
                min_age: tag_rule.min_age,
            })
        };
        // `deny` holds in either mode.
        let waiting = under(rule)?;
        waiting.only_warns.then(|| under(None)).flatten().or(Some(waiting))
    }
}

impl Waiting {
    /// For metrics: the labels of objections, and two more for tags under `minAge`.
    pub fn reasons() -> impl Iterator<Item = &'static str> {
        Objection::LABELS.into_iter().chain(["unconfirmed", "keeps_moving"])
    }

    pub fn reason(&self, now: Seconds) -> &'static str {
        match self.objection {
            Objection::Young { until } if until <= now => "unconfirmed",
            Objection::Young { .. } if self.since.saturating_add(self.min_age) <= now => "keeps_moving",
            _ => self.objection.label(),
        }
    }

    /// Continues "the digest …".
    pub fn explanation(&self, now: Seconds) -> String {
        match self.reason(now) {
            "unconfirmed" => "is old enough, and is served once a pull finds the tag still there".into(),
            "keeps_moving" => format!("{}; the tag moves more often than minAge allows", self.objection),
            _ => self.objection.to_string(),
        }
    }

    /// The entry under `approve` that would let it through.
    pub fn approval(&self) -> Option<String> {
        self.objection.can_be_approved().then(|| format!("{}@{}", self.name, self.current))
    }
}
