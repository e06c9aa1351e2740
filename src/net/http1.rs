//! HTTP/1 by hyper, which on a crowded server is dismissed between requests. Its buffers are nearly
//! all that an idle connection would hold.

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_util::FutureExt;
use http::header::CONNECTION;
use http::{Request, Version};
use http_body::Body;
use hyper::body::Incoming;
use hyper::server::conn::http1::Builder;
use hyper::service::HttpService;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::activity::Activity;

pub const MAX_HEADER_BYTES: usize = 64 << 10;

pub fn builder() -> Builder {
    let mut builder = Builder::new();
    // With `writev`, body slices reach the socket uncopied. Time-outs are `Activity`'s job.
    builder.max_buf_size(MAX_HEADER_BYTES).writev(true).header_read_timeout(None);
    builder
}

/// Whether hyper will have nothing to remember of this request, and no wish to close, once it is answered.
pub fn leaves_no_state(request: &Request<Incoming>) -> bool {
    request.version() == Version::HTTP_11
        && request.body().is_end_stream()
        && request.headers().get_all(CONNECTION).iter().all(|value| value == "keep-alive")
}

/// Once `is_stopping` is set and this is polled, it ends after the request in progress.
pub async fn serve<S>(
    io: impl AsyncRead + AsyncWrite + Unpin,
    mut service: S,
    activity: &Activity,
    is_stopping: &AtomicBool,
) -> hyper::Result<()>
where
    S: HttpService<Incoming, Future: Unpin, ResBody: Body<Error = io::Error> + 'static> + Unpin,
{
    let mut io = Rewound { unread: Bytes::new(), io };
    loop {
        let mut connection = Box::new(builder().serve_connection(TokioIo::new(io), service));
        let mut was_told = false;
        let ended = poll_fn(|context| {
            if is_stopping.load(Relaxed) && !std::mem::replace(&mut was_told, true) {
                Pin::new(&mut *connection).graceful_shutdown();
            }
            match connection.poll_unpin(context) {
                Poll::Pending if !was_told && activity.take_rest() => Poll::Ready(None),
                // A new hyper would wait for the rest of a first request.
                Poll::Pending if was_told && activity.is_rested() => Poll::Ready(Some(Ok(()))),
                polled => polled.map(Some),
            }
        });
        if let Some(result) = ended.await {
            return result;
        }
        // The reply's headers are written, so the client learns nothing of this.
        Pin::new(&mut *connection).graceful_shutdown();
        poll_fn(|context| connection.poll_without_shutdown(context)).await?;
        (io, service) = {
            let parts = { connection }.into_parts();
            (parts.io.into_inner().after(&parts.read_buf), parts.service)
        };
        let woken = poll_fn(|context| match is_stopping.load(Relaxed) {
            true => Poll::Ready(Ok(())),
            false => io.poll_more(context),
        });
        if woken.await.is_err() {
            return Ok(());
        }
    }
}

/// A stream, with bytes that were read from it too early.
struct Rewound<I> {
    unread: Bytes,
    io: I,
}

impl<I: AsyncRead + Unpin> Rewound<I> {
    fn after(self, bytes: &[u8]) -> Self {
        Self { unread: [bytes, &self.unread].concat().into(), io: self.io }
    }

    /// Waits for a byte or the end, without holding a buffer meanwhile.
    fn poll_more(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.unread.is_empty() {
            let mut room = [MaybeUninit::uninit(); 2048];
            let mut buffer = ReadBuf::uninit(&mut room);
            ready!(Pin::new(&mut self.io).poll_read(context, &mut buffer))?;
            self.unread = Bytes::copy_from_slice(buffer.filled());
        }
        Poll::Ready(Ok(()))
    }
}

impl<I: AsyncRead + Unpin> AsyncRead for Rewound<I> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.unread.is_empty() {
            return Pin::new(&mut self.io).poll_read(context, buffer);
        }
        let count = self.unread.len().min(buffer.remaining());
        buffer.put_slice(&self.unread.split_to(count));
        Poll::Ready(Ok(()))
    }
}

impl<I: AsyncWrite + Unpin> AsyncWrite for Rewound<I> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(context)
    }
}
