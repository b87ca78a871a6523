//! The permissions that a streams group's topics need. `alice` may use the group, and describe but not create its
//! topics. `member` may use any group, and no topic.

use super::acls::*;
use crate::client::ParityClient;
use crate::scenarios::streams_groups::{StreamsMember, describe_streams_group, internal_topic, reading};

pub async fn run(client: &mut ParityClient) {
    client.log_in(Some("admin")).await;
    client.create_topic("sales", 1, &[]).await;
    let acls = [(READ, GROUP, "totals"), (DESCRIBE, TOPIC, "sales"), (DESCRIBE, TOPIC, "totals-log")]
        .map(|(operation, resource_type, name)| allow("alice", operation, resource_type, name));
    add_acls(client, &acls).await;
    client.connect_to_group_coordinator().await;

    let subtopology = reading("0", &["sales"]).with_state_changelog_topics(vec![internal_topic("totals-log")]);
    let member = StreamsMember::new("totals", "a", vec![subtopology]);
    client.log_in(Some("alice")).await;
    client.record_latest("join", member.join()).await;
    client.record_latest("the changelog is still missing", member.join()).await;
    client.record_latest("describe", describe_streams_group("totals")).await;
    client.log_in(Some("member")).await;
    client.record_all_versions("describe without the topics", |_| describe_streams_group("totals")).await;
}
