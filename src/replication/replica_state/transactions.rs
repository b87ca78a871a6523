//! A partition leader's part in transactions: it lets a transaction open only once the coordinator has verified it, and
//! it takes only the marker that is meant to end it.
//!
//! Both a verification and a marker can arrive late. Each carries the [`CoordinatorRevision`] at which the coordinator
//! issued it, and neither counts once a later revision has been acted on. So no write opens a transaction that nobody
//! will end, and no marker ends the wrong transaction.

use std::collections::BTreeMap;

use floodmark_bugs::Bug;
use floodmark_storage::Log;
use floodmark_wire::records::{BatchHeader, TransactionMarker, TransactionResult};
use floodmark_wire::{ApiError, ErrorCode, LeaderEpoch, ProducerId, ProducerIdAndEpoch};
use serde::{Deserialize, Serialize};

use super::EventContext;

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

/// What a leader has accepted from the transaction coordinators, in one leader epoch.
#[derive(Default)]
pub struct Transactions {
    /// The last revision that was acted on for each producer.
    revisions: BTreeMap<ProducerId, CoordinatorRevision>,
}

impl Transactions {
    /// Whether the next transactional write of `producer` needs a [`VerificationGuard`]. It does unless the producer
    /// has a transaction open in `log`.
    pub fn needs_verification(&self, log: &Log, producer: ProducerIdAndEpoch) -> bool {
        log.producer(producer.id)
            .is_none_or(|known| known.epoch != producer.epoch || known.transaction_first_offset.is_none())
    }

    /// Checks that a batch fits its producer's transaction state. A transactional batch needs an open transaction or a
    /// current guard, and any other batch must not fall inside an open transaction.
    pub fn check_batch(
        &mut self,
        log: &Log,
        header: &BatchHeader,
        guard: Option<VerificationGuard>,
        leader_epoch: LeaderEpoch,
        context: &EventContext,
    ) -> Result<(), ApiError> {
        let Some(producer) = header.producer.map(|batch| batch.id_and_epoch()) else { return Ok(()) };
        if !header.is_transactional() {
            let Some(first) = log.producer(producer.id).and_then(|known| known.transaction_first_offset) else {
                return Ok(());
            };
            let problem = format!("Producer {} has had a transaction open since offset {first}.", producer.id);
            return Err(ApiError::new(ErrorCode::InvalidTxnState, problem));
        }
        let is_admitted = if !self.needs_verification(log, producer) {
            true
        } else if let Some(guard) = guard {
            self.try_advance(log, producer.id, guard, leader_epoch)?
        } else {
            context.has_bug(Bug::SkipsVerification)
        };
        // NotEnoughReplicas is the one error that every client retries. The retry is verified again, and the
        // coordinator then says what has become of the transaction.
        let problem = "The transaction has ended here since its coordinator was asked.";
        if is_admitted { Ok(()) } else { Err(ApiError::new(ErrorCode::NotEnoughReplicas, problem)) }
    }

    /// Checks that a marker is not out of date. One with no `guard` comes from an operator.
    pub fn check_marker(
        &mut self,
        log: &Log,
        marker: &TransactionMarker,
        guard: Option<VerificationGuard>,
        leader_epoch: LeaderEpoch,
    ) -> Result<(), ErrorCode> {
        let is_timely = match guard {
            Some(guard) => self.try_advance(log, marker.producer.id, guard, leader_epoch)?,
            None => last_marker_epoch(log, marker.producer.id) <= Some(marker.coordinator_epoch),
        };
        if is_timely { Ok(()) } else { Err(ErrorCode::TransactionCoordinatorFenced) }
    }

    /// Records the guard's revision as the producer's latest. Returns false instead if a later one has been acted on,
    /// or the log holds a marker from a later coordinator.
    fn try_advance(
        &mut self,
        log: &Log,
        producer: ProducerId,
        VerificationGuard { leader_epoch: guard_epoch, revision }: VerificationGuard,
        leader_epoch: LeaderEpoch,
    ) -> Result<bool, ErrorCode> {
        if guard_epoch != leader_epoch {
            return Err(ErrorCode::NotLeaderOrFollower);
        }
        if Some(revision.coordinator_epoch) < last_marker_epoch(log, producer)
            || Some(&revision) < self.revisions.get(&producer)
        {
            return Ok(false);
        }
        // Bounds the map, by forgetting the producers that the log has forgotten.
        if self.revisions.len() > 2 * log.producers().len() {
            self.revisions.retain(|&id, _| log.producer(id).is_some());
        }
        self.revisions.insert(producer, revision);
        Ok(true)
    }
}

/// The coordinator epoch of the producer's last marker in `log`.
fn last_marker_epoch(log: &Log, producer: ProducerId) -> Option<LeaderEpoch> {
    log.producer(producer)?.coordinator_epoch
}

/// The marker that aborts a transaction which the batch's producer still has open from an earlier producer epoch.
///
/// There is such a transaction only if a loss of data took its marker, and its records must not share the result of the
/// transaction that begins now. Call this only for a batch that has passed [`Transactions::check_batch`].
pub fn leftover_abort_marker(log: &Log, header: &BatchHeader) -> Option<TransactionMarker> {
    let producer = header.producer.filter(|producer| header.is_transactional() && producer.has_sequence())?;
    let earlier = log.producer(producer.id).filter(|known| known.epoch < producer.epoch)?;
    let first = earlier.transaction_first_offset?;
    tracing::warn!("{}: the transaction from offset {first} has lost its marker, and is aborted", log.name());
    Some(TransactionMarker {
        producer: producer.id_and_epoch(),
        result: TransactionResult::Abort,
        coordinator_epoch: earlier.coordinator_epoch.unwrap_or_default(),
    })
}
