//! A live group that migrates from the classic protocol to the consumer protocol, and back.

use floodmark_wire::text;

use super::{classic_groups, committed_offsets, consumer_groups};
use crate::client::ParityClient;

pub async fn run(client: &mut ParityClient) {
    let topic = client.create_topic("migrated", 2, &[]).await;
    client.connect_to_group_coordinator().await;
    let mut old = classic_groups::ClassicGroupMember::new("moving", topic);
    let mut new = consumer_groups::ConsumerProtocolMember::new("moving", "z", topic);
    old.record_join(client, "classic join", 9).await;
    client.call_unrecorded(5, &old.sync(&[0, 1])).await;
    client.record_latest("heartbeat to a classic group", new.heartbeat().with_member_epoch(1)).await;
    new.record_heartbeat(client, "upgrade", consumer_groups::ConsumerProtocolMember::join).await;
    client.record_latest("describe the upgraded", consumer_groups::describe_consumer_group("moving")).await;
    client.record_latest("classic member is told", old.heartbeat()).await;
    client.record_latest("classic commit", old.commit()).await;
    client.record_latest("classic sync too early", old.sync(&[])).await;
    old.record_join(client, "classic join again", 9).await;
    client.record_latest("classic sync", old.sync(&[])).await;
    client.record_latest("classic heartbeat", old.heartbeat()).await;
    new.record_heartbeat(client, "new member gets its share", consumer_groups::ConsumerProtocolMember::heartbeat).await;
    let behind = classic_groups::ClassicGroupMember { generation: 1, ..old.clone() };
    client.record_latest("classic heartbeat of an old generation", behind.heartbeat()).await;
    client.record_latest("classic join with another type", old.join().with_protocol_type(text("connect"))).await;

    client.record_latest("downgrade", new.heartbeat().with_member_epoch(-1)).await;
    client.record_latest("describe the downgraded", committed_offsets::describe_group("moving")).await;
    client.record_latest("heartbeat after the downgrade", old.heartbeat()).await;
    old.record_join(client, "join after the downgrade", 9).await;
    client.call_unrecorded(5, &old.leave(5)).await;
    new.record_heartbeat(client, "an empty classic group changes", consumer_groups::ConsumerProtocolMember::join).await;
    client.call_unrecorded(1, &new.heartbeat().with_member_epoch(-1)).await;
    classic_groups::ClassicGroupMember::new("moving", topic)
        .record_join(client, "an empty consumer group changes", 9)
        .await;
    client.record_latest("offsets have stayed", crate::requests::fetch_offsets("moving", None, 9)).await;

    let worker = consumer_groups::ConsumerProtocolMember::new("workers", "a", topic);
    client.record_latest("upgrade a group of another type", worker.join()).await;
}
