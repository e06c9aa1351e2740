//! Replies that come in pages: tags, referrers and the catalog.

use http::HeaderValue;
use http::header::LINK;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::error::ApiError;
use super::query::Query;
use super::route::Resource;
use super::{Api, Context, JSON, Response, document, header_value};
use crate::oci::{Code, Digest, INDEX, ReferrersQuery, Repository, Tag};
use crate::policy::{Action, Rights};

impl Api {
    pub(super) async fn tags(&self, context: &mut Context<'_>) -> Result<Response, ApiError> {
        let paging = context.query.paging()?;
        let tags = self.reader.tags(context.request, paging.with_one_more()).await;
        let tags = tags.map_err(|error| context.refusal(error, Code::NameUnknown))?;
        let (page, next) = paging.cut(&tags, Tag::as_str, Tag::order);
        let list = serde_json::json!({"name": context.request.requested.name.to_string(), "tags": page});
        Ok(paged(&list, next.map(|query| context.location(&Resource::Tags, &query))))
    }

    pub(super) async fn catalog(
        &self,
        query: &Query<'_>,
        rights: Option<Rights>,
    ) -> Result<Response, ApiError> {
        let paging = query.paging()?;
        self.reader.catch_up().await;
        let (rights, mut names) = (rights.filter(|it| !it.may_pull_all), paging.with_one_more());
        names.count = if rights.is_some() { usize::MAX } else { names.count };
        let repositories = self.reader.hosted.catalog(names).await;
        let mut repositories =
            repositories.map_err(|error| ApiError::of_pull(error.into(), Code::NameUnknown, false))?;
        repositories.retain(|it| {
            rights.as_ref().is_none_or(|rights| rights.require_pushed(Action::Pull, it).is_ok())
        });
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
        let filter = context.query.get("artifactType").map(String::from);
        let query = ReferrersQuery { last: context.query.digest("last")?, artifact_type: filter.clone() };
        // A 404 sends the client to the tag that stands in for this API.
        let index = self.reader.referrers(context.request, subject, &query).await;
        let mut index = index.map_err(|error| context.refusal(error, Code::ManifestUnknown))?;
        let next = query.cut(&mut index.manifests).map(|last| {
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

fn linked(mut response: Response, next: Option<String>) -> Response {
    response
        .headers_mut()
        .extend(next.map(|next| (LINK, header_value(format_args!("<{next}>; rel=\"next\"")))));
    response
}
