//! The state that a log keeps about its deleted records: their last leader epoch and their producers.
//!
//! A leader sends this to a follower whose log ends before the leader's first segment, and the follower restarts its
//! log from there. Retention also uses it, to save the producers before it deletes their segments.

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

/// A log's state at the start of its first unexpired segment.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LogStartSnapshot {
    /// That segment's base offset, and the leader epoch of the record before it.
    pub end: EpochEnd,
    /// An encoded producer snapshot. It is empty in the default value.
    producers: Vec<u8>,
}

/// A job that builds a [`LogStartSnapshot`] with the log's lock released. No other job may delete or replace a segment
/// meanwhile.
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

/// Where a producer snapshot is: in its file, or still in memory and waiting for a flush.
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
    /// Plans the job that builds this log's [`LogStartSnapshot`].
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

    /// A fallback for when a [`LogStartLookup`] runs into damage. The only producers that it lacks are those that have
    /// batches in the rest of the log.
    pub fn log_start_snapshot_from_memory(&self) -> LogStartSnapshot {
        let end = self.end_of_expired_segments();
        LogStartSnapshot { end, producers: self.producers.state_before(end.end_offset).encode() }
    }

    fn end_of_expired_segments(&self) -> EpochEnd {
        let end_offset = self.first_unexpired_base_offset();
        EpochEnd { epoch: self.epochs.epoch_at(end_offset + -1), end_offset }
    }

    /// Whether deleting the expired segments would lose producer state, unless [`Self::queue_log_start_snapshot`] is
    /// called first.
    pub fn needs_log_start_snapshot(&self) -> bool {
        let offset = self.first_unexpired_base_offset();
        let has_snapshot =
            self.producer_snapshots.contains(&offset) || self.unflushed.producer_snapshots.contains_key(&offset);
        offset > self.first_offset() && self.producers.len() > 0 && !has_snapshot
    }

    /// Has the next flush save the producers in `snapshot`, which must have been built from this log.
    pub fn queue_log_start_snapshot(&mut self, snapshot: LogStartSnapshot) {
        self.unflushed.producer_snapshots.insert(snapshot.end.end_offset, snapshot.producers);
        self.unflushed.has_changes = true;
    }

    /// Empties the log, and restarts it from the given snapshot. Like [`Self::truncate`], this may block and must not
    /// overlap a flush.
    pub fn truncate_fully_and_start_at(
        &mut self,
        LogStartSnapshot { end, producers }: &LogStartSnapshot,
        now_ms: i64,
    ) -> DiskResult<()> {
        self.leave_wal()?;
        self.invalidate_reads();
        while let Some(newest) = self.segments.pop() {
            newest.remove_files()?;
        }
        self.rebuild_derived_state(Offset(0), now_ms).map_err(RebuildFailure::into_error)?;
        self.unflushed.on_truncate(Offset(0));
        // The default snapshot has no bytes to decode, and stands for no producers.
        self.producers = ProducerStates::decode(producers, now_ms).unwrap_or_default();
        self.producers.clear_open_transactions();
        // Recovery trusts what the marker, the epochs and the snapshot say about the offsets before the first segment.
        // So they are written before that segment is created.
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

    /// The base offset of the segment that will be the first once the expired ones are deleted.
    fn first_unexpired_base_offset(&self) -> Offset {
        let first_unexpired = self.segments.iter().find(|segment| !self.is_expired(segment)).or(self.segments.last());
        first_unexpired.map_or(Offset(0), |segment| segment.base_offset)
    }
}

impl LogStartLookup {
    /// Loads the producer snapshot, and replays the expired segments after it. Blocks on the disk.
    pub fn run(self, now_ms: i64) -> DiskResult<LogStartSnapshot> {
        let mut producers = ProducerStates::default();
        let mut from = Offset(0);
        if let Some((offset, snapshot)) = &self.snapshot {
            from = *offset;
            producers = match snapshot {
                // This process encoded these bytes, so decoding them does not fail.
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
