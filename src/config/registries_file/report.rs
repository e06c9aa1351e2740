//! Collects remarks on the file, and quotes its lines without their secrets.
//!
//! In a file with mistakes a secret can be anywhere. So a line is quoted only as far as the reader
//! has vouched for its words.

use std::collections::{HashMap, HashSet};
use std::fmt::Display;
use std::path::Path;

use super::keys;
use crate::config::yaml::Remark;
use crate::config::{Finding, Location, Severity};

const HIDDEN: &str = "<hidden>";
/// A JSON file may be all one line.
const MAX_QUOTED_BYTES: usize = 200;

#[derive(Default)]
pub struct FileReport {
    remarks: Vec<(Severity, Remark)>,
    words: HashMap<u64, Vec<Word>>,
}

struct Word {
    text: String,
    /// What follows it may be a secret, whatever it looks like.
    is_last: bool,
}

impl FileReport {
    pub fn warn(&mut self, line: u64, message: impl Display) {
        self.remarks.push((Severity::Warning, Remark::new(line, message)));
    }

    pub fn note(&mut self, line: u64, message: impl Display) {
        self.remarks.push((Severity::Note, Remark::new(line, message)));
    }

    /// Records a failure, so that reading can go on to the next mistake.
    pub fn attempt<T>(&mut self, result: Result<T, Remark>) -> Option<T> {
        result.map_err(|error| self.remarks.push((Severity::Error, error))).ok()
    }

    /// Vouches for `text`, unless it could be a URL with a login or a signature.
    pub fn show(&mut self, line: u64, text: &str) {
        if !(text.contains('@') || (text.contains('?') && text.contains('='))) {
            self.add_word(line, text.to_owned(), false);
            self.add_word(line, text.replace('\\', r"\\"), false);
        }
    }

    /// Vouches for a key, but not for its value.
    pub fn show_key(&mut self, line: u64, key: &str) {
        self.add_word(line, key.to_owned(), true);
    }

    fn add_word(&mut self, line: u64, text: String, is_last: bool) {
        self.words.entry(line).or_default().push(Word { text, is_last });
    }

    /// For a file that is not YAML, of which nothing is known but what a key looks like.
    pub fn show_apparent_key(&mut self, line: u64, source: &str) {
        let text = source.lines().nth(line as usize - 1).unwrap_or_default().trim();
        let host = text.strip_suffix(':').filter(|key| key.contains(['.', '*']) && !key.contains(' '));
        let known = text.split(':').next().filter(|key| keys::parent_of(key).is_some());
        host.into_iter().chain(known).for_each(|key| self.show_key(line, key));
    }

    /// In the order of their lines.
    pub fn into_findings(mut self, source: &str, path: &Path) -> Vec<Finding> {
        let lines: Vec<&str> = source.lines().collect();
        self.remarks.sort_by_key(|(_, remark)| remark.line);
        // An anchor's lines are read once for each alias.
        let mut seen = HashSet::new();
        self.remarks.retain(|(_, remark)| seen.insert((remark.line, remark.message.clone())));
        let finding = |(severity, Remark { line, message })| {
            let text = lines.get((line as usize).wrapping_sub(1)).unwrap_or(&"");
            let text = quote(text, self.words.get(&line).map_or(&[], Vec::as_slice));
            Finding { severity, place: Some(Location { file: path.to_owned(), line, text }), message }
        };
        self.remarks.into_iter().map(finding).collect()
    }
}

fn quote(line: &str, words: &[Word]) -> String {
    let is_syntax = |c: char| " \t-:,[]{}\"'".contains(c);
    let mut rest = line;
    while line.len() - rest.len() < MAX_QUOTED_BYTES {
        let is_next = |word: &&Word| {
            let after = rest.strip_prefix(&word.text).filter(|_| !word.text.is_empty());
            after.is_some_and(|after| after.is_empty() || after.starts_with(is_syntax))
        };
        match words.iter().filter(is_next).max_by_key(|word| (word.text.len(), word.is_last)) {
            Some(word) if word.is_last => {
                rest = rest[word.text.len()..].trim_start_matches(['"', '\'']);
                rest = rest.strip_prefix(':').unwrap_or(rest).trim_start();
                break;
            }
            Some(word) => rest = &rest[word.text.len()..],
            None if rest.starts_with(is_syntax) => rest = &rest[1..],
            None => break,
        }
    }
    let shown = &line[..line.len() - rest.len()];
    if rest.is_empty() || rest.starts_with('#') {
        shown.trim_end().into()
    } else {
        format!("{shown}{HIDDEN}")
    }
}
