//! The module table of `docs/architecture.md` is true of `src/`.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use crate::manual::{PROJECT, find_all};

/// The module that each file belongs to, with the file's text.
fn sources() -> Vec<(String, String)> {
    let root = Path::new(PROJECT).join("src");
    let module = |path: &Path| {
        let top = path.strip_prefix(&root).unwrap().iter().next().unwrap();
        top.to_str().unwrap().trim_end_matches(".rs").to_owned()
    };
    let files = testkit::disk::files_under(&root).into_iter();
    let files = files.filter(|path| path.extension().is_some_and(|it| it == "rs"));
    let sources = files.map(|path| (module(&path), fs::read_to_string(path).unwrap()));
    sources.filter(|(module, _)| module != "lib" && module != "main").collect()
}

#[test]
fn every_module_has_a_row_and_imports_only_what_that_allows() {
    let page = fs::read_to_string(Path::new(PROJECT).join("docs/architecture.md")).unwrap();
    let names = |cell| find_all(r"`(\w+)`", cell);
    let cells = page.lines().filter(|line| line.starts_with("| `")).map(|line| line.split('|').collect());
    let rows: Vec<_> = cells.map(|cells: Vec<_>| (names(cells[1]), names(cells[3]))).collect();
    let sources = sources();
    assert_eq!(
        rows.iter().flat_map(|(modules, _)| modules.clone()).collect::<BTreeSet<_>>(),
        sources.iter().map(|(module, _)| module.as_str()).collect()
    );

    let row_of = |module| rows.iter().position(|(modules, _)| modules.contains(&module)).unwrap();
    for (module, text) in &sources {
        assert!(!text.contains("crate::{"), "{module}: give each import from the crate a line of its own");
        let own = row_of(module);
        // Unit tests anywhere take their seed from `invariants`.
        for import in
            find_all(r"\bcrate::(\w+)", text).into_iter().filter(|it| *it != module && *it != "invariants")
        {
            assert!(row_of(import) > own, "{module} imports {import}, which is not below it");
            assert!(!rows[own].1.contains(&import), "{module} is to know nothing of {import}");
        }
    }
}

#[test]
fn only_assembly_and_the_s3_files_know_of_the_bucket() {
    let root = Path::new(PROJECT).join("src");
    for path in testkit::disk::files_under(&root) {
        let name = path.strip_prefix(&root).unwrap().to_str().unwrap();
        let may_know = ["app", "cli", "hosted/s3", "hosted/tests", "storage/s3", "tiers/s3"];
        if name.ends_with(".rs") && !may_know.iter().any(|prefix| name.starts_with(prefix)) {
            assert!(!fs::read_to_string(&path).unwrap().contains("storage::s3"), "{name}");
        }
    }
}

#[test]
fn every_file_that_the_page_names_exists() {
    let page = fs::read_to_string(Path::new(PROJECT).join("docs/architecture.md")).unwrap();
    let files = testkit::disk::files_under(&Path::new(PROJECT).join("src"));
    for name in find_all(r"`([\w/]+\.rs)`", &page) {
        assert!(files.iter().any(|path| path.ends_with(name)), "{name}");
    }
}
