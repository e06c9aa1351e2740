//! Tells systemd when the server listens, so that units ordered after it can pull through it.

use std::os::unix::net::UnixDatagram;

pub fn report_ready() {
    let Some(path) = std::env::var_os("NOTIFY_SOCKET").filter(|path| !path.is_empty()) else { return };
    if let Err(error) = UnixDatagram::unbound().and_then(|socket| socket.send_to(b"READY=1", &path)) {
        tracing::warn!(%error, "cannot report to NOTIFY_SOCKET that the server is ready");
    }
}
