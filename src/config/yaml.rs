//! YAML as a tree of text that remembers its lines.
//!
//! Scalars stay as they were typed, so a password such as `0123` or `1e3` is not turned into a
//! number. No error quotes a value, since any value may be a secret.

use std::fmt;

use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, SeqAccess, Visitor};
use serde_saphyr::Spanned;

#[derive(Debug)]
pub struct Node {
    pub line: u64,
    pub value: Value,
}

#[derive(Debug)]
pub enum Value {
    Null,
    Text(String),
    List(Vec<Node>),
    Map(Vec<Entry>),
}

#[derive(Debug)]
pub struct Entry {
    pub key: String,
    pub line: u64,
    pub node: Node,
}

/// Something to say about one line of a file.
#[derive(Debug, PartialEq, Eq)]
pub struct Remark {
    pub line: u64,
    pub message: String,
}

impl Remark {
    pub fn new(line: u64, message: impl fmt::Display) -> Self {
        Self { line, message: format!("{message:#}") }
    }
}

pub fn parse(source: &str) -> Result<Node, Remark> {
    if let Some((cause, line)) = source.lines().zip(1..).find_map(|(text, line)| Some((pasted(text)?, line)))
    {
        return Err(Remark::new(line, cause));
    }
    let options = serde_saphyr::options! {
        with_snippet: false,
        // An alias counts as all that it expands to, so these bound alias bombs too.
        budget: serde_saphyr::budget! { max_nodes: 100_000, max_depth: 32, max_aliases: 10_000, enforce_alias_anchor_ratio: false },
        non_finite_float_policy: serde_saphyr::NonFiniteFloatPolicy::PassThrough,
    };
    match serde_saphyr::from_str_with_options::<Spanned<Raw>>(source, options) {
        Ok(raw) => Ok(node(raw, source)),
        Err(error) => Err(explain(&error, source)),
    }
}

/// The first document of a stream, and the line on which a later one has its first content.
pub fn first_document(source: &str) -> (&str, Option<u64>) {
    let is_marker = |line: &str| {
        line.strip_prefix("---").is_some_and(|rest| rest.is_empty() || rest.starts_with([' ', '\t', '\n']))
    };
    let has_content = |line: &str| {
        let text = if is_marker(line) { &line["---".len()..] } else { line }.trim();
        !text.is_empty() && !text.starts_with(['#', '%'])
    };
    let (mut end, mut has_begun, mut lines) = (0, false, source.split_inclusive('\n').zip(1..).peekable());
    while let Some((line, _)) = lines.next_if(|(line, _)| !(has_begun && is_marker(line))) {
        (end, has_begun) = (end + line.len(), has_begun || has_content(line));
    }
    (&source[..end], lines.find(|(line, _)| has_content(line)).map(|(_, number)| number))
}

/// What a web page or a chat leaves in a line. YAML would take most of it for part of a value.
fn pasted(line: &str) -> Option<&'static str> {
    let content = line.trim_start_matches([' ', '\t', '-']);
    let value = content.split_once(':').filter(|_| !content.starts_with('#')).map_or("", |(_, value)| value);
    match [content, value.trim_start_matches([' ', '['])].map(|text| text.chars().next()) {
        _ if line.starts_with("```") => Some("this is a Markdown fence; remove it, and the one at the end"),
        _ if content.trim().is_empty() => None,
        starts if starts.contains(&Some('\u{a0}')) => {
            Some("the line has a no-break space; type its spaces again")
        }
        starts if starts.contains(&Some('“')) || starts.contains(&Some('‘')) => {
            Some("the line has curly quotes; use straight ones")
        }
        _ => None,
    }
}

fn explain(error: &serde_saphyr::Error, source: &str) -> Remark {
    let line = error.location().map_or(1, |location| location.line()).max(1);
    let text = source.lines().nth(line as usize - 1).unwrap_or_default();
    let indent = &text[..text.len() - text.trim_start().len()];
    let rendered = error.without_snippet().render_with_formatter(&serde_saphyr::UserMessageFormatter);
    let cause = if error.budget_breach().is_some() {
        "the file is nested too deeply, or has too many entries or aliases"
    } else if indent.contains('\t') {
        "the line is indented with a tab; YAML takes only spaces"
    } else if text.trim_start().starts_with('*') {
        "write \"*\" in quotes"
    } else if ["password", "auth", "token"].iter().any(|word| text.contains(word)) {
        "this is not valid YAML; check the indentation, look for a repeated key, and put the value in single quotes"
    } else {
        rendered.lines().next().unwrap_or_default()
    };
    Remark::new(line, cause)
}

enum Raw {
    Null,
    Text(String),
    /// A scalar that YAML would take for a number or a boolean.
    Typed,
    List(Vec<Spanned<Raw>>),
    Map(Vec<(Spanned<String>, Spanned<Raw>)>),
}

fn node(raw: Spanned<Raw>, source: &str) -> Node {
    let span = raw.defined.span();
    let as_typed = || {
        let (start, length) = (span.byte_offset()? as usize, span.byte_len()? as usize);
        source.get(start..start + length).map(str::to_owned)
    };
    let value = match raw.value {
        Raw::Null => Value::Null,
        Raw::Text(text) => Value::Text(text),
        Raw::Typed => as_typed().map_or(Value::Null, Value::Text),
        Raw::List(items) => Value::List(items.into_iter().map(|item| node(item, source)).collect()),
        Raw::Map(entries) => {
            let entry = |(key, value): (Spanned<String>, _)| Entry {
                key: key.value,
                line: key.defined.line(),
                node: node(value, source),
            };
            Value::Map(entries.into_iter().map(entry).collect())
        }
    };
    Node { line: raw.defined.line(), value }
}

impl<'de> Deserialize<'de> for Raw {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(RawVisitor)
    }
}

struct RawVisitor;

macro_rules! visit_as_typed {
    ($($method:ident: $type:ty),*) => {
        $(fn $method<E>(self, _: $type) -> Result<Raw, E> {
            Ok(Raw::Typed)
        })*
    };
}

impl<'de> Visitor<'de> for RawVisitor {
    type Value = Raw;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("text, a list or a mapping")
    }

    visit_as_typed!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_i128: i128, visit_u128: u128, visit_f64: f64);

    fn visit_unit<E>(self) -> Result<Raw, E> {
        Ok(Raw::Null)
    }

    fn visit_none<E>(self) -> Result<Raw, E> {
        Ok(Raw::Null)
    }

    fn visit_str<E>(self, text: &str) -> Result<Raw, E> {
        Ok(Raw::Text(text.to_owned()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Raw, A::Error> {
        std::iter::from_fn(|| items.next_element().transpose()).collect::<Result<_, _>>().map(Raw::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Raw, A::Error> {
        std::iter::from_fn(|| entries.next_entry().transpose()).collect::<Result<_, _>>().map(Raw::Map)
    }
}

impl Node {
    /// The entries of a mapping. An empty value is an empty mapping.
    pub fn entries(&self, what: &str) -> Result<&[Entry], Remark> {
        match &self.value {
            Value::Null => Ok(&[]),
            Value::Map(entries) => Ok(entries),
            _ => Err(Remark::new(self.line, format!("{what} must be a mapping of `key: value` lines"))),
        }
    }

    /// The items of a list. A lone value is a list of one.
    pub fn items(&self) -> &[Self] {
        match &self.value {
            Value::List(items) => items,
            _ => std::slice::from_ref(self),
        }
    }

    /// The text of a scalar, or `None` if it is empty.
    pub fn text(&self, what: &str) -> Result<Option<&str>, Remark> {
        match &self.value {
            Value::Null => Ok(None),
            Value::Text(text) => Ok(Some(text.as_str()).filter(|text| !text.is_empty())),
            _ => Err(Remark::new(self.line, format!("{what} must be text; put it in quotes"))),
        }
    }
}
