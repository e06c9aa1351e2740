//! `pullgate man`: one page for all commands, since most of them share their flags.

use std::io::{self, Write};

use clap::Command;
use roff::{Roff, bold, italic, roman};

use super::help::examples_of;
use super::reference::{Section, sections};
use super::variables::WITHOUT_VARIABLE;

const DESCRIPTION: &str = "pullgate stands between container runtimes and the registries that they pull from. \
    It reads the registries.yaml of k3s and RKE2, rewrites names on the server, downloads each layer once, keeps \
    serving when the upstream does not, and takes pushes. Commands on the store work through the server that is \
    using the data directory, or open it themselves if none is.";

const OTHER_VARIABLES: &[(&str, &str)] = &[
    ("PULLGATE_ENV_FILE", "The file to read instead of /etc/pullgate/env"),
    ("HTTPS_PROXY, HTTP_PROXY, NO_PROXY", "The proxy for upstreams"),
    ("SSL_CERT_FILE, SSL_CERT_DIR", "More CAs to trust, and another directory for the system's"),
];

const FILES: &[(&str, &str)] = &[
    ("/etc/pullgate/registries.yaml", "Mirrors, rewrites and upstream logins; read again when it changes"),
    ("/etc/pullgate/env", "Lines of PULLGATE_NAME=value; read at the start"),
    ("~/.local/share/pullgate", "The default data directory; on macOS, under ~/Library/Application Support"),
];

const SIGNALS: &[(&str, &str)] = &[
    ("SIGHUP", "Read the configuration files and certificates again"),
    ("SIGTERM, SIGINT", "Stop, after requests in progress or --drain-timeout; a second signal stops at once"),
];

const EXIT_STATUS: &[(&str, &str)] = &[
    ("0", "Success"),
    ("1", "Failure, even of one image among several"),
    ("2", "A mistake in the command line"),
];

pub fn run(definition: &Command) -> anyhow::Result<()> {
    let mut page = Roff::new();
    // No date, so that one version always gives the same page.
    page.control("TH", ["PULLGATE", "1", "\"\"", concat!("pullgate ", env!("CARGO_PKG_VERSION"))]);
    // Flags must not be hyphenated, or spread to fill a line.
    page.control("nh", []).control("ad", ["l"]);
    page.control("SH", ["NAME"]);
    page.text([roman(format!("pullgate - {}", definition.get_about().unwrap_or_default()))]);
    page.control("SH", ["SYNOPSIS"]).text([bold("pullgate "), italic("command"), roman(" [flags]")]);
    page.control("br", []).text([bold("pullgate --help"), roman(" | "), bold("--version")]);
    page.control("SH", ["DESCRIPTION"]).text([roman(DESCRIPTION)]);
    page.control("SH", ["COMMANDS"]);
    sections(definition).iter().for_each(|section| describe(section, &mut page));

    page.control("SH", ["ENVIRONMENT"]).text([roman(format!(
        "Every flag but --{} has a variable: PULLGATE_ and its name, as in PULLGATE_CACHE_SIZE=50GiB. The flag \
         wins over the environment, which wins over /etc/pullgate/env.",
        WITHOUT_VARIABLE.join(", --")
    ))]);
    OTHER_VARIABLES.iter().for_each(|(name, meaning)| define(name, meaning, &mut page));
    for (title, terms) in [("FILES", FILES), ("SIGNALS", SIGNALS), ("EXIT STATUS", EXIT_STATUS)] {
        page.control("SH", [title]);
        terms.iter().for_each(|(term, meaning)| define(term, meaning, &mut page));
    }
    page.control("SH", ["EXAMPLES"]);
    for (line, meaning) in definition.get_subcommands().flat_map(|it| examples_of(it.get_name())) {
        define(&format!("pullgate {line}"), meaning, &mut page);
    }
    // Without a preprocessor, troff reads its input as Latin-1.
    Ok(io::stdout().write_all(page.render().replace('…', "...").as_bytes())?)
}

fn describe(section: &Section, page: &mut Roff) {
    page.control("SS", [&*format!("pullgate {}", section.command)]);
    page.text([roman(format!("{}.", section.about))]);
    section.flags.iter().for_each(|flag| define(&flag.usage, &flag.meaning, page));
    if !section.as_above.is_empty() {
        page.control("PP", []).text([roman(format!("As above: {}.", section.as_above.join(", ")))]);
    }
}

fn define(term: &str, meaning: &str, page: &mut Roff) {
    page.control("TP", []).text([bold(term)]).text([roman(meaning)]);
}
