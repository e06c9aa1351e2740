//! A registry on loopback that misbehaves on demand and records what it is asked.
//!
//! Left alone it serves what was added to it. A *script* is handed each request that matches its
//! *pattern*, with the reply that would have been sent, and returns the reply to send. A pattern is
//! some words that must all occur in `METHOD target`, or a blob, which stands for GETs of its digest.
//! A second instance plays a storage service, a token service (at `/token`) or an HTTP proxy.
//!
//! ```
//! use testkit::{Blob, Client, FakeRegistry, Reply};
//!
//! let layer = Blob::seeded("layer", 1000);
//! let upstream = FakeRegistry::start();
//! upstream.add_blob("team/app", &layer);
//! upstream.once(&layer, |_, reply| reply.cut_at(500));
//! upstream.on("HEAD /blobs/", |_, _| Reply::status(405));
//!
//! let app = Client::new(upstream.addr()).repo("team/app");
//! assert!(!app.blob(&layer).whole);
//! app.pull_blob(&layer);
//! app.head_blob(&layer).has_status(405);
//! assert_eq!(upstream.count(&layer), 2);
//! ```

mod reply;
mod request;
mod server;
mod shelf;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard};

use base64::prelude::{BASE64_STANDARD, Engine};

pub use self::reply::{Gate, Reply};
pub use self::request::{Pattern, Request};
use self::server::Server;
pub use self::shelf::Ranges;
use self::shelf::Shelf;
use crate::{Blob, Identity, Image, Index, TestCa, wait_until};

type Script = Arc<dyn Fn(&Request, Reply) -> Reply + Send + Sync>;
type Doorkeeper = Box<dyn Fn(&Request) -> Option<Reply> + Send>;

struct Rule {
    pattern: Pattern,
    uses_left: usize,
    script: Script,
}

#[derive(Default)]
struct State {
    shelf: Shelf,
    doorkeeper: Option<Doorkeeper>,
    rules: Vec<Rule>,
    requests: Vec<Request>,
}

pub struct FakeRegistry {
    server: Server,
    state: Arc<Mutex<State>>,
}

/// The value of an `Authorization` header for a login.
pub fn basic(user: &str, password: &str) -> String {
    format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}")))
}

impl FakeRegistry {
    pub fn start() -> Self {
        Self::start_on(Ipv4Addr::LOCALHOST)
    }

    /// Listens on another loopback address.
    pub fn start_on(ip: impl Into<IpAddr>) -> Self {
        let state = Arc::<Mutex<State>>::default();
        let shared = state.clone();
        Self { server: Server::start(ip.into(), move |request| answer(&shared, request)), state }
    }

    /// Speaks only TLS. With `clients`, it requires a client certificate from that CA.
    pub fn with_tls(self, identity: &Identity, clients: Option<&TestCa>) -> Self {
        self.server.use_tls(identity, clients);
        self
    }

    pub fn addr(&self) -> SocketAddr {
        self.server.addr()
    }

    /// `address:port`, as in a `configs` key.
    pub fn host(&self) -> String {
        self.addr().to_string()
    }

    pub fn url(&self, path: &str) -> String {
        format!("{}://{}{path}", if self.server.uses_tls() { "https" } else { "http" }, self.addr())
    }

    /// Cuts every connection and refuses new ones. The port stays reserved.
    pub fn stop(&self) {
        self.server.stop();
    }

    pub fn resume(&self) {
        self.server.listen();
    }

    /// A `repository` that starts with a slash is a whole path, in place of `/v2/<repository>`.
    pub fn add_blob(&self, repository: &str, blob: &Blob) {
        self.state().shelf.add_blob(repository, blob);
    }

    /// Serves `manifest` by its digest and by `reference`.
    pub fn add_manifest(&self, repository: &str, reference: &str, manifest: &Blob) {
        self.state().shelf.add_manifest(repository, reference, manifest);
    }

    pub fn add_image(&self, repository: &str, reference: &str, image: &Image) {
        image.blobs().for_each(|blob| self.add_blob(repository, blob));
        self.add_manifest(repository, reference, &image.manifest);
    }

    pub fn add_index(&self, repository: &str, reference: &str, index: &Index) {
        index.images.iter().for_each(|image| self.add_image(repository, &image.manifest.digest, image));
        self.add_manifest(repository, reference, &index.manifest);
    }

    pub fn set_ranges(&self, ranges: Ranges) {
        self.state().shelf.ranges = ranges;
    }

    /// Challenges for a Basic login. Scripts see only the requests that get past this.
    pub fn require_login(&self, user: &str, password: &str) {
        let login = basic(user, password);
        self.state().doorkeeper = Some(Box::new(move |request| {
            (request.header("authorization") != Some(&login))
                .then(|| Reply::challenge(r#"Basic realm="fake""#))
        }));
    }

    /// Challenges for a token from `issuer`, which may be this registry, whose scope is exactly the
    /// repository asked for. Scripts see only the requests that get past this.
    pub fn require_token_from(&self, issuer: &Self) {
        let realm = issuer.url("/token");
        self.state().doorkeeper = Some(Box::new(move |request| {
            let scope = format!("repository:{}:pull", request.repository()?);
            let challenge = format!(r#"Bearer realm="{realm}",service="fake.test",scope="{scope}""#);
            (request.token_scope() != Some(&scope)).then(|| Reply::challenge(&challenge))
        }));
    }

    /// Scripts run in the order in which they were added. They may block.
    pub fn on(
        &self,
        pattern: impl Into<Pattern>,
        script: impl Fn(&Request, Reply) -> Reply + Send + Sync + 'static,
    ) {
        self.times(usize::MAX, pattern, script);
    }

    pub fn once(
        &self,
        pattern: impl Into<Pattern>,
        script: impl Fn(&Request, Reply) -> Reply + Send + Sync + 'static,
    ) {
        self.times(1, pattern, script);
    }

    /// Applies `script` to the next `count` matching requests.
    pub fn times(
        &self,
        count: usize,
        pattern: impl Into<Pattern>,
        script: impl Fn(&Request, Reply) -> Reply + Send + Sync + 'static,
    ) {
        self.state().rules.push(Rule { pattern: pattern.into(), uses_left: count, script: Arc::new(script) });
    }

    /// Sends the same reply to every matching request.
    pub fn answer(&self, pattern: impl Into<Pattern>, reply: Reply) {
        self.on(pattern, move |_, _| reply.clone());
    }

    /// Accepts connections and requests, and never answers.
    pub fn fall_silent(&self) {
        self.answer("", Reply::silence());
    }

    /// Holds matching replies after `offset` bytes of their body, until the gate is opened.
    pub fn hold(&self, pattern: impl Into<Pattern>, offset: usize) -> Gate {
        let gate = Gate::default();
        let held = gate.clone();
        self.on(pattern, move |_, reply| reply.hold_at(offset, &held));
        gate
    }

    /// Holds matching replies, headers included, until the gate is opened.
    pub fn hold_headers(&self, pattern: impl Into<Pattern>) -> Gate {
        let gate = Gate::default();
        let held = gate.clone();
        self.on(pattern, move |_, reply| {
            held.wait();
            reply
        });
        gate
    }

    /// Sends matching requests on to the same path at `storage`, with a signature in the query.
    pub fn redirect(&self, pattern: impl Into<Pattern>, storage: &Self) {
        let base = storage.url("");
        self.on(pattern, move |request, _| {
            Reply::redirect(307, &format!("{base}{}?signature=signed-{}", request.path(), request.serial))
        });
    }

    /// Removes every script.
    pub fn behave(&self) {
        self.state().rules.clear();
    }

    /// The matching requests so far, oldest first. A request is recorded before it is answered.
    pub fn requests(&self, pattern: impl Into<Pattern>) -> Vec<Request> {
        let pattern = pattern.into();
        self.state().requests.iter().filter(|request| pattern.matches(request)).cloned().collect()
    }

    pub fn count(&self, pattern: impl Into<Pattern>) -> usize {
        self.requests(pattern).len()
    }

    #[track_caller]
    pub fn wait_for_request(&self, pattern: impl Into<Pattern>) {
        let pattern = pattern.into();
        wait_until(&format!("a request like {pattern:?}"), || self.count(pattern.clone()) > 0);
    }

    pub fn was_sent_a_password(&self) -> bool {
        self.requests("")
            .iter()
            .any(|request| request.header("authorization").is_some_and(|value| value.starts_with("Basic")))
    }

    pub fn forget_requests(&self) {
        self.state().requests.clear();
    }

    /// Connections accepted so far, whether or not they carried a request.
    pub fn connections(&self) -> usize {
        self.server.connections()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

fn answer(state: &Mutex<State>, request: Request) -> Reply {
    let mut state = state.lock().unwrap();
    state.requests.push(request.clone());
    if let Some(refusal) = state.doorkeeper.as_ref().and_then(|doorkeeper| doorkeeper(&request)) {
        return refusal;
    }
    let reply = state.shelf.answer(&request);
    let mut scripts = Vec::new();
    for rule in state.rules.iter_mut().filter(|rule| rule.uses_left > 0 && rule.pattern.matches(&request)) {
        rule.uses_left -= 1;
        scripts.push(rule.script.clone());
    }
    drop(state);
    scripts.into_iter().fold(reply, |reply, script| script(&request, reply))
}

impl Drop for FakeRegistry {
    fn drop(&mut self) {
        const REQUESTS_SHOWN: usize = 30;
        if let (true, Ok(state)) = (std::thread::panicking(), self.state.lock()) {
            eprintln!("--- last of {} requests to {} ---", state.requests.len(), self.addr());
            for request in &state.requests[state.requests.len().saturating_sub(REQUESTS_SHOWN)..] {
                eprintln!(
                    "{} {} {}",
                    request.method,
                    request.target,
                    request.header("range").unwrap_or_default()
                );
            }
        }
    }
}
