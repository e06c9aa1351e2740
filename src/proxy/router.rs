//! Routing in a running process: the configuration, together with what has been pushed and found out.

use std::sync::Arc;

use parking_lot::Mutex;

use super::{PullError, RequestContext};
use crate::config::Watched;
use crate::hosted::HostedStore;
use crate::oci::{Host, ImageName, Invalid, Name, RemoteName, Repository};
use crate::routing::{
    Caller, ChosenBy, Permit, Remote, RequestedName, Resolver, RuntimeState, Target, Unroutable,
};
use crate::upstream::Requester;
use crate::upstream::{UpstreamChain, Upstreams};

pub struct Router {
    resolver: Arc<Watched<Resolver>>,
    upstreams: Arc<Upstreams>,
    hosted: Arc<dyn HostedStore>,
    /// The registries that running commands name.
    named: Mutex<Vec<Host>>,
    pub is_offline: bool,
}

/// While this lives, some registries count as listed.
pub struct Naming<'a>(&'a Router, Vec<Host>);

impl Drop for Naming<'_> {
    fn drop(&mut self) {
        let mut named = self.0.named.lock();
        for host in &self.1 {
            named.iter().position(|it| it == host).map(|place| named.swap_remove(place));
        }
    }
}

impl RuntimeState for Router {
    fn is_pushed(&self, repository: &Repository) -> bool {
        self.hosted.has_repository(repository)
    }

    fn is_this_process(&self, endpoint: &crate::config::Endpoint) -> bool {
        self.upstreams.loops.is_this_process(endpoint)
    }

    fn is_named(&self, registry: &Host) -> bool {
        self.named.lock().contains(registry)
    }
}

impl Router {
    pub fn new(
        resolver: Arc<Watched<Resolver>>,
        upstreams: Arc<Upstreams>,
        hosted: Arc<dyn HostedStore>,
        is_offline: bool,
    ) -> Self {
        Self { resolver, upstreams, hosted, named: Mutex::default(), is_offline }
    }

    /// The policy check of every read. [`Self::chain`] checks again, so that commands fetch nothing that is refused.
    pub fn permit(&self, caller: Caller, name: &RemoteName) -> Result<Permit, Unroutable> {
        Ok(self.resolver.get().policy.check(caller, name)?)
    }

    /// Applies `--no-default-endpoint`. Offline, nothing is dialled anyway, and whatever is stored may be served.
    /// So it may to the operator.
    pub fn require_listed(&self, permit: &Permit) -> Result<(), Unroutable> {
        let is_exempt = self.is_offline || permit.caller == Caller::Operator;
        if is_exempt { Ok(()) } else { self.resolver.get().require_listed(&permit.registry) }
    }

    /// Whether another process may answer the next request of the same client.
    pub fn has_replicas(&self) -> bool {
        self.hosted.has_replicas()
    }

    pub fn rewritten(&self, name: &RemoteName) -> Result<Repository, Unroutable> {
        self.resolver.get().rewritten(name)
    }

    pub fn resolve(&self, request: &mut RequestContext) -> Result<Target, Invalid> {
        let mut target = match (&request.requested, request.caller) {
            // A command names an upstream repository outright, even by one of this server's own names.
            (
                RequestedName { name: Name::Plain(repository), namespace: Some(registry), .. },
                Caller::Operator,
            ) => {
                let name = RemoteName::new(registry.clone(), repository.clone());
                Target::Remote(Remote { name, chosen_by: ChosenBy::Namespace, local: None })
            }
            (requested, _) => self.resolver.get().resolve(requested, self)?,
        };
        if let (Target::Remote(remote), true) = (&mut target, request.is_private) {
            (remote.name.is_private, remote.local) = (true, None);
        }
        request.trace.target = Some(target.clone());
        Ok(target)
    }

    /// The pushed repository that answers for what `repository` lacks.
    pub fn fallback_for(&self, requested: &RequestedName, repository: &Repository) -> Option<Repository> {
        self.resolver.get().unprefixed(requested, self).filter(|other| other != repository)
    }

    pub fn is_known_as(&self, host: &Host) -> bool {
        self.resolver.get().is_known_as(host)
    }

    /// The upstream repository that the name would mean had nothing been pushed to it.
    pub fn remote_behind(&self, requested: &RequestedName) -> Option<(Remote, Permit)> {
        match self.resolver.get().resolve_ignoring_pushes(requested, self) {
            Ok(Target::Remote(remote)) => {
                let permit = self.permit(Caller::Client, &remote.name).ok()?;
                self.require_listed(&permit).is_ok().then_some((remote, permit))
            }
            _ => None,
        }
    }

    /// The same, whether or not it may be fetched.
    pub fn name_behind(&self, requested: &RequestedName) -> Option<RemoteName> {
        match self.resolver.get().resolve_ignoring_pushes(requested, self) {
            Ok(Target::Remote(remote)) => Some(remote.name),
            _ => None,
        }
    }

    /// Finds out whether a listed registry's first endpoint leads back to this process.
    pub async fn look_for_loop(&self, name: &RemoteName, requester: &Requester) {
        if let Ok(chain) = self.chain(name, requester)
            && self.resolver.get().registries.mirrors.contains_key(&name.registry)
            && !name.registry.is_docker_hub()
            && let Some(first) = chain.routes.first()
        {
            self.upstreams.client(first, requester).ping().await;
        }
    }

    /// False offline, and for a private name without a client's login.
    pub fn may_dial(&self, name: &RemoteName, requester: &Requester) -> bool {
        !self.is_offline && name.is_private == requester.login.is_some()
    }

    /// The endpoints to ask, in order. A client's login goes to its registry alone.
    pub fn chain(&self, name: &RemoteName, requester: &Requester) -> Result<UpstreamChain, PullError> {
        if !self.may_dial(name, requester) {
            return Err(PullError::Offline(name.clone()));
        }
        let routes = match name.is_private {
            true => vec![self.resolver.get().route_for_logins(name, self)?],
            false => self.resolver.get().routes(name, self)?,
        };
        Ok(UpstreamChain { routes, requester: requester.clone() })
    }

    /// Fails if clients' logins are not sent to this registry. Offline, none is sent anywhere.
    pub fn require_login_route(&self, name: &RemoteName) -> Result<(), Unroutable> {
        if self.is_offline { Ok(()) } else { self.resolver.get().route_for_logins(name, self).map(drop) }
    }

    /// Where an offline miss looks next.
    pub fn pushed_equivalents(&self, name: &RemoteName) -> Vec<Repository> {
        self.resolver.get().pushed_spellings(name).filter(|name| self.hosted.has_repository(name)).collect()
    }

    /// Whether the registry is only the first part of a name that could also be pushed to.
    pub fn may_not_be_a_registry(&self, remote: &Remote) -> bool {
        let registry = &remote.name.registry;
        remote.chosen_by == ChosenBy::Path
            && remote.local.is_some()
            && !registry.is_docker_hub()
            && !self.resolver.get().registries.lists(registry)
    }

    /// A registry that the operator names may be anywhere, like one that `registries.yaml` names.
    pub fn name_registries<'a>(&self, images: impl IntoIterator<Item = &'a ImageName>) -> Naming<'_> {
        let mut hosts: Vec<Host> = images.into_iter().map(|it| it.name.registry.clone()).collect();
        hosts.sort();
        hosts.dedup();
        self.named.lock().extend(hosts.iter().cloned());
        Naming(self, hosts)
    }
}
