//! Takes the steps of a request one at a time, to say which of them fails.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::future::select_ok;
use http::header::{AUTHORIZATION, DATE};
use http::{HeaderMap, StatusCode};
use reqwest::Response;
use rustls::pki_types::ServerName;
use rustls::{CertificateError, Error as TlsError, InvalidMessage};
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout};
use tokio_rustls::TlsConnector;
use url::Url;

use super::challenge::Challenge;
use super::endpoint_client::{EndpointClient, token};
use super::failure::{Cause, Failure};
use super::reply;
use super::transport::{SendOptions, UpstreamRequest, send};
use crate::config::{Credentials, TlsSettings};
use crate::net::outbound::{Dialer, Proxies, client_config, proxy_label};
use crate::telemetry::diagnosis::Check;

/// Tokens live for as little as a minute.
const TOLERATED_SKEW: Duration = Duration::from_secs(60);
/// S3 refuses a signature from further off.
const FATAL_SKEW: Duration = Duration::from_secs(15 * 60);

/// The error is the step after which there is no going on.
type Step<T> = Result<T, Check>;

struct Examination<'a> {
    client: &'a EndpointClient,
    url: Url,
    checks: Vec<Check>,
}

impl EndpointClient {
    /// Checks DNS, TCP, TLS, the API, the clock and the login, as far as each lets the next be tried.
    pub async fn examine(&self) -> Vec<Check> {
        let url = self.route.endpoint.ping_url().parse().expect("an endpoint is a URL");
        let mut examination = Examination { client: self, url, checks: Vec::new() };
        let stopped_by = examination.run().await.err();
        examination.checks.into_iter().chain(stopped_by).collect()
    }
}

impl Examination<'_> {
    async fn run(&mut self) -> Step<()> {
        let proxy = self.client.upstreams.dialer.proxies.choose(&self.url);
        if let Some(proxy) = proxy {
            let proxy = proxy_label(proxy);
            self.checks.push(Check::ok("proxy", format!("{proxy} does the dialling, as NO_PROXY allows")));
        }
        let first_hop = proxy.unwrap_or(&self.url).clone();
        let addresses = self.resolve(&first_hop).await?;
        let stream = self.connect(&addresses).await?;
        match (self.url.scheme(), proxy) {
            ("https", None) => self.shake_hands(stream).await?,
            ("https", Some(_)) => {
                self.checks.push(Check::skipped("tls", "checked with the API, by the proxy"))
            }
            _ => self.checks.push(Check::skipped("tls", "the endpoint is plain HTTP")),
        }
        let response = self.ping().await?;
        self.checks.push(clock(response.headers(), SystemTime::now()));
        self.checks.push(self.log_in(&response).await);
        Ok(())
    }

    async fn resolve(&mut self, url: &Url) -> Step<Vec<SocketAddr>> {
        let name = bare_host(url);
        let ips = if let Ok(ip) = name.parse::<IpAddr>() {
            self.checks.push(Check::skipped("dns", format!("{ip} is an address")));
            vec![ip]
        } else {
            let advice =
                "check the spelling, /etc/resolv.conf and /etc/hosts; behind a proxy, set HTTPS_PROXY";
            let ips = self.in_time(self.client.upstreams.dialer.dns.lookup(name)).await;
            let ips = ips.map_err(|error| Check::failed("dns", error, advice))?;
            self.checks.push(Check::ok("dns", format!("{name} is {}", listed(&ips))));
            ips
        };
        let port = url.port_or_known_default().unwrap_or_default();
        Ok(ips.into_iter().map(|ip| SocketAddr::new(ip, port)).collect())
    }

    async fn connect(&mut self, addresses: &[SocketAddr]) -> Step<TcpStream> {
        let started = Instant::now();
        let dial =
            |&address| Box::pin(async move { TcpStream::connect(address).await.map(|it| (it, address)) });
        let advice =
            "check the port, that the server runs, and any firewall; behind a proxy, set HTTPS_PROXY";
        let failed = |error| Check::failed("tcp", format!("{}: {error}", listed(addresses)), advice);
        if addresses.is_empty() {
            return Err(failed("there is no address".into()));
        }
        let ((stream, address), _) =
            self.in_time(select_ok(addresses.iter().map(dial))).await.map_err(failed)?;
        let milliseconds = started.elapsed().as_millis();
        self.checks.push(Check::ok("tcp", format!("connected to {address} in {milliseconds} ms")));
        Ok(stream)
    }

    async fn shake_hands(&mut self, stream: TcpStream) -> Step<()> {
        let key = format!("configs.\"{}\".tls", self.client.route.endpoint.host());
        let settings = self.client.tls_for(&self.url);
        let handshake = async {
            let config = client_config(settings.clone()).map_err(std::io::Error::other)?;
            let name =
                ServerName::try_from(bare_host(&self.url).to_owned()).map_err(std::io::Error::other)?;
            TlsConnector::from(Arc::new(config)).connect(name, stream).await
        };
        let outcome = timeout(self.client.time_limit, handshake).await;
        outcome.unwrap_or_else(|elapsed| Err(elapsed.into())).map_err(|error| {
            let cause = error.get_ref().and_then(|cause| cause.downcast_ref());
            Check::failed("tls", &error, tls_advice(cause, &key))
        })?;
        self.checks.push(if settings.is_some_and(|settings| settings.skip_verify) {
            let advice = format!("replace insecure_skip_verify with {key}.ca_file");
            Check::warning("tls", "the certificate is not checked", advice)
        } else {
            Check::ok("tls", "the certificate is trusted")
        });
        Ok(())
    }

    async fn ping(&mut self) -> Step<Response> {
        let response = self.client.follow_redirects(UpstreamRequest::get(self.url.clone())).await.map_err(|failure| {
            let advice = "check the endpoint's scheme and the proxy variables, and whether the server wants \
                          a client certificate (tls.cert_file and tls.key_file)";
            Check::failed("api", failure, advice)
        })?;
        let advice = match response.status().as_u16() {
            200..300 if reply::is_html(response.headers()) => {
                let advice =
                    "check the endpoint's path, and whether a login portal or proxy stands in the way";
                return Err(Check::failed("api", format!("{} is a web page", self.url), advice));
            }
            200..300 | 401 => {
                self.checks.push(Check::ok("api", format!("{} answers {}", self.url, response.status())));
                return Ok(response);
            }
            403 => {
                "check whether a firewall or the registry blocks this address or wants a client certificate"
            }
            407 => "put the proxy's login in its variable, as in http://user:password@proxy:3128",
            429 => "wait, or log in for a higher limit",
            400..500 => "check the endpoint's scheme and path: a path replaces /v2, so it must hold the /v2",
            _ => "the registry, or a proxy in front of it, is failing: look at its log",
        };
        Err(Check::failed("api", reply::failure(response, &[]).await, advice))
    }

    /// Logs in as `docker login` does, with no repository in mind.
    async fn log_in(&self, ping: &Response) -> Check {
        let key = format!("configs.\"{}\".auth", self.client.route.endpoint.host());
        let EndpointClient { upstreams, route, .. } = self.client;
        let answer = upstreams.credentials(route, false).await;
        if let Some(problem) = answer.problem {
            return Check::failed("login", problem, "check that the helper is on PATH and has its own login");
        }
        let credentials = answer.credentials.as_ref().filter(|_| self.client.is_home(ping.url()));
        let source = upstreams.credential_source(route).unwrap_or_default();
        let add_one = format!("add a login under {key}; `pullgate check` finds one under the wrong key");
        let outcome = match (reply::challenge(ping), credentials) {
            (None, _) if ping.status() == StatusCode::UNAUTHORIZED => {
                let advice = "let any proxy in front of the registry pass WWW-Authenticate on";
                return Check::failed("login", "the 401 asks for neither Basic nor Bearer", advice);
            }
            (None, None) => return Check::ok("login", "none is asked for"),
            (None, Some(_)) => {
                return Check::skipped(
                    "login",
                    "none is asked for here; `pullgate explain --live` tries an image",
                );
            }
            (Some(Challenge::Basic), None) => return Check::failed("login", "one is required", add_one),
            (Some(Challenge::Basic), Some(credentials)) => self.try_basic(credentials).await,
            (Some(Challenge::Bearer(bearer)), _) => {
                token::fetch(self.client, ping.url(), &bearer, &[], credentials).await.map(drop)
            }
        };
        match (outcome, credentials) {
            (Ok(()), Some(_)) => Check::ok("login", format!("accepted {source}")),
            (Ok(()), None) => Check::ok("login", "none is set, and an anonymous token was granted"),
            (Err(failure), _) if failure.cause.is_endpoint_down() => Check::failed(
                "login",
                failure,
                "the token server must be reachable and trusted from here too",
            ),
            // Some grant anonymous tokens only for a repository that is public.
            (Err(failure), None) => {
                Check::warning("login", failure, format!("for private images, {add_one}"))
            }
            (Err(failure), Some(_)) => Check::failed(
                "login",
                failure,
                format!("renew {source}: it may have been rotated or mistyped"),
            ),
        }
    }

    async fn try_basic(&self, credentials: &Credentials) -> Result<(), Failure> {
        let unfit = || Failure::at(&self.url, Cause::Denied, "it takes a password, not an identity token");
        let authorization = token::basic(credentials).ok_or_else(unfit)?;
        let mut request = UpstreamRequest::get(self.url.clone());
        request.headers.insert(AUTHORIZATION, authorization.clone());
        match self.client.follow_redirects(request).await? {
            response if response.status().is_success() => Ok(()),
            response => {
                Err(reply::failure(response, &token::secrets(Some(credentials), Some(&authorization))).await)
            }
        }
    }

    async fn in_time<T>(&self, work: impl Future<Output = Result<T, impl ToString>>) -> Result<T, String> {
        match timeout(self.client.time_limit, work).await {
            Ok(result) => result.map_err(|error| error.to_string()),
            Err(_) => Err(format!("no answer in {:?}", self.client.time_limit)),
        }
    }
}

/// Whether a pullgate answers at `base`. Nothing private is sent, so any certificate will do.
pub async fn is_pullgate(base: &Url, time_limit: Duration) -> Result<bool, Failure> {
    let tls = Some(Arc::new(TlsSettings { skip_verify: true, ..TlsSettings::default() }));
    let path = SendOptions { tls, guarded: false, time_limit };
    let mut response =
        send(&Dialer::new(Proxies::default(), time_limit), UpstreamRequest::get(base.clone()), &path).await?;
    let page = String::from_utf8_lossy(&reply::drain(&mut response).await).into_owned();
    Ok(response.status().is_success() && page.contains("pullgate"))
}

fn bare_host(url: &Url) -> &str {
    url.host_str().unwrap_or_default().trim_matches(['[', ']'])
}

fn listed(items: &[impl ToString]) -> String {
    items.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
}

fn tls_advice(error: Option<&TlsError>, key: &str) -> String {
    use CertificateError::{ExpiredContext, NotValidForNameContext, NotValidYetContext};
    match error {
        Some(TlsError::InvalidCertificate(ExpiredContext { .. } | NotValidYetContext { .. })) => {
            "check this machine's clock; if it is right, renew the server's certificate".into()
        }
        Some(TlsError::InvalidCertificate(NotValidForNameContext { .. })) => {
            "write the endpoint with a name that the certificate has, or have it reissued".into()
        }
        Some(TlsError::InvalidCertificate(_)) => {
            format!("give the CA that issued it, and any intermediate one, as {key}.ca_file")
        }
        Some(TlsError::InvalidMessage(InvalidMessage::InvalidContentType)) => {
            "it does not speak TLS: write the endpoint with http://".into()
        }
        _ => format!("it must speak TLS 1.2 or 1.3; if it wants a client certificate, set {key}.cert_file"),
    }
}

fn clock(headers: &HeaderMap, now: SystemTime) -> Check {
    let Some(theirs) = reply::header(headers, DATE).and_then(|date| httpdate::parse_http_date(date).ok())
    else {
        return Check::skipped("clock", "the endpoint sends no Date");
    };
    let (skew, direction) = match now.duration_since(theirs) {
        Ok(skew) => (skew, "ahead of"),
        Err(error) => (error.duration(), "behind"),
    };
    let rounded = humantime::format_duration(Duration::from_secs(skew.as_secs()));
    let detail = format!("this machine is {rounded} {direction} the endpoint");
    let advice =
        "turn on NTP (timedatectl set-ntp true) on whichever is wrong; certificates and tokens go by it";
    match skew {
        _ if skew < TOLERATED_SKEW => Check::ok("clock", "within a minute of the endpoint's"),
        _ if skew < FATAL_SKEW => Check::warning("clock", detail, advice),
        _ => Check::failed("clock", detail, advice),
    }
}
