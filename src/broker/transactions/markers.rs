//! Getting a decided transaction's marker into each of its partitions.

use floodmark_coordinator::{Decision, TopicPartition};
use floodmark_host::Bug;
use floodmark_metadata::{Image, OFFSETS_TOPIC};
use floodmark_replication::Warrant;
use floodmark_wire::records::{Marker, Verdict};
use floodmark_wire::{ErrorCode, PartitionId};
use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::poll_fn;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use super::Errand;
use crate::broker::Broker;
use crate::topics::{find_partition, find_topic};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Mark {
    partition: PartitionId,
    marker: Marker,
    warrant: Warrant,
}

impl Broker {
    pub async fn carry_out(&self, mut decisions: mpsc::UnboundedReceiver<Decision>) {
        let carry_out = |decision: Decision| async move {
            let deliveries = decision.partitions.iter().map(|partition| self.deliver(&decision, partition));
            self.transactions.carry_out(&decision, async { drop(join_all(deliveries).await) }).await;
        };
        poll_fn(|context| decisions.poll_recv(context)).for_each_concurrent(None, carry_out).await;
    }

    /// Returns once the marker is committed, or can never be.
    async fn deliver(&self, decision: &Decision, TopicPartition { topic, index }: &TopicPartition) {
        let is_commit = decision.marker.verdict == Verdict::Commit;
        if self.host.planted().has(Bug::DropsMarkers) && is_commit && self.host.random().is_multiple_of(16) {
            return;
        }
        let attempt = || async {
            let found = find_topic(&self.replicas.image(), topic).and_then(|topic| find_partition(topic, *index));
            let (Ok(partition), Decision { marker, turn, .. }) = (found, decision) else { return Some(()) };
            let errand = |leader_epoch| {
                Errand::Mark(Mark { partition, marker: *marker, warrant: Warrant { leader_epoch, turn: *turn } })
            };
            match self.send_errand(partition, errand).await {
                Ok(_) => Some(()),
                // Only a coordinator that has lost records can be behind a partition.
                Err(error) if error.code() == ErrorCode::InvalidProducerEpoch => {
                    tracing::warn!("{topic}-{index} has seen a later epoch of {:?}, and gets no marker", decision.id);
                    Some(())
                }
                Err(_) => None,
            }
        };
        self.keep_trying(attempt).await;
    }

    /// As the partition's leader.
    pub(super) async fn mark(&self, Mark { partition, marker, warrant }: Mark) -> Result<(), ErrorCode> {
        let is_behind =
            |image: &Image| image.partition(partition).is_none_or(|known| known.leader_epoch < warrant.leader_epoch);
        self.catch_up(is_behind).await;
        self.write_marker(partition, marker, Some(warrant)).await
    }

    /// Waits for it to be committed.
    pub async fn write_marker(
        &self,
        partition: PartitionId,
        marker: Marker,
        warrant: Option<Warrant>,
    ) -> Result<(), ErrorCode> {
        let replica = self.replicas.get(partition).ok_or(ErrorCode::NotLeaderOrFollower)?;
        let commit = match &*replica.name().topic {
            OFFSETS_TOPIC => self.groups.append_marker(partition, marker, warrant).await?,
            _ => replica.append_marker(marker, None, warrant)?,
        };
        commit.wait().await
    }
}
