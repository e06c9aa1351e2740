//! Asks the other nodes to remove images.

use std::net::SocketAddr;
use std::time::Duration;

use futures_util::{StreamExt, stream};

use super::link::PeerError;
use super::wire::{Answer, Question, Removed};
use super::{Peers, WAVE};
use crate::oci::ImageName;

/// So that the question and its answer each fit a frame.
const IMAGES_PER_QUESTION: usize = 64;
const TIME_LIMIT: Duration = Duration::from_secs(120);

impl Peers {
    /// For every listed peer, even one that is down, what became of each image.
    pub async fn remove(&self, images: &[ImageName]) -> Vec<(SocketAddr, Vec<Removed>)> {
        let ask = |peer| async move {
            let mut outcomes = Vec::new();
            for batch in images.chunks(IMAGES_PER_QUESTION) {
                match self.remove_at(peer, batch).await {
                    Ok(more) => outcomes.extend(more),
                    Err(error) => {
                        outcomes.resize(images.len(), Removed::Failed(error.to_string()));
                        break;
                    }
                }
            }
            (peer, outcomes)
        };
        stream::iter(self.members.listed()).map(ask).buffered(WAVE).collect().await
    }

    async fn remove_at(&self, peer: SocketAddr, images: &[ImageName]) -> Result<Vec<Removed>, PeerError> {
        match self.ask(peer, &Question::Remove(images.into())).await?.answer(TIME_LIMIT).await? {
            Answer::Removed(outcomes) if outcomes.len() == images.len() => Ok(outcomes),
            _ => Err(PeerError::out_of_turn()),
        }
    }
}
