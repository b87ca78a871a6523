//! Elections of a replica that may lack committed records.

use floodmark_client::{Election, SettingsOf};
use floodmark_sim::{Cluster, simulate};
use floodmark_wire::{ErrorCode, NodeId};
use tokio::time::sleep;

use crate::on_cluster;
use crate::requests::*;

const FLAG: &str = "unclean.leader.election.enable";
const ALONE_IS_ENOUGH: (&str, &str) = ("min.insync.replicas", "1");

/// Only node 4 has all of "abc", and is down. Nodes 5 and 6 are back with "a" and "ab".
async fn lose_the_isr(cluster: &mut Cluster) {
    cluster.accept_losses();
    create(cluster, &[&[4, 5, 6]]).await;
    for (value, leaving) in [("a", 5), ("b", 6), ("c", 4)] {
        produce_each(&mut cluster.connect(4).await, ALL, &[value]).await;
        cluster.stop(leaving).await;
    }
    cluster.start(6);
    sleep(A_WHILE).await;
    cluster.start(5);
    sleep(A_WHILE).await;
}

async fn assert_best_live_replica_leads_and_the_old_leader_converges(cluster: &mut Cluster) {
    until_standing(cluster, 6, 6, &[5, 6]).await;
    let leader = &mut cluster.connect(6).await;
    produce_each(leader, ALL, &["x", "y"]).await;

    // A consumer that had read "c" in the first epoch is told where the logs part.
    let mut request = fetch_request(&[(0, 3)]);
    request.topics[0].partitions[0].last_fetched_epoch = 0;
    let parting = leader.call(&request, 12).await.unwrap().responses.remove(0).partitions.remove(0).diverging_epoch;
    assert_eq!((parting.epoch, parting.end_offset), (0, 2));

    cluster.start(4);
    until_standing(cluster, 6, 6, &[4, 5, 6]).await;
    assert_same_bytes(cluster, &[4, 5, 6]);
    assert_eq!((fetch(leader, 0).await.unwrap(), cluster.counts().lossy_elections), ("abxy".to_owned(), 1));
}

#[test]
fn by_default_the_partition_waits_for_its_isr_and_says_for_whom() {
    on_cluster(6, &[ALONE_IS_ENOUGH], async |cluster| {
        lose_the_isr(cluster).await;
        sleep(100 * A_WHILE).await;
        let client = cluster.client();
        let seen = client.cluster(Some(&["t"]), false).await.unwrap();
        let described = client.describe_topic(&seen, &seen.topics[0]).await.unwrap().partitions.remove(0);
        assert_eq!((described.leader, described.waiting_for), (None, vec![NodeId(4)]));
        cluster.start(4);
        until_standing(cluster, 4, 4, &[4, 5, 6]).await;
        assert_eq!(fetch(&mut cluster.connect(4).await, 0).await.unwrap(), "abc");
    });
}

#[test]
fn turning_the_flag_on_for_the_topic_or_the_cluster_elects_the_best_live_replica() {
    for owner in [SettingsOf::Topic("t"), SettingsOf::Cluster] {
        on_cluster(6, &[ALONE_IS_ENOUGH], async |cluster| {
            lose_the_isr(cluster).await;
            cluster.client().alter_settings(owner, &[(FLAG, Some("true"))]).await.unwrap();
            assert_best_live_replica_leads_and_the_old_leader_converges(cluster).await;
        });
    }
}

#[test]
fn the_flag_counts_in_the_controllers_files_and_in_those_of_all_the_replicas() {
    for (ids, elects) in [(1..=3, true), (4..=6, true), (5..=6, false)] {
        simulate(1, async |world| {
            let cluster = &mut Cluster::new(&world, 6, &[ALONE_IS_ENOUGH]);
            ids.for_each(|id| cluster.set(id, FLAG, "true"));
            (1..=6).for_each(|id| cluster.start(id));
            cluster.until_all_active().await;
            lose_the_isr(cluster).await;
            assert_eq!(partition(cluster).leader, elects.then_some(NodeId(6)));
        });
    }
}

#[test]
fn a_topic_can_opt_out_and_an_operator_can_still_force_the_election() {
    on_cluster(6, &[ALONE_IS_ENOUGH], async |cluster| {
        lose_the_isr(cluster).await;
        set(cluster, FLAG, "false").await;
        let client = cluster.client();
        client.alter_settings(SettingsOf::Cluster, &[(FLAG, Some("true"))]).await.unwrap();
        sleep(A_WHILE).await;
        assert_eq!(partition(cluster).leader, None);
        for expected in [Ok(()), Err(ErrorCode::ElectionNotNeeded)] {
            let result = client.elect_leaders(Election::Unclean, Some(&[("t", 0)])).await.unwrap().remove(0);
            assert_eq!(result.outcome.map_err(|error| error.code()), expected);
        }
        assert_best_live_replica_leads_and_the_old_leader_converges(cluster).await;
    });
}
