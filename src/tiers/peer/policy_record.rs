//! Sharing the policy's record with peers. Each node keeps what it has pulled, and a tag's first owners keep a copy.

use std::net::SocketAddr;
use std::pin::pin;

use async_trait::async_trait;
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use tokio::time::{sleep, timeout};

use super::link::PeerError;
use super::members::RankKey;
use super::wire::{Answer, Question};
use super::{HEARTBEAT, Peers, SILENCE, WAVE};
use crate::oci::{Digest, MutableRef, RemoteName, Tag};
use crate::policy::TagHistory;
use crate::tiers::{SharedHistory, SharedRecord, Sharing};

const COPIES: usize = 4;

fn rank_key(name: &RemoteName, tag: &Tag) -> RankKey {
    RankKey::mutable_ref(name, &MutableRef::Tag(tag.clone()))
}

impl Peers {
    async fn record_at(&self, peer: SocketAddr, question: &Question) -> Result<Answer, PeerError> {
        let answer = async { self.ask(peer, question).await?.answer(SILENCE).await };
        let answer = async { answer.await.inspect_err(|error| self.note_health(peer, error)) };
        match self.members.is_up(peer) {
            true => answer.await,
            // One that has just come back answers at once. One that is still silent must not hold up every new tag.
            false => timeout(HEARTBEAT, answer).await.unwrap_or(Err(PeerError::Silent)),
        }
    }

    /// Merges the answers of `peers` into `history`, and counts them. An older release refuses the question.
    async fn gather_histories(
        &self,
        peers: &[SocketAddr],
        question: &Question,
        history: &mut TagHistory,
    ) -> usize {
        let answers =
            stream::iter(peers.to_vec()).map(|peer| self.record_at(peer, question)).buffer_unordered(WAVE);
        let (mut answers, mut count) = (pin!(answers.take_until(sleep(2 * SILENCE))), 0);
        while let Some(answer) = answers.next().await {
            count += usize::from(matches!(answer, Ok(Answer::History(_)) | Err(PeerError::Refused(_))));
            if let Ok(Answer::History(other)) = answer {
                history.merge(&other.by_own_clock());
            }
        }
        count
    }
}

#[async_trait]
impl SharedRecord for Peers {
    /// Ranks shift as nodes come and go, so a tag is new only if no node knows it.
    async fn history(&self, name: &RemoteName, tag: &Tag) -> SharedHistory {
        let question = Question::History(name.clone(), tag.clone(), TagHistory::default().into());
        let (everyone, mut history) = (self.members.everyone(&rank_key(name, tag)), TagHistory::default());
        let (first, others) = everyone.split_at(everyone.len().min(WAVE));
        let mut answered = self.gather_histories(first, &question, &mut history).await;
        let mut expected = self.members.listed().len();
        match history.current() {
            Some(_) => expected = expected.min(WAVE),
            None => answered += self.gather_histories(others, &question, &mut history).await,
        }
        SharedHistory { history, is_complete: answered >= expected }
    }

    async fn share_history(&self, name: &RemoteName, tag: &Tag, history: &TagHistory, _: bool) -> Sharing {
        let question = Question::History(name.clone(), tag.clone(), history.clone().into());
        let owners = self.members.up(&rank_key(name, tag)).into_iter().take(COPIES);
        let answers = join_all(owners.map(|peer| self.record_at(peer, &question))).await;
        let has_failed = answers.iter().any(|it| matches!(it, Err(PeerError::Silent | PeerError::Broken(_))));
        if has_failed { Sharing::Failed } else { Sharing::Done }
    }

    async fn parents(&self, name: &RemoteName, part: &Digest) -> Vec<Digest> {
        let question = &Question::Parents(name.clone(), part.clone());
        let ask = |peer| async move {
            match self.record_at(peer, question).await {
                Ok(Answer::Parents(parents)) if !parents.is_empty() => Some(parents),
                _ => None,
            }
        };
        let subject = RankKey::content(part);
        pin!(self.canvass(&subject, ask).take_until(sleep(2 * SILENCE))).next().await.unwrap_or_default()
    }
}
