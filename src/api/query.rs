//! Query parameters, and the paging that they ask for.

use std::borrow::Cow;
use std::cmp::Ordering;

use http::StatusCode;
use http::request::Parts;

use super::error::ApiError;
use super::route::percent_decode;
use crate::oci::{Code, Digest, Host, NamesQuery};

pub struct Query<'a>(&'a str);

impl<'a> Query<'a> {
    pub fn of(head: &'a Parts) -> Self {
        Self(head.uri.query().unwrap_or_default())
    }

    /// A `+` stays a `+`: no value here has spaces, and media types have pluses. Empty is absent.
    pub fn get(&self, name: &str) -> Option<Cow<'a, str>> {
        let value = self.0.split('&').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))?;
        Some(percent_decode(value)).filter(|value| !value.is_empty())
    }

    pub fn all(&self, name: &str) -> Vec<String> {
        self.0.split('&').filter_map(|pair| Self(pair).get(name)).map(Cow::into_owned).collect()
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.split('&').any(|pair| pair.split('=').next() == Some(name))
    }

    pub fn host(&self, name: &str) -> Result<Option<Host>, ApiError> {
        let parsed = self.get(name).map(|text| text.parse()).transpose();
        parsed.map_err(|invalid| {
            ApiError::new(StatusCode::BAD_REQUEST, Code::NameInvalid, format!("{name}: {invalid}"))
        })
    }

    pub fn digest(&self, name: &str) -> Result<Option<Digest>, ApiError> {
        let parsed = self.get(name).map(|text| text.parse()).transpose();
        parsed.map_err(|invalid| ApiError::new(StatusCode::BAD_REQUEST, Code::DigestInvalid, invalid))
    }

    pub fn paging(&self) -> Result<Paging<'a>, ApiError> {
        let count = self.get("n").map(|text| text.parse()).transpose();
        let count = count.map_err(|_| {
            ApiError::new(StatusCode::BAD_REQUEST, Code::Unsupported, "n must be a number from 0")
        })?;
        Ok(Paging { count, last: self.get("last") })
    }
}

pub struct Paging<'a> {
    count: Option<usize>,
    pub last: Option<Cow<'a, str>>,
}

impl Paging<'_> {
    /// The page and the name after it, which tells [`Self::cut`] that there is a next one.
    pub fn with_one_more(&self) -> NamesQuery {
        NamesQuery {
            last: self.last.as_deref().map(String::from),
            count: self.count.unwrap_or(usize::MAX).saturating_add(1),
        }
    }

    /// The page asked for out of `sorted`, and the query for the next if there is one.
    pub fn cut<'s, T>(
        &self,
        sorted: &'s [T],
        text: fn(&T) -> &str,
        order: fn(&str, &str) -> Ordering,
    ) -> (&'s [T], Option<String>) {
        let start = self
            .last
            .as_ref()
            .map_or(0, |last| sorted.partition_point(|item| order(text(item), last).is_le()));
        let (page, rest) =
            sorted[start..].split_at(self.count.unwrap_or(usize::MAX).min(sorted.len() - start));
        let next = page
            .last()
            .filter(|_| !rest.is_empty())
            .map(|last| format!("n={}&last={}", page.len(), text(last)));
        (page, next)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pages_follow_each_other_and_end() {
        let cut = |query| {
            let (page, next) = Query(query).paging().unwrap().cut(&["a", "b", "c"], |item| item, str::cmp);
            (page.concat(), next.unwrap_or_default())
        };
        assert_eq!(cut("ns=x&n=2"), ("ab".into(), "n=2&last=b".into()));
        assert_eq!(cut("n=2&last=b"), ("c".into(), String::new()));
        assert_eq!(cut("last=aa"), ("bc".into(), String::new()));
        assert_eq!(cut("n=0"), (String::new(), String::new()));
    }
}
