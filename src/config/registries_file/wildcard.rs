//! Finds registries that k3s would route otherwise than the `"*"` mirror suggests.

use super::logins::Lines;
use super::report::FileReport;
use crate::config::Registries;
use crate::oci::Host;

/// k3s applies `"*"` to the registries that it writes no `hosts.toml` for, and writes one for each that has an
/// endpoint or settings.
pub fn review(registries: &Registries, mirrors: &Lines, configs: &Lines, report: &mut FileReport) {
    if registries.wildcard.as_ref().is_none_or(|mirror| mirror.endpoints.is_empty()) {
        return;
    }
    let has_settings = |host: &Host| {
        registries.configs.get(host).is_some_and(|it| it.credentials.is_some() || it.tls.is_some())
    };
    for (registry, &line) in mirrors {
        if registries.mirrors[registry].endpoints.is_empty() && !has_settings(registry) {
            report.note(
                line,
                format!("{registry} is asked directly; k3s drops an empty entry, and uses \"*\""),
            );
        }
    }
    for (host, &line) in configs {
        let is_listed = mirrors.contains_key(host) || registries.endpoints().any(|it| it.host() == host);
        if has_settings(host) && !is_listed && *host != Host::docker_hub_api() {
            let advice = "for the same here, add an empty entry under mirrors";
            report
                .note(line, format!("{host} is pulled through \"*\" first; k3s asks it directly: {advice}"));
        }
    }
}
