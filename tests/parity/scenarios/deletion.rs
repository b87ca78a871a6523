//! DeleteRecords and retention, and what is left to read.

use floodmark_wire::text;
use kafka_protocol::messages::delete_records_request::{DeleteRecordsPartition, DeleteRecordsTopic};
use kafka_protocol::messages::*;

use crate::requests::*;
use crate::talk::Talk;

pub fn delete(topic: Topic, offset: i64) -> DeleteRecordsRequest {
    let partitions = vec![DeleteRecordsPartition::default().with_offset(offset)];
    let topic = DeleteRecordsTopic::default().with_name(text(topic.name)).with_partitions(partitions);
    DeleteRecordsRequest::default().with_topics(vec![topic]).with_timeout_ms(30_000)
}

pub async fn run(talk: &mut Talk) {
    on_request(talk).await;
    by_age(talk).await;
}

async fn on_request(talk: &mut Talk) {
    let compacted = talk.topic("only-compacted", 1, &[("cleanup.policy", "compact")]).await;
    let topic = talk.topic("trimmed", 1, &[]).await;
    talk.once("nothing", delete(topic, 0)).await;
    talk.write(topic, batch(&[1, 2, 3, 4, 5])).await;
    talk.each("delete", |version| delete(topic, i64::from(version) + 1)).await;
    talk.each("missing topic", |_| delete(MISSING, 0)).await;
    talk.once("less than before", delete(topic, 1)).await;
    talk.once("past the end", delete(topic, 6)).await;
    talk.once("negative", delete(topic, -2)).await;
    talk.once("compacted", delete(compacted, 0)).await;
    talk.fetch("before the start", 12, topic.fetch(2)).await;
    talk.fetch("start inside a batch", 12, topic.fetch(3)).await;
    talk.once("earliest", topic.list_offset(EARLIEST)).await;
    talk.once("time of a deleted record", topic.list_offset(1)).await;
    talk.once("write", topic.produce(batch(&[6]))).await;
    talk.once("all", delete(topic, -1)).await;
    talk.turn_to(2).await;
    talk.once("follower", delete(topic, 1)).await;
}

async fn by_age(talk: &mut Talk) {
    let healthy = talk.topic("healthy", 1, &[]).await;
    talk.write(healthy, batch(&[1])).await;
    let topic = talk.topic("expired", 1, &[("retention.ms", "1000"), ("segment.ms", "1000")]).await;
    for time in [1, 5000, 10_000] {
        talk.write(topic, batch(&[time, time])).await;
    }
    talk.until(7, &topic.list_offset(EARLIEST), |reply| reply.topics[0].partitions[0].offset == 6).await;
    let mut both = topic.fetch(0);
    both.topics.extend(healthy.fetch(0).topics);
    talk.fetch("behind retention", 12, both).await;
    talk.fetch("emptied", 12, topic.fetch(6)).await;
    for time in [-3, -2, -1, 0] {
        talk.once(&format!("emptied at {time}"), topic.list_offset(time)).await;
    }
}
