//! What a log remembers of the records before its start, and beginning a copy of the log from there.

use std::path::PathBuf;
use std::sync::Arc;

use floodmark_host::{Disk, DiskResult};
use floodmark_wire::{EpochEnd, Offset};
use serde::{Deserialize, Serialize};

use crate::checkpoint::MAX_FILE_BYTES;
use crate::producers::{ProducerStates, SNAPSHOT_EXTENSION};
use crate::rebuild::RebuildFailure;
use crate::replay::{ReplayItem, SegmentReplay};
use crate::segment::{Segment, offset_file};
use crate::{Log, epochs, first_segment};

/// Where the first segment that is not deleted begins, with the last epoch and the producers from before it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LogStartSnapshot {
    pub end: EpochEnd,
    /// A snapshot, or nothing.
    producers: Vec<u8>,
}

/// Works out an [`Origin`] with the log's lock released. No job may remove or replace a segment meanwhile.
#[must_use]
pub struct LogStartLookup {
    disk: Arc<dyn Disk>,
    end: EpochEnd,
    /// The newest snapshot that is not past `end`.
    snapshot: Option<(Offset, ProducerSnapshotSource)>,
    /// The segments between that snapshot and `end`.
    segments: Vec<Segment>,
    max_producers: usize,
}

enum ProducerSnapshotSource {
    File(PathBuf),
    Memory(Vec<u8>),
}

impl LogStartSnapshot {
    pub fn size_bytes(&self) -> usize {
        self.producers.len()
    }
}

impl Log {
    pub fn plan_log_start_snapshot(&self) -> LogStartLookup {
        let end_offset = self.first_unexpired_base_offset();
        let candidates = self.first_offset()..=end_offset;
        let saved = self.producer_snapshots.range(candidates.clone()).next_back().copied();
        let unsaved = self.unflushed.producer_snapshots.range(candidates).next_back();
        let snapshot = match unsaved {
            Some((&offset, content)) if Some(offset) >= saved => {
                Some((offset, ProducerSnapshotSource::Memory(content.clone())))
            }
            _ => saved.map(|offset| {
                (offset, ProducerSnapshotSource::File(offset_file(&self.directory, offset, SNAPSHOT_EXTENSION)))
            }),
        };
        let replay_from = snapshot.as_ref().map_or(Offset(0), |(offset, _)| *offset);
        // A log that remembers no producer now has none from before its start either.
        let needs_replay = |segment: &&Segment| {
            self.producers.len() > 0 && segment.end_offset > replay_from && segment.base_offset < end_offset
        };
        LogStartLookup {
            disk: self.resources.disk.clone(),
            end: self.end_of_expired_segments(),
            snapshot,
            segments: self.segments.iter().filter(needs_replay).cloned().collect(),
            max_producers: self.config.max_producers,
        }
    }

    /// Stands in when an [`OriginLookup`] meets damage. It lacks only producers of which the rest of the log has batches.
    pub fn log_start_snapshot_from_memory(&self) -> LogStartSnapshot {
        let end = self.end_of_expired_segments();
        LogStartSnapshot { end, producers: self.producers.state_before(end.end_offset).encode() }
    }

    fn end_of_expired_segments(&self) -> EpochEnd {
        let end_offset = self.first_unexpired_base_offset();
        EpochEnd { epoch: self.epochs.epoch_at(end_offset + -1), end_offset }
    }

    /// Whether removing the deleted segments would lose producers, unless [`Self::keep_origin`] comes first.
    pub fn needs_log_start_snapshot(&self) -> bool {
        let offset = self.first_unexpired_base_offset();
        let has_snapshot =
            self.producer_snapshots.contains(&offset) || self.unflushed.producer_snapshots.contains_key(&offset);
        offset > self.first_offset() && self.producers.len() > 0 && !has_snapshot
    }

    /// Has the next sync save the producers of this log's own origin.
    pub fn queue_log_start_snapshot(&mut self, origin: LogStartSnapshot) {
        self.unflushed.producer_snapshots.insert(origin.end.end_offset, origin.producers);
        self.unflushed.has_changes = true;
    }

    /// Empties the log, so that it begins where another does. The terms are those of [`Self::truncate`].
    pub fn truncate_fully_and_start_at(
        &mut self,
        LogStartSnapshot { end, producers }: &LogStartSnapshot,
        now_ms: i64,
    ) -> DiskResult<()> {
        self.invalidate_reads();
        while let Some(newest) = self.segments.pop() {
            newest.files().iter().try_for_each(|file| file.remove())?;
        }
        self.rebuild_derived_state(Offset(0), now_ms).map_err(RebuildFailure::into_error)?;
        self.unflushed.on_truncate(Offset(0));
        self.producers = ProducerStates::decode(producers, now_ms).unwrap_or_default();
        self.producers.clear_open_transactions();
        // A recovery believes what these files say of the time before the first segment, so they come first.
        self.create_directory()?;
        let disk = &*self.resources.disk;
        if end.end_offset > Offset(0) {
            first_segment::set(disk, &self.directory, self.first_segment_marker, end.end_offset)?;
            self.first_segment_marker = Some(end.end_offset);
        }
        let epochs_file = self.directory.join(epochs::FILE_NAME);
        disk.remove_if_exists(&epochs_file)?;
        disk.fsync_parent(&epochs_file)?;
        if let Some(epoch) = end.epoch {
            self.epochs.track_batch(epoch, end.end_offset + -1);
            disk.replace(&epochs_file, &self.epochs.render())?;
            disk.replace(&offset_file(&self.directory, end.end_offset, SNAPSHOT_EXTENSION), &self.producers.encode())?;
            self.producer_snapshots.insert(end.end_offset);
        }
        self.roll(end.end_offset)
    }

    /// The base offset of the segment that will be the first once the deleted ones are removed.
    fn first_unexpired_base_offset(&self) -> Offset {
        let first_live = self.segments.iter().find(|segment| !self.is_expired(segment)).or(self.segments.last());
        first_live.map_or(Offset(0), |segment| segment.base_offset)
    }
}

impl LogStartLookup {
    /// Blocks.
    pub fn run(self, now_ms: i64) -> DiskResult<LogStartSnapshot> {
        let mut producers = ProducerStates::default();
        let mut from = Offset(0);
        if let Some((offset, snapshot)) = &self.snapshot {
            from = *offset;
            producers = match snapshot {
                ProducerSnapshotSource::Memory(content) => ProducerStates::decode(content, now_ms).unwrap_or_default(),
                ProducerSnapshotSource::File(path) => {
                    let content = self.disk.read(path, MAX_FILE_BYTES)?.unwrap_or_default();
                    ProducerStates::decode(&content, now_ms)
                        .map_err(|problem| floodmark_host::DiskError::damaged(path, problem))?
                }
            };
        }
        for segment in &self.segments {
            let mut replay = SegmentReplay::new(segment, from);
            while let Some(replayed) = replay.next(&producers)? {
                if let ReplayItem::Batch(header, marker) = replayed {
                    producers.track_batch(&header, marker, segment.last_append_ms.min(now_ms));
                    producers.evict_excess(self.max_producers);
                }
            }
        }
        Ok(LogStartSnapshot { end: self.end, producers: producers.encode() })
    }
}
