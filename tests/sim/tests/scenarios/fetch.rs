//! Fetch and ListOffsets: long polls, byte limits, fetch sessions, and lookups by timestamp.

use floodmark_client::BrokerConnection;
use floodmark_wire::records::{BatchBuilder, Codec};
use floodmark_wire::{ErrorCode, text};
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::ForgottenTopic;
use tokio::time::{Duration, Instant, sleep};

use crate::helpers::*;
use crate::on_cluster;

async fn write_to_partition(connection: &mut BrokerConnection, partition: i32, value: &str) {
    let mut request = produce_request(ACKS_ALL, batch(&[value]));
    request.topic_data[0].partition_data[0].index = partition;
    produced_offset(&connection.call(&request, 9).await.unwrap()).unwrap();
}

/// The entry that [`fetched_values`] returns for a partition with these record values.
fn partition_with_values(partition: i32, values: &[&str]) -> (i32, Result<Vec<String>, ErrorCode>) {
    (partition, Ok(values.iter().map(|&value| value.to_owned()).collect()))
}

#[test]
fn a_long_poll_ends_when_min_bytes_have_come_or_its_time_is_up() {
    on_cluster(1, &[], async |cluster| {
        create_topic(cluster, &[&[1]]).await;
        let writer = &mut cluster.connect(1).await;
        let reader = &mut cluster.connect(1).await;
        let start = Instant::now();
        let request = fetch_request(&[(0, 0)]).with_max_wait_ms(10_000).with_min_bytes(100);
        let correlation_id = reader.send(&request, 12).await.unwrap();
        for value in ["a", "b"] {
            sleep(Duration::from_secs(1)).await;
            write_to_partition(writer, 0, value).await;
        }
        assert_eq!(
            fetched_values(&reader.receive::<FetchRequest>(12, correlation_id).await.unwrap()),
            [partition_with_values(0, &["a", "b"])]
        );
        assert_eq!(start.elapsed().as_secs(), 2);
        assert_eq!(
            fetched_values(&reader.call(&request.with_min_bytes(1000), 12).await.unwrap()),
            [partition_with_values(0, &["a", "b"])]
        );
        assert_eq!(start.elapsed().as_secs(), 12);
    });
}

#[test]
fn a_parked_fetch_does_not_read_its_records_again_after_every_write() {
    on_cluster(1, &[], async |cluster| {
        create_topic(cluster, &[&[1], &[1]]).await;
        let writer = &mut cluster.connect(1).await;
        let reader = &mut cluster.connect(1).await;
        let value = "v".repeat(1000);
        let min_bytes = 300 * batch(&[&value]).len();
        let request = fetch_request(&[(0, 0), (1, 0)]).with_max_wait_ms(60_000).with_min_bytes(min_bytes as i32);
        let correlation_id = reader.send(&request, 12).await.unwrap();
        let read_before = cluster.device(1).bytes_read;
        for number in 0..300 {
            write_to_partition(writer, number % 2, &value).await;
        }
        let written_at = Instant::now();
        let response = reader.receive::<FetchRequest>(12, correlation_id).await.unwrap();
        assert!(written_at.elapsed() < Duration::from_secs(1));
        assert!(fetched_values(&response).into_iter().all(|(_, values)| values.unwrap().len() == 150));
        let bytes_read = cluster.device(1).bytes_read - read_before;
        assert!(bytes_read < 4 * min_bytes, "{bytes_read} bytes were read");
    });
}

#[test]
fn byte_limits_hold_except_for_the_first_batch_and_errors_stay_with_their_partition() {
    on_cluster(1, &[], async |cluster| {
        create_topic(cluster, &[&[1], &[1]]).await;
        let connection = &mut cluster.connect(1).await;
        produce(connection, ACKS_ALL, batch(&["a", "b"])).await.unwrap();
        produce(connection, ACKS_ALL, batch(&["c", "d"])).await.unwrap();
        write_to_partition(connection, 1, "e").await;
        assert_eq!([fetch(connection, 1).await.unwrap(), fetch(connection, 3).await.unwrap()], ["abcd", "cd"]);

        let both_partitions = fetch_request(&[(0, 0), (1, 0)]);
        assert_eq!(
            fetched_values(&connection.call(&both_partitions.clone().with_max_bytes(1), 12).await.unwrap()),
            [partition_with_values(0, &["a", "b"]), partition_with_values(1, &[])]
        );
        let mut small_partitions = both_partitions;
        for partition in &mut small_partitions.topics[0].partitions {
            partition.partition_max_bytes = 100;
        }
        assert_eq!(
            fetched_values(&connection.call(&small_partitions, 12).await.unwrap()),
            [partition_with_values(0, &["a", "b"]), partition_with_values(1, &["e"])]
        );

        let with_errors =
            fetched_values(&connection.call(&fetch_request(&[(0, 100), (1, 0), (2, 0)]), 12).await.unwrap());
        assert_eq!(
            with_errors,
            [
                (0, Err(ErrorCode::OffsetOutOfRange)),
                partition_with_values(1, &["e"]),
                (2, Err(ErrorCode::UnknownTopicOrPartition))
            ]
        );
    });
}

#[test]
fn a_fetch_session_returns_only_what_changed_and_still_waits_when_idle() {
    on_cluster(1, &[], async |cluster| {
        create_topic(cluster, &[&[1], &[1], &[1]]).await;
        let writer = &mut cluster.connect(1).await;
        let reader = &mut cluster.connect(1).await;
        let opened = reader.call(&fetch_request(&[(0, 0), (1, 0), (2, 0)]).with_session_epoch(0), 12).await.unwrap();
        assert_eq!(fetched_values(&opened).len(), 3);
        let incremental = |epoch, changed_positions: &[(i32, i64)]| {
            fetch_request(changed_positions)
                .with_session_id(opened.session_id)
                .with_session_epoch(epoch)
                .with_max_wait_ms(1000)
        };

        write_to_partition(writer, 1, "a").await;
        assert_eq!(
            fetched_values(&reader.call(&incremental(1, &[]), 12).await.unwrap()),
            [partition_with_values(1, &["a"])]
        );
        let start = Instant::now();
        assert_eq!(fetched_values(&reader.call(&incremental(2, &[(1, 1)]), 12).await.unwrap()), []);
        assert_eq!(start.elapsed().as_secs(), 1);

        // When a response can hold only one batch, the session serves its partitions in rotation.
        for (partition, value) in [(0, "b"), (0, "c"), (2, "d")] {
            write_to_partition(writer, partition, value).await;
        }
        assert_eq!(
            fetched_values(&reader.call(&incremental(3, &[]).with_max_bytes(1), 12).await.unwrap()),
            [partition_with_values(0, &["b"]), partition_with_values(2, &[])]
        );
        assert_eq!(
            fetched_values(&reader.call(&incremental(4, &[(0, 1)]).with_max_bytes(1), 12).await.unwrap()),
            [partition_with_values(2, &["d"])]
        );
        let forgotten = vec![ForgottenTopic::default().with_topic(text("t")).with_partitions(vec![2])];
        assert_eq!(
            fetched_values(&reader.call(&incremental(5, &[]).with_forgotten_topics_data(forgotten), 12).await.unwrap()),
            [partition_with_values(0, &["c"])]
        );

        assert_eq!(
            reader.call(&incremental(9, &[]), 12).await.unwrap().error_code,
            ErrorCode::InvalidFetchSessionEpoch.code()
        );
        assert_eq!(
            reader.call(&incremental(6, &[]), 13).await.unwrap().error_code,
            ErrorCode::FetchSessionTopicIdError.code()
        );
        assert_eq!(reader.call(&incremental(-1, &[]), 12).await.unwrap().session_id, 0);
        assert_eq!(
            reader.call(&incremental(6, &[]), 12).await.unwrap().error_code,
            ErrorCode::FetchSessionIdNotFound.code()
        );
    });
}

#[test]
fn list_offsets_by_timestamp_finds_the_record_and_not_the_start_of_its_batch() {
    for codec in Codec::ALL {
        on_cluster(1, &[], async |cluster| {
            create_topic(cluster, &[&[1]]).await;
            let connection = &mut cluster.connect(1).await;
            let mut builder = BatchBuilder::default();
            // The timestamp -3 asks for the record with the highest timestamp, and -2 for the earliest offset.
            assert_eq!(list_offset(connection, -3).await, Ok((-1, -1)));
            for timestamp in [2, 4, 9, 8] {
                builder.push(timestamp, None, None);
            }
            produce(connection, ACKS_ALL, builder.finish(codec, None).to_bytes()).await.unwrap();
            for (timestamp, expected) in
                [(2, (0, 2)), (3, (1, 4)), (8, (2, 9)), (10, (-1, -1)), (-3, (2, 9)), (-2, (0, -1)), (LATEST, (4, -1))]
            {
                assert_eq!(list_offset(connection, timestamp).await, Ok(expected), "{timestamp}");
            }
        });
    }
}
