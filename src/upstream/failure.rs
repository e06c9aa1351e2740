//! Why an endpoint did not deliver.

use std::fmt;
use std::time::Duration;

use http::StatusCode;
use tokio::time::Instant;
use url::Url;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    NotFound,
    /// 401 or 403 for this name.
    Denied,
    /// The token endpoint did not accept the login, or the registry a client's password.
    LoginRefused,
    /// The address guard stopped the request here.
    Guarded,
    /// Content that pullgate does not serve.
    Unsupported,
    /// Some other 4xx. The endpoint is up, but this says nothing about the name.
    Rejected,
    Throttled {
        until: Instant,
    },
    /// No connection, a broken one, or a 5xx.
    Broken,
    Silent,
    /// A reply that cannot be right, such as a login page or bytes with another digest.
    Nonsense,
    /// pullgate is at one of its own limits.
    Crowded,
    /// Nobody was waiting for the download, and its connection was needed for another.
    Preempted,
    /// The endpoint is this process.
    Loop,
}

impl Cause {
    /// Whether the endpoint gave a verdict on the name, as opposed to failing to give one.
    pub fn is_verdict(self) -> bool {
        matches!(self, Self::NotFound | Self::Denied | Self::LoginRefused | Self::Guarded | Self::Unsupported)
    }

    /// Whether another login might be let in.
    pub fn is_refusal(self) -> bool {
        matches!(self, Self::Denied | Self::LoginRefused)
    }

    /// Whether the whole endpoint may be down. One such failure does not prove it.
    pub fn is_endpoint_down(self) -> bool {
        matches!(self, Self::Broken | Self::Silent | Self::Nonsense)
    }
}

#[derive(Clone, Debug)]
pub struct Failure {
    pub cause: Cause,
    pub status: Option<StatusCode>,
    /// The wait that the reply asked for.
    pub retry_after: Option<Duration>,
    /// False if the request was held back here.
    pub was_sent: bool,
    /// The endpoint is the registry that the client named, and not a mirror of it.
    pub is_from_registry: bool,
    /// The reply's status and the gist of its body. It names no endpoint, so a client may see it.
    pub reply: Option<Box<str>>,
    /// What was asked and what came of it. Holds no secret.
    message: String,
}

impl Failure {
    pub fn new(cause: Cause, subject: impl fmt::Display, result: impl fmt::Display) -> Self {
        Self {
            cause,
            status: None,
            retry_after: None,
            was_sent: true,
            is_from_registry: false,
            reply: None,
            message: format!("{subject}: {result}"),
        }
    }

    pub fn unsent(self) -> Self {
        Self { was_sent: false, ..self }
    }

    pub fn set_from_registry(self, is_from_registry: bool) -> Self {
        Self { is_from_registry, ..self }
    }

    pub fn at(url: &Url, cause: Cause, result: impl fmt::Display) -> Self {
        Self::new(cause, without_secrets(url), result)
    }

    pub fn with_note(self, note: impl fmt::Display) -> Self {
        Self { message: format!("{} ({note})", self.message), ..self }
    }

    /// Names the request that led to the one that failed.
    pub fn after(self, url: &Url, step: &str) -> Self {
        Self { message: format!("{}: {step} {}", without_secrets(url), self.message), ..self }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

/// A signed URL keeps its signature in the query.
pub fn without_secrets(url: &Url) -> String {
    crate::oci::excerpt(&format!("{}{}", url.origin().ascii_serialization(), url.path()))
}

/// What came of each endpoint tried.
#[derive(Clone, Debug, Default)]
pub struct Failures(pub Vec<Failure>);

impl Failures {
    pub fn any(&self, cause: Cause) -> bool {
        self.0.iter().any(|failure| failure.cause == cause)
    }

    /// The registry's own refusal, or else a mirror's.
    pub fn refusal(&self) -> Option<&Failure> {
        self.0
            .iter()
            .filter(|failure| failure.cause.is_refusal())
            .max_by_key(|failure| failure.is_from_registry)
    }

    /// Whether some endpoint might have had it.
    pub fn is_outage(&self) -> bool {
        self.0.iter().any(|failure| !failure.cause.is_verdict())
    }

    /// Whether a client is told that there is no such thing. `by_default` says that its request named no
    /// registry: Docker Hub answers 401 for a repository that does not exist.
    pub fn means_not_found(&self, by_default: bool) -> bool {
        !self.is_outage()
            && !self.any(Cause::Unsupported)
            && (self.any(Cause::NotFound) || (by_default && !self.any(Cause::LoginRefused)))
    }

    /// How long until an endpoint that asked us to wait may be asked again.
    pub fn retry_after(&self) -> Option<Duration> {
        let times = self.0.iter().filter_map(|failure| match failure.cause {
            Cause::Throttled { until } => Some(until.saturating_duration_since(Instant::now())),
            _ => None,
        });
        times.min()
    }
}

impl From<Failure> for Failures {
    fn from(failure: Failure) -> Self {
        Self(vec![failure])
    }
}

impl fmt::Display for Failures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, failure) in self.0.iter().enumerate() {
            write!(f, "{}{failure}", if index == 0 { "" } else { "; " })?;
        }
        Ok(())
    }
}

impl std::error::Error for Failures {}
