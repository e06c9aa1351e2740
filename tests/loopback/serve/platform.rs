//! Where Linux and other systems differ. `scripts/test portable` runs these as the other systems would.

use testkit::{MIB, assert_mentions};

use crate::site::{Site, pullgate};

const HAS_LINUX_CALLS: bool = cfg!(all(target_os = "linux", not(feature = "portable")));

#[test]
fn a_cached_layer_goes_by_sendfile_only_on_linux() {
    let site = Site::with_layer(MIB, &[]).warmed();
    site.pull_layer().has_cache_status("hit");
    let metrics = || String::from_utf8_lossy(&site.gate.get("/metrics").body).into_owned();
    let sends_nothing = || metrics().contains("\npullgate_sendfile_bytes_total 0\n");
    testkit::wait_until("the counter", || sends_nothing() != HAS_LINUX_CALLS);
}

#[test]
fn a_data_directory_too_deep_for_a_socket_still_serves_and_takes_commands_only_on_linux() {
    let launch = pullgate();
    let gate = launch.clone().data_dir(launch.path(&"deep/".repeat(30))).start();
    gate.get("/v2/").has_status(200);
    if HAS_LINUX_CALLS {
        assert!(gate.launch().images().is_empty());
    } else {
        gate.wait_for_log(&["WARN", "commands cannot reach this server", "shorter --data-dir"]);
        assert_mentions(&gate.launch().fails("ls"), &["shorter --data-dir"]);
    }
}
