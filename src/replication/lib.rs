//! Leaders and followers: the ISR, the high watermark, the requests that wait for it, and fetching between brokers.
//!
//! A [`Replica`] is a log, a role and its waiters behind one mutex, with no task of its own. A few tasks per broker
//! drive them all, and each looks only at the replicas that have changed. This crate knows nothing of Kafka's
//! requests, or of what the records mean.

mod change_set;
mod cleaning;
mod contacts;
mod controller_requests;
mod directories;
mod fetch_session;
mod fetcher;
mod flush_delay;
mod leadership;
mod leadership_check;
mod log_flusher;
mod periodic_review;
pub mod protocol;
mod replica;
mod replicas;
mod retention_file;
mod retention_guard;
mod roles;
mod storage_report;
mod throttle;
mod time_slice;
mod topic_configs;
mod unassigned;

pub use change_set::ChangeSet;
pub use directories::{DirectoryUsage, LogUsage};
pub use replica::{
    AppendOptions, AppendResult, CommitWaiter, ConsumerFetch, ConsumerFetchResult, CoordinatorRevision, IsolationLevel,
    LogOffsets, OffsetQuery, Replica, ReplicaEvent, VerificationGuard,
};
pub use replicas::{FoundLog, ReplicaManager, ReplicaManagerOptions, ReplicaTasks, ReplicationMetrics};
pub use storage_report::{DamagedLog, QuarantinedFileReport, StorageReport};
pub use unassigned::reason_to_quarantine;
