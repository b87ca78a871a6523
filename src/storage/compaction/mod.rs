//! Compaction: keeping only the last record of each key.
//!
//! A pass notes the last offset of each key in the part of the log that is new, and then rewrites the segments up to
//! there, a few at a time. Where whole batches go, a filler with no records takes their offsets. So a compacted log has
//! no gaps, every epoch still begins with a batch, and recovery and followers can check it like any other.
//!
//! A pass also settles transactions: aborted records go, and committed ones become plain records. From then on a marker
//! is like a tombstone, needed only by the replicas that have not come as far.

mod offset_map;
mod rewrite;
pub(crate) mod swap;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use floodmark_config::{CompactionRules, TopicConfig};
use floodmark_host::DiskResult;
use floodmark_wire::records::BatchHeader;
use floodmark_wire::{Offset, ProducerId};

use offset_map::OffsetMap;
pub use swap::RewrittenSegment;

use crate::MAX_STORED_DECOMPRESSED_BYTES;
use crate::cleaner_checkpoint::TombstoneAge;
use crate::epochs::LeaderEpochCache;
use crate::segment::Segment;
use crate::{AbortLookup, Log, LogResources};

#[derive(Clone, Copy, Debug)]
pub struct CompactionBounds {
    pub high_watermark: Offset,
    /// No replica, live or not, has two records of a key before this. Until then one may need a tombstone from here.
    pub compacted_by_all: Offset,
}

/// One pass. It works without the log, which must not lose a segment to retention meanwhile.
#[must_use]
pub struct CompactionJob {
    resources: Arc<LogResources>,
    directory: PathBuf,
    config: Arc<TopicConfig>,
    epochs: LeaderEpochCache,
    /// Those still to be rewritten.
    segments: VecDeque<Segment>,
    /// The offsets whose keys are noted, or are to be.
    dirty: Range<Offset>,
    offset_map: OffsetMap,
    abort_lookup: AbortLookup,
    /// Where each aborted transaction begins, by its producer and its marker. The first step looks them up.
    aborts: BTreeMap<(ProducerId, Offset), Offset>,
    expired_tombstones_end: Offset,
    /// The batches that producers may retry. Their headers stay, so that a follower can learn of them.
    retriable_batches: BTreeSet<Offset>,
    has_kept_new_tombstones: bool,
    current_offset: Offset,
    now_ms: i64,
}

impl Log {
    /// Begins a new segment if the active one has a record that `max.compaction.lag.ms` wants compacted.
    pub fn roll_if_compaction_overdue(&mut self, now_ms: i64) -> DiskResult<bool> {
        let is_overdue = self
            .config
            .compaction
            .zip(self.segments.last())
            .is_some_and(|(rules, active)| exceeds_max_compaction_lag(active, rules, now_ms));
        if is_overdue { self.roll(self.end_offset()).map(|()| true) } else { Ok(false) }
    }

    /// `None` unless a pass is due.
    pub fn plan_compaction(&self, bounds: CompactionBounds, now_ms: i64) -> Option<CompactionJob> {
        let (rules, compacted_end) =
            (self.config.compaction?, self.cleaner_checkpoint.cleaned.compacted_end.max(self.start_offset()));
        // A record must not give way to one that an abort, a truncation or a power loss could still take.
        let (safe_end, (_active, rolled)) =
            (self.last_stable_offset(bounds.high_watermark).min(self.fully_flushed_end()), self.segments.split_last()?);
        let is_ripe = |segment: &Segment| {
            let is_old_enough = rules.min_lag_ms == 0 || segment.age_ms(now_ms) >= rules.min_lag_ms;
            segment.end_offset <= compacted_end || segment.end_offset <= safe_end && is_old_enough
        };
        let ripe = &rolled[..rolled.iter().take_while(|segment| is_ripe(segment)).count()];
        let dirty = &ripe[ripe.partition_point(|segment| segment.end_offset <= compacted_end)..];
        let size = |segments: &[Segment]| segments.iter().map(|segment| segment.size).sum::<u64>() as f64;
        let is_expired = |age: &&TombstoneAge| {
            now_ms.saturating_sub(age.compacted_ms) >= rules.delete_retention_ms && age.until <= bounds.compacted_by_all
        };
        let tombstones_end =
            self.cleaner_checkpoint.tombstone_ages.iter().take_while(is_expired).last().map(|age| age.until);
        let is_due = size(dirty) > rules.min_dirty_ratio * size(ripe)
            || dirty.first().is_some_and(|oldest| exceeds_max_compaction_lag(oldest, rules, now_ms))
            || tombstones_end.is_some();
        let end_offset =
            ripe.last().filter(|_| is_due && bounds.high_watermark >= self.transactions.tracked_from)?.end_offset;
        Some(CompactionJob {
            resources: self.resources.clone(),
            directory: self.directory.clone(),
            config: self.config.clone(),
            epochs: self.epochs.clone(),
            segments: ripe.iter().cloned().collect(),
            dirty: compacted_end.min(end_offset)..end_offset,
            offset_map: OffsetMap::new(0, 0, 0),
            abort_lookup: self.find_aborted_transactions(Offset(0)..end_offset),
            aborts: BTreeMap::new(),
            expired_tombstones_end: tombstones_end.unwrap_or_default(),
            retriable_batches: self.producers.retriable_batches().collect(),
            has_kept_new_tombstones: false,
            current_offset: compacted_end,
            now_ms,
        })
    }

    /// For once all that the pass has rewritten is adopted.
    pub fn finish_compaction(&mut self, pass: &CompactionJob) {
        self.cleaner_checkpoint.cleaned.compacted_end =
            self.cleaner_checkpoint.cleaned.compacted_end.max(pass.dirty.end);
        self.remove_obsolete_aborts();
        self.cleaner_checkpoint.removed_tombstones_end =
            self.cleaner_checkpoint.removed_tombstones_end.max(pass.expired_tombstones_end);
        self.cleaner_checkpoint.tombstone_ages.retain(|age| age.until > pass.expired_tombstones_end);
        if pass.has_kept_new_tombstones {
            self.cleaner_checkpoint
                .add_tombstone_age(TombstoneAge { until: pass.dirty.end, compacted_ms: pass.now_ms });
        }
    }

    /// Whether any record may have given way to a later one.
    pub fn may_be_compacted(&self) -> bool {
        self.config.compaction.is_some() || self.empty_batches_end > Offset(0)
    }

    /// A copy of this log that ends before this offset has missed tombstones which it can no longer fetch.
    pub fn removed_tombstones_end(&self) -> Offset {
        self.cleaner_checkpoint.removed_tombstones_end
    }

    pub fn compacted_end(&self) -> Offset {
        self.cleaner_checkpoint.cleaned.compacted_end
    }
}

/// A segment from an earlier life has no known start, and is taken to be as old as can be.
fn exceeds_max_compaction_lag(segment: &Segment, rules: CompactionRules, now_ms: i64) -> bool {
    segment.size > 0 && now_ms.saturating_sub(segment.first_batch_ms.unwrap_or(0)) > rules.max_lag_ms
}

impl CompactionJob {
    /// The first step. If the keys do not fit in `max_bytes`, the pass ends where they stop fitting.
    pub fn build_offset_map(&mut self, max_bytes: usize, secret: u128, is_wanted: &dyn Fn() -> bool) -> DiskResult<()> {
        let aborts = self.abort_lookup.run()?;
        self.aborts =
            aborts.iter().map(|abort| ((abort.producer_id, abort.marker_offset), abort.first_offset)).collect();
        let Range { start, end } = self.dirty;
        self.offset_map = OffsetMap::new((end - start) as usize, max_bytes, secret);
        for segment in self.segments.iter().filter(|segment| segment.end_offset > start) {
            self.current_offset = start.max(segment.base_offset);
            for batch in segment.batches_from(self.current_offset, &self.epochs).take_while(|_| is_wanted()) {
                let (batch, damaged) = (batch?, |problem| segment.damage_error(problem));
                if batch.header().is_control() || self.is_aborted(batch.header()) {
                    continue;
                }
                for record in batch.records(MAX_STORED_DECOMPRESSED_BYTES).map_err(damaged)?.iter() {
                    let record = record.map_err(damaged)?;
                    if record.offset >= start && record.key.is_some_and(|key| !self.offset_map.put(key, record.offset))
                    {
                        self.dirty.end = record.offset;
                        return Ok(());
                    }
                }
            }
        }
        Ok(())
    }

    fn is_aborted(&self, header: &BatchHeader) -> bool {
        header.transactional_producer().is_some_and(|producer| {
            let mut ending_later =
                self.aborts.range((producer.id, header.end_offset())..=(producer.id, Offset(i64::MAX)));
            ending_later.next().is_some_and(|(_, &first)| first <= header.base_offset)
        })
    }

    /// Where the last step was reading, for when it has come upon damage.
    pub fn current_offset(&self) -> Offset {
        self.current_offset
    }

    pub fn is_done(&self) -> bool {
        self.segments.front().is_none_or(|next| next.base_offset >= self.dirty.end)
    }
}
