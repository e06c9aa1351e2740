//! `--help`: commands and flags in groups, and examples.

use std::fmt::Write;

use clap::builder::StyledStr;
use clap::{Arg, Command};

const COMMANDS: &[(&str, &str)] = &[
    ("Run", "serve setup"),
    ("Diagnose", "check doctor explain healthcheck verify"),
    ("Manage images", "ls rm prune warm pin unpin"),
    ("Cross an air gap", "export import inspect extract copy inventory missing"),
    ("Other", "completions man"),
];

/// In the order that they are shown. A flag that is not here is one of its command's own, and those come first.
const FLAGS: &[(&str, &str)] = &[
    (
        "Listening",
        "listen alias tls tls-cert tls-key client-timeout drain-timeout max-connections no-sendfile",
    ),
    ("Storage", "data-dir container cache-size min-free scrub-interval bucket bucket-size"),
    (
        "Upstreams",
        "registries docker-config no-default-endpoint offline upstream-timeout tag-ttl strict-tags",
    ),
    (
        "Downloads",
        "no-prefetch complete-images no-parallel-ranges verify-ranges bandwidth-limit sync sync-interval",
    ),
    ("Pushed and built images", "local docker-socket allow-push read-only gc-grace"),
    ("Logins", "htpasswd client-ca anonymous-pull"),
    ("Private images", "forward-credentials access-ttl access-grace node-local-listen"),
    ("Policy", "allow deny policy policy-max-tags"),
    ("Peers", "peer advertise peer-secret-file"),
    ("Logging", "log-format log-level"),
    ("The node's identity", "ca-file node-login client-cert client-key"),
    ("Changing the node's files", "apply undo probe-standby hosts-dir owner"),
];

/// The command line after `pullgate`, and what it does.
const EXAMPLES: &[(&str, &str)] = &[
    ("serve", "Cache every public registry at localhost:5000"),
    ("serve --registries registries.yaml --cache-size 100GiB", "Use the mirrors and rewrites of k3s"),
    ("serve --docker-socket /var/run/docker.sock", "Also serve what `docker build` makes, with no push"),
    ("setup k3s --address gate.example.com:5000", "Print what sends a node's pulls through pullgate"),
    ("check --registries registries.yaml --policy policy.yaml", "Find mistakes before a start"),
    ("doctor docker.io", "Find out why pulls from Docker Hub fail"),
    ("explain rancher/pause:3.6 --live", "Show where an image comes from, and try it"),
    ("healthcheck --listen 127.0.0.1:5000", "Exit with 0 if that server answers"),
    ("verify", "Look for damage, with or without a running server"),
    ("ls", "List what is cached, pinned or imported"),
    ("ls --pushed", "List what was pushed here"),
    ("rm nginx:1.27", "Take an image out of the cache"),
    ("rm --pushed team/app:dev", "Remove a pushed tag"),
    ("rm --pushed team/app", "Remove a whole pushed repository"),
    ("prune --untagged --dry-run", "Show the overwritten builds, and the space that they take"),
    ("prune --cache", "Empty the cache"),
    ("prune --keep site.yaml", "Remove the imported images that the set no longer names"),
    ("warm -f images.txt", "Fetch a list of images before the nodes ask"),
    ("pin registry.k8s.io/pause:3.10", "Keep an image for good, at its current digest"),
    ("unpin registry.k8s.io/pause:3.10", "Let its tag move, and the cache evict it"),
    ("export --pulled-since 2h -o site.tar", "Bundle what clients pulled"),
    ("export -f site.yaml --without site.txt --delta -o update.tar", "Bundle only what a site lacks"),
    ("import site.tar", "Serve a bundle's images under their original names"),
    ("import --pushed /var/lib/registry/docker", "Take over the repositories of registry:2"),
    ("inspect site.tar --verify-key cosign.pub", "List a bundle's images, and check who signed it"),
    ("extract site/install.sh -o files", "Write a file that came in a bundle"),
    ("copy --all --to harbor.example.com/mirror", "Push everything stored into another registry"),
    ("inventory", "Print what this site has"),
    ("missing", "List what clients could not get, for `export -f`"),
    ("completions bash", "Print a script for ~/.local/share/bash-completion/completions/pullgate"),
    ("man", "Print the page, for `man -l -`"),
];

fn group_of(flag: &Arg) -> Option<usize> {
    FLAGS.iter().position(|(_, flags)| flags.split(' ').any(|it| Some(it) == flag.get_long()))
}

pub fn examples_of(command: &str) -> impl Iterator<Item = &(&str, &str)> {
    EXAMPLES.iter().filter(move |(line, _)| line.split(' ').next() == Some(command))
}

pub fn arrange(definition: Command) -> Command {
    let styles = definition.get_styles();
    let (header, literal, mut list) = (*styles.get_header(), *styles.get_literal(), StyledStr::new());
    for (title, names) in COMMANDS {
        let _ = writeln!(list, "{header}{title}:{header:#}");
        for command in names.split(' ').filter_map(|name| definition.find_subcommand(name)) {
            let (name, about) = (command.get_name(), command.get_about().unwrap_or_default());
            let _ = writeln!(list, "  {literal}{name:12}{literal:#} {about}");
        }
        let _ = writeln!(list);
    }
    let template = format!(
        "{{about}}\n\n{{usage-heading}} {{usage}}\n\n{}{header}Options:{header:#}\n{{options}}\n\n\
         `pullgate help COMMAND` shows a command's flags, with examples.",
        list.ansi()
    );
    definition.help_template(template).mut_subcommands(|command| {
        let mut examples = StyledStr::new();
        let _ = write!(examples, "{header}Examples:{header:#}");
        for (line, meaning) in examples_of(command.get_name()) {
            let _ = write!(examples, "\n  # {meaning}\n  {literal}pullgate {line}{literal:#}");
        }
        let has_examples = examples_of(command.get_name()).next().is_some();
        let command = group_flags(command);
        if has_examples { command.after_help(examples) } else { command }
    })
}

/// clap shows a heading where its first flag was declared, so the flags are declared again in their groups' order.
fn group_flags(command: Command) -> Command {
    let is_whole = matches!(command.get_name(), "serve" | "check");
    let mut grouped: Vec<_> =
        command.get_arguments().filter_map(|it| Some((group_of(it)?, it.get_id().clone()))).collect();
    grouped.sort_by_key(|(group, _)| *group);
    grouped.into_iter().fold(command, |command, (group, id)| {
        // Other commands set apart the flags that they share with `serve`, under a heading that says when they apply.
        command.mut_arg(id, |flag| match flag.get_help_heading() {
            Some(_) if !is_whole => flag,
            _ => flag.help_heading(FLAGS[group].0),
        })
    })
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn every_command_is_in_one_group_and_has_an_example_that_parses() {
        let definition = arrange(crate::cli::Command::command());
        let mut grouped: Vec<_> = COMMANDS.iter().flat_map(|(_, names)| names.split(' ')).collect();
        let shown = definition.get_subcommands().filter(|it| !it.is_hide_set());
        let mut shown: Vec<_> = shown.map(Command::get_name).collect();
        grouped.sort_unstable();
        shown.sort_unstable();
        assert_eq!(grouped, shown);
        assert!(shown.iter().all(|name| examples_of(name).next().is_some()));
        for (line, _) in EXAMPLES {
            let words = ["pullgate"].into_iter().chain(line.split(' '));
            definition.clone().try_get_matches_from(words).unwrap_or_else(|error| panic!("{line}: {error}"));
        }
    }

    #[test]
    fn every_flag_of_serve_is_in_a_group_and_every_grouped_flag_exists() {
        let definition = crate::cli::Command::command();
        for flag in definition.find_subcommand("serve").unwrap().get_arguments() {
            assert!(group_of(flag).is_some(), "{flag:?}");
        }
        let known: Vec<_> =
            definition.get_subcommands().flat_map(Command::get_arguments).map(Arg::get_long).collect();
        for flag in FLAGS.iter().flat_map(|(_, flags)| flags.split(' ')) {
            assert!(known.contains(&Some(flag)), "{flag}");
        }
    }
}
