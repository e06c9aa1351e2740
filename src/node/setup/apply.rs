//! `setup --apply` and `--undo`: changing a node's `hosts.toml` files, and saying what that cannot reach.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::address::Address;
use super::args::SetupArgs;
use super::containerd::{CA_NAME, hosts_files};
use super::k3s;
use super::marked::HostsDir;
use super::plan::Plan;
use super::request::SetupRequest;
use crate::node::containerd::{self, Config, DEFAULT_CONFIG_PATH, HOSTS_FILE, Release, Runtime};
use crate::node::{Node, standby};
use crate::oci::Host;
use crate::telemetry::diagnosis::Check;

pub fn apply(args: &SetupArgs, request: &SetupRequest) -> Result<Plan> {
    let (mut node, hosts_dir) = locate(args, request)?;
    let directory = HostsDir::new(node.path(&hosts_dir), args.owner.as_deref());
    let directory = if request.identity.header.is_some() { directory.for_root_only() } else { directory };
    for path in request.identity.certificate.iter().flat_map(|(cert, key)| [cert, key]) {
        // containerd fails every pull if one is missing.
        ensure!(node.path(path).symlink_metadata().is_ok(), "the node has no {path}; nothing was written");
    }
    let mut plan = Plan::default();
    let request = &without_silent_standby(args, request, &mut plan);
    ensure!(
        directory.path.parent().is_some_and(Path::is_dir),
        "there is no directory above {}: is this the right target for the node? If so, pass --hosts-dir",
        directory.path.display()
    );
    directory.prepare()?;

    let mut written = Vec::new();
    if let Some(pem) = &request.ca {
        let path = directory.write(Path::new(CA_NAME), pem)?;
        written.push(path.with_context(|| format!("{hosts_dir}/{CA_NAME} has another owner: remove it"))?);
    }
    for file in hosts_files(request, &request.address, &hosts_dir) {
        written.extend(directory.write(&Path::new(&file.registry).join(HOSTS_FILE), &file.content)?);
    }
    note_files(&mut plan, "Wrote", &written);
    written.push(directory.own_mark());
    note_files(&mut plan, "Removed", &directory.remove_except(&written)?);

    let file = Path::new(&hosts_dir).with_file_name("config.toml");
    let config = Config::read(&node, &file);
    // Which release runs here cannot be seen from a pod.
    let missed = |config: &Config| config.missed_by(Release::V1).or_else(|| config.missed_by(Release::V2));
    plan.notes.extend(config.as_ref().ok().and_then(missed).map(|why| format!("Beware: {why}.")));
    plan.warnings.extend(config_path_warnings(config, &file, request, &hosts_dir));
    plan.warnings.extend(hidden_default(request, &directory));
    let runtime = Runtime::named(args.target.distribution().unwrap_or("containerd"));
    let bypasses = bypasses(&mut node, runtime, request, &directory)?;
    for Check { name, detail, .. } in &bypasses {
        plan.warnings
            .push(format!("{name} has a directory of another owner's, which is left alone: {detail}"));
    }
    match args.target.distribution() {
        _ if bypasses.is_empty() => {}
        Some(distribution) => {
            let mirrors = bypasses.into_iter().map(|check| check.name).collect();
            k3s::add_remedy(&mut plan, &SetupRequest { mirrors, ..request.clone() }, distribution);
        }
        None => plan.note(format!(
            "For each directory in a warning: remove it and run this again, or put [host.\"{}\"] first in its \
             {HOSTS_FILE}.",
            request.address
        )),
    }
    Ok(plan)
}

pub fn undo(args: &SetupArgs, request: &SetupRequest) -> Result<Plan> {
    let (node, hosts_dir) = locate(args, request)?;
    let directory = HostsDir::new(node.path(hosts_dir), args.owner.as_deref());
    let (mut plan, removed) = (Plan::default(), directory.clear()?);
    note_files(&mut plan, "Removed", &removed);
    if removed.is_empty() {
        plan.note(format!(
            "Nothing in {} was written by --apply with the same --owner, which a file's first line shows.",
            directory.path.display()
        ));
    }
    Ok(plan)
}

fn without_silent_standby(args: &SetupArgs, request: &SetupRequest, plan: &mut Plan) -> SetupRequest {
    let mut request = request.clone();
    let is_silent = |it: &mut Address| args.probe_standby && standby::drops_packets(&it.host, it.https);
    if let Some(standby) = request.standby.take_if(is_silent) {
        plan.warnings.push(format!(
            "the standby {standby} is left out, because {}. Let this node reach it, and run this again",
            standby::COST_OF_SILENCE
        ));
    }
    request
}

/// The node, and the directory of its `hosts.toml` files as it names it.
fn locate(args: &SetupArgs, request: &SetupRequest) -> Result<(Node, String)> {
    let usual = args.target.hosts_dir().context("--apply and --undo are for containerd, k3s and rke2")?;
    let hosts_dir = args.hosts_dir.as_ref().map_or(usual, |given| given.trim_end_matches('/').into());
    // It is written into TOML strings, and `config_path` is a list with colons.
    ensure!(
        hosts_dir.starts_with('/') && !hosts_dir.contains(['"', '\\', ':']),
        "--hosts-dir must be one absolute path"
    );
    let is_plain = |owner: &str| owner.chars().all(|it| it.is_ascii_alphanumeric() || "/._-".contains(it));
    ensure!(args.owner.as_deref().is_none_or(is_plain), "--owner may have only letters, digits and / . _ -");
    ensure!(args.node_root.is_dir(), "--node-root {} is not a directory", args.node_root.display());
    let node = Node::new(args.node_root.clone(), vec![request.address.host.clone()]);
    let path = node.path(&hosts_dir);
    if let Ok(target) = path.read_link() {
        // Below another root, an absolute link leads out of the node's files.
        ensure!(
            path.is_dir() && (target.is_relative() || args.node_root == Path::new("/")),
            "{hosts_dir} is a link to {}, which cannot be followed from here: pass the directory itself as \
             --hosts-dir (node.hostsDir in the chart)",
            target.display()
        );
    }
    Ok((node, hosts_dir))
}

fn note_files(plan: &mut Plan, verb: &str, files: &[PathBuf]) {
    files.iter().for_each(|file| plan.note(format!("{verb} {}", file.display())));
}

/// Why containerd may not read `hosts_dir`, or the directories after it, going by the `config.toml` beside it.
fn config_path_warnings(
    config: Result<Config>,
    file: &Path,
    request: &SetupRequest,
    hosts_dir: &str,
) -> Vec<String> {
    let config_path = config.map(|it| containerd::config_path(&it.registry(Release::V2_3)).map(String::from));
    let config = file.display();
    let advice = format!("set config_path = \"{hosts_dir}\", a single path, and restart containerd");
    let is_ours = |path: &str| Path::new(path) == Path::new(hosts_dir);
    let (warning, paths) = match config_path {
        Ok(Some(path)) if is_ours(&path) => return Vec::new(),
        Ok(Some(paths)) if paths.contains(':') => {
            (format!("{config} {}: {advice}", containerd::LIST_WARNING), paths)
        }
        Ok(Some(path)) => (
            format!(
                "every pull goes past pullgate, because {config} has config_path = {path:?}: pass that as --hosts-dir"
            ),
            path,
        ),
        Ok(None) => (
            format!(
                "{config} sets no config_path, so every pull may go past pullgate, with containerd 2.2 too: {advice}"
            ),
            DEFAULT_CONFIG_PATH.into(),
        ),
        Err(error) => (
            format!("containerd may have no config_path ({error:#}). If pulls go past pullgate, {advice}"),
            DEFAULT_CONFIG_PATH.into(),
        ),
    };
    // A pod does not see these directories, so they cannot be listed.
    let later = paths.split(':').skip_while(|path| !is_ours(path)).skip(1).filter(|path| !path.is_empty());
    let registries = request.mirrors_or(&["any registry"]).join(", ");
    let hidden = later.map(|path| {
        format!(
            "{path} is no longer read for {registries}, as containerd stops at the first directory that applies: \
             copy any certificates or {HOSTS_FILE} files that pulls need from there to {hosts_dir}"
        )
    });
    [warning].into_iter().chain(hidden).collect()
}

/// A warning for each registry whose directory, made here, keeps another owner's `_default` from applying to it.
fn hidden_default(request: &SetupRequest, directory: &HostsDir) -> Vec<String> {
    let is_ours = |registry: &str| directory.is_marked(&directory.path.join(registry).join(HOSTS_FILE));
    let is_hiding = |registry: &&String| {
        is_ours(registry) && directory.path.join("_default").is_dir() && !is_ours("_default")
    };
    let warning = |registry| {
        format!(
            "{registry} no longer gets the mirrors and certificates in another owner's _default: if its pulls \
             need them, give them to pullgate in its registries.yaml"
        )
    };
    request.mirrors.iter().filter(is_hiding).map(warning).collect()
}

/// The registries asked for that another owner's directory keeps from reaching pullgate first and unchanged.
fn bypasses(
    node: &mut Node,
    runtime: Runtime,
    request: &SetupRequest,
    hosts_dir: &HostsDir,
) -> Result<Vec<Check>> {
    // pullgate takes names such as `localhost:5000` for its own.
    let is_upstream =
        |host: Host| host != request.address.host && !host.is_loopback() && !host.is_localhost_name();
    let mut found: Vec<Check> = Vec::new();
    for directory in containerd::registry_directories(&hosts_dir.path)? {
        let file = directory.join(HOSTS_FILE);
        let check = containerd::examine_directory(node, runtime, &directory);
        let is_asked_for = if request.mirrors.is_empty() {
            check.name == "*" || check.name.parse().is_ok_and(is_upstream)
        } else {
            request.mirrors.contains(&check.name)
        };
        if is_asked_for && !check.is_ok() && !hosts_dir.is_marked(&file) {
            found.push(check);
        }
    }
    Ok(found)
}
