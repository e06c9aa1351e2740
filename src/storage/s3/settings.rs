//! Makes a client from the `AWS_*` variables.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::{BackoffConfig, ClientConfigKey, RetryConfig};

use super::client::{Client, describe};
use super::format::write_format;
use super::http::Connector;
use crate::config::{BucketAddress, TlsSettings, read_certificates};
use crate::net::outbound::{Dialer, Proxies};
use crate::util::task::Tasks;

impl Client {
    /// Dials nothing.
    pub fn from_env(address: &BucketAddress, time_limit: Duration, tasks: &Tasks) -> anyhow::Result<Self> {
        let mut builder = AmazonS3Builder::new();
        for (name, value) in std::env::vars_os() {
            let (name, value) = (name.to_string_lossy().to_lowercase(), value.to_string_lossy());
            // Templates leave variables empty to mean "not set", and Secrets often end in a newline.
            if let Some(Ok(key)) = name.starts_with("aws_").then(|| name.parse())
                && !value.trim().is_empty()
            {
                builder = builder.with_config(key, value.trim());
            }
        }
        check_endpoint(&builder)?;
        let bundle = std::env::var_os("AWS_CA_BUNDLE").filter(|path| !path.is_empty());
        let authorities =
            bundle.map(|path| read_certificates(path.as_ref())).transpose().context("AWS_CA_BUNDLE")?;
        let connector = Connector {
            dialer: Arc::new(Dialer::new(Proxies::from_env()?, time_limit)),
            tls: authorities.map(|authorities| Arc::new(TlsSettings { authorities, ..Default::default() })),
            time_limit,
        };
        let backoff = BackoffConfig {
            init_backoff: Duration::from_millis(50),
            max_backoff: Duration::from_secs(1),
            base: 3.0,
        };
        let objects = builder
            .with_bucket_name(&address.name)
            .with_http_connector(connector)
            // Not every server has the bulk request, and MinIO garbles its reply if a key repeats.
            .with_disable_bulk_delete(true)
            .with_retry(RetryConfig { backoff, max_retries: 3, retry_timeout: time_limit })
            .build()
            .map_err(|error| anyhow!("the AWS_* variables are wrong: {}", describe(&error)))?;
        Ok(Self::new(Arc::new(objects), address.clone(), time_limit, |it| Box::pin(write_format(it)), tasks))
    }
}

fn check_endpoint(builder: &AmazonS3Builder) -> anyhow::Result<()> {
    let endpoints = [AmazonS3ConfigKey::S3Endpoint, AmazonS3ConfigKey::Endpoint];
    let Some(endpoint) = endpoints.iter().find_map(|key| builder.get_config_value(key)) else {
        return Ok(());
    };
    // The value is not shown: it may hold keys.
    let is_plain =
        |url: &url::Url| matches!(url.scheme(), "http" | "https") && !url.authority().contains('@');
    let url =
        url::Url::parse(&endpoint).ok().filter(|url| is_plain(url) && endpoint.parse::<http::Uri>().is_ok());
    let url = url.context("AWS_ENDPOINT_URL must be an http:// or https:// URL without a login")?;
    let allowed = builder.get_config_value(&AmazonS3ConfigKey::Client(ClientConfigKey::AllowHttp));
    let is_allowed =
        allowed.is_some_and(|word| matches!(&*word.to_lowercase(), "true" | "yes" | "y" | "on" | "1"));
    ensure!(
        url.scheme() == "https" || is_allowed,
        "AWS_ENDPOINT_URL is plain HTTP; use https://, or set AWS_ALLOW_HTTP=true"
    );
    Ok(())
}
