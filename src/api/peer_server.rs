//! Answers other nodes' requests.

mod gather;
mod tree;

use std::io::{self, Read, Seek};
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, StreamExt};
use rustls::ServerConfig;
use tokio::runtime::Handle;
use tokio::time::{sleep, timeout};

use self::tree::{Asker, Trees};
use crate::images::CommandContext;
use crate::net::{Duplex, Protocol};
use crate::oci::{Digest, Hasher, ImageName, Manifest, RemoteName};
use crate::proxy::{BlobSource, PullError};
use crate::registry::{ForPeer, Reader};
use crate::storage::disk::{Store, StoredBlob};
use crate::telemetry::metrics::METRICS;
use crate::tiers::Tagged;
use crate::tiers::peer::members::RankKey;
use crate::tiers::peer::wire::{
    self, About, Answer, BlobQuestion, Frame, Lack, PROTOCOL, PeerRequest, Question, Refusal, Removed,
};
use crate::tiers::peer::{BlobKey, HEARTBEAT, Peers, SILENCE};
use crate::upstream::Cause;
use crate::util::task::blocking;

/// An asker that reads nothing for this long has gone.
const SEND_TIME_LIMIT: Duration = Duration::from_secs(60);
/// Small enough to be read within [`SILENCE`] from any disk that is worth waiting for.
const CHECK_STEP_BYTES: u64 = 2 << 20;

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

    async fn blob(&self, out: &mut Out<'_>, from: SocketAddr, question: BlobQuestion) -> Result<(), Stop> {
        let BlobQuestion { name, digest, size, offset, may_fetch, follows_any_but } = question;
        let key = (name.clone(), digest.clone());
        let mut asked = self.reader_for(from, name, may_fetch.then(|| RankKey::content(&digest)))?;
        let found = match out.while_waiting(asked.find_blob(&digest, size, offset == 0)).await? {
            Err(_) if may_fetch && key.0.is_private => {
                return out.say(self.appoint(&key, from, follows_any_but.as_deref())).await;
            }
            found => found?,
        };
        if let Some(failed_by) = &follows_any_but {
            let members = &self.peers.members;
            let asker = Asker { address: from, is_member: members.contains(from), failed_by };
            if let Some(relay) = self.trees.place(&key, &asker, |peer| members.is_up(peer)) {
                return out.say(Answer::Follow(relay)).await;
            }
        }
        out.blob = Some(key.clone());
        let is_cut_off = asked.is_cut_off(&found);
        let cut_off = async {
            sleep(HEARTBEAT).await;
            while self.peers.heard_of(&key).is_some() || !is_cut_off() {
                sleep(HEARTBEAT).await;
            }
        };
        let blob = tokio::select! {
            biased;
            opened = out.while_waiting(asked.open_blob(found, &digest)) => opened??,
            () = cut_off => return Err(Stop::because("its endpoints are down")),
        };
        if blob.size.is_some_and(|size| offset > size) {
            return Err(Stop::because("the blob ends before that offset"));
        }
        out.say(Answer::Blob { size: blob.size, supplier: asked.supplier() }).await?;
        if let BlobSource::Stored(stored) = &blob.source {
            self.check_at_rest(out, stored, &digest).await?;
        }
        let end = blob.whole().end;
        let (mut chunks, mut left) = (blob.read(offset..end).fuse(), end - offset);
        while let Some(chunk) = out.while_waiting(gather::next(&mut chunks, left)).await?? {
            left = left.saturating_sub(chunk.len() as u64);
            out.send(Frame::Content(chunk)).await?;
        }
        out.say(Answer::Yes).await
    }

    /// Has the first asker of a private blob fetch it, and hands the others on to that one.
    fn appoint(&self, key: &BlobKey, from: SocketAddr, follows_any_but: Option<&[SocketAddr]>) -> Answer {
        let members = &self.peers.members;
        let Some(failed_by) = follows_any_but.filter(|_| members.contains(from)) else {
            return Answer::Appointed;
        };
        // This node's own download of it may be just beginning.
        let is_usable = |peer| (peer == members.me || members.is_up(peer)) && !failed_by.contains(&peer);
        match self.peers.appointments.appoint(key, from, is_usable) {
            appointed if appointed == from => Answer::Appointed,
            appointed => {
                let asker = Asker { address: from, is_member: true, failed_by };
                Answer::Follow(self.trees.place(key, &asker, |peer| members.is_up(peer)).unwrap_or(appointed))
            }
        }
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

    /// The asker's clients read behind its download, so wrong bytes found only at their end would
    /// fail a pull. TLS guards them on the way, and this against a disk that has gone bad.
    async fn check_at_rest(&self, out: &mut Out<'_>, blob: &StoredBlob, digest: &Digest) -> Result<(), Stop> {
        let (mut hasher, mut checked) = (Hasher::new(digest.algorithm()), 0);
        (&*blob.file).rewind()?;
        loop {
            let (file, count);
            file = blob.file.clone();
            (hasher, count) = blocking(move || {
                let count = hasher.update_from((&*file).take(CHECK_STEP_BYTES));
                (hasher, count)
            })
            .await;
            checked += CHECK_STEP_BYTES;
            match count {
                Ok(CHECK_STEP_BYTES) => out.say(Answer::Checking(checked)).await?,
                Ok(_) if hasher.digest() == *digest => return Ok(()),
                _ => break,
            }
        }
        let digest = digest.clone();
        out.while_waiting(self.store.run(move |store| store.blobs.recheck(&digest, true))).await??;
        Err(Stop::because("its copy was damaged"))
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
        let content = if let Frame::Content(bytes) = &frame { bytes.len() as u64 } else { 0 };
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
        let mut work = pin!(work);
        loop {
            match timeout(HEARTBEAT, &mut work).await {
                Ok(value) => return Ok(value),
                Err(_) => self.say(self.peers.heartbeat(self.blob.as_ref())).await?,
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
