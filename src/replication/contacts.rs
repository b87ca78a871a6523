//! When this broker last heard from those that it replicates with.

use std::collections::BTreeMap;

use floodmark_wire::NodeId;
use tokio::time::Instant;

#[derive(Clone)]
pub struct Contacts {
    pub followers: BTreeMap<NodeId, Instant>,
    pub anyone: Instant,
}

impl Contacts {
    pub fn new() -> Self {
        Self { followers: BTreeMap::new(), anyone: Instant::now() }
    }

    pub fn hear_follower(&mut self, id: NodeId) {
        self.anyone = Instant::now();
        self.followers.insert(id, self.anyone);
    }

    pub fn hear_leader(&mut self) {
        self.anyone = Instant::now();
    }
}
