//! Tests of a group under the classic protocol, and of its offsets.

use super::*;

#[test]
fn members_that_arrive_together_share_the_first_generation_and_vote_on_its_protocol() {
    let mut coordinator = GroupFixture::new();
    let mut first = coordinator.join(dynamic_member(""), &["range", "sticky"]);
    coordinator.advance_time(INITIAL_DELAY / 2);
    let second = coordinator.join(dynamic_member(""), &["other", "sticky", "range"]);
    let _third = coordinator.join(dynamic_member(""), &["sticky", "range"]);
    assert_eq!(
        coordinator.join(dynamic_member(""), &["other"]).try_recv().unwrap(),
        Err(ErrorCode::InconsistentGroupProtocol.into())
    );
    coordinator.advance_time(INITIAL_DELAY / 2);
    assert!(first.try_recv().is_err());
    coordinator.advance_time(INITIAL_DELAY / 2);
    let first = expect_joined(first);
    let second = expect_joined(second);
    assert_eq!(
        (first.generation, first.protocol.as_str(), first.members.len(), second.members.len()),
        (1, "sticky", 3, 0)
    );

    let mut follower = coordinator.sync_group(dynamic_member("c-2"));
    assert!(follower.try_recv().is_err());
    coordinator.sync_group(dynamic_member("c-1"));
    assert_eq!(follower.try_recv().unwrap().unwrap().assignment, "c-2");
}

#[test]
fn a_silent_member_expires_and_the_rest_rebalance() {
    let mut coordinator = GroupFixture::stable(dynamic_member(""));
    coordinator.advance_time(SESSION_TIMEOUT / 2);
    assert_eq!(coordinator.heartbeat(dynamic_member("c-2"), 1), Ok(()));
    coordinator.advance_time(SESSION_TIMEOUT / 2);
    assert_eq!(coordinator.heartbeat(dynamic_member("c-2"), 1), Err(ErrorCode::RebalanceInProgress));
    let alone = expect_joined(coordinator.join(dynamic_member("c-2"), &["range"]));
    assert_eq!((alone.generation, alone.leader.as_str(), alone.members.len()), (2, "c-2", 1));
    assert_eq!(coordinator.heartbeat(dynamic_member("c-1"), 2), Err(ErrorCode::UnknownMemberId));
    assert_eq!(coordinator.heartbeat(dynamic_member("c-2"), 1), Err(ErrorCode::IllegalGeneration));
}

#[test]
fn a_member_that_heartbeats_but_never_joins_is_dropped_at_the_rebalance_timeout() {
    let mut coordinator = GroupFixture::stable(dynamic_member(""));
    let leader = coordinator.join(dynamic_member("c-1"), &["range"]);
    for _ in 0..12 {
        assert_eq!(coordinator.heartbeat(dynamic_member("c-2"), 1), Err(ErrorCode::RebalanceInProgress));
        coordinator.advance_time(REBALANCE_TIMEOUT / 12);
    }
    assert_eq!(expect_joined(leader).members.len(), 1);
}

#[test]
fn a_stable_group_and_its_offsets_survive_a_new_coordinator() {
    let mut coordinator = GroupFixture::stable(dynamic_member(""));
    coordinator.commit(dynamic_member("c-2"), 1, 20).unwrap();
    let offsets = coordinator.group.offsets.clone();
    coordinator.fail_over();
    assert_eq!(coordinator.heartbeat(dynamic_member("c-1"), 1), Ok(()));
    assert_eq!(coordinator.sync_group(dynamic_member("c-2")).try_recv().unwrap().unwrap().assignment, "c-2");
    assert_eq!(coordinator.group.offsets, offsets);
}

#[test]
fn a_refused_append_changes_nothing() {
    let mut coordinator = GroupFixture::stable(dynamic_member(""));
    coordinator.journal.is_down = true;
    assert_eq!(coordinator.commit(dynamic_member("c-2"), 1, 20), Err(ErrorCode::CoordinatorNotAvailable));
    assert!(coordinator.group.offsets.committed().is_empty());
}

#[test]
fn only_an_empty_group_takes_commits_from_outside() {
    let mut coordinator = GroupFixture::stable(dynamic_member(""));
    assert_eq!(coordinator.commit(dynamic_member(""), -1, 5), Err(ErrorCode::UnknownMemberId));
    let left = coordinator
        .step(|group, step| {
            group.leave(&[dynamic_member("c-1"), dynamic_member("c-2"), dynamic_member("nobody")], None, step)
        })
        .unwrap();
    assert_eq!(left, [Ok(()), Ok(()), Err(ErrorCode::UnknownMemberId)]);
    assert_eq!(coordinator.commit(dynamic_member(""), -1, 5), Ok(()));
}

#[test]
fn a_static_member_returns_without_a_rebalance_and_fences_its_old_member_id() {
    let mut coordinator = GroupFixture::stable(static_member(""));
    let rejoined = expect_joined(coordinator.join(static_member(""), &["range"]));
    assert_eq!((rejoined.generation, rejoined.member_id.as_str(), rejoined.skip_assignment), (1, "box-3", true));
    coordinator.fail_over();
    assert_eq!(coordinator.heartbeat(static_member("box-3"), 1), Ok(()));
    assert_eq!(coordinator.heartbeat(static_member("box-1"), 1), Err(ErrorCode::FencedInstanceId));
    assert_eq!(coordinator.sync_group(static_member("box-3")).try_recv().unwrap().unwrap().assignment, "box-1");
}

#[test]
fn offsets_expire_a_week_after_the_group_has_emptied_and_the_group_goes_with_them() {
    let mut coordinator = GroupFixture::stable(dynamic_member(""));
    coordinator.commit(dynamic_member("c-2"), 1, 20).unwrap();
    coordinator.now += 2 * WEEK;
    for (wait, exists) in [(Duration::ZERO, true), (WEEK - SESSION_TIMEOUT, true), (SESSION_TIMEOUT, false)] {
        coordinator.step(Group::expire_offsets).unwrap();
        coordinator.step(Group::expire);
        coordinator.fail_over();
        coordinator.now += wait;
        coordinator.step(Group::expire_offsets).unwrap();
        assert_eq!((coordinator.group.exists(), coordinator.group.offsets.committed().len()), (exists, exists.into()));
    }
    coordinator.fail_over();
    assert!(coordinator.group.is_vacant());
}

#[test]
fn expiring_a_deleted_topics_offset_keeps_a_pending_offset_of_the_recreated_topic() {
    let mut coordinator = GroupFixture::new();
    coordinator.commit(dynamic_member(""), -1, 5).unwrap();
    coordinator.image.apply(&MetadataChange::RemoveTopic(TOPIC));
    coordinator.put_topic(TopicId(10), "t", 1);
    let partition = TopicPartition { topic: "t".to_owned(), index: 0 };
    let offsets = vec![(partition.clone(), CommittedOffset { topic_id: TopicId(10), ..CommittedOffset::default() })];
    let requester = OffsetRequester { identity: dynamic_member(""), epoch: -1, supports_member_epochs: true };
    let transaction = Some(crate::TransactionContext {
        producer: ProducerIdAndEpoch { id: ProducerId(1), epoch: ProducerEpoch(0) },
        guard: None,
    });
    coordinator.step(|group, step| group.commit_offsets(&requester, transaction, offsets, step)).unwrap();
    coordinator.step(Group::expire_offsets).unwrap();
    assert!(coordinator.group.offsets.is_pending(&partition));
}
