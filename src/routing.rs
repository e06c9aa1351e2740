//! Decides what a requested name means: a repository of this registry, or an ordered list of
//! endpoints to ask. Deciding takes no I/O.

mod policy;

use std::sync::Arc;

pub use self::policy::{Caller, Forbidden, Permit, Policy};
use crate::config::{Endpoint, Mirror, Pattern, Registries, RoutingFlags, Scheme, Watched, hostname};
use crate::oci::{Host, Invalid, Name, RemoteName, Repository};

/// The parts of a request that choose a registry.
#[derive(Clone, Debug)]
pub struct RequestedName {
    pub name: Name,
    /// containerd's `?ns=`.
    pub namespace: Option<Host>,
    /// The `Host` header.
    pub host: Option<Host>,
}

impl RequestedName {
    /// For a read of `localhost/app` that resolved to `app`: the repository `localhost/app`, where a push would go.
    pub fn own_repository(&self, local: &Repository) -> Option<&Repository> {
        self.name.whole().filter(|whole| *whole != local)
    }
}

/// What a running server has found out.
pub trait RuntimeState {
    fn is_pushed(&self, repository: &Repository) -> bool;
    /// Whether dialling this endpoint has led back to this process.
    fn is_this_process(&self, endpoint: &Endpoint) -> bool;
    /// Whether the operator has named this registry in a command that is running.
    fn is_named(&self, _registry: &Host) -> bool {
        false
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    Local(Repository),
    Remote(Remote),
}

impl Target {
    /// Where a push to the same name would go.
    pub fn pushed_as(&self) -> Option<&Repository> {
        match self {
            Self::Local(repository) => Some(repository),
            Self::Remote(remote) => remote.local.as_ref(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Remote {
    pub name: RemoteName,
    pub chosen_by: ChosenBy,
    /// Where a push to the same name would go. A push under another registry's `ns` goes nowhere.
    pub local: Option<Repository>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChosenBy {
    Namespace,
    Path,
    HostHeader,
    /// Nothing named a registry, so the client may well be about to push.
    Default,
}

/// One place to ask for a repository.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Route {
    pub endpoint: Endpoint,
    /// The name to ask for there.
    pub repository: Repository,
    /// The `ns` to send, if the endpoint is a mirror.
    pub namespace: Option<Host>,
    /// A client chose this host, not the operator: reach it only by HTTPS and at public addresses.
    pub guarded: bool,
}

impl Route {
    /// The repository as the server sees it, with the namespace in the endpoint's path.
    pub fn server_side_name(&self) -> String {
        match self.endpoint.namespace() {
            Some(namespace) => format!("{namespace}/{}", self.repository),
            None => self.repository.to_string(),
        }
    }

    /// Who answers here. A mirror speaks for each registry separately, and may only relay its word.
    pub fn supplier(&self) -> String {
        match &self.namespace {
            Some(registry) => format!("{}?ns={registry}", self.endpoint),
            None => self.endpoint.to_string(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unroutable {
    #[error(
        "the registry {0} has no endpoint, and --no-default-endpoint is set; to allow it, add to \
         registries.yaml: mirrors: {{\"{0}\": {{endpoint: [\"https://{0}\"]}}}}"
    )]
    Unlisted(Host),
    #[error(transparent)]
    Forbidden(#[from] Forbidden),
    #[error(
        "clients' logins go only to registries that are named; to allow {0}, add it to --allow, or to \
         registries.yaml: mirrors: {{\"{0}\": {{endpoint: [\"https://{0}\"]}}}}"
    )]
    LoginsNotAllowed(Host),
    #[error(
        "clients' logins go to no mirror, and {0} itself is not dialled; add \"https://{0}\" to its endpoints in \
         registries.yaml"
    )]
    OnlyMirrors(Host),
    #[error("a rewrite rule for {0} gives an {1}")]
    BadRewrite(RemoteName, Invalid),
}

#[derive(Debug, Default)]
pub struct Resolver {
    pub registries: Arc<Registries>,
    pub aliases: Vec<Host>,
    /// This machine's name, in lower case.
    pub hostname: String,
    pub local: Vec<Pattern>,
    pub policy: Policy,
    pub no_default_endpoint: bool,
}

impl Resolver {
    pub fn new(flags: &RoutingFlags, registries: Registries, hostname: String) -> Self {
        Self {
            registries: Arc::new(registries),
            aliases: flags.alias.clone(),
            hostname,
            local: flags.local.clone(),
            policy: Policy { allow: flags.allow.clone(), deny: flags.deny.clone() },
            no_default_endpoint: flags.no_default_endpoint,
        }
    }

    /// One that is replaced whenever the files behind `flags` change.
    pub fn following(flags: &RoutingFlags) -> anyhow::Result<Arc<Watched<Self>>> {
        let flags = flags.clone();
        Watched::new("registries", move || {
            let (registries, warnings) = flags.load()?;
            Ok((Self::new(&flags, registries, hostname()), warnings))
        })
    }

    /// Whether the operator has given this server that name, or sends a registry's traffic to it.
    pub fn is_known_as(&self, host: &Host) -> bool {
        host.name() == self.hostname
            || self.aliases.iter().any(|alias| alias.name() == host.name())
            || self.registries.mirrors.contains_key(&host.clone().canonical())
    }

    pub fn resolve(&self, requested: &RequestedName, state: &impl RuntimeState) -> Result<Target, Invalid> {
        let is_local = |name: &Repository| state.is_pushed(name) || self.is_always_local(name);
        self.choose(requested, state, &is_local)
    }

    /// What the name would mean had nothing been pushed to it.
    pub fn resolve_ignoring_pushes(
        &self,
        requested: &RequestedName,
        state: &impl RuntimeState,
    ) -> Result<Target, Invalid> {
        self.choose(requested, state, &|name| self.is_always_local(name))
    }

    /// `app` for `localhost/app`. It answers for what the longer name lacks, because a client skips pushing that.
    pub fn unprefixed(&self, requested: &RequestedName, state: &impl RuntimeState) -> Option<Repository> {
        let Name::Hosted { host, rest, .. } = &requested.name else { return None };
        let is_ours = self.is_our_name(&host.clone().canonical(), requested, state);
        (is_ours && state.is_pushed(rest)).then(|| rest.clone())
    }

    fn is_always_local(&self, repository: &Repository) -> bool {
        self.local.iter().any(|pattern| pattern.matches(repository))
    }

    fn choose(
        &self,
        requested: &RequestedName,
        state: &impl RuntimeState,
        is_local: &dyn Fn(&Repository) -> bool,
    ) -> Result<Target, Invalid> {
        let whole = requested.name.whole();
        let as_repository = || whole.cloned().map_or_else(|| requested.name.to_string().parse(), Ok);
        let local = whole.filter(|name| is_local(name)).cloned().map(Target::Local);

        if let Some(registry) = requested.namespace.clone().map(Host::canonical)
            && !self.is_our_name(&registry, requested, state)
        {
            return match (local, &requested.name) {
                (Some(local), _) if self.is_sent_back_to_us(&registry, state) => Ok(local),
                // A mirror's URL may end in the registry, and containerd sends `ns` all the same.
                (_, Name::Hosted { host, rest, .. }) if host.clone().canonical() == registry => {
                    remote(registry, rest.clone(), ChosenBy::Namespace, None)
                }
                _ => remote(registry, as_repository()?, ChosenBy::Namespace, None),
            };
        }
        if let Some(local) = local {
            return Ok(local);
        }
        let mut repository = None;
        if let Name::Hosted { host, rest, .. } = &requested.name {
            let registry = host.clone().canonical();
            if !self.is_our_name(&registry, requested, state) {
                return remote(registry, rest.clone(), ChosenBy::Path, whole);
            }
            if is_local(rest) {
                return Ok(Target::Local(rest.clone()));
            }
            repository = Some(rest.clone());
        }
        let repository = repository.map_or_else(as_repository, Ok)?;
        let pushed_as = whole.unwrap_or(&repository).clone();
        match requested.host.clone().map(Host::canonical) {
            Some(host)
                if self.registries.mirrors.contains_key(&host)
                    && !self.is_our_name(&host, requested, state) =>
            {
                remote(host, repository, ChosenBy::HostHeader, Some(&pushed_as))
            }
            _ => remote(Host::docker_hub(), repository, ChosenBy::Default, Some(&pushed_as)),
        }
    }

    pub fn is_our_name(&self, registry: &Host, requested: &RequestedName, state: &impl RuntimeState) -> bool {
        let same_name = |other: &Host| other.name() == registry.name();
        if self.aliases.iter().any(same_name) {
            return true;
        }
        match self.registries.mirrors.get(registry) {
            // k3d's names for its registry have a port or are the endpoint's own. `quay.io` sent to
            // us is another registry being mirrored, whose names must not turn into Docker Hub's.
            Some(mirror) => mirror.endpoints.iter().any(|endpoint| {
                (registry.port().is_some() || same_name(endpoint.host())) && state.is_this_process(endpoint)
            }),
            None if registry.is_docker_hub() => false,
            None => {
                registry.name() == self.hostname
                    || registry.is_localhost_name()
                    || requested.host.as_ref().is_some_and(same_name)
            }
        }
    }

    fn is_sent_back_to_us(&self, registry: &Host, state: &impl RuntimeState) -> bool {
        let mirror = self.registries.mirrors.get(registry).filter(|_| !registry.is_docker_hub());
        mirror.is_some_and(|mirror| mirror.endpoints.iter().any(|endpoint| state.is_this_process(endpoint)))
    }

    pub fn mirror(&self, registry: &Host) -> Option<&Mirror> {
        self.registries.mirrors.get(registry).or(self.registries.wildcard.as_ref())
    }

    /// The repository as listed endpoints are asked for it.
    pub fn rewritten(&self, name: &RemoteName) -> Result<Repository, Unroutable> {
        let Some(mirror) = self.mirror(&name.registry).filter(|mirror| !mirror.rewrites.is_empty()) else {
            return Ok(name.repository.clone());
        };
        let rewritten = mirror.rewrites.apply(name.repository.as_str());
        rewritten.parse().map_err(|invalid| Unroutable::BadRewrite(name.clone(), invalid))
    }

    /// Offline, a site may have loaded an image by pushing it. These are the names it may have used.
    pub fn pushed_spellings(&self, name: &RemoteName) -> impl Iterator<Item = Repository> + use<> {
        let short =
            name.repository.as_str().strip_prefix("library/").filter(|_| name.registry.is_docker_hub());
        let spellings =
            [name.to_string(), name.repository.to_string()].into_iter().chain(short.map(str::to_owned));
        spellings.filter_map(|spelling| spelling.parse().ok()).chain(self.rewritten(name))
    }

    /// Fails for a registry that may not be dialled. Cheaper than [`Self::routes`].
    pub fn require_listed(&self, registry: &Host) -> Result<(), Unroutable> {
        if self.no_default_endpoint && self.mirror(registry).is_none_or(|mirror| mirror.endpoints.is_empty())
        {
            return Err(Unroutable::Unlisted(registry.clone()));
        }
        Ok(())
    }

    /// Where to ask, in order. Never empty.
    pub fn routes(&self, name: &RemoteName, state: &impl RuntimeState) -> Result<Vec<Route>, Unroutable> {
        // Commands have a permit for any name, but may not fetch a refused one.
        self.policy.check(Caller::Client, name)?;
        let registry = &name.registry;
        let route = |endpoint: &Endpoint, repository: &Repository| Route {
            endpoint: endpoint.clone(),
            repository: repository.clone(),
            namespace: (!endpoint.is_on(registry)).then(|| registry.clone()),
            guarded: false,
        };
        let rewritten = self.rewritten(name)?;
        let mirror = self.mirror(registry);
        let listed = mirror.map_or(&[][..], |mirror| &mirror.endpoints);
        let verbatim = mirror.is_some_and(|mirror| mirror.verbatim);

        let mut routes = Vec::new();
        for (index, endpoint) in
            listed.iter().enumerate().filter(|(_, endpoint)| !state.is_this_process(endpoint))
        {
            let is_fallback = mirror.is_some_and(|mirror| mirror.is_fallback(index, registry));
            routes.push(route(endpoint, if is_fallback { &name.repository } else { &rewritten }));
            if verbatim && let Some(Ok(bare)) = rewritten.as_str().strip_prefix("library/").map(str::parse) {
                routes.push(route(endpoint, &bare));
            }
        }
        if !self.no_default_endpoint
            && !verbatim
            && !listed.iter().any(|listed| listed.is_default_of(registry))
        {
            let guarded = !self.registries.lists(registry) && !state.is_named(registry);
            let scheme = if guarded { Scheme::Https } else { Endpoint::assumed_scheme(registry) };
            routes
                .push(Route { guarded, ..route(&Endpoint::of_registry(registry, scheme), &name.repository) });
        }
        if routes.is_empty() { Err(Unroutable::Unlisted(registry.clone())) } else { Ok(routes) }
    }

    /// The one route that a client's login may take. Any pod can name a registry, so the operator must have too.
    pub fn route_for_logins(
        &self,
        name: &RemoteName,
        state: &impl RuntimeState,
    ) -> Result<Route, Unroutable> {
        let registry = &name.registry;
        if !self.registries.lists(registry) && !self.policy.allow.iter().any(|it| it.names(registry)) {
            return Err(Unroutable::LoginsNotAllowed(registry.clone()));
        }
        let own = self.routes(name, state)?.into_iter().find(|route| route.namespace.is_none());
        own.ok_or_else(|| Unroutable::OnlyMirrors(registry.clone()))
    }
}

fn remote(
    registry: Host,
    mut repository: Repository,
    chosen_by: ChosenBy,
    local: Option<&Repository>,
) -> Result<Target, Invalid> {
    if registry.is_docker_hub() && !repository.as_str().contains('/') {
        match (format!("library/{repository}").parse(), local) {
            (Ok(official), _) => repository = official,
            // Too long for Docker Hub, so it can only be ours.
            (Err(_), Some(local)) => return Ok(Target::Local(local.clone())),
            (Err(invalid), None) => return Err(invalid),
        }
    }
    Ok(Target::Remote(Remote {
        name: RemoteName::new(registry, repository),
        chosen_by,
        local: local.cloned(),
    }))
}

#[cfg(test)]
mod tests;
