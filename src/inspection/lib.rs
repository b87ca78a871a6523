//! A read-only view of a node and its cluster, for probes, metrics and the console.
//!
//! The [`Inspector`] lives as long as its node. Everything that names a topic or a group is reached through an
//! [`AuthorizedView`], which applies the ACLs for one caller, so the code above this crate cannot reveal too much. What
//! only another broker knows is requested from that broker with a short timeout, since a view with a gap is better than
//! none. This crate knows nothing about HTTP.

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
