//! Walks over the committed records of a leader's log. Fetching happens on the caller's task, and decoding in the
//! blocking pool.

use std::collections::BTreeMap;
use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use floodmark_replication::{ConsumerFetch, ConsumerFetchResult, IsolationLevel, Replica};
use floodmark_wire::records::{Batch, Batches, Record, TransactionResult};
use floodmark_wire::{ApiError, ErrorCode, Malformed, Offset};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::Inspector;

const MAX_DECOMPRESSED_BYTES: usize = 128 << 20;

/// What a record has to do with transactions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TransactionState {
    NotTransactional,
    Committed,
    Aborted,
    /// The record lies beyond the last stable offset, so a `read_committed` consumer cannot read it yet.
    Unstable,
    /// The record is the marker that ends a transaction.
    Marker(TransactionResult),
}

pub(crate) trait RecordVisitor: Send + 'static {
    /// How much to fetch at a time. A batch is always fetched whole.
    const FETCH_BYTES: usize = 1 << 20;

    /// `Break` ends the scan before this record.
    fn visit(&mut self, record: &Record<'_>, state: TransactionState) -> ControlFlow<()>;
}

/// Visits the records in `range`, until the visitor breaks off or `deadline` has passed. Returns the visitor, and the
/// offset at which to go on. At least one fetch is made, whatever the deadline.
pub(crate) async fn scan<V: RecordVisitor>(
    inspector: &Inspector,
    replica: &Replica,
    range: Range<Offset>,
    deadline: Instant,
    mut visitor: V,
) -> Result<(V, Offset), ApiError> {
    let mut next = range.start;
    loop {
        // Retention may have deleted records since the scan began.
        next = next.max(replica.reader().log_start());
        if next >= range.end {
            return Ok((visitor, range.end));
        }
        let fetched = fetch(replica, next, V::FETCH_BYTES).await?;
        let remaining = next..range.end;
        let visit = move || visit_fetched(fetched, remaining, &mut visitor).map(|progress| (visitor, progress));
        let unreadable =
            |problem| ApiError::new(ErrorCode::CorruptMessage, format!("Offset {next} cannot be read: {problem}."));
        let progress;
        (visitor, progress) = inspector.run_blocking(visit).await.map_err(unreadable)?;
        match progress {
            ControlFlow::Break(offset) => return Ok((visitor, offset)),
            // The high watermark is now below the end of the range, as after a failover.
            ControlFlow::Continue(offset) if offset <= next => return Ok((visitor, range.end)),
            ControlFlow::Continue(offset) if deadline <= Instant::now() => return Ok((visitor, offset.min(range.end))),
            ControlFlow::Continue(offset) => next = offset,
        }
    }
}

/// Only a `read_committed` fetch lists the aborted transactions, and only the other kind goes beyond an open one.
async fn fetch(replica: &Replica, offset: Offset, max_bytes: usize) -> Result<ConsumerFetchResult, ErrorCode> {
    let committed = ConsumerFetch {
        offset,
        isolation: IsolationLevel::ReadCommitted,
        leader_epoch: None,
        last_fetched_epoch: None,
        max_bytes,
        at_least_one: true,
        allow_follower: false,
        into_memory: false,
    };
    let result = replica.reader().fetch(committed, &Arc::default()).await?;
    if offset < result.last_stable_offset {
        return Ok(result);
    }
    let uncommitted = ConsumerFetch { isolation: IsolationLevel::ReadUncommitted, ..committed };
    let unstable = replica.reader().fetch(uncommitted, &Arc::default()).await?;
    // A transaction may have ended between the two fetches, and this one does not say how.
    Ok(ConsumerFetchResult { last_stable_offset: offset, ..unstable })
}

/// Returns the offset of the first record that has not been visited.
fn visit_fetched(
    result: ConsumerFetchResult,
    range: Range<Offset>,
    visitor: &mut impl RecordVisitor,
) -> Result<ControlFlow<Offset, Offset>, Malformed> {
    let aborts = result.aborts.iter().map(|abort| ((abort.producer_id, abort.marker_offset), abort.first_offset));
    let aborts = BTreeMap::from_iter(aborts);
    let state_of = |batch: &Batch| {
        let offset = batch.header().base_offset;
        let Some(producer) = batch.header().transactional_producer() else { return TransactionState::NotTransactional };
        let next_abort = aborts.range((producer.id, offset)..=(producer.id, Offset(i64::MAX))).next();
        if offset >= result.last_stable_offset {
            TransactionState::Unstable
        } else if next_abort.is_some_and(|(_, &first_offset)| first_offset <= offset) {
            TransactionState::Aborted
        } else {
            TransactionState::Committed
        }
    };
    let mut next = range.start;
    for batch in Batches(result.fetched.records.to_bytes().map_err(Malformed::from_error)?) {
        let batch = batch?;
        let state = batch.marker().map_or_else(|| state_of(&batch), |marker| TransactionState::Marker(marker.result));
        for record in batch.records(MAX_DECOMPRESSED_BYTES)?.iter() {
            let record = record?;
            // A fetch returns whole batches, so the first may begin before the range.
            if record.offset >= range.end || record.offset >= range.start && visitor.visit(&record, state).is_break() {
                return Ok(ControlFlow::Break(record.offset.min(range.end)));
            }
        }
        next = batch.header().end_offset();
    }
    Ok(ControlFlow::Continue(next))
}
