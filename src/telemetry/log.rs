//! Structured logs on standard error, as text or JSON.

mod format;
mod output;

use std::sync::OnceLock;

use tracing::level_filters::LevelFilter;
use tracing::{Event, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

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
    // Libraries are left out: they log URLs and headers as they are.
    let own_events = Targets::new().with_target("pullgate", level);
    if tracing::subscriber::set_global_default(tracing_subscriber::registry().with(own_events).with(logger))
        .is_ok()
    {
        output::start(logger.format);
    }
}

/// The start of a line, if that level is logged. It is for the request log, where handing a dozen
/// fields through `tracing` costs more than writing them.
pub fn line(level: tracing::Level) -> Option<Line> {
    LOGGER.get().filter(|logger| level <= logger.level).map(|logger| Line::new(logger.format, level))
}

/// Writes events as [`Line`]s, so that they have the same format and escaping as the request log.
#[derive(Clone, Copy)]
struct Logger {
    format: Format,
    level: LevelFilter,
}

impl<S: Subscriber> Layer<S> for Logger {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut line = Line::new(self.format, *event.metadata().level());
        event.record(&mut line);
        write(&line.finish());
    }
}
