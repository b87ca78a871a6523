//! Log recovery: loads a log from disk, and checks its files against what is known to have been there.
//!
//! Past the offset that is known to have been flushed, a bad batch is a torn write, and the log ends there. Before that
//! offset it is damage: the log gets a gap, and keeps all that follows. Either way no valid batch is destroyed, since
//! any that are truncated go into quarantine.

mod batches;
mod segments;
mod small_files;

use floodmark_host::{DiskResult, IoContext, OpenMode};
use floodmark_wire::records::NO_TIMESTAMP;
use floodmark_wire::{LeaderEpoch, Offset};

use segments::SegmentLoader;
use small_files::SmallFileLoader;

use crate::checkpoint::LogSummary;
use crate::compaction::swap;
use crate::epochs::LeaderEpochCache;
use crate::manifest::Manifest;
use crate::rebuild::{RebuildFailure, epoch_mismatch_error, rebuild_derived_state};
use crate::segment::SEGMENT_EXTENSIONS;
use crate::{Log, LogCheckpoint, ReadMode};

/// What a data directory knows about a log, from files outside the log's own folder.
#[derive(Clone, Copy, Debug, Default)]
pub struct ExpectedLogState {
    /// The batches before this were flushed with their indexes and epochs, and are checked only when they are read.
    pub recovery_point: Offset,
    /// The records before this were flushed and have not been truncated since. It is not below the recovery point.
    pub flushed_end: Offset,
    pub checkpoint: Option<LogCheckpoint>,
}

impl From<Offset> for ExpectedLogState {
    fn from(recovery_point: Offset) -> Self {
        Self { recovery_point, flushed_end: recovery_point, checkpoint: None }
    }
}

impl ExpectedLogState {
    fn summary(&self) -> Option<LogSummary> {
        self.checkpoint?.summary
    }
}

/// What recovery had to do to a log. Gaps do not show here, but in [`Log::first_damage`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RecoveryOutcome {
    Intact,
    Truncated,
    /// The batches contradicted `leader-epoch-checkpoint`, so the epochs were rebuilt from the batches. They may be
    /// wrong, because a batch's checksum does not cover its epoch.
    EpochsRebuilt,
}

/// The settings for one attempt at loading a log. After each failed attempt, the next one trusts less of what is on
/// disk.
struct RecoveryAttempt {
    expected: ExpectedLogState,
    /// The batches from here on are checked.
    check_from: Offset,
    /// A bad batch before this leaves a gap, and one from here on ends the log.
    gaps_before: Offset,
    ignores_saved_epochs: bool,
    now_ms: i64,
    /// Whether the saved epochs have a valid checksum and agree with the checkpoint, which proves them up to its
    /// recovery point.
    has_proven_epochs: bool,
    /// Whether this attempt or an earlier one has truncated the log.
    has_truncated: bool,
}

/// Loads `log` from its folder, and repairs what it can. Blocks on the disk.
pub fn recover_log(log: &mut Log, expected: impl Into<ExpectedLogState>, now_ms: i64) -> DiskResult<RecoveryOutcome> {
    let expected = expected.into();
    let mut attempt = RecoveryAttempt {
        expected,
        check_from: expected.recovery_point,
        gaps_before: expected.flushed_end,
        ignores_saved_epochs: false,
        now_ms,
        has_proven_epochs: false,
        has_truncated: false,
    };
    while let Err(failure) = attempt.run(log) {
        log.segments.clear();
        log.unflushed = Default::default();
        match failure {
            // The gap may have held a transaction marker, so the next attempt ends the log there.
            RebuildFailure::TransactionAcrossGap { gap_start, .. } if gap_start < attempt.gaps_before => {
                attempt.gaps_before = gap_start;
            }
            // Rebuilding the producers or the epochs has found damage before the recovery point. The next attempt
            // checks the whole log. It ignores the saved epochs unless they are proven and this is the first such
            // failure.
            RebuildFailure::Disk(error) if error.is_damage() && !attempt.ignores_saved_epochs => {
                tracing::warn!("checking every batch of {}, because recovery found damage: {error}", log.name);
                attempt.ignores_saved_epochs = !attempt.has_proven_epochs || attempt.check_from == Offset(0);
                attempt.check_from = Offset(0);
            }
            failure => return Err(failure.into_error()),
        }
    }
    Ok(if attempt.ignores_saved_epochs {
        RecoveryOutcome::EpochsRebuilt
    } else if attempt.has_truncated {
        RecoveryOutcome::Truncated
    } else {
        RecoveryOutcome::Intact
    })
}

impl RecoveryAttempt {
    /// Loads the log.
    fn run(&mut self, log: &mut Log) -> Result<(), RebuildFailure> {
        let mut names = log.folder.file_names()?;
        if swap::recover(&log.folder.resources, &log.folder.path, &names)? {
            names = log.folder.file_names()?;
        }
        let manifest = Manifest::load(log.folder.disk(), &log.folder.path)?;
        let mut small_files = SmallFileLoader { log, names: &names };
        small_files.load_small_files(manifest.as_ref(), self.expected.summary())?;
        let saved_epochs = small_files.load_epochs(self)?;
        let has_saved_epochs = saved_epochs.is_some();
        log.epochs = saved_epochs.unwrap_or_else(LeaderEpochCache::default);

        SegmentLoader { log, attempt: self }.load_segments(&names, manifest.as_ref())?;

        let end_offset = log.end_offset();
        let recovery_point = self.check_from;
        log.unflushed.fully_flushed_end = recovery_point;
        log.unflushed.flushed_segments_end = recovery_point;
        log.unflushed.flushed_records_end = recovery_point;
        // Whatever survived a crash of the process may be only in the page cache, as may the name of an empty segment.
        // So it all counts as unflushed.
        let ends_with_empty_segment = log.segments.last().is_some_and(|active| active.base_offset == end_offset);
        if self.has_truncated || end_offset != recovery_point || ends_with_empty_segment {
            log.unflushed.on_truncate(end_offset);
            log.unflushed.is_new_directory = true;
        } else {
            log.unflushed.flushed_newest_ms = log.segments.last().map_or(NO_TIMESTAMP, |active| active.newest_ms());
        }

        // The saved epochs are also valid up to the first segment, even if the recovery point is lower: they are
        // flushed before a segment is deleted, whereas the checkpoint need not be.
        let proven_end = self.proven_epochs_end();
        let epochs_known_until =
            if has_saved_epochs { recovery_point.max(proven_end).max(log.first_offset()) } else { Offset(0) };
        rebuild_derived_state(log, epochs_known_until.min(end_offset), self.now_ms)?;
        check_last_epoch(log)?;
        log.unflushed.has_stale_manifest = Manifest::describe(log) != manifest.unwrap_or_default();
        Ok(())
    }

    /// The offset up to which the saved epochs are proven. A batch before it with a different epoch is damaged, even
    /// though its checksum, which does not cover that field, is valid.
    fn proven_epochs_end(&self) -> Offset {
        let checkpoint = self.expected.checkpoint.filter(|_| self.has_proven_epochs);
        checkpoint.map_or(Offset(0), |checkpoint| checkpoint.recovery_point())
    }
}

/// Drops the segments' files from the page cache, so that the next reads show what the disk holds.
pub(crate) fn drop_page_cache(log: &Log) -> DiskResult<()> {
    for name in log.folder.file_names()? {
        let path = log.folder.file(&name);
        if path.extension().is_some_and(|extension| SEGMENT_EXTENSIONS.iter().any(|known| extension == *known)) {
            let file = log.folder.disk().open(&path, OpenMode::Existing).during("open", &path)?;
            file.drop_cache().during("read", &path)?;
        }
    }
    Ok(())
}

/// Checks the last leader epoch against its first batch and the log's last batch. That epoch decides elections and
/// truncations, and `leader-epoch-checkpoint` could be an older copy.
fn check_last_epoch(log: &Log) -> DiskResult<()> {
    let before_last = log.epochs.last().map(|last| LeaderEpoch(last.0.saturating_sub(1)));
    let start = log.end_of_epoch(before_last).end_offset;
    for offset in [start.max(log.first_offset()), log.end_offset() + -1] {
        let containing = log.segments.containing(offset);
        let Some(segment) = containing.filter(|segment| segment.readable_end(offset).1 > offset) else { continue };
        let found = segment.scan_from(offset, ReadMode::Blocking)?.next().transpose()?;
        if found.map(|(_, header)| header.leader_epoch) != log.epochs.last() {
            return Err(epoch_mismatch_error(log));
        }
    }
    Ok(())
}
