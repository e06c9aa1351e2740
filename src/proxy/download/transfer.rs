//! A blob's bytes in order, over as many connections, endpoints and tiers as it takes.

use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, Bytes};
use futures_util::future::Either;
use futures_util::{Stream, stream};
use tokio::time::{Instant, sleep};

use super::connection::{BlobConnection, BlobStream};
use super::request::{BlobFetch, RedirectTarget};
use super::suspicions::Suspicion;
use super::{DownloadSpec, Downloads};
use crate::oci::{Digest, Hasher};
use crate::routing::Route;
use crate::tiers::{Search, Source, Supply, TierSource, When, upstream_or};
use crate::upstream::{Cause, Failure, Failures, Need, Subject, UpstreamChain};

/// Pauses before reconnecting while no new byte arrives. After the last, the download fails.
const PAUSES_IN_MILLIS: [u64; 6] = [0, 100, 400, 1000, 2000, 4000];
/// However the pauses go, this many time-outs without a new byte are the end.
const MAX_IDLE_TIMEOUTS: u32 = 6;
const REAL_PROGRESS_BYTES: u64 = 1 << 20;

pub struct Transfer {
    downloads: Arc<Downloads>,
    spec: Arc<DownloadSpec>,
    chain: UpstreamChain,
    /// The offset of the next byte to hand out.
    position: u64,
    /// Set when only a range is wanted, from a server that must honour it.
    range_end: Option<u64>,
    pub size: Option<u64>,
    connection: Option<BlobConnection>,
    /// Where else to look, before the upstream and when it is out.
    pub search: Option<Box<dyn Search>>,
    /// Where the last connection went.
    pub source: Option<Source>,
    /// Set if that endpoint labelled the bytes gzip: whether they are being decoded.
    decoding: Option<bool>,
    /// Something about the reply suggests that it is not the blob.
    pub looks_wrong: bool,
    /// The bytes come from more than one reply, so wrong ones cannot be pinned on the last.
    pub is_spliced: bool,
    /// A client sets the pace, so this transfer must not keep others from the endpoint.
    pub is_paced_by_client: bool,
    /// It comes from a pullgate that is still downloading it.
    is_relayed: bool,
    redirect_target: RedirectTarget,
    /// Connections given up for being too slow, since one last made real progress.
    slow_connections: usize,
    fruitless_tries: usize,
    last_progress: Instant,
}

impl Transfer {
    pub fn new(
        downloads: Arc<Downloads>,
        spec: Arc<DownloadSpec>,
        mut chain: UpstreamChain,
        position: u64,
    ) -> Self {
        let is_corrupt =
            |route: &Route| downloads.suspicions.about(&spec.digest, route) == Some(Suspicion::Corrupt);
        chain.routes.sort_by_key(is_corrupt);
        Self {
            search: downloads.tiers.search(&spec.name, &spec.digest, spec.described_size),
            downloads,
            spec,
            chain,
            position,
            range_end: None,
            size: None,
            connection: None,
            source: None,
            decoding: None,
            looks_wrong: false,
            is_spliced: position > 0,
            is_paced_by_client: false,
            is_relayed: false,
            redirect_target: RedirectTarget::default(),
            slow_connections: 0,
            fruitless_tries: 0,
            last_progress: Instant::now(),
        }
    }

    /// Another transfer, of one range from the same endpoint.
    pub fn of_range(&self, range: std::ops::Range<u64>) -> Self {
        let chain = UpstreamChain {
            routes: self.route().into_iter().cloned().collect(),
            requester: self.chain.requester.clone(),
        };
        Self {
            range_end: Some(range.end),
            search: None,
            source: self.source.clone(),
            size: self.size,
            redirect_target: self.redirect_target.clone(),
            ..Self::new(self.downloads.clone(), self.spec.clone(), chain, range.start)
        }
    }

    /// Another transfer of the same blob, from any source.
    pub fn another(&self, position: u64) -> Self {
        let chain = self.spec.chain.clone();
        Self { size: self.size, ..Self::new(self.downloads.clone(), self.spec.clone(), chain, position) }
    }

    /// For one range that nothing will verify, so only from an endpoint, and only if its reply raises no doubt.
    pub async fn forward(mut self, end: u64) -> Option<Self> {
        (self.range_end, self.search, self.is_paced_by_client) = (Some(end), None, true);
        self.connect().await.ok()?;
        (self.decoding.is_none() && !self.looks_wrong).then_some(self)
    }

    /// For a blob that has been read to its end without being stored.
    pub fn check(&self, hasher: &Hasher) -> Result<(), String> {
        if hasher.digest() == self.spec.digest {
            return Ok(());
        }
        self.blame_wrong_bytes();
        Err(self.wrong_bytes(&hasher.digest()).to_string())
    }

    /// The endpoint of the last connection, if it went to one.
    pub fn route(&self) -> Option<&Route> {
        self.source.as_ref()?.route()
    }

    /// Whether more connections to the endpoint are likely to help and unlikely to harm.
    pub fn can_split(&self) -> bool {
        let has_spare =
            |route| self.downloads.upstreams.client(route, &self.chain.requester).has_spare_connections();
        self.downloads.options.parallel_ranges
            && self.downloads.bandwidth.is_none()
            && self.decoding.is_none()
            && !self.looks_wrong
            && !self.is_relayed
            && self.route().is_some_and(has_spare)
    }

    /// Hangs up, to go on from `position`.
    pub fn seek(&mut self, position: u64) {
        self.connection = None;
        (self.position, self.last_progress, self.is_spliced) = (position, Instant::now(), true);
    }

    pub async fn connect(&mut self) -> Result<(), Failures> {
        let (request, position, described) = (self.request(), self.position, self.spec.described_size);
        let (subject, send) = (Subject::blob(&self.spec.digest), |client| request.clone().send(client));
        let upstream = self.downloads.upstreams.first_success(&self.chain, Need::Miss, &subject, send);
        let (search, size) = (&mut self.search, self.size.or(described));
        let opened = match open_in_tiers(search, position, size, When::BeforeUpstream).await {
            Some(found) => Either::Right(found),
            None => {
                let from_tiers = open_in_tiers(search, position, size, When::InOutage);
                upstream_or(upstream, from_tiers).await?
            }
        };
        self.is_spliced |= position > 0;
        let ((mut body, decoding), route) = match opened {
            Either::Left(opened) => opened,
            Either::Right((supply, place)) => {
                (self.size, self.looks_wrong, self.decoding) = (size.or(supply.size), false, None);
                self.source = Some(Source::Tier(place.clone()));
                self.connection = Some(BlobConnection::new(BlobStream::Tier(supply, place), position));
                return Ok(());
            }
        };
        self.size = self.size.or(body.size).or(described);
        self.looks_wrong = body.is_web_page
            || described.is_some_and(|size| Some(size) != self.size)
            || (decoding.is_some() && described.is_none());
        self.is_relayed = body.is_being_fetched;
        // When every endpoint has been too slow, it is the link, and slow is better than never.
        body.timer.needs_speed = self.slow_connections < self.chain.routes.len();
        let start = body.start;
        self.connection = Some(BlobConnection::new(BlobStream::Upstream(Box::new(body)), start));
        (self.source, self.decoding) = (Some(Source::Upstream(route)), decoding);
        Ok(())
    }

    fn request(&self) -> BlobFetch {
        let (downloads, spec) = (self.downloads.clone(), self.spec.clone());
        BlobFetch {
            downloads,
            spec,
            position: self.position,
            range_end: self.range_end,
            size: self.size,
            decoding: self.decoding,
            redirect_target: self.redirect_target.clone(),
        }
    }

    /// The bytes up to `limit`, or to the end.
    pub fn until(&mut self, limit: u64) -> impl Stream<Item = Result<Bytes, Failures>> {
        stream::try_unfold(self, move |download| async move {
            Ok(download.next(limit).await?.map(|chunk| (chunk, download)))
        })
    }

    pub async fn next(&mut self, limit: u64) -> Result<Option<Bytes>, Failures> {
        let end = self.range_end.or(self.size).unwrap_or(u64::MAX);
        while self.position < end.min(limit) {
            let error = match self.connection.is_some() {
                true => match self.read(end.min(limit)).await {
                    Ok(Some(chunk)) => return Ok(Some(chunk)),
                    Ok(None) => return Ok(None),
                    Err(failure) => failure.into(),
                },
                false => match self.connect().await {
                    // The size may have become known.
                    Ok(()) => return Box::pin(self.next(limit)).await,
                    Err(failures) => failures,
                },
            };
            self.prepare_to_resume(error).await?;
        }
        // Reading to the end of the reply frees the connection for reuse.
        if let Some(mut connection) = self.connection.take_if(|_| self.position >= end) {
            let _ = tokio::time::timeout(Duration::from_millis(20), connection.chunk()).await;
        }
        Ok(None)
    }

    async fn read(&mut self, end: u64) -> Result<Option<Bytes>, Failure> {
        let Some(connection) = &mut self.connection else { return Ok(None) };
        if let (true, BlobStream::Upstream(body)) = (self.is_paced_by_client, &mut connection.body) {
            body.give_up_slot();
        }
        // The limit is for the link to the upstream.
        let bandwidth = self.downloads.bandwidth.as_ref().filter(|_| !connection.is_from_tier());
        loop {
            if connection.pending.is_empty() {
                match connection.chunk().await? {
                    Some(chunk) => connection.pending = chunk,
                    None if self.size.is_none() => return Ok(None),
                    None => return Err(connection.broken("the download ended early")),
                }
            }
            // A server that ignored our range sends again what we have.
            let is_repeat = connection.offset < self.position;
            let wanted = if is_repeat { self.position } else { end } - connection.offset;
            let mut length = connection.pending.len().min(usize::try_from(wanted).unwrap_or(usize::MAX));
            if let Some(bandwidth) = bandwidth {
                length = length.min(bandwidth.step());
                bandwidth.spend(length, &self.spec.demand).await;
            }
            connection.offset += length as u64;
            if is_repeat || length == 0 {
                connection.pending.advance(length);
                continue;
            }
            (self.position, self.fruitless_tries, self.last_progress) =
                (connection.offset, 0, Instant::now());
            return Ok(Some(connection.pending.split_to(length)));
        }
    }

    /// Waits until the next try is due, or gives up with `error`.
    async fn prepare_to_resume(&mut self, error: Failures) -> Result<(), Failures> {
        if self.connection.take_if(|connection| connection.is_from_tier()).is_some() {
            tracing::info!(digest = %self.spec.digest, offset = self.position, error = %error, "resuming a download");
            self.last_progress = Instant::now();
            return Ok(());
        }
        let time_limit = self.downloads.upstreams.timeout * MAX_IDLE_TIMEOUTS;
        let connection = self.connection.take();
        let was_connected = connection.is_some();
        if let Some(BlobConnection { body: BlobStream::Upstream(body), offset, .. }) = connection {
            let earlier = if offset - body.start < REAL_PROGRESS_BYTES { self.slow_connections } else { 0 };
            self.slow_connections = earlier + usize::from(body.timer.is_too_slow());
        }
        // A range has the main transfer to fall back on.
        let is_hopeless =
            !error.is_outage() || error.any(Cause::Loop) || (self.range_end.is_some() && !was_connected);
        let pause = PAUSES_IN_MILLIS.get(self.fruitless_tries).map(|&millis| Duration::from_millis(millis));
        let pause = pause.map(|pause| {
            pause.max(error.retry_after().filter(|_| self.chain.routes.len() == 1).unwrap_or_default())
        });
        let Some(pause) =
            pause.filter(|&pause| !is_hopeless && self.last_progress.elapsed() + pause < time_limit)
        else {
            // The error may have been that the bytes are not gzip at all.
            if self.decoding == Some(true) {
                self.blame_wrong_bytes();
            }
            return Err(error);
        };
        tracing::info!(digest = %self.spec.digest, offset = self.position, error = %error, "resuming a download");
        if self.fruitless_tries > 0 || self.position == 0 || self.slow_connections > 0 {
            // This endpoint brought little or nothing, so the others go first.
            let last = self.source.as_ref().and_then(Source::route);
            self.chain.routes.sort_by_key(|route| Some(route) == last);
        }
        self.fruitless_tries += 1;
        sleep(pause).await;
        Ok(())
    }

    /// Describes bytes that hashed to `found`.
    pub fn wrong_bytes(&self, found: &Digest) -> Failure {
        let digest = &self.spec.digest;
        let source = self.source.as_ref().map(|source| match source {
            Source::Upstream(route) => format!("{}/{}/blobs/", route.endpoint, route.repository),
            Source::Tier(place) => format!("{} for ", place.label),
        });
        let result = format!("wrong bytes: their digest is {found}");
        Failure::new(Cause::Nonsense, format!("{}{digest}", source.unwrap_or_default()), result)
    }

    /// Notes that the bytes had the wrong digest. True if the same endpoint may yet give the right ones.
    pub fn blame_wrong_bytes(&self) -> bool {
        let Some(route) = self.route() else { return true };
        let (suspicions, digest) = (&self.downloads.suspicions, &self.spec.digest);
        let suspicion = match (self.decoding, suspicions.about(digest, route)) {
            (Some(decoded), None | Some(Suspicion::Corrupt)) => Suspicion::Decode(!decoded),
            _ if self.is_spliced => return true,
            _ => Suspicion::Corrupt,
        };
        suspicions.note(digest, route, suspicion);
        suspicion != Suspicion::Corrupt
    }
}

/// Opens the next tier's copy that has the expected size.
async fn open_in_tiers(
    search: &mut Option<Box<dyn Search>>,
    offset: u64,
    size: Option<u64>,
    when: When,
) -> Option<(Supply, TierSource)> {
    let search = search.as_mut()?;
    loop {
        let (supply, place) = search.open(offset, when).await?;
        if supply.size.zip(size).is_none_or(|(offered, known)| offered == known) {
            return Some((supply, place));
        }
    }
}
