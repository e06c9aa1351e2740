//! `/` and `/metrics`: what the server is doing.

mod board;
mod fallbacks;
mod images;
mod page;
mod sync;
mod waiting;

use askama::Template;
use http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS};
use http::request::Parts;
use http::{HeaderValue, StatusCode};

pub use self::board::{Board, RecentPull, ShownName};
use self::images::View;
use self::page::{Details, Page};
pub use self::sync::SyncStatus;
use super::error::ApiError;
use super::fallback::Fallback;
use super::gate::{Purpose, public_host, scheme_of};
use super::query::Query;
use super::{Api, Response, document};
use crate::net::Client;
use crate::oci::{Code, RemoteName};
use crate::telemetry::metrics::{METRICS, level};
use crate::util::task::blocking;

impl Api {
    /// Always 200, for probes, unless `?login` asks to be challenged. `refusal` is the browser guard's.
    pub(super) async fn status_page(
        &self,
        head: &Parts,
        client: &Client,
        refusal: Option<ApiError>,
    ) -> Result<Response, ApiError> {
        let query = Query::of(head);
        let (mut notice, mut offers_login, mut details) =
            (refusal.map(|refusal| refusal.to_string()), false, None);
        if notice.is_none() {
            match self.authenticate(head, client, Purpose::Look).await {
                Ok(user) if self.rights_of(user.as_deref()).is_some_and(|it| !it.may_pull_all) => {
                    notice = Some("it names every image, so it is for users who may pull \"*\"".into());
                }
                Ok(_) => details = Some(self.details(head, client, &query).await),
                Err(challenge) if query.has("login") => return Err(challenge),
                Err(refusal) => {
                    (offers_login, notice) =
                        (refusal.status() == StatusCode::UNAUTHORIZED, Some(refusal.to_string()))
                }
            }
        }
        let html = Page { notice, offers_login, details }.render();
        let html =
            html.map_err(|error| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, Code::Unavailable, error))?;
        let mut response = document("text/html; charset=utf-8", html);
        response.headers_mut().extend([
            (CONTENT_SECURITY_POLICY, page::POLICY.clone()),
            (CACHE_CONTROL, HeaderValue::from_static("no-store")),
            (REFERRER_POLICY, HeaderValue::from_static("no-referrer")),
            (X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff")),
        ]);
        Ok(response)
    }

    async fn details(&self, head: &Parts, client: &Client, query: &Query<'_>) -> Details {
        self.reports.flush();
        let view = View::of(query);
        let mut details = Details {
            traffic: self.reports.board.traffic(),
            cached: self.store.space.cached_bytes(),
            cap: self.store.space.cache_size(),
            problems: self.configuration.iter().filter_map(|files| files.problem()).collect(),
            bucket_outage: self.reader.hosted.outage(),
            downloads: self.reader.proxy.blobs.report(),
            pulls: self.reports.board.pulls(),
            fallbacks: self.reports.board.fallbacks.rows(),
            waiting: self.waiting_tags().await,
            sync: self.sync.as_ref().map(|sync| sync.state()),
            endpoints: self.upstreams.report(),
            peers: self.peers.as_ref().map(|peers| peers.members.standings()),
            browser: self.browse(&view).await,
            search: view.search,
            scheme: scheme_of(head, client),
            host: public_host(head)
                .filter(|host| !host.is_unspecified())
                .map_or_else(|| "localhost:5000".to_owned(), |host| host.to_string()),
        };
        let (reader, reports) = (self.reader.clone(), self.reports.clone());
        blocking(move || {
            let may_be_named =
                |name: &RemoteName| !reports.board.is_hidden(name) && !reader.is_known_private(name);
            details.pulls.retain(|pull| pull.remote.as_ref().is_none_or(may_be_named));
            details.waiting.rows.retain(|row| may_be_named(&row.tag.name));
            details.downloads.retain(|download| may_be_named(&download.name));
            details.fallbacks.iter_mut().for_each(|row| row.images.retain(|(name, _)| may_be_named(name)));
            details
        })
        .await
    }

    pub(super) async fn metrics(&self) -> Response {
        self.reports.flush();
        if let Ok((free, size)) = self.store.run(|store| store.space.disk_space()).await {
            METRICS.disk_free_bytes.set(level(free));
            METRICS.disk_size_bytes.set(level(size));
        }
        METRICS.cache_bytes.set(level(self.store.space.cached_bytes()));
        METRICS.cache_limit_bytes.set(level(self.store.space.cache_size()));
        // `increase` misses a series' first event unless the series was there before.
        for (_, cause, _) in Fallback::ALL {
            drop(METRICS.client_fallbacks.get_or_create(&[("cause", cause)]));
        }
        self.measure_policy().await;
        let reports = self.upstreams.report();
        // One scrape at a time, since this family is rebuilt to forget endpoints that are no longer listed.
        static SCRAPING: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
        let _alone = SCRAPING.lock();
        METRICS.endpoint_up.clear();
        for report in reports.iter().filter(|report| report.is_labelled) {
            METRICS
                .endpoint_up
                .get_or_create(&[("endpoint", report.endpoint.to_string())])
                .set((report.is_up != Some(false)).into());
        }
        document("application/openmetrics-text; version=1.0.0; charset=utf-8", METRICS.encode())
    }
}
