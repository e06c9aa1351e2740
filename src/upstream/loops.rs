//! Notices requests that come back to the process that sent them.

use std::time::{Duration, Instant};

use dashmap::DashMap;
use http::header::VIA;
use http::{HeaderMap, HeaderName, HeaderValue};

use super::reply;
use crate::config::Endpoint;

/// Set, on a 508, to the name of the process that was asked by itself.
pub const LOOP_HEADER: HeaderName = HeaderName::from_static("pullgate-loop");
const NAME_PREFIX: &str = "pullgate-";
/// A longer chain of pullgates is a loop too.
const MAX_HOPS: usize = 16;
/// The name may come to point elsewhere. Finding out again costs one request to ourselves.
const MEMORY: Duration = Duration::from_secs(300);

pub struct Loops {
    name: String,
    own_via: HeaderValue,
    own_endpoints: DashMap<Endpoint, Instant>,
}

/// What a request's `Via` says.
#[derive(Debug, PartialEq, Eq)]
pub enum Passage {
    /// No loop. Requests made on its behalf carry this `Via`.
    Onward(HeaderValue),
    /// Sent by this process, which has this name.
    FromSelf(HeaderValue),
    /// Sent by this process, and passed back by another pullgate.
    Circular,
}

impl Default for Loops {
    fn default() -> Self {
        let name = format!("{NAME_PREFIX}{}", uuid::Uuid::new_v4().simple());
        let own_via = HeaderValue::try_from(format!("1.1 {name}")).expect("the name is letters and digits");
        Self { name, own_via, own_endpoints: DashMap::new() }
    }
}

impl Loops {
    /// For a request that no client caused.
    pub fn own_via(&self) -> HeaderValue {
        self.own_via.clone()
    }

    pub fn passage(&self, headers: &HeaderMap) -> Passage {
        if !headers.keys().any(|name| name == VIA) {
            return Passage::Onward(self.own_via.clone());
        }
        let lines = reply::lines(headers, VIA);
        // Only pullgates are passed on: other proxies' names are the site's own business.
        let is_pullgate = |word: &&str| word.starts_with(NAME_PREFIX) && word.len() == self.name.len();
        let hops: Vec<&str> = lines.flat_map(|line| line.split([',', ' '])).filter(is_pullgate).collect();
        match hops.last() {
            None => Passage::Onward(self.own_via.clone()),
            Some(last) if *last == self.name => Passage::FromSelf(self.own_via.clone()),
            Some(_) if hops.len() >= MAX_HOPS || hops.contains(&self.name.as_str()) => Passage::Circular,
            Some(_) => {
                let via = format!("1.1 {}, 1.1 {}", hops.join(", 1.1 "), self.name);
                HeaderValue::try_from(via).map_or(Passage::Circular, Passage::Onward)
            }
        }
    }

    pub(super) fn is_own_refusal(&self, headers: &HeaderMap) -> bool {
        headers.get(LOOP_HEADER) == Some(&self.own_via)
    }

    pub(super) fn remember(&self, endpoint: &Endpoint) {
        if self.own_endpoints.insert(endpoint.clone(), Instant::now()).is_none() {
            tracing::info!(%endpoint, "endpoint is this pullgate, and will not be asked");
        }
    }

    pub fn is_this_process(&self, endpoint: &Endpoint) -> bool {
        self.own_endpoints.get(endpoint).is_some_and(|found| found.elapsed() < MEMORY)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_is_recognised_however_it_returns() {
        let (first, second) = (Loops::default(), Loops::default());
        let pass = |loops: &Loops, headers: &HeaderMap| match loops.passage(headers) {
            Passage::Onward(via) => {
                HeaderMap::from_iter([(VIA, via), (VIA, HeaderValue::from_static("1.1 nginx"))])
            }
            other => panic!("{other:?}"),
        };
        let sent = pass(&first, &HeaderMap::new());
        assert!(matches!(first.passage(&sent), Passage::FromSelf(_)));
        assert_eq!(first.passage(&pass(&second, &sent)), Passage::Circular);
    }
}
