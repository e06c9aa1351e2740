//! Commands on the store. They reach a running server through a Unix socket in its data directory,
//! and open the store themselves when none runs. The protocol is one line of JSON each way.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixListener;

use crate::store::{Limits, OpenError, Store};

const SOCKET: &str = "admin.sock";
const MAX_COMMAND_BYTES: u64 = 1 << 20;

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "kebab-case")]
pub enum Command {
    Verify,
}

type Reply = Result<Value, String>;

impl Command {
    fn execute(&self, store: &Store) -> Result<Value> {
        match self {
            Self::Verify => Ok(serde_json::to_value(store.verify(|_| Ok(()))?)?),
        }
    }

    pub fn run<T: DeserializeOwned>(&self, directory: &Path) -> Result<T> {
        ensure!(
            Store::exists(directory),
            "{} is not a pullgate data directory; name one with --data-dir",
            directory.display()
        );
        let result = match Store::open(directory, Limits::NONE) {
            Err(OpenError::InUse(_)) => {
                let reply = self.send(directory).with_context(|| {
                    format!("cannot reach the pullgate that is using {}", directory.display())
                })?;
                reply.map_err(|message| anyhow!(message))?
            }
            store => self.execute(&*store?)?,
        };
        Ok(serde_json::from_value(result)?)
    }

    fn send(&self, directory: &Path) -> io::Result<Reply> {
        let mut stream = at_socket(directory, |path| UnixStream::connect(path))?;
        writeln!(stream, "{}", serde_json::to_string(self)?)?;
        let mut line = String::new();
        BufReader::new(stream).read_line(&mut line)?;
        Ok(serde_json::from_str(&line)?)
    }
}

/// A socket's path may have only about 100 bytes. On Linux a descriptor can stand for the directory.
fn at_socket<T>(directory: &Path, act: impl Fn(&Path) -> io::Result<T>) -> io::Result<T> {
    act(&directory.join(SOCKET)).or_else(|error| match error.kind() {
        io::ErrorKind::InvalidInput if cfg!(target_os = "linux") => {
            let handle = File::open(directory)?;
            act(&PathBuf::from(format!("/proc/self/fd/{}/{SOCKET}", handle.as_raw_fd())))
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

pub fn listen(store: Arc<Store>) -> io::Result<Socket> {
    let path = store.directory().join(SOCKET);
    // We hold the directory's lock, so one that is there was left by a crash.
    let _ = fs::remove_file(&path);
    let listener = at_socket(store.directory(), |path| UnixListener::bind(path))?;
    fs::set_permissions(&path, fs::Permissions::from_mode(0o600))?;
    tokio::spawn(async move {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => drop(tokio::spawn(answer(store.clone(), stream))),
                Err(_) => tokio::time::sleep(std::time::Duration::from_millis(100)).await,
            }
        }
    });
    Ok(Socket(path))
}

async fn answer(store: Arc<Store>, mut stream: tokio::net::UnixStream) -> io::Result<()> {
    let mut line = String::new();
    tokio::io::BufReader::new((&mut stream).take(MAX_COMMAND_BYTES)).read_line(&mut line).await?;
    let reply: Reply = match serde_json::from_str::<Command>(&line) {
        Ok(command) => {
            store.run(move |store| command.execute(store)).await.map_err(|error| format!("{error:#}"))
        }
        Err(_) => Err("the running pullgate does not know this command; it may be an older version".into()),
    };
    stream.write_all(format!("{}\n", serde_json::to_string(&reply)?).as_bytes()).await
}
