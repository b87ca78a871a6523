//! When this broker last heard from those that it replicates with.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use floodmark_host::watch;
use floodmark_wire::NodeId;
use futures_util::future::join_all;
use tokio::time::Instant;

use crate::Replicas;

#[derive(Clone)]
pub struct Contacts {
    pub followers: BTreeMap<NodeId, Instant>,
    pub leaders: BTreeMap<NodeId, Weak<Pings>>,
    pub anyone: Instant,
}

/// The last number that was sent to one leader, and the last that came back.
pub struct Pings {
    pub sent: watch::Sender<u64>,
    pub repeated: watch::Sender<u64>,
}

impl Default for Pings {
    fn default() -> Self {
        Self { sent: watch::Sender::new(0), repeated: watch::Sender::new(0) }
    }
}

impl Replicas {
    /// Waits for a sign of life, given after this call, from each broker that this one follows and that `is_wanted`.
    pub async fn ping_leaders(&self, is_wanted: impl Fn(NodeId) -> bool) {
        let leaders = self.shared.contacts.lock().leaders.clone();
        let wanted = leaders.into_iter().filter_map(|(id, pings)| pings.upgrade().filter(|_| is_wanted(id)));
        let ping = async |pings: Arc<Pings>| {
            pings.sent.send_if_modified(|number| {
                *number += 1;
                true
            });
            let (number, mut repeated) = (*pings.sent.borrow(), pings.repeated.subscribe());
            drop(pings);
            // The sender goes when the broker is no longer followed.
            while *repeated.borrow_and_update() < number && repeated.changed().await.is_ok() {}
        };
        join_all(wanted.map(ping)).await;
    }
}

impl Contacts {
    pub fn new() -> Self {
        Self { followers: BTreeMap::new(), leaders: BTreeMap::new(), anyone: Instant::now() }
    }

    pub fn hear_follower(&mut self, id: NodeId) {
        self.anyone = Instant::now();
        self.followers.insert(id, self.anyone);
    }

    pub fn hear_leader(&mut self) {
        self.anyone = Instant::now();
    }
}
