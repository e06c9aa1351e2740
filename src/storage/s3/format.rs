//! Sets a bucket up. Until it has this release's format, nothing is written to it or deleted from it.

use std::future::ready;

use futures_util::{StreamExt, TryStreamExt};
use object_store::PutMode;
use uuid::Uuid;

use super::client::{Client, Listed, seal, unseal};
use super::journal::Head;
use super::layout::{CACHE, FORMAT, JOURNAL, KEPT, ObjectId, SECRETS, UPLOADS, VERSION, check_format};
use super::uploads::Session;
use super::{BucketError, Result};
use crate::oci::Digest;

const MAX_DOCUMENT_BYTES: u64 = 1 << 20;
const READS_AT_ONCE: usize = 16;

#[derive(PartialEq, Eq)]
pub enum Found {
    Format,
    Nothing,
    /// An earlier release could write these before the format.
    OwnObjects,
}

pub async fn write_format(client: &Client) -> Result<()> {
    if find(client).await? == Found::Format {
        return Ok(());
    }
    // The journal goes first. So where there is a format and no journal, it has been lost.
    for (key, bytes) in [(JOURNAL, seal(&Head::first())?), (FORMAT, format!("{VERSION}\n").into())] {
        if client.size_of(key).await?.is_none() {
            client.put(key, bytes, PutMode::Create.into()).await?;
        }
    }
    // Another release may have come first.
    read_format(client).await?.then_some(()).ok_or(BucketError::Damaged(FORMAT.into()))
}

/// Fails if the bucket has another format, or has none and has objects that collection must not delete.
pub async fn find(client: &Client) -> Result<Found> {
    if read_format(client).await? {
        return Ok(Found::Format);
    }
    match without_format(client).await {
        // Another replica may have set it up just now.
        Err(BucketError::Unusable(_)) if read_format(client).await? => Ok(Found::Format),
        found => found,
    }
}

async fn without_format(client: &Client) -> Result<Found> {
    let foreign = |directory: &str| {
        BucketError::Unusable(format!(
            "it has no {FORMAT} but has objects under {directory}/, which pullgate would delete; use another prefix"
        ))
    };
    let (mut has_blobs, mut has_kept, mut has_proof) = (false, false, false);
    for directory in [CACHE, KEPT, UPLOADS] {
        let check = |object: Listed| async move {
            is_own(client, directory, &object).await?.then_some(object).ok_or_else(|| foreign(directory))
        };
        let own = client.listing(directory)?.map_ok(check).try_buffer_unordered(READS_AT_ONCE);
        let note = |object: Listed| {
            has_kept |= directory == KEPT;
            *if object.name.starts_with("blobs/") { &mut has_blobs } else { &mut has_proof } = true;
            ready(Ok(()))
        };
        own.boxed().try_for_each(note).await?;
    }
    // Other programs name blobs by their digests too.
    if has_blobs && !has_proof {
        return Err(foreign(CACHE));
    }
    // Secrets are written only to a working bucket. A new journal would have its content collected.
    if has_kept && !client.is_empty(SECRETS).await? && client.size_of(JOURNAL).await?.is_none() {
        return Err(BucketError::Unusable(format!(
            "it has objects under {KEPT}/ but has lost its {FORMAT} and its {JOURNAL}; restore them, or use another prefix"
        )));
    }
    Ok(if has_proof { Found::OwnObjects } else { Found::Nothing })
}

async fn is_own(client: &Client, directory: &str, object: &Listed) -> Result<bool> {
    let is_digest = |text: &str| Digest::from_dashed(text).is_some_and(|it| it.dashed() == text);
    Ok(match (directory, object.name.split_once('/')) {
        (KEPT, _) => ObjectId::try_from(object.name.clone()).is_ok(),
        (CACHE, Some(("blobs", name))) => is_digest(name),
        (CACHE, Some(("links", name))) => name.split_once('.').is_some_and(|(it, _)| is_digest(it)),
        (CACHE, Some(("tags", name))) => matches!(name.rsplit('/').nth(1), Some("_tags" | "_referrers")),
        // Many programs name an upload by a UUID, so the content decides.
        (UPLOADS, _) if object.name.parse::<Uuid>().is_ok() && object.size <= MAX_DOCUMENT_BYTES => {
            let found = client.read(&format!("{UPLOADS}/{}", object.name), MAX_DOCUMENT_BYTES).await?;
            found.is_none_or(|(bytes, _)| unseal::<Session>(&bytes).is_some())
        }
        _ => false,
    })
}

async fn read_format(client: &Client) -> Result<bool> {
    let Some((bytes, _)) = client.read(FORMAT, MAX_DOCUMENT_BYTES).await? else { return Ok(false) };
    check_format(String::from_utf8_lossy(&bytes).trim()).map(|()| true)
}
