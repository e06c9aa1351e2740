//! Which upstream repositories may be read.
//!
//! The reads of `proxy` and the `Reader` take a [`Permit`], and only [`Policy::check`] makes one. So a new use
//! of them that forgets the check does not compile.

use std::ops::Deref;

use crate::config::ImagePattern;
use crate::oci::RemoteName;

/// `--allow` and `--deny`. Cached, imported and pinned content obeys them too.
#[derive(Debug, Default)]
pub struct Policy {
    pub allow: Vec<ImagePattern>,
    pub deny: Vec<ImagePattern>,
}

/// On whose behalf a read is made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Caller {
    Client,
    /// Another node of the cluster. It gets no more than a client would.
    Peer,
    /// A command. It may read what is cached under a refused name, but nothing is fetched for one.
    Operator,
}

/// A repository that has passed the check. An operator gets one for any name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Permit {
    name: RemoteName,
    pub caller: Caller,
    /// Only the operator may read it.
    pub is_refused_to_clients: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{name} is refused by {rule}")]
pub struct Forbidden {
    name: RemoteName,
    rule: String,
}

impl Policy {
    pub fn check(&self, caller: Caller, name: &RemoteName) -> Result<Permit, Forbidden> {
        match self.rule_against(name) {
            Some(rule) if caller != Caller::Operator => Err(Forbidden { name: name.clone(), rule }),
            rule => Ok(Permit { name: name.clone(), caller, is_refused_to_clients: rule.is_some() }),
        }
    }

    fn rule_against(&self, name: &RemoteName) -> Option<String> {
        match self.deny.iter().find(|pattern| pattern.matches(name)) {
            Some(pattern) => Some(format!("--deny {}", pattern.text)),
            None if self.allow.is_empty() || self.allow.iter().any(|pattern| pattern.matches(name)) => None,
            None => Some("--allow, which does not cover it".to_owned()),
        }
    }
}

impl Permit {
    pub fn name(&self) -> &RemoteName {
        &self.name
    }
}

impl Deref for Permit {
    type Target = RemoteName;

    fn deref(&self) -> &RemoteName {
        &self.name
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn deny_wins_and_allow_refuses_whatever_it_does_not_cover() {
        let policy =
            Policy { allow: vec!["r.test".parse().unwrap()], deny: vec!["r.test/bad".parse().unwrap()] };
        let verdict = |policy: &Policy, name: &str| {
            policy.check(Caller::Client, &name.parse().unwrap()).err().map(|it| it.rule)
        };
        assert_eq!(verdict(&policy, "r.test/good"), None);
        assert_eq!(verdict(&policy, "r.test/bad/app").unwrap(), "--deny r.test/bad");
        assert!(verdict(&policy, "other.test/good").unwrap().starts_with("--allow"));
        assert_eq!(verdict(&Policy::default(), "other.test/good"), None);
        let passes = |caller| policy.check(caller, &"r.test/bad".parse().unwrap()).is_ok();
        assert_eq!([Caller::Peer, Caller::Operator].map(passes), [false, true]);
    }
}
