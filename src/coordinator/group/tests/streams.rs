//! Tests of a group under the streams protocol.

use std::collections::{BTreeMap, BTreeSet};

use proptest::prelude::*;

use super::*;
use crate::{
    Endpoint, InternalTopic, JOIN_EPOCH, LEAVE_EPOCH, STATIC_LEAVE_EPOCH, StreamsStatusCode, Subtopology, TaskCopy,
    TaskId, TaskRole, TaskSet, Topology, partitions_by_subtopology,
};

const ASSIGNMENT_INTERVAL: Duration = Duration::from_secs(1);
const STREAMS_SESSION_TIMEOUT: Duration = Duration::from_secs(45);

/// A well-behaved stream thread, which closes tasks as soon as it is told to. It reads `t` into a store.
pub struct TestThread {
    pub request: StreamsHeartbeat,
    owned: TaskSet,
}

impl TestThread {
    pub fn new(id: &str, process: &str) -> Self {
        let request = StreamsHeartbeat {
            identity: dynamic_member(id),
            rebalance_timeout: Some(REBALANCE_TIMEOUT),
            process_id: Some(process.into()),
            endpoint: Some(Endpoint { host: process.to_owned(), port: 80 }),
            tags: Some(BTreeMap::from([("zone".to_owned(), process.to_owned())])),
            ..StreamsHeartbeat::default()
        };
        Self { request, owned: TaskSet::new() }
    }

    /// Sends a heartbeat, and does not act on the response.
    fn send(&self, coordinator: &mut GroupFixture) -> Result<StreamsHeartbeatResult, ErrorCode> {
        let changelog = InternalTopic { name: "log".to_owned(), ..InternalTopic::default() };
        let subtopology =
            Subtopology { source_topics: vec!["t".to_owned()], changelogs: vec![changelog], ..Subtopology::default() };
        let topology = Topology { epoch: 0, subtopologies: BTreeMap::from([("0".into(), subtopology)]) };
        let request = StreamsHeartbeat {
            topology: (self.request.member_epoch == JOIN_EPOCH).then(|| topology.into()),
            owned_tasks: Some(self.owned.clone()),
            ..self.request.clone()
        };
        coordinator.step(|group, step| group.streams_heartbeat(request, step)).map_err(|error| error.code())
    }

    pub fn heartbeat(&mut self, coordinator: &mut GroupFixture) -> Result<StreamsHeartbeatResult, ErrorCode> {
        let result = self.send(coordinator)?;
        self.request.member_epoch = result.member_epoch;
        self.request.endpoint_epoch = result.endpoint_epoch;
        self.owned = result.assignment.clone().unwrap_or(self.owned.clone());
        Ok(result)
    }

    fn statuses(&mut self, coordinator: &mut GroupFixture) -> Vec<StreamsStatusCode> {
        self.heartbeat(coordinator).unwrap().statuses.iter().map(|status| status.code).collect()
    }

    fn partitions(&self, role: TaskRole) -> Vec<i32> {
        partitions_by_subtopology(&self.owned, role).into_values().flatten().collect()
    }
}

impl GroupFixture {
    /// A new group that wants one standby copy of each task, in a cluster that has the changelog too.
    pub fn for_streams() -> Self {
        let mut properties = Properties::default();
        properties.set("group.streams.num.standby.replicas", "1", "the test");
        let mut coordinator = Self::new();
        coordinator.group = Group::new("g".into(), NodeConfig::new(&properties).unwrap().groups.into());
        coordinator.put_topic(TopicId(10), "log", 4);
        coordinator
    }

    /// Has the threads send heartbeats until the group is stable.
    pub fn settle(&mut self, threads: &mut [&mut TestThread]) {
        for _ in 0..8 {
            for thread in &mut *threads {
                thread.heartbeat(self).unwrap();
            }
            self.advance_time(ASSIGNMENT_INTERVAL);
        }
        assert_eq!(self.group.listing().state, "Stable");
    }

    pub fn description(&mut self) -> String {
        format!("{:?}", self.group.describe(&self.image))
    }
}

#[test]
fn tasks_are_assigned_once_the_internal_topics_exist_and_the_initial_delay_has_passed() {
    let mut coordinator = GroupFixture::new();
    let mut thread = TestThread::new("a", "p");
    let joined = thread.heartbeat(&mut coordinator).unwrap();
    assert_eq!(Vec::from_iter(joined.missing_topics.iter().map(|it| (&*it.name, it.partitions))), [("log", 4)]);
    assert_eq!(coordinator.group.listing().state, "NotReady");
    coordinator.put_topic(TopicId(10), "log", 4);
    assert_eq!(thread.statuses(&mut coordinator), [StreamsStatusCode::AssignmentDelayed]);
    assert_eq!(coordinator.group.listing().state, "Assigning");
    coordinator.advance_time(INITIAL_DELAY);
    assert_eq!(thread.statuses(&mut coordinator), []);
    assert_eq!(thread.partitions(TaskRole::Active), [0, 1, 2, 3]);

    // The source grows, and no longer fits its changelog.
    coordinator.put_topic(TOPIC, "t", 5);
    coordinator.advance_time(ASSIGNMENT_INTERVAL);
    assert_eq!(thread.statuses(&mut coordinator), [StreamsStatusCode::IncorrectlyPartitionedTopics]);
    assert_eq!(thread.owned, TaskSet::new());
}

#[test]
fn a_task_changes_its_role_without_being_closed() {
    let mut coordinator = GroupFixture::for_streams();
    let mut first = TestThread::new("a", "p");
    let mut second = TestThread::new("b", "q");
    coordinator.settle(&mut [&mut first]);
    second.heartbeat(&mut coordinator).unwrap();
    assert_eq!([TaskRole::Active, TaskRole::Standby].map(|role| second.partitions(role)), [vec![], vec![0, 1]]);
    first.heartbeat(&mut coordinator).unwrap();
    assert_eq!([TaskRole::Active, TaskRole::Standby].map(|role| first.partitions(role)), [[0, 1], [2, 3]]);
    coordinator.settle(&mut [&mut first, &mut second]);

    second.request.member_epoch = LEAVE_EPOCH;
    second.heartbeat(&mut coordinator).unwrap();
    let promoted = first.heartbeat(&mut coordinator).unwrap();
    assert_eq!(first.partitions(TaskRole::Active), [0, 1, 2, 3]);
    assert_eq!(Vec::from_iter(promoted.endpoints.unwrap().iter().map(|it| it.active["t"].len())), [4]);
}

#[test]
fn a_member_may_commit_in_an_earlier_epoch_for_a_task_that_it_has_kept_even_after_a_failover() {
    let mut coordinator = GroupFixture::for_streams();
    let mut first = TestThread::new("a", "p");
    let mut second = TestThread::new("b", "q");
    coordinator.settle(&mut [&mut first]);
    let earlier_epoch = first.request.member_epoch;
    coordinator.settle(&mut [&mut first, &mut second]);
    coordinator.fail_over();
    assert_eq!(coordinator.commit(dynamic_member("a"), earlier_epoch, 1), Ok(()));
    assert_eq!(coordinator.commit(dynamic_member("a"), earlier_epoch - 1, 1), Err(ErrorCode::StaleMemberEpoch));
    // The second member has only the standby copy of partition 0.
    assert_eq!(coordinator.commit(dynamic_member("b"), earlier_epoch, 1), Err(ErrorCode::StaleMemberEpoch));
}

#[test]
fn a_failover_keeps_the_group_and_sends_the_endpoints_again() {
    let mut coordinator = GroupFixture::for_streams();
    let mut first = TestThread::new("a", "p");
    coordinator.settle(&mut [&mut first, &mut TestThread::new("b", "q")]);
    let before = coordinator.description();
    let record_count = coordinator.journal.records.len();
    coordinator.fail_over();
    assert_eq!(coordinator.description(), before);
    assert_eq!(first.heartbeat(&mut coordinator).unwrap().endpoints.map(|list| list.len()), Some(2));
    let task = TaskId { subtopology: "0".into(), partition: 0 };
    first.request.task_offsets = Some(BTreeMap::from([(task, 7)]).into());
    assert_eq!(first.heartbeat(&mut coordinator).unwrap().endpoints, None);
    assert_eq!(coordinator.journal.records.len(), record_count);
}

#[test]
fn a_change_that_cannot_be_written_is_undone() {
    let mut coordinator = GroupFixture::for_streams();
    coordinator.journal.is_down = true;
    assert_eq!(TestThread::new("a", "p").send(&mut coordinator), Err(ErrorCode::CoordinatorNotAvailable));
    assert!(!coordinator.group.exists());
    coordinator.journal.is_down = false;
    coordinator.settle(&mut [&mut TestThread::new("a", "p")]);
    let before = coordinator.description();
    coordinator.journal.is_down = true;
    assert_eq!(TestThread::new("b", "q").send(&mut coordinator), Err(ErrorCode::CoordinatorNotAvailable));
    assert_eq!(coordinator.description(), before);
}

#[test]
fn a_static_member_gets_its_tasks_back_without_a_rebalance() {
    let mut coordinator = GroupFixture::for_streams();
    let mut old = TestThread::new("a", "p");
    old.request.identity = static_member("a");
    coordinator.settle(&mut [&mut old]);
    let epoch = old.request.member_epoch;
    let mut new = TestThread::new("b", "p");
    new.request.identity = static_member("b");
    assert_eq!(new.heartbeat(&mut coordinator), Err(ErrorCode::UnreleasedInstanceId));
    old.request.member_epoch = STATIC_LEAVE_EPOCH;
    old.heartbeat(&mut coordinator).unwrap();
    assert_eq!(new.heartbeat(&mut coordinator).unwrap().member_epoch, epoch);
    assert_eq!(new.owned, old.owned);
}

#[test]
fn a_request_to_shut_down_lasts_until_the_group_is_empty() {
    let mut coordinator = GroupFixture::for_streams();
    let mut first = TestThread::new("a", "p");
    let mut second = TestThread::new("b", "q");
    coordinator.settle(&mut [&mut first, &mut second]);
    second.request.requests_shutdown = true;
    second.request.member_epoch = LEAVE_EPOCH;
    second.heartbeat(&mut coordinator).unwrap();
    assert_eq!(first.statuses(&mut coordinator), [StreamsStatusCode::ShutdownApplication]);
    coordinator.advance_time(STREAMS_SESSION_TIMEOUT);
    assert_eq!(coordinator.group.listing().state, "Empty");
    assert_eq!(TestThread::new("c", "p").statuses(&mut coordinator), [StreamsStatusCode::AssignmentDelayed]);
}

#[test]
fn offsets_outlive_a_change_of_kind_and_an_expired_group_leaves_only_tombstones() {
    let mut coordinator = GroupFixture::stable(dynamic_member(""));
    coordinator.put_topic(TopicId(10), "log", 4);
    coordinator.commit(dynamic_member("c-1"), 1, 5).unwrap();
    let mut thread = TestThread::new("a", "p");
    assert_eq!(thread.heartbeat(&mut coordinator), Err(ErrorCode::GroupIdNotFound));
    coordinator.advance_time(WEEK);
    coordinator.settle(&mut [&mut thread]);
    coordinator.fail_over();
    assert_eq!(coordinator.group.listing().kind, GroupKind::Streams);
    coordinator.step(Group::expire_offsets).unwrap();
    assert_eq!(coordinator.group.all_offsets().committed().len(), 1);

    coordinator.advance_time(STREAMS_SESSION_TIMEOUT);
    coordinator.step(Group::expire_offsets).unwrap();
    assert!(!coordinator.group.exists());
    assert!(BTreeMap::from_iter(coordinator.journal.records).values().all(Option::is_none));
}

#[test]
fn a_forced_rebalance_takes_every_task_away_and_gives_it_back() {
    let mut coordinator = GroupFixture::for_streams();
    let mut thread = TestThread::new("a", "p");
    coordinator.settle(&mut [&mut thread]);
    assert_eq!(coordinator.step(Group::force_rebalance), Ok(true));
    assert_eq!(thread.heartbeat(&mut coordinator).unwrap().assignment, Some(TaskSet::new()));
    thread.heartbeat(&mut coordinator).unwrap();
    assert_eq!(thread.partitions(TaskRole::Active), [0, 1, 2, 3]);
}

proptest! {
    /// Six threads in three processes join, leave and lose responses, while the coordinator fails over.
    #[test]
    fn no_task_is_ever_active_twice_or_open_twice_in_a_process(
        events in prop::collection::vec((0..6_usize, 0..12), 0..150),
    ) {
        let new_thread = |index: usize| TestThread::new(&index.to_string(), &(index / 2).to_string());
        let mut threads = Vec::from_iter((0..6).map(new_thread));
        let mut coordinator = GroupFixture::for_streams();
        for (index, event) in events {
            let thread = &mut threads[index];
            match event {
                0 if thread.request.member_epoch != JOIN_EPOCH => {
                    thread.request.member_epoch = LEAVE_EPOCH;
                    thread.send(&mut coordinator).unwrap();
                    *thread = new_thread(index);
                }
                1 => coordinator.fail_over(),
                2 | 3 => drop(thread.send(&mut coordinator)),
                _ => match thread.heartbeat(&mut coordinator) {
                    Err(ErrorCode::FencedMemberEpoch) => *thread = new_thread(index),
                    other => prop_assert!(other.is_ok()),
                },
            }
            // The whole run takes less than a session timeout.
            coordinator.advance_time(Duration::from_millis(200));
            let mut active = BTreeSet::new();
            let mut open = BTreeSet::new();
            for thread in &threads {
                for TaskCopy { role, task } in &thread.owned {
                    prop_assert!(*role != TaskRole::Active || active.insert(task));
                    prop_assert!(open.insert((&thread.request.process_id, task)));
                }
            }
        }
        for (index, thread) in threads.iter_mut().enumerate() {
            if thread.heartbeat(&mut coordinator) == Err(ErrorCode::FencedMemberEpoch) {
                *thread = new_thread(index);
            }
        }
        coordinator.settle(&mut Vec::from_iter(&mut threads));
        for role in [TaskRole::Active, TaskRole::Standby] {
            prop_assert_eq!(threads.iter().flat_map(|thread| thread.partitions(role)).count(), 4);
        }
    }
}

#[test]
fn an_older_topology_does_not_admit_a_member_to_topics_that_it_leaves_out() {
    let mut coordinator = GroupFixture::for_streams();
    TestThread::new("a", "p").heartbeat(&mut coordinator).unwrap();
    let request = StreamsHeartbeat {
        topology: Some(Topology { epoch: -1, subtopologies: BTreeMap::new() }.into()),
        owned_tasks: Some(TaskSet::new()),
        ..TestThread::new("b", "q").request
    };
    let joined = coordinator.step(|group, step| group.streams_heartbeat(request, step));
    assert_eq!(joined.map(drop).map_err(|error| error.code()), Err(ErrorCode::InvalidRequest));
}
