//! Log compaction: keeping only the last record of each key.
//!
//! A pass maps each key in the dirty (not yet compacted) part of the log to its last offset, and then rewrites the
//! segments up to there, a few at a time. Where whole batches are removed, one empty batch takes over their offsets.
//! So, unlike in Kafka, a compacted log has no gaps in its offsets and every leader epoch still begins with a batch.
//! Recovery and followers can check it like any other log.
//!
//! A pass also resolves transactions: it removes aborted records, and turns committed ones into plain records. From
//! then on a transaction marker is treated like a tombstone, since only replicas that have not compacted as far need
//! it.

mod offset_map;
mod rewrite;
pub(crate) mod swap;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use floodmark_config::{CompactionRules, TopicConfig};
use floodmark_host::DiskResult;
use floodmark_wire::records::BatchHeader;
use floodmark_wire::{Offset, ProducerId};

use offset_map::OffsetMap;
use rewrite::{ChangeSearch, Draft};
pub use swap::{RewrittenSegment, SwapPreparation};

use crate::MAX_STORED_DECOMPRESSED_BYTES;
use crate::cleaner_checkpoint::TombstoneAge;
use crate::epochs::LeaderEpochCache;
use crate::folder::LogFolder;
use crate::segment::Segment;
use crate::{AbortLookup, AbortedTxn, Log};

/// The offsets from replication that limit a compaction pass.
#[derive(Clone, Copy, Debug)]
pub struct CompactionBounds {
    pub high_watermark: Offset,
    /// Every replica, live or not, has compacted its log up to this offset. A tombstone at or after it must stay,
    /// because some replica may still hold an older record of its key.
    pub compacted_by_all: Offset,
}

/// One compaction pass, which runs with the log's lock released. Retention must not delete a segment meanwhile.
///
/// Call [`Self::allocate_offset_map`], then [`Self::run_step`] until [`Self::is_done`], then
/// [`Self::finish`]. To give up before that, call [`Self::abandon`].
#[must_use]
pub struct CompactionJob {
    folder: LogFolder,
    config: Arc<TopicConfig>,
    epochs: LeaderEpochCache,
    /// The segments that are still to be rewritten.
    segments: VecDeque<Segment>,
    /// The offsets whose keys go into the offset map. The range is shortened if the map fills up.
    dirty: Range<Offset>,
    offset_map: OffsetMap,
    /// The keys before this offset are in the map.
    mapped_end: Offset,
    change_search: ChangeSearch,
    /// The segment that is being written.
    draft: Option<Draft>,
    /// The first step runs this, to fill `aborts`.
    abort_lookup: Option<AbortLookup>,
    /// The first offset of each aborted transaction, by producer and marker offset.
    aborts: BTreeMap<(ProducerId, Offset), Offset>,
    /// This pass removes the tombstones and transaction markers before this offset.
    expired_tombstones_end: Offset,
    /// The base offsets of the batches that producers may still retry. Their headers stay even if all their records are
    /// removed, so that a follower that copies the log can recognize the retries too.
    retriable_batches: BTreeSet<Offset>,
    /// Whether the dirty range had a tombstone or a marker, whose `delete.retention.ms` starts with this pass.
    has_kept_new_tombstones: bool,
    current_offset: Offset,
    io_bytes: u64,
    now_ms: i64,
}

/// Whether the segment's first batch is older than `max.compaction.lag.ms`. A segment that recovery loaded without
/// reading has no known first timestamp, and counts as dating from 1970.
fn exceeds_max_compaction_lag(segment: &Segment, rules: CompactionRules, now_ms: i64) -> bool {
    segment.size > 0 && now_ms.saturating_sub(segment.first_batch_ms.unwrap_or(0)) > rules.max_lag_ms
}

impl CompactionJob {
    /// Rolls the active segment if it has a record older than `max.compaction.lag.ms`, since only rolled segments are
    /// compacted. Returns whether it rolled.
    pub fn roll_if_overdue(log: &mut Log, now_ms: i64) -> DiskResult<bool> {
        let is_overdue = log
            .config
            .compaction
            .zip(log.segments.last())
            .is_some_and(|(rules, active)| exceeds_max_compaction_lag(active, rules, now_ms));
        if is_overdue {
            log.roll(log.end_offset())?;
        }
        Ok(is_overdue)
    }

    /// Plans a compaction pass, or returns `None` if none is due.
    pub fn plan(log: &Log, bounds: CompactionBounds, now_ms: i64) -> Option<Self> {
        let rules = log.config.compaction?;
        let compacted_end = log.cleaner.current.cleaned.compacted_end.max(log.start_offset());
        // A record must not be removed in favour of a later one that an abort, a truncation or a power failure could
        // still undo.
        let safe_end = log.last_stable_offset(bounds.high_watermark).min(log.fully_flushed_end());
        let rolled = log.segments.rolled();
        let is_cleanable = |segment: &Segment| {
            let is_old_enough = rules.min_lag_ms == 0 || segment.age_ms(now_ms) >= rules.min_lag_ms;
            segment.end_offset <= compacted_end || (segment.end_offset <= safe_end && is_old_enough)
        };
        let cleanable = &rolled[..rolled.iter().take_while(|segment| is_cleanable(segment)).count()];
        let dirty = &cleanable[cleanable.partition_point(|segment| segment.end_offset <= compacted_end)..];
        let size = |segments: &[Segment]| segments.iter().map(|segment| segment.size).sum::<u64>() as f64;
        let is_expired = |age: &&TombstoneAge| {
            now_ms.saturating_sub(age.compacted_ms) >= rules.delete_retention_ms && age.until <= bounds.compacted_by_all
        };
        let expired_tombstones_end =
            log.cleaner.current.tombstone_ages.iter().take_while(is_expired).last().map(|age| age.until);
        let is_due = size(dirty) > rules.min_dirty_ratio * size(cleanable)
            || dirty.first().is_some_and(|oldest| exceeds_max_compaction_lag(oldest, rules, now_ms))
            || expired_tombstones_end.is_some();
        let are_untracked_markers_committed = bounds.high_watermark >= log.transactions.tracked_from;
        if !is_due || !are_untracked_markers_committed {
            return None;
        }
        let end_offset = cleanable.last()?.end_offset;
        Some(Self {
            folder: log.folder.clone(),
            config: log.config.clone(),
            epochs: log.epochs.clone(),
            segments: cleanable.iter().cloned().collect(),
            dirty: compacted_end.min(end_offset)..end_offset,
            offset_map: OffsetMap::new(0, 0),
            mapped_end: compacted_end.min(end_offset),
            change_search: ChangeSearch::default(),
            draft: None,
            abort_lookup: Some(log.reader().find_aborted_transactions(Offset(0)..end_offset)),
            aborts: BTreeMap::new(),
            expired_tombstones_end: expired_tombstones_end.unwrap_or_default(),
            retriable_batches: log.producers.retriable_batches().collect(),
            has_kept_new_tombstones: false,
            current_offset: compacted_end,
            io_bytes: 0,
            now_ms,
        })
    }

    /// Records the finished pass in the cleaner checkpoint. Call this after [`RewrittenSegment::replace_in`] for every
    /// segment that it rewrote.
    pub fn finish(&self, log: &mut Log) {
        let checkpoint = &mut log.cleaner.current;
        checkpoint.cleaned.compacted_end = checkpoint.cleaned.compacted_end.max(self.dirty.end);
        checkpoint.removed_tombstones_end = checkpoint.removed_tombstones_end.max(self.expired_tombstones_end);
        checkpoint.tombstone_ages.retain(|age| age.until > self.expired_tombstones_end);
        if self.has_kept_new_tombstones {
            checkpoint.add_tombstone_age(TombstoneAge { until: self.dirty.end, compacted_ms: self.now_ms });
        }
        log.remove_obsolete_aborts();
    }

    /// The size of an offset map that is sure to hold every key of this pass.
    pub fn wanted_map_bytes(&self) -> usize {
        OffsetMap::bytes_for((self.dirty.end - self.dirty.start) as usize)
    }

    /// If the keys do not fit in `bytes`, the pass ends at the first one that does not. `secret` seeds their hash.
    pub fn allocate_offset_map(&mut self, bytes: usize, secret: u128) {
        self.offset_map = OffsetMap::new(bytes, secret);
    }

    /// Does the next part of the pass, and stops at the first batch that takes it past `max_bytes` of reading and
    /// writing. Returns a segment whenever one is complete. Blocks on the disk.
    pub fn run_step(&mut self, max_bytes: u64) -> DiskResult<Option<RewrittenSegment>> {
        if let Some(lookup) = self.abort_lookup.take() {
            let by_marker = |abort: AbortedTxn| ((abort.producer_id, abort.marker_offset), abort.first_offset);
            self.aborts = lookup.run()?.into_iter().map(by_marker).collect();
        }
        let io_limit = self.io_bytes.saturating_add(max_bytes.max(1));
        self.map_keys(io_limit)?;
        if self.mapped_end < self.dirty.end { Ok(None) } else { self.rewrite(io_limit) }
    }

    /// The bytes that the pass has read and written so far.
    pub fn io_bytes(&self) -> u64 {
        self.io_bytes
    }

    /// Goes on finding the last offset of each key in the dirty range, until `io_bytes` reaches `io_limit`.
    fn map_keys(&mut self, io_limit: u64) -> DiskResult<()> {
        for segment in &self.segments {
            if self.mapped_end >= segment.end_offset.min(self.dirty.end) {
                continue;
            }
            self.current_offset = self.mapped_end;
            let damaged = |problem| segment.damage_error(problem);
            for batch in segment.batches_from(self.mapped_end, &self.epochs) {
                let batch = batch?;
                self.mapped_end = batch.header().end_offset();
                self.io_bytes += batch.header().size as u64;
                if !batch.header().is_control() && !self.is_aborted(batch.header()) {
                    for record in batch.records(MAX_STORED_DECOMPRESSED_BYTES).map_err(damaged)?.iter() {
                        let record = record.map_err(damaged)?;
                        let Some(key) = record.key.filter(|_| record.offset >= self.dirty.start) else { continue };
                        let has_fitted = self.offset_map.put(key, record.offset);
                        if !has_fitted {
                            self.dirty.end = record.offset;
                            return Ok(());
                        }
                    }
                }
                if self.io_bytes >= io_limit {
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    /// Whether the batch belongs to an aborted transaction.
    fn is_aborted(&self, header: &BatchHeader) -> bool {
        header.transactional_producer().is_some_and(|producer| {
            let mut ending_later =
                self.aborts.range((producer.id, header.end_offset())..=(producer.id, Offset(i64::MAX)));
            ending_later.next().is_some_and(|(_, &first)| first <= header.base_offset)
        })
    }

    /// The offset at which the last step began to read its latest segment. It locates the damage if that step failed.
    pub fn current_offset(&self) -> Offset {
        self.current_offset
    }

    pub fn is_done(&self) -> bool {
        self.draft.is_none() && self.segments.front().is_none_or(|next| next.base_offset >= self.dirty.end)
    }
}
