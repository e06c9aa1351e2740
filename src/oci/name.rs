//! Repository names, tags and references.

use std::cmp::Ordering;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use super::{Digest, Host, ImageName, Invalid};

/// What Docker and the reference registry allow, and what fits one file name.
const MAX_NAME_LENGTH: usize = 255;
const MAX_TAG_LENGTH: usize = 128;

/// A repository within a registry, such as `library/alpine`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Repository(Arc<str>);

impl Repository {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for Repository {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let why = if text.len() > MAX_NAME_LENGTH {
            "longer than 255 characters"
        } else if !is_path(text) {
            "each part must be lower-case letters and digits, joined by '.', '_', '__' or dashes"
        } else {
            return Ok(Self(text.into()));
        };
        Err(Invalid::new("repository name", text, why))
    }
}

/// `[a-z0-9]+((/|\.|_|__|-+)[a-z0-9]+)*`
fn is_path(text: &str) -> bool {
    let is_word = |b: u8| b.is_ascii_lowercase() || b.is_ascii_digit();
    let (mut earlier, mut last) = (b'/', b'/');
    for b in text.bytes() {
        let may_follow = match b {
            b'/' | b'.' => is_word(last),
            b'-' => is_word(last) || last == b'-',
            b'_' => is_word(last) || (last == b'_' && is_word(earlier)),
            _ => is_word(b),
        };
        if !may_follow {
            return false;
        }
        (earlier, last) = (last, b);
    }
    is_word(last)
}

/// A name as it stands in a request's path: a repository, perhaps behind a registry's host.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Name {
    Plain(Repository),
    Hosted {
        host: Host,
        rest: Repository,
        /// The name as one repository, unless the host has a port or capitals.
        whole: Option<Repository>,
    },
}

impl Name {
    /// The name taken as a repository of this registry.
    pub fn whole(&self) -> Option<&Repository> {
        match self {
            Self::Plain(repository) => Some(repository),
            Self::Hosted { whole, .. } => whole.as_ref(),
        }
    }
}

impl FromStr for Name {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let whole = text.parse::<Repository>();
        let hosted = ImageName::split_registry(text)
            .filter(|_| text.len() <= MAX_NAME_LENGTH)
            .and_then(|(host, rest)| Some((host.parse().ok()?, rest.parse().ok()?)));
        match hosted {
            Some((host, rest)) => Ok(Self::Hosted { host, rest, whole: whole.ok() }),
            None => whole.map(Self::Plain),
        }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Plain(repository) => repository.fmt(f),
            Self::Hosted { host, rest, .. } => write!(f, "{host}/{rest}"),
        }
    }
}

/// A repository of another registry, before any rewrite: `docker.io/library/alpine`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RemoteName {
    pub registry: Host,
    pub repository: Repository,
    /// What is fetched with a client's login is stored under this second name, `docker.io~private/team/app`.
    /// No request can spell it, and a release without private images cannot parse it.
    pub is_private: bool,
}

const PRIVATE_SUFFIX: &str = "~private";

impl RemoteName {
    pub fn new(registry: Host, repository: Repository) -> Self {
        Self { registry, repository, is_private: false }
    }

    pub fn private(&self) -> Self {
        Self { is_private: true, ..self.clone() }
    }

    /// The name as clients write it.
    pub fn public(&self) -> Self {
        Self { is_private: false, ..self.clone() }
    }

    /// The one spelling under which the policy knows a repository: public, and without the port of HTTPS.
    pub fn in_policy(&self) -> Self {
        let bare =
            self.registry.port().filter(|&port| port == 443).and_then(|_| self.registry.name().parse().ok());
        Self::new(bare.unwrap_or_else(|| self.registry.clone()), self.repository.clone())
    }

    /// Whether `text` is how a private name is written.
    pub fn is_private_spelling(text: &str) -> bool {
        text.split_once('/').is_some_and(|(registry, _)| registry.ends_with(PRIVATE_SUFFIX))
    }

    /// The part before the first slash.
    pub fn first_segment(&self) -> String {
        format!("{}{}", self.registry, if self.is_private { PRIVATE_SUFFIX } else { "" })
    }

    pub fn from_segments(first: &str, repository: Repository) -> Result<Self, Invalid> {
        let private = first.strip_suffix(PRIVATE_SUFFIX);
        Ok(Self { registry: private.unwrap_or(first).parse()?, repository, is_private: private.is_some() })
    }
}

impl FromStr for RemoteName {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let (first, repository) =
            text.split_once('/').ok_or_else(|| Invalid::new("name", text, "expected registry/repository"))?;
        Self::from_segments(first, repository.parse()?)
    }
}

impl fmt::Display for RemoteName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.registry.as_str())?;
        f.write_str(if self.is_private { PRIVATE_SUFFIX } else { "" })?;
        f.write_str("/")?;
        f.write_str(self.repository.as_str())
    }
}

/// Ordered as the specification lists tags: lexically, ignoring case.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Tag(Arc<str>);

impl Tag {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The tag under which registries without the referrers API keep a manifest's referrers.
    pub fn for_referrers_of(subject: &Digest) -> Self {
        Self(format!("{}-{:.64}", subject.algorithm().as_str(), subject.hex()).into())
    }

    /// The listing order, for text that need not be a tag.
    pub fn order(left: &str, right: &str) -> Ordering {
        let lower = |b: u8| b.to_ascii_lowercase();
        left.bytes().map(lower).cmp(right.bytes().map(lower)).then_with(|| left.cmp(right))
    }
}

impl Ord for Tag {
    fn cmp(&self, other: &Self) -> Ordering {
        Self::order(&self.0, &other.0)
    }
}

impl PartialOrd for Tag {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl FromStr for Tag {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let legal = |b: u8| b.is_ascii_alphanumeric() || matches!(b, b'_' | b'.' | b'-');
        let why = if text.contains('+') {
            "a tag cannot hold '+'; Helm writes it as '_'"
        } else if text.is_empty() || text.len() > MAX_TAG_LENGTH {
            "a tag has 1 to 128 characters"
        } else if text.starts_with(['.', '-']) || !text.bytes().all(legal) {
            "a tag holds letters, digits, '_', '.' and '-', and does not start with the last two"
        } else {
            return Ok(Self(text.into()));
        };
        Err(Invalid::new("tag", text, why))
    }
}

/// How a manifest is asked for.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Reference {
    Tag(Tag),
    Digest(Digest),
}

impl Reference {
    pub fn digest(&self) -> Option<&Digest> {
        match self {
            Self::Digest(digest) => Some(digest),
            Self::Tag(_) => None,
        }
    }
}

impl FromStr for Reference {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        if text.contains(':') { text.parse().map(Self::Digest) } else { text.parse().map(Self::Tag) }
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tag(tag) => tag.fmt(f),
            Self::Digest(digest) => digest.fmt(f),
        }
    }
}

impl fmt::Display for Repository {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl fmt::Display for Tag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

super::serde_as_text!(Repository);
super::serde_as_text!(RemoteName);
super::serde_as_text!(Tag);

/// A name for a manifest that the upstream may change.
#[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum MutableRef {
    Tag(Tag),
    /// The list of a manifest's referrers.
    Referrers(Digest),
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::invariants::seeded())]

        #[test]
        fn repositories_follow_the_grammar_of_the_specification(text in "[ab1A._/-]{0,9}") {
            static GRAMMAR: std::sync::LazyLock<regex::Regex> = std::sync::LazyLock::new(|| {
                let component = r"[a-z0-9]+((\.|_|__|-+)[a-z0-9]+)*";
                regex::Regex::new(&format!("^{component}(/{component})*$")).unwrap()
            });
            prop_assert_eq!(text.parse::<Repository>().is_ok(), GRAMMAR.is_match(&text));
        }
    }

    #[test]
    fn a_first_segment_is_a_host_when_it_looks_like_one() {
        for (text, hosted, local) in [
            ("rancher/pause", false, true),
            ("quay.io", false, true),
            ("quay.io/coreos/etcd", true, true),
            ("localhost/app", true, true),
            ("[::1]:5000/app", true, false),
        ] {
            let name: Name = text.parse().unwrap();
            assert_eq!(
                (matches!(name, Name::Hosted { .. }), name.whole().is_some()),
                (hosted, local),
                "{text}"
            );
        }
    }

    #[test]
    fn a_private_name_is_stored_as_text_that_no_request_or_command_can_use() {
        let private = "r.test:5000/team/app".parse::<RemoteName>().unwrap().private();
        let (text, first) = (private.to_string(), private.first_segment());
        assert_eq!(text.parse().as_ref(), Ok(&private));
        assert!(first.parse::<Host>().is_err() && text.parse::<Name>().is_err());
        assert!(text.parse::<ImageName>().is_err());
        assert_eq!(ImageName::from_stored(&format!("{text}:v1")).unwrap().name, private);
    }

    #[test]
    fn names_end_at_255_characters() {
        assert!("a".repeat(255).parse::<Name>().is_ok());
        assert!("a".repeat(256).parse::<Name>().is_err());
        assert!(format!("a.io/{}", "a".repeat(251)).parse::<Name>().is_err());
    }

    #[test]
    fn tags_sort_without_regard_to_case() {
        let mut tags = ["b", "C", "a", "B"].map(|tag| tag.parse::<Tag>().unwrap());
        tags.sort();
        assert_eq!(tags.each_ref().map(Tag::as_str), ["a", "B", "b", "C"]);
    }
}
