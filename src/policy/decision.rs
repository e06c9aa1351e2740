//! Which digest a tag is answered with: a pure function of its rule, its history and what is known of each digest.

use std::fmt;
use std::time::{Duration, UNIX_EPOCH};

use super::history::{Seconds, Sighting};
use crate::oci::Digest;

/// The end of the year 9999, after which a time cannot be printed.
const LATEST_TIME: Seconds = 253_402_300_799;

#[derive(Clone, Debug, Default)]
pub struct TagRule {
    pub min_age: Seconds,
    pub new_tags_wait: bool,
    pub is_frozen: bool,
    pub approved: Vec<Digest>,
}

/// Why a digest is not served.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Objection {
    Denied {
        line: u64,
        /// The listed digest, if this only contains it or is part of it.
        through: Option<Digest>,
    },
    Unsigned(String),
    /// Its signatures, or a former digest's manifest, could not be fetched.
    Unchecked(String),
    Frozen,
    Young {
        until: Seconds,
    },
}

#[derive(Debug, PartialEq, Eq)]
pub struct Decision<'a> {
    /// The last acceptable one.
    pub served: Option<&'a Sighting>,
    /// Set unless the tag's current digest is served.
    pub objection: Option<Objection>,
}

/// `against` says what is wrong with a digest itself, under any tag.
pub fn decide<'a>(
    rule: &TagRule,
    sightings: &'a [Sighting],
    against: impl Fn(&Digest) -> Option<Objection>,
) -> Decision<'a> {
    let is_settled = |at: usize| {
        sightings[at].accepted || sightings[at].age() >= rule.min_age || (at == 0 && !rule.new_tags_wait)
    };
    let objection_to = |at: usize| {
        let Sighting { digest, since, accepted, .. } = &sightings[at];
        // A digest that was refused from the start has frozen nothing.
        let was_served = |at: usize| {
            sightings[at].accepted || (is_settled(at) && against(&sightings[at].digest).is_none())
        };
        let has_moved = || (0..at).any(|earlier| was_served(earlier) && sightings[earlier].digest != *digest);
        match against(digest) {
            None if *accepted || rule.approved.contains(digest) => None,
            None if rule.is_frozen && has_moved() => Some(Objection::Frozen),
            None if !is_settled(at) => Some(Objection::Young { until: since.saturating_add(rule.min_age) }),
            objection => objection,
        }
    };
    let served = (0..sightings.len()).rev().find(|&at| objection_to(at).is_none()).map(|at| &sightings[at]);
    let is_behind = |&current: &usize| served.is_none_or(|it| it.digest != sightings[current].digest);
    Decision { served, objection: sightings.len().checked_sub(1).filter(is_behind).and_then(objection_to) }
}

impl Objection {
    /// For metrics.
    pub const LABELS: [&str; 5] = ["denied", "unsigned", "unchecked", "frozen", "min_age"];

    pub fn label(&self) -> &'static str {
        Self::LABELS[match self {
            Self::Denied { .. } => 0,
            Self::Unsigned(_) => 1,
            Self::Unchecked(_) => 2,
            Self::Frozen => 3,
            Self::Young { .. } => 4,
        }]
    }

    /// Whether an entry under `approve` would lift it.
    pub fn can_be_approved(&self) -> bool {
        matches!(self, Self::Frozen | Self::Young { .. })
    }
}

pub fn timestamp(time: Seconds) -> impl fmt::Display {
    humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(time.clamp(0, LATEST_TIME) as u64))
}

/// Continues "the digest …".
impl fmt::Display for Objection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Denied { line, through: None } => write!(f, "is denied by line {line} of the policy"),
            Self::Denied { line, through: Some(listed) } => {
                write!(f, "is denied together with {listed}, by line {line} of the policy")
            }
            Self::Unsigned(why) => write!(f, "has no signature that signedBy accepts: {why}"),
            Self::Unchecked(why) => write!(f, "could not be checked: {why}"),
            Self::Frozen => f.write_str("is not the digest at which frozenTags holds this tag"),
            Self::Young { until } => write!(f, "is under minAge until {}", timestamp(*until)),
        }
    }
}

/// An objection together with what it is to.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{subject} {objection}")]
pub struct Violation {
    /// An image's name, with the digest if a tag has one.
    pub subject: String,
    pub objection: Objection,
}
