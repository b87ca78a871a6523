//! How far behind its source a copy is, in time.
//!
//! A compacted source keeps a tombstone for `delete.retention.ms`. A copy that takes longer than that to get there never
//! sees it, and keeps the deleted key. That is noted in the copy's settings, since whoever promotes the copy may never
//! have seen the output of the mirror that found it.

use floodmark_client::{Client, ConfigResource};
use floodmark_config::table::MIRROR_MISSED_TOMBSTONES;

use crate::MirrorError::Target;
use crate::Result;
use crate::position::CopyPosition;
use crate::settings::DescribedSettings;

pub const MISSED_TOMBSTONES_WARNING: &str =
    "the copy has been behind by more than delete.retention.ms, and may keep keys that were deleted";

pub(crate) async fn record_missed_tombstones(target: &Client, topic: &str) -> Result<()> {
    let change = (MIRROR_MISSED_TOMBSTONES.setting.name, Some("true"));
    target.alter_settings(ConfigResource::Topic(topic), &[change]).await.map_err(Target)
}

/// Those of `topics` whose copies may keep keys that their sources have deleted.
pub async fn find_topics_with_missed_tombstones(target: &Client, topics: &[String]) -> Result<Vec<String>> {
    let topics = Vec::from_iter(topics.iter().map(String::as_str));
    let keys = [MIRROR_MISSED_TOMBSTONES.setting.name];
    let described = target.backoff().retry(|| target.describe_topic_settings(&topics, &keys)).await.map_err(Target)?;
    let has_missed = |(topic, settings)| DescribedSettings::new(settings).has_missed_tombstones().then_some(topic);
    Ok(described.into_iter().filter_map(has_missed).collect())
}

#[derive(Clone, Copy, Debug)]
pub struct Staleness {
    /// All that the source had at this time has been copied.
    complete_as_of_ms: i64,
    /// A later time, with where the source ended then, which the copy has yet to reach.
    pending_sample: Option<SourceEndSample>,
}

#[derive(Clone, Copy, Debug)]
struct SourceEndSample {
    seen_at_ms: i64,
    source_end: i64,
}

impl Staleness {
    /// A copy that begins behind is taken to be as old as its last record. An empty one has no key to keep wrongly.
    pub fn new(seam: &CopyPosition, now_ms: i64) -> Self {
        let last_record_ms = seam.last_timestamp.filter(|_| seam.lag() > 0);
        Self { complete_as_of_ms: last_record_ms.map_or(now_ms, |then| then.min(now_ms)), pending_sample: None }
    }

    pub fn age_ms(self, now_ms: i64) -> i64 {
        now_ms.saturating_sub(self.complete_as_of_ms)
    }

    /// For a fetch that was sent at `asked_at_ms`, has read up to `read_end`, and has found the source's end.
    #[must_use]
    pub fn after_fetch(mut self, asked_at_ms: i64, read_end: i64, source_end: i64) -> Self {
        if read_end >= source_end {
            return Self { complete_as_of_ms: asked_at_ms, pending_sample: None };
        }
        if let Some(reached) = self.pending_sample.take_if(|goal| read_end >= goal.source_end) {
            self.complete_as_of_ms = reached.seen_at_ms;
        }
        self.pending_sample.get_or_insert(SourceEndSample { seen_at_ms: asked_at_ms, source_end });
        self
    }
}
