//! `WWW-Authenticate`, as registries really write it.
//!
//! Strict parsers refuse what Nexus and others send, such as `realm=/` without quotes.

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Challenge {
    Basic,
    Bearer(Bearer),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Bearer {
    pub realm: String,
    pub service: Option<String>,
    pub scope: Option<String>,
}

impl Challenge {
    /// The best of the challenges on all header lines: Bearer, and then Basic.
    pub fn choose<'a>(lines: impl IntoIterator<Item = &'a str>) -> Option<Self> {
        let mut basic = None;
        for (scheme, parameters) in lines.into_iter().flat_map(split) {
            let parameter = |wanted: &str| {
                let found = parameters
                    .iter()
                    .find(|(name, value)| name.eq_ignore_ascii_case(wanted) && !value.is_empty());
                found.map(|(_, value)| value.clone())
            };
            if scheme.eq_ignore_ascii_case("basic") {
                basic = Some(Self::Basic);
            } else if scheme.eq_ignore_ascii_case("bearer")
                && let Some(realm) = parameter("realm")
            {
                return Some(Self::Bearer(Bearer {
                    realm,
                    service: parameter("service"),
                    scope: parameter("scope"),
                }));
            }
        }
        basic
    }
}

impl Bearer {
    /// Exactly one scope, for pulling. `repository` is the name as the server sees it.
    pub fn pull_scope(&self, repository: &str) -> String {
        let offered = self.scope.as_deref().unwrap_or_default();
        let names: Vec<&str> = offered
            .split(' ')
            .filter_map(|scope| Some(scope.strip_prefix("repository:")?.rsplit_once(':')?.0))
            .collect();
        match names.first() {
            // Public ECR's scope is `aws`.
            None if !offered.is_empty() => offered.to_owned(),
            // `user/image` is GHCR's placeholder.
            Some(&name) if !names.contains(&repository) && name != "user/image" => {
                format!("repository:{name}:pull")
            }
            _ => format!("repository:{repository}:pull"),
        }
    }
}

type Parameters<'a> = Vec<(&'a str, String)>;

/// A word with `=` after it is a parameter; any other starts a challenge.
fn split(mut rest: &str) -> Vec<(&str, Parameters<'_>)> {
    let mut challenges: Vec<(&str, Parameters<'_>)> = Vec::new();
    loop {
        rest = rest.trim_start_matches([' ', '\t', ',']);
        if rest.is_empty() {
            return challenges;
        }
        let (word, after) = rest.split_at(rest.find([' ', '\t', ',', '=']).unwrap_or(rest.len()));
        match after.trim_start().strip_prefix('=') {
            Some(after) => {
                let value;
                (value, rest) = take_value(after.trim_start());
                challenges
                    .last_mut()
                    .into_iter()
                    .for_each(|(_, parameters)| parameters.push((word, value.clone())));
            }
            None => {
                challenges.push((word, Vec::new()));
                rest = after;
            }
        }
    }
}

fn take_value(text: &str) -> (String, &str) {
    let Some(quoted) = text.strip_prefix('"') else {
        let (value, rest) = text.split_at(text.find([' ', '\t', ',']).unwrap_or(text.len()));
        return (value.to_owned(), rest);
    };
    let mut value = String::new();
    let mut chars = quoted.chars();
    while let Some(c) = chars.next().filter(|&c| c != '"') {
        value.extend(if c == '\\' { chars.next() } else { Some(c) });
    }
    (value, chars.as_str())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn bearer(realm: &str) -> Option<Challenge> {
        Some(Challenge::Bearer(Bearer { realm: realm.into(), ..Default::default() }))
    }

    #[test]
    fn sloppy_challenges_are_understood() {
        for (lines, expected) in [
            (&["Negotiate", "Basic realm=\"r\""][..], Some(Challenge::Basic)),
            (&["Negotiate YII=, BASIC realm=/"], Some(Challenge::Basic)),
            (&["Basic realm=\"r\", Bearer realm=\"http://t/?a=1,b=2\""], bearer("http://t/?a=1,b=2")),
            (&["bearer Realm = http://t/?a=1 service=\"\""], bearer("http://t/?a=1")),
            (&["Bearer error=\"invalid_token\""], None),
        ] {
            assert_eq!(Challenge::choose(lines.iter().copied()), expected, "{lines:?}");
        }
    }

    #[test]
    fn one_pull_scope_is_asked_for() {
        for (offered, expected) in [
            (None, "repository:a/b:pull"),
            (Some("repository:a/b:pull,push"), "repository:a/b:pull"),
            (Some("repository:x:pull repository:a/b:pull"), "repository:a/b:pull"),
            (Some("repository:prefix/a/b:pull"), "repository:prefix/a/b:pull"),
            (Some("repository:user/image:pull"), "repository:a/b:pull"),
            (Some("aws"), "aws"),
        ] {
            assert_eq!(
                Bearer { scope: offered.map(Into::into), ..Default::default() }.pull_scope("a/b"),
                expected
            );
        }
    }

    proptest! {
        #![proptest_config(crate::invariants::seeded())]

        #[test]
        fn any_quoted_value_survives(realm in "[ -~]{1,30}", scope in "[ -~]{1,30}") {
            let quote = |text: &str| format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""));
            let line = format!("Basic realm={}, Bearer scope={},realm={}", quote(&scope), quote(&scope), quote(&realm));
            let expected = Bearer { realm, service: None, scope: Some(scope) };
            prop_assert_eq!(Challenge::choose([line.as_str()]), Some(Challenge::Bearer(expected)));
        }
    }
}
