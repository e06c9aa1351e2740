//! As much of a server as a command needs when none is running.

use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::runtime::Runtime;

use crate::admin::Service;
use crate::app::backends::{Backends, S3Backend};
use crate::config::{BucketFlags, DEFAULT_CACHE_SIZE, FetchFlags, PolicyFlags, Size, Watched};
use crate::policy::Surroundings;
use crate::proxy::ProxyOptions;
use crate::proxy::download::DownloadOptions;
use crate::registry::{PolicyOptions, Reader};
use crate::routing::Resolver;
use crate::storage::disk::{Limits, Store};
use crate::storage::s3::unused_bucket;
use crate::util::task::Tasks;

/// For a command that dials no upstream. It may still download from a bucket.
const BUCKET_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Standalone {
    pub service: Service,
    pub warnings: Vec<String>,
    tasks: Tasks,
    runtime: Runtime,
}

impl Standalone {
    /// The server's cap is not known here, and a guess at it could evict what the server would keep.
    pub fn limits(fetch: Option<&FetchFlags>) -> Limits {
        let cache_size = fetch.and_then(|flags| flags.cache_size);
        cache_size.map_or(Limits::NONE, |Size(cache_size)| Limits { cache_size, ..Limits::NONE })
    }

    pub fn start(
        store: Arc<Store>,
        bucket: &BucketFlags,
        fetch: Option<&FetchFlags>,
        policy: Option<&PolicyFlags>,
    ) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build()?;
        let tasks = Tasks::default();
        let s3 = runtime.block_on(S3Backend::for_command(bucket, &store, &tasks))?;
        let _inside = runtime.enter();
        let mut warnings = fetch.map(|flags| flags.routing.load()).transpose()?.unwrap_or_default().1;
        let resolver = match fetch {
            Some(flags) => Resolver::following(&flags.routing)?,
            None => Watched::new("registries", || Ok(Default::default()))?,
        };
        let Backends { hosted, tiers } = Backends::new(&store, None, s3.as_ref());
        let options = ProxyOptions {
            offline: fetch.is_none_or(|flags| flags.dial.offline),
            upstream_timeout: fetch.map_or(BUCKET_TIMEOUT, |flags| flags.dial.upstream_timeout),
            downloads: DownloadOptions { parallel_ranges: true, ..DownloadOptions::default() },
            ..ProxyOptions::default()
        };
        warnings.extend(unused_bucket(store.dir.path()).filter(|_| s3.is_none()));
        if policy.is_some_and(|flags| flags.file().is_none()) && store.policy_record.had_file() {
            warnings.push(
                "this data directory has been used with a policy, which applies only if you pass --policy"
                    .into(),
            );
        }
        let policy = match policy {
            Some(flags) => PolicyOptions::follow(flags, Surroundings::default())?,
            None => PolicyOptions::none()?,
        };
        let reader = Arc::new(Reader::new(&store, hosted, tiers, &resolver, policy, options, &tasks)?);

        let owner = store.dir.path().metadata()?.uid();
        if !store.dir.is_read_only() && owner != rustix::process::geteuid().as_raw() {
            warnings.push(format!(
                "the data directory belongs to user {owner}, who may be unable to use the files that this writes"
            ));
        }
        let cache_size = fetch.and_then(|flags| flags.cache_size).map(Ok);
        let Size(cache_size) =
            cache_size.unwrap_or(DEFAULT_CACHE_SIZE.parse()).map_err(anyhow::Error::msg)?;
        // Without a server, only another replica can be taking a push.
        let gc_grace = if s3.is_some() { Duration::MAX } else { Duration::ZERO };
        let service =
            Service { store, reader, peers: None, runtime: runtime.handle().clone(), cache_size, gc_grace };
        Ok(Self { service, warnings, tasks, runtime })
    }
}

impl Drop for Standalone {
    fn drop(&mut self) {
        self.runtime.block_on(super::end_tasks(&self.tasks));
        self.service.store.space.save_recency();
    }
}
