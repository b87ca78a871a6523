//! Removing records from the end of a log, either for good or into quarantine.

use floodmark_host::DiskResult;
use floodmark_wire::Offset;

use crate::producers::ProducerStates;
use crate::quarantine::QuarantinedEnd;
use crate::rebuild::{RebuildFailure, rebuild_derived_state};
use crate::segment::Segment;
use crate::wal::leave_wal;
use crate::{Log, LogStartSnapshot, ReadMode, epochs, first_segment};

/// Shortens a log. Every method waits for the disk, and none may overlap a [`FlushJob`](crate::FlushJob).
pub struct LogTruncator<'a> {
    pub(crate) log: &'a mut Log,
    pub(crate) now_ms: i64,
}

/// What the log will hold in place of the records that are quarantined.
#[derive(Clone, Copy)]
enum Replacement {
    SameRecords,
    PossiblyOtherRecords,
}

impl LogTruncator<'_> {
    /// Removes every batch that has a record at or after `offset`.
    pub fn truncate(mut self, offset: Offset) -> DiskResult<()> {
        if offset >= self.log.end_offset() {
            return Ok(());
        }
        // Compaction may have removed older records in favour of those that are about to be truncated. What remained
        // would then be incomplete, so the whole log is emptied.
        if offset < self.log.transactions_resolved_end() {
            return self.truncate_fully_and_start_at(&LogStartSnapshot::default());
        }
        self.begin()?;
        let segments = &mut self.log.segments;
        // Remove the newest segment first, so that a crash halfway leaves a prefix of the log.
        while segments.len() > 1
            && let Some(newest) = segments.pop_if(|newest| newest.base_offset >= offset)
        {
            newest.remove_files()?;
        }
        if let Some(active) = segments.last_mut() {
            active.truncate(offset, &self.log.config, self.now_ms)?;
        }
        self.finish()
    }

    /// Like [`Self::truncate`], but quarantines the removed records, because different records may take their offsets.
    pub fn truncate_and_quarantine(mut self, offset: Offset) -> DiskResult<()> {
        leave_wal(self.log)?;
        let index = self.log.segments.partition_point(|segment| segment.end_offset <= offset);
        if let Some(segment) = self.log.segments.get(index).cloned() {
            self.quarantine_tail(&segment, offset.max(segment.base_offset))?;
            self.log.invalidate_reads();
            self.quarantine_segments_from(index + 1, Replacement::PossiblyOtherRecords)?;
        }
        self.truncate(offset)
    }

    /// Empties the log, and restarts it from the given snapshot.
    pub fn truncate_fully_and_start_at(mut self, snapshot: &LogStartSnapshot) -> DiskResult<()> {
        self.begin()?;
        while let Some(newest) = self.log.segments.pop() {
            newest.remove_files()?;
        }
        self.finish()?;
        let log = self.log;
        let end = snapshot.end;
        log.producers = snapshot.producers(self.now_ms);
        // Recovery trusts what the marker, the epochs and the snapshot say about the offsets before the first segment.
        // So they are written before that segment is created.
        log.create_folder()?;
        let disk = log.folder.disk();
        if end.end_offset > Offset(0) {
            first_segment::set(disk, &log.folder.path, log.segments.first_marker, end.end_offset)?;
            log.segments.first_marker = Some(end.end_offset);
        }
        let epochs_file = log.folder.file(epochs::FILE_NAME);
        disk.remove_if_exists(&epochs_file)?;
        log.folder.fsync()?;
        if let Some(epoch) = end.epoch {
            log.epochs.track_batch(epoch, end.end_offset + -1);
            disk.replace(&epochs_file, &log.epochs.render())?;
            log.snapshots.save_now(end.end_offset, &log.producers, &log.folder)?;
        }
        log.roll(end.end_offset)
    }

    /// Takes the segment that holds `offset`, and all later ones, out of the log. Their files stay in quarantine until
    /// the log has their records again.
    pub fn quarantine_from(self, offset: Offset) -> DiskResult<()> {
        let first = self.log.segments.index_at(offset);
        self.quarantine_and_rebuild(first, Replacement::SameRecords)
    }

    /// Quarantines every segment of a log that may come from a different history than its leader's.
    pub fn quarantine_all(self) -> DiskResult<()> {
        self.quarantine_and_rebuild(0, Replacement::PossiblyOtherRecords)
    }

    fn quarantine_and_rebuild(mut self, mut first: usize, replacement: Replacement) -> DiskResult<()> {
        self.begin()?;
        loop {
            let first_offset = self.log.first_offset();
            self.quarantine_segments_from(first, replacement)?;
            if self.log.segments.is_empty() {
                self.log.producers = ProducerStates::default();
                self.log.roll(first_offset)?;
            }
            match self.finish() {
                // Rebuilding the producer state has found more damage further back, so quarantine one more segment.
                Err(error) if error.is_damage() && first > 0 => first -= 1,
                result => return result,
            }
        }
    }

    /// Quarantines the segments from index `first` on. The newest goes first, so that a crash halfway leaves a prefix
    /// of the log.
    fn quarantine_segments_from(&mut self, first: usize, replacement: Replacement) -> DiskResult<()> {
        let log = &mut *self.log;
        while let Some(newest) = log.segments[first..].last() {
            let end = match replacement {
                Replacement::SameRecords => QuarantinedEnd::at(log, newest.end_offset),
                Replacement::PossiblyOtherRecords => QuarantinedEnd::unknown(log),
            };
            log.quarantine.add_segment(&log.folder, newest, end)?;
            log.segments.pop();
        }
        Ok(())
    }

    /// Copies the batches of `segment` from `first_offset` on into quarantine.
    fn quarantine_tail(&mut self, segment: &Segment, first_offset: Offset) -> DiskResult<()> {
        let first_batch =
            segment.scan_from(first_offset, ReadMode::Blocking).and_then(|mut scan| scan.next().transpose());
        let position = match first_batch {
            Err(error) if error.is_damage() => 0,
            found => found?.map_or(segment.size, |(position, _)| position),
        };
        if position >= segment.size {
            return Ok(());
        }
        let end = QuarantinedEnd::unknown(self.log);
        self.log.quarantine.add_tail(&self.log.folder, &segment.log_file, position..segment.size, first_offset, end)
    }

    /// What must be done before any file is shortened.
    fn begin(&mut self) -> DiskResult<()> {
        leave_wal(self.log)?;
        self.log.invalidate_reads();
        Ok(())
    }

    /// Makes the rest of the log's state match its shortened segments.
    fn finish(&mut self) -> DiskResult<()> {
        let end_offset = self.log.end_offset();
        self.log.unflushed.on_truncate(end_offset);
        rebuild_derived_state(self.log, end_offset, self.now_ms).map_err(RebuildFailure::into_error)
    }
}
