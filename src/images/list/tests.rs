use super::*;

fn parse(text: &str) -> ImageList {
    parse_list(text, Path::new("")).unwrap()
}

fn names(text: &str) -> Vec<String> {
    let images = super::super::named::merge(parse(text).images().cloned().collect(), drop);
    let mut names: Vec<_> = images.iter().map(|image| image.name.to_string()).collect();
    names.sort();
    names
}

fn refusal(text: &str) -> String {
    format!("{:#}", parse_list(text, Path::new("")).err().expect(text))
}

#[test]
fn a_list_may_have_comments_blanks_and_quotes() {
    let list = "# image: list\n\n  a.io/x:1  # why\n\u{feff}\"a.io/y:2\"\noci://a.io/z:3";
    assert_eq!(names(list), ["a.io/x:1", "a.io/y:2", "a.io/z:3"]);
    assert!(refusal("a\n\nb c\n").starts_with("line 3"));
}

#[test]
fn images_are_found_wherever_kubernetes_puts_them() {
    let expected = ["a.io/init:1", "a.io/operand:3", "a.io/volume:2", "docker.io/library/nginx:latest"];
    assert_eq!(names(include_str!("../../../fuzz/seeds/list/chart")), expected);
    assert_eq!(names(r#"{"items": [{"spec": {"containers": [{"image": "a.io/x:1"}]}}]}"#), ["a.io/x:1"]);
    assert!(refusal("kind: Pod\ncontainers:\n- image: 'a.io/x:'\n").contains("a container's image"));
    assert!(refusal("kind: Pod\n---\nkind: Pod\nspec:\n\timage: a\n").starts_with("line 5: this has a tab"));
}

#[test]
fn whatever_looks_like_an_image_is_taken_or_mentioned_but_no_secret_is() {
    let compose = "services:\n  a: {image: a.io/bare}\n  b: {image: 'a.io/b:${NO_SUCH_TAG:-2}'}\n  c: {image: 'a.io/c:${NO_SUCH_TAG}'}\n";
    assert_eq!(names(compose), ["a.io/b:2", "a.io/bare:latest"]);
    assert_eq!(
        parse(compose).warnings,
        ["a.io/c:${NO_SUCH_TAG} may be an image, and is not taken; if it is one, name it"]
    );

    let built = parse("services:\n  a: {build: ., image: mine}\n");
    assert!(built.is_empty() && built.warnings[0].starts_with("mine may be"));

    let objects = "kind: Cluster
spec:
  imageName: a.io/database:17
  exporter: {image: {registry: a.io, repository: exporter, tag: v2}}
  backup: {image: {repository: a.io/untagged}}
  env: [{name: RELATED_IMAGE_AGENT, value: 'a.io/agent:3'}, {name: LOGIN, value: 'user/x:password'}]
  args: [--sidecar=a.io/sidecar:4, --database=a.io/database:17, 'https://a.io/page:1']
---
kind: Secret
stringData: {image: 'a.io/secret:1', other: 'a.io/secret:2'}
---
apiVersion: operator.tigera.io/v1
kind: ImageSet
";
    assert_eq!(names(objects), ["a.io/agent:3", "a.io/database:17", "a.io/exporter:v2"]);
    let warnings = parse(objects).warnings;
    let mentioned: Vec<_> = warnings.iter().filter_map(|it| it.split(' ').next()).collect();
    assert_eq!(mentioned, ["a.io/sidecar:4", "a.io/untagged"]);
}

#[test]
fn a_mistake_in_an_image_set_is_named_with_its_line() {
    for (body, expected) in [
        ("image: [a]", "line 3: unknown key \"image\" at the start of a line; did you mean images?"),
        ("images:\n- repository: a\nsemver: '1'", "line 5: semver belongs in an entry of images"),
        ("images:\n- {repository: a}", "line 4: this entry needs either name, or repository with"),
        ("images:\n- {repository: a, tags: []}", "line 4: this entry needs either name"),
        ("images:\n- {repository: 'a:1', latest: 2}", "line 4: repository: it cannot have a tag"),
        ("images:\n- {repository: a, latest: 0}", "line 4: latest: write how many"),
        ("images:\n- {repository: a, semver: new}", "line 4: semver: write a version"),
        ("images:\n- {repository: a, tags: '^v[0-9]'}", "line 4: tags: write a tag"),
        ("images:\n- repository: a\n  tags: *-alpine", "line 5"),
        ("images: [A]", "line 3: images: invalid repository name"),
        ("platforms: [amd64]", "line 3: platforms: invalid platform"),
        ("charts: [{chart: wiki}]", "line 3: chart: write an oci:// URL or a .tgz file, or add repo"),
        (
            "charts: [{chart: wiki, repo: 'https://me:secret@a.io'}]",
            "line 3: chart: a URL cannot hold a login",
        ),
        ("files: [{name: a}]", "line 3: this entry needs either path or url"),
    ] {
        let refusal = refusal(&format!("apiVersion: pullgate/v1\nkind: ImageSet\n{body}\n"));
        assert!(refusal.starts_with(expected) && !refusal.contains("secret"), "{body}: {refusal}");
    }
    assert!(refusal("apiVersion: pullgate/v2\nkind: ImageSet\n").contains("write pullgate/v1"));
    assert!(refusal("kind: ImageSet\nimages: [a]\n").contains("needs apiVersion"));
    assert!(refusal("# pullgate lock 2\na\n").contains("format 2"));
}

#[test]
fn an_image_set_reads_the_same_in_any_letter_case_as_json_and_among_other_documents() {
    let json = r#"{"apiVersion": "pullgate/v1", "kind": "ImageSet", "images": ["a.io/x:1.10"]}"#;
    let mixed = "# Site\n---\nkind: ConfigMap\n---\nAPIVersion: Pullgate/V1\nKind: imageset\nImages: a.io/x:1.10\nfiles:\n---\n";
    assert_eq!([names(json), names(mixed)], [["a.io/x:1.10"]; 2]);
}

#[test]
fn each_field_of_haulers_that_is_not_honoured_gets_a_warning() {
    let list = parse(include_str!("../../../fuzz/seeds/list/hauler"));
    let entries: Vec<_> = list.entries.iter().map(|entry| entry.source.to_string()).collect();
    let expected = "mirror.test/team/app:1 quay.io/team/db:2 docker.io/hauler/wiki quay.io/charts/certs \
                    docker.io/hauler/install.sh:latest docker.io/hauler/readme.md:latest";
    assert_eq!(entries.join(" "), expected);
    let platforms = ["linux/amd64", "linux/arm64", "all"].map(|it| it.parse().ok());
    assert!(list.entries.iter().map(|entry| entry.platforms.clone()).take(3).eq(platforms));
    let warned: Vec<_> = list.warnings.iter().filter_map(|it| it.split(" is not honoured").next()).collect();
    assert_eq!(warned, ["line 8: hauler.dev/key", "line 14: rewrite", "line 20: usernameEnv"]);
}

#[test]
fn an_exclusion_covers_repositories_and_tags() {
    let covers = |pattern: &str, image: &str| {
        pattern.parse::<entry::Exclusion>().unwrap().covers(&image.parse().unwrap())
    };
    assert!(covers("docker.io/rancher/*-windows*", "rancher/agent-windows:1"));
    assert!(covers("rancher/*-windows*", "rancher/runtime:v1-windows-amd64"));
    assert!(
        covers("alpine:edge*", "alpine:edge")
            && covers("*-debug", "quay.io/a/b:1-debug")
            && covers("quay.io", "quay.io/a:1")
    );
    assert!(
        !covers("alpine:edge*", "alpine:3") && !covers("rancher/*-windows*", "quay.io/rancher/a-windows:1")
    );
}
