//! The same calls over HTTP/2.

use std::sync::Arc;

use rustls::ClientConfig;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::{Call, Response};
use crate::PATIENCE;
use crate::wire::Headers;

impl Call {
    /// Sends the request over TLS, and requires the server to agree to HTTP/2.
    pub fn send_http2(&self) -> Response {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async { tokio::time::timeout(PATIENCE, self.exchange()).await }).unwrap()
    }

    async fn exchange(&self) -> Response {
        let (config, name) = self.client.tls.clone().expect("HTTP/2 needs a TLS client");
        let mut config = ClientConfig::clone(&config);
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        let socket = TcpStream::connect(self.client.addr).await.unwrap();
        socket.set_nodelay(true).unwrap();
        let stream = TlsConnector::from(Arc::new(config)).connect(name, socket).await.unwrap();
        assert_eq!(stream.get_ref().1.alpn_protocol(), Some(&b"h2"[..]));
        let (sender, connection) = h2::client::handshake(stream).await.unwrap();
        tokio::spawn(connection);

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

        let (head, mut download) = reply.await.unwrap().into_parts();
        let lines =
            head.headers.iter().map(|(name, value)| (name.to_string(), value.to_str().unwrap().into()));
        let headers = Headers(lines.collect());
        let mut response = Response { status: head.status.as_u16(), headers, body: Vec::new(), whole: true };
        while let Some(frame) = download.data().await {
            let Ok(data) = frame else { return Response { whole: false, ..response } };
            response.body.extend_from_slice(&data);
            let _ = download.flow_control().release_capacity(data.len());
        }
        response
    }
}
