//! Follows a reply's body to its end, which is when its request is reported.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::header::CONTENT_LENGTH;
use http_body::Frame;

use super::Response;
use super::body::Body;
use super::exchange::Exchange;

/// A body that counts what it yields.
pub struct Observed {
    body: Body,
    exchange: Box<Exchange>,
}

impl Observed {
    pub fn reply(response: Response, mut exchange: Box<Exchange>) -> http::Response<Self> {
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

    use super::super::exchange::{Kind, Witness};
    use super::super::{Board, JSON, document};
    use super::*;
    use crate::pull::{Call, Trace};
    use crate::resolve::{Asked, Target};

    #[tokio::test]
    async fn a_reply_that_was_ready_but_never_taken_is_reported_as_abandoned() {
        for (is_taken, error) in [(true, None), (false, Some("the client left"))] {
            let board = Arc::new(Board::default());
            let witness = Arc::new(Witness { client: "127.0.0.1".into(), board: board.clone() });
            let request = http::Request::get("/v2/app/manifests/v1").body(()).unwrap();
            let mut exchange = Exchange::begin(witness, &request.into_parts().0);
            exchange.notes.kind = Kind::Manifest;
            let asked = Asked { name: "app".parse().unwrap(), namespace: None, host: None };
            let trace = Trace { target: Some(Target::Local("app".parse().unwrap())), ..Trace::default() };
            exchange.notes.call = Some(Call { asked, via: 0.into(), trace });
            let mut body = Observed::reply(document(JSON, "{}"), exchange).into_body();
            if is_taken {
                body.frame().await;
            }
            drop(body);
            assert_eq!(board.pulls()[0].error.as_deref(), error);
        }
    }
}
