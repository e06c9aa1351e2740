//! Searches for a repository name that some patterns match and others do not, by walking their
//! automata side by side.

use std::collections::{HashSet, VecDeque};
use std::sync::LazyLock;

use regex_automata::dfa::{Automaton as _, StartKind, dense};
use regex_automata::util::primitives::StateID;
use regex_automata::util::{start, syntax};

/// In the order that makes examples readable.
const ALPHABET: &[u8] = b"abcdefghijklmnopqrstuvwxyz0123456789/-._";
const PART: &str = r"[a-z0-9]+((\.|_|__|-+)[a-z0-9]+)*";
/// Real rules take a few kilobytes.
const MAX_AUTOMATON_BYTES: usize = 256 << 10;
/// Enough for a hundred rules on one mirror. Past it, the rest of a file's rules go unexamined.
const MAX_STEPS_PER_FILE: usize = 20_000_000;

static ANY_NAME: LazyLock<Names> = LazyLock::new(|| grammar("*"));
static HUB_NAME: LazyLock<Names> = LazyLock::new(|| grammar("+"));

fn grammar(further_parts: &str) -> Names {
    Names::compile(&format!("^{PART}(/{PART}){further_parts}$")).expect("the grammar is small and valid")
}

/// The names in which a pattern finds a match.
pub struct Names {
    automaton: dense::DFA<Vec<u32>>,
    start: StateID,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum State {
    Undecided(StateID),
    Decided(bool),
}

impl Names {
    /// What a rewrite rule can be given. On Docker Hub a name has at least two parts by then.
    pub fn valid(on_docker_hub: bool) -> &'static Self {
        if on_docker_hub { &HUB_NAME } else { &ANY_NAME }
    }

    fn compile(pattern: &str) -> Option<Self> {
        let limit = Some(MAX_AUTOMATON_BYTES);
        let config = dense::Config::new().start_kind(StartKind::Unanchored).accelerate(false);
        let automaton = dense::Builder::new()
            .configure(config.dfa_size_limit(limit).determinize_size_limit(limit))
            // Names are ASCII, and Unicode classes are large.
            .syntax(syntax::Config::new().unicode(false).utf8(false))
            .thompson(regex_automata::nfa::thompson::Config::new().utf8(false).nfa_size_limit(limit))
            .build(pattern)
            .ok()?;
        let start = automaton.start_state(&start::Config::new()).ok()?;
        Some(Self { automaton, start })
    }

    fn step(&self, state: State, byte: u8) -> State {
        let State::Undecided(id) = state else { return state };
        match self.automaton.next_state(id, byte) {
            next if self.automaton.is_match_state(next) => State::Decided(true),
            next if self.automaton.is_dead_state(next) => State::Decided(false),
            next => State::Undecided(next),
        }
    }

    fn matches_at_end(&self, state: State) -> bool {
        match state {
            State::Undecided(id) => self.automaton.is_match_state(self.automaton.next_eoi_state(id)),
            State::Decided(matched) => matched,
        }
    }
}

/// The patterns are too many or too intricate to say anything about.
pub struct Undecidable;

pub struct NameSearch {
    steps_left: usize,
}

impl Default for NameSearch {
    fn default() -> Self {
        Self { steps_left: MAX_STEPS_PER_FILE }
    }
}

impl NameSearch {
    fn spend(&mut self, steps: usize) -> Result<(), Undecidable> {
        self.steps_left = self.steps_left.saturating_sub(steps);
        if self.steps_left == 0 { Err(Undecidable) } else { Ok(()) }
    }

    pub fn names_matching(&mut self, pattern: &str) -> Result<Names, Undecidable> {
        self.spend(0)?;
        let names = Names::compile(pattern);
        self.spend(names.as_ref().map_or(MAX_AUTOMATON_BYTES, |names| names.automaton.memory_usage()))?;
        names.ok_or(Undecidable)
    }

    /// The shortest name that is in all of `within`, and in none of `outside`.
    pub fn example(&mut self, within: &[&Names], outside: &[&Names]) -> Result<Option<String>, Undecidable> {
        let wanted = within.iter().map(|&names| (names, true));
        let wanted: Vec<_> = wanted.chain(outside.iter().map(|&names| (names, false))).collect();
        let start: Vec<_> = wanted.iter().map(|(names, _)| State::Undecided(names.start)).collect();
        let mut seen = HashSet::from([start.clone()]);
        let mut queue = VecDeque::from([(start, String::new())]);
        while let Some((states, name)) = queue.pop_front() {
            self.spend(ALPHABET.len() * wanted.len() + name.len())?;
            let pairs = || wanted.iter().zip(&states);
            if pairs().all(|((names, wanted), &state)| names.matches_at_end(state) == *wanted) {
                return Ok(Some(name));
            }
            for &byte in ALPHABET {
                let next = pairs().map(|((names, wanted), &state)| {
                    Some(names.step(state, byte)).filter(|&next| next != State::Decided(!wanted))
                });
                if let Some(next) = next.collect::<Option<Vec<_>>>()
                    && seen.insert(next.clone())
                {
                    queue.push_back((next, format!("{name}{}", char::from(byte))));
                }
            }
        }
        Ok(None)
    }
}
