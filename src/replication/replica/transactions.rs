//! A leader's part in transactions: letting one open only on its coordinator's word, and writing its marker.
//!
//! Both that word and a marker can arrive late. Each says when the coordinator gave it, and neither counts once a later
//! one has been acted on. So no write opens a transaction that nobody will end, and no marker ends the wrong one.

use std::collections::BTreeMap;

use floodmark_config::Mirroring;
use floodmark_host::Bug;
use floodmark_storage::{Log, ProducerState};
use floodmark_wire::records::{BatchHeader, TransactionMarker, TransactionResult};
use floodmark_wire::{ApiError, ErrorCode, LeaderEpoch, ProducerId, ProducerIdAndEpoch};
use serde::{Deserialize, Serialize};

use super::{AppendOptions, CommitWaiter, Replica, ReplicaState};

/// A moment in a coordinator's history of one producer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct CoordinatorRevision {
    pub coordinator_epoch: LeaderEpoch,
    pub revision: u64,
}

/// Something that a coordinator has said at `turn`. It holds only in `leader_epoch`, since a new leader knows of no turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct VerificationGuard {
    pub leader_epoch: LeaderEpoch,
    pub revision: CoordinatorRevision,
}

/// The last turn that was acted on for each producer, in one leader epoch.
#[derive(Default)]
pub(super) struct LatestRevisions(BTreeMap<ProducerId, CoordinatorRevision>);

impl LatestRevisions {
    /// Returns false if a later one has been taken.
    fn try_advance(&mut self, producer: ProducerId, turn: CoordinatorRevision, log: &Log) -> bool {
        let last_marked_in = log.producer(producer).and_then(|known| known.coordinator_epoch);
        if Some(turn.coordinator_epoch) < last_marked_in || Some(&turn) < self.0.get(&producer) {
            return false;
        }
        if self.0.len() > 2 * log.producers().len() {
            self.0.retain(|&id, _| log.producer(id).is_some());
        }
        self.0.insert(producer, turn);
        true
    }
}

fn has_open_transaction(log: &Log, producer: ProducerIdAndEpoch) -> bool {
    log.producer(producer.id)
        .is_some_and(|known| known.epoch == producer.epoch && known.transaction_first_offset.is_some())
}

impl Replica {
    /// The epoch in which this replica leads, if `producer` needs a warrant to write to it in a transaction.
    pub fn needs_verification(&self, producer: ProducerIdAndEpoch) -> Option<LeaderEpoch> {
        let state = self.state.lock();
        let epoch = state.as_leader(None).ok()?.leadership.partition.leader_epoch;
        (!has_open_transaction(&state.log, producer)).then_some(epoch)
    }

    pub(super) fn check_transaction(
        &self,
        state: &mut ReplicaState,
        header: &BatchHeader,
        warrant: Option<VerificationGuard>,
    ) -> Result<(), ApiError> {
        let Some(producer) = header.producer.map(|batch| batch.id_and_epoch()) else { return Ok(()) };
        if !header.is_transactional() {
            let Some(first) = state.log.producer(producer.id).and_then(|known| known.transaction_first_offset) else {
                return Ok(());
            };
            let problem = format!("Producer {} has had a transaction open since offset {first}.", producer.id);
            return Err(ApiError::new(ErrorCode::InvalidTxnState, problem));
        }
        let is_admitted = match warrant {
            _ if has_open_transaction(&state.log, producer) => true,
            Some(VerificationGuard { leader_epoch, revision: turn }) => state
                .role
                .as_leader_mut(Some(leader_epoch))?
                .coordinator_revisions
                .try_advance(producer.id, turn, &state.log),
            None => self.context.host.planted_bugs().has(Bug::SkipsVerification),
        };
        // The one error that every client retries. Its coordinator will then say what has become of the transaction.
        let problem = "The transaction has ended here since its coordinator was asked.";
        if is_admitted { Ok(()) } else { Err(ApiError::new(ErrorCode::NotEnoughReplicas, problem)) }
    }

    /// For a batch that has been admitted. If its producer has an earlier epoch open, a loss of data has taken that marker,
    /// and those records must not share the verdict of the transaction that begins now.
    pub(super) fn abort_leftover_transaction(
        &self,
        state: &mut ReplicaState,
        header: &BatchHeader,
        now_ms: i64,
    ) -> Result<(), ApiError> {
        let Some(batch) = header.producer.filter(|batch| header.is_transactional() && batch.has_sequence()) else {
            return Ok(());
        };
        let earlier = state.log.producer(batch.id).filter(|known| known.epoch < batch.epoch);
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

    /// One with no warrant is from an operator. `leader_epoch` is as in [`WriteTerms`].
    pub fn append_marker(
        &self,
        marker: TransactionMarker,
        leader_epoch: Option<LeaderEpoch>,
        warrant: Option<VerificationGuard>,
    ) -> Result<CommitWaiter, ErrorCode> {
        let (now_ms, id) = (self.context.host.wall_clock_ms(), marker.producer.id);
        let terms = AppendOptions { needs_commit: true, leader_epoch, ..AppendOptions::default() };
        let (batch, state) = (marker.to_batch(now_ms), &mut *self.state.lock());
        self.check_can_append(state, terms).map_err(|error| error.code())?;
        // The producer's writes were refused, and its marker would take an offset that belongs to the source.
        if let Mirroring::From(_) = state.log.config().mirroring
            && state.log.producer(id).is_none_or(|known| known.transaction_first_offset.is_none())
        {
            return Ok(CommitWaiter::default());
        }
        state.log.check_sequence(batch.header(), now_ms).map_err(|error| error.code())?;
        let is_timely = match warrant {
            _ if self.context.host.planted_bugs().has(Bug::TakesLateMarkers) => true,
            Some(VerificationGuard { leader_epoch, revision: turn }) => {
                state.role.as_leader_mut(Some(leader_epoch))?.coordinator_revisions.try_advance(id, turn, &state.log)
            }
            None => state.log.producer(id).and_then(|known| known.coordinator_epoch) <= Some(marker.coordinator_epoch),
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
