//! Upstream logins from a Docker `config.json`, a pull Secret or a credential helper.

use serde_json::json;
use testkit::{Image, basic, wait_until};

use super::files::{Mounted, with_docker_config, with_helper};
use crate::site::{APP, IMPATIENT, Site, hub, pullgate, registry_with};
use crate::yaml;

fn with_script(script: &str) -> Site {
    Site::launched(Image::small("app"), |launch, upstream| with_helper(launch, &upstream.host(), script))
}

#[test]
fn a_login_is_taken_from_a_docker_config_and_goes_only_to_its_host() {
    let other = registry_with(&Image::small("other"));
    let site = Site::launched(Image::small("app"), |launch, upstream| {
        let auth = basic("robot", "hunter2").replace("Basic ", "");
        let launch = launch.registries(yaml::hub_at(&[&other, upstream]));
        with_docker_config(launch, &json!({ "auths": { upstream.url("/v1/"): { "auth": auth } } }))
    });
    [&other, &site.upstream].iter().for_each(|registry| registry.require_login("robot", "hunter2"));
    site.pull();
    assert!(other.requests("").iter().all(|request| request.header("authorization").is_none()));
}

#[test]
fn a_key_with_the_path_of_an_api_serves_its_host() {
    let site = Site::launched(Image::small("app"), |launch, upstream| {
        let login = json!({ "username": "robot", "password": "hunter2" });
        with_docker_config(launch, &json!({ "auths": { upstream.url("/store/docker-local/"): login } }))
    });
    site.upstream.require_login("robot", "hunter2");
    site.pull();
}

#[test]
fn a_mounted_pull_secret_is_followed_when_it_is_rotated() {
    let (first, second) = (Image::small("first"), Image::small("second"));
    let upstream = registry_with(&first);
    upstream.add_image(APP, "v2", &second);
    let secret = |password| {
        let config = json!({ "auths": { upstream.host(): { "username": "robot", "password": password } } });
        [(".dockerconfigjson", config.to_string())]
    };
    let mounted = Mounted::with(&secret("old"));
    let gate = pullgate()
        .registries(yaml::hub_at(&[&upstream]))
        .env("PULLGATE_DOCKER_CONFIG", mounted.path(""))
        .start();
    upstream.require_login("robot", "old");
    hub(&gate, APP).pull("v1", &first);
    mounted.swap(&secret("new"));
    upstream.require_login("robot", "new");
    hub(&gate, APP).pull("v2", &second);
}

#[test]
fn the_login_in_registries_yaml_goes_before_the_docker_config() {
    let site = Site::launched(Image::small("app"), |launch, upstream| {
        let launch = launch.registries(yaml::hub_at(&[upstream]) + &yaml::login(upstream, "robot", "right"));
        with_docker_config(
            launch,
            &json!({ "auths": { upstream.host(): { "username": "robot", "password": "wrong" } } }),
        )
    });
    site.upstream.require_login("robot", "right");
    site.pull();
}

#[test]
fn a_helper_is_asked_once_for_its_host_and_again_when_its_login_has_expired() {
    let site = with_script(
        r#"echo "$1 $(cat)" >>calls; echo "{\"Username\": \"AWS\", \"Secret\": \"$(cat password)\"}""#,
    );
    let rotate = |password| {
        site.upstream.require_login("AWS", password);
        site.gate.launch().write("password", password).with_file_name("calls")
    };
    let calls = rotate("first");
    site.pull();
    assert_eq!(std::fs::read_to_string(calls).unwrap(), format!("get {}\n", site.upstream.host()));

    rotate("second");
    let cold = site.add_blob("cold", 100);
    // A helper is run at most once a second.
    wait_until("the new login to be used", || site.app().blob(&cold).is_clean_success());
}

#[test]
fn a_helper_that_hangs_does_not_stop_a_pull_that_needs_no_login() {
    let site = Site::launched(Image::small("app"), |launch, upstream| {
        with_helper(launch.args(IMPATIENT), &upstream.host(), "exec sleep 100")
    });
    site.pull();
    site.gate.wait_for_log(&["WARN", "docker-credential-test", "no answer"]);
}

#[test]
fn a_helper_that_fails_is_named_in_the_log() {
    let site = with_script("exit 3");
    site.upstream.require_login("AWS", "any");
    site.app().manifest("v1").is_error(403).mentions(&["log has the details"]);
    site.gate.wait_for_log(&["403", "docker-credential-test"]);
}
