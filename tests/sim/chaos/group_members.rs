//! The consumer group workload of a chaos run. Members that use the KIP-848 protocol keep joining and leaving a group,
//! and no two of them may ever own the same partition at the same time.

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
/// A member that has had no successful heartbeat for this long may have been removed, and gives up its partitions.
const SESSION_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(40);

/// The members of one consumer group. They send heartbeats, and consume nothing.
pub struct GroupMembersWorkload {
    world: Arc<World>,
    client: RawClient,
    topic_id: Uuid,
    /// The partitions that each member believes it owns.
    owned_partitions: RefCell<[BTreeSet<i32>; MEMBER_COUNT]>,
    is_winding_down: Cell<bool>,
    /// How often a member was assigned a partition that it did not own before.
    pub partition_assignments: Cell<usize>,
}

impl GroupMembersWorkload {
    pub fn new(cluster: &Cluster) -> Self {
        Self {
            world: cluster.world.clone(),
            client: cluster.raw_client(),
            topic_id: cluster.image().topic_named(TOPIC).unwrap().id.uuid(),
            owned_partitions: RefCell::default(),
            is_winding_down: Cell::new(false),
            partition_assignments: Cell::new(0),
        }
    }

    /// Tells the members to stop leaving the group, and to finish once each owns an equal share of the partitions.
    pub fn wind_down(&self) {
        self.is_winding_down.set(true);
    }

    pub async fn run(&self) {
        join_all((0..MEMBER_COUNT).map(|member| self.run_member(member))).await;
    }

    fn is_finished(&self) -> bool {
        self.is_winding_down.get()
            && self.owned_partitions.borrow().iter().all(|owned| owned.len() == PARTITIONS as usize / MEMBER_COUNT)
    }

    /// Sends one member's heartbeats. Now and then the member leaves the group, and joins again with a new member id.
    async fn run_member(&self, member: usize) {
        let mut incarnation = 0;
        let mut epoch = 0;
        let mut is_leaving = false;
        let mut node = 1;
        let mut last_success = Instant::now();
        let mut winding_down_since = None;
        while !self.is_finished() {
            if self.is_winding_down.get() {
                let waited = winding_down_since.get_or_insert_with(Instant::now).elapsed();
                assert!(waited < 3 * SESSION_TIMEOUT, "the group never becomes stable: {:?}", self.owned_partitions);
            }
            is_leaving |= epoch > 0 && !self.is_winding_down.get() && self.world.random(0..25) == 0;
            if is_leaving || last_success.elapsed() > SESSION_TIMEOUT {
                self.owned_partitions.borrow_mut()[member].clear();
            }
            let sent_at = Instant::now();
            let request = self.heartbeat_request(member, incarnation, if is_leaving { -1 } else { epoch });
            let response = self.client.call(node, &request, 1).await;
            match response.map(|response| (ErrorCode::try_from_code(response.error_code), response)) {
                Some((None | Some(ErrorCode::UnknownMemberId), _)) if is_leaving => {
                    incarnation += 1;
                    epoch = 0;
                    is_leaving = false;
                }
                Some((None, response)) => {
                    epoch = response.member_epoch;
                    last_success = sent_at;
                    self.apply_assignment(member, response);
                }
                Some((Some(error @ (ErrorCode::UnknownMemberId | ErrorCode::FencedMemberEpoch)), _)) => {
                    assert!(
                        last_success.elapsed() > SESSION_TIMEOUT,
                        "member {member} got {error:?} within its session"
                    );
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

    fn heartbeat_request(&self, member: usize, incarnation: u32, epoch: i32) -> ConsumerGroupHeartbeatRequest {
        let partitions = Vec::from_iter(self.owned_partitions.borrow()[member].iter().copied());
        let owned = (!partitions.is_empty())
            .then(|| TopicPartitions::default().with_topic_id(self.topic_id).with_partitions(partitions));
        ConsumerGroupHeartbeatRequest::default()
            .with_group_id(text("sharers"))
            .with_member_id(text(&format!("{member}.{incarnation}")))
            .with_member_epoch(epoch)
            .with_rebalance_timeout_ms(300_000)
            .with_subscribed_topic_names(Some(vec![text(TOPIC)]))
            .with_topic_partitions(Some(owned.into_iter().collect()))
    }

    /// Takes the assignment in a heartbeat response, and panics if another member still owns any of it.
    fn apply_assignment(&self, member: usize, response: ConsumerGroupHeartbeatResponse) {
        let assigned = BTreeSet::from_iter(
            response.assignment.unwrap().topic_partitions.into_iter().flat_map(|topic| topic.partitions),
        );
        let mut owned = self.owned_partitions.borrow_mut();
        let previously_owned = std::mem::take(&mut owned[member]);
        assert!(
            owned.iter().all(|other| other.is_disjoint(&assigned)),
            "member {member} was assigned {assigned:?} while the others own {owned:?}"
        );
        self.partition_assignments
            .set(self.partition_assignments.get() + assigned.difference(&previously_owned).count());
        owned[member] = assigned;
    }
}
