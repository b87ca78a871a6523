//! A partition leader's part in transactions: it lets a transaction open only once the coordinator has verified it, and
//! it writes the marker that ends it.
//!
//! Both a verification and a marker can arrive late. Each carries the [`CoordinatorRevision`] at which the coordinator
//! issued it, and neither counts once a later revision has been acted on. So no write opens a transaction that nobody
//! will end, and no marker ends the wrong transaction.

use std::collections::BTreeMap;

use floodmark_bugs::Bug;
use floodmark_config::Mirroring;
use floodmark_storage::{Log, ProducerState};
use floodmark_wire::records::{BatchHeader, TransactionMarker, TransactionResult};
use floodmark_wire::{ApiError, ErrorCode, LeaderEpoch, ProducerId, ProducerIdAndEpoch};
use serde::{Deserialize, Serialize};

use super::{AppendOptions, Replica, ReplicaState, Waiter};

/// Orders what transaction coordinators say about one producer: first by coordinator epoch, then by revision.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct CoordinatorRevision {
    pub coordinator_epoch: LeaderEpoch,
    pub revision: u64,
}

/// Shows that the coordinator allowed a write or a marker at `revision`. It is valid only while the partition is in
/// `leader_epoch`, since a new leader does not know which revisions the old one has acted on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct VerificationGuard {
    pub leader_epoch: LeaderEpoch,
    pub revision: CoordinatorRevision,
}

/// The last revision that was acted on for each producer, in one leader epoch.
#[derive(Default)]
pub(super) struct LatestRevisions(BTreeMap<ProducerId, CoordinatorRevision>);

impl LatestRevisions {
    /// Records `revision` as the producer's latest. Returns false instead if a later one has been acted on, or the log
    /// holds a marker from a later coordinator.
    fn try_advance(&mut self, producer: ProducerId, revision: CoordinatorRevision, log: &Log) -> bool {
        let last_marker_epoch = log.producer(producer).and_then(|producer_state| producer_state.coordinator_epoch);
        if Some(revision.coordinator_epoch) < last_marker_epoch || Some(&revision) < self.0.get(&producer) {
            return false;
        }
        // Bounds the map, by forgetting the producers that the log has forgotten.
        if self.0.len() > 2 * log.producers().len() {
            self.0.retain(|&id, _| log.producer(id).is_some());
        }
        self.0.insert(producer, revision);
        true
    }
}

fn has_open_transaction(log: &Log, producer: ProducerIdAndEpoch) -> bool {
    log.producer(producer.id).is_some_and(|producer_state| {
        producer_state.epoch == producer.epoch && producer_state.transaction_first_offset.is_some()
    })
}

impl Replica {
    /// If `producer` has no transaction open here, its next transactional write needs a [`VerificationGuard`]. Returns
    /// the leader epoch for that guard. `None` if no guard is needed, or this replica is not the leader.
    pub fn needs_verification(&self, producer: ProducerIdAndEpoch) -> Option<LeaderEpoch> {
        let state = self.state.lock();
        let epoch = state.as_leader(None).ok()?.leadership.partition.leader_epoch;
        (!has_open_transaction(&state.log, producer)).then_some(epoch)
    }

    /// Checks that a batch fits its producer's transaction state. A transactional batch needs an open transaction or a
    /// current guard, and any other batch must not fall inside an open transaction.
    pub(super) fn check_transaction(
        &self,
        state: &mut ReplicaState,
        header: &BatchHeader,
        guard: Option<VerificationGuard>,
    ) -> Result<(), ApiError> {
        let Some(producer) = header.producer.map(|batch| batch.id_and_epoch()) else { return Ok(()) };
        if !header.is_transactional() {
            let Some(first) =
                state.log.producer(producer.id).and_then(|producer_state| producer_state.transaction_first_offset)
            else {
                return Ok(());
            };
            let problem = format!("Producer {} has had a transaction open since offset {first}.", producer.id);
            return Err(ApiError::new(ErrorCode::InvalidTxnState, problem));
        }
        let is_admitted = if has_open_transaction(&state.log, producer) {
            true
        } else if let Some(guard) = guard {
            let leader = state.role.as_leader_mut(Some(guard.leader_epoch))?;
            leader.coordinator_revisions.try_advance(producer.id, guard.revision, &state.log)
        } else {
            self.context.host.planted_bugs().has(Bug::SkipsVerification)
        };
        // NotEnoughReplicas is the one error that every client retries. The retry is verified again, and the
        // coordinator then says what has become of the transaction.
        let problem = "The transaction has ended here since its coordinator was asked.";
        if is_admitted { Ok(()) } else { Err(ApiError::new(ErrorCode::NotEnoughReplicas, problem)) }
    }

    /// Aborts a transaction that the batch's producer still has open from an earlier producer epoch. That happens only
    /// if a loss of data took its marker, and its records must not share the result of the transaction that begins now.
    /// Call this only for a batch that has passed [`Self::check_transaction`].
    pub(super) fn abort_leftover_transaction(
        &self,
        state: &mut ReplicaState,
        header: &BatchHeader,
        now_ms: i64,
    ) -> Result<(), ApiError> {
        let Some(batch) = header.producer.filter(|batch| header.is_transactional() && batch.has_sequence()) else {
            return Ok(());
        };
        let earlier = state.log.producer(batch.id).filter(|producer_state| producer_state.epoch < batch.epoch);
        let Some(&ProducerState { transaction_first_offset: Some(first), coordinator_epoch, .. }) = earlier else {
            return Ok(());
        };
        tracing::warn!("{}: the transaction from offset {first} has lost its marker, and is aborted", self.name);
        let marker = TransactionMarker {
            producer: batch.id_and_epoch(),
            result: TransactionResult::Abort,
            coordinator_epoch: coordinator_epoch.unwrap_or_default(),
        };
        self.write_batch(state, marker.to_batch(now_ms), now_ms).map(drop)
    }

    /// Appends the marker that commits or aborts a transaction, unless it is out of date. A marker with no `guard`
    /// comes from an operator. `leader_epoch` means the same as in [`AppendOptions`].
    pub fn append_marker(
        &self,
        marker: TransactionMarker,
        leader_epoch: Option<LeaderEpoch>,
        guard: Option<VerificationGuard>,
    ) -> Result<Waiter, ErrorCode> {
        let now_ms = self.context.host.wall_clock_ms();
        let id = marker.producer.id;
        let options = AppendOptions { needs_commit: true, leader_epoch, ..AppendOptions::default() };
        let batch = marker.to_batch(now_ms);
        let state = &mut *self.state.lock();
        self.check_can_append(state, options).map_err(|error| error.code())?;
        // A mirror refused the producer's writes, and a marker would take an offset that belongs to the source topic.
        if let Mirroring::From(_) = state.log.config().mirroring
            && state.log.producer(id).is_none_or(|producer_state| producer_state.transaction_first_offset.is_none())
        {
            return Ok(Waiter::default());
        }
        state.log.check_sequence(batch.header(), now_ms).map_err(|error| error.code())?;
        let is_timely = if self.context.host.planted_bugs().has(Bug::AcceptsLateMarkers) {
            true
        } else if let Some(guard) = guard {
            let leader = state.role.as_leader_mut(Some(guard.leader_epoch))?;
            leader.coordinator_revisions.try_advance(id, guard.revision, &state.log)
        } else {
            state.log.producer(id).and_then(|producer_state| producer_state.coordinator_epoch)
                <= Some(marker.coordinator_epoch)
        };
        if !is_timely {
            return Err(ErrorCode::TransactionCoordinatorFenced);
        }
        let written = self.write_batch(state, batch, now_ms).map_err(|error| error.code())?;
        state.commit_waiter(written.end_offset, None)
    }

    pub fn producers(&self) -> Vec<(ProducerId, ProducerState)> {
        self.state.lock().log.producers().map(|(id, producer)| (id, producer.clone())).collect()
    }
}
