//! Transactions, under both versions of the protocol where they differ.
//!
//! In a cluster of six nodes, node 4 is the transaction coordinator with nodes 1 and 2 as its followers, and nodes 5
//! and 6 lead the two partitions of `t`.

use std::time::Duration;

use floodmark_bugs::Bug;
use floodmark_client::{Client, Consumer, NewTopic, StartAt};
use floodmark_host::OpenMode;
use floodmark_metadata::TRANSACTIONS_TOPIC;
use floodmark_sim::{BROKER_PORT, CONTROLLER_PORT, Cluster, TransactionProtocol, TransactionalProducer, eventually};
use floodmark_wire::records::TransactionResult::{Abort, Commit};
use floodmark_wire::{ErrorCode, NodeId};
use kafka_protocol::messages::EndTxnRequest;
use tokio::time::{Instant, sleep};

use crate::helpers::*;
use crate::{EVERY_BATCH_ROLLS, LONG_SESSIONS, on_cluster, with_and_without_bug};

async fn start_producer(cluster: &Cluster, id: &str, protocol: TransactionProtocol) -> TransactionalProducer {
    let mut producer = TransactionalProducer::new(cluster, id, "t", protocol);
    producer.init().await;
    producer
}

/// Creates the topics in the six-node layout that is described above, and starts the producer `p`.
async fn start_with_separate_leaders(cluster: &Cluster, protocol: TransactionProtocol) -> TransactionalProducer {
    let assignment = vec![[4, 1, 2].map(NodeId).into()];
    let topic = NewTopic { name: TRANSACTIONS_TOPIC.to_owned(), assignment, ..NewTopic::default() };
    cluster.client().create_topic(&topic).await.unwrap();
    create_topic(cluster, &[&[5, 3], &[6, 3]]).await;
    start_producer(cluster, "p", protocol).await
}

/// The partition's last stable offset for a `read_committed` client, and otherwise its high watermark.
async fn end_offset(client: &Client, index: i32) -> i64 {
    client.resolve_offsets("t", &[index], StartAt::Latest).await.unwrap()[&index]
}

async fn read_partition(client: Client, index: i32) -> String {
    let end = end_offset(&client, index).await;
    let mut values = String::new();
    let mut consumer = Consumer::new(client, "t", Some(&[index]), StartAt::Earliest).await.unwrap();
    while consumer.positions()[&index] < end {
        for record in consumer.poll().await.unwrap() {
            values.push_str(str::from_utf8(record.value.as_ref().unwrap()).unwrap());
        }
    }
    values
}

/// Waits until the partition has no open transaction, and returns the values that a `read_committed` consumer gets.
async fn read_committed(cluster: &Cluster, index: i32) -> String {
    let is_stable = async || {
        (end_offset(&cluster.read_committed_client(), index).await == end_offset(&cluster.client(), index).await)
            .then_some(())
    };
    eventually("no partition is stuck", is_stable).await;
    read_partition(cluster.read_committed_client(), index).await
}

/// The state of the transactional id `p` at its coordinator.
async fn transaction_state(cluster: &Cluster) -> String {
    cluster.client().describe_transaction("p").await.unwrap().state
}

#[test]
fn aborted_records_are_hidden_only_from_read_committed_even_if_their_marker_is_segments_away() {
    for protocol in TransactionProtocol::BOTH {
        with_and_without_bug(Bug::MissesLaterAborts, "an aborted read", 3, &[EVERY_BATCH_ROLLS], async |cluster| {
            create_topic(cluster, &[&[1, 2, 3]]).await;
            let mut producer = start_producer(cluster, "p", protocol).await;
            let mut other_producer = start_producer(cluster, "q", protocol).await;
            for _ in 0..20 {
                producer.write(0, &["x"]).await.unwrap();
                other_producer.write(0, &["a"]).await.unwrap();
                other_producer.end_transaction(Commit).await.unwrap();
                producer.end_transaction(Abort).await.unwrap();
            }
            // Fail over, so that the aborts must be found from what the next leader has replicated.
            cluster.kill(1).await;
            assert_eq!(read_committed(cluster, 0).await, "a".repeat(20), "an aborted read");
            assert_eq!(read_partition(cluster.client(), 0).await, "xa".repeat(20));
        });
    }
}

#[test]
fn an_open_transaction_holds_back_list_offsets_and_offset_fetch_across_restarts_until_it_times_out() {
    for protocol in TransactionProtocol::BOTH {
        on_cluster(3, &[], async |cluster| {
            create_topic(cluster, &[&[1, 2, 3]]).await;
            let mut abandoning = TransactionalProducer::new(cluster, "p", "t", protocol);
            let reader = cluster.read_committed_client();
            abandoning.timeout_ms = 30_000;
            abandoning.init().await;
            abandoning.write(0, &["a"]).await.unwrap();
            abandoning.commit_offset(1).await.unwrap();
            abandoning.end_transaction(Commit).await.unwrap();
            sleep(SETTLE_TIME).await;
            let began_at = Instant::now();
            let time = cluster.world.wall_clock_ms();
            assert_eq!(abandoning.write(0, &["x"]).await, Ok(2));
            assert_eq!(abandoning.commit_offset(2).await, Ok(()));
            for id in 1..=3 {
                cluster.kill(id).await;
                cluster.start(id);
                cluster.wait_until_all_active().await;
            }
            let by_time = reader.resolve_offsets("t", &[0], StartAt::Time(time)).await.unwrap()[&0];
            assert_eq!(end_offset(&reader, 0).await, 2);
            assert_eq!(by_time, 2);
            assert_eq!(end_offset(&cluster.client(), 0).await, 3);
            assert_eq!(abandoning.stable_offset().await, Err(ErrorCode::UnstableOffsetCommit));

            assert_eq!(
                eventually("the transaction has timed out", async || abandoning.stable_offset().await.ok()).await,
                1
            );
            assert_eq!(began_at.elapsed().as_secs(), 30);
            assert_eq!(read_committed(cluster, 0).await, "a");
        });
    }
}

#[test]
fn a_write_that_arrives_after_its_abort_does_not_open_a_hanging_transaction() {
    with_and_without_bug(Bug::SkipsVerification, "stuck", 3, &[], async |cluster| {
        create_topic(cluster, &[&[1, 2, 3]]).await;
        for (protocol, refusal) in
            TransactionProtocol::BOTH.into_iter().zip([ErrorCode::InvalidTxnState, ErrorCode::InvalidProducerEpoch])
        {
            let mut producer = start_producer(cluster, "p", protocol).await;
            producer.write(0, &["x"]).await.unwrap();
            let late_request = producer.next_batch(0, &["y"]);
            producer.end_transaction(Abort).await.unwrap();
            sleep(SETTLE_TIME).await;
            let result = producer.send(&late_request).await;
            assert_eq!(read_committed(cluster, 0).await, "");
            assert_eq!(result, Err(refusal));
        }
    });
}

#[test]
fn a_verified_write_is_refused_if_the_marker_was_written_during_verification() {
    on_cluster(6, &LONG_SESSIONS, async |cluster| {
        let mut producer = start_with_separate_leaders(cluster, TransactionProtocol::V1).await;
        producer.write(0, &["a"]).await.unwrap();
        producer.end_transaction(Commit).await.unwrap();
        producer.add_partition(0).await.unwrap();
        // Until the next coordinator's marker is written, node 5 gets neither the response to its verification request
        // nor the metadata that says that the coordinator has changed.
        cluster.block_one_way(4, 5, BROKER_PORT);
        for voter in 1..=3 {
            cluster.block_one_way(voter, 5, CONTROLLER_PORT);
        }
        let mut leader = cluster.connect(5).await;
        let late_request = producer.next_batch(0, &["x"]);
        let overtake = async {
            sleep(SETTLE_TIME).await;
            cluster.kill(4).await;
            producer.end_transaction(Abort).await.unwrap();
            eventually("the marker is written", async || {
                (transaction_state(cluster).await == "CompleteAbort").then_some(())
            })
            .await;
            cluster.unblock(4, 5, BROKER_PORT);
        };
        let (response, ()) = tokio::join!(biased; leader.call(&late_request, 9), overtake);
        cluster.heal();
        assert_eq!(produced_offset(&response.unwrap()), Err(ErrorCode::NotEnoughReplicas));
        assert_eq!(read_committed(cluster, 0).await, "a");
    });
}

#[test]
fn no_marker_is_written_before_the_prepare_record_is_committed() {
    with_and_without_bug(
        Bug::SendsMarkersBeforeDecisionCommits,
        "a torn transaction",
        6,
        &LONG_SESSIONS,
        async |cluster| {
            let mut producer = start_with_separate_leaders(cluster, TransactionProtocol::V1).await;
            producer.write(0, &["a"]).await.unwrap();
            producer.write(1, &["a"]).await.unwrap();
            for other in [1, 2, 6] {
                cluster.block(4, other, BROKER_PORT);
            }
            let (request, version) = producer.end_request(Commit);
            cluster.connect(4).await.send(&request, version).await.unwrap();
            sleep(SETTLE_TIME).await;
            cluster.kill(4).await;
            cluster.reset_connections(4);
            producer.init().await;
            assert_eq!(
                [read_committed(cluster, 0).await, read_committed(cluster, 1).await],
                ["", ""],
                "a torn transaction"
            );
        },
    );
}

#[test]
fn a_new_coordinator_completes_a_prepared_transaction_and_a_stale_marker_does_not_end_the_next() {
    for protocol in TransactionProtocol::BOTH {
        with_and_without_bug(Bug::AcceptsLateMarkers, "a torn transaction", 6, &LONG_SESSIONS, async |cluster| {
            let mut producer = start_with_separate_leaders(cluster, protocol).await;
            // The first transaction opens the coordinator's connections. The second one's marker for node 5 is held
            // back.
            for is_blocked in [false, true] {
                producer.write(0, &["a"]).await.unwrap();
                producer.write(1, &["a"]).await.unwrap();
                if is_blocked {
                    cluster.block(4, 5, BROKER_PORT);
                }
                producer.end_transaction(Commit).await.unwrap();
            }
            sleep(Duration::from_millis(500)).await;
            assert_eq!(transaction_state(cluster).await, "PrepareCommit");
            assert_eq!(end_offset(&cluster.read_committed_client(), 0).await, 2);
            cluster.kill(4).await;
            producer.write(0, &["x"]).await.unwrap();
            producer.write(1, &["x"]).await.unwrap();
            cluster.heal();
            sleep(SETTLE_TIME).await;
            producer.end_transaction(Abort).await.unwrap();
            assert_eq!(
                [read_committed(cluster, 0).await, read_committed(cluster, 1).await],
                ["aa", "aa"],
                "a torn transaction"
            );
        });
    }
}

#[test]
fn the_last_stable_offset_and_the_next_transaction_wait_until_the_marker_is_replicated() {
    on_cluster(6, &LONG_SESSIONS, async |cluster| {
        let mut producer = start_with_separate_leaders(cluster, TransactionProtocol::V2).await;
        producer.write(0, &["a"]).await.unwrap();
        cluster.block(5, 3, BROKER_PORT);
        producer.end_transaction(Commit).await.unwrap();
        let mut other_leader = cluster.connect(6).await;
        let next_write = producer.next_batch(1, &["b"]).with_timeout_ms(30_000);
        let check_and_heal = async {
            sleep(SETTLE_TIME).await;
            assert_eq!(end_offset(&cluster.read_committed_client(), 0).await, 0);
            assert_eq!(end_offset(&cluster.client(), 1).await, 0);
            cluster.heal();
        };
        let (response, ()) = tokio::join!(biased; other_leader.call(&next_write, 12), check_and_heal);
        assert_eq!(produced_offset(&response.unwrap()), Ok(0));
        assert_eq!(end_offset(&cluster.read_committed_client(), 0).await, 2);
    });
}

#[test]
fn a_commit_that_arrives_after_its_retry_does_not_end_the_next_transaction() {
    for (protocol, refusal) in
        TransactionProtocol::BOTH.into_iter().zip([ErrorCode::ConcurrentTransactions, ErrorCode::ProducerFenced])
    {
        on_cluster(6, &LONG_SESSIONS, async |cluster| {
            let mut producer = start_with_separate_leaders(cluster, protocol).await;
            producer.write(0, &["a"]).await.unwrap();
            let mut abandoned_connection = cluster.connect(4).await;
            let (late_request, version) = producer.end_request(Commit);
            producer.end_transaction(Commit).await.unwrap();
            producer.write(0, &["x"]).await.unwrap();
            assert_eq!(
                abandoned_connection.call::<EndTxnRequest>(&late_request, version).await.unwrap().error_code,
                refusal.code()
            );
            producer.write(0, &["y"]).await.unwrap();
            producer.end_transaction(Abort).await.unwrap();
            assert_eq!(read_committed(cluster, 0).await, "a");
        });
    }
}

#[test]
fn a_stale_coordinator_neither_fences_a_producer_nor_confirms_a_commit() {
    on_cluster(6, &[], async |cluster| {
        let mut producer = start_with_separate_leaders(cluster, TransactionProtocol::V1).await;
        producer.write(0, &["a"]).await.unwrap();
        producer.end_transaction(Commit).await.unwrap();
        let mut first = cluster.connect(4).await;
        let mut second = cluster.connect(4).await;
        sleep(SETTLE_TIME).await;
        cluster.pause(4);
        cluster.isolate(4);
        producer.write(0, &["x"]).await.unwrap();
        let (commit, version) = producer.end_request(Commit);
        producer.init().await;
        let new_epoch_abort = producer.end_request(Abort).0;
        cluster.resume(4);
        let heal_later = async {
            sleep(Duration::from_millis(900)).await;
            cluster.heal();
        };
        let (commit_response, abort_response, ()) =
            tokio::join!(biased; first.call(&commit, version), second.call(&new_epoch_abort, version), heal_later);
        assert_eq!(commit_response.unwrap().error_code, ErrorCode::NotCoordinator.code());
        assert_eq!(abort_response.unwrap().error_code, ErrorCode::NotCoordinator.code());
    });
}

#[test]
fn a_transaction_ends_though_its_topic_was_deleted_or_created_again() {
    for is_created_again in [false, true] {
        on_cluster(3, &[], async |cluster| {
            create_topic(cluster, &[&[1, 2, 3]]).await;
            let mut producer = start_producer(cluster, "p", TransactionProtocol::V2).await;
            producer.write(0, &["a"]).await.unwrap();
            cluster.client().delete_topic("t").await.unwrap();
            if is_created_again {
                create_topic(cluster, &[&[2, 3, 1]]).await;
            }
            producer.end_transaction(Commit).await.unwrap();
            eventually("the transaction is complete", async || {
                (transaction_state(cluster).await == "CompleteCommit").then_some(())
            })
            .await;
        });
    }
}

#[test]
fn compaction_keeps_markers_that_an_offline_replica_has_not_seen() {
    let settings = [("log.cleaner.backoff.ms", "500"), LONG_SESSIONS[1]];
    with_and_without_bug(Bug::RemovesTombstonesByTimer, "stuck", 3, &settings, async |cluster| {
        create_topic(cluster, &[&[1, 3, 2]]).await;
        for (name, value) in
            [("cleanup.policy", "compact"), ("max.compaction.lag.ms", "1000"), ("delete.retention.ms", "1000")]
        {
            set_topic_setting(cluster, name, value).await;
        }
        let mut producer = start_producer(cluster, "p", TransactionProtocol::V1).await;
        let mut other_producer = start_producer(cluster, "q", TransactionProtocol::V2).await;
        producer.write(0, &["k=a"]).await.unwrap();
        other_producer.write(0, &["k=x"]).await.unwrap();
        cluster.stop(3).await;
        producer.end_transaction(Commit).await.unwrap();
        other_producer.end_transaction(Abort).await.unwrap();
        sleep(Duration::from_secs(30)).await;
        assert_eq!(read_partition(cluster.client(), 0).await, "a");

        cluster.start(3);
        wait_for_leader_and_isr(cluster, 3, 1, &[1, 3, 2]).await;
        cluster.stop(1).await;
        wait_for_leader_and_isr(cluster, 3, 3, &[3, 2]).await;
        assert_eq!(read_committed(cluster, 0).await, "a");
    });
}

#[test]
fn the_offset_commit_written_last_wins_even_if_an_earlier_transactional_one_completes_later() {
    on_cluster(3, &[], async |cluster| {
        create_topic(cluster, &[&[1, 2, 3]]).await;
        let mut producer = start_producer(cluster, "g", TransactionProtocol::V2).await;
        producer.commit_offset(5).await.unwrap();
        let coordinator = crate::groups::find_coordinator(cluster, 1).await;
        crate::groups::commit_offset(cluster, coordinator, 7).await.unwrap();
        producer.end_transaction(Commit).await.unwrap();
        sleep(SETTLE_TIME).await;
        assert_eq!(producer.stable_offset().await, Ok(7));
        producer.commit_offset(9).await.unwrap();
        cluster.kill(coordinator).await;
        producer.end_transaction(Commit).await.unwrap();
        assert_eq!(eventually("the group's offset is stable", async || producer.stable_offset().await.ok()).await, 9);
    });
}

#[test]
fn a_hanging_transaction_is_found_and_can_be_aborted() {
    on_cluster(3, &[], async |cluster| {
        create_topic(cluster, &[&[1, 2, 3]]).await;
        let mut healthy = start_producer(cluster, "q", TransactionProtocol::V1).await;
        let client = cluster.client();
        let mut unverified = start_producer(cluster, "p", TransactionProtocol::V1).await;
        let planted_bugs = cluster.world.planted_bugs();
        cluster.world.set_planted_bugs(planted_bugs.with(Bug::SkipsVerification));
        let batch = unverified.next_batch(0, &["x"]);
        unverified.send(&batch).await.unwrap();
        cluster.world.set_planted_bugs(planted_bugs);
        healthy.write(0, &["a"]).await.unwrap();

        let hanging =
            client.find_hanging_transactions(&[client.fetch_topic_metadata("t").await.unwrap()]).await.unwrap();
        assert_eq!(
            Vec::from_iter(hanging.iter().map(|transaction| (transaction.producer_id, transaction.open_from))),
            [(unverified.id_and_epoch.id.0, Some(0))]
        );
        client.abort_in_partition(&hanging[0]).await.unwrap();
        healthy.end_transaction(Commit).await.unwrap();
        assert_eq!(read_committed(cluster, 0).await, "a");
    });
}

#[test]
fn aborted_records_whose_marker_is_lost_are_not_committed_with_the_next_transaction() {
    // The marker was flushed, so only an unclean election lets the partition go on without it.
    on_cluster(1, &[("unclean.leader.election.enable", "true")], async |cluster| {
        cluster.ignore_violations();
        create_topic(cluster, &[&[1]]).await;
        let mut producer = start_producer(cluster, "p", TransactionProtocol::V2).await;
        producer.write(0, &["x"]).await.unwrap();
        let before_marker = cluster.log_bytes(1, "t-0").len();
        producer.end_transaction(Abort).await.unwrap();
        eventually("the transaction is complete", async || {
            (transaction_state(cluster).await == "CompleteAbort").then_some(())
        })
        .await;
        sleep(SETTLE_TIME).await;
        cluster.kill(1).await;
        let segment = cluster.disk(1).open(FIRST_SEGMENT.as_ref(), OpenMode::Existing).unwrap();
        segment.truncate(before_marker as u64).unwrap();
        cluster.start(1);
        producer.write(0, &["a"]).await.unwrap();
        producer.end_transaction(Commit).await.unwrap();
        assert_eq!(read_committed(cluster, 0).await, "a");
    });
}
