//! The status page's browser of repositories and tags, and its account of the space that they take.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arc_swap::ArcSwapOption;
use tokio::runtime::Handle;
use tokio::sync::Mutex;
use tokio::time::timeout;

use crate::api::Api;
use crate::api::query::Query;
use crate::images::{CommandContext, Kind, Overview, RepositoryName, SpaceUse, TagDetails};
use crate::oci::Tag;
use crate::util::task::blocking;

const ROWS_PER_PAGE: usize = 50;
const TAGS_PER_REPOSITORY: usize = 6;
const LARGEST_SHOWN: usize = 6;
const MAX_SEARCH_CHARS: usize = 200;
/// Anyone may load the page, so what is read for it is reused for this many times as long as that took.
const REUSE: u32 = 20;
/// How long a page waits for newer figures. They are read in the background, and the page fetches itself again.
const SHORT_WAIT: Duration = Duration::from_millis(250);
const FIRST_LIST_WAIT: Duration = Duration::from_secs(5);

/// What the page's address asks for.
pub struct View {
    pub search: String,
    /// From 0.
    page: usize,
    repository: Option<String>,
    kind: Option<String>,
}

impl View {
    pub fn of(query: &Query<'_>) -> Self {
        let search = query.get("q").unwrap_or_default().replace('+', " ");
        Self {
            search: search.trim().chars().take(MAX_SEARCH_CHARS).collect(),
            page: query
                .get("page")
                .and_then(|it| it.parse::<usize>().ok())
                .map_or(0, |it| it.saturating_sub(1)),
            repository: query.get("repository").map(String::from),
            kind: query.get("kind").map(String::from),
        }
    }

    /// The tags that, with their repository's name, have every word of the search. `None` if nothing does.
    fn matching<'a>(&self, name: &str, tags: &'a [Tag]) -> Option<Vec<&'a Tag>> {
        let search = self.search.to_lowercase();
        let words: Vec<_> = search.split_whitespace().filter(|word| !name.contains(word)).collect();
        let has_words = |tag: &&Tag| {
            words.is_empty() || {
                let image = format!("{name}:{tag}").to_lowercase();
                words.iter().all(|word| image.contains(word))
            }
        };
        Some(tags.iter().filter(has_words).collect::<Vec<_>>())
            .filter(|it| words.is_empty() || !it.is_empty())
    }

    /// A page past the end is the last one.
    fn cut<T>(&self, mut rows: Vec<T>) -> (Vec<T>, Paging) {
        let total = rows.len();
        let first = self.page.min(total.saturating_sub(1) / ROWS_PER_PAGE) * ROWS_PER_PAGE;
        let rows: Vec<_> = rows.drain(first..).take(ROWS_PER_PAGE).collect();
        let (page, last) = (first / ROWS_PER_PAGE + 1, first + rows.len());
        let (previous, next) = ((page > 1).then_some(page - 1), (last < total).then_some(page + 1));
        (rows, Paging { first: first + 1, last, total, previous, next })
    }
}

/// Rows and pages count from 1.
pub struct Paging {
    pub first: usize,
    pub last: usize,
    pub total: usize,
    pub previous: Option<usize>,
    pub next: Option<usize>,
}

pub struct RepositoryRow {
    pub repository: RepositoryName,
    pub tags: Vec<Tag>,
    pub more_tags: usize,
    /// `None` until it has been measured.
    pub size: Option<u64>,
}

pub struct Browser {
    /// The repository whose tags are shown.
    pub opened: Option<RepositoryName>,
    pub tags: Vec<(Tag, Option<TagDetails>)>,
    pub repositories: Vec<RepositoryRow>,
    pub paging: Paging,
    pub space: Option<Arc<SpaceUse>>,
    pub largest: Vec<(RepositoryName, u64)>,
}

impl Browser {
    pub fn shows_pushed(&self) -> bool {
        self.opened.as_ref().is_some_and(|it| it.kind == Kind::Pushed)
    }
}

struct Snapshot<T> {
    value: Arc<ArcSwapOption<T>>,
    /// When it is next read. Locked while it is.
    due: Arc<Mutex<Instant>>,
}

impl<T> Default for Snapshot<T> {
    fn default() -> Self {
        Self { value: Arc::default(), due: Arc::new(Mutex::new(Instant::now())) }
    }
}

#[derive(Default)]
pub struct ImageList {
    names: Snapshot<Overview>,
    space: Snapshot<SpaceUse>,
    /// So that the page takes one thread at a time from the store.
    reading_tags: Arc<Mutex<()>>,
}

impl Api {
    fn in_store<T: Send + 'static>(
        &self,
        read: impl FnOnce(&CommandContext<'_>) -> T + Send + 'static,
    ) -> impl Future<Output = T> + Send + 'static {
        let (store, reader, runtime) = (self.store.clone(), self.reader.clone(), Handle::current());
        blocking(move || read(&CommandContext::new(&store, &reader, &runtime, 0, &|_| Ok(()))))
    }

    async fn latest<T: Send + Sync + 'static>(
        &self,
        snapshot: &Snapshot<T>,
        first_wait: Duration,
        read: fn(&CommandContext<'_>) -> anyhow::Result<T>,
    ) -> Option<Arc<T>> {
        if let Some(mut due) =
            snapshot.due.clone().try_lock_owned().ok().filter(|due| **due <= Instant::now())
        {
            let (value, began) = (snapshot.value.clone(), Instant::now());
            let renewal = self.in_store(move |context| {
                match read(context) {
                    Ok(fresh) => value.store(Some(Arc::new(fresh))),
                    Err(error) => tracing::warn!(%error, "cannot read the store for the status page"),
                }
                *due = Instant::now() + began.elapsed() * REUSE;
            });
            self.tasks.spawn("status page", renewal);
        }
        let wait = if snapshot.value.load().is_some() { SHORT_WAIT } else { first_wait };
        drop(timeout(wait, snapshot.due.lock()).await);
        snapshot.value.load_full()
    }

    pub(super) async fn browse(&self, view: &View) -> Browser {
        let list = &self.reports.board.images;
        let (names, space) = tokio::join!(
            self.latest(&list.names, FIRST_LIST_WAIT, |it| it.overview()),
            self.latest(&list.space, SHORT_WAIT, |it| it.space_use()),
        );
        let names = names.unwrap_or_default();
        let mut largest: Vec<_> =
            space.iter().flat_map(|it| &it.repositories).filter(|it| *it.1 > 0).collect();
        largest.sort_by_key(|(name, size)| (Reverse(**size), *name));
        let largest =
            largest.into_iter().take(LARGEST_SHOWN).map(|(name, size)| (name.clone(), *size)).collect();
        let is_opened = |it: &RepositoryName| {
            view.repository.as_ref() == Some(&it.name)
                && view.kind.as_ref().is_none_or(|kind| kind == it.kind.as_str())
        };
        if let Some((repository, tags)) = names.iter().find(|(name, _)| is_opened(name)) {
            let (tags, paging) = view.cut(view.matching(&repository.name, tags).unwrap_or_default());
            let (tags, name): (Vec<Tag>, _) = (tags.into_iter().cloned().collect(), repository.clone());
            let turn = list.reading_tags.clone().lock_owned().await;
            let tags = self.in_store(move |context| {
                let _turn = turn;
                tags.iter().map(|tag| (tag.clone(), context.tag_details(&name, tag))).collect()
            });
            let (opened, tags) = (Some(repository.clone()), tags.await);
            return Browser { opened, tags, repositories: Vec::new(), paging, space, largest };
        }
        let found = names.iter().filter_map(|(name, tags)| Some((name, view.matching(&name.name, tags)?)));
        let (found, paging) = view.cut(found.collect());
        let row = |(name, tags): (&RepositoryName, Vec<&Tag>)| RepositoryRow {
            repository: name.clone(),
            more_tags: tags.len().saturating_sub(TAGS_PER_REPOSITORY),
            tags: tags.into_iter().take(TAGS_PER_REPOSITORY).cloned().collect(),
            size: space.as_ref().and_then(|it| it.repositories.get(name).copied()),
        };
        let repositories = found.into_iter().map(row).collect();
        Browser { opened: None, tags: Vec::new(), repositories, paging, space, largest }
    }
}
