//! One transactional id: its producer, and that producer's transaction.
//!
//! Two protocols share this. In the older one a producer keeps its epoch until it is replaced or times out. In the newer
//! (KIP-890) every transaction ends by raising it, so nothing that is left over from one can pass for part of the next.

mod machine;
mod status;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use floodmark_config::TransactionConfig;
use floodmark_replication::Turn;
use floodmark_wire::records::{Marker, Verdict};
use floodmark_wire::{ErrorCode, LeaderEpoch, ProducerEpoch, ProducerId, ProducerLife};
use tokio::sync::oneshot;
use tokio::time::Instant;

pub use machine::TransactionMachine;
pub use status::{Phase, Status};

use crate::TopicPartition;
use crate::roster::Enrolled;
use crate::runtime::{EXPIRY_RETRY_PAUSE, Step};

/// Markers may carry it. No producer is given it, since a transaction of its own could not then be fenced.
const LAST_EPOCH: ProducerEpoch = ProducerEpoch(i16::MAX);
const COMPLETION_LINGER: Duration = Duration::from_millis(200);

pub struct Transaction {
    id: Arc<str>,
    config: TransactionConfig,
    pub status: Option<Status>,
    /// Rises with each record that this coordinator writes for the id.
    pub revision: u64,
    /// When the status is to be stored, or else the transaction times out, or else the id expires.
    deadline: Option<Instant>,
    is_stored: bool,
    has_new_decision: bool,
    /// Each is dropped when the markers are written.
    waiting: Vec<oneshot::Sender<()>>,
    /// The number of the newest request for the id. An older one that is still waiting has most likely lost its client.
    newest_init: u64,
    /// The newest connection that has added to the transaction, and the older ones that have tried to end it.
    added_on: Option<u64>,
    refused_enders: BTreeSet<u64>,
}

/// A request for the id.
#[derive(Clone, Copy, Debug)]
pub struct Init {
    /// One who had it, and wants a new epoch, says which it has (KIP-360).
    pub claims: Option<ProducerLife>,
    pub timeout_ms: i32,
    /// They are numbered as they arrive.
    pub number: u64,
}

/// A request to end a transaction.
#[derive(Clone, Copy, Debug)]
pub struct End {
    pub producer: ProducerLife,
    pub verdict: Verdict,
    /// Whether it is in the newer protocol.
    pub raises_epoch: bool,
    /// Connections are numbered as they are opened.
    pub connection: u64,
}

/// The markers that a transaction needs, once its decision is committed.
#[derive(Clone, Debug)]
pub struct Decision {
    pub id: Arc<str>,
    pub marker: Marker,
    pub turn: Turn,
    pub partitions: BTreeSet<TopicPartition>,
}

/// Why a request has no answer, or none yet.
#[derive(Debug)]
pub enum Stall {
    Refused(ErrorCode),
    /// It should be made again when this ends.
    UntilMarked(oneshot::Receiver<()>),
    /// It should be made again with an unused producer id.
    UntilGivenId,
}

impl From<ErrorCode> for Stall {
    fn from(error: ErrorCode) -> Self {
        Self::Refused(error)
    }
}

impl Enrolled for Transaction {
    fn next_deadline(&self) -> Option<Instant> {
        self.deadline
    }

    fn is_blank(&self) -> bool {
        self.status.is_none()
    }
}

impl Transaction {
    pub fn new(id: Arc<str>, config: TransactionConfig) -> Self {
        let (status, revision, deadline, has_new_decision, waiting, newest_init, added_on, refused_enders) =
            Default::default();
        Self {
            id,
            config,
            status,
            revision,
            deadline,
            is_stored: true,
            has_new_decision,
            waiting,
            newest_init,
            added_on,
            refused_enders,
        }
    }

    /// Fences whoever had the id, and aborts what they left open.
    pub fn init(
        &mut self,
        Init { claims, timeout_ms, number }: Init,
        unused: Option<ProducerId>,
        step: &mut Step<'_>,
    ) -> Result<ProducerLife, Stall> {
        if number < self.newest_init {
            return Err(ErrorCode::ConcurrentTransactions.into());
        }
        self.newest_init = number;
        let producer = match &self.status {
            None => None,
            Some(status) if claims.is_some_and(|life| life != status.producer && Some(life) != status.previous) => {
                return Err(ErrorCode::ProducerFenced.into());
            }
            Some(Status { phase: Phase::Ongoing, .. }) => {
                self.decide(Verdict::Abort, true, claims, step)?;
                return Err(self.until_marked());
            }
            Some(Status { phase: Phase::Decided(_), .. }) => return Err(self.until_marked()),
            Some(status) if claims.is_some() && claims == status.previous => Some(status.producer),
            Some(status) => Some(raised(status.producer)),
        };
        let producer = producer.filter(|life| life.epoch < LAST_EPOCH).map_or_else(|| first_life(unused), Ok)?;
        let (phase, partitions) = (Phase::Empty, BTreeSet::new());
        self.store(
            Status { producer, previous: claims, timeout_ms, phase, partitions, updated_ms: 0, started_ms: -1 },
            step,
        )?;
        Ok(producer)
    }

    /// Begins a transaction unless one is open. `connection` is the producer's own, if it has asked by itself.
    pub fn add(
        &mut self,
        producer: ProducerLife,
        partitions: &[TopicPartition],
        connection: Option<u64>,
        step: &mut Step<'_>,
    ) -> Result<(), Stall> {
        let status = self.status_when_marked(producer)?;
        let is_open = status.phase == Phase::Ongoing;
        if !is_open || partitions.iter().any(|partition| !status.partitions.contains(partition)) {
            let started_ms = if is_open { status.started_ms } else { step.wall_clock_ms };
            let mut status = Status { phase: Phase::Ongoing, previous: None, started_ms, ..status.clone() };
            status.partitions.extend(partitions.iter().cloned());
            self.store(status, step)?;
        }
        self.added_on = connection.max(self.added_on.filter(|_| is_open));
        self.refused_enders.clear();
        Ok(())
    }

    /// Whether each of `partitions` is in the open transaction.
    pub fn verify(&mut self, producer: ProducerLife, partitions: &[TopicPartition]) -> Result<Vec<bool>, Stall> {
        let status = self.status_when_marked(producer)?;
        Ok(partitions.iter().map(|partition| status.partitions.contains(partition)).collect())
    }

    /// Returns what the producer is called from now on.
    pub fn end(&mut self, end: End, unused: Option<ProducerId>, step: &mut Step<'_>) -> Result<ProducerLife, Stall> {
        let End { producer, verdict, raises_epoch, connection } = end;
        let retried = self.status.as_ref().filter(|status| raises_epoch && status.previous == Some(producer));
        let is_retry = retried.is_some();
        let phase = match retried {
            Some(status) => status.phase,
            None if raises_epoch => self.status_when_marked(producer)?.phase,
            None => self.status_of(producer)?.phase,
        };
        match phase {
            // With no new epoch, this may be a stray copy of the request that ended the transaction before. A stray's
            // connection is one that the producer has given up, so it does not ask twice.
            Phase::Ongoing
                if !raises_epoch && Some(connection) < self.added_on && self.refused_enders.insert(connection) =>
            {
                return Err(ErrorCode::ConcurrentTransactions.into());
            }
            Phase::Ongoing => self.decide(verdict, raises_epoch, raises_epoch.then_some(producer), step)?,
            Phase::Empty if is_retry => return Err(ErrorCode::ProducerFenced.into()),
            // The producer cannot know whether a write of its own has begun one, or still will.
            _ if raises_epoch && !is_retry && verdict == Verdict::Abort => {
                self.decide(verdict, true, Some(producer), step)?
            }
            Phase::Decided(taken) | Phase::Complete(taken) if taken == verdict && is_retry == raises_epoch => {}
            _ => return Err(ErrorCode::InvalidTxnState.into()),
        }
        self.hand_out(unused, step)
    }

    /// The producer's name, which is a new one if its epochs are used up.
    fn hand_out(&mut self, unused: Option<ProducerId>, step: &mut Step<'_>) -> Result<ProducerLife, Stall> {
        match self.status.as_ref().ok_or(ErrorCode::InvalidProducerIdMapping)? {
            status if status.producer.epoch < LAST_EPOCH => Ok(status.producer),
            Status { phase: Phase::Decided(_), .. } => Err(self.until_marked()),
            status => {
                let producer = first_life(unused)?;
                self.store(Status { producer, ..status.clone() }, step)?;
                Ok(producer)
            }
        }
    }

    /// For once every marker of the decision is committed. That is stored only if no other record follows soon: a
    /// successor that does not find it merely sends the markers again.
    pub fn complete(&mut self, step: &Step<'_>) {
        if let Some(status) = &mut self.status
            && let Phase::Decided(verdict) = status.phase
        {
            (status.phase, status.partitions) = (Phase::Complete(verdict), BTreeSet::new());
            (self.is_stored, self.deadline) = (false, Some(step.now + COMPLETION_LINGER));
            self.waiting.clear();
        }
    }

    pub fn expire(&mut self, step: &mut Step<'_>) {
        let Some(status) = self.status.as_ref().filter(|_| self.deadline.is_some_and(|due| due <= step.now)) else {
            return;
        };
        let outcome = if !self.is_stored {
            self.store(status.clone(), step)
        } else if status.phase == Phase::Ongoing {
            let (id, timeout_ms) = (self.id.clone(), status.timeout_ms);
            let aborted = self.decide(Verdict::Abort, true, Some(status.producer), step);
            aborted.inspect(|()| {
                tracing::info!("the transaction of {id:?} has been open for {timeout_ms} ms, and is aborted")
            })
        } else {
            let tombstone = (status::encode_key(&self.id), None);
            step.journal.append(&mut [tombstone].into_iter()).map(|()| (self.status, self.deadline) = (None, None))
        };
        if outcome.is_err() {
            self.deadline = Some(step.now + EXPIRY_RETRY_PAUSE);
        }
    }

    pub fn take_decision(&mut self, coordinator_epoch: LeaderEpoch) -> Option<Decision> {
        let status = self.status.as_ref().filter(|_| std::mem::take(&mut self.has_new_decision))?;
        let Phase::Decided(verdict) = status.phase else { return None };
        Some(Decision {
            id: self.id.clone(),
            marker: Marker { producer: status.producer, verdict, coordinator_epoch },
            turn: Turn { coordinator_epoch, revision: self.revision },
            partitions: status.partitions.clone(),
        })
    }

    /// Acts on a status that has just been stored, or loaded.
    pub fn take_up(&mut self, step: &Step<'_>) {
        let Some(status) = &self.status else { return };
        let after = |since_ms: i64, span_ms: i32| {
            let left_ms = i64::from(span_ms).saturating_sub(step.wall_clock_ms.saturating_sub(since_ms).max(0));
            step.now + Duration::from_millis(left_ms.max(0) as u64)
        };
        self.deadline = match status.phase {
            Phase::Ongoing => Some(after(status.started_ms, status.timeout_ms)),
            Phase::Empty | Phase::Complete(_) => Some(after(status.updated_ms, self.config.id_expiration_ms)),
            Phase::Decided(_) => None,
        };
        self.has_new_decision = matches!(status.phase, Phase::Decided(_));
    }

    fn decide(
        &mut self,
        verdict: Verdict,
        raises_epoch: bool,
        previous: Option<ProducerLife>,
        step: &mut Step<'_>,
    ) -> Result<(), ErrorCode> {
        let mut status = self.status.clone().ok_or(ErrorCode::InvalidProducerIdMapping)?;
        if status.phase != Phase::Ongoing {
            status.started_ms = step.wall_clock_ms;
        }
        let producer = if raises_epoch { raised(status.producer) } else { status.producer };
        self.store(Status { producer, previous, phase: Phase::Decided(verdict), ..status }, step)
    }

    fn store(&mut self, mut status: Status, step: &mut Step<'_>) -> Result<(), ErrorCode> {
        status.updated_ms = step.wall_clock_ms;
        step.journal.append(&mut [(status::encode_key(&self.id), Some(status.encode()))].into_iter())?;
        (self.status, self.revision, self.is_stored) = (Some(status), self.revision + 1, true);
        self.take_up(step);
        Ok(())
    }

    fn status_of(&self, producer: ProducerLife) -> Result<&Status, ErrorCode> {
        let status = self.status.as_ref().filter(|status| status.producer.id == producer.id);
        let status = status.ok_or(ErrorCode::InvalidProducerIdMapping)?;
        if status.producer == producer && producer.epoch < LAST_EPOCH {
            Ok(status)
        } else {
            Err(ErrorCode::ProducerFenced)
        }
    }

    fn status_when_marked(&mut self, producer: ProducerLife) -> Result<&Status, Stall> {
        if matches!(self.status_of(producer)?.phase, Phase::Decided(_)) {
            return Err(self.until_marked());
        }
        Ok(self.status_of(producer)?)
    }

    fn until_marked(&mut self) -> Stall {
        let (sender, marked) = oneshot::channel();
        self.waiting.retain(|earlier| !earlier.is_closed());
        self.waiting.push(sender);
        Stall::UntilMarked(marked)
    }
}

fn raised(producer: ProducerLife) -> ProducerLife {
    ProducerLife { epoch: producer.epoch.next(), ..producer }
}

fn first_life(unused: Option<ProducerId>) -> Result<ProducerLife, Stall> {
    Ok(ProducerLife { id: unused.ok_or(Stall::UntilGivenId)?, epoch: ProducerEpoch(0) })
}
