//! DeleteRecords and time-based retention, and what Fetch and ListOffsets return afterwards.

use floodmark_wire::text;
use kafka_protocol::messages::delete_records_request::{DeleteRecordsPartition, DeleteRecordsTopic};
use kafka_protocol::messages::*;

use crate::client::ParityClient;
use crate::requests::*;

pub fn delete_records(topic: TestTopic, offset: i64) -> DeleteRecordsRequest {
    let partitions = vec![DeleteRecordsPartition::default().with_offset(offset)];
    let topic = DeleteRecordsTopic::default().with_name(text(topic.name)).with_partitions(partitions);
    DeleteRecordsRequest::default().with_topics(vec![topic]).with_timeout_ms(30_000)
}

pub async fn run(client: &mut ParityClient) {
    explicit_deletion(client).await;
    time_based_retention(client).await;
}

async fn explicit_deletion(client: &mut ParityClient) {
    let compacted = client.create_topic("only-compacted", 1, &[("cleanup.policy", "compact")]).await;
    let topic = client.create_topic("trimmed", 1, &[]).await;
    client.record_latest("nothing", delete_records(topic, 0)).await;
    client.produce_unrecorded(topic, batch(&[1, 2, 3, 4, 5])).await;
    client.record_all_versions("delete", |version| delete_records(topic, i64::from(version) + 1)).await;
    client.record_all_versions("missing topic", |_| delete_records(MISSING_TOPIC, 0)).await;
    client.record_latest("less than before", delete_records(topic, 1)).await;
    client.record_latest("past the end", delete_records(topic, 6)).await;
    client.record_latest("negative", delete_records(topic, -2)).await;
    client.record_latest("compacted", delete_records(compacted, 0)).await;
    client.record_fetch("before the start", 12, topic.fetch(2)).await;
    client.record_fetch("start inside a batch", 12, topic.fetch(3)).await;
    client.record_latest("earliest", topic.list_offset(EARLIEST)).await;
    client.record_latest("time of a deleted record", topic.list_offset(1)).await;
    client.record_latest("write", topic.produce(batch(&[6]))).await;
    client.record_latest("all", delete_records(topic, -1)).await;
    client.connect_to(2).await;
    client.record_latest("follower", delete_records(topic, 1)).await;
}

async fn time_based_retention(client: &mut ParityClient) {
    let healthy = client.create_topic("healthy", 1, &[]).await;
    client.produce_unrecorded(healthy, batch(&[1])).await;
    let topic = client.create_topic("expired", 1, &[("retention.ms", "1000"), ("segment.ms", "1000")]).await;
    for time in [1, 5000, 10_000] {
        client.produce_unrecorded(topic, batch(&[time, time])).await;
    }
    client.retry_until(7, &topic.list_offset(EARLIEST), |response| response.topics[0].partitions[0].offset == 6).await;
    let mut both = topic.fetch(0);
    both.topics.extend(healthy.fetch(0).topics);
    client.record_fetch("behind retention", 12, both).await;
    client.record_fetch("emptied", 12, topic.fetch(6)).await;
    for time in [-3, -2, -1, 0] {
        client.record_latest(&format!("emptied at {time}"), topic.list_offset(time)).await;
    }
}
