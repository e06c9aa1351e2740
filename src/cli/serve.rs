//! `pullgate serve`

use crate::config::{ServeFlags, Settings};
use crate::log::{self, LogFlags};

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
    let mut settings = Settings::load(args.flags)?;
    settings.warnings.extend(warnings);
    crate::server::run(&settings)
}
