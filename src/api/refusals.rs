//! What a client is told when a read fails, and what is left to the log.

use http::header::WWW_AUTHENTICATE;
use http::{Method, StatusCode};

use super::error::ApiError;
use super::fallback::Fallback;
use super::{Api, Context};
use crate::oci::{Code, RemoteName};
use crate::proxy::{Denial, PullError};
use crate::routing::{ChosenBy, Target};
use crate::upstream::{Cause, Failure};

impl Context<'_> {
    pub(super) fn refusal(&mut self, error: PullError, unknown: Code) -> ApiError {
        let Some(Target::Remote(remote)) = self.request.trace.target.clone() else {
            return ApiError::of_pull(error, unknown, false);
        };
        let by_default = remote.chosen_by == ChosenBy::Default;
        // A rule about Docker Hub's names must not stop a push under one of them.
        let is_probe = by_default && self.head.method == Method::HEAD;
        let error = match error {
            PullError::Unroutable(refusal) if is_probe => PullError::Unknown(refusal.to_string()),
            PullError::Policy(refusal) if is_probe => PullError::Unknown(refusal.to_string()),
            error => error,
        };
        let is_final =
            !matches!(&error, PullError::Denied(denial) if matches!(**denial, Denial::Challenge(_)));
        let told = match &error {
            PullError::Upstream(failures) => {
                self.request.trace.needs_login |= failures.refusal().is_some();
                let refusal = failures.refusal().filter(|_| !failures.is_outage());
                refusal.map(|it| self.explain(&remote.name, it, by_default))
            }
            _ => None,
        };
        let mut reply = ApiError::of_pull(error, unknown, by_default);
        if let Some(message) = told {
            reply = reply.telling_client(message);
        }
        // The client is about to push, or follows this with a GET that is counted.
        if is_probe
            || (self.head.method == Method::HEAD
                && reply.fallback == Some(Fallback::NotFound)
                && unknown == Code::BlobUnknown)
        {
            reply.fallback = None;
        }
        if reply.status() != StatusCode::UNAUTHORIZED {
            return reply;
        }
        let (registry, requested) = (&remote.name.registry, &self.request.requested.name);
        reply.with(
            WWW_AUTHENTICATE,
            Api::login_challenge(self.head, self.client, registry, requested, is_final),
        )
    }

    /// A tenant needs to know whose login was refused. The endpoints and their settings are the operator's business.
    fn explain(&self, name: &RemoteName, refusal: &Failure, by_default: bool) -> String {
        let reply = refusal.reply.as_deref().map(|reply| format!(" ({reply})")).unwrap_or_default();
        if self.request.offer.is_some() && !by_default {
            return format!("{} refused this for {}{reply}", name.registry, name.repository);
        }
        let what = match refusal.cause {
            Cause::LoginRefused => format!("the upstream refused pullgate's own login for {name}{reply}"),
            _ => format!("the upstream refused {name}{reply}, which is private or does not exist"),
        };
        let why = match (self.forwards_credentials, by_default) {
            (false, _) => "pullgate does not forward clients' logins",
            (true, true) => "the name has no registry in it",
            (true, false) => "this connection is neither HTTPS nor from pullgate's own node",
        };
        format!(
            "{what}. Your pull secret or login was not used, because {why}. pullgate's log has the details"
        )
    }
}
