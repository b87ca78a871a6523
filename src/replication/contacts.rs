//! When this broker last heard from those that it replicates with.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Weak};

use floodmark_host::watch;
use floodmark_metadata::MetadataImage;
use floodmark_wire::NodeId;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::time::{Duration, Instant, timeout_at};

use crate::ReplicaManager;

#[derive(Clone, Default)]
pub struct PeerContacts {
    pub follower_last_seen: BTreeMap<NodeId, Instant>,
    pub leader_pings: BTreeMap<NodeId, Weak<LeaderPings>>,
    /// Whether as a follower or as a leader.
    pub peer_last_seen: BTreeMap<NodeId, Instant>,
}

/// The last number that was sent to one leader, and the last that came back.
pub struct LeaderPings {
    pub sent: watch::Sender<u64>,
    pub echoed: watch::Sender<u64>,
    /// A number and when it was sent: the first after the last that is known to have come back.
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
    /// Returns its number, and since when the leader has owed an answer.
    fn send(&self) -> (u64, Instant) {
        let (mut oldest, number) = (self.oldest_outstanding.lock(), *self.sent.borrow() + 1);
        if oldest.0 <= *self.echoed.borrow() {
            *oldest = (number, Instant::now());
        }
        self.sent.send(number);
        (number, oldest.1)
    }
}

impl ReplicaManager {
    /// Waits for a sign of life, given after this call, from each broker that this one follows and that `is_wanted`.
    /// One silence gets `patience` only once, so a broken link does not slow every caller.
    pub async fn ping_leaders(&self, patience: Duration, is_wanted: impl Fn(NodeId) -> bool) {
        let leaders = self.context.contacts.lock().leader_pings.clone();
        let wanted = leaders.into_iter().filter_map(|(id, pings)| pings.upgrade().filter(|_| is_wanted(id)));
        let ping = async |pings: Arc<LeaderPings>| {
            let ((number, since), mut repeated) = (pings.send(), pings.echoed.subscribe());
            drop(pings);
            // The sender goes when the broker is no longer followed.
            let answer = async { while *repeated.borrow_and_update() < number && repeated.changed().await.is_ok() {} };
            let _ = timeout_at(since + patience, answer).await;
        };
        join_all(wanted.map(ping)).await;
    }
}

impl PeerContacts {
    pub fn record_follower_contact(&mut self, id: NodeId) {
        self.follower_last_seen.insert(id, Instant::now());
        self.record_peer_contact(id);
    }

    pub fn record_peer_contact(&mut self, id: NodeId) {
        self.peer_last_seen.insert(id, Instant::now());
    }
}

/// The brokers that `me` should be hearing from. `None` if no other broker could take any of its partitions over.
pub fn replication_peers(image: &MetadataImage, me: NodeId) -> Option<BTreeSet<NodeId>> {
    let shared = image.partitions().map(|(_, each)| each);
    let mut shared = shared
        .filter(|each| {
            each.replicas.len() > 1
                && each.replicas.contains(&me)
                && each.offline_replicas.iter().all(|broker| broker.id != me)
        })
        .peekable();
    shared.peek()?;
    let partners = shared.flat_map(|each| {
        let others = if each.leader == Some(me) { &each.replicas } else { each.leader.as_slice() };
        others.iter().copied().filter(|&id| image.live_replica(each, id).is_some())
    });
    Some(partners.filter(|&id| id != me).collect())
}
