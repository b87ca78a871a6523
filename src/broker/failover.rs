//! Holding a request for the moment that a failover takes, where an answer now would cost its client a back-off.

use std::sync::Arc;

use floodmark_metadata::decide::BrokerIdAndEpoch;
use floodmark_metadata::{MetadataImage, Topic};
use floodmark_wire::{ErrorCode, LeaderEpoch, NodeId, PartitionId};
use tokio::time::{Instant, sleep_until, timeout};

use crate::broker::Broker;

impl Broker {
    /// Waits while the reply would name a leader that is probably dead, which `names` says of a broker. A dead leader
    /// gives no hint, so a client's first refresh has to be right: its next may be seconds away.
    pub async fn wait_for_failover(&self, names: impl Fn(&MetadataImage, NodeId) -> bool) {
        // A client may notice first: a dying process can close its connections before the cluster's, and its timeout
        // can be shorter than a session. In this time the leader is replaced, or this broker finds itself cut off.
        let (image, patience) = (self.replicas.image(), self.config.timeouts.isolation_timeout());
        self.replicas.ping_leaders(patience, |id| names(&image, id)).await;
        self.wait_for_suspected_leaders(names).await;
    }

    /// For a write that has come to a follower. Its client may have heard of an election before this broker has.
    pub async fn wait_for_election(&self, partitions: &[PartitionId]) {
        let leader_of = |image: &MetadataImage, id: &PartitionId| image.partition(*id)?.leader;
        self.wait_for_suspected_leaders(|image, broker| {
            partitions.iter().any(|id| leader_of(image, id) == Some(broker))
        })
        .await;
        let newest = self.metadata_publisher.image().version;
        self.wait_for_metadata(|image| image.version < newest).await;
    }

    async fn wait_for_suspected_leaders(&self, names: impl Fn(&MetadataImage, NodeId) -> bool) {
        let (mut outlooks, mut images) = (self.cluster_health.watch_view(), self.replicas.watch_image());
        loop {
            let (image, now) = (images.borrow_and_update().clone(), Instant::now());
            let doubted = outlooks.borrow_and_update().suspected_since.clone();
            let is_named =
                |broker: BrokerIdAndEpoch| broker.find_registration(&image).is_ok() && names(&image, broker.id);
            let ends =
                doubted.into_iter().map(|(broker, since)| (since + self.config.timeouts.session_timeout, broker));
            let Some((end, _)) = ends.filter(|&(end, broker)| end > now && is_named(broker)).max() else { return };
            tokio::select! {
                biased;
                () = images.next_change() => {}
                () = outlooks.next_change() => {}
                () = sleep_until(end) => {}
            }
        }
    }

    /// Waits briefly while `is_behind`, for a client that has heard of a leader before this broker has.
    pub async fn wait_for_metadata(&self, is_behind: impl Fn(&MetadataImage) -> bool) {
        if is_behind(&self.replicas.image()) {
            let patience = self.config.timeouts.session_timeout / 4;
            let _ = timeout(patience, self.replicas.watch_image().wait_until(|image| !is_behind(image))).await;
        }
    }
}

/// Whether a client's epoch for a partition is one that `image` does not have yet.
pub fn is_client_epoch_ahead(
    image: &MetadataImage,
    topic: Result<&Arc<Topic>, ErrorCode>,
    index: i32,
    epoch: i32,
) -> bool {
    let partition = topic.ok().and_then(|topic| image.partition(PartitionId::new(topic.id, index)));
    partition.is_some_and(|partition| LeaderEpoch(epoch) > partition.leader_epoch)
}

pub fn leads_any_partition_of(image: &MetadataImage, topic: &Topic, broker: NodeId) -> bool {
    image.partitions_of(topic.id, 0).any(|(_, partition)| partition.leader == Some(broker))
}
