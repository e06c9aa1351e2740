//! Finds rewrite rules that cannot do what they seem to, or that k3s would apply differently.

use super::names::{NameSearch, Names, Undecidable};
use super::report::FileReport;
use crate::config::{Mirror, Rule};
use crate::oci::{Host, Repository};

/// Reviews the rules of the mirror for `registry`, or for `"*"`.
pub fn review(registry: Option<&Host>, mirror: &Mirror, search: &mut NameSearch, report: &mut FileReport) {
    let Some(first) = mirror.rewrites.rules().first() else { return };
    if let Some(registry) = registry
        && let Some(endpoint) = mirror.endpoints.iter().enumerate().find_map(|(index, endpoint)| {
            let is_default = endpoint.is_default_of(registry) && endpoint.has_assumed_scheme();
            (is_default && !mirror.is_fallback(index, registry)).then_some(endpoint)
        })
    {
        let k3s = "k3s ends by asking a registry's own endpoint for the original name";
        report.note(first.line, format!("names on {registry} are rewritten for {endpoint} too; {k3s}"));
    }

    let mut review = Review { registry, earlier: Vec::new(), search, report };
    for rule in mirror.rewrites.rules() {
        if let Some(why) = &rule.go_error {
            review.report.warn(rule.line, format!("this rule applies here, but k3s would skip it: {why}"));
        } else if rule.has_bare_backslash() {
            let advice = "write [.] for \\. and [0-9] for \\d";
            review.report.note(rule.line, format!("in k3s a backslash here breaks hosts.toml; {advice}"));
        }
        // A rule that cannot be examined is only left out of what is said about the others.
        let _ = review.examine(rule);
    }
}

struct Review<'a> {
    registry: Option<&'a Host>,
    earlier: Vec<(&'a Rule, Names)>,
    search: &'a mut NameSearch,
    report: &'a mut FileReport,
}

impl<'a> Review<'a> {
    fn examine(&mut self, rule: &'a Rule) -> Result<(), Undecidable> {
        let names = self.search.names_matching(rule.translated_pattern())?;
        let valid = Names::valid(self.registry.is_some_and(Host::is_docker_hub));
        if let Some(why) = self.why_idle(rule, &names, valid)? {
            self.report.warn(rule.line, format!("this rule never matches: {why}"));
            return Ok(());
        }

        let mut rivals = Vec::new();
        for (earlier, other) in &self.earlier {
            let Some(both) = self.search.example(&[valid, &names, other], &[])? else { continue };
            if earlier.apply(&both).as_ref() == Some(&both) && rule.apply(&both).as_ref() != Some(&both) {
                let here =
                    format!("the rule on line {} exempts names like {both} from this one", earlier.line);
                self.report.warn(
                    rule.line,
                    format!("{here}; k3s passes over a rule that changes nothing, and would rewrite them"),
                );
            }
            rivals.push((earlier.line, other, both));
        }
        let taken: Vec<_> = rivals.iter().map(|(_, names, _)| *names).collect();
        let Some(name) = self.search.example(&[valid, &names], &taken)? else {
            let lines: Vec<_> = rivals.iter().map(|(line, ..)| format!("line {line}")).collect();
            let why = format!("every name that it matches is taken first by {}", lines.join(" or "));
            self.report.warn(rule.line, format!("this rule is shadowed: {why}; move it up"));
            return Ok(());
        };
        if let Some((line, _, both)) = rivals.first() {
            let order = "pullgate takes the first, and k3s either, at random";
            let message = format!("this rule and that on line {line} both match names like {both}; {order}");
            self.report.note(rule.line, message);
        }
        if let Some(result) = rule.apply(&name).filter(|result| result.parse::<Repository>().is_err()) {
            self.report.warn(
                rule.line,
                format!("this rule turns {name} into {result:?}, which is not a valid name"),
            );
        }
        self.earlier.push((rule, names));
        Ok(())
    }

    fn why_idle(
        &mut self,
        rule: &Rule,
        names: &Names,
        valid: &Names,
    ) -> Result<Option<&'static str>, Undecidable> {
        let literal = rule.pattern().replace(['^', '\\', '[', ']', '('], "");
        let starts_with_registry = self.registry.is_some_and(|it| literal.starts_with(&format!("{it}/")));
        Ok(if starts_with_registry {
            Some("it is given the repository alone, without the registry")
        } else if self.search.example(&[valid, names], &[])?.is_some() {
            None
        } else if self.search.example(&[Names::valid(false), names], &[])?.is_some() {
            Some("on Docker Hub a one-part name such as nginx has become library/nginx by then")
        } else {
            Some(
                "it is given the repository alone, in lower case, without a registry, a tag or a leading slash",
            )
        })
    }
}
