//! Sends a blob to another node, or hands that node on to one that will.

use std::io::{self, Read, Seek};
use std::net::SocketAddr;
use std::pin::pin;

use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use tokio::time::{sleep, timeout};

use super::tree::Asker;
use super::{Answers, Out, Stop, gather};
use crate::oci::{Digest, Hasher};
use crate::proxy::{Blob, BlobSource};
use crate::storage::disk::{DamagedPiece, Piece, PieceTable, StoredBlob};
use crate::tiers::peer::members::RankKey;
use crate::tiers::peer::wire::{Answer, BlobQuestion, Frame};
use crate::tiers::peer::{BlobKey, HEARTBEAT};
use crate::util::tap::Tap;
use crate::util::task::blocking;

/// Small enough to be read within [`SILENCE`](crate::tiers::peer::SILENCE) from any disk that is worth waiting for.
const CHECK_STEP_BYTES: u64 = 2 << 20;

impl Answers {
    pub(super) async fn blob(
        &self,
        out: &mut Out<'_>,
        from: SocketAddr,
        question: BlobQuestion,
    ) -> Result<(), Stop> {
        let BlobQuestion { name, digest, size, offset, may_fetch, follows_any_but, .. } = &question;
        let (key, members) = ((name.clone(), digest.clone()), &self.peers.members);
        let asker = |size| {
            let failed_by = follows_any_but.as_deref()?;
            Some(Asker { address: from, is_member: members.contains(from), failed_by, size })
        };
        let place = |size| self.trees.place(&key, &asker(size)?, |peer| members.is_up(peer));
        let mut asked = self.reader_for(from, name.clone(), may_fetch.then(|| RankKey::content(digest)))?;
        let found = match out.while_waiting(asked.find_blob(digest, *size, *offset == 0)).await? {
            Err(_) if *may_fetch && name.is_private => {
                return out.say(self.appoint(&key, asker(*size))).await;
            }
            found => found?,
        };
        // The tree's shape depends on the size, so without one the asker first waits for the upstream's headers.
        if let Some(relay) = size.and_then(|size| place(Some(size))) {
            return out.say(Answer::Follow(relay)).await;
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
            opened = out.while_waiting(asked.open_blob(found, digest)) => opened??,
            () = cut_off => return Err(Stop::because("its endpoints are down")),
        };
        if let Some(relay) = size.is_none().then(|| place(blob.size)).flatten() {
            return out.say(Answer::Follow(relay)).await;
        }
        if blob.size.is_some_and(|size| *offset > size) {
            return Err(Stop::because("the blob ends before that offset"));
        }
        out.say(Answer::Blob { size: blob.size, supplier: asked.supplier() }).await?;
        match blob.source {
            BlobSource::Stored(stored) => self.send_stored(out, &question, &stored).await?,
            BlobSource::Downloading(reader) if reader.has_pieces() => {
                self.send_pieces(out, &question, &key, reader.pieces(*offset)).await??
            }
            _ => send_content(out, blob, *offset).await?,
        }
        out.say(Answer::Yes).await
    }

    /// Has the first asker of a private blob fetch it, and hands the others on to that one.
    fn appoint(&self, key: &BlobKey, asker: Option<Asker<'_>>) -> Answer {
        let members = &self.peers.members;
        let Some(asker) = asker.filter(|asker| asker.is_member) else { return Answer::Appointed };
        // This node's own download of it may be just beginning.
        let is_usable =
            |peer| (peer == members.me || members.is_up(peer)) && !asker.failed_by.contains(&peer);
        match self.peers.appointments.appoint(key, asker.address, is_usable) {
            appointed if appointed == asker.address => Answer::Appointed,
            appointed => {
                Answer::Follow(self.trees.place(key, &asker, |peer| members.is_up(peer)).unwrap_or(appointed))
            }
        }
    }

    /// The inner error is that of reading.
    async fn send_pieces(
        &self,
        out: &mut Out<'_>,
        question: &BlobQuestion,
        key: &BlobKey,
        pieces: impl Stream<Item = io::Result<Piece>>,
    ) -> Result<io::Result<()>, Stop> {
        let mut pieces = pin!(pieces);
        loop {
            let piece = match out.while_waiting(pieces.try_next()).await? {
                Ok(Some(piece)) => piece,
                ended => return Ok(ended.map(drop)),
            };
            if !question.may_fetch && self.peers.leaves.contains(key) {
                return Err(Stop::because("its link is too slow to relay"));
            }
            out.send(if question.takes_pieces { Frame::Piece(piece) } else { Frame::Content(piece.bytes) })
                .await?;
        }
    }

    /// The asker's clients read behind its download, so wrong bytes found only at their end would fail a pull. TLS guards
    /// them on the way, and the checksum of each piece against a disk that has gone bad.
    async fn send_stored(
        &self,
        out: &mut Out<'_>,
        question: &BlobQuestion,
        blob: &StoredBlob,
    ) -> Result<(), Stop> {
        let (key, size) = ((question.name.clone(), question.digest.clone()), blob.size);
        let digest = key.1.clone();
        let saved = out
            .while_waiting(self.store.run(move |store| store.partials.saved_pieces(&digest, size)))
            .await?;
        let table = match saved {
            Some(table) => Some(table),
            None => self.hash_stored(out, blob, &key.1).await?,
        };
        if let Some(table) = &table {
            let pieces = stream::try_unfold(question.offset, |offset| async move {
                let piece =
                    if offset < size { Some(table.read(blob.file.clone(), offset).await?) } else { None };
                Ok(piece.map(|piece| (piece, table.piece_end(offset))))
            });
            if self.send_pieces(out, question, &key, pieces).await?.is_ok() {
                return Ok(());
            }
        }
        let checking = self.store.run(move |store| {
            let _ = store.partials.forget_pieces(&key.1);
            store.blobs.rehash(&key.1)
        });
        // It goes on by itself if the blob is too large to keep the asker waiting.
        let _ = timeout(HEARTBEAT, checking).await;
        Err(Stop::because(DamagedPiece))
    }

    /// `None` if the blob is damaged.
    async fn hash_stored(
        &self,
        out: &mut Out<'_>,
        blob: &StoredBlob,
        digest: &Digest,
    ) -> Result<Option<PieceTable>, Stop> {
        let mut sums = (Hasher::new(digest.algorithm()), PieceTable::new(blob.size));
        (&*blob.file).rewind()?;
        loop {
            let (file, count);
            file = blob.file.clone();
            (sums, count) = blocking(move || {
                let (hasher, table) = &mut sums;
                let count = hasher.update_from(Tap((&*file).take(CHECK_STEP_BYTES), |bytes: &[u8]| {
                    table.extend(bytes);
                    Ok(())
                }));
                (sums, count)
            })
            .await;
            match count {
                Ok(CHECK_STEP_BYTES) => out.say(Answer::Checking(sums.1.length())).await?,
                Ok(_) if sums.0.digest() == *digest => break,
                _ => return Ok(None),
            }
        }
        let (digest, (_, table)) = (digest.clone(), sums);
        let saving = self.store.run(move |store| {
            store.partials.save_pieces(&digest, &table);
            table
        });
        out.while_waiting(saving).await.map(Some)
    }
}

/// For a download that has no checksums, such as one of unknown size.
async fn send_content(out: &mut Out<'_>, blob: Blob, offset: u64) -> Result<(), Stop> {
    let end = blob.whole().end;
    let (mut chunks, mut left) = (blob.read(offset..end).fuse(), end - offset);
    while let Some(chunk) = out.while_waiting(gather::next(&mut chunks, left)).await?? {
        left = left.saturating_sub(chunk.len() as u64);
        out.send(Frame::Content(chunk)).await?;
    }
    Ok(())
}
