//! Delays a request while a failover is in progress. A failover is short, whereas a response that names the old leader
//! would cost the client a much longer backoff.

use std::sync::Arc;

use floodmark_metadata::decide::BrokerIdAndEpoch;
use floodmark_metadata::{MetadataImage, Topic};
use floodmark_wire::{ErrorCode, LeaderEpoch, NodeId, PartitionId};
use tokio::time::{Instant, sleep_until, timeout};

use crate::broker::Broker;

impl Broker {
    /// Waits while the response would name a leader that is probably dead. `names_as_leader` says whether the response
    /// would name a given broker.
    ///
    /// A dead leader sends no leader hint, so the client's first metadata refresh has to be right: its next one may be
    /// seconds away.
    pub async fn wait_for_failover(&self, names_as_leader: impl Fn(&MetadataImage, NodeId) -> bool) {
        // The client may notice a failure before the cluster does: a dying process can close its client connections
        // first, and a client's timeout can be shorter than the broker session timeout. So ping the leaders.
        let image = self.replicas.image();
        let ping_leaders = |max_wait| self.replicas.ping_leaders(max_wait, |id| names_as_leader(&image, id));
        // By the end of this wait the voters suspect a leader that is silent to them too. If they do not, only this
        // broker's link to the leader is cut, and no election is coming.
        ping_leaders(self.timeouts.suspicion_timeout() + 2 * self.timeouts.tick_interval()).await;
        if !self.server.cluster_health.view().hears_controller() {
            // Within this time either there is a new controller, or this broker finds that it is itself isolated.
            ping_leaders(self.timeouts.isolation_timeout()).await;
        }
        self.wait_for_suspected_leaders(names_as_leader).await;
    }

    /// Delays a write that has reached a follower until any election in progress is applied here. The client may have
    /// heard of the election before this broker has.
    pub async fn wait_for_election(&self, partitions: &[PartitionId]) {
        let leader_of = |image: &MetadataImage, id: &PartitionId| image.partition(*id)?.leader;
        self.wait_for_suspected_leaders(|image, broker| {
            partitions.iter().any(|id| leader_of(image, id) == Some(broker))
        })
        .await;
        let newest_version = self.metadata_publisher.image().version;
        self.wait_for_metadata(|image| image.version < newest_version).await;
    }

    /// Waits until `names_as_leader` matches no suspected broker. Each suspicion is waited for at most one session
    /// timeout from when it began.
    async fn wait_for_suspected_leaders(&self, names_as_leader: impl Fn(&MetadataImage, NodeId) -> bool) {
        let mut health_views = self.server.cluster_health.watch_view();
        let mut images = self.replicas.watch_image();
        loop {
            let image = images.borrow_and_update().clone();
            let now = Instant::now();
            let suspects = health_views.borrow_and_update().suspected_since.clone();
            let is_named = |broker: BrokerIdAndEpoch| {
                broker.find_registration(&image).is_ok() && names_as_leader(&image, broker.id)
            };
            let deadlines = suspects.into_iter().map(|(broker, since)| (since + self.timeouts.session_timeout, broker));
            let latest = deadlines.filter(|&(deadline, broker)| deadline > now && is_named(broker)).max();
            let Some((deadline, _)) = latest else { return };
            tokio::select! {
                biased;
                () = images.next_change() => {}
                () = health_views.next_change() => {}
                () = sleep_until(deadline) => {}
            }
        }
    }

    /// Waits briefly until `is_behind` is false of this broker's metadata. Use it when a client may have heard of a
    /// change, such as a new leader, before this broker has.
    pub async fn wait_for_metadata(&self, is_behind: impl Fn(&MetadataImage) -> bool) {
        if is_behind(&self.replicas.image()) {
            let max_wait = self.timeouts.session_timeout / 4;
            // After a timeout the request is simply served from the metadata that this broker has.
            let _ = timeout(max_wait, self.replicas.watch_image().wait_until(|image| !is_behind(image))).await;
        }
    }
}

/// Whether the leader epoch that a client gave for a partition is newer than the one in `image`.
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
