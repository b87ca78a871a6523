//! The permissions that a share group's topics need. `alice` may do anything with the group, and only describe its
//! topic. `member` may do anything with the group, and nothing with its topic.

use super::acls::*;
use crate::client::ParityClient;
use crate::requests::*;
use crate::scenarios::share_groups::LEAVE;
use crate::share_consumer::*;

const GROUP_ID: &str = "clerks";

pub async fn run(client: &mut ParityClient) {
    client.log_in(Some("admin")).await;
    let topic = client.create_topic("claims", 1, &[]).await;
    client.produce_unrecorded(topic, batch(&[1])).await;
    let acls = [
        allow("alice", READ, GROUP, GROUP_ID),
        allow("alice", DELETE, GROUP, GROUP_ID),
        allow("alice", DESCRIBE, TOPIC, topic.name),
        allow("member", DELETE, GROUP, GROUP_ID),
    ];
    add_acls(client, &acls).await;
    client.create_share_group(GROUP_ID, topic, &[0]).await;

    for user in ["alice", "member"] {
        let step = |what| format!("{user}: {what}");
        let consumer = ShareConsumer::new(GROUP_ID, user, topic);
        client.log_in(Some(user)).await;
        client.record_latest(&step("offsets"), describe_share_offsets(GROUP_ID, Some((topic, &[0])))).await;
        client.record_latest(&step("all offsets"), describe_share_offsets(GROUP_ID, None)).await;
        client.record_latest(&step("alter offsets"), alter_share_offsets(GROUP_ID, topic, &[(0, 1)])).await;
        client.record_latest(&step("delete offsets"), delete_share_offsets(GROUP_ID, &[topic])).await;
        client.record_latest(&step("join"), consumer.join()).await;
        client.record_latest(&step("describe"), describe_share_group(GROUP_ID)).await;
        let mut session = ShareSession::connect(client).await;
        session.record_failed_fetch(client, &step("fetch"), consumer.fetch()).await;
        session.record_acknowledge(client, &step("acknowledge"), consumer.acknowledge(&[(0, 0, &[ACCEPT])])).await;
        let request = consumer.fetch_acknowledging(&[(0, 0, &[ACCEPT])]);
        session.record_failed_fetch(client, &step("acknowledge in a fetch"), request).await;
    }
    client
        .record_latest("member: leave for alice", ShareConsumer::new(GROUP_ID, "alice", topic).heartbeat(LEAVE))
        .await;
}
