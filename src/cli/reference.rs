//! Every command and flag, as the man page and `docs/flags.md` list them.

#[cfg(test)]
mod markdown;

use clap::{Arg, Command};

pub struct Section {
    pub command: String,
    pub about: String,
    pub flags: Vec<Flag>,
    /// The usage of flags that an earlier section has described in the same words.
    pub as_above: Vec<String>,
}

#[derive(Clone, PartialEq)]
pub struct Flag {
    pub usage: String,
    pub meaning: String,
}

impl Flag {
    fn new(flag: &Arg) -> Self {
        let value =
            flag.get_value_names().filter(|_| flag.get_action().takes_values()).map(|names| names.join(" "));
        let choices: Vec<String> =
            flag.get_possible_values().iter().map(|it| it.get_name().to_owned()).collect();
        let value = value.map(|name| if choices.is_empty() { name } else { choices.join("|") });
        let short = flag.get_short().map(|short| format!("-{short},"));
        let long = flag.get_long().map(|long| format!("--{long}"));
        let defaults =
            flag.get_default_values().iter().map(|value| format!(" [default: {}]", value.display()));
        Self {
            usage: [short, long, value].into_iter().flatten().collect::<Vec<_>>().join(" "),
            meaning: format!("{}{}", flag.get_help().unwrap_or_default(), defaults.collect::<String>()),
        }
    }
}

pub fn sections(definition: &Command) -> Vec<Section> {
    let mut sections: Vec<Section> = Vec::new();
    for command in definition.get_subcommands().filter(|command| !command.is_hide_set()) {
        let flags = command.get_arguments().filter(|flag| !flag.is_hide_set()).map(Flag::new);
        let (as_above, flags): (Vec<_>, _) =
            flags.partition(|flag| sections.iter().any(|earlier| earlier.flags.contains(flag)));
        sections.push(Section {
            command: command.get_name().to_owned(),
            about: command.get_about().unwrap_or_default().to_string(),
            flags,
            as_above: as_above.into_iter().map(|flag| flag.usage).collect(),
        });
    }
    sections
}
