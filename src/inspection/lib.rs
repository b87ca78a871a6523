//! A read-only view of a node and its cluster, for probes, metrics, the console and the command line.
//!
//! The [`Inspector`] lives as long as its node. Everything that names a topic or a group is reached through an
//! [`AuthorizedView`], which applies the ACLs for one caller, so the code above this crate cannot reveal too much. What
//! only another broker knows is requested from that broker with a short timeout, since a view with a gap is better than
//! none. This crate knows nothing about HTTP.

mod authorized_view;
mod brokers;
mod clients;
mod groups;
mod health;
mod inspector;
mod lists;
mod metrics;
mod operator_queries;
mod partitions;
mod peer_requests;
mod records;
mod request_metrics;
pub mod telemetry;
mod throughput;
pub mod time;
mod timeline;
mod topics;
mod traffic;

pub use authorized_view::AuthorizedView;
pub use brokers::{BrokerReport, BrokerView, DirectoryView};
pub use clients::{
    ClientGrouping, ClientMeter, ClientQuery, ClientReport, ClientRow, ClientSoftware, ClientTable, ConnectedClient,
    MAX_CLIENT_ROWS, Usage, UsageMeasure,
};
pub use floodmark_coordinator::GroupKind;
pub use floodmark_metrics::Exposition;
pub use groups::log_bounds::LogBounds;
pub use groups::queues::{QueueView, RecordHolder};
pub use groups::{
    GroupDetail, GroupList, GroupMemberView, GroupPosition, GroupSelection, GroupSummary, ListOrder, MemberName,
    RebalanceView,
};
pub use health::{
    BrokerFacts, ClusterFacts, HealthProblem, Liveness, ObservedCluster, PartitionCounts, PartitionFacts,
    is_voter_responsive,
};
pub use inspector::Inspector;
pub use lists::{NameSearch, PAGE_SIZE, Paged};
pub use operator_queries::OperatorQuery;
pub use partitions::{PartitionView, ReplicaView};
pub use records::{
    LogPosition, RecordField, RecordSearch, RecordView, RecordWindow, RecordsStart, SearchCursor, SearchStep,
    TransactionState,
};
pub use request_metrics::{RequestMetrics, RequestTimer};
pub use throughput::{Throughput, ThroughputGap};
pub use timeline::{EventCursor, EventFilter, EventPage, EventView, Severity};
pub use topics::{TopicSetting, TopicView};
pub use traffic::{SLOT_SECONDS, Traffic, TrafficRate};
