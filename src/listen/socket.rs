//! A client's socket as hyper sees it: it reports progress, and sends mapped files by `sendfile`.

use std::io::{self, ErrorKind, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::TcpStream;

use super::activity::Activity;
use crate::zero_copy::{Mappings, sendfile};

pub struct Socket<'a> {
    pub stream: &'a mut TcpStream,
    /// Told of every write. Not under HTTP/2, where answering pings would count.
    pub activity: Option<Arc<Activity>>,
    pub mappings: Option<Mappings>,
}

impl Socket<'_> {
    fn poll_send(&mut self, context: &mut Context<'_>, slices: &[IoSlice<'_>]) -> Poll<io::Result<usize>> {
        let (file, offset) = match self.mappings.as_ref().and_then(|mappings| mappings.find(slices)) {
            Some((0, file, offset)) => (file, offset),
            found => {
                let ordinary = &slices[..found.map_or(slices.len(), |(index, ..)| index)];
                return Pin::new(&mut *self.stream).poll_write_vectored(context, ordinary);
            }
        };
        loop {
            ready!(self.stream.poll_write_ready(context))?;
            match self
                .stream
                .try_io(Interest::WRITABLE, || sendfile(&*self.stream, &file, offset, slices[0].len()))
            {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                // The file system does not support it. The kernel can still copy from the mapping.
                Err(error) if matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::Unsupported) => {
                    return Pin::new(&mut *self.stream).poll_write(context, &slices[0]);
                }
                result => return Poll::Ready(result),
            }
        }
    }
}

impl AsyncRead for Socket<'_> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for Socket<'_> {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let sent = ready!(self.poll_send(context, slices));
        self.activity.iter().for_each(|activity| activity.note_progress());
        Poll::Ready(sent)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.stream).poll_shutdown(context)
    }
}
