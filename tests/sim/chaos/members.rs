//! Members of the consumer protocol that come and go. No two may ever think that they own the same partition.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::sync::Arc;

use floodmark_wire::{ErrorCode, text};
use futures_util::future::join_all;
use kafka_protocol::messages::consumer_group_heartbeat_request::TopicPartitions;
use kafka_protocol::messages::{ConsumerGroupHeartbeatRequest, ConsumerGroupHeartbeatResponse};
use tokio::time::{Instant, sleep};
use uuid::Uuid;

use super::workload::{PARTITIONS, TOPIC};
use crate::cluster::Dialer;
use crate::{Cluster, World};

const MEMBERS: usize = 3;
/// A member that has been silent this long may have been removed, and gives up what it has.
const SESSION: std::time::Duration = std::time::Duration::from_secs(40);

pub struct Members {
    world: Arc<World>,
    dialer: Dialer,
    topic: Uuid,
    owned: RefCell<[BTreeSet<i32>; MEMBERS]>,
    is_over: Cell<bool>,
    pub handovers: Cell<usize>,
}

impl Members {
    pub fn new(cluster: &Cluster) -> Self {
        let (topic, (owned, is_over, handovers)) =
            (cluster.image().topic_named(TOPIC).unwrap().id.uuid(), Default::default());
        Self { world: cluster.world.clone(), dialer: cluster.dialer(), topic, owned, is_over, handovers }
    }

    /// From now on nobody leaves, and each ends once all of them have an even share.
    pub fn wind_down(&self) {
        self.is_over.set(true);
    }

    pub async fn run(&self) {
        join_all((0..MEMBERS).map(|at| self.take_part(at))).await;
    }

    fn is_settled(&self) -> bool {
        self.is_over.get() && self.owned.borrow().iter().all(|owned| owned.len() == PARTITIONS as usize / MEMBERS)
    }

    async fn take_part(&self, at: usize) {
        let (mut life, mut epoch, mut is_leaving, mut node, mut heard) = (0, 0, false, 1, Instant::now());
        let mut over_since = None;
        while !self.is_settled() {
            let waited = self.is_over.get().then(|| over_since.get_or_insert_with(Instant::now).elapsed());
            assert!(waited < Some(3 * SESSION), "the group never settles: {:?}", self.owned);
            is_leaving |= epoch > 0 && !self.is_over.get() && self.world.random(0..25) == 0;
            if is_leaving || heard.elapsed() > SESSION {
                self.owned.borrow_mut()[at].clear();
            }
            let (asked, request) = (Instant::now(), self.request(at, life, if is_leaving { -1 } else { epoch }));
            let reply = self.dialer.call(node, &request, 1).await;
            match reply.map(|reply| (ErrorCode::try_from_code(reply.error_code), reply)) {
                Some((None | Some(ErrorCode::UnknownMemberId), _)) if is_leaving => {
                    (life, epoch, is_leaving) = (life + 1, 0, false)
                }
                Some((None, reply)) => {
                    (epoch, heard) = (reply.member_epoch, asked);
                    self.take_assignment(at, reply);
                }
                Some((Some(error @ (ErrorCode::UnknownMemberId | ErrorCode::FencedMemberEpoch)), _)) => {
                    assert!(heard.elapsed() > SESSION, "member {at} got {error:?} within its session");
                    epoch = 0;
                }
                _ => {
                    node = self.dialer.any_node();
                    sleep(self.world.random_millis(20..100)).await;
                    continue;
                }
            }
            sleep(self.world.random_millis(100..700)).await;
        }
    }

    fn request(&self, at: usize, life: u32, epoch: i32) -> ConsumerGroupHeartbeatRequest {
        let partitions = Vec::from_iter(self.owned.borrow()[at].iter().copied());
        let owned = (!partitions.is_empty())
            .then(|| TopicPartitions::default().with_topic_id(self.topic).with_partitions(partitions));
        ConsumerGroupHeartbeatRequest::default()
            .with_group_id(text("sharers"))
            .with_member_id(text(&format!("{at}.{life}")))
            .with_member_epoch(epoch)
            .with_rebalance_timeout_ms(300_000)
            .with_subscribed_topic_names(Some(vec![text(TOPIC)]))
            .with_topic_partitions(Some(owned.into_iter().collect()))
    }

    fn take_assignment(&self, at: usize, reply: ConsumerGroupHeartbeatResponse) {
        let assigned = BTreeSet::from_iter(
            reply.assignment.unwrap().topic_partitions.into_iter().flat_map(|topic| topic.partitions),
        );
        let mut owned = self.owned.borrow_mut();
        let before = std::mem::take(&mut owned[at]);
        assert!(
            owned.iter().all(|other| other.is_disjoint(&assigned)),
            "{assigned:?} goes to member {at}, beside {owned:?}"
        );
        self.handovers.set(self.handovers.get() + assigned.difference(&before).count());
        owned[at] = assigned;
    }
}
