//! A blob's bytes as they come from one peer.

use std::net::SocketAddr;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

use super::link::{PeerConnection, PeerError};
use super::wire::{Answer, BlobQuestion, Frame, Question};
use super::{BlobKey, Idle, Peers};
use crate::storage::disk::Piece;
use crate::upstream::client_time_limit;

/// A node waits this much longer for each node between it and the upstream. So when the first of
/// them stalls, only its own followers leave, and the rest of the tree stays as it is.
const GRACE_PER_HOP: Duration = Duration::from_secs(1);
/// A link is judged by this much of the recent past.
const LAG_WINDOW: Range<Duration> = Duration::from_millis(500)..Duration::from_secs(2);
/// So that one pause is not taken for a slow link.
const LONGEST_COUNTED_GAP: Duration = Duration::from_millis(250);
const SLOW_FACTOR: u32 = 3;

pub struct Feed {
    peers: Arc<Peers>,
    key: BlobKey,
    link: PeerConnection,
    /// Such a peer outranks this node, so of any circle it is not this link that must give.
    is_owner: bool,
    /// Of the next byte.
    pub offset: u64,
    pub lag: Lag,
}

/// Compares the time that pieces take to arrive with the time that they took to reach their sender.
#[derive(Default)]
pub struct Lag {
    /// The last piece's two times.
    last: Option<(Instant, u32)>,
    here: Duration,
    at_sender: Duration,
}

impl Lag {
    fn note(&mut self, milliseconds: u32) {
        let Some((arrived, before)) = self.last.replace((Instant::now(), milliseconds)) else { return };
        self.here += arrived.elapsed().min(LONGEST_COUNTED_GAP);
        self.at_sender += Duration::from_millis(milliseconds.saturating_sub(before).into());
        if self.here > LAG_WINDOW.end {
            (self.here, self.at_sender) = (self.here / 2, self.at_sender / 2);
        }
    }

    pub fn is_growing(&self) -> bool {
        self.here >= LAG_WINDOW.start && self.here > SLOW_FACTOR * self.at_sender
    }
}

pub enum Opened {
    Feed { feed: Box<Feed>, size: Option<u64>, supplier: Option<String> },
    Follow(SocketAddr),
    Appointed,
}

impl Feed {
    pub async fn open(
        peers: &Arc<Peers>,
        peer: SocketAddr,
        question: BlobQuestion,
    ) -> Result<Opened, PeerError> {
        let opening = async {
            let (key, is_owner) = ((question.name.clone(), question.digest.clone()), question.may_fetch);
            let offset = question.offset;
            let link = peers.ask(peer, &Question::Blob(question)).await?;
            let mut feed =
                Box::new(Self { peers: peers.clone(), key, link, is_owner, offset, lag: Lag::default() });
            // As long as the owner's own upstream may take to answer.
            match feed.next_frame(client_time_limit(peers.upstream_timeout)).await? {
                Frame::Message(Answer::Blob { size, supplier }) => Ok(Opened::Feed { feed, size, supplier }),
                Frame::Message(Answer::Follow(other)) => Ok(Opened::Follow(other)),
                Frame::Message(Answer::Appointed) => Ok(Opened::Appointed),
                _ => Err(PeerError::out_of_turn()),
            }
        };
        let opened = opening.await;
        peers.note(peer, &opened);
        opened
    }

    pub fn peer(&self) -> SocketAddr {
        self.link.peer
    }

    pub async fn chunk(&mut self) -> Result<Option<Bytes>, PeerError> {
        // Long enough for the owner to notice a stall and resume.
        let chunk = match self.next_frame(self.peers.upstream_timeout * 3 / 2).await {
            Ok(Frame::Piece(piece)) if !piece.is_intact() => Err(PeerError::Nonsense(format!(
                "it sent a wrong piece of {}, at {}",
                self.key.1, self.offset
            ))),
            Ok(Frame::Piece(Piece { mark, bytes })) => {
                self.lag.note(mark.milliseconds);
                return Ok(Some(self.passed(bytes)));
            }
            Ok(Frame::Content(bytes)) => return Ok(Some(self.passed(bytes))),
            Ok(Frame::Message(Answer::Yes)) => return Ok(None),
            Ok(Frame::Message(_)) => Err(PeerError::out_of_turn()),
            Err(error) => Err(error),
        };
        self.peers.note(self.peer(), &chunk);
        chunk
    }

    fn passed(&mut self, bytes: Bytes) -> Bytes {
        self.offset += bytes.len() as u64;
        bytes
    }

    /// The next frame that is no heartbeat.
    async fn next_frame(&mut self, time_limit: Duration) -> Result<Frame<Answer>, PeerError> {
        let (mut last_progress, mut checked) = (Instant::now(), 0);
        loop {
            let (idle, hops) = match self.link.next().await? {
                Frame::Message(Answer::Checking(bytes)) if bytes > checked => {
                    (last_progress, checked) = (Instant::now(), bytes);
                    (Some(Idle::Checking(bytes)), 0)
                }
                // Passed on, old news could go round a circle for ever.
                Frame::Message(Answer::Checking(_)) => (None, 0),
                Frame::Message(Answer::Waiting(chain)) => {
                    let chain = self.up_to_this_node(chain)?;
                    let hops = chain.len().saturating_sub(1) as u32;
                    (Some(Idle::WaitingOn(chain)), hops)
                }
                frame => return Ok(frame),
            };
            if last_progress.elapsed() > time_limit + GRACE_PER_HOP * hops {
                return Err(PeerError::refused(format!("it has had nothing to send for {time_limit:?}")));
            }
            if let Some(idle) = idle {
                self.peers.idle.insert(self.key.clone(), (Instant::now(), idle));
            }
        }
    }

    fn up_to_this_node(&self, mut chain: Vec<SocketAddr>) -> Result<Vec<SocketAddr>, PeerError> {
        match chain.iter().position(|&node| node == self.peers.members.me) {
            Some(_) if !self.is_owner => return Err(PeerError::Circular),
            Some(own_place) => chain.truncate(own_place),
            None => {}
        }
        Ok(chain)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For each piece, the milliseconds since the one before: at the sender, and here.
    async fn was_ever_growing(runs: &[(usize, u32, u64)]) -> bool {
        let (mut lag, mut time, mut was_growing) = (Lag::default(), 0, false);
        for &(pieces, at_sender, here) in runs {
            for _ in 0..pieces {
                tokio::time::advance(Duration::from_millis(here)).await;
                time += at_sender;
                lag.note(time);
                was_growing |= lag.is_growing();
            }
        }
        was_growing
    }

    #[tokio::test(start_paused = true)]
    async fn a_slow_link_is_told_from_an_equal_one_from_a_pause_and_from_a_senders_backlog() {
        assert!(was_ever_growing(&[(6, 10, 100)]).await);
        assert!(was_ever_growing(&[(5000, 10, 10), (40, 10, 100)]).await);
        assert!(!was_ever_growing(&[(500, 10, 11)]).await);
        assert!(!was_ever_growing(&[(1, 10, 10), (1, 10, 2000), (100, 10, 10)]).await);
        assert!(!was_ever_growing(&[(5, 10, 10), (1, 600, 600), (60, 0, 10), (100, 10, 10)]).await);
    }
}
