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
use crate::folder::LogFolder;
use crate::segment::{Segment, offset_file};
use crate::{Log, ReadMode};

const SUFFIX: &str = ".kept";
/// The suffix of files that format 1 quarantined. Their names do not say enough to tell when they can be deleted.
const FORMAT_1_SUFFIX: &str = ".damaged";
const COPY_CHUNK_BYTES: u64 = 1 << 20;

/// The files of records that were taken out of one log.
#[derive(Default)]
pub(crate) struct Quarantine {
    files: Vec<QuarantinedFile>,
}

/// A file named `<base offset>.<serial>.<epoch>.<end offset>.kept`, where -1 stands for what is not known.
struct QuarantinedFile {
    name: String,
    /// `None` if the name has neither an epoch nor an end offset.
    end: Option<QuarantinedEnd>,
}

/// What a quarantined file's name says about its last record.
#[derive(Clone, Copy)]
pub(crate) struct QuarantinedEnd {
    /// If `offset` is unknown, this is the epoch of the log's last batch when the file was quarantined.
    epoch: Option<LeaderEpoch>,
    offset: Option<Offset>,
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
    fn parse(name: &str) -> Option<Self> {
        let end = || {
            let [_base, _serial, epoch, offset] =
                Vec::from_iter(name.strip_suffix(SUFFIX)?.split('.')).try_into().ok()?;
            Some(QuarantinedEnd {
                epoch: LeaderEpoch::from_wire(str::parse(epoch).ok()?),
                offset: Offset::from_wire(str::parse(offset).ok()?),
            })
        };
        (name.ends_with(SUFFIX) || name.ends_with(FORMAT_1_SUFFIX)).then(|| Self { name: name.to_owned(), end: end() })
    }

    /// Whether `log` holds everything that this file could add. It never does while the log itself is damaged.
    fn is_replaced(&self, log: &Log, replica: ReplicaCompleteness) -> bool {
        let Some(QuarantinedEnd { epoch, offset }) = self.end.filter(|_| log.first_damage().is_none()) else {
            return false;
        };
        // Two logs that have the same leader epoch at one offset are identical up to that offset.
        let has_same_records = offset.is_some_and(|end| {
            let is_copied =
                end <= replica.high_watermark.min(log.flushed_records_end()) && log.epoch_at(end + -1) == epoch;
            is_copied || end <= log.flushed_cleaned_offsets().log_start_offset
        });
        // A replica with all committed records needs nothing from the file. But if a later election may have lost
        // committed records, the file may be all that is left of them.
        let has_all_committed_records = replica.has_all_committed && replica.lossy_epoch <= epoch;
        has_same_records || has_all_committed_records
    }
}

impl QuarantinedEnd {
    /// For records that will be fetched again. The file can be deleted once `log` has its offsets in the same leader
    /// epoch.
    pub fn at(log: &Log, offset: Offset) -> Self {
        Self { epoch: log.epoch_at(offset + -1), offset: Some(offset) }
    }

    /// For records whose offsets other records may take. Having the same offsets and epoch would then prove nothing.
    pub fn unknown(log: &Log) -> Self {
        Self { offset: None, ..Self::at(log, log.end_offset()) }
    }
}

/// Forgets the quarantined files that `log` no longer needs, and returns their paths for the caller to delete.
pub fn take_replaced_files(log: &mut Log, replica: ReplicaCompleteness) -> Vec<PathBuf> {
    let files = std::mem::take(&mut log.quarantine.files);
    let (replaced, still_needed): (Vec<_>, _) = files.into_iter().partition(|file| file.is_replaced(log, replica));
    log.quarantine.files = still_needed;
    replaced.iter().map(|file| log.folder.file(&file.name)).collect()
}

impl Quarantine {
    /// The quarantine of a folder that has the files `names`.
    pub fn find(names: &[String]) -> Self {
        Self { files: names.iter().filter_map(|name| QuarantinedFile::parse(name)).collect() }
    }

    pub fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.files.iter().map(|file| &*file.name)
    }

    pub fn is_empty(&self) -> bool {
        self.files.is_empty()
    }

    /// Quarantines a segment's log file, unless it is empty, and removes its indexes.
    pub fn add_segment(&mut self, folder: &LogFolder, segment: &Segment, end: QuarantinedEnd) -> DiskResult<()> {
        let has_content = match segment.log_file.size() {
            Err(error) if error.kind() == ErrorKind::NotFound => false,
            size => size? > 0,
        };
        if has_content {
            let quarantined = self.name_file(segment.base_offset, end);
            let path = segment.log_file.path();
            match folder.disk().rename(path, &folder.file(&quarantined.name)).during("rename", path) {
                Ok(()) => self.files.push(quarantined),
                // Somebody has removed the file while it was open.
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) => return Err(error),
            }
        }
        segment.remove_files()
    }

    /// Copies `positions` of a segment's file into quarantine, durably, before the caller truncates them.
    pub fn add_tail(
        &mut self,
        folder: &LogFolder,
        file: &LazyFile,
        positions: Range<u64>,
        first_offset: Offset,
        end: QuarantinedEnd,
    ) -> DiskResult<()> {
        let quarantined = self.name_file(first_offset, end);
        let copy = LazyFile::new(&folder.resources, folder.file(&quarantined.name));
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
        folder.fsync()?;
        self.files.push(quarantined);
        Ok(())
    }

    /// Chooses a name that no other quarantined file of this log has.
    fn name_file(&self, base_offset: Offset, end: QuarantinedEnd) -> QuarantinedFile {
        let name = |serial: usize| {
            let rest = format!("{serial}.{}.{}{SUFFIX}", LeaderEpoch::to_wire(end.epoch), Offset::to_wire(end.offset));
            offset_file("".as_ref(), base_offset, &rest).display().to_string()
        };
        let is_free = |name: &String| self.files.iter().all(|file| file.name != *name);
        QuarantinedFile { name: (0..).map(name).find(is_free).unwrap_or_default(), end: Some(end) }
    }
}
