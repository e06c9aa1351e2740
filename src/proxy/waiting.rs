//! How long a request waits for a fetch. The fetch itself always goes on.

use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use super::{PullError, RequestContext};
use crate::routing::Caller;
use crate::upstream::{Failures, UpstreamChain, Upstreams};

/// containerd 2.3 leaves after 30 s without headers.
const MAX_HEADER_WAIT: Duration = Duration::from_secs(25);

impl RequestContext {
    /// Limits all the waits of a client's read together. Commands, peers and pushes have no such limit.
    pub fn start_header_clock(&mut self) {
        if self.caller == Caller::Client {
            self.headers_due.get_or_insert_with(|| Instant::now() + MAX_HEADER_WAIT);
        }
    }

    pub async fn within_time_limit<T>(
        &self,
        upstreams: &Upstreams,
        chain: &UpstreamChain,
        fetch: impl Future<Output = Result<T, Failures>>,
    ) -> Result<T, PullError> {
        let limit = self.wait_limit(upstreams);
        let answer = timeout_at(Instant::now() + limit, fetch).await;
        Ok(answer.unwrap_or_else(|_| Err(chain.unanswered(limit)))?)
    }

    pub(super) fn wait_limit(&self, upstreams: &Upstreams) -> Duration {
        let left = self.headers_due.map(|due| due.saturating_duration_since(Instant::now()));
        // Whole seconds, for the message.
        let left = left.map(|left| Duration::from_secs(left.as_secs_f64().round() as u64));
        upstreams.client_time_limit().min(left.unwrap_or(Duration::MAX))
    }
}
