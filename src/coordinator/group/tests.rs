use floodmark_config::{NodeConfig, Properties};
use floodmark_wire::TopicId;

use super::*;
use crate::runtime::Journal;

const SESSION: Duration = Duration::from_secs(10);
const REBALANCE: Duration = Duration::from_secs(60);
const INITIAL_DELAY: Duration = Duration::from_secs(3);

#[derive(Default)]
struct Log {
    records: Vec<(Vec<u8>, Vec<u8>)>,
    is_down: bool,
}

impl Journal for Log {
    fn append(&mut self, records: &mut dyn Iterator<Item = (Vec<u8>, Vec<u8>)>) -> Result<(), ErrorCode> {
        if self.is_down {
            return Err(ErrorCode::CoordinatorNotAvailable);
        }
        self.records.extend(records);
        Ok(())
    }
}

struct Coordinator {
    group: Group,
    log: Log,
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
    fn new() -> Self {
        let config = NodeConfig::new(&Properties::default()).unwrap().groups;
        Self { group: Group::new("g".into(), config), log: Log::default(), now: Instant::now(), joins: 0 }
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
        work(&mut self.group, &mut Step { now: self.now, wall_clock_ms: 0, journal: &mut self.log })
    }

    fn pass(&mut self, time: Duration) {
        let end = self.now + time;
        while let Some(deadline) = self.group.next_deadline().filter(|&deadline| deadline <= end) {
            self.now = deadline;
            self.step(Group::expire);
        }
        self.now = end;
    }

    fn join(&mut self, identity: Identity, protocols: &[&str]) -> Joining {
        let join = Join {
            identity,
            client_id: "c".to_owned(),
            client_host: "/host".to_owned(),
            session_timeout: SESSION,
            rebalance_timeout: REBALANCE,
            protocol_type: "consumer".to_owned(),
            protocols: protocols
                .iter()
                .map(|&name| Protocol { name: name.to_owned(), metadata: "topics".into() })
                .collect(),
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
        let assignments = self.group.members.keys().map(|id| (id.clone(), id.clone().into())).collect();
        let (sync, (reply, syncing)) =
            (Sync { identity, generation: self.group.generation, assignments, ..Sync::default() }, oneshot::channel());
        self.step(|group, step| group.sync(sync, reply, step));
        syncing
    }

    fn heartbeat(&mut self, identity: Identity, generation: i32) -> Result<(), ErrorCode> {
        self.group.heartbeat(&identity, generation, self.now)
    }

    fn commit(&mut self, identity: Identity, generation: i32, offset: i64) -> Result<(), ErrorCode> {
        let offset = CommittedOffset { offset, leader_epoch: 2, metadata: "note".to_owned(), topic_id: TopicId(9) };
        self.step(|group, step| {
            group.commit_offsets(
                &identity,
                generation,
                vec![(TopicPartition { topic: "t".to_owned(), index: 0 }, offset)],
                step,
            )
        })
    }

    fn fail_over(&mut self) {
        self.group = Self::new().group;
        self.log
            .records
            .iter()
            .for_each(|(key, value)| self.group.restore(decode(key, Some(value)).unwrap().unwrap().1));
        self.group.renew_sessions(self.now);
    }
}

#[test]
fn members_that_arrive_together_share_the_first_generation_and_vote_on_its_protocol() {
    let mut coordinator = Coordinator::new();
    let mut first = coordinator.join(dynamic(""), &["range", "sticky"]);
    coordinator.pass(INITIAL_DELAY / 2);
    let second = coordinator.join(dynamic(""), &["other", "sticky", "range"]);
    let _third = coordinator.join(dynamic(""), &["sticky", "range"]);
    assert_eq!(
        coordinator.join(dynamic(""), &["other"]).try_recv().unwrap(),
        Err(ErrorCode::InconsistentGroupProtocol.into())
    );
    coordinator.pass(INITIAL_DELAY / 2);
    assert!(first.try_recv().is_err());
    coordinator.pass(INITIAL_DELAY / 2);
    let (first, second) = (joined(first), joined(second));
    assert_eq!(
        (first.generation, first.protocol.as_str(), first.members.len(), second.members.len()),
        (1, "sticky", 3, 0)
    );

    let mut follower = coordinator.sync(dynamic("c-2"));
    assert!(follower.try_recv().is_err());
    coordinator.sync(dynamic("c-1"));
    assert_eq!(follower.try_recv().unwrap().unwrap().assignment, "c-2");
}

#[test]
fn a_silent_member_expires_and_the_rest_rebalance() {
    let mut coordinator = Coordinator::stable(dynamic(""));
    coordinator.pass(SESSION / 2);
    assert_eq!(coordinator.heartbeat(dynamic("c-2"), 1), Ok(()));
    coordinator.pass(SESSION / 2);
    assert_eq!(coordinator.heartbeat(dynamic("c-2"), 1), Err(ErrorCode::RebalanceInProgress));
    let alone = joined(coordinator.join(dynamic("c-2"), &["range"]));
    assert_eq!((alone.generation, alone.leader.as_str(), alone.members.len()), (2, "c-2", 1));
    assert_eq!(coordinator.heartbeat(dynamic("c-1"), 2), Err(ErrorCode::UnknownMemberId));
    assert_eq!(coordinator.heartbeat(dynamic("c-2"), 1), Err(ErrorCode::IllegalGeneration));
}

#[test]
fn a_member_that_beats_but_never_joins_is_dropped_at_the_rebalance_timeout() {
    let mut coordinator = Coordinator::stable(dynamic(""));
    let leader = coordinator.join(dynamic("c-1"), &["range"]);
    for _ in 0..12 {
        assert_eq!(coordinator.heartbeat(dynamic("c-2"), 1), Err(ErrorCode::RebalanceInProgress));
        coordinator.pass(REBALANCE / 12);
    }
    assert_eq!(joined(leader).members.len(), 1);
}

#[test]
fn a_stable_group_and_its_offsets_survive_a_new_coordinator() {
    let mut coordinator = Coordinator::stable(dynamic(""));
    coordinator.commit(dynamic("c-2"), 1, 20).unwrap();
    let offsets = coordinator.group.offsets.clone();
    coordinator.fail_over();
    assert_eq!(coordinator.heartbeat(dynamic("c-1"), 1), Ok(()));
    assert_eq!(coordinator.sync(dynamic("c-2")).try_recv().unwrap().unwrap().assignment, "c-2");
    assert_eq!(coordinator.group.offsets, offsets);
}

#[test]
fn a_refused_append_changes_nothing() {
    let mut coordinator = Coordinator::stable(dynamic(""));
    coordinator.log.is_down = true;
    assert_eq!(coordinator.commit(dynamic("c-2"), 1, 20), Err(ErrorCode::CoordinatorNotAvailable));
    assert!(coordinator.group.offsets.is_empty());
}

#[test]
fn only_an_empty_group_takes_commits_from_outside() {
    let mut coordinator = Coordinator::stable(dynamic(""));
    assert_eq!(coordinator.commit(dynamic(""), -1, 5), Err(ErrorCode::UnknownMemberId));
    let left = coordinator.step(|group, step| group.leave(&[dynamic("c-1"), dynamic("c-2"), dynamic("nobody")], step));
    assert_eq!(left, [Ok(()), Ok(()), Err(ErrorCode::UnknownMemberId)]);
    assert_eq!(coordinator.commit(dynamic(""), -1, 5), Ok(()));
}

#[test]
fn a_static_member_returns_without_a_rebalance_and_fences_its_old_self() {
    let mut coordinator = Coordinator::stable(fixed(""));
    let back = joined(coordinator.join(fixed(""), &["range"]));
    assert_eq!((back.generation, back.member_id.as_str(), back.skip_assignment), (1, "box-3", true));
    coordinator.fail_over();
    assert_eq!(coordinator.heartbeat(fixed("box-3"), 1), Ok(()));
    assert_eq!(coordinator.heartbeat(fixed("box-1"), 1), Err(ErrorCode::FencedInstanceId));
    assert_eq!(coordinator.sync(fixed("box-3")).try_recv().unwrap().unwrap().assignment, "box-1");
}
