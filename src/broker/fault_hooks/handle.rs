//! What a test cluster can ask of a running broker, and have it do, without being one of its clients.

use std::sync::Arc;

use floodmark_controller::ControllerClient;
use floodmark_coordinator::TransactionalIdState;
use floodmark_metadata::decide::ElectLeaders;
use floodmark_metadata::{MetadataImage, OFFSETS_TOPIC};
use floodmark_replication::LogOffsets;
use floodmark_wire::{ApiError, ErrorCode, LeaderEpoch, NodeId, Offset, PartitionId};
use tokio::time::{Instant, sleep};

use crate::broker::Broker;
use crate::server::CONTROLLER_TIMEOUT;
use crate::topics::find_partition;

/// A running broker. No ACL applies to these methods.
#[derive(Clone)]
pub struct BrokerHandle(pub(crate) Arc<Broker>);

impl BrokerHandle {
    pub fn image(&self) -> Arc<MetadataImage> {
        self.0.replicas.image()
    }

    pub fn controller_client(&self) -> &ControllerClient {
        &self.0.server.controller_client
    }

    pub fn find_partition(&self, topic_name: &str, index: i32) -> Result<PartitionId, String> {
        let image = self.image();
        let topic = image.topic_named(topic_name).ok_or_else(|| format!("there is no topic {topic_name:?}"))?;
        find_partition(topic, index)
            .map_err(|_| format!("{topic_name} has no partition {index}; it has {}", topic.partition_count))
    }

    /// The partition whose leader coordinates `group`.
    pub async fn find_group_partition(&self, group: &str) -> Result<PartitionId, String> {
        self.0.server.create_topic_if_missing(OFFSETS_TOPIC).await;
        let partition = self.0.group_coordinator.partition_for(group);
        partition.ok_or_else(|| format!("no group has a coordinator, because {OFFSETS_TOPIC} cannot be created now"))
    }

    pub fn leader_of(&self, partition: PartitionId) -> Option<NodeId> {
        self.image().partition(partition).and_then(|partition| partition.leader)
    }

    /// The offsets of this broker's replica, if it has one.
    pub fn log_offsets(&self, partition: PartitionId) -> Option<LogOffsets> {
        Some(self.0.replicas.get(partition)?.reader().log_offsets())
    }

    /// Of the records that were ever written in `epoch`, those from this offset on have been truncated. `None` unless
    /// this broker leads the partition.
    pub fn first_truncated_offset(&self, partition: PartitionId, epoch: LeaderEpoch) -> Option<Offset> {
        let replica = self.0.replicas.get(partition)?;
        let end = replica.reader().end_of_epoch(epoch, None).ok()?.filter(|end| end.epoch == Some(epoch));
        Some(end.map_or_else(|| replica.reader().log_start(), |end| end.end_offset))
    }

    /// Starts a rebalance in the groups that this broker coordinates and that have members, or only in the group `only`.
    /// Returns their ids.
    pub async fn force_rebalances(&self, only: Option<&str>) -> Result<Vec<String>, ErrorCode> {
        let coordinator = &self.0.group_coordinator;
        let mut rebalancing = Vec::new();
        for group in coordinator.list().await? {
            if only.is_none_or(|only| only == group.id) && coordinator.force_rebalance(&group.id).await? {
                rebalancing.push(group.id);
            }
        }
        Ok(rebalancing)
    }

    /// Times out the open transactions that this broker coordinates, or only that of the transactional id `only`. Returns
    /// their ids.
    pub async fn time_out_transactions(&self, only: Option<&str>) -> Result<Vec<String>, ErrorCode> {
        let coordinator = &self.0.transaction_coordinator;
        let open_ids = coordinator.list(|id, metadata| {
            let is_wanted = metadata.state == TransactionalIdState::Ongoing && only.is_none_or(|only| only == id);
            is_wanted.then(|| id.to_owned())
        });
        let mut timed_out = Vec::new();
        for id in open_ids.await? {
            if coordinator.time_out(&id).await? {
                timed_out.push(id);
            }
        }
        Ok(timed_out)
    }

    pub async fn elect_unclean_leader(&self, partition: PartitionId) -> Result<(), ApiError> {
        let deadline = Instant::now() + CONTROLLER_TIMEOUT;
        loop {
            let decision = ElectLeaders { is_unclean: true, partitions: vec![partition] };
            // There is no outcome until the live replicas have told the controller where their logs end.
            if let Some(outcome) = self.0.server.forward_to_controller(None, decision, deadline).await?.pop().flatten()
            {
                return outcome;
            }
            sleep(self.0.timeouts.tick_interval()).await;
        }
    }
}
