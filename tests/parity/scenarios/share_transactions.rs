//! What a share group acquires from a partition with transactions, at each isolation level.

use super::settings::configure_group;
use crate::client::ParityClient;
use crate::requests::*;
use crate::share_consumer::*;
use crate::transactional_producer::TransactionalProducer;

/// The log has a committed record at offset 0, an aborted one at 2, a plain one at 4 and an open transaction's at 5.
/// Offsets 1 and 3 are markers.
pub async fn run(client: &mut ParityClient) {
    // The markers are decades newer than the records, and would otherwise each start a segment, where a fetch ends.
    let topic = client.create_topic("payments", 1, &[("segment.ms", "9223372036854775807")]).await;
    let producer = client.init_transactional_producer("payer", 60_000).await;
    for (sequence, commits) in [(0, true), (1, false)] {
        write_in_transaction(client, producer, topic, sequence).await;
        client.end_transaction(producer, commits).await;
    }
    client.connect_to(1).await;
    client.produce_unrecorded(topic, batch(&[1])).await;
    write_in_transaction(client, producer, topic, 2).await;

    read(client, ShareConsumer::new("read_uncommitted", "a", topic)).await;
    let consumer = ShareConsumer::new("read_committed", "a", topic);
    let mut session = read(client, consumer).await;
    client.end_transaction(producer, true).await;
    session.record_fetch(client, "after the commit", consumer.fetch()).await;
}

/// Reads all that the consumer may. Its group is named after its isolation level.
async fn read(client: &mut ParityClient, consumer: ShareConsumer) -> ShareSession {
    let level = consumer.group;
    configure_group(client, level, &[("share.isolation.level", level)]).await;
    client.create_share_group(level, consumer.topic, &[0]).await;
    let mut session = ShareSession::connect(client).await;
    session.record_fetch(client, &format!("{level}: fetch"), consumer.fetch()).await;
    let request = consumer.acknowledge(&[(0, 0, &[ACCEPT]), (4, 4, &[ACCEPT])]);
    session.record_acknowledge(client, &format!("{level}: accept"), request).await;
    session.record_fetch(client, &format!("{level}: nothing more"), consumer.poll()).await;
    session
}

async fn write_in_transaction(
    client: &mut ParityClient,
    producer: TransactionalProducer,
    topic: TestTopic,
    sequence: i32,
) {
    client.connect_to_transaction_coordinator().await;
    client.call_unrecorded(3, &producer.add_partitions(&[(topic, &[0])], 3)).await;
    client.connect_to(1).await;
    let response = client.call_unrecorded(9, &producer.produce(topic, sequence, 1)).await;
    assert_eq!(response.responses[0].partition_responses[0].error_code, 0, "{response:?}");
}
