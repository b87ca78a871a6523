//! Records that were taken out of a log and may be the only good copy. Their files stay in the log's directory until
//! the log is known to hold all that they could add.

use std::io::{ErrorKind, IoSlice};
use std::ops::Range;
use std::path::PathBuf;

use floodmark_host::{DiskResult, IoContext, OpenMode};
use floodmark_wire::{LeaderEpoch, Offset};

use crate::files::LazyFile;
use crate::segment::{Segment, offset_file};
use crate::{Log, ReadMode};

const SUFFIX: &str = ".kept";
/// What format 1 set aside. Its name does not say enough to tell when it has been replaced.
const FORMAT_1_SUFFIX: &str = ".damaged";
const COPY_CHUNK_BYTES: u64 = 1 << 20;

/// A file named `<base offset>.<serial>.<epoch>.<end offset>.kept`, where -1 stands for what is not known.
#[derive(Clone, Debug)]
pub(crate) struct QuarantinedFile {
    name: String,
    /// Where its records end, and in which epoch. Without the offset, the epoch is the last before its records.
    end: Option<(Option<LeaderEpoch>, Option<Offset>)>,
}

/// What the log will hold in place of the records that are kept aside.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Replacement {
    /// A file can go once the log has its offsets again, in the same epoch.
    SameRecords,
    /// The same offsets and epoch prove nothing, so a file's name gives no end offset.
    OtherRecords,
}

/// What a replica knows of its partition, by which kept files are judged.
#[derive(Clone, Copy, Debug)]
pub struct ReplicaCompleteness {
    pub high_watermark: Offset,
    /// Whether the replica is in the ISR, and has synced all that it held when that was last seen.
    pub has_all_committed: bool,
    /// The last epoch whose leader may have lacked committed records.
    pub lossy_epoch: Option<LeaderEpoch>,
}

impl QuarantinedFile {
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
        self.quarantined.iter().map(|kept| self.directory.join(&kept.name))
    }

    /// Forgets the kept files that the log has made up for, and returns them for the caller to remove.
    pub fn take_replaced_files(&mut self, known: ReplicaCompleteness) -> Vec<PathBuf> {
        if self.quarantined.is_empty() {
            return Vec::new();
        }
        let (replaced, still_needed): (Vec<_>, _) =
            std::mem::take(&mut self.quarantined).into_iter().partition(|kept| self.has_replaced(kept, known));
        self.quarantined = still_needed;
        replaced.iter().map(|kept| self.directory.join(&kept.name)).collect()
    }

    fn has_replaced(&self, kept: &QuarantinedFile, known: ReplicaCompleteness) -> bool {
        let Some((epoch, end_offset)) = kept.end.filter(|_| self.first_damage().is_none()) else { return false };
        // Two logs that have the same epoch at one offset are the same up to there.
        let has_same_records = end_offset.is_some_and(|end| {
            let is_copied =
                end <= known.high_watermark.min(self.flushed_records_end()) && self.epoch_at(end + -1) == epoch;
            is_copied || end <= self.flushed_cleaned_offsets().log_start_offset
        });
        // After an election that may have lost records, the file may be all that is left of them.
        let holds_nothing_committed_besides = known.has_all_committed && known.lossy_epoch <= epoch;
        has_same_records || holds_nothing_committed_besides
    }

    /// Renames a segment's file, unless it is empty, and removes its indexes.
    pub(crate) fn quarantine_segment(&mut self, segment: &Segment, end_offset: Option<Offset>) -> DiskResult<()> {
        let has_content = match segment.log_file.size() {
            Err(error) if error.kind() == ErrorKind::NotFound => false,
            size => size? > 0,
        };
        if has_content {
            let kept = self.name_quarantined_file(segment.base_offset, end_offset);
            let path = segment.log_file.path();
            match self.resources.disk.rename(path, &self.directory.join(&kept.name)).during("rename", path) {
                Ok(()) => self.quarantined.push(kept),
                // Somebody has removed the file while it was open.
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) => return Err(error),
            }
        }
        segment.files().iter().try_for_each(|file| file.remove())
    }

    /// Takes the segments from index `first` on out of the log. The newest goes first, so that a crash halfway leaves a
    /// prefix of the log.
    pub(crate) fn quarantine_segments_from(&mut self, first: usize, replacement: Replacement) -> DiskResult<()> {
        while let Some(newest) = self.segments[first..].last().cloned() {
            let end_offset = (replacement == Replacement::SameRecords).then_some(newest.end_offset);
            self.quarantine_segment(&newest, end_offset)?;
            self.segments.pop();
        }
        Ok(())
    }

    /// Like [`Self::truncate`], but the records that go are kept aside, since other records may take their place.
    pub fn truncate_and_quarantine(&mut self, offset: Offset, now_ms: i64) -> DiskResult<()> {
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

    /// Copies the bytes that are about to be cut off a segment's file.
    pub(crate) fn quarantine_tail(
        &mut self,
        file: &LazyFile,
        positions: Range<u64>,
        first_offset: Offset,
    ) -> DiskResult<()> {
        let kept = self.name_quarantined_file(first_offset, None);
        let copy = LazyFile::new(&self.resources, self.directory.join(&kept.name));
        copy.open(OpenMode::Replace)?;
        let copied = positions.clone().step_by(COPY_CHUNK_BYTES as usize).try_for_each(|position| {
            let chunk =
                file.read(position, COPY_CHUNK_BYTES.min(positions.end - position) as usize, ReadMode::Blocking)?;
            copy.write(&mut [IoSlice::new(&chunk)], position - positions.start)
        });
        if let Err(error) = copied {
            return copy.remove().and(Err(error));
        }
        copy.flush()?;
        self.resources.disk.fsync_parent(copy.path())?;
        self.quarantined.push(kept);
        Ok(())
    }

    fn name_quarantined_file(&self, base_offset: Offset, end_offset: Option<Offset>) -> QuarantinedFile {
        let epoch = self.epoch_at(end_offset.unwrap_or(self.end_offset()) + -1);
        let name = |serial: usize| {
            let rest = format!("{serial}.{}.{}{SUFFIX}", LeaderEpoch::to_wire(epoch), Offset::to_wire(end_offset));
            offset_file("".as_ref(), base_offset, &rest).display().to_string()
        };
        let is_free = |name: &String| self.quarantined.iter().all(|kept| kept.name != *name);
        QuarantinedFile { name: (0..).map(name).find(is_free).unwrap_or_default(), end: Some((epoch, end_offset)) }
    }
}
