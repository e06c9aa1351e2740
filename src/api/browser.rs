//! Keeps web pages from using a visitor's browser to reach a pullgate that only the visitor can.

use http::header::{ACCEPT_ENCODING, ACCEPT_LANGUAGE, CONNECTION, ORIGIN, RANGE, USER_AGENT};
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode};

use super::error::ApiError;
use super::gate::public_host;
use super::host_of;
use crate::oci::{Code, Host};

/// `is_ours` says whether the operator knows this server by a name.
pub fn check(head: &Parts, is_ours: impl Fn(&Host) -> bool) -> Result<(), ApiError> {
    let is_from_browser = |(name, value): (&HeaderName, &HeaderValue)| {
        name == ORIGIN
            || name == SEC_FETCH_SITE
            || (name == USER_AGENT && value.as_bytes().starts_with(b"Mozilla/"))
            // A script can change this and `User-Agent`, but cannot leave them out.
            || (name == ACCEPT_LANGUAGE && !is_beyond_a_script(&head.headers))
    };
    if !head.headers.iter().any(is_from_browser) {
        return Ok(());
    }
    let is_ours = |host: &Host| host.ip().is_some() || host.is_localhost_name() || is_ours(host);
    let header = |name| head.headers.get(name).map(|value: &HeaderValue| value.to_str().unwrap_or_default());
    let (site, origin) = (header(SEC_FETCH_SITE), header(ORIGIN));
    let refuse = |message: &str| Err(ApiError::new(StatusCode::FORBIDDEN, Code::Denied, message));
    let host = host_of(head);
    let origin =
        origin.map(|origin| origin.split_once("://").and_then(|(_, host)| host.parse::<Host>().ok()));
    let follows_link = head.method == Method::GET && head.uri.path() == "/" && origin.is_none();
    let is_same = |origin: &Host| {
        Some(origin) == host.as_ref() || (Some(origin) == public_host(head).as_ref() && is_ours(origin))
    };
    if (site.is_some_and(|site| !matches!(site, "same-origin" | "none")) && !follows_link)
        || origin.is_some_and(|origin| !origin.as_ref().is_some_and(is_same))
    {
        return refuse("requests from other web sites are refused");
    }
    // A site can point its own name at our address, and then looks to the browser like its own origin.
    // Its script can write a forwarded host, so only `Host` counts.
    match host {
        Some(host) if is_ours(&host) => Ok(()),
        _ => refuse("a browser must use one of this pullgate's own names; add this one with --alias"),
    }
}

/// Goes by the headers that the Fetch standard forbids a script to set.
fn is_beyond_a_script(headers: &HeaderMap) -> bool {
    // Node's `fetch`. A browser sends this only together with `Sec-Fetch-Site`.
    if headers.contains_key(SEC_FETCH_MODE) {
        return true;
    }
    // curl, as Homebrew runs it. A browser offers compression, or `identity` with a range.
    let has_browser_encoding = (headers.get(ACCEPT_ENCODING))
        .is_some_and(|encodings| encodings != "identity" || headers.contains_key(RANGE));
    let asks_to_keep_alive =
        headers.get(CONNECTION).is_some_and(|value| value.as_bytes().eq_ignore_ascii_case(b"keep-alive"));
    headers.contains_key(USER_AGENT) && !has_browser_encoding && !asks_to_keep_alive
}

const SEC_FETCH_MODE: HeaderName = HeaderName::from_static("sec-fetch-mode");
const SEC_FETCH_SITE: HeaderName = HeaderName::from_static("sec-fetch-site");

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_page_of_our_own_gets_through() {
        for (path, host, header, allowed) in [
            ("/v2/", "any.test", ("user-agent", "containerd/2"), true),
            ("/v2/", "localhost:5000", ("origin", "http://localhost:5000"), true),
            ("/v2/", "ours.test", ("sec-fetch-site", "none"), true),
            ("/", "127.0.0.1:5000", ("sec-fetch-site", "cross-site"), true),
            ("/v2/", "127.0.0.1:5000", ("sec-fetch-site", "cross-site"), false),
            ("/v2/", "localhost:5000", ("origin", "http://localhost:3000"), false),
            ("/v2/", "localhost:5000", ("origin", "null"), false),
            ("/v2/", "rebound.test:5000", ("accept-language", "en"), false),
            ("/", "rebound.test:5000", ("user-agent", "Mozilla/5.0"), false),
        ] {
            let request = http::Request::get(path).header("host", host).header(header.0, header.1).body(());
            let verdict = check(&request.unwrap().into_parts().0, |host| host.name() == "ours.test");
            assert_eq!(verdict.is_ok(), allowed, "{host}{path} {header:?}");
        }
    }
}
