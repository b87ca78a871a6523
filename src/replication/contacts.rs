//! When this broker last heard from those that it replicates with.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Weak};

use floodmark_host::watch;
use floodmark_metadata::Image;
use floodmark_wire::NodeId;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::time::{Duration, Instant, timeout_at};

use crate::Replicas;

#[derive(Clone, Default)]
pub struct Contacts {
    pub followers: BTreeMap<NodeId, Instant>,
    pub leaders: BTreeMap<NodeId, Weak<Pings>>,
    /// Whether as a follower or as a leader.
    pub peers: BTreeMap<NodeId, Instant>,
}

/// The last number that was sent to one leader, and the last that came back.
pub struct Pings {
    pub sent: watch::Sender<u64>,
    pub repeated: watch::Sender<u64>,
    /// A number and when it was sent: the first after the last that is known to have come back.
    oldest: Mutex<(u64, Instant)>,
}

impl Default for Pings {
    fn default() -> Self {
        Self { sent: watch::Sender::new(0), repeated: watch::Sender::new(0), oldest: Mutex::new((0, Instant::now())) }
    }
}

impl Pings {
    /// Returns its number, and since when the leader has owed an answer.
    fn send(&self) -> (u64, Instant) {
        let (mut oldest, number) = (self.oldest.lock(), *self.sent.borrow() + 1);
        if oldest.0 <= *self.repeated.borrow() {
            *oldest = (number, Instant::now());
        }
        self.sent.send(number);
        (number, oldest.1)
    }
}

impl Replicas {
    /// Waits for a sign of life, given after this call, from each broker that this one follows and that `is_wanted`.
    /// One silence gets `patience` only once, so a broken link does not slow every caller.
    pub async fn ping_leaders(&self, patience: Duration, is_wanted: impl Fn(NodeId) -> bool) {
        let leaders = self.shared.contacts.lock().leaders.clone();
        let wanted = leaders.into_iter().filter_map(|(id, pings)| pings.upgrade().filter(|_| is_wanted(id)));
        let ping = async |pings: Arc<Pings>| {
            let ((number, since), mut repeated) = (pings.send(), pings.repeated.subscribe());
            drop(pings);
            // The sender goes when the broker is no longer followed.
            let answer = async { while *repeated.borrow_and_update() < number && repeated.changed().await.is_ok() {} };
            let _ = timeout_at(since + patience, answer).await;
        };
        join_all(wanted.map(ping)).await;
    }
}

impl Contacts {
    pub fn hear_follower(&mut self, id: NodeId) {
        self.followers.insert(id, Instant::now());
        self.hear_peer(id);
    }

    pub fn hear_peer(&mut self, id: NodeId) {
        self.peers.insert(id, Instant::now());
    }
}

/// The brokers that `me` should be hearing from. `None` if no other broker could take any of its partitions over.
pub fn partners(image: &Image, me: NodeId) -> Option<BTreeSet<NodeId>> {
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
