//! What must hold for any input to each parser written here. The fuzz targets in `fuzz/` run these
//! at length, and the unit tests run them briefly.

mod bundle;
mod policy;

use std::fmt::{Debug, Display};
use std::path::{Component, Path};
use std::str::FromStr;

use crate::api::{ByteRange, ParsedRoute, parse_chunk_range};
use crate::config::{
    DockerConfig, Endpoint, EnvFile, ImagePattern, ListenAddress, Pattern, PeerAddress, Registries, Rewrites,
    Size, Users, decode_text,
};
use crate::net::outbound::NoProxy;
use crate::oci::{Algorithm, Digest, Host, Manifest, Name, Reference, RemoteName};
use crate::upstream::{Challenge, next_link, parse_content_range, parse_token, summarise};

pub type Check = fn(&[u8]);

/// Each is named for its directory in `fuzz/seeds`.
pub const TARGETS: &[(&str, Check)] = &[
    ("reference", reference),
    ("route", route),
    ("range", range),
    ("reply", reply),
    ("manifest", manifest),
    ("rewrite", rewrite),
    ("files", files),
    ("values", values),
    ("peer", crate::tiers::peer::check_decoding),
    ("list", bundle::list),
    ("inventory", bundle::inventory),
    ("archive", bundle::archive),
    ("delta", crate::delta::invariants::delta),
    ("gzip", crate::delta::invariants::gzip),
    ("policy", policy::file),
    ("signature", policy::signature),
];

/// Whatever parses prints as something that parses to the same, and stays inside a directory.
fn check_name<T: FromStr<Err: Debug> + Display + PartialEq + Debug>(text: &str) {
    if let Ok(value) = text.parse::<T>() {
        let printed = value.to_string();
        assert_eq!(printed.parse::<T>().unwrap(), value);
        assert!(
            Path::new(&printed).components().all(|part| matches!(part, Component::Normal(_))),
            "{printed}"
        );
        assert!(printed.bytes().all(|b| b.is_ascii_graphic() && !b"?#%@\\\"".contains(&b)), "{printed}");
    }
}

fn reference(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    check_name::<Host>(&text);
    check_name::<Reference>(&text);
    check_name::<RemoteName>(&text);
    if let Ok(name) = text.parse::<Name>() {
        assert_eq!(name.to_string().parse::<Name>().map(|again| again.to_string()), Ok(name.to_string()));
    }
}

fn route(bytes: &[u8]) {
    if let Ok(ParsedRoute::Repository(name, resource)) = ParsedRoute::parse(&String::from_utf8_lossy(bytes)) {
        let path = ParsedRoute::path(&name, &resource);
        assert!(!path.contains("/../") && !path.contains("//"), "{path}");
        let Ok(ParsedRoute::Repository(name_again, resource_again)) = ParsedRoute::parse(&path) else {
            panic!("{path}")
        };
        assert_eq!((name_again.to_string(), resource_again), (name.to_string(), resource));
    }
}

fn range(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    for size in [0, 1, 1000, u64::MAX] {
        let selected = ByteRange::parse(&text).and_then(|range| range.within(size));
        assert!(selected.is_none_or(|range| range.start < range.end && range.end <= size));
    }
    assert!(parse_chunk_range(&text).is_none_or(|range| range.start <= range.end));
    assert!(parse_content_range(&text).is_none_or(|(start, size)| size.is_none_or(|size| start < size)));
}

/// The headers and small bodies that upstreams send.
fn reply(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    if let Some(Challenge::Bearer(bearer)) = Challenge::choose(text.lines()) {
        let scope = bearer.pull_scope("a/b");
        assert!(!bearer.realm.is_empty() && (scope.ends_with(":pull") || Some(scope) == bearer.scope));
    }
    assert!(next_link(&text).is_none_or(|link| text.contains(link)));
    assert!(
        parse_token(bytes)
            .is_none_or(|issued| issued.header.is_sensitive() && issued.lifetime.as_secs() <= 86400)
    );
    assert!(!crate::oci::excerpt(&summarise(&text)).contains(char::is_control));
}

fn manifest(bytes: &[u8]) {
    let digest = Digest::of(Algorithm::Sha256, bytes);
    if let Ok(manifest) = Manifest::parse(bytes.to_vec().into(), digest, Some("application/json")) {
        assert_eq!(manifest.bytes, bytes);
        assert!(http::HeaderValue::from_str(&manifest.descriptor().media_type).is_ok());
    }
}

/// The first line is the pattern, the second the replacement, and the rest a name.
fn rewrite(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let mut rewrites = Rewrites::default();
    if let [pattern, replacement, name] = text.splitn(3, '\n').collect::<Vec<_>>()[..]
        && name.parse::<crate::oci::Repository>().is_ok()
        && rewrites.push(pattern, replacement, 1).is_ok()
    {
        let rewritten = rewrites.apply(name);
        assert!(
            rewritten.bytes().all(|b| matches!(b, b'a'..=b'z' | b'0'..=b'9' | b'.' | b'_' | b'-' | b'/')),
            "{rewritten}"
        );
    }
}

/// `registries.yaml`, the env file, htpasswd and a Docker config.
fn files(bytes: &[u8]) {
    // A path in the input would have the fuzzer read this machine's files.
    let Some(text) = decode_text(bytes).ok().filter(|text| !text.contains("_file")) else { return };
    let path = Path::new("f");
    assert!(DockerConfig::parse(&text).is_err() || text.trim_start().starts_with('{'));
    let errors = [
        Users::parse(&text, path).err(),
        Registries::parse(&text, path).err(),
        EnvFile::parse(&text, path).err(),
    ];
    assert!(errors.iter().flatten().all(|error| error.to_string().starts_with("f:")));
}

/// The values of flags and variables.
fn values(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    if let Ok(endpoint) = text.parse::<Endpoint>() {
        assert_eq!(endpoint.as_str().parse(), Ok(endpoint.clone()));
        let url = endpoint.ping_url().parse().unwrap();
        assert!(NoProxy::new(&format!("{text},*")).covers(&url));
    }
    assert!(text.parse::<Size>().into_iter().all(|size| size.0 <= 1 << 60 && !size.to_string().is_empty()));
    assert!(
        text.parse::<ListenAddress>().into_iter().all(|address| address.reachable().port() == address.port())
    );
    assert!(
        text.parse::<PeerAddress>().into_iter().all(|peer| !peer.host.is_empty() && peer.port != Some(0))
    );
    if let (Ok(pattern), Ok(name)) = (
        format!("r.test/{text}").parse::<ImagePattern>(),
        format!("r.test/{}", text.replace('*', "x")).parse(),
    ) {
        assert!(pattern.matches(&name));
    }
    if let (Ok(pattern), Ok(name)) = (text.parse::<Pattern>(), text.replace('*', "x").parse()) {
        assert!(pattern.matches(&name));
    }
}

/// The same cases on every run, so that a failure can be repeated.
#[cfg(test)]
pub fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { cases: 256, rng_seed, failure_persistence: None, ..Default::default() }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::Index;

    use super::*;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn invariants_hold_for_edits_of_the_fuzzers_seeds(edits in prop::collection::vec(any::<(Index, Index, bool)>(), 0..4)) {
            for (target, check) in TARGETS {
                let seeds = std::fs::read_dir(format!("{}/fuzz/seeds/{target}", env!("CARGO_MANIFEST_DIR"))).unwrap();
                for seed in seeds {
                    let mut bytes = std::fs::read(seed.unwrap().path()).unwrap();
                    for (place, byte, insert) in &edits {
                        let place = place.index(bytes.len());
                        bytes.splice(place..place + usize::from(!insert), [*byte.get(b"/.:%\"\\$-,=*[{ \n09aZ\xff")]);
                    }
                    check(&bytes);
                }
            }
        }
    }
}
