//! `pullgate check`: reads the configuration as `serve` would, and says what is wrong with it.

use std::io::{self, Write};
use std::path::Path;

use anyhow::{Result, ensure};
use serde_json::json;

use crate::config::{Finding, ServeFlags, Settings, Severity, Users, read_peer_secrets, read_text};
use crate::policy::{Surroundings, review};
use crate::storage::disk::Inspection;

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// Fail on warnings too
    #[arg(long)]
    strict: bool,
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten, next_help_heading = "As for serve")]
    flags: ServeFlags,
}

pub fn run(args: Args, mut warnings: Vec<String>) -> Result<()> {
    let file = args.flags.routing.registries_file().map(ToOwned::to_owned);
    let mut findings = args.flags.routing.review();
    let policy = args.flags.routing.policy.file().map(ToOwned::to_owned);
    findings.extend(policy.iter().flat_map(|path| review_policy(path, &args.flags)));
    let errors =
        load(args.flags).into_iter().filter_map(|loaded| loaded.map(|more| warnings.extend(more)).err());
    let mut others: Vec<_> = errors.map(|error| Finding::unplaced(Severity::Error, error)).collect();
    others.extend(warnings.iter().map(|warning| Finding::unplaced(Severity::Warning, warning)));
    others.retain(|other| findings.iter().all(|finding| finding.to_string() != other.message));
    findings.extend(others);

    let count = |severity| findings.iter().filter(|finding| finding.severity == severity).count();
    let [errors, warnings, notes] = [Severity::Error, Severity::Warning, Severity::Note].map(count);
    let mut out = io::stdout().lock();
    if args.json {
        let mut report = json!({ "registries": file, "findings": findings });
        policy.inspect(|path| report["policy"] = json!(path));
        super::outcome::print_json(&mut out, &report)?;
    } else {
        findings.iter().try_for_each(|finding| print(&mut out, finding))?;
        let read = file.map_or("no registries.yaml".into(), |file| file.display().to_string());
        let read = policy.map_or(read.clone(), |policy| format!("{read} and {}", policy.display()));
        writeln!(out, "read {read}; errors: {errors}, warnings: {warnings}, differences from k3s: {notes}")?;
    }
    ensure!(errors == 0, "serve would not start with this configuration");
    ensure!(warnings == 0 || !args.strict, "there are warnings, and --strict is set");
    Ok(())
}

fn review_policy(path: &Path, flags: &ServeFlags) -> Vec<Finding> {
    let (routing, security) = (&flags.routing, &flags.security);
    // What cannot be read is reported elsewhere, or is no reason for `serve` not to start.
    let users = security
        .htpasswd
        .as_deref()
        .filter(|_| security.client_ca.is_none())
        .and_then(|it| Users::load(it).ok());
    let registries = routing.load().ok().filter(|_| routing.no_default_endpoint && !flags.dial.offline);
    let store = flags.data_dir().ok().and_then(|directory| Inspection::open(&directory).ok()?);
    let surroundings = Surroundings {
        allow: routing.allow.clone(),
        deny: routing.deny.clone(),
        has_no_logins: !security.requires_login(),
        anonymous_pull: security.anonymous_pull,
        users: users.map(|(users, _)| users.names()),
        registries: registries.and_then(|(registries, _)| registries.mirrored_hosts()),
        stored: store.and_then(|store| store.upstream_names().ok()).unwrap_or_default(),
    };
    match read_text(path) {
        Ok(source) => review(&source, path, &surroundings).1,
        Err(error) => vec![Finding::unplaced(Severity::Error, error)],
    }
}

/// Each thing that `serve` loads before it listens, with the warnings that it would log.
fn load(flags: ServeFlags) -> [Result<Vec<String>>; 8] {
    let (routing, security) = (&flags.routing, &flags.security);
    let exposure =
        |registries| flags.exposure(&registries).into_iter().chain(flags.dropped_login()).map(str::to_owned);
    [
        routing
            .load()
            .map(|(registries, warnings)| warnings.into_iter().chain(exposure(registries)).collect()),
        security.identity().map(|_| Vec::new()),
        security.client_authorities().map(|_| Vec::new()),
        security.htpasswd.as_deref().map_or(Ok(Vec::new()), |path| Ok(Users::load(path)?.1)),
        flags.peers.peer_secret_file.as_deref().map(read_peer_secrets).transpose().map(|_| Vec::new()),
        flags
            .bucket()
            .bucket
            .as_ref()
            .map(crate::storage::s3::check_settings)
            .transpose()
            .map(|_| Vec::new()),
        flags.sync.as_deref().map_or(Ok(Vec::new()), |path| Ok(crate::app::sync::load(path)?.1)),
        Settings::load(flags).map(|_| Vec::new()),
    ]
}

fn print(out: &mut impl Write, Finding { severity, place, message }: &Finding) -> io::Result<()> {
    match place {
        Some(place) => {
            writeln!(out, "{}:{}: {severity}: {message}", place.file.display(), place.line)?;
            writeln!(out, "{:>5} | {}\n", place.line, place.text)
        }
        None => writeln!(out, "{severity}: {message}\n"),
    }
}
