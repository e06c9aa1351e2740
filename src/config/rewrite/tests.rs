use proptest::prelude::*;

use super::*;

fn rules(list: &[(&str, &str)]) -> Result<Rewrites, String> {
    let mut rewrites = Rewrites::default();
    list.iter().try_for_each(|(pattern, replacement)| rewrites.push(pattern, replacement, 1))?;
    Ok(rewrites)
}

#[test]
fn mistakes_are_named() {
    for (pattern, replacement, expected) in [
        ("a/b", "c/$1", "no such group"),
        ("(a)", "$1_x", "write ${1}_x"),
        ("(a)", "$$1", "'$'"),
        ("(?!x)", "a", "look-around"),
        (r"(a)\1", "a", "backreferences"),
        (r"a\C", "a", r"unknown escape \C"),
        (r"\p{Nonesuch}", "a", "unknown Unicode class"),
        ("[a", "a", "unclosed character class"),
        ("(a)", r"b/\1", "backslash"),
        ("(a)", "Hub/$1", "'H'"),
    ] {
        let error = rules(&[(pattern, replacement)]).unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn an_unanchored_pattern_replaces_every_match() {
    assert_eq!(rules(&[("(?P<x>a)", "${x}_$1")]).unwrap().apply("a/ba"), "a_a/ba_a");
    assert_eq!(rules(&[("(.*)", "hub/$1")]).unwrap().apply("a/b"), "hub/a/b");
}

/// Each line has a pattern, a replacement, a name, and the path that Go 1.26 makes of them with
/// `ReplaceAllString` and `path.Join`, or `!` where it refuses the pattern. The later lines are random rules.
#[test]
fn a_rule_gives_the_name_that_go_gives() {
    let mut wrong = Vec::new();
    for line in include_str!("go_results.tsv").lines() {
        let [pattern, replacement, name, expected] = line.split('\t').collect::<Vec<_>>()[..] else {
            panic!("{line}")
        };
        let found = match rules(&[(pattern, replacement)]) {
            Ok(rewrites) if rewrites.rules()[0].go_error.is_none() => rewrites.apply(name).into_owned(),
            _ => "!".into(),
        };
        wrong.extend((found != expected).then(|| format!("{line}\tbut {found}")));
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn backslashes_that_were_doubled_for_k3s_mean_one() {
    for pattern in [r"^a\\.b/(\\w+)", r"^a\.b/(\w+)", r"^a\u005c.b/([^\\/]+)"] {
        let rewrites = rules(&[(pattern, "x/$1")]).unwrap();
        assert_eq!([rewrites.apply("a.b/c"), rewrites.apply("a-b/c")], ["x/c", "a-b/c"], "{pattern}");
    }
}

#[test]
fn a_pattern_that_only_the_regex_crate_allows_still_applies() {
    let rewrites = rules(&[("(?x) ^a / (?<rest>.*)", "b/$rest")]).unwrap();
    assert_eq!(rewrites.apply("a/c"), "b/c");
    assert!(rewrites.rules()[0].go_error.is_some());
}

#[test]
fn a_rule_that_leaves_a_name_as_it_is_exempts_it_from_the_next() {
    let rewrites = rules(&[("^(?:hub/)?(.*)", "hub/$1"), ("^hub/(.*)", "second/$1")]).unwrap();
    assert_eq!([rewrites.apply("a/b"), rewrites.apply("hub/b")], ["hub/a/b", "hub/b"]);
    assert_eq!(rewrites.rule_for("hub/b").unwrap().replacement, "hub/$1");
}

proptest! {
    #![proptest_config(crate::invariants::seeded())]

    #[test]
    fn the_first_match_applies_and_only_once(name in "(rancher|other)(/[a-z]{1,6}){1,3}") {
        let rewrites = rules(&[("^rancher/(.*)", "internal/rancher/$1"), ("^(.*)", "rest/$1")]).unwrap();
        let prefix = if name.starts_with("rancher/") { "internal" } else { "rest" };
        prop_assert_eq!(rewrites.apply(&name), format!("{prefix}/{name}"));
    }
}
