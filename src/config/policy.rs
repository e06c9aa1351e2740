//! The flags that name the policy file. The `policy` module reads it.

use std::path::{Path, PathBuf};

use super::watched::DefaultFile;

const DEFAULT_POLICY: &str = "/etc/pullgate/policy.yaml";

#[derive(Clone, Debug, clap::Args)]
pub struct PolicyFlags {
    /// Rules for tags that move, signatures and users [default: /etc/pullgate/policy.yaml, if present]
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// How many tags the policy's record holds
    #[arg(long, value_name = "COUNT", default_value = "100000", value_parser = clap::value_parser!(u32).range(2..))]
    pub policy_max_tags: u32,
    #[arg(skip)]
    default_file: DefaultFile,
}

impl PolicyFlags {
    pub fn file(&self) -> Option<&Path> {
        self.policy.as_deref().or_else(|| self.default_file.at(DEFAULT_POLICY))
    }
}
