//! Real registries, container runtimes and images. `scripts/install-tools` provides the programs.

#[cfg(target_os = "linux")]
mod balancer;
mod containerd;
mod docker_registry;
#[cfg(target_os = "linux")]
mod dockerd;
pub mod images;
#[cfg(target_os = "linux")]
mod kubernetes;
mod minio;
mod process;
#[cfg(target_os = "linux")]
mod sandbox;

pub use balancer::Balancer;
pub use docker_registry::{DockerRegistry, RegistryOptions};
pub use minio::{Minio, Prefix};
pub use process::{Daemon, Run, find_program};
#[cfg(target_os = "linux")]
pub use {
    containerd::Containerd,
    containerd::Release,
    dockerd::{Dockerd, Engine},
    kubernetes::Cluster,
    kubernetes::Node,
    sandbox::Sandbox,
};
