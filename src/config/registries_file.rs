//! Reads `registries.yaml`, the format of k3s and RKE2.

mod keys;
mod logins;
mod names;
mod report;
mod rules;
mod wildcard;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::bail;

use self::report::FileReport;
use super::text::read_text;
use super::tls::read_certificates;
use super::yaml::{self, Entry, Node, Remark, Value};
use super::{
    Credentials, Endpoint, Finding, HostConfig, Identity, Loaded, Mirror, Registries, Secret, Severity,
    TlsSettings,
};
use crate::oci::{Host, excerpt};

/// Anything longer is more likely a key in base64, which an error must not quote.
const MAX_PATH_BYTES: usize = 280;

impl Registries {
    /// Adds the file's meaning, and warns about what it probably does not mean.
    pub fn with_file(self, path: &Path) -> Loaded<Self> {
        self.with_text(&read_text(path)?, path)
    }

    #[cfg(any(test, fuzzing))]
    pub fn parse(text: &str, path: &Path) -> Loaded<Self> {
        Self::default().with_text(text, path)
    }

    fn with_text(self, text: &str, path: &Path) -> Loaded<Self> {
        let (registries, findings) = read(self, text, path);
        let of = |severity| findings.iter().filter(move |finding| finding.severity == severity);
        if let Some(error) = of(Severity::Error).next() {
            bail!("{error}");
        }
        of(Severity::Note).for_each(|note| tracing::info!("{note}"));
        Ok((registries, of(Severity::Warning).map(Finding::to_string).collect()))
    }

    /// All that there is to say about the file, where [`Self::with_file`] stops at the first error.
    pub fn review(self, path: &Path) -> Vec<Finding> {
        match read_text(path) {
            Ok(text) => read(self, &text, path).1,
            Err(error) => vec![Finding::unplaced(Severity::Error, error)],
        }
    }
}

fn read(registries: Registries, text: &str, path: &Path) -> (Registries, Vec<Finding>) {
    let mut reader = FileParser {
        directory: path.parent().unwrap_or(path).to_owned(),
        registries,
        ..FileParser::default()
    };
    let (document, later) = yaml::first_document(text);
    if let Some(line) = later {
        reader
            .report
            .warn(line, "all after the first --- between documents is ignored, as in k3s; remove that line");
    }
    let root = yaml::parse(document).inspect_err(|error| reader.report.show_apparent_key(error.line, text));
    let result = root.and_then(|root| reader.file(&root));
    reader.report.attempt(result);
    (reader.registries, reader.report.into_findings(text, path))
}

#[derive(Default)]
struct FileParser {
    /// Relative paths start here.
    directory: PathBuf,
    registries: Registries,
    endpoint_lines: logins::Lines,
    mirror_lines: logins::Lines,
    config_lines: logins::Lines,
    search: names::NameSearch,
    report: FileReport,
}

impl FileParser {
    /// The values of the `known` keys of a mapping. k3s ignores other keys, so they only get a warning.
    fn fields<'n, const N: usize>(
        &mut self,
        node: &'n Node,
        what: &str,
        known: [&str; N],
    ) -> Result<[Option<&'n Node>; N], Remark> {
        let mut found = [None; N];
        for entry in node.entries(what)? {
            let Some(index) = known.iter().position(|key| *key == entry.key) else {
                self.unknown_key(entry, what, &known);
                continue;
            };
            found[index] = Some(&entry.node);
            if keys::AUTH.contains(&known[index]) {
                self.report.show_key(entry.line, &entry.key);
            } else {
                self.report.show(entry.line, &entry.key);
            }
        }
        Ok(found)
    }

    fn unknown_key(&mut self, entry: &Entry, what: &str, known: &[&str]) {
        // `password:secret`, without the space, is all key.
        let key = entry.key.split([':', '=', ' ']).next().unwrap_or_default();
        let nearest = super::text::nearest(key, known.iter().copied()).unwrap_or_default();
        let advice = match keys::parent_of(key) {
            Some(_) if key == nearest => "put a colon and a space after it".into(),
            Some(parent) => format!("it belongs {parent}"),
            None => format!("did you mean {nearest:?}?"),
        };
        // A comma in an unquoted password makes a key of the rest.
        let may_be_secret = known.contains(&"auth")
            && keys::parent_of(key).is_none()
            && matches!(entry.node.value, Value::Null)
            && strsim::levenshtein(key, nearest) > 2;
        let named = if may_be_secret { String::new() } else { format!(" {:?}", excerpt(key)) };
        self.report.warn(entry.line, format!("unknown key{named} in {what} is ignored; {advice}"));
        if !may_be_secret {
            self.report.show_key(entry.line, key);
        }
    }

    /// Reads each entry of a mapping, whatever is wrong with the others.
    fn each(
        &mut self,
        node: Option<&Node>,
        what: &str,
        mut read: impl FnMut(&mut Self, &Entry) -> Result<(), Remark>,
    ) {
        let entries = node.and_then(|node| self.report.attempt(node.entries(what)));
        for entry in entries.unwrap_or_default() {
            self.report.show(entry.line, &entry.key);
            let result = read(self, entry);
            self.report.attempt(result);
        }
    }

    fn file(&mut self, root: &Node) -> Result<(), Remark> {
        let [mirrors, configs, auths] = self.fields(root, "the file", keys::FILE)?;
        self.each(mirrors, "mirrors", Self::add_mirror);
        self.each(configs, "configs", Self::add_config);
        self.each(auths, "auths", Self::add_deprecated_auth);
        wildcard::review(&self.registries, &self.mirror_lines, &self.config_lines, &mut self.report);
        logins::review(&self.registries, &self.endpoint_lines, &self.config_lines, &mut self.report);
        Ok(())
    }

    fn add_mirror(&mut self, entry: &Entry) -> Result<(), Remark> {
        if entry.key == "*" {
            self.registries.wildcard = Some(self.mirror(None, entry)?);
            return Ok(());
        }
        let Some(registry) = self.host(entry)?.map(Host::canonical) else { return Ok(()) };
        let mirror = self.mirror(Some(&registry), entry)?;
        if self.registries.mirrors.contains_key(&registry) {
            self.report
                .warn(entry.line, format!("{registry} is listed more than once; only one entry is used"));
            // k3d adds Docker Hub under its URL; the entry that k3s reads is the one that counts.
            if entry.key != registry.as_str() {
                return Ok(());
            }
        }
        self.note_spelling(entry, &registry);
        self.mirror_lines.insert(registry.clone(), entry.line);
        self.registries.mirrors.insert(registry, mirror);
        Ok(())
    }

    fn mirror(&mut self, registry: Option<&Host>, entry: &Entry) -> Result<Mirror, Remark> {
        let [endpoints, rules] = self.fields(&entry.node, "a mirror", keys::MIRROR)?;
        let mut mirror = Mirror::default();
        if let Some(Node { line, value: Value::Text(_) }) = endpoints {
            self.report.note(*line, "this is read as a list of one; k3s takes only a list, as in [\"URL\"]");
        }
        for node in endpoints.map_or(&[][..], Node::items) {
            let endpoint = self.endpoint(node);
            let endpoint = self.report.attempt(endpoint).flatten();
            mirror.endpoints.extend(endpoint.filter(|endpoint| !mirror.endpoints.contains(endpoint)));
        }
        self.each(rules, "rewrite", |reader, rule| {
            let replacement = rule.node.text("a replacement")?.unwrap_or_default();
            reader.report.show(rule.line, replacement);
            mirror.rewrites.push(&rule.key, replacement, rule.line).map_err(|why| {
                Remark::new(
                    rule.line,
                    format!("rewrite rule \"{}\": {why}; k3s would skip or misapply it", rule.key),
                )
            })
        });
        if mirror.endpoints.is_empty() && !mirror.rewrites.is_empty() {
            self.report
                .warn(entry.line, "rewrites apply only to listed endpoints, and this mirror lists none");
        }
        rules::review(registry, &mirror, &mut self.search, &mut self.report);
        Ok(mirror)
    }

    fn endpoint(&mut self, node: &Node) -> Result<Option<Endpoint>, Remark> {
        let Some(text) = node.text("an endpoint")? else { return Ok(None) };
        let plain = without_login_and_query(text);
        self.report.show(node.line, &plain);
        let endpoint: Endpoint = plain.parse().map_err(|why| Remark::new(node.line, why))?;
        if plain != text {
            let advice = format!("a login goes under configs.\"{}\".auth", endpoint.host());
            self.report
                .warn(node.line, format!("an endpoint's login or query is ignored, as in k3s; {advice}"));
        }
        if endpoint.lacks_api_root() {
            let advice = "its path replaces /v2; write a namespace as https://host/v2/namespace";
            self.report.warn(node.line, format!("{endpoint} has no /v2, because {advice}"));
        }
        self.endpoint_lines.entry(endpoint.host().clone()).or_insert(node.line);
        Ok(Some(endpoint))
    }

    fn add_config(&mut self, entry: &Entry) -> Result<(), Remark> {
        if entry.key == "*" {
            // The rest of the file works without this entry.
            if let Err(Remark { line, message }) = self.add_wildcard_config(entry) {
                self.report.warn(line, format!("configs.\"*\" is ignored: {message}"));
            }
            return Ok(());
        }
        let Some(host) = self.host(entry)? else { return Ok(()) };
        self.note_spelling(entry, &if host.is_docker_hub() { Host::docker_hub_api() } else { host.clone() });
        let [auth, tls] = self.fields(&entry.node, "a configs entry", keys::CONFIG)?;
        let (credentials, tls) = (auth.map(|node| self.auth(node)), tls.map(|node| self.tls(node)));
        let config = HostConfig {
            credentials: credentials.and_then(|result| self.report.attempt(result)).flatten(),
            tls: tls.and_then(|result| self.report.attempt(result)).map(Arc::new),
        };
        if self.registries.configs.contains_key(&host) {
            self.report.warn(entry.line, format!("{host} is under configs twice; only one entry is used"));
            // The entry that k3s reads is the one that counts.
            if entry.key != host.as_str() {
                return Ok(());
            }
        }
        self.config_lines.insert(host.clone(), entry.line);
        self.registries.configs.insert(host, Arc::new(config));
        Ok(())
    }

    fn add_wildcard_config(&mut self, entry: &Entry) -> Result<(), Remark> {
        let [auth, tls] = self.fields(&entry.node, "a configs entry", keys::CONFIG)?;
        if auth.is_some_and(|node| !matches!(self.auth(node), Ok(None))) {
            let advice = "put it under the host that it is for";
            self.report
                .warn(entry.line, format!("the login under configs.\"*\" is ignored, as in k3s; {advice}"));
        }
        let mut tls = tls.map(|node| self.tls(node)).transpose()?.unwrap_or_default();
        if std::mem::take(&mut tls.skip_verify) {
            self.report.warn(
                entry.line,
                "insecure_skip_verify under configs.\"*\" has no effect here, though k3s applies it to registries' \
                 own endpoints; set it under each host that needs it",
            );
        }
        if !tls.authorities.is_empty() || tls.identity.is_some() {
            let config = HostConfig { credentials: None, tls: Some(Arc::new(tls)) };
            self.registries.wildcard_config = Some(Arc::new(config));
        }
        Ok(())
    }

    fn add_deprecated_auth(&mut self, entry: &Entry) -> Result<(), Remark> {
        self.report.warn(entry.line, "auths is deprecated; move this to configs.<host>.auth");
        let Some(host) = self.host(entry)? else { return Ok(()) };
        let credentials = self.auth(&entry.node)?;
        let config = Arc::make_mut(self.registries.configs.entry(host).or_default());
        config.credentials = config.credentials.take().or(credentials);
        Ok(())
    }

    /// The host that a key names, or none for a key of the format that is indented wrongly.
    fn host(&mut self, entry: &Entry) -> Result<Option<Host>, Remark> {
        let Some(parent) = keys::parent_of(&entry.key) else { return host_key(entry).map(Some) };
        self.report.show_key(entry.line, &entry.key);
        self.report.warn(
            entry.line,
            format!("{:?} is ignored where a host should be; it belongs {parent}", entry.key),
        );
        Ok(None)
    }

    fn note_spelling(&mut self, entry: &Entry, meant: &Host) {
        if entry.key != meant.as_str() {
            self.report.note(entry.line, format!("this is read as {meant}; k3s needs it written exactly so"));
        }
    }

    fn auth(&mut self, node: &Node) -> Result<Option<Credentials>, Remark> {
        let [username, password, encoded, token, json_token] = self.fields(node, "auth", keys::AUTH)?;
        let (username, password) = (text(username, "username")?, text(password, "password")?);
        let login = |username: &str, password: &str| Credentials::Password {
            username: username.to_owned(),
            password: Secret::new(password),
        };
        if let Some(node) = json_token {
            self.report.note(node.line, "k3s knows this key only as identity_token");
        }
        // The order is containerd's.
        if let Some(username) = username {
            if password.is_none() {
                self.report
                    .warn(node.line, "the password is empty; put one that starts with # or ! in quotes");
            }
            return Ok(Some(login(username, password.unwrap_or_default())));
        }
        if let Some(token) = text(token.or(json_token), "identity_token")? {
            return Ok(Some(Credentials::IdentityToken(Secret::new(token.trim()))));
        }
        if let Some((node, base64)) = encoded.zip(text(encoded, "auth")?) {
            let malformed = || Remark::new(node.line, "auth must be the base64 of user:password");
            return Credentials::from_base64(base64).map(Some).ok_or_else(malformed);
        }
        match password {
            Some(_) => Err(Remark::new(node.line, "there is a password but no username")),
            None => Ok(None),
        }
    }

    fn tls(&mut self, node: &Node) -> Result<TlsSettings, Remark> {
        let [authorities, certificate, key, skip_verify] = self.fields(node, "tls", keys::TLS)?;
        let mut settings = TlsSettings::default();
        if let Some((line, path)) = self.path(authorities, "ca_file")? {
            settings.authorities = read_certificates(&path).map_err(|error| Remark::new(line, error))?;
        }
        settings.identity = match (self.path(certificate, "cert_file")?, self.path(key, "key_file")?) {
            (Some((line, certificate)), key) => {
                // One file may hold both.
                let key = key.as_ref().map_or(&certificate, |(_, key)| key);
                Some(Identity::read(&certificate, key).map_err(|error| Remark::new(line, error))?)
            }
            (None, Some((line, _))) => return Err(Remark::new(line, "key_file needs a cert_file")),
            (None, None) => None,
        };
        if let Some((node, word)) = skip_verify.zip(text(skip_verify, "insecure_skip_verify")?) {
            settings.skip_verify = match word.to_ascii_lowercase().as_str() {
                "true" | "yes" | "on" | "y" => true,
                "false" | "no" | "off" | "n" => false,
                _ => return Err(Remark::new(node.line, "insecure_skip_verify must be true or false")),
            };
        }
        Ok(settings)
    }

    fn path(&mut self, node: Option<&Node>, what: &str) -> Result<Option<(u64, PathBuf)>, Remark> {
        let Some((node, written)) = node.zip(text(node, what)?) else { return Ok(None) };
        if written.contains("-----BEGIN") || written.contains('\n') || written.len() > MAX_PATH_BYTES {
            return Err(Remark::new(node.line, format!("{what} must name a file, not hold its contents")));
        }
        self.report.show(node.line, written);
        if Path::new(written).is_relative() {
            self.report
                .note(node.line, "this path starts at this file's directory; k3s needs an absolute one");
        }
        Ok(Some((node.line, self.directory.join(written))))
    }
}

fn text<'n>(node: Option<&'n Node>, what: &str) -> Result<Option<&'n str>, Remark> {
    node.map_or(Ok(None), |node| node.text(what))
}

/// An endpoint as containerd dials it. If an `@` could be part of a password, it is left for the parser to refuse.
fn without_login_and_query(url: &str) -> String {
    let (scheme, rest) = url.split_at(url.find("://").map_or(0, |start| start + "://".len()));
    let (authority, path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    if path.contains('@') {
        return url.into();
    }
    let (host, path) = (authority.rsplit('@').next(), path.split(['?', '#']).next());
    [scheme, host.unwrap_or_default(), path.unwrap_or_default()].concat()
}

/// People, and k3d, also write a host as a URL.
fn host_key(entry: &Entry) -> Result<Host, Remark> {
    let key = entry.key.trim();
    let key = key.split_once("://").map_or(key, |(_, rest)| rest);
    let (host, path) = key.split_once('/').unwrap_or((key, ""));
    if key.contains('@') {
        return Err(Remark::new(entry.line, "a key is a host, without a login"));
    }
    if !matches!(path.trim_matches('/'), "" | "v1" | "v2") {
        let advice = "a key is a host alone; use a rewrite or an endpoint's path to map a namespace";
        return Err(Remark::new(entry.line, format!("{key:?} has a path, but {advice}")));
    }
    host.parse().map_err(|error| Remark::new(entry.line, error))
}

#[cfg(test)]
mod tests;
