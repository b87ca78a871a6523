use super::*;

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
    assert!(coordinator.group.offsets.committed().is_empty());
}

#[test]
fn only_an_empty_group_takes_commits_from_outside() {
    let mut coordinator = Coordinator::stable(dynamic(""));
    assert_eq!(coordinator.commit(dynamic(""), -1, 5), Err(ErrorCode::UnknownMemberId));
    let left = coordinator
        .step(|group, step| group.leave(&[dynamic("c-1"), dynamic("c-2"), dynamic("nobody")], step))
        .unwrap();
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

#[test]
fn offsets_expire_a_week_after_the_group_has_emptied_and_the_group_goes_with_them() {
    let mut coordinator = Coordinator::stable(dynamic(""));
    coordinator.commit(dynamic("c-2"), 1, 20).unwrap();
    coordinator.now += 2 * WEEK;
    for (wait, exists) in [(Duration::ZERO, true), (WEEK - SESSION, true), (SESSION, false)] {
        coordinator.step(Group::sweep).unwrap();
        coordinator.step(Group::expire);
        coordinator.fail_over();
        coordinator.now += wait;
        coordinator.step(Group::sweep).unwrap();
        assert_eq!((coordinator.group.exists(), coordinator.group.offsets.committed().len()), (exists, exists.into()));
    }
    coordinator.fail_over();
    assert!(coordinator.group.is_blank());
}

#[test]
fn the_sweep_of_a_deleted_topics_offset_spares_one_that_is_pending_for_its_namesake() {
    let mut coordinator = Coordinator::new();
    coordinator.commit(dynamic(""), -1, 5).unwrap();
    coordinator.image.apply(&Change::RemoveTopic(TOPIC));
    coordinator.put_topic(TopicId(10), "t", 1);
    let partition = TopicPartition { topic: "t".to_owned(), index: 0 };
    let offsets = vec![(partition.clone(), CommittedOffset { topic_id: TopicId(10), ..CommittedOffset::default() })];
    let claim = Claim { identity: dynamic(""), epoch: -1, knows_member_epochs: true };
    let within =
        Some(crate::Within { producer: ProducerLife { id: ProducerId(1), epoch: ProducerEpoch(0) }, warrant: None });
    coordinator.step(|group, step| group.commit_offsets(&claim, within, offsets, step)).unwrap();
    coordinator.step(Group::sweep).unwrap();
    assert!(coordinator.group.offsets.is_pending(&partition));
}
