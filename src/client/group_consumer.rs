//! Reading one topic as a member of a classic consumer group, beside any other client that uses the range assignor.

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

pub(crate) const GROUP_KEY_TYPE: i8 = 0;
const SESSION_TIMEOUT: Duration = Duration::from_secs(10);
const REBALANCE_TIMEOUT: Duration = Duration::from_secs(60);
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);

/// Each record is delivered at least once: a position is committed only after [`Self::mark_done`].
pub struct GroupConsumer {
    client: Client,
    group: GroupId,
    topic: String,
    /// For partitions in which the group has no offset.
    default_start: StartAt,
    coordinator: Option<Address>,
    member_id: StrBytes,
    generation: i32,
    /// `None` between generations.
    consumer: Option<Consumer>,
    /// The id of the topic that all positions are in, from the first join on.
    topic_id: Option<TopicId>,
    /// In this generation, the offset after the last record that is done.
    processed_offsets: ConsumerPositions,
    /// The partitions in which that has changed since the last commit.
    uncommitted_partitions: BTreeSet<i32>,
    gaps: Vec<ConsumerGap>,
    /// At the last join, and at the first. A partition that is added later is read from its start.
    partition_count: Option<usize>,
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

    /// The next offset to read in each partition that this member has, once it has joined.
    pub fn positions(&self) -> Option<&BTreeMap<i32, i64>> {
        self.consumer.as_ref().map(Consumer::positions)
    }

    /// The gaps that have been found since this was last called.
    pub fn take_gaps(&mut self) -> Vec<ConsumerGap> {
        std::mem::take(&mut self.gaps)
    }

    /// Whether the leaders have confirmed that they still have the logs in which this member's offsets were committed.
    pub fn has_validated_positions(&self) -> bool {
        self.consumer.as_ref().is_some_and(Consumer::has_validated_positions)
    }

    pub fn longest_stall(&self) -> Option<&StalledPartition> {
        self.consumer.as_ref()?.longest_stall()
    }

    pub async fn poll(&mut self) -> Result<Vec<ConsumerRecord>> {
        let mut backoff = self.client.backoff();
        loop {
            match (self.maintain_membership().await, &mut self.consumer) {
                (Ok(()), Some(consumer)) => {
                    let records = consumer.poll().await?;
                    for gap in consumer.take_gaps() {
                        self.handle_gap(gap);
                    }
                    return Ok(records);
                }
                (Ok(()), None) => {}
                (Err(error), _) => self.handle_membership_error(error, &mut backoff).await?,
            }
        }
    }

    pub fn mark_processed(&mut self, record: &ConsumerRecord) {
        // With no consumer, the record is of a generation or a topic that is over.
        if self.consumer.is_some() {
            self.set_processed_offset(record.partition, record.offset + 1);
        }
    }

    fn set_processed_offset(&mut self, partition: i32, offset: i64) {
        self.processed_offsets.insert(partition, offset);
        self.uncommitted_partitions.insert(partition);
    }

    fn handle_gap(&mut self, gap: ConsumerGap) {
        match &gap {
            ConsumerGap::Deleted { topic_partition: place, offsets } => {
                self.set_processed_offset(place.partition, offsets.end)
            }
            ConsumerGap::Truncated { topic_partition: place, offsets } => {
                if self.processed_offsets.get(&place.partition).is_some_and(|&done| done > offsets.start) {
                    self.set_processed_offset(place.partition, offsets.start);
                }
            }
            // Nothing that was read may be committed to the new topic, all of which is still to be read.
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

    /// Looks the topic up, and starts over if it is not the one that has been read so far.
    async fn refresh_topic(&mut self) -> Result<TopicInfo> {
        let topic = self.client.fetch_topic_metadata(&self.topic).await?;
        if self.topic_id.is_some_and(|former| topic.replaces(former)) {
            self.handle_gap(ConsumerGap::TopicRecreated { topic: self.topic.clone() });
        }
        self.topic_id = Some(topic.id);
        Ok(topic)
    }

    /// Commits what is done, and leaves the group.
    pub async fn close(&mut self) -> Result<()> {
        let mut backoff = self.client.backoff();
        while let Err(error) = self.commit().await {
            self.coordinator = None;
            backoff.wait_or_fail(error).await?;
        }
        if let Some(coordinator) = self.coordinator.as_ref().filter(|_| !self.member_id.is_empty()) {
            let request =
                LeaveGroupRequest::default().with_group_id(self.group.clone()).with_member_id(self.member_id.clone());
            // If this is lost, the session runs out instead.
            let _ = self.client.call(coordinator, &request, 0..=2).await;
        }
        Ok(())
    }

    async fn maintain_membership(&mut self) -> Result<()> {
        if self.consumer.as_ref().is_some_and(|consumer| Some(consumer.partition_count()) != self.partition_count) {
            self.commit().await?;
            self.consumer = None;
        }
        if self.consumer.is_none() {
            return self.join().await;
        }
        self.heartbeat_if_due().await
    }

    /// Keeps the session alive while the caller is too busy to poll. The next poll deals with whatever goes wrong.
    pub async fn keep_session_alive(&mut self) -> Infallible {
        loop {
            sleep(HEARTBEAT_INTERVAL).await;
            let _ = self.heartbeat_if_due().await;
        }
    }

    async fn heartbeat_if_due(&mut self) -> Result<()> {
        if self.next_heartbeat <= Instant::now() {
            self.commit().await?;
            let (coordinator, request) =
                (self.coordinator_address().await?, HeartbeatRequest::default().with_group_id(self.group.clone()));
            let request = request.with_generation_id(self.generation).with_member_id(self.member_id.clone());
            check_error_code(self.client.call(&coordinator, &request, 0..=4).await?.error_code)?;
            self.next_heartbeat = Instant::now() + HEARTBEAT_INTERVAL;
        }
        Ok(())
    }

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
        if let Some(known) = &self.coordinator {
            return Ok(known.clone());
        }
        Ok(self.coordinator.insert(self.client.find_coordinator(GROUP_KEY_TYPE, &self.group).await?).clone())
    }

    async fn join(&mut self) -> Result<()> {
        let coordinator = self.coordinator_address().await?;
        let topic = self.refresh_topic().await?;
        self.initial_partition_count.get_or_insert(*self.partition_count.insert(topic.partitions.len()));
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
        let joined = self.client.call_with_extra_timeout(&coordinator, &request, 2..=6, REBALANCE_TIMEOUT).await?;
        if !joined.member_id.is_empty() {
            self.member_id = joined.member_id;
        }
        let is_foreign = joined.error_code == ErrorCode::InconsistentGroupProtocol.code();
        let problem = "the group has members of another kind, or that do not use the range assignor";
        ApiError::check(joined.error_code, is_foreign.then_some(problem))?;
        self.generation = joined.generation_id;

        let request = SyncGroupRequest::default()
            .with_group_id(self.group.clone())
            .with_generation_id(self.generation)
            .with_member_id(self.member_id.clone())
            .with_assignments(self.compute_range_assignment(joined.members).await?);
        let synced = self.client.call_with_extra_timeout(&coordinator, &request, 0..=4, REBALANCE_TIMEOUT).await?;
        check_error_code(synced.error_code)?;
        self.start_reading(&coordinator, decode_assignment(&synced.assignment, &self.topic)?).await
    }

    /// Gives each subscriber of each topic a run of its partitions. Only the leader is told of any members.
    async fn compute_range_assignment(
        &self,
        members: Vec<JoinGroupResponseMember>,
    ) -> Result<Vec<SyncGroupRequestAssignment>> {
        let mut subscribers: BTreeMap<&str, Vec<&StrBytes>> = BTreeMap::new();
        for member in &members {
            decode_subscription(&member.metadata)?
                .into_iter()
                .for_each(|topic| subscribers.entry(topic).or_default().push(&member.member_id));
        }
        let mut shares: BTreeMap<&StrBytes, Vec<(&str, Vec<i32>)>> = BTreeMap::new();
        for (topic, mut ids) in subscribers {
            let count = match self.client.fetch_topic_metadata(topic).await {
                Err(error) if error.code() == Some(ErrorCode::UnknownTopicOrPartition) => 0,
                found => found?.partitions.len(),
            };
            ids.sort();
            let (mut partitions, members) = (0.., ids.len());
            for (rank, id) in ids.into_iter().enumerate() {
                let share = partitions.by_ref().take(count / members + usize::from(rank < count % members));
                shares.entry(id).or_default().push((topic, share.collect()));
            }
        }
        let assignment = |(id, share): (&StrBytes, Vec<_>)| {
            SyncGroupRequestAssignment::default().with_member_id(id.clone()).with_assignment(encode_assignment(&share))
        };
        Ok(shares.into_iter().map(assignment).collect())
    }

    async fn start_reading(&mut self, coordinator: &Address, partitions: Vec<i32>) -> Result<()> {
        let topic =
            OffsetFetchRequestTopic::default().with_name(text(&self.topic)).with_partition_indexes(partitions.clone());
        let request = OffsetFetchRequest::default().with_group_id(self.group.clone()).with_topics(Some(vec![topic]));
        let response = self.client.call(coordinator, &request.with_require_stable(true), 7..=7).await?;
        let mut positions = ConsumerPositions::new();
        let mut committed_epochs = BTreeMap::new();
        check_error_code(response.error_code)?;
        for answer in response.topics.iter().flat_map(|topic| &topic.partitions) {
            check_error_code(answer.error_code)?;
            if answer.committed_offset >= 0 {
                positions.insert(answer.partition_index, answer.committed_offset);
                committed_epochs.insert(answer.partition_index, answer.committed_leader_epoch);
            }
        }
        let fresh = partitions.into_iter().filter(|partition| !positions.contains_key(partition));
        let (old, added): (Vec<_>, Vec<_>) =
            fresh.partition(|&partition| Some(partition as usize) < self.initial_partition_count);
        positions.extend(self.client.resolve_offsets(&self.topic, &old, self.default_start).await?);
        positions.extend(self.client.resolve_offsets(&self.topic, &added, StartAt::Earliest).await?);

        let known_gaps = self.gaps.len();
        let topic = self.refresh_topic().await?;
        if self.gaps.len() > known_gaps {
            // The positions are in a topic that has gone, so the next poll joins again.
            return Ok(());
        }
        let mut consumer = Consumer::from_positions(self.client.clone(), topic, positions.clone());
        for (&partition, &epoch) in committed_epochs.iter().filter(|&(_, &epoch)| epoch != NO_EPOCH) {
            consumer.set_last_epoch(partition, epoch);
        }
        // A start that only this member knows is committed, or the next would start from a later end.
        self.uncommitted_partitions =
            positions.keys().copied().filter(|index| !committed_epochs.contains_key(index)).collect();
        self.processed_offsets = positions;
        self.consumer = Some(consumer);
        Ok(())
    }

    async fn commit(&mut self) -> Result<()> {
        if self.uncommitted_partitions.is_empty() {
            return Ok(());
        }
        let coordinator = self.coordinator_address().await?;
        // A commit names its topic, and would be taken for a new one that has the same name.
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
        response
            .topics
            .iter()
            .flat_map(|topic| &topic.partitions)
            .try_for_each(|answer| check_error_code(answer.error_code))?;
        self.uncommitted_partitions.clear();
        Ok(())
    }
}

// The consumer protocol's messages, at version 0 and with no user data. Later versions only add fields at the end.

fn encode_subscription(topic: &str) -> Bytes {
    let mut out = Vec::new();
    out.put_i16(0);
    out.put_i32(1);
    out.put_string(topic);
    out.put_i32(-1);
    out.into()
}

fn decode_subscription(bytes: &[u8]) -> std::result::Result<Vec<&str>, Malformed> {
    let mut cursor = Cursor(bytes);
    let (_version, count) = (cursor.i16()?, cursor.i32()?);
    (0..count).map(|_| cursor.string()).collect()
}

fn encode_assignment(share: &[(&str, Vec<i32>)]) -> Bytes {
    let mut out = Vec::new();
    out.put_i16(0);
    out.put_i32(share.len() as i32);
    for (topic, partitions) in share {
        out.put_string(topic);
        out.put_i32(partitions.len() as i32);
        partitions.iter().for_each(|&partition| out.put_i32(partition));
    }
    out.put_i32(-1);
    out.into()
}

fn decode_assignment(bytes: &[u8], topic: &str) -> std::result::Result<Vec<i32>, Malformed> {
    let (mut cursor, mut ours) = (Cursor(bytes), Vec::new());
    let topics = if bytes.is_empty() { 0 } else { cursor.i16().and_then(|_version| cursor.i32())? };
    for _ in 0..topics {
        let is_ours = cursor.string()? == topic;
        for _ in 0..cursor.i32()? {
            let partition = cursor.i32()?;
            ours.extend(is_ours.then_some(partition));
        }
    }
    Ok(ours)
}
