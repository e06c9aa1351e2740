//! Asks one name server for the addresses of one name.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::pin::pin;
use std::time::Duration;

use futures_util::future::{Either, select};
use hickory_proto::op::{Edns, Message, MessageType, Query, ResponseCode};
use hickory_proto::rr::{Name, RecordType};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};
use tokio::time::{Instant, timeout_at};

use super::config::ResolvConf;

/// Some servers answer for IPv4 and ignore the query for IPv6.
const IPV6_WAIT: Duration = Duration::from_millis(250);
/// One lost packet must not hand the name to the next server, which may not know it.
const RESEND_INTERVAL: Duration = Duration::from_secs(1);
/// Passes unfragmented on nearly every path.
const EDNS_BYTES: u16 = 1200;
/// More than any server should send.
const DATAGRAM_BYTES: usize = 8 << 10;

/// With no addresses, the server's word that there are none.
#[derive(Clone, Default)]
pub struct DnsAnswer {
    pub addresses: Vec<IpAddr>,
    pub ttl: Duration,
    is_nxdomain: bool,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum QueryError {
    #[error("gave no answer")]
    Timeout,
    #[error("answered SERVFAIL")]
    ServerFailure,
    #[error("{0}")]
    Other(String),
}

impl From<io::Error> for QueryError {
    fn from(error: io::Error) -> Self {
        Self::Other(format!("failed: {error}"))
    }
}

/// Both address families at once. An address in either one is an answer.
pub async fn ask(
    server: SocketAddr,
    name: &Name,
    conf: &ResolvConf,
    deadline: Instant,
) -> Result<DnsAnswer, QueryError> {
    let family = async |kind| {
        if kind == RecordType::AAAA && conf.no_aaaa {
            return Ok(DnsAnswer::default());
        }
        let asked = exchange(server, Query::query(name.clone(), kind), conf);
        timeout_at(deadline, asked).await.unwrap_or(Err(QueryError::Timeout))
    };
    let (v4, v6) = match select(pin!(family(RecordType::A)), pin!(family(RecordType::AAAA))).await {
        Either::Left((Ok(v4), v6)) if v4.is_nxdomain || v4.addresses.iter().any(|&ip| has_route(ip)) => {
            (Ok(v4), timeout_at(Instant::now() + IPV6_WAIT, v6).await.unwrap_or(Err(QueryError::Timeout)))
        }
        Either::Left((v4, v6)) => (v4, v6.await),
        Either::Right((v6, v4)) => (v4.await, v6),
    };
    match (v4, v6) {
        (Ok(v4), Ok(v6)) => {
            let found = [&v4, &v6].into_iter().filter(|answer| !answer.addresses.is_empty());
            let ttl = found.map(|answer| answer.ttl).min().unwrap_or_default();
            Ok(DnsAnswer { addresses: [v4.addresses, v6.addresses].concat(), ttl, ..v4 })
        }
        (Ok(half), Err(_)) | (Err(_), Ok(half)) if !half.addresses.is_empty() => Ok(half),
        (Ok(v4), Err(error)) if v4.is_nxdomain || error == QueryError::Timeout => Ok(v4),
        (Err(error), _) | (_, Err(error)) => Err(error),
    }
}

/// Connecting a datagram socket sends nothing.
fn has_route(ip: IpAddr) -> bool {
    connected((ip, 443).into()).is_ok()
}

fn connected(to: SocketAddr) -> io::Result<std::net::UdpSocket> {
    let any: IpAddr = if to.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = std::net::UdpSocket::bind((any, 0))?;
    socket.connect(to)?;
    socket.set_nonblocking(true)?;
    Ok(socket)
}

async fn exchange(server: SocketAddr, query: Query, conf: &ResolvConf) -> Result<DnsAnswer, QueryError> {
    let (kind, mut request) = (query.query_type(), Message::query());
    request.metadata.recursion_desired = true;
    request.add_query(query);
    if conf.edns {
        request.edns.insert(Edns::new()).set_max_payload(EDNS_BYTES);
    }
    let bytes = request.to_vec().map_err(io::Error::other)?;
    let by_udp = if conf.tcp_only { None } else { over_udp(server, &request, &bytes).await? };
    match by_udp {
        Some(reply) => read_answer(&reply, kind),
        None => read_answer(&over_tcp(server, &request, &bytes).await?, kind),
    }
}

/// `None` if the reply is truncated. Each query has a random port and id, and other packets are ignored.
async fn over_udp(server: SocketAddr, request: &Message, bytes: &[u8]) -> io::Result<Option<Message>> {
    let (socket, mut buffer) = (UdpSocket::from_std(connected(server)?)?, vec![0; DATAGRAM_BYTES]);
    loop {
        socket.send(bytes).await?;
        let resend_at = Instant::now() + RESEND_INTERVAL;
        while let Ok(length) = timeout_at(resend_at, socket.recv(&mut buffer)).await {
            let packet = &buffer[..length?];
            // From the header alone, since the rest may be cut in the middle of a record.
            let is_truncated = packet.get(2).is_some_and(|flags| flags & 2 != 0);
            if packet.starts_with(&bytes[..2]) && (is_truncated || packet.len() == DATAGRAM_BYTES) {
                return Ok(None);
            }
            if let Some(reply) = reply_to(request, packet) {
                return Ok(Some(reply));
            }
        }
    }
}

async fn over_tcp(server: SocketAddr, request: &Message, bytes: &[u8]) -> io::Result<Message> {
    let mut stream = TcpStream::connect(server).await?;
    stream.write_all(&[&(bytes.len() as u16).to_be_bytes(), bytes].concat()).await?;
    let mut packet = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut packet).await?;
    reply_to(request, &packet).ok_or_else(|| io::Error::other("its reply is not to the query"))
}

fn reply_to(request: &Message, packet: &[u8]) -> Option<Message> {
    let reply = Message::from_vec(packet).ok()?;
    // A server need not repeat a query that it turns down.
    let is_bare_error = reply.queries.is_empty()
        && !matches!(reply.metadata.response_code, ResponseCode::NoError | ResponseCode::NXDomain);
    (reply.metadata.id == request.metadata.id
        && reply.metadata.message_type == MessageType::Response
        && (reply.queries == request.queries || is_bare_error))
        .then_some(reply)
}

fn read_answer(reply: &Message, kind: RecordType) -> Result<DnsAnswer, QueryError> {
    let header = &reply.metadata;
    match header.response_code {
        ResponseCode::NoError
            if reply.answers.is_empty() && !header.authoritative && !header.recursion_available =>
        {
            Err(QueryError::Other("does not look up other servers' names".into()))
        }
        ResponseCode::NoError => {
            let records = reply.answers.iter().filter(|record| record.record_type() == kind);
            let ttl = reply.answers.iter().map(|record| record.ttl).min().unwrap_or(0);
            Ok(DnsAnswer {
                addresses: records.filter_map(|record| record.data.ip_addr()).collect(),
                ttl: Duration::from_secs(ttl.into()),
                is_nxdomain: false,
            })
        }
        ResponseCode::NXDomain => Ok(DnsAnswer { is_nxdomain: true, ..DnsAnswer::default() }),
        ResponseCode::ServFail => Err(QueryError::ServerFailure),
        code => Err(QueryError::Other(format!("answered \"{code}\""))),
    }
}
