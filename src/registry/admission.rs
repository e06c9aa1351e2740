//! Applies the policy file to reads. The decisions are made in `policy`; this gathers the facts for them.
//!
//! [`Admission`] has what lasts between requests. An [`Inquiry`] is one request's questions about one repository.

mod denials;
mod histories;
mod inquiry;
mod signatures;
mod stand_ins;
mod tags;

use std::sync::Arc;
use std::time::{Duration, Instant};

use quick_cache::sync::Cache;

use self::denials::DeniedParts;
use self::histories::Histories;
pub(super) use self::inquiry::Inquiry;
pub use self::signatures::Attached;
use self::stand_ins::StandIns;
use crate::config::{PolicyFlags, Watched};
use crate::oci::{Digest, ImageName, Reference, RemoteName};
use crate::policy::{Objection, PolicyFile, Surroundings, Verdict, Violation};
use crate::proxy::PullError;
use crate::storage::disk::Store;
use crate::telemetry::metrics::METRICS;
use crate::tiers::Tiers;

/// How long a manifest that has passed is served without another look. A change of policy ends that at once.
const PASS_TIME: Duration = Duration::from_secs(30);

pub struct PolicyOptions {
    pub file: Arc<Watched<PolicyFile>>,
    pub max_tags: usize,
}

impl PolicyOptions {
    pub fn follow(flags: &PolicyFlags, surroundings: Surroundings) -> anyhow::Result<Self> {
        Ok(Self {
            file: crate::policy::follow(flags, surroundings)?,
            max_tags: flags.policy_max_tags as usize,
        })
    }

    /// For commands that serve and fetch nothing.
    pub fn none() -> anyhow::Result<Self> {
        Ok(Self { file: Watched::new("policy", || Ok(Default::default()))?, max_tags: 0 })
    }
}

struct Pass {
    digest: Digest,
    generation: u64,
    at: Instant,
}

pub struct Admission {
    pub policy: Arc<Watched<PolicyFile>>,
    pub record: Histories,
    pub stand_ins: StandIns,
    passes: Cache<ImageName, Arc<Pass>>,
    denied_parts: Cache<RemoteName, Arc<DeniedParts>>,
    /// The indexes whose children the other replicas know of, with the policy's generation.
    shared_parents: Cache<ImageName, u64>,
    /// One pull asks for a manifest several times.
    recent_verdicts: Cache<ImageName, (u64, Instant, Verdict)>,
}

impl Admission {
    pub fn new(store: &Arc<Store>, tiers: Tiers, PolicyOptions { file, max_tags }: PolicyOptions) -> Self {
        Self {
            record: Histories::new(store, tiers, max_tags),
            stand_ins: StandIns::new(store, &file),
            policy: file,
            passes: Cache::new(8192),
            denied_parts: Cache::new(1024),
            shared_parents: Cache::new(4096),
            recent_verdicts: Cache::new(1024),
        }
    }

    /// The digest that was lately served as it came, for this name. This is all that a hit costs.
    pub(super) fn passed(&self, generation: u64, name: &RemoteName, reference: &Reference) -> Option<Digest> {
        let pass = self.passes.get(&ImageName { name: name.clone(), reference: reference.clone() })?;
        (pass.generation == generation && pass.at.elapsed() < PASS_TIME).then(|| pass.digest.clone())
    }

    fn note_passed(&self, generation: u64, image: ImageName, digest: Digest) {
        self.passes.insert(image, Arc::new(Pass { digest, generation, at: Instant::now() }));
    }

    /// Another node has news of this tag.
    pub(super) fn look_again_at(&self, tag: &ImageName) {
        self.passes.remove(tag);
        self.passes.remove(&tag.private());
    }

    /// Seeds and saves the record, and protects the former images that stand in.
    pub async fn look_after_record(&self) {
        self.record.begin().await;
        self.stand_ins.review().await;
        self.record.save().await;
    }

    pub async fn keep_up(self: Arc<Self>) {
        loop {
            self.stand_ins.until_next_review().await;
            if self.policy.get().is_present() {
                self.look_after_record().await;
            }
        }
    }
}

/// What became of a request that the policy objected to.
#[derive(Clone, Copy)]
pub enum Consequence {
    HeldBack,
    Refused,
    Warned,
}

impl Consequence {
    pub const LABELS: [&str; 3] = ["held_back", "refused", "warned"];

    pub fn count(self, reason: &'static str) {
        METRICS
            .policy_decisions
            .get_or_create(&[("action", Self::LABELS[self as usize]), ("reason", reason)])
            .inc();
    }
}

pub fn refuse(subject: impl ToString, objection: Objection) -> Box<Violation> {
    Consequence::Refused.count(objection.label());
    Box::new(Violation { subject: subject.to_string(), objection })
}

/// Fails if there is an objection.
pub fn require_none(subject: impl ToString, objection: Option<Objection>) -> Result<(), PullError> {
    objection.map_or(Ok(()), |objection| Err(refuse(subject, objection).into()))
}
