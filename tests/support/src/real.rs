//! Real registries, container runtimes and images. `scripts/install-tools` provides the programs.

mod containerd;
mod docker_registry;
mod dockerd;
pub mod images;
mod process;
mod sandbox;

pub use containerd::{Containerd, Release};
pub use docker_registry::{DockerRegistry, RegistryOptions};
pub use dockerd::Dockerd;
pub use process::{Daemon, Run, find_program};
pub use sandbox::Sandbox;
