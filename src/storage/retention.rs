//! The start of a log: moving it on, removing the segments that it has passed, and beginning a copy from there.

use std::sync::Arc;

use floodmark_host::{Disk, DiskResult};
use floodmark_wire::{EpochEnd, Offset};
use serde::{Deserialize, Serialize};

use crate::checkpoint::MAX_FILE_BYTES;
use crate::files::LazyFile;
use crate::producers::{Producers, SNAPSHOT_EXTENSION};
use crate::segment::{Segment, offset_file};
use crate::{Cleaned, Log, epochs};

/// A follower that would need a larger snapshot does without, and takes its producers to be new.
const MAX_SENT_SNAPSHOT_BYTES: usize = 16 << 20;

/// All that a log remembers of what came before its first segment.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Origin {
    pub end: EpochEnd,
    /// A snapshot, or nothing.
    producers: Vec<u8>,
}

/// Removes a log's first segment. It must not overlap any other job that changes the log's files.
#[must_use]
pub struct Removal {
    disk: Arc<dyn Disk>,
    files: [Arc<LazyFile>; 3],
}

impl Log {
    /// The first offset that clients can read. It may lie inside a batch.
    pub fn start_offset(&self) -> Offset {
        // A cut that fails halfway has lowered the end, and not yet the mark.
        self.marks.cleaned.start.max(self.first_offset()).min(self.end_offset())
    }

    /// What a power loss cannot undo.
    pub fn durably_cleaned(&self) -> Cleaned {
        let saved = self.saved_marks.cleaned;
        Cleaned { start: saved.start.max(self.first_offset()), ..saved }
    }

    /// Deletes the records before `offset`, which are committed. Returns whether there were any.
    pub fn raise_start(&mut self, offset: Offset) -> bool {
        assert!(offset <= self.end_offset(), "{} cannot start at {offset}", self.name);
        let rises = offset > self.start_offset();
        if rises {
            self.marks.cleaned.start = offset;
        }
        rises
    }

    /// Moves the start past the committed segments that are too many or too old.
    pub fn apply_retention(&mut self, high_watermark: Offset, now_ms: i64) {
        let Some(retention) = self.config.retention else { return };
        let (mut size, mut start) = (self.size_bytes(), self.start_offset());
        for (at, segment) in
            self.segments.iter().enumerate().take_while(|(_, segment)| segment.end_offset <= high_watermark)
        {
            size -= segment.size;
            let is_surplus = retention.max_bytes.is_some_and(|max| size >= max);
            // One with no timestamp, as when compaction has emptied it, is at least as old as the next that has one.
            let timed = self.segments[at..].iter().find(|later| later.newest.is_some()).unwrap_or(segment);
            let is_old = retention.max_age_ms.is_some_and(|max| segment.age_ms(now_ms).max(timed.age_ms(now_ms)) > max);
            if !(is_surplus || is_old || segment.end_offset <= start) {
                break;
            }
            start = start.max(segment.end_offset);
        }
        self.raise_start(start);
    }

    pub fn has_spent_segments(&self) -> bool {
        self.segments.first().is_some_and(|first| self.is_spent(first))
    }

    /// Begins a new segment if all of the active one is deleted, so that it can go and the log's end is not forgotten.
    pub fn roll_if_spent(&mut self) -> DiskResult<()> {
        if self.segments.last().is_some_and(|active| self.is_spent(active)) {
            self.roll(self.end_offset())
        } else {
            Ok(())
        }
    }

    /// Only one segment at a time, so that no crash can leave a hole. The name of the next must be durable.
    pub fn begin_removal(&self) -> Option<Removal> {
        let [first, _, ..] = &self.segments[..] else { return None };
        let has_durable_successor = self.segments.len() > 2 || !self.unsynced.file_names;
        (self.is_spent(first) && has_durable_successor)
            .then(|| Removal { disk: self.resources.disk.clone(), files: first.files().map(Arc::clone) })
    }

    /// For once [`Removal::run`] has succeeded.
    pub fn finish_removal(&mut self) {
        self.segments.remove(0);
        self.epochs.forget_before(self.first_offset() + -1);
        self.forget_settled_aborts();
        self.unsynced.content = true;
    }

    /// May wait for the device.
    pub fn origin(&self) -> DiskResult<Origin> {
        let end_offset = self.first_offset();
        let producers = match self.unsynced.snapshots.get(&end_offset) {
            Some(unsaved) => Some(unsaved.clone()),
            None => self
                .resources
                .disk
                .read(&offset_file(&self.directory, end_offset, SNAPSHOT_EXTENSION), MAX_FILE_BYTES)?,
        };
        let producers = producers.filter(|snapshot| snapshot.len() <= MAX_SENT_SNAPSHOT_BYTES).unwrap_or_default();
        Ok(Origin { end: EpochEnd { epoch: self.epochs.at(end_offset + -1), end_offset }, producers })
    }

    /// Empties the log, so that it begins where another does. The terms are those of [`Self::truncate`].
    pub fn restart_at(&mut self, Origin { end, producers }: &Origin, now_ms: i64) -> DiskResult<()> {
        self.void_reads();
        while let Some(newest) = self.segments.pop() {
            newest.files().iter().try_for_each(|file| file.remove())?;
        }
        self.restore_state(Offset(0), now_ms)?;
        self.unsynced.note_cut(Offset(0));
        self.producers = Producers::decode(producers, now_ms).unwrap_or_default();
        self.producers.forget_transactions();
        // A recovery believes what these files say of the time before the first segment, so they come first.
        self.create_directory()?;
        let (disk, epochs_file) = (&self.resources.disk, self.directory.join(epochs::FILE_NAME));
        disk.discard(&epochs_file).and_then(|()| disk.sync_parent(&epochs_file))?;
        if let Some(epoch) = end.epoch {
            self.epochs.observe(epoch, end.end_offset + -1);
            disk.replace(&epochs_file, self.epochs.render().as_bytes())?;
            disk.replace(&offset_file(&self.directory, end.end_offset, SNAPSHOT_EXTENSION), &self.producers.encode())?;
            self.snapshots.insert(end.end_offset);
        }
        self.roll(end.end_offset)
    }

    fn is_spent(&self, segment: &Segment) -> bool {
        segment.size > 0 && segment.end_offset <= self.start_offset()
    }
}

impl Removal {
    /// Reads that are under way go on from the open files. The last of those to be dropped frees the space.
    pub fn run(&self) -> DiskResult<()> {
        self.files.iter().try_for_each(|file| file.pin())?;
        self.files.iter().rev().try_for_each(|file| file.remove())?;
        self.disk.sync_parent(self.files[0].path())
    }
}
