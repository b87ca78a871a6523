//! Getting a decided transaction's marker into each of its partitions.

use floodmark_coordinator::{TopicPartition, TransactionDecision};
use floodmark_host::Bug;
use floodmark_metadata::{MetadataImage, OFFSETS_TOPIC};
use floodmark_replication::VerificationGuard;
use floodmark_wire::records::{TransactionMarker, TransactionResult};
use floodmark_wire::{ErrorCode, PartitionId};
use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::poll_fn;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use super::TransactionRequest;
use crate::broker::Broker;
use crate::topics::{find_partition, find_topic};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WriteMarkerRequest {
    partition: PartitionId,
    marker: TransactionMarker,
    guard: VerificationGuard,
}

impl Broker {
    pub async fn run_marker_sender(&self, mut decisions: mpsc::UnboundedReceiver<TransactionDecision>) {
        let carry_out = |decision: TransactionDecision| async move {
            let deliveries = decision.partitions.iter().map(|partition| self.deliver_marker(&decision, partition));
            self.transaction_coordinator.complete_decision(&decision, async { drop(join_all(deliveries).await) }).await;
        };
        poll_fn(|context| decisions.poll_recv(context)).for_each_concurrent(None, carry_out).await;
    }

    /// Returns once the marker is committed, or can never be.
    async fn deliver_marker(&self, decision: &TransactionDecision, TopicPartition { topic, index }: &TopicPartition) {
        let is_commit = decision.marker.result == TransactionResult::Commit;
        if self.host.planted_bugs().has(Bug::DropsMarkers) && is_commit && self.host.random().is_multiple_of(16) {
            return;
        }
        let attempt = || async {
            let found = find_topic(&self.replicas.image(), topic).and_then(|topic| find_partition(topic, *index));
            let (Ok(partition), TransactionDecision { marker, revision: turn, .. }) = (found, decision) else {
                return Some(());
            };
            let errand = |leader_epoch| {
                TransactionRequest::WriteMarker(WriteMarkerRequest {
                    partition,
                    marker: *marker,
                    guard: VerificationGuard { leader_epoch, revision: *turn },
                })
            };
            match self.send_to_leader(partition, errand).await {
                Ok(_) => Some(()),
                // Only a coordinator that has lost records can be behind a partition.
                Err(error) if error.code() == ErrorCode::InvalidProducerEpoch => {
                    tracing::warn!(
                        "{topic}-{index} has seen a later epoch of {:?}, and gets no marker",
                        decision.transactional_id
                    );
                    Some(())
                }
                Err(_) => None,
            }
        };
        self.retry_with_backoff(attempt).await;
    }

    /// As the partition's leader.
    pub(super) async fn handle_write_marker(
        &self,
        WriteMarkerRequest { partition, marker, guard: warrant }: WriteMarkerRequest,
    ) -> Result<(), ErrorCode> {
        let is_behind = |image: &MetadataImage| {
            image.partition(partition).is_none_or(|known| known.leader_epoch < warrant.leader_epoch)
        };
        self.wait_for_metadata(is_behind).await;
        self.write_marker(partition, marker, Some(warrant)).await
    }

    /// Waits for it to be committed.
    pub async fn write_marker(
        &self,
        partition: PartitionId,
        marker: TransactionMarker,
        warrant: Option<VerificationGuard>,
    ) -> Result<(), ErrorCode> {
        let replica = self.replicas.get(partition).ok_or(ErrorCode::NotLeaderOrFollower)?;
        let commit = match &*replica.name().topic {
            OFFSETS_TOPIC => self.group_coordinator.append_marker(partition, marker, warrant).await?,
            _ => replica.append_marker(marker, None, warrant)?,
        };
        commit.wait().await
    }
}
