//! A blob's bytes as they come from one peer.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

use super::link::{PeerConnection, PeerError};
use super::wire::{Answer, BlobQuestion, Frame, Question};
use super::{BlobKey, Idle, Peers};
use crate::upstream::client_time_limit;

/// A node waits this much longer for each node between it and the upstream. So when the first of
/// them stalls, only its own followers leave, and the rest of the tree stays as it is.
const GRACE_PER_HOP: Duration = Duration::from_secs(1);

pub struct Feed {
    peers: Arc<Peers>,
    key: BlobKey,
    link: PeerConnection,
    /// Such a peer outranks this node, so of any circle it is not this link that must give.
    is_owner: bool,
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
            let link = peers.ask(peer, &Question::Blob(question)).await?;
            let mut feed = Box::new(Self { peers: peers.clone(), key, link, is_owner });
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
            Ok(Frame::Content(bytes)) => return Ok(Some(bytes)),
            Ok(Frame::Message(Answer::Yes)) => return Ok(None),
            Ok(Frame::Message(_)) => Err(PeerError::out_of_turn()),
            Err(error) => Err(error),
        };
        self.peers.note(self.peer(), &chunk);
        chunk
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
