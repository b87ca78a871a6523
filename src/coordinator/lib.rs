//! The group and transaction coordinators: state machines whose state is the content of an internal topic.
//!
//! The [`runtime`] loads a partition into a state machine when this broker becomes its leader, and holds each response
//! back until the records that it depends on are committed. [`GroupCoordinator`] runs groups on it, under the
//! [`classic`], [`consumer`], [`streams`] and [`share`] protocols, of which the last three use the [`reconciler`].
//! [`TransactionCoordinator`] runs transactions. This crate knows nothing of sockets or request versions.

mod classic;
mod consumer;
mod description;
mod embedded_protocol;
mod group;
mod group_coordinator;
mod group_table;
mod messages;
mod offsets;
mod rebalances;
mod reconciler;
mod records;
mod runtime;
mod share;
mod share_groups;
mod streams;
mod timer_map;
mod transaction;
mod transaction_coordinator;

pub use description::*;
pub use group_coordinator::GroupCoordinator;
pub use messages::*;
pub use offsets::{CommittedOffset, GroupOffsetStore, OffsetChange, TopicPartition};
pub use rebalances::{MemberAtFault, Rebalance, RebalanceHistory, RebalanceReason};
pub use runtime::TransactionContext;
pub use share::{
    DeadLetterCause, DeliveryState, DeliveryStates, DeliveryTotals, FencingToken, ShareMemberMetadata, StateWrite,
    StoredRecordState,
};
pub use share_groups::ShareGroups;
pub use streams::description::*;
pub use streams::messages::*;
pub use streams::{
    CopartitionGroup, Endpoint, InternalTopic, StreamsMemberMetadata, Subtopology, TaskCopy, TaskId, TaskOffsets,
    TaskRole, TaskSet, Topology, collect_task_offsets, collect_tasks, invalid_topology, partitions_by_subtopology,
    summarize,
};
pub use transaction::{EndTransactionParams, TransactionDecision, TransactionMetadata, TransactionalIdState};
pub use transaction_coordinator::{PartitionVerification, TransactionCoordinator};
