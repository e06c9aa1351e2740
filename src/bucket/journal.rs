//! The one object that orders all changes, and this replica's copy of the state that they add up to.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::{MappedRwLockReadGuard, RwLock, RwLockReadGuard};
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, OnceCell, watch};
use tokio::time::{Instant, sleep, timeout};
use uuid::Uuid;

use super::client::{Client, Version, seal, unseal};
use super::layout::{self, JOURNAL, ObjectId};
use super::state::{Change, State};
use super::{BucketError, Result, now};
use crate::store::Store;

/// Every commit rewrites the journal, so beyond this many bytes of new entries a snapshot is made. So it
/// is while one huge entry lingers.
const TAIL_BYTES: usize = 32 << 10;
/// The longest pause after losing a race to another writer.
const CONFLICT_PAUSE_MILLISECONDS: u64 = 40;

#[derive(Clone, Serialize, Deserialize)]
struct Head {
    /// The state after the first `covered` entries.
    snapshot: Option<ObjectId>,
    /// Those that the snapshot covers stay for a while, so that replicas need not load it.
    covered: usize,
    entries: Vec<Arc<Entry>>,
}

impl Head {
    fn parse(bytes: &[u8]) -> Result<Self> {
        /// A later release that changes the format says so here, where running replicas will see it.
        #[derive(Deserialize)]
        struct Later {
            format: String,
        }
        if let Some(Later { format }) = unseal(bytes) {
            layout::check_format(&format)?;
        }
        unseal(bytes)
            .filter(|head: &Self| head.covered < head.entries.len())
            .ok_or(BucketError::Damaged(JOURNAL.into()))
    }

    async fn load(&self, client: &Client) -> Result<View> {
        let mut state = State::default();
        if let Some(key) = self.snapshot.map(ObjectId::key) {
            let snapshot = client.read_sealed(&key).await?.and_then(|(state, _)| state);
            state = snapshot.ok_or(BucketError::Damaged(key))?;
        }
        self.entries[self.covered..].iter().flat_map(|it| &it.changes).for_each(|it| state.apply(it));
        Ok(View { last: self.entries.last().map(|entry| entry.id.clone()), state })
    }
}

/// The state, for one who does not follow the journal.
pub async fn read_state(client: &Client) -> Result<State> {
    let (bytes, _) = client.read_changed(JOURNAL, None).await?.ok_or(BucketError::Damaged(JOURNAL.into()))?;
    Ok(Head::parse(&bytes)?.load(client).await?.state)
}

#[derive(Serialize, Deserialize)]
struct Entry {
    /// Also keeps any version of the journal from recurring.
    id: String,
    changes: Vec<Change>,
}

impl Entry {
    fn new(changes: Vec<Change>) -> Arc<Self> {
        Arc::new(Self { id: Uuid::new_v4().simple().to_string(), changes })
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct View {
    /// The id of the last entry applied. `None` until the journal has been read.
    pub last: Option<String>,
    pub state: State,
}

pub struct Journal {
    client: Arc<Client>,
    store: Arc<Store>,
    view: RwLock<View>,
    /// What the view was made from. Held while the journal is read, so that the view never goes back.
    head: Mutex<Option<(Head, Version)>>,
    /// Spares this replica's writers from racing each other.
    turn: Mutex<()>,
    origin: Instant,
    /// When the last read that succeeded began, in nanoseconds after `origin` plus one; else 0.
    read_at: AtomicU64,
    conditions_hold: OnceCell<()>,
    pub changed: watch::Sender<()>,
}

impl Journal {
    pub fn new(client: Arc<Client>, store: Arc<Store>) -> Self {
        Self {
            client,
            store,
            view: Default::default(),
            head: Default::default(),
            turn: Default::default(),
            origin: Instant::now(),
            read_at: 0.into(),
            conditions_hold: OnceCell::new(),
            changed: watch::Sender::default(),
        }
    }

    pub fn view(&self) -> RwLockReadGuard<'_, View> {
        // A writer that waits for the state to be saved must not hold up every request behind it.
        self.view.read_recursive()
    }

    pub fn state(&self) -> MappedRwLockReadGuard<'_, State> {
        RwLockReadGuard::map(self.view(), |view| &view.state)
    }

    /// The state has every commit that ended before this time.
    pub fn read_at(&self) -> Option<Instant> {
        self.read_at.load(SeqCst).checked_sub(1).map(|time| self.origin + Duration::from_nanos(time))
    }

    /// A name for an object whose upload begins now. A slow clock does not put it behind the fence.
    pub fn new_object(&self) -> ObjectId {
        ObjectId::new(now().max(self.state().fence))
    }

    /// Returns once the state has every commit that ended before `since`. Callers share reads.
    pub async fn refresh(&self, since: Instant) -> Result<()> {
        self.current_head(since).await.map(drop)
    }

    async fn current_head(
        &self,
        since: Instant,
    ) -> Result<tokio::sync::MappedMutexGuard<'_, (Head, Version)>> {
        let mut known = self.head.lock().await;
        if self.read_at().is_none_or(|read_at| read_at <= since) {
            let began = Instant::now();
            self.read(&mut known).await?;
            self.read_at.store((began - self.origin).as_nanos() as u64 + 1, SeqCst);
        }
        tokio::sync::MutexGuard::try_map(known, Option::as_mut)
            .map_err(|_| BucketError::Damaged(JOURNAL.into()))
    }

    async fn read(&self, known: &mut Option<(Head, Version)>) -> Result<()> {
        // The journal goes first. So where there is a format and no journal, it has been lost.
        if known.is_none() && !layout::has_format(&self.client).await? {
            let first = Head { snapshot: None, covered: 0, entries: vec![Entry::new(Vec::new())] };
            if self.client.size_of(JOURNAL).await?.is_none() {
                self.client.replace(JOURNAL, None, seal(&first)?).await?;
            }
            layout::write_format(&self.client).await?;
        }
        let version = known.as_ref().map(|(_, version)| version);
        let Some((bytes, version)) = self.client.read_changed(JOURNAL, version).await? else { return Ok(()) };
        let head = Head::parse(&bytes)?;
        let last = self.view().last.clone();
        match head.entries.iter().position(|entry| Some(&entry.id) == last.as_ref()) {
            Some(place) => self.apply(&head.entries[place + 1..]),
            None => self.install(head.load(&self.client).await?),
        }
        *known = Some((head, version));
        Ok(())
    }

    pub fn install(&self, view: View) {
        self.store.kept().replace_all(&view.state.images);
        *self.view.write() = view;
        self.changed.send_replace(());
    }

    fn apply(&self, entries: &[Arc<Entry>]) {
        let Some(last) = entries.last() else { return };
        let mut view = self.view.write();
        for change in entries.iter().flat_map(|entry| &entry.changes) {
            view.state.apply(change);
            if let Change::Image(name, image) = change {
                self.store.kept().set(name, image.clone());
            }
        }
        view.last = Some(last.id.clone());
        self.changed.send_replace(());
    }

    /// Looks at the state as it is now, with the snapshot that the journal depends on.
    pub async fn inspect<T>(&self, look: impl FnOnce(&State, Option<ObjectId>) -> T) -> Result<T> {
        let head = self.current_head(Instant::now()).await?;
        Ok(look(&self.state(), head.0.snapshot))
    }

    /// Makes the changes that `decide` asks for, on exactly the state that it saw. It is asked again
    /// whenever another writer came first. Says whether there were any.
    pub async fn commit(&self, decide: impl Fn(&State) -> Result<Vec<Change>>) -> Result<bool> {
        let commit = async {
            self.conditions_hold.get_or_try_init(|| layout::check_conditional_writes(&self.client)).await?;
            let _turn = self.turn.lock().await;
            let mut tried: Vec<String> = Vec::new();
            loop {
                let known = self.current_head(Instant::now()).await?;
                if known.0.entries.iter().any(|entry| tried.contains(&entry.id)) {
                    return Ok(true);
                }
                let entry = Entry::new(decide(&self.state())?);
                if entry.changes.is_empty() {
                    return Ok(false);
                }
                let (mut head, version) = known.clone();
                let is_long = seal(&&head.entries[head.covered..])?.len() > TAIL_BYTES
                    || seal(&head)?.len() > 4 * TAIL_BYTES;
                let snapshot = is_long.then(|| seal(&*self.state())).transpose()?;
                drop(known);

                if let Some(snapshot) = snapshot {
                    let id = self.new_object();
                    // The journal can grow a little longer, which is better than taking no writes.
                    if let Ok(Ok(())) =
                        timeout(self.client.patience, self.client.write(&id.key(), snapshot)).await
                    {
                        head.entries.drain(..head.covered);
                        (head.snapshot, head.covered) = (Some(id), head.entries.len());
                    } else {
                        tracing::warn!(
                            "cannot write a snapshot of the bucket's state in time; the next write tries again"
                        );
                    }
                }
                tried.push(entry.id.clone());
                head.entries.push(entry.clone());
                if let Some(written) = self.client.replace(JOURNAL, Some(&version), seal(&head)?).await? {
                    let mut known = self.head.lock().await;
                    // Otherwise a read has brought this entry already.
                    if known.as_ref().is_some_and(|(_, known)| *known == version) {
                        self.apply(&[entry]);
                        *known = Some((head, written));
                    }
                    return Ok(true);
                }
                sleep(Duration::from_millis(Uuid::new_v4().as_u64_pair().1 % CONFLICT_PAUSE_MILLISECONDS))
                    .await;
            }
        };
        let limit = 2 * self.client.patience;
        let late = || BucketError::Unavailable(format!("its journal could not be written in {limit:?}"));
        timeout(limit, commit).await.map_err(|_| late())?
    }
}
