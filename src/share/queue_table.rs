//! The queues that this broker has loaded or is loading.

use std::collections::BTreeMap;
use std::sync::Arc;

use floodmark_host::watch;
use floodmark_replication::{Replica, ReplicaManager};
use floodmark_wire::{ApiError, ErrorCode, LeaderEpoch, PartitionId, TopicId};
use parking_lot::RwLock;
use tokio::sync::mpsc;

use crate::queue::{Queue, QueueId};

/// `None` while the queue is loading.
pub type LoadOutcome = Option<Result<Arc<Queue>, ApiError>>;

type Queues = BTreeMap<QueueId, watch::Receiver<LoadOutcome>>;

/// Asks for a queue's task to be started.
pub struct LoadRequest {
    pub id: QueueId,
    pub replica: Arc<Replica>,
    pub leader_epoch: LeaderEpoch,
    pub outcome: watch::Sender<LoadOutcome>,
}

pub struct QueueTable {
    /// A queue is here for as long as its task runs.
    queues: RwLock<Queues>,
    load_requests: mpsc::UnboundedSender<LoadRequest>,
}

impl QueueTable {
    /// The caller must run a task for each request that it receives.
    pub fn new() -> (Self, mpsc::UnboundedReceiver<LoadRequest>) {
        let (load_requests, receiver) = mpsc::unbounded_channel();
        (Self { queues: RwLock::default(), load_requests }, receiver)
    }

    pub fn loaded(&self, id: &QueueId) -> Option<Arc<Queue>> {
        self.queues.read().get(id).and_then(as_loaded)
    }

    pub fn loaded_of_group(&self, group: &Arc<str>) -> Vec<Arc<Queue>> {
        loaded_of_group(&self.queues.read(), group).collect()
    }

    pub fn any_loaded_of_group(&self, group: &Arc<str>) -> Option<Arc<Queue>> {
        loaded_of_group(&self.queues.read(), group).next()
    }

    pub fn all_loaded(&self) -> Vec<Arc<Queue>> {
        self.queues.read().values().filter_map(as_loaded).collect()
    }

    /// Begins to load a queue unless that has been done. Fails if this broker does not lead its partition.
    pub fn load(&self, id: &QueueId, replicas: &ReplicaManager) -> Result<watch::Receiver<LoadOutcome>, ErrorCode> {
        let replica = replicas.get(id.partition).ok_or(ErrorCode::NotLeaderOrFollower)?;
        let leader_epoch = replica.leading_epoch().ok_or(ErrorCode::NotLeaderOrFollower)?;
        let start = || {
            let outcome = watch::Sender::new(None);
            let receiver = outcome.subscribe();
            // Sending fails only while the broker stops.
            let _ = self.load_requests.send(LoadRequest { id: id.clone(), replica, leader_epoch, outcome });
            receiver
        };
        Ok(self.queues.write().entry(id.clone()).or_insert_with(start).clone())
    }

    pub fn remove(&self, id: &QueueId) {
        self.queues.write().remove(id);
    }
}

fn loaded_of_group(queues: &Queues, group: &Arc<str>) -> impl Iterator<Item = Arc<Queue>> {
    let first = QueueId { group: group.clone(), partition: PartitionId::new(TopicId(0), 0) };
    let of_group = queues.range(first..).take_while(move |(id, _)| id.group == *group);
    of_group.filter_map(|(_, outcome)| as_loaded(outcome))
}

fn as_loaded(outcome: &watch::Receiver<LoadOutcome>) -> Option<Arc<Queue>> {
    outcome.borrow().as_ref()?.as_ref().ok().cloned()
}
