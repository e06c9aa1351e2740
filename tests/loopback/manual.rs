//! The README and `docs/`: their examples are ones that pullgate accepts, and their links lead somewhere.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use regex::Regex;
use testkit::{TestCa, assert_mentions};

use crate::command::run;
use crate::site::pullgate;

pub const PROJECT: &str = env!("CARGO_MANIFEST_DIR");

fn pages() -> Vec<(PathBuf, String)> {
    let docs = testkit::disk::files_under(&Path::new(PROJECT).join("docs"));
    let docs = docs.into_iter().filter(|path| path.extension().is_some_and(|it| it == "md"));
    let top = ["CHANGELOG.md", "CONTRIBUTING.md", "SECURITY.md", "README.md"];
    let paths = docs.chain(top.map(|name| Path::new(PROJECT).join(name)));
    paths.map(|path| (path.clone(), fs::read_to_string(path).unwrap())).collect()
}

/// The first group of each match.
pub fn find_all<'a>(pattern: &str, text: &'a str) -> Vec<&'a str> {
    Regex::new(pattern).unwrap().captures_iter(text).map(|found| found.get(1).unwrap().as_str()).collect()
}

fn without_code_blocks(page: &str) -> String {
    page.split("```").step_by(2).collect()
}

#[test]
fn every_registries_yaml_passes_check_and_leads_where_its_comments_say() {
    let (ca, mut files, mut claims) = (TestCa::generate(), 0, 0);
    for (path, page) in pages() {
        let blocks = find_all(r"(?s)```yaml\n(.*?)```", &page).into_iter();
        for yaml in blocks.filter(|yaml| yaml.lines().any(|line| line == "mirrors:" || line == "configs:")) {
            println!("{}:\n{yaml}", path.display());
            let launch = pullgate().registries(yaml);
            fs::copy(ca.cert_file(), launch.path("company-ca.pem")).unwrap();
            run(&launch, &["check", "--strict"]).succeeded();
            files += 1;
            for claim in find_all(r"(?m)^# (\S+ comes from \S+)$", yaml) {
                let (image, url) = claim.split_once(" comes from ").unwrap();
                assert_mentions(&launch.run(&format!("explain {image}")), &[&format!("1. {url}")]);
                claims += 1;
            }
        }
    }
    assert!(files >= 7 && claims >= 5, "only {files} files and {claims} URLs were found");
}

#[test]
fn every_command_shown_exists_and_has_the_flags_shown() {
    // At the start of a line, a code span or a pipeline's stage, and up to the end of that.
    const COMMAND: &str = r"(?m)(?:^\$ |^|`|\| |<\(|\./)pullgate ([a-z]+[^`|#)\n]*)";
    let (launch, mut helps) = (pullgate(), HashMap::new());
    for (path, page) in pages() {
        let (blocks, prose) = (find_all(r"(?s)```sh\n(.*?)```", &page), without_code_blocks(&page));
        let spans = find_all(r"(`[^`]+`)", &prose).into_iter();
        // The first line of a `format` file is no command.
        let is_format = |span: &str| {
            ["`pullgate store ", "`pullgate bucket ", "`pullgate policy record ", "`pullgate bundle "]
                .iter()
                .any(|it| span.starts_with(it))
        };
        let code = spans.filter(|span| !is_format(span)).chain(blocks);
        for line in code.flat_map(|code| find_all(COMMAND, code)) {
            let command = line.split(' ').next().unwrap().to_owned();
            println!("{}: pullgate {line}", path.display());
            let help = helps.entry(command).or_insert_with_key(|it| launch.run(&format!("{it} --help")));
            let known = find_all(r"(?m)^ +(?:-\w, )?(--[\w-]+)", help);
            for flag in find_all(r" (--[\w-]+)", line) {
                assert!(flag == "--help" || known.contains(&flag), "there is no {flag}");
            }
        }
    }
    assert!(helps.len() >= 10, "only {:?} were found", helps.keys());
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let anchor = |heading: &str| {
        heading
            .to_lowercase()
            .replace(' ', "-")
            .replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), "")
    };
    for (path, page) in pages() {
        let prose = without_code_blocks(&page);
        for link in find_all(r"\]\(([^):]+)\)", &prose) {
            let (file, fragment) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            let has_heading = || {
                let text = without_code_blocks(&fs::read_to_string(&target).unwrap());
                find_all(r"(?m)^#+ (.*)", &text).into_iter().any(|heading| anchor(heading) == fragment)
            };
            assert!(target.exists() && (fragment.is_empty() || has_heading()), "{path:?} links to {link}");
        }
    }
}

#[test]
fn the_readme_lists_every_page() {
    let mut pages = pages();
    let (_, readme) = pages.pop().unwrap();
    for (path, _) in pages {
        assert_mentions(&readme, &[&format!("]({}) |", path.strip_prefix(PROJECT).unwrap().display())]);
    }
}
