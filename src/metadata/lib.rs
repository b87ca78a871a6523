//! What the cluster knows about itself, and the decisions that change it.
//!
//! Metadata is a set of keyed [`Record`]s. A decision reads an [`Image`] and yields [`Change`]s; the same changes are
//! committed, stored, and applied on every node. Nothing here has a clock, randomness or I/O, and nothing here knows
//! of Raft.

mod cause;
mod controller_history;
pub mod decide;
mod deletions;
mod image;
mod partition;
mod record;
mod restore;

pub use cause::PartitionChangeCause;
pub use controller_history::{AppliedMetadata, ControllerHistory, MetadataPosition};
pub use deletions::UnassignedLog;
pub use image::MetadataImage;
pub use record::{
    BrokerRegistration, BrokerState, ClusterSettings, MetadataChange, MetadataRecord, OverridesOwner, Partition,
    PossibleLoss, PossibleLosses, Reassignment, Topic,
};
pub use restore::CounterAdvance;

/// Where consumer groups keep their offsets.
pub const OFFSETS_TOPIC: &str = "__consumer_offsets";

/// Where coordinators keep the state of transactions.
pub const TRANSACTIONS_TOPIC: &str = "__transaction_state";

/// Whether clients are barred from writing to this topic.
pub fn is_internal_topic(name: &str) -> bool {
    [OFFSETS_TOPIC, TRANSACTIONS_TOPIC, "__share_group_state"].contains(&name)
}
