//! Moves a data directory's pushed, imported and pinned content into the bucket. What the bucket has
//! under a name already stands, so a move that was cut short is simply made again.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Context;

use super::images::pinning;
use super::state::{Change, State};
use super::{Bucket, BucketError, Result, now};
use crate::oci::{Digest, ImageName, Repository};
use crate::storage::disk::PinnedImage;

pub(super) async fn move_in(
    bucket: &Bucket,
    images: Vec<(ImageName, Arc<PinnedImage>)>,
) -> anyhow::Result<()> {
    let repositories = bucket.store.run(|store| store.repositories.names()).await?;
    if repositories.is_empty() && images.is_empty() {
        return Ok(());
    }
    let (directory, address) = (bucket.store.dir.path().display(), &bucket.client.address);
    tracing::info!(
        repositories = repositories.len(),
        images = images.len(),
        "moving {directory} into {address}"
    );
    let unreadable = bucket.store.run(|store| store.pin_files.unreadable_images()).await;
    unreadable
        .iter()
        .for_each(|record| tracing::error!(record, "an image whose record is damaged is left out"));
    let mut left_out = unreadable.len();
    let moved = async {
        for repository in &repositories {
            left_out += move_repository(bucket, repository).await?;
        }
        for (name, image) in images {
            left_out += usize::from(!move_image(bucket, name, image).await?);
        }
        Ok::<_, BucketError>(bucket.store.run(|store| store.set_durable_aside()).await?)
    };
    let aside =
        moved.await.with_context(|| format!("cannot move {directory} into {address}; it is unchanged"))?;
    bucket.follower.settle().await;
    let aside = aside.display();
    match left_out {
        0 => tracing::info!("the bucket has it all; {aside} is no longer used, and may be deleted"),
        _ => tracing::warn!(
            left_out,
            "the bucket lacks what was damaged; keep {aside}, which has what remains of it"
        ),
    }
    Ok(())
}

/// Returns how many things were too damaged to move.
async fn move_repository(bucket: &Bucket, repository: &Repository) -> Result<usize> {
    let key = repository.clone();
    let own = Arc::new(bucket.store.run(move |store| store.pushed_content(&key)).await?);
    own.lost.iter().for_each(
        |it| tracing::error!(%repository, content = it, "damaged content is left out; push it again"),
    );
    let manifests = own.manifests.iter().map(|manifest| &manifest.digest);
    let needed: BTreeSet<Digest> = own.blobs.iter().chain(manifests).cloned().collect();
    // In batches, so that a move which is cut short has got somewhere.
    for batch in own.blobs.chunks(64) {
        let link = |it: &Digest| Change::Blob(repository.clone(), it.clone(), Some(now()));
        let links: Vec<_> = batch.iter().map(link).collect();
        let links = move |_: &State| Ok(links.clone());
        bucket
            .objects
            .publish(&batch.iter().cloned().collect(), |it| bucket.objects.file_on_disk(it), links)
            .await?;
    }
    let owned = (repository.clone(), own.clone());
    let add = move |state: &State| {
        let (repository, own) = &owned;
        let blobs = own.blobs.iter().filter(|digest| state.blob(repository, digest).is_none());
        let blobs = blobs.map(|digest| Change::Blob(repository.clone(), digest.clone(), Some(now())));
        let manifests = own.manifests.iter();
        let manifests =
            manifests.map(|it| Change::Manifest(repository.clone(), it.digest.clone(), Box::new(it.into())));
        let theirs = state.repositories.get(repository);
        let tags = own.tags.iter().filter(|(tag, _)| theirs.is_none_or(|it| !it.tags().contains_key(tag)));
        let tags = tags.map(|(tag, it)| Change::Tag(repository.clone(), tag.clone(), Some(it.clone())));
        Ok(blobs.chain(manifests).chain(tags).collect())
    };
    bucket.objects.publish(&needed, |it| bucket.objects.file_on_disk(it), add).await?;
    for (tag, digest) in &own.tags {
        let theirs = bucket.repositories.manifest(repository, &crate::oci::Reference::Tag(tag.clone()));
        if theirs.is_some_and(|(theirs, _)| theirs != *digest) {
            tracing::warn!("the bucket has another {repository}:{tag}; this directory's is at @{digest}");
        }
    }
    Ok(own.lost.len())
}

/// False if it is too damaged to move.
async fn move_image(bucket: &Bucket, name: ImageName, image: Arc<PinnedImage>) -> Result<bool> {
    let owned = (name.clone(), image.clone());
    let add = move |state: &State| Ok(pinning(state, &place(state, &owned.0, &owned.1), &owned.1));
    match bucket
        .objects
        .publish(&image.content().cloned().collect(), |it| bucket.objects.file_on_disk(it), add)
        .await
    {
        Err(BucketError::Missing(digest)) => {
            // A file that only could not be opened just now is no reason to go on without it.
            let key = digest.clone();
            if bucket.store.run(move |store| store.blobs.find(&key)).await?.is_some() {
                return Err(BucketError::Missing(digest));
            }
            tracing::error!(image = %name, %digest, "a damaged image is left out; import or pin it again");
            return Ok(false);
        }
        result => result?,
    }
    let placed = place(&bucket.journal.state(), &name, &image);
    if placed != name {
        tracing::warn!("the bucket has another {name}; this directory's is at {placed}");
    }
    Ok(true)
}

/// The name that an image gets, which is its digest if the bucket has another under `name`.
fn place(state: &State, name: &ImageName, image: &PinnedImage) -> ImageName {
    match state.images.get(name) {
        Some(theirs) if theirs.digest != image.digest => ImageName::by_digest(&name.name, &image.digest),
        _ => name.clone(),
    }
}
