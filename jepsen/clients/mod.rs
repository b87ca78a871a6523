//! The clients that workloads are made of, and the lines that they write to the history.
//!
//! The load is librdkafka's. Beside it a bare [`socket`] asks one particular node, which no client library would go on
//! doing once that node has been deposed.

pub mod admin;
pub mod consumer;
pub mod probe;
pub mod producer;
pub mod retrier;
pub mod socket;

use rdkafka::ClientConfig;
use serde::{Deserialize, Serialize};

use crate::Node;
use crate::history::{HistoryEvent, Micros, OperationOutcome};
use crate::run::Run;

/// One record, with a value that no other has. Each client sends its values in rising order.
#[derive(Serialize, Deserialize)]
pub struct Sent {
    pub client: String,
    pub partition: String,
    pub value: u64,
    pub began_us: Micros,
    pub outcome: OperationOutcome,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub offset: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// The node that was asked, if it was sent once and to that node alone.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub via: Option<Node>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub transaction: Option<u64>,
}

impl HistoryEvent for Sent {
    const KIND: &str = "send";
}

/// How a transaction ended. One with no such line has an unknown outcome.
#[derive(Serialize, Deserialize)]
pub struct TransactionEnd {
    pub id: u64,
    pub outcome: OperationOutcome,
}

impl HistoryEvent for TransactionEnd {
    const KIND: &str = "transaction";
}

/// Records that a consumer got in one go.
#[derive(Serialize, Deserialize)]
pub struct Poll {
    pub client: String,
    pub reading: ReadMode,
    pub partition: String,
    /// Each an offset and a value, which is 0 if the record holds none.
    pub records: Vec<(i64, u64)>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub transaction: Option<u64>,
}

impl HistoryEvent for Poll {
    const KIND: &str = "poll";
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ReadMode {
    Assigned,
    /// In a group, whose rebalances may move its position between polls.
    Subscribed,
    /// Everything from the start, once the cluster has healed.
    Final,
}

/// A client has met an error that it cannot go on from.
#[derive(Serialize, Deserialize)]
pub struct FatalError {
    pub client: String,
    /// When the client started. The cause may lie anywhere since.
    pub began_us: Micros,
    pub error: String,
}

impl HistoryEvent for FatalError {
    const KIND: &str = "fatal";
}

/// The timeouts are short, so that a client soon gives up on a silent node and the gaps are the cluster's.
fn config(run: &Run, client: &str) -> ClientConfig {
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", run.cluster.bootstrap()).set("client.id", client);
    config.set("socket.timeout.ms", "2000").set("socket.connection.setup.timeout.ms", "1000");
    config.set("topic.metadata.refresh.interval.ms", "1000").set("metadata.max.age.ms", "900000");
    config.set("reconnect.backoff.max.ms", "250").set("retry.backoff.max.ms", "250");
    config
}
