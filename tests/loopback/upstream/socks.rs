//! SOCKS proxies.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use testkit::{FakeRegistry, Image, TestCa, assert_mentions};

use crate::site::{APP, Site, hub, pullgate, registry_with};
use crate::yaml;

/// A SOCKS5 proxy that leads every connection to one registry.
struct Socks {
    addr: SocketAddr,
    /// `[user:password@]host:port` of each connection.
    asked: Arc<Mutex<Vec<String>>>,
}

impl Socks {
    fn to(registry: &FakeRegistry) -> Self {
        let (listener, target) = (TcpListener::bind("127.0.0.1:0").unwrap(), registry.addr());
        let proxy = Self { addr: listener.local_addr().unwrap(), asked: Arc::default() };
        let asked = proxy.asked.clone();
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let asked = asked.clone();
                std::thread::spawn(move || {
                    let request = negotiate(&client)?;
                    asked.lock().unwrap().push(request);
                    testkit::net::relay(&client, target)
                });
            }
        });
        proxy
    }

    fn asked(&self) -> Vec<String> {
        let mut asked = self.asked.lock().unwrap().clone();
        asked.dedup();
        asked
    }
}

fn negotiate(mut client: &TcpStream) -> io::Result<String> {
    let bytes = move |count: u8| {
        let (mut bytes, mut client) = (vec![0; count.into()], client);
        client.read_exact(&mut bytes).map(|()| bytes)
    };
    let text = || io::Result::Ok(String::from_utf8(bytes(bytes(1)?[0])?).unwrap());
    let has_login = bytes(bytes(2)?[1])?.contains(&2);
    client.write_all(&[5, if has_login { 2 } else { 0 }])?;
    let mut login = String::new();
    if has_login {
        bytes(1)?;
        login = format!("{}:{}@", text()?, text()?);
        client.write_all(&[1, 0])?;
    }
    let host = match bytes(4)?[3] {
        1 => Ipv4Addr::from(<[u8; 4]>::try_from(bytes(4)?).unwrap()).to_string(),
        _ => text()?,
    };
    let port = u16::from_be_bytes(bytes(2)?.try_into().unwrap());
    client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0])?;
    Ok(format!("{login}{host}:{port}"))
}

#[test]
fn the_proxy_gets_the_login_and_a_name_that_only_it_can_resolve() {
    let (ca, image) = (TestCa::generate(), Image::small("app"));
    let upstream = registry_with(&image).with_tls(&ca.issue(&["mirror.test"]), None);
    for (variable, scheme) in
        [("HTTPS_PROXY", "socks5"), ("https_proxy", "socks5h"), ("HTTPS_PROXY", "socks")]
    {
        let proxy = Socks::to(&upstream);
        let launch = pullgate()
            .registries(yaml::mirror("docker.io", &["mirror.test".into()]))
            .env("SSL_CERT_FILE", ca.cert_file())
            .env(variable, format!("{scheme}://dante:proxy%40secret@{}", proxy.addr));
        let mut gate = launch.clone().start();
        hub(&gate, APP).pull("v1", &image);
        assert_eq!(proxy.asked(), ["dante:proxy@secret@mirror.test:443"]);

        let report = String::from_utf8(launch.cli("doctor").output().unwrap().stdout).unwrap();
        assert_mentions(&report, &["answers 200"]);
        gate.stop();
        for text in [gate.log(), report] {
            assert!(
                text.contains(&format!("socks5h://{}", proxy.addr)) && !text.contains("40secret"),
                "{text}"
            );
        }
    }
}

#[test]
fn all_proxy_is_ignored_as_containerd_ignores_it() {
    let proxy = Socks::to(&FakeRegistry::start());
    let url = format!("socks5://{}", proxy.addr);
    Site::launched(Image::small("app"), |launch, _| launch.env("ALL_PROXY", url)).pull();
    assert!(proxy.asked().is_empty());
}

#[test]
fn an_unknown_scheme_stops_the_start() {
    let refusal = pullgate().env("HTTPS_PROXY", "ftp://user:secret@127.0.0.1:1").refusal();
    assert!(refusal.contains("socks5://") && !refusal.contains("secret"), "{refusal}");
}

#[test]
fn the_guard_judges_the_target_and_not_the_proxy() {
    let (ca, image) = (TestCa::generate(), Image::small("app"));
    let upstream = registry_with(&image).with_tls(&ca.issue(&["public.test"]), None);
    let proxy = Socks::to(&upstream);
    let launch = pullgate().with_default_endpoint().env("SSL_CERT_FILE", ca.cert_file());
    let gate = launch.env("HTTPS_PROXY", format!("socks5://{}", proxy.addr)).start();
    gate.repo(APP).ns("public.test").pull("v1", &image);
    let inside = FakeRegistry::start_on([127, 0, 0, 2]);
    gate.repo(APP).ns(inside.host()).manifest("v1").has_error(403, "DENIED");
    assert_eq!(proxy.asked(), ["public.test:443"]);
}
