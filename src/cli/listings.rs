//! `pullgate ls`, `missing` and `inventory`

use std::io::{Write, stdout};

use anyhow::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::StoreArgs;
use super::console::Console;
use crate::admin::Command;
use crate::app::admin_client::Client;
use crate::config::{Size, StoreFlags};
use crate::images::{Inventory, ListedImage, Miss, PushedImage};
use crate::storage::disk::PinReason;

fn print<T: Serialize + DeserializeOwned>(
    args: &StoreArgs,
    command: &Command,
    text: fn(&[T]) -> String,
) -> Result<()> {
    let images: Vec<T> = Console::default().attach(Client::existing(&args.store)?).run(command)?;
    match args.json {
        true => Ok(super::outcome::print_json(&mut stdout(), &serde_json::json!({"images": images}))?),
        false => Ok(stdout().write_all(text(&images).as_bytes())?),
    }
}

#[derive(clap::Args)]
pub struct LsArgs {
    /// List the pushed images instead, with and without tags
    #[arg(long)]
    pushed: bool,
    #[command(flatten)]
    args: StoreArgs,
}

pub(super) fn ls(LsArgs { pushed, args }: &LsArgs) -> Result<()> {
    if *pushed { print(args, &Command::ListPushed, pushed_table) } else { print(args, &Command::List, table) }
}

fn pushed_table(images: &[PushedImage]) -> String {
    let row = |image: &PushedImage| {
        let platforms: Vec<String> = image.platforms.iter().map(ToString::to_string).collect();
        [
            image.name.to_string(),
            image.digest.to_string(),
            platforms.join(","),
            Size(image.size).to_string(),
            image.pushed.clone(),
            image.last_pull.clone().unwrap_or_default(),
        ]
    };
    columns(["IMAGE", "DIGEST", "PLATFORMS", "SIZE", "PUSHED", "LAST PULL"], images.iter().map(row))
}

fn table(images: &[ListedImage]) -> String {
    let row = |image: &ListedImage| {
        let platforms: Vec<String> = image.platforms.iter().map(ToString::to_string).collect();
        [
            image.name.clone(),
            Size(image.size).to_string(),
            platforms.join(","),
            if image.complete { "yes" } else { "no" }.into(),
            format!(
                "{}{}",
                image.pinned.map_or("cached", PinReason::as_str),
                if image.private { ",private" } else { "" }
            ),
            image.last_pull.clone().unwrap_or_default(),
            image.source.clone().unwrap_or_default(),
        ]
    };
    columns(
        ["IMAGE", "SIZE", "PLATFORMS", "COMPLETE", "STATE", "LAST PULL", "SOURCE"],
        images.iter().map(row),
    )
}

pub(super) fn columns<const N: usize>(heading: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = [heading.map(String::from)].into_iter().chain(rows).collect();
    let widths: [usize; N] =
        std::array::from_fn(|at| rows.iter().map(|row| row[at].len()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells = row.iter().map(|cell| if cell.is_empty() { "-" } else { cell });
        let padded: String = cells.zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        format!("{}\n", padded.trim_end())
    };
    rows.iter().map(line).collect()
}

pub(super) fn missing(args: &StoreArgs) -> Result<()> {
    print(args, &Command::Missing, |misses: &[Miss]| {
        misses.iter().map(|miss| miss.name.clone() + "\n").collect()
    })
}

pub(super) fn inventory(store: &StoreFlags) -> Result<()> {
    let inventory: Inventory =
        Console::default().attach(Client::existing(store)?).run(&Command::Inventory)?;
    Ok(stdout().write_all(inventory.to_string().as_bytes())?)
}
