//! Moving the records. The partitions with the same two leaders share a lane, which has one request under way at a time.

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

pub struct RecordCopier<'a> {
    pub mirror: &'a Mirror,
    pub copies: &'a PartitionCopies,
    pub fetch_bytes: i32,
    /// Takes the topic's name.
    pub on_missed_tombstones: &'a dyn Fn(&str),
}

/// What is on its way to one copy.
struct PendingCopyAppend<'a> {
    copy: &'a Rc<PartitionCopy>,
    end_offset: i64,
    records: u64,
    bytes: u64,
}

impl RecordCopier<'_> {
    /// Keeps a lane going for each route that has a partition.
    pub async fn run(&self) -> ! {
        let (mut lanes, mut routes) = (FuturesUnordered::new(), BTreeSet::new());
        loop {
            tokio::select! {
                biased;
                Some(route) = lanes.next() => drop(routes.remove(&route)),
                () = self.copies.copy_started.notified() => {
                    let new = self.copies.routes().into_iter().filter(|&route| routes.insert(route));
                    lanes.extend(new.map(|route| self.copy_route(route)));
                }
            }
        }
    }

    async fn copy_route(&self, route: LeaderRoute) -> LeaderRoute {
        for turn in 0.. {
            let mut flows = self.copies.active_on_route(route);
            // The first may fill a whole fetch, so each has its turn at that.
            let Some(first) = usize::checked_rem(turn, flows.len()) else { break };
            flows.rotate_left(first);
            // Batches that are each within the target's limits can be over them together.
            for (flow, _) in self.fetch_and_append(&flows, self.fetch_bytes).await {
                if let Some((flow, refusal)) = self.fetch_and_append(&[flow], 1).await.pop() {
                    let (place, offset) = (&flow.pair.source.topic_partition, flow.position.get().next_fetch_offset());
                    self.copies
                        .fail(&flow, Conflict(format!("the target refuses offset {offset} of {place}: {refusal}")));
                }
            }
            self.advance_target_log_starts(&flows).await;
        }
        route
    }

    /// Returns those whose batches the target has found fault with.
    async fn fetch_and_append(
        &self,
        flows: &[Rc<PartitionCopy>],
        max_bytes: i32,
    ) -> Vec<(Rc<PartitionCopy>, ClientError)> {
        let asked =
            Vec::from_iter(flows.iter().map(|flow| (&flow.pair.source, flow.position.get().next_fetch_offset())));
        let asked_at_ms = self.mirror.source.wall_clock_ms();
        let stretches = self.mirror.source.fetch_batches(&asked, max_bytes, FETCH_MAX_WAIT).await;
        let (mut shipments, mut appends, mut refused) = (Vec::new(), Vec::new(), Vec::new());
        for (flow, stretch) in flows.iter().zip(per_partition_results(stretches, flows.len())) {
            if let Ok(stretch) = &stretch {
                self.check_for_missed_tombstones(flow, stretch, asked_at_ms);
            }
            match stretch.map_err(Source).and_then(|stretch| prepare_append(flow, stretch)) {
                Ok(Some((shipment, copies))) => {
                    shipments.push(shipment);
                    appends.push((&flow.pair.target, copies));
                }
                Ok(None) => {}
                Err(trouble) => self.copies.fail(flow, trouble),
            }
        }
        let outcomes = per_partition_results(self.mirror.target.append_mirrored_batches(&appends).await, appends.len());
        for (PendingCopyAppend { copy: flow, end_offset: end, records, bytes }, outcome) in
            shipments.into_iter().zip(outcomes)
        {
            match outcome {
                Ok(()) => {
                    flow.position.update(|seam| CopyPosition { target_end: end, ..seam });
                    self.copies.copied_records.update(|count| count + records);
                    self.copies.copied_bytes.update(|count| count + bytes);
                }
                Err(error) if matches!(error.code(), Some(ErrorCode::CorruptMessage | ErrorCode::InvalidRecord)) => {
                    refused.push((flow.clone(), error))
                }
                Err(error) => self.copies.fail(flow, Target(error)),
            }
        }
        refused
    }

    /// A tombstone can have been missed only where the source has left out an offset, and the copy is far enough behind.
    fn check_for_missed_tombstones(&self, flow: &PartitionCopy, stretch: &FetchedBatches, asked_at_ms: i64) {
        let from = flow.position.get().next_fetch_offset();
        let read_end = batches::covered_end_offset(&flow.position.get(), stretch, flow.pair.is_compacted);
        let records: i64 = stretch.headers.iter().map(|header| i64::from(header.record_count)).sum();
        let age_ms = flow.staleness.get().age_ms(self.mirror.source.wall_clock_ms());
        if flow.pair.is_compacted && records < read_end - from && age_ms > flow.pair.delete_retention_ms {
            (self.on_missed_tombstones)(&flow.pair.source.topic_partition.topic);
        }
        flow.staleness.update(|staleness| staleness.after_fetch(asked_at_ms, read_end, stretch.last_stable_offset));
    }

    async fn advance_target_log_starts(&self, flows: &[Rc<PartitionCopy>]) {
        let new_start = |flow: &PartitionCopy| {
            let CopyPosition { target_start: start, target_end: end, source_start, .. } = flow.position.get();
            Some(source_start.min(end)).filter(|&wanted| wanted > start && flow.error.get().is_none())
        };
        let due = Vec::from_iter(flows.iter().filter_map(|flow| Some((flow, new_start(flow)?))));
        let asked = Vec::from_iter(due.iter().map(|&(flow, start)| (&flow.pair.target, start)));
        let outcomes = per_partition_results(self.mirror.target.delete_records(&asked).await, asked.len());
        for ((flow, start), outcome) in due.into_iter().zip(outcomes) {
            match outcome {
                // A topic that is only compacted cannot be given a start.
                Err(error) if error.code() != Some(ErrorCode::PolicyViolation) => self.copies.fail(flow, Target(error)),
                _ => flow.position.update(|seam| CopyPosition { target_start: start, ..seam }),
            }
        }
    }
}

fn prepare_append(
    flow: &Rc<PartitionCopy>,
    stretch: FetchedBatches,
) -> Result<Option<(PendingCopyAppend<'_>, MirroredBatches)>, MirrorError> {
    let seam = flow.position.get();
    // A start that has passed the fetch is left for the next to be refused by, so that the loss is reported.
    let source_start = seam.source_start.max(stretch.log_start_offset.min(seam.next_fetch_offset()));
    flow.position.set(CopyPosition { source_start, source_end: stretch.high_watermark, ..seam });
    let batches = batches::batches_to_append(&seam, stretch, flow.pair.is_compacted).map_err(|base| {
        divergence_error(&flow.pair, format!("has a batch from offset {base} that its copy has only part of"))
    })?;
    let Some(end) = batches.last().map(|last| last.header().end_offset().0) else { return Ok(None) };
    let records = Vec::from_iter(batches.iter().flat_map(Batch::parts).map(|part| &part[..])).concat();
    let count = batches.iter().map(|batch| batch.header().record_count.max(0) as u64).sum();
    let shipment = PendingCopyAppend { copy: flow, end_offset: end, records: count, bytes: records.len() as u64 };
    Ok(Some((shipment, MirroredBatches { source_topic_id: flow.pair.source.topic_id, records: records.into() })))
}

/// A request's failure is that of each of its partitions.
fn per_partition_results<T>(
    outcome: Result<Vec<Result<T, ClientError>>, ClientError>,
    count: usize,
) -> Vec<Result<T, ClientError>> {
    outcome.unwrap_or_else(|error| (0..count).map(|_| Err(error.clone())).collect())
}
