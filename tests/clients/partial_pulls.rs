//! Podman fetches only the files of a `zstd:chunked` layer that it lacks, as several ranges in one request.

use serde_json::Value;
use testkit::real::images::{ARCHITECTURE, Layer, runnable};
use testkit::real::{DockerRegistry, Sandbox};
use testkit::{KIB, seeded_bytes, sha256};

use crate::support::{mirrors_yaml, podman_run, pullgate};

const FILES: usize = 30;
const FILE_BYTES: usize = 100 * KIB;
const CHANGED: [usize; 3] = [3, 14, 25];

const STORAGE: &str = r#"[storage]
driver = "overlay"
runroot = "/run/containers/storage"
graphroot = "/var/lib/containers/storage"
[storage.options]
pull_options = {enable_partial_images = "true"}
"#;

fn file(number: usize, version: &str) -> Vec<u8> {
    let version = if CHANGED.contains(&number) { version } else { "" };
    seeded_bytes(&format!("file {number} {version}"), FILE_BYTES)
}

#[test]
fn podman_pulls_only_the_changed_files_of_a_cold_and_of_a_cached_layer() {
    let sandbox = Sandbox::enter();
    sandbox.write("/etc/containers/storage.conf", STORAGE);
    let upstream = DockerRegistry::start();
    for version in ["1", "2"] {
        let files = (0..FILES).map(|number| (format!("f{number:02}"), file(number, version)));
        let image = runnable(
            ARCHITECTURE,
            &[Layer::busybox(), Layer::of_files(files)],
            &["sha256sum", "/f14", "/f15"],
        );
        upstream.add_image("plain", version, &image);
        let [plain, chunked] =
            ["plain", "team/app"].map(|name| format!("docker://{}/{name}:{version}", upstream.addr()));
        sandbox.run(&format!("skopeo copy --src-tls-verify=false {plain} oci:layout:{version}"));
        // Without what it remembers of the upstream's blobs, skopeo compresses them anew.
        sandbox.run("rm -rf /var/lib/containers/cache");
        sandbox.run(&format!(
            "skopeo copy --dest-compress-format zstd:chunked oci:layout:{version} oci:chunked:{version}"
        ));
        sandbox.run(&format!(
            "skopeo copy --preserve-digests --dest-tls-verify=false oci:chunked:{version} {chunked}"
        ));
    }
    let registries = mirrors_yaml(&["docker.io"], &format!("http://{}", upstream.addr()));
    let server =
        pullgate().listen(["127.0.0.1:5000"]).registries(registries).args(["--log-format", "json"]).start();

    for _ in ["cold", "cached"] {
        sandbox.run("podman rmi --all --force");
        sandbox.run("podman pull --tls-verify=false localhost:5000/team/app:1");
        let earlier = server.log().len();
        sandbox.run("podman pull --tls-verify=false localhost:5000/team/app:2");
        let sums = [14, 15].map(|number| format!("{}  /f{number}", &sha256(&file(number, "2"))[7..]));
        assert_eq!(podman_run(&sandbox, "localhost:5000/team/app:2"), sums.join("\n"));

        let log = server.log();
        let requests = log[earlier..].lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        let largest = requests.max_by_key(|request| request["bytes"].as_u64()).unwrap();
        // One reply has all the changed files, and none of those between them.
        let files = largest["bytes"].as_u64().unwrap() as usize / FILE_BYTES;
        assert_eq!((&largest["status"], files), (&206.into(), CHANGED.len()), "{largest}");
    }
}
