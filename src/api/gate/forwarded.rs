//! The scheme and host by which a client reached us, through any reverse proxies.
//!
//! Anyone can write these headers. So they shape only the URLs that go back to the same client, and
//! never choose a repository or grant access.

use http::request::Parts;

use crate::api::host_of;
use crate::net::Client;
use crate::oci::Host;

pub fn scheme_of(head: &Parts, client: &Client) -> &'static str {
    if client.is_encrypted || is_behind_tls(head) { "https" } else { "http" }
}

/// Either header will do, since two proxies in a row may each write a different one.
fn is_behind_tls(head: &Parts) -> bool {
    let schemes = [parameter(head, "proto"), first(head, "x-forwarded-proto")];
    schemes.into_iter().flatten().any(|scheme| scheme.eq_ignore_ascii_case("https"))
}

pub fn public_host(head: &Parts) -> Option<Host> {
    let direct = host_of(head);
    let named = [parameter(head, "host"), first(head, "x-forwarded-host")];
    let Some(host) = named.into_iter().flatten().find_map(|host| host.parse::<Host>().ok()) else {
        return direct;
    };
    if host.port().is_some() {
        return Some(host);
    }
    // nginx's `$host` lacks the port, which `Host` may still have.
    if direct.as_ref().is_some_and(|direct| direct.name() == host.name()) {
        return direct;
    }
    let port = first(head, "x-forwarded-port").filter(|port| !matches!(*port, "80" | "443"));
    port.and_then(|port| format!("{host}:{port}").parse().ok()).or(Some(host))
}

/// Each proxy adds to the list, so the first entry is from the one that the client spoke to.
fn first<'a>(head: &'a Parts, header: &str) -> Option<&'a str> {
    split_unquoted(head.headers.get(header)?.to_str().ok()?, ',').next().map(str::trim)
}

/// From `Forwarded`, of RFC 7239.
fn parameter<'a>(head: &'a Parts, wanted: &str) -> Option<&'a str> {
    split_unquoted(first(head, "forwarded")?, ';').find_map(|pair| {
        let (name, value) = pair.split_once('=')?;
        name.trim().eq_ignore_ascii_case(wanted).then(|| value.trim().trim_matches('"'))
    })
}

fn split_unquoted(text: &str, separator: char) -> impl Iterator<Item = &str> {
    let (mut is_quoted, mut is_escaped) = (false, false);
    text.split(move |character| {
        is_quoted ^= character == '"' && !is_escaped;
        is_escaped = is_quoted && !is_escaped && character == '\\';
        character == separator && !is_quoted
    })
}
