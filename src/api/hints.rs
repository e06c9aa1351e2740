//! Advice for a failed read whose name was probably meant another way.

use http::Method;

use super::error::ApiError;
use super::{Api, Context};
use crate::routing::{ChosenBy, Target};

impl Api {
    pub(super) fn with_hint(&self, context: &Context<'_>, error: ApiError) -> ApiError {
        let Some(Target::Remote(remote)) = &context.request.trace.target else { return error };
        let (registry, requested) = (&remote.name.registry, &context.request.requested);
        let may_be_pushing =
            context.head.method == Method::HEAD && self.reader.proxy.blob_heads.may_be_pushing_to(remote);
        if may_be_pushing && self.reader.router.may_not_be_a_registry(remote) {
            return error.with_hint(format!(
                "{registry} is read as a registry; to push under that name, start pullgate with --local {registry}"
            ));
        }
        // As when a node, or another pullgate, asks for `team/app` on behalf of Docker Hub.
        match (self.reader.router.pushed_equivalents(&remote.name).first(), &requested.host) {
            (Some(pushed), Some(host)) if remote.chosen_by == ChosenBy::Namespace => {
                error.with_hint(format!(
                    "this name means {registry}'s image; the one pushed to this pullgate is {host}/{pushed}"
                ))
            }
            _ => error,
        }
    }
}
