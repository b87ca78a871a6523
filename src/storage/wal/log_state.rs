//! One log's use of the write-ahead log: which of its records are copied there, when those count as flushed, and
//! voiding them.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use floodmark_bugs::Bug;
use floodmark_host::{DiskResult, PlantedBugs};
use floodmark_wire::records::Batch;
use floodmark_wire::{Offset, PartitionId};

use super::{CommitNumber, CommitStatus, SegmentPosition, WriteAheadLog};
use crate::LogName;
use crate::segment::Segment;

/// What one log has in its directory's WAL.
#[derive(Default)]
pub(crate) struct WalState {
    /// `None` for a log outside a [`LogStore`](crate::LogStore), which always flushes its own segments.
    wal: Option<Arc<WriteAheadLog>>,
    /// A log that has more than this waiting for one fsync flushes its own segment. Writing that much twice would cost
    /// more than the fsync that it saves.
    max_uncommitted_bytes: usize,
    /// The newest unbroken range of offsets that has been copied to the WAL.
    copied: Range<Offset>,
    /// The end of the part of `copied` whose commits are flushed.
    committed_end: Offset,
    /// The rest of `copied`, oldest first.
    uncommitted: VecDeque<UncommittedWrite>,
    /// The oldest commit with a write whose segment has not been flushed.
    pin: Option<CommitNumber>,
    /// The first commit since the last flush of the segments began. It becomes the pin when that flush ends.
    next_pin: Option<CommitNumber>,
    last_commit: CommitNumber,
    /// Whether the log is so busy that it skips the WAL.
    is_bypassing: bool,
    bytes_since_flush_began: usize,
}

/// A log's writes in one commit.
#[derive(Clone, Copy)]
struct UncommittedWrite {
    commit: CommitNumber,
    end_offset: Offset,
    bytes: usize,
}

/// A job that voids the writes to a log's oldest segments, which must be done before those are removed or replaced.
#[must_use]
pub(crate) struct SegmentVoid {
    /// `None` if the WAL holds no such write.
    wal: Option<Arc<WriteAheadLog>>,
    id: PartitionId,
    before_segment: Offset,
}

impl SegmentVoid {
    /// Blocks on the disk.
    pub fn run(&self) -> DiskResult<()> {
        let Some(wal) = &self.wal else { return Ok(()) };
        wal.queue_void(self.id, self.before_segment);
        wal.commit()
    }
}

impl WalState {
    pub fn new(wal: &Arc<WriteAheadLog>, max_uncommitted_bytes: usize) -> Self {
        Self { wal: Some(wal.clone()), max_uncommitted_bytes, ..Self::default() }
    }

    /// Copies an append to the WAL, if that `is_allowed` and worthwhile. Returns its commit if it did.
    pub fn on_append(
        &mut self,
        name: &LogName,
        at: SegmentPosition,
        batches: &[Batch],
        is_allowed: bool,
    ) -> Option<CommitNumber> {
        let bytes = batches.iter().map(|batch| batch.header().size).sum::<usize>();
        let offsets = batches.first()?.header().base_offset..batches.last()?.header().end_offset();
        self.bytes_since_flush_began += bytes;
        let uncommitted_bytes = self.uncommitted.iter().map(|write| write.bytes).sum::<usize>();
        self.is_bypassing |= uncommitted_bytes + bytes > self.max_uncommitted_bytes;
        if !is_allowed || self.is_bypassing {
            return None;
        }
        let commit = self.wal.as_ref()?.queue_write(name, at, batches, self.pin.is_some())?;
        self.pin.get_or_insert(commit);
        self.next_pin.get_or_insert(commit);
        self.last_commit = commit;
        if self.copied.end != offsets.start {
            self.restart_at(offsets.start);
        }
        self.copied.end = offsets.end;
        let earlier_bytes = self.uncommitted.pop_back_if(|last| last.commit == commit).map_or(0, |last| last.bytes);
        self.uncommitted.push_back(UncommittedWrite { commit, end_offset: offsets.end, bytes: earlier_bytes + bytes });
        Some(commit)
    }

    /// Stops counting on anything that was copied before `offset`.
    fn restart_at(&mut self, offset: Offset) {
        self.copied = offset..offset;
        self.committed_end = offset;
        self.uncommitted.clear();
    }

    pub fn on_flush_begun(&mut self) {
        self.next_pin = None;
        self.is_bypassing &= std::mem::take(&mut self.bytes_since_flush_began) > self.max_uncommitted_bytes / 2;
    }

    pub fn on_flush_finished(&mut self, id: PartitionId) {
        if let Some(wal) = &self.wal
            && self.pin != self.next_pin
        {
            self.pin = self.next_pin;
            wal.set_pin(id, self.pin);
        }
    }

    /// Extends `flushed_end` over the committed copies, provided that they leave no hole.
    pub fn extend_flushed_end(&self, flushed_end: Offset) -> Offset {
        if self.copied.start <= flushed_end { flushed_end.max(self.committed_end) } else { flushed_end }
    }

    /// Whether any record waits for [`WriteAheadLog::commit`].
    pub fn awaits_commit(&self) -> bool {
        !self.uncommitted.is_empty()
    }

    /// Whether the WAL has or will have every record in `offsets`.
    pub fn covers(&self, offsets: Range<Offset>) -> bool {
        self.copied.start <= offsets.start && offsets.end <= self.copied.end
    }

    pub fn is_pinning(&self) -> bool {
        self.pin.is_some()
    }

    /// The WAL, if it may still hold one of the log's writes.
    pub fn wal_with_writes(&self) -> Option<Arc<WriteAheadLog>> {
        self.wal.clone().filter(|wal| wal.may_hold(self.last_commit))
    }

    /// Takes note of the commits that have ended. After one that failed, no copy counts any more.
    ///
    /// Recovery could not put records back into a segment that somebody has removed or replaced, so no copy counts
    /// either unless the log `has_its_files`.
    pub fn collect_commits(&mut self, log_end: Offset, has_its_files: bool, planted_bugs: PlantedBugs) {
        let skips_wait = planted_bugs.has(Bug::AcknowledgesBeforeWalFlush);
        while let Some(wal) = &self.wal
            && let Some(&UncommittedWrite { commit, end_offset, .. }) = self.uncommitted.front()
        {
            match wal.status(commit) {
                CommitStatus::Pending if !skips_wait => break,
                CommitStatus::Pending | CommitStatus::Flushed if has_its_files => {
                    self.committed_end = end_offset;
                    self.uncommitted.pop_front();
                }
                _ => self.restart_at(log_end),
            }
        }
    }

    /// Plans the job that voids the writes to `segments`, which must be the log's oldest and must be flushed.
    pub fn plan_void(&self, id: PartitionId, segments: &[Segment]) -> SegmentVoid {
        let last_commit = segments.iter().map(|segment| segment.last_wal_commit).max().unwrap_or_default();
        SegmentVoid {
            wal: self.wal.clone().filter(|wal| wal.may_hold(last_commit)),
            id,
            before_segment: segments.last().map_or(Offset(0), |last| last.base_offset + 1),
        }
    }

    /// Forgets all of the log's writes. With `must_void`, the next commit voids any that the WAL still holds.
    pub fn discard(&mut self, id: PartitionId, must_void: bool) {
        let Some(wal) = self.wal.take() else { return };
        if must_void && wal.may_hold(self.last_commit) {
            wal.queue_void(id, Offset(i64::MAX));
        }
        if self.pin.is_some() {
            wal.set_pin(id, None);
        }
        *self = Self::new(&wal, self.max_uncommitted_bytes);
    }
}
