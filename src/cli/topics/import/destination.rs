//! What an import knows of the topic that it writes to.

use std::ops::RangeInclusive;

use anyhow::{Result, ensure};
use floodmark_client::{Client, ProducerRecord};
use floodmark_wire::TopicId;

use crate::cli::output::format_count;
use crate::cli::visible_settings::VisibleTopicSettings;

/// Room for a batch's header beside one record.
const BATCH_OVERHEAD_BYTES: usize = 100;

pub struct Destination<'a> {
    name: &'a str,
    id: TopicId,
    partition_count: usize,
    /// Retention deletes records from before this time. `None` if it does not.
    retained_from_ms: Option<i64>,
    /// Whether the topic replaces every timestamp with the time of the append.
    has_log_append_time: bool,
    requires_key: bool,
    max_batch_bytes: usize,
    /// How far ahead of the clock a timestamp may be. A negative distance is behind it.
    allowed_distance_ms: RangeInclusive<i64>,
}

impl<'a> Destination<'a> {
    /// Fails if the topic does not exist.
    pub async fn fetch(client: &Client, name: &'a str) -> Result<Self> {
        let topic = client.fetch_topic_metadata(name).await?;
        // A user who may only write the topic cannot see its settings, and goes without the checks that need them.
        let settings = VisibleTopicSettings::fetch(client, name).await;
        let number = |name| settings.number::<i64>(name).filter(|&number| number >= 0);
        let limit = |name| number(name).unwrap_or(i64::MAX);
        let has_policy = |policy| settings.has_cleanup_policy(policy) == Some(true);
        let retention_ms = number("retention.ms").filter(|_| has_policy("delete"));
        Ok(Self {
            name,
            id: topic.id,
            partition_count: topic.partitions.len(),
            retained_from_ms: retention_ms.map(|ms| client.wall_clock_ms() - ms),
            has_log_append_time: settings.text("message.timestamp.type") == Some("LogAppendTime"),
            requires_key: has_policy("compact"),
            max_batch_bytes: limit("max.message.bytes") as usize,
            allowed_distance_ms: -limit("message.timestamp.before.max.ms")..=limit("message.timestamp.after.max.ms"),
        })
    }

    pub fn check_partition(&self, partition: i32) -> Result<i32> {
        ensure!(
            usize::try_from(partition).is_ok_and(|index| index < self.partition_count),
            "it is for partition {partition}, and {} has {}; add partitions, or give --repartition",
            self.name,
            format_count(self.partition_count, "partition")
        );
        Ok(partition)
    }

    pub fn check_timestamp(&self, timestamp: i64, allows_expired: bool) -> Result<i64> {
        let topic = self.name;
        ensure!(
            !self.has_log_append_time,
            "its timestamp would be lost, because {topic} has message.timestamp.type=LogAppendTime; change that, or give \
             --new-timestamps"
        );
        let is_expired = self.retained_from_ms.is_some_and(|retained_from| (0..retained_from).contains(&timestamp));
        ensure!(
            allows_expired || !is_expired,
            "it is older than the retention.ms of {topic}, and could be deleted within minutes; raise that, or give \
             --new-timestamps or --allow-expired"
        );
        Ok(timestamp)
    }

    /// Whether the topic's settings seem to forbid the record. Only the broker can be sure, because it has its own
    /// clock, and measures a batch after compression.
    pub fn may_refuse(&self, record: &ProducerRecord<'_>, timestamp: i64, now_ms: i64) -> bool {
        (self.requires_key && record.key.is_none())
            || record.max_size() + BATCH_OVERHEAD_BYTES > self.max_batch_bytes
            || !self.allowed_distance_ms.contains(&timestamp.saturating_sub(now_ms))
    }

    /// Fails if another topic now has this name. The producer addresses topics by name, so it does not notice that.
    pub async fn require_not_recreated(&self, client: &Client) -> Result<()> {
        let topic = client.backoff().retry(|| client.fetch_topic_metadata(self.name)).await?;
        ensure!(
            topic.id == self.id,
            "{} was deleted and created again during the import, and lacks the records written before that",
            self.name
        );
        Ok(())
    }
}
