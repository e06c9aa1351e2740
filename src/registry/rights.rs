//! Applies the policy's `users` to what a name has been resolved to.

use super::{Consequence, Reader};
use crate::oci::Repository;
use crate::policy::{Action, NotPermitted, Rights};
use crate::proxy::RequestContext;
use crate::routing::{Remote, Target};

impl Reader {
    /// What the user may read under this name. Every repository that could answer for it must be permitted.
    pub(super) fn permitted_target(
        &self,
        request: &RequestContext,
        target: Target,
    ) -> Result<Target, NotPermitted> {
        let Some(rights) = request.rights.as_ref().filter(|it| !it.may_pull_all) else { return Ok(target) };
        let may_pull = |repository: &Repository| rights.require_pushed(Action::Pull, repository);
        match target {
            Target::Local(repository) => {
                let longer = request.requested.own_repository(&repository).cloned();
                let others =
                    longer.into_iter().chain(self.router.fallback_for(&request.requested, &repository));
                others.filter(|it| self.hosted.has_repository(it)).try_for_each(|it| may_pull(&it))?;
                may_pull(&repository).map(|()| Target::Local(repository))
            }
            Target::Remote(remote) => match (rights.require_upstream(&remote.name), &remote.local) {
                (Ok(()), _) => {
                    let stand_ins =
                        self.router.is_offline.then(|| self.router.pushed_equivalents(&remote.name));
                    stand_ins.iter().flatten().try_for_each(may_pull)?;
                    // Uploads that wait for their first manifest are part of the pushed repository.
                    let local = remote.local.clone().filter(|repository| may_pull(repository).is_ok());
                    Ok(Target::Remote(Remote { local, ..remote }))
                }
                // Before its first push. For this user the name does not mean the upstream's repository too.
                (Err(_), Some(repository)) if may_pull(repository).is_ok() => {
                    Ok(Target::Local(repository.clone()))
                }
                (Err(refusal), _) => Err(refusal),
            },
        }
    }
}

pub fn require(rights: Option<&Rights>, action: Action, repository: &Repository) -> Result<(), NotPermitted> {
    rights.map_or(Ok(()), |rights| rights.require_pushed(action, repository)).inspect_err(count)
}

pub fn count(_: &NotPermitted) {
    Consequence::Refused.count("user");
}
