//! The flags that choose which records of a topic are read.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use floodmark_client::{Client, KeyHash, StartAt, TopicPartition};
use floodmark_wire::records::RecordFilter;

use crate::cli::{print_stderr, time};

// Which records to read.
#[derive(Args)]
pub struct RecordSelection {
    /// The topic to read
    pub topic: String,
    /// Read only this partition. May be repeated
    #[arg(long = "partition", short, value_name = "PARTITION")]
    partitions: Vec<i32>,
    /// Start at the oldest record
    #[arg(long, group = "start")]
    from_beginning: bool,
    /// Start at this offset in each partition
    #[arg(long, visible_alias = "offset", group = "start", value_name = "OFFSET")]
    #[arg(value_parser = clap::value_parser!(i64).range(0..))]
    from_offset: Option<i64>,
    /// Start at a time: 2026-03-01T09:30:00Z, a local date and time, Unix seconds or milliseconds, or a duration ago,
    /// such as 15m
    #[arg(long, group = "start", value_name = "TIME", value_parser = time::parse)]
    from_time: Option<i64>,
    /// Stop before this offset in each partition, or at its end
    #[arg(long, value_name = "OFFSET", value_parser = clap::value_parser!(i64).range(0..))]
    to_offset: Option<i64>,
    /// Only records with a timestamp before this time. Timestamps may be in any order, so each partition is read to its
    /// end
    #[arg(long, value_name = "TIME", value_parser = time::parse)]
    to_time: Option<i64>,
    /// Only this many of the chosen records: the newest of all partitions
    #[arg(long, value_name = "COUNT")]
    pub(super) last: Option<usize>,
    /// Only records with this key. Every partition is searched, because clients hash keys differently
    #[arg(long, short)]
    key: Option<String>,
    /// Search only the partition that this hash gives --key, with the topic's present number of partitions
    #[arg(long, requires = "key", conflicts_with = "partitions")]
    partitioner: Option<KeyHashArg>,
    /// Only records with this text in their key or value
    #[arg(long, value_name = "TEXT")]
    contains: Option<String>,
    /// Only records that have this header, with this value if one is given. May be repeated
    #[arg(long = "header", short = 'H', value_name = "NAME[=VALUE]")]
    headers: Vec<String>,
}

#[derive(Clone, Copy, ValueEnum)]
enum KeyHashArg {
    /// As Java, franz-go, KafkaJS and `floodmark produce` do
    #[value(alias = "java", alias = "key")]
    Murmur2,
    /// As librdkafka does
    #[value(alias = "librdkafka")]
    Crc32,
    /// As Sarama does
    #[value(alias = "sarama")]
    Fnv1a,
}

/// Where a `read_committed` consumer stops in a partition that has an open transaction.
#[derive(Clone, Copy)]
pub enum ReadEnd {
    LastStableOffset,
    /// The consumer gets there only once the transaction has ended.
    HighWatermark,
}

impl RecordSelection {
    /// The arguments that leave records out. A group would commit past those.
    pub const SKIPPING_ARGUMENTS: [&str; 6] = ["partitions", "to_time", "last", "key", "contains", "headers"];

    /// Whether a flag asks for records that exist already, so that reading stops by itself.
    pub fn has_end(&self) -> bool {
        self.to_offset.is_some() || self.to_time.is_some() || self.last.is_some()
    }

    pub fn has_start(&self) -> bool {
        self.from_beginning || self.from_offset.is_some() || self.from_time.is_some()
    }

    /// The filter for reading on from a position, where `--from-time` only says where to begin.
    pub fn filter(&self) -> RecordFilter {
        RecordFilter {
            from_ms: None,
            to_ms: self.to_time,
            key: self.key.clone(),
            text: self.contains.clone(),
            headers: self.headers.clone(),
        }
    }

    /// The filter for searching existing records, where `--from-time` also leaves out every older record.
    pub(super) fn search_filter(&self) -> RecordFilter {
        RecordFilter { from_ms: self.from_time, ..self.filter() }
    }

    /// Refuses a range whose ends are swapped, and says how the times were understood.
    pub fn check_range(&self) -> Result<()> {
        time::require_in_order(self.from_time, self.to_time)?;
        if let Some((from, to)) = self.from_offset.zip(self.to_offset) {
            ensure!(from <= to, "--from-offset is {from}, which is after --to-offset, {to}");
        }
        if let Some(time) = self.from_time {
            print_stderr(format_args!("Reading from {}.", time::describe(time)));
        }
        if let Some(time) = self.to_time {
            print_stderr(format_args!("Reading up to {}.", time::describe(time)));
        }
        Ok(())
    }

    pub fn start_position(&self, stops_at_end: bool) -> StartAt {
        let given = self.from_offset.map(StartAt::Offset).or(self.from_time.map(StartAt::Time));
        given.unwrap_or(if self.from_beginning || stops_at_end { StartAt::Earliest } else { StartAt::Latest })
    }

    /// The partitions to read, or `None` for all. Fails if the topic does not exist.
    pub(super) async fn choose_partitions(&self, client: &Client) -> Result<Option<Vec<i32>>> {
        let topic = client.fetch_topic_metadata(&self.topic).await?;
        let Some((partitioner, key)) = self.partitioner.zip(self.key.as_ref()) else {
            return Ok((!self.partitions.is_empty()).then(|| self.partitions.clone()));
        };
        let hash = match partitioner {
            KeyHashArg::Murmur2 => KeyHash::Murmur2,
            KeyHashArg::Crc32 => KeyHash::Crc32,
            KeyHashArg::Fnv1a => KeyHash::Fnv1a,
        };
        Ok(Some(vec![hash.partition_for(key.as_bytes(), topic.partitions.len().max(1) as u32) as i32]))
    }

    /// Returns the offset at which to stop in each partition. Warns if an open transaction hides records from a
    /// `read_committed` consumer.
    pub(super) async fn fetch_end_offsets(&self, client: &Client, end: ReadEnd) -> Result<BTreeMap<i32, i64>> {
        let partitions = match self.choose_partitions(client).await? {
            Some(chosen) => chosen,
            None => client.fetch_topic_metadata(&self.topic).await?.partitions.into_keys().collect(),
        };
        let mut ends =
            client.with_read_uncommitted().resolve_offsets(&self.topic, &partitions, StartAt::Latest).await?;
        for end in ends.values_mut() {
            *end = self.to_offset.unwrap_or(i64::MAX).min(*end);
        }
        if !client.reads_committed() {
            return Ok(ends);
        }
        // The last stable offsets are fetched second, so that a record written between the two requests is not mistaken
        // for one that a transaction hides.
        for (index, stable_end) in client.resolve_offsets(&self.topic, &partitions, StartAt::Latest).await? {
            let Some(end_offset) = ends.get_mut(&index).filter(|offset| stable_end < **offset) else { continue };
            let topic_partition = TopicPartition::new(&self.topic, index);
            match end {
                ReadEnd::LastStableOffset => {
                    *end_offset = stable_end;
                    print_stderr(format_args!(
                        "warning: {topic_partition} is read only up to offset {stable_end}, where a transaction is still open"
                    ));
                }
                ReadEnd::HighWatermark => print_stderr(format_args!(
                    "note: {topic_partition} has an open transaction at offset {stable_end}; waiting for it to end"
                )),
            }
        }
        Ok(ends)
    }
}
