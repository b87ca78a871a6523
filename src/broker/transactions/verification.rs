//! Checks with a transaction's coordinator before the transaction's first write to a partition (KIP-890). A write that
//! the coordinator does not know of would never get a marker, and would leave a transaction open for ever.

use std::collections::BTreeMap;
use std::time::Duration;

use floodmark_bugs::Bug;
use floodmark_coordinator::{PartitionVerification, TopicPartition};
use floodmark_replication::VerificationGuard;
use floodmark_wire::{ErrorCode, PartitionId, ProducerIdAndEpoch};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::TransactionRequest;
use crate::broker::Broker;

/// The least time allowed for a verification, since a producer with acks=0 or 1 may give a timeout of zero.
const MIN_VERIFICATION_TIMEOUT: Duration = Duration::from_millis(500);

/// A leader's request that the coordinator confirm, or add, partitions of a transaction.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct VerifyPartitionsRequest {
    transactional_id: String,
    producer: ProducerIdAndEpoch,
    partitions: Vec<TopicPartition>,
    adds_partitions: bool,
    /// The metadata version that the coordinator must reach first. Otherwise it might not know the topics, and would
    /// take them for deleted ones, which need no markers.
    image_version: u64,
}

/// A transactional write that may need verification.
#[derive(Clone, Copy)]
pub struct TransactionalWrite<'a> {
    pub transactional_id: &'a str,
    pub producer: ProducerIdAndEpoch,
    /// Whether the write itself adds its partition to the transaction (KIP-890). In the older protocol the producer has
    /// already added it, and it is only verified.
    pub adds_partitions: bool,
    /// Whether the request's version knows TRANSACTION_ABORTABLE.
    pub supports_abortable_error: bool,
    /// The longest that the client's request may wait.
    pub timeout: Duration,
}

/// A guard or an error for each partition that needed verification. NOT_ENOUGH_REPLICAS means that the coordinator did
/// not respond in time, and the producer should simply retry.
pub type VerificationGuards = BTreeMap<PartitionId, Result<VerificationGuard, ErrorCode>>;

impl Broker {
    /// Verifies with the coordinator those of `partitions` that this broker leads and in which the producer has no open
    /// transaction yet.
    pub async fn obtain_verification_guards(
        &self,
        write: TransactionalWrite<'_>,
        partitions: &[PartitionId],
    ) -> VerificationGuards {
        let TransactionalWrite { transactional_id, producer, adds_partitions, .. } = write;
        let image = self.replicas.image();
        let unverified = partitions.iter().filter_map(|&id| {
            let epoch = self.replicas.get(id)?.reader().needs_verification(producer)?;
            let topic = image.topic(id.topic)?;
            Some(((id, epoch), TopicPartition { topic: topic.name.to_string(), index: id.index }))
        });
        let (unverified, partitions): (Vec<_>, Vec<_>) = unverified.unzip();
        if unverified.is_empty() || (!adds_partitions && self.host.planted_bugs().has(Bug::SkipsVerification)) {
            return VerificationGuards::new();
        }
        let transactional_id = transactional_id.to_owned();
        let image_version = image.version;
        let request =
            VerifyPartitionsRequest { transactional_id, producer, partitions, adds_partitions, image_version };
        let verification = self.verify_with_coordinator(request, write.timeout).await;
        let not_added =
            if write.supports_abortable_error { ErrorCode::TransactionAbortable } else { ErrorCode::InvalidTxnState };
        let guard = |position: usize, leader_epoch| match &verification {
            Ok(PartitionVerification { revision, is_in_transaction })
                if is_in_transaction.get(position) == Some(&true) =>
            {
                Ok(VerificationGuard { leader_epoch, revision: *revision })
            }
            Ok(_) => Err(not_added),
            Err(ErrorCode::ProducerFenced) => Err(ErrorCode::InvalidProducerEpoch),
            Err(error) => Err(*error),
        };
        unverified.into_iter().enumerate().map(|(position, (id, epoch))| (id, guard(position, epoch))).collect()
    }

    /// Sends `request` to the coordinator, and retries through coordinator failovers until `max_wait` has passed.
    async fn verify_with_coordinator(
        &self,
        request: VerifyPartitionsRequest,
        max_wait: Duration,
    ) -> Result<PartitionVerification, ErrorCode> {
        let attempt = || async {
            let partition = self.transaction_coordinator.partition_for(&request.transactional_id)?;
            let response =
                self.send_to_leader(partition, |_| TransactionRequest::VerifyPartitions(request.clone())).await;
            match response.map_err(|error| error.code()) {
                Err(error) if error.is_retriable() || error == ErrorCode::ConcurrentTransactions => None,
                response => response.transpose(),
            }
        };
        let max_wait = max_wait.clamp(MIN_VERIFICATION_TIMEOUT, self.timeouts.failover_timeout());
        let outcome = timeout(max_wait, self.transaction_exchange.retry_with_backoff(attempt)).await;
        // A timeout is reported as NOT_ENOUGH_REPLICAS, because many clients treat any other error as fatal
        // (KAFKA-15459).
        outcome.unwrap_or(Err(ErrorCode::NotEnoughReplicas))
    }

    /// Handles a [`VerifyPartitionsRequest`] on the transaction's coordinator.
    pub(super) async fn handle_verify_partitions(
        &self,
        request: VerifyPartitionsRequest,
    ) -> Result<PartitionVerification, ErrorCode> {
        let VerifyPartitionsRequest { transactional_id: id, producer, partitions, adds_partitions, image_version } =
            request;
        self.replicas.watch_image().wait_until(|image| image.version >= image_version).await;
        if adds_partitions {
            self.transaction_coordinator.add_partitions(&id, producer, &partitions, None).await
        } else {
            self.transaction_coordinator.verify_partitions(&id, producer, &partitions).await
        }
    }
}
