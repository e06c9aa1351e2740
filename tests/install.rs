//! `cargo install`, from a package archive and from a git URL. Needs root; run it with `scripts/test install`.
//!
//! The builds are debug ones in the project's target directory, which has their dependencies already. They replace
//! its `pullgate` until cargo next runs, which is why no other test shares this binary.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::{Mutex, PoisonError};

use tempfile::TempDir;
use testkit::real::{Run, Sandbox};
use testkit::{FakeRegistry, Image, Launch};

const PROJECT: &str = env!("CARGO_MANIFEST_DIR");
const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Both builds leave their binary at one path.
static BUILDING: Mutex<()> = Mutex::new(());

fn target_directory() -> &'static Path {
    Path::new(env!("CARGO_TARGET_TMPDIR")).parent().unwrap()
}

fn cargo(line: &str) -> Command {
    let mut command = Command::new(env!("CARGO"));
    command.args(line.split(' ')).arg("--target-dir").arg(target_directory()).current_dir(PROJECT);
    command.env("CARGO_INCREMENTAL", "0").env("CARGO_PROFILE_DEV_DEBUG", "false");
    command
}

fn install(source: &str, place: &str) -> TempDir {
    let root = TempDir::new().unwrap();
    let _turn = BUILDING.lock().unwrap_or_else(PoisonError::into_inner);
    cargo("install --locked --debug").args([source, place]).arg("--root").arg(root.path()).succeeds();
    root
}

/// Runs the installed binary where neither the checkout nor cargo's copies of it can be seen.
fn assert_serves_a_pull(root: &TempDir) {
    let sandbox = Sandbox::enter();
    let cargo_home = std::env::var("CARGO_HOME").unwrap();
    for directory in [target_directory(), Path::new(PROJECT), Path::new(&cargo_home)] {
        sandbox.command("mount -t tmpfs tmpfs").arg(directory).succeeds();
    }
    // This thread's alone, now that it has a mount namespace of its own.
    std::env::set_current_dir(root).unwrap();

    let (upstream, image) = (FakeRegistry::start(), Image::small("app"));
    upstream.add_image("team/app", "1", &image);
    let launch = Launch::new(root.path().join("bin/pullgate"))
        .registries(format!("mirrors: {{docker.io: {{endpoint: ['{}']}}}}", upstream.url("")));
    assert_eq!(launch.run("--version"), format!("pullgate {VERSION}"));
    let gate = launch.start();
    gate.repo("team/app").pull("1", &image);
    gate.get("/").has_status(200).mentions(&["<style", "team/app"]);
}

#[test]
fn a_package_archive_installs_a_binary_that_serves_a_pull() {
    cargo("package --locked --allow-dirty --no-verify --package pullgate").succeeds();
    let archive = target_directory().join(format!("package/pullgate-{VERSION}.crate"));
    let directory = TempDir::new().unwrap();
    Command::new("tar")
        .arg("-xzf")
        .arg(archive)
        .arg("--strip-components=1")
        .current_dir(&directory)
        .succeeds();

    let root = install("--path", directory.path().to_str().unwrap());
    drop(directory);
    assert_serves_a_pull(&root);
}

#[test]
fn a_git_url_installs_a_binary_that_serves_a_pull() {
    // What a commit of the working tree would hold. The same files make the same commit.
    let repository = Path::new(env!("CARGO_TARGET_TMPDIR")).join("install-git");
    let _ = fs::remove_dir_all(&repository);
    fs::create_dir_all(&repository).unwrap();
    let git = |line: &str| {
        let mut command = Command::new("git");
        command.current_dir(PROJECT).env("GIT_DIR", repository.join(".git")).env("GIT_WORK_TREE", PROJECT);
        command.env("GIT_CONFIG_GLOBAL", "/dev/null").env_remove("GIT_INDEX_FILE");
        command.envs(["GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE"].map(|name| (name, "2000-01-01T00:00:00Z")));
        command.args(["-c", "user.name=test", "-c", "user.email=test@example.com"]);
        command.args(line.split(' ')).succeeds()
    };
    for line in ["init", "add --all", "commit --message snapshot"] {
        git(line);
    }

    // With no package named, so this fails if the repository gains a second one that has a binary.
    assert_serves_a_pull(&install("--git", &format!("file://{}", repository.display())));
}
