//! The status page's list of the images that are stored.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use crate::hosted::HostedStore;
use crate::oci::{Reference, Tag};
use crate::storage::disk::Store;

const MAX_IMAGES_SHOWN: usize = 100;
/// Anyone may load the page, so a list of the tags is reused for this many times as long as it took.
const IMAGE_LIST_REUSE: u32 = 20;

#[derive(Clone)]
pub struct ImageRow {
    pub name: String,
    /// Why it is here, unless it is only cached.
    pub badge: Option<&'static str>,
    pub tags: Vec<String>,
}

/// The last list, with the time until which it may be reused.
#[derive(Default)]
pub struct ImageList(tokio::sync::Mutex<Option<(Instant, Arc<[ImageRow]>)>>);

impl ImageList {
    /// The images whose name or tag holds every word of `search`, and how many more there are.
    pub async fn search(
        &self,
        store: &Arc<Store>,
        hosted: &Arc<dyn HostedStore>,
        search: &str,
    ) -> (Vec<ImageRow>, usize) {
        let mut cached = self.0.lock().await;
        let all = match cached.clone().filter(|(until, _)| Instant::now() < *until) {
            Some((_, all)) => all,
            None => {
                let (began, hosted) = (Instant::now(), hosted.clone());
                let all: Arc<[ImageRow]> =
                    store.run(move |store| list_images(store, &*hosted)).await.unwrap_or_default().into();
                cached.insert((Instant::now() + began.elapsed() * IMAGE_LIST_REUSE, all)).1.clone()
            }
        };
        drop(cached);
        let words: Vec<String> = search.split_whitespace().map(str::to_lowercase).collect();
        let mut found = all.iter().filter_map(|image| {
            let is_wanted = |tag: &&String| {
                words.iter().all(|word| format!("{}:{tag}", image.name).to_lowercase().contains(word))
            };
            let tags: Vec<String> = image.tags.iter().filter(is_wanted).cloned().collect();
            (!tags.is_empty()).then(|| ImageRow { name: image.name.clone(), badge: image.badge, tags })
        });
        (found.by_ref().take(MAX_IMAGES_SHOWN).collect(), found.count())
    }
}

fn list_images(store: &Store, hosted: &dyn HostedStore) -> std::io::Result<Vec<ImageRow>> {
    let image = |name: String, badge, tags: Vec<Tag>| ImageRow {
        name,
        badge,
        tags: tags.iter().map(ToString::to_string).collect(),
    };
    let pushed = hosted.known_tags()?.into_iter();
    let mut images: Vec<_> =
        pushed.map(|(name, tags)| image(name.to_string(), Some("pushed"), tags)).collect();
    let cached = store.tags.list_all()?.into_iter().filter(|(name, _)| !name.is_private);
    images.extend(cached.map(|(name, tags)| image(name.to_string(), None, tags)));
    let mut pinned = BTreeMap::<_, Vec<_>>::new();
    for (name, pinned_image) in store.pins.images().into_iter().filter(|(image, _)| !image.name.is_private) {
        if let Reference::Tag(tag) = name.reference {
            pinned.entry((name.name.to_string(), pinned_image.reason.as_str())).or_default().push(tag);
        }
    }
    pinned.values_mut().for_each(|tags| tags.sort());
    images.extend(pinned.into_iter().map(|((name, reason), tags)| image(name, Some(reason), tags)));
    images.sort_by(|left, right| left.name.cmp(&right.name));
    Ok(images)
}
