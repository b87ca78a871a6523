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
use crate::cluster::RawClient;
use crate::{Cluster, World};

const MEMBER_COUNT: usize = 3;
/// A member that has been silent this long may have been removed, and gives up what it has.
const SESSION_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(40);

pub struct GroupMembersWorkload {
    world: Arc<World>,
    client: RawClient,
    topic_id: Uuid,
    owned_partitions: RefCell<[BTreeSet<i32>; MEMBER_COUNT]>,
    is_winding_down: Cell<bool>,
    pub partition_assignments: Cell<usize>,
}

impl GroupMembersWorkload {
    pub fn new(cluster: &Cluster) -> Self {
        let (topic, (owned, is_over, handovers)) =
            (cluster.image().topic_named(TOPIC).unwrap().id.uuid(), Default::default());
        Self {
            world: cluster.world.clone(),
            client: cluster.raw_client(),
            topic_id: topic,
            owned_partitions: owned,
            is_winding_down: is_over,
            partition_assignments: handovers,
        }
    }

    /// From now on nobody leaves, and each ends once all of them have an even share.
    pub fn wind_down(&self) {
        self.is_winding_down.set(true);
    }

    pub async fn run(&self) {
        join_all((0..MEMBER_COUNT).map(|at| self.run_member(at))).await;
    }

    fn is_finished(&self) -> bool {
        self.is_winding_down.get()
            && self.owned_partitions.borrow().iter().all(|owned| owned.len() == PARTITIONS as usize / MEMBER_COUNT)
    }

    async fn run_member(&self, at: usize) {
        let (mut life, mut epoch, mut is_leaving, mut node, mut heard) = (0, 0, false, 1, Instant::now());
        let mut over_since = None;
        while !self.is_finished() {
            let waited = self.is_winding_down.get().then(|| over_since.get_or_insert_with(Instant::now).elapsed());
            assert!(waited < Some(3 * SESSION_TIMEOUT), "the group never settles: {:?}", self.owned_partitions);
            is_leaving |= epoch > 0 && !self.is_winding_down.get() && self.world.random(0..25) == 0;
            if is_leaving || heard.elapsed() > SESSION_TIMEOUT {
                self.owned_partitions.borrow_mut()[at].clear();
            }
            let (asked, request) =
                (Instant::now(), self.heartbeat_request(at, life, if is_leaving { -1 } else { epoch }));
            let reply = self.client.call(node, &request, 1).await;
            match reply.map(|reply| (ErrorCode::try_from_code(reply.error_code), reply)) {
                Some((None | Some(ErrorCode::UnknownMemberId), _)) if is_leaving => {
                    (life, epoch, is_leaving) = (life + 1, 0, false)
                }
                Some((None, reply)) => {
                    (epoch, heard) = (reply.member_epoch, asked);
                    self.apply_assignment(at, reply);
                }
                Some((Some(error @ (ErrorCode::UnknownMemberId | ErrorCode::FencedMemberEpoch)), _)) => {
                    assert!(heard.elapsed() > SESSION_TIMEOUT, "member {at} got {error:?} within its session");
                    epoch = 0;
                }
                _ => {
                    node = self.client.random_node();
                    sleep(self.world.random_millis(20..100)).await;
                    continue;
                }
            }
            sleep(self.world.random_millis(100..700)).await;
        }
    }

    fn heartbeat_request(&self, at: usize, life: u32, epoch: i32) -> ConsumerGroupHeartbeatRequest {
        let partitions = Vec::from_iter(self.owned_partitions.borrow()[at].iter().copied());
        let owned = (!partitions.is_empty())
            .then(|| TopicPartitions::default().with_topic_id(self.topic_id).with_partitions(partitions));
        ConsumerGroupHeartbeatRequest::default()
            .with_group_id(text("sharers"))
            .with_member_id(text(&format!("{at}.{life}")))
            .with_member_epoch(epoch)
            .with_rebalance_timeout_ms(300_000)
            .with_subscribed_topic_names(Some(vec![text(TOPIC)]))
            .with_topic_partitions(Some(owned.into_iter().collect()))
    }

    fn apply_assignment(&self, at: usize, reply: ConsumerGroupHeartbeatResponse) {
        let assigned = BTreeSet::from_iter(
            reply.assignment.unwrap().topic_partitions.into_iter().flat_map(|topic| topic.partitions),
        );
        let mut owned = self.owned_partitions.borrow_mut();
        let before = std::mem::take(&mut owned[at]);
        assert!(
            owned.iter().all(|other| other.is_disjoint(&assigned)),
            "{assigned:?} goes to member {at}, beside {owned:?}"
        );
        self.partition_assignments.set(self.partition_assignments.get() + assigned.difference(&before).count());
        owned[at] = assigned;
    }
}
