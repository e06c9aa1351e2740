//! A registry with two tenants, and a pullgate that forwards logins to it.

use std::time::Duration;

use testkit::{Accounts, Client, FakeRegistry, Image, Launch, Login, Pullgate, Repo, Response, basic};

use crate::site::pullgate;
use crate::yaml;

pub const ALICE: Login = ("alice", "alices-password");
pub const BOB: Login = ("bob", "bobs-password");
/// Alice's repository, and Bob's.
pub const SECRET: &str = "acme/classified";
pub const OTHER: &str = "other/app";
pub const PUBLIC: &str = "public/app";

/// Every request is checked with the registry.
pub const NO_TTL: &[&str] = &["--access-ttl", "1ms"];
pub const LONG_TTL: &[&str] = &["--access-ttl", "1h"];

#[derive(Clone, Copy, Debug)]
pub enum Scheme {
    Basic,
    Token,
}

pub const SCHEMES: [Scheme; 2] = [Scheme::Basic, Scheme::Token];

pub struct Registry {
    pub server: FakeRegistry,
    pub accounts: Accounts,
    /// It is `v1` of [`SECRET`].
    pub image: Image,
    /// It is `v1` of [`OTHER`] and of [`PUBLIC`].
    pub other: Image,
}

impl Registry {
    pub fn start(scheme: Scheme) -> Self {
        Self::serving(scheme, Image::small("classified"))
    }

    pub fn serving(scheme: Scheme, image: Image) -> Self {
        let (server, accounts, other) = (FakeRegistry::start(), Accounts::default(), Image::small("other"));
        server.add_image(SECRET, "v1", &image);
        [OTHER, PUBLIC].into_iter().for_each(|name| server.add_image(name, "v1", &other));
        accounts.allow(ALICE, SECRET).allow(BOB, OTHER);
        match scheme {
            Scheme::Basic => accounts.guard_with_basic(&server),
            Scheme::Token => accounts.guard_with_tokens(&server),
        }
        Self { server, accounts, image, other }
    }

    pub fn host(&self) -> String {
        self.server.host()
    }

    /// A pullgate that lists this registry, and does not forward logins yet.
    pub fn listed_by(&self, launch: Launch) -> Launch {
        launch.registries(yaml::mirror(&self.host(), &[self.server.url("")]))
    }

    pub fn gate(&self, flags: &[&str]) -> Pullgate {
        self.listed_by(pullgate()).arg("--forward-credentials").args(flags).start()
    }

    /// A repository, as containerd asks for it before any challenge.
    pub fn repo(&self, client: Client, name: &str) -> Repo {
        client.repo(name).ns(self.host())
    }

    /// The same after the challenge.
    #[track_caller]
    pub fn repo_as(&self, gate: &Pullgate, login: impl Into<Option<Login>>, name: &str) -> Repo {
        self.repo(gate.client().logged_in(&self.host(), login.into()), name)
    }

    /// Pulls the private image as containerd does, and waits until it is cached.
    #[track_caller]
    pub fn pull_as_alice(&self, gate: &Pullgate) {
        is_challenge(self.repo(gate.client(), SECRET).head_manifest("v1"));
        self.repo_as(gate, ALICE, SECRET).pull("v1", &self.image);
        self.image.blobs().chain([&self.image.manifest]).for_each(|blob| gate.wait_until_cached(blob));
    }

    /// Every kind of read of the private image.
    pub fn read_everything(&self, repo: &Repo) -> Vec<Response> {
        let (digest, layer) = (&self.image.manifest.digest, &self.image.layers[0]);
        vec![
            repo.head_manifest("v1"),
            repo.manifest("v1"),
            repo.head_manifest(digest),
            repo.manifest(digest),
            repo.head_blob(layer),
            repo.blob(layer),
            repo.blob_call("GET", layer).header("range", "bytes=0-9").send(),
            repo.blob(&self.image.manifest),
            repo.get("tags/list"),
            repo.referrers(&self.image.manifest),
        ]
    }

    #[track_caller]
    pub fn assert_gets_nothing(&self, repo: &Repo) {
        for reply in self.read_everything(repo) {
            assert!(reply.status >= 400, "{reply:?}");
        }
    }

    /// How often the registry or its token server has been shown this password.
    pub fn times_shown(&self, (user, password): Login) -> usize {
        let header = basic(user, password);
        self.server.requests("").iter().filter(|it| it.header("authorization") == Some(&header)).count()
    }
}

/// One that containerd answers with the pod's secret.
#[track_caller]
pub fn is_challenge(reply: Response) {
    let reply = reply.has_status(401);
    let challenge = reply.header("www-authenticate");
    assert!(challenge.starts_with("Bearer ") && !challenge.contains("error="), "{challenge}");
}

/// One after which containerd goes on to the next host.
#[track_caller]
pub fn is_final_refusal(reply: Response) -> Response {
    let reply = reply.has_status(401);
    assert!(reply.header("www-authenticate").contains("error=\"insufficient_scope\""), "{reply:?}");
    reply
}

/// With [`NO_TTL`].
pub fn let_verdicts_expire() {
    std::thread::sleep(Duration::from_millis(20));
}
