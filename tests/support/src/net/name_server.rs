//! A scriptable name server on port 53, for use inside a sandbox.

use std::io::{Read, Write};
use std::net::{IpAddr, TcpListener, UdpSocket};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

const A: u8 = 1;
const AAAA: u8 = 28;
const MAX_DATAGRAM: usize = 512;

/// Its threads last as long as the process.
#[derive(Clone, Default)]
pub struct NameServer(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    zone: String,
    asked: Vec<String>,
}

impl NameServer {
    pub fn start(ip: &str) -> Self {
        let server = Self::default();
        let (udp, tcp) = (UdpSocket::bind((ip, 53)).unwrap(), TcpListener::bind((ip, 53)).unwrap());
        let (over_udp, over_tcp) = (server.clone(), server.clone());
        thread::spawn(move || {
            let mut packet = [0; MAX_DATAGRAM];
            while let Ok((length, client)) = udp.recv_from(&mut packet) {
                let (server, socket) = (over_udp.clone(), udp.try_clone().unwrap());
                thread::spawn(move || {
                    server.answer(&packet[..length], MAX_DATAGRAM).map(|reply| socket.send_to(&reply, client))
                });
            }
        });
        thread::spawn(move || {
            for mut stream in tcp.incoming().flatten() {
                let (server, mut length) = (over_tcp.clone(), [0; 2]);
                thread::spawn(move || {
                    loop {
                        stream.read_exact(&mut length).ok()?;
                        let mut query = vec![0; u16::from_be_bytes(length).into()];
                        stream.read_exact(&mut query).ok()?;
                        let Some(reply) = server.answer(&query, usize::MAX) else { return Some(()) };
                        stream.write_all(&[&(reply.len() as u16).to_be_bytes(), &reply[..]].concat()).ok()?;
                    }
                });
            }
        });
        server
    }

    /// Entries are `NAME WORD…`, separated by `;`, and the first that matches counts. A name may begin with `*`.
    /// A word is an address, `servfail`, `refused`, `lame`, `silent`, `slow`, `slow-a` or `ignores-aaaa`.
    pub fn serve(&self, zone: &str) {
        *self.0.lock().unwrap() = State { zone: zone.into(), asked: Vec::new() };
    }

    /// The name in each query for IPv4 addresses since [`Self::serve`].
    pub fn asked(&self) -> Vec<String> {
        self.0.lock().unwrap().asked.clone()
    }

    fn answer(&self, query: &[u8], limit: usize) -> Option<Vec<u8>> {
        let (mut end, mut labels) = (12, Vec::new());
        while query[end] > 0 {
            labels.push(String::from_utf8_lossy(&query[end + 1..][..query[end].into()]).to_lowercase());
            end += 1 + usize::from(query[end]);
        }
        let (name, kind) = (labels.join("."), query[end + 2]);
        let zone = {
            let mut state = self.0.lock().unwrap();
            state.asked.extend((kind == A).then(|| name.clone()));
            state.zone.clone()
        };
        let matches = |key: &str| key == name || key.strip_prefix('*').is_some_and(|end| name.ends_with(end));
        let mut entries = zone.split(';').map(|entry| entry.split_whitespace().collect::<Vec<_>>());
        let words = entries.find(|words| words.first().is_some_and(|key| matches(key)));

        let (mut flags, mut records) = ([0x81, if words.is_some() { 0x80 } else { 0x83 }], Vec::new());
        for word in words.iter().flat_map(|words| &words[1..]) {
            match (*word, word.parse::<IpAddr>(), kind) {
                ("servfail", ..) => flags[1] = 0x82,
                ("refused", ..) => flags[1] = 0x85,
                ("lame", ..) => flags[1] = 0,
                ("silent", ..) | ("ignores-aaaa", _, AAAA) => return None,
                ("slow", ..) | ("slow-a", _, A) => thread::sleep(Duration::from_millis(400)),
                (_, Ok(IpAddr::V4(ip)), A) => records.push(ip.octets().to_vec()),
                (_, Ok(IpAddr::V6(ip)), AAAA) => records.push(ip.octets().to_vec()),
                _ => {}
            }
        }
        let counts = [0, 1, 0, records.len() as u8, 0, 0, 0, 0];
        let mut reply = [&query[..2], &flags, &counts, &query[12..end + 5]].concat();
        for data in records {
            // The question's name, the type, the class, a minute to live, and the length.
            reply.extend([0xc0, 12, 0, kind, 0, 1, 0, 0, 0, 60, 0, data.len() as u8].into_iter().chain(data));
        }
        if reply.len() > limit {
            reply.truncate(limit);
            reply[2] |= 2;
        }
        Some(reply)
    }
}
