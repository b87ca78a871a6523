//! The second half of a compaction pass: copies the records that are retained from a group of segments into a new one.

use std::ops::Range;
use std::sync::Arc;

use floodmark_config::TopicConfig;
use floodmark_host::{DiskError, DiskResult};
use floodmark_wire::records::{Batch, BatchHeader, Record};
use floodmark_wire::{LeaderEpoch, Malformed, Offset};

use super::swap::CLEANED_SUFFIX;
use super::{CompactionJob, RewrittenSegment};
use crate::MAX_STORED_DECOMPRESSED_BYTES;
use crate::segment::Segment;

/// The most segments that are merged into one. All of their files are held open while they are replaced.
const MAX_MERGED_SEGMENTS: usize = 64;
/// How much is queued in memory before it is written.
const WRITE_BYTES: usize = 256 << 10;

/// A compacted segment that is partly written.
pub(super) struct Draft {
    /// The segments that it is to replace.
    old: Vec<Segment>,
    writer: SegmentWriter,
    /// The batches of `old` before this offset have been compacted.
    copied_end: Offset,
}

/// How far a segment that may need no rewrite has been checked.
#[derive(Clone, Copy, Default)]
pub(super) struct ChangeSearch {
    /// Compaction would leave the batches before this offset as they are.
    unchanged_end: Offset,
    /// The leader epoch of the last of those, if it is an empty batch that the next one could be merged with.
    mergeable_epoch: Option<LeaderEpoch>,
}

/// Writes a compacted segment, with an empty batch in place of each run of removed batches in one leader epoch.
struct SegmentWriter {
    segment: Segment,
    config: Arc<TopicConfig>,
    now_ms: i64,
    /// The offsets and leader epoch of the run of removed batches that the next empty batch will stand for.
    removed_range: Option<(Range<Offset>, LeaderEpoch)>,
    queued: Vec<Batch>,
    queued_bytes: usize,
}

enum DraftProgress {
    Unfinished,
    Finished,
}

/// Removes a draft's files, and returns `error`. If that fails too, the next recovery removes them.
fn discard_after_error<T>(draft: &Segment, error: DiskError) -> DiskResult<T> {
    drop(draft.remove_files());
    Err(error)
}

impl CompactionJob {
    /// Goes on rewriting as many of the next segments as fit in one, until `io_bytes` reaches `io_limit`. Returns the
    /// new segment once it is complete.
    pub(super) fn rewrite(&mut self, io_limit: u64) -> DiskResult<Option<RewrittenSegment>> {
        let mut draft = match self.draft.take() {
            Some(draft) => draft,
            None if self.is_done() || !self.needs_rewrite(io_limit)? => return Ok(None),
            None => self.begin_draft(),
        };
        match self.extend_draft(&mut draft, io_limit) {
            Ok(DraftProgress::Unfinished) => {
                self.draft = Some(draft);
                Ok(None)
            }
            Ok(DraftProgress::Finished) => {
                let mut new = draft.writer.segment;
                new.last_append_ms = draft.old.iter().map(Segment::newest_ms).max().unwrap_or(self.now_ms);
                let flushed = new.files().into_iter().try_for_each(|file| file.flush());
                match flushed {
                    Ok(()) => Ok(Some(RewrittenSegment::new(&self.folder, draft.old, new))),
                    Err(error) => discard_after_error(&new, error),
                }
            }
            Err(error) => discard_after_error(&draft.writer.segment, error),
        }
    }

    /// Whether the next group of segments is known to need a rewrite. A single segment is first only read, and is
    /// passed over if compaction would leave it as it is. False also if `io_bytes` reaches `io_limit` before that is
    /// known.
    fn needs_rewrite(&mut self, io_limit: u64) -> DiskResult<bool> {
        if self.next_group_size() > 1 {
            return Ok(true);
        }
        let segment = self.segments[0].clone();
        let epochs = self.epochs.clone();
        let mut search = std::mem::take(&mut self.change_search);
        self.current_offset = segment.base_offset.max(search.unchanged_end);
        for batch in segment.batches_from(self.current_offset, &epochs) {
            let batch = batch?;
            let header = *batch.header();
            self.io_bytes += header.size as u64;
            let compacted = self.compact_batch(batch).map_err(|problem| segment.damage_error(problem))?;
            let mergeable_epoch = self.is_removable(&header).then_some(header.leader_epoch);
            if *compacted.header() != header || (mergeable_epoch.is_some() && mergeable_epoch == search.mergeable_epoch)
            {
                return Ok(true);
            }
            search = ChangeSearch { unchanged_end: header.end_offset(), mergeable_epoch };
            if self.io_bytes >= io_limit {
                self.change_search = search;
                return Ok(false);
            }
        }
        self.segments.pop_front();
        Ok(false)
    }

    /// Whether a batch has no records left, and no producer can retry it.
    fn is_removable(&self, header: &BatchHeader) -> bool {
        header.is_empty() && !self.retriable_batches.contains(&header.base_offset)
    }

    /// Removes the files of the segment that was being written, if there is one. Blocks on the disk.
    pub fn abandon(&mut self) -> DiskResult<()> {
        self.draft.take().map_or(Ok(()), |draft| draft.writer.segment.remove_files())
    }

    /// Takes the next group of segments, of which there must be one. The draft has no files yet.
    fn begin_draft(&mut self) -> Draft {
        let old = Vec::from_iter(self.segments.drain(..self.next_group_size()));
        let base_offset = old[0].base_offset;
        let writer = SegmentWriter {
            segment: Segment::with_suffix(&self.folder.resources, &self.folder.path, base_offset, CLEANED_SUFFIX),
            config: self.config.clone(),
            now_ms: self.now_ms,
            removed_range: None,
            queued: Vec::new(),
            queued_bytes: 0,
        };
        Draft { old, writer, copied_end: base_offset }
    }

    /// How many of the next segments are merged into one.
    fn next_group_size(&self) -> usize {
        let base_offset = self.segments.front().map(|first| first.base_offset).unwrap_or_default();
        let mut size = 0;
        let mut count = 0;
        for segment in self.segments.iter().take(MAX_MERGED_SEGMENTS) {
            let is_first = size == 0;
            size += segment.size;
            let is_addressable = segment.end_offset - base_offset <= i32::MAX.into();
            let fits = size <= self.config.segment_bytes && is_addressable && segment.base_offset < self.dirty.end;
            if !is_first && !fits {
                break;
            }
            count += 1;
        }
        count
    }

    /// Copies the next retained records into `draft`.
    fn extend_draft(&mut self, draft: &mut Draft, io_limit: u64) -> DiskResult<DraftProgress> {
        let Draft { old, writer, copied_end } = draft;
        if *copied_end == writer.segment.base_offset {
            writer.segment.create_files()?;
        }
        let epochs = self.epochs.clone();
        for segment in old.iter() {
            self.current_offset = segment.base_offset.max(*copied_end);
            for batch in segment.batches_from(self.current_offset, &epochs) {
                let batch = batch?;
                let old_header = *batch.header();
                let compacted = self.compact_batch(batch).map_err(|problem| segment.damage_error(problem))?;
                let header = *compacted.header();
                *copied_end = old_header.end_offset();
                self.io_bytes += old_header.size as u64;
                if self.is_removable(&header) {
                    writer.skip(header.base_offset..header.end_offset(), header.leader_epoch)?;
                } else {
                    self.io_bytes += header.size as u64;
                    writer.push(compacted)?;
                }
                if self.io_bytes >= io_limit {
                    // One fsync of a whole segment would hold up every producer's fsync on the same disk.
                    writer.segment.log_file.flush()?;
                    return Ok(DraftProgress::Unfinished);
                }
            }
        }
        writer.finish()?;
        Ok(DraftProgress::Finished)
    }

    /// Returns the batch with only its retained records. A transactional batch becomes a plain one.
    fn compact_batch(&mut self, batch: Batch) -> Result<Batch, Malformed> {
        let header = *batch.header();
        if header.base_offset >= self.dirty.end {
            return Ok(batch);
        }
        let is_aborted = self.is_aborted(&header);
        let levels = self.config.produce.levels;
        let compacted = batch.retain(MAX_STORED_DECOMPRESSED_BYTES, levels, |record| {
            if header.is_control() {
                self.should_retain_tombstone(record.offset)
            } else {
                !is_aborted && self.should_retain_record(record)
            }
        })?;
        Ok(if header.is_transactional() && !header.is_control() {
            compacted.into_non_transactional()
        } else {
            compacted
        })
    }

    /// Whether a record is the last of its key, and not an expired tombstone. A record without a key dates from before
    /// the topic was compacted, and is removed, as in Kafka.
    fn should_retain_record(&mut self, record: &Record<'_>) -> bool {
        if record.offset >= self.dirty.end {
            return true;
        }
        let is_last =
            record.key.is_some_and(|key| self.offset_map.last_offset(key).is_none_or(|last| last <= record.offset));
        is_last && (record.value.is_some() || self.should_retain_tombstone(record.offset))
    }

    /// Whether the tombstone or marker at `offset` has yet to expire. Also records that the pass has met a new one.
    fn should_retain_tombstone(&mut self, offset: Offset) -> bool {
        self.has_kept_new_tombstones |= self.dirty.contains(&offset);
        offset >= self.expired_tombstones_end
    }
}

impl SegmentWriter {
    /// Adds a removed batch to the current run, or starts a new run if its leader epoch differs.
    fn skip(&mut self, offsets: Range<Offset>, epoch: LeaderEpoch) -> DiskResult<()> {
        match &mut self.removed_range {
            Some((removed, removed_epoch)) if *removed_epoch == epoch => removed.end = offsets.end,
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
        // Copy the batch, or a small one would keep the whole read-ahead buffer in memory.
        self.queued.push(batch.into_own_buffer());
        if self.queued_bytes >= WRITE_BYTES { self.write_queued() } else { Ok(()) }
    }

    /// Queues an empty batch for the current run of removed batches, if there is one.
    fn write_empty_batch(&mut self) -> DiskResult<()> {
        if let Some((offsets, epoch)) = self.removed_range.take() {
            self.push(Batch::empty(offsets, epoch))?;
        }
        Ok(())
    }

    fn write_queued(&mut self) -> DiskResult<()> {
        self.queued_bytes = 0;
        self.segment.append(&std::mem::take(&mut self.queued), &self.config, self.now_ms)
    }

    fn finish(&mut self) -> DiskResult<()> {
        self.write_empty_batch()?;
        self.write_queued()?;
        self.segment.index_max_timestamp();
        self.segment.offset_index.write_pending()?;
        self.segment.time_index.write_pending()
    }
}
