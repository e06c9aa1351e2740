//! What `doctor` asks of a cluster: whether this node can find its peers, and whether they accept it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::path::Path;

use futures_util::{StreamExt, stream};

use super::link::{PeerConnection, PeerError};
use super::watch::Roster;
use super::wire::{Answer, Question};
use super::{PeerIdentity, SILENCE, WAVE};
use crate::config::PeerFlags;
use crate::telemetry::diagnosis::{Check, Verdict};

const ADDRESSES_SHOWN: usize = 5;

/// `listening` is the server's first address. No server need be running here.
pub async fn examine(flags: &PeerFlags, secret_file: &Path, listening: SocketAddr) -> Vec<Check> {
    let identity = match PeerIdentity::load(secret_file) {
        Ok(identity) => identity,
        Err(error) => return vec![Check::failed("secret", error, "give every peer the same file")],
    };
    let mut checks = vec![Check::ok("secret", secret_file.display())];
    let mut roster = Roster::new(flags, listening.port());
    let me = match roster.own_address(flags, listening).await {
        Ok(me) => me,
        Err(error) => {
            checks.push(Check::failed("address", error, "give --advertise as an IP address"));
            return checks;
        }
    };
    let advice = "check the name in --peer; in Kubernetes, that its headless Service has endpoints";
    checks.extend(roster.look_up(me).await.into_iter().map(|error| Check::failed("dns", error, advice)));
    let mut others = roster.addresses();
    checks.push(match others.remove(&me) {
        true => Check::ok("address", format!("this node is listed, as {me}")),
        // Each node may be given only the others.
        false => Check::skipped("address", format!("not in --peer; the others must list this node as {me}")),
    });
    checks.extend(ping_all(&identity, me, &others).await);
    checks
}

/// One check for those that answer, and one for each reason why the rest do not.
async fn ping_all(identity: &PeerIdentity, me: SocketAddr, others: &BTreeSet<SocketAddr>) -> Vec<Check> {
    if others.is_empty() {
        return vec![Check::skipped("peers", "no other node is listed")];
    }
    let ask = async |&peer| (peer, ping(identity, me, peer).await);
    let mut answers = stream::iter(others).map(ask).buffered(4 * WAVE);
    let (mut up, mut down) = (0, BTreeMap::<String, Vec<SocketAddr>>::new());
    while let Some((peer, answer)) = answers.next().await {
        match answer {
            Ok(()) => up += 1,
            Err(error) => down.entry(error.to_string()).or_default().push(peer),
        }
    }
    // Pulls go on either way, but a node that reaches nobody downloads everything itself.
    let verdict = if up == 0 { Verdict::Failed } else { Verdict::Warning };
    let advice = "check that pullgate runs there with the same secret, and that no firewall or NetworkPolicy \
                  blocks the port";
    let report = |(why, peers): (String, Vec<SocketAddr>)| {
        Check::new("peers", format!("{}: {why}", some_of(&peers)), verdict(advice.into()))
    };
    let answering = (up > 0).then(|| Check::ok("peers", format!("{up} of {} answer", others.len())));
    answering.into_iter().chain(down.into_iter().map(report)).collect()
}

async fn ping(identity: &PeerIdentity, me: SocketAddr, peer: SocketAddr) -> Result<(), PeerError> {
    match PeerConnection::open(identity, me, peer, &Question::Ping).await?.answer(2 * SILENCE).await? {
        Answer::Yes => Ok(()),
        _ => Err(PeerError::out_of_turn()),
    }
}

fn some_of(peers: &[SocketAddr]) -> String {
    let shown: Vec<_> = peers.iter().take(ADDRESSES_SHOWN).map(SocketAddr::to_string).collect();
    match peers.len() - shown.len() {
        0 => shown.join(", "),
        rest => format!("{} and {rest} more", shown.join(", ")),
    }
}
