//! Name lookups between nodes that are slow, fail, or return addresses that are dead or out of date.

use std::time::Duration;

use floodmark_sim::{Cluster, eventually, simulate};

use crate::helpers::*;

/// Lookup times that exceed the timeouts between nodes.
const LOOKUP_TIMES: [Duration; 2] = [Duration::from_millis(1500), Duration::from_secs(5)];

#[test]
fn with_slow_lookups_a_cluster_forms_elects_takes_writes_and_lets_nodes_rejoin() {
    for lookup_time in LOOKUP_TIMES {
        simulate(1, async |world| {
            let mut cluster = Cluster::new(&world, 4, &[]);
            for id in cluster.ids() {
                cluster.slow_down_lookups(id, lookup_time);
                cluster.start(id);
            }
            cluster.wait_until_all_active().await;
            create_topic(&cluster, &[&[1, 2, 3, 4]]).await;
            write_to_leader(&cluster, "a").await;

            let first_controller = controller_id(&cluster, 4).await;
            for (victim, value) in [(first_controller, "b"), (4, "c")] {
                cluster.kill(victim).await;
                let has_left_isr = || !partition_state(&cluster).in_sync_replicas.iter().any(|id| id.0 == victim);
                eventually("the dead node has left the ISR", async || has_left_isr().then_some(())).await;
                write_to_leader(&cluster, value).await;
                cluster.start(victim);
                let has_full_isr = || partition_state(&cluster).in_sync_replicas.len() == 4;
                eventually("the node has rejoined the ISR", async || has_full_isr().then_some(())).await;
            }
            assert_eq!(read_all(&cluster).await, "abc");
        });
    }
}

#[test]
fn lookups_that_turn_slow_do_not_delay_a_failover() {
    simulate(1, async |world| {
        let mut cluster = Cluster::started(&world, 3, &[]).await;
        let first_controller = controller_id(&cluster, 1).await;
        let mut replicas = cluster.ids();
        replicas.sort_by_key(|&id| id != first_controller);
        create_topic(&cluster, &[&replicas]).await;
        write_to_leader(&cluster, "a").await;
        for id in cluster.ids() {
            cluster.slow_down_lookups(id, Duration::from_secs(5));
        }

        let killed_at = tokio::time::Instant::now();
        cluster.kill(first_controller).await;
        wait_for_controller_decision(&cluster, replicas[1], &replicas[1..]).await;
        write_to_leader(&cluster, "b").await;
        assert!(killed_at.elapsed() < Duration::from_secs(1), "it took {:?}", killed_at.elapsed());
    });
}

#[test]
fn addresses_that_never_answer_are_skipped_even_when_they_outlast_one_attempt() {
    simulate(1, async |world| {
        let mut cluster = Cluster::new(&world, 3, &[]);
        for id in cluster.ids() {
            cluster.set_addresses(id, &[91, 92, 93, 94, 95, 96, id]);
            cluster.start(id);
        }
        cluster.wait_until_all_active().await;
        create_topic(&cluster, &[&[1, 2, 3]]).await;
        write_to_leader(&cluster, "a").await;
    });
}

#[test]
fn a_follower_that_has_connected_to_its_leaders_old_address_finds_the_new_one() {
    simulate(1, async |world| {
        let mut cluster = Cluster::new(&world, 6, &[]);
        cluster.start_each(cluster.ids());
        cluster.wait_until_all_active().await;
        // At first the leader's name resolves to the address of another broker.
        cluster.slow_down_lookups(5, Duration::from_secs(5));
        create_topic(&cluster, &[&[4, 5]]).await;
        cluster.set_addresses(4, &[6]);
        tokio::time::sleep(5 * SETTLE_TIME).await;

        // Lookups now fail, so the follower connects to the cached, wrong address once more.
        cluster.set_addresses(4, &[]);
        cluster.reset_connections(5);
        tokio::time::sleep(5 * SETTLE_TIME).await;
        cluster.set_addresses(4, &[4]);
        tokio::time::sleep(5 * SETTLE_TIME).await;
        write_to_leader(&cluster, "a").await;
        assert_identical_logs(&cluster, &[4, 5]);
    });
}

/// Writes one record with acks=all to the current leader, with retries.
async fn write_to_leader(cluster: &Cluster, value: &str) {
    eventually("the write is acknowledged", async || {
        let leader = partition_state(cluster).leader?;
        produce(&mut cluster.connect(leader.0).await, ACKS_ALL, batch(&[value])).await.ok()
    })
    .await;
}
