//! How a command ends: its exit code, its one JSON object, and the cleaning up after a signal.

use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tokio::signal::unix::{SignalKind, signal};

static OWES_JSON: AtomicBool = AtomicBool::new(false);

/// The command did what it could, and the user has said that this is no failure. A script must still be able to tell.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Incomplete(pub String);

/// From now on, an error that ends the command before it has printed its JSON is printed as JSON.
pub fn promise_json() {
    OWES_JSON.store(true, Relaxed);
}

pub fn print_json(out: &mut impl Write, value: &impl serde::Serialize) -> io::Result<()> {
    OWES_JSON.store(false, Relaxed);
    writeln!(out, "{}", serde_json::to_string(value)?)
}

pub fn exit_code(result: anyhow::Result<()>) -> ExitCode {
    let Err(error) = result else { return ExitCode::SUCCESS };
    if OWES_JSON.load(Relaxed) {
        let _ =
            print_json(&mut io::stdout(), &serde_json::json!({"images": [], "error": format!("{error:#}")}));
    }
    let (word, code) = if error.is::<Incomplete>() { ("incomplete", 3) } else { ("error", 1) };
    eprintln!("{word}: {error:#}");
    code.into()
}

/// Runs `clean_up` and exits, if the process is told to stop.
pub fn on_interrupt(clean_up: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    // Not SIGHUP, which `nohup` has ignored.
    let [interrupt, terminate] = [SignalKind::interrupt(), SignalKind::terminate()]
        .map(|kind| runtime.block_on(async { signal(kind) }));
    let (mut interrupt, mut terminate) = (interrupt?, terminate?);
    std::thread::spawn(move || {
        let number = runtime.block_on(async {
            tokio::select! { _ = interrupt.recv() => libc::SIGINT, _ = terminate.recv() => libc::SIGTERM }
        });
        clean_up();
        std::process::exit(128 + number)
    });
    Ok(())
}
