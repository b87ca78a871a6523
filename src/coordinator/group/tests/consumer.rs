//! Tests of a group under the consumer protocol, of its assignors, and of migration between the protocols.

use std::collections::BTreeSet;

use floodmark_config::Assignor;

use super::*;
use crate::embedded_protocol::{decode_assignment, encode_assignment};
use crate::{LEAVE_EPOCH, PartitionSet, STATIC_LEAVE_EPOCH};

const CONSUMER_SESSION_TIMEOUT: Duration = Duration::from_secs(45);

/// A well-behaved consumer, which revokes partitions as soon as it is told to.
struct TestConsumer {
    request: ConsumerHeartbeat,
    owned: PartitionSet,
}

impl TestConsumer {
    fn new(id: &str, topics: &[&str]) -> Self {
        let topics = Some(topics.iter().map(|&name| name.to_owned()).collect());
        let request = ConsumerHeartbeat {
            identity: dynamic_member(id),
            topics,
            rebalance_timeout: Some(REBALANCE_TIMEOUT),
            ..ConsumerHeartbeat::default()
        };
        Self { request, owned: PartitionSet::new() }
    }

    /// Sends a heartbeat, and returns how many partitions the consumer then owns.
    fn heartbeat(&mut self, coordinator: &mut GroupFixture) -> Result<usize, ErrorCode> {
        let request = ConsumerHeartbeat { owned_partitions: Some(self.owned.clone()), ..self.request.clone() };
        let result =
            coordinator.step(|group, step| group.consumer_heartbeat(request, step)).map_err(|error| error.code())?;
        self.request.member_epoch = result.member_epoch;
        self.owned = result.assignment.unwrap_or_default();
        Ok(self.owned.len())
    }
}

/// Has the clients send heartbeats until the group is stable, and returns how many partitions each owns. Along the way
/// it checks that no partition ever has two owners.
fn heartbeat_until_stable(coordinator: &mut GroupFixture, clients: &mut [TestConsumer]) -> Vec<usize> {
    for position in (0..clients.len()).cycle().take(4 * clients.len()) {
        clients[position].heartbeat(coordinator).unwrap();
        let owned = Vec::from_iter(clients.iter().flat_map(|client| &client.owned));
        assert_eq!(BTreeSet::from_iter(&owned).len(), owned.len());
    }
    assert_eq!(coordinator.group.listing().state, "Stable");
    clients.iter().map(|client| client.owned.len()).collect()
}

#[test]
fn the_uniform_assignor_keeps_shares_even_and_moves_only_what_it_must() {
    let mut coordinator = GroupFixture::new();
    let mut clients = Vec::<TestConsumer>::new();
    coordinator.put_topic(TopicId(10), "u", 37);
    for count in 1..=12 {
        let before = Vec::from_iter(clients.iter().map(|client| client.owned.clone()));
        clients.push(TestConsumer::new(&count.to_string(), &["t", "u"]));
        let shares = heartbeat_until_stable(&mut coordinator, &mut clients);
        assert!(shares.iter().all(|share| (41 / count..=41_usize.div_ceil(count)).contains(share)));
        assert!(clients.iter().zip(&before).all(|(client, before)| client.owned.is_subset(before)));
    }
}

#[test]
fn the_uniform_assignor_evens_out_members_that_read_different_topics() {
    let mut coordinator = GroupFixture::new();
    coordinator.put_topic(TopicId(10), "u", 8);
    let mut clients =
        [TestConsumer::new("a", &["t", "u"]), TestConsumer::new("b", &["t"]), TestConsumer::new("c", &["u"])];
    assert_eq!(heartbeat_until_stable(&mut coordinator, &mut clients), [4, 4, 4]);
}

#[test]
fn the_range_assignor_gives_a_member_the_same_partitions_of_each_topic() {
    let mut coordinator = GroupFixture::new();
    coordinator.put_topic(TopicId(10), "u", 4);
    let mut clients = ["a", "b", "c"].map(|id| TestConsumer::new(id, &["t", "u"]));
    clients[1].request.assignor = Some(Assignor::Range);
    heartbeat_until_stable(&mut coordinator, &mut clients);
    assert_eq!(
        clients.map(|client| Vec::from_iter(client.owned.iter().map(|id| id.index))),
        [&[0, 1, 0, 1][..], &[2, 2], &[3, 3]]
    );
}

#[test]
fn a_pattern_follows_topics_as_they_come_grow_and_go() {
    let mut coordinator = GroupFixture::new();
    let mut clients = [TestConsumer::new("a", &[])];
    clients[0].request.pattern = Some("t|u.".to_owned());
    assert_eq!(heartbeat_until_stable(&mut coordinator, &mut clients), [4]);
    for (id, name, count, share) in [(10, "u1", 2, 6), (10, "u1", 3, 7), (11, "u12", 5, 7)] {
        coordinator.put_topic(TopicId(id), name, count);
        assert_eq!(heartbeat_until_stable(&mut coordinator, &mut clients), [share]);
    }
    coordinator.image.apply(&MetadataChange::RemoveTopic(TOPIC));
    assert_eq!(heartbeat_until_stable(&mut coordinator, &mut clients), [3]);
}

#[test]
fn a_silent_member_is_removed_and_so_is_one_that_does_not_revoke_its_partitions() {
    let mut coordinator = GroupFixture::new();
    let mut clients = ["a", "b"].map(|id| TestConsumer::new(id, &["t"]));
    heartbeat_until_stable(&mut coordinator, &mut clients);
    for share in [2, 4] {
        coordinator.advance_time(CONSUMER_SESSION_TIMEOUT / 2);
        assert_eq!(clients[0].heartbeat(&mut coordinator), Ok(share));
    }
    let [stubborn, _] = &mut clients;
    let mut new = TestConsumer::new("c", &["t"]);
    let all_partitions = stubborn.owned.clone();
    for _ in 0..3 {
        assert_eq!((new.heartbeat(&mut coordinator), stubborn.heartbeat(&mut coordinator)), (Ok(0), Ok(2)));
        stubborn.owned.clone_from(&all_partitions);
        coordinator.advance_time(REBALANCE_TIMEOUT / 3);
    }
    assert_eq!(
        (new.heartbeat(&mut coordinator), stubborn.heartbeat(&mut coordinator)),
        (Ok(4), Err(ErrorCode::UnknownMemberId))
    );
}

#[test]
fn a_new_coordinator_carries_on_from_any_point_and_a_stable_group_does_not_notice() {
    let mut coordinator = GroupFixture::new();
    let mut clients = ["a", "b", "c"].map(|id| TestConsumer::new(id, &["t"]));
    for position in [0, 0, 1, 0, 2, 0, 1, 2, 0, 1, 2] {
        clients[position].heartbeat(&mut coordinator).unwrap();
        let before = format!("{:?}", coordinator.group.describe(&coordinator.image));
        coordinator.fail_over();
        assert_eq!(format!("{:?}", coordinator.group.describe(&coordinator.image)), before);
    }
    let written = coordinator.journal.records.len();
    assert_eq!(heartbeat_until_stable(&mut coordinator, &mut clients).iter().sum::<usize>(), 4);
    assert_eq!(coordinator.journal.records.len(), written);
}

#[test]
fn a_member_that_misses_any_number_of_responses_is_not_fenced() {
    let mut coordinator = GroupFixture::new();
    let mut clients = [TestConsumer::new("a", &["t"])];
    heartbeat_until_stable(&mut coordinator, &mut clients);
    for count in 5..8 {
        coordinator.put_topic(TOPIC, "t", count);
        let mut unanswered = TestConsumer { request: clients[0].request.clone(), owned: clients[0].owned.clone() };
        unanswered.heartbeat(&mut coordinator).unwrap();
    }
    assert_eq!(heartbeat_until_stable(&mut coordinator, &mut clients), [7]);
}

#[test]
fn a_change_that_cannot_be_written_is_undone() {
    let mut coordinator = GroupFixture::new();
    let mut clients = ["a", "b"].map(|id| TestConsumer::new(id, &["t"]));
    heartbeat_until_stable(&mut coordinator, &mut clients[..1]);
    let before = format!("{:?}", coordinator.group.describe(&coordinator.image));
    coordinator.journal.is_down = true;
    assert_eq!(clients[1].heartbeat(&mut coordinator), Err(ErrorCode::CoordinatorNotAvailable));
    coordinator.advance_time(3 * CONSUMER_SESSION_TIMEOUT);
    assert_eq!(format!("{:?}", coordinator.group.describe(&coordinator.image)), before);
    coordinator.journal.is_down = false;
    assert_eq!(heartbeat_until_stable(&mut coordinator, &mut clients), [2, 2]);
}

#[test]
fn a_group_goes_to_the_consumer_protocol_and_back_across_new_coordinators() {
    let mut coordinator = GroupFixture::new();
    let mut new = TestConsumer::new("z", &["t"]);
    let _joining = coordinator.join(dynamic_member(""), &["range"]);
    let old = dynamic_member("c-1");
    coordinator.advance_time(INITIAL_DELAY);
    let all_partitions =
        encode_assignment(&(0..4).map(|index| PartitionId::new(TOPIC, index)).collect(), 0, &coordinator.image);
    coordinator.send_sync(SyncGroupParams {
        identity: old.clone(),
        generation: 1,
        assignments: [("c-1".to_owned(), all_partitions)].into(),
        ..SyncGroupParams::default()
    });
    assert_eq!(new.heartbeat(&mut coordinator), Ok(0));
    coordinator.fail_over();
    assert_eq!(coordinator.heartbeat(old.clone(), 1), Err(ErrorCode::RebalanceInProgress));
    let generation = expect_joined(coordinator.join(old.clone(), &["range"])).generation;
    let sync_result = coordinator
        .send_sync(SyncGroupParams { identity: old.clone(), generation, ..SyncGroupParams::default() })
        .try_recv()
        .unwrap();
    assert_eq!(new.heartbeat(&mut coordinator), Ok(2));
    assert_eq!(
        (&decode_assignment(&sync_result.unwrap().assignment, &coordinator.image).unwrap() | &new.owned).len(),
        4
    );

    coordinator.advance_time(SESSION_TIMEOUT / 2);
    new.request.member_epoch = LEAVE_EPOCH;
    new.heartbeat(&mut coordinator).unwrap();
    coordinator.fail_over();
    assert_eq!(coordinator.group.listing().kind, GroupKind::Classic);
    assert_eq!(coordinator.heartbeat(old.clone(), generation), Err(ErrorCode::IllegalGeneration));
    assert_eq!(expect_joined(coordinator.join(old, &["range"])).leader, "c-1");
}

#[test]
fn a_group_whose_assignments_cannot_be_read_stays_classic() {
    let mut coordinator = GroupFixture::stable(dynamic_member(""));
    assert_eq!(TestConsumer::new("z", &["t"]).heartbeat(&mut coordinator), Err(ErrorCode::GroupIdNotFound));
    assert_eq!(coordinator.heartbeat(dynamic_member("c-1"), 1), Ok(()));
}

#[test]
fn a_zero_timeout_does_not_fire_in_a_loop_while_the_journal_is_down() {
    let mut coordinator = GroupFixture::new();
    let mut clients = ["a", "b"].map(|id| TestConsumer::new(id, &["t"]));
    clients[0].request.rebalance_timeout = Some(Duration::ZERO);
    assert_eq!([0, 1, 0].map(|position| clients[position].heartbeat(&mut coordinator)), [Ok(4), Ok(0), Ok(2)]);
    coordinator.journal.is_down = true;
    coordinator.step(Group::expire);
    assert!(coordinator.group.next_deadline() > Some(coordinator.now));
}

#[test]
fn a_static_member_that_returns_has_only_its_new_subscription() {
    let mut coordinator = GroupFixture::new();
    let mut old = TestConsumer::new("a", &[]);
    let mut new = TestConsumer::new("b", &["u"]);
    old.request.identity = static_member("a");
    old.request.pattern = Some("t".to_owned());
    new.request.identity = static_member("b");
    assert_eq!(old.heartbeat(&mut coordinator), Ok(4));
    old.request.member_epoch = STATIC_LEAVE_EPOCH;
    old.heartbeat(&mut coordinator).unwrap();
    assert_eq!(new.heartbeat(&mut coordinator), Ok(0));
}

#[test]
fn a_pattern_that_would_be_costly_to_match_is_refused() {
    for pattern in ["(.?)".repeat(8000), "(?:.?){1000}{1000}".to_owned()] {
        assert!(crate::consumer::compile_pattern(&pattern).is_err());
    }
}

#[test]
fn a_member_with_a_long_subscription_takes_several_slots_until_it_leaves() {
    let mut coordinator = GroupFixture::new();
    let names = Vec::from_iter((0..500).map(|number| format!("{number:0200}")));
    let mut client = TestConsumer::new("a", &Vec::from_iter(names.iter().map(String::as_str)));
    client.heartbeat(&mut coordinator).unwrap();
    assert_eq!((coordinator.group.member_slots(), coordinator.group.member_slots_of(&dynamic_member("a"))), (4, 4));
    client.request.member_epoch = LEAVE_EPOCH;
    client.heartbeat(&mut coordinator).unwrap();
    assert_eq!(coordinator.group.member_slots(), 0);
}
