//! What the operator has said, checked whole before any of it is used.

mod address;
mod bucket;
mod docker_config;
mod endpoint;
mod env_file;
pub mod fields;
mod finding;
mod pattern;
mod peers;
mod policy;
mod private;
mod registries;
mod registries_file;
mod rewrite;
mod routing;
mod secret;
mod security;
mod settings;
mod size;
mod text;
mod tls;
mod users;
mod watched;
pub mod yaml;

pub use address::ListenAddress;
pub use bucket::{BucketAddress, BucketFlags};
pub use docker_config::{DockerConfig, DockerLogin};
pub use endpoint::{Endpoint, Scheme};
pub use env_file::EnvFile;
pub use finding::{Finding, Location, Severity};
pub use pattern::{Glob, ImagePattern, Pattern};
pub use peers::{PeerAddress, PeerFlags, read_peer_secrets};
pub use policy::PolicyFlags;
pub use private::PrivateFlags;
pub use registries::{Credentials, HostConfig, Mirror, Registries};
pub use rewrite::{Rewrites, Rule};
pub use routing::{RoutingFlags, hostname};
pub use secret::Secret;
pub use security::{SecurityFlags, TlsMode};
pub use settings::{
    CacheFlags, DEFAULT_CACHE_SIZE, DialFlags, FetchFlags, ListenFlags, ServeFlags, Settings, StoreFlags,
    duration,
};
pub use size::{DiskShare, Size};
pub use text::{decode_text, nearest, read_text};
pub use tls::{Identity, TlsSettings, read_certificates};
pub use users::Users;
pub use watched::{Loaded, Reload, Watched};
