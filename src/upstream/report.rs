//! What operators are shown of the upstreams: metrics, and the state of each endpoint.

use http::HeaderMap;
use prometheus_client::metrics::counter::Counter;

use super::endpoint_client::EndpointClient;
use super::failure::{Cause, Failure};
use super::{Upstreams, reply};
use crate::config::Endpoint;
use crate::routing::Route;
use crate::telemetry::metrics::METRICS;

/// The label of every endpoint that a client chose.
const OTHER: &str = "other";

pub struct EndpointReport {
    pub endpoint: Endpoint,
    /// `None` until it has been asked.
    pub is_up: Option<bool>,
    pub state: &'static str,
    pub is_labelled: bool,
}

fn label(route: &Route) -> (&'static str, String) {
    let is_bounded = !route.guarded || route.endpoint.host().is_docker_hub();
    ("endpoint", if is_bounded { route.endpoint.to_string() } else { OTHER.to_owned() })
}

impl Upstreams {
    /// Every endpoint that is listed or has been asked, the listed ones first.
    pub fn report(&self) -> Vec<EndpointReport> {
        let routing = self.routing.get();
        let mut endpoints: Vec<Endpoint> =
            routing.registries.endpoints().cloned().chain(self.health.iter().map(|(it, _)| it)).collect();
        let is_labelled = |endpoint: &Endpoint| {
            endpoint.host().is_docker_hub() || routing.registries.lists(endpoint.host())
        };
        endpoints.sort_by_cached_key(|endpoint| (!is_labelled(endpoint), endpoint.to_string()));
        endpoints.dedup();
        let report = |endpoint: Endpoint| {
            let health = self.health.peek(&endpoint);
            let (is_up, state) = match health.map(|it| (it.down(), it.rate_limits.lock().is_any_open())) {
                _ if self.loops.is_this_process(&endpoint) => (None, "this pullgate"),
                None => (None, "not asked yet"),
                Some((None, false)) => (Some(true), "up"),
                Some((None, true)) => (Some(false), "rate limited"),
                Some((Some(Cause::Silent), _)) => (Some(false), "silent"),
                Some((Some(Cause::Nonsense), _)) => (Some(false), "wrong answers"),
                Some((Some(_), _)) => (Some(false), "down"),
            };
            EndpointReport { is_labelled: is_labelled(&endpoint), endpoint, is_up, state }
        };
        endpoints.into_iter().map(report).collect()
    }
}

impl EndpointClient {
    pub(super) fn fetched_bytes(&self) -> Counter {
        METRICS.fetched_bytes.get_or_create_owned(&[label(&self.route)])
    }

    pub(super) fn count_result(&self, failure: Option<&Failure>) {
        let result = match failure.map(|failure| failure.cause) {
            _ if failure.is_some_and(|failure| !failure.was_sent) => return,
            None => "ok",
            Some(Cause::Preempted) => return,
            Some(Cause::NotFound) => "not_found",
            Some(Cause::Denied | Cause::LoginRefused) => "denied",
            Some(Cause::Throttled { .. }) => "throttled",
            Some(Cause::Guarded | Cause::Unsupported | Cause::Loop) => "refused",
            Some(Cause::Rejected | Cause::Broken | Cause::Silent | Cause::Nonsense | Cause::Crowded) => {
                "error"
            }
        };
        METRICS.upstream_operations.get_or_create(&[label(&self.route), ("result", result.to_owned())]).inc();
    }

    /// A mirror that is passed over in silence can go unnoticed for months.
    pub(super) fn report_fallback<'a>(&self, passed_over: impl Iterator<Item = &'a Failure>) {
        METRICS.fallbacks.get_or_create(&[label(&self.route)]).inc();
        for failure in passed_over
            .filter(|failure| matches!(failure.cause, Cause::Denied | Cause::LoginRefused | Cause::Rejected))
        {
            tracing::warn!(endpoint = %self.route.endpoint, error = %failure, "fell back to a later endpoint");
        }
    }

    /// Docker Hub writes `76;w=21600`.
    pub(super) fn note_quota(&self, headers: &HeaderMap) {
        let gauges = [
            ("ratelimit-remaining", &METRICS.upstream_quota_remaining),
            ("ratelimit-limit", &METRICS.upstream_quota_limit),
        ];
        for (name, gauge) in gauges {
            let count = reply::header(headers, name)
                .and_then(|text| text.split([';', ',']).next()?.trim().parse().ok());
            if let Some((count, label)) =
                count.map(|count| (count, label(&self.route))).filter(|(_, label)| label.1 != OTHER)
            {
                gauge.get_or_create(&[label]).set(count);
            }
        }
    }
}
