//! With many connections open, each gives up its buffers between requests, and its client cannot tell.

use testkit::{Client, Connection, Image, KIB, MIB, Pullgate};

use crate::site::{MINE, Site, allow_many_connections, let_background_work_run, pullgate};

const PING: &str = "GET /v2/ HTTP/1.1\r\nhost: x\r\n\r\n";

/// Idle connections that have each been answered once.
fn crowd(gate: &Pullgate, count: usize) -> Vec<Connection> {
    allow_many_connections();
    let open = |_| {
        let mut connection = gate.client().call("GET", "/v2/").begin();
        connection.response().has_status(200);
        connection
    };
    (0..count).map(open).collect()
}

fn plain_and_secure(gate: &Pullgate) -> [Client; 2] {
    [gate.client(), gate.client().tls("localhost", &gate.get("/ca.crt").body)]
}

#[test]
fn an_idle_connection_in_a_crowd_holds_little_memory() {
    const COUNT: usize = 600;
    let gate = pullgate().start();
    let _first = crowd(&gate, 300);
    let before = gate.peak_memory();
    let _more = crowd(&gate, COUNT);
    let each = (gate.peak_memory() - before) / COUNT;
    assert!(each < 6 * KIB, "{each} bytes");
}

#[test]
fn one_connection_carries_pulls_and_pushes_however_they_are_cut_and_queued() {
    let site = Site::with_layer(24 * MIB, &[]);
    let (_crowd, pushed) = (crowd(&site.gate, 300), Image::small("mine"));
    for client in plain_and_secure(&site.gate) {
        let mut connection = client.connect().unwrap();
        for _ in ["cold or warm", "warm"] {
            connection.send(&site.app().blob_call("GET", site.layer()));
            assert_eq!(connection.response().delivers(site.layer()).headers.get("connection"), None);
        }

        // The next request arrives, whole or in part, with the last one or while its reply is stuck.
        for cut in [0, 1, 10, PING.len() - 1, PING.len()] {
            connection.send(&site.app().blob_call("GET", site.layer()));
            connection.write([PING, &PING[..cut]].concat());
            connection.response().delivers(site.layer());
            connection.response().has_status(200);
            connection.write(&PING[cut..]);
            connection.response().has_status(200);
        }
        connection.write(PING.repeat(100));
        (0..100).for_each(|_| _ = connection.response().has_status(200));

        connection.send(&client.call("GET", "/v2/").header("x-long", "x".repeat(20 * KIB)));
        connection.response().has_status(200);
        connection.send(&client.repo(MINE).post_call(&pushed.config));
        connection.response().has_status(201);
        connection.send(&client.repo(MINE).blob_call("GET", &pushed.config));
        connection.response().delivers(&pushed.config);
    }
}

#[test]
fn a_connection_in_a_crowd_still_closes_when_it_should() {
    let mut site = Site::with_layer(24 * MIB, &[]).warmed();
    let _crowd = crowd(&site.gate, 300);
    let blob = format!("GET /v2/team/app/blobs/{}", site.layer().digest);
    let mut idle = Vec::new();
    for client in plain_and_secure(&site.gate) {
        let rested = || {
            let mut connection = client.call("GET", "/v2/").begin();
            connection.response().has_status(200);
            connection
        };
        for ending in ["HTTP/1.0", "HTTP/1.1\r\nhost: x\r\nconnection: close"] {
            let mut connection = rested();
            connection.write(format!("{blob} {ending}\r\n\r\n"));
            assert!(connection.wait_for_close().ends_with(&site.layer().bytes));
        }
        let mut connection = rested();
        connection.write([PING, "nonsense\r\n\r\n"].concat());
        connection.response().has_status(200);
        assert!(connection.wait_for_close().starts_with(b"HTTP/1.1 400"));
        for beginning in ["", "\r\n", "GET /v2"] {
            let mut connection = rested();
            connection.write([PING, beginning].concat());
            connection.response().has_status(200);
            idle.push(connection);
        }
    }
    let_background_work_run();
    site.gate.stop();
    assert!(!site.gate.log().contains("requests in progress"));
    idle.into_iter().for_each(|connection| assert!(connection.wait_for_close().is_empty()));
}
