//! Copying records: fetching batches from the source and appending them to the target.
//!
//! Partitions that have the same source leader and the same target leader form a route. Each route has one loop, with
//! one request in flight at a time.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use floodmark_client::{ClientError, FetchedBatches, MirroredBatches};
use floodmark_wire::ErrorCode;
use floodmark_wire::records::Batch;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

use crate::MirrorError::{Conflict, Source, Target};
use crate::partition_copy::{LeaderRoute, PartitionCopies, PartitionCopy};
use crate::position::{CopyPosition, divergence_error};
use crate::{Mirror, MirrorError, batches};

const FETCH_MAX_WAIT: Duration = Duration::from_millis(500);

/// Copies the records of all partitions in `copies`.
pub struct RecordCopier<'a> {
    pub mirror: &'a Mirror,
    pub copies: &'a PartitionCopies,
    pub fetch_bytes: i32,
    /// Called with a topic's name when its copy may have missed tombstones.
    pub on_missed_tombstones: &'a dyn Fn(&str),
}

/// An append that is in flight to one target partition, with what to record when it succeeds.
struct PendingCopyAppend<'a> {
    copy: &'a Rc<PartitionCopy>,
    end_offset: i64,
    records: u64,
    bytes: u64,
}

impl RecordCopier<'_> {
    /// Keeps one copy loop running for each route that has a partition.
    pub async fn run(&self) -> ! {
        let mut route_loops = FuturesUnordered::new();
        let mut running_routes = BTreeSet::new();
        loop {
            tokio::select! {
                biased;
                Some(ended_route) = route_loops.next() => {
                    running_routes.remove(&ended_route);
                }
                () = self.copies.copy_started.notified() => {
                    for route in self.copies.routes() {
                        if running_routes.insert(route) {
                            route_loops.push(self.copy_route(route));
                        }
                    }
                }
            }
        }
    }

    /// Copies the partitions of one route until none is active on it, and then returns the route.
    async fn copy_route(&self, route: LeaderRoute) -> LeaderRoute {
        for iteration in 0.. {
            let mut copies = self.copies.active_on_route(route);
            // The first partition may fill a whole fetch, so rotate the order to keep it from starving the others.
            let Some(first) = usize::checked_rem(iteration, copies.len()) else { break };
            copies.rotate_left(first);
            // Batches that are each within the target's limits can exceed them together. So a rejected partition is
            // tried again with a single batch, and only a second rejection is a conflict.
            for (copy, _) in self.fetch_and_append(&copies, self.fetch_bytes).await {
                if let Some((copy, error)) = self.fetch_and_append(&[copy], 1).await.pop() {
                    let topic_partition = &copy.pair.source.topic_partition;
                    let offset = copy.position.get().next_fetch_offset();
                    self.copies.fail(
                        &copy,
                        Conflict(format!("the target refuses offset {offset} of {topic_partition}: {error}")),
                    );
                }
            }
            self.advance_target_log_starts(&copies).await;
        }
        route
    }

    /// Sends one fetch to the source and one append to the target. Returns the partitions whose batches the target
    /// rejected as invalid. Any other error fails its partition.
    async fn fetch_and_append(
        &self,
        copies: &[Rc<PartitionCopy>],
        max_bytes: i32,
    ) -> Vec<(Rc<PartitionCopy>, ClientError)> {
        let requested =
            Vec::from_iter(copies.iter().map(|copy| (&copy.pair.source, copy.position.get().next_fetch_offset())));
        let sent_at_ms = self.mirror.source.wall_clock_ms();
        let fetch_results = self.mirror.source.fetch_batches(&requested, max_bytes, FETCH_MAX_WAIT).await;
        let mut pending_appends = Vec::new();
        let mut appends = Vec::new();
        for (copy, fetched) in copies.iter().zip(per_partition_results(fetch_results, copies.len())) {
            if let Ok(fetched) = &fetched {
                self.check_for_missed_tombstones(copy, fetched, sent_at_ms);
            }
            match fetched.map_err(Source).and_then(|fetched| prepare_append(copy, fetched)) {
                Ok(Some((pending, batches))) => {
                    pending_appends.push(pending);
                    appends.push((&copy.pair.target, batches));
                }
                Ok(None) => {}
                Err(error) => self.copies.fail(copy, error),
            }
        }
        let response = self.mirror.target.append_mirrored_batches(&appends).await;
        let outcomes = per_partition_results(response, appends.len());
        let mut rejected = Vec::new();
        for (PendingCopyAppend { copy, end_offset, records, bytes }, outcome) in
            pending_appends.into_iter().zip(outcomes)
        {
            match outcome {
                Ok(()) => {
                    copy.position.update(|position| CopyPosition { target_end: end_offset, ..position });
                    self.copies.copied_records.update(|count| count + records);
                    self.copies.copied_bytes.update(|count| count + bytes);
                }
                Err(error) if matches!(error.code(), Some(ErrorCode::CorruptMessage | ErrorCode::InvalidRecord)) => {
                    rejected.push((copy.clone(), error))
                }
                Err(error) => self.copies.fail(copy, Target(error)),
            }
        }
        rejected
    }

    /// Reports that the copy may have missed a tombstone, and updates its staleness. A tombstone can have been missed
    /// only where the source has no record at some offset, and the copy is more than `delete.retention.ms` behind.
    fn check_for_missed_tombstones(&self, copy: &PartitionCopy, fetched: &FetchedBatches, sent_at_ms: i64) {
        let from = copy.position.get().next_fetch_offset();
        let read_end = batches::covered_end_offset(&copy.position.get(), fetched, copy.pair.is_compacted);
        let records: i64 = fetched.headers.iter().map(|header| i64::from(header.record_count)).sum();
        let age_ms = copy.staleness.get().age_ms(self.mirror.source.wall_clock_ms());
        let has_offsets_without_records = records < read_end - from;
        if copy.pair.is_compacted && has_offsets_without_records && age_ms > copy.pair.delete_retention_ms {
            (self.on_missed_tombstones)(&copy.pair.source.topic_partition.topic);
        }
        copy.staleness.update(|staleness| staleness.after_fetch(sent_at_ms, read_end, fetched.last_stable_offset));
    }

    /// Deletes from the target the records that the source has deleted from the start of its log.
    async fn advance_target_log_starts(&self, copies: &[Rc<PartitionCopy>]) {
        let new_start = |copy: &PartitionCopy| {
            let CopyPosition { target_start, target_end, source_start, .. } = copy.position.get();
            let wanted_start = source_start.min(target_end);
            (wanted_start > target_start && copy.error.get().is_none()).then_some(wanted_start)
        };
        let to_advance = Vec::from_iter(copies.iter().filter_map(|copy| Some((copy, new_start(copy)?))));
        let requested = Vec::from_iter(to_advance.iter().map(|&(copy, start)| (&copy.pair.target, start)));
        let outcomes = per_partition_results(self.mirror.target.delete_records(&requested).await, requested.len());
        for ((copy, start), outcome) in to_advance.into_iter().zip(outcomes) {
            match outcome {
                // A topic whose `cleanup.policy` is only `compact` rejects DeleteRecords with `PolicyViolation`. That
                // counts as done, so that it is not repeated.
                Err(error) if error.code() != Some(ErrorCode::PolicyViolation) => self.copies.fail(copy, Target(error)),
                _ => copy.position.update(|position| CopyPosition { target_start: start, ..position }),
            }
        }
    }
}

/// Updates the copy's view of the source from a fetch, and builds the append that follows. Returns `None` if there is
/// nothing to append.
fn prepare_append(
    copy: &Rc<PartitionCopy>,
    fetched: FetchedBatches,
) -> Result<Option<(PendingCopyAppend<'_>, MirroredBatches)>, MirrorError> {
    let position = copy.position.get();
    // Do not accept a log start that is beyond the fetched offset. The next fetch then fails as out of range, and
    // restarting the partition reports the lost records.
    let source_start = position.source_start.max(fetched.log_start_offset.min(position.next_fetch_offset()));
    copy.position.set(CopyPosition { source_start, source_end: fetched.high_watermark, ..position });
    let batches = batches::batches_to_append(&position, fetched, copy.pair.is_compacted).map_err(|base_offset| {
        divergence_error(&copy.pair, format!("has a batch from offset {base_offset} that its copy has only part of"))
    })?;
    let Some(end) = batches.last().map(|last| last.header().end_offset().0) else { return Ok(None) };
    let records = Vec::from_iter(batches.iter().flat_map(Batch::parts).map(|part| &part[..])).concat();
    let count = batches.iter().map(|batch| batch.header().record_count.max(0) as u64).sum();
    let pending = PendingCopyAppend { copy, end_offset: end, records: count, bytes: records.len() as u64 };
    Ok(Some((pending, MirroredBatches { source_topic_id: copy.pair.source.topic_id, records: records.into() })))
}

/// Returns one result per partition. If the whole request failed, each of the `count` partitions gets that error.
fn per_partition_results<T>(
    outcome: Result<Vec<Result<T, ClientError>>, ClientError>,
    count: usize,
) -> Vec<Result<T, ClientError>> {
    outcome.unwrap_or_else(|error| (0..count).map(|_| Err(error.clone())).collect())
}
