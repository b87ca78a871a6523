//! A group by itself, with a clock and a journal that the test controls.

mod classic;
mod consumer;

use std::time::Duration;

use floodmark_config::{NodeConfig, Properties};
use floodmark_metadata::{Change, Partition, Record, Topic};
use floodmark_wire::{PartitionId, ProducerEpoch, ProducerId, ProducerLife, TopicId};
use tokio::sync::oneshot;

use super::*;
use crate::runtime::tests::Log;
use crate::{Claim, CommittedOffset, JoinRefusal, Joined, Protocol, Synced, TopicPartition};

const SESSION: Duration = Duration::from_secs(10);
const REBALANCE: Duration = Duration::from_secs(60);
const INITIAL_DELAY: Duration = Duration::from_secs(3);
const WEEK: Duration = Duration::from_secs(7 * 24 * 3600);
const TOPIC: TopicId = TopicId(9);

struct Coordinator {
    group: Group,
    log: Log,
    image: Image,
    start: Instant,
    now: Instant,
    joins: u32,
}

type Joining = oneshot::Receiver<Result<Joined, JoinRefusal>>;

fn dynamic(id: &str) -> Identity {
    Identity { member_id: id.to_owned(), instance_id: None }
}

fn fixed(id: &str) -> Identity {
    Identity { instance_id: Some("box".to_owned()), ..dynamic(id) }
}

fn joined(mut joining: Joining) -> Joined {
    joining.try_recv().unwrap().unwrap()
}

impl Coordinator {
    /// The cluster has the topic `t`, with four partitions.
    fn new() -> Self {
        let (config, now) = (NodeConfig::new(&Properties::default()).unwrap().groups, Instant::now());
        let mut coordinator = Self {
            group: Group::new("g".into(), config),
            log: Log::default(),
            image: Image::default(),
            start: now,
            now,
            joins: 0,
        };
        coordinator.put_topic(TOPIC, "t", 4);
        coordinator
    }

    fn put_topic(&mut self, id: TopicId, name: &str, partition_count: i32) {
        let topic =
            Record::Topic(Topic { id, name: name.into(), partition_count, overrides: Default::default() }.into());
        let partitions = (0..partition_count)
            .map(|index| Record::Partition(PartitionId::new(id, index), Partition::default().into()));
        partitions.chain([topic]).for_each(|record| self.image.apply(&Change::Put(record)));
    }

    /// Two members in generation 1: `first`, which is `c-1` or `box-1` and leads, and `c-2`.
    fn stable(first: Identity) -> Self {
        let mut coordinator = Self::new();
        let (leader, _second) =
            (coordinator.join(first.clone(), &["range"]), coordinator.join(dynamic(""), &["range"]));
        coordinator.pass(INITIAL_DELAY);
        let member_id = joined(leader).member_id;
        coordinator.sync(Identity { member_id, ..first }).try_recv().unwrap().unwrap();
        coordinator.sync(dynamic("c-2")).try_recv().unwrap().unwrap();
        coordinator
    }

    fn step<T>(&mut self, work: impl FnOnce(&mut Group, &mut Step<'_>) -> T) -> T {
        let (now, wall_clock_ms) = (self.now, (self.now - self.start).as_millis() as i64);
        work(
            &mut self.group,
            &mut Step { now, wall_clock_ms, epoch: Default::default(), image: &self.image, journal: &mut self.log },
        )
    }

    fn pass(&mut self, time: Duration) {
        let end = self.now + time;
        while let Some(deadline) = self.group.next_deadline().filter(|&deadline| deadline <= end) {
            self.now = deadline;
            self.step(Group::expire);
        }
        self.now = end;
    }

    /// It subscribes to `t`.
    fn join(&mut self, identity: Identity, protocols: &[&str]) -> Joining {
        let metadata = || b"\0\0\0\0\0\x01\0\x01t\xff\xff\xff\xff"[..].into();
        let join = Join {
            identity,
            client_id: "c".to_owned(),
            client_host: "/host".to_owned(),
            session_timeout: SESSION,
            rebalance_timeout: REBALANCE,
            protocol_type: "consumer".to_owned(),
            protocols: protocols.iter().map(|&name| Protocol { name: name.to_owned(), metadata: metadata() }).collect(),
            takes_id_first: false,
            can_skip_assignment: true,
        };
        self.joins += 1;
        let (unique, (reply, joining)) = (self.joins.to_string(), oneshot::channel());
        self.step(|group, step| group.join(join, &unique, reply, step));
        joining
    }

    /// Should it come from the leader, each member is assigned its own id.
    fn sync(&mut self, identity: Identity) -> oneshot::Receiver<Result<Synced, ErrorCode>> {
        let Some(Description::Classic { members, .. }) = self.group.describe() else { panic!("it is not classic") };
        let ids = members.into_iter().map(|member| member.identity.member_id);
        let (assignments, generation) =
            (ids.map(|id| (id.clone(), id.into())).collect(), self.group.classic.generation());
        self.send_sync(Sync { identity, generation, assignments, ..Sync::default() })
    }

    fn send_sync(&mut self, sync: Sync) -> oneshot::Receiver<Result<Synced, ErrorCode>> {
        let (reply, syncing) = oneshot::channel();
        self.step(|group, step| group.sync(sync, reply, step));
        syncing
    }

    fn heartbeat(&mut self, identity: Identity, generation: i32) -> Result<(), ErrorCode> {
        self.step(|group, step| group.heartbeat(&identity, generation, step))
    }

    fn commit(&mut self, identity: Identity, epoch: i32, offset: i64) -> Result<(), ErrorCode> {
        self.step(|group, step| {
            let (metadata, committed_ms) = ("note".to_owned(), step.wall_clock_ms);
            let offset =
                CommittedOffset { offset, leader_epoch: 2, metadata, topic_id: TOPIC, committed_ms, expires_ms: None };
            let offsets = vec![(TopicPartition { topic: "t".to_owned(), index: 0 }, offset)];
            group.commit_offsets(&Claim { identity, epoch, knows_member_epochs: true }, None, offsets, step)
        })
    }

    /// The new coordinator finds only the last record of each key.
    fn fail_over(&mut self) {
        self.group = Self::new().group;
        for (at, (key, value)) in self.log.records.iter().enumerate() {
            if self.log.records[at + 1..].iter().all(|(later, _)| later != key) {
                let mut key = Cursor(key);
                let (kind, _group) = (Kind::numbered(key.i16().unwrap()).unwrap(), key.string());
                self.group.replay(kind, key, value.as_deref(), None).unwrap();
            }
        }
        self.group.renew_sessions(self.now, &self.image);
    }
}
