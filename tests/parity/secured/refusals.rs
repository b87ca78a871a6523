//! The authorization errors of every API, for three users: `nobody` has no permissions, `viewer` may only describe, and
//! `member` may use groups and transactional ids but no topic.

use super::acls::*;
use super::probes::ProbeTarget;
use crate::client::ParityClient;
use crate::requests::MISSING_TOPIC;

pub async fn run(client: &mut ParityClient) {
    let target = ProbeTarget::set_up(client).await;
    let viewer_acls = [TOPIC, GROUP, TRANSACTIONAL_ID]
        .map(|resource_type| allow("viewer", DESCRIBE, resource_type, target.topic.name));
    let member_acls = [(READ, GROUP), (WRITE, TRANSACTIONAL_ID)]
        .map(|(operation, resource_type)| allow("member", operation, resource_type, "*"));
    client.call_unrecorded(3, &create_acls(&[&viewer_acls[..], &member_acls].concat())).await;
    wait_for_acl_count(client, 6).await;

    client.log_in(Some("nobody")).await;
    target.probe_all(client, "nobody").await;
    let absent = ProbeTarget { topic: MISSING_TOPIC, ..target };
    absent.probe_partitions(client, "nobody, in vain").await;
    absent.probe_topics(client, "nobody, in vain").await;

    client.log_in(Some("viewer")).await;
    target.probe_partitions(client, "viewer").await;
    target.probe_topics(client, "viewer").await;
    target.probe_membership(client, "viewer").await;
    target.probe_offsets(client, "viewer").await;
    target.probe_share_groups(client, "viewer").await;
    target.probe_transactions(client, "viewer").await;

    client.log_in(Some("member")).await;
    target.probe_offsets(client, "member").await;
    target.probe_topics_in_transactions(client, "member").await;
}
