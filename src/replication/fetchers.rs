//! Which fetcher, and so which connection, each followed partition uses.
//!
//! The partitions that are in sync are spread over several fetchers for each leader, so that replication can use more
//! than one core. The partitions that are catching up have a fetcher of their own. Their cold reads and large responses
//! then never stand in front of a record that a producer is waiting for.

use std::collections::BTreeMap;

use floodmark_metadata::Partition;
use floodmark_wire::{LeaderEpoch, NodeId, PartitionId};

use crate::ReplicaManager;
use crate::fetcher::ReplicaFetcher;
use crate::protocol::FetcherId;

/// The most in-sync fetchers for one leader, whatever `num.replica.fetchers` says.
const MAX_IN_SYNC_FETCHERS: usize = 64;
/// The most in-sync fetchers for one leader, if their number comes from the machine's cores.
const MAX_DEFAULT_IN_SYNC_FETCHERS: usize = 8;

/// All of a broker's fetchers. A fetcher runs only while it has a partition.
pub struct ReplicaFetchers {
    replicas: ReplicaManager,
    in_sync_fetchers_per_leader: usize,
    running: BTreeMap<(NodeId, FetcherId), ReplicaFetcher>,
    sources: BTreeMap<PartitionId, FetchSource>,
}

/// Where a follower replica fetches from. Any change to this starts a new fetch.
#[derive(Clone, Copy, PartialEq, Eq)]
struct FetchSource {
    leader: NodeId,
    leader_epoch: LeaderEpoch,
    fetcher: FetcherId,
}

impl ReplicaFetchers {
    pub fn new(replicas: &ReplicaManager) -> Self {
        Self {
            replicas: replicas.clone(),
            in_sync_fetchers_per_leader: 1,
            running: BTreeMap::new(),
            sources: BTreeMap::new(),
        }
    }

    /// Sets `num.replica.fetchers`, where `None` derives it from the machine. Each partition moves at its next update.
    pub fn set_count(&mut self, wanted: Option<usize>) {
        // Each connection has a task at both ends, and a broker is the leader's end of about as many as it opens.
        let for_these_cores = (self.replicas.context.host.cores() / 2).min(MAX_DEFAULT_IN_SYNC_FETCHERS);
        self.in_sync_fetchers_per_leader = wanted.unwrap_or(for_these_cores).clamp(1, MAX_IN_SYNC_FETCHERS);
    }

    /// Fetches the partition `id` as its metadata requires. That is not at all if it has no leader, or this broker
    /// leads.
    pub fn update(&mut self, id: PartitionId, partition: &Partition) {
        let me = self.replicas.context.broker.id;
        let Some(leader) = partition.leader.filter(|&leader| leader != me) else { return self.remove(id) };
        let is_in_sync = partition.in_sync_replicas.contains(&me);
        let fetcher = if is_in_sync { self.in_sync_fetcher(id) } else { FetcherId::CatchUp };
        let source = FetchSource { leader, leader_epoch: partition.leader_epoch, fetcher };
        let old = self.sources.insert(id, source);
        if old == Some(source) {
            return;
        }
        if let Some(old) = old.filter(|old| (old.leader, old.fetcher) != (leader, fetcher)) {
            self.leave_fetcher(id, old);
        }
        let start = || ReplicaFetcher::start(&self.replicas, leader, fetcher);
        self.running.entry((leader, fetcher)).or_insert_with(start).add(id);
    }

    /// Stops fetching the partition `id`.
    pub fn remove(&mut self, id: PartitionId) {
        if let Some(old) = self.sources.remove(&id) {
            self.leave_fetcher(id, old);
        }
    }

    fn leave_fetcher(&mut self, id: PartitionId, source: FetchSource) {
        let key = (source.leader, source.fetcher);
        let has_partitions_left = self.running.get(&key).is_some_and(|fetcher| fetcher.remove(id));
        if !has_partitions_left {
            self.running.remove(&key);
        }
    }

    /// Picks a partition's fetcher by a hash of its id. The partitions that one broker leads tend to have evenly spaced
    /// indexes, so the index alone could put them all on one fetcher.
    fn in_sync_fetcher(&self, id: PartitionId) -> FetcherId {
        const FIBONACCI_MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;
        let hash = (id.topic.0 as u64).wrapping_add(id.index as u64).wrapping_mul(FIBONACCI_MULTIPLIER) >> 32;
        FetcherId::InSync((hash as usize % self.in_sync_fetchers_per_leader) as u8)
    }
}
