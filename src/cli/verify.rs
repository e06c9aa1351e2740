//! `pullgate verify`

use std::io::Write;

use anyhow::{Result, ensure};

use crate::admin::Command;
use crate::config::{Size, StoreFlags};
use crate::store::Verification;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    store: StoreFlags,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let report: Verification = Command::Verify.run(&args.store.data_dir()?)?;
    let mut out = std::io::stdout().lock();
    if args.json {
        writeln!(out, "{}", serde_json::to_string(&report)?)?;
    } else {
        for digest in &report.removed {
            writeln!(out, "{digest}: damaged; removed from the cache, and the next pull fetches it again")?;
        }
        for content in &report.lost {
            writeln!(out, "{content}: pushed content is damaged or missing; push it again")?;
        }
        writeln!(out, "checked {} blobs, {}", report.blobs, Size(report.bytes))?;
    }
    let damaged = report.removed.len() + report.lost.len();
    ensure!(damaged == 0, "found damage in {damaged} of them");
    Ok(())
}
