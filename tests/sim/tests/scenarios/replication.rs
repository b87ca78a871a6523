//! The high watermark, the ISR, and changes of leader.

use floodmark_bugs::Bug;
use floodmark_sim::{BROKER_PORT, eventually};
use floodmark_wire::{ErrorCode, text};
use kafka_protocol::messages::offset_for_leader_epoch_request::{OffsetForLeaderPartition, OffsetForLeaderTopic};
use kafka_protocol::messages::{OffsetForLeaderEpochRequest, ProduceRequest};
use tokio::time::{Duration, Instant, sleep, timeout};

use crate::helpers::*;
use crate::log_cleanup::delete_before;
use crate::{EVERY_BATCH_ROLLS, LONG_SESSIONS, on_cluster, with_and_without_bug};

#[test]
fn log_ends_10_5_and_3_give_a_high_watermark_of_3_and_a_consumer_reads_offsets_0_to_2() {
    with_and_without_bug(Bug::ReadsPastHighWatermark, "a consumer was shown", 3, &LONG_SESSIONS, async |cluster| {
        create_topic(cluster, &[&[1, 2, 3]]).await;
        let leader = &mut cluster.connect(1).await;
        produce_each(leader, ACKS_ALL, &["0", "1", "2"]).await;
        wait_for_replica_offsets(cluster, &[(3, 3); 3]).await;
        cluster.block(1, 3, BROKER_PORT);
        produce_each(leader, 1, &["3", "4"]).await;
        wait_for_replica_offsets(cluster, &[(5, 3), (5, 3), (3, 3)]).await;
        cluster.block(1, 2, BROKER_PORT);
        produce_each(leader, 1, &["5", "6", "7", "8", "9"]).await;

        assert_eq!(replica_offsets(cluster).await, [(10, 3), (5, 3), (3, 3)]);
        assert_eq!(fetch(leader, 0).await.unwrap(), "012", "a consumer was shown what is not committed");
        assert_eq!(list_offset(leader, LATEST).await, Ok((3, -1)));
        assert_eq!(fetch(leader, 7).await.unwrap(), "", "an offset below the log end is not out of range");
        cluster.heal();
        wait_for_replica_offsets(cluster, &[(10, 10); 3]).await;
        assert_eq!(fetch(leader, 0).await.unwrap(), "0123456789");
    });
}

#[test]
fn with_five_replicas_in_the_isr_and_min_isr_2_acks_all_waits_for_all_five() {
    on_cluster(5, &LONG_SESSIONS, async |cluster| {
        create_topic(cluster, &[&[1, 2, 3, 4, 5]]).await;
        cluster.block(1, 5, BROKER_PORT);
        let mut leader = cluster.connect(1).await;
        let correlation_id = leader.send(&produce_request(ACKS_ALL, batch(&["x"])), 9).await.unwrap();
        wait_for_replica_offsets(cluster, &[(1, 0), (1, 0), (1, 0), (1, 0), (0, 0)]).await;
        assert!(timeout(5 * SETTLE_TIME, leader.receive::<ProduceRequest>(9, correlation_id)).await.is_err());
        cluster.heal();
        assert_eq!(produced_offset(&leader.receive::<ProduceRequest>(9, correlation_id).await.unwrap()), Ok(0));
        wait_for_leader_and_isr(cluster, 1, 1, &[1, 2, 3, 4, 5]).await;
    });
}

#[test]
fn an_acknowledged_record_is_readable_at_once_and_stays_visible_after_a_leader_change() {
    on_cluster(3, &LONG_SESSIONS, async |cluster| {
        create_topic(cluster, &[&[1, 2, 3]]).await;
        let writer = &mut cluster.connect(1).await;
        let reader = &mut cluster.connect(1).await;
        for (offset, value) in (0..).zip(["a", "b", "c"]) {
            // Wait until the followers know the previous high watermark. An update that was still pending could
            // otherwise carry this record's high watermark to them as well.
            sleep(SETTLE_TIME).await;
            assert_eq!(produce(writer, ACKS_ALL, batch(&[value])).await, Ok(offset));
            assert_eq!(fetch(reader, offset).await.unwrap(), value);
        }
        // The followers have not heard that "c" is committed, and the new leader cannot find out yet.
        cluster.block(2, 3, BROKER_PORT);
        cluster.kill(1).await;
        wait_for_leader_and_isr(cluster, 2, 2, &[2, 3]).await;
        let reader = &mut cluster.connect(2).await;
        assert_eq!(list_offset(reader, LATEST).await, Err(ErrorCode::OffsetNotAvailable));
        assert_eq!(fetch(reader, 3).await.unwrap(), "");
        cluster.heal();
        assert_eq!(
            eventually("the new leader knows the latest offset", async || list_offset(reader, LATEST).await.ok()).await,
            (3, -1)
        );
        assert_eq!(fetch(reader, 0).await.unwrap(), "abc");
    });
}

#[test]
fn a_lagging_follower_leaves_the_isr_after_replica_lag_time_and_returns_once_caught_up() {
    on_cluster(3, &[("replica.lag.time.max.ms", "8000")], async |cluster| {
        create_topic(cluster, &[&[1, 2, 3]]).await;
        let leader = &mut cluster.connect(1).await;
        produce_each(leader, ACKS_ALL, &["a"]).await;
        cluster.block(1, 3, BROKER_PORT);
        tokio::time::sleep(Duration::from_secs(30)).await;
        let start = Instant::now();
        produce_each(leader, ACKS_ALL, &["b"]).await;
        assert!((8000..9000).contains(&start.elapsed().as_millis()), "{:?}", start.elapsed());
        wait_for_leader_and_isr(cluster, 1, 1, &[1, 2]).await;
        cluster.heal();
        wait_for_leader_and_isr(cluster, 1, 1, &[1, 2, 3]).await;
    });
}

#[test]
fn under_min_isr_acks_all_is_refused_and_acks_1_stays_hidden() {
    on_cluster(3, &[("replica.lag.time.max.ms", "1000")], async |cluster| {
        create_topic(cluster, &[&[1, 2]]).await;
        cluster.block(1, 2, BROKER_PORT);
        let leader = &mut cluster.connect(1).await;
        assert_eq!(produce(leader, ACKS_ALL, batch(&["a"])).await, Err(ErrorCode::NotEnoughReplicasAfterAppend));
        assert_eq!(produce(leader, ACKS_ALL, batch(&["-"])).await, Err(ErrorCode::NotEnoughReplicas));
        assert_eq!(produce(leader, 1, batch(&["b"])).await, Ok(1));
        assert_eq!(fetch(leader, 0).await.unwrap(), "");
        cluster.heal();
        wait_for_replica_offsets(cluster, &[(2, 2); 2]).await;
        assert_eq!(fetch(leader, 0).await.unwrap(), "ab");
    });
}

#[test]
fn a_dead_leader_is_replaced_and_returns_as_a_follower_without_its_uncommitted_tail() {
    on_cluster(3, &[], async |cluster| {
        create_topic(cluster, &[&[1, 2, 3]]).await;
        let old_leader = &mut cluster.connect(1).await;
        produce_each(old_leader, ACKS_ALL, &["a", "b"]).await;
        cluster.isolate(1);
        produce_each(old_leader, 1, &["lost", "lost", "lost"]).await;
        cluster.kill(1).await;
        cluster.reset_connections(1);
        cluster.heal();
        wait_for_leader_and_isr(cluster, 2, 2, &[2, 3]).await;
        let new_leader = &mut cluster.connect(2).await;
        produce_each(new_leader, ACKS_ALL, &["c"]).await;

        cluster.start(1);
        wait_for_leader_and_isr(cluster, 2, 2, &[1, 2, 3]).await;
        assert_eq!(cluster.log_bytes(1, "t-0"), cluster.log_bytes(2, "t-0"));
        assert_eq!(fetch(new_leader, 0).await.unwrap(), "abc");

        let mut end_of_epoch = async |epoch, current_epoch| {
            let partition =
                OffsetForLeaderPartition::default().with_leader_epoch(epoch).with_current_leader_epoch(current_epoch);
            let topics = vec![OffsetForLeaderTopic::default().with_topic(text("t")).with_partitions(vec![partition])];
            let request = OffsetForLeaderEpochRequest::default().with_topics(topics);
            let response = new_leader.call(&request, 4).await.unwrap();
            let result = &response.topics[0].partitions[0];
            (ErrorCode::try_from_code(result.error_code), result.leader_epoch, result.end_offset)
        };
        assert_eq!(
            [end_of_epoch(0, 1).await, end_of_epoch(1, 1).await, end_of_epoch(2, 1).await],
            [(None, 0, 2), (None, 1, 3), (None, -1, -1)]
        );
        assert_eq!(
            [end_of_epoch(0, 0).await.0, end_of_epoch(0, 2).await.0],
            [Some(ErrorCode::FencedLeaderEpoch), Some(ErrorCode::UnknownLeaderEpoch)]
        );
    });
}

#[test]
fn a_replaced_leader_fails_its_pending_writes_and_names_the_new_leader() {
    on_cluster(3, &[], async |cluster| {
        create_topic(cluster, &[&[1, 2, 3]]).await;
        let mut old_leader = cluster.connect(1).await;
        cluster.pause(1);
        let correlation_id = old_leader.send(&produce_request(ACKS_ALL, batch(&["x"])), 12).await.unwrap();
        wait_for_leader_and_isr(cluster, 2, 2, &[2, 3]).await;
        produce_each(&mut cluster.connect(2).await, ACKS_ALL, &["y"]).await;
        cluster.heal();
        let response = old_leader.receive::<ProduceRequest>(12, correlation_id).await.unwrap();
        assert_eq!(produced_offset(&response), Err(ErrorCode::NotLeaderOrFollower));
        let hint = &response.responses[0].partition_responses[0].current_leader;
        assert_eq!(hint.leader_id.0, 2);
        assert_eq!(hint.leader_epoch, 1);
        assert_eq!(response.node_endpoints[0].host.as_str(), "n2");

        let mut request = fetch_request(&[(0, 0)]);
        request.topics[0].topic_id = cluster.client().fetch_topic_metadata("t").await.unwrap().id.uuid();
        request.topics[0].partitions[0].current_leader_epoch = 0;
        let response = old_leader.call(&request, 16).await.unwrap();
        assert_eq!(fetched_values(&response), [(0, Err(ErrorCode::FencedLeaderEpoch))]);
        assert_eq!(response.responses[0].partitions[0].current_leader.leader_id.0, 2);
        assert_eq!(response.node_endpoints[0].port, 9092);
    });
}

#[test]
fn a_controlled_shutdown_moves_leadership_at_once() {
    // With this session timeout the nodes' timers tick once a second. A shutdown must not wait for a tick, at whichever
    // phase it begins.
    for phase in [0, 250, 500, 750].map(Duration::from_millis) {
        on_cluster(3, &[("broker.session.timeout.ms", "20000")], async |cluster| {
            create_topic(cluster, &[&[1, 2, 3]]).await;
            sleep(phase).await;
            let start = Instant::now();
            cluster.stop(1).await;
            wait_for_leader_and_isr(cluster, 2, 2, &[2, 3]).await;
            cluster.client_via(&[3]).create_partitions("t", 2).await.unwrap();
            assert!(start.elapsed() < Duration::from_millis(700), "it took {:?}", start.elapsed());
        });
    }
}

#[test]
fn a_follower_behind_its_leaders_log_start_offset_restarts_its_log_there() {
    on_cluster(3, &[EVERY_BATCH_ROLLS, ("min.insync.replicas", "1")], async |cluster| {
        create_topic(cluster, &[&[1, 2]]).await;
        cluster.stop(2).await;
        produce_each(&mut cluster.connect(1).await, ACKS_ALL, &["a", "b", "c"]).await;
        assert_eq!(delete_before(&mut cluster.connect(1).await, 1).await, Ok(1));
        eventually("the segment is gone", async || (cluster.stored_records(1, "t-0").len() == 2).then_some(())).await;
        cluster.start(2);
        wait_for_leader_and_isr(cluster, 3, 1, &[1, 2]).await;
        assert_eq!(cluster.log_bytes(2, "t-0"), cluster.log_bytes(1, "t-0"));
        cluster.stop(1).await;
        let reader = &mut cluster.connect(2).await;
        assert_eq!(fetch(reader, 0).await, Err(ErrorCode::OffsetOutOfRange));
        assert_eq!(fetch(reader, 1).await, Ok("b".to_owned()));
    });
}

#[test]
fn a_leader_streams_records_up_to_the_window_without_waiting_for_the_followers_reports() {
    let settings = [LONG_SESSIONS[0], ("replica.fetch.max.bytes", "100")];
    on_cluster(6, &settings, async |cluster| {
        create_topic(cluster, &[&[4, 5]]).await;
        let leader = &mut cluster.connect(4).await;
        produce_each(leader, ACKS_ALL, &["a"]).await;
        cluster.block_one_way(5, 4, BROKER_PORT);
        produce_each(leader, 1, &["b"; 20]).await;
        sleep(SETTLE_TIME).await;
        let batches_in_window = 800_usize.div_ceil(batch(&["b"]).len());
        assert_eq!(cluster.stored_records(5, "t-0").len(), 1 + batches_in_window);

        cluster.heal();
        produce_each(leader, ACKS_ALL, &["c"]).await;
        assert_identical_logs(cluster, &[4, 5]);
    });
}
