//! Reading one topic as a member of a classic consumer group. The group's other members can be any Kafka clients that
//! use the range assignor.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::time::Duration;

use bytes::{BufMut, Bytes};
use floodmark_host::Address;
use floodmark_wire::{ApiError, Cursor, ErrorCode, Malformed, PutExt, TopicId, text};
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::join_group_response::JoinGroupResponseMember;
use kafka_protocol::messages::offset_commit_request::{OffsetCommitRequestPartition, OffsetCommitRequestTopic};
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::StrBytes;
use tokio::time::{Instant, sleep};

use crate::consumer::{ConsumerPositions, NO_EPOCH};
use crate::{
    Client, ClientError, Consumer, ConsumerGap, ConsumerRecord, Result, StalledPartition, StartAt, TopicInfo,
    check_error_code,
};

/// The FindCoordinator key type of a group.
pub(crate) const GROUP_KEY_TYPE: i8 = 0;
const SESSION_TIMEOUT: Duration = Duration::from_secs(10);
const REBALANCE_TIMEOUT: Duration = Duration::from_secs(60);
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);

/// A member of a consumer group. Each record is delivered at least once, because its offset is committed only after
/// [`Self::mark_processed`].
pub struct GroupConsumer {
    client: Client,
    group: GroupId,
    topic: String,
    /// Where to start in a partition for which the group has no committed offset.
    default_start: StartAt,
    /// The cached address of the group coordinator.
    coordinator: Option<Address>,
    member_id: StrBytes,
    generation: i32,
    /// Reads the partitions assigned in this generation. `None` between generations.
    consumer: Option<Consumer>,
    /// The id of the topic that all positions refer to. Set at the first join.
    topic_id: Option<TopicId>,
    /// The offset after the last processed record of each partition, in this generation.
    processed_offsets: ConsumerPositions,
    /// The partitions whose processed offset has changed since the last commit.
    uncommitted_partitions: BTreeSet<i32>,
    gaps: Vec<ConsumerGap>,
    /// The topic's partition count at the last join. If it changes, the member joins again.
    partition_count: Option<usize>,
    /// The topic's partition count at the first join. A partition that was added later is read from its start.
    initial_partition_count: Option<usize>,

    next_heartbeat: Instant,
}

impl GroupConsumer {
    pub fn new(client: Client, group: &str, topic: &str, start: StartAt) -> Self {
        Self {
            client,
            group: text(group),
            topic: topic.to_owned(),
            default_start: start,
            coordinator: None,
            member_id: StrBytes::new(),
            generation: -1,
            consumer: None,
            topic_id: None,
            processed_offsets: ConsumerPositions::new(),
            uncommitted_partitions: BTreeSet::new(),
            gaps: Vec::new(),
            partition_count: None,
            initial_partition_count: None,
            next_heartbeat: Instant::now(),
        }
    }

    /// The next offset to read in each assigned partition, or `None` until the member has joined.
    pub fn positions(&self) -> Option<&BTreeMap<i32, i64>> {
        self.consumer.as_ref().map(Consumer::positions)
    }

    /// Returns the gaps that have been found since the last call.
    pub fn take_gaps(&mut self) -> Vec<ConsumerGap> {
        std::mem::take(&mut self.gaps)
    }

    /// Whether every leader has confirmed that its log was not truncated below this member's starting offset.
    pub fn has_validated_positions(&self) -> bool {
        self.consumer.as_ref().is_some_and(Consumer::has_validated_positions)
    }

    pub fn longest_stall(&self) -> Option<&StalledPartition> {
        self.consumer.as_ref()?.longest_stall()
    }

    /// Joins the group, commits and sends a heartbeat as needed, and then returns the next records. See
    /// [`Consumer::poll`].
    pub async fn poll(&mut self) -> Result<Vec<ConsumerRecord>> {
        let mut backoff = self.client.backoff();
        loop {
            if let Err(error) = self.maintain_membership().await {
                self.handle_membership_error(error, &mut backoff).await?;
            } else if let Some(consumer) = &mut self.consumer {
                let records = consumer.poll().await?;
                for gap in consumer.take_gaps() {
                    self.handle_gap(gap);
                }
                return Ok(records);
            }
        }
    }

    /// Allows the offset after `record` to be committed.
    pub fn mark_processed(&mut self, record: &ConsumerRecord) {
        // Without a consumer, the record belongs to an ended generation or a deleted topic, and must not be committed.
        if self.consumer.is_some() {
            self.set_processed_offset(record.partition, record.offset + 1);
        }
    }

    fn set_processed_offset(&mut self, partition: i32, offset: i64) {
        self.processed_offsets.insert(partition, offset);
        self.uncommitted_partitions.insert(partition);
    }

    /// Adjusts the offsets to commit for a gap, and queues the gap for [`Self::take_gaps`].
    fn handle_gap(&mut self, gap: ConsumerGap) {
        match &gap {
            ConsumerGap::Deleted { topic_partition, offsets } => {
                self.set_processed_offset(topic_partition.partition, offsets.end)
            }
            ConsumerGap::Truncated { topic_partition, offsets } => {
                if self
                    .processed_offsets
                    .get(&topic_partition.partition)
                    .is_some_and(|&processed| processed > offsets.start)
                {
                    self.set_processed_offset(topic_partition.partition, offsets.start);
                }
            }
            // The old topic's offsets must not be committed to the new topic, all of which is still unread.
            ConsumerGap::TopicRecreated { .. } => {
                self.end_generation();
                self.topic_id = None;
                self.default_start = StartAt::Earliest;
            }
        }
        self.gaps.push(gap);
    }

    fn end_generation(&mut self) {
        self.consumer = None;
        self.processed_offsets.clear();
        self.uncommitted_partitions.clear();
    }

    /// Fetches the topic's metadata, and starts over if the topic has been re-created.
    async fn refresh_topic(&mut self) -> Result<TopicInfo> {
        let topic = self.client.fetch_topic_metadata(&self.topic).await?;
        if self.topic_id.is_some_and(|former_id| topic.replaces(former_id)) {
            self.handle_gap(ConsumerGap::TopicRecreated { topic: self.topic.clone() });
        }
        self.topic_id = Some(topic.id);
        Ok(topic)
    }

    /// Commits the processed offsets and leaves the group.
    pub async fn close(&mut self) -> Result<()> {
        let mut backoff = self.client.backoff();
        while let Err(error) = self.commit().await {
            self.coordinator = None;
            backoff.wait_or_fail(error).await?;
        }
        if let Some(coordinator) = &self.coordinator
            && !self.member_id.is_empty()
        {
            let request =
                LeaveGroupRequest::default().with_group_id(self.group.clone()).with_member_id(self.member_id.clone());
            // An error is ignored: if LeaveGroup fails, the member is removed when its session times out.
            let _ = self.client.call(coordinator, &request, 0..=2).await;
        }
        Ok(())
    }

    /// Joins the group if this member is between generations, and otherwise sends a heartbeat when one is due.
    async fn maintain_membership(&mut self) -> Result<()> {
        let has_partition_count_changed =
            self.consumer.as_ref().is_some_and(|consumer| Some(consumer.partition_count()) != self.partition_count);
        if has_partition_count_changed {
            self.commit().await?;
            self.consumer = None;
        }
        if self.consumer.is_none() {
            return self.join().await;
        }
        self.heartbeat_if_due().await
    }

    /// Sends heartbeats while the caller is too busy to poll. Never returns.
    pub async fn keep_session_alive(&mut self) -> Infallible {
        loop {
            sleep(HEARTBEAT_INTERVAL).await;
            // After an error the heartbeat stays due, so the next poll repeats it and handles the error.
            let _ = self.heartbeat_if_due().await;
        }
    }

    /// Once per heartbeat interval, commits the processed offsets and then sends a heartbeat.
    async fn heartbeat_if_due(&mut self) -> Result<()> {
        if self.next_heartbeat <= Instant::now() {
            self.commit().await?;
            let coordinator = self.coordinator_address().await?;
            let request = HeartbeatRequest::default()
                .with_group_id(self.group.clone())
                .with_generation_id(self.generation)
                .with_member_id(self.member_id.clone());
            let response = self.client.call(&coordinator, &request, 0..=4).await?;
            check_error_code(response.error_code)?;
            self.next_heartbeat = Instant::now() + HEARTBEAT_INTERVAL;
        }
        Ok(())
    }

    /// Ends the generation if the error asks the member to rejoin. After any other error, forgets the coordinator and
    /// backs off.
    async fn handle_membership_error(&mut self, error: ClientError, backoff: &mut crate::Backoff) -> Result<()> {
        match error.code() {
            Some(ErrorCode::UnknownMemberId) => self.member_id = StrBytes::new(),
            Some(ErrorCode::RebalanceInProgress | ErrorCode::IllegalGeneration | ErrorCode::MemberIdRequired) => {}
            _ => {
                self.coordinator = None;
                return backoff.wait_or_fail(error).await;
            }
        }
        self.end_generation();
        Ok(())
    }

    async fn coordinator_address(&mut self) -> Result<Address> {
        if let Some(address) = &self.coordinator {
            return Ok(address.clone());
        }
        let address = self.client.find_coordinator(GROUP_KEY_TYPE, &self.group).await?;
        self.coordinator = Some(address.clone());
        Ok(address)
    }

    /// Sends JoinGroup and SyncGroup, and starts reading the assigned partitions.
    async fn join(&mut self) -> Result<()> {
        let coordinator = self.coordinator_address().await?;
        let topic = self.refresh_topic().await?;
        self.partition_count = Some(topic.partitions.len());
        self.initial_partition_count.get_or_insert(topic.partitions.len());
        let protocol = JoinGroupRequestProtocol::default()
            .with_name("range".into())
            .with_metadata(encode_subscription(&self.topic));
        let request = JoinGroupRequest::default()
            .with_group_id(self.group.clone())
            .with_session_timeout_ms(SESSION_TIMEOUT.as_millis() as i32)
            .with_rebalance_timeout_ms(REBALANCE_TIMEOUT.as_millis() as i32)
            .with_member_id(self.member_id.clone())
            .with_protocol_type("consumer".into())
            .with_protocols(vec![protocol]);
        let join_response =
            self.client.call_with_extra_timeout(&coordinator, &request, 2..=6, REBALANCE_TIMEOUT).await?;
        // The member id is kept before the error is checked, because a `MemberIdRequired` response carries the id to
        // join with.
        if !join_response.member_id.is_empty() {
            self.member_id = join_response.member_id;
        }
        let is_incompatible = join_response.error_code == ErrorCode::InconsistentGroupProtocol.code();
        let problem = "the group has members of another kind, or that do not use the range assignor";
        ApiError::check(join_response.error_code, is_incompatible.then_some(problem))?;
        self.generation = join_response.generation_id;

        let request = SyncGroupRequest::default()
            .with_group_id(self.group.clone())
            .with_generation_id(self.generation)
            .with_member_id(self.member_id.clone())
            .with_assignments(self.compute_range_assignment(join_response.members).await?);
        let sync_response =
            self.client.call_with_extra_timeout(&coordinator, &request, 0..=4, REBALANCE_TIMEOUT).await?;
        check_error_code(sync_response.error_code)?;
        let partitions = decode_assignment(&sync_response.assignment, &self.topic)?;
        self.start_reading(&coordinator, partitions).await
    }

    /// Kafka's range assignor: gives each subscriber of a topic a consecutive range of its partitions. `members` is
    /// empty unless this member is the group's leader.
    async fn compute_range_assignment(
        &self,
        members: Vec<JoinGroupResponseMember>,
    ) -> Result<Vec<SyncGroupRequestAssignment>> {
        let mut subscribers: BTreeMap<&str, Vec<&StrBytes>> = BTreeMap::new();
        for member in &members {
            for topic in decode_subscription(&member.metadata)? {
                subscribers.entry(topic).or_default().push(&member.member_id);
            }
        }
        let mut assignments: BTreeMap<&StrBytes, Vec<(&str, Vec<i32>)>> = BTreeMap::new();
        for (topic, mut member_ids) in subscribers {
            let partition_count = match self.client.fetch_topic_metadata(topic).await {
                Err(error) if error.code() == Some(ErrorCode::UnknownTopicOrPartition) => 0,
                found => found?.partitions.len(),
            };
            member_ids.sort();
            let member_count = member_ids.len();
            let mut unassigned = 0..;
            for (rank, id) in member_ids.into_iter().enumerate() {
                // The first members each take one partition of the remainder.
                let range_length = partition_count / member_count + usize::from(rank < partition_count % member_count);
                let range = unassigned.by_ref().take(range_length);
                assignments.entry(id).or_default().push((topic, range.collect()));
            }
        }
        let assignment = |(id, assigned): (&StrBytes, Vec<_>)| {
            SyncGroupRequestAssignment::default()
                .with_member_id(id.clone())
                .with_assignment(encode_assignment(&assigned))
        };
        Ok(assignments.into_iter().map(assignment).collect())
    }

    /// Creates the consumer of `partitions`, starting at the group's committed offsets where there are any.
    async fn start_reading(&mut self, coordinator: &Address, partitions: Vec<i32>) -> Result<()> {
        let topic =
            OffsetFetchRequestTopic::default().with_name(text(&self.topic)).with_partition_indexes(partitions.clone());
        let request = OffsetFetchRequest::default().with_group_id(self.group.clone()).with_topics(Some(vec![topic]));
        let response = self.client.call(coordinator, &request.with_require_stable(true), 7..=7).await?;
        let mut positions = ConsumerPositions::new();
        let mut committed_epochs = BTreeMap::new();
        check_error_code(response.error_code)?;
        for result in response.topics.iter().flat_map(|topic| &topic.partitions) {
            check_error_code(result.error_code)?;
            if result.committed_offset >= 0 {
                positions.insert(result.partition_index, result.committed_offset);
                committed_epochs.insert(result.partition_index, result.committed_leader_epoch);
            }
        }
        let without_offset = partitions.into_iter().filter(|partition| !positions.contains_key(partition));
        let (original, added): (Vec<_>, Vec<_>) =
            without_offset.partition(|&partition| Some(partition as usize) < self.initial_partition_count);
        positions.extend(self.client.resolve_offsets(&self.topic, &original, self.default_start).await?);
        positions.extend(self.client.resolve_offsets(&self.topic, &added, StartAt::Earliest).await?);

        let gaps_before = self.gaps.len();
        let topic = self.refresh_topic().await?;
        if self.gaps.len() > gaps_before {
            // The topic was re-created and the positions refer to the old one, so the next poll joins again.
            return Ok(());
        }
        let mut consumer = Consumer::from_positions(self.client.clone(), topic, positions.clone());
        for (&partition, &epoch) in committed_epochs.iter().filter(|&(_, &epoch)| epoch != NO_EPOCH) {
            consumer.set_last_epoch(partition, epoch);
        }
        // Commit the starting positions that did not come from the group. Otherwise the partition's next owner would
        // look up the end of the log again, and skip the records written in between.
        self.uncommitted_partitions =
            positions.keys().copied().filter(|index| !committed_epochs.contains_key(index)).collect();
        self.processed_offsets = positions;
        self.consumer = Some(consumer);
        Ok(())
    }

    /// Commits the processed offsets that have changed since the last commit.
    async fn commit(&mut self) -> Result<()> {
        if self.uncommitted_partitions.is_empty() {
            return Ok(());
        }
        let coordinator = self.coordinator_address().await?;
        // OffsetCommit identifies the topic by name. Check first that the topic was not re-created, or the old offsets
        // would apply to the new topic.
        self.refresh_topic().await?;
        let Some(consumer) = &self.consumer else { return Ok(()) };
        let partitions = self.uncommitted_partitions.iter().map(|&index| {
            let offset = self.processed_offsets[&index];
            OffsetCommitRequestPartition::default()
                .with_partition_index(index)
                .with_committed_offset(offset)
                .with_committed_leader_epoch(consumer.epoch_before(index, offset))
        });
        let request = OffsetCommitRequest::default()
            .with_group_id(self.group.clone())
            .with_generation_id_or_member_epoch(self.generation)
            .with_member_id(self.member_id.clone())
            .with_topics(vec![
                OffsetCommitRequestTopic::default().with_name(text(&self.topic)).with_partitions(partitions.collect()),
            ]);
        let response = self.client.call(&coordinator, &request, 2..=8).await?;
        for result in response.topics.iter().flat_map(|topic| &topic.partitions) {
            check_error_code(result.error_code)?;
        }
        self.uncommitted_partitions.clear();
        Ok(())
    }
}

// The functions below write the consumer protocol's subscription and assignment at version 0, with no user data.
// They can read any version, because later versions only add fields at the end.

fn encode_subscription(topic: &str) -> Bytes {
    let mut buffer = Vec::new();
    buffer.put_i16(0); // version
    buffer.put_i32(1); // topic count
    buffer.put_string(topic);
    buffer.put_i32(-1); // null user data
    buffer.into()
}

fn decode_subscription(bytes: &[u8]) -> std::result::Result<Vec<&str>, Malformed> {
    let mut cursor = Cursor(bytes);
    let _version = cursor.i16()?;
    let topic_count = cursor.i32()?;
    (0..topic_count).map(|_| cursor.string()).collect()
}

fn encode_assignment(assigned: &[(&str, Vec<i32>)]) -> Bytes {
    let mut buffer = Vec::new();
    buffer.put_i16(0); // version
    buffer.put_i32(assigned.len() as i32);
    for (topic, partitions) in assigned {
        buffer.put_string(topic);
        buffer.put_i32(partitions.len() as i32);
        for &partition in partitions {
            buffer.put_i32(partition);
        }
    }
    buffer.put_i32(-1); // null user data
    buffer.into()
}

/// Returns the partitions of `topic` in an assignment. An empty assignment has none.
fn decode_assignment(bytes: &[u8], topic: &str) -> std::result::Result<Vec<i32>, Malformed> {
    let mut assigned = Vec::new();
    if bytes.is_empty() {
        return Ok(assigned);
    }
    let mut cursor = Cursor(bytes);
    let _version = cursor.i16()?;
    let topic_count = cursor.i32()?;
    for _ in 0..topic_count {
        let is_wanted_topic = cursor.string()? == topic;
        let partition_count = cursor.i32()?;
        for _ in 0..partition_count {
            let partition = cursor.i32()?;
            if is_wanted_topic {
                assigned.push(partition);
            }
        }
    }
    Ok(assigned)
}
