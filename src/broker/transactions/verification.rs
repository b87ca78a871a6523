//! Asking a transaction's coordinator before its first write to a partition, so that none is left open for ever (KIP-890).

use std::collections::BTreeMap;
use std::time::Duration;

use floodmark_coordinator::{PartitionVerification, TopicPartition};
use floodmark_host::Bug;
use floodmark_replication::VerificationGuard;
use floodmark_wire::{ErrorCode, PartitionId, ProducerIdAndEpoch};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::TransactionRequest;
use crate::broker::Broker;

/// With acks=0 or 1 a producer may give no time at all.
const MIN_VERIFICATION_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct VerifyPartitionsRequest {
    transactional_id: String,
    producer: ProducerIdAndEpoch,
    partitions: Vec<TopicPartition>,
    adds_partitions: bool,
    /// The coordinator must know of the topics, or it would take them for deleted ones, which need no markers.
    image_version: u64,
}

/// A transaction that is about to write.
#[derive(Clone, Copy)]
pub struct TransactionalWrite<'a> {
    pub transactional_id: &'a str,
    pub producer: ProducerIdAndEpoch,
    /// In the newer protocol a write is what adds its partition. In the older, the producer has done so itself.
    pub adds_partitions: bool,
    pub supports_abortable_error: bool,
    /// The longest that its request may wait.
    pub timeout: Duration,
}

/// Only for the partitions that need one. After NOT_ENOUGH_REPLICAS the producer should simply try again.
pub type VerificationGuards = BTreeMap<PartitionId, Result<VerificationGuard, ErrorCode>>;

impl Broker {
    pub async fn obtain_verification_guards(
        &self,
        opening: TransactionalWrite<'_>,
        partitions: &[PartitionId],
    ) -> VerificationGuards {
        let (TransactionalWrite { transactional_id, producer, adds_partitions, .. }, image) =
            (opening, self.replicas.image());
        let needy = partitions.iter().filter_map(|&id| {
            let (epoch, topic) = (self.replicas.get(id)?.needs_verification(producer)?, image.topic(id.topic)?);
            Some(((id, epoch), TopicPartition { topic: topic.name.to_string(), index: id.index }))
        });
        let (needy, partitions): (Vec<_>, Vec<_>) = needy.unzip();
        if needy.is_empty() || (!adds_partitions && self.host.planted_bugs().has(Bug::SkipsVerification)) {
            return VerificationGuards::new();
        }
        let (transactional_id, image_version) = (transactional_id.to_owned(), image.version);
        let admission = self
            .verify_with_coordinator(
                VerifyPartitionsRequest { transactional_id, producer, partitions, adds_partitions, image_version },
                opening.timeout,
            )
            .await;
        let not_added =
            if opening.supports_abortable_error { ErrorCode::TransactionAbortable } else { ErrorCode::InvalidTxnState };
        let warrant = |at: usize, leader_epoch| match &admission {
            Ok(PartitionVerification { revision: turn, is_in_transaction: is_admitted })
                if is_admitted.get(at) == Some(&true) =>
            {
                Ok(VerificationGuard { leader_epoch, revision: *turn })
            }
            Ok(_) => Err(not_added),
            Err(ErrorCode::ProducerFenced) => Err(ErrorCode::InvalidProducerEpoch),
            Err(error) => Err(*error),
        };
        needy.into_iter().enumerate().map(|(at, (id, epoch))| (id, warrant(at, epoch))).collect()
    }

    async fn verify_with_coordinator(
        &self,
        admit: VerifyPartitionsRequest,
        patience: Duration,
    ) -> Result<PartitionVerification, ErrorCode> {
        let attempt = || async {
            let partition = self.transaction_coordinator.partition_for(&admit.transactional_id)?;
            match self
                .send_to_leader(partition, |_| TransactionRequest::VerifyPartitions(admit.clone()))
                .await
                .map_err(|error| error.code())
            {
                Err(error) if error.is_retriable() || error == ErrorCode::ConcurrentTransactions => None,
                report => report.transpose(),
            }
        };
        // Many clients take any other error for a fatal one (KAFKA-15459).
        let answer = timeout(
            patience.clamp(MIN_VERIFICATION_TIMEOUT, self.config.timeouts.failover_timeout()),
            self.retry_with_backoff(attempt),
        )
        .await;
        answer.unwrap_or(Err(ErrorCode::NotEnoughReplicas))
    }

    /// As the coordinator.
    pub(super) async fn handle_verify_partitions(
        &self,
        admit: VerifyPartitionsRequest,
    ) -> Result<PartitionVerification, ErrorCode> {
        let VerifyPartitionsRequest { transactional_id: id, producer, partitions, adds_partitions, image_version } =
            admit;
        self.replicas.watch_image().wait_until(|image| image.version >= image_version).await;
        match adds_partitions {
            true => self.transaction_coordinator.add_partitions(&id, producer, &partitions, None).await,
            false => self.transaction_coordinator.verify_partitions(&id, producer, &partitions).await,
        }
    }
}
