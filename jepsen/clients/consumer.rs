//! librdkafka's consumer, with all that it is shown written to the history.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::Result;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext, Rebalance};
use rdkafka::error::KafkaError;
use rdkafka::{ClientContext, Message, Offset, TopicPartitionList};

use super::{Poll, ReadMode};
use crate::run::Run;
use crate::workloads::WorkloadTopic;

const POLL_TIME: Duration = Duration::from_millis(50);

pub struct RecordingConsumer<'a> {
    run: &'a Run,
    topic: &'a WorkloadTopic,
    name: String,
    reading: ReadMode,
    pub consumer: BaseConsumer<RebalanceCounter>,
    /// The one that its polls are part of.
    pub transaction: Option<u64>,
    /// Any greater value was sent after this reader was made.
    last_old_value: u64,
    /// The partitions in which it has read all that was there by then. Under load it may never meet their ends.
    finished_partitions: BTreeSet<i32>,
}

#[derive(Default)]
pub struct RebalanceCounter(AtomicUsize);

impl ClientContext for RebalanceCounter {}

impl ConsumerContext for RebalanceCounter {
    fn pre_rebalance(&self, _: &BaseConsumer<Self>, _: &Rebalance<'_>) {
        self.0.fetch_add(1, Relaxed);
    }
}

impl<'a> RecordingConsumer<'a> {
    /// One that subscribes does so in a group named after the topic.
    pub fn new(run: &'a Run, name: &str, topic: &'a WorkloadTopic, reading: ReadMode) -> Result<Self> {
        let mut config = super::config(run, name);
        config.set("group.id", if reading == ReadMode::Subscribed { topic.name } else { name });
        config.set("session.timeout.ms", "3000").set("heartbeat.interval.ms", "300");
        config.set("max.poll.interval.ms", "10000").set("coordinator.query.interval.ms", "1000");
        config.set("enable.auto.commit", "false").set("auto.offset.reset", "earliest");
        config.set("isolation.level", "read_committed").set("check.crcs", "true");
        config.set("fetch.wait.max.ms", "100").set("fetch.error.backoff.ms", "100");
        config.set("enable.partition.eof", "true");
        let consumer: BaseConsumer<_> = config.create_with_context(RebalanceCounter::default())?;
        if reading == ReadMode::Subscribed {
            consumer.subscribe(&[topic.name])?;
        }
        let last_old_value = run.next_value();
        Ok(Self {
            run,
            topic,
            name: name.to_owned(),
            reading,
            consumer,
            transaction: None,
            last_old_value,
            finished_partitions: BTreeSet::new(),
        })
    }

    pub fn assign(&self, partitions: impl IntoIterator<Item = i32>, from: Offset) -> Result<()> {
        let mut assignment = TopicPartitionList::new();
        partitions.into_iter().try_for_each(|index| assignment.add_partition_offset(self.topic.name, index, from))?;
        Ok(self.consumer.assign(&assignment)?)
    }

    /// Returns the position that it has reached in each partition that gave records, and is certainly still its own.
    pub fn poll(&mut self) -> BTreeMap<i32, i64> {
        let (deadline, mut polled) = (Instant::now() + POLL_TIME, BTreeMap::<i32, Vec<_>>::new());
        while let Some(left) = deadline.checked_duration_since(Instant::now()) {
            let event = self.consumer.poll(left);
            if self.consumer.context().0.swap(0, Relaxed) > 0 {
                self.record(std::mem::take(&mut polled));
            }
            match event {
                Some(Ok(record)) => {
                    let value = record.payload_view::<str>().and_then(|payload| payload.ok()?.parse().ok());
                    polled.entry(record.partition()).or_default().push((record.offset(), value.unwrap_or(0)));
                    self.finished_partitions.extend((value > Some(self.last_old_value)).then(|| record.partition()));
                }
                Some(Err(KafkaError::PartitionEOF(partition))) => drop(self.finished_partitions.insert(partition)),
                // librdkafka goes on by itself. An error that lasts shows as records that are never seen.
                Some(Err(_)) | None => {}
            }
        }
        let positions = polled.iter().filter_map(|(index, records)| Some((*index, records.last()?.0 + 1))).collect();
        self.record(polled);
        positions
    }

    fn record(&self, polled: BTreeMap<i32, Vec<(i64, u64)>>) {
        for (index, records) in polled {
            let (client, partition) = (self.name.clone(), self.topic.partition_name(index));
            self.run.history.record(&Poll {
                client,
                reading: self.reading,
                partition,
                records,
                transaction: self.transaction,
            });
        }
    }
}

pub fn read_everything(run: &Run) -> Result<()> {
    run.setup
        .topics()
        .try_for_each(|topic| read_to_end(run, "final", topic, 0..topic.partitions, ReadMode::Final).map(drop))
}

/// Reads from the start. Returns whether it got to the end, and gives up once it has long made no progress.
pub fn read_to_end(
    run: &Run,
    name: &str,
    topic: &WorkloadTopic,
    partitions: Range<i32>,
    reading: ReadMode,
) -> Result<bool> {
    let mut reader = RecordingConsumer::new(run, name, topic, reading)?;
    reader.assign(partitions.clone(), Offset::Beginning)?;
    let mut progressed = Instant::now();
    while reader.finished_partitions.len() < partitions.len() && progressed.elapsed() < run.setup.recovery_timeout() {
        if !reader.poll().is_empty() {
            progressed = Instant::now();
        }
    }
    Ok(reader.finished_partitions.len() == partitions.len())
}
