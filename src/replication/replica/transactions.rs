//! A leader's part in transactions: letting one open only on its coordinator's word, and writing its marker.
//!
//! Both that word and a marker can arrive late. Each says when the coordinator gave it, and neither counts once a later
//! one has been acted on. So no write opens a transaction that nobody will end, and no marker ends the wrong one.

use std::collections::BTreeMap;

use floodmark_config::Mirroring;
use floodmark_host::Bug;
use floodmark_storage::{Log, Producer};
use floodmark_wire::records::{BatchHeader, Marker, Verdict};
use floodmark_wire::{ApiError, ErrorCode, LeaderEpoch, ProducerId, ProducerLife};
use serde::{Deserialize, Serialize};

use super::{Commit, Replica, State, WriteTerms};

/// A moment in a coordinator's history of one producer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Turn {
    pub coordinator_epoch: LeaderEpoch,
    pub revision: u64,
}

/// Something that a coordinator has said at `turn`. It holds only in `leader_epoch`, since a new leader knows of no turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Warrant {
    pub leader_epoch: LeaderEpoch,
    pub turn: Turn,
}

/// The last turn that was acted on for each producer, in one leader epoch.
#[derive(Default)]
pub(super) struct Turns(BTreeMap<ProducerId, Turn>);

impl Turns {
    /// Returns false if a later one has been taken.
    fn take(&mut self, producer: ProducerId, turn: Turn, log: &Log) -> bool {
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

fn is_open_to(log: &Log, producer: ProducerLife) -> bool {
    log.producer(producer.id).is_some_and(|known| known.epoch == producer.epoch && known.open_from.is_some())
}

impl Replica {
    /// The epoch in which this replica leads, if `producer` needs a warrant to write to it in a transaction.
    pub fn needs_warrant(&self, producer: ProducerLife) -> Option<LeaderEpoch> {
        let state = self.state.lock();
        let epoch = state.leading(None).ok()?.leadership.partition.leader_epoch;
        (!is_open_to(&state.log, producer)).then_some(epoch)
    }

    pub(super) fn check_transaction(
        &self,
        state: &mut State,
        header: &BatchHeader,
        warrant: Option<Warrant>,
    ) -> Result<(), ApiError> {
        let Some(producer) = header.producer.map(|batch| batch.life()) else { return Ok(()) };
        if !header.is_transactional() {
            let Some(first) = state.log.producer(producer.id).and_then(|known| known.open_from) else { return Ok(()) };
            let problem = format!("Producer {} has had a transaction open since offset {first}.", producer.id);
            return Err(ApiError::new(ErrorCode::InvalidTxnState, problem));
        }
        let is_admitted = match warrant {
            _ if is_open_to(&state.log, producer) => true,
            Some(Warrant { leader_epoch, turn }) => {
                state.role.lead(Some(leader_epoch))?.turns.take(producer.id, turn, &state.log)
            }
            None => self.shared.host.planted().has(Bug::SkipsVerification),
        };
        // The one error that every client retries. Its coordinator will then say what has become of the transaction.
        let problem = "The transaction has ended here since its coordinator was asked.";
        if is_admitted { Ok(()) } else { Err(ApiError::new(ErrorCode::NotEnoughReplicas, problem)) }
    }

    /// For a batch that has been admitted. If its producer has an earlier epoch open, a loss of data has taken that marker,
    /// and those records must not share the verdict of the transaction that begins now.
    pub(super) fn abort_leftover(&self, state: &mut State, header: &BatchHeader, now_ms: i64) -> Result<(), ApiError> {
        let Some(batch) = header.producer.filter(|batch| header.is_transactional() && batch.is_numbered()) else {
            return Ok(());
        };
        let earlier = state.log.producer(batch.id).filter(|known| known.epoch < batch.epoch);
        let Some(&Producer { open_from: Some(first), coordinator_epoch, .. }) = earlier else { return Ok(()) };
        tracing::warn!("{}: the transaction from offset {first} has lost its marker, and is aborted", self.name);
        let marker = Marker {
            producer: batch.life(),
            verdict: Verdict::Abort,
            coordinator_epoch: coordinator_epoch.unwrap_or_default(),
        };
        self.write(state, marker.to_batch(now_ms), now_ms).map(drop)
    }

    /// One with no warrant is from an operator. `leader_epoch` is as in [`WriteTerms`].
    pub fn append_marker(
        &self,
        marker: Marker,
        leader_epoch: Option<LeaderEpoch>,
        warrant: Option<Warrant>,
    ) -> Result<Commit, ErrorCode> {
        let (now_ms, id) = (self.shared.host.wall_clock_ms(), marker.producer.id);
        let terms = WriteTerms { needs_commit: true, leader_epoch, ..WriteTerms::default() };
        let (batch, state) = (marker.to_batch(now_ms), &mut *self.state.lock());
        self.check_terms(state, terms).map_err(|error| error.code())?;
        // The producer's writes were refused, and its marker would take an offset that belongs to the source.
        if let Mirroring::From(_) = state.log.config().mirroring
            && state.log.producer(id).is_none_or(|known| known.open_from.is_none())
        {
            return Ok(Commit::default());
        }
        state.log.check_sequence(batch.header(), now_ms).map_err(|error| error.code())?;
        let is_timely = match warrant {
            _ if self.shared.host.planted().has(Bug::TakesLateMarkers) => true,
            Some(Warrant { leader_epoch, turn }) => {
                state.role.lead(Some(leader_epoch))?.turns.take(id, turn, &state.log)
            }
            None => state.log.producer(id).and_then(|known| known.coordinator_epoch) <= Some(marker.coordinator_epoch),
        };
        if !is_timely {
            return Err(ErrorCode::TransactionCoordinatorFenced);
        }
        let written = self.write(state, batch, now_ms).map_err(|error| error.code())?;
        state.commit(written.end_offset, None)
    }

    pub fn producers(&self) -> Vec<(ProducerId, Producer)> {
        self.state.lock().log.producers().map(|(id, producer)| (id, producer.clone())).collect()
    }
}
