//! The address guard after DNS and at later hops, in a namespace with its own names and no route out.

use testkit::real::Sandbox;
use testkit::{FakeRegistry, Image, Reply, TestCa};

use crate::pullgate;

#[test]
fn an_unlisted_name_that_resolves_to_an_inside_address_is_not_dialled() {
    Sandbox::enter().add_host("inside.test", "127.0.0.1");
    let inside = FakeRegistry::start();
    let gate = pullgate().with_default_endpoint().start();
    let repo = gate.repo("app").ns(format!("inside.test:{}", inside.addr().port()));
    repo.manifest("v1").has_error(403, "DENIED").mentions(&["public addresses"]);
    assert_eq!(inside.connections(), 0);
}

/// A name that does not resolve is left to the proxy, which stands in for the public network.
#[test]
fn an_unlisted_registry_cannot_redirect_inside_or_take_its_token_from_there() {
    Sandbox::enter().add_host("inside.test", "127.0.0.1");
    let (ca, image, inside, proxy) =
        (TestCa::generate(), Image::small("app"), FakeRegistry::start(), FakeRegistry::start());
    let public = FakeRegistry::start().with_tls(&ca.issue(&["public.test"]), None);
    public.add_image("app", "v1", &image);
    proxy.answer("CONNECT public.test:443", Reply::tunnel(public.addr()));
    let launch = pullgate().with_default_endpoint().env("SSL_CERT_FILE", ca.cert_file());
    let gate = launch.env("HTTPS_PROXY", proxy.url("")).start();
    let repo = gate.repo("app").ns("public.test");
    repo.pull_manifest("v1", &image.manifest);

    let port = inside.addr().port();
    for target in
        [inside.url("/"), format!("https://127.0.0.1:{port}/"), format!("https://inside.test:{port}/")]
    {
        for reply in [Reply::redirect(307, &target), Reply::challenge(&format!("Bearer realm=\"{target}\""))]
        {
            public.behave();
            public.answer("/manifests/", reply);
            repo.manifest("other").has_error(403, "DENIED").mentions(&["refused", &target]);
        }
    }
    assert_eq!((inside.connections(), proxy.count("")), (0, proxy.count("CONNECT public.test:443")));
}
