//! The fixture for testing a group by itself, with a clock and a journal that the test controls.

mod classic;
mod consumer;
mod share;
mod streams;
mod streams_records;

use std::time::Duration;

use floodmark_config::{NodeConfig, Properties};
use floodmark_metadata::{MetadataChange, MetadataRecord, Partition, Topic};
use floodmark_wire::{LeaderEpoch, NodeId, PartitionId, ProducerEpoch, ProducerId, ProducerIdAndEpoch, TopicId};
use tokio::sync::oneshot;

use super::*;
use crate::runtime::CoordinatorRecord;
use crate::runtime::tests::TestJournal;
use crate::{
    CommittedOffset, JoinGroupError, JoinGroupResult, MemberProtocol, OffsetRequester, SyncGroupResult, TopicPartition,
};

const SESSION_TIMEOUT: Duration = Duration::from_secs(10);
const REBALANCE_TIMEOUT: Duration = Duration::from_secs(60);
const INITIAL_DELAY: Duration = Duration::from_secs(3);
const WEEK: Duration = Duration::from_secs(7 * 24 * 3600);
const TOPIC: TopicId = TopicId(9);

/// One group with a fake coordinator around it. Member ids are predictable: the nth join gets the suffix `-n`.
struct GroupFixture {
    group: Group,
    journal: TestJournal,
    image: MetadataImage,
    start: Instant,
    now: Instant,
    join_count: u32,
    coordinator_epoch: LeaderEpoch,
}

type PendingJoin = oneshot::Receiver<Result<JoinGroupResult, JoinGroupError>>;

fn dynamic_member(id: &str) -> MemberIdentity {
    MemberIdentity { member_id: id.to_owned(), instance_id: None }
}

fn static_member(id: &str) -> MemberIdentity {
    MemberIdentity { instance_id: Some("box".to_owned()), ..dynamic_member(id) }
}

fn expect_joined(mut joining: PendingJoin) -> JoinGroupResult {
    joining.try_recv().unwrap().unwrap()
}

impl GroupFixture {
    /// A new group, in a cluster that has the topic `t` with four partitions.
    fn new() -> Self {
        let config = NodeConfig::new(&Properties::default()).unwrap().groups;
        let now = Instant::now();
        let mut coordinator = Self {
            group: Group::new("g".into(), config.into()),
            journal: TestJournal::default(),
            image: MetadataImage::default(),
            start: now,
            now,
            join_count: 0,
            coordinator_epoch: LeaderEpoch(0),
        };
        coordinator.put_topic(TOPIC, "t", 4);
        coordinator
    }

    fn put_topic(&mut self, id: TopicId, name: &str, partition_count: i32) {
        let topic = MetadataRecord::Topic(
            Topic { id, name: name.into(), partition_count, overrides: Default::default() }.into(),
        );
        let partitions = (0..partition_count)
            .map(|index| MetadataRecord::Partition(PartitionId::new(id, index), Partition::default().into()));
        for record in partitions.chain([topic]) {
            self.image.apply(&MetadataChange::Put(record));
        }
    }

    /// A stable classic group with two members in generation 1: the leader `first`, whose id is `c-1` or `box-1`, and
    /// `c-2`.
    fn stable(first: MemberIdentity) -> Self {
        let mut coordinator = Self::new();
        let leader = coordinator.join(first.clone(), &["range"]);
        let _second = coordinator.join(dynamic_member(""), &["range"]);
        coordinator.advance_time(INITIAL_DELAY);
        let member_id = expect_joined(leader).member_id;
        coordinator.sync_group(MemberIdentity { member_id, ..first }).try_recv().unwrap().unwrap();
        coordinator.sync_group(dynamic_member("c-2")).try_recv().unwrap().unwrap();
        coordinator
    }

    fn step<T>(&mut self, work: impl FnOnce(&mut Group, &mut StepContext<'_>) -> T) -> T {
        let now = self.now;
        let wall_clock_ms = (self.now - self.start).as_millis() as i64;
        work(
            &mut self.group,
            &mut StepContext {
                now,
                wall_clock_ms,
                broker_id: NodeId(1),
                coordinator_epoch: self.coordinator_epoch,
                image: &self.image,
                journal: &mut self.journal,
            },
        )
    }

    /// Moves the clock forward, and handles each timeout at the time when it is due.
    fn advance_time(&mut self, time: Duration) {
        let end = self.now + time;
        while let Some(deadline) = self.group.next_deadline().filter(|&deadline| deadline <= end) {
            self.now = deadline;
            self.step(Group::expire);
        }
        self.now = end;
    }

    /// Sends JoinGroup with a subscription to `t`.
    fn join(&mut self, identity: MemberIdentity, protocols: &[&str]) -> PendingJoin {
        let metadata = || b"\0\0\0\0\0\x01\0\x01t\xff\xff\xff\xff"[..].into();
        let join = JoinGroupParams {
            identity,
            client_id: "c".to_owned(),
            client_host: "/host".to_owned(),
            session_timeout: SESSION_TIMEOUT,
            rebalance_timeout: REBALANCE_TIMEOUT,
            protocol_type: "consumer".to_owned(),
            protocols: protocols
                .iter()
                .map(|&name| MemberProtocol { name: name.to_owned(), metadata: metadata() })
                .collect(),
            requires_known_member_id: false,
            can_skip_assignment: true,
            reason: None,
        };
        self.join_count += 1;
        let unique_suffix = self.join_count.to_string();
        let (responder, joining) = oneshot::channel();
        self.step(|group, step| group.join(join, &unique_suffix, responder, step));
        joining
    }

    /// Sends SyncGroup. If it comes from the leader, each member's assignment is its own id.
    fn sync_group(&mut self, identity: MemberIdentity) -> oneshot::Receiver<Result<SyncGroupResult, ErrorCode>> {
        let Some(GroupDescription::Classic { members, .. }) = self.group.describe(&self.image) else {
            panic!("the group is not a classic group")
        };
        let ids = members.into_iter().map(|member| member.identity.member_id);
        let assignments = ids.map(|id| (id.clone(), id.into())).collect();
        let Membership::Classic(classic) = &self.group.membership else { unreachable!() };
        let generation = classic.generation();
        self.send_sync(SyncGroupParams { identity, generation, assignments, ..SyncGroupParams::default() })
    }

    fn send_sync(&mut self, params: SyncGroupParams) -> oneshot::Receiver<Result<SyncGroupResult, ErrorCode>> {
        let (responder, result) = oneshot::channel();
        self.step(|group, step| group.sync_group(params, responder, step));
        result
    }

    fn heartbeat(&mut self, identity: MemberIdentity, generation: i32) -> Result<(), ErrorCode> {
        self.step(|group, step| group.heartbeat(&identity, generation, step))
    }

    fn commit(&mut self, identity: MemberIdentity, epoch: i32, offset: i64) -> Result<(), ErrorCode> {
        self.step(|group, step| {
            let metadata = "note".to_owned();
            let committed_ms = step.wall_clock_ms;
            let offset =
                CommittedOffset { offset, leader_epoch: 2, metadata, topic_id: TOPIC, committed_ms, expires_ms: None };
            let offsets = vec![(TopicPartition { topic: "t".to_owned(), index: 0 }, offset)];
            group.commit_offsets(
                &OffsetRequester { identity, epoch, supports_member_epochs: true },
                None,
                offsets,
                step,
            )
        })
    }

    /// Loads the group again from a compacted journal, which has only the last record of each key.
    fn fail_over(&mut self) {
        let records = &self.journal.records;
        let is_last = |&(position, (key, _)): &(usize, &CoordinatorRecord)| {
            records[position + 1..].iter().all(|(later, _)| later != key)
        };
        let compacted = Vec::from_iter(records.iter().enumerate().filter(is_last).map(|(_, record)| record.clone()));
        self.load(&compacted).unwrap();
    }

    /// Replaces the group with one that a new coordinator has loaded from `records`.
    fn load(&mut self, records: &[CoordinatorRecord]) -> Result<(), Malformed> {
        self.group = Group::new("g".into(), self.group.config.clone());
        for (key, value) in records {
            let mut key = Cursor(key);
            let kind = GroupRecordKind::from_number(key.i16()?).unwrap();
            let _group = key.string()?;
            self.group.replay(kind, key, value.as_deref(), None)?;
        }
        self.coordinator_epoch.0 += 1;
        self.step(|group, step| group.on_loaded(step));
        Ok(())
    }
}
