//! `pullgate warm`, `pin`, `unpin` and `rm`

use std::io::{sink, stdout};

use anyhow::{Result, ensure};

use super::console::Console;
use super::lists::{FetchChoices, ImageFlags, Lists};
use crate::admin::Command;
use crate::app::admin_client::Client;
use crate::config::{FetchFlags, StoreFlags};
use crate::images::{CommandReport, ImageRequest, Lookup, NamedImage};
use crate::oci::ImageName;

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
    /// Remove pushed images instead: REPOSITORY:TAG, REPOSITORY@DIGEST, or a whole REPOSITORY
    #[arg(long, conflicts_with = "everywhere")]
    pushed: bool,
}

#[derive(clap::Args)]
pub struct FetchArgs {
    #[command(flatten)]
    args: Args,
    #[command(flatten)]
    choices: FetchChoices,
    #[command(flatten)]
    fetch: FetchFlags,
}

pub fn warm(args: &FetchArgs) -> Result<()> {
    fetch(args, Lookup::Cacheable, Command::Warm, "warmed")
}

pub fn pin(args: &FetchArgs) -> Result<()> {
    fetch(args, Lookup::Everything, Command::Pin, "pinned")
}

fn fetch(all: &FetchArgs, lookup: Lookup, command: fn(ImageRequest) -> Command, done: &str) -> Result<()> {
    let (lists, console) = (all.args.images.read_some()?, Console::skipping(all.choices.skip_missing));
    let client = console.attach(Client::creating(&all.args.store, Some(&all.fetch))?);
    let mut resolved = lists.resolve(&client, lookup)?;
    let request = ImageRequest { images: resolved.images.clone(), platforms: all.choices.platforms() };
    let report: CommandReport = client.run_from(&command(request), resolved.take_input(), sink())?;
    console.conclude(&report.with_failures(resolved.failures), done, all.args.json, stdout())
}

fn remove_listed(
    args: &Args,
    lists: &Lists,
    client: Client,
    command: fn(Vec<ImageName>) -> Command,
    done: &str,
) -> Result<()> {
    let console = Console::default();
    let client = console.attach(client);
    let resolved = lists.resolve(&client, Lookup::ToRemove)?;
    let report: CommandReport =
        client.run(&command(resolved.images.iter().map(NamedImage::exact).collect()))?;
    console.conclude(&report.with_failures(resolved.failures), done, args.json, stdout())
}

pub fn unpin(args: &Args) -> Result<()> {
    let lists = args.images.read_some()?;
    remove_listed(
        args,
        &lists,
        Client::existing(&args.store)?,
        |images| Command::Unpin { images },
        "unpinned",
    )
}

fn remove_pushed(args: &Args) -> Result<()> {
    let ((mut images, lists), console) = (args.images.read_pushed()?, Console::default());
    let client = console.attach(Client::existing(&args.store)?);
    let resolved = lists.resolve(&client, Lookup::ToRemove)?;
    for image in &resolved.images {
        images.push(image.to_string().parse()?);
    }
    let report: CommandReport = client.run(&Command::RemovePushed { images })?;
    console.conclude_freeing(&report.with_failures(resolved.failures), false, args.json)
}

pub fn remove(RemoveArgs { args, everywhere, pushed }: &RemoveArgs) -> Result<()> {
    if *pushed {
        return remove_pushed(args);
    }
    let lists = args.images.read_some()?;
    let client = Client::existing(&args.store)?;
    ensure!(
        !everywhere || client.has_server() || args.store.bucket.bucket.is_some(),
        "--everywhere needs a running server, which knows the peers; nothing was removed"
    );
    let command = match everywhere {
        true => |images| Command::RemoveEverywhere { images },
        false => |images| Command::Remove { images },
    };
    remove_listed(args, &lists, client, command, "removed")
}
