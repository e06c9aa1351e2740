//! Which names are tried, and at which servers, in glibc's order.
//!
//! Unlike glibc it has a deadline, and shortens its waits so that every server gets a turn.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use hickory_proto::rr::Name;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::config::ResolvConf;
use super::query::{self, DnsAnswer, QueryError};
use super::{LOOPBACK, is_under_localhost};

/// For this long after a timeout, a server keeps its place in the order but gets a tenth of the wait.
const SHORT_WAIT_PERIOD: Duration = Duration::from_secs(30);

pub struct NameSearch {
    conf: ResolvConf,
    /// For each server, when it last timed out, unless it has answered since.
    timed_out: Mutex<Vec<Option<Instant>>>,
    rotation: AtomicUsize,
}

impl NameSearch {
    pub fn new(conf: ResolvConf) -> Self {
        Self { timed_out: Mutex::new(vec![None; conf.servers.len()]), conf, rotation: AtomicUsize::new(0) }
    }

    /// The addresses of the first name on the search list that has any.
    pub async fn resolve(&self, name: &str, deadline: Instant) -> Result<DnsAnswer, String> {
        let suffixes = self.conf.suffixes(name);
        let (mut failure, mut is_list_abandoned) = (None, false);
        for (index, suffix) in suffixes.iter().enumerate() {
            let labels = name.split_terminator('.').chain(suffix.split_terminator('.'));
            let Ok(candidate) = Name::from_labels(labels.map(str::as_bytes)) else { continue };
            if is_list_abandoned && !suffix.is_empty() {
                continue;
            }
            let left = deadline.saturating_duration_since(Instant::now());
            let share = if index + 1 < suffixes.len() { left * 3 / 4 } else { left };
            match self.ask_in_order(&candidate, share).await {
                Ok(mut answer) => {
                    // k3d's hostname makes `localhost` a search domain, and many servers answer
                    // loopback for anything under it.
                    answer.addresses.retain(|ip| !(is_under_localhost(suffix) && LOOPBACK.contains(ip)));
                    if !answer.addresses.is_empty() {
                        return Ok(answer);
                    }
                }
                Err((server, error)) => {
                    is_list_abandoned |= !suffix.is_empty() && error != QueryError::ServerFailure;
                    failure.get_or_insert_with(|| format!("the DNS server {} {error}", server.ip()));
                }
            }
        }
        Err(match failure {
            Some(failure) => format!("cannot resolve {name}: {failure}"),
            None => format!("{name} has no address in DNS"),
        })
    }

    /// The first server to say yes or no decides. The next is asked only when one fails.
    async fn ask_in_order(&self, name: &Name, time: Duration) -> Result<DnsAnswer, (SocketAddr, QueryError)> {
        let (conf, count, deadline) = (&self.conf, self.conf.servers.len(), Instant::now() + time);
        let first = if conf.rotate { self.rotation.fetch_add(1, Relaxed) % count } else { 0 };
        let order: Vec<usize> = (first..count).chain(0..first).collect();
        let wait = conf.timeout.min(if count > 1 { time * 2 / 3 / (count as u32 - 1) } else { time });
        let mut failure = (conf.servers[first], QueryError::Other("was not asked (attempts:0)".into()));
        for attempt in 0..conf.attempts {
            for (place, &index) in order.iter().enumerate() {
                let is_short = attempt == 0
                    && self.has_timed_out(index)
                    && order[place + 1..].iter().any(|&later| !self.has_timed_out(later));
                let until = deadline.min(Instant::now() + if is_short { wait / 10 } else { wait });
                let result = query::ask(conf.servers[index], name, conf, until).await;
                match result {
                    Err(QueryError::Timeout) if is_short => {}
                    Err(QueryError::Timeout) => self.timed_out.lock()[index] = Some(Instant::now()),
                    _ => self.timed_out.lock()[index] = None,
                }
                match result {
                    Ok(answer) => return Ok(answer),
                    Err(_) if failure.1 == QueryError::ServerFailure => {}
                    Err(error) => failure = (conf.servers[index], error),
                }
                if Instant::now() >= deadline {
                    return Err(failure);
                }
            }
        }
        Err(failure)
    }

    fn has_timed_out(&self, index: usize) -> bool {
        self.timed_out.lock()[index].is_some_and(|when| when.elapsed() < SHORT_WAIT_PERIOD)
    }
}
