//! The transaction coordinator: transactional ids on the runtime, and their requests.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use floodmark_config::{Timers, TransactionConfig};
use floodmark_host::{Bug, Complaints, Host, complain};
use floodmark_metadata::TRANSACTIONS_TOPIC;
use floodmark_replication::{Replicas, Turn};
use floodmark_wire::{ErrorCode, PartitionId, ProducerId, ProducerLife};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};

use crate::runtime::{Runtime, Shard, Step};
use crate::transaction::{Init, Stall, Transaction, TransactionMachine};
use crate::{Decision, End, Status, TopicPartition};

pub struct Transactions {
    host: Host,
    machine: TransactionMachine,
    runtime: Runtime<TransactionMachine>,
    /// How long a request waits for the markers of the transaction before it, which may take a failover.
    patience: Duration,
    inits: AtomicU64,
    complaints: Complaints,
}

/// Which of some partitions a producer may write to.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Admission {
    pub turn: Turn,
    pub is_admitted: Vec<bool>,
}

/// Whether an answer that rests on no new record must come from a coordinator that has no successor.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Freshness {
    Needed,
    /// A partition's leader sees by the turn that a yes is out of date.
    NeededForRefusals,
}

impl Transactions {
    /// Each decision that comes out must be given to [`Self::carry_out`].
    pub fn new(
        host: Host,
        replicas: Replicas,
        config: TransactionConfig,
        timers: Timers,
    ) -> (Self, mpsc::UnboundedReceiver<Decision>) {
        let ((decisions, made), patience) = (mpsc::unbounded_channel(), timers.failover_patience());
        let machine = TransactionMachine { config, decisions };
        let runtime = Runtime::new(host.clone(), replicas, TRANSACTIONS_TOPIC, machine.clone(), patience);
        (Self { host, machine, runtime, patience, inits: AtomicU64::new(0), complaints: Complaints::default() }, made)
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
    pub async fn init(
        &self,
        id: &str,
        claims: Option<ProducerLife>,
        timeout_ms: i32,
        unused_id: impl Future<Output = Option<ProducerId>>,
    ) -> Result<ProducerLife, ErrorCode> {
        if !id.is_empty() && !(1..=self.machine.config.max_timeout_ms).contains(&timeout_ms) {
            return Err(ErrorCode::InvalidTransactionTimeout);
        }
        let most = self.machine.config.max_ids;
        if !id.is_empty() && !self.runtime.shard_for(id).await?.step(|roster, _| roster.has_room_for(id, most))? {
            complain!(
                self.complaints,
                "refused the transactional id {id:.200?}: max.transactional.ids.per.partition is {most}"
            );
            return Err(ErrorCode::PolicyViolation);
        }
        let init = Init { claims, timeout_ms, number: self.inits.fetch_add(1, Ordering::Relaxed) };
        self.drive(id, Freshness::Needed, unused_id, |each, unused, step| each.init(init, unused, step)).await
    }

    /// `connection` is the producer's own, if it has asked by itself.
    pub async fn add(
        &self,
        id: &str,
        producer: ProducerLife,
        partitions: &[TopicPartition],
        connection: Option<u64>,
    ) -> Result<Admission, ErrorCode> {
        let freshness = if connection.is_some() { Freshness::Needed } else { Freshness::NeededForRefusals };
        self.drive(id, freshness, async { None }, |transaction, _, step| {
            transaction.add(producer, partitions, connection, step)?;
            Ok(admission(transaction, vec![true; partitions.len()], step))
        })
        .await
    }

    pub async fn verify(
        &self,
        id: &str,
        producer: ProducerLife,
        partitions: &[TopicPartition],
    ) -> Result<Admission, ErrorCode> {
        let verify = |transaction: &mut Transaction, _, step: &mut Step<'_>| {
            transaction.verify(producer, partitions).map(|is_admitted| admission(transaction, is_admitted, step))
        };
        match self.drive(id, Freshness::NeededForRefusals, async { None }, verify).await? {
            found if found.is_admitted.contains(&false) => {
                self.drive(id, Freshness::Needed, async { None }, verify).await
            }
            found => Ok(found),
        }
    }

    /// Returns once the decision is committed. The markers follow.
    pub async fn end(
        &self,
        id: &str,
        end: End,
        unused_id: impl Future<Output = Option<ProducerId>>,
    ) -> Result<ProducerLife, ErrorCode> {
        self.drive(id, Freshness::Needed, unused_id, |transaction, unused, step| transaction.end(end, unused, step))
            .await
    }

    pub async fn describe(&self, id: &str) -> Result<Status, ErrorCode> {
        let not_found = ErrorCode::TransactionalIdNotFound;
        self.drive(id, Freshness::Needed, async { None }, |each, _, _| Ok(each.status.clone().ok_or(not_found)?)).await
    }

    /// What `pick` makes of each id that this broker coordinates.
    pub async fn list<T>(&self, pick: impl Fn(&str, &Status) -> Option<T>) -> Result<Vec<T>, ErrorCode> {
        let mut picked = Vec::new();
        for shard in self.runtime.shards().await? {
            let _unloaded = shard.step(|roster, _| {
                picked.extend(roster.iter().filter_map(|(id, transaction)| pick(id, transaction.status.as_ref()?)));
            });
        }
        Ok(picked)
    }

    /// Commits `decision`, lets `write_markers` run, and records that it has. It stops if this broker ceases to be the
    /// coordinator, and the next one begins again.
    pub async fn carry_out(&self, decision: &Decision, write_markers: impl Future<Output = ()>) {
        let shard = loop {
            match self.runtime.shard_for(&decision.id).await {
                Ok(shard) if shard.epoch == decision.turn.coordinator_epoch => break shard,
                Err(ErrorCode::CoordinatorLoadInProgress) => {}
                _ => return,
            }
        };
        let work = async {
            if !self.host.planted().has(Bug::MarksBeforeDeciding) {
                shard.committed_at_last().await;
            }
            write_markers.await;
            let _unloaded = self.with(&shard, &decision.id, |transaction, step| transaction.complete(step));
        };
        tokio::select! {
            biased;
            () = work => {}
            () = shard.ended() => {}
        }
    }

    /// Runs `work` until it has an outcome, and holds that back until all that it has written or seen is committed.
    async fn drive<T>(
        &self,
        id: &str,
        freshness: Freshness,
        unused_id: impl Future<Output = Option<ProducerId>>,
        work: impl Fn(&mut Transaction, Option<ProducerId>, &mut Step<'_>) -> Result<T, Stall>,
    ) -> Result<T, ErrorCode> {
        if id.is_empty() {
            return Err(ErrorCode::InvalidRequest);
        }
        let (shard, deadline) = (self.runtime.shard_for(id).await?, Instant::now() + self.patience);
        let (mut unused_id, mut unused) = (Some(unused_id), None);
        loop {
            let (outcome, has_written) = self.with(&shard, id, |transaction, step| {
                let revision = transaction.revision;
                (work(transaction, unused, step), transaction.revision != revision)
            })?;
            let outcome = match outcome {
                Ok(answer) => Ok(answer),
                Err(Stall::Refused(error)) => Err(error),
                Err(Stall::UntilMarked(marked)) => {
                    let _dropped = timeout_at(deadline, marked).await.map_err(|_| ErrorCode::ConcurrentTransactions)?;
                    continue;
                }
                Err(Stall::UntilGivenId) => {
                    let given = unused_id.take().ok_or(ErrorCode::CoordinatorLoadInProgress)?.await;
                    unused = Some(given.ok_or(ErrorCode::CoordinatorLoadInProgress)?);
                    continue;
                }
            };
            // A deposed coordinator would fence a producer for good, or vouch for a commit that it never saw.
            return match has_written || outcome.is_ok() && freshness == Freshness::NeededForRefusals {
                true => shard.committed().await.and(outcome),
                false => self.runtime.confirm(&shard).await.and(outcome),
            };
        }
    }

    fn with<T>(
        &self,
        shard: &Shard<TransactionMachine>,
        id: &str,
        work: impl FnOnce(&mut Transaction, &mut Step<'_>) -> T,
    ) -> Result<T, ErrorCode> {
        shard.step(|roster, step| self.machine.with(roster, id, step, work))
    }
}

fn admission(transaction: &Transaction, is_admitted: Vec<bool>, step: &Step<'_>) -> Admission {
    Admission { turn: Turn { coordinator_epoch: step.epoch, revision: transaction.revision }, is_admitted }
}
