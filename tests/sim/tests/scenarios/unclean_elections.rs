//! Unclean elections, which choose a replica that may lack committed records.

use floodmark_client::{ConfigResource, ElectionType};
use floodmark_sim::{Cluster, simulate};
use floodmark_wire::{ErrorCode, NodeId};
use tokio::time::sleep;

use crate::helpers::*;
use crate::on_cluster;

const UNCLEAN_ELECTION_SETTING: &str = "unclean.leader.election.enable";
const MIN_ISR_1: (&str, &str) = ("min.insync.replicas", "1");

/// Leaves node 4, the only replica with all of "abc", stopped. Node 5 is running with "a", and node 6 with "ab".
async fn lose_the_isr(cluster: &mut Cluster) {
    cluster.allow_data_loss();
    create_topic(cluster, &[&[4, 5, 6]]).await;
    for (value, leaving) in [("a", 5), ("b", 6), ("c", 4)] {
        produce_each(&mut cluster.connect(4).await, ACKS_ALL, &[value]).await;
        cluster.stop(leaving).await;
    }
    cluster.start(6);
    sleep(SETTLE_TIME).await;
    cluster.start(5);
    sleep(SETTLE_TIME).await;
}

async fn assert_best_live_replica_leads_and_the_old_leader_converges(cluster: &mut Cluster) {
    wait_for_leader_and_isr(cluster, 6, 6, &[5, 6]).await;
    let leader = &mut cluster.connect(6).await;
    produce_each(leader, ACKS_ALL, &["x", "y"]).await;

    // A consumer that had read "c" in the first epoch is told where the logs diverge.
    let mut request = fetch_request(&[(0, 3)]);
    request.topics[0].partitions[0].last_fetched_epoch = 0;
    let divergence = leader.call(&request, 12).await.unwrap().responses.remove(0).partitions.remove(0).diverging_epoch;
    assert_eq!(divergence.epoch, 0);
    assert_eq!(divergence.end_offset, 2);

    cluster.start(4);
    wait_for_leader_and_isr(cluster, 6, 6, &[4, 5, 6]).await;
    assert_identical_logs(cluster, &[4, 5, 6]);
    assert_eq!(fetch(leader, 0).await.unwrap(), "abxy");
    assert_eq!(cluster.counts().lossy_elections, 1);
}

#[test]
fn by_default_the_partition_stays_offline_and_reports_the_replica_that_it_waits_for() {
    on_cluster(6, &[MIN_ISR_1], async |cluster| {
        lose_the_isr(cluster).await;
        sleep(100 * SETTLE_TIME).await;
        let client = cluster.client();
        let metadata = client.fetch_metadata(Some(&["t"]), false).await.unwrap();
        let described = client.describe_topic(&metadata, &metadata.topics[0]).await.unwrap().partitions.remove(0);
        assert_eq!(described.leader, None);
        assert_eq!(described.waiting_for, vec![NodeId(4)]);
        cluster.start(4);
        wait_for_leader_and_isr(cluster, 4, 4, &[4, 5, 6]).await;
        assert_eq!(fetch(&mut cluster.connect(4).await, 0).await.unwrap(), "abc");
    });
}

#[test]
fn enabling_unclean_elections_for_the_topic_or_the_cluster_elects_the_best_live_replica() {
    for resource in [ConfigResource::Topic("t"), ConfigResource::Cluster] {
        on_cluster(6, &[MIN_ISR_1], async |cluster| {
            lose_the_isr(cluster).await;
            cluster.client().alter_settings(resource, &[(UNCLEAN_ELECTION_SETTING, Some("true"))]).await.unwrap();
            assert_best_live_replica_leads_and_the_old_leader_converges(cluster).await;
        });
    }
}

#[test]
fn the_static_setting_applies_if_the_controllers_or_all_the_replicas_have_it() {
    for (ids, elects) in [(1..=3, true), (4..=6, true), (5..=6, false)] {
        simulate(1, async |world| {
            let cluster = &mut Cluster::new(&world, 6, &[MIN_ISR_1]);
            for id in ids {
                cluster.set_property(id, UNCLEAN_ELECTION_SETTING, "true");
            }
            cluster.start_each(1..=6);
            cluster.wait_until_all_active().await;
            lose_the_isr(cluster).await;
            assert_eq!(partition_state(cluster).leader, elects.then_some(NodeId(6)));
        });
    }
}

#[test]
fn a_topic_can_opt_out_and_an_operator_can_still_force_the_election() {
    on_cluster(6, &[MIN_ISR_1], async |cluster| {
        lose_the_isr(cluster).await;
        set_topic_setting(cluster, UNCLEAN_ELECTION_SETTING, "false").await;
        let client = cluster.client();
        client.alter_settings(ConfigResource::Cluster, &[(UNCLEAN_ELECTION_SETTING, Some("true"))]).await.unwrap();
        sleep(SETTLE_TIME).await;
        assert_eq!(partition_state(cluster).leader, None);
        for expected in [Ok(()), Err(ErrorCode::ElectionNotNeeded)] {
            let result = client.elect_leaders(ElectionType::Unclean, Some(&[("t", 0)])).await.unwrap().remove(0);
            assert_eq!(result.outcome.map_err(|error| error.code()), expected);
        }
        assert_best_live_replica_leads_and_the_old_leader_converges(cluster).await;
    });
}
