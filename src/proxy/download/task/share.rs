//! Spares a download where another repository has brought, or is bringing, the same bytes.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;

use super::DownloadTask;
use crate::proxy::download::Download;
use crate::proxy::download::progress::{Attempt, Backing, End, Progress};
use crate::routing::Route;
use crate::tiers::{Source, unless_outage};
use crate::upstream::{Cause, EndpointClient, Failures, Need, Subject, UpstreamChain};

/// How long to wait for another repository's download to say where its bytes come from.
const LEADER_WAIT: Duration = Duration::from_secs(2);

impl DownloadTask {
    /// `None` if the blob must be downloaded.
    pub(super) async fn share(&self, earlier: Vec<Arc<Download>>) -> Result<Option<End>, Failures> {
        let digest = self.spec().digest.clone();
        if let Ok(Some(blob)) = self.downloads.store.run(move |store| store.blobs.find(&digest)).await {
            let mut source = None;
            if !blob.is_linked_to(&self.spec().name) {
                let confirmed = self.confirm(|supplier| blob.came_from(supplier), Some(blob.size)).await?;
                let Some(confirmed) = confirmed else { return Ok(None) };
                self.link(&confirmed).await;
                source = Some(confirmed);
            }
            let size = blob.size;
            self.publish(
                Attempt {
                    backing: Backing::Stored(blob),
                    size: Some(size),
                    source,
                    headers_at: None,
                    pieces: None,
                },
                size,
            );
            return Ok(Some(End::Verified));
        }
        let ours: Vec<String> = self.spec().chain.routes.iter().map(Route::supplier).collect();
        match earlier
            .iter()
            .find(|other| other.spec.chain.routes.iter().any(|route| ours.contains(&route.supplier())))
        {
            Some(leader) => self.follow(leader).await,
            None => Ok(None),
        }
    }

    /// Asks whether our repository has the blob too. Only an endpoint that supplied the bytes is
    /// believed: any other could claim a digest just to get at them.
    async fn confirm(
        &self,
        supplied: impl Fn(&str) -> bool,
        size: Option<u64>,
    ) -> Result<Option<Source>, Failures> {
        let all = &self.spec().chain;
        let chain = UpstreamChain {
            routes: all.routes.iter().filter(|route| supplied(&route.supplier())).cloned().collect(),
            requester: all.requester.clone(),
        };
        let ask = |client: EndpointClient| async move { client.blob_size(&self.spec().digest).await };
        let subject = Subject::blob_size(&self.spec().digest);
        let asking = self.downloads.upstreams.first_success(&chain, Need::Miss, &subject, ask);
        match unless_outage(asking, !self.downloads.tiers.is_empty()).await {
            Ok(Some((confirmed, route))) => {
                Ok((confirmed.is_some() && confirmed == size).then_some(Source::Upstream(route)))
            }
            // A HEAD's quick failure says nothing about a GET.
            Err(failures)
                if chain.routes.len() == all.routes.len()
                    && self.downloads.tiers.is_empty()
                    && (!failures.is_outage() || failures.any(Cause::Silent)) =>
            {
                Err(failures)
            }
            _ => Ok(None),
        }
    }

    async fn link(&self, confirmed_by: &Source) {
        let (digest, provenance) = (self.spec().digest.clone(), self.provenance(None));
        let linked = self.downloads.store.run(move |store| store.blobs.link(&digest, &provenance)).await;
        self.note_committed(linked, Some(confirmed_by));
    }

    /// Passes another download's progress on to our readers. `None` if we must download after all.
    async fn follow(&self, leader: &Arc<Download>) -> Result<Option<End>, Failures> {
        let mut news = leader.progress.subscribe();
        let begun = async {
            news.wait_for(|it| it.attempt.is_some() || it.end.is_some()).await.ok()?.attempt.clone()
        };
        let Ok(Some(attempt)) = timeout(LEADER_WAIT, begun).await else { return Ok(None) };
        let supplier = attempt.source.as_ref().and_then(Source::supplier);
        let Some(confirmed) = self.confirm(|it| supplier.as_deref() == Some(it), attempt.size).await? else {
            return Ok(None);
        };
        let _following = leader.spec.add_reader();
        loop {
            let progress = news.borrow_and_update().clone();
            let end = progress.end.clone();
            if !progress.is_of(Some(&attempt)) || matches!(end, Some(End::Failed(_))) {
                self.download.progress.send_replace(Progress::default());
                return Ok(None);
            }
            self.download.progress.send_replace(progress);
            match end {
                Some(End::Verified) => {
                    leader.retired().await;
                    self.link(&confirmed).await;
                    return Ok(end);
                }
                Some(_) => return Ok(end),
                None => drop(news.changed().await),
            }
        }
    }
}
