//! One partition's log in Kafka's files, and the directories that hold many of them.
//!
//! A [`Log`] is plain data that its owner keeps behind a lock. It writes only to the page cache. Whatever may wait for
//! the device leaves it as a job ([`DiskRead`], [`TimeLookup`], [`SyncJob`], [`Removal`], [`Compaction`]) to be
//! run with that lock released. The exceptions are rare: opening a file, and cutting or restarting the log.
//! This crate knows nothing of leaders, followers or the controller.

mod aborts;
mod checkpoint;
pub mod checksummed;
mod cleaner_checkpoint;
mod compaction;
mod damage;
mod directory;
mod epochs;
mod files;
mod first_segment;
mod flush;
mod index;
mod last_shutdown;
mod log;
mod log_start_snapshot;
mod manifest;
mod producers;
mod quarantine;
mod read;
mod rebuild;
mod recovery;
mod replay;
mod retention;
mod scan;
mod segment;
mod store;
mod tail_cache;
mod transactions;
mod verify;
mod write_back;

pub use aborts::{AbortLookup, AbortedTxn};
pub use checkpoint::LogCheckpoint;
pub use cleaner_checkpoint::CleanedOffsets;
pub use compaction::{CompactionBounds, CompactionJob, RewrittenSegment};
pub use damage::DamagedRange;
pub use directory::{DataDirs, DirectoryError};
pub use files::{LogResources, ReadMode};
pub use flush::{CompletedFlush, FlushDepth, FlushJob};
pub use last_shutdown::{LastShutdown, ShutdownKind, last_broker_epoch};
pub use log::{Log, LogName};
pub use log_start_snapshot::{LogStartLookup, LogStartSnapshot};
pub use producers::{AppendInfo, ProducerState, SequenceCheck};
pub use quarantine::ReplicaCompleteness;
pub use read::{ChecksumLookup, DiskRead, FetchedRecords, LogRead, ReadRange, TimeLookup, TimestampAndOffset};
pub use recovery::{ExpectedLogState, RecoveryOutcome};
pub use retention::SegmentDeletion;
pub use store::{LogDirectoryMove, LogStore, RecoveredLogs, RecoveryLoss, StrayLog, StrayReason, parse_log_directory};

/// The bound on decompressing a stored batch. A topic's own limit may have been lowered since, and that is no damage.
const MAX_STORED_DECOMPRESSED_BYTES: usize = i32::MAX as usize;
