//! The transaction coordinator, under both the original protocol and that of KIP-890, where each EndTxn bumps the
//! producer epoch.

use floodmark_wire::text;
use kafka_protocol::messages::*;

use crate::client::ParityClient;
use crate::requests::*;
use crate::transactional_producer::{TransactionalProducer, init_producer_id};

pub async fn run(client: &mut ParityClient) {
    let topic = client.create_topic("transacted", 2, &[]).await;
    transactional_ids(client, topic).await;
    older_protocol(client, topic).await;
    newer_protocol(client, topic).await;
    timeouts(client, topic).await;
    listing(client, topic).await;
}

async fn transactional_ids(client: &mut ParityClient, topic: TestTopic) {
    let first = client.init_transactional_producer("id", 60_000).await;
    client.record_latest("describe a new id", first.describe()).await;
    client.record_all_versions("init again", |_| init_producer_id("id")).await;
    let current = first.in_epoch(6);
    client.record_versions("renew, and retry that", 3..=5, |_| current.bump_epoch()).await;
    client.record_versions("renew an old epoch", 3..=5, |_| first.bump_epoch()).await;
    client.record_latest("renew as a stranger", current.with_wrong_producer_id().bump_epoch()).await;
    let request = TransactionalProducer { transactional_id: "unknown", ..current }.bump_epoch();
    client.record_latest("renew an unknown id", request).await;
    for timeout_ms in [0, 900_001] {
        let request = init_producer_id("id").with_transaction_timeout_ms(timeout_ms);
        client.record_latest(&format!("a timeout of {timeout_ms}"), request).await;
    }
    let nobody = TransactionalProducer { transactional_id: "nobody", ..first };
    for (who, producer) in [
        ("nobody", nobody),
        ("no id", TransactionalProducer { transactional_id: "", ..first }),
        ("a stranger", first.with_wrong_producer_id()),
        ("an old epoch", first),
    ] {
        client
            .record_all_versions(&format!("add as {who}"), |version| producer.add_partitions(&[(topic, &[0])], version))
            .await;
        client.record_all_versions(&format!("add offsets as {who}"), |_| producer.add_offsets("g")).await;
        client.record_all_versions(&format!("end as {who}"), |_| producer.end_txn(true)).await;
        client.record_latest(&format!("describe {who}"), producer.describe()).await;
    }
    client.connect_to(client.node % 3 + 1).await;
    client.record_all_versions("init elsewhere", |_| init_producer_id("id")).await;
    client.record_all_versions("add elsewhere", |version| current.add_partitions(&[(topic, &[0])], version)).await;
    client.record_latest("add offsets elsewhere", current.add_offsets("g")).await;
    client.record_all_versions("end elsewhere", |_| current.end_txn(true)).await;
    client.record_latest("describe elsewhere", current.describe()).await;
    client.record_latest("list elsewhere", ListTransactionsRequest::default()).await;
}

async fn older_protocol(client: &mut ParityClient, topic: TestTopic) {
    let producer = client.init_transactional_producer("older", 60_000).await;
    for commits in [true, false] {
        client.record_versions(&format!("end nothing, {commits}"), 0..=4, |_| producer.end_txn(commits)).await;
    }
    client
        .record_all_versions("add what is missing", |version| {
            producer.add_partitions(&[(topic, &[0, 9]), (MISSING_TOPIC, &[0])], version)
        })
        .await;
    client.record_all_versions("add", |version| producer.add_partitions(&[(topic, &[0])], version)).await;
    client.record_all_versions("add offsets", |_| producer.add_offsets("g")).await;
    let verify = |version| {
        let mut request = producer.add_partitions(&[(topic, &[0, 1])], version);
        request.transactions[0].verify_only = true;
        request
    };
    client.record_versions("verify", 4..=5, verify).await;
    client.record_latest("describe an open one", producer.describe()).await;
    client.record_at("commit", 3, producer.end_txn(true)).await;
    client.wait_for_transaction_to_complete(producer).await;
    client.record_latest("describe a committed one", producer.describe()).await;
    client.record_versions("commit again", 0..=4, |_| producer.end_txn(true)).await;
    client.record_versions("abort what has committed", 0..=4, |_| producer.end_txn(false)).await;

    client.call_unrecorded(3, &producer.add_partitions(&[(topic, &[1])], 3)).await;
    let successor = client.init_transactional_producer("older", 60_000).await;
    client.record_latest("describe after a fence", successor.describe()).await;
    client.record_all_versions("commit after a fence", |_| producer.end_txn(true)).await;
    client.record_latest("renew after a fence", producer.bump_epoch()).await;

    client.call_unrecorded(3, &successor.add_partitions(&[(topic, &[1])], 3)).await;
    let renewed = client.retry_until(5, &successor.bump_epoch(), |response| response.error_code == 0).await;
    client.record_response::<InitProducerIdRequest>("renew in mid-transaction", 5, &renewed);
}

async fn newer_protocol(client: &mut ParityClient, topic: TestTopic) {
    let first = client.init_transactional_producer("newer", 60_000).await;
    client.record_latest("commit nothing", first.end_txn(true)).await;
    client.record_latest("abort nothing", first.end_txn(false)).await;
    client.wait_for_transaction_to_complete(first).await;
    for (epoch, commits) in [(1, true), (2, false)] {
        let producer = first.in_epoch(epoch);
        let step = |what| format!("{what}, {commits}");
        client.call_unrecorded(5, &producer.add_partitions(&[(topic, &[0])], 5)).await;
        let request = first.in_epoch(epoch - 1).end_txn(false);
        client.record_latest(&step("end an open one in the epoch before"), request).await;
        client.record_latest(&step("end"), producer.end_txn(commits)).await;
        client.wait_for_transaction_to_complete(producer).await;
        client.record_latest(&step("describe what has ended"), producer.describe()).await;
        client.record_latest(&step("end again"), producer.end_txn(commits)).await;
        client.record_latest(&step("end again the other way"), producer.end_txn(!commits)).await;
        client.record_latest(&step("commit in the next epoch"), first.in_epoch(epoch + 1).end_txn(true)).await;
    }
    client.record_latest("renew with no word of the new epoch", first.in_epoch(2).bump_epoch()).await;
    client.record_latest("abort in the epoch before a renewal", first.in_epoch(2).end_txn(false)).await;
}

async fn timeouts(client: &mut ParityClient, topic: TestTopic) {
    let producer = client.init_transactional_producer("slow", 100).await;
    client.call_unrecorded(3, &producer.add_partitions(&[(topic, &[0])], 3)).await;
    client.wait_for_transaction_to_complete(producer).await;
    client.record_latest("describe after a timeout", producer.describe()).await;
    client.record_at("add after a timeout", 3, producer.add_partitions(&[(topic, &[0])], 3)).await;
    client.record_all_versions("commit after a timeout", |_| producer.end_txn(true)).await;
    client.record_all_versions("abort after a timeout", |_| producer.end_txn(false)).await;
    client.record_latest("renew after a timeout", producer.bump_epoch()).await;
}

async fn listing(client: &mut ParityClient, topic: TestTopic) {
    let open = client.init_transactional_producer("open", 60_000).await;
    let all = ListTransactionsRequest::default;
    client.call_unrecorded(3, &open.add_partitions(&[(topic, &[1])], 3)).await;
    client.record_all_versions("list", |_| all()).await;
    let request = all().with_state_filters(["Ongoing", "Dead", "ongoing"].map(text).into());
    client.record_latest("list by state", request).await;
    client.record_latest("list by an unknown state", all().with_state_filters(vec![text("Nope")])).await;
    client.record_latest("list by producer", all().with_producer_id_filters(vec![open.producer_id.into()])).await;
    client.record_latest("list by age", all().with_duration_filter(3_600_000)).await;
    for pattern in ["o.*", "o", "", "("] {
        let request = all().with_transactional_id_pattern(Some(text(pattern)));
        client.record_latest(&format!("list like {pattern:?}"), request).await;
    }
    client.end_transaction(open, false).await;
}
