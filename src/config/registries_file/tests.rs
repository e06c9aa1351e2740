use super::*;

fn parse(text: &str) -> anyhow::Result<(Registries, Vec<String>)> {
    Registries::parse(text, Path::new("registries.yaml"))
}

fn credentials(auth: &str) -> Option<Credentials> {
    let (registries, _) = parse(&format!("# é\nconfigs:\n  m.test:\n    auth:\n      {auth}\n")).unwrap();
    registries.config_for(&"m.test".parse().unwrap()).unwrap().credentials.clone()
}

fn login(username: &str, password: &str) -> Option<Credentials> {
    Some(Credentials::Password { username: username.into(), password: Secret::new(password) })
}

#[test]
fn every_example_file_parses_without_warnings() {
    let examples = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/config")).unwrap();
    let paths: Vec<_> = examples.map(|entry| entry.unwrap().path()).collect();
    assert!(paths.len() >= 5);
    for path in paths {
        let (registries, warnings) = Registries::default().with_file(&path).unwrap();
        assert_eq!(warnings, [""; 0]);
        assert!(registries.endpoints().next().is_some(), "{}", path.display());
    }
}

#[test]
fn a_password_is_read_as_it_was_typed() {
    for password in ["0123", "1e3", "1e999", "1.50", "0x1F", "yes", "True", "1_000", "$oauth${x}", ".NaN"] {
        assert_eq!(
            credentials(&format!("username: 007\n      password: {password}")),
            login("007", password)
        );
    }
    assert_eq!(credentials("username: &same 0123\n      password: *same"), login("0123", "0123"));
    assert_eq!(credentials("username: u\n      password: '.inf'"), login("u", ".inf"));
}

#[test]
fn other_forms_of_login_are_read() {
    assert_eq!(credentials("auth: dTpwOnEK"), login("u", "p:q"));
    for key in ["identity_token", "identitytoken"] {
        assert_eq!(credentials(&format!("{key}: t")), Some(Credentials::IdentityToken(Secret::new("t"))));
    }
}

#[test]
fn empty_files_null_entries_json_and_merges_are_accepted() {
    for text in ["", "# nothing\n", "---\n", "mirrors:\nconfigs:\n", "mirrors:\n  docker.io:\n  \"*\":\n"] {
        assert_eq!(parse(text).unwrap().1, [""; 0], "{text}");
    }
    for text in [
        r#"{"mirrors": {"docker.io": {"endpoint": ["m.test"]}}}"#,
        "mirrors:\n  https://Index.Docker.io/v1/:\n    endpoint: m.test\n",
        "mirrors:\n  a.test: &a\n    endpoint: [m.test, ~, m.test/]\n  docker.io:\n    <<: *a\n",
    ] {
        let (registries, _) = parse(text).unwrap();
        assert_eq!(registries.mirrors[&Host::docker_hub()].endpoints, ["m.test".parse().unwrap()], "{text}");
    }
}

#[test]
fn only_the_first_document_is_read() {
    let first = "# a\n---\nmirrors:\n  docker.io:\n    endpoint: [m.test]\n---\n";
    assert_finds(&format!("{first}# the end\n"), &[]);
    let two = format!("{first}mirrors:\n  a.test:\n");
    assert_finds(&two, &[("warning 7", "ignored")]);
    assert_eq!(parse(&two).unwrap().0.mirrors.keys().collect::<Vec<_>>(), [&Host::docker_hub()]);
}

#[test]
fn errors_give_the_line_and_the_cause() {
    for (text, line, cause) in [
        ("mirrors:\n\tdocker.io:\n", 2, "tab"),
        ("mirrors:\n  *:\n    endpoint: [m]\n", 2, "quotes"),
        ("```yaml\nmirrors:\n```\n", 1, "Markdown"),
        ("mirrors:\n\u{a0} docker.io:\n", 2, "no-break space"),
        ("configs:\n  a:\n    auth:\n      username:\u{a0}u\n", 4, "no-break space"),
        ("configs:\n  a:\n    auth:\n      password: “p”\n", 4, "curly quotes"),
        ("mirrors:\n  - docker.io\n", 2, "mapping"),
        ("mirrors:\n  a:\n  a:\n", 3, "duplicate"),
        ("mirrors:\n  docker.io/rancher:\n", 2, "has a path"),
        ("mirrors:\n  a:\n    endpoint:\n      - ftp://m\n", 4, "https://"),
        ("mirrors:\n  a:\n    rewrite:\n      a/b: c/$1\n", 4, "\"a/b\""),
        ("configs:\n  a:\n    tls:\n      ca_file: /nonexistent.pem\n", 4, "/nonexistent.pem"),
    ] {
        let error = parse(text).unwrap_err().to_string();
        assert!(error.starts_with(&format!("registries.yaml:{line}: ")) && error.contains(cause), "{error}");
    }
}

#[test]
fn no_mistake_prints_a_secret() {
    for auth in [
        "password: \"hunter2",
        "password: *hunter2",
        "password: [hunter2]",
        "password: !hunter2 x",
        "password: a: hunter2",
        "password:hunter2",
        "{password:hunter2}",
        "{password: a,hunter2}",
        "auth: hunter2",
    ] {
        let said = format!("{:?}", parse(&format!("configs:\n  m:\n    auth:\n      {auth}\n")));
        assert!(!said.contains("hunter2"), "{said}");
    }
}

#[test]
fn likely_slips_get_a_warning_with_the_nearest_match() {
    let text =
        "mirrors:\n  docker.io:\n    endpoint: [oci.test]\n    rewrites: {}\nconfigs:\n  qa-oci.test:\n";
    let (_, warnings) = parse(text).unwrap();
    assert!(warnings[0].starts_with("registries.yaml:4: ") && warnings[0].ends_with("\"rewrite\"?"));
    assert!(warnings[1].starts_with("registries.yaml:6: ") && warnings[1].ends_with("mean oci.test?"));
}

#[test]
fn an_alias_bomb_is_refused() {
    let mut text = String::from("a0: &a0 [x, x, x, x, x, x, x, x]\n");
    for level in 1..10 {
        text += &format!("a{level}: &a{level} [{}]\n", vec![format!("*a{}", level - 1); 8].join(", "));
    }
    assert!(parse(&text).unwrap_err().to_string().contains("aliases"));
}

#[test]
fn docker_hubs_login_may_stand_under_any_of_its_names() {
    let (registries, _) = parse("configs:\n  docker.io:\n    auth: {username: u, password: p}\n").unwrap();
    assert_eq!(registries.config_for(&Host::docker_hub_api()).unwrap().credentials, login("u", "p"));
}

/// Each as `SEVERITY LINE: MESSAGE | QUOTED LINE`.
fn findings(text: &str) -> Vec<String> {
    let describe = |finding: Finding| {
        let place = finding.place.unwrap();
        format!("{} {}: {} | {}", finding.severity, place.line, finding.message, place.text.trim())
    };
    read(Registries::default(), text, Path::new("registries.yaml")).1.into_iter().map(describe).collect()
}

/// `expected` has, for each finding, how it starts and something that it says.
#[track_caller]
fn assert_finds(text: &str, expected: &[(&str, &str)]) {
    let found = findings(text);
    let fits =
        |(found, (start, words)): (&String, &(&str, &str))| found.starts_with(start) && found.contains(words);
    assert!(found.len() == expected.len() && found.iter().zip(expected).all(fits), "{text}\n{found:#?}");
}

/// The first rule is on line 5.
fn hub_rules(rules: &[&str]) -> String {
    format!(
        "mirrors:\n  docker.io:\n    endpoint: [m.test]\n    rewrite:\n      {}\n",
        rules.join("\n      ")
    )
}

#[test]
fn a_rule_that_no_name_can_match_is_found() {
    for (rule, why) in [
        ("'^Rancher/(.*)': x/$1", "lower case"),
        ("'^/rancher/(.*)': x/$1", "leading slash"),
        ("'(.*):latest': x/$1", "a tag"),
        ("'^nginx$': x/nginx", "library/nginx"),
        ("'^docker[.]io/(.*)': x/$1", "without the registry"),
    ] {
        assert_finds(&hub_rules(&[rule]), &[("warning 5: this rule never matches", why)]);
    }
    assert_finds(&hub_rules(&["'^nginx$': x/nginx"]).replace("docker.io", "quay.io"), &[]);
    assert_finds(&hub_rules(&["'(?i)^Rancher/(.*)': x/$1", "'^library/': ''"]), &[]);
}

#[test]
fn a_rule_is_shadowed_only_if_earlier_ones_leave_it_no_name() {
    let (all, rancher) = ("'(.*)': hub/$1", "'^rancher/(.*)': x/$1");
    assert_finds(&hub_rules(&[all, rancher]), &[("warning 6: this rule is shadowed", "by line 5;")]);
    assert_finds(&hub_rules(&[rancher, all]), &[("note 6", "line 5 both match names like rancher/a;")]);
    let halves = ["'^rancher/([a-m].*)': a/$1", "'^other/': b/", "'^rancher/([^a-m].*)': c/$1", rancher];
    assert_finds(&hub_rules(&halves), &[("warning 8: this rule is shadowed", "by line 5 or line 7;")]);
}

#[test]
fn a_rule_that_gives_no_valid_name_is_shown_with_an_example() {
    assert_finds(&hub_rules(&["'^rancher/(.*)': x/-$1"]), &[("warning 5", "rancher/a into \"x/-a\"")]);
    assert_finds(&hub_rules(&["'^rancher/(.*)': /x//$1/"]), &[]);
}

#[test]
fn a_rule_that_changes_nothing_is_said_to_differ_in_k3s() {
    let rules = hub_rules(&["'^rancher/(.*)': rancher/$1", "'(.*)': hub/$1"]);
    assert_finds(
        &rules,
        &[("warning 6: the rule on line 5 exempts names like rancher/a", "k3s"), ("note 6", "both match")],
    );
}

#[test]
fn rules_are_examined_as_go_reads_them() {
    assert_finds(&hub_rules(&[r"'^\\Qa.b\\E/(\\pL+)': x/$1", "'^[r&&s]/': y/"]), &[]);
    assert_finds(&hub_rules(&[r"'\\<a': b"]), &[("warning 5: this rule never matches", "")]);
    assert_finds(&hub_rules(&["'(?x) ^a/': b/"]), &[("warning 5", "k3s would skip it")]);
}

#[test]
fn rules_too_intricate_to_examine_are_accepted_without_remark() {
    assert_finds(&hub_rules(&["'a.{40}$': x", "'^rancher/': x/"]), &[]);
}

#[test]
fn an_endpoint_without_the_login_of_its_neighbours_is_found() {
    let file = |endpoints: &str, key: &str| {
        format!(
            "mirrors:\n  docker.io:\n    endpoint: [{endpoints}]\nconfigs:\n  {key}:\n    auth: {{auth: dTpw}}\n"
        )
    };
    assert_finds(&file("a.test, b.test", "a.test"), &[("warning 3: b.test has no login", "a.test has")]);
    assert_finds(&file("a.test, registry-1.docker.io", "a.test"), &[]);
    assert_finds(&file("a.test, registry-1.docker.io", "registry-1.docker.io"), &[]);
    for key in ["qa-oci.corp.test", "oci.corp.test:443"] {
        let expected = [("warning 3: oci.corp.test has no login", key), ("warning 5", "mean oci.corp.test?")];
        assert_finds(&file("oci.corp.test", key), &expected);
    }
}

#[test]
fn a_login_for_a_registry_that_is_dialled_directly_is_never_pointed_at_a_mirror() {
    let file = |registry: &str, endpoint: &str, key: &str| {
        format!(
            "mirrors:\n  {registry}:\n    endpoint: [{endpoint}]\nconfigs:\n  {key}:\n    auth: {{auth: dTpw}}\n"
        )
    };
    for (registry, endpoint, key) in [
        ("docker.io", "m.test", "private.test"),
        ("docker.io", "m.test", "registry-1.docker.io"),
        ("docker.io", "gcr.test", "ghcr.test"),
        ("docker.io", "mirror.hub.test", "hub.test"),
        ("docker.io", "mirror-images.test", "images.test"),
        ("docker.io", "registry1.test", "registry2.test"),
        ("docker.io", "127.0.0.1:5001", "127.0.0.1:5002"),
        ("private.test", "m.test", "private.test"),
        ("images.corp.test", "cache.corp.test", "images.corp.test"),
    ] {
        assert_finds(&file(registry, endpoint, key), &[]);
    }
    assert!(
        !findings(&file("docker.io", "cache.corp.test", "images.corp.test"))
            .concat()
            .contains("did you mean")
    );
    assert_finds(
        &file("docker.io", "registry.test", "regsitry.test"),
        &[("warning 5", "mean registry.test?")],
    );
}

#[test]
fn what_k3s_ignores_in_an_endpoint_or_under_configs_is_ignored_with_a_warning() {
    for endpoint in
        ["https://u:hunter2@m.test/v2/hub", "m.test/v2/hub?token=hunter2", "m.test/v2/hub#hunter2"]
    {
        let text = format!("mirrors:\n  docker.io:\n    endpoint: ['{endpoint}']\n");
        assert_eq!(parse(&text).unwrap().0.endpoints().next().unwrap().as_str(), "https://m.test/v2/hub");
        assert_finds(&text, &[("warning 3", "login or query is ignored")]);
        assert!(!findings(&text).concat().contains("hunter2"));
    }
    assert!(parse("mirrors: {a.test: {endpoint: ['https://u:123?x@m.test']}}").is_err());

    let [exact, url] =
        ["m.test: {auth: {auth: dTpw}}", "'https://m.test': {auth: {username: other, password: p}}"];
    for text in [format!("configs: {{{exact}, {url}}}"), format!("configs: {{{url}, {exact}}}")] {
        let (registries, warnings) = parse(&text).unwrap();
        assert_eq!(registries.config_for(&"m.test".parse().unwrap()).unwrap().credentials, login("u", "p"));
        assert!(warnings.concat().contains("twice"));
    }
}

#[test]
fn the_wildcard_config_gives_registries_its_certificates_and_nothing_else() {
    let ca = testkit::TestCa::generate();
    let text = format!(
        "mirrors:\n  docker.io:\n    endpoint: [m.test]\nconfigs:\n  '*':\n    auth: {{auth: dTpw}}\n    \
         tls: {{ca_file: {:?}, insecure_skip_verify: true}}\n  listed.test:\n  own.test: {{auth: {{auth: dTpw}}}}\n",
        ca.cert_file()
    );
    let expected =
        [("warning 3", "m.test does not get"), ("warning 5", "login"), ("warning 5", "no effect here")];
    assert_finds(&text, &expected);
    let (registries, _) = parse(&text).unwrap();
    let config = |host: &str| registries.config_for(&host.parse().unwrap());
    for host in ["other.test", "listed.test", "registry-1.docker.io"] {
        let HostConfig { credentials: None, tls: Some(tls) } = &**config(host).unwrap() else {
            panic!("{host}")
        };
        assert_eq!((tls.authorities.len(), tls.skip_verify), (1, false));
    }
    assert!(config("m.test").is_none() && config("own.test").unwrap().tls.is_none());
    assert!(!registries.lists(&"other.test".parse().unwrap()));
    assert_finds("configs:\n  '*':\n    tls: {ca_file: /missing.pem}\n", &[("warning 3", "/missing.pem")]);
}

#[test]
fn what_k3s_reads_differently_gets_a_note() {
    for (text, start, words) in [
        ("mirrors:\n  https://Index.Docker.io/:\n", "note 2", "read as docker.io;"),
        ("mirrors:\n  '*': {endpoint: [m.test]}\n  a.test:\n", "note 3", "k3s drops an empty entry"),
        (
            "mirrors:\n  '*': {endpoint: [m.test]}\nconfigs:\n  a.test: {auth: {auth: dTpw}}\n",
            "note 4",
            "directly",
        ),
        ("configs:\n  docker.io:\n", "note 2", "read as registry-1.docker.io;"),
        ("mirrors:\n  a.test:\n    endpoint: m.test\n", "note 3", "only a list"),
        ("configs:\n  a.test:\n    auth: {identitytoken: t}\n", "note 3", "identity_token"),
        ("mirrors:\n  a.test:\n    endpoint: [a.test]\n    rewrite: {a: b}\n", "note 4", "own endpoint"),
        (&hub_rules(&[r#""^a\\.b/(.*)": x/$1"#]), "note 5", r#"\d | "^a\\.b/(.*)": x/$1"#),
    ] {
        assert_finds(text, &[(start, words)]);
    }
    assert_finds("mirrors:\n  a.test:\n    endpoint: [m.test, a.test]\n    rewrite: {a: b}\n", &[]);
}

#[test]
fn a_key_at_the_wrong_depth_is_told_where_it_belongs() {
    assert_finds("mirrors:\n  a.test:\n  endpoint: [m.test]\n", &[("warning 3", "under mirrors.<registry>")]);
    assert_finds("configs:\n  a.test:\n    username: u\n", &[("warning 3", "under configs.<host>.auth")]);
}

#[test]
fn every_mistake_is_reported_with_its_line_quoted() {
    let text =
        hub_rules(&["'(': a", "b: $1 # old"]) + "configs:\n  m.test:\n    tls: {ca_file: /missing.pem}\n";
    let expected =
        [("error 5", "| '(': a"), ("error 6", "| b: $1"), ("error 9", "| tls: {ca_file: /missing.pem}")];
    assert_finds(&text, &expected);
    assert_finds("mirrors:\n\tdocker.io:\n", &[("error 2", "| docker.io:")]);
}

#[test]
fn no_quoted_line_holds_a_secret() {
    for text in [
        "configs:\n  m:\n    auth:\n      pwd: hunter2\n",
        "configs:\n  m:\n    auth:\n      password hunter2: x\n",
        "configs:\n  m:\n    auth:\n      password: |\n        hunter2\n",
        "configs:\n  m:\n    auth:\n      password: a\n        hunter2: b\n",
        "configs:\n  m:\n    auth:\n    password: hunter2\n",
        "configs:\n  m: {password: a,hunter2}\n",
        "configs:\n  password: hunter2\n",
        "configs:\n  M: # was hunter2\n",
        "configs:\n  m:\n    tls: {key_file: '-----BEGIN PRIVATE KEY----- hunter2'}\n",
        "x-secret: &secret hunter2\n",
        "mirrors:\n  a:\n    endpoint: ['https://u:hunter2@m', 'https://m/?token=hunter2']\n",
        r#"{"configs": {"M": {"auth": {"username": "u", "password": "hunter2"}}}}"#,
    ] {
        let said = findings(text).concat();
        assert!(!said.is_empty() && !said.contains("hunter2"), "{text}\n{said}");
    }
    assert_finds(
        "configs:\n  m:\n    auth:\n      password: password\n",
        &[("error 4", "| password: <hidden>")],
    );
}
