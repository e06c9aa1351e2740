//! Tests a server's conditional writes. Some accept the conditions and ignore them, which would lose
//! pushes without a sign.

use futures_util::future::{join_all, try_join_all};
use object_store::PutMode;
use uuid::Uuid;

use super::client::{Client, put_mode};
use super::{BucketError, Result};

const MAX_BYTES: u64 = 64;

/// Works on a bucket that is not set up, and leaves nothing in it.
///
/// Each condition has a key of its own, and all are tried at once. So a server that allows one write
/// a second to a key delays the test once, and not once for each condition.
pub async fn check_conditional_writes(client: &Client) -> Result<()> {
    let keys = [(); 3].map(|()| format!("probe-{}", Uuid::new_v4()));
    let create = async |key: &String| {
        client.put(key, key.clone().into(), PutMode::Overwrite.into()).await?;
        let version = client.read(key, MAX_BYTES).await?.map(|(_, version)| version);
        version.ok_or_else(|| BucketError::Unusable("an object just written cannot be read".into()))
    };
    let versions = try_join_all(keys.iter().map(create)).await?;
    // The reply alone proves nothing: a refusal may follow a first try that succeeded unseen.
    let behaves = async |(key, expected, must_write): (&String, _, bool)| {
        let is_accepted = client.put(key, "second\n".into(), put_mode(expected).into()).await?.is_some();
        let is_written = client.read(key, MAX_BYTES).await?.is_some_and(|(text, _)| text == "second\n");
        Ok::<_, BucketError>(if must_write { is_written } else { !is_accepted && !is_written })
    };
    let last = Some(&versions[2]);
    let cases = [(&keys[0], None, false), (&keys[1], last, false), (&keys[2], last, true)];
    let outcomes: Result<Vec<bool>> = join_all(cases.map(behaves)).await.into_iter().collect();
    let deleted = client.delete_unchecked(keys.into()).await;
    if outcomes?.contains(&false) {
        let why = "its server does not enforce conditional writes (If-None-Match and If-Match)";
        return Err(BucketError::Unusable(why.into()));
    }
    deleted
}
