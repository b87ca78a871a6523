//! How far redrives have got in a dead-letter topic.
//!
//! The offsets are stored as the start offsets of a share group that has no members. A consumer group's offsets would
//! expire after `offsets.retention.minutes`, and a redrive after that would send everything again.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use floodmark_client::{Client, StartAt, TopicPartition};

use crate::cli::print_stderr;

pub struct RedriveProgress<'a> {
    client: &'a Client,
    /// The share group that stores the offsets.
    pub group: &'a str,
    /// The dead-letter topic.
    pub topic: &'a str,
    /// The offsets as they were last loaded or saved, by partition.
    saved: BTreeMap<i32, i64>,
}

impl<'a> RedriveProgress<'a> {
    pub async fn load(client: &'a Client, group: &'a str, topic: &'a str) -> Result<Self> {
        let mut progress = Self { client, group, topic, saved: BTreeMap::new() };
        progress.saved = progress.fetch().await?;
        Ok(progress)
    }

    pub fn is_first_redrive(&self) -> bool {
        self.saved.is_empty()
    }

    /// The offsets of each partition that no redrive has covered yet. They end where the partition ends now, so a
    /// redrive ends even if its own records die again.
    pub async fn find_remaining_ranges(&self, partitions: &[i32]) -> Result<BTreeMap<i32, Range<i64>>> {
        let starts = self.client.resolve_offsets(self.topic, partitions, StartAt::Earliest).await?;
        let ends = self.client.resolve_offsets(self.topic, partitions, StartAt::Latest).await?;
        let mut ranges = BTreeMap::new();
        for (index, log_start) in starts {
            let topic_partition = TopicPartition::new(self.topic, index);
            let saved = self.saved.get(&index).copied().unwrap_or(log_start);
            let end = ends[&index];
            ensure!(
                saved <= end,
                "the last redrive got to offset {saved} of {topic_partition}, which now ends at {end}; choose where \
                 to go on with `floodmark groups reset` for the group {:?}",
                self.group
            );
            if saved < log_start {
                let last = log_start - 1;
                print_stderr(format_args!(
                    "warning: offsets {saved} to {last} of {topic_partition} were deleted before a redrive read them"
                ));
            }
            ranges.insert(index, saved.max(log_start)..end);
        }
        Ok(ranges)
    }

    /// Fails if something else has moved the offsets. Two redrives at once would each send every dead letter.
    pub async fn require_unchanged(&self) -> Result<()> {
        ensure!(
            self.fetch().await? == self.saved,
            "the offsets of the group {:?} have changed, so another redrive may be running",
            self.group
        );
        Ok(())
    }

    pub async fn save(&mut self, offsets: BTreeMap<i32, i64>) -> Result<()> {
        let entries = offsets.iter().map(|(&index, &offset)| (TopicPartition::new(self.topic, index), offset));
        self.client
            .set_share_start_offsets(self.group, &entries.collect())
            .await
            .with_context(|| format!("cannot save the redrive's progress in the group {:?}", self.group))?;
        self.saved.extend(offsets);
        Ok(())
    }

    async fn fetch(&self) -> Result<BTreeMap<i32, i64>> {
        let offsets = self.client.share_start_offsets(self.group).await;
        let offsets = offsets.with_context(|| {
            format!(
                "cannot read the redrive's progress from the group {:?}; --progress-group names another",
                self.group
            )
        })?;
        let in_topic = offsets.into_iter().filter(|(topic_partition, _)| topic_partition.topic == self.topic);
        Ok(in_topic.map(|(topic_partition, offset)| (topic_partition.partition, offset)).collect())
    }
}
