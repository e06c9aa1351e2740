//! Reads `registries.yaml`, the format of k3s and RKE2.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::anyhow;
use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;

use super::text::read_text;
use super::tls::read_certificates;
use super::yaml::{self, Entry, Node, Remark};
use super::{Credentials, Endpoint, HostConfig, Identity, Mirror, Registries, Secret, TlsSettings};
use crate::oci::Host;

impl Registries {
    /// The file's meaning, and warnings about what it probably does not mean.
    pub fn load(path: &Path) -> anyhow::Result<(Self, Vec<String>)> {
        Self::parse(&read_text(path)?, path)
    }

    pub fn parse(text: &str, path: &Path) -> anyhow::Result<(Self, Vec<String>)> {
        let located = |remark: Remark| format!("{}:{}: {}", path.display(), remark.line, remark.message);
        let mut reader = Reader { directory: path.parent().unwrap_or(path), warnings: Vec::new() };
        let registries =
            yaml::parse(text).and_then(|root| reader.file(&root)).map_err(|e| anyhow!(located(e)))?;
        reader.warnings.sort_by_key(|warning| warning.line);
        Ok((registries, reader.warnings.into_iter().map(located).collect()))
    }
}

struct Reader<'a> {
    /// Relative paths start here.
    directory: &'a Path,
    warnings: Vec<Remark>,
}

impl Reader<'_> {
    fn warn(&mut self, line: u64, message: impl std::fmt::Display) {
        self.warnings.push(Remark::new(line, message));
    }

    /// The values of the `known` keys of a mapping. k3s ignores other keys, so they only get a warning.
    fn fields<'n, const N: usize>(
        &mut self,
        node: &'n Node,
        what: &str,
        known: [&str; N],
    ) -> Result<[Option<&'n Node>; N], Remark> {
        let mut found = [None; N];
        for entry in node.entries(what)? {
            match known.iter().position(|key| *key == entry.key) {
                Some(index) => found[index] = Some(&entry.node),
                None => {
                    // `password:secret`, without the space, is all key.
                    let key = entry.key.split([':', '=']).next().unwrap_or_default();
                    let nearest = nearest(key, known).unwrap_or_default();
                    let stray_value = what == "auth" && strsim::levenshtein(key, nearest) > 4;
                    let key = if stray_value { String::new() } else { format!(" {key:?}") };
                    self.warn(
                        entry.line,
                        format!("unknown key{key} in {what} is ignored; did you mean {nearest:?}?"),
                    );
                }
            }
        }
        Ok(found)
    }

    fn file(&mut self, root: &Node) -> Result<Registries, Remark> {
        let [mirrors, configs, auths] = self.fields(root, "the file", ["mirrors", "configs", "auths"])?;
        let mut registries = Registries::default();
        for entry in entries(mirrors, "mirrors")? {
            self.add_mirror(entry, &mut registries)?;
        }
        for entry in entries(configs, "configs")? {
            self.add_config(entry, &mut registries)?;
        }
        for entry in entries(auths, "auths")? {
            self.warn(entry.line, "auths is deprecated; move this to configs.<host>.auth");
            let credentials = self.auth(&entry.node)?;
            let config = Arc::make_mut(registries.configs.entry(host_key(entry)?).or_default());
            config.credentials = config.credentials.take().or(credentials);
        }
        Ok(registries)
    }

    fn add_mirror(&mut self, entry: &Entry, registries: &mut Registries) -> Result<(), Remark> {
        let mirror = self.mirror(entry)?;
        if entry.key == "*" {
            registries.wildcard = Some(mirror);
            return Ok(());
        }
        let host = host_key(entry)?;
        let registry = host.clone().canonical();
        if registries.mirrors.contains_key(&registry) {
            self.warn(entry.line, format!("{registry} is listed more than once; only one entry is used"));
            // k3d adds Docker Hub under its URL; the entry that k3s reads is the one that counts.
            if entry.key != registry.as_str() {
                return Ok(());
            }
        }
        registries.mirrors.insert(registry, mirror);
        Ok(())
    }

    fn mirror(&mut self, entry: &Entry) -> Result<Mirror, Remark> {
        let [endpoints, rules] = self.fields(&entry.node, "a mirror", ["endpoint", "rewrite"])?;
        let mut mirror = Mirror::default();
        for node in endpoints.map_or(&[][..], Node::items) {
            let Some(text) = node.text("an endpoint")? else { continue };
            let endpoint: Endpoint = text.parse().map_err(|why| Remark::new(node.line, why))?;
            if endpoint.lacks_api_root() {
                let advice = "its path replaces /v2; write a namespace as https://host/v2/namespace";
                self.warn(node.line, format!("{endpoint} has no /v2, because {advice}"));
            }
            if !mirror.endpoints.contains(&endpoint) {
                mirror.endpoints.push(endpoint);
            }
        }
        for rule in entries(rules, "rewrite")? {
            let replacement = rule.node.text("a replacement")?.unwrap_or_default();
            let added = mirror.rewrites.push(&rule.key, replacement);
            added.map_err(|why| Remark::new(rule.line, format!("rewrite rule \"{}\": {why}", rule.key)))?;
        }
        if mirror.endpoints.is_empty() && !mirror.rewrites.is_empty() {
            self.warn(entry.line, "rewrites apply only to listed endpoints, and this mirror lists none");
        }
        Ok(mirror)
    }

    fn add_config(&mut self, entry: &Entry, registries: &mut Registries) -> Result<(), Remark> {
        if entry.key == "*" {
            self.warn(entry.line, "configs.\"*\" is ignored, as in k3s; name each endpoint's host");
            return Ok(());
        }
        let host = host_key(entry)?;
        let [auth, tls] = self.fields(&entry.node, "a configs entry", ["auth", "tls"])?;
        let config = HostConfig {
            credentials: auth.map(|node| self.auth(node)).transpose()?.flatten(),
            tls: tls.map(|node| self.tls(node)).transpose()?.map(Arc::new),
        };
        let bare = registries.endpoints().map(Endpoint::host).map(Host::as_str);
        if let Some(nearest) = nearest(host.as_str(), bare)
            && !registries.endpoints().any(|endpoint| endpoint.is_on(&host))
        {
            // Settings put under a registry's name were usually meant for its mirror.
            let own_mirror =
                registries.mirrors.get(&host.clone().canonical()).and_then(|m| m.endpoints.first());
            let meant = own_mirror.map_or(nearest, |endpoint| endpoint.host().as_str());
            let effect = "so it applies only when that host is asked directly";
            self.warn(
                entry.line,
                format!("configs key {host} matches no endpoint, {effect}; did you mean {meant}?"),
            );
        }
        if registries.configs.insert(host.clone(), Arc::new(config)).is_some() {
            return Err(Remark::new(entry.line, format!("{host} is under configs twice; merge the entries")));
        }
        Ok(())
    }

    fn auth(&mut self, node: &Node) -> Result<Option<Credentials>, Remark> {
        let keys = ["username", "password", "auth", "identity_token", "identitytoken"];
        let [username, password, encoded, token, json_token] = self.fields(node, "auth", keys)?;
        let (username, password) = (text(username, "username")?, text(password, "password")?);
        let login = |username: &str, password: &str| Credentials::Password {
            username: username.to_owned(),
            password: Secret::new(password),
        };
        // The order is containerd's.
        if let Some(username) = username {
            if password.is_none() {
                self.warn(node.line, "the password is empty; put one that starts with # or ! in quotes");
            }
            return Ok(Some(login(username, password.unwrap_or_default())));
        }
        if let Some(token) = text(token.or(json_token), "identity_token")? {
            return Ok(Some(Credentials::IdentityToken(Secret::new(token.trim()))));
        }
        if let Some((node, base64)) = encoded.zip(text(encoded, "auth")?) {
            let base64: String = base64.split_whitespace().collect();
            let decoded = STANDARD_NO_PAD.decode(base64.trim_end_matches('=')).ok();
            let decoded = decoded.and_then(|bytes| String::from_utf8(bytes).ok()).unwrap_or_default();
            // `echo user:password | base64` leaves a line break.
            let pair = decoded.trim_end_matches(['\r', '\n']).split_once(':');
            let pair =
                pair.ok_or_else(|| Remark::new(node.line, "auth must be the base64 of user:password"))?;
            return Ok(Some(login(pair.0, pair.1)));
        }
        match password {
            Some(_) => Err(Remark::new(node.line, "there is a password but no username")),
            None => Ok(None),
        }
    }

    fn tls(&mut self, node: &Node) -> Result<TlsSettings, Remark> {
        let keys = ["ca_file", "cert_file", "key_file", "insecure_skip_verify"];
        let [authorities, certificate, key, skip_verify] = self.fields(node, "tls", keys)?;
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

    fn path(&self, node: Option<&Node>, what: &str) -> Result<Option<(u64, PathBuf)>, Remark> {
        Ok(node.zip(text(node, what)?).map(|(node, path)| (node.line, self.directory.join(path))))
    }
}

fn entries<'n>(node: Option<&'n Node>, what: &str) -> Result<&'n [Entry], Remark> {
    node.map_or(Ok(&[]), |node| node.entries(what))
}

fn text<'n>(node: Option<&'n Node>, what: &str) -> Result<Option<&'n str>, Remark> {
    node.map_or(Ok(None), |node| node.text(what))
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

fn nearest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    candidates.into_iter().min_by_key(|candidate| (strsim::damerau_levenshtein(word, candidate), *candidate))
}

#[cfg(test)]
mod tests;
