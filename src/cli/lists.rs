//! The images that a command is given, and the files that it reads.

use std::fs::File;
use std::io::{Read, stdin};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::config::{decode_text, duration};
use crate::images::{
    ImageList, Lookup, NamedImage, Platforms, PushedName, Queried, Resolved, Selection, parse_list,
};
use crate::oci::Invalid;

/// For a chart with many custom resource definitions, or the inventory of a million blobs.
const MAX_TEXT_BYTES: u64 = 32 << 20;

/// Reads a file, or standard input for `-`.
pub fn read_input<T>(path: &Path, parse: impl FnOnce(&str) -> Result<T>) -> Result<T> {
    let is_piped = path == Path::new("-");
    let read = || {
        let source: Box<dyn Read> = if is_piped { Box::new(stdin()) } else { Box::new(File::open(path)?) };
        let mut bytes = Vec::new();
        source.take(MAX_TEXT_BYTES + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 <= MAX_TEXT_BYTES, "it is larger than the limit of 32 MiB");
        parse(&decode_text(&bytes)?)
    };
    read().with_context(|| if is_piped { "standard input".into() } else { path.display().to_string() })
}

/// They are read before the store is opened, since they may be piped from a command that has it open.
pub struct Lists(pub Vec<ImageList>);

impl Lists {
    pub fn read(paths: &[PathBuf]) -> Result<Self> {
        let read = |path: &PathBuf| {
            let list = read_input(path, |text| parse_list(text, path.parent().unwrap_or(Path::new(""))))?;
            list.warnings.iter().for_each(|warning| eprintln!("warning: {}: {warning}", path.display()));
            if list.is_empty() {
                eprintln!("warning: the list {} names no image", path.display());
            }
            Ok(list)
        };
        paths.iter().map(read).collect::<Result<_>>().map(Self)
    }

    pub fn resolve(&self, store: &dyn Queried, lookup: Lookup) -> Result<Resolved> {
        Resolved::of(&self.0.iter().collect::<Vec<_>>(), store, lookup)
    }
}

/// An image with its text, in which a missing tag is not yet `latest`.
#[derive(Clone)]
struct Argument(NamedImage, String);

impl FromStr for Argument {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        Ok(Self(text.parse()?, text.into()))
    }
}

#[derive(clap::Args)]
pub struct ImageFlags {
    /// Images, such as alpine:3 or quay.io/team/app@sha256:…
    #[arg(value_name = "REF")]
    images: Vec<Argument>,
    /// A list of images, an ImageSet, a lock file or other YAML, or - for standard input; repeats
    #[arg(long, short, value_name = "FILE")]
    file: Vec<PathBuf>,
}

impl ImageFlags {
    fn is_empty(&self) -> bool {
        self.images.is_empty() && self.file.is_empty()
    }

    fn read(&self) -> Result<Lists> {
        let mut lists = Lists::read(&self.file)?;
        lists.0.insert(0, ImageList::of(self.images.iter().map(|it| it.0.clone())));
        Ok(lists)
    }

    pub fn read_some(&self) -> Result<Lists> {
        ensure!(!self.is_empty(), "name some images, or a list of them with -f");
        self.read()
    }

    /// For pushed images. Only an argument can name a whole repository.
    pub fn read_pushed(&self) -> Result<(Vec<PushedName>, Lists)> {
        let mut lists = self.read_some()?;
        lists.0.remove(0);
        let names: Result<_, Invalid> = self.images.iter().map(|it| PushedName::from_str(&it.1)).collect();
        Ok((names?, lists))
    }
}

/// For a command that takes images out of the store.
#[derive(clap::Args)]
pub struct SelectionFlags {
    #[command(flatten)]
    images: ImageFlags,
    /// Every image that `ls` shows, with the platforms that are stored
    #[arg(long, conflicts_with = "pulled_since")]
    all: bool,
    /// Every image that clients pulled within this time, such as 2h, with the platforms that they pulled
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pulled_since: Option<Duration>,
}

impl SelectionFlags {
    pub fn read(&self) -> Result<(Selection, Lists)> {
        let selection = match (self.all, self.pulled_since) {
            (true, _) => Selection::All,
            (false, Some(time)) => Selection::PulledWithin(time),
            (false, None) => Selection::Named,
        };
        let has_some = !matches!(selection, Selection::Named) || !self.images.is_empty();
        ensure!(has_some, "name some images, or pass -f, --all or --pulled-since");
        Ok((selection, self.images.read()?))
    }
}

#[derive(clap::Args)]
pub struct FetchChoices {
    /// Which platforms of an image to take, such as linux/arm64, or all; repeats [default: those of the ImageSet, or else Linux on this processor]
    #[arg(long, value_name = "PLATFORM", value_delimiter = ',')]
    platform: Vec<Platforms>,
    /// Go on without the images that cannot be had, list them, and exit with 3
    #[arg(long)]
    pub skip_missing: bool,
}

impl FetchChoices {
    pub fn platforms(&self) -> Option<Platforms> {
        self.platform.iter().cloned().reduce(Platforms::and)
    }
}
