//! Commands on the store. They reach a running server through a Unix socket in its data directory.
//! When none runs they open the store themselves, and talk to it over a socket pair in the same way.

pub mod wire;

use std::fs::{self, File};
use std::io::{self, BufWriter, Read};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use serde::{Deserialize, Serialize};
use serde_json::{Value, to_value};
use tokio::net::UnixListener;
use tokio::runtime::Handle;

use self::wire::{Message, Receiver, Sender};
use crate::images::{
    CommandContext, Copy, Export, ImageRequest, Import, NamedImage, Notice, PushedName, Queried, Query,
};
use crate::oci::ImageName;
use crate::registry::Reader;
use crate::storage::disk::Store;
use crate::tiers::peer::Peers;
use crate::util::task::{Tasks, log_panic};

const SOCKET: &str = "admin.sock";

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "kebab-case")]
pub enum Command {
    Verify,
    Warm(ImageRequest),
    Pin(ImageRequest),
    Unpin { images: Vec<ImageName> },
    Remove { images: Vec<ImageName> },
    RemoveEverywhere { images: Vec<ImageName> },
    List,
    Missing,
    Inventory,
    Export(Export),
    Import(Import),
    Copy(Copy),
    PruneImported { keep: Vec<NamedImage>, dry_run: bool },
    Query(Query),
    ListPushed,
    RemovePushed { images: Vec<PushedName> },
    ImportPushed(Import),
    PruneUntagged { dry_run: bool },
    PruneCache { dry_run: bool },
}

/// What commands act on.
#[derive(Clone)]
pub struct Service {
    pub store: Arc<Store>,
    pub reader: Arc<Reader>,
    pub peers: Option<Arc<Peers>>,
    pub runtime: Handle,
    /// What a warmed set must fit in.
    pub cache_size: u64,
    /// For how long a push may pause.
    pub gc_grace: Duration,
}

impl Service {
    /// Runs one command, on a thread of its own because it may wait for hours.
    pub fn answer(&self, stream: UnixStream) -> io::Result<()> {
        let (sender, mut receiver) = (Sender::new(stream.try_clone()?), Receiver::new(stream, |_| {}));
        let service = self.clone();
        let answer = move || {
            let unknown = "the running pullgate does not know this command; it may be another version";
            let command = receiver.line().map_err(|_| anyhow!(unknown));
            let execute = || command.and_then(|command| service.execute(command, receiver, &sender));
            let result = catch_unwind(AssertUnwindSafe(execute)).unwrap_or_else(|panic| {
                log_panic("command", &*panic);
                Err(anyhow!("the command failed with an internal error"))
            });
            // The client may have gone, which is how a command is stopped.
            let _ = sender.send(&Message::End(result.map_err(|error| format!("{error:#}"))));
        };
        std::thread::Builder::new().name("command".into()).spawn(answer).map(drop)
    }

    /// A command sees what all replicas have done, and they see what it did when it ends.
    fn execute(&self, command: Command, input: impl Read, output: &Sender) -> Result<Value> {
        let is_write = matches!(
            command,
            Command::Pin(_)
                | Command::Unpin { .. }
                | Command::Remove { .. }
                | Command::RemoveEverywhere { .. }
                | Command::Import(_)
                | Command::PruneImported { dry_run: false, .. }
                | Command::RemovePushed { .. }
                | Command::ImportPushed(_)
                | Command::PruneUntagged { dry_run: false }
        );
        if is_write || matches!(command, Command::Warm(_) | Command::PruneCache { dry_run: false }) {
            self.store.dir.require_writable()?;
        }
        let hosted = &self.reader.hosted;
        let warn = |text: String| drop(output.send(&Message::Notice(Notice::Warning(text))));
        let may_fetch =
            matches!(command, Command::Warm(_) | Command::Export(_) | Command::Pin(_) | Command::Copy(_));
        match self.runtime.block_on(hosted.refresh()) {
            Ok(()) => self.runtime.block_on(self.reader.catch_up()),
            Err(error) if is_write => return Err(error.into()),
            Err(error) => warn(format!("{error}; going by what this replica knows")),
        }
        let result = self.perform(command, input, output);
        self.runtime.block_on(async {
            if let Some(cache) = self.reader.proxy.shared.tier().filter(|_| may_fetch)
                && !cache.flush().await
            {
                warn("not all that was fetched has reached the bucket's cache yet".into());
            }
            if is_write {
                tokio::join!(hosted.settle(), self.reader.catch_up());
            }
        });
        result
    }

    fn perform(&self, command: Command, mut input: impl Read, output: &Sender) -> Result<Value> {
        let Self { store, reader, peers, runtime, cache_size, gc_grace } = self;
        let notify = &|notice| output.send(&Message::Notice(notice));
        let job = CommandContext::new(store, reader, runtime, *cache_size, notify).with_gc_grace(*gc_grace);
        if let Command::Pin(ImageRequest { images, .. })
        | Command::Export(Export { images, .. })
        | Command::Copy(Copy { images, .. }) = &command
        {
            job.receive_supplied(images, &mut input)?;
        }
        let mut output = BufWriter::with_capacity(wire::DATA_BYTES, output);
        Ok(match command {
            Command::Verify => {
                let mut report = store.verify(|_| Ok(()))?;
                runtime.block_on(reader.hosted.verify_remote(&mut report))?;
                to_value(report)
            }
            Command::Warm(request) => to_value(job.warm(&request)),
            Command::Pin(request) => to_value(job.pin(&request)),
            Command::Unpin { images } => to_value(job.unpin(&images)?),
            Command::Remove { images } => to_value(job.remove(&images, peers.as_deref(), false)?),
            Command::RemoveEverywhere { images } => to_value(job.remove(&images, peers.as_deref(), true)?),
            Command::List => to_value(job.list()?),
            Command::Missing => to_value(job.missing()),
            Command::Inventory => to_value(job.inventory()?),
            Command::Export(export) => to_value(job.export(&export, output)?),
            Command::Copy(copy) => to_value(job.copy(&copy)?),
            Command::PruneImported { keep, dry_run } => to_value(job.prune_imported(&keep, dry_run)?),
            Command::Query(query) => Ok(job.answer(query, &mut output)?),
            Command::Import(import) => to_value(job.import(&import, false, input)?),
            Command::ImportPushed(import) => to_value(job.import(&import, true, input)?),
            Command::ListPushed => to_value(job.list_pushed()?),
            Command::RemovePushed { images } => to_value(job.remove_pushed(&images)?),
            Command::PruneUntagged { dry_run } => to_value(job.prune_untagged(dry_run)?),
            Command::PruneCache { dry_run } => to_value(job.prune_cache(dry_run)?),
        }?)
    }
}

/// A socket's path may have only about 100 bytes. On Linux a descriptor can stand for the directory.
pub fn at_socket<T>(directory: &Path, act: impl Fn(&Path) -> io::Result<T>) -> io::Result<T> {
    act(&directory.join(SOCKET)).or_else(|error| match error.kind() {
        io::ErrorKind::InvalidInput => {
            let handle = File::open(directory)?;
            let too_long = || io::Error::other("the path is too long for a socket; use a shorter --data-dir");
            act(&crate::util::os::short_path(&handle).ok_or_else(too_long)?.join(SOCKET))
        }
        _ => Err(error),
    })
}

/// The socket's file, which is removed when this is dropped.
pub struct Socket(PathBuf);

impl Drop for Socket {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

/// A read-only data directory has no socket. Commands open it themselves, beside the server.
pub fn listen(
    store: Arc<Store>,
    reader: Arc<Reader>,
    peers: Option<Arc<Peers>>,
    gc_grace: Duration,
    tasks: &Tasks,
) -> io::Result<Option<Socket>> {
    if store.dir.is_read_only() {
        return Ok(None);
    }
    let path = store.dir.path().join(SOCKET);
    // We hold the directory's lock, so one that is there was left by a crash.
    let _ = fs::remove_file(&path);
    let listener = at_socket(store.dir.path(), |path| UnixListener::bind(path))?;
    fs::set_permissions(&path, fs::Permissions::from_mode(0o600))?;
    let service = Service {
        cache_size: store.space.cache_size(),
        store,
        reader,
        peers,
        gc_grace,
        runtime: Handle::current(),
    };
    tasks.spawn("admin socket", async move {
        loop {
            let stream = listener.accept().await.and_then(|(stream, _)| stream.into_std());
            if stream.and_then(|it| it.set_nonblocking(false).and_then(|()| service.answer(it))).is_err() {
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    });
    Ok(Some(Socket(path)))
}
