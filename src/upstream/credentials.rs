//! Which login an endpoint gets, and how it is renewed.

use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use quick_cache::sync::Cache;
use serde::Deserialize;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::Command;
use tokio::sync::{Mutex, Semaphore};
use tokio::time::{Instant, timeout};

use super::Upstreams;
use crate::config::{Credentials, DockerLogin, Reload, Secret};
use crate::oci::Host;
use crate::routing::Route;
use crate::util::memo::Memo;

/// Cloud tokens last an hour or more, and a refusal renews them sooner.
const HELPER_ANSWER_LIFETIME: Duration = Duration::from_secs(300);
/// A client that asks for names that do not exist must not start a process each time.
const HELPER_MIN_INTERVAL: Duration = Duration::from_secs(1);
/// Pulls that need no login should not keep waiting for a helper that hangs.
const HELPER_FAILURE_LIFETIME: Duration = Duration::from_secs(30);
const MAX_HELPERS_RUNNING: usize = 4;
const MAX_HELPER_OUTPUT_BYTES: u64 = 64 << 10;

pub struct Helpers {
    answers: Cache<(String, Host), Arc<Mutex<Answer>>>,
    running: Semaphore,
}

impl Default for Helpers {
    fn default() -> Self {
        Self { answers: Cache::new(256), running: Semaphore::new(MAX_HELPERS_RUNNING) }
    }
}

#[derive(Clone, Default)]
pub struct Answer {
    pub credentials: Option<Credentials>,
    /// Why the helper gave none, or only an old one.
    pub problem: Option<String>,
    asked: Option<Instant>,
}

impl Upstreams {
    /// Says which login applies, without the secret. `registries.yaml` goes before the Docker config.
    pub fn credential_source(&self, route: &Route) -> Option<String> {
        let describe = |credentials: &Credentials| match credentials {
            Credentials::Password { username, .. } => format!("user {username:?}"),
            Credentials::IdentityToken(_) => "an identity token".to_owned(),
        };
        Some(match self.login_for(route)? {
            (DockerLogin::Helper(name), _) => format!("the credential helper docker-credential-{name}"),
            (DockerLogin::Stored(credentials), source) => format!("{} from {source}", describe(&credentials)),
        })
    }

    fn login_for(&self, route: &Route) -> Option<(DockerLogin, &'static str)> {
        let (routing, host) = (self.routing.get(), route.endpoint.host());
        match routing.registries.config_for(host).and_then(|config| config.credentials.clone()) {
            Some(credentials) => Some((DockerLogin::Stored(credentials), "configs")),
            None => Some((
                routing.registries.docker.login_for(host, &route.server_side_name())?,
                "--docker-config",
            )),
        }
    }

    /// After a refusal, pass `is_renewal` to have files read and helpers run again.
    pub(super) async fn credentials(&self, route: &Route, is_renewal: bool) -> Answer {
        if is_renewal {
            let routing = self.routing.clone();
            crate::util::task::blocking(move || routing.reload(false)).await;
        }
        match self.login_for(route) {
            Some((DockerLogin::Helper(name), _)) => {
                self.helpers.ask(name, route.endpoint.host(), is_renewal, self.timeout / 2).await
            }
            Some((DockerLogin::Stored(credentials), _)) => {
                Answer { credentials: Some(credentials), ..Answer::default() }
            }
            None => Answer::default(),
        }
    }
}

impl Helpers {
    async fn ask(&self, name: String, host: &Host, is_renewal: bool, time_limit: Duration) -> Answer {
        let key = (name, host.clone());
        let answer = self.answers.get_or_make(&key, Arc::default);
        let mut answer = answer.lock().await;
        let lifetime = match (is_renewal, &answer.problem) {
            (true, _) => HELPER_MIN_INTERVAL,
            (false, Some(_)) => HELPER_FAILURE_LIFETIME,
            (false, None) => HELPER_ANSWER_LIFETIME,
        };
        if answer.asked.is_none_or(|asked| asked.elapsed() >= lifetime) {
            let program = format!("docker-credential-{}", key.0);
            let run = async {
                let _turn = self.running.acquire().await;
                run_helper(&program, host).await
            };
            match timeout(time_limit, run)
                .await
                .unwrap_or_else(|_| Err(format!("gave no answer in {time_limit:?}")))
            {
                Ok(credentials) => (answer.credentials, answer.problem) = (credentials, None),
                // The last login may still be good.
                Err(problem) => {
                    tracing::warn!(%host, "{program} {problem}");
                    answer.problem = Some(format!("{program} {problem}"));
                }
            }
            answer.asked = Some(Instant::now());
        }
        answer.clone()
    }
}

/// Nothing that the helper prints goes into an error, since any of it may be the secret.
async fn run_helper(program: &str, host: &Host) -> Result<Option<Credentials>, String> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Reply {
        username: String,
        secret: String,
    }
    let server = if host.is_docker_hub() { "https://index.docker.io/v1/" } else { host.as_str() };
    let mut command = Command::new(program);
    command.arg("get").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).kill_on_drop(true);
    let mut child = command.spawn().map_err(|error| format!("cannot be run: {error}"))?;
    let mut output = Vec::new();
    if let (Some(mut input), Some(printed)) = (child.stdin.take(), child.stdout.take()) {
        // A helper that answers without reading is still heard.
        let _ = input.write_all(server.as_bytes()).await;
        drop(input);
        let _ = printed.take(MAX_HELPER_OUTPUT_BYTES).read_to_end(&mut output).await;
    }
    let status = child.wait().await.map_err(|error| format!("cannot be waited for: {error}"))?;
    match serde_json::from_slice::<Reply>(&output) {
        _ if output.starts_with(b"credentials not found") => Ok(None),
        _ if !status.success() => {
            Err(format!("failed with {status}; run `echo {server} | {program} get` to see why"))
        }
        Ok(reply) if reply.secret.is_empty() => Ok(None),
        Ok(reply) if reply.username == "<token>" => {
            Ok(Some(Credentials::IdentityToken(Secret::new(reply.secret))))
        }
        Ok(reply) => {
            Ok(Some(Credentials::Password { username: reply.username, password: Secret::new(reply.secret) }))
        }
        Err(_) => Err("printed something other than a login".into()),
    }
}
