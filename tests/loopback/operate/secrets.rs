//! No secret appears in any log, error, metric, page or command output.

use serde_json::json;
use testkit::{FakeRegistry, Reply, basic};

use super::files::{with_docker_config, with_helper, with_users};
use crate::command::run;
use crate::site::{APP, pullgate};
use crate::yaml;

/// Every secret here holds this word.
const SECRET: &str = "hunter2";

/// Refuses every login, and quotes it as a careless server might.
fn tattler(with_tokens: bool) -> FakeRegistry {
    let registry = FakeRegistry::start();
    let challenge = match with_tokens {
        true => format!(r#"Bearer realm="{}""#, registry.url("/token")),
        false => r#"Basic realm="fake""#.into(),
    };
    registry.on("", move |request, _| {
        let Some(login) =
            request.header("authorization").map(String::from).or(request.parameter("refresh_token"))
        else {
            return Reply::challenge(&challenge);
        };
        Reply::json(
            401,
            &json!({ "errors": [{ "code": "UNAUTHORIZED", "message": format!("not {login}") }] }),
        )
    });
    registry
}

#[test]
fn no_secret_is_shown_when_every_login_goes_wrong() {
    let [by_password, by_token, by_config, by_helper] = [false, true, true, false].map(tattler);
    let endpoints = [&by_password, &by_token, &by_config, &by_helper];
    let file = yaml::hub_at(&endpoints)
        + &yaml::login(&by_password, "robot", "hunter2-yaml")
        + &format!(
            "  {:?}: {{ auth: {{ identity_token: hunter2-refresh, pasword: hunter2-typo }} }}\n",
            by_token.host()
        )
        + "  Stray.test: { auth: { username: robot, password: hunter2-stray } } # was hunter2-old\n";
    let script = r#"echo hunter2-noise >&2; echo '{"Username": "robot", "Secret": "hunter2-helper"}'"#;
    let config = json!({
        "auths": { by_config.host(): { "username": "robot", "password": "hunter2-config" } },
        "credHelpers": { by_helper.host(): "test" },
    });
    let launch =
        with_docker_config(with_helper(with_users(pullgate().registries(&file)), "", script), &config);
    let launch = launch.env("HTTPS_PROXY", format!("http://robot:hunter2-proxy@{}", by_password.host()));
    let mut gate = launch.clone().args(["--log-level", "debug"]).start();

    let member = gate.client().authorized(basic("ci", "letmein"));
    let mut shown = vec![member.repo(APP).ns("docker.io").manifest("v1").is_error(403).body];
    shown.push(gate.client().authorized(basic("ci", "hunter2-guess")).get("/v2/?key=hunter2-query").body);
    let node = launch.write("empty", "").with_file_name("");
    for command in [
        &["check"][..],
        &["explain", "team/app:v1", "--live", "--no-default-endpoint"],
        &["doctor", "--node-root", node.to_str().unwrap()],
        &[
            "doctor",
            "--node-root",
            node.to_str().unwrap(),
            &by_password.url("").replace("//", "//robot:hunter2-typed@"),
        ],
        &["serve", "--help"],
    ] {
        shown.extend(
            [command, &[command, &["--json"]].concat()].map(|args| run(&launch, args).everything().into()),
        );
    }
    launch.write("registries.yaml", file + "  broken.test: { auth: { password: \"hunter2-broken } }\n");
    gate.wait_for_log(&["cannot reload"]);
    shown.extend(["/", "/metrics"].map(|path| member.get(path).has_status(200).body));
    gate.stop();

    let shown = String::from_utf8(shown.concat()).unwrap() + &gate.log();
    let requests = endpoints.iter().flat_map(|endpoint| endpoint.requests(""));
    let sent: Vec<_> =
        requests.filter_map(|request| Some(request.header("authorization")?.to_owned())).collect();
    for password in ["hunter2-yaml", "hunter2-config", "hunter2-helper"] {
        assert!(sent.contains(&basic("robot", password)), "{password} was never used");
    }
    let encoded = sent.into_iter().chain([basic("ci", "letmein"), basic("ci", "hunter2-guess")]);
    for secret in
        encoded.map(|login| login.replace("Basic ", "")).chain([SECRET, "letmein", "$2b$"].map(String::from))
    {
        assert_eq!(shown.lines().find(|line| line.contains(&secret)), None);
    }
}
