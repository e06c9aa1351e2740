//! Turns a path into validated values, once, at the edge.

use uuid::Uuid;

use std::borrow::Cow;

use percent_encoding::percent_decode_str;

use crate::oci::{Digest, Invalid, Name, Reference};

pub fn percent_decode(text: &str) -> Cow<'_, str> {
    // The search is many times faster than the decoder.
    if text.contains('%') { percent_decode_str(text).decode_utf8_lossy() } else { text.into() }
}

#[derive(Debug, PartialEq, Eq)]
pub enum HttpRoute {
    Root,
    /// Liveness and readiness are the same: nothing listens until the store is open.
    Health,
    Authority,
    Metrics,
    Ping,
    Token,
    Catalog,
    Repository(Name, Resource),
}

#[derive(Debug, PartialEq, Eq)]
pub enum Resource {
    Manifest(Reference),
    Blob(Digest),
    Tags,
    Referrers(Digest),
    NewUpload,
    /// `None` for an id that pullgate cannot have given out.
    Upload(Option<Uuid>),
}

#[derive(Debug, PartialEq, Eq)]
pub enum BadRoute {
    Unknown,
    Name(Invalid),
    Digest(Invalid),
    Tag(Invalid),
}

impl HttpRoute {
    pub fn parse(path: &str) -> Result<Self, BadRoute> {
        let path = percent_decode(path);
        match &*path {
            "/" => Ok(Self::Root),
            "/healthz" | "/readyz" => Ok(Self::Health),
            "/metrics" => Ok(Self::Metrics),
            "/v2/token" => Ok(Self::Token),
            "/ca.crt" => Ok(Self::Authority),
            "/v2" | "/v2/" => Ok(Self::Ping),
            "/v2/_catalog" => Ok(Self::Catalog),
            path => Self::parse_repository(path.strip_prefix("/v2/").ok_or(BadRoute::Unknown)?),
        }
    }

    /// From the right, because `blobs` and `manifests` are legal parts of a name.
    fn parse_repository(path: &str) -> Result<Self, BadRoute> {
        let (rest, last) = split_last(path).ok_or(BadRoute::Unknown)?;
        let (mut name, kind) = split_last(rest).ok_or(BadRoute::Unknown)?;
        let digest = || last.parse().map_err(BadRoute::Digest);
        let resource = match (kind, last) {
            ("manifests", _) if last.contains(':') => {
                digest().map(|digest| Resource::Manifest(Reference::Digest(digest)))
            }
            ("manifests", _) => last.parse().map(Resource::Manifest).map_err(BadRoute::Tag),
            ("blobs", "uploads") => Ok(Resource::NewUpload),
            ("blobs", _) => digest().map(Resource::Blob),
            ("tags", "list") => Ok(Resource::Tags),
            ("referrers", _) => digest().map(Resource::Referrers),
            ("uploads", _) => {
                name = name.strip_suffix("/blobs").ok_or(BadRoute::Unknown)?;
                Ok(if last.is_empty() { Resource::NewUpload } else { Resource::Upload(last.parse().ok()) })
            }
            _ => return Err(BadRoute::Unknown),
        };
        Ok(Self::Repository(name.parse().map_err(BadRoute::Name)?, resource?))
    }

    /// The path that parses to this repository route.
    pub fn path(name: &Name, resource: &Resource) -> String {
        match resource {
            Resource::Manifest(reference) => format!("/v2/{name}/manifests/{reference}"),
            Resource::Blob(digest) => format!("/v2/{name}/blobs/{digest}"),
            Resource::Tags => format!("/v2/{name}/tags/list"),
            Resource::Referrers(digest) => format!("/v2/{name}/referrers/{digest}"),
            Resource::NewUpload => format!("/v2/{name}/blobs/uploads/"),
            Resource::Upload(Some(id)) => format!("/v2/{name}/blobs/uploads/{id}"),
            Resource::Upload(None) => format!("/v2/{name}/blobs/uploads/unknown"),
        }
    }
}

/// As `rsplit_once('/')`, which takes several times as long to get past a digest.
pub fn split_last(path: &str) -> Option<(&str, &str)> {
    memchr::memrchr(b'/', path.as_bytes()).map(|slash| (&path[..slash], &path[slash + 1..]))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn resources() -> impl Strategy<Value = Resource> {
        let digest =
            || "sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128}".prop_map(|text| text.parse::<Digest>().unwrap());
        prop_oneof![
            "uploads|list|[a-zA-Z0-9_][a-zA-Z0-9._-]{0,127}"
                .prop_map(|tag| Resource::Manifest(tag.parse().unwrap())),
            digest().prop_map(|digest| Resource::Manifest(Reference::Digest(digest))),
            digest().prop_map(Resource::Blob),
            digest().prop_map(Resource::Referrers),
            any::<u128>().prop_map(|id| Resource::Upload(Some(Uuid::from_u128(id)))),
            any::<bool>().prop_map(|tags| if tags { Resource::Tags } else { Resource::NewUpload }),
        ]
    }

    proptest! {
        #![proptest_config(crate::invariants::seeded())]

        #[test]
        fn every_route_comes_back_from_its_path(
            name in r"(r\.test:5000/)?((blobs|uploads|manifests|tags|v2|a__b|a\.b)/){0,4}(blobs|uploads|manifests|app)",
            resource in resources(),
        ) {
            let name: Name = name.parse().unwrap();
            let path = HttpRoute::path(&name, &resource);
            let expected = Ok(HttpRoute::Repository(name, resource));
            prop_assert_eq!(&HttpRoute::parse(&path.replace(':', "%3A")), &expected);
            prop_assert_eq!(&HttpRoute::parse(&path), &expected);
        }
    }

    #[test]
    fn no_path_climbs() {
        for path in ["/v2/../tags/list", "/v2/a/%2e%2e/tags/list", "/v2/a//b/tags/list", "/v2/a%00/tags/list"]
        {
            assert!(matches!(HttpRoute::parse(path), Err(BadRoute::Name(_))), "{path}");
        }
        assert!(matches!(HttpRoute::parse("/v2/a/manifests/.."), Err(BadRoute::Tag(_))));
    }
}
