//! Logs why TLS handshakes fail, without letting clients that retry flood the log.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use parking_lot::Mutex;
use rustls::{CertificateError, Error};
use tokio::time::Instant;

const PERIOD: Duration = Duration::from_secs(60);
const LINES_PER_PERIOD: usize = 20;

#[derive(Default)]
pub struct HandshakeLog(Mutex<RecentFailure>);

#[derive(Default)]
struct RecentFailure {
    lines: Vec<(Instant, IpAddr, &'static str)>,
    /// Failures since the last line.
    omitted: u64,
}

impl HandshakeLog {
    pub fn failed(&self, client: SocketAddr, error: &io::Error) {
        // A port scan or a probe, which just hangs up, has no such cause.
        let Some(cause) = error.get_ref().and_then(|cause| cause.downcast_ref::<Error>()) else {
            return tracing::debug!(%client, %error, "TLS handshake failed");
        };
        let detail = match cause {
            Error::InvalidCertificate(CertificateError::Other(other)) => other.to_string(),
            cause => cause.to_string(),
        };
        let (is_about_certificate, reason) = (matches!(cause, Error::InvalidCertificate(_)), reason(cause));
        self.write(client, reason, &detail, is_about_certificate);
    }

    pub fn tls_is_off(&self, client: SocketAddr) {
        self.write(client, "this port speaks plain HTTP only", "--tls off", false);
    }

    /// Most failures are no warning, since clients try TLS first and then fall back.
    fn write(&self, client: SocketAddr, reason: &'static str, error: &str, is_warning: bool) {
        let client = client.ip().to_canonical();
        match self.may_log(client, reason) {
            Some(omitted) if is_warning => {
                tracing::warn!(%client, error, omitted, "TLS handshake failed: {reason}")
            }
            Some(omitted) => tracing::info!(%client, error, omitted, "TLS handshake failed: {reason}"),
            None => tracing::debug!(%client, error, "TLS handshake failed: {reason}"),
        }
    }

    /// If this failure gets a line, how many before it did not.
    fn may_log(&self, client: IpAddr, reason: &'static str) -> Option<u64> {
        let mut recent = self.0.lock();
        recent.lines.retain(|(when, ..)| when.elapsed() < PERIOD);
        let is_repeat = recent.lines.iter().any(|line| (line.1, line.2) == (client, reason));
        if is_repeat || recent.lines.len() >= LINES_PER_PERIOD {
            recent.omitted += 1;
            return None;
        }
        recent.lines.push((Instant::now(), client, reason));
        Some(std::mem::take(&mut recent.omitted))
    }
}

fn reason(error: &Error) -> &'static str {
    use CertificateError::*;
    use rustls::AlertDescription::{BadCertificate, CertificateExpired, CertificateUnknown, UnknownCA};
    match error {
        Error::InvalidCertificate(UnknownIssuer) => {
            "the client's certificate is not from a CA in --client-ca"
        }
        Error::InvalidCertificate(Expired | ExpiredContext { .. }) => "the client's certificate has expired",
        Error::InvalidCertificate(NotValidYet | NotValidYetContext { .. }) => {
            "the client's certificate is not valid yet; check this machine's clock"
        }
        Error::InvalidCertificate(InvalidPurpose | InvalidPurposeContext { .. }) => {
            "the client's certificate lacks the extended key usage clientAuth"
        }
        Error::InvalidCertificate(BadSignature) => "the client's certificate or key has a wrong signature",
        Error::InvalidCertificate(_) => "the client's certificate cannot be used",
        Error::AlertReceived(CertificateExpired) => {
            "the client finds this server's certificate out of date; check both clocks"
        }
        Error::AlertReceived(UnknownCA | BadCertificate | CertificateUnknown) => {
            "the client refused this server's certificate; it must trust the CA, and use a name that the certificate has"
        }
        Error::AlertReceived(_) => "the client gave up",
        Error::PeerIncompatible(_) => "the client must speak TLS 1.2 or 1.3, with a current cipher",
        Error::NoApplicationProtocol => "the client offers neither HTTP/1.1 nor HTTP/2",
        _ => "the client broke the protocol",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_minute_has_one_line_for_a_client_and_reason_and_twenty_in_all() {
        let log = HandshakeLog::default();
        let may_log = |host: u8, reason| log.may_log([10, 0, 0, host].into(), reason);
        assert_eq!([may_log(0, "a"), may_log(0, "a"), may_log(0, "b")], [Some(0), None, Some(1)]);
        assert_eq!((1..=100).filter_map(|host| may_log(host, "a")).count(), 18);
        tokio::time::advance(PERIOD).await;
        assert_eq!(may_log(0, "a"), Some(82));
    }
}
