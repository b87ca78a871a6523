//! One partition's log in Kafka's files, and the directories that hold many of them.
//!
//! A [`Log`] is plain data that its owner keeps behind a lock. It writes only to the page cache. Whatever may wait for
//! the device leaves it as a job ([`DiskRead`], [`TimeLookup`], [`SyncJob`], [`Removal`], [`Compaction`]) to be
//! run with that lock released. The exceptions are rare: opening a file, and cutting or restarting the log.
//! This crate knows nothing of leaders, followers or the controller.

mod aborts;
mod checkpoint;
pub mod checksummed;
mod compaction;
mod damage;
mod directory;
mod epochs;
mod files;
mod first_segment;
mod index;
mod kept;
mod last_life;
mod log;
mod manifest;
mod marks;
mod origin;
mod producers;
mod read;
mod rebuild;
mod recovery;
mod replay;
mod retention;
mod scan;
mod segment;
mod store;
mod sync;
mod tail;
mod transactions;
mod verify;
mod write_back;

pub use aborts::{Abort, AbortLookup};
pub use checkpoint::Checkpoint;
pub use compaction::{Compaction, CompactionBounds, Rewritten};
pub use damage::DamagedRange;
pub use directory::{DataDirs, DirectoryError};
pub use files::{Access, Resources};
pub use kept::Completeness;
pub use last_life::{Ending, LastLife, last_broker_epoch};
pub use log::{Log, LogName};
pub use marks::Cleaned;
pub use origin::{Origin, OriginLookup};
pub use producers::{Producer, Sequence, Written};
pub use read::{ChecksumLookup, DiskRead, Fetched, Read, ReadRange, TimeLookup, TimedOffset};
pub use recovery::{Condition, Expected};
pub use retention::Removal;
pub use store::{LogStore, Recovered, Relocation, Shortfall, Stray, StrayReason, parse_log_directory};
pub use sync::{Depth, SyncJob, Synced};

/// The bound on decompressing a stored batch. A topic's own limit may have been lowered since, and that is no damage.
const ONCE_ACCEPTED: usize = i32::MAX as usize;
