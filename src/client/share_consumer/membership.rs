//! A share consumer's membership of its group, which heartbeats keep up.

use std::collections::BTreeSet;
use std::time::Duration;

use floodmark_host::Address;
use floodmark_wire::{ErrorCode, PartitionId, TopicId, text};
use kafka_protocol::messages::{GroupId, ShareGroupHeartbeatRequest, ShareGroupHeartbeatResponse};
use kafka_protocol::protocol::StrBytes;
use tokio::time::Instant;

use crate::group_consumer::GROUP_KEY_TYPE;
use crate::{Client, Result, check_error_with_message};

const JOIN_EPOCH: i32 = 0;
const LEAVE_EPOCH: i32 = -1;
const LEAVE_TIMEOUT: Duration = Duration::from_secs(2);
/// Kafka's first assignment is empty. Asking again after this long saves waiting for a whole heartbeat interval.
pub(super) const UNASSIGNED_HEARTBEAT_INTERVAL: Duration = Duration::from_millis(250);

/// Who a share consumer is. Every request of the consumer carries this.
#[derive(Clone)]
pub(super) struct ShareMember {
    pub group: GroupId,
    pub id: StrBytes,
}

pub(super) struct ShareMembership {
    client: Client,
    pub member: ShareMember,
    topic: String,
    /// The cached address of the group coordinator.
    coordinator: Option<Address>,
    epoch: i32,
    assignment: BTreeSet<PartitionId>,
    pub next_heartbeat: Instant,
}

impl ShareMembership {
    pub fn new(client: Client, group: &str, topic: &str) -> Self {
        let member = ShareMember { group: text(group), id: text(&format!("{:032x}", client.host.random_u128())) };
        Self {
            client,
            member,
            topic: topic.to_owned(),
            coordinator: None,
            epoch: JOIN_EPOCH,
            assignment: BTreeSet::new(),
            next_heartbeat: Instant::now(),
        }
    }

    /// The indexes of the partitions of `topic` that the member is assigned.
    pub fn assigned_indexes(&self, topic: TopicId) -> impl Iterator<Item = i32> {
        self.assignment.iter().filter(move |id| id.topic == topic).map(|id| id.index)
    }

    /// Sends a heartbeat if one is due, which also joins the group. After an error, the heartbeat stays due.
    pub async fn heartbeat_if_due(&mut self) -> Result<()> {
        while self.next_heartbeat <= Instant::now() {
            let Err(error) = self.heartbeat().await else { break };
            let was_removed = matches!(error.code(), Some(ErrorCode::UnknownMemberId | ErrorCode::FencedMemberEpoch));
            if !was_removed || self.epoch == JOIN_EPOCH {
                self.coordinator = None;
                return Err(error);
            }
            self.epoch = JOIN_EPOCH;
            self.assignment.clear();
        }
        Ok(())
    }

    pub async fn leave(&self) {
        if self.epoch != JOIN_EPOCH {
            // An error is ignored, because the member is also removed when its session times out.
            let _ = self.client.backoff().limited_to(LEAVE_TIMEOUT).retry(|| self.send_leave()).await;
        }
    }

    async fn send_leave(&self) -> Result<ShareGroupHeartbeatResponse> {
        let coordinator = self.client.find_coordinator(GROUP_KEY_TYPE, &self.member.group).await?;
        self.send(&coordinator, LEAVE_EPOCH).await
    }

    async fn heartbeat(&mut self) -> Result<()> {
        let coordinator = match self.coordinator.take() {
            Some(address) => address,
            None => self.client.find_coordinator(GROUP_KEY_TYPE, &self.member.group).await?,
        };
        let response = self.send(&coordinator, self.epoch).await?;
        self.coordinator = Some(coordinator);
        self.epoch = response.member_epoch;
        if let Some(assignment) = response.assignment {
            self.assignment.clear();
            for topic in assignment.topic_partitions {
                let ids = topic.partitions.iter().map(|&index| PartitionId::new(topic.topic_id.into(), index));
                self.assignment.extend(ids);
            }
        }
        let interval = if self.assignment.is_empty() {
            UNASSIGNED_HEARTBEAT_INTERVAL
        } else {
            Duration::from_millis(response.heartbeat_interval_ms.max(1) as u64)
        };
        self.next_heartbeat = Instant::now() + interval;
        Ok(())
    }

    async fn send(&self, coordinator: &Address, epoch: i32) -> Result<ShareGroupHeartbeatResponse> {
        // A heartbeat that names the subscription gets the whole assignment, so a lost response does no harm.
        let subscription = (epoch != LEAVE_EPOCH).then(|| vec![text(&self.topic)]);
        let request = ShareGroupHeartbeatRequest::default()
            .with_group_id(self.member.group.clone())
            .with_member_id(self.member.id.clone())
            .with_member_epoch(epoch)
            .with_subscribed_topic_names(subscription);
        let response = self.client.call(coordinator, &request, 1..=1).await?;
        check_error_with_message(response.error_code, &response.error_message)?;
        Ok(response)
    }
}
