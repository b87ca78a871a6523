//! Copying what is to stay of some segments into a new one.

use std::ops::Range;

use floodmark_config::TopicConfig;
use floodmark_host::DiskResult;
use floodmark_wire::records::{Batch, Record};
use floodmark_wire::{LeaderEpoch, Malformed, Offset};

use super::swap::CLEANED_SUFFIX;
use super::{CompactionJob, RewrittenSegment};
use crate::MAX_STORED_DECOMPRESSED_BYTES;
use crate::segment::Segment;

/// All of their files are open while they are replaced.
const MAX_MERGED_SEGMENTS: usize = 64;
const WRITE_BYTES: usize = 256 << 10;

struct SegmentWriter<'a> {
    segment: Segment,
    config: &'a TopicConfig,
    now_ms: i64,
    /// The offsets that the next filler will stand for.
    removed_range: Option<(Range<Offset>, LeaderEpoch)>,
    queued: Vec<Batch>,
    queued_bytes: usize,
}

impl CompactionJob {
    /// Rewrites as many of the next segments as fit in one. `None` if that changes nothing, or is no longer wanted.
    pub fn rewrite_next(&mut self, is_wanted: &dyn Fn() -> bool) -> DiskResult<Option<RewrittenSegment>> {
        let old = Vec::from_iter(self.segments.drain(..self.next_group_size()));
        let Some(first) = old.first() else { return Ok(None) };
        let draft = Segment::with_suffix(&self.resources, &self.directory, first.base_offset, CLEANED_SUFFIX);
        match self.write_compacted_segment(&old, draft.clone(), is_wanted) {
            Ok(Some(new)) => Ok(Some(RewrittenSegment::new(&self.resources, &self.directory, old, new))),
            unused => draft.files().iter().try_for_each(|file| file.remove()).and(unused.map(|_| None)),
        }
    }

    fn next_group_size(&self) -> usize {
        let (mut size, base_offset) = (0, self.segments.front().map(|first| first.base_offset).unwrap_or_default());
        let fits = |segment: &&Segment| {
            let is_first = size == 0;
            size += segment.size;
            let is_addressable = segment.end_offset - base_offset <= i32::MAX.into();
            is_first || size <= self.config.segment_bytes && is_addressable && segment.base_offset < self.dirty.end
        };
        self.segments.iter().take(MAX_MERGED_SEGMENTS).take_while(fits).count()
    }

    fn write_compacted_segment(
        &mut self,
        old: &[Segment],
        draft: Segment,
        is_wanted: &dyn Fn() -> bool,
    ) -> DiskResult<Option<Segment>> {
        draft.create_files()?;
        let (config, epochs, mut has_changed) = (self.config.clone(), self.epochs.clone(), false);
        let mut writer = SegmentWriter {
            segment: draft,
            config: &config,
            now_ms: self.now_ms,
            removed_range: None,
            queued: Vec::new(),
            queued_bytes: 0,
        };
        for segment in old {
            self.current_offset = segment.base_offset;
            for batch in segment.batches_from(segment.base_offset, &epochs) {
                if !is_wanted() {
                    return Ok(None);
                }
                let batch = batch?;
                let (old, kept) = (*batch.header(), self.compact_batch(batch));
                let kept = kept.map_err(|problem| segment.damage_error(problem))?;
                let header = *kept.header();
                has_changed |= header != old;
                match header.is_empty() && !self.retriable_batches.contains(&header.base_offset) {
                    true => writer.skip(header.base_offset..header.end_offset(), header.leader_epoch)?,
                    false => writer.push(kept)?,
                }
            }
        }
        let mut new = writer.finish()?;
        if !has_changed && matches!(old, [only] if only.size == new.size) {
            return Ok(None);
        }
        new.last_append_ms = old.iter().map(Segment::newest_ms).max().unwrap_or(self.now_ms);
        new.files().iter().try_for_each(|file| file.flush())?;
        Ok(Some(new))
    }

    /// What stays of a batch.
    fn compact_batch(&mut self, batch: Batch) -> Result<Batch, Malformed> {
        let header = *batch.header();
        if header.base_offset >= self.dirty.end {
            return Ok(batch);
        }
        let (is_aborted, levels) = (self.is_aborted(&header), self.config.produce.levels);
        let kept = batch.retain(MAX_STORED_DECOMPRESSED_BYTES, levels, |record| match header.is_control() {
            true => self.should_retain_tombstone(record.offset),
            false => !is_aborted && self.should_retain_record(record),
        })?;
        Ok(if header.is_transactional() && !header.is_control() { kept.into_non_transactional() } else { kept })
    }

    /// A record with no key is from before the topic was compacted, and goes, as in Kafka.
    fn should_retain_record(&mut self, record: &Record<'_>) -> bool {
        if record.offset >= self.dirty.end {
            return true;
        }
        let is_last =
            record.key.is_some_and(|key| self.offset_map.last_offset(key).is_none_or(|last| last <= record.offset));
        is_last && (record.value.is_some() || self.should_retain_tombstone(record.offset))
    }

    fn should_retain_tombstone(&mut self, offset: Offset) -> bool {
        self.has_kept_new_tombstones |= self.dirty.contains(&offset);
        offset >= self.expired_tombstones_end
    }
}

impl SegmentWriter<'_> {
    fn skip(&mut self, offsets: Range<Offset>, epoch: LeaderEpoch) -> DiskResult<()> {
        match &mut self.removed_range {
            Some((gap, same)) if *same == epoch => gap.end = offsets.end,
            _ => {
                self.write_empty_batch()?;
                self.removed_range = Some((offsets, epoch));
            }
        }
        Ok(())
    }

    fn push(&mut self, batch: Batch) -> DiskResult<()> {
        self.write_empty_batch()?;
        *self.segment.compacted_records.get_or_insert(0) += batch.header().record_count.max(0) as u64;
        self.queued_bytes += batch.header().size;
        // A copy, since a small batch must not keep all that was read with it in memory.
        self.queued.push(batch.into_own_buffer());
        if self.queued_bytes >= WRITE_BYTES { self.write_queued() } else { Ok(()) }
    }

    fn write_empty_batch(&mut self) -> DiskResult<()> {
        self.removed_range.take().map_or(Ok(()), |(offsets, epoch)| self.push(Batch::empty(offsets, epoch)))
    }

    fn write_queued(&mut self) -> DiskResult<()> {
        self.queued_bytes = 0;
        self.segment.append(&std::mem::take(&mut self.queued), self.config, self.now_ms)
    }

    fn finish(mut self) -> DiskResult<Segment> {
        self.write_empty_batch()?;
        self.write_queued()?;
        self.segment.index_max_timestamp();
        self.segment.offset_index.write_pending().and_then(|()| self.segment.time_index.write_pending())?;
        Ok(self.segment)
    }
}
