//! What follows any cut of a log, at a start or while it runs: making its epochs, producers and marks match it again.

use std::io::ErrorKind;

use floodmark_host::{DiskError, DiskResult, IoContext};
use floodmark_wire::Offset;

use crate::checkpoint::MAX_FILE_BYTES;
use crate::marks::{self, Marks};
use crate::producers::{Producers, SNAPSHOT_EXTENSION};
use crate::segment::{Segment, offset_file};
use crate::{Access, Cleaned, Log, epochs};

impl Log {
    pub(crate) fn wrong_epochs(&self) -> DiskError {
        DiskError::damaged(&self.directory.join(epochs::FILE_NAME), "it does not match the log")
    }

    /// Takes the segment that holds `offset`, and all after it, out of the log. That one stays as a `.damaged` file, and
    /// with `keeps_later` so do the rest. The terms are those of [`Self::truncate`].
    pub fn set_aside_from(&mut self, offset: Offset, keeps_later: bool, now_ms: i64) -> DiskResult<()> {
        let first = self.segments.partition_point(|segment| segment.base_offset <= offset).saturating_sub(1);
        self.void_reads();
        self.take_out_from(first, keeps_later, now_ms)?;
        let end_offset = self.end_offset();
        self.unsynced.note_cut(end_offset);
        match self.restore_state(end_offset, now_ms) {
            Err(error) if error.is_damage() && first > 0 => self.set_aside_from(end_offset + -1, keeps_later, now_ms),
            restored => restored,
        }
    }

    pub(crate) fn take_out_from(&mut self, first: usize, keeps_later: bool, now_ms: i64) -> DiskResult<()> {
        let first_offset = self.first_offset();
        while let Some(newest) = self.segments[first..].last() {
            if keeps_later || self.segments.len() == first + 1 {
                self.set_aside(newest, now_ms)?;
            }
            newest.files().iter().try_for_each(|file| file.remove())?;
            self.segments.pop();
        }
        if self.segments.is_empty() {
            self.producers = Producers::default();
            self.roll(first_offset)
        } else {
            Ok(())
        }
    }

    pub(crate) fn set_aside(&self, segment: &Segment, now_ms: i64) -> DiskResult<()> {
        let (path, aside) =
            (segment.log.path(), offset_file(&self.directory, segment.base_offset, &format!("0.{now_ms}.damaged")));
        match self.resources.disk.rename(path, &aside) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            renamed => renamed.during("rename", path),
        }
    }

    /// Makes all that is derived from the batches match them again. The epochs are right up to `epochs_known_until`.
    pub(crate) fn restore_state(&mut self, epochs_known_until: Offset, now_ms: i64) -> DiskResult<()> {
        let end_offset = self.end_offset();
        self.epochs.truncate(epochs_known_until);
        self.cut_marks(end_offset)?;
        self.unsynced.snapshots.retain(|&offset, _| offset <= end_offset);
        let snapshot_offset = self.load_producers(now_ms)?;
        self.outcomes.forget_from(snapshot_offset);
        if snapshot_offset <= self.settled_end() {
            self.producers.forget_transactions();
        }
        self.unsynced.batches_since_snapshot = 0;
        let from = snapshot_offset.min(epochs_known_until);
        for segment in self.segments.iter().filter(|segment| segment.end_offset >= from) {
            if segment.base_offset > snapshot_offset {
                self.unsynced.note_producers(segment.base_offset, &self.producers);
            }
            if segment.end_offset == from {
                continue;
            }
            for found in segment.scan_from(from, Access::Blocking)? {
                let (position, header) = found?;
                if header.base_offset >= epochs_known_until {
                    if Some(header.leader_epoch) < self.epochs.last() {
                        return Err(self.wrong_epochs());
                    }
                    self.epochs.observe(header.leader_epoch, header.base_offset);
                }
                if header.base_offset >= snapshot_offset {
                    let marker =
                        if header.is_control() { segment.read_batch(position, &header)?.marker() } else { None };
                    self.outcomes.observe(&mut self.producers, &header, marker, now_ms);
                    self.unsynced.batches_since_snapshot += 1;
                }
            }
        }
        self.forget_settled_aborts();
        self.unsynced.content |= self.epochs.changed;
        Ok(())
    }

    /// Loads the newest valid snapshot that the log reaches, removes any newer, and returns its offset.
    fn load_producers(&mut self, now_ms: i64) -> DiskResult<Offset> {
        self.producers = Producers::default();
        self.discard_snapshots_after(self.end_offset())?;
        // A full disk can leave one from before the first segment, which knows nothing of the batches in between.
        while let Some(&offset) = self.snapshots.last().filter(|&&offset| offset >= self.first_offset()) {
            let path = offset_file(&self.directory, offset, SNAPSHOT_EXTENSION);
            match Producers::decode(&self.resources.disk.read(&path, MAX_FILE_BYTES)?.unwrap_or_default(), now_ms) {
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

    /// For good, since whatever is done next may hide the reason to distrust them.
    pub(crate) fn discard_snapshots_after(&mut self, limit: Offset) -> DiskResult<()> {
        let count = self.snapshots.len();
        while let Some(&newest) = self.snapshots.last().filter(|&&newest| newest > limit) {
            self.resources.disk.discard(&offset_file(&self.directory, newest, SNAPSHOT_EXTENSION))?;
            self.snapshots.pop_last();
        }
        match self.snapshots.len() < count {
            true => self.resources.disk.sync_dir(&self.directory).during("sync", &self.directory),
            false => Ok(()),
        }
    }

    /// At once on disk too, or they would delete the records that are about to take those offsets.
    fn cut_marks(&mut self, end_offset: Offset) -> DiskResult<()> {
        self.marks.cut(end_offset);
        let Cleaned { start, compacted_end } = self.saved_marks.cleaned;
        if start.max(compacted_end) <= end_offset {
            return Ok(());
        }
        if end_offset < compacted_end {
            self.discard_snapshots_after(self.first_offset())?;
        }
        let (disk, path) = (&self.resources.disk, self.directory.join(marks::FILE_NAME));
        // What stays of them is saved with the next sync. Removing takes no room.
        disk.discard(&path).and_then(|()| disk.sync_parent(&path))?;
        self.saved_marks = Marks::default();
        Ok(())
    }
}
