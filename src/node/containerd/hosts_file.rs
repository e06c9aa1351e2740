//! One `hosts.toml`, read as containerd reads it.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use toml::{Table, Value};

use super::config_file::Release;
use crate::node::{API_ROOT, Mirror, Node, parse_toml, texts};

const CAPABILITIES: [&str; 4] = ["pull", "resolve", "push", "referrers"];

#[derive(Default)]
pub struct HostsFile {
    pub first_line: String,
    /// In the order in which they are tried, without the registry itself.
    pub hosts: Vec<HostEntry>,
    pub has_server_key: bool,
    /// What makes releases before this one discard the file.
    pub needs: Option<(Release, &'static str)>,
}

pub struct HostEntry {
    pub mirror: Mirror,
    capabilities: Vec<String>,
    /// Whether the containerd of k3s and RKE2 would rewrite names for it.
    pub has_rewrites: bool,
    /// Its certificates and keys.
    pub files: Vec<PathBuf>,
}

impl HostEntry {
    pub fn can(&self, capability: &str) -> bool {
        self.capabilities.is_empty() || self.capabilities.iter().any(|it| it == capability)
    }
}

impl HostsFile {
    /// An error means that containerd ignores the file.
    pub fn read(node: &Node, file: &Path) -> Result<Self> {
        let name = file.display();
        // containerd takes no other encoding, so nothing is decoded for it here.
        let bytes = fs::read(file).with_context(|| format!("cannot read {name}"))?;
        let text = String::from_utf8(bytes)
            .ok()
            .filter(|text| !text.starts_with('\u{feff}') && !text.contains('\0'));
        let text = text.with_context(|| format!("{name} is not UTF-8 without a byte-order mark"))?;
        let top = parse_toml(&text, file)?;
        Self::from_table(node, file, &text, &top).with_context(|| name.to_string())
    }

    fn from_table(node: &Node, file: &Path, text: &str, top: &Table) -> Result<Self> {
        check_settings(top)?;
        let mut hosts = Vec::new();
        for (url, settings) in top.get("host").and_then(Value::as_table).into_iter().flatten() {
            let settings = settings.as_table().context("each host must be a table, as in [host.\"URL\"]")?;
            check_settings(settings)?;
            let has_header =
                text.lines().any(|line| line.trim_start().starts_with('[') && line.contains(url));
            ensure!(has_header, "containerd 2 finds only hosts that have a [host.\"URL\"] line");
            hosts.push(host_entry(node, file, url, settings)?);
        }
        if let Some(url) = top.get("server").and_then(Value::as_str).filter(|url| !url.is_empty()) {
            hosts.push(host_entry(node, file, url, top)?);
        }
        let needs = if hosts.iter().any(|host| host.capabilities.iter().any(|it| it == "referrers")) {
            Some((Release::V2_2, "before 2.2, containerd ignores a file with the capability \"referrers\""))
        } else {
            let why = "containerd 1.6, and 1.7 until its last releases, ignore a file without a [host] line";
            (!top.contains_key("host")).then_some((Release::V2, why))
        };
        let first_line = text.lines().next().unwrap_or_default().into();
        Ok(Self { first_line, hosts, has_server_key: top.contains_key("server"), needs })
    }
}

fn check_settings(settings: &Table) -> Result<()> {
    let is_list_of = |value: &Value, is_item: &dyn Fn(&Value) -> bool| {
        value.as_array().is_some_and(|items| items.iter().all(is_item))
    };
    let is_texts = |value: &Value| value.is_str() || is_list_of(value, &Value::is_str);
    let is_pair = |value: &Value| is_texts(value) && value.as_array().is_none_or(|pair| pair.len() == 2);
    for (key, value) in settings {
        let (is_right, expected) = match key.as_str() {
            "server" => (value.is_str(), "one URL in quotes"),
            "host" => (value.is_table(), "tables, as in [host.\"URL\"]"),
            "capabilities" => (is_list_of(value, &Value::is_str), "a list, as in [\"pull\", \"resolve\"]"),
            "skip_verify" | "override_path" => (value.is_bool(), "true or false, without quotes"),
            "ca" => (is_texts(value), "a path or a list of paths"),
            "client" => {
                (value.is_str() || is_list_of(value, &is_pair), "a path, or a list of paths or pairs")
            }
            "header" => (value.as_table().is_some_and(|it| it.values().all(is_texts)), "a table of texts"),
            "dial_timeout" => (value.as_str().is_some_and(is_go_duration), "a time such as \"2s\""),
            _ => continue,
        };
        ensure!(is_right, "{key} must be {expected}");
    }
    let is_known = |name: &&str| CAPABILITIES.iter().any(|known| name.eq_ignore_ascii_case(known));
    match texts(settings.get("capabilities")).find(|name| !is_known(name)) {
        Some(unknown) => bail!("{unknown:?} is no capability"),
        None => Ok(()),
    }
}

fn is_go_duration(text: &str) -> bool {
    let is_number = |c: char| c.is_ascii_digit() || c == '.';
    let is_unit = |unit| ["", "ns", "us", "µs", "ms", "s", "m", "h"].contains(&unit);
    matches!(text, "" | "0")
        || (text.starts_with(is_number) && !text.ends_with(is_number) && text.split(is_number).all(is_unit))
}

fn host_entry(node: &Node, file: &Path, url: &str, settings: &Table) -> Result<HostEntry> {
    let is_set = |key| settings.get(key).and_then(Value::as_bool) == Some(true);
    // The URL may hold a password.
    let mut mirror =
        Mirror::parse(url).context("a host or server is no URL, such as \"http://HOST:PORT\" in quotes")?;
    if !is_set("override_path") && !mirror.path.ends_with(API_ROOT) {
        mirror.path += API_ROOT;
    }
    let files = |key| {
        let paths =
            settings.get(key).map(flattened).unwrap_or_default().into_iter().filter(|path| !path.is_empty());
        let located =
            |path: &str| if path.starts_with('/') { node.path(path) } else { file.with_file_name(path) };
        paths.map(located).collect::<Vec<_>>()
    };
    mirror.authorities = (!is_set("skip_verify")).then(|| files("ca"));
    Ok(HostEntry {
        mirror,
        capabilities: texts(settings.get("capabilities")).map(str::to_ascii_lowercase).collect(),
        has_rewrites: settings
            .get("rewrite")
            .and_then(Value::as_table)
            .is_some_and(|rules| !rules.is_empty()),
        files: [files("ca"), files("client")].concat(),
    })
}

fn flattened(value: &Value) -> Vec<&str> {
    match value {
        Value::Array(items) => items.iter().flat_map(flattened).collect(),
        _ => value.as_str().into_iter().collect(),
    }
}
