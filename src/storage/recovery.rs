//! Opening a log that is on disk: checking its files, and keeping its valid prefix.

use std::io::IoSlice;

use floodmark_host::{DiskError, DiskResult, IoContext, OpenMode};
use floodmark_wire::{EpochEnd, LeaderEpoch, Offset};

use crate::checkpoint::MAX_FILE_BYTES;
use crate::compaction::swap;
use crate::epochs::{self, Epochs};
use crate::files::LazyFile;
use crate::index::Index;
use crate::marks::{self, Marks};
use crate::producers::SNAPSHOT_EXTENSION;
use crate::segment::{EXTENSIONS, Scan, Segment, damaged_at, offset_file, offsets_of_files};
use crate::transactions::Outcomes;
use crate::{Access, Log, aborts};

const COPY_CHUNK_BYTES: u64 = 1 << 20;

/// How recovery found a log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition {
    Whole,
    Cut,
    /// Its files were damaged or at odds before the recovery point, so all that is derived was made anew.
    Rebuilt,
}

impl Log {
    /// Loads this log's directory. Batches from `recovery_point` on are checked, and the log is cut at the first bad
    /// one. If that leaves it short of `recovery_point`, synced data was damaged, and what was cut is kept aside.
    pub fn recover(&mut self, recovery_point: Offset, now_ms: i64) -> DiskResult<Condition> {
        match self.load(Some(recovery_point), recovery_point, now_ms) {
            // Rebuilding the producers or the epochs has come upon damage further back.
            Err(error) if error.is_damage() => {
                self.segments.clear();
                tracing::warn!("all of {} is checked: {error}", self.name);
                self.load(None, recovery_point, now_ms).map(|_| Condition::Rebuilt)
            }
            loaded => loaded.map(|was_cut| if was_cut { Condition::Cut } else { Condition::Whole }),
        }
    }

    /// Makes the next reads of this log's files show what the device holds.
    pub(crate) fn drop_cache(&self) -> DiskResult<()> {
        let disk = &self.resources.disk;
        for path in
            disk.list(&self.directory).during("list", &self.directory)?.iter().map(|name| self.directory.join(name))
        {
            if path.extension().is_some_and(|extension| EXTENSIONS.iter().any(|ours| extension == *ours)) {
                disk.open(&path, OpenMode::Existing).and_then(|file| file.drop_cache()).during("read", &path)?;
            }
        }
        Ok(())
    }

    /// Returns whether anything was cut. With no `trusted_until`, nothing but the batches is believed.
    fn load(&mut self, trusted_until: Option<Offset>, recovery_point: Offset, now_ms: i64) -> DiskResult<bool> {
        let (disk, check_from) = (self.resources.disk.clone(), trusted_until.unwrap_or_default());
        let mut names = disk.list(&self.directory).during("list", &self.directory)?;
        if swap::recover(&*disk, &self.directory, &names)? {
            names = disk.list(&self.directory).during("list", &self.directory)?;
        }
        self.snapshots = offsets_of_files(&names, SNAPSHOT_EXTENSION).into_iter().collect();
        let bases = offsets_of_files(&names, "log");
        let first_offset = bases.first().copied().unwrap_or_default();
        // Without the marks, nothing says which snapshots have open a transaction whose marker compaction has removed.
        if !self.load_marks(&names)? {
            self.discard_snapshots_after(first_offset)?;
        }
        self.load_aborts(&names, first_offset)?;
        let saved_epochs = disk.read(&self.directory.join(epochs::FILE_NAME), MAX_FILE_BYTES)?;
        let saved_epochs = saved_epochs.and_then(|content| Epochs::parse(&content)).filter(|_| trusted_until.is_some());
        // They are saved before a segment is removed, which a checkpoint need not be.
        let epochs_known_until = match saved_epochs {
            Some(_) => check_from.max(first_offset),
            None => Offset(0),
        };
        self.epochs = saved_epochs.unwrap_or_default();

        let (mut fault, mut epoch) = (None, None);
        for (at, &base) in bases.iter().enumerate() {
            let mut segment = Segment { written_ms: now_ms, ..Segment::at(&self.resources, &self.directory, base) };
            // Every checksum can pass in a log that has lost the end of one segment and kept the next.
            if fault.is_none() && at > 0 && base != self.end_offset() {
                let gap = format!("the segment before it ends at offset {}", self.end_offset());
                fault = Some(DiskError::damaged(segment.log.path(), gap));
            }
            if fault.is_some() {
                if self.end_offset() < recovery_point {
                    self.set_aside(&segment, now_ms)?;
                }
                segment.files().iter().try_for_each(|file| file.remove())?;
                continue;
            }
            let next_base = bases.get(at + 1).copied();
            let has_indexes = open_indexes(&mut segment)?;
            // Whoever deletes index files to have them rebuilt may well have deleted those of the aborts too.
            if !has_indexes {
                self.discard_snapshots_after(base)?;
            }
            match (has_indexes, next_base) {
                (true, Some(end)) if end < check_from => {
                    (segment.size, segment.end_offset) = (segment.log.size()?, end);
                    (segment.newest, segment.unchecked_bytes) = (segment.times.last(), segment.size);
                }
                _ => fault = self.check_batches(&mut segment, check_from, &mut epoch, now_ms)?,
            }
            let is_rolled = next_base == Some(segment.end_offset) && fault.is_none();
            if is_rolled {
                segment.index_newest();
                // On a full disk the entries stay in memory, and the log can still be read and deleted.
                let written = segment.offsets.write_pending().and_then(|()| segment.times.write_pending());
                // No later sync goes back this far.
                let is_new = !has_indexes && segment.end_offset < check_from;
                let written = written
                    .and_then(|()| segment.files()[1..].iter().filter(|_| is_new).try_for_each(|file| file.sync()));
                written
                    .or_else(|error| if error.is_full() && !error.is_failed_sync() { Ok(()) } else { Err(error) })?;
            }
            self.segments.push(segment);
            if let Some(cut_short) = self.segments.last().filter(|_| fault.is_some()) {
                match self.cut(cut_short, recovery_point, now_ms) {
                    // What is to be kept aside cannot be copied, so all of the segment goes.
                    Err(error) if error.is_full() || error.is_damage() => {
                        self.take_out_from(self.segments.len() - 1, true, now_ms)?
                    }
                    cut => cut?,
                }
            }
        }

        let end_offset = self.end_offset();
        (self.unsynced.from, self.unsynced.records_from) = (check_from, check_from);
        // What survived a crash of the process may be in the page cache alone, as may the name of an empty segment.
        if fault.is_some() || end_offset != check_from || bases.last() == Some(&end_offset) {
            self.unsynced.note_cut(end_offset);
            self.unsynced.directory = true;
        }
        match &fault {
            Some(fault) if end_offset < recovery_point => tracing::error!(
                "{fault}; {} now ends at offset {end_offset}, and what followed is kept in .damaged files",
                self.name
            ),
            Some(fault) => {
                tracing::info!("{} was cut back to its last whole batch, at offset {end_offset} ({fault})", self.name)
            }
            None => {}
        }

        self.restore_state(epochs_known_until.min(end_offset), now_ms)?;
        self.check_last_epoch()?;
        Ok(fault.is_some())
    }

    /// They are all there up to any snapshot that this leaves.
    fn load_aborts(&mut self, names: &[String], first_offset: Offset) -> DiskResult<()> {
        self.outcomes = Outcomes::default();
        for name in offsets_of_files(names, aborts::EXTENSION) {
            let path = offset_file(&self.directory, name, aborts::EXTENSION);
            let content = self.resources.disk.read(&path, MAX_FILE_BYTES)?.unwrap_or_default();
            if let Err(problem) = self.outcomes.aborts.load(name, &content) {
                tracing::warn!("rebuilding {} from the log: {problem}", path.display());
                self.discard_snapshots_after(name.max(first_offset))?;
            }
        }
        Ok(())
    }

    /// Returns false if they are damaged. Without them the log starts at its first segment until its leader says
    /// otherwise, and is compacted afresh.
    fn load_marks(&mut self, names: &[String]) -> DiskResult<bool> {
        let path = self.directory.join(marks::FILE_NAME);
        if names.iter().any(|name| name == marks::FILE_NAME) {
            let Some(saved) = Marks::parse(&self.resources.disk.read(&path, MAX_FILE_BYTES)?.unwrap_or_default())
            else {
                tracing::warn!("{} is damaged, and is ignored", path.display());
                return Ok(false);
            };
            self.saved_marks = saved;
            self.marks = self.saved_marks.clone();
            self.fillers_end = self.marks.cleaned.compacted_end.max(self.marks.fillers_end.unwrap_or_default());
        }
        Ok(true)
    }

    /// Accounts for the segment's valid batches, and returns what is wrong with the first that is not. `epoch` is
    /// that of the last batch checked, in whichever segment, since no checksum covers it.
    fn check_batches(
        &mut self,
        segment: &mut Segment,
        from: Offset,
        epoch: &mut Option<LeaderEpoch>,
        now_ms: i64,
    ) -> DiskResult<Option<DiskError>> {
        let (file, file_size) = (segment.log.clone(), segment.log.size()?);
        segment.rewind_before(from, file_size, now_ms)?;
        segment.unchecked_bytes = segment.size;
        for found in Scan::new(&file, segment.size, file_size, Access::Blocking) {
            let checked = found.and_then(|(position, header)| {
                if !Self::may_follow(EpochEnd { epoch: *epoch, end_offset: segment.end_offset }, &header) {
                    let problem =
                        format!("a batch claims offset {} in epoch {}", header.base_offset, header.leader_epoch);
                    return Err(damaged_at(&file, position, problem));
                }
                segment.read_batch(position, &header).map(|_| header)
            });
            match checked {
                Ok(header) => {
                    *epoch = Some(header.leader_epoch);
                    segment.account_for(&header, &self.config, now_ms);
                    self.note_if_filler(&header);
                }
                Err(error) if error.is_damage() => return Ok(Some(error)),
                Err(error) => return Err(error),
            }
        }
        Ok(None)
    }

    /// Cuts off the part of the segment's file that has not been accounted for.
    fn cut(&self, segment: &Segment, recovery_point: Offset, now_ms: i64) -> DiskResult<()> {
        if self.end_offset() < recovery_point {
            let extension = format!("{}.{now_ms}.damaged", segment.size);
            let copy = LazyFile::new(&self.resources, offset_file(&self.directory, segment.base_offset, &extension));
            copy.open(OpenMode::CreateIfMissing)?;
            let (start, end, copied_before) = (segment.size, segment.log.size()?, copy.size()?);
            let copy_chunk = |position: u64| {
                let chunk =
                    segment.log.read(position, COPY_CHUNK_BYTES.min(end - position) as usize, Access::Blocking)?;
                copy.write(&mut [IoSlice::new(&chunk)], copied_before + position - start)
            };
            (start..end)
                .step_by(COPY_CHUNK_BYTES as usize)
                .try_for_each(copy_chunk)
                .inspect_err(|_| drop(copy.truncate(copied_before)))?;
            copy.sync()?;
            self.resources.disk.sync_parent(copy.path())?;
        }
        segment.log.truncate(segment.size)
    }

    /// The file of epochs has no checksum, and its last line decides elections and truncations.
    fn check_last_epoch(&self) -> DiskResult<()> {
        let start = self.end_of_epoch(self.epochs.last().map(|last| LeaderEpoch(last.0.saturating_sub(1)))).end_offset;
        for offset in [start.max(self.first_offset()), self.end_offset() + -1] {
            let Some(segment) =
                self.segments.iter().find(|segment| (segment.base_offset..segment.end_offset).contains(&offset))
            else {
                continue;
            };
            let found = segment.scan_from(offset, Access::Blocking)?.next().transpose()?;
            if found.map(|(_, header)| header.leader_epoch) != self.epochs.last() {
                return Err(self.wrong_epochs());
            }
        }
        Ok(())
    }
}

/// Adopts the segment's index files if both look sound. Otherwise they stay empty, to be rebuilt.
fn open_indexes(segment: &mut Segment) -> DiskResult<bool> {
    let size = segment.log.size()?;
    match Index::open(segment.offsets.file.clone())?.zip(Index::open(segment.times.file.clone())?) {
        Some((offsets, times)) => {
            (segment.offsets, segment.times) = (offsets, times);
            Ok(segment.offsets.last().is_none_or(|last| last.position > 0 && u64::from(last.position) < size))
        }
        None => Ok(false),
    }
}
