//! Configuration that follows its files.
//!
//! Files are compared by content, which sees through the swap of symbolic links by which
//! Kubernetes updates a mounted Secret.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Result;
use arc_swap::{ArcSwap, Guard};
use parking_lot::Mutex;

use crate::oci::{Algorithm, Digest};
use crate::telemetry::metrics::METRICS;

/// An editor may empty a file before it writes it, and an empty file is valid.
const SETTLING_TIME: Duration = Duration::from_millis(100);

/// A value, and warnings about the files that it was read from.
pub type Loaded<T> = Result<(T, Vec<String>)>;

#[derive(Clone, PartialEq)]
struct SourceFile {
    path: PathBuf,
    limit: u64,
    /// `None` if it could not be read.
    content: Option<Digest>,
}

thread_local! {
    /// What the load in progress on this thread has read. Files name other files, so only a load knows.
    static SOURCES: RefCell<Option<Vec<SourceFile>>> = const { RefCell::new(None) };
}

/// Reads up to `limit` bytes of a configuration file, and has it watched.
pub(super) fn read(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    let (bytes, source) = read_source(path, limit);
    SOURCES.with_borrow_mut(|sources| sources.iter_mut().for_each(|sources| sources.push(source.clone())));
    bytes
}

/// Whether a file is there, and has its coming or going noticed.
pub(super) fn exists(path: &Path) -> bool {
    read(path, 0).is_ok() || path.exists()
}

/// A file that is read if it is there. Once it has been seen, its absence is an error rather than an empty
/// configuration.
#[derive(Clone, Debug, Default)]
pub(super) struct DefaultFile(Arc<AtomicBool>);

impl DefaultFile {
    pub fn at(&self, path: &'static str) -> Option<&'static Path> {
        let path = Path::new(path);
        let exists = exists(path);
        (self.0.fetch_or(exists, Relaxed) || exists).then_some(path)
    }
}

/// A pipe, as from `--registries <(…)`, can be read only once.
static READ_FROM_PIPES: Mutex<BTreeMap<PathBuf, Vec<u8>>> = Mutex::new(BTreeMap::new());

fn read_file(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    if let Some(bytes) = READ_FROM_PIPES.lock().get(path) {
        return Ok(bytes.clone());
    }
    let (file, mut bytes) = (File::open(path)?, Vec::new());
    (&file).take(limit).read_to_end(&mut bytes)?;
    if limit > 0 && file.metadata()?.file_type().is_fifo() {
        READ_FROM_PIPES.lock().insert(path.to_owned(), bytes.clone());
    }
    Ok(bytes)
}

fn read_source(path: &Path, limit: u64) -> (io::Result<Vec<u8>>, SourceFile) {
    let bytes = read_file(path, limit);
    let content = bytes.as_ref().ok().map(|bytes| Digest::of(Algorithm::Sha256, bytes));
    (bytes, SourceFile { path: path.to_owned(), limit, content })
}

fn recording<T>(load: impl FnOnce() -> T) -> (T, Vec<SourceFile>) {
    SOURCES.set(Some(Vec::new()));
    (load(), SOURCES.take().unwrap_or_default())
}

pub struct Watched<T> {
    /// For logs and metrics.
    name: &'static str,
    current: ArcSwap<T>,
    load: Box<dyn Fn() -> Loaded<T> + Send + Sync>,
    sources: Mutex<Vec<SourceFile>>,
    problem: Mutex<Option<String>>,
}

impl<T> Watched<T> {
    pub fn new(
        name: &'static str,
        load: impl Fn() -> Loaded<T> + Send + Sync + 'static,
    ) -> Result<Arc<Self>> {
        let (loaded, sources) = recording(&load);
        let (value, warnings) = loaded?;
        warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        METRICS.note_configuration(name, true);
        let (current, sources) = (ArcSwap::from_pointee(value), Mutex::new(sources));
        Ok(Arc::new(Self { name, current, load: Box::new(load), sources, problem: Mutex::new(None) }))
    }

    /// Cheap, and not for keeping across an await.
    pub fn get(&self) -> Guard<Arc<T>> {
        self.current.load()
    }

    pub fn snapshot(&self) -> Arc<T> {
        self.current.load_full()
    }
}

pub trait Reload: Send + Sync {
    /// Loads again if a file has changed, or in any case if `forced`. Waits for the disk.
    fn reload(&self, forced: bool);
    /// Why the files as they are now are not in use.
    fn problem(&self) -> Option<String>;
}

impl<T: Send + Sync> Reload for Watched<T> {
    fn reload(&self, forced: bool) {
        let mut sources = self.sources.lock();
        let look =
            || sources.iter().map(|source| read_source(&source.path, source.limit).1).collect::<Vec<_>>();
        if !forced {
            let found = look();
            if found == *sources {
                return;
            }
            std::thread::sleep(SETTLING_TIME);
            if look() != found {
                return;
            }
        }
        let loaded;
        (loaded, *sources) = recording(&self.load);
        METRICS.note_reload(self.name, loaded.is_ok());
        *self.problem.lock() = match loaded {
            Ok((value, warnings)) => {
                self.current.store(Arc::new(value));
                tracing::info!(configuration = self.name, "reloaded");
                warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
                None
            }
            Err(error) => {
                let error = format!("{error:#}");
                tracing::error!(
                    configuration = self.name,
                    error,
                    "cannot reload; the old configuration stays in use"
                );
                Some(error)
            }
        };
    }

    fn problem(&self) -> Option<String> {
        self.problem.lock().clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::text::read_text;

    #[test]
    fn a_pipe_among_the_files_does_not_stop_the_others_being_followed() {
        let (pipe, mut writer) = io::pipe().unwrap();
        io::Write::write_all(&mut writer, b"piped ").unwrap();
        drop(writer);
        let file = tempfile::NamedTempFile::new().unwrap();
        let paths =
            [format!("/dev/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&pipe)).into(), file.path().to_owned()];
        let load = move || Ok((read_text(&paths[0])? + &read_text(&paths[1])?, Vec::new()));
        let watched = Watched::new("test", load).unwrap();
        std::fs::write(file.path(), "changed").unwrap();
        watched.reload(false);
        assert_eq!(**watched.get(), "piped changed");
    }

    #[test]
    fn a_file_that_another_names_is_followed_even_from_before_it_exists() {
        let directory = tempfile::tempdir().unwrap();
        let root = directory.path().to_owned();
        let write = |name: &str, text: &str| std::fs::write(directory.path().join(name), text).unwrap();
        write("pointer", "a");
        write("a", "first");
        let load = move || Ok((read_text(&root.join(read_text(&root.join("pointer"))?))?, Vec::new()));
        let watched = Watched::new("test", load).unwrap();

        write("pointer", "b");
        watched.reload(false);
        assert!(**watched.get() == "first" && watched.problem().is_some());
        write("b", "second");
        watched.reload(false);
        assert!(**watched.get() == "second" && watched.problem().is_none());
    }
}
