//! Writes log lines in batches from a thread of its own, so that no request waits for the log.

use std::io::Write;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use tracing::Level;

use super::format::{Format, Line};

/// When whatever reads the log falls this far behind, lines are dropped and counted.
const MAX_PENDING_BYTES: usize = 2 << 20;
const BATCH_TIME: Duration = Duration::from_millis(10);
const FLUSH_TIME_LIMIT: Duration = Duration::from_secs(1);

struct Pending {
    bytes: Vec<u8>,
    dropped: u64,
    is_writing: bool,
}

static PENDING: Mutex<Pending> = Mutex::new(Pending { bytes: Vec::new(), dropped: 0, is_writing: false });
static CHANGED: Condvar = Condvar::new();

pub fn write(line: &str) {
    let mut pending = PENDING.lock();
    if pending.bytes.len() + line.len() > MAX_PENDING_BYTES {
        pending.dropped += 1;
        return;
    }
    if pending.bytes.is_empty() {
        CHANGED.notify_all();
    }
    pending.bytes.extend_from_slice(line.as_bytes());
}

pub fn start(format: Format) {
    std::thread::spawn(move || {
        let mut batch = Vec::new();
        loop {
            CHANGED.wait_while(&mut PENDING.lock(), |pending| pending.bytes.is_empty());
            std::thread::sleep(BATCH_TIME);
            let dropped = {
                let mut pending = PENDING.lock();
                std::mem::swap(&mut pending.bytes, &mut batch);
                pending.is_writing = true;
                std::mem::take(&mut pending.dropped)
            };
            if dropped > 0 {
                let mut line = Line::new(format, Level::WARN);
                line.text_field(
                    "message",
                    &format!("dropped {dropped} log lines, because the log was not being read"),
                );
                batch.extend_from_slice(line.finish().as_bytes());
            }
            // There is nowhere to report that the log cannot be written.
            let _ = std::io::stderr().write_all(&batch);
            batch.clear();
            PENDING.lock().is_writing = false;
            CHANGED.notify_all();
        }
    });
}

/// Waits, briefly, until everything logged has been written.
pub fn flush() {
    CHANGED.wait_while_for(
        &mut PENDING.lock(),
        |pending| pending.is_writing || !pending.bytes.is_empty(),
        FLUSH_TIME_LIMIT,
    );
}
