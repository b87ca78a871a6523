//! Where a copy ends, and whether the source still has there what was copied.
//!
//! A copy has leader epochs of its own, so it is the records that are compared. A source can lose records only with a
//! change of epoch, and every read names the epoch in which its seam was examined.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use floodmark_client::{Client, ClientError, ConsumerRecord, LogBoundary, PartitionAtLeader};
use floodmark_wire::records::{Batch, MAX_MIRRORED_OFFSETS};
use floodmark_wire::{ApiError, ErrorCode};

use crate::MirrorError::{Conflict, Source, Target};
use crate::{Mirror, Result};

const SCAN_FETCH_BYTES: i32 = 64 << 10;

/// A partition and its copy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PartitionPair {
    pub source: PartitionAtLeader,
    pub target: PartitionAtLeader,
    pub is_compacted: bool,
    pub delete_retention_ms: i64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CopyPosition {
    pub target_start: i64,
    pub target_end: i64,
    pub source_start: i64,
    /// With any open transaction.
    pub source_end: i64,
    /// That of the copy's last record, when it was examined.
    pub last_timestamp: Option<i64>,
}

impl CopyPosition {
    /// The first offset that is still to be read.
    pub fn next_fetch_offset(&self) -> i64 {
        self.target_end.max(self.source_start)
    }

    pub fn lag(&self) -> i64 {
        // Even with no record to copy, the copy's end has yet to get there.
        (self.source_end - self.next_fetch_offset()).max((self.target_end < self.source_end).into())
    }

    /// What the source has deleted while nothing was copied.
    pub fn describe_loss(&self, pair: &PartitionPair) -> Option<String> {
        let Self { target_end: end, source_start, .. } = *self;
        // A new copy gets to its source's start in steps of this size.
        (end < source_start && end % MAX_MIRRORED_OFFSETS != 0).then(|| {
            format!(
                "offsets {end} to {} of {} were deleted before they were copied",
                source_start - 1,
                pair.source.topic_partition
            )
        })
    }
}

impl Mirror {
    pub(crate) async fn find_copy_position(&self, pair: &PartitionPair) -> Result<CopyPosition> {
        let of_target = async |edge| self.target.fetch_boundary_offset(&pair.target, edge).await.map_err(Target);
        let of_source = async |edge| self.source.fetch_boundary_offset(&pair.source, edge).await.map_err(Source);
        let (start, end) = (of_target(LogBoundary::LogStart).await?, of_target(LogBoundary::HighWatermark).await?);
        let (source_start, stable_end) =
            (of_source(LogBoundary::LogStart).await?, of_source(LogBoundary::LastStableOffset).await?);
        if stable_end < end {
            return Err(divergence_error(pair, format!("ends at offset {stable_end}, and its copy at {end}")));
        }
        let shared = start.max(source_start)..end;
        let last = fetch_last_records(&self.target, &pair.target, shared.clone()).await.map_err(Target)?;
        let last_timestamp = last.last().map(|record| record.timestamp);
        self.compare_log_tails(pair, last, shared).await?;
        Ok(CopyPosition {
            target_start: start,
            target_end: end,
            source_start,
            source_end: of_source(LogBoundary::HighWatermark).await?,
            last_timestamp,
        })
    }

    /// Compares the logs from the copy's `last` records on. Either may have compacted away what the other has.
    async fn compare_log_tails(
        &self,
        pair: &PartitionPair,
        last: Vec<ConsumerRecord>,
        shared: Range<i64>,
    ) -> Result<()> {
        let mut ours = BTreeMap::from_iter(last.into_iter().map(|record| (record.offset, record)));
        let compared = ours.keys().next().copied().unwrap_or(shared.start)..shared.end;
        let differs = |offset| Err(divergence_error(pair, format!("differs from its copy at offset {offset}")));
        let mut scan = BatchScanner { client: &self.source, partition: &pair.source, remaining: compared.clone() };
        // The values that the copy lacks, by key, until a later record shows that they could be compacted away.
        let mut lacking = BTreeMap::new();
        while let Some(batches) = scan.next_batches(pair.is_compacted).await.map_err(Source)? {
            for batch in batches {
                for theirs in records_in_range(&batch, &pair.source, &compared).map_err(Source)? {
                    lacking.remove(&theirs.key);
                    match ours.remove(&theirs.offset) {
                        Some(copy) if copy == theirs => {}
                        None if pair.is_compacted => lacking.extend(
                            (theirs.key.is_some() && theirs.value.is_some()).then_some((theirs.key, theirs.offset)),
                        ),
                        _ => return differs(theirs.offset),
                    }
                }
            }
        }
        let surplus = ours.into_keys().filter(|_| !pair.is_compacted);
        lacking.into_values().chain(surplus).min().map_or(Ok(()), differs)
    }
}

pub fn divergence_error(pair: &PartitionPair, finding: String) -> crate::MirrorError {
    Conflict(format!(
        "{} {finding}: the source was truncated, or the target holds other data",
        pair.source.topic_partition
    ))
}

/// Those of the last batch that has any. It looks back in steps that double, since a gap can be long.
async fn fetch_last_records(
    cluster: &Client,
    led: &PartitionAtLeader,
    among: Range<i64>,
) -> std::result::Result<Vec<ConsumerRecord>, ClientError> {
    let (mut until, mut step) = (among.end, 1i64);
    while until > among.start {
        let (from, mut last) = (among.start.max(until - step), None);
        let mut scan = BatchScanner { client: cluster, partition: led, remaining: from..until };
        while let Some(mut batches) = scan.next_batches(false).await? {
            last = batches.pop().or(last);
        }
        if let Some(batch) = last {
            return records_in_range(&batch, led, &among);
        }
        (until, step) = (from, step.saturating_mul(2));
    }
    Ok(Vec::new())
}

fn records_in_range(
    batch: &Batch,
    led: &PartitionAtLeader,
    among: &Range<i64>,
) -> std::result::Result<Vec<ConsumerRecord>, ClientError> {
    let mut all = ConsumerRecord::decode_batch(batch, led.topic_partition.partition)?;
    all.retain(|record| among.contains(&record.offset));
    Ok(all)
}

/// The committed batches that reach into a range.
struct BatchScanner<'a> {
    client: &'a Client,
    partition: &'a PartitionAtLeader,
    remaining: Range<i64>,
}

impl BatchScanner<'_> {
    async fn next_batches(&mut self, may_end_early: bool) -> std::result::Result<Option<Vec<Batch>>, ClientError> {
        if self.remaining.is_empty() {
            return Ok(None);
        }
        let asked = [(self.partition, self.remaining.start)];
        let mut stretch = self.client.fetch_batches(&asked, SCAN_FETCH_BYTES, Duration::ZERO).await?.remove(0)?;
        match stretch.next_offset.filter(|&end| end > self.remaining.start) {
            Some(end) => self.remaining.start = end,
            None if may_end_early => return Ok(None),
            None => {
                let problem =
                    format!("{} has given nothing at offset {}", self.partition.topic_partition, self.remaining.start);
                return Err(ApiError::new(ErrorCode::RequestTimedOut, problem).into());
            }
        }
        stretch.batches.retain(|batch| batch.header().base_offset.0 < self.remaining.end);
        Ok(Some(stretch.batches))
    }
}
