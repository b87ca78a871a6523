//! ListOffsets, by timestamp and with the special negative timestamps.

use floodmark_wire::records::Codec;

use crate::client::ParityClient;
use crate::requests::*;

pub async fn run(client: &mut ParityClient) {
    let layouts = [("one-batch", Codec::None, 4), ("one-compressed", Codec::Gzip, 4), ("four-batches", Codec::None, 1)];
    for (name, codec, records_per_batch) in layouts {
        let topic = client.create_topic(name, 1, &[]).await;
        for times in [2, 4, 6, 8].chunks(records_per_batch) {
            client.produce_unrecorded(topic, batch_with(times, codec, None)).await;
        }
        for time in [0, 2, 3, 5, 8, 9] {
            client.record_latest(&format!("{name} at {time}"), topic.list_offset(time)).await;
        }
    }
    let topic = client.create_topic("unordered", 1, &[]).await;
    for time in [-3, -2, -1, 0] {
        client.record_latest(&format!("empty at {time}"), topic.list_offset(time)).await;
    }
    client.produce_unrecorded(topic, batch(&[100, 400, 200])).await;
    for time in [-9, -6, -5, -4, -3, -2, -1, 150, 500] {
        client.record_all_versions(&format!("at {time}"), |_| topic.list_offset(time)).await;
    }
    client.record_latest("read committed", topic.list_offset(LATEST).with_isolation_level(1)).await;
    client.record_all_versions("missing topic", |_| MISSING_TOPIC.list_offset(LATEST)).await;
    let mut twice = topic.list_offset(LATEST);
    let mut later = topic.list_offset(LATEST);
    twice.topics.extend(twice.topics.clone());
    client.record_latest("twice", twice).await;
    later.topics[0].partitions[0].current_leader_epoch = 5;
    client.record_latest("later epoch", later).await;
    client.connect_to(2).await;
    client.record_all_versions("follower", |_| topic.list_offset(EARLIEST)).await;
}
