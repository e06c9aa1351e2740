//! Loads a policy file, and finds what in it is wrong or can have no effect.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, bail};

use super::file::parse;
use super::{ImageRule, Listed, PolicyFile};
use crate::config::yaml::Remark;
use crate::config::{Finding, ImagePattern, Loaded, Location, PolicyFlags, Severity, Watched, read_text};
use crate::oci::{Host, RemoteName, excerpt};

/// The other settings that decide whether an entry can apply. What is left at its default is not checked.
#[derive(Default)]
pub struct Surroundings {
    pub allow: Vec<ImagePattern>,
    pub deny: Vec<ImagePattern>,
    /// A server has neither `--htpasswd` nor `--client-ca`.
    pub has_no_logins: bool,
    pub anonymous_pull: bool,
    /// Every user, if they are known.
    pub users: Option<Vec<String>>,
    /// The only registries that are dialled, if they are known.
    pub registries: Option<Vec<Host>>,
    /// The upstream repositories in the data directory.
    pub stored: Vec<RemoteName>,
}

/// A policy that is replaced whenever its files change.
pub fn follow(flags: &PolicyFlags, surroundings: Surroundings) -> Result<Arc<Watched<PolicyFile>>> {
    let flags = flags.clone();
    Watched::new("policy", move || load(&flags, &surroundings))
}

/// Fails with the first error.
pub fn load(flags: &PolicyFlags, surroundings: &Surroundings) -> Loaded<PolicyFile> {
    let Some(path) = flags.file() else { return Ok(Default::default()) };
    let (policy, findings) = review(&read_text(path)?, path, surroundings);
    if let Some(error) = findings.iter().find(|finding| finding.severity == Severity::Error) {
        bail!("{error}");
    }
    Ok((policy, findings.iter().map(ToString::to_string).collect()))
}

/// The findings are in the order of their lines.
pub fn review(source: &str, path: &Path, surroundings: &Surroundings) -> (PolicyFile, Vec<Finding>) {
    let (policy, mut errors) = parse(source, path);
    if policy.users.is_some() && surroundings.has_no_logins {
        let line = source.lines().position(|line| line.to_lowercase().starts_with("users")).unwrap_or(0);
        errors.push(Remark::new(
            line as u64 + 1,
            "users needs --htpasswd or --client-ca, or nobody has a name",
        ));
    }
    let warnings = idle_rules(&policy, surroundings)
        .chain(idle_approvals(&policy))
        .chain(idle_retention(&policy))
        .chain(idle_roles(&policy, surroundings));
    let lines: Vec<&str> = source.lines().collect();
    let finding = |severity, Remark { line, message }| {
        let text = lines.get((line as usize).wrapping_sub(1)).unwrap_or(&"");
        // Someone may have pasted a private key.
        let text = if source.contains("PRIVATE KEY") { "<hidden>".into() } else { excerpt(text) };
        Finding { severity, place: Some(Location { file: path.into(), line, text }), message }
    };
    let mut findings: Vec<_> = errors.into_iter().map(|it| finding(Severity::Error, it)).collect();
    findings.extend(warnings.map(|it| finding(Severity::Warning, it)));
    findings.sort_by_key(|finding| finding.place.as_ref().map(|place| place.line));
    (policy, findings)
}

fn idle_rules(policy: &PolicyFile, surroundings: &Surroundings) -> impl Iterator<Item = Remark> {
    policy.images.iter().enumerate().filter_map(|(at, rule)| {
        let why = match policy.images[..at].iter().find(|earlier| earlier.pattern.covers(&rule.pattern)) {
            Some(ImageRule { line, pattern, .. }) => format!(
                "this rule is shadowed: {} on line {line} matches all its images first; move it above that one",
                pattern.text
            ),
            None if rule.signers.iter().any(|signer| signer.accepts_anyone()) => {
                "a subject of * accepts a signature from anyone who has an account with the issuer".into()
            }
            None => format!("this rule matches nothing {}", why_nothing_matches(&rule.pattern, surroundings)?),
        };
        Some(Remark::new(rule.line, why))
    })
}

fn why_nothing_matches(pattern: &ImagePattern, surroundings: &Surroundings) -> Option<String> {
    let Surroundings { allow, deny, registries, stored, .. } = surroundings;
    let is_unlisted =
        |host: Host| registries.as_ref().is_some_and(|all| all.iter().all(|it| it.name() != host.name()));
    if let Some(denied) = deny.iter().find(|it| it.covers(pattern)) {
        Some(format!("that is served: --deny {} refuses all of it", denied.text))
    } else if !allow.is_empty() && allow.iter().all(|it| it.is_apart_from(pattern)) {
        Some("that --allow covers".into())
    } else if stored.iter().any(|name| pattern.matches(name)) {
        None
    } else if pattern.registry().is_some_and(is_unlisted) {
        Some("that can be fetched: its registry has no endpoint, and --no-default-endpoint is set".into())
    } else {
        (!stored.is_empty()).then(|| "in the data directory; check its spelling".into())
    }
}

fn idle_approvals(policy: &PolicyFile) -> impl Iterator<Item = Remark> {
    policy.approve.by_repository.values().flatten().filter_map(|Listed { image, line, .. }| {
        let holds_tags = |rule: &ImageRule| !(rule.min_age.is_zero() && rule.frozen_tags.is_empty());
        let why = if policy.denial_of_name(&image.name, &image.reference).is_some() {
            "this digest is under deny too, which wins".into()
        } else if !policy.rule_for(&image.name).is_some_and(holds_tags) {
            format!("no minAge or frozenTags applies to {}", image.name)
        } else {
            return None;
        };
        Some(Remark::new(*line, why))
    })
}

fn idle_retention(policy: &PolicyFile) -> impl Iterator<Item = Remark> {
    policy.retention.iter().enumerate().filter_map(|(at, rule)| {
        let earlier = policy.retention[..at].iter().find(|earlier| earlier.pattern.covers(&rule.text))?;
        let why = format!(
            "this entry is shadowed: {} on line {} matches all its repositories first; move it above that one",
            earlier.text, earlier.line
        );
        Some(Remark::new(rule.line, why))
    })
}

fn idle_roles(policy: &PolicyFile, surroundings: &Surroundings) -> impl Iterator<Item = Remark> {
    let roles = policy.users.as_deref().unwrap_or_default();
    roles.iter().enumerate().filter_map(|(at, role)| {
        let why = if let Some(earlier) = roles[..at].iter().find(|earlier| earlier.name.covers(&role.name)) {
            format!("this entry is shadowed: the one on line {} matches its users first", earlier.line)
        } else if surroundings
            .users
            .as_ref()
            .is_some_and(|all| !all.iter().any(|user| role.name.matches(user)))
        {
            "this entry matches no user in --htpasswd".into()
        } else if surroundings.anonymous_pull && !role.pull.is_empty() && !role.may_pull_all() {
            "pull limits nothing here, since --anonymous-pull lets anyone pull everything".into()
        } else {
            return None;
        };
        Some(Remark::new(role.line, why))
    })
}
