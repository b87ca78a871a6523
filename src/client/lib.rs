//! A small Kafka client for the command line, the mirror, the simulator and the benchmarks.
//!
//! It speaks only Kafka's protocol, so it works against Apache Kafka too, and it knows nothing of a broker's insides.
//! It shares our reading of that protocol, so it is no judge of compatibility: other people's clients are.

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
pub use partitioner::Partitioner;
pub use producer::{Acks, DeliveredBatch, Producer, ProducerOptions, ProducerRecord};
pub use quorum::{QuorumDescription, QuorumReplica};
pub use quotas::QuotaDescription;
pub use reassignment::OngoingReassignment;
pub use settings::{ConfigResource, SettingDescription};
pub use topic_admin::NewTopic;
pub use topic_partition::TopicPartition;
pub use transactions::{PartitionProducer, TransactionDescription, TransactionListing};
pub use users::ScramCredentialInfo;

pub type Result<T> = std::result::Result<T, ClientError>;

#[derive(Clone, Debug, thiserror::Error)]
pub enum ClientError {
    #[error("cannot reach {address}: {cause}")]
    Unreachable { address: Address, cause: String },
    /// TLS or the login has failed.
    #[error("cannot connect to {address}: {cause}")]
    HandshakeFailed { address: Address, cause: String },
    #[error(transparent)]
    Api(#[from] ApiError),
    #[error("a broker's reply makes no sense: {0}")]
    Malformed(Malformed),
}

impl ClientError {
    pub fn code(&self) -> Option<ErrorCode> {
        if let Self::Api(error) = self { Some(error.code()) } else { None }
    }

    pub fn is_retriable(&self) -> bool {
        matches!(self, Self::Unreachable { .. }) || self.code().is_some_and(|code| code.is_retriable())
    }
}

impl From<ErrorCode> for ClientError {
    fn from(code: ErrorCode) -> Self {
        Self::Api(code.into())
    }
}

// Not `#[from]`, which would also make it the source, so that a chain of errors would print it twice.
impl From<Malformed> for ClientError {
    fn from(problem: Malformed) -> Self {
        Self::Malformed(problem)
    }
}

fn check_error_code(error_code: i16) -> Result<()> {
    Ok(ApiError::check(error_code, None)?)
}

fn check_error_with_message(error_code: i16, message: &Option<StrBytes>) -> Result<()> {
    Ok(ApiError::check(error_code, message.as_deref())?)
}

/// A broker reads nothing more from a client that is over its quota, for as long as it has said.
async fn sleep_for_throttle(throttle_time_ms: i32) {
    if let Ok(ms @ 1..) = u64::try_from(throttle_time_ms) {
        tokio::time::sleep(std::time::Duration::from_millis(ms)).await;
    }
}

/// The one entry that a reply should have.
fn single_entry<T>(entries: impl IntoIterator<Item = T>) -> Result<T> {
    Ok(entries.into_iter().next().ok_or(Malformed::new("it lacks what was asked for"))?)
}
