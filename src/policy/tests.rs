//! The decision under random moves, pulls and clocks, and the file under every way of saving it.

use std::path::Path;

use proptest::prelude::*;

use super::*;
use crate::config::{Severity, decode_text};
use crate::oci::Algorithm;

const HOUR: Seconds = 3600;
const MIN_AGE: Seconds = 72 * HOUR;
const START: Seconds = 1_800_000_000;

fn digest(number: u8) -> Digest {
    Digest::of(Algorithm::Sha256, &[number])
}

fn waits() -> TagRule {
    TagRule { min_age: MIN_AGE, ..TagRule::default() }
}

fn denying(denied: &[u8]) -> impl Fn(&Digest) -> Option<Objection> {
    move |it| {
        denied
            .iter()
            .any(|&number| digest(number) == *it)
            .then_some(Objection::Denied { line: 1, through: None })
    }
}

/// A server as `registry::admission` drives one, and the truth that it is compared with.
#[derive(Clone, Default)]
struct Server {
    history: TagHistory,
    /// Since the start, by a clock that never jumps.
    elapsed: Seconds,
    /// How far the wall clock is off, now and at the last pull.
    error: (Seconds, Seconds),
}

impl Server {
    fn pull(&mut self, upstream: u8, rule: &TagRule, denied: &[u8]) -> Option<Digest> {
        let now = START + self.elapsed + self.error.0;
        self.history.follow_clock(self.error.0 - self.error.1, now);
        self.error.1 = self.error.0;
        self.history.observe(&digest(upstream), now);
        let served = decide(rule, self.history.sightings(), denying(denied)).served.cloned()?;
        self.history.accept(&served);
        Some(served.digest)
    }

    fn after(&mut self, hours: Seconds) -> &mut Self {
        self.elapsed += hours * HOUR;
        self
    }
}

#[derive(Clone, Debug)]
enum Event {
    Move(u8),
    Wait(Seconds),
    SetClock(Seconds),
    Pull,
}

fn events() -> impl Strategy<Value = Vec<Event>> {
    let errors = prop_oneof![Just(0), Just(-START), (-100_000..100_000_i64).prop_map(|hours| hours * HOUR)];
    let event = prop_oneof![
        3 => (0..5_u8).prop_map(Event::Move),
        4 => (1..60_i64).prop_map(Event::Wait),
        2 => errors.prop_map(Event::SetClock),
        6 => Just(Event::Pull),
    ];
    prop::collection::vec(event, 0..200)
}

/// Calls `check` at each pull with the upstream's digest, how long pulls have found it there, and the answer.
fn play(
    events: &[Event],
    rule: &TagRule,
    denied: &[u8],
    mut check: impl FnMut(u8, Seconds, Option<Digest>),
) -> Server {
    let (mut server, mut upstream, mut stay) = (Server::default(), 0, None);
    for event in [Event::Pull].iter().chain(events) {
        match *event {
            Event::Move(number) => upstream = number,
            Event::Wait(hours) => server.elapsed += hours * HOUR,
            Event::SetClock(error) => server.error.0 = error,
            Event::Pull => {
                let (_, since) = *stay
                    .insert(stay.filter(|(it, _)| *it == upstream).unwrap_or((upstream, server.elapsed)));
                check(upstream, server.elapsed - since, server.pull(upstream, rule, denied));
            }
        }
    }
    server
}

proptest! {
    #![proptest_config(crate::invariants::seeded())]

    #[test]
    fn a_tag_follows_its_upstream_after_min_age_and_not_before_however_the_clock_jumps(events in events()) {
        let mut expected = digest(0);
        let server = play(&events, &waits(), &[], |upstream, age, served| {
            // A move is dated a second after the sighting before it, so an age of exactly minAge may go either way.
            if age > MIN_AGE || (age == MIN_AGE && served == Some(digest(upstream))) {
                expected = digest(upstream);
            }
            assert_eq!(served.as_ref(), Some(&expected));
        });
        prop_assert!(server.history.sightings().len() <= 8);
    }

    #[test]
    fn a_frozen_tag_moves_only_to_what_is_approved(events in events(), min_age in prop_oneof![Just(0), Just(MIN_AGE)]) {
        let (rule, mut expected) = (TagRule { min_age, is_frozen: true, approved: vec![digest(3)], new_tags_wait: false }, 0);
        play(&events, &rule, &[], |upstream, _, served| {
            expected = if upstream == 3 { 3 } else { expected };
            assert_eq!(served, Some(digest(expected)));
        });
    }

    #[test]
    fn a_denied_digest_is_never_served_even_if_approved_and_a_pull_fails_only_for_lack_of_any_other(
        events in events(),
        denied in prop::collection::vec(0..5_u8, 0..3),
    ) {
        let (rule, mut has_served) = (TagRule { approved: denied.iter().map(|&it| digest(it)).collect(), ..waits() }, false);
        play(&events, &rule, &denied, |_, _, served| {
            assert!(served.as_ref().and_then(denying(&denied)).is_none());
            assert!(served.is_some() || (!has_served && denied.contains(&0)));
            has_served |= served.is_some();
        });
    }

    #[test]
    fn under_new_tags_wait_nothing_is_served_until_some_digest_has_stayed(events in events()) {
        let mut longest = 0;
        play(&events, &TagRule { new_tags_wait: true, ..waits() }, &[], |_, age, served| {
            longest = age.max(longest);
            assert!(longest == MIN_AGE || served.is_some() == (longest > MIN_AGE));
        });
    }

    #[test]
    fn without_a_rule_the_current_digest_is_served(events in events()) {
        play(&events, &TagRule::default(), &[], |upstream, _, served| assert_eq!(served, Some(digest(upstream))));
    }

    #[test]
    fn merging_is_the_same_either_way_round_and_a_history_adds_nothing_to_itself(one in events(), other in events()) {
        let [one, other] = [one, other].map(|events| play(&events, &waits(), &[], |_, _, _| {}).history);
        let merged = |into: &TagHistory, from| {
            let mut history = into.clone();
            history.merge(from);
            history
        };
        prop_assert_eq!(merged(&one, &other), merged(&other, &one));
        prop_assert_eq!(&merged(&one, &one), &one);
        prop_assert_eq!(&merged(&TagHistory::default(), &one), &one);
    }

    #[test]
    fn nodes_that_share_what_they_see_serve_no_digest_before_the_upstream_has_had_it_for_min_age(
        events in events(),
        nodes in prop::collection::vec(0..3_usize, 200),
    ) {
        let (mut servers, mut upstream, mut stay) = (vec![Server::default(); 3], 0, (0, 0));
        let mut settled = vec![digest(0)];
        servers[0].pull(0, &waits(), &[]);
        for (event, &node) in events.iter().zip(&nodes) {
            match *event {
                Event::Move(number) => upstream = number,
                Event::Wait(hours) => servers.iter_mut().for_each(|it| it.elapsed += hours * HOUR),
                Event::SetClock(_) => {}
                Event::Pull => {
                    let now = servers[node].elapsed;
                    stay = if stay.0 == upstream { stay } else { (upstream, now) };
                    settled.extend((now - stay.1 >= MIN_AGE).then(|| digest(upstream)));
                    servers.clone().iter().for_each(|other| servers[node].history.merge(&other.history));
                    prop_assert!(settled.contains(&servers[node].pull(upstream, &waits(), &[]).unwrap()));
                }
            }
        }
    }
}

#[test]
fn a_digest_does_not_come_of_age_unseen() {
    let mut server = Server::default();
    server.pull(0, &waits(), &[]);
    server.after(1).pull(1, &waits(), &[]);
    assert_eq!(server.after(1000).pull(2, &waits(), &[]), Some(digest(0)));
    server.history.observe_copy(&digest(2), None, START + 5000 * HOUR);
    assert_eq!(decide(&waits(), server.history.sightings(), |_| None).served.unwrap().digest, digest(0));
}

#[test]
fn what_a_cut_off_node_served_as_new_is_a_move_once_it_hears_of_an_earlier_digest() {
    let (mut early, mut cut_off) = (Server::default(), Server::default());
    early.pull(0, &waits(), &[]);
    assert_eq!(cut_off.after(5).pull(1, &waits(), &[]), Some(digest(1)));
    cut_off.history.merge(&early.history);
    early.history.merge(&cut_off.history);
    for server in [cut_off.after(1), early.after(6)] {
        assert_eq!(server.pull(1, &waits(), &[]), Some(digest(0)));
        assert_eq!(server.after(72).pull(1, &waits(), &[]), Some(digest(1)));
    }
}

#[test]
fn a_clock_that_was_wrong_before_a_restart_neither_ends_a_wait_nor_makes_it_endless() {
    for error in [-START, 10_000 * HOUR] {
        let mut server = Server { error: (error, error), ..Server::default() };
        server.pull(0, &waits(), &[]);
        server.after(1).pull(1, &waits(), &[]);
        server.error = (0, 0);
        assert_eq!(server.after(1).pull(1, &waits(), &[]), Some(digest(0)));
        assert_eq!(server.after(72).pull(1, &waits(), &[]), Some(digest(1)));
    }
}

#[test]
fn a_stricter_rule_does_not_take_back_what_was_accepted() {
    let mut server = Server::default();
    server.pull(0, &TagRule::default(), &[]);
    server.after(1).pull(1, &TagRule::default(), &[]);
    let strict = TagRule { is_frozen: true, new_tags_wait: true, ..waits() };
    assert_eq!(server.after(1).pull(1, &strict, &[]), Some(digest(1)));
    assert_eq!(server.after(1).pull(2, &strict, &[]), Some(digest(1)));
    assert_eq!(server.after(1).pull(2, &strict, &[1]), Some(digest(0)));
}

#[test]
fn what_clients_had_before_there_was_a_policy_is_not_taken_back_by_an_older_copy_elsewhere() {
    let mut server =
        Server { history: TagHistory::seeded(digest(1), START as u64, true), ..Server::default() };
    server.history.merge(&TagHistory::seeded(digest(0), (START - HOUR) as u64, true));
    assert_eq!(server.pull(1, &TagRule { is_frozen: true, ..waits() }, &[]), Some(digest(1)));
}

#[test]
fn a_digest_that_was_refused_from_the_start_freezes_no_tag() {
    let (mut server, frozen) = (Server::default(), TagRule { is_frozen: true, ..TagRule::default() });
    assert_eq!(server.pull(0, &frozen, &[0]), None);
    assert_eq!(server.after(1).pull(1, &frozen, &[0]), Some(digest(1)));
    assert_eq!(server.after(1).pull(2, &frozen, &[0]), Some(digest(1)));
}

#[test]
fn an_approval_with_a_tag_is_for_that_tag_and_the_port_of_https_is_no_other_registry() {
    let source = format!(
        "images: [{{match: 'q.test:443', minAge: 1h}}]\napprove: ['q.test:443/app:v1@{}']",
        digest(1)
    );
    let (policy, _) = review(&source, Path::new("p"), &Surroundings::default());
    for name in ["q.test/app", "q.test:443/app"].map(|name| name.parse().unwrap()) {
        let approved =
            |tag: &str| policy.tag_rule(policy.rule_for(&name), &name, &tag.parse().unwrap()).approved;
        assert_eq!(["v1", "v2"].map(approved), [vec![digest(1)], vec![]]);
        assert_eq!(name.in_policy().to_string(), "q.test/app");
    }
}

fn sample() -> String {
    format!(
        "# ours\nimages:\n  - match: q.test/team/*\n    mode: warn\n    frozenTags: [\"v*\", 1.10]\n  - match: docker.io\n    \
         minAge: 72h\n    newTags: wait\ndeny:\n  - team/app:1.2.3\n  - team/app@{}\napprove: [\"team/app:1.2.3@{}\"]\nusers:\n  \
         - {{name: ci, pull: [\"*\"], push: [\"ci/*\"], delete: []}}\n",
        digest(1),
        digest(2)
    )
}

fn findings(source: &str, surroundings: &Surroundings) -> Vec<(Severity, String)> {
    review(source, Path::new("p"), surroundings).1.iter().map(|it| (it.severity, it.to_string())).collect()
}

/// All that can be asked of the sample, without its line numbers.
fn meaning(source: &str) -> String {
    let (policy, findings) = review(source, Path::new("p"), &Surroundings::default());
    assert!(findings.is_empty(), "{findings:?}");
    let (name, tag) = ("docker.io/team/app".parse().unwrap(), "1.2.3".parse::<Tag>().unwrap());
    let rules: Vec<_> =
        policy.images.iter().map(|rule| format!("{} {rule}", rule.pattern.text.to_lowercase())).collect();
    let denied = [Reference::Tag(tag.clone()), Reference::Digest(digest(1))]
        .map(|it| policy.denial_of_name(&name, &it).is_some());
    let rights = policy.rights_of(Some("ci"), false).unwrap();
    let may =
        [Action::Push, Action::Delete].map(|it| rights.require_pushed(it, &"ci/a".parse().unwrap()).is_ok());
    format!(
        "{rules:?} {:?} {denied:?} {may:?}",
        policy.tag_rule(policy.rule_for(&name), &name, &tag).approved == [digest(2)]
    )
}

#[test]
fn the_sample_means_what_it_says() {
    assert_eq!(
        meaning(&sample()),
        r#"["q.test/team/* frozenTags v* 1.10, mode warn", "docker.io minAge 3days, newTags wait"] true [true, true] [true, false]"#
    );
}

proptest! {
    #![proptest_config(crate::invariants::seeded())]

    #[test]
    fn the_file_reads_the_same_however_it_was_saved(
        line_end in prop::sample::select(&["\n", "\r\n", "\r", "  \n", "\n\n", " # why\r\n"][..]),
        start in prop::sample::select(&["", "\u{feff}", "---\n", "\n\n# Policy\n", "%YAML 1.2\n---\n"][..]),
        end in prop::sample::select(&["", "\n\n", "---\n", "...\n"][..]),
        recased in prop::sample::subsequence(
            vec!["images", "match", "minAge", "72h", "newTags", "wait", "warn", "frozenTags", "deny", "users", "q.test", "sha256"],
            0..6,
        ),
        is_utf16: bool,
    ) {
        let text = recased.iter().fold(sample(), |text, word| text.replace(word, &word.to_uppercase()));
        let text = format!("{start}{}{end}", text.replace('\n', line_end));
        let bytes = if is_utf16 { text.encode_utf16().flat_map(u16::to_le_bytes).collect() } else { text.into_bytes() };
        prop_assert_eq!(meaning(&decode_text(&bytes).unwrap()), meaning(&sample()));
    }
}

#[test]
fn every_slip_is_an_error_with_its_line_and_its_cause() {
    let rule = |more: &str| format!("images:\n  - match: q.test\n    {more}\n");
    for (source, expected) in [
        (rule("minAg: 72h"), "p:3: unknown key \"minAg\" in an entry of images; did you mean minAge?"),
        (rule("min_age: 72h"), "did you mean minAge?"),
        (rule("minAge: 72"), "p:3: minAge: write a time with its unit"),
        (rule("minAge:"), "p:3: minAge has no value"),
        (rule("minAge: 1h\n    minage: 2h"), "p:4: minAge is given twice"),
        (rule("minAge: 1h\n    minAge: 2h"), "p:4: "),
        (rule("mode: audit"), "p:3: mode: write enforce or warn"),
        (rule("newTags: wait"), "p:3: newTags: wait needs minAge"),
        (rule("frozenTags: ['^v.*$']"), "matches no tag"),
        (rule("frozenTags: v*, 1.*"), "matches no tag"),
        (rule("signedBy:"), "p:3: signedBy has no value"),
        (rule("signedBy: [{issuer: x}]"), "either key, or both issuer and subject"),
        (rule("signedBy: [cosign.pub]"), "must be a mapping"),
        (rule("signedBy: [{key: absent.pub}]"), "p:3: key: cannot read absent.pub"),
        (rule("signedBy: []"), "p:3: signedBy has no entries"),
        (rule("minAge: 1M"), "minutes or months"),
        (rule("frozenTags:"), "p:3: frozenTags has no value"),
        (rule("frozenTags: true"), "for all tags"),
        ("# nothing\n".into(), "p:1: the policy is empty"),
        ("images: [{match: 'postgres:16'}]".into(), "a pattern has no tag"),
        ("images: [{match: '**'}]".into(), "write * for everything"),
        ("deny:\n  -q.test/app:v1".into(), "p:2: deny: put a space after the dash"),
        (rule("deny: []"), "p:3: deny belongs at the start of a line"),
        ("images:\n  - match: q.test\n  - minAge: 1h".into(), "p:3: this entry needs match"),
        ("images:\n  - match: q.test\nminAge: 1h".into(), "p:3: minAge belongs in an entry of images"),
        ("images: [{match: 'alpine:3/x y'}]".into(), "p:1: match: "),
        ("image: []".into(), "did you mean images?"),
        ("deny: [team/app]".into(), "needs a tag or a digest"),
        ("deny: ['team/*']".into(), "takes no patterns"),
        (format!("deny: ['{}']", digest(1)), "write the repository before the digest"),
        ("deny: ['team/app@sha256:abc']".into(), "p:1: deny: "),
        ("approve: ['team/app:1']".into(), "needs a digest"),
        ("users:\n#  - name: ci".into(), "p:1: users has no value"),
        ("users: [{name: ci, pul: []}]".into(), "did you mean pull?"),
        ("deny: []\n---\nusers: []".into(), "p:3: a second YAML document"),
        ("- match: q.test".into(), "must be a mapping"),
        (
            format!("images:\n{}", "  - match: q.test\n".repeat(1001)),
            "p:1002: images has more than the limit",
        ),
    ] {
        let found = findings(&source, &Surroundings::default());
        assert!(
            matches!(&found[..], [(Severity::Error, it)] if it.contains(expected)),
            "{source}: {found:?}"
        );
    }
}

#[test]
fn entries_that_can_have_no_effect_get_a_warning() {
    let surroundings = Surroundings {
        allow: vec!["*.test".parse().unwrap()],
        deny: vec!["q.test/bad".parse().unwrap()],
        anonymous_pull: true,
        users: Some(vec!["ci".into()]),
        registries: Some(vec!["q.test".parse().unwrap()]),
        stored: vec!["q.test/team/app".parse().unwrap()],
        has_no_logins: false,
    };
    let approval = format!("['q.test/team/app@{}']", digest(1));
    for (source, expected) in [
        (
            "images:\n- match: q.test\n- match: q.test/team/*".into(),
            "p:3: this rule is shadowed: q.test on line 2",
        ),
        ("images: [{match: q.test/bad/app}]".into(), "--deny q.test/bad refuses all of it"),
        ("images: [{match: docker.io}]".into(), "matches nothing that --allow covers"),
        ("images: [{match: r.test}]".into(), "its registry has no endpoint"),
        ("images: [{match: q.test/taem/*}]".into(), "matches nothing in the data directory"),
        ("images: [{match: q.test, signedBy: {issuer: x, subject: '*'}}]".into(), "from anyone"),
        (format!("approve: {approval}"), "no minAge or frozenTags applies to q.test/team/app"),
        (format!("approve: {approval}\ndeny: {approval}"), "p:1: this digest is under deny too"),
        ("users:\n- name: '*'\n- name: ci".into(), "p:3: this entry is shadowed"),
        ("users: [{name: cl}]".into(), "matches no user"),
        ("users: [{name: ci, pull: q.test}]".into(), "--anonymous-pull lets anyone pull"),
    ] {
        let found = findings(&source, &surroundings);
        assert!(
            matches!(&found[..], [(Severity::Warning, it)] if it.contains(expected)),
            "{source}: {found:?}"
        );
    }
    assert!(findings("images:\n- match: q.test/team/*\n- match: q.test", &surroundings).is_empty());
}
