//! What the cluster knows about itself, and the decisions that change it.
//!
//! Metadata is a set of keyed [`Record`]s. A decision reads an [`Image`] and yields [`Change`]s; the same changes are
//! committed, stored, and applied on every node. Nothing here has a clock, randomness or I/O, and nothing here knows
//! of Raft.

mod cause;
pub mod decide;
mod deletions;
mod image;
mod lineage;
mod partition;
mod record;
mod restore;

pub use cause::Cause;
pub use deletions::UnassignedLog;
pub use image::Image;
pub use lineage::{ActedOn, Lineage, MetadataPosition};
pub use record::{Broker, BrokerState, Change, Loss, Losses, Owner, Partition, Reassignment, Record, Settings, Topic};
pub use restore::Leap;

/// Where consumer groups keep their offsets.
pub const OFFSETS_TOPIC: &str = "__consumer_offsets";

/// Where coordinators keep the state of transactions.
pub const TRANSACTIONS_TOPIC: &str = "__transaction_state";

/// Whether clients are barred from writing to this topic.
pub fn is_internal_topic(name: &str) -> bool {
    [OFFSETS_TOPIC, TRANSACTIONS_TOPIC, "__share_group_state"].contains(&name)
}
