//! `pullgate serve`

use crate::config::{ServeFlags, Settings};
use crate::telemetry::log::{self, LogFlags};

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    #[command(flatten)]
    flags: ServeFlags,
    #[command(flatten)]
    log: LogFlags,
}

pub fn run(args: Args, warnings: Vec<String>) -> anyhow::Result<()> {
    log::start(&args.log);
    warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    crate::app::run(&Settings::load(args.flags)?)
}
