//! When a read turns from the upstream to the tiers.

use std::pin::pin;

use futures_util::future::Either;

use crate::upstream::{CHECK_DEADLINE, Cause, Failures};

/// A 401, 403 or 404 concerns one repository, so it is not an outage.
fn is_outage(failures: &Failures) -> bool {
    let has_no_endpoint = failures.0.is_empty();
    (has_no_endpoint || failures.is_outage() || failures.any(Cause::LoginRefused))
        && !failures.any(Cause::Loop)
}

/// The upstream's answer, or `None` if it is slow or down and there is somewhere else to look.
pub async fn unless_outage<T>(
    upstream: impl Future<Output = Result<T, Failures>>,
    has_tiers: bool,
) -> Result<Option<T>, Failures> {
    let answer = upstream_or(upstream, std::future::ready(has_tiers.then_some(()))).await?;
    Ok(match answer {
        Either::Left(answer) => Some(answer),
        Either::Right(()) => None,
    })
}

/// Asks the upstream, and turns to `tiers` as well once it is slow or down.
pub async fn upstream_or<U, N>(
    upstream: impl Future<Output = Result<U, Failures>>,
    tiers: impl Future<Output = Option<N>>,
) -> Result<Either<U, N>, Failures> {
    let (mut upstream, mut tiers) = (pin!(upstream), pin!(tiers));
    let failures = tokio::select! {
        biased;
        result = &mut upstream => match result {
            Ok(answer) => return Ok(Either::Left(answer)),
            Err(failures) => failures,
        },
        found = async { tokio::time::sleep(CHECK_DEADLINE).await; tiers.as_mut().await } => {
            return match found {
                Some(found) => Ok(Either::Right(found)),
                None => upstream.await.map(Either::Left),
            };
        }
    };
    let found = if is_outage(&failures) { tiers.await } else { None };
    found.map(Either::Right).ok_or(failures)
}
