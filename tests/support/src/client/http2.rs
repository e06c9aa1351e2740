//! The same calls over HTTP/2.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use h2::RecvStream;
use h2::client::{Builder, ResponseFuture, SendRequest};
use rustls::ClientConfig;
use tokio::net::TcpStream;
use tokio::runtime::Runtime;
use tokio_rustls::TlsConnector;

use super::{Call, Response};
use crate::PATIENCE;
use crate::wire::Headers;

/// Streams on one connection, which are read only on demand.
pub struct Streams {
    unanswered: VecDeque<ResponseFuture>,
    answered: Vec<http::Response<RecvStream>>,
    runtime: Runtime,
}

impl Call {
    /// Sends the request over TLS, and requires the server to agree to HTTP/2.
    pub fn send_http2(&self) -> Response {
        patiently(&runtime(), async {
            let sender = self.connect_http2(&Builder::new()).await;
            read(self.start_stream(sender).await.await.unwrap()).await
        })
    }

    /// Sends the request `count` times on one connection. The server may send `window` unread bytes of each reply.
    pub fn open_http2(&self, count: usize, window: usize) -> Streams {
        let runtime = runtime();
        let unanswered = patiently(&runtime, async {
            let mut settings = Builder::new();
            settings.initial_window_size(window as u32).initial_connection_window_size(1 << 30);
            let (sender, mut replies) = (self.connect_http2(&settings).await, VecDeque::new());
            for _ in 0..count {
                replies.push_back(self.start_stream(sender.clone()).await);
            }
            // The connection's task writes the requests meanwhile.
            tokio::time::sleep(std::time::Duration::from_millis(50)).await;
            replies
        });
        Streams { unanswered, answered: Vec::new(), runtime }
    }

    async fn connect_http2(&self, settings: &Builder) -> SendRequest<Bytes> {
        let (config, name) = self.client.tls.clone().expect("HTTP/2 needs a TLS client");
        let mut config = ClientConfig::clone(&config);
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        let socket = TcpStream::connect(self.client.addr).await.unwrap();
        socket.set_nodelay(true).unwrap();
        let stream = TlsConnector::from(Arc::new(config)).connect(name, socket).await.unwrap();
        assert_eq!(stream.get_ref().1.alpn_protocol(), Some(&b"h2"[..]));
        let (sender, connection) = settings.handshake(stream).await.unwrap();
        tokio::spawn(connection);
        sender
    }

    async fn start_stream(&self, sender: SendRequest<Bytes>) -> ResponseFuture {
        let uri = format!("https://{}{}", self.client.host, self.target);
        let mut request = http::Request::builder().method(self.method.as_str()).uri(uri);
        for (name, value) in self.headers.0.iter().filter(|(name, _)| name != "host") {
            request = request.header(name, value);
        }
        let mut sender = sender.ready().await.unwrap();
        let (reply, mut upload) =
            sender.send_request(request.body(()).unwrap(), self.body.is_empty()).unwrap();
        if !self.body.is_empty() {
            upload.send_data(self.body.clone(), true).unwrap();
        }
        reply
    }
}

impl Streams {
    /// Waits until the first `count` replies have begun.
    pub fn wait_for_headers(&mut self, count: usize) {
        while self.answered.len() < count {
            self.answered.push(patiently(&self.runtime, self.unanswered.pop_front().unwrap()).unwrap());
        }
    }

    /// The body of the last reply that has begun.
    pub fn read_last(&mut self) -> Vec<u8> {
        patiently(&self.runtime, read(self.answered.pop().unwrap())).body
    }

    /// Reads all the replies at once, and returns their bodies.
    pub fn read_all(self) -> Vec<Vec<u8>> {
        patiently(&self.runtime, async {
            let mut reads = tokio::task::JoinSet::new();
            for reply in self.answered {
                reads.spawn(async { read(reply).await.body });
            }
            for reply in self.unanswered {
                reads.spawn(async { read(reply.await.unwrap()).await.body });
            }
            reads.join_all().await
        })
    }
}

fn runtime() -> Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

fn patiently<T>(runtime: &Runtime, work: impl Future<Output = T>) -> T {
    runtime.block_on(async { tokio::time::timeout(PATIENCE, work).await }).unwrap()
}

async fn read(reply: http::Response<RecvStream>) -> Response {
    let (head, mut download) = reply.into_parts();
    let lines = head.headers.iter().map(|(name, value)| (name.to_string(), value.to_str().unwrap().into()));
    let headers = Headers(lines.collect());
    let mut response = Response { status: head.status.as_u16(), headers, body: Vec::new(), whole: true };
    while let Some(frame) = download.data().await {
        let Ok(data) = frame else { return Response { whole: false, ..response } };
        response.body.extend_from_slice(&data);
        let _ = download.flow_control().release_capacity(data.len());
    }
    response
}
