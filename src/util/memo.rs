//! What `quick_cache` lacks: making an entry that cannot fail to be made.

use std::convert::Infallible;
use std::hash::Hash;

use quick_cache::sync::Cache;

pub trait Memo<K, V> {
    /// Concurrent callers get the same value.
    fn get_or_make(&self, key: &K, make: impl FnOnce() -> V) -> V;
}

impl<K: Clone + Eq + Hash, V: Clone> Memo<K, V> for Cache<K, V> {
    fn get_or_make(&self, key: &K, make: impl FnOnce() -> V) -> V {
        let Ok(value) = self.get_or_insert_with(key, || Ok::<_, Infallible>(make()));
        value
    }
}
