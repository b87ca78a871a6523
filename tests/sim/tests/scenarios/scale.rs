//! How the cost of a failover to the controllers grows with the number of brokers.

use floodmark_client::NewTopic;
use floodmark_sim::{CONTROLLER_PORT, Cluster, Traffic, eventually, simulate};
use floodmark_wire::NodeId;
use futures_util::future::join_all;
use tokio::time::{Instant, sleep};

use crate::helpers::{SETTLE_TIME, controller_id};

/// Measures two failovers: the death of a broker, and then the death of the controller together with another broker.
/// Returns three numbers for each: the messages and the bytes to and from the controllers, and the simulated
/// milliseconds until the surviving brokers report a live leader for every partition.
fn measure_failover_costs(brokers: i32) -> Vec<[u64; 3]> {
    let scenario = async |world| {
        let mut cluster = Cluster::new(&world, 3 + brokers, &[]);
        for id in 1..=3 {
            cluster.make_dedicated_controller(id);
        }
        cluster.start_each(cluster.ids());
        eventually("every broker is active", async || {
            let image = cluster.image();
            (4..4 + brokers).all(|id| image.active_broker(NodeId(id)).is_some()).then_some(())
        })
        .await;
        let topic = NewTopic { name: "t".to_owned(), partitions: Some(3 * brokers), ..NewTopic::default() };
        cluster.client_via(&[4]).create_topic(&topic).await.unwrap();

        let mut costs = Vec::new();
        for (leader, voter) in [(4, None), (5, Some(controller_id(&cluster, 4).await))] {
            sleep(SETTLE_TIME).await;
            cluster.take_traffic(CONTROLLER_PORT);
            let killed_at = Instant::now();
            for id in voter.into_iter().chain([leader]) {
                cluster.kill(id).await;
            }
            join_all((6..4 + brokers).map(|id| wait_until_leader_is_replaced(&cluster, id, leader))).await;
            let time = killed_at.elapsed();
            let Traffic { messages, bytes } = cluster.take_traffic(CONTROLLER_PORT);
            costs.push([messages, bytes, time.as_millis() as u64]);
        }
        costs
    };
    simulate(1, scenario).0
}

async fn wait_until_leader_is_replaced(cluster: &Cluster, via: i32, dead: i32) {
    let client = cluster.client_via(&[via]);
    eventually("every partition has a live leader", async || {
        let partitions = client.fetch_topic_metadata("t").await.ok()?.partitions;
        partitions.values().all(|partition| partition.leader.is_some_and(|leader| leader.0 != dead)).then_some(())
    })
    .await;
}

#[test]
fn controller_traffic_and_time_of_a_failover_grow_linearly_with_the_broker_count() {
    let small = measure_failover_costs(20);
    let large = measure_failover_costs(200);
    println!("messages, bytes and milliseconds with 20 brokers: {small:?}; with 200: {large:?}");
    // Ten times the brokers may cost up to twenty times as much, and not just ten, because heartbeats are counted too,
    // and the number of them that fall into the measured time varies. Quadratic growth would give a hundred.
    assert!(small.concat().into_iter().zip(large.concat()).all(|(small, large)| large <= 20 * small));
}
