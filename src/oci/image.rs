//! Image names as people and container runtimes write them.

use std::fmt;
use std::str::FromStr;

use super::{Digest, Host, Invalid, Reference, RemoteName, Tag};

/// What cosign appends to a digest to name the tags that it keeps beside an image.
const ATTACHMENT_SUFFIXES: [&str; 3] = ["sig", "att", "sbom"];

/// `docker.io/library/alpine:3`, or the same with `@` and a digest.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ImageName {
    pub name: RemoteName,
    pub reference: Reference,
}

impl ImageName {
    pub fn tagged(name: &RemoteName, tag: Tag) -> Self {
        Self { name: name.clone(), reference: Reference::Tag(tag) }
    }

    pub fn by_digest(name: &RemoteName, digest: &Digest) -> Self {
        Self { name: name.clone(), reference: Reference::Digest(digest.clone()) }
    }

    /// In a request, `localhost/app` names no registry, and so means what `app` does.
    pub fn without_localhost(name: RemoteName) -> Result<RemoteName, Invalid> {
        if name.registry.is_localhost_name() {
            Ok(Self::split(name.repository.as_str())?.0)
        } else {
            Ok(name)
        }
    }

    pub fn private(&self) -> Self {
        Self { name: self.name.private(), reference: self.reference.clone() }
    }

    pub fn public(&self) -> Self {
        Self { name: self.name.public(), reference: self.reference.clone() }
    }

    /// Reads what `Display` wrote. Unlike the names that people type, it may be private.
    pub fn from_stored(text: &str) -> Result<Self, Invalid> {
        let (name, tag, digest) = Self::split_reference(text);
        Ok(Self { name: name.parse()?, reference: digest.or(tag).unwrap_or_default().parse()? })
    }

    /// Reads `[registry/]repository[:tag][@digest]`, with Docker's defaults for the name.
    pub fn split(text: &str) -> Result<(RemoteName, Option<Tag>, Option<Digest>), Invalid> {
        let (rest, tag, digest) = Self::split_reference(text);
        let (registry, repository) = match Self::split_registry(rest) {
            Some((registry, repository)) => (registry.parse::<Host>()?.canonical(), repository),
            None => (Host::docker_hub(), rest),
        };
        let mut name = RemoteName::new(registry, repository.parse()?);
        if name.registry.is_docker_hub() && !repository.contains('/') {
            name.repository = format!("library/{repository}").parse()?;
        }
        Ok((name, tag.map(str::parse).transpose()?, digest.map(str::parse).transpose()?))
    }

    /// Splits `name[:tag][@digest]`, and checks none of them.
    pub fn split_reference(text: &str) -> (&str, Option<&str>, Option<&str>) {
        let (rest, digest) = text.split_once('@').map_or((text, None), |(rest, digest)| (rest, Some(digest)));
        let tagged = rest.rsplit_once(':').filter(|(_, tag)| !tag.contains('/'));
        tagged.map_or((rest, None, digest), |(name, tag)| (name, Some(tag), digest))
    }

    /// Splits off a first segment that looks like a host.
    pub fn split_registry(text: &str) -> Option<(&str, &str)> {
        let slash = text.bytes().position(|b| b == b'/')?;
        let (first, rest) = (&text[..slash], &text[slash + 1..]);
        (first.bytes().any(|b| matches!(b, b'.' | b':')) || first == "localhost").then_some((first, rest))
    }

    /// The tags under which cosign may have put signatures and the like for `subject`.
    pub fn attachments_of(name: &RemoteName, subject: &Digest) -> impl Iterator<Item = Self> {
        let tags = ATTACHMENT_SUFFIXES.map(|suffix| format!("{}.{suffix}", subject.dashed()).parse());
        tags.into_iter().flatten().map(|tag| Self::tagged(name, tag))
    }

    /// Whether this is the tag that stands in for the referrers API.
    pub fn is_referrers_tag(&self) -> bool {
        self.attached_to()
            .is_some_and(|subject| self.reference == Reference::Tag(Tag::for_referrers_of(&subject)))
    }

    /// The manifest that this tag is named after, if it is such a tag or stands in for the referrers API.
    pub fn attached_to(&self) -> Option<Digest> {
        let Reference::Tag(tag) = &self.reference else { return None };
        tag.attached_to()
    }
}

impl Tag {
    /// See [`ImageName::attached_to`].
    pub fn attached_to(&self) -> Option<Digest> {
        let suffixed = self.as_str().split_once('.').filter(|(_, it)| ATTACHMENT_SUFFIXES.contains(it));
        Digest::from_dashed(suffixed.map_or(self.as_str(), |(digest, _)| digest))
    }
}

impl FromStr for ImageName {
    type Err = Invalid;

    /// As in a runtime, a digest overrules a tag, and the default tag is `latest`.
    fn from_str(text: &str) -> Result<Self, Invalid> {
        Ok(match Self::split(text)? {
            (name, _, Some(digest)) => Self::by_digest(&name, &digest),
            (name, Some(tag), None) => Self::tagged(&name, tag),
            (name, None, None) => Self::tagged(&name, "latest".parse()?),
        })
    }
}

impl fmt::Display for ImageName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.reference {
            Reference::Tag(tag) => write!(f, "{}:{tag}", self.name),
            Reference::Digest(digest) => write!(f, "{}@{digest}", self.name),
        }
    }
}

super::serde_as_text!(ImageName);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_completed_as_a_runtime_completes_them() {
        let digest = format!("sha256:{}", "a".repeat(64));
        for (typed, full) in [
            ("alpine", "docker.io/library/alpine:latest"),
            ("index.docker.io/alpine:3", "docker.io/library/alpine:3"),
            ("rancher/pause:3.6", "docker.io/rancher/pause:3.6"),
            ("registry:5000", "docker.io/library/registry:5000"),
            ("Registry:5000/app", "registry:5000/app:latest"),
            ("[::1]:5000/a/b:V1", "[::1]:5000/a/b:V1"),
            (&format!("quay.io/app:1@{digest}"), &format!("quay.io/app@{digest}")),
        ] {
            assert_eq!(typed.parse::<ImageName>().unwrap().to_string(), full);
        }
        for text in ["", "Alpine", "a:", "a@b", "a b", "https://quay.io/app", "quay.io/"] {
            assert!(text.parse::<ImageName>().is_err(), "{text}");
        }
    }
}
