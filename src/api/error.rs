//! Every failure as a status and an OCI error, decided in one place.

use std::fmt::Display;
use std::io::{self, ErrorKind};

use http::header::{ALLOW, RANGE, RETRY_AFTER, SERVER};
use http::{HeaderName, HeaderValue, Method, StatusCode};
use hyper::ext::ReasonPhrase;

use super::fallback::Fallback;
use super::route::BadRoute;
use super::{JSON, Response, document, header_value};
use crate::hosted::WriteError;
use crate::oci::Code;
use crate::proxy::{Denial, PullError};
use crate::registry::writer::PushError;
use crate::routing::Unroutable;
use crate::storage::StorageError;

use crate::storage::disk::UploadError;
use crate::upstream::{Cause, Failures};

#[derive(Debug, thiserror::Error)]
#[error("{}", .detail.as_ref().unwrap_or(.message))]
pub struct ApiError {
    status: StatusCode,
    code: Code,
    message: String,
    /// What the log says instead, if that is not for the client to see.
    detail: Option<String>,
    pub fallback: Option<Fallback>,
    headers: Vec<(HeaderName, HeaderValue)>,
    found_loop: bool,
    hint: Option<String>,
}

impl ApiError {
    pub fn new(status: StatusCode, code: Code, message: impl Display) -> Self {
        Self {
            status,
            code,
            message: message.to_string(),
            detail: None,
            fallback: None,
            headers: Vec::new(),
            found_loop: false,
            hint: None,
        }
    }

    pub fn with(mut self, name: HeaderName, value: HeaderValue) -> Self {
        self.headers.push((name, value));
        self
    }

    pub fn falling_back(self, cause: Fallback) -> Self {
        Self { fallback: Some(cause), ..self }
    }

    /// Gives the client `message`, and leaves the present one to the log.
    pub fn telling_client(self, message: String) -> Self {
        Self { detail: Some(self.to_string()), message, ..self }
    }

    /// The hint goes first, since a pullgate in front of this one passes on only the start of a message.
    pub fn with_hint(self, hint: String) -> Self {
        let detail = self.detail.map(|detail| format!("{hint}: {detail}"));
        Self { message: format!("{hint}: {}", self.message), detail, hint: Some(hint), ..self }
    }

    pub fn found_loop(&self) -> bool {
        self.found_loop
    }

    pub fn status(&self) -> StatusCode {
        self.status
    }

    pub fn into_response(self) -> Response {
        let errors = serde_json::json!({"errors": [{"code": self.code, "message": self.message}]});
        let mut response = document(JSON, errors.to_string());
        *response.status_mut() = self.status;
        // A reply to HEAD has no body, and Go's clients print its status line.
        let phrase =
            self.hint.zip(self.status.canonical_reason()).map(|(hint, usual)| format!("{usual} ({hint})"));
        if let Some(Ok(phrase)) = phrase.map(ReasonPhrase::try_from) {
            response.extensions_mut().insert(phrase);
        }
        response.headers_mut().extend(self.headers);
        response.headers_mut().insert(SERVER, HeaderValue::from_static("pullgate"));
        response
    }

    pub fn bad_route(error: BadRoute, method: &Method) -> Self {
        match error {
            BadRoute::Unknown => {
                Self::new(StatusCode::NOT_FOUND, Code::Unsupported, "no such route; the API is under /v2/")
            }
            BadRoute::Name(invalid) => Self::new(StatusCode::BAD_REQUEST, Code::NameInvalid, invalid),
            BadRoute::Digest(invalid) => Self::new(StatusCode::BAD_REQUEST, Code::DigestInvalid, invalid),
            BadRoute::Tag(invalid) if method == Method::PUT => {
                Self::new(StatusCode::BAD_REQUEST, Code::ManifestInvalid, invalid)
            }
            // The conformance suite asks for a missing manifest by an illegal tag.
            BadRoute::Tag(invalid) => Self::new(StatusCode::NOT_FOUND, Code::ManifestUnknown, invalid),
        }
    }

    pub fn wrong_method(method: &Method, allowed: &'static str) -> Self {
        let message = format!("{} is not allowed here", crate::oci::excerpt(method.as_str()));
        Self::new(StatusCode::METHOD_NOT_ALLOWED, Code::Unsupported, message)
            .with(ALLOW, HeaderValue::from_static(allowed))
    }

    pub fn looped() -> Self {
        Self::new(
            StatusCode::LOOP_DETECTED,
            Code::Unavailable,
            "this request has already passed through this pullgate",
        )
    }

    /// `unknown` is the code for what was asked for not existing. `by_default` says that nothing in
    /// the request named a registry, so the client may be probing a name that it is about to push.
    pub fn of_pull(error: PullError, unknown: Code, by_default: bool) -> Self {
        let (status, code) = match &error {
            PullError::Name(_) => (StatusCode::BAD_REQUEST, Code::NameInvalid),
            PullError::Unroutable(Unroutable::BadRewrite(..)) => (StatusCode::BAD_REQUEST, Code::NameInvalid),
            PullError::Unroutable(Unroutable::Unlisted(_)) if by_default => (StatusCode::NOT_FOUND, unknown),
            PullError::Policy(_) if !error.is_absence() => {
                (StatusCode::SERVICE_UNAVAILABLE, Code::Unavailable)
            }
            PullError::Unroutable(_) | PullError::Policy(_) | PullError::NotPermitted(_) => {
                (StatusCode::FORBIDDEN, Code::Denied)
            }
            PullError::Unknown(_) | PullError::Offline(_) => (StatusCode::NOT_FOUND, unknown),
            PullError::UnknownRepository(_) => (StatusCode::NOT_FOUND, Code::NameUnknown),
            PullError::Busy => (StatusCode::TOO_MANY_REQUESTS, Code::TooManyRequests),
            // Damaged pushed content is absent, so that a push uploads it again.
            PullError::Storage(StorageError::Disk(error)) if error.kind() == ErrorKind::InvalidData => {
                (StatusCode::NOT_FOUND, unknown)
            }
            PullError::Storage(StorageError::Disk(error)) => (status_of_disk(error), Code::Unavailable),
            PullError::Storage(StorageError::Lost(_)) => (StatusCode::NOT_FOUND, unknown),
            PullError::Storage(StorageError::Unavailable(_)) => {
                (StatusCode::SERVICE_UNAVAILABLE, Code::Unavailable)
            }
            PullError::Upstream(failures) => verdict(failures, unknown, by_default),
            PullError::Denied(denial) => {
                return Self { fallback: Fallback::of(&error), ..Self::of_denial(denial) };
            }
        };
        let mut reply = Self { fallback: Fallback::of(&error), ..Self::new(status, code, &error) };
        if let PullError::Upstream(failures) = &error {
            reply.found_loop = failures.any(Cause::Loop);
            reply.headers.extend(
                failures
                    .retry_after()
                    .map(|wait| (RETRY_AFTER, (wait.as_secs_f64().ceil() as u64).max(1).into())),
            );
        }
        reply
    }

    fn of_denial(denial: &Denial) -> Self {
        let with_cause = |status, code, cause: &dyn Display| Self {
            detail: Some(format!("{denial}: {cause}")),
            ..Self::new(status, code, denial)
        };
        match denial {
            Denial::Challenge(_) | Denial::NoLogin(_) | Denial::Refused { .. } => {
                Self::new(StatusCode::UNAUTHORIZED, Code::Unauthorized, denial)
            }
            Denial::TooManyRefusals(_) => {
                Self::new(StatusCode::TOO_MANY_REQUESTS, Code::TooManyRequests, denial)
            }
            Denial::Unchecked { cause, .. } => {
                with_cause(StatusCode::SERVICE_UNAVAILABLE, Code::Unavailable, cause)
            }
            Denial::NotForwarded { cause, .. } => with_cause(StatusCode::FORBIDDEN, Code::Denied, cause),
        }
    }
}

/// An outage is never "not found": the endpoint that failed might have had it.
fn verdict(failures: &Failures, unknown: Code, by_default: bool) -> (StatusCode, Code) {
    if failures.retry_after().is_some() {
        (StatusCode::TOO_MANY_REQUESTS, Code::TooManyRequests)
    } else if failures.any(Cause::Nonsense) || failures.any(Cause::Rejected) {
        (StatusCode::BAD_GATEWAY, Code::Unavailable)
    } else if failures.is_outage() {
        (StatusCode::SERVICE_UNAVAILABLE, Code::Unavailable)
    } else if failures.any(Cause::Unsupported) {
        (StatusCode::BAD_REQUEST, Code::ManifestInvalid)
    } else if failures.means_not_found(by_default) {
        (StatusCode::NOT_FOUND, unknown)
    } else {
        // Never 401: the client's login is not the one that was refused.
        (StatusCode::FORBIDDEN, Code::Denied)
    }
}

fn status_of_disk(error: &io::Error) -> StatusCode {
    match (error.kind(), error.raw_os_error()) {
        (ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge, _) => {
            StatusCode::INSUFFICIENT_STORAGE
        }
        (_, Some(libc::EMFILE | libc::ENFILE)) => StatusCode::SERVICE_UNAVAILABLE,
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    }
}

impl From<io::Error> for ApiError {
    fn from(error: io::Error) -> Self {
        let status = status_of_disk(&error);
        let what = if status == StatusCode::INSUFFICIENT_STORAGE {
            "pullgate's disk is full"
        } else {
            "pullgate cannot use its disk"
        };
        Self::new(status, Code::Unavailable, format!("{what}: {error}"))
    }
}

impl From<PushError> for ApiError {
    fn from(error: PushError) -> Self {
        let (status, code) = match error {
            PushError::NotAllowed(_) => {
                return Self::new(StatusCode::METHOD_NOT_ALLOWED, Code::Unsupported, error)
                    .with(ALLOW, HeaderValue::from_static("GET, HEAD"));
            }
            PushError::Write(error) => return error.into(),
            PushError::OtherRegistry(_) | PushError::NotPermitted(_) | PushError::Policy(_) => {
                (StatusCode::FORBIDDEN, Code::Denied)
            }
            PushError::Name(_) => (StatusCode::BAD_REQUEST, Code::NameInvalid),
            PushError::Manifest(_) => (StatusCode::BAD_REQUEST, Code::ManifestInvalid),
            PushError::UnknownManifest(_) => (StatusCode::NOT_FOUND, Code::ManifestUnknown),
            PushError::UnknownBlob(_) => (StatusCode::NOT_FOUND, Code::BlobUnknown),
        };
        Self::new(status, code, error)
    }
}

impl From<WriteError> for ApiError {
    fn from(error: WriteError) -> Self {
        let (status, code) = match error {
            WriteError::OutOfOrder { length } => {
                return Self::new(StatusCode::RANGE_NOT_SATISFIABLE, Code::BlobUploadInvalid, error)
                    .with(RANGE, received(length));
            }
            WriteError::Upload(UploadError::Disk(error)) => return error.into(),
            WriteError::Unavailable(_) => (StatusCode::SERVICE_UNAVAILABLE, Code::Unavailable),
            WriteError::Missing(_) => (StatusCode::BAD_REQUEST, Code::ManifestBlobUnknown),
            WriteError::UnknownUpload => (StatusCode::NOT_FOUND, Code::BlobUploadUnknown),
            WriteError::WrongLength => (StatusCode::BAD_REQUEST, Code::SizeInvalid),
            WriteError::Body(_) => (StatusCode::BAD_REQUEST, Code::BlobUploadInvalid),
            WriteError::Upload(UploadError::TooMany) => {
                (StatusCode::TOO_MANY_REQUESTS, Code::TooManyRequests)
            }
            WriteError::Upload(UploadError::WrongDigest { .. }) => {
                (StatusCode::BAD_REQUEST, Code::DigestInvalid)
            }
        };
        Self::new(status, code, error)
    }
}

/// An upload's `Range`: inclusive, and `0-0` for nothing, as the reference registry has it.
pub fn received(length: u64) -> HeaderValue {
    header_value(format_args!("0-{}", length.saturating_sub(1)))
}
