//! An image as an argument or a list names it.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::oci::{Digest, ImageName, Invalid, Platform, Reference, Repository};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Platforms {
    All,
    Only(Vec<Platform>),
}

impl FromStr for Platforms {
    type Err = Invalid;

    /// `all`, or platforms with commas between them.
    fn from_str(text: &str) -> Result<Self, Invalid> {
        match text.trim().eq_ignore_ascii_case("all") {
            true => Ok(Self::All),
            false => text.split(',').map(str::parse).collect::<Result<_, _>>().map(Self::Only),
        }
    }
}

impl Platforms {
    pub fn and(self, other: Self) -> Self {
        let (Self::Only(mut some), Self::Only(more)) = (self, other) else { return Self::All };
        some.extend(more);
        some.sort();
        some.dedup();
        Self::Only(some)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "OnSocket", try_from = "OnSocket")]
pub struct NamedImage {
    /// By its tag, if it has one.
    pub name: ImageName,
    /// What that tag is to stand for, as in `app:1@sha256:…`.
    pub digest: Option<Digest>,
    /// The name as it was typed. If something has been pushed to that, that is what is meant.
    pub typed: Option<Repository>,
    pub options: Options,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Options {
    /// `None` for the command's default.
    pub platforms: Option<Platforms>,
    /// From a lock file: exactly these signatures and referrers, and exactly those platforms.
    pub attachments: Option<Vec<NamedImage>>,
    /// The command's input has it. It is a file or a chart, and no registry does.
    pub is_supplied: bool,
}

/// A server of an earlier release understands the plain form.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum OnSocket {
    Plain(String),
    WithOptions(String, Options),
}

impl From<NamedImage> for OnSocket {
    fn from(image: NamedImage) -> Self {
        let text = image.to_string();
        if image.options == Options::default() {
            Self::Plain(text)
        } else {
            Self::WithOptions(text, image.options)
        }
    }
}

impl TryFrom<OnSocket> for NamedImage {
    type Error = Invalid;

    fn try_from(sent: OnSocket) -> Result<Self, Invalid> {
        match sent {
            OnSocket::Plain(text) => text.parse(),
            OnSocket::WithOptions(text, options) => Ok(Self { options, ..text.parse()? }),
        }
    }
}

impl From<ImageName> for NamedImage {
    fn from(name: ImageName) -> Self {
        Self { name, digest: None, typed: None, options: Options::default() }
    }
}

impl FromStr for NamedImage {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let typed = ImageName::split_reference(text).0.parse().ok();
        Ok(match ImageName::split(text)? {
            (name, Some(tag), digest) => Self { digest, typed, ..ImageName::tagged(&name, tag).into() },
            _ => Self { typed, ..text.parse::<ImageName>()?.into() },
        })
    }
}

impl fmt::Display for NamedImage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.typed {
            Some(typed) => write!(f, "{typed}")?,
            None => write!(f, "{}", self.name.name)?,
        }
        let mark = if self.name.reference.digest().is_some() { '@' } else { ':' };
        write!(f, "{mark}{}", self.name.reference)?;
        self.digest.iter().try_for_each(|digest| write!(f, "@{digest}"))
    }
}

impl NamedImage {
    /// As a runtime takes it: a digest overrules a tag.
    pub fn exact(&self) -> ImageName {
        self.digest
            .as_ref()
            .map_or_else(|| self.name.clone(), |digest| ImageName::by_digest(&self.name.name, digest))
    }

    /// Another image of the same repository.
    pub fn sibling(&self, reference: Reference) -> Self {
        Self { name: ImageName { name: self.name.name.clone(), reference }, digest: None, ..self.clone() }
    }

    /// The same, fixed to `digest`.
    pub fn at(self, digest: &Digest) -> Self {
        Self { digest: self.name.reference.digest().is_none().then(|| digest.clone()), ..self }
    }
}

/// Each image once, with all the platforms that were asked for. A tag can stand for only one digest, so an image that
/// claims another's tag is kept by its digest alone.
pub fn merge(mut images: Vec<NamedImage>, warn: impl Fn(String)) -> Vec<NamedImage> {
    let plain = images.iter().filter(|it| it.digest.is_none()).map(|it| (it.name.clone(), None));
    let mut claims: HashMap<_, _> = plain.collect();
    for image in images.iter_mut().filter(|it| it.digest.is_some()) {
        let claim = claims.entry(image.name.clone()).or_insert_with(|| image.digest.clone());
        if *claim != image.digest {
            if claim.is_some() {
                warn(format!(
                    "{} is listed with two digests, so {} goes without the tag",
                    image.name,
                    image.exact()
                ));
            }
            (image.name, image.digest) = (image.exact(), None);
        }
    }
    let (mut merged, mut places) = (Vec::<NamedImage>::new(), HashMap::new());
    for image in images {
        match places.entry(image.name.clone()) {
            Entry::Vacant(place) => {
                place.insert(merged.len());
                merged.push(image);
            }
            Entry::Occupied(place) if merged[*place.get()].options.platforms != image.options.platforms => {
                let platforms = &mut merged[*place.get()].options.platforms;
                let or_default =
                    |it: Option<Platforms>| it.unwrap_or(Platforms::Only(vec![Platform::local()]));
                *platforms = Some(or_default(platforms.take()).and(or_default(image.options.platforms)));
            }
            Entry::Occupied(_) => {}
        }
    }
    merged
}
