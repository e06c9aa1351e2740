//! Just enough HTTP/1.1 for the client and the fake registry. A library would hide, or refuse to
//! produce, the broken messages that the tests are about.

use std::io::{self, BufRead, ErrorKind, Read, Write};

pub(crate) trait Stream: Read + Write + Send {}
impl<T: Read + Write + Send> Stream for T {}

/// Header lines, in order. Names are compared without regard to case.
#[derive(Clone, Debug, Default)]
pub struct Headers(pub Vec<(String, String)>);

impl Headers {
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value.as_str())
    }

    pub fn append(&mut self, name: &str, value: impl ToString) {
        self.0.push((name.into(), value.to_string()));
    }

    pub fn remove(&mut self, name: &str) {
        self.0.retain(|(key, _)| !key.eq_ignore_ascii_case(name));
    }

    pub fn set(&mut self, name: &str, value: impl ToString) {
        self.remove(name);
        self.append(name, value);
    }
}

pub(crate) fn encode_head(start_line: &str, headers: &Headers) -> String {
    let lines: String = headers.0.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
    format!("{start_line}\r\n{lines}\r\n")
}

/// One chunk of a chunked body. The empty chunk ends the body.
pub fn encode_chunk(data: &[u8]) -> Vec<u8> {
    [format!("{:x}\r\n", data.len()).as_bytes(), data, b"\r\n"].concat()
}

/// Reads the words of the start line, and the headers.
pub(crate) fn read_head(reader: &mut impl BufRead) -> io::Result<([String; 2], Headers)> {
    let start_line = read_line(reader)?;
    let mut words = start_line.split(' ').map(String::from);
    let (first, second) = words.next().zip(words.next()).ok_or(ErrorKind::InvalidData)?;
    let mut headers = Headers::default();
    while let Some((name, value)) = read_line(reader)?.split_once(':') {
        headers.append(name, value.trim());
    }
    Ok(([first, second], headers))
}

fn read_line(reader: &mut impl BufRead) -> io::Result<String> {
    let mut line = String::new();
    reader.read_line(&mut line)?;
    Ok(line.strip_suffix("\r\n").ok_or(ErrorKind::UnexpectedEof)?.into())
}

/// How much of a body is still to come.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Remainder {
    Bytes(usize),
    Chunks,
    UntilClose,
}

impl Remainder {
    pub const NOTHING: Self = Self::Bytes(0);

    pub fn declared_by(headers: &Headers) -> Option<Self> {
        match headers.get("transfer-encoding") {
            Some(_) => Some(Self::Chunks),
            None => Some(Self::Bytes(headers.get("content-length")?.parse().unwrap())),
        }
    }

    /// Reads until `body` holds `wanted` bytes or is whole. A body that is cut short is an error.
    pub fn read(&mut self, reader: &mut impl BufRead, body: &mut Vec<u8>, wanted: usize) -> io::Result<()> {
        while body.len() < wanted && *self != Self::NOTHING {
            *self = match *self {
                Self::Bytes(left) => {
                    let count = left.min(wanted - body.len());
                    read_exactly(reader, body, count)?;
                    Self::Bytes(left - count)
                }
                Self::Chunks => {
                    let size = usize::from_str_radix(&read_line(reader)?, 16).map_err(io::Error::other)?;
                    read_exactly(reader, body, size)?;
                    read_line(reader)?;
                    if size == 0 { Self::NOTHING } else { Self::Chunks }
                }
                Self::UntilClose => reader.read_to_end(body).map(|_| Self::NOTHING)?,
            };
        }
        Ok(())
    }
}

/// Unlike `read_exact`, keeps what arrived before a failure.
fn read_exactly(reader: &mut impl BufRead, body: &mut Vec<u8>, count: usize) -> io::Result<()> {
    let read = reader.take(count as u64).read_to_end(body)?;
    if read == count { Ok(()) } else { Err(ErrorKind::UnexpectedEof.into()) }
}
