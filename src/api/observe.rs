//! A layer that follows each request to the end of its reply.

use std::convert::Infallible;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use bytes::Bytes;
use http::Request;
use http::header::CONTENT_LENGTH;
use http_body::Frame;
use pin_project_lite::pin_project;
use tower::{Layer, Service};

use super::Response;
use super::body::Body;
use super::exchange::{Exchange, Notes, Witness};

/// Longer than any valid path.
const MAX_PATH_BYTES: usize = 512;

pub struct ObserveLayer(pub Arc<Witness>);

impl<S> Layer<S> for ObserveLayer {
    type Service = Observe<S>;

    fn layer(&self, inner: S) -> Observe<S> {
        Observe { inner, witness: self.0.clone() }
    }
}

#[derive(Clone)]
pub struct Observe<S> {
    inner: S,
    witness: Arc<Witness>,
}

impl<S, B> Service<Request<B>> for Observe<S>
where
    S: Service<Request<B>, Response = (Response, Notes), Error = Infallible>,
{
    type Response = http::Response<Observed>;
    type Error = Infallible;
    type Future = Answering<S::Future>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let path = request.uri().path();
        let exchange = Box::new(Exchange {
            witness: self.witness.clone(),
            method: request.method().clone(),
            // Without the query, which is the client's to put anything in.
            path: path[..path.floor_char_boundary(MAX_PATH_BYTES)].to_owned(),
            began: Instant::now(),
            status: None,
            wait: None,
            promised: 0,
            sent: 0,
            notes: Notes::default(),
        });
        Answering { inner: self.inner.call(request), exchange: Some(exchange) }
    }
}

pin_project! {
    pub struct Answering<F> {
        #[pin]
        inner: F,
        exchange: Option<Box<Exchange>>,
    }
}

impl<F: Future<Output = Result<(Response, Notes), Infallible>>> Future for Answering<F> {
    type Output = Result<http::Response<Observed>, Infallible>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let Ok((response, notes)) = ready!(this.inner.poll(context));
        let mut exchange = this.exchange.take();
        if let Some(exchange) = &mut exchange {
            match response.body() {
                Body::Empty => {}
                Body::Full(bytes) => exchange.promised = bytes.len() as u64,
                Body::Stream(_) => {
                    let length = response.headers().get(CONTENT_LENGTH);
                    exchange.promised = length.and_then(|it| it.to_str().ok()?.parse().ok()).unwrap_or(0);
                    exchange.wait = Some(exchange.began.elapsed());
                }
            }
            (exchange.status, exchange.notes) = (Some(response.status()), notes);
        }
        Poll::Ready(Ok(response.map(|body| Observed { body, exchange })))
    }
}

/// A body that counts what it yields.
pub struct Observed {
    body: Body,
    exchange: Option<Box<Exchange>>,
}

impl http_body::Body for Observed {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        match (&frame, &mut self.exchange) {
            (Some(Ok(frame)), Some(exchange)) => {
                exchange.sent += frame.data_ref().map_or(0, Bytes::len) as u64
            }
            (Some(Err(error)), Some(exchange)) => {
                exchange.notes.trace.trouble = Some(format!("aborted: {error}"))
            }
            _ => {}
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }
}

#[cfg(test)]
mod tests {
    use http_body_util::BodyExt;
    use tower::ServiceExt;

    use super::super::exchange::Kind;
    use super::super::{Board, JSON, document};
    use super::*;
    use crate::resolve::Target;

    #[tokio::test]
    async fn a_reply_that_was_ready_but_never_taken_is_reported_as_abandoned() {
        for (is_taken, error) in [(true, None), (false, Some("the client left"))] {
            let board = Arc::new(Board::default());
            let witness = Arc::new(Witness { client: "127.0.0.1".into(), board: board.clone() });
            let service = ObserveLayer(witness).layer(tower::service_fn(async |_| {
                let mut notes = Notes { kind: Kind::Manifest, ..Notes::default() };
                notes.trace.target = Some(Target::Local("app".parse().unwrap()));
                Ok((document(JSON, "{}"), notes))
            }));
            let request = Request::get("/v2/app/manifests/v1").body(()).unwrap();
            let mut body = service.oneshot(request).await.unwrap().into_body();
            if is_taken {
                body.frame().await;
            }
            drop(body);
            assert_eq!(board.pulls()[0].error.as_deref(), error);
        }
    }
}
