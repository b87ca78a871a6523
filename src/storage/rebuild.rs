//! Rebuilds a log's derived state (leader epochs, producers, transactions and cleaner checkpoint) to match its batches.
//! This follows every truncation, and every recovery at startup.

use floodmark_host::{DiskError, DiskResult};
use floodmark_wire::Offset;

use crate::cleaner_checkpoint::{self, CleanerCheckpoint};
use crate::replay::{ReplayItem, SegmentReplay};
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

/// Loads the newest usable producer snapshot, and replays the batches after it. The leader epochs before
/// `epochs_known_until` are trusted, and the later ones are rebuilt.
pub(crate) fn rebuild_derived_state(
    log: &mut Log,
    epochs_known_until: Offset,
    now_ms: i64,
) -> Result<(), RebuildFailure> {
    let end_offset = log.end_offset();
    log.epochs.truncate(epochs_known_until);
    truncate_cleaner_checkpoint(log, end_offset)?;
    let (snapshot_offset, producers) = log.snapshots.load_newest(&log.segments, &log.folder, now_ms)?;
    log.producers = producers;
    log.transactions.truncate_from(snapshot_offset, log.folder.disk(), &log.folder.path)?;
    // The markers of transactions that are open in so old a snapshot may have been deleted or compacted away.
    if snapshot_offset <= log.transactions_resolved_end() {
        log.producers.clear_open_transactions();
    }
    let from = snapshot_offset.min(epochs_known_until);
    for segment in log.segments.iter().filter(|segment| segment.end_offset >= from) {
        if segment.base_offset > snapshot_offset {
            log.snapshots.on_roll(segment.base_offset, &log.producers);
        }
        let mut replay = SegmentReplay::new(segment, from);
        while let Some(replayed) = replay.next(&log.producers)? {
            let (header, marker) = match replayed {
                ReplayItem::Batch(header, marker) => (header, marker),
                ReplayItem::Gap(gap)
                    if gap.offsets.end > snapshot_offset && log.producers.first_open_transaction_offset().is_some() =>
                {
                    let error = segment.gap_error(gap);
                    return Err(RebuildFailure::TransactionAcrossGap { gap_start: gap.offsets.start, error });
                }
                ReplayItem::Gap(_) => continue,
            };
            if header.base_offset >= epochs_known_until {
                if Some(header.leader_epoch) < log.epochs.last() {
                    return Err(epoch_mismatch_error(log).into());
                }
                log.epochs.track_batch(header.leader_epoch, header.base_offset);
            }
            if header.base_offset >= snapshot_offset {
                log.transactions.track_batch(&mut log.producers, &header, marker, now_ms);
                log.producers.evict_excess(log.config.max_producers);
                log.snapshots.count_batch(&header);
            }
        }
    }
    log.remove_obsolete_aborts();
    log.unflushed.has_changes |= log.epochs.is_dirty;
    Ok(())
}

pub(crate) fn epoch_mismatch_error(log: &Log) -> DiskError {
    DiskError::damaged(&log.folder.file(epochs::FILE_NAME), "it does not match the log")
}

/// Lowers the cleaner checkpoint and the first-segment marker to `end_offset`. The files change at once, because
/// after a crash their old offsets would delete the new records that are about to take those offsets.
fn truncate_cleaner_checkpoint(log: &mut Log, end_offset: Offset) -> DiskResult<()> {
    log.cleaner.current.truncate(end_offset);
    if let Some(marker) = log.segments.first_marker.filter(|&marker| marker > end_offset) {
        first_segment::remove(log.folder.disk(), &log.folder.path, marker)?;
        log.segments.first_marker = None;
    }
    let CleanedOffsets { log_start_offset, compacted_end } = log.cleaner.saved.cleaned;
    if log_start_offset.max(compacted_end) <= end_offset {
        return Ok(());
    }
    if end_offset < compacted_end {
        log.snapshots.discard_after(log.first_offset(), &log.folder)?;
    }
    // Removing the file works on a full disk, unlike rewriting it. The next flush saves the lowered checkpoint.
    let path = log.folder.file(cleaner_checkpoint::FILE_NAME);
    log.folder.disk().remove_if_exists(&path)?;
    log.folder.disk().fsync_parent(&path)?;
    log.cleaner.saved = CleanerCheckpoint::default();
    Ok(())
}
