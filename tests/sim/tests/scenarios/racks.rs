//! Rack awareness: spreading replicas over racks, and fetching from the follower in the consumer's rack.

use std::collections::BTreeSet;

use floodmark_client::NewTopic;
use floodmark_sim::{Cluster, simulate};
use floodmark_wire::text;
use kafka_protocol::messages::FetchRequest;

use crate::helpers::*;

const RACK_AWARE_SELECTOR: (&str, &str) =
    ("replica.selector.class", "org.apache.kafka.common.replica.RackAwareReplicaSelector");

/// Runs `scenario` on a cluster with one node for each entry of `racks`.
fn on_cluster_with_racks(racks: &[&str], settings: &[(&str, &str)], scenario: impl AsyncFnOnce(&mut Cluster)) {
    simulate(1, async |world| {
        let mut cluster = Cluster::new(&world, racks.len() as i32, settings);
        for (id, rack) in (1..).zip(racks) {
            cluster.set_property(id, "broker.rack", rack);
            cluster.start(id);
        }
        cluster.wait_until_all_active().await;
        scenario(&mut cluster).await;
    });
}

#[test]
fn each_partition_spans_as_many_racks_as_it_can_and_leaders_stay_even() {
    let racks = ["a", "a", "a", "b", "b", "c"];
    on_cluster_with_racks(&racks, &[], async |cluster| {
        for factor in 2..=4 {
            let topic = NewTopic {
                name: format!("t{factor}"),
                partitions: Some(12),
                replication_factor: Some(factor),
                ..NewTopic::default()
            };
            cluster.client().create_topic(&topic).await.unwrap();
        }
        let image = cluster.image();
        for (_, partition) in image.partitions() {
            let spanned_racks = BTreeSet::from_iter(partition.replicas.iter().map(|id| racks[id.0 as usize - 1]));
            assert_eq!(spanned_racks.len(), partition.replicas.len().min(3), "{partition:?}");
        }
        for id in 1..=6 {
            let preferred_leaderships =
                image.partitions().filter(|(_, partition)| partition.replicas[0].0 == id).count();
            assert_eq!(preferred_leaderships, 6, "node {id}");
        }
    });
}

#[test]
fn a_consumer_is_sent_to_the_in_sync_follower_in_its_rack_even_within_an_idle_session() {
    for has_selector in [true, false] {
        let settings: &[_] = if has_selector { &[RACK_AWARE_SELECTOR] } else { &[] };
        on_cluster_with_racks(&["a", "b", "c"], settings, async |cluster| {
            create_topic(cluster, &[&[1, 2, 3]]).await;
            let leader = &mut cluster.connect(1).await;
            produce_each(leader, ACKS_ALL, &["a"]).await;
            // Returns the session id, and each partition's preferred read replica, which is -1 for none.
            let mut preferred_replicas = async |request: FetchRequest, rack| {
                let response = leader.call(&request.with_rack_id(text(rack)), 12).await.unwrap();
                let partitions = response.responses.iter().flat_map(|topic| &topic.partitions);
                (response.session_id, Vec::from_iter(partitions.map(|partition| partition.preferred_read_replica.0)))
            };
            let fetch_from = |offset| fetch_request(&[(0, offset)]);
            for (rack, follower_in_rack) in [("a", -1), ("b", 2), ("z", -1), ("", -1)] {
                assert_eq!(
                    preferred_replicas(fetch_from(0), rack).await.1,
                    [if has_selector { follower_in_rack } else { -1 }]
                );
            }
            let (session, _) = preferred_replicas(fetch_from(1).with_session_epoch(0), "c").await;
            let in_idle_session =
                preferred_replicas(fetch_request(&[]).with_session_id(session).with_session_epoch(1), "c").await.1;
            assert_eq!(in_idle_session, if has_selector { vec![3] } else { vec![] });
            let long_poll = fetch_request(&[(0, 0)]).with_max_wait_ms(1000);
            assert_eq!(
                fetched_values(&cluster.connect(3).await.call(&long_poll, 12).await.unwrap()),
                [(0, Ok(vec!["a".to_owned()]))]
            );
            cluster.stop(3).await;
            assert_eq!(preferred_replicas(fetch_from(0), "c").await.1, [-1]);
        });
    }
}
