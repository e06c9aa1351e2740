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
    /// The token endpoint did not accept the configured login.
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
    /// The endpoint is this process.
    Loop,
}

impl Cause {
    /// Whether the endpoint gave a verdict on the name, as opposed to failing to give one.
    pub fn is_verdict(self) -> bool {
        matches!(self, Self::NotFound | Self::Denied | Self::LoginRefused | Self::Guarded | Self::Unsupported)
    }

    pub fn is_endpoint_down(self) -> bool {
        matches!(self, Self::Broken | Self::Silent | Self::Nonsense)
    }
}

#[derive(Clone, Debug)]
pub struct Failure {
    pub cause: Cause,
    pub status: Option<StatusCode>,
    /// What was asked and what came of it. Holds no secret.
    message: String,
}

impl Failure {
    pub fn new(cause: Cause, subject: impl fmt::Display, result: impl fmt::Display) -> Self {
        Self { cause, status: None, message: format!("{subject}: {result}") }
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

/// An error with its causes, since the outermost rarely says what happened.
pub fn chain(error: &(dyn std::error::Error + 'static)) -> String {
    let mut parts: Vec<String> =
        std::iter::successors(Some(error), |it| it.source()).map(|it| it.to_string()).collect();
    parts.dedup();
    parts.retain(|part| !part.starts_with("client error (") && part != "error sending request");
    parts.join(": ")
}

/// What came of each endpoint tried.
#[derive(Clone, Debug, Default)]
pub struct Failures(pub Vec<Failure>);

impl Failures {
    pub fn any(&self, cause: Cause) -> bool {
        self.0.iter().any(|failure| failure.cause == cause)
    }

    /// Whether some endpoint might have had it.
    pub fn is_outage(&self) -> bool {
        self.0.iter().any(|failure| !failure.cause.is_verdict())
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
