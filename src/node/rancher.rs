//! k3s and RKE2, which write their containerd's files from `registries.yaml` each time they start.

use anyhow::Result;
use serde_json::{Map, Value};

use super::containerd::{self, HOSTS_DIR};
use super::{GOES_PAST, Mirror, Node, list};
use crate::config::{Registries, read_text};
use crate::telemetry::diagnosis::Check;

pub struct Distribution {
    hosts_dir: String,
    registries_file: String,
    /// The socket of the runtime that it uses in place of its own containerd.
    pub external_runtime: Option<String>,
}

impl Distribution {
    pub fn find(node: &Node, name: &str) -> Option<Self> {
        let (usual_data, directory) = (format!("/var/lib/rancher/{name}"), format!("/etc/rancher/{name}"));
        if !node.has(&format!("{usual_data}/agent")) && !node.has(&directory) {
            return None;
        }
        let drop_ins = list(&node.path(format!("{directory}/config.yaml.d"))).unwrap_or_default();
        let drop_ins = drop_ins
            .into_iter()
            .filter(|file| file.extension().is_some_and(|it| it == "yaml" || it == "yml"));
        let files = [node.path(format!("{directory}/config.yaml"))].into_iter().chain(drop_ins);
        let documents =
            files.filter_map(|file| serde_saphyr::from_str::<Value>(&read_text(&file).ok()?).ok());
        let settings: Map<_, _> = documents.filter_map(|it| it.as_object().cloned()).flatten().collect();
        let text = |key: &str| settings.get(key)?.as_str().filter(|it| !it.is_empty()).map(String::from);
        let uses_docker = settings.get("docker").is_some_and(|it| *it == true || *it == "true");
        Some(Self {
            hosts_dir: format!("{}/agent{HOSTS_DIR}", text("data-dir").unwrap_or(usual_data)),
            registries_file: text("private-registry").unwrap_or(format!("{directory}/registries.yaml")),
            external_runtime: text("container-runtime-endpoint")
                .or(uses_docker.then(|| "cri-dockerd".into())),
        })
    }
}

pub fn usual_hosts_dir(distribution: &str) -> String {
    format!("/var/lib/rancher/{distribution}/agent{HOSTS_DIR}")
}

/// What counts is the files that `name` wrote when it last started. Its `registries.yaml` says what the next start
/// will bring.
pub fn examine(node: &mut Node, name: &'static str) -> Result<Option<Vec<Check>>> {
    let Some(Distribution { hosts_dir, registries_file, external_runtime: None }) =
        Distribution::find(node, name)
    else {
        return Ok(None);
    };
    let mut checks = containerd::embedded(node, name, &hosts_dir)?;
    let path = node.path(registries_file);
    let registries = match Registries::default().with_file(&path) {
        Ok((registries, _)) => registries,
        // One that names files of the node's cannot always be read from elsewhere.
        Err(error) => {
            let advice = format!("if the mistake is real, correct it before {name} next starts");
            let check = Check::warning(
                "registries.yaml",
                format!("not compared with the hosts files: {error:#}"),
                advice,
            );
            checks.splice(..0, path.exists().then_some(check));
            return Ok(Some(checks));
        }
    };

    let named = registries.mirrors.iter().map(|(registry, mirror)| (registry.as_str(), mirror));
    let mut mirrors: Vec<_> = named.chain(registries.wildcard.iter().map(|mirror| ("*", mirror))).collect();
    mirrors.sort_by_key(|(registry, _)| *registry);
    let file = path.display();
    for (registry, mirror) in mirrors {
        let Some(first) = mirror.endpoints.first() else { continue };
        let found: Vec<_> = checks.iter().filter(|check| check.name == registry).collect();
        let (is_ok, is_all_ok) = (found.iter().any(|it| it.is_ok()), found.iter().all(|it| it.is_ok()));
        if !Mirror::parse(first.as_str()).is_some_and(|first| node.is_pullgate(&first)) {
            let detail = format!("{file} sends it to {first} from the next start of {name}");
            checks.extend(is_all_ok.then(|| Check::warning(registry, detail, node.setup_advice(name))));
        } else if found.iter().all(|check| check.detail.starts_with(GOES_PAST)) {
            let detail = format!("{file} sends it to pullgate, but {hosts_dir} does not");
            checks.retain(|check| check.name != registry);
            checks.push(Check::failed(
                registry,
                detail,
                format!("restart {name}, which reads that file only when it starts"),
            ));
        } else if is_ok && is_all_ok && !mirror.rewrites.is_empty() {
            let detail = format!("{file} rewrites names before pullgate sees them");
            checks.push(Check::warning(registry, detail, "keep rewrites on pullgate alone, lest both apply"));
        }
    }
    Ok(Some(checks))
}
