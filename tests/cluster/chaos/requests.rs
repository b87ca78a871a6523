//! Faults of requests, in a cluster in this process.

use std::time::Instant;

use floodmark_testing::TestCluster;
use floodmark_wire::guard::Guarded;
use floodmark_wire::records::{BatchBuilder, Codec};
use floodmark_wire::{ErrorCode, encode_response, for_each_response_error, text};
use kafka_protocol::messages::*;
use serde_json::json;

use super::*;

/// No handler returns this by itself in these tests.
const INJECTED: ErrorCode = ErrorCode::DelegationTokenExpired;

fn produce_request(topics: &[&str], value: &str) -> ProduceRequest {
    let mut batch = BatchBuilder::default();
    batch.push(1, None, Some(value.as_bytes()));
    let records = batch.finish(Codec::None, None).to_bytes();
    let partition = produce_request::PartitionProduceData::default().with_records(Some(records));
    let topic = |name: &&str| {
        produce_request::TopicProduceData::default().with_name(text(name)).with_partition_data(vec![partition.clone()])
    };
    ProduceRequest::default().with_acks(-1).with_timeout_ms(60_000).with_topic_data(topics.iter().map(topic).collect())
}

fn fetch_request() -> FetchRequest {
    let partition = fetch_request::FetchPartition::default().with_partition_max_bytes(1000);
    let topic = fetch_request::FetchTopic::default().with_topic(text("t")).with_partitions(vec![partition]);
    FetchRequest::default().with_topics(vec![topic])
}

/// Sends `request`, and returns the errors at any depth of its response.
async fn errors_of<R: Guarded>(connection: &mut BrokerConnection, request: &R, version: i16) -> Vec<i16> {
    let response = connection.call(request, version).await.unwrap();
    let mut errors = Vec::new();
    for_each_response_error::<R>(&encode_response(&response, version, 0).unwrap(), version, |code| errors.push(code));
    errors
}

/// Checks that a rule gives `request` its error, once. With `topic`, a rule for another topic must not apply.
async fn assert_gets_error<R: Guarded>(cluster: &RunningCluster, topic: Option<&str>, request: R, version: i16) {
    let api = format!("{:?}", ApiKey::try_from(R::KEY).unwrap());
    let rule = |topic| json!({"fault": "requests", "api": api, "topic": topic, "error": "DELEGATION_TOKEN_EXPIRED", "count": 1});
    if topic.is_some() {
        apply(cluster, rule(Some("another"))).await;
    }
    apply(cluster, rule(topic)).await;
    let connection = &mut connect(cluster, 1, "test").await;
    assert!(errors_of(connection, &request, version).await.contains(&INJECTED.code()), "{api}");
    assert!(!errors_of(connection, &request, version).await.contains(&INJECTED.code()), "{api}, the second time");
}

#[test]
fn every_api_that_is_said_to_take_an_error_answers_with_it() {
    TestCluster::new().nodes(1).topic("t", 1).run(async |cluster| {
        let cluster = &cluster;
        let t = Some("t");
        assert_gets_error(cluster, t, produce_request(&["t"], "x"), 9).await;
        assert_gets_error(cluster, t, fetch_request(), 12).await;
        let topic = list_offsets_request::ListOffsetsTopic::default().with_name(text("t"));
        let topics = vec![topic.with_partitions(vec![Default::default()])];
        assert_gets_error(cluster, t, ListOffsetsRequest::default().with_topics(topics), 7).await;
        let topics = vec![metadata_request::MetadataRequestTopic::default().with_name(Some(text("t")))];
        assert_gets_error(cluster, t, MetadataRequest::default().with_topics(Some(topics)), 12).await;
        let topics = vec![create_topics_request::CreatableTopic::default().with_name(text("t"))];
        assert_gets_error(cluster, t, CreateTopicsRequest::default().with_topics(topics), 7).await;

        assert_gets_error(cluster, None, FindCoordinatorRequest::default(), 3).await;
        assert_gets_error(cluster, None, JoinGroupRequest::default(), 7).await;
        assert_gets_error(cluster, None, SyncGroupRequest::default(), 4).await;
        assert_gets_error(cluster, None, HeartbeatRequest::default(), 4).await;
        assert_gets_error(cluster, None, LeaveGroupRequest::default(), 4).await;
        assert_gets_error(cluster, None, ConsumerGroupHeartbeatRequest::default(), 1).await;
        let topic = offset_commit_request::OffsetCommitRequestTopic::default().with_name(text("t"));
        let topics = vec![topic.with_partitions(vec![Default::default()])];
        assert_gets_error(cluster, t, OffsetCommitRequest::default().with_topics(topics), 8).await;
        let topics = vec![offset_fetch_request::OffsetFetchRequestTopic::default().with_name(text("t"))];
        assert_gets_error(cluster, t, OffsetFetchRequest::default().with_topics(Some(topics)), 7).await;

        assert_gets_error(cluster, None, InitProducerIdRequest::default().with_transactional_id(None), 4).await;
        assert_gets_error(cluster, None, InitProducerIdRequest::default().with_transactional_id(Some(text("id"))), 4)
            .await;
        let topic = add_partitions_to_txn_request::AddPartitionsToTxnTopic::default().with_name(text("t"));
        let topics = vec![topic.with_partitions(vec![0])];
        assert_gets_error(cluster, t, AddPartitionsToTxnRequest::default().with_v3_and_below_topics(topics), 3).await;
        assert_gets_error(cluster, None, AddOffsetsToTxnRequest::default(), 3).await;
        let topic = txn_offset_commit_request::TxnOffsetCommitRequestTopic::default().with_name(text("t"));
        let topics = vec![topic.with_partitions(vec![Default::default()])];
        assert_gets_error(cluster, t, TxnOffsetCommitRequest::default().with_topics(topics), 3).await;
        assert_gets_error(cluster, None, EndTxnRequest::default(), 3).await;
        assert_eq!(read_all(cluster, "t").await, "x");
    });
}

#[test]
fn an_error_for_one_topic_and_client_spares_the_others() {
    TestCluster::new().nodes(1).topic("t", 1).topic("other", 1).run(async |cluster| {
        apply(
            &cluster,
            json!({"fault": "requests", "api": "Produce", "topic": "t", "client_id": "victim", "error": "10"}),
        )
        .await;
        for (client_id, errors) in [("victim", vec![ErrorCode::MessageTooLarge.code()]), ("bystander", vec![])] {
            let connection = &mut connect(&cluster, 1, client_id).await;
            assert_eq!(errors_of(connection, &produce_request(&["t", "other"], &client_id[..1]), 9).await, errors);
        }
        assert_eq!([read_all(&cluster, "t").await, read_all(&cluster, "other").await], ["b", "vb"]);
    });
}

#[test]
fn an_error_reaches_an_idle_partition_of_a_fetch_session() {
    TestCluster::new().nodes(1).topic("t", 1).run(async |cluster| {
        let connection = &mut connect(&cluster, 1, "test").await;
        let session_id = connection.call(&fetch_request().with_session_epoch(0), 12).await.unwrap().session_id;
        let incremental = |epoch| FetchRequest::default().with_session_id(session_id).with_session_epoch(epoch);
        assert_eq!(errors_of(connection, &incremental(1), 12).await, [0_i16; 0]);
        apply(&cluster, json!({"fault": "requests", "api": "Fetch", "topic": "t", "error": "OFFSET_OUT_OF_RANGE"}))
            .await;
        assert_eq!(errors_of(connection, &incremental(2), 12).await, [ErrorCode::OffsetOutOfRange.code()]);
    });
}

#[test]
fn a_count_is_shared_by_all_nodes_and_a_probability_hits_some_requests() {
    TestCluster::new().run(async |cluster| {
        let count_errors = async |requests_for_each_node| {
            let mut count = 0;
            for node in 1..=3 {
                let connection = &mut connect(&cluster, node, "test").await;
                for _ in 0..requests_for_each_node {
                    let errors = errors_of(connection, &HeartbeatRequest::default(), 4).await;
                    count += u64::from(errors == [INJECTED.code()]);
                }
            }
            assert_eq!(cluster.status().await.unwrap().requests[0].hits, count);
            apply(&cluster, json!({"fault": "heal"})).await;
            count
        };
        let error = INJECTED.code().to_string();
        apply(&cluster, json!({"fault": "requests", "api": "Heartbeat", "error": error, "count": 4})).await;
        assert_eq!(count_errors(3).await, 4);
        apply(&cluster, json!({"fault": "requests", "api": "Heartbeat", "error": error, "probability": 0.25})).await;
        // The bounds are more than seven standard deviations from 150.
        assert!((70..230).contains(&count_errors(200).await));
    });
}

#[test]
fn a_closed_connection_has_no_effect_and_a_dropped_or_delayed_reply_has() {
    TestCluster::new().nodes(1).topic("t", 1).run(async |cluster| {
        let produce = async |value| connect(&cluster, 1, "test").await.call(&produce_request(&["t"], value), 9).await;
        apply(&cluster, json!({"fault": "requests", "api": "Produce", "close": true, "count": 1})).await;
        assert!(produce("closed").await.is_err());
        apply(&cluster, json!({"fault": "requests", "api": "Produce", "drop_reply": true, "count": 1})).await;
        assert!(produce("dropped ").await.is_err());
        assert_eq!(read_all(&cluster, "t").await, "dropped ");

        apply(&cluster, json!({"fault": "requests", "topic": "t", "delay_ms": 200, "count": 1})).await;
        let started = Instant::now();
        produce("delayed").await.unwrap();
        assert!(started.elapsed() >= Duration::from_millis(200));
        assert_eq!(read_all(&cluster, "t").await, "dropped delayed");
    });
}

#[test]
fn healing_releases_the_requests_that_are_being_delayed() {
    TestCluster::new().nodes(1).topic("t", 1).run(async |cluster| {
        apply(&cluster, json!({"fault": "requests", "api": "Produce", "delay_ms": 3_600_000})).await;
        let mut connection = connect(&cluster, 1, "test").await;
        let produce = async { connection.call(&produce_request(&["t"], "held"), 9).await.unwrap() };
        let heal = async {
            let is_held = async || (cluster.status().await.unwrap().requests[0].hits == 1).then_some(());
            eventually("the request is held", is_held).await;
            apply(&cluster, json!({"fault": "heal"})).await;
        };
        timeout(WAIT_TIMEOUT, async { tokio::join!(produce, heal) }).await.expect("the request is still held");
    });
}
