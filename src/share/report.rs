//! What operators are shown of a queue. The group's coordinator puts that together, from the state that it stores and
//! from what it asks of the partition's leader.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use floodmark_coordinator::{DeliveryState, DeliveryTotals};
use floodmark_wire::{ErrorCode, LeaderEpoch, Offset, PartitionId};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use crate::DeadLetterProblem;
use crate::context::ShareContext;
use crate::exchange::{ShareRequest, ShareResponse};
use crate::queue::{LockedQueue, QueueId};
use crate::state::RecordState;

/// How long a report waits for a partition's leader.
const LEADER_TIMEOUT: Duration = Duration::from_secs(1);

/// One share group's queue in one partition.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct QueueReport {
    pub partition: PartitionId,
    /// Every record before this offset is finished. `None` until a consumer has first fetched from the partition.
    pub start_offset: Option<Offset>,
    /// The epoch of the leader that has last stored the state.
    pub leader_epoch: Option<LeaderEpoch>,
    /// How many offsets are unfinished: waiting, in flight or dead letters. `None` without a start offset or a `leader`.
    pub lag: Option<i64>,
    /// How many records are given up, and not yet in the dead-letter topic.
    pub unwritten_dead_letters: i64,
    pub totals: DeliveryTotals,
    /// `None` if the partition's leader has not responded.
    pub leader: Option<LeaderReport>,
}

/// What only the partition's leader knows of a queue.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LeaderReport {
    pub log_start: Offset,
    pub high_watermark: Offset,
    /// How many records each member holds, by member id.
    pub in_flight: BTreeMap<Arc<str>, i64>,
    pub backing_off: i64,
    /// How many records wait for an earlier one with their key, of those that the leader has read so far.
    pub behind_key: i64,
    pub dead_letter_problem: Option<DeadLetterProblem>,
}

impl QueueReport {
    pub(crate) async fn gather(context: &ShareContext, id: QueueId, stored: Option<DeliveryState>) -> Self {
        let partition = id.partition;
        let leader = match timeout(LEADER_TIMEOUT, context.send(ShareRequest::Report(id))).await {
            Ok(Ok(ShareResponse::Report(report))) => Some(report),
            _ => None,
        };
        let stored = stored.as_ref();
        let log = leader.as_ref().map(|leader| leader.log_start..leader.high_watermark);
        Self {
            partition,
            start_offset: stored.map(|stored| stored.start_offset),
            leader_epoch: stored.and_then(|stored| stored.leader_epoch),
            lag: stored.zip(log).map(|(stored, log)| stored.count_unfinished(log)),
            unwritten_dead_letters: stored.map_or(0, DeliveryState::count_dead_letters),
            totals: stored.map(|stored| stored.totals).unwrap_or_default(),
            leader,
        }
    }

    /// How many records consumers hold. `None` if the leader has not responded.
    pub fn in_flight(&self) -> Option<i64> {
        Some(self.leader.as_ref()?.in_flight.values().sum())
    }

    /// How many offsets are still to be delivered, including those that back off or wait for their key.
    pub fn waiting(&self) -> Option<i64> {
        Some((self.lag? - self.in_flight()? - self.unwritten_dead_letters).max(0))
    }
}

impl LeaderReport {
    pub(crate) fn new(context: &ShareContext, id: &QueueId) -> Result<Self, ErrorCode> {
        let replica = context.replicas.get(id.partition).filter(|replica| replica.leading_epoch().is_some());
        let (log_start, high_watermark) = replica.ok_or(ErrorCode::NotLeaderOrFollower)?.reader().readable_range();
        let of_queue = context.queues.loaded(id).map(|queue| queue.inspect(Self::of_queue));
        Ok(Self { log_start, high_watermark, ..of_queue.unwrap_or_default() })
    }

    fn of_queue(LockedQueue { state, dead_letter_problem, .. }: &LockedQueue) -> Self {
        let mut in_flight = BTreeMap::new();
        for record in state.records() {
            if let RecordState::Acquired(lock) = &record.state {
                *in_flight.entry(lock.member.clone()).or_default() += 1;
            }
        }
        let counts = state.counts();
        Self {
            in_flight,
            backing_off: counts.backing_off,
            behind_key: counts.behind_key,
            dead_letter_problem: dead_letter_problem.clone(),
            ..Self::default()
        }
    }
}
