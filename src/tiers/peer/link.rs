//! The asker's side of one connection.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::{Stream, StreamExt, stream};
use tokio::io::BufReader;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::members::RankKey;
use super::wire::{self, Answer, Frame, PeerRequest, Question, Refusal};
use super::{PeerIdentity, Peers, SILENCE, WAVE};
use crate::telemetry::metrics::METRICS;

/// A ping cannot show that a peer has stopped sending nonsense.
const BAN: Duration = Duration::from_secs(300);
/// Without a buffer, rustls makes a system call for every 4 KiB.
const BLOB_BUFFER_BYTES: usize = 128 << 10;

#[derive(Debug, thiserror::Error)]
pub enum PeerError {
    #[error("it said nothing for {SILENCE:?}")]
    Silent,
    #[error("{0}")]
    Broken(String),
    #[error("{0}")]
    Nonsense(String),
    /// The peer is well, but did not deliver.
    #[error("{}", crate::oci::excerpt(&.0.reason))]
    Refused(Refusal),
    #[error("it is waiting for this node")]
    Circular,
    #[error("it has appointed this node to fetch it")]
    Appointed,
}

impl PeerError {
    pub fn refused(reason: impl ToString) -> Self {
        Self::Refused(Refusal { reason: reason.to_string(), lack: None })
    }

    pub fn out_of_turn() -> Self {
        Self::Nonsense("it answered another question".into())
    }
}

impl From<io::Error> for PeerError {
    fn from(error: io::Error) -> Self {
        use rustls::{AlertDescription, Error};
        Self::Broken(match error.get_ref().and_then(|inner| inner.downcast_ref()) {
            Some(Error::InvalidCertificate(_) | Error::AlertReceived(AlertDescription::UnknownCA)) => {
                "it has another secret in its --peer-secret-file".into()
            }
            Some(Error::AlertReceived(_) | Error::InvalidMessage(_)) => {
                format!("{error}; is it a pullgate started with --peer?")
            }
            _ if error.kind() == ErrorKind::UnexpectedEof => "it hung up".into(),
            _ => error.to_string(),
        })
    }
}

pub struct PeerConnection {
    pub peer: SocketAddr,
    stream: TlsStream<BufReader<TcpStream>>,
}

impl PeerConnection {
    pub async fn open(
        identity: &PeerIdentity,
        from: SocketAddr,
        peer: SocketAddr,
        question: &Question,
    ) -> Result<Self, PeerError> {
        let connector = TlsConnector::from(identity.asking.clone());
        let request = PeerRequest { from, question: question.clone() };
        let connect = async {
            let socket = TcpStream::connect(peer).await?;
            socket.set_nodelay(true)?;
            let capacity = if matches!(question, Question::Blob(_)) { BLOB_BUFFER_BYTES } else { 1 << 10 };
            let socket = BufReader::with_capacity(capacity, socket);
            let mut stream = Box::pin(connector.connect(peer.ip().into(), socket)).await?;
            wire::send(&mut stream, Frame::Message(request)).await?;
            Ok(Self { peer, stream })
        };
        timeout(SILENCE, connect).await.map_err(|_| PeerError::Silent)?
    }

    /// A refusal is returned as an error.
    pub async fn next(&mut self) -> Result<Frame<Answer>, PeerError> {
        match timeout(SILENCE, wire::receive(&mut self.stream)).await.map_err(|_| PeerError::Silent)?? {
            Frame::Message(Answer::No(refusal)) => Err(PeerError::Refused(refusal)),
            frame => {
                METRICS.peer_received_bytes.inc_by(frame.content_length());
                Ok(frame)
            }
        }
    }

    /// The first message that is no heartbeat.
    pub async fn answer(&mut self, time_limit: Duration) -> Result<Answer, PeerError> {
        let answer = async {
            loop {
                match self.next().await? {
                    Frame::Message(Answer::Waiting(_)) => {}
                    Frame::Message(answer) => return Ok(answer),
                    Frame::Content(_) | Frame::Piece(_) => return Err(PeerError::out_of_turn()),
                }
            }
        };
        timeout(time_limit, answer)
            .await
            .map_err(|_| PeerError::refused(format!("no answer in {time_limit:?}")))?
    }
}

impl Peers {
    pub(super) async fn ask(
        &self,
        peer: SocketAddr,
        question: &Question,
    ) -> Result<PeerConnection, PeerError> {
        PeerConnection::open(&self.identity.snapshot(), self.members.me, peer, question).await
    }

    /// Whether the peer answers yes.
    pub(super) async fn confirms(&self, peer: SocketAddr, question: &Question) -> bool {
        let answer = async { self.ask(peer, question).await?.answer(2 * SILENCE).await };
        answer.await.inspect_err(|error| self.note_health(peer, error)).is_ok_and(|it| it == Answer::Yes)
    }

    /// Asks everyone in order of rank, a wave at a time, and gives what they have as it comes.
    pub(super) fn canvass<T, F: Future<Output = Option<T>>>(
        &self,
        subject: &RankKey,
        ask: impl FnMut(SocketAddr) -> F,
    ) -> impl Stream<Item = T> {
        stream::iter(self.members.everyone(subject))
            .map(ask)
            .buffer_unordered(WAVE)
            .filter_map(std::future::ready)
            .fuse()
    }

    /// Records how a request for content ended.
    pub(super) fn note<T>(&self, peer: SocketAddr, result: &Result<T, PeerError>) {
        let label = match result {
            Ok(_) => "ok",
            Err(PeerError::Refused(_) | PeerError::Circular | PeerError::Appointed) => "declined",
            Err(PeerError::Silent | PeerError::Broken(_)) => "failed",
            Err(PeerError::Nonsense(_)) => "wrong",
        };
        METRICS.peer_requests.get_or_create(&[("result", label)]).inc();
        if let Err(error) = result {
            tracing::debug!(%peer, error = %error, "a peer did not deliver");
            self.note_health(peer, error);
        }
    }

    pub(super) fn note_health(&self, peer: SocketAddr, error: &PeerError) {
        match error {
            PeerError::Silent | PeerError::Broken(_) => self.members.mark_down(peer, Duration::ZERO, error),
            PeerError::Nonsense(_) => self.members.mark_down(peer, BAN, error),
            PeerError::Refused(_) | PeerError::Circular | PeerError::Appointed => {}
        }
    }
}
