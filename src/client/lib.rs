//! A small Kafka client for the command line, the mirror, the simulator and the benchmarks.
//!
//! The client uses only Kafka's protocol and knows nothing of the broker's internals, so it works against Apache Kafka
//! too. It shares the broker's reading of that protocol, so it cannot prove compatibility. Only tests with other
//! projects' clients can do that.

mod acls;
mod batches;
mod brokers;
mod client;
mod connection;
mod consumer;
mod describe;
mod election;
mod gap;
mod group_admin;
mod group_consumer;
mod offsets;
mod partitioner;
mod producer;
mod quorum;
mod quotas;
mod read_epochs;
mod reassignment;
mod settings;
mod share_admin;
mod share_consumer;
mod topic_admin;
mod topic_partition;
mod transactions;
mod users;

pub use batches::{FetchedBatches, LogBoundary, MirroredBatches, PartitionAtLeader};
pub use brokers::{BrokerInfo, LogDirDescription, ReplicaLogInfo};
pub use client::{Backoff, Client, ClientOptions, ClusterMetadata, PartitionInfo, TopicInfo};
pub use connection::BrokerConnection;
pub use consumer::{Consumer, ConsumerRecord, StalledPartition, StartAt};
pub use describe::{PartitionDescription, ReplicaDescription, TopicDescription};
pub use election::{ElectionResult, ElectionType};
use floodmark_host::Address;
use floodmark_wire::{ApiError, ErrorCode, Malformed};
pub use gap::ConsumerGap;
pub use group_admin::{GroupListing, OffsetAndMetadata};
pub use group_consumer::GroupConsumer;
use kafka_protocol::protocol::StrBytes;
pub use partitioner::{KeyHash, Partitioner};
pub use producer::{Acks, DeliveredBatch, Producer, ProducerOptions, ProducerRecord};
pub use quorum::{QuorumDescription, QuorumReplica};
pub use quotas::QuotaDescription;
pub use reassignment::OngoingReassignment;
pub use settings::{ConfigResource, SettingDescription};
pub use share_admin::{ShareMemberDescription, ShareOffset};
pub use share_consumer::{ShareConsumer, UnconfirmedAcceptance};
pub use topic_admin::NewTopic;
pub use topic_partition::TopicPartition;
pub use transactions::{PartitionProducer, TransactionDescription, TransactionListing};
pub use users::ScramCredentialInfo;

pub type Result<T> = std::result::Result<T, ClientError>;

/// Why a client operation failed.
#[derive(Clone, Debug, thiserror::Error)]
pub enum ClientError {
    /// The connection could not be opened, broke, or timed out. The broker may still have handled the request.
    #[error("cannot reach {address}: {cause}")]
    Unreachable { address: Address, cause: String },
    /// The TLS handshake or the SASL authentication failed.
    #[error("cannot connect to {address}: {cause}")]
    HandshakeFailed { address: Address, cause: String },
    /// A Kafka error code, returned by a broker or raised by the client itself.
    #[error(transparent)]
    Api(#[from] ApiError),
    /// A response could not be decoded, or lacks something that was requested.
    #[error("a broker sent a malformed response: {0}")]
    Malformed(Malformed),
}

impl ClientError {
    /// The Kafka error code, if this error has one.
    pub fn code(&self) -> Option<ErrorCode> {
        if let Self::Api(error) = self { Some(error.code()) } else { None }
    }

    /// Whether the same operation may succeed if it is tried again.
    pub fn is_retriable(&self) -> bool {
        matches!(self, Self::Unreachable { .. }) || self.code().is_some_and(|code| code.is_retriable())
    }
}

impl From<ErrorCode> for ClientError {
    fn from(code: ErrorCode) -> Self {
        Self::Api(code.into())
    }
}

// `#[from]` would also make the cause this error's source, and a printed chain of errors would then show it twice.
impl From<Malformed> for ClientError {
    fn from(problem: Malformed) -> Self {
        Self::Malformed(problem)
    }
}

/// Converts a response's error code into a `Result`.
fn check_error_code(error_code: i16) -> Result<()> {
    Ok(ApiError::check(error_code, None)?)
}

/// Converts a response's error code and error message into a `Result`.
fn check_error_with_message(error_code: i16, message: &Option<StrBytes>) -> Result<()> {
    Ok(ApiError::check(error_code, message.as_deref())?)
}

/// Sleeps for a response's throttle time. A broker reads no requests from a client that is over its quota until that
/// time has passed, so a request sent earlier could time out.
async fn sleep_for_throttle(throttle_time_ms: i32) {
    if let Ok(ms @ 1..) = u64::try_from(throttle_time_ms) {
        tokio::time::sleep(std::time::Duration::from_millis(ms)).await;
    }
}

/// Takes the entry from a response list that should have exactly one, because the request named one item.
fn single_entry<T>(entries: impl IntoIterator<Item = T>) -> Result<T> {
    Ok(entries.into_iter().next().ok_or(Malformed::new("it has no entry for the requested item"))?)
}
