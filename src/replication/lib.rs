//! Partition replication: leaders and followers, the ISR, the high watermark, and fetching between brokers.
//!
//! A [`Replica`] is a log, a role and the requests that wait on them, behind one mutex. It has no task of its own. The
//! [`ReplicaManager`] holds all of a broker's replicas and runs a few tasks that drive them, each of which looks only
//! at the replicas marked in its `ChangeSet`. Whatever waits for a disk runs as a job in its log directory's scheduler
//! (`disk_scheduler.rs`). This crate knows nothing of Kafka's requests, or of what the records
//! mean.
//!
//! # The path of a record
//!
//! 1. [`Replica::append`] (`replica/lead.rs`) writes the batch to the leader's log, wakes the followers' fetch
//!    sessions, and returns a [`Waiter`] for the producer.
//! 2. Each session (`fetch_session.rs`) calls `Replica::serve_fetch` (`replica/serve.rs`) and sends the batch.
//! 3. The follower's fetcher (`fetcher.rs`) calls `Replica::append_from_leader` (`replica/follow.rs`), and reports
//!    its new position. If the leader asks for a flush, the follower reports when that ends (`replica/flush.rs`).
//! 4. The leader records the position (`leadership/mod.rs`). `Replica::advance_leader` raises the high watermark to the
//!    lowest position in the ISR, which completes the [`Waiter`] and wakes the waiting consumers.
//! 5. [`Replica::fetch`] (`replica/consume.rs`) gives consumers the records below the high watermark.
//!
//! # A failover
//!
//! 1. The controller commits partition metadata with a new leader and a new leader epoch.
//! 2. On each broker, `roles.rs` passes that to `Replica::apply_partition_metadata`. The old leader, if it is still
//!    running, fails its waiting writes. The new leader starts to take writes, and the followers fetch from it.
//! 3. The new leader checks each follower's last epoch and log end against its own log (`replica/serve.rs`). A follower
//!    whose log diverges truncates it (`replica/divergence.rs`) and fetches again.

mod change_set;
mod cleaning;
mod contacts;
mod controller_requests;
mod directories;
mod disk_scheduler;
mod fetch_session;
mod fetch_stream;
mod fetch_waker;
mod fetcher;
mod fetchers;
mod flush_delay;
mod leadership;
mod leadership_check;
mod log_directory;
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

use change_set::ChangeSet;
pub use directories::{DirectoryUsage, LogUsage};
pub use fetch_waker::FetchWaker;
pub use replica::{
    AppendOptions, AppendResult, ConsumerFetch, ConsumerFetchResult, CoordinatorRevision, IsolationLevel, LogOffsets,
    OffsetQuery, Replica, ReplicaEvent, VerificationGuard, Waiter,
};
pub use replicas::{FoundLog, ReplicaManager, ReplicaManagerOptions, ReplicaTasks, ReplicationMetrics};
pub use storage_report::{DamagedLog, QuarantinedFileReport, StorageReport};
pub use unassigned::reason_to_quarantine;
