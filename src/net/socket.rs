//! A client's socket as hyper sees it: it reports progress, and sends mapped files by `sendfile`.

use std::io::{self, ErrorKind, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::TcpStream;

use super::activity::Activity;
use crate::net::zero_copy::{Mappings, sendfile};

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
                // `sendmsg` skips the checks of the file layer, which `writev` goes through.
                return self.poll_io(context, |stream| SockRef::from(stream).send_vectored(ordinary));
            }
        };
        match ready!(self.poll_io(context, |stream| sendfile(stream, &file, offset, slices[0].len()))) {
            // The file system does not support it. The kernel can still copy from the mapping.
            Err(error) if matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::Unsupported) => {
                Pin::new(&mut *self.stream).poll_write(context, &slices[0])
            }
            result => Poll::Ready(result),
        }
    }

    fn poll_io(
        &self,
        context: &mut Context<'_>,
        send: impl Fn(&TcpStream) -> io::Result<usize>,
    ) -> Poll<io::Result<usize>> {
        loop {
            ready!(self.stream.poll_write_ready(context))?;
            match self.stream.try_io(Interest::WRITABLE, || send(self.stream)) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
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
        let sent = self.poll_send(context, slices);
        self.activity.iter().for_each(|activity| activity.note_write(sent.is_ready()));
        sent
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

#[cfg(all(test, target_os = "linux", not(feature = "portable")))]
mod tests {
    use std::convert::Infallible;
    use std::io::Write;

    use futures_util::TryStreamExt;
    use http_body_util::StreamBody;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpListener;

    use super::*;

    /// Sends `10..` of a file twice over one connection, cutting the file to `cut_to` once it is mapped.
    async fn exchange(content: &[u8], cut_to: u64) -> Vec<u8> {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(content).unwrap();
        let (file, size, mappings) = (Arc::new(file), content.len() as u64, Mappings::default());
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut client = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let serve = async {
            let service = hyper::service::service_fn(|_| {
                let windows =
                    mappings.send(file.clone(), 10..size, ()).unwrap().map_ok(http_body::Frame::data);
                file.set_len(cut_to).unwrap();
                let reply = http::Response::builder().header("content-length", size - 10);
                std::future::ready(Ok::<_, Infallible>(reply.body(StreamBody::new(windows)).unwrap()))
            });
            let mut stream = listener.accept().await.unwrap().0;
            let socket = Socket { stream: &mut stream, activity: None, mappings: Some(mappings.clone()) };
            let _ = crate::net::http1::builder()
                .serve_connection(hyper_util::rt::TokioIo::new(socket), service)
                .await;
        };
        let mut received = Vec::new();
        let ask = async {
            client
                .write_all(b"GET / HTTP/1.1\r\n\r\nGET / HTTP/1.1\r\nconnection: close\r\n\r\n")
                .await
                .unwrap();
            let _ = client.read_to_end(&mut received).await;
        };
        tokio::join!(serve, ask);
        received
    }

    /// That hyper passes body slices on uncopied is its behaviour, not its promise.
    #[tokio::test]
    async fn every_body_byte_goes_by_sendfile_and_a_cut_file_only_aborts() {
        let content: Vec<u8> = (0..9_000_000_u32).map(|index| (index % 251) as u8).collect();
        let received = exchange(&content, content.len() as u64).await;
        let body_start = received.windows(4).position(|window| window == b"\r\n\r\n").unwrap() + 4;
        assert!(received[body_start..].starts_with(&content[10..]) && received.ends_with(&content[10..]));
        assert_eq!(crate::telemetry::metrics::METRICS.sendfile_bytes.get(), 2 * (content.len() as u64 - 10));

        let received = exchange(&content, 1000).await;
        assert!(received.len() < 2000);
    }
}
