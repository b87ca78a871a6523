//! Telling a client where it can reach a broker, or the leader of a partition, on its own listener.

use floodmark_host::Address;
use floodmark_metadata::{BrokerRegistration, MetadataImage, Partition};
use floodmark_wire::{ErrorCode, LeaderEpoch, NodeId, PartitionId};
use kafka_protocol::messages::BrokerId;
use kafka_protocol::protocol::StrBytes;

/// A broker together with the address that it advertises on one listener.
#[derive(Clone, Copy)]
pub struct BrokerEndpoint<'a> {
    pub broker: &'a BrokerRegistration,
    pub address: &'a Address,
}

impl<'a> BrokerEndpoint<'a> {
    /// Returns `None` if the broker has no such listener.
    pub fn on_listener(broker: &'a BrokerRegistration, listener: &str) -> Option<Self> {
        Some(Self { broker, address: broker.endpoints.get(listener)? })
    }

    pub fn of_active_broker(image: &'a MetadataImage, id: NodeId, listener: &str) -> Option<Self> {
        Self::on_listener(image.active_broker(id)?, listener)
    }

    pub fn of_leader(image: &'a MetadataImage, partition: &Partition, listener: &str) -> Result<Self, ErrorCode> {
        let leader = partition.leader.and_then(|id| image.active_broker(id)).ok_or(ErrorCode::LeaderNotAvailable)?;
        Self::on_listener(leader, listener).ok_or(ErrorCode::ListenerNotFound)
    }

    pub fn id(&self) -> BrokerId {
        BrokerId(self.broker.id.0)
    }

    pub fn host(&self) -> StrBytes {
        self.address.host.clone().into()
    }

    pub fn port(&self) -> i32 {
        self.address.port.into()
    }

    pub fn rack(&self) -> Option<StrBytes> {
        self.broker.rack.clone().map(Into::into)
    }
}

/// The replicas of `partition` that are not live, or whose broker lacks the client's listener.
pub fn offline_replicas(image: &MetadataImage, partition: &Partition, listener: &str) -> Vec<BrokerId> {
    let is_offline = |&&id: &&NodeId| {
        image.live_replica(partition, id).and_then(|broker| BrokerEndpoint::on_listener(broker, listener)).is_none()
    };
    let offline = partition.replicas.iter().filter(is_offline);
    offline.map(|id| BrokerId(id.0)).collect()
}

/// The current leader to name to a client that got `error`, if that error means it asked the wrong broker or epoch. The
/// hint spares the client a backoff and a Metadata request (KIP-951).
pub fn leader_hint<'a>(
    image: &'a MetadataImage,
    id: PartitionId,
    error: ErrorCode,
    listener: &str,
) -> Option<(BrokerEndpoint<'a>, LeaderEpoch)> {
    let partition = image
        .partition(id)
        .filter(|_| matches!(error, ErrorCode::NotLeaderOrFollower | ErrorCode::FencedLeaderEpoch))?;
    Some((BrokerEndpoint::of_leader(image, partition, listener).ok()?, partition.leader_epoch))
}
