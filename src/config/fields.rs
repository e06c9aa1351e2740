//! Reads the mappings and lists of the policy file and of an `ImageSet`. Whatever is not understood is an error, since
//! a slip would let something through or leave something out.

use std::fmt::Display;

use super::nearest;
use super::yaml::{Entry, Node, Remark, Value};
use crate::oci::excerpt;

/// The keys of one kind of mapping, and where it stands.
pub struct Keys {
    pub names: &'static [&'static str],
    pub place: &'static str,
    /// Those that may have no value.
    pub may_be_empty: &'static [&'static str],
    /// All the kinds of mapping in the same file.
    pub all: fn() -> &'static [Keys],
}

impl Keys {
    fn find(&self, key: &str) -> Option<&'static str> {
        self.names.iter().copied().find(|name| name.eq_ignore_ascii_case(key))
    }

    fn unknown(&self, entry: &Entry) -> Remark {
        let key = excerpt(&entry.key);
        let message = match (self.all)().iter().find(|other| other.find(&key).is_some()) {
            Some(other) => format!("{key} belongs {}; check the indentation and the dashes", other.place),
            None => {
                let meant = nearest(&key, self.names.iter().copied()).unwrap_or_default();
                format!("unknown key {key:?} {}; did you mean {meant}?", self.place)
            }
        };
        Remark::new(entry.line, message)
    }
}

/// A mapping whose keys are all known, in any letter case.
pub struct Fields<'a> {
    pub line: u64,
    entries: Vec<(&'static str, &'a Entry)>,
}

impl<'a> Fields<'a> {
    pub fn of(node: &'a Node, keys: &Keys, what: &str) -> Result<Self, Remark> {
        match Self::known(node, keys, what)? {
            (fields, errors) if errors.is_empty() => Ok(fields),
            (_, mut errors) => Err(errors.swap_remove(0)),
        }
    }

    /// The entries that are in order, and an error for each of the others.
    pub fn known(node: &'a Node, keys: &Keys, what: &str) -> Result<(Self, Vec<Remark>), Remark> {
        let (mut fields, mut errors) = (Self { line: node.line, entries: Vec::new() }, Vec::new());
        for entry in node.entries(what)? {
            match keys.find(&entry.key) {
                Some(name) if fields.get(name).is_some() => {
                    errors.push(Remark::new(entry.line, format!("{name} is given twice")));
                }
                Some(name)
                    if !keys.may_be_empty.contains(&name) && matches!(entry.node.value, Value::Null) =>
                {
                    errors.push(Remark::new(
                        entry.line,
                        format!("{name} has no value; give it one, or remove it"),
                    ));
                }
                Some(name) => fields.entries.push((name, entry)),
                None => errors.push(keys.unknown(entry)),
            }
        }
        Ok((fields, errors))
    }

    pub fn get(&self, name: &str) -> Option<&'a Entry> {
        self.entries.iter().find(|(key, _)| *key == name).map(|(_, entry)| *entry)
    }

    /// A key that is there must have a value.
    pub fn value<T, E: Display>(
        &self,
        name: &str,
        parse: impl Fn(&str) -> Result<T, E>,
    ) -> Result<Option<T>, Remark> {
        self.get(name).map(|entry| scalar(&entry.node, entry.line, name, parse)).transpose()
    }

    pub fn required<T, E: Display>(
        &self,
        name: &str,
        parse: impl Fn(&str) -> Result<T, E>,
    ) -> Result<T, Remark> {
        self.value(name, parse)?.ok_or_else(|| Remark::new(self.line, format!("this entry needs {name}")))
    }

    /// Whether the value is the second of the two words. The first is the default.
    pub fn choice(&self, name: &str, words: [&str; 2]) -> Result<bool, Remark> {
        let parse = |text: &str| {
            let place = words.iter().position(|word| word.eq_ignore_ascii_case(text));
            place.ok_or_else(|| format!("write {} or {}", words[0], words[1]))
        };
        Ok(self.value(name, parse)? == Some(1))
    }

    /// A lone value is a list of one.
    pub fn items(&self, name: &str) -> &'a [Node] {
        let node = self.get(name).map(|entry| &entry.node);
        node.filter(|node| !matches!(node.value, Value::Null)).map_or(&[], Node::items)
    }

    pub fn list<T, E: Display>(
        &self,
        name: &str,
        parse: impl Fn(&str) -> Result<T, E>,
    ) -> Result<Vec<T>, Remark> {
        self.items(name).iter().map(|item| scalar(item, item.line, name, &parse)).collect()
    }
}

pub fn scalar<T, E: Display>(
    node: &Node,
    line: u64,
    name: &str,
    parse: impl Fn(&str) -> Result<T, E>,
) -> Result<T, Remark> {
    let text = node.text(name)?.map(str::trim).filter(|text| !text.is_empty());
    let text = text.ok_or_else(|| Remark::new(line, format!("{name} has no value")))?;
    if text.starts_with('-') && !text.starts_with("-----BEGIN") {
        return Err(Remark::new(line, format!("{name}: put a space after the dash")));
    }
    parse(text).map_err(|why| Remark::new(line, format!("{name}: {why:#}")))
}
