//! `pullgate explain`: what the server would do with a name. Every decision is the resolver's.

mod explanation;
mod policy;

use std::io::{self, Write};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use futures_util::future::join_all;

use self::explanation::{AppliedRule, EndpointAttempt, Explanation, Live, StoredCopy};
use self::policy::{PolicyView, Seen};
use crate::config::{DialFlags, Endpoint, RoutingFlags, StoreFlags};
use crate::oci::{Digest, Host, ImageName, Name, Reference, Repository};
use crate::policy::{PolicyFile, Surroundings};
use crate::routing::Caller;
use crate::routing::{ChosenBy, Remote, RequestedName, Resolver, Route, RuntimeState, Target};
use crate::storage::disk::{Inspection, PolicyRecord, StoredImage};
use crate::storage::s3::LastKnown;
use crate::upstream::{EndpointClient, Failure, Upstreams};

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// An image as a client names it, such as rancher/pause:3.6 or localhost:5000/quay.io/coreos/etcd
    #[arg(value_name = "REF")]
    image: String,
    /// Ask each endpoint for the manifest, and fail if none has it
    #[arg(long)]
    live: bool,
    /// Ask as containerd does, with this registry as ?ns= and REF as the repository
    #[arg(long, value_name = "REGISTRY")]
    ns: Option<Host>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten, next_help_heading = "As for serve")]
    routing: RoutingFlags,
    #[command(flatten)]
    dial: DialFlags,
    #[command(flatten)]
    store: StoreFlags,
}

struct Explainer<'a> {
    args: &'a Args,
    resolver: Arc<Resolver>,
    policy: PolicyFile,
    upstreams: Arc<Upstreams>,
    store: Option<Inspection>,
    bucket: Option<LastKnown>,
}

impl RuntimeState for Explainer<'_> {
    fn is_pushed(&self, repository: &Repository) -> bool {
        self.store.as_ref().is_some_and(|store| store.is_pushed(repository))
            || self.bucket.as_ref().is_some_and(|bucket| bucket.is_pushed(repository))
    }

    /// Only a running server finds that out.
    fn is_this_process(&self, _: &Endpoint) -> bool {
        false
    }
}

#[tokio::main(flavor = "current_thread")]
pub async fn run(args: &Args) -> Result<()> {
    ensure!(!(args.live && args.dial.offline), "--live would dial, which --offline forbids");
    let (resolver, upstreams) = super::load_upstreams(&args.routing, &args.dial)?;
    let (policy, _) = crate::policy::load(&args.routing.policy, &Surroundings::default())?;
    let data_dir = args.store.data_dir()?;
    let store = Inspection::open(&data_dir).with_context(|| {
        format!(
            "cannot read {}; run this as the server's user, or pass another --data-dir",
            data_dir.display()
        )
    })?;
    let bucket = LastKnown::read(&data_dir);
    store.iter().zip(&bucket).for_each(|(store, bucket)| store.pins().replace_all(bucket.images()));
    let explanation = Explanation {
        data_dir,
        ..Explainer { args, resolver, policy, upstreams, store, bucket }.explain().await?
    };

    let mut text = Vec::new();
    match args.json {
        true => super::outcome::print_json(&mut text, &explanation)?,
        false => text.extend(explanation.to_string().bytes()),
    }
    io::stdout().write_all(&text)?;
    let is_refused =
        explanation.refusal.is_some() || explanation.policy.as_ref().is_some_and(PolicyView::refuses);
    ensure!(!is_refused, "a pull of this name would be refused");
    let has_failed = |attempt: &EndpointAttempt| matches!(attempt.live, Some(Live::Error(_)));
    let attempts = &explanation.endpoints;
    ensure!(attempts.is_empty() || !attempts.iter().all(has_failed), "no endpoint delivered the image");
    Ok(())
}

impl Explainer<'_> {
    async fn explain(&self) -> Result<Explanation> {
        let (asked, reference) = self.request()?;
        let separator = if matches!(reference, Reference::Tag(_)) { ':' } else { '@' };
        let (name, explanation) = match self.resolver.resolve(&asked, self)? {
            Target::Local(repository) => (repository.to_string(), self.local(&repository, &reference)?),
            Target::Remote(remote) => (remote.name.to_string(), self.remote(&remote, &reference).await?),
        };
        Ok(Explanation { image: format!("{name}{separator}{reference}"), ..explanation })
    }

    /// What a client would send. If the name starts with pullgate's own, that is the `Host` header.
    fn request(&self) -> Result<(RequestedName, Reference)> {
        let (name, tag, digest) = ImageName::split_reference(self.args.image.trim());
        // As in a runtime, a digest overrules a tag.
        let reference = match digest {
            Some(digest) => Reference::Digest(digest.parse()?),
            None => Reference::Tag(tag.unwrap_or("latest").parse()?),
        };
        let mut asked = RequestedName { name: name.parse()?, namespace: self.args.ns.clone(), host: None };
        if let Some((first, rest)) =
            name.split_once('/').filter(|_| matches!(asked.name, Name::Hosted { .. }))
        {
            let host: Host = first.parse()?;
            let is_ours = self.resolver.is_our_name(&host, &asked, self)
                || (host.is_loopback() && !self.resolver.registries.lists(&host));
            if is_ours {
                (asked.name, asked.host) = (rest.parse()?, Some(host));
            }
        }
        Ok((asked, reference))
    }

    fn pushed(&self, repository: &Repository, reference: &Reference) -> Result<Option<StoredImage>> {
        match self.bucket.as_ref().and_then(|bucket| bucket.pushed(repository, reference)) {
            Some(digest) => self.look(|store| store.cached(digest)),
            None => self.look(|store| store.pushed(repository, reference)),
        }
    }

    fn local(&self, repository: &Repository, reference: &Reference) -> Result<Explanation> {
        let reason =
            if self.is_pushed(repository) { "the repository was pushed to it" } else { "--local matches" };
        let image = self.pushed(repository, reference)?;
        Ok(Explanation { reason, held: image.map(|image| held(image, None)), ..Explanation::default() })
    }

    async fn remote(&self, remote: &Remote, reference: &Reference) -> Result<Explanation> {
        let Remote { name, chosen_by, .. } = remote;
        let is_offline = self.args.dial.offline;
        let is_kept = self.store.as_ref().is_some_and(|store| store.is_kept(name, reference));
        let routes = match is_offline || is_kept {
            true => self.resolver.policy.check(Caller::Client, name).map(|_| Vec::new()).map_err(Into::into),
            false => self.resolver.routes(name, self),
        };
        let attempts = routes.iter().flatten().map(|route| self.attempt(route, reference));
        let mut image = self.look(|store| store.upstream(name, reference))?;
        if image.is_none() {
            image = self.look(|store| store.upstream(&name.private(), reference))?.map(|image| StoredImage {
                source: Some(format!(
                    "{} (private)",
                    image.source.as_deref().unwrap_or(name.registry.as_str())
                )),
                ..image
            });
        }
        for stand_in in self.resolver.pushed_spellings(name).filter(|it| is_offline && self.is_pushed(it)) {
            image = image.or(self.pushed(&stand_in, reference)?);
        }
        // Offline, a cached tag is served whatever the rules now say.
        let rewritten = self.resolver.rewritten(name).ok().filter(|_| !is_offline);
        let mirror = self.resolver.mirror(&name.registry);
        let rule = mirror.and_then(|mirror| mirror.rewrites.rule_for(name.repository.as_str()));
        let endpoints = join_all(attempts).await;
        let live = endpoints
            .iter()
            .find_map(|it| if let Some(Live::Digest(digest)) = &it.live { Some(digest) } else { None });
        let seen = Seen { stored: image.as_ref().map(|it| (&it.digest, is_kept)), live };
        Ok(Explanation {
            policy: self
                .policy_view(&ImageName { name: name.clone(), reference: reference.clone() }, seen)?,
            registry: Some(name.registry.to_string()),
            reason: match chosen_by {
                ChosenBy::Namespace => "?ns= names it",
                ChosenBy::Path => "the name starts with it",
                ChosenBy::HostHeader => "it is the Host header, and is under mirrors",
                ChosenBy::Default => "nothing names another",
            },
            refusal: routes.as_ref().err().map(ToString::to_string),
            rule: rule.zip(self.args.routing.registries_file()).map(|(rule, file)| AppliedRule {
                pattern: rule.pattern().to_owned(),
                replacement: rule.replacement.clone(),
                place: format!("{}:{}", file.display(), rule.line),
            }),
            endpoints,
            held: image.map(|image| held(image, rewritten.as_ref())),
            ..Explanation::default()
        })
    }

    fn policy_view(&self, image: &ImageName, seen: Seen<'_>) -> Result<Option<PolicyView>> {
        let store = self.store.as_ref().filter(|_| self.policy.is_present());
        let record =
            store.map(Inspection::policy_record).transpose().context("cannot read the policy's record")?;
        Ok(PolicyView::of(&self.policy, record.unwrap_or(&PolicyRecord::default()), image, seen))
    }

    async fn attempt(&self, route: &Route, reference: &Reference) -> EndpointAttempt {
        let client = self.upstreams.client(route, &self.upstreams.own_requester());
        let mut url = format!("{}/{}/manifests/{reference}", route.endpoint, route.repository);
        if let Some(namespace) = &route.namespace {
            url.extend(
                ["?ns="].into_iter().chain(form_urlencoded::byte_serialize(namespace.as_str().as_bytes())),
            );
        }
        let live = match self.args.live {
            true => Some(
                ask(&client, reference).await.map_or_else(|it| Live::Error(it.to_string()), Live::Digest),
            ),
            false => None,
        };
        EndpointAttempt {
            url,
            credentials: self.upstreams.credential_source(route),
            guarded: route.guarded,
            live,
        }
    }

    fn look(
        &self,
        find: impl FnOnce(&Inspection) -> io::Result<Option<StoredImage>>,
    ) -> Result<Option<StoredImage>> {
        self.store.as_ref().map_or(Ok(None), find).context("cannot read the data directory")
    }
}

/// By HEAD where that will do, since a GET costs quota.
async fn ask(client: &EndpointClient, reference: &Reference) -> Result<Digest, Failure> {
    if let Reference::Tag(tag) = reference
        && let Some(digest) = client.tag_digest(tag).await?
    {
        return Ok(digest);
    }
    Ok(client.manifest(reference).await?.digest.clone())
}

/// `current` is what the rewrite rules make of the name now.
fn held(image: StoredImage, current: Option<&Repository>) -> StoredCopy {
    let StoredImage { digest, source, since, rewritten, manifests, blobs } = image;
    let outdated_rewrite = rewritten.filter(|old| current.is_some_and(|current| current != old));
    let since = humantime::format_rfc3339_seconds(since).to_string();
    StoredCopy { digest, source, since, outdated_rewrite, manifests, blobs }
}
