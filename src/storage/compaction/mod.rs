//! Compaction: keeping only the last record of each key.
//!
//! A pass notes the last offset of each key in the part of the log that is new, and then rewrites the segments up to
//! there, a few at a time. Where whole batches go, a filler with no records takes their offsets. So a compacted log has
//! no gaps, every epoch still begins with a batch, and recovery and followers can check it like any other.
//!
//! A pass also settles transactions: aborted records go, and committed ones become plain records. From then on a marker
//! is like a tombstone, needed only by the replicas that have not come as far.

mod keys;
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

use keys::Keys;
pub use swap::Rewritten;

use crate::ONCE_ACCEPTED;
use crate::epochs::Epochs;
use crate::marks::TombstoneAge;
use crate::segment::Segment;
use crate::{AbortLookup, Log, Resources};

#[derive(Clone, Copy, Debug)]
pub struct CompactionBounds {
    pub high_watermark: Offset,
    /// No replica, live or not, has two records of a key before this. Until then one may need a tombstone from here.
    pub compacted_by_all: Offset,
}

/// One pass. It works without the log, which must not lose a segment to retention meanwhile.
#[must_use]
pub struct Compaction {
    resources: Arc<Resources>,
    directory: PathBuf,
    config: Arc<TopicConfig>,
    epochs: Epochs,
    /// Those still to be rewritten.
    segments: VecDeque<Segment>,
    /// The offsets whose keys are noted, or are to be.
    dirty: Range<Offset>,
    keys: Keys,
    abort_lookup: AbortLookup,
    /// Where each aborted transaction begins, by its producer and its marker. The first step looks them up.
    aborts: BTreeMap<(ProducerId, Offset), Offset>,
    tombstones_end: Offset,
    /// The batches that producers may retry. Their headers stay, so that a follower can learn of them.
    retriable: BTreeSet<Offset>,
    has_kept_new_tombstones: bool,
    position: Offset,
    now_ms: i64,
}

impl Log {
    /// Begins a new segment if the active one has a record that `max.compaction.lag.ms` wants compacted.
    pub fn roll_if_overdue(&mut self, now_ms: i64) -> DiskResult<bool> {
        let is_overdue = self
            .config
            .compaction
            .zip(self.segments.last())
            .is_some_and(|(rules, active)| is_overdue(active, rules, now_ms));
        if is_overdue { self.roll(self.end_offset()).map(|()| true) } else { Ok(false) }
    }

    /// `None` unless a pass is due.
    pub fn plan_compaction(&self, bounds: CompactionBounds, now_ms: i64) -> Option<Compaction> {
        let (rules, compacted_end) =
            (self.config.compaction?, self.marks.cleaned.compacted_end.max(self.start_offset()));
        // A record must not give way to one that an abort, a truncation or a power loss could still take.
        let (safe_end, (_active, rolled)) =
            (self.last_stable_offset(bounds.high_watermark).min(self.fully_synced_end()), self.segments.split_last()?);
        let is_ripe = |segment: &Segment| {
            let is_old_enough = rules.min_lag_ms == 0 || segment.age_ms(now_ms) >= rules.min_lag_ms;
            segment.end_offset <= compacted_end || segment.end_offset <= safe_end && is_old_enough
        };
        let ripe = &rolled[..rolled.iter().take_while(|segment| is_ripe(segment)).count()];
        let dirty = &ripe[ripe.partition_point(|segment| segment.end_offset <= compacted_end)..];
        let size = |segments: &[Segment]| segments.iter().map(|segment| segment.size).sum::<u64>() as f64;
        let is_expired = |age: &&TombstoneAge| {
            now_ms.saturating_sub(age.compacted_ms) >= rules.tombstone_ms && age.until <= bounds.compacted_by_all
        };
        let tombstones_end = self.marks.tombstone_ages.iter().take_while(is_expired).last().map(|age| age.until);
        let is_due = size(dirty) > rules.min_dirty_ratio * size(ripe)
            || dirty.first().is_some_and(|oldest| is_overdue(oldest, rules, now_ms))
            || tombstones_end.is_some();
        let end_offset =
            ripe.last().filter(|_| is_due && bounds.high_watermark >= self.outcomes.recent_from)?.end_offset;
        Some(Compaction {
            resources: self.resources.clone(),
            directory: self.directory.clone(),
            config: self.config.clone(),
            epochs: self.epochs.clone(),
            segments: ripe.iter().cloned().collect(),
            dirty: compacted_end.min(end_offset)..end_offset,
            keys: Keys::new(0, 0, 0),
            abort_lookup: self.aborts_among(Offset(0)..end_offset),
            aborts: BTreeMap::new(),
            tombstones_end: tombstones_end.unwrap_or_default(),
            retriable: self.producers.retriable_batches().collect(),
            has_kept_new_tombstones: false,
            position: compacted_end,
            now_ms,
        })
    }

    /// For once all that the pass has rewritten is adopted.
    pub fn finish_compaction(&mut self, pass: &Compaction) {
        self.marks.cleaned.compacted_end = self.marks.cleaned.compacted_end.max(pass.dirty.end);
        self.forget_settled_aborts();
        self.marks.removed_tombstones_end = self.marks.removed_tombstones_end.max(pass.tombstones_end);
        self.marks.tombstone_ages.retain(|age| age.until > pass.tombstones_end);
        if pass.has_kept_new_tombstones {
            self.marks.note_tombstones(TombstoneAge { until: pass.dirty.end, compacted_ms: pass.now_ms });
        }
    }

    /// Whether any record may have given way to a later one.
    pub fn may_be_compacted(&self) -> bool {
        self.config.compaction.is_some() || self.fillers_end > Offset(0)
    }

    /// A copy of this log that ends before this offset has missed tombstones which it can no longer fetch.
    pub fn removed_tombstones_end(&self) -> Offset {
        self.marks.removed_tombstones_end
    }

    pub fn compacted_end(&self) -> Offset {
        self.marks.cleaned.compacted_end
    }
}

/// A segment from an earlier life has no known start, and is taken to be as old as can be.
fn is_overdue(segment: &Segment, rules: CompactionRules, now_ms: i64) -> bool {
    segment.size > 0 && now_ms.saturating_sub(segment.started_ms.unwrap_or(0)) > rules.max_lag_ms
}

impl Compaction {
    /// The first step. If the keys do not fit in `max_bytes`, the pass ends where they stop fitting.
    pub fn note_keys(&mut self, max_bytes: usize, secret: u128, is_wanted: &dyn Fn() -> bool) -> DiskResult<()> {
        let aborts = self.abort_lookup.run()?;
        self.aborts = aborts.iter().map(|abort| ((abort.producer, abort.marker), abort.first)).collect();
        let Range { start, end } = self.dirty;
        self.keys = Keys::new((end - start) as usize, max_bytes, secret);
        for segment in self.segments.iter().filter(|segment| segment.end_offset > start) {
            self.position = start.max(segment.base_offset);
            for batch in segment.batches_from(self.position, &self.epochs).take_while(|_| is_wanted()) {
                let (batch, damaged) = (batch?, |problem| segment.damaged(problem));
                if batch.header().is_control() || self.is_aborted(batch.header()) {
                    continue;
                }
                for record in batch.records(ONCE_ACCEPTED).map_err(damaged)?.iter() {
                    let record = record.map_err(damaged)?;
                    if record.offset >= start && record.key.is_some_and(|key| !self.keys.put(key, record.offset)) {
                        self.dirty.end = record.offset;
                        return Ok(());
                    }
                }
            }
        }
        Ok(())
    }

    fn is_aborted(&self, header: &BatchHeader) -> bool {
        header.transaction().is_some_and(|producer| {
            let mut ending_later =
                self.aborts.range((producer.id, header.end_offset())..=(producer.id, Offset(i64::MAX)));
            ending_later.next().is_some_and(|(_, &first)| first <= header.base_offset)
        })
    }

    /// Where the last step was reading, for when it has come upon damage.
    pub fn position(&self) -> Offset {
        self.position
    }

    pub fn is_done(&self) -> bool {
        self.segments.front().is_none_or(|next| next.base_offset >= self.dirty.end)
    }
}
