//! Redirects to storage services.

use std::collections::HashSet;
use std::sync::Mutex;

use testkit::{MIB, Reply};

use crate::site::Site;

#[test]
fn credentials_stay_behind_on_every_hop_to_another_port() {
    for with_token in [false, true] {
        let site = Site::with_login("robot", "hunter2");
        site.upstream.require_login("robot", "hunter2");
        let _tokens = with_token.then(|| site.token_service());
        let storage = site.storage_service();
        storage.on("", |request, reply| match (request.header("authorization"), request.parameter("hop")) {
            (Some(_), _) => {
                Reply::with_content(400, "application/xml", "<Error>Only one auth mechanism</Error>")
            }
            (None, None) => Reply::redirect(302, &format!("{}&hop=2", request.target)),
            (None, Some(_)) => reply,
        });
        site.pull();
        assert_eq!(storage.count("hop=2"), site.image.blobs().count());
    }
}

#[test]
fn credentials_follow_every_kind_of_redirect_within_the_registry() {
    for status in [301, 302, 303, 307, 308] {
        let site = Site::with_login("robot", "hunter2");
        site.upstream.require_login("robot", "hunter2");
        site.upstream.add_image("team/moved", "v1", &site.image);
        site.upstream.on("/team/app/", move |request, _| {
            Reply::redirect(status, &request.path().replace("/v2/team/app/", "../../moved/"))
        });
        site.pull();
    }
}

#[test]
fn a_storage_service_that_asks_for_the_login_does_not_get_it() {
    let site = Site::with_login("robot", "hunter2");
    let storage = site.storage_service();
    storage.answer(
        "/blobs/",
        Reply::challenge(&format!(r#"Bearer realm="{}", Basic realm="s""#, storage.url("/token"))),
    );
    assert!(!site.app().blob(site.layer()).is_clean_success());
    assert!(storage.count("") > 0);
    assert!(!storage.was_sent_a_password());
}

#[test]
fn a_signed_url_is_passed_on_untouched() {
    const QUERY: &str = "?X-Amz-Credential=a%2Fb%2fc&X-Amz-Signature=x+y%3D&empty";
    let site = Site::start();
    let storage = crate::site::registry_with(&site.image);
    let path = format!("/v2/team/app/blobs/{}{QUERY}", site.layer().digest);
    site.upstream.answer(site.layer(), Reply::redirect(307, &storage.url(&path)));
    site.pull_layer();
    assert_eq!(storage.requests("")[0].target, path);
}

#[test]
fn a_resumed_download_gets_a_new_signed_url_from_the_registry() {
    for status_on_reuse in [400, 403] {
        let mut site = Site::with_layer(4 * MIB, &["--log-level", "debug"]);
        let storage = site.storage_service();
        let used = Mutex::new(HashSet::new());
        storage.once("", |_, reply| reply.cut_at(2 * MIB));
        storage.on("", move |request, reply| {
            let expired = Reply::with_content(
                status_on_reuse,
                "application/xml",
                "<Error><Code>ExpiredToken</Code></Error>",
            );
            if used.lock().unwrap().insert(request.parameter("signature")) { reply } else { expired }
        });
        site.pull_layer();
        assert_eq!(site.upstream.count(site.layer()), 2);
        assert_eq!(storage.requests("")[1].range(), Some((2 * MIB, Some(4 * MIB - 1))));
        site.gate.stop();
        assert!(!site.gate.log().contains("signed-"));
    }
}

#[test]
fn a_failure_at_the_storage_service_names_it_but_not_the_signature() {
    let site = Site::start();
    let storage = site.storage_service();
    storage.stop();
    let error = site.app().blob(site.layer()).is_error(503).mentions(&[&storage.host()]);
    assert!(!String::from_utf8_lossy(&error.body).contains("signed-"), "{error:?}");
}

#[test]
fn ten_redirects_are_followed_and_no_more() {
    let site = Site::start();
    let too_far = site.add_blob("too far", 10);
    for (blob, hops) in [(site.layer(), 10), (&too_far, 11)] {
        site.upstream.on(blob, move |request, reply| {
            match request.parameter("hop").map_or(0, |hop| hop.parse().unwrap()) {
                hop if hop < hops => Reply::redirect(307, &format!("{}?hop={}", request.path(), hop + 1)),
                _ => reply,
            }
        });
    }
    site.pull_layer();
    site.app().blob(&too_far).is_error(502).mentions(&["redirect"]);
}

#[test]
fn a_redirect_that_leads_nowhere_is_the_upstream_s_fault() {
    for redirect in
        [Reply::status(307), Reply::redirect(307, "http://[broken"), Reply::redirect(307, "file:///dev/null")]
    {
        let site = Site::start();
        site.upstream.answer("", redirect);
        site.app().blob(site.layer()).is_error(502);
    }
}
