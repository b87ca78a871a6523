//! Asking a transaction's coordinator before its first write to a partition, so that none is left open for ever (KIP-890).

use std::collections::BTreeMap;
use std::time::Duration;

use floodmark_coordinator::{Admission, TopicPartition};
use floodmark_host::Bug;
use floodmark_replication::Warrant;
use floodmark_wire::{ErrorCode, PartitionId, ProducerLife};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::Errand;
use crate::broker::Broker;

/// With acks=0 or 1 a producer may give no time at all.
const LEAST_PATIENCE: Duration = Duration::from_millis(500);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Admit {
    transactional_id: String,
    producer: ProducerLife,
    partitions: Vec<TopicPartition>,
    adds_partitions: bool,
    /// The coordinator must know of the topics, or it would take them for deleted ones, which need no markers.
    image_version: u64,
}

/// A transaction that is about to write.
#[derive(Clone, Copy)]
pub struct Opening<'a> {
    pub transactional_id: &'a str,
    pub producer: ProducerLife,
    /// In the newer protocol a write is what adds its partition. In the older, the producer has done so itself.
    pub adds_partitions: bool,
    pub knows_abortable: bool,
    /// The longest that its request may wait.
    pub patience: Duration,
}

/// Only for the partitions that need one. After NOT_ENOUGH_REPLICAS the producer should simply try again.
pub type Warrants = BTreeMap<PartitionId, Result<Warrant, ErrorCode>>;

impl Broker {
    pub async fn obtain_warrants(&self, opening: Opening<'_>, partitions: &[PartitionId]) -> Warrants {
        let (Opening { transactional_id, producer, adds_partitions, .. }, image) = (opening, self.replicas.image());
        let needy = partitions.iter().filter_map(|&id| {
            let (epoch, topic) = (self.replicas.get(id)?.needs_warrant(producer)?, image.topic(id.topic)?);
            Some(((id, epoch), TopicPartition { topic: topic.name.to_string(), index: id.index }))
        });
        let (needy, partitions): (Vec<_>, Vec<_>) = needy.unzip();
        if needy.is_empty() || (!adds_partitions && self.host.planted().has(Bug::SkipsVerification)) {
            return Warrants::new();
        }
        let (transactional_id, image_version) = (transactional_id.to_owned(), image.version);
        let admission = self
            .ask_coordinator(
                Admit { transactional_id, producer, partitions, adds_partitions, image_version },
                opening.patience,
            )
            .await;
        let not_added =
            if opening.knows_abortable { ErrorCode::TransactionAbortable } else { ErrorCode::InvalidTxnState };
        let warrant = |at: usize, leader_epoch| match &admission {
            Ok(Admission { turn, is_admitted }) if is_admitted.get(at) == Some(&true) => {
                Ok(Warrant { leader_epoch, turn: *turn })
            }
            Ok(_) => Err(not_added),
            Err(ErrorCode::ProducerFenced) => Err(ErrorCode::InvalidProducerEpoch),
            Err(error) => Err(*error),
        };
        needy.into_iter().enumerate().map(|(at, (id, epoch))| (id, warrant(at, epoch))).collect()
    }

    async fn ask_coordinator(&self, admit: Admit, patience: Duration) -> Result<Admission, ErrorCode> {
        let attempt = || async {
            let partition = self.transactions.partition_for(&admit.transactional_id)?;
            match self.send_errand(partition, |_| Errand::Admit(admit.clone())).await.map_err(|error| error.code()) {
                Err(error) if error.is_retriable() || error == ErrorCode::ConcurrentTransactions => None,
                report => report.transpose(),
            }
        };
        // Many clients take any other error for a fatal one (KAFKA-15459).
        let answer =
            timeout(patience.clamp(LEAST_PATIENCE, self.config.timers.failover_patience()), self.keep_trying(attempt))
                .await;
        answer.unwrap_or(Err(ErrorCode::NotEnoughReplicas))
    }

    /// As the coordinator.
    pub(super) async fn admit(&self, admit: Admit) -> Result<Admission, ErrorCode> {
        let Admit { transactional_id: id, producer, partitions, adds_partitions, image_version } = admit;
        self.replicas.images().wait_until(|image| image.version >= image_version).await;
        match adds_partitions {
            true => self.transactions.add(&id, producer, &partitions, None).await,
            false => self.transactions.verify(&id, producer, &partitions).await,
        }
    }
}
