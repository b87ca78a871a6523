//! Writes the commit or abort marker of a decided transaction to each of its partitions.

use floodmark_bugs::Bug;
use floodmark_coordinator::{TopicPartition, TransactionDecision};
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

/// A coordinator's request that a partition's leader write a marker.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WriteMarkerRequest {
    partition: PartitionId,
    marker: TransactionMarker,
    guard: VerificationGuard,
}

impl Broker {
    /// Delivers the markers of each decision that this broker's coordinator makes. Decisions are handled concurrently.
    pub async fn run_marker_sender(&self, mut decisions: mpsc::UnboundedReceiver<TransactionDecision>) {
        let complete = |decision: TransactionDecision| async move {
            let deliveries = decision.partitions.iter().map(|partition| self.deliver_marker(&decision, partition));
            let write_markers = async {
                join_all(deliveries).await;
            };
            self.transaction_coordinator.complete_decision(&decision, write_markers).await;
        };
        poll_fn(|context| decisions.poll_recv(context)).for_each_concurrent(None, complete).await;
    }

    /// Sends a marker to one partition's leader, and retries until the marker is committed or can never be.
    async fn deliver_marker(&self, decision: &TransactionDecision, TopicPartition { topic, index }: &TopicPartition) {
        let is_commit = decision.marker.result == TransactionResult::Commit;
        if self.host.planted_bugs().has(Bug::DropsMarkers) && is_commit && self.host.random().is_multiple_of(16) {
            return;
        }
        let attempt = || async {
            let found = find_topic(&self.replicas.image(), topic).and_then(|topic| find_partition(topic, *index));
            // A deleted partition needs no marker.
            let Ok(partition) = found else { return Some(()) };
            let build_request = |leader_epoch| {
                let guard = VerificationGuard { leader_epoch, revision: decision.revision };
                TransactionRequest::WriteMarker(WriteMarkerRequest { partition, marker: decision.marker, guard })
            };
            match self.send_to_leader(partition, build_request).await {
                Ok(_) => Some(()),
                // The partition has seen a later producer epoch than the coordinator, which is possible only if the
                // coordinator has lost records. Retrying cannot help.
                Err(error) if error.code() == ErrorCode::InvalidProducerEpoch => {
                    tracing::warn!(
                        "skipped the transaction marker for {topic}-{index}, which has seen a later producer \
                         epoch of {:?}",
                        decision.transactional_id
                    );
                    Some(())
                }
                Err(_) => None,
            }
        };
        self.transaction_exchange.retry_with_backoff(attempt).await;
    }

    /// Handles a [`WriteMarkerRequest`] on the partition's leader.
    pub(super) async fn handle_write_marker(
        &self,
        WriteMarkerRequest { partition, marker, guard }: WriteMarkerRequest,
    ) -> Result<(), ErrorCode> {
        let is_behind = |image: &MetadataImage| {
            image.partition(partition).is_none_or(|known| known.leader_epoch < guard.leader_epoch)
        };
        self.wait_for_metadata(is_behind).await;
        self.write_marker(partition, marker, Some(guard)).await
    }

    /// Appends a marker to a partition that this broker leads, and waits for it to be committed. A marker for the
    /// offsets topic goes through the group coordinator, which must apply it to its pending offsets.
    pub async fn write_marker(
        &self,
        partition: PartitionId,
        marker: TransactionMarker,
        guard: Option<VerificationGuard>,
    ) -> Result<(), ErrorCode> {
        let replica = self.replicas.get(partition).ok_or(ErrorCode::NotLeaderOrFollower)?;
        let commit = match &*replica.name().topic {
            OFFSETS_TOPIC => self.group_coordinator.append_marker(partition, marker, guard).await?,
            _ => replica.append_marker(marker, None, guard)?,
        };
        commit.wait().await
    }
}
