//! The one object that orders all changes, and this replica's copy of the state that they add up to.

mod commit;
pub mod trial;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::{MappedRwLockReadGuard, RwLock, RwLockReadGuard};
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, watch};
use tokio::time::{Instant, timeout};
use uuid::Uuid;

use self::commit::Queue;
use self::trial::Trial;
use super::client::{Client, Replaced, Version, seal, unseal};
use super::layout::{JOURNAL, ObjectId, check_format};
use super::state::{Change, State};
use super::{BucketError, Result, now};
use crate::storage::disk::PinIndex;

/// Every commit rewrites the journal, so beyond this many bytes of new entries a snapshot is made. So it
/// is while one huge entry lingers.
const TAIL_BYTES: usize = 32 << 10;

#[derive(Clone, Serialize, Deserialize)]
pub struct Head {
    /// The state after the first `covered` entries.
    snapshot: Option<ObjectId>,
    /// Those that the snapshot covers stay for a while, so that replicas need not load it.
    covered: usize,
    entries: Vec<Arc<Entry>>,
}

impl Head {
    pub fn first() -> Self {
        Self { snapshot: None, covered: 0, entries: vec![Entry::new(Vec::new())] }
    }

    fn parse(bytes: &[u8]) -> Result<Self> {
        /// A later release that changes the format says so here, where running replicas will see it.
        #[derive(Deserialize)]
        struct Later {
            format: String,
        }
        if let Some(Later { format }) = unseal(bytes) {
            check_format(&format)?;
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
    pub client: Arc<Client>,
    pins: Arc<PinIndex>,
    view: RwLock<View>,
    /// What the view was made from. Held while the journal is read, so that the view never goes back.
    head: Mutex<Option<(Head, Version)>>,
    pub queue: Queue,
    origin: Instant,
    /// When the last read that succeeded began, in nanoseconds after `origin` plus one; else 0.
    read_at: AtomicU64,
    pub changed: watch::Sender<()>,
}

impl Journal {
    pub fn new(client: Arc<Client>, pins: Arc<PinIndex>) -> Self {
        Self {
            client,
            pins,
            view: Default::default(),
            head: Default::default(),
            queue: Default::default(),
            origin: Instant::now(),
            read_at: 0.into(),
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
        self.client.set_up().await?;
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
        self.pins.replace_all(&view.state.images);
        *self.view.write() = view;
        self.changed.send_replace(());
    }

    fn apply(&self, entries: &[Arc<Entry>]) {
        let Some(last) = entries.last() else { return };
        let mut view = self.view.write();
        for change in entries.iter().flat_map(|entry| &entry.changes) {
            view.state.apply(change);
            if let Change::Image(name, image) = change {
                self.pins.set(name, image.clone());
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

    /// Reads the journal in order to write it.
    pub async fn read_latest(&self) -> Result<Latest<'_>> {
        Ok(Latest { journal: self, known: self.current_head(Instant::now()).await? })
    }

    /// Writes the entry, unless the journal has changed since it was drafted.
    pub async fn append(&self, draft: Draft) -> Result<Replaced> {
        let Draft { mut head, version, snapshot, entry } = draft;
        if let Some(snapshot) = snapshot {
            let id = self.new_object();
            // The journal can grow a little longer, which is better than taking no writes.
            if let Ok(Ok(())) = timeout(self.client.time_limit, self.client.write(&id.key(), snapshot)).await
            {
                head.entries.drain(..head.covered);
                (head.snapshot, head.covered) = (Some(id), head.entries.len());
            } else {
                tracing::warn!(
                    "cannot write a snapshot of the bucket's state in time; the next write tries again"
                );
            }
        }
        head.entries.push(entry.clone());
        let replaced = self.client.try_replace(JOURNAL, &version, seal(&head)?).await?;
        if let Replaced::Written(written) = &replaced {
            let mut known = self.head.lock().await;
            // Otherwise a read has brought this entry already.
            if known.as_ref().is_some_and(|(_, known)| *known == version) {
                self.apply(&[entry]);
                *known = Some((head, written.clone()));
            }
        }
        Ok(replaced)
    }
}

/// The journal as it was just read. The state does not change while this lives.
pub struct Latest<'a> {
    journal: &'a Journal,
    known: tokio::sync::MappedMutexGuard<'a, (Head, Version)>,
}

/// A new entry, and the version of the journal that it was decided on.
pub struct Draft {
    head: Head,
    version: Version,
    snapshot: Option<Bytes>,
    entry: Arc<Entry>,
}

impl Draft {
    pub fn id(&self) -> &str {
        &self.entry.id
    }
}

impl Latest<'_> {
    pub fn has_entry(&self, id: &str) -> bool {
        self.known.0.entries.iter().any(|entry| entry.id == id)
    }

    /// Lets `run` try changes out on the state. Readers wait meanwhile, and never see them.
    pub fn trial<T>(&self, run: impl FnOnce(&mut Trial<'_>) -> T) -> T {
        run(&mut Trial::new(&mut self.journal.view.write().state))
    }

    pub fn draft(self, changes: Vec<Change>) -> Result<Draft> {
        let (head, version) = self.known.clone();
        let is_long =
            seal(&&head.entries[head.covered..])?.len() > TAIL_BYTES || seal(&head)?.len() > 4 * TAIL_BYTES;
        let snapshot = is_long.then(|| seal(&*self.journal.state())).transpose()?;
        Ok(Draft { head, version, snapshot, entry: Entry::new(changes) })
    }
}
