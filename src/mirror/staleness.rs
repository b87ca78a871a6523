//! Tracking how far a copy is behind its source in time, to detect that it may have missed tombstones.
//!
//! A compacted source keeps a tombstone for `delete.retention.ms`. A copy that is further behind than that may never
//! see the tombstone, and then keeps the deleted key. This is recorded in the copy's topic settings, because whoever
//! promotes the copy may not have seen the output of the mirror that detected it.

use floodmark_client::{Client, ConfigResource};
use floodmark_config::table::MIRROR_MISSED_TOMBSTONES;

use crate::MirrorError::Target;
use crate::Result;
use crate::position::CopyPosition;
use crate::settings::DescribedSettings;

pub const MISSED_TOMBSTONES_WARNING: &str =
    "the copy has been behind by more than delete.retention.ms, and may keep keys that were deleted";

/// Records in the copy's settings that it may have missed tombstones.
pub(crate) async fn record_missed_tombstones(target: &Client, topic: &str) -> Result<()> {
    let change = (MIRROR_MISSED_TOMBSTONES.setting.name, Some("true"));
    target.alter_settings(ConfigResource::Topic(topic), &[change]).await.map_err(Target)
}

/// Returns the members of `topics` whose copies may still have keys that were deleted at the source.
pub async fn find_topics_with_missed_tombstones(target: &Client, topics: &[String]) -> Result<Vec<String>> {
    let topics = Vec::from_iter(topics.iter().map(String::as_str));
    let keys = [MIRROR_MISSED_TOMBSTONES.setting.name];
    let described = target.backoff().retry(|| target.describe_topic_settings(&topics, &keys)).await.map_err(Target)?;
    let has_missed = |(topic, settings)| DescribedSettings::new(settings).has_missed_tombstones().then_some(topic);
    Ok(described.into_iter().filter_map(has_missed).collect())
}

/// How old the oldest record that a copy lacks can be.
#[derive(Clone, Copy, Debug)]
pub struct Staleness {
    /// Everything that the source had at this time has been copied.
    complete_as_of_ms: i64,
    /// A later observation of the source's end. When the copy reaches it, `complete_as_of_ms` advances to its time.
    pending_sample: Option<SourceEndSample>,
}

/// The source's end offset at one moment.
#[derive(Clone, Copy, Debug)]
struct SourceEndSample {
    seen_at_ms: i64,
    source_end: i64,
}

impl Staleness {
    /// A copy that starts out behind is assumed to be as old as its last record. An empty copy counts as up to date,
    /// because it has no key that it could wrongly keep.
    pub fn new(position: &CopyPosition, now_ms: i64) -> Self {
        let last_record_ms = position.last_timestamp.filter(|_| position.lag() > 0);
        Self {
            complete_as_of_ms: last_record_ms.map_or(now_ms, |timestamp| timestamp.min(now_ms)),
            pending_sample: None,
        }
    }

    pub fn age_ms(self, now_ms: i64) -> i64 {
        now_ms.saturating_sub(self.complete_as_of_ms)
    }

    /// Returns the staleness after a fetch that was sent at `sent_at_ms`, read up to `read_end`, and found that the
    /// source ends at `source_end`.
    #[must_use]
    pub fn after_fetch(mut self, sent_at_ms: i64, read_end: i64, source_end: i64) -> Self {
        if read_end >= source_end {
            return Self { complete_as_of_ms: sent_at_ms, pending_sample: None };
        }
        if let Some(reached) = self.pending_sample.take_if(|sample| read_end >= sample.source_end) {
            self.complete_as_of_ms = reached.seen_at_ms;
        }
        self.pending_sample.get_or_insert(SourceEndSample { seen_at_ms: sent_at_ms, source_end });
        self
    }
}
