//! What a failure costs the controllers as the cluster grows.

use floodmark_client::NewTopic;
use floodmark_sim::{CONTROLLER_PORT, Cluster, Traffic, eventually, simulate};
use floodmark_wire::NodeId;
use futures_util::future::join_all;
use tokio::time::{Instant, sleep};

use crate::helpers::{SETTLE_TIME, controller_id};

/// For the death of a broker and then of the controller: the messages and bytes to and from controllers, and the
/// simulated milliseconds until every broker has a live leader for every partition.
fn measure_failover_costs(brokers: i32) -> Vec<[u64; 3]> {
    let scenario = async |world| {
        let mut cluster = Cluster::new(&world, 3 + brokers, &[]);
        (1..=3).for_each(|id| cluster.set_property(id, "process.roles", "controller"));
        (1..=3).for_each(|id| cluster.set_property(id, "listeners", &format!("CONTROLLER://:{CONTROLLER_PORT}")));
        cluster.ids().into_iter().for_each(|id| cluster.start(id));
        eventually("all are active", async || {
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
            let killed = Instant::now();
            for id in voter.into_iter().chain([leader]) {
                cluster.kill(id).await;
            }
            join_all((6..4 + brokers).map(|id| wait_until_leader_is_replaced(&cluster, id, leader))).await;
            let (time, Traffic { messages, bytes }) = (killed.elapsed(), cluster.take_traffic(CONTROLLER_PORT));
            costs.push([messages, bytes, time.as_millis() as u64]);
        }
        costs
    };
    simulate(1, scenario).0
}

async fn wait_until_leader_is_replaced(cluster: &Cluster, asked: i32, dead: i32) {
    let client = cluster.client_via(&[asked]);
    eventually("every partition has a live leader", async || {
        let partitions = client.fetch_topic_metadata("t").await.ok()?.partitions;
        partitions.values().all(|each| each.leader.is_some_and(|leader| leader.0 != dead)).then_some(())
    })
    .await;
}

#[test]
fn controller_traffic_and_time_of_a_failover_grow_linearly_with_the_broker_count() {
    let (small, large) = (measure_failover_costs(20), measure_failover_costs(200));
    println!("messages, bytes and milliseconds with 20 brokers: {small:?}; with 200: {large:?}");
    // Not ten, since heartbeats are counted too, and how many fall into the time varies. A square would be a hundred.
    assert!(small.concat().into_iter().zip(large.concat()).all(|(small, large)| large <= 20 * small));
}
