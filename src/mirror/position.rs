//! Finding where a copy ends, and checking that the source still has the records that were copied last.
//!
//! A copy has its own leader epochs, so the check compares records rather than epochs. One check per leader epoch is
//! enough: a source can be truncated only when its epoch changes, and every fetch names the epoch in which the check
//! was made, so it fails after a change.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use floodmark_client::{Client, ClientError, ConsumerRecord, LogBoundary, PartitionAtLeader};
use floodmark_wire::records::{Batch, MAX_MIRRORED_OFFSETS};
use floodmark_wire::{ApiError, ErrorCode};

use crate::MirrorError::{Conflict, Source, Target};
use crate::{Mirror, Result};

const SCAN_FETCH_BYTES: i32 = 64 << 10;

/// A source partition and its copy at the target, each with its current leader.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PartitionPair {
    pub source: PartitionAtLeader,
    pub target: PartitionAtLeader,
    /// Whether the source topic's `cleanup.policy` includes `compact`.
    pub is_compacted: bool,
    /// How long the source keeps a tombstone.
    pub delete_retention_ms: i64,
}

/// The start and end offsets of a source partition and of its copy, as last seen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CopyPosition {
    pub target_start: i64,
    pub target_end: i64,
    pub source_start: i64,
    /// The source's high watermark, which includes any open transaction.
    pub source_end: i64,
    /// The timestamp of the copy's last record, when the position was looked up.
    pub last_timestamp: Option<i64>,
}

impl CopyPosition {
    /// The first offset that is still to be fetched from the source.
    pub fn next_fetch_offset(&self) -> i64 {
        self.target_end.max(self.source_start)
    }

    /// The number of offsets still to copy. It is 0 only when the copy ends where the source does.
    pub fn lag(&self) -> i64 {
        let to_fetch = self.source_end - self.next_fetch_offset();
        // If the source has deleted all that remains, there is nothing to fetch, but the copy's end must still advance.
        let is_behind = self.target_end < self.source_end;
        to_fetch.max(is_behind.into())
    }

    /// Returns a warning if the source has deleted records before they could be copied.
    pub fn describe_loss(&self, pair: &PartitionPair) -> Option<String> {
        let Self { target_end, source_start, .. } = *self;
        // A new copy advances from 0 to its source's start in steps of this size. That is not a loss.
        let is_new_copy = target_end % MAX_MIRRORED_OFFSETS == 0;
        if target_end >= source_start || is_new_copy {
            return None;
        }
        let last_lost = source_start - 1;
        let topic_partition = &pair.source.topic_partition;
        Some(format!("offsets {target_end} to {last_lost} of {topic_partition} were deleted before they were copied"))
    }
}

impl Mirror {
    /// Looks up the offsets of a partition and its copy. Fails with a conflict if the copy is longer than the source,
    /// or ends with different records.
    pub(crate) async fn find_copy_position(&self, pair: &PartitionPair) -> Result<CopyPosition> {
        let target_offset =
            async |boundary| self.target.fetch_boundary_offset(&pair.target, boundary).await.map_err(Target);
        let source_offset =
            async |boundary| self.source.fetch_boundary_offset(&pair.source, boundary).await.map_err(Source);
        let target_start = target_offset(LogBoundary::LogStart).await?;
        let target_end = target_offset(LogBoundary::HighWatermark).await?;
        let source_start = source_offset(LogBoundary::LogStart).await?;
        let stable_end = source_offset(LogBoundary::LastStableOffset).await?;
        if stable_end < target_end {
            return Err(divergence_error(pair, format!("ends at offset {stable_end}, and its copy at {target_end}")));
        }
        let overlap = target_start.max(source_start)..target_end;
        let last_records = fetch_last_records(&self.target, &pair.target, overlap.clone()).await.map_err(Target)?;
        let last_timestamp = last_records.last().map(|record| record.timestamp);
        self.compare_log_tails(pair, last_records, overlap).await?;
        let source_end = source_offset(LogBoundary::HighWatermark).await?;
        Ok(CopyPosition { target_start, target_end, source_start, source_end, last_timestamp })
    }

    /// Compares the two logs from the copy's `last_records` to the end of `overlap`. In a compacted topic, either log
    /// may have compacted away records that the other still has.
    async fn compare_log_tails(
        &self,
        pair: &PartitionPair,
        last_records: Vec<ConsumerRecord>,
        overlap: Range<i64>,
    ) -> Result<()> {
        let mut target_records = BTreeMap::from_iter(last_records.into_iter().map(|record| (record.offset, record)));
        let compared = target_records.keys().next().copied().unwrap_or(overlap.start)..overlap.end;
        let differs_at = |offset| Err(divergence_error(pair, format!("differs from its copy at offset {offset}")));
        let mut scanner = BatchScanner { client: &self.source, partition: &pair.source, remaining: compared.clone() };
        // The offsets of source records that the copy lacks, by key. An entry is removed when a later record with the
        // same key shows that the copy could have compacted it away.
        let mut missing_in_target = BTreeMap::new();
        while let Some(batches) = scanner.next_batches(pair.is_compacted).await.map_err(Source)? {
            for batch in batches {
                for source_record in records_in_range(&batch, &pair.source, &compared).map_err(Source)? {
                    missing_in_target.remove(&source_record.key);
                    match target_records.remove(&source_record.offset) {
                        Some(target_record) if target_record == source_record => {}
                        None if pair.is_compacted => {
                            // Compaction can remove a tombstone or a record without a key even if no later record
                            // replaces it.
                            if source_record.key.is_some() && source_record.value.is_some() {
                                missing_in_target.insert(source_record.key, source_record.offset);
                            }
                        }
                        _ => return differs_at(source_record.offset),
                    }
                }
            }
        }
        // Records that only the copy has are a difference, unless the source may have compacted them away.
        let only_in_target = target_records.into_keys().filter(|_| !pair.is_compacted);
        match missing_in_target.into_values().chain(only_in_target).min() {
            Some(first_difference) => differs_at(first_difference),
            None => Ok(()),
        }
    }
}

/// Builds the conflict for a source partition that no longer matches its copy. `finding` continues a sentence that
/// starts with the partition's name.
pub fn divergence_error(pair: &PartitionPair, finding: String) -> crate::MirrorError {
    Conflict(format!(
        "{} {finding}: the source was truncated, or the target holds other data",
        pair.source.topic_partition
    ))
}

/// Returns the records of the last batch in `range` that is not empty. Searches backwards in steps that double, because
/// a run of offsets without records can be long.
async fn fetch_last_records(
    client: &Client,
    partition: &PartitionAtLeader,
    range: Range<i64>,
) -> std::result::Result<Vec<ConsumerRecord>, ClientError> {
    let mut until = range.end;
    let mut step = 1i64;
    while until > range.start {
        let from = range.start.max(until - step);
        let mut last = None;
        let mut scanner = BatchScanner { client, partition, remaining: from..until };
        while let Some(mut batches) = scanner.next_batches(false).await? {
            last = batches.pop().or(last);
        }
        if let Some(batch) = last {
            return records_in_range(&batch, partition, &range);
        }
        until = from;
        step = step.saturating_mul(2);
    }
    Ok(Vec::new())
}

fn records_in_range(
    batch: &Batch,
    partition: &PartitionAtLeader,
    range: &Range<i64>,
) -> std::result::Result<Vec<ConsumerRecord>, ClientError> {
    let mut records = ConsumerRecord::decode_batch(batch, partition.topic_partition.partition)?;
    records.retain(|record| range.contains(&record.offset));
    Ok(records)
}

/// Fetches the committed batches that overlap a range of offsets.
struct BatchScanner<'a> {
    client: &'a Client,
    partition: &'a PartitionAtLeader,
    remaining: Range<i64>,
}

impl BatchScanner<'_> {
    /// Returns the next fetch's batches, or `None` at the end of the range. A fetch that returns nothing is a retriable
    /// error, unless `may_end_early` is set because compaction may have removed the log's last batches.
    async fn next_batches(&mut self, may_end_early: bool) -> std::result::Result<Option<Vec<Batch>>, ClientError> {
        if self.remaining.is_empty() {
            return Ok(None);
        }
        let requested = [(self.partition, self.remaining.start)];
        let mut fetched = self.client.fetch_batches(&requested, SCAN_FETCH_BYTES, Duration::ZERO).await?.remove(0)?;
        match fetched.next_offset.filter(|&end| end > self.remaining.start) {
            Some(end) => self.remaining.start = end,
            None if may_end_early => return Ok(None),
            None => {
                let problem = format!(
                    "{} returned no records at offset {}",
                    self.partition.topic_partition, self.remaining.start
                );
                return Err(ApiError::new(ErrorCode::RequestTimedOut, problem).into());
            }
        }
        fetched.batches.retain(|batch| batch.header().base_offset.0 < self.remaining.end);
        Ok(Some(fetched.batches))
    }
}
