//! Finding and removing the entries that a caller repeats.

use std::collections::BTreeSet;

/// The items that occur more than once.
pub fn find_duplicates<T: Ord + Clone>(items: impl Iterator<Item = T>) -> BTreeSet<T> {
    let mut seen = BTreeSet::new();
    items.filter(|item| !seen.insert(item.clone())).collect()
}

/// Keeps the first item with each key, so that a small request cannot ask for the same large response many times.
pub fn deduplicate<T, K: Ord>(mut items: Vec<T>, key: impl Fn(&T) -> K) -> Vec<T> {
    let mut seen = BTreeSet::new();
    items.retain(|item| seen.insert(key(item)));
    items
}
