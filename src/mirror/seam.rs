//! Where a copy ends, and whether the source still has there what was copied.
//!
//! A copy has leader epochs of its own, so it is the records that are compared. A source can lose records only with a
//! change of epoch, and every read names the epoch in which its seam was examined.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use floodmark_client::{Client, ClientError, Edge, Led, Record};
use floodmark_wire::records::{Batch, MAX_COPIED_OFFSETS};
use floodmark_wire::{ApiError, ErrorCode};

use crate::Trouble::{Conflict, Source, Target};
use crate::{Mirror, Result};

const SCAN_BYTES: i32 = 64 << 10;

/// A partition and its copy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pair {
    pub source: Led,
    pub target: Led,
    pub is_compacted: bool,
    pub tombstone_life_ms: i64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Seam {
    pub start: i64,
    pub end: i64,
    pub source_start: i64,
    /// With any open transaction.
    pub source_end: i64,
    /// That of the copy's last record, when it was examined.
    pub last_timestamp: Option<i64>,
}

impl Seam {
    /// The first offset that is still to be read.
    pub fn next(&self) -> i64 {
        self.end.max(self.source_start)
    }

    pub fn lag(&self) -> i64 {
        // Even with no record to copy, the copy's end has yet to get there.
        (self.source_end - self.next()).max((self.end < self.source_end).into())
    }

    /// What the source has deleted while nothing was copied.
    pub fn loss(&self, pair: &Pair) -> Option<String> {
        let Self { end, source_start, .. } = *self;
        // A new copy gets to its source's start in steps of this size.
        (end < source_start && end % MAX_COPIED_OFFSETS != 0).then(|| {
            format!(
                "offsets {end} to {} of {} were deleted before they were copied",
                source_start - 1,
                pair.source.place
            )
        })
    }
}

impl Mirror {
    pub(crate) async fn examine(&self, pair: &Pair) -> Result<Seam> {
        let of_target = async |edge| self.target.edge(&pair.target, edge).await.map_err(Target);
        let of_source = async |edge| self.source.edge(&pair.source, edge).await.map_err(Source);
        let (start, end) = (of_target(Edge::Start).await?, of_target(Edge::HighWatermark).await?);
        let (source_start, stable_end) = (of_source(Edge::Start).await?, of_source(Edge::StableEnd).await?);
        if stable_end < end {
            return Err(conflict(pair, format!("ends at offset {stable_end}, and its copy at {end}")));
        }
        let shared = start.max(source_start)..end;
        let last = last_records(&self.target, &pair.target, shared.clone()).await.map_err(Target)?;
        let last_timestamp = last.last().map(|record| record.timestamp);
        self.compare_ends(pair, last, shared).await?;
        Ok(Seam { start, end, source_start, source_end: of_source(Edge::HighWatermark).await?, last_timestamp })
    }

    /// Compares the logs from the copy's `last` records on. Either may have compacted away what the other has.
    async fn compare_ends(&self, pair: &Pair, last: Vec<Record>, shared: Range<i64>) -> Result<()> {
        let mut ours = BTreeMap::from_iter(last.into_iter().map(|record| (record.offset, record)));
        let compared = ours.keys().next().copied().unwrap_or(shared.start)..shared.end;
        let differs = |offset| Err(conflict(pair, format!("differs from its copy at offset {offset}")));
        let mut scan = Scan { cluster: &self.source, led: &pair.source, left: compared.clone() };
        // The values that the copy lacks, by key, until a later record shows that they could be compacted away.
        let mut lacking = BTreeMap::new();
        while let Some(batches) = scan.next(pair.is_compacted).await.map_err(Source)? {
            for batch in batches {
                for theirs in records(&batch, &pair.source, &compared).map_err(Source)? {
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

pub fn conflict(pair: &Pair, finding: String) -> crate::Trouble {
    Conflict(format!("{} {finding}: the source was truncated, or the target holds other data", pair.source.place))
}

/// Those of the last batch that has any. It looks back in steps that double, since a gap can be long.
async fn last_records(cluster: &Client, led: &Led, among: Range<i64>) -> std::result::Result<Vec<Record>, ClientError> {
    let (mut until, mut step) = (among.end, 1i64);
    while until > among.start {
        let (from, mut last) = (among.start.max(until - step), None);
        let mut scan = Scan { cluster, led, left: from..until };
        while let Some(mut batches) = scan.next(false).await? {
            last = batches.pop().or(last);
        }
        if let Some(batch) = last {
            return records(&batch, led, &among);
        }
        (until, step) = (from, step.saturating_mul(2));
    }
    Ok(Vec::new())
}

fn records(batch: &Batch, led: &Led, among: &Range<i64>) -> std::result::Result<Vec<Record>, ClientError> {
    let mut all = Record::all_in(batch, led.place.partition)?;
    all.retain(|record| among.contains(&record.offset));
    Ok(all)
}

/// The committed batches that reach into a range.
struct Scan<'a> {
    cluster: &'a Client,
    led: &'a Led,
    left: Range<i64>,
}

impl Scan<'_> {
    async fn next(&mut self, may_end_early: bool) -> std::result::Result<Option<Vec<Batch>>, ClientError> {
        if self.left.is_empty() {
            return Ok(None);
        }
        let asked = [(self.led, self.left.start)];
        let mut stretch = self.cluster.read_batches(&asked, SCAN_BYTES, Duration::ZERO).await?.remove(0)?;
        match stretch.end.filter(|&end| end > self.left.start) {
            Some(end) => self.left.start = end,
            None if may_end_early => return Ok(None),
            None => {
                let problem = format!("{} has given nothing at offset {}", self.led.place, self.left.start);
                return Err(ApiError::new(ErrorCode::RequestTimedOut, problem).into());
            }
        }
        stretch.batches.retain(|batch| batch.header().base_offset.0 < self.left.end);
        Ok(Some(stretch.batches))
    }
}
