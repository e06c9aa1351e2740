//! The results as a Markdown table, and the machine that they came from.

use std::fs;
use std::process::Command;

use crate::contender::{Contender, Field};
use crate::rounds::Figures;
use crate::usage::proc_field;

/// One line of the table.
#[must_use]
pub struct Row {
    work: String,
    unit: &'static str,
    figures: Figures,
    baseline: Option<Contender>,
    limit: Option<f64>,
}

impl Row {
    pub fn new(work: impl Into<String>, unit: &'static str, figures: Figures) -> Self {
        Self { work: work.into(), unit, figures, baseline: None, limit: None }
    }

    /// Shows each figure as a multiple of `baseline`'s too.
    pub fn against(self, baseline: Contender) -> Self {
        Self { baseline: Some(baseline), ..self }
    }

    /// Sets pullgate's target, if any: a multiple where the row has a baseline, and otherwise a figure.
    pub fn at_most(self, limit: impl Into<Option<f64>>) -> Self {
        Self { limit: limit.into(), ..self }
    }

    fn ratio(&self, contender: Contender) -> Option<f64> {
        Some(self.figures.get(&contender)? / self.figures.get(&self.baseline?)?)
    }

    /// `None` without a target, or without the contenders that it compares.
    fn held(&self) -> Option<bool> {
        let measured = match self.baseline {
            Some(_) => self.ratio(Contender::Pullgate)?,
            None => *self.figures.get(&Contender::Pullgate)?,
        };
        Some(measured <= self.limit?)
    }

    fn figure_cell(&self, contender: Contender) -> String {
        let Some(&figure) = self.figures.get(&contender) else { return String::new() };
        let figure = self.with_unit(three_digits(figure));
        match self.ratio(contender).filter(|_| self.baseline != Some(contender)) {
            Some(ratio) => format!("{figure} ({}×)", three_digits(ratio)),
            None => figure,
        }
    }

    fn with_unit(&self, number: String) -> String {
        format!("{number} {}", self.unit).trim_end().into()
    }

    fn target_cell(&self) -> String {
        match (self.limit, self.baseline) {
            (Some(limit), Some(baseline)) => format!("≤ {limit}× {}", baseline.name()),
            (Some(limit), None) => self.with_unit(format!("≤ {limit}")),
            (None, _) => String::new(),
        }
    }
}

pub fn print(field: &Field, rows: &[Row]) {
    let names: Vec<_> = field.contenders.iter().map(|contender| contender.name()).collect();
    println!("| Work | {} | Target | Met |", names.join(" | "));
    println!("|---|{}---|---|", "--:|".repeat(names.len()));
    for row in rows.iter().filter(|row| !row.figures.is_empty()) {
        let figures: Vec<_> = field.contenders.iter().map(|&contender| row.figure_cell(contender)).collect();
        let held = row.held().map_or("", |held| if held { "yes" } else { "**no**" });
        println!("| {} | {} | {} | {held} |", row.work, figures.join(" | "), row.target_cell());
    }
    let verdicts: Vec<_> = rows.iter().filter_map(Row::held).collect();
    println!("\nTargets held: {} of {}.\n", verdicts.iter().filter(|&&held| held).count(), verdicts.len());
    println!("- Hardware: {}", hardware());
    for &contender in &field.contenders {
        if let Some(command) = field.version_command(contender) {
            println!("- {}: `{}`", contender.name(), first_line_of(command));
        }
    }
}

fn three_digits(value: f64) -> String {
    let decimals = [100.0, 10.0, 1.0].iter().filter(|&&bound| value < bound).count();
    format!("{value:.decimals$}")
}

fn hardware() -> String {
    let processors = fs::read_to_string("/proc/cpuinfo").unwrap();
    let property = |name| {
        let mut fields = processors.lines().filter_map(|line| line.split_once(':'));
        fields.find(|(field, _)| field.trim() == name).map(|(_, value)| value.trim())
    };
    let has = |feature| processors.split_whitespace().any(|word| word == feature);
    let kernel = rustix::system::uname();
    format!(
        "{} cores of {}{}{}, {} SHA-256 instructions, {:.0} GiB of memory, Linux {} with TCP {}",
        std::thread::available_parallelism().unwrap(),
        property("model name").unwrap_or(std::env::consts::ARCH),
        property("cpu MHz").map_or(String::new(), |clock| format!(" at {clock} MHz")),
        if has("hypervisor") { " (virtual)" } else { "" },
        if has("sha_ni") || has("sha2") { "with" } else { "without" },
        proc_field("/proc/meminfo", "MemTotal:").unwrap() as f64 / f64::from(1 << 20),
        kernel.release().to_string_lossy(),
        fs::read_to_string("/proc/sys/net/ipv4/tcp_congestion_control").unwrap_or_default().trim(),
    )
}

fn first_line_of(mut command: Command) -> String {
    let Ok(output) = command.output() else { return "missing".into() };
    let text = [output.stdout, output.stderr].concat();
    String::from_utf8_lossy(&text).lines().next().unwrap_or_default().into()
}
