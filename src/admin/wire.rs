//! What passes over the socket: the command as a line of JSON, and then messages each way, a line each.
//! Archives go through it too, because the server may not be able to open the client's files.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;

use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::images::{InputError, Notice};

/// A good amount to send at a time.
pub const DATA_BYTES: usize = 256 << 10;
/// Room for an inventory of two million blobs.
const MAX_LINE_BYTES: u64 = 64 << 20;

#[derive(Serialize, Deserialize)]
pub enum Message {
    /// This many bytes of an archive follow the line.
    Data(u64),
    Notice(Notice),
    End(Result<Value, String>),
}

pub struct Sender(Mutex<UnixStream>);

impl Sender {
    pub fn new(stream: UnixStream) -> Self {
        // The default makes the two sides of a copy take turns.
        let _ = socket2::SockRef::from(&stream).set_send_buffer_size(8 * DATA_BYTES);
        Self(Mutex::new(stream))
    }

    pub fn send(&self, line: &impl Serialize) -> io::Result<()> {
        self.send_with(line, &[])
    }

    fn send_with(&self, line: &impl Serialize, data: &[u8]) -> io::Result<()> {
        let line = serde_json::to_string(line)? + "\n";
        let mut stream = self.0.lock();
        stream.write_all(line.as_bytes())?;
        stream.write_all(data)
    }
}

impl Write for &Sender {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.send_with(&Message::Data(bytes.len() as u64), bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Reads as the data that was sent. That ends well only if the sender says so.
pub struct Receiver<F> {
    stream: BufReader<UnixStream>,
    on_notice: F,
    data_left: u64,
    pub end: Option<Result<Value, String>>,
}

fn hung_up() -> io::Error {
    io::Error::new(ErrorKind::UnexpectedEof, "pullgate stopped before the command was done")
}

impl<F: FnMut(Notice)> Receiver<F> {
    pub fn new(stream: UnixStream, on_notice: F) -> Self {
        Self { stream: BufReader::new(stream), on_notice, data_left: 0, end: None }
    }

    pub fn line<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let mut line = Vec::new();
        (&mut self.stream).take(MAX_LINE_BYTES).read_until(b'\n', &mut line)?;
        if line.is_empty() { Err(hung_up()) } else { Ok(serde_json::from_slice(&line)?) }
    }
}

impl<F: FnMut(Notice)> Read for Receiver<F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.data_left == 0 {
            match &self.end {
                Some(Ok(_)) => return Ok(0),
                Some(Err(message)) => return Err(io::Error::other(InputError(message.clone()))),
                None => match self.line()? {
                    Message::Data(length) => self.data_left = length,
                    Message::Notice(notice) => (self.on_notice)(notice),
                    Message::End(end) => self.end = Some(end),
                },
            }
        }
        match (&mut self.stream).take(self.data_left).read(buffer)? {
            0 if !buffer.is_empty() => Err(hung_up()),
            count => {
                self.data_left -= count as u64;
                Ok(count)
            }
        }
    }
}
