//! Opening a log that is on disk, and holding its files against what is known to have been there.
//!
//! Past the offset that is known to have been synced, a bad batch is a torn write, and the log ends there. Before that
//! offset it is damage: the log gets a gap, and keeps all that follows. Either way no whole batch is removed.

mod batches;
mod segments;
mod small_files;

use floodmark_host::{DiskResult, IoContext, OpenMode};
use floodmark_wire::records::NO_TIMESTAMP;
use floodmark_wire::{LeaderEpoch, Offset};

use crate::checkpoint::LogSummary;
use crate::compaction::swap;
use crate::epochs::LeaderEpochCache;
use crate::manifest::Manifest;
use crate::rebuild::RebuildFailure;
use crate::segment::SEGMENT_EXTENSIONS;
use crate::{Log, LogCheckpoint, ReadMode};

/// What a data directory knows of a log from outside the log's own files.
#[derive(Clone, Copy, Debug, Default)]
pub struct ExpectedLogState {
    /// The batches before this are synced with their indexes and epochs, and are checked only when they are read.
    pub recovery_point: Offset,
    /// The records before this were synced and have not been cut since. It is not below the recovery point.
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

/// How recovery found a log. Gaps are told by [`Log::first_damage`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RecoveryOutcome {
    Intact,
    Truncated,
    /// Its batches and its file of epochs were at odds, so the epochs were made anew from batches that may be wrong.
    EpochsRebuilt,
}

/// One attempt at loading a log. Each that fails makes the next believe less.
struct RecoveryAttempt {
    expected: ExpectedLogState,
    /// The batches from here on are checked.
    check_from: Offset,
    /// A bad batch before this leaves a gap, and one from here on ends the log.
    gaps_before: Offset,
    ignores_saved_epochs: bool,
    now_ms: i64,
    /// Whether the saved epochs are proved right up to the checkpoint's recovery point.
    has_proven_epochs: bool,
    /// Whether this attempt or an earlier one has cut anything off.
    has_truncated: bool,
}

impl Log {
    /// Loads this log's directory.
    pub fn recover(&mut self, expected: impl Into<ExpectedLogState>, now_ms: i64) -> DiskResult<RecoveryOutcome> {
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
        while let Err(failure) = self.load(&mut attempt) {
            self.segments.clear();
            self.unflushed = Default::default();
            match failure {
                RebuildFailure::TransactionAcrossGap { gap_start, .. } if gap_start < attempt.gaps_before => {
                    attempt.gaps_before = gap_start;
                }
                // Rebuilding the producers or the epochs has come upon damage before the recovery point.
                RebuildFailure::Disk(error) if error.is_damage() && !attempt.ignores_saved_epochs => {
                    tracing::warn!("all of {} is checked: {error}", self.name);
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

    /// Makes the next reads of this log's files show what the device holds.
    pub(crate) fn drop_page_cache(&self) -> DiskResult<()> {
        for name in self.file_names()? {
            let path = self.directory.join(name);
            if path.extension().is_some_and(|extension| SEGMENT_EXTENSIONS.iter().any(|ours| extension == *ours)) {
                let file = self.resources.disk.open(&path, OpenMode::Existing).during("open", &path)?;
                file.drop_cache().during("read", &path)?;
            }
        }
        Ok(())
    }

    fn file_names(&self) -> DiskResult<Vec<String>> {
        self.resources.disk.list(&self.directory).during("list", &self.directory)
    }

    fn load(&mut self, attempt: &mut RecoveryAttempt) -> Result<(), RebuildFailure> {
        let mut names = self.file_names()?;
        if swap::recover(&self.resources, &self.directory, &names)? {
            names = self.file_names()?;
        }
        let manifest = Manifest::load(&*self.resources.disk, &self.directory)?;
        self.load_small_files(&names, manifest.as_ref(), attempt.expected.summary())?;
        let saved_epochs = self.load_epochs(&names, attempt)?;
        let has_saved_epochs = saved_epochs.is_some();
        self.epochs = saved_epochs.unwrap_or_else(LeaderEpochCache::default);

        self.load_segments(&names, manifest.as_ref(), attempt)?;

        let end_offset = self.end_offset();
        let recovery_point = attempt.check_from;
        self.unflushed.fully_flushed_end = recovery_point;
        self.unflushed.flushed_records_end = recovery_point;
        // What survived a crash of the process may be in the page cache alone, as may the name of an empty segment.
        let ends_with_empty_segment = self.segments.last().is_some_and(|active| active.base_offset == end_offset);
        if attempt.has_truncated || end_offset != recovery_point || ends_with_empty_segment {
            self.unflushed.on_truncate(end_offset);
            self.unflushed.is_new_directory = true;
        } else {
            self.unflushed.flushed_newest_ms = self.segments.last().map_or(NO_TIMESTAMP, |active| active.newest_ms());
        }

        // The epochs are saved before a segment is removed, which a checkpoint need not be.
        let proven_end = attempt.proven_epochs_end();
        let epochs_known_until =
            if has_saved_epochs { recovery_point.max(proven_end).max(self.first_offset()) } else { Offset(0) };
        self.rebuild_derived_state(epochs_known_until.min(end_offset), attempt.now_ms)?;
        self.check_last_epoch()?;
        self.unflushed.has_stale_manifest = self.manifest() != manifest.unwrap_or_default();
        Ok(())
    }

    /// The last line of the file of epochs decides elections and truncations, and the file may be an older copy.
    fn check_last_epoch(&self) -> DiskResult<()> {
        let before_last = self.epochs.last().map(|last| LeaderEpoch(last.0.saturating_sub(1)));
        let start = self.end_of_epoch(before_last).end_offset;
        for offset in [start.max(self.first_offset()), self.end_offset() + -1] {
            let holder =
                self.segments.iter().find(|segment| (segment.base_offset..segment.end_offset).contains(&offset));
            let Some(segment) = holder.filter(|segment| segment.readable_end(offset).1 > offset) else { continue };
            let found = segment.scan_from(offset, ReadMode::Blocking)?.next().transpose()?;
            if found.map(|(_, header)| header.leader_epoch) != self.epochs.last() {
                return Err(self.epoch_mismatch_error());
            }
        }
        Ok(())
    }
}

impl RecoveryAttempt {
    /// A batch before this whose epoch is not the saved one is damaged, though its checksum does not cover that field.
    fn proven_epochs_end(&self) -> Offset {
        let checkpoint = self.expected.checkpoint.filter(|_| self.has_proven_epochs);
        checkpoint.map_or(Offset(0), |checkpoint| checkpoint.recovery_point())
    }
}
