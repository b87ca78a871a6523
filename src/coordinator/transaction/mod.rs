//! The state machine of one transactional id: its producer, and that producer's transaction.
//!
//! It serves two protocols. In the older one, a producer keeps its epoch until it is replaced or times out. In the
//! newer one (KIP-890), every transaction ends by bumping the epoch, so a delayed request of one transaction cannot
//! pass for part of the next.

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

/// The highest producer epoch. Markers may carry it, but no producer is given it, because that producer could never be
/// fenced by a higher one.
const MAX_EPOCH: ProducerEpoch = ProducerEpoch(i16::MAX);
/// How long the record of a completed transaction is put off, in case the next transaction's record makes it
/// unnecessary.
const COMPLETION_LINGER: Duration = Duration::from_millis(200);

/// One transactional id. Its methods write to the journal, and leave waiting for commits to the caller.
pub struct Transaction {
    id: Arc<str>,
    config: TransactionConfig,
    /// `None` if the id is unknown or has expired.
    pub metadata: Option<TransactionMetadata>,
    /// Increases with each record that this coordinator writes for the id.
    pub revision: u64,
    /// The next timeout. If `metadata` is not stored yet, it is when to store it. Otherwise it is when an open
    /// transaction times out, or when an idle id expires.
    deadline: Option<Instant>,
    /// False while a completion is only in memory. See [`Self::complete`].
    is_stored: bool,
    /// Whether there is a decision that [`Self::take_decision`] has not returned yet.
    has_new_decision: bool,
    /// The requests that wait for the markers to be written. Dropping a sender wakes its request.
    marker_waiters: Vec<oneshot::Sender<()>>,
    /// The number of the newest InitProducerId request. An older one that is still waiting has most likely lost its
    /// client, and must not fence the newer one.
    newest_init_number: u64,
    /// The newest connection that has added partitions to the open transaction.
    newest_adding_connection: Option<u64>,
    /// The older connections whose EndTxn has been refused once. See [`Self::end`].
    refused_end_connections: BTreeSet<u64>,
}

/// An InitProducerId request.
#[derive(Clone, Copy, Debug)]
pub struct InitProducerParams {
    /// The id and epoch that the producer has now, if it is only asking for a new epoch (KIP-360).
    pub expected_producer: Option<ProducerIdAndEpoch>,
    pub timeout_ms: i32,
    /// The request's position in order of arrival.
    pub number: u64,
}

/// An EndTxn request.
#[derive(Clone, Copy, Debug)]
pub struct EndTransactionParams {
    pub producer: ProducerIdAndEpoch,
    pub result: TransactionResult,
    /// Whether the request uses the newer protocol, in which ending a transaction bumps the epoch.
    pub bumps_epoch: bool,
    /// The connection that the request came on. Connections are numbered in the order in which they were opened.
    pub connection_number: u64,
}

/// A decision to commit or abort, with the partitions that need its marker once the decision itself is committed.
#[derive(Clone, Debug)]
pub struct TransactionDecision {
    pub transactional_id: Arc<str>,
    pub marker: TransactionMarker,
    pub revision: CoordinatorRevision,
    pub partitions: BTreeSet<TopicPartition>,
}

/// Why an operation has no result, or none yet.
#[derive(Debug)]
pub enum OperationBlocked {
    /// The operation has failed with this error.
    Refused(ErrorCode),
    /// The operation should be run again when the receiver completes, which is when the markers are written.
    AwaitingMarkers(oneshot::Receiver<()>),
    /// The operation should be run again with a newly allocated producer id.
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
        Self {
            id,
            config,
            metadata: None,
            revision: 0,
            deadline: None,
            is_stored: true,
            has_new_decision: false,
            marker_waiters: Vec::new(),
            newest_init_number: 0,
            newest_adding_connection: None,
            refused_end_connections: BTreeSet::new(),
        }
    }

    /// Gives the transactional id to a new producer or epoch. This fences the previous one, and first aborts any
    /// transaction that it left open.
    pub fn init_producer_id(
        &mut self,
        InitProducerParams { expected_producer, timeout_ms, number }: InitProducerParams,
        new_id: Option<ProducerId>,
        step: &mut StepContext<'_>,
    ) -> Result<ProducerIdAndEpoch, OperationBlocked> {
        if number < self.newest_init_number {
            return Err(ErrorCode::ConcurrentTransactions.into());
        }
        self.newest_init_number = number;
        let is_fenced = |metadata: &TransactionMetadata| {
            expected_producer
                .is_some_and(|expected| expected != metadata.producer && Some(expected) != metadata.previous_producer)
        };
        let producer = match &self.metadata {
            None => None,
            Some(metadata) if is_fenced(metadata) => {
                return Err(ErrorCode::ProducerFenced.into());
            }
            Some(TransactionMetadata { state: TransactionalIdState::Ongoing, .. }) => {
                self.prepare_end(TransactionResult::Abort, true, expected_producer, step)?;
                return Err(self.wait_for_markers());
            }
            Some(TransactionMetadata { state: TransactionalIdState::Prepare(_), .. }) => {
                return Err(self.wait_for_markers());
            }
            // The epoch has already been bumped for this producer, by the abort above or by a request whose response it
            // missed.
            Some(metadata) if expected_producer.is_some() && expected_producer == metadata.previous_producer => {
                Some(metadata.producer)
            }
            Some(metadata) => Some(with_bumped_epoch(metadata.producer)),
        };
        let producer = match producer {
            Some(producer) if producer.epoch < MAX_EPOCH => producer,
            _ => new_producer(new_id)?,
        };
        let metadata = TransactionMetadata {
            producer,
            previous_producer: expected_producer,
            timeout_ms,
            state: TransactionalIdState::Empty,
            partitions: BTreeSet::new(),
            updated_ms: 0,
            started_ms: -1,
        };
        self.store(metadata, step)?;
        Ok(producer)
    }

    /// Adds partitions to the open transaction, and begins one if none is open. `connection` is the number of the
    /// producer's connection, or `None` if a partition's leader asks on its behalf.
    pub fn add_partitions(
        &mut self,
        producer: ProducerIdAndEpoch,
        partitions: &[TopicPartition],
        connection: Option<u64>,
        step: &mut StepContext<'_>,
    ) -> Result<(), OperationBlocked> {
        let metadata = self.validate_producer_after_markers(producer)?;
        let is_open = metadata.state == TransactionalIdState::Ongoing;
        if !is_open || partitions.iter().any(|partition| !metadata.partitions.contains(partition)) {
            let started_ms = if is_open { metadata.started_ms } else { step.wall_clock_ms };
            let mut metadata = TransactionMetadata {
                state: TransactionalIdState::Ongoing,
                previous_producer: None,
                started_ms,
                ..metadata.clone()
            };
            metadata.partitions.extend(partitions.iter().cloned());
            self.store(metadata, step)?;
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
        let metadata = self.validate_producer_after_markers(producer)?;
        Ok(partitions.iter().map(|partition| metadata.partitions.contains(partition)).collect())
    }

    /// Decides to commit or abort, or recognizes a retry of that decision. Returns the id and epoch that the producer
    /// must use next.
    pub fn end(
        &mut self,
        params: EndTransactionParams,
        new_id: Option<ProducerId>,
        step: &mut StepContext<'_>,
    ) -> Result<ProducerIdAndEpoch, OperationBlocked> {
        let EndTransactionParams { producer, result, bumps_epoch, connection_number } = params;
        let retried =
            self.metadata.as_ref().filter(|metadata| bumps_epoch && metadata.previous_producer == Some(producer));
        let is_retry = retried.is_some();
        let state = match retried {
            Some(metadata) => metadata.state,
            None if bumps_epoch => self.validate_producer_after_markers(producer)?.state,
            None => self.validate_producer(producer)?.state,
        };
        match state {
            // Without an epoch bump, a request on an older connection may be a delayed copy of the one that ended the
            // previous transaction. So it is refused once. The producer has abandoned the connection of a delayed copy,
            // so only a genuine request is sent on it again.
            TransactionalIdState::Ongoing
                if !bumps_epoch
                    && Some(connection_number) < self.newest_adding_connection
                    && self.refused_end_connections.insert(connection_number) =>
            {
                return Err(ErrorCode::ConcurrentTransactions.into());
            }
            TransactionalIdState::Ongoing => {
                self.prepare_end(result, bumps_epoch, bumps_epoch.then_some(producer), step)?
            }
            TransactionalIdState::Empty if is_retry => return Err(ErrorCode::ProducerFenced.into()),
            // An abort is allowed with no open transaction, because the producer cannot know whether one of its writes
            // has begun a transaction, or still will.
            _ if bumps_epoch && !is_retry && result == TransactionResult::Abort => {
                self.prepare_end(result, true, Some(producer), step)?
            }
            // A retry of the request that made this decision.
            TransactionalIdState::Prepare(decided) | TransactionalIdState::Complete(decided)
                if decided == result && is_retry == bumps_epoch => {}
            _ => return Err(ErrorCode::InvalidTxnState.into()),
        }
        self.usable_producer(new_id, step)
    }

    /// The id and epoch for the producer's next transaction. If its epochs are exhausted, it gets a new id, but only
    /// after the markers for the old one are written.
    fn usable_producer(
        &mut self,
        new_id: Option<ProducerId>,
        step: &mut StepContext<'_>,
    ) -> Result<ProducerIdAndEpoch, OperationBlocked> {
        match self.metadata.as_ref().ok_or(ErrorCode::InvalidProducerIdMapping)? {
            metadata if metadata.producer.epoch < MAX_EPOCH => Ok(metadata.producer),
            TransactionMetadata { state: TransactionalIdState::Prepare(_), .. } => Err(self.wait_for_markers()),
            metadata => {
                let producer = new_producer(new_id)?;
                self.store(TransactionMetadata { producer, ..metadata.clone() }, step)?;
                Ok(producer)
            }
        }
    }

    /// Marks the transaction complete, once all its markers are committed. The record for that is written only if no
    /// other record follows soon: a successor that does not find it merely sends the markers again.
    pub fn complete(&mut self, step: &StepContext<'_>) {
        if let Some(metadata) = &mut self.metadata
            && let TransactionalIdState::Prepare(result) = metadata.state
        {
            metadata.state = TransactionalIdState::Complete(result);
            metadata.partitions = BTreeSet::new();
            self.is_stored = false;
            self.deadline = Some(step.now + COMPLETION_LINGER);
            self.marker_waiters.clear();
        }
    }

    /// Handles the deadline if it is due: stores a completion, aborts a transaction that has timed out, or deletes an
    /// idle id.
    pub fn expire(&mut self, step: &mut StepContext<'_>) {
        let Some(metadata) = &self.metadata else { return };
        if self.deadline.is_none_or(|deadline| deadline > step.now) {
            return;
        }
        let outcome = if !self.is_stored {
            self.store(metadata.clone(), step)
        } else if metadata.state == TransactionalIdState::Ongoing {
            let id = self.id.clone();
            let timeout_ms = metadata.timeout_ms;
            let aborted = self.time_out(step).map(drop);
            if aborted.is_ok() {
                tracing::info!("the transaction of {id:?} has been open for {timeout_ms} ms, and is aborted");
            }
            aborted
        } else {
            let tombstone = (metadata::encode_key(&self.id), None);
            let deleted = step.journal.append(&mut [tombstone].into_iter());
            if deleted.is_ok() {
                self.metadata = None;
                self.deadline = None;
            }
            deleted
        };
        if outcome.is_err() {
            self.deadline = Some(step.now + EXPIRY_RETRY_BACKOFF);
        }
    }

    /// Aborts the open transaction as its timeout would. Returns false if none is open.
    pub fn time_out(&mut self, step: &mut StepContext<'_>) -> Result<bool, ErrorCode> {
        let open = self.metadata.as_ref().filter(|metadata| metadata.state == TransactionalIdState::Ongoing);
        let Some(producer) = open.map(|metadata| metadata.producer) else { return Ok(false) };
        self.prepare_end(TransactionResult::Abort, true, Some(producer), step)?;
        Ok(true)
    }

    /// Blocks the operation while markers are being written.
    pub fn require_markers_written(&mut self) -> Result<(), OperationBlocked> {
        match self.metadata.as_ref().map(|metadata| metadata.state) {
            Some(TransactionalIdState::Prepare(_)) => Err(self.wait_for_markers()),
            _ => Ok(()),
        }
    }

    /// Returns the decision whose markers must be sent, once for each time that it is made or loaded.
    pub fn take_decision(&mut self, coordinator_epoch: LeaderEpoch) -> Option<TransactionDecision> {
        let metadata = self.metadata.as_ref()?;
        if !std::mem::take(&mut self.has_new_decision) {
            return None;
        }
        let TransactionalIdState::Prepare(result) = metadata.state else { return None };
        Some(TransactionDecision {
            transactional_id: self.id.clone(),
            marker: TransactionMarker { producer: metadata.producer, result, coordinator_epoch },
            revision: CoordinatorRevision { coordinator_epoch, revision: self.revision },
            partitions: metadata.partitions.clone(),
        })
    }

    /// Sets the deadline, and flags any decision, for metadata that has just been stored or loaded.
    pub fn on_metadata_changed(&mut self, step: &StepContext<'_>) {
        let Some(metadata) = &self.metadata else { return };
        let deadline_after = |since_ms: i64, span_ms: i32| {
            let left_ms = i64::from(span_ms).saturating_sub(step.wall_clock_ms.saturating_sub(since_ms).max(0));
            step.now + Duration::from_millis(left_ms.max(0) as u64)
        };
        self.deadline = match metadata.state {
            TransactionalIdState::Ongoing => Some(deadline_after(metadata.started_ms, metadata.timeout_ms)),
            TransactionalIdState::Empty | TransactionalIdState::Complete(_) => {
                Some(deadline_after(metadata.updated_ms, self.config.id_expiration_ms))
            }
            TransactionalIdState::Prepare(_) => None,
        };
        self.has_new_decision = matches!(metadata.state, TransactionalIdState::Prepare(_));
    }

    /// Stores the decision to commit or abort.
    fn prepare_end(
        &mut self,
        result: TransactionResult,
        bumps_epoch: bool,
        previous_producer: Option<ProducerIdAndEpoch>,
        step: &mut StepContext<'_>,
    ) -> Result<(), ErrorCode> {
        let mut metadata = self.metadata.clone().ok_or(ErrorCode::InvalidProducerIdMapping)?;
        if metadata.state != TransactionalIdState::Ongoing {
            metadata.started_ms = step.wall_clock_ms;
        }
        let producer = if bumps_epoch { with_bumped_epoch(metadata.producer) } else { metadata.producer };
        let state = TransactionalIdState::Prepare(result);
        self.store(TransactionMetadata { producer, previous_producer, state, ..metadata }, step)
    }

    /// Appends `metadata` to the journal, and adopts it only if that succeeds.
    fn store(&mut self, mut metadata: TransactionMetadata, step: &mut StepContext<'_>) -> Result<(), ErrorCode> {
        metadata.updated_ms = step.wall_clock_ms;
        step.journal.append(&mut [(metadata::encode_key(&self.id), Some(metadata.encode()))].into_iter())?;
        self.metadata = Some(metadata);
        self.revision += 1;
        self.is_stored = true;
        self.on_metadata_changed(step);
        Ok(())
    }

    /// Returns the metadata, if `producer` is the id's current producer and epoch.
    fn validate_producer(&self, producer: ProducerIdAndEpoch) -> Result<&TransactionMetadata, ErrorCode> {
        let metadata = self.metadata.as_ref().filter(|metadata| metadata.producer.id == producer.id);
        let metadata = metadata.ok_or(ErrorCode::InvalidProducerIdMapping)?;
        if metadata.producer == producer && producer.epoch < MAX_EPOCH {
            Ok(metadata)
        } else {
            Err(ErrorCode::ProducerFenced)
        }
    }

    /// Like [`Self::validate_producer`], but blocks the operation while the previous transaction's markers are being
    /// written.
    fn validate_producer_after_markers(
        &mut self,
        producer: ProducerIdAndEpoch,
    ) -> Result<&TransactionMetadata, OperationBlocked> {
        self.validate_producer(producer)?;
        self.require_markers_written()?;
        Ok(self.validate_producer(producer)?)
    }

    fn wait_for_markers(&mut self) -> OperationBlocked {
        let (sender, markers_written) = oneshot::channel();
        self.marker_waiters.retain(|earlier| !earlier.is_closed());
        self.marker_waiters.push(sender);
        OperationBlocked::AwaitingMarkers(markers_written)
    }
}

fn with_bumped_epoch(producer: ProducerIdAndEpoch) -> ProducerIdAndEpoch {
    ProducerIdAndEpoch { epoch: producer.epoch.next(), ..producer }
}

fn new_producer(new_id: Option<ProducerId>) -> Result<ProducerIdAndEpoch, OperationBlocked> {
    Ok(ProducerIdAndEpoch { id: new_id.ok_or(OperationBlocked::NeedsProducerId)?, epoch: ProducerEpoch(0) })
}
