//! Follows a reply's body to its end, which is when its request is reported.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::header::CONTENT_LENGTH;
use http_body::Frame;

use super::Response;
use super::body::Body;
use super::reports::Open;

/// A body that counts what it yields.
pub struct Observed {
    body: Body,
    exchange: Open,
}

impl Observed {
    pub fn reply(mut response: Response, mut exchange: Open) -> http::Response<Self> {
        exchange.id.add_to(response.headers_mut());
        exchange.status = Some(response.status());
        match response.body() {
            Body::Empty => {}
            Body::Full(bytes) => exchange.promised = bytes.len() as u64,
            Body::Stream(_) => {
                let length = response.headers().get(CONTENT_LENGTH);
                exchange.promised = length.and_then(|it| it.to_str().ok()?.parse().ok()).unwrap_or(0);
                exchange.wait = Some(exchange.began.elapsed());
            }
        }
        response.map(|body| Self { body, exchange })
    }
}

impl Drop for Observed {
    fn drop(&mut self) {
        if self.exchange.sent < self.exchange.promised
            && let Some(guard) = self.exchange.notes.request.as_mut().and_then(|it| it.trace.guard.as_mut())
        {
            guard.note_cut_off();
        }
    }
}

impl http_body::Body for Observed {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        match &frame {
            Some(Ok(frame)) => self.exchange.sent += frame.data_ref().map_or(0, Bytes::len) as u64,
            Some(Err(error)) => self.exchange.aborted = Some(format!("aborted: {error}")),
            None => {}
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use http_body_util::BodyExt;

    use super::super::exchange::tests::manifest_hit;
    use super::super::reports::ConnectionReporter;
    use super::super::{JSON, Reports, document};
    use super::*;

    #[tokio::test]
    async fn a_reply_that_was_ready_but_never_taken_is_reported_as_abandoned() {
        for (is_taken, error) in [(true, None), (false, Some("the client left"))] {
            let reports = Arc::<Reports>::default();
            let reporter =
                Arc::new(ConnectionReporter { client: "127.0.0.1".into(), reports: reports.clone() });
            let mut exchange = reporter.open(&http::Request::new(()).into_parts().0);
            *exchange = *manifest_hit();
            let mut body = Observed::reply(document(JSON, "{}"), exchange).into_body();
            if is_taken {
                body.frame().await;
            }
            drop(body);
            assert_eq!(reports.board.pulls()[0].error.as_deref(), error);
        }
    }
}
