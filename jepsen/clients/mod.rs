//! The clients that workloads are made of, and the lines that they write to the history.
//!
//! The load comes from librdkafka. In addition, a bare [`socket`] sends requests to one particular node, which no
//! client library would keep doing once that node has been deposed. The rdkafka crate has no share
//! consumer, so [`share_session`] and [`share_member`] are built on that socket too.

pub mod admin;
pub mod consumer;
pub mod dead_letters;
pub mod probe;
pub mod producer;
pub mod retrier;
pub mod share_member;
pub mod share_session;
pub mod socket;
pub mod threads;
pub mod transactor;

use std::str::FromStr;

use rdkafka::ClientConfig;
use serde::{Deserialize, Serialize};

use crate::Node;
use crate::history::{HistoryEvent, Micros, OperationOutcome};
use crate::run::Run;

/// The send of one record, whose value is unique in the run. Each client sends its values in rising order.
#[derive(Serialize, Deserialize)]
pub struct Sent {
    pub client: String,
    pub partition: String,
    pub value: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<u8>,
    pub began_us: Micros,
    pub outcome: OperationOutcome,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub offset: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// The node that a probe sent the record to, once and to that node alone. `None` for librdkafka's sends.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub via: Option<Node>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub transaction: Option<u64>,
}

impl HistoryEvent for Sent {
    const KIND: &str = "send";
}

/// How a transaction ended. A transaction without such a line has an unknown outcome.
#[derive(Serialize, Deserialize)]
pub struct TransactionEnd {
    pub id: u64,
    pub outcome: OperationOutcome,
}

impl HistoryEvent for TransactionEnd {
    const KIND: &str = "transaction";
}

/// The records that a consumer received from one partition in one poll.
#[derive(Serialize, Deserialize)]
pub struct Poll {
    pub client: String,
    pub reading: ReadMode,
    pub partition: String,
    /// The offset and value of each record. The value is 0 if the record does not hold a number.
    pub records: Vec<(i64, u64)>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub transaction: Option<u64>,
}

impl HistoryEvent for Poll {
    const KIND: &str = "poll";
}

/// How a consumer reads.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ReadMode {
    /// From partitions that it assigned to itself.
    Assigned,
    /// As a member of a group, whose rebalances may move its position between polls.
    Subscribed,
    /// From the start of every partition, once the cluster has healed.
    Final,
}

/// A client got an error that it cannot recover from.
#[derive(Serialize, Deserialize)]
pub struct FatalError {
    pub client: String,
    /// When the client started. The cause of the error may lie at any time since then.
    pub began_us: Micros,
    pub error: String,
}

impl HistoryEvent for FatalError {
    const KIND: &str = "fatal";
}

/// The settings that all librdkafka clients share. The timeouts are short so that a client soon gives up on a silent
/// node, and the gaps in availability are due to the cluster and not to the client.
fn config(run: &Run, client: &str) -> ClientConfig {
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", run.cluster.bootstrap()).set("client.id", client);
    config.set("socket.timeout.ms", "2000").set("socket.connection.setup.timeout.ms", "1000");
    config.set("topic.metadata.refresh.interval.ms", "1000").set("metadata.max.age.ms", "900000");
    config.set("reconnect.backoff.max.ms", "250").set("retry.backoff.max.ms", "250");
    config
}

/// Parses a record's value or header that holds a number as text.
fn parse_number<T: FromStr>(bytes: &[u8]) -> Option<T> {
    str::from_utf8(bytes).ok()?.parse().ok()
}
