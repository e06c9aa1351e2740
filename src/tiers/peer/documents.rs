//! Asking peers for manifests and tags.

use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;

use futures_util::StreamExt;
use tokio::time::sleep;

use super::link::PeerError;
use super::members::RankKey;
use super::wire::{About, Answer, Frame, Question};
use super::{HEARTBEAT, Peers, SILENCE, WAVE, source_of};
use crate::oci::MutableRef;
use crate::oci::{Digest, Manifest, RemoteName, Repository};

use crate::tiers::{Tagged, TierSource, When};

/// A dead owner refuses at once, so trying the next costs little.
const MAX_OWNERS: usize = 4;

struct Document {
    manifest: Manifest,
    about: About,
    place: TierSource,
}

impl Peers {
    pub(super) async fn find_manifest(
        &self,
        name: &RemoteName,
        digest: &Digest,
        when: When,
    ) -> Option<(Manifest, TierSource)> {
        let (subject, may_fetch) = (RankKey::content(digest), when == When::BeforeUpstream);
        let question = Question::Manifest { name: name.clone(), digest: digest.clone(), may_fetch };
        let found = match when {
            When::BeforeUpstream => self.ask_owner(&subject, &question).await,
            When::InOutage | When::NoUpstream => {
                let ask = |peer| self.copy_at(peer, &question);
                pin!(self.canvass(&subject, ask)).next().await
            }
        };
        found.map(|found| (found.manifest, found.place))
    }

    pub(super) async fn find_tag(
        &self,
        name: &RemoteName,
        mutable_ref: &MutableRef,
        rewritten: &Repository,
        when: When,
    ) -> Option<(Tagged, TierSource)> {
        let (subject, may_fetch) = (RankKey::mutable_ref(name, mutable_ref), when == When::BeforeUpstream);
        // The owner has no login to check it with.
        if name.is_private && may_fetch {
            return None;
        }
        let question = Question::Tag {
            name: name.clone(),
            mutable_ref: mutable_ref.clone(),
            rewritten: rewritten.clone(),
            may_fetch,
        };
        let Document { manifest, about, place } = match when {
            When::BeforeUpstream => self.ask_owner(&subject, &question).await?,
            When::InOutage | When::NoUpstream => self.newest_copy(&subject, &question).await?,
        };
        let record = about.tag.filter(|tag| tag.digest == manifest.digest && tag.rewritten == *rewritten)?;
        let confirmed_ago = about.confirmed_ago.filter(|_| may_fetch);
        Some((Tagged { manifest: Arc::new(manifest), record, confirmed_ago }, place))
    }

    /// A document is small, so after any delay or refusal the node simply fetches it itself.
    async fn ask_owner(&self, subject: &RankKey, question: &Question) -> Option<Document> {
        for owner in self.members.above(subject).into_iter().take(MAX_OWNERS) {
            match self.document(owner, question).await {
                Err(PeerError::Broken(_)) => {}
                result => return result.ok(),
            }
        }
        None
    }

    /// Nodes may have seen a tag at different times.
    async fn newest_copy(&self, subject: &RankKey, question: &Question) -> Option<Document> {
        let since = |copy: &Document| copy.about.tag.as_ref().map(|tag| tag.since);
        let mut copies = pin!(self.canvass(subject, |peer| self.copy_at(peer, question)));
        let first = copies.next().await?;
        let newer = async |newest, copy| if since(&copy) > since(&newest) { copy } else { newest };
        Some(copies.take(WAVE).take_until(sleep(HEARTBEAT)).fold(first, newer).await)
    }

    async fn copy_at(&self, peer: SocketAddr, question: &Question) -> Option<Document> {
        self.document(peer, question).await.ok()
    }

    async fn document(&self, peer: SocketAddr, question: &Question) -> Result<Document, PeerError> {
        let result = self.receive_document(peer, question).await;
        self.note(peer, &result);
        result
    }

    async fn receive_document(&self, peer: SocketAddr, question: &Question) -> Result<Document, PeerError> {
        let mut link = self.ask(peer, question).await?;
        // Long enough to tell a silent peer from a busy one.
        let time_limit = self.time_limit().max(SILENCE + HEARTBEAT);
        let Answer::Manifest(about) = link.answer(time_limit).await? else {
            return Err(PeerError::out_of_turn());
        };
        let Frame::Content(bytes) = link.next().await? else { return Err(PeerError::out_of_turn()) };
        let expected = if let Question::Manifest { digest, .. } = question { digest } else { &about.digest };
        if !expected.matches(&bytes) {
            return Err(PeerError::Nonsense(format!("it sent wrong bytes for {expected}")));
        }
        let manifest = Manifest::parse(bytes, expected.clone(), Some(&about.media_type));
        let manifest = manifest.map_err(PeerError::refused)?;
        Ok(Document { manifest, place: source_of(peer, about.supplier.clone()), about })
    }
}
