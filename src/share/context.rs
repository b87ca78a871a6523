//! What all of a broker's queues have in common.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use floodmark_config::{NodeConfig, ShareGroupSettings};
use floodmark_coordinator::GroupCoordinator;
use floodmark_host::{Host, RateLimitedLog};
use floodmark_metadata::OverridesOwner;
use floodmark_replication::{LeaderClient, ReplicaManager};
use floodmark_security::Caller;
use floodmark_wire::ApiError;
use futures_util::future::BoxFuture;

use crate::exchange::{ShareRequest, ShareResponse};
use crate::queue_table::QueueTable;

/// Creates the dead-letter topic with the given name, with the permissions of the given caller.
pub type TopicCreator = Box<dyn Fn(Caller, String) -> BoxFuture<'static, Result<(), ApiError>> + Send + Sync>;

pub struct ShareContext {
    pub host: Host,
    pub config: Arc<NodeConfig>,
    pub replicas: ReplicaManager,
    pub groups: Arc<GroupCoordinator>,
    pub leaders: LeaderClient<ShareRequest, ShareResponse>,
    pub queues: QueueTable,
    pub create_topic: TopicCreator,
    /// Counts the attempts to load a delivery state, for their fencing tokens.
    pub load_count: AtomicU64,
    /// The size of all the queues' cached batches.
    pub cached_bytes: Arc<AtomicUsize>,
    pub rate_limited_log: RateLimitedLog,
}

impl ShareContext {
    /// A group's settings, by the newest metadata.
    pub fn settings_of(&self, group: &Arc<str>) -> ShareGroupSettings {
        let image = self.replicas.image();
        let overrides = image.overrides(&OverridesOwner::Group(group.clone()));
        ShareGroupSettings::new(image.setting_sources(overrides, self.replicas.broker_id(), &self.config.values))
    }
}
