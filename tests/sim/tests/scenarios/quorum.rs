//! Forming the metadata quorum, and keeping it safe when voters crash, fall behind or lose their disks.

use std::path::Path;
use std::time::Duration;

use floodmark_bugs::Bug;
use floodmark_client::NewTopic;
use floodmark_sim::{Cluster, eventually, simulate};
use floodmark_wire::NodeId;
use tokio::time::sleep;

use crate::helpers::*;
use crate::{on_cluster, with_and_without_bug};

/// Long enough for an election or a rejoin to have happened, if it is going to.
const LONG_WAIT: Duration = Duration::from_secs(30);

async fn is_serving(cluster: &Cluster, id: i32) -> bool {
    cluster.client_via(&[id]).fetch_metadata(None, false).await.is_ok()
}

#[test]
fn nodes_start_in_any_order_and_form_the_quorum_only_once_all_initial_voters_are_up() {
    for order in [[4, 1, 2, 3], [3, 2, 4, 1], [1, 3, 4, 2]] {
        simulate(1, async |world| {
            let mut cluster = Cluster::new(&world, 4, &[]);
            for id in order {
                assert!(!is_serving(&cluster, order[0]).await);
                cluster.start(id);
                sleep(SETTLE_TIME).await;
            }
            cluster.wait_until_all_active().await;
        });
    }
}

#[test]
fn a_crash_at_any_point_of_the_first_start_is_harmless() {
    for crash_ms in (0..150).step_by(6) {
        simulate(crash_ms, async |world| {
            let mut cluster = Cluster::new(&world, 3, &[]);
            cluster.start_each(1..=3);
            sleep(Duration::from_millis(crash_ms)).await;
            for id in 1..=3 {
                cluster.cut_power(id).await;
            }
            cluster.start_each(1..=3);
            cluster.wait_until_all_active().await;
        });
    }
}

#[test]
fn initial_voters_may_be_given_by_address_alone() {
    let settings =
        [("controller.quorum.voters", ""), ("controller.quorum.bootstrap.servers", "n1:9093,n2:9093,n3:9093")];
    on_cluster(4, &settings, async |cluster| {
        cluster.kill(1).await;
        eventually("the other initial voters elect a controller", async || {
            cluster.client_via(&[4]).create_topic(&NewTopic { name: "t".to_owned(), ..NewTopic::default() }).await.ok()
        })
        .await;
    });
}

#[test]
fn a_broker_without_an_id_is_given_one_above_the_reserved_ids_and_keeps_it() {
    simulate(1, async |world| {
        let mut cluster = Cluster::new(&world, 4, &[("reserved.broker.max.id", "500")]);
        cluster.set_property(4, "node.id", "-1");
        cluster.start_each(1..=3);
        for _ in 0..2 {
            cluster.start(4);
            cluster.wait_until_all_active().await;
            assert_eq!(cluster.client().fetch_metadata(None, false).await.unwrap().brokers[&NodeId(501)].host, "n4");
            cluster.stop(4).await;
        }
    });
}

#[test]
fn a_voter_that_fell_behind_the_purged_log_catches_up_from_a_snapshot() {
    on_cluster(3, &[("metadata.log.max.record.bytes.between.snapshots", "2000")], async |cluster| {
        cluster.kill(3).await;
        for number in 0..100 {
            let topic = NewTopic { name: format!("topic-{number}"), ..NewTopic::default() };
            cluster.client().create_topic(&topic).await.unwrap();
        }
        let journal = cluster.disk(1).read(Path::new("/data/quorum/journal"), u64::MAX).unwrap().unwrap();
        assert!(!journal.windows(8).any(|bytes| bytes == b"topic-10"), "the journal has not been purged");
        cluster.start(3);
        cluster.wait_until_all_active().await;
        assert_eq!(cluster.client_via(&[3]).fetch_metadata(None, false).await.unwrap().topics.len(), 100);
    });
}

#[test]
fn an_isolated_voter_does_not_force_an_election_when_it_returns() {
    on_cluster(3, &[], async |cluster| {
        let term = async |via| cluster.client_via(&[via]).describe_quorum().await.unwrap().leader_epoch;
        let before = term(1).await;
        let isolated = controller_id(cluster, 1).await % 3 + 1;
        cluster.isolate(isolated);
        sleep(LONG_WAIT).await;
        cluster.heal();
        cluster.wait_until_all_active().await;
        sleep(LONG_WAIT).await;
        assert_eq!(term(isolated).await, before);
    });
}

#[test]
fn a_wiped_voter_rejoins_under_a_new_identity_and_votes_again() {
    on_cluster(3, &[], async |cluster| {
        create_topic(cluster, &[&[1, 2, 3]]).await;
        produce_each(&mut cluster.connect(1).await, ACKS_ALL, &["a"]).await;
        cluster.kill(2).await;
        cluster.wipe_disk(2);
        cluster.start(2);
        sleep(LONG_WAIT).await;
        wait_for_leader_and_isr(cluster, 1, 1, &[1, 2, 3]).await;
        cluster.kill(1).await;
        wait_for_leader_and_isr(cluster, 2, 2, &[2, 3]).await;
        assert_eq!(fetch(&mut cluster.connect(2).await, 0).await.unwrap(), "a");
    });
}

#[test]
fn a_wiped_voter_does_not_help_to_elect_a_controller_that_lacks_committed_metadata() {
    with_and_without_bug(Bug::VoterKeepsIdentity, "the metadata has forked", 3, &[], async |cluster| {
        assert_eq!(controller_id(cluster, 1).await, 1);
        cluster.isolate(3);
        create_topic(cluster, &[&[1]]).await;
        cluster.kill(2).await;
        cluster.wipe_disk(2);
        cluster.kill(1).await;
        cluster.reset_connections(3);
        cluster.heal();
        cluster.start(2);
        sleep(LONG_WAIT).await;
        cluster.start(1);
        cluster.wait_until_all_active().await;
        cluster.client_via(&[3]).fetch_topic_metadata("t").await.unwrap();
    });
}

#[test]
fn two_wiped_voters_do_not_form_a_new_cluster_beside_the_third() {
    on_cluster(3, &[], async |cluster| {
        create_topic(cluster, &[&[1, 2, 3]]).await;
        produce_each(&mut cluster.connect(1).await, ACKS_ALL, &["a"]).await;
        let last_copy = cluster.log_bytes(3, "t-0");
        for id in 1..=3 {
            cluster.kill(id).await;
        }
        for id in 1..=2 {
            cluster.wipe_disk(id);
        }
        for id in 1..=3 {
            cluster.start(id);
            sleep(LONG_WAIT).await;
            assert!(!is_serving(cluster, 1).await);
        }
        assert_eq!(cluster.log_bytes(3, "t-0"), last_copy);
    });
}

#[test]
fn a_node_with_another_clusters_disk_exits_and_deletes_nothing() {
    on_cluster(3, &[], async |cluster| {
        let mut other = Cluster::started(&cluster.world, 3, &[]).await;
        create_topic(&other, &[&[3]]).await;
        produce_each(&mut other.connect(3).await, ACKS_ALL, &["theirs"]).await;
        other.stop(3).await;
        let other_clusters_log = other.log_bytes(3, "t-0");
        cluster.stop(3).await;
        cluster.swap_disk(3, &mut other);
        cluster.start(3);
        let reason = cluster.wait_for_failure(3).await;
        assert!(reason.contains("/data belongs to cluster"), "{reason}");
        assert_eq!(cluster.log_bytes(3, "t-0"), other_clusters_log);
        assert!(is_serving(cluster, 1).await && is_serving(cluster, 2).await);
    });
}
