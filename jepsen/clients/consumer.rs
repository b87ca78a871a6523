//! A librdkafka consumer that writes every record it receives to the history.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext, Rebalance};
use rdkafka::error::KafkaError;
use rdkafka::{ClientContext, Message, Offset, TopicPartitionList};

use super::{Poll, ReadMode};
use crate::run::Run;
use crate::workloads::WorkloadTopic;

const POLL_TIME: Duration = Duration::from_millis(50);

/// A consumer of one topic, which records each poll in the history.
pub struct RecordingConsumer<'a> {
    run: &'a Run,
    topic: &'a WorkloadTopic,
    name: String,
    reading: ReadMode,
    pub consumer: BaseConsumer<RebalanceCounter>,
    /// The transaction that this consumer's polls belong to.
    pub transaction: Option<u64>,
    /// Any greater value was sent after this consumer was created.
    last_old_value: u64,
    /// The partitions in which this consumer has read all that was there when it was created. Under load it may never
    /// reach the end of a partition, so reading a newer value counts too.
    finished_partitions: BTreeSet<i32>,
}

/// Counts the rebalances since the consumer last checked.
#[derive(Default)]
pub struct RebalanceCounter(AtomicUsize);

impl ClientContext for RebalanceCounter {}

impl ConsumerContext for RebalanceCounter {
    fn pre_rebalance(&self, _: &BaseConsumer<Self>, _: &Rebalance<'_>) {
        self.0.fetch_add(1, Relaxed);
    }
}

impl<'a> RecordingConsumer<'a> {
    /// With [`ReadMode::Subscribed`], the consumer joins a group that is named after the topic.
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
        for index in partitions {
            assignment.add_partition_offset(self.topic.name, index, from)?;
        }
        Ok(self.consumer.assign(&assignment)?)
    }

    /// Polls for [`POLL_TIME`] and records the result. Returns the next offset of each partition that has delivered
    /// records since the last rebalance, and so is certainly still assigned to this consumer.
    pub fn poll(&mut self) -> BTreeMap<i32, i64> {
        let deadline = Instant::now() + POLL_TIME;
        let mut polled = BTreeMap::<i32, Vec<_>>::new();
        while let Some(time_left) = deadline.checked_duration_since(Instant::now()) {
            let event = self.consumer.poll(time_left);
            if self.consumer.context().0.swap(0, Relaxed) > 0 {
                // A rebalance may move the position, so the records before it count as a poll of their own.
                self.record(std::mem::take(&mut polled));
            }
            match event {
                Some(Ok(record)) => {
                    let value = record.payload().and_then(super::parse_number);
                    polled.entry(record.partition()).or_default().push((record.offset(), value.unwrap_or(0)));
                    if value > Some(self.last_old_value) {
                        self.finished_partitions.insert(record.partition());
                    }
                }
                Some(Err(KafkaError::PartitionEOF(partition))) => {
                    self.finished_partitions.insert(partition);
                }
                // librdkafka recovers by itself. An error that lasts shows up as records that are never seen.
                Some(Err(_)) | None => {}
            }
        }
        let positions = polled.iter().filter_map(|(index, records)| Some((*index, records.last()?.0 + 1))).collect();
        self.record(polled);
        positions
    }

    fn record(&self, polled: BTreeMap<i32, Vec<(i64, u64)>>) {
        for (index, records) in polled {
            let client = self.name.clone();
            let partition = self.topic.partition_name(index);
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

/// Performs the final read of every workload topic. The checker reports whatever this read does not reach.
pub fn read_everything(run: &Run) -> Result<()> {
    for topic in run.setup.topics() {
        read_to_end(run, "final", topic, 0..topic.partitions, ReadMode::Final)?;
    }
    Ok(())
}

/// Reads `partitions` from the start, and returns whether it reached their ends. It gives up after a recovery timeout
/// without progress.
pub fn read_to_end(
    run: &Run,
    name: &str,
    topic: &WorkloadTopic,
    partitions: Range<i32>,
    reading: ReadMode,
) -> Result<bool> {
    let mut reader = RecordingConsumer::new(run, name, topic, reading)?;
    reader.assign(partitions.clone(), Offset::Beginning)?;
    let mut last_progress = Instant::now();
    while reader.finished_partitions.len() < partitions.len() && last_progress.elapsed() < run.setup.recovery_timeout()
    {
        if !reader.poll().is_empty() {
            last_progress = Instant::now();
        }
    }
    let RecordingConsumer { consumer, finished_partitions, .. } = reader;
    // Closing a consumer has no timeout, and the run must not wait for one whose reading is done.
    thread::spawn(move || drop(consumer));
    Ok(finished_partitions.len() == partitions.len())
}
