//! How long a request waits for a fetch. The fetch itself always goes on.

use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use super::{Proxy, PullError, RequestContext};
use crate::upstream::{Failures, UpstreamChain};

/// containerd 2.3 leaves after 30 s without headers.
const MAX_HEADER_WAIT: Duration = Duration::from_secs(25);

impl RequestContext {
    /// Limits all the waits of a client's read together. Commands, peers and pushes have no such limit.
    pub fn start_header_clock(&mut self) {
        self.headers_due.get_or_insert_with(|| Instant::now() + MAX_HEADER_WAIT);
    }
}

impl Proxy {
    pub(super) async fn within_time_limit<T>(
        &self,
        request: &RequestContext,
        chain: &UpstreamChain,
        fetch: impl Future<Output = Result<T, Failures>>,
    ) -> Result<T, PullError> {
        let limit = self.wait_limit(request);
        let answer = timeout_at(Instant::now() + limit, fetch).await;
        Ok(answer.unwrap_or_else(|_| Err(chain.unanswered(limit)))?)
    }

    pub(super) fn wait_limit(&self, request: &RequestContext) -> Duration {
        let left = request.headers_due.map(|due| due.saturating_duration_since(Instant::now()));
        // Whole seconds, for the message.
        let left = left.map(|left| Duration::from_secs(left.as_secs_f64().round() as u64));
        self.upstreams.client_time_limit().min(left.unwrap_or(Duration::MAX))
    }
}
