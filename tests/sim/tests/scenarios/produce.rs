//! Produce requests: acknowledgements, pipelining and idempotence.

use floodmark_sim::{BROKER_PORT, eventually};
use floodmark_wire::ErrorCode;
use kafka_protocol::messages::{ApiVersionsRequest, InitProducerIdRequest, ProduceRequest};
use tokio::time::timeout;

use crate::helpers::*;
use crate::on_cluster;

#[test]
fn acks_0_gets_no_response() {
    on_cluster(1, &[], async |cluster| {
        create_topic(cluster, &[&[1]]).await;
        let connection = &mut cluster.connect(1).await;
        let correlation_id = connection.send(&produce_request(0, batch(&["quiet"])), 9).await.unwrap();
        assert!(timeout(SETTLE_TIME, connection.receive::<ProduceRequest>(9, correlation_id)).await.is_err());
        assert_eq!(fetch(connection, 0).await.unwrap(), "quiet");

        connection.send(&produce_request(0, "not a batch".into()), 9).await.unwrap();
        assert!(connection.call(&ApiVersionsRequest::default(), 0).await.is_err(), "a failure closes the connection");
        assert_eq!(produce(&mut cluster.connect(1).await, 2, batch(&["x"])).await, Err(ErrorCode::InvalidRequiredAcks));
    });
}

#[test]
fn later_writes_are_appended_while_earlier_ones_wait_and_responses_keep_their_order() {
    on_cluster(3, &[], async |cluster| {
        create_topic(cluster, &[&[1, 2, 3]]).await;
        cluster.block(1, 3, BROKER_PORT);
        let mut connection = cluster.connect(1).await;
        let mut correlation_ids = Vec::new();
        for acks in [ACKS_ALL, 1, ACKS_ALL] {
            correlation_ids.push(connection.send(&produce_request(acks, batch(&["x"])), 9).await.unwrap());
        }
        let barrier = connection.send(&ApiVersionsRequest::default(), 0).await.unwrap();
        wait_for_replica_offsets(cluster, &[(3, 0), (3, 0), (0, 0)]).await;
        cluster.heal();
        for (offset, id) in (0..).zip(correlation_ids) {
            assert_eq!(produced_offset(&connection.receive::<ProduceRequest>(9, id).await.unwrap()), Ok(offset));
        }
        connection.receive::<ApiVersionsRequest>(0, barrier).await.unwrap();
    });
}

#[test]
fn a_retried_batch_is_written_once_across_a_leader_change_and_a_restart() {
    on_cluster(3, &[], async |cluster| {
        create_topic(cluster, &[&[1, 2, 3]]).await;
        let with_sequence = |sequence: i32| sequenced_batch(&["x", "y"], Some((0, 2 * sequence)));
        let send_all = async |cluster: &floodmark_sim::Cluster, leader| {
            let connection = &mut cluster.connect(leader).await;
            for sequence in 0..5 {
                assert_eq!(produce(connection, ACKS_ALL, with_sequence(sequence)).await, Ok(2 * i64::from(sequence)));
            }
        };
        send_all(cluster, 1).await;
        cluster.kill(1).await;
        wait_for_leader_and_isr(cluster, 2, 2, &[2, 3]).await;
        send_all(cluster, 2).await;
        for id in [3, 2] {
            cluster.stop(id).await;
        }
        cluster.start_each(2..=3);
        let leader = async || {
            let partition = cluster.client().fetch_topic_metadata("t").await.ok()?.partitions.remove(&0)?;
            partition.leader.filter(|_| partition.in_sync_replicas.len() == 2)
        };
        send_all(cluster, eventually("nodes 2 and 3 are back in the ISR", leader).await.0).await;
        assert_eq!(replica_offsets(cluster).await[1], (10, 10));
    });
}

#[test]
fn sequence_numbers_must_be_consecutive_and_producer_epochs_must_not_decrease() {
    on_cluster(1, &[], async |cluster| {
        create_topic(cluster, &[&[1]]).await;
        let connection = &mut cluster.connect(1).await;
        let mut send = async |epoch, sequence| {
            produce(connection, ACKS_ALL, sequenced_batch(&["x", "y"], Some((epoch, sequence)))).await
        };
        assert_eq!(send(1, i32::MAX).await, Ok(0), "an unknown producer may start anywhere");
        assert_eq!(send(1, 2).await, Err(ErrorCode::OutOfOrderSequenceNumber));
        assert_eq!(send(1, 1).await, Ok(2), "sequences wrap");
        assert_eq!(send(0, 3).await, Err(ErrorCode::InvalidProducerEpoch));
        assert_eq!(send(2, 3).await, Err(ErrorCode::OutOfOrderSequenceNumber));
        assert_eq!(send(2, 0).await, Ok(4));
    });
}

#[test]
fn a_batch_cannot_overtake_one_that_was_refused_before_the_topic_existed() {
    on_cluster(1, &[], async |cluster| {
        let connection = &mut cluster.connect(1).await;
        let with_sequence = |sequence| sequenced_batch(&["x"], Some((0, sequence)));
        assert_eq!(produce(connection, ACKS_ALL, with_sequence(0)).await, Err(ErrorCode::UnknownTopicOrPartition));
        create_topic(cluster, &[&[1]]).await;
        assert_eq!(produce(connection, ACKS_ALL, with_sequence(1)).await, Err(ErrorCode::UnknownTopicOrPartition));
        assert_eq!(
            [
                produce(connection, ACKS_ALL, with_sequence(0)).await,
                produce(connection, ACKS_ALL, with_sequence(1)).await
            ],
            [Ok(0), Ok(1)]
        );
    });
}

#[test]
fn batches_in_flight_behind_a_refused_one_share_its_error_and_later_ones_are_out_of_order() {
    on_cluster(3, &[], async |cluster| {
        create_topic(cluster, &[&[1, 2]]).await;
        let connection = &mut cluster.connect(1).await;
        let with_sequence = |sequence| sequenced_batch(&["x"], Some((0, sequence)));
        produce(connection, ACKS_ALL, with_sequence(0)).await.unwrap();
        cluster.stop(2).await;
        assert_eq!(produce(connection, ACKS_ALL, with_sequence(1)).await, Err(ErrorCode::NotEnoughReplicas));
        cluster.start(2);
        wait_for_leader_and_isr(cluster, 1, 1, &[1, 2]).await;
        for sequence in 2..=5 {
            assert_eq!(produce(connection, ACKS_ALL, with_sequence(sequence)).await, Err(ErrorCode::NotEnoughReplicas));
        }
        assert_eq!(produce(connection, ACKS_ALL, with_sequence(6)).await, Err(ErrorCode::OutOfOrderSequenceNumber));
        assert_eq!(produce(connection, ACKS_ALL, with_sequence(1)).await, Ok(1));
    });
}

#[test]
fn producer_ids_are_unique_across_brokers_and_restarts() {
    on_cluster(3, &[], async |cluster| {
        let request = InitProducerIdRequest::default().with_transactional_id(None);
        let mut ids = Vec::new();
        for id in [1, 2, 1, 3] {
            for _ in 0..2 {
                let response = cluster.connect(id).await.call(&request, 4).await.unwrap();
                assert!(response.error_code == 0 && !ids.contains(&response.producer_id), "{response:?} after {ids:?}");
                ids.push(response.producer_id);
            }
            cluster.cut_power(id).await;
            cluster.start(id);
            cluster.wait_until_all_active().await;
        }
    });
}
