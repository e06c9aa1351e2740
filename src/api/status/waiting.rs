//! The tags that the policy holds back, for the status page and the metrics.

use crate::api::Api;
use crate::policy::{Objection, Waiting};
use crate::registry::Consequence;
use crate::telemetry::metrics::{METRICS, level};
use crate::util::clock::Reading;

const MAX_ROWS: usize = 100;

#[derive(Default)]
pub struct WaitingTags {
    pub rows: Vec<WaitingRow>,
    /// With those that are private, or beyond the limit.
    pub total: usize,
}

pub struct WaitingRow {
    pub tag: Waiting,
    pub explanation: String,
    pub waited: std::time::Duration,
}

impl Api {
    pub(super) async fn waiting_tags(&self) -> WaitingTags {
        if !self.reader.admission.policy.get().is_present() {
            return WaitingTags::default();
        }
        let (waiting, now) = (self.reader.admission.stand_ins.review().await, Reading::now().seconds);
        let row = |tag: &Waiting| WaitingRow {
            explanation: tag.explanation(now),
            waited: std::time::Duration::from_secs(now.saturating_sub(tag.since).try_into().unwrap_or(0)),
            tag: tag.clone(),
        };
        WaitingTags { rows: waiting.iter().rev().take(MAX_ROWS).map(row).collect(), total: waiting.len() }
    }

    pub(super) async fn measure_policy(&self) {
        if !self.reader.admission.policy.get().is_present() {
            return;
        }
        let (waiting, now) = (self.reader.admission.stand_ins.review().await, Reading::now().seconds);
        for (reason, mode) in Waiting::reasons().flat_map(|reason| [(reason, "enforce"), (reason, "warn")]) {
            let count = waiting
                .iter()
                .filter(|it| it.only_warns == (mode == "warn") && it.reason(now) == reason)
                .count();
            METRICS
                .policy_waiting_tags
                .get_or_create(&[("mode", mode), ("reason", reason)])
                .set(level(count as u64));
        }
        METRICS
            .policy_recorded_tags
            .get_or_create(&[])
            .set(level(self.store.policy_record.tag_count() as u64));
        // `increase` misses a series' first event unless the series was there before.
        drop(METRICS.policy_unrecorded_tags.get_or_create(&[]));
        let decisions =
            Consequence::LABELS.iter().flat_map(|action| Objection::LABELS.map(|it| (*action, it)));
        for (action, reason) in decisions.chain([("refused", "user")]) {
            drop(METRICS.policy_decisions.get_or_create(&[("action", action), ("reason", reason)]));
        }
    }
}
