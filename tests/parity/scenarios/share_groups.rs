//! Membership of a share group (KIP-932), and describing, listing and deleting one.

use floodmark_wire::text;
use kafka_protocol::messages::*;

use super::classic_groups::ClassicGroupMember;
use super::committed_offsets::{delete_groups, delete_offsets, describe_group};
use super::consumer_groups::{ConsumerProtocolMember, describe_consumer_group};
use super::streams_groups::{StreamsMember, describe_streams_group, reading};
use crate::client::ParityClient;
use crate::requests::*;
use crate::share_consumer::*;

/// The member epoch with which a member leaves.
pub const LEAVE: i32 = -1;
/// The FindCoordinator key type of a share partition's state.
const SHARE_KEY: i8 = 2;

pub async fn run(client: &mut ParityClient) {
    let topic = client.create_topic("tasks", 1, &[]).await;
    client.connect_to_group_coordinator().await;
    refusals(client, topic).await;
    first_assignment(client, topic).await;
    membership(client, topic).await;
    consumer_apis(client, topic).await;
    other_kinds(client, topic).await;
    state_coordinator(client, topic).await;
    client.connect_to(client.node % 3 + 1).await;
    client.record_latest("heartbeat elsewhere", ShareConsumer::new("crew", "a", topic).join()).await;
    client.record_latest("describe elsewhere", describe_share_group("crew")).await;
}

async fn refusals(client: &mut ParityClient, topic: TestTopic) {
    let member = ShareConsumer::new("fussy", "a", topic);
    let refused = [
        ("no group id", member.join().with_group_id(text(""))),
        ("blank group id", member.join().with_group_id(text(" "))),
        ("no member id", member.join().with_member_id(text(""))),
        ("long member id", member.join().with_member_id(text(&"m".repeat(37)))),
        ("empty rack", member.join().with_rack_id(Some(text("")))),
        ("no subscription", member.heartbeat(0)),
        ("empty subscription", member.join().with_subscribed_topic_names(Some(Vec::new()))),
        ("odd epoch", member.heartbeat(-2)),
        ("heartbeat to no group", member.heartbeat(1)),
        ("leave no group", member.heartbeat(LEAVE)),
    ];
    for (step, request) in refused {
        client.record_latest(step, request).await;
    }
    client.record_latest("describe no group", describe_share_group("nobody")).await;
    client.record_latest("describe no id", describe_share_group("")).await;
}

async fn first_assignment(client: &mut ParityClient, topic: TestTopic) {
    let member = ShareConsumer::new("new-crew", "a", topic);
    client.record_latest("the first join", member.join()).await;
    client.join_share_group(member, 1).await;
    client.record_latest("a missing topic", ShareConsumer::new("idle-crew", "a", MISSING_TOPIC).join()).await;
    client.record_latest("describe with a missing topic", describe_share_group("idle-crew")).await;
}

/// The topic has one partition, which every member gets, so that the choice of an assignor does not show.
async fn membership(client: &mut ParityClient, topic: TestTopic) {
    client.create_share_group("crew", topic, &[0]).await;
    client.record_latest("describe before any member", describe_share_group("crew")).await;
    let a = ShareConsumer::new("crew", "a", topic);
    let b = ShareConsumer::new("crew", "b", topic);
    let first_epoch = client.record_latest("a joins", a.join()).await.member_epoch;
    client.record_latest("nothing has changed", a.heartbeat(first_epoch)).await;
    client.record_latest("the same subscription", a.join().with_member_epoch(first_epoch)).await;
    client.record_latest("b joins", b.join().with_rack_id(Some(text("east")))).await;
    client.record_latest("describe while a is behind", describe_share_group("crew")).await;
    let epoch = client.record_latest("a catches up", a.heartbeat(first_epoch)).await.member_epoch;
    client.record_latest("a missed the reply", a.heartbeat(first_epoch)).await;
    client.record_latest("later epoch", a.heartbeat(99)).await;
    client.record_latest("stranger", ShareConsumer::new("crew", "c", topic).heartbeat(epoch)).await;
    client.record_latest("a stranger leaves", ShareConsumer::new("crew", "c", topic).heartbeat(LEAVE)).await;
    client.record_latest("describe", describe_share_group("crew").with_include_authorized_operations(true)).await;
    let list = ListGroupsRequest::default().with_types_filter(vec![text("share")]);
    client.record_latest("list", list.clone()).await;
    client.record_latest("delete with members", delete_groups(&["crew"])).await;

    client.record_latest("b leaves", b.heartbeat(LEAVE)).await;
    let epoch = client.record_latest("a joins again", a.join()).await.member_epoch;
    client.record_latest("a unsubscribes", a.heartbeat(epoch).with_subscribed_topic_names(Some(Vec::new()))).await;
    client.record_latest("a leaves", a.heartbeat(LEAVE)).await;
    client.record_latest("describe when empty", describe_share_group("crew")).await;
    client.record_latest("list the empty", list.with_states_filter(vec![text("Empty")])).await;
    client.record_latest("delete when empty", delete_groups(&["crew"])).await;
    client.record_latest("describe when deleted", describe_share_group("crew")).await;
    client.record_latest("offsets when deleted", describe_share_offsets("crew", Some((topic, &[0])))).await;
}

/// The APIs of the other kinds of group, sent to a share group that has a member and to one that is empty.
async fn consumer_apis(client: &mut ParityClient, topic: TestTopic) {
    client.create_share_group("empty-crew", topic, &[0]).await;
    for group in ["new-crew", "empty-crew"] {
        let step = |what| format!("{group}: {what}");
        let classic = ClassicGroupMember { id: text("a"), ..ClassicGroupMember::new(group, topic) };
        client.record_versions(&step("commit"), 8..=9, |_| topic.commit(group, 1)).await;
        client.record_at(&step("fetch offsets"), 9, fetch_offsets(group, Some(topic), 9)).await;
        client.record_at(&step("fetch all offsets"), 9, fetch_offsets(group, None, 9)).await;
        client.record_latest(&step("delete offsets"), delete_offsets(group, &[topic])).await;
        client.record_at(&step("classic join"), 3, ClassicGroupMember::new(group, topic).join()).await;
        client.record_latest(&step("classic sync"), classic.sync(&[0])).await;
        client.record_latest(&step("classic heartbeat"), classic.heartbeat()).await;
        client.record_at(&step("classic leave"), 5, classic.leave(5)).await;
        client.record_versions(&step("classic describe"), 5..=6, |_| describe_group(group)).await;
        client.record_latest(&step("consumer join"), ConsumerProtocolMember::new(group, "c", topic).join()).await;
        client.record_latest(&step("consumer describe"), describe_consumer_group(group)).await;
        let thread = StreamsMember::new(group, "s", vec![reading("0", &[topic.name])]);
        client.record_latest(&step("streams join"), thread.join()).await;
        client.record_latest(&step("streams describe"), describe_streams_group(group)).await;
    }
}

/// The APIs of share groups, sent to a consumer group and to a group that only has committed offsets.
async fn other_kinds(client: &mut ParityClient, topic: TestTopic) {
    client.call_unrecorded(1, &ConsumerProtocolMember::new("readers", "c", topic).join()).await;
    client.call_unrecorded(9, &topic.commit("bookmarks", 0)).await;
    for group in ["readers", "bookmarks"] {
        let step = |what| format!("{group}: {what}");
        client.record_latest(&step("join"), ShareConsumer::new(group, "a", topic).join()).await;
        client.record_latest(&step("describe"), describe_share_group(group)).await;
        client.record_latest(&step("offsets"), describe_share_offsets(group, Some((topic, &[0])))).await;
        client.record_latest(&step("all offsets"), describe_share_offsets(group, None)).await;
        client.record_latest(&step("alter offsets"), alter_share_offsets(group, topic, &[(0, 0)])).await;
        client.record_latest(&step("delete offsets"), delete_share_offsets(group, &[topic])).await;
    }
}

/// Only Kafka's brokers look for the coordinator of a share partition's state.
async fn state_coordinator(client: &mut ParityClient, topic: TestTopic) {
    let find =
        |key: &str| FindCoordinatorRequest::default().with_key_type(SHARE_KEY).with_coordinator_keys(vec![text(key)]);
    client.record_versions("state coordinator of an odd key", 5..=6, |_| find(topic.name)).await;
    let mut response = client.call_unrecorded(6, &find("crew:AAAAAAAAAAAAAAAAAAAABw:0")).await;
    // Any node may be the coordinator.
    response.coordinators[0].node_id.0 = response.coordinators[0].node_id.0.signum();
    client.record_response::<FindCoordinatorRequest>("state coordinator", 6, &response);
}
