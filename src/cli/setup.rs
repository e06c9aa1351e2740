//! `pullgate setup`: prints the configuration that sends a client's pulls through pullgate. It changes nothing,
//! except with `--apply` and `--undo`.

use std::io::Write;

use anyhow::Result;

use crate::node::setup::{SetupArgs, plan_for};

pub fn run(args: &SetupArgs) -> Result<()> {
    let plan = plan_for(args)?;
    let text = if args.json { serde_json::to_string_pretty(&plan)? + "\n" } else { plan.to_string() };
    std::io::stdout().write_all(text.as_bytes())?;
    for warning in &plan.warnings {
        eprintln!("warning: {warning}");
    }
    Ok(())
}
