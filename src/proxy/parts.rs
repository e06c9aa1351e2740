//! What the proxy's components are built from.

use std::sync::Arc;
use std::time::Duration;

use super::download::{DownloadOptions, Downloads};
use super::manifest_cache::ManifestCache;
use super::router::Router;
use crate::storage::disk::Store;
use crate::upstream::Upstreams;
use crate::util::task::Tasks;

#[derive(Clone, Copy, Debug, Default)]
pub struct ProxyOptions {
    pub tag_ttl: Duration,
    pub strict_tags: bool,
    pub prefetch: bool,
    pub complete_images: bool,
    pub offline: bool,
    pub upstream_timeout: Duration,
    pub downloads: DownloadOptions,
}

pub struct ProxyParts {
    pub store: Arc<Store>,
    pub upstreams: Arc<Upstreams>,
    pub downloads: Arc<Downloads>,
    pub router: Arc<Router>,
    pub cache: Arc<ManifestCache>,
    pub options: ProxyOptions,
    pub tasks: Tasks,
}
