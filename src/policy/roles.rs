//! `users`: who may pull, push and delete what.

use std::fmt;
use std::sync::Arc;

use crate::config::{Glob, ImagePattern, Pattern};
use crate::oci::{RemoteName, Repository};

/// An entry of `users`.
#[derive(Debug)]
pub struct Role {
    pub line: u64,
    pub name: Glob,
    /// Each for upstream names, and for pushed repositories if it could be the name of one.
    pub pull: Vec<(ImagePattern, Option<Pattern>)>,
    pub push: Vec<Pattern>,
    pub delete: Vec<Pattern>,
}

impl Role {
    pub fn may_pull_all(&self) -> bool {
        self.pull.iter().any(|(pattern, _)| pattern.text == "*")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Pull,
    Push,
    Delete,
}

/// What the user behind one request may do. Without a role, nothing.
#[derive(Clone, Debug)]
pub struct Rights {
    role: Option<Arc<Role>>,
    pub may_pull_all: bool,
}

#[derive(Debug, thiserror::Error)]
#[error("the policy does not let this user {action} {name}{}", if *.is_listed { "" } else { ": no entry under users has the user's name" })]
pub struct NotPermitted {
    action: Action,
    name: String,
    is_listed: bool,
}

impl Rights {
    pub(super) fn new(role: Option<Arc<Role>>, may_pull_all: bool) -> Self {
        Self { may_pull_all: may_pull_all || role.as_ref().is_some_and(|role| role.may_pull_all()), role }
    }

    pub fn require_upstream(&self, name: &RemoteName) -> Result<(), NotPermitted> {
        let is_listed = |role: &Role| role.pull.iter().any(|(pattern, _)| pattern.matches(name));
        self.require(Action::Pull, name, is_listed)
    }

    /// Whoever may push to a repository may pull it too, since a push begins by asking what is there.
    pub fn require_pushed(&self, action: Action, repository: &Repository) -> Result<(), NotPermitted> {
        let matches = |pattern: &Pattern| pattern.matches(repository);
        self.require(action, repository, |role| match action {
            Action::Pull => role.pull.iter().flat_map(|(_, it)| it).chain(&role.push).any(matches),
            Action::Push => role.push.iter().any(matches),
            Action::Delete => role.delete.iter().any(matches),
        })
    }

    fn require(
        &self,
        action: Action,
        name: &dyn fmt::Display,
        is_listed: impl Fn(&Role) -> bool,
    ) -> Result<(), NotPermitted> {
        match (action == Action::Pull && self.may_pull_all) || self.role.as_deref().is_some_and(is_listed) {
            true => Ok(()),
            false => Err(NotPermitted { action, name: name.to_string(), is_listed: self.role.is_some() }),
        }
    }
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Pull => "pull",
            Self::Push => "push to",
            Self::Delete => "delete from",
        })
    }
}
