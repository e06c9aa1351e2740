//! What `scripts/release` makes, under the programs that use it.

use std::process::Command;

use serde_json::Value;
use testkit::assert_mentions;
use testkit::real::images::ARCHITECTURE;
use testkit::real::{Dockerd, Run, Sandbox};

use crate::support::{REGISTRY, pullgate, shell, start_as_registry};

const VERSION: &str = env!("CARGO_PKG_VERSION");

fn release(sandbox: &Sandbox, arguments: &str) -> Command {
    let mut command = sandbox.script("release");
    command.args(arguments.split(' '));
    command
}

/// A machine with the release archive unpacked in `/usr/local`.
pub fn machine_with_release() -> Sandbox {
    let sandbox = Sandbox::enter();
    let archive = release(&sandbox, "archive dist").succeeds();
    assert_eq!(archive, format!("dist/pullgate-{VERSION}-linux-{ARCHITECTURE}.tar.gz"));
    sandbox.run("mkdir -p /run/local/upper /run/local/work");
    let layers = "lowerdir=/usr/local,upperdir=/run/local/upper,workdir=/run/local/work";
    sandbox.run(&format!("mount -t overlay -o {layers} overlay /usr/local"));
    sandbox.run(&format!("tar -C /usr/local -xzf {archive}"));
    sandbox
}

#[test]
fn the_archive_gives_a_machine_the_binary_its_licences_and_a_man_page_with_every_flag() {
    let sandbox = machine_with_release();
    assert_eq!(sandbox.run("/usr/local/bin/pullgate --version"), format!("pullgate {VERSION}"));
    let licences = sandbox.read("/usr/local/share/doc/pullgate/THIRD-PARTY-LICENSES");
    assert_mentions(&licences, &["==== hyper v", "==== aws-lc-sys v", "Permission is hereby granted"]);

    let shown = sandbox.command("/usr/bin/man --warnings=w pullgate").output().unwrap();
    assert_eq!(String::from_utf8_lossy(&shown.stderr), "");
    let page = String::from_utf8(shown.stdout).unwrap();
    let help = sandbox.run("pullgate --help");
    let commands = help.lines().take_while(|line| *line != "Options:");
    let commands = commands.filter(|line| line.starts_with("  ") && !line.starts_with("   "));
    let commands: Vec<_> = commands.filter_map(|line| line.split_whitespace().next()).collect();
    assert!(commands.contains(&"serve") && commands.contains(&"export"), "{commands:?}");
    for command in commands.into_iter().filter(|command| *command != "help") {
        let help = sandbox.run(&format!("pullgate {command} --help"));
        let flags =
            help.lines().filter_map(|line| line.split_whitespace().take(2).find(|it| it.starts_with("--")));
        assert_mentions(&page, &flags.chain([&*format!("pullgate {command}")]).collect::<Vec<_>>());
    }
}

#[test]
fn bash_zsh_and_fish_complete_commands_flags_and_values() {
    const BASH: &str = r#"source /usr/local/share/bash-completion/completions/pullgate
        COMP_WORDS=($1) && COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
        $(complete -p pullgate | sed 's/.*-F \([^ ]*\).*/\1/') pullgate "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
        echo "${COMPREPLY[@]}""#;
    // zsh completes only on a terminal. After the tab, the line is made into an echo of itself.
    const ZSH: &str = r#"zmodload zsh/zpty && zpty shell zsh -fi
        zpty -w shell 'bindkey -e; autoload compinit; compinit -Du; echo $((6 * 7))ready'
        zpty -r shell seen '*42ready*'
        zpty -w shell "$1"$'\t\C-e $((6 * 7))done\C-aecho '
        zpty -r shell seen '*42done*' && echo "$seen""#;

    let sandbox = machine_with_release();
    for (typed, completed) in [
        ("pullgate inv", "inventory"),
        ("pullgate serve --cache-s", "--cache-size"),
        ("pullgate serve --log-format js", "json"),
    ] {
        let answers = [
            sandbox.command("bash -c").args([BASH, "bash", typed]).succeeds(),
            sandbox.command("zsh -fc").args([ZSH, "zsh", typed]).succeeds(),
            sandbox
                .command("env XDG_DATA_DIRS=/usr/local/share fish -c")
                .args(["complete -C $argv[1]", typed])
                .succeeds(),
        ];
        answers.iter().for_each(|answer| assert_mentions(answer, &[completed]));
    }
}

#[test]
fn publishing_pushes_one_image_for_both_processors_and_a_chart_that_names_it() {
    let sandbox = Sandbox::enter();
    let server = start_as_registry(&sandbox, pullgate());
    sandbox.write(format!("/etc/docker/certs.d/{REGISTRY}/ca.crt"), sandbox.read("certs/ca.crt"));
    let docker = Dockerd::start(&sandbox);
    let trusting = |mut command: Command| {
        command.env("SSL_CERT_FILE", sandbox.path("certs/ca.crt"));
        command
    };
    let publish = || trusting(release(&sandbox, &format!("publish dist {REGISTRY}/Team")));

    let ours = release(&sandbox, "image dist").succeeds();
    let other_processor = if ARCHITECTURE == "amd64" { "arm64" } else { "amd64" };
    let other = ours.replace(ARCHITECTURE, other_processor);
    assert_mentions(&publish().fails(), &[&other, "is missing"]);
    sandbox.run(&format!("cp {ours} {other}"));
    assert_mentions(&publish().fails(), &[&other, &format!("an image for {ARCHITECTURE}")]);
    server.get("/v2/team/pullgate/tags/list").is_error(404);

    // The other machine's build is stood in for by this one's, relabelled.
    let copy = format!("{REGISTRY}/scratch/pullgate:1");
    trusting(sandbox.command(&format!("crane push {ours} {copy}"))).succeeds();
    let relabel = format!(
        "crane mutate {copy} --set-platform linux/{other_processor} -t pullgate:{VERSION} -o {other}"
    );
    trusting(sandbox.command(&relabel)).succeeds();
    publish().succeeds();

    let index = server.repo("team/pullgate").manifest(VERSION).json();
    let platforms = index["manifests"].as_array().unwrap().iter().map(|it| &it["platform"]["architecture"]);
    assert_eq!(platforms.collect::<Vec<&Value>>(), ["amd64", "arm64"]);
    let image = format!("{REGISTRY}/team/pullgate:{VERSION}");
    assert_eq!(docker.run(&format!("run --rm {image} --version")), format!("pullgate {VERSION}"));
    let chart = format!("helm template oci://{REGISTRY}/team/charts/pullgate --version {VERSION}");
    assert_mentions(&trusting(sandbox.command(&chart)).succeeds(), &[&image]);
    let checked = shell(&sandbox, "cd dist && sha256sum --check SHA256SUMS");
    assert_mentions(&checked, &["amd64-image.tar: OK", "arm64-image.tar: OK", ".tgz: OK"]);
}
