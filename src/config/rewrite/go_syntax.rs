//! Translates a pattern from Go's syntax, which k3s uses, into that of the `regex` crate.
//!
//! The two read some text differently: `[a&&b]`, `[[]`, `\<`, `\Q`, `\101` and a lone `{`. Only repository names
//! are matched, so each character or class becomes the set of a name's characters that it accepts.

use super::characters::Characters;

/// Go's limit on a count, and on the product of nested counts.
const MAX_COUNT: u32 = 1000;

pub struct Translated {
    pub pattern: String,
    /// The name of each group, from group 1. Go lets names repeat and start with a digit.
    pub groups: Vec<Option<String>>,
}

pub fn translate(pattern: &str) -> Result<Translated, String> {
    let mut parser = Parser { rest: pattern, ..Parser::default() };
    while let Some(next) = parser.next() {
        parser.follows_repeat = parser.item(next)?;
    }
    if !parser.open.is_empty() {
        return Err("unclosed group".into());
    }
    Ok(Translated { pattern: parser.out, groups: parser.groups })
}

/// `m` and `s` concern line breaks, which no name has.
#[derive(Clone, Copy, Default)]
struct Flags {
    ignore_case: bool,
    ungreedy: bool,
}

/// What a repetition would apply to.
#[derive(Clone, Copy)]
struct Atom {
    start: usize,
    /// The largest product of the counts nested in it.
    copies: u32,
}

#[derive(Default)]
struct Parser<'a> {
    rest: &'a str,
    out: String,
    groups: Vec<Option<String>>,
    flags: Flags,
    /// Each unclosed group, with the flags outside it.
    open: Vec<(Atom, Flags)>,
    last: Option<Atom>,
    follows_repeat: bool,
}

impl<'a> Parser<'a> {
    fn next(&mut self) -> Option<char> {
        let next = self.rest.chars().next()?;
        self.rest = &self.rest[next.len_utf8()..];
        Some(next)
    }

    fn eat(&mut self, prefix: &str) -> bool {
        self.rest.strip_prefix(prefix).map(|rest| self.rest = rest).is_some()
    }

    /// Takes the text before `end`, and `end` too.
    fn until(&mut self, end: &str) -> Option<&'a str> {
        let (before, rest) = self.rest.split_once(end)?;
        self.rest = rest;
        Some(before)
    }

    /// Returns whether it was a repetition.
    fn item(&mut self, first: char) -> Result<bool, String> {
        let counts = match first {
            '*' => Some((0, None)),
            '+' => Some((1, None)),
            '?' => Some((0, Some(1))),
            '{' => self.counts(),
            _ => None,
        };
        if let Some((min, max)) = counts {
            return self.repeat(min, max).map(|()| true);
        }
        match first {
            '(' => self.open_group()?,
            ')' => self.close_group()?,
            '|' => {
                self.finish_atom();
                self.out.push('|');
            }
            '^' => self.atom("^"),
            '$' => self.atom("$"),
            '.' => self.characters(Characters::ALL),
            '[' => self.class().map(|class| self.characters(class))?,
            '\\' => self.escape()?,
            literal => self.literal(literal.into()),
        }
        Ok(false)
    }

    fn finish_atom(&mut self) {
        if let (Some(atom), Some((group, _))) = (self.last.take(), self.open.last_mut()) {
            group.copies = group.copies.max(atom.copies);
        }
    }

    fn start_atom(&mut self, text: &str) -> Atom {
        self.finish_atom();
        let start = self.out.len();
        self.out += text;
        Atom { start, copies: 1 }
    }

    fn atom(&mut self, text: &str) {
        self.last = Some(self.start_atom(text));
    }

    fn characters(&mut self, characters: Characters) {
        self.atom(&characters.to_string());
    }

    fn literal(&mut self, code: u32) {
        self.characters(Characters::range(code, code, self.flags.ignore_case));
    }

    /// What follows `{`, unless it is no count and the brace is a literal.
    fn counts(&mut self) -> Option<(u32, Option<u32>)> {
        let number = |digits: &str| {
            let is_plain = digits == "0" || digits.starts_with(|c| matches!(c, '1'..='9'));
            is_plain.then(|| digits.parse().unwrap_or(u32::MAX))
        };
        let end = self.rest.find(|c: char| !c.is_ascii_digit() && c != ',')?;
        let (inside, rest) = (&self.rest[..end], self.rest[end..].strip_prefix('}')?);
        let counts = match inside.split(',').collect::<Vec<_>>()[..] {
            [exactly] => (number(exactly)?, number(exactly)),
            [min, ""] => (number(min)?, None),
            [min, max] => (number(min)?, Some(number(max)?)),
            _ => return None,
        };
        self.rest = rest;
        Some(counts)
    }

    fn repeat(&mut self, min: u32, max: Option<u32>) -> Result<(), String> {
        let lazy = if self.eat("?") == self.flags.ungreedy { "" } else { "?" };
        if self.follows_repeat {
            return Err("a repetition directly after another".into());
        }
        let atom = self.last.as_mut().ok_or("a repetition with nothing before it")?;
        atom.copies = atom.copies.saturating_mul(max.unwrap_or(min.max(1))).max(1);
        if atom.copies > MAX_COUNT || max.is_some_and(|max| max < min) {
            return Err(format!("a repetition's counts must be in order, and come to at most {MAX_COUNT}"));
        }
        let max = max.map(|max| max.to_string()).unwrap_or_default();
        self.out.insert_str(atom.start, "(?:");
        self.out += &format!("){{{min},{max}}}{lazy}");
        Ok(())
    }

    fn open_group(&mut self) -> Result<(), String> {
        let outside = self.flags;
        if ["?=", "?!", "?<=", "?<!"].iter().any(|start| self.rest.starts_with(start)) {
            return Err("look-around is not supported".into());
        }
        let opening = if self.eat("?P<") || self.eat("?<") {
            let is_word = |name: &&str| name.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_');
            let name = self.until(">").filter(|name| !name.is_empty()).filter(is_word);
            self.groups.push(Some(name.ok_or("a group's name has only letters, digits and _")?.into()));
            "("
        } else if !self.eat("?") {
            self.groups.push(None);
            "("
        } else if self.set_flags()? == ':' {
            "(?:"
        } else {
            return Ok(());
        };
        let group = self.start_atom(opening);
        self.open.push((group, outside));
        Ok(())
    }

    /// Returns the `:` or `)` that ends them.
    fn set_flags(&mut self) -> Result<char, String> {
        let (mut value, mut last) = (true, '?');
        loop {
            let next = self.next().ok_or("unclosed group")?;
            match next {
                'i' => self.flags.ignore_case = value,
                'U' => self.flags.ungreedy = value,
                'm' | 's' => {}
                '-' if value => value = false,
                ':' | ')' if last != '-' => return Ok(next),
                _ => return Err("the flags are i, m, s and U".into()),
            }
            last = next;
        }
    }

    fn close_group(&mut self) -> Result<(), String> {
        self.finish_atom();
        let (group, flags) = self.open.pop().ok_or("unopened group")?;
        self.out.push(')');
        (self.last, self.flags) = (Some(group), flags);
        Ok(())
    }

    fn escape(&mut self) -> Result<(), String> {
        if let Some(assertion) = ["A", "z", "b", "B"].into_iter().find(|letter| self.eat(letter)) {
            self.atom(&format!(r"\{assertion}"));
        } else if self.eat("Q") {
            let quoted = self.until(r"\E").unwrap_or_else(|| std::mem::take(&mut self.rest));
            quoted.chars().for_each(|literal| self.literal(literal.into()));
        } else if let Some(class) = self.escaped_class()? {
            self.characters(class);
        } else {
            let code = self.escaped_character()?;
            self.literal(code);
        }
        Ok(())
    }

    /// `\d`, `\pL` and their like, after the backslash.
    fn escaped_class(&mut self) -> Result<Option<Characters>, String> {
        let Some(letter) = self.rest.chars().next().filter(|&letter| "dswpDSWP".contains(letter)) else {
            return Ok(None);
        };
        self.next();
        let ignore_case = self.flags.ignore_case;
        let class = match letter.to_ascii_lowercase() {
            'd' => Characters::posix("digit", ignore_case),
            's' => Characters::posix("space", ignore_case),
            'w' => Characters::posix("word", ignore_case),
            _ => {
                let name =
                    if self.eat("{") { self.until("}").map(Into::into) } else { self.next().map(Into::into) };
                name.and_then(|name: String| Characters::unicode(&name, ignore_case))
            }
        };
        let class = class.ok_or("unknown Unicode class")?;
        Ok(Some(class.negated_if(letter.is_ascii_uppercase())))
    }

    /// The code of the character, after the backslash.
    fn escaped_character(&mut self) -> Result<u32, String> {
        let octal = self.rest.bytes().take(3).take_while(|b| matches!(b, b'0'..=b'7')).count();
        // One digit other than 0 would be a backreference.
        if octal > 1 || self.rest.starts_with('0') {
            let digits;
            (digits, self.rest) = self.rest.split_at(octal);
            return Ok(digits.bytes().fold(0, |code, digit| code * 8 + u32::from(digit - b'0')));
        }
        match self.next().ok_or("a backslash at the end")? {
            'x' => {
                self.hexadecimal().ok_or_else(|| r"\x takes two hexadecimal digits, or some in braces".into())
            }
            'a' => Ok(7),
            't' => Ok(9),
            'n' => Ok(10),
            'v' => Ok(11),
            'f' => Ok(12),
            'r' => Ok(13),
            '1'..='9' => Err("backreferences are not supported".into()),
            other if other.is_ascii() && !other.is_ascii_alphanumeric() => Ok(other.into()),
            other => Err(format!(r"unknown escape \{other}")),
        }
    }

    fn hexadecimal(&mut self) -> Option<u32> {
        let digits = if self.eat("{") {
            self.until("}")?.into()
        } else {
            String::from_iter([self.next()?, self.next()?])
        };
        u32::from_str_radix(&digits, 16)
            .ok()
            .filter(|&code| code <= char::MAX.into() && !digits.starts_with('+'))
    }

    /// What follows `[`.
    fn class(&mut self) -> Result<Characters, String> {
        let is_negated = self.eat("^");
        // A `]` that comes first is a member.
        let mut class = self.class_member()?;
        while !self.eat("]") {
            class = class.with(self.class_member()?);
        }
        Ok(class.negated_if(is_negated))
    }

    fn class_member(&mut self) -> Result<Characters, String> {
        if let Some((name, rest)) = self.rest.strip_prefix("[:").and_then(|rest| rest.split_once(":]")) {
            self.rest = rest;
            let class = Characters::posix(name, self.flags.ignore_case);
            return class.ok_or_else(|| format!("unknown class [:{name}:]"));
        }
        let start = self.rest;
        if self.eat(r"\")
            && let Some(class) = self.escaped_class()?
        {
            return Ok(class);
        }
        self.rest = start;
        let low = self.class_character()?;
        let high = if !self.rest.starts_with("-]") && self.eat("-") { self.class_character()? } else { low };
        if high < low {
            return Err("a range in a class is out of order".into());
        }
        Ok(Characters::range(low, high, self.flags.ignore_case))
    }

    fn class_character(&mut self) -> Result<u32, String> {
        match self.next().ok_or("unclosed character class")? {
            '\\' => self.escaped_character(),
            plain => Ok(plain.into()),
        }
    }
}
