//! Opening a log that is on disk: keeping its valid prefix, and rebuilding what is derived from it.

use std::io::{ErrorKind, IoSlice};

use floodmark_host::{DiskError, DiskResult, IoContext, OpenMode};
use floodmark_wire::{EpochEnd, LeaderEpoch, Offset};

use crate::checkpoint::MAX_FILE_BYTES;
use crate::compaction::swap;
use crate::epochs::{self, Epochs};
use crate::files::LazyFile;
use crate::index::Index;
use crate::marks::{self, Marks};
use crate::producers::{Producers, SNAPSHOT_EXTENSION};
use crate::segment::{EXTENSIONS, Scan, Segment, damaged_at, offset_file, offsets_of_files};
use crate::transactions::Outcomes;
use crate::{Access, Cleaned, Log, aborts};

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

    fn wrong_epochs(&self) -> DiskError {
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

    fn take_out_from(&mut self, first: usize, keeps_later: bool, now_ms: i64) -> DiskResult<()> {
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

    fn set_aside(&self, segment: &Segment, now_ms: i64) -> DiskResult<()> {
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
    fn discard_snapshots_after(&mut self, limit: Offset) -> DiskResult<()> {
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
