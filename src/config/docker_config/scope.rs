//! The hosts and repositories that a key of a Docker config stands for.

use std::cmp::Reverse;

use crate::oci::Host;

/// Where `docker login` keeps Docker Hub's login.
const HUB_KEY: &str = "https://index.docker.io/v1/";

#[derive(Clone, Debug)]
pub struct Scope {
    /// The kubelet lets `*` stand for any part of a label.
    name: String,
    port: Option<String>,
    path: String,
    /// Whether it is the key that Docker looks for before it tries other spellings.
    is_usual: bool,
    is_url: bool,
}

impl Scope {
    pub fn new(key: &str) -> Self {
        let key = key.trim().to_ascii_lowercase();
        let rest = key.split_once("://").map_or(&*key, |(_, rest)| rest);
        let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
        let host = authority.rsplit('@').next().unwrap_or_default();
        let host = host.parse().map_or_else(|_| host.to_owned(), |host: Host| host.canonical().to_string());
        let (name, port) = match host.rsplit_once(':') {
            Some((name, port)) if !host.ends_with(']') => (name, Some(port)),
            _ => (&*host, None),
        };
        let path = path.trim_start_matches('/');
        let after_version = path.strip_prefix("v1").or(path.strip_prefix("v2"));
        let path = after_version.filter(|rest| rest.is_empty() || rest.starts_with('/')).unwrap_or(path);
        Self {
            is_usual: key == if host == "docker.io" { HUB_KEY } else { &host },
            is_url: key.contains("://"),
            name: name.into(),
            port: port.map(String::from),
            path: path.trim_start_matches('/').into(),
        }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Lower is more specific.
    pub fn rank(&self) -> impl Ord + use<> {
        (self.name.contains('*'), Reverse(self.name.clone()), Reverse(self.path.len()))
    }

    pub fn is_usual(&self) -> bool {
        self.is_usual
    }

    pub fn is_url(&self) -> bool {
        self.is_url
    }

    /// Whether the host fits, and the path is made of the repository's first parts.
    pub fn covers(&self, host: &Host, repository: &str) -> bool {
        let rest = repository.strip_prefix(self.path.trim_end_matches('/'));
        self.fits(host)
            && rest.is_some_and(|rest| self.path.is_empty() || rest.is_empty() || rest.starts_with('/'))
    }

    /// The kubelet's test, in which a path may end in the middle of a part.
    pub fn is_prefix_of(&self, host: &Host, repository: &str) -> bool {
        self.fits(host) && repository.starts_with(&self.path)
    }

    /// Docker's test, which ignores the path. For Docker Hub it takes only the usual key.
    pub fn is_on(&self, host: &Host) -> bool {
        !host.is_docker_hub() && self.name == host.name() && self.fits(host)
    }

    fn fits(&self, host: &Host) -> bool {
        let host = host.clone().canonical();
        let (wanted, actual) = (self.name.split('.'), host.name().split('.'));
        self.port == host.port().map(|port| port.to_string())
            && wanted.clone().count() == actual.clone().count()
            && wanted.zip(actual).all(|(wanted, actual)| matches_glob(wanted, actual))
    }
}

fn matches_glob(glob: &str, label: &str) -> bool {
    let Some((start, rest)) = glob.split_once('*') else { return glob == label };
    let (middle, end) = rest.rsplit_once('*').unwrap_or(("", rest));
    let between = label.strip_prefix(start).and_then(|label| label.strip_suffix(end));
    between
        .and_then(|text| middle.split('*').try_fold(text, |text, part| Some(text.split_once(part)?.1)))
        .is_some()
}
