//! Leaders and followers: the ISR, the high watermark, the requests that wait for it, and fetching between brokers.
//!
//! A [`Replica`] is a log, a role and its waiters behind one mutex, with no task of its own. A few tasks per broker
//! drive them all, and each looks only at the replicas that have changed. This crate knows nothing of Kafka's
//! requests, or of what the records mean.

mod change_set;
mod cleaning;
mod confirm;
mod contacts;
mod directories;
mod fetcher;
mod leadership;
pub mod protocol;
mod replica;
mod replicas;
mod reports;
mod retention_guard;
mod retention_note;
mod roles;
mod session;
mod storage_report;
mod sync_delay;
mod throttle;
mod time_slice;
mod topic_configs;
mod unassigned;
mod upkeep;
mod watchdog;

pub use change_set::ChangeSet;
pub use directories::{DirectoryUsage, LogUsage};
pub use replica::{
    Appended, Commit, Consumed, Event, Extent, FetchFrom, Isolation, OffsetQuery, Replica, Turn, Warrant, WriteTerms,
};
pub use replicas::{FoundLog, Measures, Replicas, ReplicasOptions, Running};
pub use storage_report::{DamagedLog, KeptFile, StorageReport};
pub use unassigned::reason_to_keep;
