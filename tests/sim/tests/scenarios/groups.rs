//! Consumer groups on the replicated offsets topic.

use floodmark_client::{GroupConsumer, StartAt};
use floodmark_sim::{BROKER_PORT, Cluster, eventually};
use floodmark_wire::{ErrorCode, text};
use kafka_protocol::messages::offset_commit_request::{OffsetCommitRequestPartition, OffsetCommitRequestTopic};
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;
use kafka_protocol::messages::{FindCoordinatorRequest, HeartbeatRequest, OffsetCommitRequest, OffsetFetchRequest};

use crate::helpers::*;
use crate::on_cluster;

/// The coordinator of the group `g`, once node `asked` names one that is running.
pub async fn find_coordinator(cluster: &Cluster, asked: i32) -> i32 {
    let request = FindCoordinatorRequest::default().with_key(text("g"));
    eventually("there is a coordinator", async || {
        let found = cluster.connect(asked).await.call(&request, 3).await.unwrap();
        (found.error_code == 0 && cluster.is_running(found.node_id.0)).then_some(found.node_id.0)
    })
    .await
}

pub fn commit_request(offset: i64) -> OffsetCommitRequest {
    let partitions = vec![OffsetCommitRequestPartition::default().with_committed_offset(offset)];
    let topics = vec![OffsetCommitRequestTopic::default().with_name(text("t")).with_partitions(partitions)];
    OffsetCommitRequest::default().with_group_id(text("g")).with_topics(topics)
}

pub async fn commit_offset(cluster: &Cluster, node: i32, offset: i64) -> Result<(), ErrorCode> {
    let response = cluster.connect(node).await.call(&commit_request(offset), 8).await.unwrap();
    ErrorCode::try_from_code(response.topics[0].partitions[0].error_code).map_or(Ok(()), Err)
}

pub async fn committed_offset(cluster: &Cluster, node: i32) -> Result<i64, ErrorCode> {
    let topics = vec![OffsetFetchRequestTopic::default().with_name(text("t")).with_partition_indexes(vec![0])];
    let request = OffsetFetchRequest::default().with_group_id(text("g")).with_topics(Some(topics));
    let response = cluster.connect(node).await.call(&request, 7).await.unwrap();
    ErrorCode::try_from_code(response.error_code)
        .map_or_else(|| Ok(response.topics[0].partitions[0].committed_offset), Err)
}

#[test]
fn an_offset_commit_is_neither_acknowledged_nor_visible_until_it_is_replicated() {
    on_cluster(3, &crate::LONG_SESSIONS, async |cluster| {
        create_topic(cluster, &[&[1, 2, 3]]).await;
        let first = find_coordinator(cluster, 1).await;
        assert_eq!(eventually("it has loaded", async || committed_offset(cluster, first).await.ok()).await, -1);
        assert_eq!(commit_offset(cluster, first, 10).await, Ok(()));
        assert_eq!(commit_offset(cluster, first % 3 + 1, 10).await, Err(ErrorCode::NotCoordinator));
        cluster.block(first, first % 3 + 1, BROKER_PORT);
        assert_eq!(commit_offset(cluster, first, 20).await, Err(ErrorCode::CoordinatorNotAvailable));
        assert_eq!(committed_offset(cluster, first).await, Err(ErrorCode::CoordinatorNotAvailable));
    });
}

#[test]
fn a_stale_coordinator_returns_not_coordinator_instead_of_an_old_offset_or_unknown_member_id() {
    on_cluster(3, &[], async |cluster| {
        create_topic(cluster, &[&[1, 2, 3]]).await;
        let first = find_coordinator(cluster, 1).await;
        eventually("it has loaded", async || commit_offset(cluster, first, 10).await.ok()).await;
        cluster.pause(first);
        cluster.isolate(first);
        let second = eventually("another coordinates", async || {
            Some(find_coordinator(cluster, first % 3 + 1).await).filter(|&id| id != first)
        })
        .await;
        eventually("it has loaded", async || commit_offset(cluster, second, 20).await.ok()).await;
        // It hears the others, so it does not know itself to be cut off, and it has no news of the controller.
        (1..=3).for_each(|other| cluster.unblock(first, other, BROKER_PORT));
        cluster.resume(first);
        let beat = HeartbeatRequest::default().with_group_id(text("g")).with_member_id(text("of-the-successor"));
        let mut member = cluster.connect(first).await;
        let (offset, beat) = tokio::join!(biased; committed_offset(cluster, first), member.call(&beat, 4));
        assert_eq!(
            (offset, beat.unwrap().error_code),
            (Err(ErrorCode::NotCoordinator), ErrorCode::NotCoordinator.code())
        );
    });
}

#[test]
fn a_new_coordinator_serves_nothing_older_than_the_last_acknowledged_commit() {
    on_cluster(3, &[], async |cluster| {
        create_topic(cluster, &[&[1, 2, 3]]).await;
        let first = find_coordinator(cluster, 1).await;
        eventually("it has loaded", async || commit_offset(cluster, first, 10).await.ok()).await;
        commit_offset(cluster, first, 20).await.unwrap();
        // Its followers have the commit, and a high watermark from before it.
        let others = [first % 3 + 1, (first + 1) % 3 + 1];
        cluster.block(others[0], others[1], BROKER_PORT);
        cluster.kill(first).await;
        let second = find_coordinator(cluster, others[0]).await;
        tokio::time::sleep(SETTLE_TIME).await;
        assert_eq!(committed_offset(cluster, second).await, Err(ErrorCode::CoordinatorLoadInProgress));
        cluster.heal();
        assert_eq!(eventually("it has loaded", async || committed_offset(cluster, second).await.ok()).await, 20);
    });
}

#[test]
fn committed_offsets_are_deleted_with_their_topic() {
    on_cluster(1, &[], async |cluster| {
        create_topic(cluster, &[&[1]]).await;
        find_coordinator(cluster, 1).await;
        commit_offset(cluster, 1, 10).await.unwrap();
        cluster.client().delete_topic("t").await.unwrap();
        assert_eq!(commit_offset(cluster, 1, 11).await, Err(ErrorCode::UnknownTopicOrPartition));
        create_topic(cluster, &[&[1]]).await;
        assert_eq!(committed_offset(cluster, 1).await, Ok(-1));
    });
}

#[test]
fn members_share_the_partitions_even_if_the_group_is_first_used_with_a_node_down() {
    on_cluster(3, &[], async |cluster| {
        create_topic(cluster, &[&[1, 2, 3], &[2, 3, 1], &[3, 1, 2]]).await;
        cluster.kill(3).await;
        let share = async || {
            let mut member = GroupConsumer::new(cluster.client(), "g", "t", StartAt::Earliest);
            member.poll().await.unwrap();
            member.positions().unwrap().keys().copied().collect::<Vec<_>>()
        };
        let mut shares: [_; 2] = tokio::join!(biased; share(), share()).into();
        shares.sort();
        assert_eq!(shares, [vec![0, 1], vec![2]]);
    });
}
