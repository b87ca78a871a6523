//! Rebuilds a log's derived state (leader epochs, producers, transactions and cleaner checkpoint) to match its batches.
//! This follows every truncation, and every recovery at startup.

use floodmark_host::{DiskError, DiskResult, IoContext};
use floodmark_wire::Offset;

use crate::checkpoint::MAX_FILE_BYTES;
use crate::cleaner_checkpoint::{self, CleanerCheckpoint};
use crate::producers::{ProducerStates, SNAPSHOT_EXTENSION};
use crate::replay::{ReplayItem, SegmentReplay};
use crate::segment::offset_file;
use crate::{CleanedOffsets, Log, epochs, first_segment};

/// Why the derived state could not be rebuilt.
pub(crate) enum RebuildFailure {
    Disk(DiskError),
    /// A transaction is open where a gap begins. The gap may have held its marker, and a later marker from the same
    /// producer would then be mistaken for its result.
    TransactionAcrossGap {
        gap_start: Offset,
        error: DiskError,
    },
}

impl From<DiskError> for RebuildFailure {
    fn from(error: DiskError) -> Self {
        Self::Disk(error)
    }
}

impl RebuildFailure {
    pub fn into_error(self) -> DiskError {
        match self {
            Self::Disk(error) | Self::TransactionAcrossGap { error, .. } => error,
        }
    }
}

impl Log {
    pub(crate) fn epoch_mismatch_error(&self) -> DiskError {
        DiskError::damaged(&self.directory.join(epochs::FILE_NAME), "it does not match the log")
    }

    /// Loads the newest usable producer snapshot, and replays the batches after it. The leader epochs before
    /// `epochs_known_until` are trusted, and the later ones are rebuilt.
    pub(crate) fn rebuild_derived_state(
        &mut self,
        epochs_known_until: Offset,
        now_ms: i64,
    ) -> Result<(), RebuildFailure> {
        let end_offset = self.end_offset();
        self.epochs.truncate(epochs_known_until);
        self.truncate_cleaner_checkpoint(end_offset)?;
        self.unflushed.producer_snapshots.retain(|&offset, _| offset <= end_offset);
        let snapshot_offset = self.load_producers(now_ms)?;
        self.transactions.truncate_from(snapshot_offset, &*self.resources.disk, &self.directory)?;
        // The markers of transactions that are open in so old a snapshot may have been deleted or compacted away.
        if snapshot_offset <= self.transactions_resolved_end() {
            self.producers.clear_open_transactions();
        }
        self.unflushed.batches_since_snapshot = 0;
        self.unflushed.bytes_since_snapshot = 0;
        let from = snapshot_offset.min(epochs_known_until);
        for segment in self.segments.iter().filter(|segment| segment.end_offset >= from) {
            if segment.base_offset > snapshot_offset {
                self.unflushed.on_roll(segment.base_offset, &self.producers);
            }
            let mut replay = SegmentReplay::new(segment, from);
            while let Some(replayed) = replay.next(&self.producers)? {
                let (header, marker) = match replayed {
                    ReplayItem::Batch(header, marker) => (header, marker),
                    ReplayItem::Gap(gap)
                        if gap.offsets.end > snapshot_offset
                            && self.producers.first_open_transaction_offset().is_some() =>
                    {
                        let error = segment.gap_error(gap);
                        return Err(RebuildFailure::TransactionAcrossGap { gap_start: gap.offsets.start, error });
                    }
                    ReplayItem::Gap(_) => continue,
                };
                if header.base_offset >= epochs_known_until {
                    if Some(header.leader_epoch) < self.epochs.last() {
                        return Err(self.epoch_mismatch_error().into());
                    }
                    self.epochs.track_batch(header.leader_epoch, header.base_offset);
                }
                if header.base_offset >= snapshot_offset {
                    self.transactions.track_batch(&mut self.producers, &header, marker, now_ms);
                    self.producers.evict_excess(self.config.max_producers);
                    self.unflushed.batches_since_snapshot += 1;
                    self.unflushed.bytes_since_snapshot += header.size;
                }
            }
        }
        self.remove_obsolete_aborts();
        self.unflushed.has_changes |= self.epochs.is_dirty;
        Ok(())
    }

    /// Loads the newest valid producer snapshot within the log, removes any newer ones, and returns its offset. Returns
    /// offset 0 if there is none.
    fn load_producers(&mut self, now_ms: i64) -> DiskResult<Offset> {
        self.producers = ProducerStates::default();
        self.discard_snapshots_after(self.end_offset())?;
        // A full disk can leave a snapshot from before the first segment. It is useless, because the batches between it
        // and that segment are gone.
        while let Some(&offset) = self.producer_snapshots.last().filter(|&&offset| offset >= self.first_offset()) {
            let path = offset_file(&self.directory, offset, SNAPSHOT_EXTENSION);
            let content = self.resources.disk.read(&path, MAX_FILE_BYTES)?.unwrap_or_default();
            match ProducerStates::decode(&content, now_ms) {
                Ok(producers) => {
                    self.producers = producers;
                    return Ok(offset);
                }
                Err(problem) => tracing::warn!("rebuilding {} from the log: {problem}", path.display()),
            }
            self.discard_snapshots_after(offset + -1)?;
        }
        Ok(Offset(0))
    }

    /// Durably removes the producer snapshots after `limit`. A crash must not bring them back, because by then the
    /// reason to distrust them may no longer be visible.
    pub(crate) fn discard_snapshots_after(&mut self, limit: Offset) -> DiskResult<()> {
        let count_before = self.producer_snapshots.len();
        while let Some(&newest) = self.producer_snapshots.last().filter(|&&newest| newest > limit) {
            self.resources.disk.remove_if_exists(&offset_file(&self.directory, newest, SNAPSHOT_EXTENSION))?;
            self.producer_snapshots.pop_last();
        }
        if self.producer_snapshots.len() < count_before {
            self.resources.disk.fsync_dir(&self.directory).during_fsync(&self.directory)?;
        }
        Ok(())
    }

    /// Lowers the cleaner checkpoint and the first-segment marker to `end_offset`. The files change at once, because
    /// after a crash their old offsets would delete the new records that are about to take those offsets.
    fn truncate_cleaner_checkpoint(&mut self, end_offset: Offset) -> DiskResult<()> {
        self.cleaner_checkpoint.truncate(end_offset);
        if let Some(marker) = self.first_segment_marker.filter(|&marker| marker > end_offset) {
            first_segment::remove(&*self.resources.disk, &self.directory, marker)?;
            self.first_segment_marker = None;
        }
        let CleanedOffsets { log_start_offset, compacted_end } = self.saved_cleaner_checkpoint.cleaned;
        if log_start_offset.max(compacted_end) <= end_offset {
            return Ok(());
        }
        if end_offset < compacted_end {
            self.discard_snapshots_after(self.first_offset())?;
        }
        // Removing the file works on a full disk, unlike rewriting it. The next flush saves the lowered checkpoint.
        let path = self.directory.join(cleaner_checkpoint::FILE_NAME);
        self.resources.disk.remove_if_exists(&path)?;
        self.resources.disk.fsync_parent(&path)?;
        self.saved_cleaner_checkpoint = CleanerCheckpoint::default();
        Ok(())
    }
}
