//! What the fake registry sends, and the ways in which the sending goes wrong.

use std::io::{self, BufReader, ErrorKind, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use bytes::Bytes;
use serde_json::{Value, json};

use crate::PATIENCE;
use crate::wire::{Headers, Stream, encode_chunk, encode_head};

/// Holds replies back until a test opens it.
#[derive(Clone, Default)]
pub struct Gate(Arc<(Mutex<bool>, Condvar)>);

impl Gate {
    pub fn open(&self) {
        *self.0.0.lock().unwrap() = true;
        self.0.1.notify_all();
    }

    /// Gives up only well after the test would have.
    pub fn wait(&self) {
        drop(self.0.1.wait_timeout_while(self.0.0.lock().unwrap(), 2 * PATIENCE, |open| !*open));
    }
}

#[derive(Clone)]
enum Interruption {
    Cut,
    Stall,
    Hold(Gate),
}

#[derive(Clone, PartialEq)]
enum Form {
    Http,
    /// The body alone, with no status line or headers.
    Raw,
    Tunnel(SocketAddr),
}

#[derive(Clone)]
#[must_use]
pub struct Reply {
    pub status: u16,
    pub headers: Headers,
    pub body: Bytes,
    form: Form,
    interruption: Option<(usize, Interruption)>,
    drip: Option<(usize, Duration)>,
}

impl Reply {
    pub fn status(status: u16) -> Self {
        let headers = Headers::default();
        Self { status, headers, body: Bytes::new(), form: Form::Http, interruption: None, drip: None }
            .body("")
    }

    pub fn with_content(status: u16, content_type: &str, body: impl Into<Bytes>) -> Self {
        Self::status(status).header("content-type", content_type).body(body)
    }

    pub fn json(status: u16, document: &Value) -> Self {
        Self::with_content(status, "application/json", document.to_string())
    }

    pub fn error(status: u16, code: &str) -> Self {
        Self::json(status, &json!({ "errors": [{ "code": code, "message": "so says the fake registry" }] }))
    }

    pub fn challenge(challenge: &str) -> Self {
        Self::error(401, "UNAUTHORIZED").header("www-authenticate", challenge)
    }

    pub fn redirect(status: u16, location: &str) -> Self {
        Self::status(status).header("location", location)
    }

    /// Bytes that need not be HTTP, after which the connection is closed.
    pub fn raw(bytes: &'static str) -> Self {
        Self { form: Form::Raw, ..Self::status(0).body(bytes).cut_at(bytes.len()) }
    }

    pub fn hang_up() -> Self {
        Self::raw("")
    }

    pub fn silence() -> Self {
        Self::raw("").stall_at(0)
    }

    /// Grants a CONNECT, and relays the connection to `target` whatever host was asked for.
    pub fn tunnel(target: SocketAddr) -> Self {
        Self { form: Form::Tunnel(target), ..Self::status(200).without("content-length") }
    }

    /// Sets a header, replacing any of that name.
    pub fn header(mut self, name: &str, value: impl ToString) -> Self {
        self.headers.set(name, value);
        self
    }

    pub fn without(mut self, name: &str) -> Self {
        self.headers.remove(name);
        self
    }

    pub fn body(self, body: impl Into<Bytes>) -> Self {
        let body = body.into();
        Self { body: body.clone(), ..self }.header("content-length", body.len())
    }

    /// Does not tell the length.
    pub fn chunked(self) -> Self {
        self.without("content-length").header("transfer-encoding", "chunked")
    }

    /// Changes one byte in the middle of the body.
    pub fn corrupt(self) -> Self {
        let mut body = self.body.to_vec();
        if let Some(byte) = body.get_mut(self.body.len() / 2) {
            *byte ^= 1;
        }
        Self { body: body.into(), ..self }
    }

    /// Closes the connection after `offset` bytes of the body, unless the body is shorter.
    pub fn cut_at(self, offset: usize) -> Self {
        Self { interruption: Some((offset, Interruption::Cut)), ..self }
    }

    /// Sends nothing after `offset` bytes of the body, and leaves the connection open.
    pub fn stall_at(self, offset: usize) -> Self {
        Self { interruption: Some((offset, Interruption::Stall)), ..self }
    }

    pub fn hold_at(self, offset: usize, gate: &Gate) -> Self {
        Self { interruption: Some((offset, Interruption::Hold(gate.clone()))), ..self }
    }

    /// Sends the body `step` bytes at a time, pausing after each.
    pub fn drip(self, step: usize, pause: Duration) -> Self {
        Self { drip: Some((step, pause)), ..self }
    }

    /// An error means that the connection is of no further use.
    pub(super) fn send(
        &self,
        method: &str,
        stream: &mut BufReader<Box<dyn Stream>>,
        socket: &TcpStream,
    ) -> io::Result<()> {
        if self.form != Form::Raw {
            let head = encode_head(&format!("HTTP/1.1 {} Scripted", self.status), &self.headers);
            write(stream, head.as_bytes())?;
        }
        match self.form {
            Form::Tunnel(target) => return crate::net::relay(socket, target),
            Form::Http if method == "HEAD" => return Ok(()),
            _ => {}
        }
        let mut rest = &self.body[..];
        if let Some((offset, interruption)) =
            self.interruption.as_ref().filter(|(offset, _)| *offset <= rest.len())
        {
            self.send_part(stream, rest.split_off(..*offset).unwrap())?;
            match interruption {
                Interruption::Cut => return Err(ErrorKind::ConnectionAborted.into()),
                Interruption::Stall => return io::copy(stream, &mut io::sink()).map(drop),
                Interruption::Hold(gate) => gate.wait(),
            }
        }
        self.send_part(stream, rest)?;
        if self.is_chunked() { write(stream, &encode_chunk(&[])) } else { Ok(()) }
    }

    fn send_part(&self, stream: &mut BufReader<Box<dyn Stream>>, part: &[u8]) -> io::Result<()> {
        let (step, pause) = self.drip.unwrap_or((crate::MIB, Duration::ZERO));
        for piece in part.chunks(step) {
            if self.is_chunked() { write(stream, &encode_chunk(piece)) } else { write(stream, piece) }?;
            std::thread::sleep(pause);
        }
        Ok(())
    }

    fn is_chunked(&self) -> bool {
        self.headers.get("transfer-encoding").is_some()
    }
}

fn write(stream: &mut BufReader<Box<dyn Stream>>, bytes: &[u8]) -> io::Result<()> {
    stream.get_mut().write_all(bytes)?;
    stream.get_mut().flush()
}
