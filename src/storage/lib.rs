//! Partition logs, stored in Kafka's file formats, and the data directories that hold them.
//!
//! A [`Log`] is plain data that its owner keeps behind a lock. Appending writes only to the page cache. Work that may
//! wait for the disk is handed out as a job ([`DiskRead`], [`TimeLookup`], [`FlushJob`], [`SegmentDeletion`],
//! [`CompactionJob`]), which the owner runs with that lock released. The exceptions are rare: opening a file, and
//! truncating the log ([`LogTruncator`]).
//!
//! Small appends are also copied to their directory's [`WriteAheadLog`], so that many logs can share one fsync.
//!
//! [`LogStore`] recovers a broker's logs at startup, and tracks which directory each is in. This crate knows nothing of
//! leaders, followers or the controller.
//!
//! Two conventions hold throughout. An offset that is called an "end" is exclusive, as the log end offset is. "Format
//! 1" is the first version of the data directory's layout, which must remain readable (see `docs/formats.md`).

mod aborts;
mod checkpoint;
pub mod checksummed;
mod cleaner_checkpoint;
mod compaction;
mod directory;
mod epochs;
mod files;
mod first_segment;
mod flush;
mod folder;
pub mod formatted;
mod index;
mod last_shutdown;
mod log;
mod log_start_snapshot;
mod manifest;
mod producer_limit;
mod producer_snapshots;
mod producers;
mod quarantine;
mod read;
mod rebuild;
mod recovery;
mod replay;
mod retention;
mod scan;
mod segment;
mod segments;
mod store;
mod tail_cache;
mod transactions;
mod truncation;
mod unflushed;
mod verify;
mod wal;
mod write_back;

pub use aborts::{AbortLookup, AbortedTxn};
pub use checkpoint::LogCheckpoint;
pub use cleaner_checkpoint::CleanedOffsets;
pub use compaction::{CompactionBounds, CompactionJob, RewrittenSegment, SwapPreparation};
pub use directory::{DataDirs, DirectoryError};
pub use files::{LogResources, ReadMode};
pub use flush::{CompletedFlush, FlushDepth, FlushJob};
pub use last_shutdown::{LastShutdown, ShutdownKind, last_broker_epoch};
pub use log::{Log, LogName};
pub use log_start_snapshot::{LogStartLookup, LogStartSnapshot};
pub use producers::{AppendInfo, ProducerState, SequenceCheck};
pub use quarantine::{ReplicaCompleteness, take_replaced_files};
pub use read::{
    ChecksumLookup, DiskRead, FetchedRecords, LogRead, LogReader, ReadRange, TimeLookup, TimestampAndOffset,
};
pub use recovery::{ExpectedLogState, RecoveryOutcome, recover_log};
pub use retention::{SegmentDeletion, expired_end};
pub use segments::DamagedRange;
pub use store::{LogDirectoryMove, LogStore, RecoveredLogs, RecoveryLoss, StrayLog, StrayReason, parse_log_directory};
pub use truncation::LogTruncator;
pub use wal::{SegmentPosition, WalContents, WalExit, WalWrite, WriteAheadLog, leave_wal};

/// The limit on the decompressed size of a batch that is already in a log. The topic's own limit does not apply,
/// because it may have been lowered after the batch was accepted, and that must not make the batch look damaged.
pub const MAX_STORED_DECOMPRESSED_BYTES: usize = i32::MAX as usize;
