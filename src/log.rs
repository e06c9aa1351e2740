//! Structured logs on standard error, as text or JSON.

mod format;
mod output;

use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

pub use self::format::Format;
pub use self::output::flush;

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
    if tracing::subscriber::set_global_default(Logger { format: flags.log_format, level }).is_ok() {
        output::start(flags.log_format);
    }
}

/// Events only. A general subscriber's formatting costs as much as serving a manifest does.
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
        let mut line = format::Line::new(self.format, *event.metadata().level());
        event.record(&mut line);
        output::write(&line.finish());
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}
