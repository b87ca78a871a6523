//! Moving the records. The partitions with the same two leaders share a lane, which has one request under way at a time.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use floodmark_client::{ClientError, Copies, Stretch};
use floodmark_wire::ErrorCode;
use floodmark_wire::records::Batch;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

use crate::Trouble::{Conflict, Source, Target};
use crate::flow::{Flow, Flows, Route};
use crate::seam::{Seam, conflict};
use crate::{Mirror, Trouble, copies};

const FETCH_WAIT: Duration = Duration::from_millis(500);

pub struct Lanes<'a> {
    pub mirror: &'a Mirror,
    pub flows: &'a Flows,
    pub fetch_bytes: i32,
    /// Takes the topic's name.
    pub on_missed_tombstones: &'a dyn Fn(&str),
}

/// What is on its way to one copy.
struct Shipment<'a> {
    flow: &'a Rc<Flow>,
    end: i64,
    records: u64,
    bytes: u64,
}

impl Lanes<'_> {
    /// Keeps a lane going for each route that has a partition.
    pub async fn run(&self) -> ! {
        let (mut lanes, mut routes) = (FuturesUnordered::new(), BTreeSet::new());
        loop {
            tokio::select! {
                biased;
                Some(route) = lanes.next() => drop(routes.remove(&route)),
                () = self.flows.has_new.notified() => {
                    let new = self.flows.routes().into_iter().filter(|&route| routes.insert(route));
                    lanes.extend(new.map(|route| self.serve(route)));
                }
            }
        }
    }

    async fn serve(&self, route: Route) -> Route {
        for turn in 0.. {
            let mut flows = self.flows.on(route);
            // The first may fill a whole fetch, so each has its turn at that.
            let Some(first) = usize::checked_rem(turn, flows.len()) else { break };
            flows.rotate_left(first);
            // Batches that are each within the target's limits can be over them together.
            for (flow, _) in self.copy(&flows, self.fetch_bytes).await {
                if let Some((flow, refusal)) = self.copy(&[flow], 1).await.pop() {
                    let (place, offset) = (&flow.pair.source.place, flow.seam.get().next());
                    self.flows
                        .end(&flow, Conflict(format!("the target refuses offset {offset} of {place}: {refusal}")));
                }
            }
            self.follow_deletions(&flows).await;
        }
        route
    }

    /// Returns those whose batches the target has found fault with.
    async fn copy(&self, flows: &[Rc<Flow>], max_bytes: i32) -> Vec<(Rc<Flow>, ClientError)> {
        let asked = Vec::from_iter(flows.iter().map(|flow| (&flow.pair.source, flow.seam.get().next())));
        let asked_at_ms = self.mirror.source.wall_clock_ms();
        let stretches = self.mirror.source.read_batches(&asked, max_bytes, FETCH_WAIT).await;
        let (mut shipments, mut appends, mut refused) = (Vec::new(), Vec::new(), Vec::new());
        for (flow, stretch) in flows.iter().zip(each(stretches, flows.len())) {
            if let Ok(stretch) = &stretch {
                self.watch_for_missed_tombstones(flow, stretch, asked_at_ms);
            }
            match stretch.map_err(Source).and_then(|stretch| pack(flow, stretch)) {
                Ok(Some((shipment, copies))) => {
                    shipments.push(shipment);
                    appends.push((&flow.pair.target, copies));
                }
                Ok(None) => {}
                Err(trouble) => self.flows.end(flow, trouble),
            }
        }
        let outcomes = each(self.mirror.target.append_copies(&appends).await, appends.len());
        for (Shipment { flow, end, records, bytes }, outcome) in shipments.into_iter().zip(outcomes) {
            match outcome {
                Ok(()) => {
                    flow.seam.update(|seam| Seam { end, ..seam });
                    self.flows.copied_records.update(|count| count + records);
                    self.flows.copied_bytes.update(|count| count + bytes);
                }
                Err(error) if matches!(error.code(), Some(ErrorCode::CorruptMessage | ErrorCode::InvalidRecord)) => {
                    refused.push((flow.clone(), error))
                }
                Err(error) => self.flows.end(flow, Target(error)),
            }
        }
        refused
    }

    /// A tombstone can have been missed only where the source has left out an offset, and the copy is far enough behind.
    fn watch_for_missed_tombstones(&self, flow: &Flow, stretch: &Stretch, asked_at_ms: i64) {
        let from = flow.seam.get().next();
        let read_end = copies::reach(&flow.seam.get(), stretch, flow.pair.is_compacted);
        let records: i64 = stretch.headers.iter().map(|header| i64::from(header.record_count)).sum();
        let age_ms = flow.staleness.get().age_ms(self.mirror.source.wall_clock_ms());
        if flow.pair.is_compacted && records < read_end - from && age_ms > flow.pair.tombstone_life_ms {
            (self.on_missed_tombstones)(&flow.pair.source.place.topic);
        }
        flow.staleness.update(|staleness| staleness.after_fetch(asked_at_ms, read_end, stretch.stable_end));
    }

    async fn follow_deletions(&self, flows: &[Rc<Flow>]) {
        let new_start = |flow: &Flow| {
            let Seam { start, end, source_start, .. } = flow.seam.get();
            Some(source_start.min(end)).filter(|&wanted| wanted > start && flow.trouble.get().is_none())
        };
        let due = Vec::from_iter(flows.iter().filter_map(|flow| Some((flow, new_start(flow)?))));
        let asked = Vec::from_iter(due.iter().map(|&(flow, start)| (&flow.pair.target, start)));
        let outcomes = each(self.mirror.target.delete_records(&asked).await, asked.len());
        for ((flow, start), outcome) in due.into_iter().zip(outcomes) {
            match outcome {
                // A topic that is only compacted cannot be given a start.
                Err(error) if error.code() != Some(ErrorCode::PolicyViolation) => self.flows.end(flow, Target(error)),
                _ => flow.seam.update(|seam| Seam { start, ..seam }),
            }
        }
    }
}

fn pack(flow: &Rc<Flow>, stretch: Stretch) -> Result<Option<(Shipment<'_>, Copies)>, Trouble> {
    let seam = flow.seam.get();
    // A start that has passed the fetch is left for the next to be refused by, so that the loss is reported.
    let source_start = seam.source_start.max(stretch.log_start.min(seam.next()));
    flow.seam.set(Seam { source_start, source_end: stretch.high_watermark, ..seam });
    let batches = copies::continuing(&seam, stretch, flow.pair.is_compacted).map_err(|base| {
        conflict(&flow.pair, format!("has a batch from offset {base} that its copy has only part of"))
    })?;
    let Some(end) = batches.last().map(|last| last.header().end_offset().0) else { return Ok(None) };
    let records = Vec::from_iter(batches.iter().flat_map(Batch::parts).map(|part| &part[..])).concat();
    let count = batches.iter().map(|batch| batch.header().record_count.max(0) as u64).sum();
    let shipment = Shipment { flow, end, records: count, bytes: records.len() as u64 };
    Ok(Some((shipment, Copies { source: flow.pair.source.topic_id, records: records.into() })))
}

/// A request's failure is that of each of its partitions.
fn each<T>(outcome: Result<Vec<Result<T, ClientError>>, ClientError>, count: usize) -> Vec<Result<T, ClientError>> {
    outcome.unwrap_or_else(|error| (0..count).map(|_| Err(error.clone())).collect())
}
