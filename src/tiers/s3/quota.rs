//! Keeps the bucket's cache under its bound, by deleting what was used least recently.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::storage::s3::layout::CACHE;
use crate::storage::s3::{Client, Listed, Result, now};
use crate::telemetry::metrics::{METRICS, level};

/// A blob is written before its link, so one without any is given this long to get it.
const LINK_TIME_MILLISECONDS: u64 = 10 * 60 * 1000;
/// After writes, the cache is listed again this many times as long after as listing it took.
const LISTING_RARITY: u32 = 100;
const SENDING_POLL_INTERVAL: Duration = Duration::from_millis(50);

pub struct Quota {
    client: Arc<Client>,
    pub bound: u64,
    count: Mutex<Count>,
    /// Bytes on their way, which a listing does not show.
    sending: AtomicU64,
}

/// Other replicas write too, so this is only a lower estimate.
#[derive(Default)]
struct Count {
    listed: Option<u64>,
    written_since: u64,
    due: Option<Instant>,
}

/// Room for one write.
pub struct Room<'a>(&'a Quota, u64);

impl Drop for Room<'_> {
    fn drop(&mut self) {
        self.0.sending.fetch_sub(self.1, SeqCst);
    }
}

impl Quota {
    pub fn new(client: Arc<Client>, bound: u64) -> Self {
        METRICS.bucket_cache_limit_bytes.get_or_create(&[]).set(level(bound));
        Self { client, bound, count: Default::default(), sending: 0.into() }
    }

    /// How much a replica writes before it counts again, and how much more than needed it evicts.
    fn slack(&self) -> u64 {
        self.bound / 10
    }
}

/// A blob with its links, or a tag.
#[derive(Default)]
struct Unit {
    keys: Vec<String>,
    bytes: u64,
    used: u64,
    is_reachable: bool,
}

/// The keys to delete so that at most `target` bytes are left if there are over `limit`, and what is left.
fn choose(listing: Vec<Listed>, limit: u64, target: u64, now: u64) -> (Vec<String>, u64) {
    let mut units: HashMap<String, Unit> = HashMap::new();
    for Listed { name, size, written } in listing {
        let (kind, rest) = name.split_once('/').unwrap_or_default();
        let unit = match kind {
            "blobs" | "links" => rest.split('.').next().unwrap_or_default(),
            "tags" => &name,
            _ => continue,
        };
        let unit = units.entry(unit.into()).or_default();
        unit.is_reachable |= kind != "blobs" || now.saturating_sub(written) < LINK_TIME_MILLISECONDS;
        (unit.bytes, unit.used) = (unit.bytes + size, unit.used.max(written));
        unit.keys.push(format!("{CACHE}/{name}"));
    }
    let mut units: Vec<Unit> = units.into_values().collect();
    let mut left: u64 = units.iter().map(|unit| unit.bytes).sum();
    let target = if left > limit { target } else { limit };
    // Tags go last: all of them free next to nothing, and an outage needs them most.
    let is_tag = |unit: &Unit| unit.keys[0].starts_with("cache/tags/");
    let tag_bytes: u64 = units.iter().filter(|unit| is_tag(unit)).map(|unit| unit.bytes).sum();
    units.sort_by_key(|unit| (unit.is_reachable, is_tag(unit) && tag_bytes < limit / 10, unit.used));
    let mut doomed = Vec::new();
    for unit in units {
        if unit.is_reachable && left <= target {
            break;
        }
        left -= unit.bytes;
        doomed.extend(unit.keys);
    }
    (doomed, left)
}

impl Quota {
    /// `None` for what could never fit.
    pub(super) async fn make_room(&self, bytes: u64) -> Result<Option<Room<'_>>> {
        if bytes > self.bound {
            return Ok(None);
        }
        let mut count = self.count.lock().await;
        // What is on its way cannot be evicted, so it alone must fit.
        while (self.bound - self.slack()).saturating_sub(bytes) < self.sending.load(SeqCst) {
            tokio::time::sleep(SENDING_POLL_INTERVAL).await;
        }
        let after = count.written_since + bytes;
        if count.listed.is_none_or(|listed| listed + after > self.bound) || count.written_since > self.slack()
        {
            self.trim(&mut count, bytes).await?;
        }
        count.written_since += bytes;
        self.sending.fetch_add(bytes, SeqCst);
        Ok(Some(Room(self, bytes)))
    }

    /// Counts again if this replica has written since it last did, or in any case if `forced`.
    pub(super) async fn trim_if_due(&self, forced: bool) -> Result<()> {
        let mut count = self.count.lock().await;
        let is_due = count.written_since > 0 && count.due.is_none_or(|due| due <= Instant::now());
        if forced || is_due { self.trim(&mut count, 0).await } else { Ok(()) }
    }

    async fn trim(&self, count: &mut Count, wanted: u64) -> Result<()> {
        let (began, sending) = (Instant::now(), self.sending.load(SeqCst));
        let listing = self.client.list(CACHE).await?;
        let due = Instant::now() + (began.elapsed() * LISTING_RARITY).min(Duration::from_secs(600));
        let limit = self.bound.saturating_sub(wanted + sending);
        let before: u64 = listing.iter().map(|object| object.size).sum();
        let (doomed, left) = choose(listing, limit, limit.saturating_sub(self.slack()), now());
        if !doomed.is_empty() {
            self.client.delete(doomed).await?;
            METRICS.bucket_evicted_bytes.get_or_create(&[]).inc_by(before - left);
        }
        METRICS.bucket_cache_bytes.get_or_create(&[]).set(level(left));
        *count = Count { listed: Some(left), written_since: sending, due: Some(due) };
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unlinked_blobs_go_first_then_the_least_recently_used_and_tags_last() {
        let hour = 3_600_000;
        let choose = |limit, target| {
            let listing = [
                ("tags/r.test/a/_tags/v1", 5, 0),
                ("blobs/used", 100, 1),
                ("links/used.x", 1, 4),
                ("blobs/idle", 100, 2),
                ("links/idle.x", 1, 2),
                ("blobs/unlinked", 100, 3),
                ("blobs/arriving", 100, 5),
                ("unknown", 999, 0),
            ];
            let listed =
                |(name, size, at): (&str, u64, u64)| Listed { name: name.into(), size, written: at * hour };
            choose(listing.map(listed).into(), limit, target, 5 * hour)
        };
        assert_eq!(choose(407, 0), (vec!["cache/blobs/unlinked".into()], 307));
        assert_eq!(choose(300, 250).0, ["cache/blobs/unlinked", "cache/blobs/idle", "cache/links/idle.x"]);
        assert_eq!(choose(100, 50).1, 5);
    }

    #[tokio::test(start_paused = true)]
    async fn writes_that_are_on_their_way_count_against_the_bound() {
        const BOUND: u64 = 1000;
        let objects = Arc::default();
        let quota = Quota::new(Client::in_memory(&objects, 1).into(), BOUND);
        let (slow_link, onlooker) = (Client::in_memory(&objects, 500), Client::in_memory(&objects, 0));
        let write = async |number| {
            let _room = quota.make_room(300).await.unwrap().unwrap();
            slow_link.write(&format!("{CACHE}/blobs/{number}"), vec![0; 300].into()).await.unwrap();
            onlooker.list(CACHE).await.unwrap().iter().map(|object| object.size).sum::<u64>()
        };
        let totals = futures_util::future::join_all((0..12).map(write)).await;
        assert!(totals.iter().all(|total| (300..=BOUND).contains(total)), "{totals:?}");
    }
}
