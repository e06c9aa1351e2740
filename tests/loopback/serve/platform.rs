//! Where Linux and other systems differ. `scripts/test portable` runs these as the other systems would.

use testkit::{Gate, MIB, assert_mentions};

use crate::site::{NEVER_GIVE_UP, Site, pullgate};

const HAS_LINUX_CALLS: bool = cfg!(all(target_os = "linux", not(feature = "portable")));

#[test]
fn a_cached_layer_goes_by_sendfile_only_on_linux() {
    let site = Site::with_layer(MIB, &[]).warmed();
    let before = site.gate.metric("sendfile_bytes_total") as usize;
    site.pull_layer().has_cache_status("hit");
    let sent = || site.gate.metric("sendfile_bytes_total") as usize;
    testkit::wait_until("the counter", || if HAS_LINUX_CALLS { sent() >= before + MIB } else { sent() == 0 });
}

#[test]
fn so_does_what_has_arrived_of_a_download_and_the_last_byte_still_waits_for_the_digest() {
    for is_corrupt in [false, true] {
        let site = Site::with_layer(4 * MIB, NEVER_GIVE_UP);
        let rest = Gate::default();
        let held = rest.clone();
        site.upstream.on(site.layer(), move |_, reply| {
            if is_corrupt { reply.corrupt() } else { reply }.hold_at(4 * MIB - 1, &held)
        });
        let follow = || site.app().blob_call("GET", site.layer()).open().read_to(4 * MIB - 1);
        let first = follow();
        let before = site.gate.metric("sendfile_bytes_total");
        let late = follow();
        let is_sent = || site.gate.metric("sendfile_bytes_total") >= before + (3 * MIB) as f64;
        testkit::wait_until("the counter", || is_sent() == HAS_LINUX_CALLS);
        let part = site.app().blob_call("GET", site.layer()).header("range", format!("bytes=0-{}", MIB - 1));
        let part = part.open().read_to(MIB - 1);
        rest.open();
        assert_eq!(part.finish().whole, !is_corrupt);
        for response in [first.finish(), late.finish()] {
            assert_eq!(response.whole, !is_corrupt);
            assert!(is_corrupt || response.body == site.layer().bytes);
        }
    }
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
