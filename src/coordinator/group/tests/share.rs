//! Tests of a share group's members and of its stored delivery states.

use floodmark_wire::Offset;

use super::*;
use crate::{DeliveryState, FencingToken, JOIN_EPOCH, LEAVE_EPOCH, ShareHeartbeat, StateWrite};

const PARTITION: PartitionId = PartitionId { topic: TOPIC, index: 0 };

fn token(leader_epoch: i32, load_number: u64) -> FencingToken {
    FencingToken { leader_epoch: LeaderEpoch(leader_epoch), load_number }
}

impl GroupFixture {
    /// Returns the member's epoch, and how many partitions it is sent.
    fn share_heartbeat(&mut self, id: &str, member_epoch: i32) -> Result<(i32, Option<usize>), ErrorCode> {
        let topics = (member_epoch == JOIN_EPOCH).then(|| ["t".to_owned()].into());
        let request = ShareHeartbeat { identity: dynamic_member(id), member_epoch, topics, ..Default::default() };
        let result = self.step(|group, step| group.share_heartbeat(request, step)).map_err(|error| error.code())?;
        Ok((result.member_epoch, result.assignment.map(|partitions| partitions.len())))
    }

    /// Returns the start offset.
    fn load_state(&mut self, partition: PartitionId, token: FencingToken) -> Result<Option<i64>, ErrorCode> {
        let state = self.step(|group, step| group.share_group()?.states.load(partition, token, step.journal));
        Ok(state.map_err(|error| error.code())?.map(|state| state.start_offset.0))
    }

    fn write_state(&mut self, token: FencingToken, revision: u64, start_offset: i64) -> Result<(), ErrorCode> {
        let write = StateWrite { token, revision, state: DeliveryState::starting_at(Offset(start_offset)) };
        self.step(|group, step| group.share_group().unwrap().states.write(PARTITION, write, step.journal))
    }

    fn reset_start_offset(&mut self, offset: i64) -> Result<(), ErrorCode> {
        let start_offsets = [(self.image.topic(TOPIC).unwrap().clone(), 0, Offset(offset))];
        self.step(|group, step| group.reset_share_offsets(&start_offsets, step)).map(drop).map_err(|error| error.code())
    }
}

#[test]
fn members_keep_their_epochs_across_a_failover_and_expire() {
    let mut coordinator = GroupFixture::new();
    assert_eq!(coordinator.share_heartbeat("a", JOIN_EPOCH), Ok((2, Some(4))));
    assert_eq!(coordinator.share_heartbeat("b", JOIN_EPOCH), Ok((3, Some(2))));
    coordinator.fail_over();
    assert_eq!(coordinator.share_heartbeat("b", 3), Ok((3, None)));
    coordinator.advance_time(Duration::from_secs(30));
    assert_eq!(coordinator.share_heartbeat("a", 2), Ok((3, Some(2))));
    coordinator.advance_time(Duration::from_secs(30));
    assert_eq!(coordinator.share_heartbeat("a", 3), Ok((4, Some(4))));
    assert_eq!(coordinator.share_heartbeat("b", 3), Err(ErrorCode::UnknownMemberId));
}

#[test]
fn only_the_latest_load_may_write_and_never_backwards() {
    let mut coordinator = GroupFixture::new();
    coordinator.share_heartbeat("a", JOIN_EPOCH).unwrap();
    assert_eq!(coordinator.load_state(PARTITION, token(1, 7)), Ok(None));
    assert_eq!(coordinator.write_state(token(1, 7), 2, 20), Ok(()));
    assert_eq!(coordinator.write_state(token(1, 7), 1, 10), Ok(()));
    coordinator.fail_over();
    assert_eq!(coordinator.load_state(PARTITION, token(1, 6)), Err(ErrorCode::FencedLeaderEpoch));
    assert_eq!(coordinator.load_state(PARTITION, token(2, 0)), Ok(Some(20)));
    assert_eq!(coordinator.write_state(token(1, 7), 3, 30), Err(ErrorCode::FencedStateEpoch));

    assert_eq!(coordinator.reset_start_offset(5), Err(ErrorCode::NonEmptyGroup));
    coordinator.share_heartbeat("a", LEAVE_EPOCH).unwrap();
    assert_eq!(coordinator.reset_start_offset(5), Ok(()));
    assert_eq!(coordinator.write_state(token(2, 0), 1, 30), Err(ErrorCode::FencedStateEpoch));
    assert_eq!(coordinator.load_state(PARTITION, token(2, 1)), Ok(Some(5)));
}

#[test]
fn states_outlive_the_members_and_end_with_their_topic_or_their_group() {
    let mut coordinator = GroupFixture::new();
    coordinator.reset_start_offset(5).unwrap();
    coordinator.put_topic(TOPIC, "t", 5);
    coordinator.advance_time(2 * WEEK);
    coordinator.step(Group::expire_offsets).unwrap();
    assert!(coordinator.join(dynamic_member(""), &["range"]).try_recv().unwrap().is_err());
    coordinator.fail_over();
    let start_offsets = [0, 3, 4].map(|index| coordinator.load_state(PartitionId::new(TOPIC, index), token(0, 0)));
    assert_eq!(start_offsets, [Ok(Some(5)), Ok(None), Ok(Some(0))]);

    let with_topic = std::mem::take(&mut coordinator.image);
    coordinator.step(Group::expire_offsets).unwrap();
    coordinator.fail_over();
    assert!(coordinator.group.share_group().unwrap().states.is_empty());
    coordinator.image = with_topic;
    coordinator.reset_start_offset(5).unwrap();
    coordinator.step(Group::delete).unwrap();
    coordinator.fail_over();
    assert!(!coordinator.group.exists());
}

#[test]
fn the_records_of_a_delivery_state_never_change() {
    let mut coordinator = GroupFixture::new();
    coordinator.reset_start_offset(0).unwrap();
    coordinator.load_state(PARTITION, token(1, 7)).unwrap();
    coordinator.write_state(token(1, 7), 3, 20).unwrap();
    let topic = TOPIC.0.to_be_bytes();
    let of_topic = ([&[0x1b, 0x59, 0, 1, b'g'], &topic[..]].concat(), Some(vec![0, 0, 8]));
    let of_partition =
        ([&[0x1b, 0x5a, 0, 1, b'g'], &topic[..], &[0; 4]].concat(), Some(vec![0, 0, 1, 2, 7, 1, 3, 1, 40, 0, 0, 0, 0]));
    assert!(coordinator.journal.records.contains(&of_topic));
    assert_eq!(coordinator.journal.records.last(), Some(&of_partition));
}
