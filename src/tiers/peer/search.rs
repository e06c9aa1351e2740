//! Which peer a download turns to next.

use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};

use super::feed::{Feed, Opened};
use super::link::PeerError;
use super::members::RankKey;
use super::wire::{Answer, BlobQuestion, Lack, Move, Question, Refusal};
use super::{BlobKey, HEARTBEAT, Peers, SILENCE, WAVE, source_of};
use crate::tiers::{Search, Supply, TierSource, When};
use crate::util::task::logging_panic;

/// Owners that are well but do not deliver. After these, the fault is the upstream's.
const MAX_FRUITLESS_OWNERS: usize = 3;
/// After these, whoever is asked must send the bytes itself.
const MAX_FAILED_RELAYS: usize = 3;

/// A peer whose bytes break off this often is given up on, even if no other has them.
const MAX_SUPPLIES: usize = 3;
/// With less to come, a slow node stays in its place.
const MIN_BYTES_TO_MOVE: u64 = 1 << 20;
/// How long a slow node's followers have to leave it. Its new relay may be one that they feed, and to follow that sooner
/// would close a circle.
const MOVE_DELAY: Duration = Duration::from_millis(1500);

type Found = (Supply, TierSource);

pub struct BlobSearch {
    state: Arc<SearchState>,
    /// Requests that have not begun to deliver. A slow one is not given up for the next: they race.
    pending: JoinSet<Option<Result<Offer, PeerError>>>,
    /// Whom the bytes so far have come from.
    senders: Vec<SocketAddr>,
    /// Set while all of them have come in one answer.
    sole_sender: Option<SocketAddr>,
    owners_left: usize,
    has_asked_next_in_rank: bool,
}

/// What a search shares with its requests.
struct SearchState {
    peers: Arc<Peers>,
    key: BlobKey,
    size: Option<u64>,
    subject: RankKey,
    /// These are not asked again.
    spent: Mutex<Vec<SocketAddr>>,
    /// Nodes that this one was handed on to, in vain.
    failed_relays: Mutex<Vec<SocketAddr>>,
    /// These had a part in wrong bytes.
    blamed: Mutex<Vec<SocketAddr>>,
    has_reported_lag: AtomicBool,
}

impl Drop for SearchState {
    fn drop(&mut self) {
        self.peers.leaves.remove(&self.key);
    }
}

struct Offer {
    asked: SocketAddr,
    feed: Box<Feed>,
    size: Option<u64>,
    supplier: Option<String>,
}

#[async_trait::async_trait]
impl Search for BlobSearch {
    async fn open(&mut self, offset: u64, when: When) -> Option<Found> {
        self.sole_sender = None;
        let offer = match when {
            When::BeforeUpstream => self.before_upstream(offset).await?,
            When::InOutage | When::NoUpstream => self.in_outage(offset).await?,
        };
        self.pending = JoinSet::new();
        self.senders.push(offer.feed.peer());
        self.sole_sender = (offset == 0).then(|| offer.feed.peer());
        Some(self.state.clone().supply(offer))
    }

    fn blame(&mut self) {
        if let Some(sender) = self.sole_sender.take() {
            let error = PeerError::Nonsense(format!("it sent wrong bytes for {}", self.state.key.1));
            self.state.peers.note::<()>(sender, &Err(error));
        }
        self.state.blamed.lock().extend(&self.senders);
        self.state.spent.lock().append(&mut self.senders);
    }
}

impl BlobSearch {
    pub fn new(peers: Arc<Peers>, key: BlobKey, size: Option<u64>) -> Self {
        let subject = RankKey::content(&key.1);
        let (spent, failed_relays, blamed, has_reported_lag) = Default::default();
        Self {
            state: Arc::new(SearchState {
                peers,
                key,
                size,
                subject,
                spent,
                failed_relays,
                blamed,
                has_reported_lag,
            }),
            pending: JoinSet::new(),
            senders: Vec::new(),
            sole_sender: None,
            owners_left: MAX_FRUITLESS_OWNERS,
            has_asked_next_in_rank: false,
        }
    }

    /// Goes down the ranks. `None` when it is this node's turn to dial the upstream.
    async fn before_upstream(&mut self, offset: u64) -> Option<Offer> {
        // They were for an earlier offset.
        self.pending = JoinSet::new();
        let state = self.state.clone();
        let peers = &state.peers;
        let give_up = Instant::now() + 2 * peers.upstream_timeout;
        while self.owners_left > 0 {
            let Some(owner) = peers.members.above(&state.subject).into_iter().find(|&it| state.claim(it))
            else {
                if let Some(offer) = self.follow_appointed(offset).await {
                    return Some(offer);
                }
                return self.ask_next_in_rank(offset).await;
            };
            self.pending.spawn(logging_panic("peer request", state.clone().ask(owner, offset, true)));
            // An owner that cannot reach the upstream says so. One that waits for slow headers gets all its time.
            let time_left = give_up.saturating_duration_since(Instant::now());
            let limit = if self.owners_left == MAX_FRUITLESS_OWNERS {
                time_left
            } else {
                peers.time_limit().min(time_left)
            };
            match timeout(limit, self.pending.join_next()).await {
                Err(_) if limit == time_left => self.owners_left = 0,
                Ok(Some(Ok(Some(Ok(offer))))) => return Some(offer),
                Ok(Some(Ok(Some(Err(PeerError::Appointed))))) => {
                    self.owners_left = 0;
                    return self.ask_next_in_rank(offset).await;
                }
                Ok(Some(Ok(Some(Err(PeerError::Silent))))) => peers.call_roll(&state.subject).await,
                Ok(Some(Ok(Some(Err(PeerError::Broken(_) | PeerError::Circular))))) => {}
                Ok(Some(Ok(Some(Err(PeerError::Refused(Refusal { lack: Some(lack), .. })))))) => match lack {
                    Lack::Upstream => self.owners_left = 0,
                    Lack::Here => {}
                },
                _ => self.owners_left -= 1,
            }
        }
        None
    }

    /// This node owns the blob, but if it is private, it may have appointed another before its own client asked.
    async fn follow_appointed(&self, offset: u64) -> Option<Offer> {
        let (state, peers) = (&self.state, &self.state.peers);
        if !state.key.0.is_private {
            return None;
        }
        loop {
            let is_usable = |peer| peers.members.is_up(peer) && state.claim(peer);
            let appointed = peers.appointments.appoint(&state.key, peers.members.me, is_usable);
            if appointed == peers.members.me {
                return None;
            } else if let Ok(offer) = state.clone().ask(appointed, offset, false).await {
                return Some(offer);
            }
        }
    }

    /// Ranks shift as nodes come and go, so an owner may lack what the cluster has.
    async fn ask_next_in_rank(&mut self, offset: u64) -> Option<Offer> {
        if std::mem::replace(&mut self.has_asked_next_in_rank, true) {
            return None;
        }
        let state = &self.state;
        let (found, mut answers) = mpsc::unbounded_channel();
        for peer in state.peers.members.up(&state.subject).into_iter().take(WAVE) {
            let (asking, found) = (state.clone().if_it_has(peer), found.clone());
            // Left to finish, it marks a silent peer, so that it is not waited for again.
            state.peers.tasks.spawn("peer lookup", async move { found.send(asking.await) });
        }
        drop(found);
        while let Ok(Some(answer)) = timeout(2 * HEARTBEAT, answers.recv()).await {
            if let Some(holder) = answer
                && let Ok(offer) = state.clone().ask(holder, offset, false).await
            {
                return Some(offer);
            }
        }
        None
    }

    async fn in_outage(&mut self, offset: u64) -> Option<Offer> {
        let (state, senders) = (&self.state, &self.senders);
        let may_deliver = |peer| senders.iter().filter(|&&sender| sender == peer).count() < MAX_SUPPLIES;
        let ask = async |peer| if may_deliver(peer) { state.clone().if_it_has(peer).await } else { None };
        let mut holders = pin!(state.peers.canvass(&state.subject, ask));
        loop {
            let offer = tokio::select! {
                Some(Ok(Some(offer))) = self.pending.join_next() => offer,
                Some(holder) = holders.next() => state.clone().ask(holder, offset, false).await,
                else => return None,
            };
            if let Ok(offer) = offer {
                return Some(offer);
            }
        }
    }
}

impl SearchState {
    /// Whether the peer may be asked. Afterwards it may not.
    fn claim(&self, peer: SocketAddr) -> bool {
        let mut spent = self.spent.lock();
        let is_new = !spent.contains(&peer);
        spent.extend(is_new.then_some(peer));
        is_new
    }

    /// A peer that could not deliver before may well have the blob by now.
    async fn if_it_has(self: Arc<Self>, peer: SocketAddr) -> Option<SocketAddr> {
        let is_blamed = self.blamed.lock().contains(&peer);
        let question = Question::HoldsBlob(self.key.0.clone(), self.key.1.clone());
        (!is_blamed && self.peers.confirms(peer, &question).await).then_some(peer)
    }

    /// For a node that is only to send what it has.
    fn question(&self, offset: u64) -> BlobQuestion {
        let ((name, digest), size) = (self.key.clone(), self.size);
        BlobQuestion {
            name,
            digest,
            size,
            offset,
            may_fetch: false,
            follows_any_but: None,
            takes_pieces: true,
        }
    }

    /// Asks the owner for a place where this node holds up no other, and says when to move there.
    async fn step_aside(&self, owner: SocketAddr) -> Option<(Instant, SocketAddr)> {
        let question = Question::Slow(self.key.0.clone(), self.key.1.clone());
        let answer = async { self.peers.ask(owner, &question).await?.answer(SILENCE).await };
        let Ok(Answer::Move(Move { to, is_leaf })) = answer.await else { return None };
        if is_leaf {
            tracing::info!(digest = %self.key.1, "this node's link is slower than its peer's, so it relays this blob to none");
            self.peers.leaves.insert(self.key.clone());
        }
        Some((Instant::now() + if is_leaf { MOVE_DELAY } else { Duration::ZERO }, to?))
    }

    /// If anything fails, this node stays where it is.
    async fn move_to(&self, relay: SocketAddr, feed: &mut Box<Feed>) {
        if self.peers.members.is_up(relay)
            && let Ok(Opened::Feed { feed: other, .. }) =
                Feed::open(&self.peers, relay, self.question(feed.offset)).await
        {
            self.failed_relays.lock().iter_mut().filter(|it| **it == feed.peer()).for_each(|it| *it = relay);
            *feed = other;
        }
    }

    /// Asks a peer, and then whichever node it hands this one on to.
    async fn ask(
        self: Arc<Self>,
        asked: SocketAddr,
        offset: u64,
        may_fetch: bool,
    ) -> Result<Offer, PeerError> {
        let question =
            |may_fetch, follows_any_but| BlobQuestion { may_fetch, follows_any_but, ..self.question(offset) };
        let offer = |feed, size, supplier| Ok(Offer { asked, feed, size, supplier });
        loop {
            let failed = Some(self.failed_relays.lock().clone()).filter(|it| it.len() < MAX_FAILED_RELAYS);
            let may_follow = failed.is_some();
            let relay = match Feed::open(&self.peers, asked, question(may_fetch, failed)).await? {
                Opened::Feed { feed, size, supplier } => return offer(feed, size, supplier),
                Opened::Follow(relay) if may_follow => relay,
                Opened::Appointed if may_fetch => return Err(PeerError::Appointed),
                Opened::Follow(_) | Opened::Appointed => return Err(PeerError::out_of_turn()),
            };
            // A peer's word does not make this node dial a stranger.
            if self.peers.members.is_up(relay) && !self.failed_relays.lock().contains(&relay) {
                match Feed::open(&self.peers, relay, question(false, None)).await {
                    Ok(Opened::Feed { feed, size, supplier }) => return offer(feed, size, supplier),
                    Err(PeerError::Circular) => return Err(PeerError::Circular),
                    _ => {}
                }
            }
            self.failed_relays.lock().push(relay);
        }
    }

    fn supply(self: Arc<Self>, Offer { asked, feed, size, supplier }: Offer) -> Found {
        let sender = feed.peer();
        self.claim(asked);
        // Should the download come back for more, this one has let it down.
        self.failed_relays.lock().push(sender);
        let chunks =
            stream::try_unfold((self, feed, None), move |(state, mut feed, mut planned)| async move {
                let is_worthwhile = size.is_some_and(|size| feed.offset + MIN_BYTES_TO_MOVE < size);
                if is_worthwhile && feed.lag.is_growing() && !state.has_reported_lag.swap(true, Relaxed) {
                    planned = Box::pin(state.step_aside(asked)).await;
                }
                if let Some((_, relay)) = planned.take_if(|(due, _)| *due <= Instant::now()) {
                    Box::pin(state.move_to(relay, &mut feed)).await;
                }
                match feed.chunk().await {
                    Ok(chunk) => Ok(chunk.map(|chunk| (chunk, (state, feed, planned)))),
                    Err(error) => {
                        // A relay's failure is not the owner's, who will name another. But a circle
                        // means that others have left the owner, and count on this node.
                        if feed.peer() != asked && !matches!(error, PeerError::Circular) {
                            state.spent.lock().retain(|&peer| peer != asked);
                        }
                        Err(io::Error::other(error.to_string()))
                    }
                }
            });
        (Supply { size, chunks: Box::pin(chunks) }, source_of(sender, supplier))
    }
}
