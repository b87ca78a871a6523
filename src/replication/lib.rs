//! Partition replication: leaders and followers, the ISR, the high watermark, and fetching between brokers.
//!
//! Each replica is a state machine that takes events and emits effects (`replica_state/`). A [`Replica`] holds one
//! behind a mutex and carries out its effects, and has no task of its own. The [`ReplicaManager`] holds all of a
//! broker's replicas and runs a few tasks that drive them, each of which looks only at the replicas marked in its
//! `ChangeSet`. Whatever waits for a disk runs as a job in its log directory's scheduler (`disk_scheduler.rs`). This
//! crate knows nothing of Kafka's requests, or of what the records mean.
//!
//! # The path of a record
//!
//! 1. [`Replica::append`] has the `Appender` check the batch and write it to the leader's log. That wakes the
//!    followers' fetch sessions, and the producer gets a [`Waiter`].
//! 2. Each session (`fetch_session/`) calls `Leader::plan_response`, and sends the batch.
//! 3. The follower's fetcher (`fetcher.rs`) calls `Follower::on_response`, and reports its new position. If the leader
//!    asks for a flush, the follower reports when that ends (`ReplicaState::on_wal_commit`).
//! 4. The leader records the position (`leadership/mod.rs`). `Leader::advance` raises the high watermark to the lowest
//!    position in the ISR, which completes the [`Waiter`] and wakes the waiting consumers.
//! 5. [`ReplicaReader::fetch`] gives consumers the records below the high watermark.
//!
//! # A failover
//!
//! 1. The controller commits partition metadata with a new leader and a new leader epoch.
//! 2. On each broker, `roles.rs` passes that to `ReplicaState::on_metadata`. The old leader, if it is still running,
//!    fails its waiting writes. The new leader starts to take writes, and the followers fetch from it.
//! 3. The new leader checks each follower's last epoch and log end against its own log. A follower whose log diverges
//!    truncates it and fetches again (`replica_state/divergence.rs`).

mod bulk_pacer;
mod change_set;
mod cleaning;
mod contacts;
mod controller_requests;
mod directories;
mod directory_moves;
mod disk_scheduler;
mod fetch_session;
mod fetch_waker;
mod fetcher;
mod fetchers;
mod leader_client;
mod leadership;
mod leadership_check;
mod log_directory;
mod log_flusher;
mod periodic_review;
pub mod protocol;
mod recent_delay;
mod replica;
mod replica_state;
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
pub use leader_client::LeaderClient;
pub use replica::{AppendResult, LogOffsets, ReadableOffsets, Replica, ReplicaReader, Waiter};
pub use replica_state::{
    AppendOptions, ConsumerFetch, ConsumerFetchResult, CoordinatorRevision, IsolationLevel, OffsetQuery, ReplicaEvent,
    VerificationGuard,
};
pub use replicas::{FoundLog, ReplicaManager, ReplicaManagerOptions, ReplicaTasks, ReplicationMetrics};
pub use storage_report::{DamagedLog, QuarantinedFileReport, StorageReport};
pub use unassigned::reason_to_quarantine;
