//! Consumer groups and their committed offsets, across failures of the group coordinator.

use floodmark_client::{GroupConsumer, StartAt};
use floodmark_sim::{BROKER_PORT, Cluster, eventually, simulate};
use floodmark_wire::{ErrorCode, text};
use kafka_protocol::messages::offset_commit_request::{OffsetCommitRequestPartition, OffsetCommitRequestTopic};
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;
use kafka_protocol::messages::{FindCoordinatorRequest, HeartbeatRequest, OffsetCommitRequest, OffsetFetchRequest};

use crate::helpers::*;
use crate::on_cluster;

/// Asks node `via` for the coordinator of the group `g` until it names a running node, and returns that node's id.
pub async fn find_coordinator(cluster: &Cluster, via: i32) -> i32 {
    let request = FindCoordinatorRequest::default().with_key(text("g"));
    eventually("there is a coordinator", async || {
        let response = cluster.connect(via).await.call(&request, 3).await.unwrap();
        (response.error_code == 0 && cluster.is_running(response.node_id.0)).then_some(response.node_id.0)
    })
    .await
}

pub fn commit_request(offset: i64) -> OffsetCommitRequest {
    let partitions = vec![OffsetCommitRequestPartition::default().with_committed_offset(offset)];
    let topics = vec![OffsetCommitRequestTopic::default().with_name(text("t")).with_partitions(partitions)];
    OffsetCommitRequest::default().with_group_id(text("g")).with_topics(topics)
}

/// Sends one OffsetCommit request for the group `g` to `node`.
pub async fn commit_offset(cluster: &Cluster, node: i32, offset: i64) -> Result<(), ErrorCode> {
    let response = cluster.connect(node).await.call(&commit_request(offset), 8).await.unwrap();
    ErrorCode::try_from_code(response.topics[0].partitions[0].error_code).map_or(Ok(()), Err)
}

/// Creates the topic `t` on three nodes, commits `offset` for the group `g`, and returns the group's coordinator.
pub async fn create_topic_and_commit(cluster: &Cluster, offset: i64) -> i32 {
    create_topic(cluster, &[&[1, 2, 3]]).await;
    let coordinator = find_coordinator(cluster, 1).await;
    eventually("the coordinator has loaded", async || commit_offset(cluster, coordinator, offset).await.ok()).await;
    coordinator
}

/// Sends one OffsetFetch request for the group `g` to `node`. The offset is -1 if none is committed.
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
        let coordinator = find_coordinator(cluster, 1).await;
        assert_eq!(
            eventually("the coordinator has loaded", async || committed_offset(cluster, coordinator).await.ok()).await,
            -1
        );
        assert_eq!(commit_offset(cluster, coordinator, 10).await, Ok(()));
        assert_eq!(commit_offset(cluster, coordinator % 3 + 1, 10).await, Err(ErrorCode::NotCoordinator));
        cluster.block(coordinator, coordinator % 3 + 1, BROKER_PORT);
        assert_eq!(commit_offset(cluster, coordinator, 20).await, Err(ErrorCode::CoordinatorNotAvailable));
        assert_eq!(committed_offset(cluster, coordinator).await, Err(ErrorCode::CoordinatorNotAvailable));
    });
}

#[test]
fn a_stale_coordinator_returns_not_coordinator_instead_of_an_old_offset_or_unknown_member_id() {
    on_cluster(3, &[], async |cluster| {
        let coordinator = create_topic_and_commit(cluster, 10).await;
        cluster.pause(coordinator);
        cluster.isolate(coordinator);
        let new_coordinator = eventually("another node is the coordinator", async || {
            Some(find_coordinator(cluster, coordinator % 3 + 1).await).filter(|&id| id != coordinator)
        })
        .await;
        eventually("the coordinator has loaded", async || commit_offset(cluster, new_coordinator, 20).await.ok()).await;
        // The old coordinator reaches the other brokers again, so it does not consider itself isolated. But it still
        // cannot reach the controller, so it does not learn that it was replaced.
        for other in 1..=3 {
            cluster.unblock(coordinator, other, BROKER_PORT);
        }
        cluster.resume(coordinator);
        let heartbeat = HeartbeatRequest::default().with_group_id(text("g")).with_member_id(text("of-the-successor"));
        let mut member = cluster.connect(coordinator).await;
        let (offset, heartbeat_response) =
            tokio::join!(biased; committed_offset(cluster, coordinator), member.call(&heartbeat, 4));
        assert_eq!(offset, Err(ErrorCode::NotCoordinator));
        assert_eq!(heartbeat_response.unwrap().error_code, ErrorCode::NotCoordinator.code());
    });
}

#[test]
fn a_new_coordinator_serves_nothing_older_than_the_last_acknowledged_commit() {
    let mut loading_count = 0;
    for seed in 0..8 {
        simulate(seed, async |world| {
            let cluster = &mut Cluster::started(&world, 3, &[]).await;
            let coordinator = create_topic_and_commit(cluster, 10).await;
            // A connection's first commit also waits for the timeline, which gives the high watermark time to spread.
            let mut connection = cluster.connect(coordinator).await;
            for offset in [15, 20] {
                let response = connection.call(&commit_request(offset), 8).await.unwrap();
                assert_eq!(response.topics[0].partitions[0].error_code, 0);
            }
            // The coordinator's followers have the last commit. With some seeds their high watermark is still below it.
            let others = [coordinator % 3 + 1, (coordinator + 1) % 3 + 1];
            cluster.block(others[0], others[1], BROKER_PORT);
            cluster.kill(coordinator).await;
            let new_coordinator = find_coordinator(cluster, others[0]).await;
            tokio::time::sleep(SETTLE_TIME).await;
            match committed_offset(cluster, new_coordinator).await {
                Err(ErrorCode::CoordinatorLoadInProgress) => loading_count += 1,
                served => assert_eq!(served, Ok(20)),
            }
            cluster.heal();
            let once_loaded = async || committed_offset(cluster, new_coordinator).await.ok();
            assert_eq!(eventually("the coordinator has loaded", once_loaded).await, 20);
        });
    }
    assert!(loading_count > 0, "no seed has left the high watermark behind");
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
        let join_and_list_partitions = async || {
            let mut member = GroupConsumer::new(cluster.client(), "g", "t", StartAt::Earliest);
            member.poll().await.unwrap();
            member.positions().unwrap().keys().copied().collect::<Vec<_>>()
        };
        let mut assignments: [_; 2] =
            tokio::join!(biased; join_and_list_partitions(), join_and_list_partitions()).into();
        assignments.sort();
        assert_eq!(assignments, [vec![0, 1], vec![2]]);
    });
}
