//! A librdkafka consumer that follows a dead-letter topic, and records each dead letter.

use std::time::Duration;

use anyhow::Result;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::message::{BorrowedMessage, Headers};
use rdkafka::{Message, Offset, TopicPartitionList};
use serde::{Deserialize, Serialize};

use super::parse_number;
use crate::history::HistoryEvent;
use crate::run::Run;
use crate::workloads::WorkloadTopic;

const POLL_TIME: Duration = Duration::from_millis(50);

/// A record of the dead-letter topic. The fields describe the original record. A header that is missing reads as
/// empty, or as -1, and so matches no record.
#[derive(Serialize, Deserialize)]
pub struct DeadLetter {
    pub group: String,
    pub partition: String,
    pub offset: i64,
    /// The copied value, or 0 if it is not a number.
    pub value: u64,
}

impl HistoryEvent for DeadLetter {
    const KIND: &str = "dead-letter";
}

/// Reads every partition of a dead-letter topic from its start.
pub struct DeadLetterReader<'a> {
    run: &'a Run,
    consumer: BaseConsumer,
}

impl<'a> DeadLetterReader<'a> {
    pub fn new(run: &'a Run, topic: &WorkloadTopic) -> Result<Self> {
        let mut config = super::config(run, "dead-letters");
        config.set("group.id", "dead-letters").set("enable.auto.commit", "false").set("fetch.wait.max.ms", "100");
        let consumer: BaseConsumer = config.create()?;
        let mut assignment = TopicPartitionList::new();
        for index in 0..topic.partitions {
            assignment.add_partition_offset(topic.name, index, Offset::Beginning)?;
        }
        consumer.assign(&assignment)?;
        Ok(Self { run, consumer })
    }

    /// Records and returns the dead letters that have arrived since the last call.
    pub fn poll(&self) -> Vec<DeadLetter> {
        let mut dead_letters = Vec::new();
        // librdkafka recovers from errors by itself. An error that lasts shows up as records that are never finished.
        while let Some(Ok(record)) = self.consumer.poll(POLL_TIME) {
            let dead_letter = parse(&record);
            self.run.history.record(&dead_letter);
            dead_letters.push(dead_letter);
        }
        dead_letters
    }

    /// Closing a consumer has no timeout, and the run must not wait for one whose reading is done.
    pub fn close_in_background(self) {
        let consumer = self.consumer;
        std::thread::spawn(move || drop(consumer));
    }
}

fn parse(record: &BorrowedMessage<'_>) -> DeadLetter {
    let header = |name: &str| {
        let key = format!("__dlq.errors.{name}");
        record.headers()?.iter().find(|header| header.key == key)?.value
    };
    let text = |name| String::from_utf8_lossy(header(name).unwrap_or_default()).into_owned();
    DeadLetter {
        group: text("group"),
        partition: format!("{}-{}", text("topic"), text("partition")),
        offset: header("offset").and_then(parse_number).unwrap_or(-1),
        value: record.payload().and_then(parse_number).unwrap_or(0),
    }
}
