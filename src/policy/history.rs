//! The digests that a tag has been seen to point to.

use serde::{Deserialize, Serialize};

use crate::oci::Digest;

/// Since 1970, or a span of them.
pub type Seconds = i64;

const MAX_SIGHTINGS: usize = 8;
/// How many accepted digests are always kept, for `deny` to fall back on.
const KEPT_ACCEPTED: usize = 3;
/// Clocks that differ by less are taken to agree.
const CLOCK_TOLERANCE: Seconds = 60;
/// The start of 2025. An earlier time comes from a clock that has not been set.
const EARLIEST_REAL_TIME: Seconds = 1_735_689_600;

/// One stay of a tag at a digest.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sighting {
    pub digest: Digest,
    pub since: Seconds,
    /// When the upstream last confirmed it.
    pub seen: Seconds,
    /// The policy has let it be served. A later change of `minAge`, `approve` or the clock does not undo that.
    #[serde(default)]
    pub accepted: bool,
    /// Clients had it before there was a policy, so an earlier sighting elsewhere does not take it back.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub seeded: bool,
}

impl Sighting {
    /// Only confirmed time counts, so a digest does not come of age in an outage or after its tag has moved on.
    pub fn age(&self) -> Seconds {
        self.seen.saturating_sub(self.since)
    }
}

/// Oldest first. The first sighting is never dropped.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TagHistory(Vec<Sighting>);

impl TagHistory {
    /// From a cached tag. `was_served` says that clients have had it.
    pub fn seeded(digest: Digest, since: u64, was_served: bool) -> Self {
        let since = since.try_into().unwrap_or(Seconds::MAX);
        Self(vec![Sighting { digest, since, seen: since, accepted: was_served, seeded: was_served }])
    }

    pub fn sightings(&self) -> &[Sighting] {
        &self.0
    }

    pub fn current(&self) -> Option<&Sighting> {
        self.0.last()
    }

    /// As far as the tag's last stay at `digest`.
    pub fn up_to(&self, digest: &Digest) -> &[Sighting] {
        &self.0[..self.0.iter().rposition(|it| it.digest == *digest).map_or(0, |last| last + 1)]
    }

    /// The upstream says that the tag points to `digest`.
    pub fn observe(&mut self, digest: &Digest, now: Seconds) {
        match self.0.last_mut() {
            Some(current) if current.digest == *digest => current.seen = current.seen.max(now),
            current => {
                // Histories are merged by time, so a move must come after what it follows whatever the clock says.
                let since = current.map_or(now, |it| now.max(it.seen.saturating_add(1)));
                self.0.push(Sighting {
                    digest: digest.clone(),
                    since,
                    seen: since,
                    accepted: false,
                    seeded: false,
                });
                self.trim();
            }
        }
    }

    /// A cache has `digest` for the tag, and the upstream last said so at `confirmed`. That is no sign of a move back.
    pub fn observe_copy(&mut self, digest: &Digest, confirmed: Option<Seconds>, now: Seconds) {
        if self.up_to(digest).is_empty() {
            self.observe(digest, now);
        } else if let Some(time) = confirmed.filter(|_| self.up_to(digest).len() == self.0.len()) {
            self.observe(digest, time);
        }
    }

    /// The tag has been served at `digest`, whatever the rules say.
    pub fn observe_served(&mut self, digest: &Digest, now: Seconds) {
        self.observe(digest, now);
        self.0.last_mut().into_iter().for_each(|current| current.accepted = true);
    }

    /// Marks `served`, if it is still among the sightings.
    pub fn accept(&mut self, served: &Sighting) {
        let is_same = |it: &&mut Sighting| it.digest == served.digest && it.since == served.since;
        self.0.iter_mut().filter(is_same).for_each(|it| it.accepted = true);
    }

    /// Keeps ages as they were when the clock has been moved by `jump`, or turns out to have been wrong.
    pub fn follow_clock(&mut self, jump: Seconds, now: Seconds) {
        if jump.saturating_abs() > CLOCK_TOLERANCE {
            self.shift(jump);
        }
        let Some(latest) = self.current().map(|it| it.seen) else { return };
        if latest > now.saturating_add(CLOCK_TOLERANCE)
            || (latest < EARLIEST_REAL_TIME && now >= EARLIEST_REAL_TIME)
        {
            self.shift(now.saturating_sub(latest));
        }
    }

    fn shift(&mut self, by: Seconds) {
        for sighting in &mut self.0 {
            (sighting.since, sighting.seen) =
                (sighting.since.saturating_add(by), sighting.seen.saturating_add(by));
        }
    }

    /// Takes in what another node has seen. The earliest sighting wins: a digest that a node served only because the
    /// tag was new to it is a move like any other.
    pub fn merge(&mut self, other: &Self) {
        let mut all: Vec<(bool, &Sighting)> = [&self.0, &other.0]
            .into_iter()
            .flat_map(|it| it.iter().enumerate().map(|(at, it)| (at > 0, it)))
            .collect();
        all.sort_by_key(|&(is_move, it)| (it.since, is_move, &it.digest));
        let mut merged: Vec<Sighting> = Vec::new();
        for (is_move, next) in all {
            let joins = merged
                .last()
                .is_some_and(|last| last.digest == next.digest && (!is_move || next.since <= last.seen));
            let accepted = next.accepted && (is_move || next.seeded || merged.len() == usize::from(joins));
            match merged.last_mut() {
                Some(last) if joins => {
                    last.seen = last.seen.max(next.seen);
                    (last.accepted, last.seeded) = (last.accepted || accepted, last.seeded || next.seeded);
                }
                last => {
                    // A node that missed a move believes in one long stay.
                    last.into_iter().for_each(|last| {
                        last.seen = last.seen.min(next.since.saturating_sub(1)).max(last.since)
                    });
                    merged.push(Sighting { accepted, ..next.clone() });
                }
            }
        }
        self.0 = merged;
        self.trim();
    }

    /// Whether they differ in more than when a digest was last confirmed.
    pub fn differs_from(&self, other: &Self) -> bool {
        fn outline(history: &TagHistory) -> impl Iterator<Item = (&Digest, Seconds, bool)> {
            history.0.iter().map(|it| (&it.digest, it.since, it.accepted))
        }
        outline(self).ne(outline(other))
    }

    /// Drops the shortest stays, so that no number of moves can push out the digest that stands in.
    fn trim(&mut self) {
        while self.0.len() > MAX_SIGHTINGS {
            let accepted: Vec<_> =
                (0..self.0.len()).rev().filter(|&at| self.0[at].accepted).take(KEPT_ACCEPTED).collect();
            // It says since when the tag has been behind.
            let first_waiting = accepted.first().map_or(1, |at| at + 1);
            let spare = (1..self.0.len() - 1).filter(|at| *at != first_waiting && !accepted.contains(at));
            let Some(dropped) = spare.min_by_key(|&at| (!self.0[at].accepted, self.0[at].age())) else {
                return;
            };
            self.0.remove(dropped);
        }
    }
}
