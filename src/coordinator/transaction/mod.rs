//! One transactional id: its producer, and that producer's transaction.
//!
//! Two protocols share this. In the older one a producer keeps its epoch until it is replaced or times out. In the newer
//! (KIP-890) every transaction ends by raising it, so nothing that is left over from one can pass for part of the next.

mod machine;
mod metadata;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use floodmark_config::TransactionConfig;
use floodmark_replication::CoordinatorRevision;
use floodmark_wire::records::{TransactionMarker, TransactionResult};
use floodmark_wire::{ErrorCode, LeaderEpoch, ProducerEpoch, ProducerId, ProducerIdAndEpoch};
use tokio::sync::oneshot;
use tokio::time::Instant;

pub use machine::TransactionStateMachine;
pub use metadata::{TransactionMetadata, TransactionalIdState};

use crate::TopicPartition;
use crate::runtime::{EXPIRY_RETRY_BACKOFF, StepContext};
use crate::timer_map::TimerMapItem;

/// Markers may carry it. No producer is given it, since a transaction of its own could not then be fenced.
const MAX_EPOCH: ProducerEpoch = ProducerEpoch(i16::MAX);
const COMPLETION_LINGER: Duration = Duration::from_millis(200);

pub struct Transaction {
    id: Arc<str>,
    config: TransactionConfig,
    pub metadata: Option<TransactionMetadata>,
    /// Rises with each record that this coordinator writes for the id.
    pub revision: u64,
    /// When the status is to be stored, or else the transaction times out, or else the id expires.
    deadline: Option<Instant>,
    is_stored: bool,
    has_new_decision: bool,
    /// Each is dropped when the markers are written.
    marker_waiters: Vec<oneshot::Sender<()>>,
    /// The number of the newest request for the id. An older one that is still waiting has most likely lost its client.
    newest_init_number: u64,
    /// The newest connection that has added to the transaction, and the older ones that have tried to end it.
    newest_adding_connection: Option<u64>,
    refused_end_connections: BTreeSet<u64>,
}

/// A request for the id.
#[derive(Clone, Copy, Debug)]
pub struct InitProducerParams {
    /// One who had it, and wants a new epoch, says which it has (KIP-360).
    pub expected_producer: Option<ProducerIdAndEpoch>,
    pub timeout_ms: i32,
    /// They are numbered as they arrive.
    pub number: u64,
}

/// A request to end a transaction.
#[derive(Clone, Copy, Debug)]
pub struct EndTransactionParams {
    pub producer: ProducerIdAndEpoch,
    pub result: TransactionResult,
    /// Whether it is in the newer protocol.
    pub bumps_epoch: bool,
    /// Connections are numbered as they are opened.
    pub connection_number: u64,
}

/// The markers that a transaction needs, once its decision is committed.
#[derive(Clone, Debug)]
pub struct TransactionDecision {
    pub transactional_id: Arc<str>,
    pub marker: TransactionMarker,
    pub revision: CoordinatorRevision,
    pub partitions: BTreeSet<TopicPartition>,
}

/// Why a request has no answer, or none yet.
#[derive(Debug)]
pub enum OperationBlocked {
    Refused(ErrorCode),
    /// It should be made again when this ends.
    AwaitingMarkers(oneshot::Receiver<()>),
    /// It should be made again with an unused producer id.
    NeedsProducerId,
}

impl From<ErrorCode> for OperationBlocked {
    fn from(error: ErrorCode) -> Self {
        Self::Refused(error)
    }
}

impl TimerMapItem for Transaction {
    fn next_deadline(&self) -> Option<Instant> {
        self.deadline
    }

    fn is_vacant(&self) -> bool {
        self.metadata.is_none()
    }
}

impl Transaction {
    pub fn new(id: Arc<str>, config: TransactionConfig) -> Self {
        let (status, revision, deadline, has_new_decision, waiting, newest_init, added_on, refused_enders) =
            Default::default();
        Self {
            id,
            config,
            metadata: status,
            revision,
            deadline,
            is_stored: true,
            has_new_decision,
            marker_waiters: waiting,
            newest_init_number: newest_init,
            newest_adding_connection: added_on,
            refused_end_connections: refused_enders,
        }
    }

    /// Fences whoever had the id, and aborts what they left open.
    pub fn init_producer_id(
        &mut self,
        InitProducerParams { expected_producer: claims, timeout_ms, number }: InitProducerParams,
        unused: Option<ProducerId>,
        step: &mut StepContext<'_>,
    ) -> Result<ProducerIdAndEpoch, OperationBlocked> {
        if number < self.newest_init_number {
            return Err(ErrorCode::ConcurrentTransactions.into());
        }
        self.newest_init_number = number;
        let producer = match &self.metadata {
            None => None,
            Some(status)
                if claims.is_some_and(|life| life != status.producer && Some(life) != status.previous_producer) =>
            {
                return Err(ErrorCode::ProducerFenced.into());
            }
            Some(TransactionMetadata { state: TransactionalIdState::Ongoing, .. }) => {
                self.prepare_end(TransactionResult::Abort, true, claims, step)?;
                return Err(self.wait_for_markers());
            }
            Some(TransactionMetadata { state: TransactionalIdState::Prepare(_), .. }) => {
                return Err(self.wait_for_markers());
            }
            Some(status) if claims.is_some() && claims == status.previous_producer => Some(status.producer),
            Some(status) => Some(with_bumped_epoch(status.producer)),
        };
        let producer = producer.filter(|life| life.epoch < MAX_EPOCH).map_or_else(|| new_producer(unused), Ok)?;
        let (phase, partitions) = (TransactionalIdState::Empty, BTreeSet::new());
        self.store(
            TransactionMetadata {
                producer,
                previous_producer: claims,
                timeout_ms,
                state: phase,
                partitions,
                updated_ms: 0,
                started_ms: -1,
            },
            step,
        )?;
        Ok(producer)
    }

    /// Begins a transaction unless one is open. `connection` is the producer's own, if it has asked by itself.
    pub fn add_partitions(
        &mut self,
        producer: ProducerIdAndEpoch,
        partitions: &[TopicPartition],
        connection: Option<u64>,
        step: &mut StepContext<'_>,
    ) -> Result<(), OperationBlocked> {
        let status = self.validate_producer_after_markers(producer)?;
        let is_open = status.state == TransactionalIdState::Ongoing;
        if !is_open || partitions.iter().any(|partition| !status.partitions.contains(partition)) {
            let started_ms = if is_open { status.started_ms } else { step.wall_clock_ms };
            let mut status = TransactionMetadata {
                state: TransactionalIdState::Ongoing,
                previous_producer: None,
                started_ms,
                ..status.clone()
            };
            status.partitions.extend(partitions.iter().cloned());
            self.store(status, step)?;
        }
        self.newest_adding_connection = connection.max(self.newest_adding_connection.filter(|_| is_open));
        self.refused_end_connections.clear();
        Ok(())
    }

    /// Whether each of `partitions` is in the open transaction.
    pub fn verify_partitions(
        &mut self,
        producer: ProducerIdAndEpoch,
        partitions: &[TopicPartition],
    ) -> Result<Vec<bool>, OperationBlocked> {
        let status = self.validate_producer_after_markers(producer)?;
        Ok(partitions.iter().map(|partition| status.partitions.contains(partition)).collect())
    }

    /// Returns what the producer is called from now on.
    pub fn end(
        &mut self,
        end: EndTransactionParams,
        unused: Option<ProducerId>,
        step: &mut StepContext<'_>,
    ) -> Result<ProducerIdAndEpoch, OperationBlocked> {
        let EndTransactionParams {
            producer,
            result: verdict,
            bumps_epoch: raises_epoch,
            connection_number: connection,
        } = end;
        let retried =
            self.metadata.as_ref().filter(|status| raises_epoch && status.previous_producer == Some(producer));
        let is_retry = retried.is_some();
        let phase = match retried {
            Some(status) => status.state,
            None if raises_epoch => self.validate_producer_after_markers(producer)?.state,
            None => self.validate_producer(producer)?.state,
        };
        match phase {
            // With no new epoch, this may be a stray copy of the request that ended the transaction before. A stray's
            // connection is one that the producer has given up, so it does not ask twice.
            TransactionalIdState::Ongoing
                if !raises_epoch
                    && Some(connection) < self.newest_adding_connection
                    && self.refused_end_connections.insert(connection) =>
            {
                return Err(ErrorCode::ConcurrentTransactions.into());
            }
            TransactionalIdState::Ongoing => {
                self.prepare_end(verdict, raises_epoch, raises_epoch.then_some(producer), step)?
            }
            TransactionalIdState::Empty if is_retry => return Err(ErrorCode::ProducerFenced.into()),
            // The producer cannot know whether a write of its own has begun one, or still will.
            _ if raises_epoch && !is_retry && verdict == TransactionResult::Abort => {
                self.prepare_end(verdict, true, Some(producer), step)?
            }
            TransactionalIdState::Prepare(taken) | TransactionalIdState::Complete(taken)
                if taken == verdict && is_retry == raises_epoch => {}
            _ => return Err(ErrorCode::InvalidTxnState.into()),
        }
        self.usable_producer(unused, step)
    }

    /// The producer's name, which is a new one if its epochs are used up.
    fn usable_producer(
        &mut self,
        unused: Option<ProducerId>,
        step: &mut StepContext<'_>,
    ) -> Result<ProducerIdAndEpoch, OperationBlocked> {
        match self.metadata.as_ref().ok_or(ErrorCode::InvalidProducerIdMapping)? {
            status if status.producer.epoch < MAX_EPOCH => Ok(status.producer),
            TransactionMetadata { state: TransactionalIdState::Prepare(_), .. } => Err(self.wait_for_markers()),
            status => {
                let producer = new_producer(unused)?;
                self.store(TransactionMetadata { producer, ..status.clone() }, step)?;
                Ok(producer)
            }
        }
    }

    /// For once every marker of the decision is committed. That is stored only if no other record follows soon: a
    /// successor that does not find it merely sends the markers again.
    pub fn complete(&mut self, step: &StepContext<'_>) {
        if let Some(status) = &mut self.metadata
            && let TransactionalIdState::Prepare(verdict) = status.state
        {
            (status.state, status.partitions) = (TransactionalIdState::Complete(verdict), BTreeSet::new());
            (self.is_stored, self.deadline) = (false, Some(step.now + COMPLETION_LINGER));
            self.marker_waiters.clear();
        }
    }

    pub fn expire(&mut self, step: &mut StepContext<'_>) {
        let Some(status) = self.metadata.as_ref().filter(|_| self.deadline.is_some_and(|due| due <= step.now)) else {
            return;
        };
        let outcome = if !self.is_stored {
            self.store(status.clone(), step)
        } else if status.state == TransactionalIdState::Ongoing {
            let (id, timeout_ms) = (self.id.clone(), status.timeout_ms);
            let aborted = self.prepare_end(TransactionResult::Abort, true, Some(status.producer), step);
            aborted.inspect(|()| {
                tracing::info!("the transaction of {id:?} has been open for {timeout_ms} ms, and is aborted")
            })
        } else {
            let tombstone = (metadata::encode_key(&self.id), None);
            step.journal.append(&mut [tombstone].into_iter()).map(|()| (self.metadata, self.deadline) = (None, None))
        };
        if outcome.is_err() {
            self.deadline = Some(step.now + EXPIRY_RETRY_BACKOFF);
        }
    }

    pub fn take_decision(&mut self, coordinator_epoch: LeaderEpoch) -> Option<TransactionDecision> {
        let status = self.metadata.as_ref().filter(|_| std::mem::take(&mut self.has_new_decision))?;
        let TransactionalIdState::Prepare(verdict) = status.state else { return None };
        Some(TransactionDecision {
            transactional_id: self.id.clone(),
            marker: TransactionMarker { producer: status.producer, result: verdict, coordinator_epoch },
            revision: CoordinatorRevision { coordinator_epoch, revision: self.revision },
            partitions: status.partitions.clone(),
        })
    }

    /// Acts on a status that has just been stored, or loaded.
    pub fn on_metadata_changed(&mut self, step: &StepContext<'_>) {
        let Some(status) = &self.metadata else { return };
        let after = |since_ms: i64, span_ms: i32| {
            let left_ms = i64::from(span_ms).saturating_sub(step.wall_clock_ms.saturating_sub(since_ms).max(0));
            step.now + Duration::from_millis(left_ms.max(0) as u64)
        };
        self.deadline = match status.state {
            TransactionalIdState::Ongoing => Some(after(status.started_ms, status.timeout_ms)),
            TransactionalIdState::Empty | TransactionalIdState::Complete(_) => {
                Some(after(status.updated_ms, self.config.id_expiration_ms))
            }
            TransactionalIdState::Prepare(_) => None,
        };
        self.has_new_decision = matches!(status.state, TransactionalIdState::Prepare(_));
    }

    fn prepare_end(
        &mut self,
        verdict: TransactionResult,
        raises_epoch: bool,
        previous: Option<ProducerIdAndEpoch>,
        step: &mut StepContext<'_>,
    ) -> Result<(), ErrorCode> {
        let mut status = self.metadata.clone().ok_or(ErrorCode::InvalidProducerIdMapping)?;
        if status.state != TransactionalIdState::Ongoing {
            status.started_ms = step.wall_clock_ms;
        }
        let producer = if raises_epoch { with_bumped_epoch(status.producer) } else { status.producer };
        self.store(
            TransactionMetadata {
                producer,
                previous_producer: previous,
                state: TransactionalIdState::Prepare(verdict),
                ..status
            },
            step,
        )
    }

    fn store(&mut self, mut status: TransactionMetadata, step: &mut StepContext<'_>) -> Result<(), ErrorCode> {
        status.updated_ms = step.wall_clock_ms;
        step.journal.append(&mut [(metadata::encode_key(&self.id), Some(status.encode()))].into_iter())?;
        (self.metadata, self.revision, self.is_stored) = (Some(status), self.revision + 1, true);
        self.on_metadata_changed(step);
        Ok(())
    }

    fn validate_producer(&self, producer: ProducerIdAndEpoch) -> Result<&TransactionMetadata, ErrorCode> {
        let status = self.metadata.as_ref().filter(|status| status.producer.id == producer.id);
        let status = status.ok_or(ErrorCode::InvalidProducerIdMapping)?;
        if status.producer == producer && producer.epoch < MAX_EPOCH {
            Ok(status)
        } else {
            Err(ErrorCode::ProducerFenced)
        }
    }

    fn validate_producer_after_markers(
        &mut self,
        producer: ProducerIdAndEpoch,
    ) -> Result<&TransactionMetadata, OperationBlocked> {
        if matches!(self.validate_producer(producer)?.state, TransactionalIdState::Prepare(_)) {
            return Err(self.wait_for_markers());
        }
        Ok(self.validate_producer(producer)?)
    }

    fn wait_for_markers(&mut self) -> OperationBlocked {
        let (sender, marked) = oneshot::channel();
        self.marker_waiters.retain(|earlier| !earlier.is_closed());
        self.marker_waiters.push(sender);
        OperationBlocked::AwaitingMarkers(marked)
    }
}

fn with_bumped_epoch(producer: ProducerIdAndEpoch) -> ProducerIdAndEpoch {
    ProducerIdAndEpoch { epoch: producer.epoch.next(), ..producer }
}

fn new_producer(unused: Option<ProducerId>) -> Result<ProducerIdAndEpoch, OperationBlocked> {
    Ok(ProducerIdAndEpoch { id: unused.ok_or(OperationBlocked::NeedsProducerId)?, epoch: ProducerEpoch(0) })
}
