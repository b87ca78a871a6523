//! The classic group protocol: JoinGroup, SyncGroup, Heartbeat and LeaveGroup.

use bytes::{BufMut, Bytes};
use floodmark_wire::{PutExt, text};
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::StrBytes;

use super::committed_offsets::{delete_groups, delete_offsets, describe_group};
use crate::client::ParityClient;
use crate::requests::*;

const REBALANCE_IN_PROGRESS: i16 = 27;

/// What a member of a classic group puts in its requests.
#[derive(Clone)]
pub struct ClassicGroupMember {
    pub group: GroupId,
    pub topic: TestTopic,
    pub id: StrBytes,
    pub instance_id: Option<StrBytes>,
    pub generation: i32,
}

impl ClassicGroupMember {
    pub fn new(group: &str, topic: TestTopic) -> Self {
        Self { group: text(group), topic, id: text(""), instance_id: None, generation: -1 }
    }

    pub fn join(&self) -> JoinGroupRequest {
        // The consumer protocol's subscription: version 0, one topic, and null user data.
        let mut subscription = vec![0, 0, 0, 0, 0, 1];
        subscription.put_string(self.topic.name);
        subscription.put_i32(-1);
        JoinGroupRequest::default()
            .with_group_id(self.group.clone())
            .with_member_id(self.id.clone())
            .with_group_instance_id(self.instance_id.clone())
            .with_session_timeout_ms(60_000)
            .with_rebalance_timeout_ms(60_000)
            .with_protocol_type(text("consumer"))
            .with_protocols(vec![
                JoinGroupRequestProtocol::default().with_name(text("range")).with_metadata(subscription.into()),
            ])
    }

    /// Joins the group, records the response, and keeps the member id and the generation. From v4, a dynamic member
    /// without an id first sends a JoinGroup that only gets it one.
    pub async fn record_join(&mut self, client: &mut ParityClient, step: &str, version: i16) {
        if version >= 4 && self.id.is_empty() && self.instance_id.is_none() {
            self.id = client.record_at(&format!("{step}, with no id"), version, self.join()).await.member_id;
        }
        let joined = client.record_at(step, version, self.join()).await;
        self.id = joined.member_id;
        self.generation = joined.generation_id;
    }

    /// A SyncGroup in which this member, if it is the group leader, assigns `partitions` to itself.
    pub fn sync(&self, partitions: &[i32]) -> SyncGroupRequest {
        // The consumer protocol's assignment: version 0, one topic with its partitions, and null user data.
        let mut assignment = vec![0, 0, 0, 0, 0, 1];
        assignment.put_string(self.topic.name);
        assignment.put_i32(partitions.len() as i32);
        for &partition in partitions {
            assignment.put_i32(partition);
        }
        assignment.put_i32(-1);
        let own_assignment = SyncGroupRequestAssignment::default()
            .with_member_id(self.id.clone())
            .with_assignment(Bytes::from(assignment));
        SyncGroupRequest::default()
            .with_group_id(self.group.clone())
            .with_member_id(self.id.clone())
            .with_group_instance_id(self.instance_id.clone())
            .with_generation_id(self.generation)
            .with_protocol_type(Some(text("consumer")))
            .with_protocol_name(Some(text("range")))
            .with_assignments(vec![own_assignment])
    }

    pub fn heartbeat(&self) -> HeartbeatRequest {
        let request = HeartbeatRequest::default().with_group_id(self.group.clone()).with_member_id(self.id.clone());
        request.with_generation_id(self.generation).with_group_instance_id(self.instance_id.clone())
    }

    pub fn commit(&self) -> OffsetCommitRequest {
        let request = self.topic.commit(&self.group, 5).with_member_id(self.id.clone());
        request.with_generation_id_or_member_epoch(self.generation).with_group_instance_id(self.instance_id.clone())
    }

    pub fn leave(&self, version: i16) -> LeaveGroupRequest {
        let identity =
            MemberIdentity::default().with_member_id(self.id.clone()).with_group_instance_id(self.instance_id.clone());
        match LeaveGroupRequest::default().with_group_id(self.group.clone()) {
            request if version < 3 => request.with_member_id(self.id.clone()),
            request => request.with_members(vec![identity]),
        }
    }

    /// Records the responses to a Heartbeat, a SyncGroup and an OffsetCommit that the coordinator should refuse. `who`
    /// goes into the step labels.
    async fn record_refusals(&self, client: &mut ParityClient, who: &str) {
        client.record_latest(&format!("heartbeat of {who}"), self.heartbeat()).await;
        client.record_latest(&format!("sync of {who}"), self.sync(&[])).await;
        client.record_latest(&format!("commit of {who}"), self.commit()).await;
    }
}

pub async fn run(client: &mut ParityClient) {
    let topic = client.create_topic("classic", 2, &[]).await;
    client.connect_to_group_coordinator().await;
    for version in 0..=9 {
        let mut member = ClassicGroupMember::new(&format!("life-{version}"), topic);
        let capped_at = |max: i16| version.min(max);
        member.record_join(client, "join", version).await;
        client.record_at(&format!("sync after v{version}"), capped_at(5), member.sync(&[0, 1])).await;
        client.record_at(&format!("heartbeat after v{version}"), capped_at(4), member.heartbeat()).await;
        client.record_at(&format!("leave after v{version}"), capped_at(5), member.leave(version)).await;
        client.record_at(&format!("leave again after v{version}"), capped_at(5), member.leave(version)).await;
        client.call_unrecorded(2, &delete_groups(&[&member.group])).await;
    }
    refusals(client, topic).await;
    rebalance(client, topic).await;
    static_members(client, topic).await;
    other_protocol_type(client, topic).await;
}

async fn refusals(client: &mut ParityClient, topic: TestTopic) {
    let mut member = ClassicGroupMember::new("strict", topic);
    let in_missing_group =
        ClassicGroupMember { id: text("m"), generation: 1, ..ClassicGroupMember::new("nobody", topic) };
    client.record_all_versions("short session", |_| member.join().with_session_timeout_ms(1)).await;
    client.record_all_versions("join with no group id", |_| ClassicGroupMember::new("", topic).join()).await;
    client.record_all_versions("join no group with an id", |_| in_missing_group.join()).await;
    client.record_all_versions("leave no group", |version| in_missing_group.leave(version)).await;
    let request = ClassicGroupMember::new("void", topic).join().with_protocols(Vec::new());
    client.record_latest("join with no protocol", request).await;
    in_missing_group.record_refusals(client, "no group").await;
    member.record_join(client, "join strict", 9).await;
    client.retry_until(6, &describe_group("strict"), |response| response.groups[0].error_code == 0).await;
    client.record_latest("describe before the sync", describe_group("strict")).await;
    client.record_latest("heartbeat before the sync", member.heartbeat()).await;
    client.record_latest("commit before the sync", member.commit()).await;
    client.record_latest("sync another protocol", member.sync(&[]).with_protocol_name(Some(text("other")))).await;
    client.call_unrecorded(5, &member.sync(&[0])).await;
    client.record_all_versions("describe", |_| describe_group("strict")).await;
    let request = ClassicGroupMember::new("strict", topic).join().with_protocol_type(text("connect"));
    client.record_latest("join with another type", request).await;
    ClassicGroupMember { generation: 9, ..member.clone() }.record_refusals(client, "another generation").await;
    ClassicGroupMember { id: text("m"), ..member.clone() }.record_refusals(client, "a stranger").await;
    client.record_latest("commit from outside", topic.commit("strict", 1)).await;
    client.record_latest("commit", member.commit()).await;
    client.record_latest("delete what it reads", delete_offsets("strict", &[topic])).await;
    client.record_latest("delete with a member", delete_groups(&["strict"])).await;
    let list = |state, group_type| {
        ListGroupsRequest::default().with_states_filter(vec![text(state)]).with_types_filter(vec![text(group_type)])
    };
    client.record_latest("list stable", list("stable", "Classic")).await;
    client.record_latest("list by an odd state", list("odd", "classic")).await;
    client.record_latest("list another type", list("Stable", "consumer")).await;
    client.call_unrecorded(5, &member.leave(5)).await;
    client.record_latest("describe when empty", describe_group("strict")).await;
    client.record_latest("delete when empty", delete_groups(&["strict"])).await;
}

async fn rebalance(client: &mut ParityClient, topic: TestTopic) {
    let mut first = ClassicGroupMember::new("pair", topic);
    let mut second = ClassicGroupMember::new("pair", topic);
    first.record_join(client, "first of two", 9).await;
    client.call_unrecorded(5, &first.sync(&[0, 1])).await;
    second.id = client.call_unrecorded(9, &second.join()).await.member_id;
    let mut waiting = client.open_connection(client.node).await;
    let sent = waiting.send(&second.join(), 9).await.unwrap();
    client.retry_until(4, &first.heartbeat(), |response| response.error_code == REBALANCE_IN_PROGRESS).await;
    client.record_latest("describe in a rebalance", describe_group("pair")).await;
    client.record_latest("commit in a rebalance", first.commit()).await;
    client.record_latest("sync in a rebalance", first.sync(&[])).await;
    first.record_join(client, "leader joins again", 9).await;
    let joined = waiting.receive::<JoinGroupRequest>(9, sent).await.unwrap();
    client.record_response::<JoinGroupRequest>("second of two", 9, &joined);
    second.generation = joined.generation_id;
    client.call_unrecorded(5, &first.sync(&[0])).await;
    client.record_latest("sync with nothing assigned", second.sync(&[1])).await;
    second.record_join(client, "follower joins again", 9).await;
    client.record_latest("no rebalance for that", first.heartbeat()).await;
    client.call_unrecorded(5, &second.leave(5)).await;
    client.record_latest("rebalance after a leave", first.heartbeat()).await;
}

async fn static_members(client: &mut ParityClient, topic: TestTopic) {
    for version in [5, 9] {
        let fresh = ClassicGroupMember {
            instance_id: Some(text("box")),
            ..ClassicGroupMember::new(&format!("static-{version}"), topic)
        };
        let mut old = fresh.clone();
        let mut new = fresh.clone();
        let mut newest = fresh.clone();
        old.record_join(client, "static join", version).await;
        new.record_join(client, "static return before the sync", version).await;
        client.call_unrecorded(5, &new.sync(&[0])).await;
        newest.record_join(client, "static return when stable", version).await;
        client.record_latest(&format!("static sync after v{version}"), newest.sync(&[1])).await;
        new.record_refusals(client, &format!("a replaced member of v{version}")).await;
        client.record_at("join of a replaced member", version, new.join()).await;
        client.record_latest(&format!("leave of a replaced member of v{version}"), new.leave(5)).await;
        client.record_latest(&format!("removal by instance after v{version}"), fresh.leave(5)).await;
    }
}

async fn other_protocol_type(client: &mut ParityClient, topic: TestTopic) {
    let mut member = ClassicGroupMember::new("workers", topic);
    let joined = client.record_at("join as a worker", 3, member.join().with_protocol_type(text("connect"))).await;
    member.id = joined.member_id;
    member.generation = joined.generation_id;
    client.record_at("sync as a worker", 3, member.sync(&[0])).await;
    client.record_latest("describe workers", describe_group("workers")).await;
    client.record_latest("delete offsets of workers", delete_offsets("workers", &[topic])).await;
}
