//! One partition's log in Kafka's files, and the directories that hold many of them.
//!
//! A [`Log`] is plain data that its owner keeps behind a lock. It writes only to the page cache. Whatever may wait for
//! the device leaves it as a job ([`DiskRead`], [`TimeLookup`], [`SyncJob`], [`Removal`], [`Compaction`]) to be
//! run with that lock released. The exceptions are rare: opening a file, cutting or restarting the log, and
//! [`Log::origin`]. This crate knows nothing of leaders, followers or the controller.

mod aborts;
mod checkpoint;
mod compaction;
mod directory;
mod epochs;
mod files;
mod index;
mod last_life;
mod log;
mod marks;
mod producers;
mod read;
mod rebuild;
mod recovery;
mod retention;
mod segment;
mod store;
mod sync;
mod tail;
mod transactions;
mod verify;

pub use aborts::Abort;
pub use checkpoint::Checkpoint;
pub use compaction::{Compaction, CompactionBounds, Rewritten};
pub use directory::{DataDirs, DirectoryError};
pub use files::{Access, Resources};
pub use last_life::{Ending, LastLife};
pub use log::{Log, LogName};
pub use marks::Cleaned;
pub use producers::{Producer, Sequence, Written};
pub use read::{DiskRead, Fetched, Read, ReadRange, TimeLookup, TimedOffset};
pub use recovery::Condition;
pub use retention::{Origin, Removal};
pub use store::{LogStore, Recovered, Relocation, Shortfall};
pub use sync::{Depth, SyncJob, Synced};

/// The bound on decompressing a stored batch. A topic's own limit may have been lowered since, and that is no damage.
const ONCE_ACCEPTED: usize = i32::MAX as usize;
