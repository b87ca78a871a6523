//! The cluster's metadata, and the controller's decisions that change it.
//!
//! Metadata is a set of keyed [`MetadataRecord`]s. A decision (see [`decide`]) reads a [`MetadataImage`] and yields
//! [`MetadataChange`]s. The same changes are committed, stored, and applied on every node. Nothing here has a clock,
//! randomness or I/O, and nothing here knows of Raft.
//!
//! To understand a failover, read [`Partition`], then `decide/elections.rs`, then `decide/recovery.rs`.

mod cause;
mod controller_history;
pub mod decide;
mod deletions;
mod image;
mod partition;
mod record;
mod restore;
pub mod timeline;

pub use cause::PartitionChangeCause;
pub use controller_history::{AppliedMetadata, ControllerHistory, MetadataPosition};
pub use deletions::UnassignedLog;
pub use image::MetadataImage;
pub use record::{
    BrokerRegistration, BrokerState, ClusterSettings, MetadataChange, MetadataRecord, OverridesOwner, Partition,
    PossibleLoss, PossibleLosses, Reassignment, Topic,
};
pub use restore::CounterAdvance;

/// The topic in which consumer groups keep their offsets.
pub const OFFSETS_TOPIC: &str = "__consumer_offsets";

/// The topic in which coordinators keep the state of transactions.
pub const TRANSACTIONS_TOPIC: &str = "__transaction_state";

/// Whether this is one of Kafka's internal topics, which clients may not write to.
pub fn is_internal_topic(name: &str) -> bool {
    [OFFSETS_TOPIC, TRANSACTIONS_TOPIC, "__share_group_state"].contains(&name)
}
