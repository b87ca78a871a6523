//! A small Kafka client for the command line, the mirror, the simulator and the benchmarks.
//!
//! It speaks only Kafka's protocol, so it works against Apache Kafka too, and it knows nothing of a broker's insides.
//! It shares our reading of that protocol, so it is no judge of compatibility: other people's clients are.

mod acls;
mod admin;
mod batches;
mod brokers;
mod client;
mod connection;
mod consumer;
mod describe;
mod election;
mod gap;
mod group;
mod groups;
mod offsets;
mod partitioner;
mod place;
mod producer;
mod quorum;
mod quotas;
mod read_epochs;
mod reassignment;
mod settings;
mod transactions;
mod users;

pub use admin::NewTopic;
pub use batches::{Copies, Edge, Led, Stretch};
pub use brokers::{BrokerInfo, LogDirectory, StoredLog};
pub use client::{Backoff, Client, ClientOptions, Cluster, PartitionInfo, TopicInfo};
pub use connection::Connection;
pub use consumer::{Consumer, Record, Stall, StartAt};
pub use describe::{PartitionDescription, ReplicaDescription, TopicDescription};
pub use election::{Election, ElectionResult};
use floodmark_host::Address;
use floodmark_wire::{ApiError, ErrorCode, Malformed};
pub use gap::Gap;
pub use group::GroupConsumer;
pub use groups::{Committed, GroupListing};
use kafka_protocol::protocol::StrBytes;
pub use partitioner::Partitioner;
pub use place::Place;
pub use producer::{Acks, Delivery, NewRecord, Producer, ProducerOptions};
pub use quorum::{QuorumDescription, QuorumReplica};
pub use quotas::Quota;
pub use reassignment::Reassignment;
pub use settings::{SettingDescription, SettingsOf};
pub use transactions::{PartitionProducer, TransactionDescription, TransactionListing};
pub use users::StoredCredential;

pub type Result<T> = std::result::Result<T, ClientError>;

#[derive(Clone, Debug, thiserror::Error)]
pub enum ClientError {
    #[error("cannot reach {address}: {cause}")]
    Unreachable { address: Address, cause: String },
    /// TLS or the login has failed.
    #[error("cannot connect to {address}: {cause}")]
    Rejected { address: Address, cause: String },
    #[error(transparent)]
    Refused(#[from] ApiError),
    #[error("a broker's reply makes no sense: {0}")]
    Malformed(Malformed),
}

impl ClientError {
    pub fn code(&self) -> Option<ErrorCode> {
        if let Self::Refused(error) = self { Some(error.code()) } else { None }
    }

    pub fn is_retriable(&self) -> bool {
        matches!(self, Self::Unreachable { .. }) || self.code().is_some_and(|code| code.is_retriable())
    }
}

impl From<ErrorCode> for ClientError {
    fn from(code: ErrorCode) -> Self {
        Self::Refused(code.into())
    }
}

// Not `#[from]`, which would also make it the source, so that a chain of errors would print it twice.
impl From<Malformed> for ClientError {
    fn from(problem: Malformed) -> Self {
        Self::Malformed(problem)
    }
}

fn check(error_code: i16) -> Result<()> {
    Ok(ApiError::check(error_code, None)?)
}

fn check_with(error_code: i16, message: &Option<StrBytes>) -> Result<()> {
    Ok(ApiError::check(error_code, message.as_deref())?)
}

/// A broker reads nothing more from a client that is over its quota, for as long as it has said.
async fn wait_out(throttle_time_ms: i32) {
    if let Ok(ms @ 1..) = u64::try_from(throttle_time_ms) {
        tokio::time::sleep(std::time::Duration::from_millis(ms)).await;
    }
}

/// The one entry that a reply should have.
fn only<T>(entries: impl IntoIterator<Item = T>) -> Result<T> {
    Ok(entries.into_iter().next().ok_or(Malformed::new("it lacks what was asked for"))?)
}
