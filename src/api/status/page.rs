//! The status page's template, and the figures as it shows them. Every value is escaped.

use std::net::SocketAddr;
use std::sync::LazyLock;
use std::time::Duration;

use askama::Template;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::HeaderValue;

use super::board::{RecentPull, Tally, Traffic};
use super::fallbacks::FallbackRow;
use super::images::Browser;
use super::sync::SyncState;
use super::waiting::WaitingTags;
use crate::config::Size;
use crate::images::RepositoryName;
use crate::oci::{Algorithm, Digest, Tag};
use crate::proxy::download::DownloadReport;
use crate::upstream::EndpointReport;
use crate::util::clock::seconds_now;

const STYLE: &str = include_str!("../../../templates/status.css");
const SCRIPT: &str = include_str!("../../../templates/status.js");
const CHART_HEIGHT: u64 = 40;

/// Only the page's own style and script may run, should any text ever slip through unescaped.
pub static POLICY: LazyLock<HeaderValue> = LazyLock::new(|| {
    let [style, script] = [STYLE, SCRIPT]
        .map(|text| STANDARD.encode(Digest::of(Algorithm::Sha256, text.as_bytes()).as_bytes()));
    crate::api::header_value(format_args!(
        "default-src 'none'; style-src 'sha256-{style}'; script-src 'sha256-{script}'; img-src data:; \
         connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ))
});

#[derive(Template)]
#[template(path = "status.html")]
pub struct Page {
    /// Why there are no details.
    pub notice: Option<String>,
    pub offers_login: bool,
    pub details: Option<Details>,
}

pub struct Details {
    pub traffic: Traffic,
    pub cached: u64,
    pub cap: u64,
    pub problems: Vec<String>,
    pub bucket_outage: Option<String>,
    pub downloads: Vec<DownloadReport>,
    pub pulls: Vec<RecentPull>,
    pub fallbacks: Vec<FallbackRow>,
    pub waiting: WaitingTags,
    pub sync: Option<SyncState>,
    pub endpoints: Vec<EndpointReport>,
    pub search: String,
    pub browser: Browser,
    /// Each with whether it is up. `None` without `--peer`.
    pub peers: Option<Vec<(SocketAddr, bool)>>,
    pub scheme: &'static str,
    pub host: String,
}

/// One minute of a chart: the height of the whole, and of the part that the cache supplied.
pub struct Bar {
    whole: u64,
    part: u64,
    title: String,
}

/// The address of a list of repositories, or of one repository's tags.
fn link(repository: Option<&RepositoryName>, search: &str, page: usize) -> String {
    let mut query = form_urlencoded::Serializer::new(String::new());
    query.extend_pairs(
        repository.iter().flat_map(|it| [("repository", &*it.name), ("kind", it.kind.as_str())]),
    );
    query.extend_pairs([("q", search)].into_iter().filter(|_| !search.is_empty()));
    query.extend_pairs([("page", page.to_string())].into_iter().filter(|_| page > 1));
    format!("?{}{}", query.finish(), if repository.is_some() { "" } else { "#browser" })
}

fn link_to(repository: &RepositoryName, search: &str) -> String {
    link(Some(repository), search, 1)
}

fn ago(seconds: &u64) -> String {
    format!("{} ago", span(Duration::from_secs(seconds_now().saturating_sub(*seconds))))
}

impl Details {
    fn link_to_page(&self, page: &usize) -> String {
        link(self.browser.opened.as_ref(), &self.search, *page)
    }

    /// What a pod or `docker pull` takes.
    fn name_to_copy(&self, repository: &RepositoryName, tag: &Tag) -> String {
        let host = if self.browser.shows_pushed() { format!("{}/", self.host) } else { String::new() };
        format!("{host}{}:{tag}", repository.name)
    }

    fn hit_rate(&self) -> String {
        percentage(&self.traffic.total)
    }

    fn saved_bars(&self) -> Vec<Bar> {
        let peak = self.traffic.minutes.iter().map(|minute| minute.served).max().unwrap_or(0);
        let bar = |minute: &Tally| Bar {
            whole: height(minute.served, peak),
            part: height(minute.saved, peak),
            title: format!("{} saved of {}", Size(minute.saved), Size(minute.served)),
        };
        self.traffic.minutes.iter().map(bar).collect()
    }

    fn hit_bars(&self) -> Vec<Bar> {
        let bar = |minute: &Tally| Bar {
            whole: height(minute.requests, minute.requests),
            part: height(minute.hits, minute.requests),
            title: format!("{} of {} requests", percentage(minute), minute.requests),
        };
        self.traffic.minutes.iter().map(bar).collect()
    }
}

fn height(value: u64, peak: u64) -> u64 {
    (value * CHART_HEIGHT).div_ceil(peak.max(1))
}

fn percentage(tally: &Tally) -> String {
    (tally.hits * 100).checked_div(tally.requests).map_or_else(|| "–".to_owned(), |rate| format!("{rate}%"))
}

fn size(bytes: impl std::borrow::Borrow<u64>) -> String {
    let text = Size(*bytes.borrow()).to_string();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(0));
    format!("{number}\u{a0}{unit}")
}

fn span(time: impl std::borrow::Borrow<Duration>) -> String {
    match time.borrow().as_secs() {
        seconds @ ..60 => format!("{seconds}\u{a0}s"),
        seconds @ ..3600 => format!("{}\u{a0}min", seconds / 60),
        seconds @ ..172_800 => format!("{}\u{a0}h", seconds / 3600),
        seconds => format!("{}\u{a0}days", seconds / 86400),
    }
}

/// A digest is cut to what people compare.
fn short(reference: impl std::fmt::Display) -> String {
    let text = reference.to_string();
    text.rfind(':')
        .filter(|&colon| colon > 0)
        .map_or(text.clone(), |colon| text.chars().take(colon + 13).collect())
}
