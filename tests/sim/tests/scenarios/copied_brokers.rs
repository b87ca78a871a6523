//! A node that is started on a copy of a running broker's data directory does not take that broker's place.

use std::time::Duration;

use floodmark_sim::{Cluster, eventually, simulate};
use floodmark_wire::NodeId;
use tokio::time::{Instant, sleep};

use crate::helpers::*;

/// Runs `scenario` with the record `a` in `t`, whose only replica is on broker 4. The fifth machine is also configured
/// with node id 4, and is not started.
fn with_spare_machine(scenario: impl AsyncFnOnce(&mut Cluster)) {
    simulate(1, async |world| {
        let mut cluster = Cluster::new(&world, 5, &[]);
        cluster.set_property(5, "node.id", "4");
        cluster.start_each(1..=4);
        eventually("the brokers are active", async || (cluster.image().active_brokers().count() == 4).then_some(()))
            .await;
        create_topic(&cluster, &[&[4]]).await;
        produce_each(&mut cluster.connect(4).await, ACKS_ALL, &["a"]).await;
        scenario(&mut cluster).await;
    });
}

#[test]
fn a_copy_that_is_started_beside_the_original_is_refused() {
    for advertised in ["PLAINTEXT://n5:9092", "PLAINTEXT://n4:9092"] {
        with_spare_machine(async |cluster| {
            cluster.put_back(5, &cluster.copy_files(4, "/data"));
            produce_each(&mut cluster.connect(4).await, ACKS_ALL, &["b"]).await;
            sleep(SETTLE_TIME).await;
            let version = cluster.image().version;
            cluster.set_property(5, "advertised.listeners", advertised);
            cluster.start(5);
            eventually("the copy stops", async || cluster.has_stopped_by_itself(5).then_some(())).await;
            let reason = cluster.wait_for_failure(5).await;
            assert!(reason.contains("a copy of its data directory"), "{reason}");
            sleep(SETTLE_TIME).await;
            assert_eq!(cluster.image().version, version);
            assert_eq!(read_all(cluster).await, "ab");
        });
    }
}

#[test]
fn a_copy_that_waits_for_the_controllers_together_with_the_original_is_refused() {
    with_spare_machine(async |cluster| {
        cluster.put_back(5, &cluster.copy_files(4, "/data"));
        produce_each(&mut cluster.connect(4).await, ACKS_ALL, &["b"]).await;
        for id in 1..=3 {
            cluster.kill(id).await;
        }
        // The original reaches the controllers later than the copy does.
        cluster.delay_traffic(4, 100);
        cluster.start_each([5, 1, 2, 3]);
        eventually("the copy stops", async || cluster.has_stopped_by_itself(5).then_some(())).await;
        assert_eq!(read_all(cluster).await, "ab");
    });
}

#[test]
fn a_copy_of_a_running_voter_disturbs_nothing() {
    with_spare_machine(async |cluster| {
        cluster.put_back(5, &cluster.copy_files(2, "/data"));
        cluster.give_controller_role(5);
        cluster.set_property(5, "node.id", "2");
        create_named_topic(cluster, 1, "later").await;
        let before = cluster.client().describe_quorum().await.unwrap();
        cluster.start(5);
        sleep(20 * SETTLE_TIME).await;
        assert!(!cluster.has_stopped_by_itself(2));
        assert_eq!(cluster.image().active_broker(NodeId(2)).unwrap().endpoints["PLAINTEXT"].host, "n2");
        let after = cluster.client().describe_quorum().await.unwrap();
        assert_eq!(after.voters[1].directory_id, before.voters[1].directory_id);
    });
}

#[test]
fn a_broker_that_was_killed_registers_again_without_a_wait_even_on_another_machine() {
    for machine in [4, 5] {
        with_spare_machine(async |cluster| {
            let old_epoch = cluster.image().broker(NodeId(4)).unwrap().id_and_epoch();
            cluster.kill(4).await;
            cluster.put_back(machine, &cluster.copy_files(4, "/data"));
            let started_at = Instant::now();
            cluster.start(machine);
            eventually("the broker has a new broker epoch", async || {
                old_epoch.find_registration(&cluster.image()).err()
            })
            .await;
            assert!(started_at.elapsed() < Duration::from_millis(150), "{:?}", started_at.elapsed());
        });
    }
}
