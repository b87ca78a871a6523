use std::collections::BTreeSet;

use floodmark_config::Assignor;

use super::*;
use crate::Partitions;
use crate::embedded::{decode_assignment, encode_assignment};

const CONSUMER_SESSION: Duration = Duration::from_secs(45);

/// A client, which gives up at once what it is told to.
struct Client {
    beat: Beat,
    owned: Partitions,
}

impl Client {
    fn new(id: &str, topics: &[&str]) -> Self {
        let topics = Some(topics.iter().map(|&name| name.to_owned()).collect());
        let beat = Beat { identity: dynamic(id), topics, rebalance_timeout: Some(REBALANCE), ..Beat::default() };
        Self { beat, owned: Partitions::new() }
    }

    fn beat(&mut self, coordinator: &mut Coordinator) -> Result<usize, ErrorCode> {
        let beat = Beat { owned: Some(self.owned.clone()), ..self.beat.clone() };
        let reply =
            coordinator.step(|group, step| group.consumer_heartbeat(beat, step)).map_err(|error| error.code())?;
        (self.beat.epoch, self.owned) = (reply.epoch, reply.assignment.unwrap_or_default());
        Ok(self.owned.len())
    }
}

/// Has all of them beat until nothing changes, and returns how many partitions each has. None is ever had twice.
fn settle(coordinator: &mut Coordinator, clients: &mut [Client]) -> Vec<usize> {
    for at in (0..clients.len()).cycle().take(4 * clients.len()) {
        clients[at].beat(coordinator).unwrap();
        let owned = Vec::from_iter(clients.iter().flat_map(|client| &client.owned));
        assert_eq!(BTreeSet::from_iter(&owned).len(), owned.len());
    }
    assert_eq!(coordinator.group.listing().state, "Stable");
    clients.iter().map(|client| client.owned.len()).collect()
}

#[test]
fn the_uniform_assignor_keeps_shares_even_and_moves_only_what_it_must() {
    let (mut coordinator, mut clients) = (Coordinator::new(), Vec::<Client>::new());
    coordinator.put_topic(TopicId(10), "u", 37);
    for count in 1..=12 {
        let before = Vec::from_iter(clients.iter().map(|client| client.owned.clone()));
        clients.push(Client::new(&count.to_string(), &["t", "u"]));
        assert!(
            settle(&mut coordinator, &mut clients)
                .iter()
                .all(|&share| (41 / count..=41_usize.div_ceil(count)).contains(&share))
        );
        assert!(clients.iter().zip(&before).all(|(client, before)| client.owned.is_subset(before)));
    }
}

#[test]
fn the_uniform_assignor_evens_out_members_that_read_different_topics() {
    let mut coordinator = Coordinator::new();
    coordinator.put_topic(TopicId(10), "u", 8);
    let mut clients = [Client::new("a", &["t", "u"]), Client::new("b", &["t"]), Client::new("c", &["u"])];
    assert_eq!(settle(&mut coordinator, &mut clients), [4, 4, 4]);
}

#[test]
fn the_range_assignor_gives_a_member_the_same_partitions_of_each_topic() {
    let mut coordinator = Coordinator::new();
    coordinator.put_topic(TopicId(10), "u", 4);
    let mut clients = ["a", "b", "c"].map(|id| Client::new(id, &["t", "u"]));
    clients[1].beat.assignor = Some(Assignor::Range);
    settle(&mut coordinator, &mut clients);
    assert_eq!(
        clients.map(|client| Vec::from_iter(client.owned.iter().map(|id| id.index))),
        [&[0, 1, 0, 1][..], &[2, 2], &[3, 3]]
    );
}

#[test]
fn a_pattern_follows_topics_as_they_come_grow_and_go() {
    let (mut coordinator, mut clients) = (Coordinator::new(), [Client::new("a", &[])]);
    clients[0].beat.pattern = Some("t|u.".to_owned());
    assert_eq!(settle(&mut coordinator, &mut clients), [4]);
    for (id, name, count, share) in [(10, "u1", 2, 6), (10, "u1", 3, 7), (11, "u12", 5, 7)] {
        coordinator.put_topic(TopicId(id), name, count);
        assert_eq!(settle(&mut coordinator, &mut clients), [share]);
    }
    coordinator.image.apply(&Change::RemoveTopic(TOPIC));
    assert_eq!(settle(&mut coordinator, &mut clients), [3]);
}

#[test]
fn a_silent_member_is_removed_and_so_is_one_that_does_not_let_go() {
    let (mut coordinator, mut clients) = (Coordinator::new(), ["a", "b"].map(|id| Client::new(id, &["t"])));
    settle(&mut coordinator, &mut clients);
    for share in [2, 4] {
        coordinator.pass(CONSUMER_SESSION / 2);
        assert_eq!(clients[0].beat(&mut coordinator), Ok(share));
    }
    let ([stubborn, _], mut new) = (&mut clients, Client::new("c", &["t"]));
    let all = stubborn.owned.clone();
    for _ in 0..3 {
        assert_eq!((new.beat(&mut coordinator), stubborn.beat(&mut coordinator)), (Ok(0), Ok(2)));
        stubborn.owned.clone_from(&all);
        coordinator.pass(REBALANCE / 3);
    }
    assert_eq!((new.beat(&mut coordinator), stubborn.beat(&mut coordinator)), (Ok(4), Err(ErrorCode::UnknownMemberId)));
}

#[test]
fn a_new_coordinator_carries_on_from_any_point_and_a_stable_group_does_not_notice() {
    let (mut coordinator, mut clients) = (Coordinator::new(), ["a", "b", "c"].map(|id| Client::new(id, &["t"])));
    for at in [0, 0, 1, 0, 2, 0, 1, 2, 0, 1, 2] {
        clients[at].beat(&mut coordinator).unwrap();
        let before = format!("{:?}", coordinator.group.describe());
        coordinator.fail_over();
        assert_eq!(format!("{:?}", coordinator.group.describe()), before);
    }
    let written = coordinator.log.records.len();
    assert_eq!(settle(&mut coordinator, &mut clients).iter().sum::<usize>(), 4);
    assert_eq!(coordinator.log.records.len(), written);
}

#[test]
fn a_member_that_misses_any_number_of_replies_is_not_fenced() {
    let (mut coordinator, mut clients) = (Coordinator::new(), [Client::new("a", &["t"])]);
    settle(&mut coordinator, &mut clients);
    for count in 5..8 {
        coordinator.put_topic(TOPIC, "t", count);
        let mut unanswered = Client { beat: clients[0].beat.clone(), owned: clients[0].owned.clone() };
        unanswered.beat(&mut coordinator).unwrap();
    }
    assert_eq!(settle(&mut coordinator, &mut clients), [7]);
}

#[test]
fn a_change_that_cannot_be_written_is_undone() {
    let (mut coordinator, mut clients) = (Coordinator::new(), ["a", "b"].map(|id| Client::new(id, &["t"])));
    settle(&mut coordinator, &mut clients[..1]);
    let before = format!("{:?}", coordinator.group.describe());
    coordinator.log.is_down = true;
    assert_eq!(clients[1].beat(&mut coordinator), Err(ErrorCode::CoordinatorNotAvailable));
    coordinator.pass(3 * CONSUMER_SESSION);
    assert_eq!(format!("{:?}", coordinator.group.describe()), before);
    coordinator.log.is_down = false;
    assert_eq!(settle(&mut coordinator, &mut clients), [2, 2]);
}

#[test]
fn a_group_goes_to_the_consumer_protocol_and_back_across_new_coordinators() {
    let (mut coordinator, mut new) = (Coordinator::new(), Client::new("z", &["t"]));
    let (_joining, old) = (coordinator.join(dynamic(""), &["range"]), dynamic("c-1"));
    coordinator.pass(INITIAL_DELAY);
    let all = encode_assignment(&(0..4).map(|index| PartitionId::new(TOPIC, index)).collect(), 0, &coordinator.image);
    coordinator.send_sync(Sync {
        identity: old.clone(),
        generation: 1,
        assignments: [("c-1".to_owned(), all)].into(),
        ..Sync::default()
    });
    assert_eq!(new.beat(&mut coordinator), Ok(0));
    coordinator.fail_over();
    assert_eq!(coordinator.heartbeat(old.clone(), 1), Err(ErrorCode::RebalanceInProgress));
    let generation = joined(coordinator.join(old.clone(), &["range"])).generation;
    let synced =
        coordinator.send_sync(Sync { identity: old.clone(), generation, ..Sync::default() }).try_recv().unwrap();
    assert_eq!(new.beat(&mut coordinator), Ok(2));
    assert_eq!((&decode_assignment(&synced.unwrap().assignment, &coordinator.image).unwrap() | &new.owned).len(), 4);

    coordinator.pass(SESSION / 2);
    new.beat.epoch = Beat::LEAVING;
    new.beat(&mut coordinator).unwrap();
    coordinator.fail_over();
    assert!(coordinator.group.listing().is_classic);
    assert_eq!(coordinator.heartbeat(old.clone(), generation), Err(ErrorCode::IllegalGeneration));
    assert_eq!(joined(coordinator.join(old, &["range"])).leader, "c-1");
}

#[test]
fn a_group_whose_assignments_cannot_be_read_stays_classic() {
    let mut coordinator = Coordinator::stable(dynamic(""));
    assert_eq!(Client::new("z", &["t"]).beat(&mut coordinator), Err(ErrorCode::GroupIdNotFound));
    assert_eq!(coordinator.heartbeat(dynamic("c-1"), 1), Ok(()));
}

#[test]
fn a_timeout_of_zero_does_not_fall_due_for_ever_while_nothing_can_be_written() {
    let (mut coordinator, mut clients) = (Coordinator::new(), ["a", "b"].map(|id| Client::new(id, &["t"])));
    clients[0].beat.rebalance_timeout = Some(Duration::ZERO);
    assert_eq!([0, 1, 0].map(|at| clients[at].beat(&mut coordinator)), [Ok(4), Ok(0), Ok(2)]);
    coordinator.log.is_down = true;
    coordinator.step(Group::expire);
    assert!(coordinator.group.next_deadline() > Some(coordinator.now));
}

#[test]
fn a_static_member_that_returns_has_only_its_new_subscription() {
    let (mut coordinator, mut old, mut new) = (Coordinator::new(), Client::new("a", &[]), Client::new("b", &["u"]));
    (old.beat.identity, old.beat.pattern, new.beat.identity) = (fixed("a"), Some("t".to_owned()), fixed("b"));
    assert_eq!(old.beat(&mut coordinator), Ok(4));
    old.beat.epoch = Beat::AWAY;
    old.beat(&mut coordinator).unwrap();
    assert_eq!(new.beat(&mut coordinator), Ok(0));
}

#[test]
fn a_pattern_that_would_be_costly_to_match_is_refused() {
    for pattern in ["()".repeat(2000), "(?:.?){1000}{1000}".to_owned()] {
        assert!(crate::consumer::compile_pattern(&pattern).is_err());
    }
}

#[test]
fn a_member_with_a_long_subscription_counts_for_more_until_it_leaves() {
    let (mut coordinator, names) =
        (Coordinator::new(), Vec::from_iter((0..500).map(|number| format!("{number:0200}"))));
    let mut client = Client::new("a", &Vec::from_iter(names.iter().map(String::as_str)));
    client.beat(&mut coordinator).unwrap();
    assert_eq!((coordinator.group.places(), coordinator.group.places_of(&dynamic("a"))), (4, 4));
    client.beat.epoch = Beat::LEAVING;
    client.beat(&mut coordinator).unwrap();
    assert_eq!(coordinator.group.places(), 0);
}
