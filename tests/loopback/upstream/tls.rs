//! Trusting upstreams, and proving who we are to them.

use testkit::{FakeRegistry, Image, Launch, Pullgate, Reply, TestCa};

use crate::site::{APP, Site, hub, pullgate, registry_with};
use crate::yaml;

/// A registry, its token service and its storage service, all under one private CA.
struct Private {
    ca: TestCa,
    image: Image,
    registry: FakeRegistry,
    _helpers: [FakeRegistry; 2],
}

impl Private {
    fn start(client_ca: Option<&TestCa>) -> Self {
        let (ca, image) = (TestCa::generate(), Image::small("private"));
        let identity = ca.issue_for_loopback();
        let registry = registry_with(&image).with_tls(&identity, client_ca);
        let [tokens, storage] = [(); 2].map(|()| registry_with(&image).with_tls(&identity, None));
        registry.require_token_from(&tokens);
        registry.redirect("GET /blobs/", &storage);
        Self { ca, image, registry, _helpers: [tokens, storage] }
    }

    fn launch(&self, tls_settings: &str) -> Launch {
        let settings = yaml::config(&self.registry.host(), &format!("tls: {{ {tls_settings} }}"));
        pullgate().registries(yaml::hub_at(&[&self.registry]) + &settings)
    }

    fn ca_file(&self) -> String {
        format!("ca_file: {:?}", self.ca.cert_file())
    }

    #[track_caller]
    fn pull_through(&self, gate: &Pullgate) {
        hub(gate, APP).pull("v1", &self.image);
    }

    #[track_caller]
    fn assert_unreachable(&self, gate: &Pullgate, cause: &str) {
        hub(gate, APP).manifest("v1").is_error(503).mentions(&[&self.registry.host(), cause]);
        assert_eq!(self.registry.count(""), 0);
    }
}

#[test]
fn a_ca_that_comes_second_in_a_bundle_is_trusted_on_every_hop() {
    let private = Private::start(None);
    let scratch = pullgate();
    let bundle = scratch.write("bundle.pem", TestCa::generate().pem() + &private.ca.pem());
    private.pull_through(&private.launch(&format!("ca_file: {bundle:?}")).start());
    private.pull_through(&private.launch("").env("SSL_CERT_FILE", &bundle).start());
    private.pull_through(&private.launch("").env("SSL_CERT_DIR", private.ca.cert_dir()).start());
}

#[test]
fn a_ca_file_adds_to_the_system_s_authorities() {
    let (private, other) = (Private::start(None), TestCa::generate());
    let launch = private.launch(&format!("ca_file: {:?}", other.cert_file()));
    private.pull_through(&launch.env("SSL_CERT_FILE", private.ca.cert_file()).start());
}

#[test]
fn an_unknown_issuer_is_named_as_the_cause() {
    let private = Private::start(None);
    private.assert_unreachable(&private.launch("").start(), "issuer");
}

#[test]
fn a_certificate_for_another_name_is_refused_unless_verification_is_off() {
    let mut private = Private::start(None);
    private.registry = registry_with(&private.image).with_tls(&private.ca.issue(&["other.test"]), None);
    private.assert_unreachable(&private.launch(&private.ca_file()).start(), "certificate");
    private.pull_through(&private.launch("insecure_skip_verify: true").start());
}

#[test]
fn a_client_certificate_is_presented() {
    let clients = TestCa::generate();
    let private = Private::start(Some(&clients));
    private.assert_unreachable(&private.launch(&private.ca_file()).start(), "");
    let identity = clients.issue(&["pullgate.test"]);
    let settings = format!(
        "{}, cert_file: {:?}, key_file: {:?}",
        private.ca_file(),
        identity.cert_file,
        identity.key_file
    );
    private.pull_through(&private.launch(&settings).start());
}

#[test]
fn one_endpoint_s_tls_settings_do_not_apply_to_another() {
    let (lax, strict) = (Private::start(None), Private::start(None));
    let file = yaml::hub_at(&[&strict.registry])
        + &yaml::another_mirror("lax.test", &[lax.registry.url("")])
        + &yaml::config(&lax.registry.host(), "tls: { insecure_skip_verify: true }");
    let gate = pullgate().registries(file).start();
    gate.repo(APP).ns("lax.test").pull("v1", &lax.image);
    strict.assert_unreachable(&gate, "issuer");
}

#[test]
fn a_ca_under_the_registry_s_key_in_place_of_the_endpoint_s_gets_a_warning_with_the_right_key() {
    let private = Private::start(None);
    let file = yaml::hub_at(&[&private.registry])
        + &yaml::config("docker.io", &format!("tls: {{ {} }}", private.ca_file()));
    let gate = pullgate().registries(file).start();
    gate.wait_for_log(&["WARN", "docker.io", &private.registry.host()]);
    private.assert_unreachable(&gate, "issuer");
}

#[test]
fn https_to_a_plain_endpoint_suggests_the_other_scheme() {
    let site = Site::with_yaml(|upstream| {
        yaml::mirror("docker.io", &[format!("https://{}", upstream.host())])
            + &yaml::config(&upstream.host(), "tls: { insecure_skip_verify: true }")
    });
    site.app().manifest("v1").is_error(503).mentions(&["http://"]);
}

#[test]
fn an_unreachable_realm_is_named_as_the_hop_that_failed() {
    let (site, closed) = (Site::start(), testkit::ReservedPort::on_loopback());
    let realm = format!("https://{}/service/token", closed.addr);
    site.upstream.answer("", Reply::challenge(&format!(r#"Bearer realm="{realm}""#)));
    site.app().manifest("v1").is_error(503).mentions(&[&realm]);
}

#[test]
fn a_password_for_a_tls_registry_is_not_sent_to_a_plain_realm() {
    let (private, tokens) = (Private::start(None), FakeRegistry::start_on([127, 0, 0, 2]));
    private.registry.require_token_from(&tokens);
    let settings =
        format!("auth: {{ username: robot, password: hunter2 }}, tls: {{ {} }}", private.ca_file());
    let file = yaml::hub_at(&[&private.registry]) + &yaml::config(&private.registry.host(), &settings);
    hub(&pullgate().registries(file).start(), APP).manifest("v1");
    assert!(private.registry.count("") > 0);
    assert!(!tokens.was_sent_a_password());
}
