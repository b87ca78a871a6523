//! A read-only view of a node and its cluster, for probes, metrics and the console.
//!
//! The [`Inspector`] lives as long as its node. Whatever has a name in it is reached through a [`Sight`], which holds
//! one caller to the ACLs, so nothing above this crate can show too much. What only another broker knows is asked of
//! it, with little patience: a view with a gap is better than none. This crate knows nothing of HTTP.

mod authorized_view;
mod brokers;
mod groups;
mod inspector;
mod metrics;
mod partition_counts;
mod partitions;
mod peer_requests;
mod records;
mod request_metrics;
mod storage_findings;
mod throughput;
mod timeline;
mod topics;
mod traffic;
mod watermarks;

pub use authorized_view::{AuthorizedView, PAGE_SIZE, Paged};
pub use brokers::{BrokerView, DirectoryView};
pub use floodmark_metrics::Exposition;
pub use groups::{GroupDetail, GroupMemberView, GroupPosition, GroupSummary};
pub use inspector::Inspector;
pub use partition_counts::PartitionCounts;
pub use partitions::{PartitionView, ReplicaView};
pub use records::{RecordField, RecordView, RecordWindow, RecordsStart};
pub use request_metrics::{RequestMetrics, RequestTimer};
pub use timeline::{TimelineRow, TimelineScope};
pub use topics::{TopicSetting, TopicView};
pub use traffic::{SLOT_SECONDS, Traffic, TrafficRate};
