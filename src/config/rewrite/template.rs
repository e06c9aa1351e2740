//! A rule's replacement, expanded as Go expands it.

use regex::{Captures, Replacer};

#[derive(Clone, Debug)]
pub struct Template(Vec<Segment>);

#[derive(Clone, Debug)]
enum Segment {
    Text(String),
    /// The first of these groups that took part in the match.
    Group(Vec<usize>),
}

impl Template {
    /// `groups` has the name of each group, from group 1. One that does not exist would expand to nothing, and
    /// the pull would fail far from the cause, so that is an error.
    pub fn parse(replacement: &str, groups: &[Option<String>]) -> Result<Self, String> {
        let mut parts = replacement.split('$');
        let mut pieces = vec![text(parts.next().unwrap_or_default())?];
        for part in parts {
            let (name, literal) = match part.strip_prefix('{').and_then(|part| part.split_once('}')) {
                Some(braced) => braced,
                None => part.split_at(
                    part.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(part.len()),
                ),
            };
            pieces.extend([group(name, groups)?, text(literal)?]);
        }
        Ok(Self(pieces))
    }
}

fn group(name: &str, groups: &[Option<String>]) -> Result<Segment, String> {
    let indexes: Vec<_> = match name.parse::<usize>().ok() {
        Some(index) => (index <= groups.len()).then_some(index).into_iter().collect(),
        None => {
            (1..).zip(groups).filter(|(_, it)| it.as_deref() == Some(name)).map(|(index, _)| index).collect()
        }
    };
    match name.find(|c: char| !c.is_ascii_digit()) {
        _ if !indexes.is_empty() => Ok(Segment::Group(indexes)),
        _ if name.is_empty() => Err("the replacement holds '$', which no repository name can".into()),
        Some(digits @ 1..) => {
            let (number, rest) = name.split_at(digits);
            Err(format!("${name} names a group {name:?}; write ${{{number}}}{rest}"))
        }
        _ => Err(format!("the replacement uses ${name}, but the pattern has no such group")),
    }
}

fn text(literal: &str) -> Result<Segment, String> {
    match literal.chars().find(|c| !matches!(c, 'a'..='z' | '0'..='9' | '.' | '_' | '-' | '/')) {
        Some('\\') => Err("the replacement holds a backslash; write groups as $1".into()),
        Some(other) => Err(format!("the replacement holds {other:?}, which no repository name can")),
        None => Ok(Segment::Text(literal.into())),
    }
}

impl Replacer for &Template {
    fn replace_append(&mut self, captures: &Captures<'_>, out: &mut String) {
        out.extend(self.0.iter().filter_map(|piece| match piece {
            Segment::Text(text) => Some(text.as_str()),
            Segment::Group(indexes) => indexes.iter().find_map(|&index| Some(captures.get(index)?.as_str())),
        }));
    }
}
