//! The classic group protocol.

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

    /// From v4, a member that has no id is first given one.
    pub async fn record_join(&mut self, talk: &mut ParityClient, step: &str, version: i16) {
        if version >= 4 && self.id.is_empty() && self.instance_id.is_none() {
            self.id = talk.record_at(&format!("{step}, with no id"), version, self.join()).await.member_id;
        }
        let joined = talk.record_at(step, version, self.join()).await;
        (self.id, self.generation) = (joined.member_id, joined.generation_id);
    }

    /// As the leader, it gives itself these partitions.
    pub fn sync(&self, partitions: &[i32]) -> SyncGroupRequest {
        let mut assignment = vec![0, 0, 0, 0, 0, 1];
        assignment.put_string(self.topic.name);
        [&[partitions.len() as i32], partitions, &[-1]]
            .concat()
            .into_iter()
            .for_each(|number| assignment.put_i32(number));
        let own = SyncGroupRequestAssignment::default()
            .with_member_id(self.id.clone())
            .with_assignment(Bytes::from(assignment));
        SyncGroupRequest::default()
            .with_group_id(self.group.clone())
            .with_member_id(self.id.clone())
            .with_group_instance_id(self.instance_id.clone())
            .with_generation_id(self.generation)
            .with_protocol_type(Some(text("consumer")))
            .with_protocol_name(Some(text("range")))
            .with_assignments(vec![own])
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

    async fn record_refusals(&self, talk: &mut ParityClient, who: &str) {
        talk.record_latest(&format!("heartbeat of {who}"), self.heartbeat()).await;
        talk.record_latest(&format!("sync of {who}"), self.sync(&[])).await;
        talk.record_latest(&format!("commit of {who}"), self.commit()).await;
    }
}

pub async fn run(talk: &mut ParityClient) {
    let topic = talk.create_topic("classic", 2, &[]).await;
    talk.connect_to_group_coordinator().await;
    for version in 0..=9 {
        let (mut member, newest) =
            (ClassicGroupMember::new(&format!("life-{version}"), topic), |max: i16| version.min(max));
        member.record_join(talk, "join", version).await;
        talk.record_at(&format!("sync after v{version}"), newest(5), member.sync(&[0, 1])).await;
        talk.record_at(&format!("heartbeat after v{version}"), newest(4), member.heartbeat()).await;
        talk.record_at(&format!("leave after v{version}"), newest(5), member.leave(version)).await;
        talk.record_at(&format!("leave again after v{version}"), newest(5), member.leave(version)).await;
        talk.call_unrecorded(2, &delete_groups(&[&member.group])).await;
    }
    refusals(talk, topic).await;
    rebalance(talk, topic).await;
    static_members(talk, topic).await;
    other_protocol_type(talk, topic).await;
}

async fn refusals(talk: &mut ParityClient, topic: TestTopic) {
    let (mut member, nowhere) = (
        ClassicGroupMember::new("strict", topic),
        ClassicGroupMember { id: text("m"), generation: 1, ..ClassicGroupMember::new("nobody", topic) },
    );
    talk.record_all_versions("short session", |_| member.join().with_session_timeout_ms(1)).await;
    talk.record_all_versions("join with no group id", |_| ClassicGroupMember::new("", topic).join()).await;
    talk.record_all_versions("join no group with an id", |_| nowhere.join()).await;
    talk.record_all_versions("leave no group", |version| nowhere.leave(version)).await;
    talk.record_latest(
        "join with no protocol",
        ClassicGroupMember::new("void", topic).join().with_protocols(Vec::new()),
    )
    .await;
    nowhere.record_refusals(talk, "no group").await;
    member.record_join(talk, "join strict", 9).await;
    talk.retry_until(6, &describe_group("strict"), |reply| reply.groups[0].error_code == 0).await;
    talk.record_latest("describe before the sync", describe_group("strict")).await;
    talk.record_latest("heartbeat before the sync", member.heartbeat()).await;
    talk.record_latest("commit before the sync", member.commit()).await;
    talk.record_latest("sync another protocol", member.sync(&[]).with_protocol_name(Some(text("other")))).await;
    talk.call_unrecorded(5, &member.sync(&[0])).await;
    talk.record_all_versions("describe", |_| describe_group("strict")).await;
    talk.record_latest(
        "join with another type",
        ClassicGroupMember::new("strict", topic).join().with_protocol_type(text("connect")),
    )
    .await;
    ClassicGroupMember { generation: 9, ..member.clone() }.record_refusals(talk, "another generation").await;
    ClassicGroupMember { id: text("m"), ..member.clone() }.record_refusals(talk, "a stranger").await;
    talk.record_latest("commit from outside", topic.commit("strict", 1)).await;
    talk.record_latest("commit", member.commit()).await;
    talk.record_latest("delete what it reads", delete_offsets("strict", &[topic])).await;
    talk.record_latest("delete with a member", delete_groups(&["strict"])).await;
    let list = |state, kind| {
        ListGroupsRequest::default().with_states_filter(vec![text(state)]).with_types_filter(vec![text(kind)])
    };
    talk.record_latest("list stable", list("stable", "Classic")).await;
    talk.record_latest("list by an odd state", list("odd", "classic")).await;
    talk.record_latest("list another type", list("Stable", "consumer")).await;
    talk.call_unrecorded(5, &member.leave(5)).await;
    talk.record_latest("describe when empty", describe_group("strict")).await;
    talk.record_latest("delete when empty", delete_groups(&["strict"])).await;
}

async fn rebalance(talk: &mut ParityClient, topic: TestTopic) {
    let (mut first, mut second) = (ClassicGroupMember::new("pair", topic), ClassicGroupMember::new("pair", topic));
    first.record_join(talk, "first of two", 9).await;
    talk.call_unrecorded(5, &first.sync(&[0, 1])).await;
    second.id = talk.call_unrecorded(9, &second.join()).await.member_id;
    let mut waiting = talk.open_connection(talk.node).await;
    let sent = waiting.send(&second.join(), 9).await.unwrap();
    talk.retry_until(4, &first.heartbeat(), |reply| reply.error_code == REBALANCE_IN_PROGRESS).await;
    talk.record_latest("describe in a rebalance", describe_group("pair")).await;
    talk.record_latest("commit in a rebalance", first.commit()).await;
    talk.record_latest("sync in a rebalance", first.sync(&[])).await;
    first.record_join(talk, "leader joins again", 9).await;
    let joined = waiting.receive::<JoinGroupRequest>(9, sent).await.unwrap();
    talk.record_response::<JoinGroupRequest>("second of two", 9, &joined);
    second.generation = joined.generation_id;
    talk.call_unrecorded(5, &first.sync(&[0])).await;
    talk.record_latest("sync with nothing assigned", second.sync(&[1])).await;
    second.record_join(talk, "follower joins again", 9).await;
    talk.record_latest("no rebalance for that", first.heartbeat()).await;
    talk.call_unrecorded(5, &second.leave(5)).await;
    talk.record_latest("rebalance after a leave", first.heartbeat()).await;
}

async fn static_members(talk: &mut ParityClient, topic: TestTopic) {
    for version in [5, 9] {
        let fresh = ClassicGroupMember {
            instance_id: Some(text("box")),
            ..ClassicGroupMember::new(&format!("static-{version}"), topic)
        };
        let (mut old, mut new, mut newest) = (fresh.clone(), fresh.clone(), fresh.clone());
        old.record_join(talk, "static join", version).await;
        new.record_join(talk, "static return before the sync", version).await;
        talk.call_unrecorded(5, &new.sync(&[0])).await;
        newest.record_join(talk, "static return when stable", version).await;
        talk.record_latest(&format!("static sync after v{version}"), newest.sync(&[1])).await;
        new.record_refusals(talk, &format!("a replaced member of v{version}")).await;
        talk.record_at("join of a replaced member", version, new.join()).await;
        talk.record_latest(&format!("leave of a replaced member of v{version}"), new.leave(5)).await;
        talk.record_latest(&format!("removal by instance after v{version}"), fresh.leave(5)).await;
    }
}

async fn other_protocol_type(talk: &mut ParityClient, topic: TestTopic) {
    let mut member = ClassicGroupMember::new("workers", topic);
    let joined = talk.record_at("join as a worker", 3, member.join().with_protocol_type(text("connect"))).await;
    (member.id, member.generation) = (joined.member_id, joined.generation_id);
    talk.record_at("sync as a worker", 3, member.sync(&[0])).await;
    talk.record_latest("describe workers", describe_group("workers")).await;
    talk.record_latest("delete offsets of workers", delete_offsets("workers", &[topic])).await;
}
