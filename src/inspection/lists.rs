//! Searching lists by name, and cutting them into pages.

use serde::{Deserialize, Serialize};

/// The most items in one page of a list, however large the cluster is.
pub const PAGE_SIZE: usize = 50;

/// One page of a list.
pub struct Paged<T> {
    pub items: Vec<T>,
    /// How many items of the list come before this page.
    pub skipped: usize,
    pub total: usize,
}

/// Part of a name, as a person types it: neither its case nor the space around it matters.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct NameSearch(String);

impl<T> Paged<T> {
    /// The page after the first `skipped` of `items`. If the list has shrunk below that, it is the last page.
    pub fn of(items: impl IntoIterator<Item = T>, skipped: usize) -> Self {
        let mut page = Self { items: Vec::new(), skipped: 0, total: 0 };
        for item in items {
            let begins_page = page.total == skipped || page.total < skipped && page.items.len() == PAGE_SIZE;
            if begins_page {
                page.items.clear();
                page.skipped = page.total;
            }
            if page.items.len() < PAGE_SIZE {
                page.items.push(item);
            }
            page.total += 1;
        }
        page
    }

    pub fn map<U>(self, convert: impl FnMut(T) -> U) -> Paged<U> {
        Paged { items: self.items.into_iter().map(convert).collect(), skipped: self.skipped, total: self.total }
    }
}

impl NameSearch {
    pub fn new(typed: &str) -> Self {
        Self(typed.trim().to_lowercase())
    }

    pub(crate) fn matches(&self, name: &str) -> bool {
        self.0.is_empty() || name.to_lowercase().contains(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_beyond_the_end_is_the_last_one() {
        let page = |total, skipped| {
            let Paged { items, skipped, total } = Paged::of(0..total, skipped);
            (items.first().copied(), items.len(), skipped, total)
        };
        assert_eq!(page(120, 0), (Some(0), 50, 0, 120));
        assert_eq!(page(120, 7), (Some(7), 50, 7, 120));
        assert_eq!(page(120, 100), (Some(100), 20, 100, 120));
        assert_eq!(page(100, 100), (Some(50), 50, 50, 100));
        assert_eq!(page(3, usize::MAX), (Some(0), 3, 0, 3));
        assert_eq!(page(0, 50), (None, 0, 0, 0));
    }
}
