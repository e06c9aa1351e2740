//! The command's end of the socket.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::admin::wire::{DATA_BYTES, Message, Receiver, Sender};
use crate::admin::{Command, at_socket};
use crate::app::standalone::Standalone;
use crate::config::{FetchFlags, PolicyFlags, StoreFlags};
use crate::images::{Notice, Queried, Query};
use crate::storage::disk::{OpenError, Store};

const START_UP_TIME: Duration = Duration::from_secs(3);

pub struct Client {
    directory: PathBuf,
    /// Present if no server runs.
    alone: Option<Standalone>,
    on_notice: Box<dyn Fn(Notice)>,
}

impl Client {
    pub fn existing(flags: &StoreFlags) -> Result<Self> {
        Self::expect_store(flags).and_then(|()| Self::creating(flags, None))
    }

    /// A mistyped directory must not be taken for an empty site.
    pub fn expect_store(flags: &StoreFlags) -> Result<()> {
        let directory = flags.data_dir()?;
        ensure!(
            crate::storage::disk::is_data_dir(&directory) || flags.bucket.bucket.is_some(),
            "{} is not a pullgate data directory; name one with --data-dir",
            directory.display()
        );
        Ok(())
    }

    /// `fetch` applies only if no server runs. Without it nothing is dialled then.
    pub fn creating(flags: &StoreFlags, fetch: Option<&FetchFlags>) -> Result<Self> {
        Self::open(flags, fetch, fetch.map(|it| &it.routing.policy))
    }

    /// `policy` applies only if no server runs.
    pub fn importing(flags: &StoreFlags, policy: &PolicyFlags) -> Result<Self> {
        Self::open(flags, None, Some(policy))
    }

    fn open(flags: &StoreFlags, fetch: Option<&FetchFlags>, policy: Option<&PolicyFlags>) -> Result<Self> {
        let directory = flags.data_dir()?;
        let alone = match Store::open(&directory, Standalone::limits(fetch)) {
            Err(OpenError::InUse(_)) => None,
            store => Some(Standalone::start(store?, &flags.bucket, fetch, policy)?),
        };
        Ok(Self { directory, alone, on_notice: Box::new(drop) })
    }

    pub fn has_server(&self) -> bool {
        self.alone.is_none()
    }

    pub fn telling(self, on_notice: impl Fn(Notice) + 'static) -> Self {
        self.alone.iter().flat_map(|it| &it.warnings).for_each(|it| on_notice(Notice::Warning(it.clone())));
        Self { on_notice: Box::new(on_notice), ..self }
    }

    pub fn run<T: DeserializeOwned>(&self, command: &Command) -> Result<T> {
        self.run_into(command, io::sink())
    }

    /// Runs a command that produces an archive.
    pub fn run_into<T: DeserializeOwned>(&self, command: &Command, output: impl Write) -> Result<T> {
        let (_sender, stream) = self.begin(command)?;
        self.finish(stream, output)
    }

    /// Runs a command that takes the archive which `send` writes, and may produce one.
    pub fn run_from<T: DeserializeOwned>(
        &self,
        command: &Command,
        send: impl FnOnce(&mut dyn Write) -> Result<()> + Send + 'static,
        output: impl Write,
    ) -> Result<T> {
        let (sender, stream) = self.begin(command)?;
        // Never joined: when the command fails early, this may be waiting for standard input.
        std::thread::spawn(move || {
            let sent = send(&mut &sender).map(|()| Value::Null);
            sender.send(&Message::End(sent.map_err(|error| format!("{error:#}"))))
        });
        self.finish(stream, output)
    }

    /// A server that is starting has the lock a moment before it has its socket.
    fn connect(&self) -> io::Result<UnixStream> {
        let began = Instant::now();
        loop {
            match at_socket(&self.directory, |path| UnixStream::connect(path)) {
                Err(_) if began.elapsed() < START_UP_TIME => std::thread::sleep(Duration::from_millis(50)),
                result => return result,
            }
        }
    }

    fn begin(&self, command: &Command) -> Result<(Sender, UnixStream)> {
        let stream = match &self.alone {
            Some(alone) => {
                let (ours, theirs) = UnixStream::pair()?;
                alone.service.answer(theirs).map(|()| ours)?
            }
            None => self.connect().with_context(|| {
                format!(
                    "another pullgate is using {} and cannot be reached; if it is a command, wait for it to end, and if it serves the directory read-only, stop it",
                    self.directory.display()
                )
            })?,
        };
        let sender = Sender::new(stream.try_clone()?);
        sender.send(command)?;
        Ok((sender, stream))
    }

    fn finish<T: DeserializeOwned>(&self, stream: UnixStream, mut output: impl Write) -> Result<T> {
        let mut data = BufReader::with_capacity(DATA_BYTES, Receiver::new(stream, &self.on_notice));
        while let bytes @ [_, ..] = data.fill_buf()? {
            let count = bytes.len();
            output.write_all(bytes).context("cannot write the output")?;
            data.consume(count);
        }
        output.flush().context("cannot write the output")?;
        Ok(serde_json::from_value(data.into_inner().end.and_then(Result::ok).unwrap_or_default())?)
    }
}

impl Queried for Client {
    fn answer(&self, query: Query, output: &mut dyn Write) -> Result<Value> {
        self.run_into(&Command::Query(query), output)
    }

    fn warn(&self, message: String) {
        (self.on_notice)(Notice::Warning(message));
    }
}
