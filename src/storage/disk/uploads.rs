//! Blob uploads in progress. They outlive a restart.

use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use dashmap::DashMap;
use tokio::sync::{Mutex, OwnedMutexGuard};
use uuid::Uuid;

use super::blobs::Blobs;
use super::data_dir::DataDir;
use super::in_use::InUse;
use super::layout::fingerprint;
use super::repositories::Repositories;
use super::space::{Charge, Space};
use crate::oci::{Algorithm, Digest, Hasher, Repository};
use crate::util::files::{self, Durability};
use crate::util::task::Sink;

const MAX_UPLOADS: usize = 1024;
/// At the limit, sessions idle for this long make way for new ones.
const IDLE_ENOUGH_TO_REPLACE: Duration = Duration::from_secs(600);
/// Until then, an upload is likely to go on.
const IDLE_ENOUGH_TO_COUNT: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
pub enum UploadError {
    #[error("{MAX_UPLOADS} uploads are in progress, which is the limit; try again when some have finished")]
    TooMany,
    #[error("the upload has the digest {found}, not {claimed}")]
    WrongDigest { found: Digest, claimed: Digest },
    #[error(transparent)]
    Disk(#[from] io::Error),
}

struct Session {
    /// The fingerprint of the repository.
    owner: String,
    state: Arc<Mutex<State>>,
}

struct State {
    length: u64,
    /// The hash of all `length` bytes, unless a restart or a rewind lost it.
    hasher: Option<Hasher>,
    last_used: SystemTime,
    ended: bool,
    incomplete: Charge,
}

/// The sole right to change one upload.
pub struct Upload {
    pub id: Uuid,
    /// Set when no client knows the id, so that nobody could resume it.
    pub ends_when_dropped: bool,
    uploads: Arc<Uploads>,
    path: PathBuf,
    state: OwnedMutexGuard<State>,
}

pub struct Uploads {
    dir: Arc<DataDir>,
    space: Arc<Space>,
    blobs: Arc<Blobs>,
    in_use: Arc<InUse>,
    repositories: Arc<Repositories>,
    sessions: DashMap<Uuid, Session>,
}

impl Uploads {
    pub(super) fn new(blobs: &Arc<Blobs>, repositories: &Arc<Repositories>) -> Self {
        Self {
            dir: blobs.dir.clone(),
            space: blobs.space.clone(),
            blobs: blobs.clone(),
            in_use: blobs.in_use.clone(),
            repositories: repositories.clone(),
            sessions: DashMap::new(),
        }
    }

    /// Forgets all of them, and leaves their files.
    pub(super) fn clear(&self) {
        self.sessions.clear();
    }

    /// `algorithm` is a guess at the digest to come. A wrong one costs a second pass over the file.
    pub fn start(
        self: &Arc<Self>,
        repository: &Repository,
        algorithm: Algorithm,
    ) -> Result<Upload, UploadError> {
        if self.sessions.len() >= MAX_UPLOADS && self.expire(IDLE_ENOUGH_TO_REPLACE) == 0 {
            return Err(UploadError::TooMany);
        }
        let (id, owner) = (Uuid::new_v4(), fingerprint(repository.as_str()));
        let path = self.upload_path(id, &owner);
        self.space.make_room_for_files();
        files::in_parent(&path, Durability::Promised, || File::create_new(&path))?;
        let state = State {
            length: 0,
            hasher: Some(Hasher::new(algorithm)),
            last_used: SystemTime::now(),
            ended: false,
            incomplete: self.space.incomplete.charge(),
        };
        let state = Arc::new(Mutex::new(state));
        let guard = state.clone().try_lock_owned().map_err(io::Error::other)?;
        self.sessions.insert(id, Session { owner, state });
        Ok(Upload { id, ends_when_dropped: false, uploads: self.clone(), path, state: guard })
    }

    /// Waits for any request that is using the upload. Does not wait for the disk.
    pub async fn resume(self: &Arc<Self>, repository: &Repository, id: Uuid) -> Option<Upload> {
        let owner = fingerprint(repository.as_str());
        let state = self.sessions.get(&id).filter(|session| session.owner == owner)?.state.clone();
        let mut state = Some(state.lock_owned().await).filter(|state| !state.ended)?;
        state.last_used = SystemTime::now();
        Some(Upload {
            id,
            ends_when_dropped: false,
            uploads: self.clone(),
            path: self.upload_path(id, &owner),
            state,
        })
    }

    fn upload_path(&self, id: Uuid, owner: &str) -> PathBuf {
        self.dir.layout.uploads().join(format!("{id}.{owner}"))
    }

    pub(super) fn load(&self) -> io::Result<()> {
        files::each_entry(&self.dir.layout.uploads(), |name, entry| {
            if let Some((Ok(id), owner)) =
                name.split_once('.').map(|(id, owner)| (id.parse(), owner.to_owned()))
            {
                let metadata = entry.metadata()?;
                let state = State {
                    length: metadata.len(),
                    hasher: None,
                    last_used: metadata.modified()?,
                    incomplete: self.space.incomplete.charge(),
                    ended: false,
                };
                self.sessions.insert(id, Session { owner, state: Arc::new(Mutex::new(state)) });
            }
            Ok(())
        })
    }

    /// Ends the overdraft of uploads that have paused, since they may stay until collection.
    pub fn count_idle(&self) {
        for session in &self.sessions {
            if let Ok(state) = session.state.try_lock()
                && state.last_used.elapsed().is_ok_and(|idle| idle >= IDLE_ENOUGH_TO_COUNT)
            {
                state.incomplete.clear();
            }
        }
    }

    /// Removes uploads that nobody has touched for `idle`, and says how many.
    pub(super) fn expire(self: &Arc<Self>, idle: Duration) -> usize {
        let abandoned = self.sessions.iter().filter_map(|session| {
            let state = session.state.clone().try_lock_owned().ok()?;
            let (id, path) = (*session.key(), self.upload_path(*session.key(), &session.owner));
            (state.last_used.elapsed().ok()? >= idle).then(|| Upload {
                id,
                ends_when_dropped: false,
                uploads: self.clone(),
                path,
                state,
            })
        });
        // Collected first, because cancelling changes the map.
        abandoned.collect::<Vec<_>>().into_iter().map(Upload::cancel).count()
    }
}

impl Upload {
    pub fn length(&self) -> u64 {
        self.state.length
    }

    /// Takes back everything after `length`.
    pub fn rewind(&mut self, length: u64) -> io::Result<()> {
        File::options().write(true).open(&self.path)?.set_len(length)?;
        (self.state.length, self.state.hasher) = (length, None);
        Ok(())
    }

    /// Ends the upload. If its bytes have the digest claimed, they are now in the repository.
    pub fn finish(self, repository: &Repository, claimed: &Digest) -> Result<(), UploadError> {
        let result = self.store_as(repository, claimed);
        if result.is_ok() {
            self.state.incomplete.clear();
            let _ = self.uploads.space.enforce_limits();
        }
        self.cancel();
        result
    }

    fn store_as(&self, repository: &Repository, claimed: &Digest) -> Result<(), UploadError> {
        let file = File::options().read(true).write(true).open(&self.path)?;
        if file.metadata()?.len() != self.length() {
            return Err(io::Error::other("the upload's file was changed from outside").into());
        }
        let found = match self
            .state
            .hasher
            .as_ref()
            .map(Hasher::digest)
            .filter(|it| it.algorithm() == claimed.algorithm())
        {
            Some(found) => found,
            None => {
                let mut hasher = Hasher::new(claimed.algorithm());
                hasher.update_from((&file).take(self.length()))?;
                hasher.digest()
            }
        };
        if found != *claimed {
            return Err(UploadError::WrongDigest { found, claimed: claimed.clone() });
        }
        file.sync_data()?;
        let _using = self.uploads.in_use.using([claimed]);
        self.uploads.blobs.add_durable(&self.path, claimed)?;
        Ok(self.uploads.repositories.link_blob(repository, claimed)?)
    }

    pub fn cancel(mut self) {
        self.ends_when_dropped = true;
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        if !self.ends_when_dropped {
            return;
        }
        self.state.ended = true;
        self.uploads.sessions.remove(&self.id);
        if let Err(error) = files::remove(&self.path) {
            tracing::warn!(path = %self.path.display(), %error, "cannot remove an upload");
        }
    }
}

impl Sink for Upload {
    fn write(&mut self, chunks: &[Bytes]) -> io::Result<()> {
        let bytes = chunks.iter().map(|chunk| chunk.len() as u64).sum();
        self.uploads.space.grow_outside_cap(&self.state.incomplete, bytes)?;
        let state = &mut *self.state;
        files::write_chunks_at(&File::options().write(true).open(&self.path)?, chunks, state.length)?;
        if let Some(hasher) = &mut state.hasher {
            chunks.iter().for_each(|chunk| hasher.update(chunk));
        }
        (state.length, state.last_used) = (state.length + bytes, SystemTime::now());
        Ok(())
    }
}
