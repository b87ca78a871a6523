//! Quarantine for records that are taken out of a log but may be the only good copy.
//!
//! They are moved to `.kept` files in the log's directory. A file is deleted only once the log is known to hold
//! everything that the file could add.

use std::io::{ErrorKind, IoSlice};
use std::ops::Range;
use std::path::PathBuf;

use floodmark_host::{DiskResult, IoContext, OpenMode};
use floodmark_wire::{LeaderEpoch, Offset};

use crate::files::LazyFile;
use crate::segment::{Segment, offset_file};
use crate::{Log, ReadMode};

const SUFFIX: &str = ".kept";
/// The suffix of files that format 1 quarantined. Their names do not say enough to tell when they can be deleted.
const FORMAT_1_SUFFIX: &str = ".damaged";
const COPY_CHUNK_BYTES: u64 = 1 << 20;

/// A file named `<base offset>.<serial>.<epoch>.<end offset>.kept`, where -1 stands for what is not known.
#[derive(Clone, Debug)]
pub(crate) struct QuarantinedFile {
    name: String,
    /// The leader epoch and the end offset from the file's name, or `None` if the name has neither. If the end offset
    /// is unknown, the epoch is that of the log's last batch when the file was quarantined.
    end: Option<(Option<LeaderEpoch>, Option<Offset>)>,
}

/// What the log will hold in place of the records that are quarantined.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Replacement {
    /// The same records, fetched again. The file can be deleted once the log has its offsets in the same leader epoch.
    SameRecords,
    /// Possibly different records. Having the same offsets and epoch would then prove nothing, so the file's name gets
    /// no end offset.
    OtherRecords,
}

/// What a replica knows about its partition, which decides whether its quarantined files can be deleted.
#[derive(Clone, Copy, Debug)]
pub struct ReplicaCompleteness {
    pub high_watermark: Offset,
    /// Whether the replica was in the ISR when the last flush began, so that every record committed by then is on its
    /// disk.
    pub has_all_committed: bool,
    /// The last epoch whose leader may have lacked committed records.
    pub lossy_epoch: Option<LeaderEpoch>,
}

impl QuarantinedFile {
    /// Returns `None` unless `name` is that of a quarantined file.
    pub fn parse(name: &str) -> Option<Self> {
        let end = || {
            let [_base, _serial, epoch, offset] =
                Vec::from_iter(name.strip_suffix(SUFFIX)?.split('.')).try_into().ok()?;
            Some((LeaderEpoch::from_wire(str::parse(epoch).ok()?), Offset::from_wire(str::parse(offset).ok()?)))
        };
        (name.ends_with(SUFFIX) || name.ends_with(FORMAT_1_SUFFIX)).then(|| Self { name: name.to_owned(), end: end() })
    }
}

impl Log {
    pub fn quarantined_files(&self) -> impl Iterator<Item = PathBuf> {
        self.quarantined.iter().map(|file| self.directory.join(&file.name))
    }

    /// Forgets the quarantined files that are no longer needed, and returns their paths for the caller to delete.
    pub fn take_replaced_files(&mut self, replica: ReplicaCompleteness) -> Vec<PathBuf> {
        if self.quarantined.is_empty() {
            return Vec::new();
        }
        let (replaced, still_needed): (Vec<_>, _) =
            std::mem::take(&mut self.quarantined).into_iter().partition(|file| self.has_replaced(file, replica));
        self.quarantined = still_needed;
        replaced.iter().map(|file| self.directory.join(&file.name)).collect()
    }

    /// Whether the log holds everything that `file` could add. It never does while the log itself is damaged.
    fn has_replaced(&self, file: &QuarantinedFile, replica: ReplicaCompleteness) -> bool {
        let Some((epoch, end_offset)) = file.end.filter(|_| self.first_damage().is_none()) else { return false };
        // Two logs that have the same leader epoch at one offset are identical up to that offset.
        let has_same_records = end_offset.is_some_and(|end| {
            let is_copied =
                end <= replica.high_watermark.min(self.flushed_records_end()) && self.epoch_at(end + -1) == epoch;
            is_copied || end <= self.flushed_cleaned_offsets().log_start_offset
        });
        // A replica with all committed records needs nothing from the file. But if a later election may have lost
        // committed records, the file may be all that is left of them.
        let has_all_committed_records = replica.has_all_committed && replica.lossy_epoch <= epoch;
        has_same_records || has_all_committed_records
    }

    /// Quarantines a segment's log file, unless it is empty, and removes its indexes. Pass `end_offset` only if the
    /// same records will be fetched again.
    pub(crate) fn quarantine_segment(&mut self, segment: &Segment, end_offset: Option<Offset>) -> DiskResult<()> {
        let has_content = match segment.log_file.size() {
            Err(error) if error.kind() == ErrorKind::NotFound => false,
            size => size? > 0,
        };
        if has_content {
            let quarantined = self.name_quarantined_file(segment.base_offset, end_offset);
            let path = segment.log_file.path();
            match self.resources.disk.rename(path, &self.directory.join(&quarantined.name)).during("rename", path) {
                Ok(()) => self.quarantined.push(quarantined),
                // Somebody has removed the file while it was open.
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) => return Err(error),
            }
        }
        segment.remove_files()
    }

    /// Quarantines the segments from index `first` on. The newest goes first, so that a crash halfway leaves a prefix
    /// of the log.
    pub(crate) fn quarantine_segments_from(&mut self, first: usize, replacement: Replacement) -> DiskResult<()> {
        while let Some(newest) = self.segments[first..].last().cloned() {
            let end_offset = (replacement == Replacement::SameRecords).then_some(newest.end_offset);
            self.quarantine_segment(&newest, end_offset)?;
            self.segments.pop();
        }
        Ok(())
    }

    /// Like [`Self::truncate`], but quarantines the removed records, because different records may take their offsets.
    pub fn truncate_and_quarantine(&mut self, offset: Offset, now_ms: i64) -> DiskResult<()> {
        self.leave_wal()?;
        let index = self.segments.partition_point(|segment| segment.end_offset <= offset);
        if let Some(segment) = self.segments.get(index).cloned() {
            let first_offset = offset.max(segment.base_offset);
            let first_batch =
                segment.scan_from(first_offset, ReadMode::Blocking).and_then(|mut scan| scan.next().transpose());
            let position = match first_batch {
                Err(error) if error.is_damage() => 0,
                found => found?.map_or(segment.size, |(position, _)| position),
            };
            if position < segment.size {
                self.quarantine_tail(&segment.log_file, position..segment.size, first_offset)?;
            }
            self.invalidate_reads();
            self.quarantine_segments_from(index + 1, Replacement::OtherRecords)?;
        }
        self.truncate(offset, now_ms)
    }

    /// Copies `positions` of a segment's file into quarantine, durably, before the caller truncates them.
    pub(crate) fn quarantine_tail(
        &mut self,
        file: &LazyFile,
        positions: Range<u64>,
        first_offset: Offset,
    ) -> DiskResult<()> {
        let quarantined = self.name_quarantined_file(first_offset, None);
        let copy = LazyFile::new(&self.resources, self.directory.join(&quarantined.name));
        copy.open(OpenMode::Replace)?;
        let copy_chunks = || -> DiskResult<()> {
            for position in positions.clone().step_by(COPY_CHUNK_BYTES as usize) {
                let len = COPY_CHUNK_BYTES.min(positions.end - position) as usize;
                let chunk = file.read(position, len, ReadMode::Blocking)?;
                copy.write(&mut [IoSlice::new(&chunk)], position - positions.start)?;
            }
            Ok(())
        };
        if let Err(error) = copy_chunks() {
            copy.remove()?;
            return Err(error);
        }
        copy.flush()?;
        self.resources.disk.fsync_parent(copy.path())?;
        self.quarantined.push(quarantined);
        Ok(())
    }

    /// Chooses a name that no other quarantined file of this log has.
    fn name_quarantined_file(&self, base_offset: Offset, end_offset: Option<Offset>) -> QuarantinedFile {
        let epoch = self.epoch_at(end_offset.unwrap_or(self.end_offset()) + -1);
        let name = |serial: usize| {
            let rest = format!("{serial}.{}.{}{SUFFIX}", LeaderEpoch::to_wire(epoch), Offset::to_wire(end_offset));
            offset_file("".as_ref(), base_offset, &rest).display().to_string()
        };
        let is_free = |name: &String| self.quarantined.iter().all(|file| file.name != *name);
        QuarantinedFile { name: (0..).map(name).find(is_free).unwrap_or_default(), end: Some((epoch, end_offset)) }
    }
}
