//! What peers say to each other. A connection carries one request and the frames that answer it.
//! A frame is a kind, a length in four bytes, and then JSON or content.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::oci::MutableRef;
use crate::oci::{Digest, ImageName, MAX_MANIFEST_BYTES, RemoteName, Repository, Tag};
use crate::policy::{Seconds, TagHistory};
use crate::storage::disk::{Mark, Piece, TagRecord};
use crate::util::clock::Reading;

/// For ALPN. Within a version, fields may be added but none may change. So may questions, which an older node
/// refuses as not understood, and answers to those questions.
pub const PROTOCOL: &[u8] = b"pullgate-peer/1";
const MESSAGE: u8 = b'm';
const CONTENT: u8 = b'c';
/// Content after its CRC-32 and its time, in four bytes each.
const PIECE: u8 = b'p';
const MARK_BYTES: usize = 8;
const MAX_MESSAGE_BYTES: usize = 64 << 10;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct PeerRequest {
    /// The asker's advertised address.
    pub from: SocketAddr,
    pub question: Question,
}

/// With `may_fetch` the asker takes the other for the owner. Without, it wants only what is there.
/// So it does from any offset but 0, or it would wait while the other fetched all that it has already.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Question {
    Ping,
    HoldsBlob(RemoteName, Digest),
    Blob(BlobQuestion),
    Manifest {
        name: RemoteName,
        digest: Digest,
        may_fetch: bool,
    },
    Tag {
        name: RemoteName,
        #[serde(rename = "pointer")]
        mutable_ref: MutableRef,
        rewritten: Repository,
        may_fetch: bool,
    },
    /// `rm --everywhere`.
    Remove(Vec<ImageName>),
    /// What the policy has recorded of a tag. The asker's own history, which may be empty, is taken in first.
    History(RemoteName, Tag, DatedHistory),
    /// Which served manifests name this digest.
    Parents(RemoteName, Digest),
    /// To the blob's owner: the asker gets it far more slowly than the node that it follows did.
    Slow(RemoteName, Digest),
}

/// With the sender's time, since nodes' clocks may differ.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DatedHistory {
    history: TagHistory,
    now: Seconds,
}

impl From<TagHistory> for DatedHistory {
    fn from(history: TagHistory) -> Self {
        Self { history, now: Reading::now().seconds }
    }
}

impl DatedHistory {
    pub fn by_own_clock(mut self) -> TagHistory {
        let now = Reading::now().seconds;
        self.history.follow_clock(now.saturating_sub(self.now), now);
        self.history
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BlobQuestion {
    pub name: RemoteName,
    pub digest: Digest,
    /// What a manifest said.
    pub size: Option<u64>,
    pub offset: u64,
    pub may_fetch: bool,
    /// Set if the asker will follow another node instead, to those that have failed it.
    pub follows_any_but: Option<Vec<SocketAddr>>,
    /// The asker can read frames that are pieces.
    #[serde(default)]
    pub takes_pieces: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Answer {
    /// The heartbeat: the sender, and the nodes that it is waiting on in turn.
    Waiting(Vec<SocketAddr>),
    /// A heartbeat that shows progress: the node at the head of the chain has hashed this much of its copy.
    Checking(u64),
    Yes,
    No(Refusal),
    Follow(SocketAddr),
    /// To a question about a private blob, which the owner has no login for: the asker is to fetch it.
    Appointed,
    /// Content follows, and then `Yes` once the sender has verified it.
    Blob {
        size: Option<u64>,
        supplier: Option<String>,
    },
    /// One frame of content follows.
    Manifest(About),
    /// One for each image, in order.
    Removed(Vec<Removed>),
    History(DatedHistory),
    Parents(Vec<Digest>),
    /// To [`Question::Slow`].
    Move(Move),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Move {
    /// The node to follow from now on, if that changes.
    pub to: Option<SocketAddr>,
    /// The asker is to send its followers away.
    pub is_leaf: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Removed {
    /// With the image's digest, if more than a record of it was there.
    Yes(Option<Digest>),
    Absent,
    Failed(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Refusal {
    pub reason: String,
    pub lack: Option<Lack>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Lack {
    /// The upstream does not have it, so no other node need be asked to fetch it.
    Upstream,
    /// The node has none of it and will not begin, which says nothing of the upstream.
    Here,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct About {
    pub digest: Digest,
    pub media_type: String,
    pub supplier: Option<String>,
    pub tag: Option<TagRecord>,
    pub confirmed_ago: Option<Duration>,
}

#[derive(Debug, PartialEq)]
pub enum Frame<T> {
    Message(T),
    Content(Bytes),
    Piece(Piece),
}

impl<T> Frame<T> {
    /// The bytes of a manifest or blob that it carries.
    pub fn content_length(&self) -> u64 {
        match self {
            Self::Message(_) => 0,
            Self::Content(bytes) | Self::Piece(Piece { bytes, .. }) => bytes.len() as u64,
        }
    }
}

pub async fn send<T: Serialize>(
    stream: &mut (impl AsyncWrite + Unpin + ?Sized),
    frame: Frame<T>,
) -> io::Result<()> {
    let (kind, mark, body) = match frame {
        Frame::Message(message) => (MESSAGE, None, serde_json::to_vec(&message)?.into()),
        Frame::Content(bytes) => (CONTENT, None, bytes),
        Frame::Piece(Piece { mark, bytes }) => (PIECE, Some([mark.crc, mark.milliseconds]), bytes),
    };
    let length = u32::try_from(body.len() + mark.map_or(0, |_| MARK_BYTES)).map_err(io::Error::other)?;
    let mut head = vec![kind];
    [length].into_iter().chain(mark.into_iter().flatten()).for_each(|number| head.put_u32(number));
    let mut stream = stream;
    (&mut stream).write_all_buf(&mut Buf::chain(&head[..], body)).await?;
    stream.flush().await
}

pub async fn receive<T: DeserializeOwned>(
    stream: &mut (impl AsyncRead + Unpin + ?Sized),
) -> io::Result<Frame<T>> {
    let (mut stream, mut head) = (stream, [0; 5]);
    stream.read_exact(&mut head).await?;
    let [kind, length @ ..] = head;
    let length = u32::from_be_bytes(length) as usize;
    match kind {
        MESSAGE if length <= MAX_MESSAGE_BYTES => {}
        CONTENT if (1..=MAX_MANIFEST_BYTES).contains(&length) => {}
        PIECE if (MARK_BYTES + 1..=MAX_MANIFEST_BYTES).contains(&length) => {}
        _ => return Err(io::Error::new(ErrorKind::InvalidData, "it sent something that is no frame")),
    }
    let mut body = BytesMut::with_capacity(length).limit(length);
    while body.has_remaining_mut() {
        if (&mut stream).read_buf(&mut body).await? == 0 {
            return Err(ErrorKind::UnexpectedEof.into());
        }
    }
    let mut body = body.into_inner().freeze();
    Ok(match kind {
        CONTENT => Frame::Content(body),
        PIECE => Frame::Piece(Piece {
            mark: Mark { crc: body.get_u32(), milliseconds: body.get_u32() },
            bytes: body,
        }),
        _ => Frame::Message(serde_json::from_slice(&body)?),
    })
}

/// Whatever is read as a frame is written as one that reads the same.
#[cfg(any(test, fuzzing))]
pub fn check_decoding(bytes: &[u8]) {
    use futures_util::FutureExt;

    fn check<T: Serialize + DeserializeOwned + PartialEq + std::fmt::Debug>(bytes: &[u8]) {
        let read = |mut bytes: &[u8]| receive::<T>(&mut bytes).now_or_never().unwrap().ok();
        if let Some(frame) = read(bytes) {
            let mut written = Vec::new();
            send(&mut written, frame).now_or_never().unwrap().unwrap();
            assert!(written.len() > MAX_MESSAGE_BYTES || read(&written) == read(bytes));
        }
    }
    check::<PeerRequest>(bytes);
    check::<Answer>(bytes);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tag_question_has_the_field_names_of_version_1() {
        let text =
            r#"{"Tag":{"name":"r.test/app","pointer":{"Tag":"v1"},"rewritten":"app","may_fetch":true}}"#;
        let question: Question = serde_json::from_str(text).unwrap();
        assert_eq!(serde_json::to_string(&question).unwrap(), text);
    }
}
