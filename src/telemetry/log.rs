//! Structured logs on standard error, as text or JSON.

mod format;
mod output;

use std::sync::OnceLock;

use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

pub use self::format::{Format, Line};
pub use self::output::{flush, write};

static LOGGER: OnceLock<Logger> = OnceLock::new();

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Level {
    Error,
    Warn,
    Info,
    Debug,
}

#[derive(Clone, Debug, clap::Args)]
pub struct LogFlags {
    /// How log lines are written
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    log_format: Format,
    /// The least severe lines to log; requests are info
    #[arg(long, value_name = "LEVEL", default_value = "info", ignore_case = true)]
    log_level: Level,
}

pub fn start(flags: &LogFlags) {
    let level = match flags.log_level {
        Level::Error => LevelFilter::ERROR,
        Level::Warn => LevelFilter::WARN,
        Level::Info => LevelFilter::INFO,
        Level::Debug => LevelFilter::DEBUG,
    };
    let logger = *LOGGER.get_or_init(|| Logger { format: flags.log_format, level });
    if tracing::subscriber::set_global_default(logger).is_ok() {
        output::start(logger.format);
    }
}

/// The start of a line, if that level is logged. It is for the request log, where handing a dozen
/// fields through `tracing` costs more than writing them.
pub fn line(level: tracing::Level) -> Option<Line> {
    LOGGER.get().filter(|logger| level <= logger.level).map(|logger| Line::new(logger.format, level))
}

/// Events only. A general subscriber's formatting costs as much as serving a manifest does.
#[derive(Clone, Copy)]
struct Logger {
    format: Format,
    level: LevelFilter,
}

impl Subscriber for Logger {
    /// Libraries are left out: they log URLs and headers as they are.
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= self.level && metadata.target().starts_with("pullgate")
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(self.level)
    }

    fn event(&self, event: &Event<'_>) {
        let mut line = Line::new(self.format, *event.metadata().level());
        event.record(&mut line);
        write(&line.finish());
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}
