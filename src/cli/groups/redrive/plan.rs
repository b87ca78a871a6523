//! The first pass of a redrive, which reads the dead letters to find out what there is to send.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use anyhow::{Result, bail};
use floodmark_client::{Client, Consumer, ConsumerRecord, TopicPartition};
use serde::Serialize;
use tokio::time::Instant;

use super::dead_letter::{Classification, Origin, classify};
use crate::cli::output::format_count;
use crate::cli::progress_line::ProgressLine;
use crate::cli::records::StallReporter;

/// A scan that ends within this time shows no progress.
const QUIET_SCAN_TIME: Duration = Duration::from_secs(5);

/// What a redrive will do.
pub struct RedrivePlan {
    /// The offsets to read in each partition of the dead-letter topic.
    pub ranges: BTreeMap<i32, Range<i64>>,
    /// The records to send.
    pub origins: BTreeSet<Origin>,
    pub left_out: LeftOut,
}

/// How many records of the dead-letter topic are not sent, by reason. `--json` prints it in its serialized form.
#[derive(Clone, Copy, Default, Serialize)]
pub struct LeftOut {
    pub duplicates: usize,
    pub without_record: usize,
    pub malformed: usize,
    pub of_skipped_topics: usize,
    pub of_other_groups: usize,
}

/// Reads ranges of a dead-letter topic to their ends.
pub struct RangeReader {
    consumer: Consumer,
    stall_reporter: StallReporter,
}

impl RedrivePlan {
    pub async fn scan(
        client: &Client,
        topic: &str,
        ranges: BTreeMap<i32, Range<i64>>,
        group: &str,
        skipped_topics: &[String],
    ) -> Result<Self> {
        let mut reader = RangeReader::open(client, topic, &ranges).await?;
        let mut plan = Self { ranges, origins: BTreeSet::new(), left_out: LeftOut::default() };
        let mut progress_line = ProgressLine::new();
        let started = Instant::now();
        while let Some(records) = reader.read().await? {
            if started.elapsed() >= QUIET_SCAN_TIME {
                progress_line.update(format_args!("{} found", format_count(plan.origins.len(), "dead letter")));
            }
            for record in &records {
                plan.add(classify(record, group), skipped_topics);
            }
        }
        Ok(plan)
    }

    fn add(&mut self, classification: Classification, skipped_topics: &[String]) {
        match classification {
            Classification::Copy(origin) if skipped_topics.contains(&origin.topic_partition.topic) => {
                self.left_out.of_skipped_topics += 1;
            }
            Classification::Copy(origin) => self.left_out.duplicates += usize::from(!self.origins.insert(origin)),
            Classification::WithoutRecord => self.left_out.without_record += 1,
            Classification::Malformed => self.left_out.malformed += 1,
            Classification::Unrelated => self.left_out.of_other_groups += 1,
        }
    }

    /// How many records go to each partition.
    pub fn destinations(&self) -> BTreeMap<TopicPartition, usize> {
        let mut counts = BTreeMap::<_, usize>::new();
        for origin in &self.origins {
            *counts.entry(&origin.topic_partition).or_default() += 1;
        }
        counts.into_iter().map(|(topic_partition, count)| (topic_partition.clone(), count)).collect()
    }
}

impl LeftOut {
    /// One line for each reason that applies.
    pub fn describe(&self) -> Vec<String> {
        let reasons = [
            (
                self.without_record,
                "dead letter",
                "with no key or value, because errors.deadletterqueue.copy.record.enable was off or the record was deleted",
            ),
            (self.malformed, "dead letter", "without a valid topic, partition and offset in the headers"),
            (self.of_skipped_topics, "dead letter", "of the topics in --skip-topic"),
            (self.duplicates, "duplicate", "of another dead letter"),
            (self.of_other_groups, "record", "of other groups"),
        ];
        let applying = reasons.into_iter().filter(|&(count, ..)| count > 0);
        applying.map(|(count, noun, reason)| format!("Left out: {} {reason}.", format_count(count, noun))).collect()
    }
}

impl RangeReader {
    pub async fn open(client: &Client, topic: &str, ranges: &BTreeMap<i32, Range<i64>>) -> Result<Self> {
        let starts = ranges.iter().map(|(&index, range)| (index, range.start)).collect();
        let mut consumer = Consumer::at_offsets(client.clone(), topic, starts).await?;
        consumer.end_offsets = ranges.iter().map(|(&index, range)| (index, range.end)).collect();
        Ok(Self { consumer, stall_reporter: StallReporter::default() })
    }

    /// Returns the next records, or `None` at the end. Fails if records have disappeared. This is cancel-safe.
    pub async fn read(&mut self) -> Result<Option<Vec<ConsumerRecord>>> {
        if !self.consumer.positions().iter().any(|(index, &position)| self.is_in_range(*index, position)) {
            return Ok(None);
        }
        let mut records = self.consumer.poll().await?;
        if let Some(gap) = self.consumer.take_gaps().first() {
            bail!("the dead-letter topic has changed while it was read: {gap}");
        }
        self.stall_reporter.report(self.consumer.longest_stall());
        records.retain(|record| self.is_in_range(record.partition, record.offset));
        Ok(Some(records))
    }

    fn is_in_range(&self, index: i32, offset: i64) -> bool {
        offset < self.consumer.end_offsets[&index]
    }
}
