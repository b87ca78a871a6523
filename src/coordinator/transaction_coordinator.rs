//! The transaction coordinator: transactional ids on the runtime, and their requests.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use floodmark_config::{FailureTimeouts, TransactionConfig};
use floodmark_host::{Bug, Host, RateLimitedLog, warn_rate_limited};
use floodmark_metadata::TRANSACTIONS_TOPIC;
use floodmark_replication::{CoordinatorRevision, ReplicaManager};
use floodmark_wire::{ErrorCode, PartitionId, ProducerId, ProducerIdAndEpoch};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};

use crate::runtime::{CoordinatorRuntime, Shard, StepContext};
use crate::transaction::{InitProducerParams, OperationBlocked, Transaction, TransactionStateMachine};
use crate::{EndTransactionParams, TopicPartition, TransactionDecision, TransactionMetadata};

pub struct TransactionCoordinator {
    host: Host,
    machine: TransactionStateMachine,
    runtime: CoordinatorRuntime<TransactionStateMachine>,
    /// How long a request waits for the markers of the transaction before it, which may take a failover.
    marker_timeout: Duration,
    next_init_number: AtomicU64,
    rate_limited_log: RateLimitedLog,
}

/// Which of some partitions a producer may write to.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PartitionVerification {
    pub revision: CoordinatorRevision,
    pub is_in_transaction: Vec<bool>,
}

/// Whether an answer that rests on no new record must come from a coordinator that has no successor.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ConfirmLeadership {
    Always,
    /// A partition's leader sees by the turn that a yes is out of date.
    OnlyForErrors,
}

impl TransactionCoordinator {
    /// Each decision that comes out must be given to [`Self::carry_out`].
    pub fn new(
        host: Host,
        replicas: ReplicaManager,
        config: TransactionConfig,
        timers: FailureTimeouts,
    ) -> (Self, mpsc::UnboundedReceiver<TransactionDecision>) {
        let ((decisions, made), patience) = (mpsc::unbounded_channel(), timers.failover_timeout());
        let machine = TransactionStateMachine { config, decisions };
        let runtime = CoordinatorRuntime::new(host.clone(), replicas, TRANSACTIONS_TOPIC, machine.clone(), patience);
        (
            Self {
                host,
                machine,
                runtime,
                marker_timeout: patience,
                next_init_number: AtomicU64::new(0),
                rate_limited_log: RateLimitedLog::default(),
            },
            made,
        )
    }

    /// Never ends.
    pub async fn run(&self) {
        self.runtime.follow_leadership().await;
    }

    /// The partition whose leader coordinates `id`, once the transactions topic exists.
    pub fn partition_for(&self, id: &str) -> Option<PartitionId> {
        self.runtime.partition_for(id)
    }

    /// `unused_id` is awaited only if one is needed.
    pub async fn init_producer_id(
        &self,
        id: &str,
        claims: Option<ProducerIdAndEpoch>,
        timeout_ms: i32,
        unused_id: impl Future<Output = Option<ProducerId>>,
    ) -> Result<ProducerIdAndEpoch, ErrorCode> {
        if !id.is_empty() && !(1..=self.machine.config.max_timeout_ms).contains(&timeout_ms) {
            return Err(ErrorCode::InvalidTransactionTimeout);
        }
        let most = self.machine.config.max_ids;
        if !id.is_empty() && !self.runtime.shard_for(id).await?.step(|roster, _| roster.has_capacity_for(id, most))? {
            warn_rate_limited!(
                self.rate_limited_log,
                "refused the transactional id {id:.200?}: max.transactional.ids.per.partition is {most}"
            );
            return Err(ErrorCode::PolicyViolation);
        }
        let init = InitProducerParams {
            expected_producer: claims,
            timeout_ms,
            number: self.next_init_number.fetch_add(1, Ordering::Relaxed),
        };
        self.run_operation(id, ConfirmLeadership::Always, unused_id, |each, unused, step| {
            each.init_producer_id(init, unused, step)
        })
        .await
    }

    /// `connection` is the producer's own, if it has asked by itself.
    pub async fn add_partitions(
        &self,
        id: &str,
        producer: ProducerIdAndEpoch,
        partitions: &[TopicPartition],
        connection: Option<u64>,
    ) -> Result<PartitionVerification, ErrorCode> {
        let freshness = if connection.is_some() { ConfirmLeadership::Always } else { ConfirmLeadership::OnlyForErrors };
        self.run_operation(id, freshness, async { None }, |transaction, _, step| {
            transaction.add_partitions(producer, partitions, connection, step)?;
            Ok(partition_verification(transaction, vec![true; partitions.len()], step))
        })
        .await
    }

    pub async fn verify_partitions(
        &self,
        id: &str,
        producer: ProducerIdAndEpoch,
        partitions: &[TopicPartition],
    ) -> Result<PartitionVerification, ErrorCode> {
        let verify = |transaction: &mut Transaction, _, step: &mut StepContext<'_>| {
            transaction
                .verify_partitions(producer, partitions)
                .map(|is_admitted| partition_verification(transaction, is_admitted, step))
        };
        match self.run_operation(id, ConfirmLeadership::OnlyForErrors, async { None }, verify).await? {
            found if found.is_in_transaction.contains(&false) => {
                self.run_operation(id, ConfirmLeadership::Always, async { None }, verify).await
            }
            found => Ok(found),
        }
    }

    /// Returns once the decision is committed. The markers follow.
    pub async fn end_transaction(
        &self,
        id: &str,
        end: EndTransactionParams,
        unused_id: impl Future<Output = Option<ProducerId>>,
    ) -> Result<ProducerIdAndEpoch, ErrorCode> {
        self.run_operation(id, ConfirmLeadership::Always, unused_id, |transaction, unused, step| {
            transaction.end(end, unused, step)
        })
        .await
    }

    pub async fn describe(&self, id: &str) -> Result<TransactionMetadata, ErrorCode> {
        let not_found = ErrorCode::TransactionalIdNotFound;
        self.run_operation(id, ConfirmLeadership::Always, async { None }, |each, _, _| {
            Ok(each.metadata.clone().ok_or(not_found)?)
        })
        .await
    }

    /// What `pick` makes of each id that this broker coordinates.
    pub async fn list<T>(&self, pick: impl Fn(&str, &TransactionMetadata) -> Option<T>) -> Result<Vec<T>, ErrorCode> {
        let mut picked = Vec::new();
        for shard in self.runtime.loaded_shards().await? {
            let _unloaded = shard.step(|roster, _| {
                picked.extend(roster.iter().filter_map(|(id, transaction)| pick(id, transaction.metadata.as_ref()?)));
            });
        }
        Ok(picked)
    }

    /// Commits `decision`, lets `write_markers` run, and records that it has. It stops if this broker ceases to be the
    /// coordinator, and the next one begins again.
    pub async fn complete_decision(&self, decision: &TransactionDecision, write_markers: impl Future<Output = ()>) {
        let shard = loop {
            match self.runtime.shard_for(&decision.transactional_id).await {
                Ok(shard) if shard.epoch == decision.revision.coordinator_epoch => break shard,
                Err(ErrorCode::CoordinatorLoadInProgress) => {}
                _ => return,
            }
        };
        let work = async {
            if !self.host.planted_bugs().has(Bug::MarksBeforeDeciding) {
                shard.wait_for_commit_with_retries().await;
            }
            write_markers.await;
            let _unloaded = self
                .with_transaction(&shard, &decision.transactional_id, |transaction, step| transaction.complete(step));
        };
        tokio::select! {
            biased;
            () = work => {}
            () = shard.wait_until_unloaded() => {}
        }
    }

    /// Runs `work` until it has an outcome, and holds that back until all that it has written or seen is committed.
    async fn run_operation<T>(
        &self,
        id: &str,
        freshness: ConfirmLeadership,
        unused_id: impl Future<Output = Option<ProducerId>>,
        work: impl Fn(&mut Transaction, Option<ProducerId>, &mut StepContext<'_>) -> Result<T, OperationBlocked>,
    ) -> Result<T, ErrorCode> {
        if id.is_empty() {
            return Err(ErrorCode::InvalidRequest);
        }
        let (shard, deadline) = (self.runtime.shard_for(id).await?, Instant::now() + self.marker_timeout);
        let (mut unused_id, mut unused) = (Some(unused_id), None);
        loop {
            let (outcome, has_written) = self.with_transaction(&shard, id, |transaction, step| {
                let revision = transaction.revision;
                (work(transaction, unused, step), transaction.revision != revision)
            })?;
            let outcome = match outcome {
                Ok(answer) => Ok(answer),
                Err(OperationBlocked::Refused(error)) => Err(error),
                Err(OperationBlocked::AwaitingMarkers(marked)) => {
                    let _dropped = timeout_at(deadline, marked).await.map_err(|_| ErrorCode::ConcurrentTransactions)?;
                    continue;
                }
                Err(OperationBlocked::NeedsProducerId) => {
                    let given = unused_id.take().ok_or(ErrorCode::CoordinatorLoadInProgress)?.await;
                    unused = Some(given.ok_or(ErrorCode::CoordinatorLoadInProgress)?);
                    continue;
                }
            };
            // A deposed coordinator would fence a producer for good, or vouch for a commit that it never saw.
            return match has_written || outcome.is_ok() && freshness == ConfirmLeadership::OnlyForErrors {
                true => shard.wait_for_commit().await.and(outcome),
                false => self.runtime.confirm_leadership(&shard).await.and(outcome),
            };
        }
    }

    fn with_transaction<T>(
        &self,
        shard: &Shard<TransactionStateMachine>,
        id: &str,
        work: impl FnOnce(&mut Transaction, &mut StepContext<'_>) -> T,
    ) -> Result<T, ErrorCode> {
        shard.step(|roster, step| self.machine.with_transaction(roster, id, step, work))
    }
}

fn partition_verification(
    transaction: &Transaction,
    is_admitted: Vec<bool>,
    step: &StepContext<'_>,
) -> PartitionVerification {
    PartitionVerification {
        revision: CoordinatorRevision { coordinator_epoch: step.coordinator_epoch, revision: transaction.revision },
        is_in_transaction: is_admitted,
    }
}
