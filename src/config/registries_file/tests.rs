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
        let (registries, warnings) = Registries::load(&path).unwrap();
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
fn errors_give_the_line_and_the_cause() {
    for (text, line, cause) in [
        ("mirrors:\n\tdocker.io:\n", 2, "tab"),
        ("mirrors:\n  *:\n    endpoint: [m]\n", 2, "quotes"),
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
