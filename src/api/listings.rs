//! Replies that come in pages: tags, referrers and the catalog.

use http::HeaderValue;
use http::header::LINK;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::error::ApiError;
use super::query::Query;
use super::route::Resource;
use super::{Api, Context, JSON, Response, document, header_value};
use crate::oci::{Code, Descriptor, Digest, INDEX, Repository, Tag};

impl Api {
    pub(super) async fn tags(&self, context: &mut Context<'_>) -> Result<Response, ApiError> {
        let paging = context.query.paging()?;
        let tags = self.puller.tags(context.call, paging.last.is_some()).await;
        let tags = tags.map_err(|error| context.refusal(error, Code::NameUnknown))?;
        let (page, next) = paging.cut(&tags, Tag::as_str, Tag::order);
        let list = serde_json::json!({"name": context.call.asked.name.to_string(), "tags": page});
        Ok(paged(&list, next.map(|query| context.location(&Resource::Tags, &query))))
    }

    pub(super) async fn catalog(&self, query: &Query<'_>) -> Result<Response, ApiError> {
        let paging = query.paging()?;
        self.puller.catch_up().await;
        let repositories = self.puller.catalog().await;
        let repositories =
            repositories.map_err(|error| ApiError::of_pull(error, Code::NameUnknown, false))?;
        let (page, next) = paging.cut(&repositories, Repository::as_str, str::cmp);
        Ok(paged(
            &serde_json::json!({"repositories": page}),
            next.map(|query| format!("/v2/_catalog?{query}")),
        ))
    }

    pub(super) async fn referrers(
        &self,
        context: &mut Context<'_>,
        subject: &Digest,
    ) -> Result<Response, ApiError> {
        // A 404 sends the client to the tag that stands in for this API.
        let index = self.puller.referrers(context.call, subject).await;
        let mut index = index.map_err(|error| context.refusal(error, Code::ManifestUnknown))?;
        let filter = context.query.get("artifactType");
        index
            .manifests
            .retain(|referrer| filter.is_none() || referrer.artifact_type.as_deref() == filter.as_deref());
        let next = keep_one_page(&mut index.manifests, context.query.digest("last")?).map(|last| {
            let filter = filter
                .iter()
                .map(|kind| format!("&artifactType={}", utf8_percent_encode(kind, NON_ALPHANUMERIC)));
            context.location(
                &Resource::Referrers(subject.clone()),
                &format!("last={last}{}", filter.collect::<String>()),
            )
        });
        let mut response = linked(document(INDEX, index.to_bytes()), next);
        if filter.is_some() {
            response.headers_mut().insert("oci-filters-applied", HeaderValue::from_static("artifactType"));
        }
        Ok(response)
    }
}

fn paged(list: &serde_json::Value, next: Option<String>) -> Response {
    linked(document(JSON, list.to_string()), next)
}

/// Keeps as many of the referrers after `last` as fit a manifest, and names the last if more follow.
fn keep_one_page(referrers: &mut Vec<Descriptor>, last: Option<Digest>) -> Option<Digest> {
    /// Under the 4 MiB that most clients read, with room for the index around them.
    const PAGE_BYTES: usize = (4 << 20) - 1024;
    referrers.retain(|referrer| last.as_ref().is_none_or(|last| referrer.digest > *last));
    referrers.sort_by(|left, right| left.digest.cmp(&right.digest));
    let mut bytes = 0;
    let overflows = |referrer: &Descriptor| {
        bytes += serde_json::to_vec(referrer).map_or(0, |json| json.len() + 1);
        bytes > PAGE_BYTES
    };
    let count = referrers
        .iter()
        .position(overflows)
        .map(|index| index.max(1))
        .filter(|&count| count < referrers.len())?;
    referrers.truncate(count);
    referrers.last().map(|referrer| referrer.digest.clone())
}

fn linked(mut response: Response, next: Option<String>) -> Response {
    response
        .headers_mut()
        .extend(next.map(|next| (LINK, header_value(format_args!("<{next}>; rel=\"next\"")))));
    response
}
