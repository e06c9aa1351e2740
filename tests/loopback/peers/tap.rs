//! A bad network in front of a node, which records what passes.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread;

use testkit::Pullgate;

use super::support::HALF;

/// What happens to the first connection that gets half way through the layer.
#[derive(Clone, Copy)]
pub enum Fault {
    FlipOnce,
    CutOnce,
}

pub struct Tap {
    fault: Fault,
    has_struck: AtomicBool,
    seen: Mutex<Vec<u8>>,
}

impl Tap {
    /// Moves `node` elsewhere, and stands at `front`, where its peers know it.
    pub fn before(node: &mut Pullgate, front: SocketAddr, fault: Fault) -> Arc<Self> {
        node.restart_with(|launch| launch.listen(["127.0.0.1:0"]).args(["--advertise", &front.to_string()]));
        let (listener, back) = (TcpListener::bind(front).unwrap(), node.addr());
        let tap = Arc::new(Self { fault, has_struck: false.into(), seen: Mutex::default() });
        let own = tap.clone();
        thread::spawn(move || {
            for asker in listener.incoming().flatten() {
                let Ok(node) = TcpStream::connect(back) else { return };
                for (from, to) in [(asker.try_clone().unwrap(), node.try_clone().unwrap()), (node, asker)] {
                    let tap = own.clone();
                    thread::spawn(move || tap.pass(from, to));
                }
            }
        });
        tap
    }

    fn pass(&self, mut from: TcpStream, mut to: TcpStream) {
        let (mut buffer, mut passed) = ([0; 8192], 0);
        while let Ok(count @ 1..) = from.read(&mut buffer) {
            self.seen.lock().unwrap().extend(&buffer[..count]);
            passed += count;
            match (passed > HALF && !self.has_struck.swap(true, Relaxed), self.fault) {
                (true, Fault::FlipOnce) => buffer[count / 2] ^= 1,
                (true, Fault::CutOnce) => break,
                (false, _) => {}
            }
            let _ = to.write_all(&buffer[..count]);
        }
        let _ = to.shutdown(Shutdown::Both);
    }

    pub fn has_struck(&self) -> bool {
        self.has_struck.load(Relaxed)
    }

    pub fn has_seen(&self, bytes: &[u8]) -> bool {
        self.seen.lock().unwrap().windows(bytes.len()).any(|window| window == bytes)
    }
}
