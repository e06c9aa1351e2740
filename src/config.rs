//! What the operator has said, checked once and then immutable.

mod address;
mod endpoint;
mod env_file;
mod pattern;
mod registries;
mod registries_file;
mod rewrite;
mod secret;
mod settings;
mod size;
mod text;
mod tls;
mod yaml;

pub use address::ListenAddress;
pub use endpoint::{Endpoint, Scheme};
pub use env_file::EnvFile;
pub use pattern::Pattern;
pub use registries::{Credentials, HostConfig, Mirror, Registries};
pub use rewrite::Rewrites;
pub use secret::Secret;
pub use settings::{ListenFlags, ServeFlags, Settings, StoreFlags, TlsMode};
pub use size::Size;
#[cfg(any(test, fuzzing))]
pub use text::decode_text;
pub use tls::{Identity, TlsSettings};
