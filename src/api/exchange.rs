//! One request and its reply, and what the log, the metrics and the status page say of it.

use std::sync::{Arc, LazyLock, OnceLock};
use std::time::{Duration, Instant};

use http::request::Parts;
use http::{Method, StatusCode};
use tracing::Level;

use super::fallback::Fallback;
use super::request_id::RequestId;
use super::route::{HttpRoute, Resource, split_last};
use super::status::{Board, RecentPull, ShownName};
use crate::oci::{RemoteName, Repository};
use crate::proxy::{Outcome, RequestContext, Trace};
use crate::routing::Target;
use crate::telemetry::log;
use crate::telemetry::metrics::{METRICS, RequestSeries};
use crate::tiers::Source;

/// nginx's status for a client that left before there was one.
const CLIENT_LEFT: u16 = 499;
/// Longer than any valid path.
const MAX_PATH_BYTES: usize = 512;

/// By kind, cache result and class of status. Finding a series by its labels would cost several
/// times what counting in it does.
static SERIES: [[[OnceLock<RequestSeries>; 4]; 2 + Outcome::COUNT]; Kind::Other as usize + 1] =
    [const { [const { [const { OnceLock::new() }; _] }; _] }; _];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Kind {
    Manifest,
    Blob,
    List,
    Push,
    /// Probes, scrapes and the status page, which come by the clock.
    Monitoring,
    /// Stays last.
    #[default]
    Other,
}

impl Kind {
    pub fn of(route: &HttpRoute, method: &Method) -> Self {
        match route {
            HttpRoute::Root | HttpRoute::Health | HttpRoute::Metrics => Self::Monitoring,
            HttpRoute::Authority | HttpRoute::Ping | HttpRoute::Token => Self::Other,
            HttpRoute::Repository(..) if !matches!(*method, Method::GET | Method::HEAD) => Self::Push,
            HttpRoute::Repository(_, Resource::NewUpload | Resource::Upload(_)) => Self::Push,
            HttpRoute::Repository(_, Resource::Manifest(_)) => Self::Manifest,
            HttpRoute::Repository(_, Resource::Blob(_)) => Self::Blob,
            HttpRoute::Catalog | HttpRoute::Repository(_, Resource::Tags | Resource::Referrers(_)) => {
                Self::List
            }
        }
    }

    fn label(self) -> &'static str {
        match self {
            Self::Manifest => "manifest",
            Self::Blob => "blob",
            Self::List => "list",
            Self::Push => "push",
            Self::Monitoring | Self::Other => "other",
        }
    }
}

/// What the handler knows.
#[derive(Default)]
pub struct Notes {
    pub kind: Kind,
    pub user: Option<String>,
    /// Present once the request has named a repository.
    pub request: Option<RequestContext>,
    pub error: Option<String>,
    pub fallback: Option<Fallback>,
}

pub struct Exchange {
    pub id: RequestId,
    client: Arc<str>,
    method: Method,
    path: String,
    pub began: Instant,
    pub status: Option<StatusCode>,
    /// For a streamed reply, how long its headers took.
    pub wait: Option<Duration>,
    /// The length of the reply's body, or 0 if that is not known.
    pub promised: u64,
    pub sent: u64,
    /// Why the body broke off.
    pub aborted: Option<String>,
    pub notes: Notes,
}

impl Exchange {
    pub fn begin(client: Arc<str>, head: &Parts) -> Box<Self> {
        let path = head.uri.path();
        Box::new(Self {
            id: RequestId::next(),
            client,
            method: head.method.clone(),
            // Without the query, which is the client's to put anything in.
            path: path[..path.floor_char_boundary(MAX_PATH_BYTES)].to_owned(),
            began: Instant::now(),
            status: None,
            wait: None,
            promised: 0,
            sent: 0,
            aborted: None,
            notes: Notes::default(),
        })
    }

    pub fn report(&self, board: &Board, ended: Instant) {
        let name = self.trace().target.as_ref().map(|target| match target {
            Target::Local(repository) => ("", repository.as_str()),
            Target::Remote(remote) => (remote.name.registry.as_str(), remote.name.repository.as_str()),
        });
        let took = ended - self.began;
        self.log(name, took);
        self.count(board, took, ended);
        let remote = match &self.trace().target {
            Some(Target::Remote(remote)) => Some(&remote.name),
            _ => None,
        };
        if let Some(cause) = self.fallback() {
            METRICS.client_fallbacks.get_or_create(&[("cause", cause.label())]).inc();
            let reference = Some(self.reference()).filter(|_| self.notes.kind == Kind::Manifest);
            board.fallbacks.note(cause, remote.filter(|_| !self.trace().needs_login), reference, ended);
        }
        match (self.notes.kind, name, remote) {
            (_, _, Some(remote)) if self.trace().needs_login => board.hide(remote),
            (Kind::Manifest, Some(name), _) => self.show(board, name, remote, ended),
            (Kind::Push, ..) => {
                self.pushed_as().into_iter().for_each(|it| board.note_push(&self.client, it, ended))
            }
            _ => {}
        }
    }

    fn pushed_as(&self) -> Option<&Repository> {
        let local = self.trace().target.as_ref()?.pushed_as()?;
        self.notes.request.as_ref()?.requested.own_repository(local).or(Some(local))
    }

    /// Why the client must now go elsewhere for an image. A pushed one is nowhere else.
    fn fallback(&self) -> Option<Fallback> {
        let is_pull = matches!(self.notes.kind, Kind::Manifest | Kind::Blob)
            && !matches!(self.trace().target, Some(Target::Local(_)));
        self.notes.fallback.or(self.aborted.as_ref().map(|_| Fallback::Aborted)).filter(|_| is_pull)
    }

    /// With its `:` or `@`.
    fn reference(&self) -> String {
        let reference = split_last(&self.path).unwrap_or_default().1;
        format!("{}{reference}", if reference.contains(':') { '@' } else { ':' })
    }

    fn trace(&self) -> &Trace {
        static NONE: LazyLock<Trace> = LazyLock::new(Trace::default);
        self.notes.request.as_ref().map_or_else(|| &*NONE, |request| &request.trace)
    }

    fn stale_reason(&self) -> Option<&str> {
        self.aborted.as_deref().or(self.trace().stale_reason.as_deref())
    }

    fn status(&self) -> u16 {
        self.status.map_or(CLIENT_LEFT, |status| status.as_u16())
    }

    /// How a request that succeeded was answered.
    fn outcome(&self) -> Option<Outcome> {
        self.trace().outcome.filter(|_| self.status() < 400)
    }

    fn error(&self) -> Option<&str> {
        let has_left = self.status.is_none() || self.sent < self.promised;
        self.notes.error.as_deref().or(self.stale_reason()).or(has_left.then_some("the client left"))
    }

    fn level(&self) -> Level {
        let is_our_fault =
            |status: StatusCode| status.is_server_error() && status != StatusCode::LOOP_DETECTED;
        if self.stale_reason().is_some()
            || self.trace().policy_note.is_some()
            || self.status.is_some_and(is_our_fault)
        {
            Level::WARN
        } else if self.notes.kind == Kind::Monitoring && self.notes.error.is_none() {
            Level::DEBUG
        } else {
            Level::INFO
        }
    }

    fn log(&self, name: Option<ShownName<'_>>, took: Duration) {
        let Some(mut line) = log::line(self.level()) else { return };
        let trace = self.trace();
        let route = trace.source.as_ref().and_then(Source::route);
        line.word_field("message", ["request"]);
        line.word_field("method", [self.method.as_str()]);
        line.text_field("path", &self.path);
        line.number_field("status", self.status().into());
        line.number_field("bytes", self.sent);
        line.number_field("ms", took.as_millis() as u64);
        line.word_field("client", [&self.client]);
        line.optional_field("user", self.notes.user.as_deref());
        match name {
            Some(("", repository)) => line.word_field("name", [repository]),
            Some((registry, repository)) => line.word_field("name", [registry, "/", repository]),
            None => {}
        }
        line.optional_field("endpoint", trace.source.as_ref().map(Source::label));
        line.optional_field("upstream_name", route.map(|route| route.repository.as_str()));
        trace.outcome.into_iter().for_each(|outcome| line.word_field("cache", [cache_result(outcome)]));
        trace.digest.iter().for_each(|digest| line.word_field("digest", [&digest.to_string()]));
        self.fallback().into_iter().for_each(|cause| line.word_field("fallback", [cause.label()]));
        line.optional_field("policy", trace.policy_note.as_deref());
        line.optional_field("error", self.error());
        line.word_field("id", [self.id.as_str()]);
        log::write(&line.finish());
    }

    fn count(&self, board: &Board, took: Duration, now: Instant) {
        // The first client of a prefetched blob found it here, but it was downloaded for that client.
        let was_prefetched = self.trace().was_prefetched;
        let (row, cache) = match self.outcome() {
            None => (0, "none"),
            Some(_) if was_prefetched => (1, "prefetched"),
            Some(outcome) => (2 + outcome as usize, cache_result(outcome)),
        };
        let class = usize::from(self.status() / 100).clamp(2, 5) - 2;
        let series = SERIES[self.notes.kind as usize][row][class].get_or_init(|| {
            METRICS.request_series(self.notes.kind.label(), cache, ["2xx", "3xx", "4xx", "5xx"][class])
        });
        series.count.inc();
        series.wait.observe(self.wait.unwrap_or(took).as_secs_f64());
        if let (Kind::Manifest | Kind::Blob, Some(outcome)) = (self.notes.kind, self.outcome()) {
            series.bytes.inc_by(self.sent);
            board.count(outcome != Outcome::Miss && !was_prefetched, self.sent, now);
        }
    }

    fn show(
        &self,
        board: &Board,
        name @ (registry, repository): ShownName<'_>,
        remote: Option<&RemoteName>,
        now: Instant,
    ) {
        let reference = split_last(&self.path).unwrap_or_default().1;
        let source = self.trace().source.as_ref();
        let describe = || RecentPull {
            when: now,
            client: self.client.clone(),
            name: if registry.is_empty() { repository.into() } else { format!("{registry}/{repository}") },
            remote: remote.cloned(),
            reference: self.reference(),
            result: if self.trace().is_built {
                "built"
            } else {
                self.outcome().map_or("failed", cache_result)
            },
            may_push_to: self
                .pushed_as()
                .filter(|_| self.method == Method::HEAD && self.status() == 404)
                .cloned(),
            endpoint: source.map(|source| source.label().to_owned()),
            rewritten: source
                .and_then(Source::route)
                .map(|route| route.repository.to_string())
                .filter(|sent| sent != repository),
            error: self.error().map(crate::oci::excerpt),
        };
        board.note_pull(&self.client, name, reference, self.error().is_none(), now, describe);
    }
}

fn cache_result(outcome: Outcome) -> &'static str {
    match outcome {
        Outcome::Hit => "hit",
        Outcome::Miss => "miss",
        Outcome::Collapsed => "collapsed",
        Outcome::Revalidated => "revalidated",
        Outcome::Stale => "stale",
        Outcome::Local => "local",
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use crate::routing::RequestedName;

    pub fn manifest_hit() -> Box<Exchange> {
        let request = http::Request::get("/v2/app/manifests/v1").body(()).unwrap();
        let mut exchange = Exchange::begin("127.0.0.1".into(), &request.into_parts().0);
        let asked = RequestedName { name: "app".parse().unwrap(), namespace: None, host: None };
        let target = Some(Target::Local("app".parse().unwrap()));
        let trace = Trace { target, outcome: Some(Outcome::Local), ..Trace::default() };
        exchange.notes.request = Some(RequestContext {
            trace,
            ..RequestContext::new(
                crate::routing::Caller::Client,
                asked,
                crate::upstream::Requester::new(0.into()),
            )
        });
        (exchange.notes.kind, exchange.status) = (Kind::Manifest, Some(StatusCode::OK));
        exchange
    }
}
