//! Tag lists and referrers, gathered from all their pages.

use std::collections::HashSet;
use std::pin::pin;
use std::sync::Arc;

use http::header::{ACCEPT, LINK};
use http::{HeaderMap, HeaderValue};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use super::endpoint_client::EndpointClient;
use super::failure::{Cause, Failure, Failures};
use super::incidents::{Kind, Subject};
use super::transport::UpstreamRequest;
use super::{CHECK_DEADLINE, Need, UpstreamChain, Upstreams, reply};
use crate::oci::{Descriptor, Digest, INDEX, Index, MAX_MANIFEST_BYTES, Reference, Tag};
use crate::routing::Route;
use crate::util::buffer::Buffer;

/// Room for a few hundred thousand tags.
const MAX_TAG_LIST_BYTES: usize = 16 << 20;
/// A tag takes many times its length once it is parsed.
const MAX_TAGS: usize = 300_000;
const MAX_PAGES: usize = 5000;

/// One endpoint's list.
pub struct Listing<T> {
    pub entries: Vec<T>,
    /// It comes from a pullgate that could not reach its own upstream.
    is_stale: bool,
}

/// What a chain's endpoints list together.
pub struct MergedListing<T> {
    pub entries: Vec<T>,
    /// The last that added to it.
    pub route: Route,
    /// Why later endpoints, which might have had more, added nothing.
    pub failures: Failures,
}

impl Upstreams {
    /// The first endpoint's list. One that is empty or stale may be only what a cache has, so the next adds to it.
    pub async fn list<T, F>(
        self: &Arc<Self>,
        chain: &UpstreamChain,
        need: Need,
        subject: &Subject,
        operation: impl Fn(EndpointClient) -> F,
    ) -> Result<MergedListing<T>, Failures>
    where
        F: Future<Output = Result<Listing<T>, Failure>>,
    {
        let (Listing { entries, mut is_stale }, route) =
            self.first_success(chain, need, subject, &operation).await?;
        let mut rest = chain.after(&route);
        let mut merged = MergedListing { entries, route, failures: Failures::default() };
        while (is_stale || merged.entries.is_empty()) && !rest.routes.is_empty() {
            // There is an answer already, so an endpoint that says nothing is not waited for.
            let next = {
                let mut next = pin!(self.first_success(&rest, Need::Check, subject, &operation));
                match timeout(CHECK_DEADLINE, &mut next).await {
                    Ok(next) => next,
                    Err(_) if self.has_answered_within(&rest, CHECK_DEADLINE) => next.await,
                    Err(_) => Err(rest.unanswered(CHECK_DEADLINE)),
                }
            };
            let (listing, route) = match next {
                Ok(found) => found,
                Err(failures) => return Ok(MergedListing { failures, ..merged }),
            };
            merged.entries.extend(listing.entries);
            (is_stale, merged.route) = (listing.is_stale, route);
            rest = chain.after(&merged.route);
        }
        Ok(merged)
    }
}

impl EndpointClient {
    pub async fn tags(&self) -> Result<Listing<Tag>, Failure> {
        #[derive(Deserialize)]
        struct Page {
            /// `null` when there are none, but never absent.
            #[serde(deserialize_with = "Option::deserialize")]
            tags: Option<Vec<String>>,
        }
        let pages: Listing<Page> = self.pages("tags/list", "application/json", MAX_TAG_LIST_BYTES).await?;
        let names = pages.entries.into_iter().filter_map(|page| page.tags).flatten();
        Ok(Listing {
            entries: names.filter_map(|name| name.parse().ok()).collect(),
            is_stale: pages.is_stale,
        })
    }

    /// Unfiltered. Where the API is missing, they come from the tag that stands in for it.
    pub async fn referrers(&self, subject: &Digest) -> Result<Listing<Descriptor>, Failure> {
        match self.pages::<Index>(&format!("referrers/{subject}"), INDEX, MAX_MANIFEST_BYTES).await {
            Ok(Listing { entries, is_stale }) => Ok(Listing {
                entries: entries.into_iter().flat_map(|page| page.manifests).collect(),
                is_stale,
            }),
            // GHCR redirects to a web page, and others answer 400, 403, 405 or 406.
            Err(Failure {
                cause: Cause::NotFound | Cause::Denied | Cause::Rejected | Cause::Nonsense,
                ..
            }) => {
                let tag = Tag::for_referrers_of(subject);
                let manifest = self.manifest(&Reference::Tag(tag.clone())).await?;
                serde_json::from_slice(&manifest.bytes)
                    .map(|index: Index| Listing { entries: index.manifests, is_stale: false })
                    .map_err(|_| Failure::new(Cause::NotFound, tag, "not an index"))
            }
            Err(failure) => Err(failure),
        }
    }

    async fn pages<P: DeserializeOwned>(
        &self,
        resource: &str,
        accept: &'static str,
        limit: usize,
    ) -> Result<Listing<P>, Failure> {
        let headers = HeaderMap::from_iter([(ACCEPT, HeaderValue::from_static(accept))]);
        let mut response = self.ask(Kind::List, resource, headers.clone()).await?;
        let is_stale = reply::has_cache_status(response.headers(), "detail=stale");
        let (mut pages, mut seen) = (Buffer::new(limit), HashSet::new());
        loop {
            self.read_document(&mut response, &mut pages).await?;
            let nonsense = |why: &str| Failure::at(response.url(), Cause::Nonsense, why);
            let Some(link) = reply::lines(response.headers(), LINK).find_map(next_link) else {
                return Ok(Listing {
                    entries: parse_pages(pages.as_slice(), accept != INDEX).map_err(nonsense)?,
                    is_stale,
                });
            };
            let mut url = response.url().join(link).map_err(|_| nonsense("its Link is not a URL"))?;
            // Behind a proxy a registry may not know its own scheme or host; only the path and query count.
            if !self.is_home(&url) && url.origin() != response.url().origin() {
                url = response.url().join(&url[url::Position::BeforePath..]).unwrap_or(url);
            }
            if let Some(namespace) = response.url().query_pairs().find(|(name, _)| name == "ns")
                && !url.query_pairs().any(|(name, _)| name == "ns")
            {
                url.query_pairs_mut().append_pair("ns", &namespace.1);
            }
            if seen.len() == MAX_PAGES
                || !seen.insert(Digest::of(crate::oci::Algorithm::Sha256, url.as_str().as_bytes()))
            {
                return Err(nonsense("its pages never end"));
            }
            let request = UpstreamRequest { headers: headers.clone(), ..UpstreamRequest::get(url) };
            response = self.within_rate_limit(Kind::List, Box::pin(self.ask_url(request))).await?;
        }
    }
}

/// JSON documents, one after another.
fn parse_pages<P: DeserializeOwned>(bytes: &[u8], is_tags: bool) -> Result<Vec<P>, &'static str> {
    if is_tags && bytes.iter().filter(|&&byte| byte == b',').count() > MAX_TAGS {
        return Err("the list has too many entries");
    }
    let pages = serde_json::Deserializer::from_slice(bytes).into_iter().collect::<Result<Vec<P>, _>>();
    pages.ok().filter(|pages| !pages.is_empty()).ok_or("the reply is not a list")
}

/// The target of `<…>; rel="next"`.
pub fn next_link(line: &str) -> Option<&str> {
    // Old Quay leaves out the angle brackets.
    let bare = line.split_once(';').filter(|_| !line.contains('<'));
    let mut links = line.split('<').skip(1).filter_map(|link| link.split_once('>')).chain(bare);
    let is_next = |parameter: &str| {
        parameter.split_once('=').is_some_and(|(name, value)| {
            name.trim().eq_ignore_ascii_case("rel")
                && value.split(['"', ' ', ',']).any(|it| it.eq_ignore_ascii_case("next"))
        })
    };
    links.find(|(_, parameters)| parameters.split(';').any(is_next)).map(|(target, _)| target.trim())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_next_page_is_found_among_links() {
        for line in [
            "</p?a=1,2>; rel=\"next\"",
            "</x>; rel=prev, </p?a=1,2>;REL=next, </y>",
            "/p?a=1,2; rel=\"next\"",
        ] {
            assert_eq!(next_link(line), Some("/p?a=1,2"), "{line}");
        }
        assert_eq!(next_link("</next>; rel=\"prev\""), None);
    }
}
