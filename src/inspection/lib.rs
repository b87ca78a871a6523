//! A read-only view of a node and its cluster, for probes, metrics and the console.
//!
//! The [`Inspector`] lives as long as its node. Whatever has a name in it is reached through a [`Sight`], which holds
//! one caller to the ACLs, so nothing above this crate can show too much. What only another broker knows is asked of
//! it, with little patience: a view with a gap is better than none. This crate knows nothing of HTTP.

mod brokers;
mod census;
mod findings;
mod groups;
mod history;
mod inspector;
mod metrics;
mod partitions;
mod questions;
mod records;
mod requests;
mod sight;
mod throughput;
mod topics;
mod traffic;
mod watermarks;

pub use brokers::{BrokerView, Directory};
pub use census::Census;
pub use floodmark_metrics::Exposition;
pub use groups::{GroupDetail, GroupSummary, MemberView, Position};
pub use history::{Line, Scope};
pub use inspector::Inspector;
pub use partitions::{PartitionView, ReplicaView};
pub use records::{Field, RecordView, Start, Window};
pub use requests::{RequestMetrics, Timing};
pub use sight::{PAGE, Paged, Sight};
pub use topics::{TopicSetting, TopicView};
pub use traffic::{Rate, SLOT_SECONDS, Traffic};
