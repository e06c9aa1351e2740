//! Keeps the list of members true: follows DNS, and finds out who is answering.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use futures_util::future::ready;
use futures_util::{StreamExt, stream};
use tokio::time::{sleep, timeout};

use super::members::{Members, RankKey};
use super::wire::Question;
use super::{Peers, WAVE};
use crate::config::{PeerAddress, PeerFlags};
use crate::net::outbound::Dns;

/// Answers are cached for their time to live, so most rounds ask nobody.
const LOOKUP_INTERVAL: Duration = Duration::from_secs(2);
const LOOKUP_TIME_LIMIT: Duration = Duration::from_secs(5);
/// The cluster's DNS may itself be waiting for an image.
const FIRST_LOOKUP_WAIT: Duration = Duration::from_millis(500);
const PING_INTERVAL: Duration = Duration::from_secs(1);

/// What each `--peer` last stood for.
pub struct Roster {
    dns: Dns,
    own_port: u16,
    entries: Vec<Entry>,
}

struct Entry {
    listed: PeerAddress,
    addresses: Vec<IpAddr>,
    is_failing: bool,
}

impl Roster {
    pub fn new(flags: &PeerFlags, own_port: u16) -> Self {
        let entry = |listed: &PeerAddress| Entry {
            addresses: listed.host.parse().into_iter().collect(),
            listed: listed.clone(),
            is_failing: false,
        };
        Self { dns: Dns::new(LOOKUP_TIME_LIMIT), own_port, entries: flags.peer.iter().map(entry).collect() }
    }

    pub async fn own_address(&self, flags: &PeerFlags, listening: SocketAddr) -> Result<SocketAddr> {
        let Some(PeerAddress { host, port }) = &flags.advertise else { return Ok(listening) };
        let ip = match host.parse() {
            Ok(ip) => ip,
            Err(_) => {
                let found = self.dns.lookup(host).await.map_err(|error| anyhow!("--advertise: {error}"))?;
                *found.first().context("--advertise has no address")?
            }
        };
        Ok(SocketAddr::new(ip, port.unwrap_or(self.own_port)))
    }

    pub async fn begin(&mut self, members: &Members) {
        let _ = timeout(FIRST_LOOKUP_WAIT, self.look_up(members.me)).await;
        members.replace(self.addresses());
    }

    pub async fn follow(mut self, peers: Arc<Peers>) {
        loop {
            sleep(LOOKUP_INTERVAL).await;
            self.look_up(peers.members.me).await;
            peers.members.replace(self.addresses());
        }
    }

    /// A name that fails keeps its last addresses: an outage of DNS does not dissolve the cluster.
    /// Returns what is wrong with each.
    pub async fn look_up(&mut self, me: SocketAddr) -> Vec<String> {
        let mut failures = Vec::new();
        for entry in self.entries.iter_mut().filter(|entry| entry.listed.host.parse::<IpAddr>().is_err()) {
            match self.dns.lookup(&entry.listed.host).await {
                Ok(mut found) => {
                    // A node with an address in each family is one node.
                    found.retain(|ip| ip.is_ipv4() == me.is_ipv4());
                    if found.is_empty() {
                        failures.push(format!("{} has no address in the family of {me}", entry.listed.host));
                    }
                    (entry.addresses, entry.is_failing) = (found, false);
                }
                Err(error) => {
                    if !std::mem::replace(&mut entry.is_failing, true) {
                        tracing::warn!(%error, known = entry.addresses.len(), "cannot look up peers for now");
                    }
                    failures.push(error.to_string());
                }
            }
        }
        failures
    }

    pub fn addresses(&self) -> BTreeSet<SocketAddr> {
        let listed = self.entries.iter().flat_map(|entry| {
            entry.addresses.iter().map(|&ip| SocketAddr::new(ip, entry.listed.port.unwrap_or(self.own_port)))
        });
        listed.collect()
    }
}

impl Peers {
    async fn answers_ping(&self, peer: SocketAddr) -> bool {
        self.confirms(peer, &Question::Ping).await
    }

    pub(super) async fn revive_for_ever(self: Arc<Self>) {
        loop {
            sleep(PING_INTERVAL).await;
            let revive = async |peer| {
                if self.answers_ping(peer).await {
                    self.members.mark_up(peer);
                }
            };
            stream::iter(self.members.due_for_ping()).for_each_concurrent(4 * WAVE, revive).await;
        }
    }

    /// After one peer's silence, waits out the next ones' all at once instead of in turn. If they
    /// are all silent, it is this node that is cut off.
    pub(super) async fn call_roll(&self, subject: &RankKey) {
        let pings = stream::iter(self.members.up(subject)).take(WAVE).map(|peer| self.answers_ping(peer));
        if !pings.buffered(WAVE).any(ready).await {
            self.members.mark_all_down();
        }
    }
}
