//! Reads the chosen records of a topic, alone or in a group, and warns of those that are missed.

use std::collections::BTreeMap;
use std::convert::Infallible;

use anyhow::{Result, ensure};
use floodmark_client::{Client, Consumer, ConsumerGap, ConsumerRecord, GroupConsumer, StalledPartition};
use floodmark_wire::records::RecordMatcher;

use super::last::LastRecordsSearch;
use super::{ReadEnd, RecordSelection, StallReporter};
use crate::cli::{is_closed_output, print_stderr};

pub struct TopicReader<'a> {
    client: &'a Client,
    selection: &'a RecordSelection,
    matcher: RecordMatcher,
    consumer: AnyConsumer,
    /// `None` if reading never ends.
    end: Option<ReadEnd>,
    /// The offset that `end` stands for in each partition.
    end_offsets: Option<BTreeMap<i32, i64>>,
    /// How many gaps have been reported. Any gap makes the command fail in the end.
    gap_count: usize,
    stall_reporter: StallReporter,
}

/// A consumer with or without a group.
enum AnyConsumer {
    Standalone(Box<Consumer>),
    InGroup(Box<GroupConsumer>),
}

impl<'a> TopicReader<'a> {
    /// With an `end`, nothing is read that is written after this call.
    pub async fn open(
        client: &'a Client,
        selection: &'a RecordSelection,
        group: Option<&str>,
        end: Option<ReadEnd>,
    ) -> Result<Self> {
        let partitions = selection.choose_partitions(client).await?;
        selection.check_range()?;
        let topic = &selection.topic;
        let is_search = end.is_some() && group.is_none();
        let matcher = if is_search { selection.search_filter() } else { selection.filter() }.matcher();
        let start = selection.start_position(end.is_some());
        let end_offsets = match end {
            Some(end) => Some(selection.fetch_end_offsets(client, end).await?),
            None => None,
        };
        let consumer = if let Some(group) = group {
            AnyConsumer::InGroup(GroupConsumer::new(client.clone(), group, topic, start).into())
        } else if let Some((count, ends)) = selection.last.zip(end_offsets.as_ref()) {
            let starts = client.resolve_offsets(topic, &Vec::from_iter(ends.keys().copied()), start).await?;
            let ranges = starts.into_iter().map(|(partition, start)| (partition, start..ends[&partition])).collect();
            let starts = LastRecordsSearch { client, topic, matcher: &matcher, count }.find_starts(ranges).await?;
            AnyConsumer::Standalone(Consumer::at_offsets(client.clone(), topic, starts).await?.into())
        } else {
            AnyConsumer::Standalone(Consumer::new(client.clone(), topic, partitions.as_deref(), start).await?.into())
        };
        let mut reader = Self {
            client,
            selection,
            matcher,
            consumer,
            end,
            end_offsets: None,
            gap_count: 0,
            stall_reporter: StallReporter::default(),
        };
        if let Some(ends) = end_offsets {
            reader.set_end_offsets(ends);
        }
        Ok(reader)
    }

    /// Returns the next records of the range, whether or not they match the filter.
    pub async fn poll(&mut self) -> Result<Vec<ConsumerRecord>> {
        let mut records = self.consumer.poll().await?;
        if self.report_gaps()
            && let Some(end) = self.end
        {
            // The log was truncated or re-created, so the previous ends may never be reached.
            self.set_end_offsets(self.selection.fetch_end_offsets(self.client, end).await?);
        }
        self.stall_reporter.report(self.consumer.longest_stall());
        records.retain(|record| self.is_before_end(record.partition, record.offset));
        Ok(records)
    }

    pub fn matches(&self, record: &ConsumerRecord) -> bool {
        is_match(&self.matcher, record)
    }

    pub fn has_reached_end(&self) -> bool {
        // A group's offset may be at or past the end only because the log was truncated, which only a fetch reveals.
        self.consumer.has_validated_positions() && self.remaining_offsets() == Some(0)
    }

    /// `None` if reading never ends, or a group has not yet assigned any partitions.
    pub fn remaining_offsets(&self) -> Option<i64> {
        let ends = self.end_offsets.as_ref()?;
        let remaining =
            |(partition, position): (&i32, &i64)| ends.get(partition).map_or(0, |end| (end - position).max(0));
        Some(self.consumer.positions()?.iter().map(remaining).sum())
    }

    /// See [`StallReporter::is_reading_everything`].
    pub fn is_reading_everything(&self) -> Result<bool> {
        StallReporter::is_reading_everything(self.consumer.longest_stall())
    }

    /// Lets a group commit past these records.
    pub fn mark_processed(&mut self, records: &[ConsumerRecord]) {
        if let AnyConsumer::InGroup(member) = &mut self.consumer {
            for record in records {
                member.mark_processed(record);
            }
        }
    }

    pub async fn keep_session_alive(&mut self) -> Infallible {
        match &mut self.consumer {
            AnyConsumer::Standalone(_) => std::future::pending().await,
            AnyConsumer::InGroup(member) => member.keep_session_alive().await,
        }
    }

    /// Leaves the group, and returns `outcome` unless that would hide that records were missed.
    pub async fn close(mut self, outcome: Result<()>) -> Result<()> {
        if let AnyConsumer::InGroup(member) = &mut self.consumer {
            member.close().await?;
        }
        self.report_gaps();
        if outcome.as_ref().err().is_none_or(is_closed_output) {
            ensure!(
                self.gap_count == 0,
                "records were missed or replaced while the topic was read: see the warnings above"
            );
        }
        outcome
    }

    fn set_end_offsets(&mut self, ends: BTreeMap<i32, i64>) {
        if let AnyConsumer::Standalone(consumer) = &mut self.consumer {
            consumer.end_offsets.clone_from(&ends);
        }
        self.end_offsets = Some(ends);
    }

    /// Whether `offset` is still to be read.
    fn is_before_end(&self, partition: i32, offset: i64) -> bool {
        self.end_offsets.as_ref().is_none_or(|ends| ends.get(&partition).is_some_and(|&end| offset < end))
    }

    /// Prints a warning for each new gap, except for deleted records that lie past the end. Returns whether a log was
    /// truncated or re-created, which may have moved its end.
    fn report_gaps(&mut self) -> bool {
        let mut has_replaced_records = false;
        for gap in self.consumer.take_gaps() {
            match &gap {
                ConsumerGap::Deleted { topic_partition, offsets }
                    if !self.is_before_end(topic_partition.partition, offsets.start) =>
                {
                    continue;
                }
                ConsumerGap::Deleted { .. } => {}
                ConsumerGap::Truncated { .. } | ConsumerGap::TopicRecreated { .. } => has_replaced_records = true,
            }
            print_stderr(format_args!("warning: {gap}"));
            self.gap_count += 1;
        }
        has_replaced_records
    }
}

impl AnyConsumer {
    fn take_gaps(&mut self) -> Vec<ConsumerGap> {
        match self {
            Self::Standalone(consumer) => consumer.take_gaps(),
            Self::InGroup(member) => member.take_gaps(),
        }
    }

    fn longest_stall(&self) -> Option<&StalledPartition> {
        match self {
            Self::Standalone(consumer) => consumer.longest_stall(),
            Self::InGroup(member) => member.longest_stall(),
        }
    }

    fn has_validated_positions(&self) -> bool {
        match self {
            Self::Standalone(_) => true,
            Self::InGroup(member) => member.has_validated_positions(),
        }
    }

    async fn poll(&mut self) -> floodmark_client::Result<Vec<ConsumerRecord>> {
        match self {
            Self::Standalone(consumer) => consumer.poll().await,
            Self::InGroup(member) => member.poll().await,
        }
    }

    fn positions(&self) -> Option<&BTreeMap<i32, i64>> {
        match self {
            Self::Standalone(consumer) => Some(consumer.positions()),
            Self::InGroup(member) => member.positions(),
        }
    }
}

pub(super) fn is_match(matcher: &RecordMatcher, record: &ConsumerRecord) -> bool {
    let headers = || record.headers.iter().map(|(name, value)| (&name[..], value.as_deref()));
    matcher.matches(record.timestamp, record.key.as_deref(), record.value.as_deref(), headers)
}
