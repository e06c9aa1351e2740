//! Progress and warnings on standard error, and the report that ends a command on images.

use std::collections::HashMap;
use std::io::{Write, stdout};
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use parking_lot::Mutex;

use super::outcome::{Incomplete, print_json};
use crate::app::admin_client::Client;
use crate::config::Size;
use crate::images::{CommandReport, Notice};

const BAR: &str = "{msg:40!} {wide_bar} {bytes:>10} of {total_bytes:10} {bytes_per_sec:>12}";
const COUNTER: &str = "{msg:40!} {bytes:>10} {bytes_per_sec:>12}";

/// Bars are drawn only on a terminal.
#[derive(Clone, Default)]
pub struct Console {
    all: MultiProgress,
    bars: Arc<Mutex<HashMap<String, ProgressBar>>>,
    /// `--skip-missing`
    skips_failures: bool,
}

impl Console {
    pub fn skipping(skips_failures: bool) -> Self {
        Self { skips_failures, ..Self::default() }
    }

    pub fn attach(&self, client: Client) -> Client {
        let console = self.clone();
        client.telling(move |notice| console.show(notice))
    }

    /// It goes when it is dropped.
    pub fn bar(&self, label: &str, total: Option<u64>) -> ProgressBar {
        let template = if total.is_some() { BAR } else { COUNTER };
        let style = ProgressStyle::with_template(template).expect("the templates are constants");
        let bar = self.all.add(ProgressBar::new(total.unwrap_or(0)).with_finish(ProgressFinish::AndClear));
        bar.with_style(style).with_message(label.to_owned())
    }

    pub fn say(&self, line: &str) {
        self.all.suspend(|| eprintln!("{line}"));
    }

    pub fn show(&self, notice: Notice) {
        let mut bars = self.bars.lock();
        match notice {
            Notice::Warning(message) => self.say(&format!("warning: {message}")),
            Notice::Status(message) => {
                let spinner =
                    || self.all.add(ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear));
                bars.entry(String::new()).or_insert_with(spinner).set_message(message);
            }
            Notice::Progress { label, done, total } if done >= total => drop(bars.remove(&label)),
            Notice::Progress { label, done, total } => {
                bars.remove("");
                bars.entry(label).or_insert_with_key(|label| self.bar(label, Some(total))).set_position(done);
            }
        }
    }

    /// Concludes a command that removes images, and says what that freed.
    pub fn conclude_freeing(&self, report: &CommandReport, dry_run: bool, json: bool) -> Result<()> {
        let (done, freed) =
            if dry_run { ("would be removed", "would be freed") } else { ("removed", "freed") };
        self.conclude(report, done, json, stdout())?;
        eprintln!("{} {freed}", Size(report.freed.unwrap_or(0)));
        Ok(())
    }

    /// Prints the images that were `done`, and fails if any was not.
    pub fn conclude(
        &self,
        report: &CommandReport,
        done: &str,
        json: bool,
        mut out: impl Write,
    ) -> Result<()> {
        self.bars.lock().clear();
        let (all, failed) = (report.images.len(), report.failures());
        if json {
            print_json(&mut out, report)?;
        }
        let is_skipping = self.skips_failures && report.error.is_none() && failed < all;
        for image in &report.images {
            match (&image.error, &image.digest) {
                (Some(error), _) => {
                    eprintln!("{}: {}: {error}", if is_skipping { "left out" } else { "failed" }, image.name)
                }
                (None, _) if json => {}
                (None, Some(digest)) => writeln!(out, "{}\t{digest}", image.name)?,
                (None, None) => writeln!(out, "{}", image.name)?,
            }
        }
        if let Some(error) = &report.error {
            bail!("{error}");
        }
        ensure!(
            failed == 0 || !is_skipping,
            Incomplete(format!("{failed} of {all} images left out; {} {done}", all - failed))
        );
        ensure!(failed == 0, "{failed} of {all} images failed; {} {done}", all - failed);
        eprintln!("{all} image{} {done}", if all == 1 { "" } else { "s" });
        Ok(())
    }
}
