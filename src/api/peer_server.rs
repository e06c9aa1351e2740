//! Answers other nodes' requests.

mod blobs;
mod gather;
mod tree;

use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use rustls::ServerConfig;
use tokio::runtime::Handle;
use tokio::time::{Instant, timeout};

use self::tree::Trees;
use crate::images::CommandContext;
use crate::net::{Duplex, Protocol};
use crate::oci::{ImageName, Manifest, RemoteName};
use crate::proxy::PullError;
use crate::registry::{ForPeer, Reader};
use crate::storage::disk::Store;
use crate::telemetry::metrics::METRICS;
use crate::tiers::Tagged;
use crate::tiers::peer::members::RankKey;
use crate::tiers::peer::wire::{
    self, About, Answer, Frame, Lack, PROTOCOL, PeerRequest, Question, Refusal, Removed,
};
use crate::tiers::peer::{BlobKey, HEARTBEAT, Peers, SILENCE};
use crate::upstream::Cause;
use crate::util::task::blocking;

/// An asker that reads nothing for this long has gone.
const SEND_TIME_LIMIT: Duration = Duration::from_secs(60);
/// Nodes learn of a circle from heartbeats, one node at a time, so news does not wait for the next.
const NEWS_INTERVAL: Duration = Duration::from_millis(25);

pub struct Answers {
    peers: Arc<Peers>,
    reader: Arc<Reader>,
    store: Arc<Store>,
    trees: Trees,
}

/// Why an answer ends early.
enum Stop {
    Refuse(Refusal),
    AskerLeft,
}

impl Stop {
    fn because(reason: impl ToString) -> Self {
        Self::Refuse(Refusal { reason: crate::oci::excerpt(&reason.to_string()), lack: None })
    }
}

impl From<PullError> for Stop {
    fn from(error: PullError) -> Self {
        let lack = match &error {
            PullError::Upstream(all) if all.0.iter().all(|it| it.cause == Cause::NotFound) => {
                Some(Lack::Upstream)
            }
            PullError::Unknown(_) => Some(Lack::Here),
            _ => None,
        };
        Self::Refuse(Refusal { reason: crate::oci::excerpt(&error.to_string()), lack })
    }
}

impl From<io::Error> for Stop {
    fn from(error: io::Error) -> Self {
        Self::because(error)
    }
}

impl Protocol for Answers {
    fn name(&self) -> &'static [u8] {
        PROTOCOL
    }

    fn tls(&self) -> Arc<ServerConfig> {
        self.peers.identity.get().answering.clone()
    }

    fn serve<'a>(&'a self, stream: &'a mut dyn Duplex) -> BoxFuture<'a, ()> {
        async move {
            let request = timeout(2 * SILENCE, wire::receive::<PeerRequest>(stream)).await;
            let mut out = Out { peers: &self.peers, stream, blob: None };
            let ended = match request {
                Ok(Ok(Frame::Message(request))) => self.answer(&mut out, request).await,
                // It may be of a later release.
                _ => Err(Stop::because("the request was not understood")),
            };
            if let Err(Stop::Refuse(refusal)) = ended {
                let _ = out.say(Answer::No(refusal)).await;
            }
        }
        .boxed()
    }
}

impl Answers {
    pub fn new(peers: Arc<Peers>, reader: Arc<Reader>, store: Arc<Store>) -> Self {
        Self { peers, reader, store, trees: Trees::default() }
    }

    async fn answer(
        &self,
        out: &mut Out<'_>,
        PeerRequest { from, question }: PeerRequest,
    ) -> Result<(), Stop> {
        match question {
            Question::Ping => out.say(Answer::Yes).await,
            Question::HoldsBlob(name, digest) => {
                let mut asked = self.reader_for(from, name, None)?;
                out.while_waiting(asked.stored_blob(&digest)).await??;
                out.say(Answer::Yes).await
            }
            Question::Remove(images) => self.remove(out, from, images).await,
            Question::History(name, tag, theirs) => {
                let (asked, theirs) = (self.reader_for(from, name, None)?, theirs.by_own_clock());
                let history = out.while_waiting(asked.exchange_history(tag, &theirs)).await?;
                out.say(Answer::History(history.into())).await
            }
            Question::Parents(name, part) => {
                out.say(Answer::Parents(self.reader_for(from, name, None)?.parents_of(&part))).await
            }
            Question::Slow(name, digest) => {
                let members = &self.peers.members;
                let verdict =
                    self.trees.move_slow(&(name, digest), from, members.me, |peer| members.is_up(peer));
                out.say(Answer::Move(verdict)).await
            }
            Question::Blob(question) => self.blob(out, from, question).await,
            Question::Manifest { name, digest, may_fetch } => {
                let mut asked = self.reader_for(from, name, may_fetch.then(|| RankKey::content(&digest)))?;
                let manifest = out.while_waiting(asked.manifest(&digest)).await??;
                out.manifest(&manifest, asked.supplier(), None).await
            }
            Question::Tag { name, mutable_ref, rewritten, may_fetch } => {
                let subject = may_fetch.then(|| RankKey::mutable_ref(&name, &mutable_ref));
                let mut asked = self.reader_for(from, name, subject)?;
                let tagged = out.while_waiting(asked.tag(mutable_ref, &rewritten)).await??;
                out.manifest(&tagged.manifest, asked.supplier(), Some(&tagged)).await
            }
        }
    }

    /// `to_fetch` is set if the asker takes this node for its owner.
    fn reader_for(
        &self,
        from: SocketAddr,
        name: RemoteName,
        to_fetch: Option<RankKey>,
    ) -> Result<ForPeer<'_>, Stop> {
        let members = &self.peers.members;
        // It has ranked this node under another address. Two such nodes could each wait for the other.
        if to_fetch.as_ref().is_some_and(|subject| !members.outranks(from, subject)) {
            tracing::warn!(peer = %from, advertised = %members.me, "a peer lists this node under another address than --advertise");
            return Err(Stop::because(format!("it advertises {}, and must be listed so", members.me)));
        }
        Ok(self.reader.for_peer(name, to_fetch.is_some())?)
    }

    async fn remove(&self, out: &mut Out<'_>, from: SocketAddr, images: Vec<ImageName>) -> Result<(), Stop> {
        let (store, reader, runtime) = (self.store.clone(), self.reader.clone(), Handle::current());
        let remove = blocking(move || {
            let (cache_size, notify) = (store.space.cache_size(), &|_| Ok(()));
            let context = CommandContext::new(&store, &reader, &runtime, cache_size, notify);
            let outcomes = context.remove_each(&images)?;
            for (image, _) in images.iter().zip(&outcomes).filter(|(_, it)| matches!(it, Removed::Yes(_))) {
                tracing::info!(%image, peer = %from, "removed an image for a peer's `rm --everywhere`");
            }
            anyhow::Ok(outcomes)
        });
        let outcomes = out.while_waiting(remove).await?.map_err(Stop::because)?;
        out.say(Answer::Removed(outcomes)).await
    }
}

/// The way back to the asker.
struct Out<'a> {
    peers: &'a Peers,
    stream: &'a mut dyn Duplex,
    /// What heartbeats are about.
    blob: Option<BlobKey>,
}

impl Out<'_> {
    async fn send(&mut self, frame: Frame<Answer>) -> Result<(), Stop> {
        let content = frame.content_length();
        let Ok(Ok(())) = timeout(SEND_TIME_LIMIT, wire::send(self.stream, frame)).await else {
            return Err(Stop::AskerLeft);
        };
        METRICS.peer_sent_bytes.inc_by(content);
        Ok(())
    }

    async fn say(&mut self, answer: Answer) -> Result<(), Stop> {
        self.send(Frame::Message(answer)).await
    }

    /// Heartbeats tell the asker that it is the upstream which is slow, and not this node that is gone.
    async fn while_waiting<T>(&mut self, work: impl Future<Output = T>) -> Result<T, Stop> {
        let (mut work, mut said) = (pin!(work), None::<(Instant, Answer)>);
        loop {
            let pause = if said.is_some() && self.blob.is_some() { NEWS_INTERVAL } else { HEARTBEAT };
            if let Ok(value) = timeout(pause, &mut work).await {
                return Ok(value);
            }
            let heartbeat = self.peers.heartbeat(self.blob.as_ref());
            if said.as_ref().is_none_or(|(at, last)| at.elapsed() >= HEARTBEAT || *last != heartbeat) {
                said = Some((Instant::now(), heartbeat.clone()));
                self.say(heartbeat).await?;
            }
        }
    }

    async fn manifest(
        &mut self,
        manifest: &Manifest,
        supplier: Option<String>,
        tag: Option<&Tagged>,
    ) -> Result<(), Stop> {
        let about = About {
            digest: manifest.digest.clone(),
            media_type: manifest.media_type.clone(),
            supplier,
            tag: tag.map(|tag| tag.record.clone()),
            confirmed_ago: tag.and_then(|tag| tag.confirmed_ago),
        };
        self.say(Answer::Manifest(about)).await?;
        self.send(Frame::Content(manifest.bytes.clone())).await
    }
}
