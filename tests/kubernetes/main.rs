//! The Helm chart and the manifests rendered from it. Each test that needs a cluster starts one in a sandbox with
//! no route out, so these need root. Run them with `scripts/test kubernetes`.

mod daemonset;
mod guide;
mod image_set;
mod manifests;
mod policy;
mod private;
mod rendering;
mod site;
mod support;
