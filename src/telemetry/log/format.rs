//! One log line. Whatever a value holds, it stays one value on one line.

use std::cell::RefCell;
use std::fmt::{self, Write};
use std::time::SystemTime;

use tracing::Level;
use tracing::field::{Field, Visit};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
}

pub struct Line {
    format: Format,
    text: String,
}

impl Line {
    pub fn new(format: Format, level: Level) -> Self {
        let mut text = String::with_capacity(512);
        if format == Format::Json {
            text.push_str(r#"{"time":""#);
        }
        push_time(&mut text);
        match format {
            Format::Text => {
                text.push(' ');
                text.push_str(level.as_str());
            }
            Format::Json => text.extend([r#"","level":""#, &level.as_str().to_ascii_lowercase(), "\""]),
        }
        Self { format, text }
    }

    pub fn finish(mut self) -> String {
        self.text.push_str(if self.format == Format::Json { "}\n" } else { "\n" });
        self.text
    }

    /// Inlined, as are its callers, so that a constant name is written without a call.
    #[inline(always)]
    fn key(&mut self, name: &str) {
        match self.format {
            Format::Text if name == "message" => self.text.push(' '),
            Format::Text => {
                self.text.push(' ');
                self.text.push_str(name);
                self.text.push('=');
            }
            Format::Json => self.text.extend([",\"", name, "\":"]),
        }
    }

    #[inline(always)]
    pub fn number_field(&mut self, name: &str, value: u64) {
        self.key(name);
        self.text.push_str(itoa::Buffer::new().format(value));
    }

    #[inline(always)]
    pub fn text_field(&mut self, name: &str, value: &str) {
        self.key(name);
        let is_text = self.format == Format::Text;
        match is_plain(value) {
            true if is_text => self.text.push_str(value),
            true => self.push_quoted(&[value]),
            false => self.push_escaped(value, if is_text && name == "message" { "" } else { "\"" }),
        }
    }

    /// For a value whose type leaves nothing to escape, such as a parsed name. It is `parts`, joined.
    #[inline(always)]
    pub fn word_field<const N: usize>(&mut self, name: &str, parts: [&str; N]) {
        debug_assert!(parts.into_iter().all(is_plain));
        self.key(name);
        if self.format == Format::Json {
            return self.push_quoted(&parts);
        }
        for part in parts {
            self.text.push_str(part);
        }
    }

    #[inline(always)]
    pub fn optional_field(&mut self, name: &str, value: Option<&str>) {
        if let Some(value) = value {
            self.text_field(name, value);
        }
    }

    fn push_quoted(&mut self, parts: &[&str]) {
        self.text.push('"');
        self.text.extend(parts.iter().copied());
        self.text.push('"');
    }

    fn push_escaped(&mut self, value: &str, quote: &str) {
        self.text.push_str(quote);
        for c in value.chars() {
            let _ = match c {
                '"' | '\\' if !quote.is_empty() => write!(self.text, "\\{c}"),
                _ if c.is_control() || matches!(c, '\u{2028}'..='\u{202e}') => {
                    write!(self.text, "\\u{:04x}", u32::from(c))
                }
                _ => self.text.write_char(c),
            };
        }
        self.text.push_str(quote);
    }
}

fn is_plain(value: &str) -> bool {
    let is_bare = |b: u8| b.is_ascii_graphic() & !matches!(b, b'"' | b'\\' | b'=');
    // Without an early exit this runs many bytes at a time.
    !value.is_empty() && value.bytes().fold(true, |all, b| all & is_bare(b))
}

/// RFC 3339, to the millisecond. A busy thread formats it once for many lines.
fn push_time(text: &mut String) {
    thread_local! {
        static LAST: RefCell<(u128, String)> = const { RefCell::new((u128::MAX, String::new())) };
    }
    let since_1970 = crate::util::clock::since_1970();
    LAST.with_borrow_mut(|(millis, formatted)| {
        if std::mem::replace(millis, since_1970.as_millis()) != since_1970.as_millis() {
            *formatted = humantime::format_rfc3339_millis(SystemTime::UNIX_EPOCH + since_1970).to_string();
        }
        text.push_str(formatted);
    });
}

impl Visit for Line {
    fn record_str(&mut self, field: &Field, value: &str) {
        self.text_field(field.name(), value);
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.number_field(field.name(), value);
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.text_field(field.name(), &format!("{value:?}"));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::invariants::seeded())]

        #[test]
        fn no_value_can_forge_a_line_or_a_field(value in "[\0-\u{a0}\u{2028}]{0,20}") {
            let write = |format| {
                let mut line = Line::new(format, Level::INFO);
                line.text_field("path", &value);
                line.finish()
            };
            let json: serde_json::Value = serde_json::from_str(&write(Format::Json)).unwrap();
            prop_assert_eq!(json["path"].as_str(), Some(value.as_str()));
            let text = write(Format::Text);
            let written = text.strip_suffix('\n').unwrap().split_once(" path=").unwrap().1;
            prop_assert!(!written.contains(char::is_control));
            let read = serde_json::from_str::<String>(written).ok();
            prop_assert!(read == Some(value.clone()) || (written == value && !value.contains(' ')));
        }
    }
}
