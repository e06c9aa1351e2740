//! `pullgate warm`, `pin`, `unpin` and `rm`

use std::collections::HashSet;
use std::fs::File;
use std::io::{Read, stdin, stdout};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::console::Console;
use crate::admin::Command;
use crate::app::admin_client::Client;
use crate::config::{FetchFlags, StoreFlags, decode_text};
use crate::images::{ImageRequest, Platforms, parse_list};
use crate::oci::{ImageName, Invalid, Platform};

/// For a chart with many custom resource definitions, or the inventory of a million blobs.
const MAX_TEXT_BYTES: u64 = 32 << 20;

/// Reads a file, or standard input for `-`.
pub fn read_input<T>(path: &Path, parse: fn(&str) -> Result<T>) -> Result<T> {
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

#[derive(clap::Args)]
pub struct ImageFlags {
    /// Images, such as alpine:3 or quay.io/team/app@sha256:…
    #[arg(value_name = "REF")]
    images: Vec<ImageName>,
    /// A list of images or Kubernetes YAML, or - for standard input; repeats
    #[arg(long, short, value_name = "FILE")]
    file: Vec<PathBuf>,
}

impl ImageFlags {
    pub fn is_empty(&self) -> bool {
        self.images.is_empty() && self.file.is_empty()
    }

    /// Each once.
    pub fn read(&self) -> Result<Vec<ImageName>> {
        let mut images = self.images.clone();
        for path in &self.file {
            let listed = read_input(path, parse_list)?;
            if listed.is_empty() {
                eprintln!("warning: the list {} names no image", path.display());
            }
            images.extend(listed);
        }
        let mut seen = HashSet::new();
        images.retain(|image| seen.insert(image.clone()));
        Ok(images)
    }

    fn read_some(&self) -> Result<Vec<ImageName>> {
        ensure!(!self.is_empty(), "name some images, or a list of them with -f");
        self.read()
    }
}

#[derive(clap::Args)]
pub struct PlatformFlags {
    /// Which platforms of an image to take, such as linux/arm64, or all; repeats [default: Linux on this processor]
    #[arg(long, value_name = "PLATFORM", value_delimiter = ',', value_parser = platform)]
    platform: Vec<PlatformOrAll>,
}

#[derive(Clone)]
struct PlatformOrAll(Option<Platform>);

fn platform(text: &str) -> Result<PlatformOrAll, Invalid> {
    Some(text).filter(|text| text.trim() != "all").map(str::parse).transpose().map(PlatformOrAll)
}

impl PlatformFlags {
    pub fn platforms(&self) -> Option<Platforms> {
        let named: Option<Vec<_>> = self.platform.iter().map(|it| it.0.clone()).collect();
        (!self.platform.is_empty()).then(|| named.map_or(Platforms::All, Platforms::Only))
    }
}

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    #[command(flatten)]
    images: ImageFlags,
    #[command(flatten)]
    store: StoreFlags,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct RemoveArgs {
    #[command(flatten)]
    args: Args,
    /// Remove them from every peer too
    #[arg(long)]
    everywhere: bool,
}

#[derive(clap::Args)]
pub struct FetchArgs {
    #[command(flatten)]
    args: Args,
    #[command(flatten)]
    platforms: PlatformFlags,
    #[command(flatten)]
    fetch: FetchFlags,
}

fn run(client: Client, command: &Command, done: &str, json: bool) -> Result<()> {
    let console = Console::default();
    console.conclude(&console.attach(client).run(command)?, done, json, stdout())
}

/// Lists are read before the store is opened, since they may be piped from a command that has it open.
pub fn fetch(all: &FetchArgs, command: fn(ImageRequest) -> Command, done: &str) -> Result<()> {
    let request = ImageRequest { images: all.args.images.read_some()?, platforms: all.platforms.platforms() };
    run(Client::creating(&all.args.store, Some(&all.fetch))?, &command(request), done, all.args.json)
}

pub fn unpin(args: &Args) -> Result<()> {
    let images = args.images.read_some()?;
    run(Client::existing(&args.store)?, &Command::Unpin { images }, "unpinned", args.json)
}

pub fn remove(RemoveArgs { args, everywhere }: &RemoveArgs) -> Result<()> {
    let images = args.images.read_some()?;
    let client = Client::existing(&args.store)?;
    ensure!(
        !everywhere || client.has_server() || args.store.bucket.bucket.is_some(),
        "--everywhere needs a running server, which knows the peers; nothing was removed"
    );
    let command = if *everywhere { Command::RemoveEverywhere { images } } else { Command::Remove { images } };
    run(client, &command, "removed", args.json)
}
