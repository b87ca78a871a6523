//! Every API, for users who may do nothing, may only look, or lack one of several permissions.

use super::acls::*;
use super::probes::Target;
use crate::requests::MISSING;
use crate::talk::Talk;

pub async fn run(talk: &mut Talk) {
    let target = Target::set_up(talk).await;
    let looking = [TOPIC, GROUP, TRANSACTIONAL_ID].map(|kind| allow("viewer", DESCRIBE, kind, target.topic.name));
    let taking_part = [(READ, GROUP), (WRITE, TRANSACTIONAL_ID)].map(|(may, kind)| allow("member", may, kind, "*"));
    talk.quietly(3, &create_acls(&[&looking[..], &taking_part].concat())).await;
    until_count(talk, 6).await;

    talk.log_in(Some("nobody")).await;
    target.probe_all(talk, "nobody").await;
    let absent = Target { topic: MISSING, ..target };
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
