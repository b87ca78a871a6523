//! Makes a log independent of the write-ahead log, by flushing its segments and voiding its writes. A log must do that
//! before it changes its files in any way but appending.

use std::sync::Arc;

use floodmark_bugs::Bug;
use floodmark_host::DiskResult;
use floodmark_wire::Offset;

use super::WriteAheadLog;
use crate::{FlushDepth, FlushJob, Log};

/// A job that does the work of [`leave_wal`] without the log's lock, for a log whose segments are flushed.
#[must_use]
pub struct WalExit(Arc<WriteAheadLog>);

impl WalExit {
    /// Queues the void. Returns `None` if there is nothing to void, or the segments are not flushed.
    pub fn plan(log: &Log) -> Option<Self> {
        let wal = log.wal.wal_with_writes().filter(|_| !log.pins_wal())?;
        Some(Self::queue_void(log, wal))
    }

    fn queue_void(log: &Log, wal: Arc<WriteAheadLog>) -> Self {
        if !log.folder.resources.planted_bugs.has(Bug::ReplaysOverTruncation) {
            wal.queue_void(log.name.id, Offset(i64::MAX));
        }
        Self(wal)
    }

    /// Blocks on the disk.
    pub fn run(&self) -> DiskResult<()> {
        self.0.commit()
    }

    /// Call this once [`Self::run`] has succeeded. No flush may have run since [`Self::plan`].
    pub fn finish(self, log: &mut Log) {
        let has_later_writes = log.pins_wal();
        if !has_later_writes {
            log.wal.discard(log.name.id, false);
        }
    }
}

/// Flushes the log's segments, and voids its writes. Blocks on the disk, and must not overlap a [`FlushJob`].
pub fn leave_wal(log: &mut Log) -> DiskResult<()> {
    if let Some(wal) = log.wal.wal_with_writes() {
        if log.pins_wal() {
            flush_segments(log)?;
        }
        WalExit::queue_void(log, wal).run()?;
    }
    log.wal.discard(log.name.id, false);
    Ok(())
}

fn flush_segments(log: &mut Log) -> DiskResult<()> {
    let Some(job) = FlushJob::plan(log, FlushDepth::Records, Offset(0), 0)? else { return Ok(()) };
    match job.run() {
        Ok(completed) => completed.apply(log),
        Err(error) => {
            FlushJob::abandon(log);
            // The job has flushed the other segments. A log with a missing file must be able to leave, since its repair
            // begins with that.
            if !error.is_missing_or_replaced() {
                return Err(error);
            }
        }
    }
    Ok(())
}
