//! What the policy file and its record say about a name. Nothing is fetched or verified for it.

use std::fmt;

use serde::Serialize;

use crate::oci::{Digest, ImageName, Reference};
use crate::policy::{Objection, PolicyFile, Standing, TagHistory, timestamp};
use crate::storage::disk::PolicyRecord;
use crate::util::clock::Reading;

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PolicyView {
    file: String,
    rule: Option<RuleView>,
    /// What a pull would get. Absent if it is refused, or if the tag has not been seen.
    serves: Option<Digest>,
    signed_by: Option<String>,
    held_back: Option<HeldBack>,
    #[serde(skip)]
    note: Option<&'static str>,
}

#[derive(Serialize)]
struct RuleView {
    #[serde(rename = "match")]
    pattern: String,
    line: u64,
    conditions: String,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct HeldBack {
    digest: Option<Digest>,
    reason: &'static str,
    explanation: String,
    until: Option<String>,
    /// The entry under `approve` that would let it through.
    approve: Option<String>,
    only_warns: bool,
}

/// What else `explain` has found out about the name.
pub struct Seen<'a> {
    /// With whether it is imported or pinned.
    pub stored: Option<(&'a Digest, bool)>,
    pub live: Option<&'a Digest>,
}

impl PolicyView {
    pub fn of(policy: &PolicyFile, record: &PolicyRecord, image: &ImageName, seen: Seen<'_>) -> Option<Self> {
        let (name, rule, now) = (&image.name, policy.rule_for(&image.name), Reading::now().seconds);
        let mut view = Self { file: policy.path.as_ref()?.display().to_string(), ..Self::default() };
        view.rule = rule.map(|it| RuleView {
            pattern: it.pattern.text.clone(),
            line: it.line,
            conditions: it.to_string(),
        });
        let exact = image.reference.digest().or(seen.stored.filter(|it| it.1).map(|it| it.0));
        let denial = policy.denial_of_name(name, &image.reference);
        match &image.reference {
            Reference::Tag(tag) if exact.is_none() && denial.is_none() => {
                let mut history = record.history(image);
                if let Some((digest, _)) = seen.stored.filter(|_| history.current().is_none()) {
                    history = TagHistory::seeded(digest.clone(), now as u64, !record.had_file());
                }
                seen.live.inspect(|digest| history.observe(digest, now));
                let standing = Standing { policy, records: &|name, digest| record.digest(name, digest) };
                view.serves = history.current().map(|it| it.digest.clone());
                if let Some(waiting) = standing.of(rule, name, tag, &history) {
                    view.serves = if waiting.only_warns { view.serves } else { waiting.former.clone() };
                    view.held_back = Some(HeldBack {
                        reason: waiting.reason(now),
                        explanation: waiting.explanation(now),
                        approve: waiting.approval(),
                        ..HeldBack::new(Some(&waiting.current), &waiting.objection, waiting.only_warns)
                    });
                } else if view.serves.is_none() {
                    view.note = Some(match rule.is_some_and(|it| it.new_tags_wait) {
                        true => "the tag has not been seen here, so it waits for minAge from its first pull",
                        false => "the tag has not been seen here, so its first digest does not wait",
                    });
                }
            }
            _ => {
                let objection =
                    denial.or_else(|| record.digest(name, exact?).objection(policy, rule, exact?));
                let only_warns = rule.is_some_and(|it| it.only_warns)
                    && !matches!(objection, Some(Objection::Denied { .. }));
                view.serves = exact.filter(|_| objection.is_none() || only_warns).cloned();
                view.held_back = objection.map(|it| HeldBack::new(exact, &it, only_warns));
            }
        }
        if let Some((digest, rule)) = view.serves.as_ref().zip(rule.filter(|it| !it.signers.is_empty())) {
            let known = record.digest(name, digest);
            view.signed_by = known.signer(&rule.signers).map(|signer| signer.label.clone());
            view.note = (view.signed_by.is_none() && !known.has_refusal())
                .then_some("its signature is checked at the next pull");
        }
        Some(view)
    }

    pub fn refuses(&self) -> bool {
        self.serves.is_none() && self.held_back.is_some()
    }
}

impl HeldBack {
    fn new(digest: Option<&Digest>, objection: &Objection, only_warns: bool) -> Self {
        let until = if let Objection::Young { until } = objection {
            Some(timestamp(*until).to_string())
        } else {
            None
        };
        let (reason, explanation) = (objection.label(), objection.to_string());
        Self { digest: digest.cloned(), reason, explanation, until, approve: None, only_warns }
    }
}

impl fmt::Display for PolicyView {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.rule {
            Some(rule) => {
                writeln!(f, "policy    {} ({}:{}): {}", rule.pattern, self.file, rule.line, rule.conditions)?
            }
            None => writeln!(f, "policy    no rule in {} matches", self.file)?,
        }
        self.serves.iter().try_for_each(|digest| writeln!(f, "{:10}serves {digest}", ""))?;
        self.signed_by.iter().try_for_each(|signer| writeln!(f, "{:10}which is signed by {signer}", ""))?;
        self.note.iter().try_for_each(|note| writeln!(f, "{:10}{note}", ""))?;
        let Some(held) = &self.held_back else { return Ok(()) };
        let verb = match (held.only_warns, self.refuses()) {
            (true, _) => "only warns of",
            (false, true) => "refuses",
            (false, false) => "holds back",
        };
        let subject = held.digest.as_ref().map_or("the tag".into(), ToString::to_string);
        writeln!(f, "{:10}{verb} {subject}\n{:10}which {}", "", "", held.explanation)?;
        held.approve
            .iter()
            .try_for_each(|entry| writeln!(f, "{:10}to serve it now, add under approve: {entry}", ""))
    }
}
