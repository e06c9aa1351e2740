//! Commits changes. All that wait on this replica go into one write of the journal.
//!
//! The writing is done by a task of its own, so a request that is cancelled affects no other.

use std::mem::take;
use std::sync::Arc;

use tokio::sync::{Mutex, OnceCell, oneshot};
use tokio::time::{sleep, timeout};

use super::{Journal, Latest};
use crate::storage::s3::client::Replaced;
use crate::storage::s3::conditions::check_conditional_writes;
use crate::storage::s3::state::{Change, State};
use crate::storage::s3::throttle::{self, random_pause};
use crate::storage::s3::{BucketError, Result};

/// After losing a race to another writer.
const CONFLICT_PAUSE_MILLISECONDS: std::ops::Range<u64> = 0..40;

type Decide = dyn Fn(&State) -> Result<Vec<Change>> + Send;

#[derive(Default)]
pub struct Queue {
    waiting: parking_lot::Mutex<Vec<Commit>>,
    /// Spares this replica's writers from racing each other.
    turn: Mutex<()>,
    conditions_hold: OnceCell<()>,
}

struct Commit {
    decide: Box<Decide>,
    reply: oneshot::Sender<Result<bool>>,
    /// The entries that it was part of, each with its result if that entry is the one that was written.
    attempts: Vec<(String, Result<bool>)>,
}

impl Journal {
    /// Makes the changes that `decide` asks for, on exactly the state that it saw. It is asked again
    /// whenever another writer came first. Says whether there were any.
    ///
    /// The state is locked while `decide` runs, so it must look only at its argument.
    pub async fn commit(
        self: &Arc<Self>,
        decide: impl Fn(&State) -> Result<Vec<Change>> + Send + 'static,
    ) -> Result<bool> {
        let (reply, result) = oneshot::channel();
        self.enqueue(Commit { decide: Box::new(decide), reply, attempts: Vec::new() });
        let limit = 2 * self.client.time_limit;
        let late = || BucketError::Unavailable(format!("its journal could not be written in {limit:?}"));
        timeout(limit, result).await.ok().and_then(Result::ok).ok_or_else(late)?
    }

    fn enqueue(self: &Arc<Self>, commit: Commit) {
        let mut waiting = self.queue.waiting.lock();
        waiting.push(commit);
        // Otherwise the task that the first one started has yet to take them.
        if waiting.len() == 1 {
            self.client.tasks.spawn("journal commit", self.clone().write_waiting());
        }
    }

    async fn write_waiting(self: Arc<Self>) {
        let _turn = self.queue.turn.lock().await;
        let mut batch = take(&mut *self.queue.waiting.lock());
        if let Err(error) = self.write_batch(&mut batch).await {
            batch.into_iter().for_each(|commit| _ = commit.reply.send(Err(error.clone())));
        }
    }

    /// Leaves in `batch` the commits that an error applies to.
    async fn write_batch(&self, batch: &mut Vec<Commit>) -> Result<()> {
        let mut throttles = 0;
        while batch.iter().any(|commit| !commit.reply.is_closed()) {
            self.client.set_up().await?;
            self.queue.conditions_hold.get_or_try_init(|| check_conditional_writes(&self.client)).await?;
            let latest = self.read_latest().await?;
            batch.append(&mut self.queue.waiting.lock());
            // A write that seemed to fail may have succeeded.
            answer(batch, |id| latest.has_entry(id));

            let (changes, results) = self.decide(&latest, batch);
            if changes.is_empty() {
                batch.drain(..).zip(results).for_each(|(commit, result)| _ = commit.reply.send(result));
                break;
            }
            let draft = latest.draft(changes)?;
            let id = draft.id().to_owned();
            // Even a refusal waits for the write, since it may rest on a change before it in the batch.
            batch.iter_mut().zip(results).for_each(|(it, result)| it.attempts.push((id.clone(), result)));
            match self.append(draft).await? {
                Replaced::Written(_) => answer(batch, |attempt| attempt == id),
                Replaced::Conflict => sleep(random_pause(CONFLICT_PAUSE_MILLISECONDS)).await,
                Replaced::Throttled => {
                    sleep(throttle::pause(throttles)).await;
                    throttles += 1;
                }
            }
        }
        Ok(())
    }

    /// Each commit decides on the state as those before it leave it.
    fn decide(&self, latest: &Latest<'_>, batch: &[Commit]) -> (Vec<Change>, Vec<Result<bool>>) {
        let Some((first, rest)) = batch.split_first() else { return Default::default() };
        let (mut changes, mut results) = (Vec::new(), Vec::new());
        let mut note = |decision: Result<Vec<Change>>, changes: &mut Vec<Change>| {
            results.push(decision.map(|own| {
                let is_change = !own.is_empty();
                changes.extend(own);
                is_change
            }));
        };
        // A commit that is alone, as collection's usually is, does not keep readers out.
        note((first.decide)(&self.state()), &mut changes);
        if !rest.is_empty() {
            latest.trial(|trial| {
                let mut applied = 0;
                for commit in rest {
                    changes[applied..].iter().for_each(|change| trial.apply(change));
                    applied = changes.len();
                    note((commit.decide)(trial.state()), &mut changes);
                }
            });
        }
        (changes, results)
    }
}

/// Takes out the commits that were part of an entry that is written, and those that nobody waits for.
fn answer(batch: &mut Vec<Commit>, is_written: impl Fn(&str) -> bool) {
    for mut commit in take(batch) {
        match commit.attempts.iter().position(|(id, _)| is_written(id)) {
            Some(place) => _ = commit.reply.send(commit.attempts.swap_remove(place).1),
            None if commit.reply.is_closed() => {}
            None => batch.push(commit),
        }
    }
}
