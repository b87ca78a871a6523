//! The state that a log keeps about its deleted records: their last leader epoch and their producers.
//!
//! A leader sends this to a follower whose log ends before the leader's first segment, and the follower restarts its
//! log from there. Retention also uses it, to save the producers before it deletes their segments.

use floodmark_host::DiskResult;
use floodmark_wire::{EpochEnd, Offset};
use serde::{Deserialize, Serialize};

use crate::Log;
use crate::checkpoint::MAX_FILE_BYTES;
use crate::folder::LogFolder;
use crate::producer_snapshots::SnapshotSource;
use crate::producers::ProducerStates;
use crate::replay::{ReplayItem, SegmentReplay};
use crate::segment::Segment;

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
    folder: LogFolder,
    end: EpochEnd,
    /// The newest snapshot that is not past `end`.
    snapshot: Option<(Offset, SnapshotSource)>,
    /// The segments between that snapshot and `end`.
    segments: Vec<Segment>,
    max_producers: usize,
}

impl LogStartSnapshot {
    /// A fallback for when a [`LogStartLookup`] runs into damage. The only producers that it lacks are those that have
    /// batches in the rest of the log.
    pub fn from_memory(log: &Log) -> Self {
        let end = end_of_expired_segments(log);
        Self { end, producers: log.producers.state_before(end.end_offset).encode() }
    }

    /// Whether deleting the log's expired segments would lose producer state, unless [`Self::queue_for_flush`] is
    /// called first.
    pub fn is_needed_by(log: &Log) -> bool {
        let offset = end_of_expired_segments(log).end_offset;
        offset > log.first_offset() && log.producers.len() > 0 && !log.snapshots.contains(offset)
    }

    /// Has the next flush of `log` save the producers. The snapshot must have been built from that log.
    pub fn queue_for_flush(self, log: &mut Log) {
        log.snapshots.queue(self.end.end_offset, self.producers);
    }

    /// The producer state for a log that starts from this snapshot.
    pub(crate) fn producers(&self, now_ms: i64) -> ProducerStates {
        // The default snapshot has no bytes to decode, and stands for no producers.
        let mut producers = ProducerStates::decode(&self.producers, now_ms).unwrap_or_default();
        producers.clear_open_transactions();
        producers
    }

    pub fn size_bytes(&self) -> usize {
        self.producers.len()
    }
}

/// The base offset of the segment that will be the first once the expired ones are deleted, and the epoch before it.
fn end_of_expired_segments(log: &Log) -> EpochEnd {
    let is_unexpired = |segment: &&Segment| !segment.is_expired(log.start_offset());
    let first_unexpired = log.segments.iter().find(is_unexpired).or(log.segments.last());
    let end_offset = first_unexpired.map_or(Offset(0), |segment| segment.base_offset);
    EpochEnd { epoch: log.epoch_at(end_offset + -1), end_offset }
}

impl LogStartLookup {
    pub fn plan(log: &Log) -> Self {
        let end = end_of_expired_segments(log);
        let snapshot = log.snapshots.newest_within(log.first_offset()..=end.end_offset, &log.folder);
        let replay_from = snapshot.as_ref().map_or(Offset(0), |(offset, _)| *offset);
        // A log that remembers no producer now has none from before its start either.
        let needs_replay = |segment: &&Segment| log.producers.len() > 0 && segment.base_offset < end.end_offset;
        Self {
            folder: log.folder.clone(),
            end,
            snapshot,
            segments: log.segments.ending_after(replay_from).iter().filter(needs_replay).cloned().collect(),
            max_producers: log.config.max_producers,
        }
    }

    /// Loads the producer snapshot, and replays the expired segments after it. Blocks on the disk.
    pub fn run(self, now_ms: i64) -> DiskResult<LogStartSnapshot> {
        let mut producers = ProducerStates::default();
        let mut from = Offset(0);
        if let Some((offset, snapshot)) = &self.snapshot {
            from = *offset;
            producers = match snapshot {
                // This process encoded these bytes, so decoding them does not fail.
                SnapshotSource::Memory(content) => ProducerStates::decode(content, now_ms).unwrap_or_default(),
                SnapshotSource::File(path) => {
                    let content = self.folder.disk().read(path, MAX_FILE_BYTES)?.unwrap_or_default();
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
