//! ListOffsets.

use floodmark_wire::records::Codec;

use crate::requests::*;
use crate::talk::Talk;

pub async fn run(talk: &mut Talk) {
    let layouts = [("one-batch", Codec::None, 4), ("one-compressed", Codec::Gzip, 4), ("four-batches", Codec::None, 1)];
    for (name, codec, records_each) in layouts {
        let topic = talk.topic(name, 1, &[]).await;
        for times in [2, 4, 6, 8].chunks(records_each) {
            talk.write(topic, batch_with(times, codec, None)).await;
        }
        for time in [0, 2, 3, 5, 8, 9] {
            talk.once(&format!("{name} at {time}"), topic.list_offset(time)).await;
        }
    }
    let topic = talk.topic("unordered", 1, &[]).await;
    for time in [-3, -2, -1, 0] {
        talk.once(&format!("empty at {time}"), topic.list_offset(time)).await;
    }
    talk.write(topic, batch(&[100, 400, 200])).await;
    for time in [-9, -5, -4, -3, -2, -1, 150, 500] {
        talk.each(&format!("at {time}"), |_| topic.list_offset(time)).await;
    }
    talk.once("read committed", topic.list_offset(LATEST).with_isolation_level(1)).await;
    talk.each("missing topic", |_| MISSING.list_offset(LATEST)).await;
    let (mut twice, mut later) = (topic.list_offset(LATEST), topic.list_offset(LATEST));
    twice.topics.extend(twice.topics.clone());
    talk.once("twice", twice).await;
    later.topics[0].partitions[0].current_leader_epoch = 5;
    talk.once("later epoch", later).await;
    talk.turn_to(2).await;
    talk.each("follower", |_| topic.list_offset(EARLIEST)).await;
}
