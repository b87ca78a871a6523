//! Choosing records by their timestamp, key, text or headers.

use std::ops::{Bound, RangeBounds};

use memchr::memmem::Finder;
use serde::{Deserialize, Serialize};

/// A record matches if it meets every condition that is set. All comparisons are of exact bytes.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RecordFilter {
    /// The earliest timestamp, in milliseconds since the Unix epoch.
    pub from_ms: Option<i64>,
    /// Every timestamp must be before this one.
    pub to_ms: Option<i64>,
    pub key: Option<String>,
    /// Text that must occur in the key or in the value.
    pub text: Option<String>,
    /// Each is a header's name, or its name and value as `NAME=VALUE`.
    pub headers: Vec<String>,
}

/// A [`RecordFilter`], prepared for testing many records.
pub struct RecordMatcher {
    timestamps: (Bound<i64>, Bound<i64>),
    key: Option<String>,
    text: Option<Finder<'static>>,
    headers: Vec<(String, Option<String>)>,
}

impl RecordFilter {
    pub fn is_empty(&self) -> bool {
        self.from_ms.or(self.to_ms).is_none() && self.key.is_none() && self.text.is_none() && self.headers.is_empty()
    }

    pub fn matcher(&self) -> RecordMatcher {
        let split = |header: &String| match header.split_once('=') {
            Some((name, value)) => (name.to_owned(), Some(value.to_owned())),
            None => (header.clone(), None),
        };
        RecordMatcher {
            timestamps: (
                self.from_ms.map_or(Bound::Unbounded, Bound::Included),
                self.to_ms.map_or(Bound::Unbounded, Bound::Excluded),
            ),
            key: self.key.clone(),
            text: self.text.as_ref().map(|text| Finder::new(text).into_owned()),
            headers: self.headers.iter().map(split).collect(),
        }
    }
}

impl RecordMatcher {
    /// `headers` is called once for each header that is wanted.
    pub fn matches<'a, H: Iterator<Item = (&'a [u8], Option<&'a [u8]>)>>(
        &self,
        timestamp: i64,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        headers: impl Fn() -> H,
    ) -> bool {
        let has_text = |text: &Finder<'_>| key.into_iter().chain(value).any(|field| text.find(field).is_some());
        let has_header = |(wanted_name, wanted_value): &(String, Option<String>)| {
            let is_wanted = |value| wanted_value.as_ref().is_none_or(|wanted| Some(wanted.as_bytes()) == value);
            headers().any(|(name, value)| name == wanted_name.as_bytes() && is_wanted(value))
        };
        self.timestamps.contains(&timestamp)
            && self.key.as_ref().is_none_or(|wanted| Some(wanted.as_bytes()) == key)
            && self.text.as_ref().is_none_or(has_text)
            && self.headers.iter().all(has_header)
    }
}
