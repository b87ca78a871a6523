//! When this broker last heard from the brokers that it replicates with, and pings to find out whether a leader is
//! alive right now.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Weak};

use floodmark_host::watch;
use floodmark_metadata::MetadataImage;
use floodmark_wire::NodeId;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::time::{Duration, Instant, timeout_at};

use crate::ReplicaManager;
use crate::protocol::FetcherId;

/// What this broker knows of the liveness of its leaders and followers.
#[derive(Clone, Default)]
pub struct PeerContacts {
    /// When each follower last sent a request on each of its connections, for any partition.
    pub follower_last_seen: BTreeMap<(NodeId, FetcherId), Instant>,
    /// The ping counters of each connection to a leader. The fetcher owns them.
    pub leader_pings: BTreeMap<(NodeId, FetcherId), Weak<LeaderPings>>,
    /// When each broker last sent a message, as either a follower or a leader.
    pub peer_last_seen: BTreeMap<NodeId, Instant>,
}

/// The numbered pings that a fetcher sends to one leader, which echoes them in its responses.
pub struct LeaderPings {
    /// The number of the last ping. Raising it makes the fetcher send a request.
    pub sent: watch::Sender<u64>,
    /// The last number that the leader has echoed.
    pub echoed: watch::Sender<u64>,
    /// The number of the oldest ping that may still be outstanding, and when it was sent.
    oldest_outstanding: Mutex<(u64, Instant)>,
}

impl Default for LeaderPings {
    fn default() -> Self {
        Self {
            sent: watch::Sender::new(0),
            echoed: watch::Sender::new(0),
            oldest_outstanding: Mutex::new((0, Instant::now())),
        }
    }
}

impl LeaderPings {
    /// Sends a ping. Returns its number, and the time since which the leader has owed an echo.
    fn send(&self) -> (u64, Instant) {
        let mut oldest = self.oldest_outstanding.lock();
        let number = *self.sent.borrow() + 1;
        let (oldest_number, _) = *oldest;
        if oldest_number <= *self.echoed.borrow() {
            *oldest = (number, Instant::now());
        }
        self.sent.send(number);
        (number, oldest.1)
    }
}

impl ReplicaManager {
    /// Pings each leader that this broker fetches from and that passes `is_wanted`, and waits for the echoes.
    ///
    /// `timeout` counts from a leader's oldest outstanding ping, so a broken connection delays callers only once.
    pub async fn ping_leaders(&self, timeout: Duration, is_wanted: impl Fn(NodeId) -> bool) {
        let connections = self.context.contacts.lock().leader_pings.clone();
        // One connection answers for a leader. The one for catching up sorts last, and so is the last choice: its echo
        // may be queued behind megabytes of records.
        let mut wanted = BTreeMap::new();
        for ((leader, _), pings) in connections {
            if let Some(pings) = pings.upgrade().filter(|_| is_wanted(leader)) {
                wanted.entry(leader).or_insert(pings);
            }
        }
        let ping = async |pings: Arc<LeaderPings>| {
            let (number, owed_since) = pings.send();
            let mut echoed = pings.echoed.subscribe();
            drop(pings);
            // `changed` fails once this broker stops following the leader, since the fetcher then drops the sender.
            let echo = async { while *echoed.borrow_and_update() < number && echoed.changed().await.is_ok() {} };
            // The caller only wants the delay, and goes on whether or not the leader has responded.
            let _ = timeout_at(owed_since + timeout, echo).await;
        };
        join_all(wanted.into_values().map(ping)).await;
    }
}

impl PeerContacts {
    pub fn record_follower_contact(&mut self, id: NodeId, fetcher: FetcherId) {
        self.follower_last_seen.insert((id, fetcher), Instant::now());
        self.record_peer_contact(id);
    }

    pub fn record_peer_contact(&mut self, id: NodeId) {
        self.peer_last_seen.insert(id, Instant::now());
    }
}

/// The live brokers that `me` should be hearing from: the followers of the partitions that it leads, and the leaders of
/// the others. `None` if no other broker could take over any of its partitions.
pub fn replication_peers(image: &MetadataImage, me: NodeId) -> Option<BTreeSet<NodeId>> {
    let mut replicated = image
        .partitions()
        .map(|(_, partition)| partition)
        .filter(|partition| {
            partition.replicas.len() > 1
                && partition.replicas.contains(&me)
                && partition.offline_replicas.iter().all(|broker| broker.id != me)
        })
        .peekable();
    replicated.peek()?;
    let peers = replicated.flat_map(|partition| {
        let others = if partition.leader == Some(me) { &partition.replicas } else { partition.leader.as_slice() };
        others.iter().copied().filter(|&id| image.live_replica(partition, id).is_some())
    });
    Some(peers.filter(|&id| id != me).collect())
}
