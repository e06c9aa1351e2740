//! `pullgate verify`

use std::io::Write;

use anyhow::{Result, ensure};

use super::StoreArgs;
use super::console::Console;
use crate::admin::Command;
use crate::app::admin_client::Client;
use crate::config::Size;
use crate::storage::disk::Verification;

pub(super) fn run(args: &StoreArgs) -> Result<()> {
    let report: Verification =
        Console::default().attach(Client::existing(&args.store)?).run(&Command::Verify)?;
    let mut out = std::io::stdout().lock();
    if args.json {
        super::outcome::print_json(&mut out, &report)?;
    } else {
        let outcome = match report.is_read_only {
            true => "left in the cache, since the data directory is read-only",
            false => "removed from the cache, and the next pull fetches it again",
        };
        for digest in &report.removed {
            writeln!(out, "{digest}: damaged; {outcome}")?;
        }
        for content in &report.lost {
            writeln!(out, "{content}: pushed content is damaged or missing; push it again")?;
        }
        for image in &report.broken {
            writeln!(out, "{image}: damaged or missing; import or pin it again")?;
        }
        writeln!(out, "checked {} blobs, {}", report.blobs, Size(report.bytes))?;
    }
    let damaged = report.removed.len() + report.lost.len() + report.broken.len();
    ensure!(damaged == 0, "found damage in {damaged} of them");
    Ok(())
}
