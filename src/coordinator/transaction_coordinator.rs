//! The transaction coordinator's API. Each method finds the transactional id's shard, runs one operation on it, and
//! holds the result back until it is safe to reveal.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use floodmark_bugs::Bug;
use floodmark_config::TransactionConfig;
use floodmark_host::{Host, RateLimitedLog, warn_rate_limited};
use floodmark_metadata::TRANSACTIONS_TOPIC;
use floodmark_replication::{CoordinatorRevision, ReplicaManager};
use floodmark_wire::{ErrorCode, PartitionId, ProducerId, ProducerIdAndEpoch};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};

use crate::runtime::{CoordinatorRuntime, Shard, StepContext};
use crate::transaction::{InitProducerParams, OperationBlocked, Transaction, TransactionStateMachine};
use crate::{EndTransactionParams, TopicPartition, TransactionDecision, TransactionMetadata};

/// Coordinates the transactional ids of the `__transaction_state` partitions that this broker leads.
pub struct TransactionCoordinator {
    host: Host,
    machine: TransactionStateMachine,
    runtime: CoordinatorRuntime<TransactionStateMachine>,
    /// How long a request waits for the markers of the previous transaction, which may have to wait for a failover.
    marker_timeout: Duration,
    /// Numbers InitProducerId requests in the order in which they arrive.
    next_init_number: AtomicU64,
    rate_limited_log: RateLimitedLog,
}

/// The coordinator's statement of which partitions a producer may write to.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PartitionVerification {
    /// The state that this was read from. A leader rejects it if it has since acted on a later revision.
    pub revision: CoordinatorRevision,
    /// One flag for each partition in the request, in order.
    pub is_in_transaction: Vec<bool>,
}

/// When an operation that wrote no record needs a leadership check. One that wrote a record never does, because
/// committing the record proves that this broker is still the coordinator.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ConfirmLeadership {
    Always,
    /// A success goes to a partition's leader, which can tell from its revision whether it is out of date.
    OnlyForErrors,
}

impl TransactionCoordinator {
    /// Also returns a channel of commit and abort decisions. The caller must pass each one to
    /// [`Self::complete_decision`].
    pub fn new(
        host: Host,
        replicas: ReplicaManager,
        config: TransactionConfig,
        marker_timeout: Duration,
    ) -> (Self, mpsc::UnboundedReceiver<TransactionDecision>) {
        let (decisions, decision_receiver) = mpsc::unbounded_channel();
        let machine = TransactionStateMachine { config, decisions };
        let runtime =
            CoordinatorRuntime::new(host.clone(), replicas, TRANSACTIONS_TOPIC, machine.clone(), marker_timeout);
        let coordinator = Self {
            host,
            machine,
            runtime,
            marker_timeout,
            next_init_number: AtomicU64::new(0),
            rate_limited_log: RateLimitedLog::default(),
        };
        (coordinator, decision_receiver)
    }

    /// Loads and unloads shards as partition leadership changes. Never returns.
    pub async fn run(&self) {
        self.runtime.follow_leadership().await;
    }

    /// The partition whose leader coordinates the transactional id `id`. `None` until the transactions topic exists.
    pub fn partition_for(&self, id: &str) -> Option<PartitionId> {
        self.runtime.partition_for(id)
    }

    /// Handles InitProducerId. `allocate_id` is awaited only if a new producer id is needed.
    pub async fn init_producer_id(
        &self,
        id: &str,
        expected_producer: Option<ProducerIdAndEpoch>,
        timeout_ms: i32,
        allocate_id: impl Future<Output = Option<ProducerId>>,
    ) -> Result<ProducerIdAndEpoch, ErrorCode> {
        if id.is_empty() {
            return Err(ErrorCode::InvalidRequest);
        }
        if !(1..=self.machine.config.max_timeout_ms).contains(&timeout_ms) {
            return Err(ErrorCode::InvalidTransactionTimeout);
        }
        let max_ids = self.machine.config.max_ids;
        let has_capacity =
            self.runtime.shard_for(id).await?.step(|transactions, _| transactions.has_capacity_for(id, max_ids))?;
        if !has_capacity {
            warn_rate_limited!(
                self.rate_limited_log,
                "refused the transactional id {id:.200?}: max.transactional.ids.per.partition is {max_ids}"
            );
            return Err(ErrorCode::PolicyViolation);
        }
        let params = InitProducerParams {
            expected_producer,
            timeout_ms,
            number: self.next_init_number.fetch_add(1, Ordering::Relaxed),
        };
        self.run_operation(id, ConfirmLeadership::Always, allocate_id, |transaction, new_id, step| {
            transaction.init_producer_id(params, new_id, step)
        })
        .await
    }

    /// Adds partitions to the producer's transaction, and begins one if none is open. `connection` is the number of the
    /// producer's connection, or `None` if a partition's leader asks on its behalf.
    pub async fn add_partitions(
        &self,
        id: &str,
        producer: ProducerIdAndEpoch,
        partitions: &[TopicPartition],
        connection: Option<u64>,
    ) -> Result<PartitionVerification, ErrorCode> {
        let confirm = if connection.is_some() { ConfirmLeadership::Always } else { ConfirmLeadership::OnlyForErrors };
        self.run_operation(id, confirm, async { None }, |transaction, _, step| {
            transaction.add_partitions(producer, partitions, connection, step)?;
            Ok(partition_verification(transaction, vec![true; partitions.len()], step))
        })
        .await
    }

    /// Reports which of `partitions` are in the producer's open transaction, without adding any.
    pub async fn verify_partitions(
        &self,
        id: &str,
        producer: ProducerIdAndEpoch,
        partitions: &[TopicPartition],
    ) -> Result<PartitionVerification, ErrorCode> {
        let verify = |transaction: &mut Transaction, _, step: &mut StepContext<'_>| {
            transaction
                .verify_partitions(producer, partitions)
                .map(|is_in_transaction| partition_verification(transaction, is_in_transaction, step))
        };
        let verification = self.run_operation(id, ConfirmLeadership::OnlyForErrors, async { None }, verify).await?;
        // A missing partition fails the producer's write just as an error does, so it too needs a leadership check.
        if verification.is_in_transaction.contains(&false) {
            return self.run_operation(id, ConfirmLeadership::Always, async { None }, verify).await;
        }
        Ok(verification)
    }

    /// Handles EndTxn. It returns once the decision is committed, and the markers are written afterwards. `allocate_id`
    /// is awaited only if the producer's epochs are exhausted.
    pub async fn end_transaction(
        &self,
        id: &str,
        params: EndTransactionParams,
        allocate_id: impl Future<Output = Option<ProducerId>>,
    ) -> Result<ProducerIdAndEpoch, ErrorCode> {
        self.run_operation(id, ConfirmLeadership::Always, allocate_id, |transaction, new_id, step| {
            transaction.end(params, new_id, step)
        })
        .await
    }

    /// Aborts the open transaction of `id` as its timeout would, and waits for the markers. Returns false if none is open.
    pub async fn time_out(&self, id: &str) -> Result<bool, ErrorCode> {
        let confirm = ConfirmLeadership::Always;
        let was_open = self
            .run_operation(id, confirm, async { None }, |transaction, _, step| Ok(transaction.time_out(step)?))
            .await?;
        self.run_operation(id, confirm, async { None }, |transaction, _, _| transaction.require_markers_written())
            .await?;
        Ok(was_open)
    }

    pub async fn describe(&self, id: &str) -> Result<TransactionMetadata, ErrorCode> {
        let not_found = ErrorCode::TransactionalIdNotFound;
        self.run_operation(id, ConfirmLeadership::Always, async { None }, |transaction, _, _| {
            Ok(transaction.metadata.clone().ok_or(not_found)?)
        })
        .await
    }

    /// Calls `pick` on each transactional id that this broker coordinates, under its shard's lock, and collects the
    /// results.
    pub async fn list<T>(&self, pick: impl Fn(&str, &TransactionMetadata) -> Option<T>) -> Result<Vec<T>, ErrorCode> {
        let mut picked = Vec::new();
        for shard in self.runtime.loaded_shards().await? {
            // A shard that has been unloaded meanwhile has no ids that this broker coordinates.
            let _unloaded = shard.step(|transactions, _| {
                picked.extend(
                    transactions.iter().filter_map(|(id, transaction)| pick(id, transaction.metadata.as_ref()?)),
                );
            });
        }
        Ok(picked)
    }

    /// Waits for `decision` to be committed, runs `write_markers`, and marks the transaction complete. It stops if this
    /// broker ceases to be the coordinator; the next coordinator then sends the markers again.
    pub async fn complete_decision(&self, decision: &TransactionDecision, write_markers: impl Future<Output = ()>) {
        let shard = loop {
            match self.runtime.shard_for(&decision.transactional_id).await {
                Ok(shard) if shard.epoch == decision.revision.coordinator_epoch => break shard,
                Err(ErrorCode::CoordinatorLoadInProgress) => {}
                _ => return,
            }
        };
        let work = async {
            if !self.host.planted_bugs().has(Bug::SendsMarkersBeforeDecisionCommits) {
                shard.wait_for_commit_with_retries().await;
            }
            write_markers.await;
            // If the shard has been unloaded, the next coordinator completes the transaction.
            let _unloaded = self
                .with_transaction(&shard, &decision.transactional_id, |transaction, step| transaction.complete(step));
        };
        tokio::select! {
            biased;
            () = work => {}
            () = shard.wait_until_unloaded() => {}
        }
    }

    /// Runs `work` on a transactional id, again after each wait that it asks for, until it has an outcome. The outcome
    /// is held back until everything that `work` wrote or read is committed.
    async fn run_operation<T>(
        &self,
        id: &str,
        confirm: ConfirmLeadership,
        allocate_id: impl Future<Output = Option<ProducerId>>,
        work: impl Fn(&mut Transaction, Option<ProducerId>, &mut StepContext<'_>) -> Result<T, OperationBlocked>,
    ) -> Result<T, ErrorCode> {
        if id.is_empty() {
            return Err(ErrorCode::InvalidRequest);
        }
        let shard = self.runtime.shard_for(id).await?;
        let deadline = Instant::now() + self.marker_timeout;
        let mut allocate_id = Some(allocate_id);
        let mut new_id = None;
        loop {
            let (outcome, has_written) = self.with_transaction(&shard, id, |transaction, step| {
                let revision_before = transaction.revision;
                let outcome = work(transaction, new_id, step);
                (outcome, transaction.revision != revision_before)
            })?;
            let outcome = match outcome {
                Ok(value) => Ok(value),
                Err(OperationBlocked::Refused(error)) => Err(error),
                Err(OperationBlocked::AwaitingMarkers(markers_written)) => {
                    // The signal is that the sender is dropped, so the receiver's own error is expected.
                    let _dropped =
                        timeout_at(deadline, markers_written).await.map_err(|_| ErrorCode::ConcurrentTransactions)?;
                    continue;
                }
                Err(OperationBlocked::NeedsProducerId) => {
                    let allocated = allocate_id.take().ok_or(ErrorCode::CoordinatorLoadInProgress)?.await;
                    new_id = Some(allocated.ok_or(ErrorCode::CoordinatorLoadInProgress)?);
                    continue;
                }
            };
            // Without a leadership check, a deposed coordinator could fence a producer for good, or confirm a commit
            // that it never saw.
            let may_be_stale = outcome.is_ok() && confirm == ConfirmLeadership::OnlyForErrors;
            if has_written || may_be_stale {
                shard.wait_for_commit().await?;
            } else {
                self.runtime.confirm_leadership(&shard).await?;
            }
            return outcome;
        }
    }

    fn with_transaction<T>(
        &self,
        shard: &Shard<TransactionStateMachine>,
        id: &str,
        work: impl FnOnce(&mut Transaction, &mut StepContext<'_>) -> T,
    ) -> Result<T, ErrorCode> {
        shard.step(|transactions, step| self.machine.with_transaction(transactions, id, step, work))
    }
}

fn partition_verification(
    transaction: &Transaction,
    is_in_transaction: Vec<bool>,
    step: &StepContext<'_>,
) -> PartitionVerification {
    PartitionVerification {
        revision: CoordinatorRevision { coordinator_epoch: step.coordinator_epoch, revision: transaction.revision },
        is_in_transaction,
    }
}
