//! A log's producer snapshots: when one is taken, which are on disk, and which can be removed.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::path::PathBuf;

use floodmark_host::DiskResult;
use floodmark_wire::Offset;
use floodmark_wire::records::BatchHeader;

use crate::checkpoint::MAX_FILE_BYTES;
use crate::folder::LogFolder;
use crate::producers::{ProducerStates, SNAPSHOT_EXTENSION};
use crate::segment::offsets_of_files;
use crate::segments::Segments;

/// Bounds the work of rebuilding the producer state, which reads the header of every batch since the last snapshot.
const BATCHES_BETWEEN_SNAPSHOTS: usize = 10_000;
/// A snapshot up to this size costs no more than the other files of a new segment, so every roll takes one.
const SMALL_SNAPSHOT_BYTES: usize = 4096;

/// Encoded snapshots, by offset.
pub(crate) type EncodedSnapshots = BTreeMap<Offset, Vec<u8>>;

/// The producer snapshots of one log.
#[derive(Default)]
pub(crate) struct ProducerSnapshots {
    on_disk: BTreeSet<Offset>,
    /// The snapshots that wait for a flush to write them.
    unsaved: EncodedSnapshots,
    /// The number and size of the batches appended since the last snapshot was taken.
    batches_since_last: usize,
    bytes_since_last: usize,
}

/// Where a producer snapshot is: in its file, or still in memory and waiting for a flush.
pub(crate) enum SnapshotSource {
    File(PathBuf),
    Memory(Vec<u8>),
}

impl ProducerSnapshots {
    /// The snapshots of a folder that has the files `names`.
    pub fn find(names: &[String]) -> Self {
        Self { on_disk: offsets_of_files(names, SNAPSHOT_EXTENSION).into_iter().collect(), ..Self::default() }
    }

    pub fn contains(&self, offset: Offset) -> bool {
        self.on_disk.contains(&offset) || self.unsaved.contains_key(&offset)
    }

    pub fn unsaved(&self) -> &EncodedSnapshots {
        &self.unsaved
    }

    pub fn newest_within(
        &self,
        offsets: RangeInclusive<Offset>,
        folder: &LogFolder,
    ) -> Option<(Offset, SnapshotSource)> {
        let on_disk = self.on_disk.range(offsets.clone()).next_back().copied();
        match self.unsaved.range(offsets).next_back() {
            Some((&offset, content)) if Some(offset) >= on_disk => {
                Some((offset, SnapshotSource::Memory(content.clone())))
            }
            _ => on_disk.map(|offset| (offset, SnapshotSource::File(folder.offset_file(offset, SNAPSHOT_EXTENSION)))),
        }
    }

    pub fn count_batch(&mut self, header: &BatchHeader) {
        self.batches_since_last += 1;
        self.bytes_since_last += header.size;
    }

    /// Whether a flush should take a snapshot at the log end. The last flush before a shutdown takes one after any
    /// append, which spares the next startup a scan.
    pub fn is_due(&self, producers: &ProducerStates, is_closing: bool) -> bool {
        let interval = if is_closing { 1 } else { BATCHES_BETWEEN_SNAPSHOTS.max(producers.len()) };
        self.batches_since_last >= interval
    }

    pub fn take_at_log_end(&mut self, end_offset: Offset, producers: &ProducerStates) {
        self.queue(end_offset, producers.encode());
        self.batches_since_last = 0;
        self.bytes_since_last = 0;
    }

    /// Takes a snapshot at the start of a new segment, so that the producer state survives the deletion of the older
    /// segments.
    ///
    /// A client's timestamps can roll a segment for every record. So a large snapshot is taken only if the records
    /// since the last one are larger than it, and no other snapshot is waiting in memory. If retention later needs a
    /// snapshot that was skipped, it builds one then.
    pub fn on_roll(&mut self, base_offset: Offset, producers: &ProducerStates) {
        let size = producers.min_snapshot_bytes();
        let is_outweighed_by_records = self.unsaved.is_empty() && size <= self.bytes_since_last;
        let is_worthwhile = size <= SMALL_SNAPSHOT_BYTES || is_outweighed_by_records;
        if size > 0 && is_worthwhile {
            self.queue(base_offset, producers.encode());
            self.bytes_since_last = 0;
        }
    }

    /// Has the next flush write a snapshot.
    pub fn queue(&mut self, offset: Offset, content: Vec<u8>) {
        self.unsaved.insert(offset, content);
    }

    /// Writes a snapshot durably, without waiting for a flush.
    pub fn save_now(&mut self, offset: Offset, producers: &ProducerStates, folder: &LogFolder) -> DiskResult<()> {
        folder.disk().replace(&folder.offset_file(offset, SNAPSHOT_EXTENSION), &producers.encode())?;
        self.on_disk.insert(offset);
        Ok(())
    }

    pub fn on_saved(&mut self, saved: EncodedSnapshots) {
        self.unsaved.retain(|offset, _| !saved.contains_key(offset));
        self.on_disk.extend(saved.into_keys());
    }

    /// A failed flush may have written any of the unsaved snapshots, and a truncation must then remove the file.
    pub fn on_flush_failed(&mut self) {
        self.on_disk.extend(self.unsaved.keys());
    }

    /// Forgets the snapshots that are no longer needed, and returns their offsets for a flush to delete.
    ///
    /// Truncation normally stops at the high watermark, so the newest snapshot at or below it is the oldest that a
    /// truncation needs. Snapshots at the start of a segment stay, for when the earlier segments are deleted.
    pub fn take_obsolete(&mut self, high_watermark: Offset, segments: &Segments) -> Vec<Offset> {
        let offsets = self.on_disk.iter().chain(self.unsaved.keys());
        let oldest_needed = offsets.copied().filter(|&offset| offset <= high_watermark).max().unwrap_or_default();
        self.on_disk.extract_if(..oldest_needed, |&offset| !segments.has_base_offset(offset)).collect()
    }

    /// Loads the newest valid snapshot within `segments`, and removes any newer ones. Returns its offset too, which is
    /// 0 if there is none. The caller must count the batches after it.
    pub fn load_newest(
        &mut self,
        segments: &Segments,
        folder: &LogFolder,
        now_ms: i64,
    ) -> DiskResult<(Offset, ProducerStates)> {
        self.unsaved.retain(|&offset, _| offset <= segments.end_offset());
        self.batches_since_last = 0;
        self.bytes_since_last = 0;
        self.discard_after(segments.end_offset(), folder)?;
        // A full disk can leave a snapshot from before the first segment. It is useless, because the batches between it
        // and that segment are gone.
        while let Some(&offset) = self.on_disk.last().filter(|&&offset| offset >= segments.first_offset()) {
            let path = folder.offset_file(offset, SNAPSHOT_EXTENSION);
            let content = folder.disk().read(&path, MAX_FILE_BYTES)?.unwrap_or_default();
            match ProducerStates::decode(&content, now_ms) {
                Ok(producers) => return Ok((offset, producers)),
                Err(problem) => tracing::warn!("rebuilding {} from the log: {problem}", path.display()),
            }
            self.discard_after(offset + -1, folder)?;
        }
        Ok((Offset(0), ProducerStates::default()))
    }

    /// Durably removes the files of the snapshots after `limit`. A crash must not bring them back, because by then the
    /// reason to distrust them may no longer be visible.
    pub fn discard_after(&mut self, limit: Offset, folder: &LogFolder) -> DiskResult<()> {
        let count_before = self.on_disk.len();
        while let Some(&newest) = self.on_disk.last().filter(|&&newest| newest > limit) {
            folder.disk().remove_if_exists(&folder.offset_file(newest, SNAPSHOT_EXTENSION))?;
            self.on_disk.pop_last();
        }
        if self.on_disk.len() < count_before { folder.fsync() } else { Ok(()) }
    }
}
