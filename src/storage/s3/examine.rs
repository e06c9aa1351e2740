//! What `check` and `doctor` find out about a bucket. They leave nothing in it.

use std::time::{Duration, Instant};

use super::client::Client;
use super::conditions::check_conditional_writes;
use super::format::{self, Found};
use super::health::PULL_TIMEOUT;
use super::layout::{JOURNAL, UPLOADS};
use super::state::State;
use super::{BucketError, journal};
use crate::config::BucketAddress;
use crate::telemetry::diagnosis::Check;
use crate::util::task::Tasks;

/// Dials nothing.
pub fn check_settings(address: &BucketAddress) -> anyhow::Result<()> {
    Client::from_env(address, Duration::ZERO, &Tasks::default()).map(drop)
}

pub async fn examine(address: &BucketAddress, time_limit: Duration) -> Vec<Check> {
    let client = match Client::from_env(address, time_limit, &Tasks::default()) {
        Ok(client) => client,
        Err(error) => return vec![Check::failed("settings", error, "correct that variable")],
    };
    let began = Instant::now();
    if let Err(error) = client.is_empty(UPLOADS).await {
        return vec![Check::failed("access", &error, advice(&error))];
    }
    let took = began.elapsed();
    let answers = format!("it answers in {} ms", took.as_millis());
    let mut checks = vec![match took > PULL_TIMEOUT {
        true => {
            Check::warning("access", answers, "use a nearer server; pulls pass over one that is this slow")
        }
        false => Check::ok("access", answers),
    }];
    let count = |state: State| (state.objects.len(), state.objects.values().filter(|it| it.damaged).count());
    checks.push(match format::find(&client).await {
        Ok(Found::OwnObjects) => {
            Check::ok("format", "it has only pullgate's objects, and the next replica will set it up")
        }
        Ok(Found::Nothing) => Check::ok("format", "it is empty, and the first replica will set it up"),
        Ok(Found::Format) => match journal::read_state(&client).await.map(count) {
            Ok((objects, 0)) => {
                Check::ok("format", format!("its {JOURNAL} is sound, and names {objects} objects"))
            }
            Ok((objects, damaged)) => Check::failed(
                "format",
                format!("{damaged} of its {objects} objects are damaged"),
                "`pullgate verify` names them; push, import or pin them again",
            ),
            Err(error) => Check::failed("format", &error, advice(&error)),
        },
        Err(error) => Check::failed("format", error, "name another prefix in --bucket"),
    });
    checks.push(match check_conditional_writes(&client).await {
        Ok(()) => Check::ok("conditional writes", "If-None-Match and If-Match are enforced"),
        Err(error) => Check::failed("conditional writes", &error, advice(&error)),
    });
    checks
}

fn advice(error: &BucketError) -> &'static str {
    let text = error.to_string();
    let says = |codes: &[&str]| codes.iter().any(|code| text.contains(code));
    match error {
        BucketError::Damaged(_) => "restore it from a backup, or from an earlier version of the object",
        BucketError::Unusable(_) => "upgrade the server, or use another; until then pushes are refused",
        _ if says(&["NoSuchBucket"]) => "create the bucket, or correct --bucket",
        _ if says(&["InvalidAccessKeyId", "SignatureDoesNotMatch", "Token"]) => {
            "check AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_SESSION_TOKEN"
        }
        _ if says(&["AccessDenied"]) => {
            "allow listing the bucket, and reading, writing and deleting under the prefix"
        }
        _ if says(&["RequestTimeTooSkewed"]) => "set this machine's clock",
        _ if says(&["UnknownIssuer"]) => "name the server's CA in AWS_CA_BUNDLE",
        _ => "check AWS_ENDPOINT_URL, AWS_REGION and the network",
    }
}
