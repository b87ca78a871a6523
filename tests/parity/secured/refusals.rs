//! Every API, for users who may do nothing, may only look, or lack one of several permissions.

use super::acls::*;
use super::probes::ProbeTarget;
use crate::client::ParityClient;
use crate::requests::MISSING_TOPIC;

pub async fn run(talk: &mut ParityClient) {
    let target = ProbeTarget::set_up(talk).await;
    let looking = [TOPIC, GROUP, TRANSACTIONAL_ID].map(|kind| allow("viewer", DESCRIBE, kind, target.topic.name));
    let taking_part = [(READ, GROUP), (WRITE, TRANSACTIONAL_ID)].map(|(may, kind)| allow("member", may, kind, "*"));
    talk.call_unrecorded(3, &create_acls(&[&looking[..], &taking_part].concat())).await;
    wait_for_acl_count(talk, 6).await;

    talk.log_in(Some("nobody")).await;
    target.probe_all(talk, "nobody").await;
    let absent = ProbeTarget { topic: MISSING_TOPIC, ..target };
    absent.probe_partitions(talk, "nobody, in vain").await;
    absent.probe_topics(talk, "nobody, in vain").await;

    talk.log_in(Some("viewer")).await;
    target.probe_partitions(talk, "viewer").await;
    target.probe_topics(talk, "viewer").await;
    target.probe_membership(talk, "viewer").await;
    target.probe_offsets(talk, "viewer").await;
    target.probe_transactions(talk, "viewer").await;

    talk.log_in(Some("member")).await;
    target.probe_offsets(talk, "member").await;
    target.probe_topics_in_transactions(talk, "member").await;
}
