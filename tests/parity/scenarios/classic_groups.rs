//! The classic group protocol.

use bytes::{BufMut, Bytes};
use floodmark_wire::{PutExt, text};
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::StrBytes;

use super::committed_offsets::{delete_groups, delete_offsets, describe};
use crate::requests::*;
use crate::talk::Talk;

const REBALANCE_IN_PROGRESS: i16 = 27;

#[derive(Clone)]
pub struct Member {
    pub group: GroupId,
    pub topic: Topic,
    pub id: StrBytes,
    pub instance: Option<StrBytes>,
    pub generation: i32,
}

impl Member {
    pub fn new(group: &str, topic: Topic) -> Self {
        Self { group: text(group), topic, id: text(""), instance: None, generation: -1 }
    }

    pub fn join(&self) -> JoinGroupRequest {
        let mut subscription = vec![0, 0, 0, 0, 0, 1];
        subscription.put_string(self.topic.name);
        subscription.put_i32(-1);
        JoinGroupRequest::default()
            .with_group_id(self.group.clone())
            .with_member_id(self.id.clone())
            .with_group_instance_id(self.instance.clone())
            .with_session_timeout_ms(60_000)
            .with_rebalance_timeout_ms(60_000)
            .with_protocol_type(text("consumer"))
            .with_protocols(vec![
                JoinGroupRequestProtocol::default().with_name(text("range")).with_metadata(subscription.into()),
            ])
    }

    /// From v4, a member that has no id is first given one.
    pub async fn enter(&mut self, talk: &mut Talk, step: &str, version: i16) {
        if version >= 4 && self.id.is_empty() && self.instance.is_none() {
            self.id = talk.ask(&format!("{step}, with no id"), version, self.join()).await.member_id;
        }
        let joined = talk.ask(step, version, self.join()).await;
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
            .with_group_instance_id(self.instance.clone())
            .with_generation_id(self.generation)
            .with_protocol_type(Some(text("consumer")))
            .with_protocol_name(Some(text("range")))
            .with_assignments(vec![own])
    }

    pub fn heartbeat(&self) -> HeartbeatRequest {
        let request = HeartbeatRequest::default().with_group_id(self.group.clone()).with_member_id(self.id.clone());
        request.with_generation_id(self.generation).with_group_instance_id(self.instance.clone())
    }

    pub fn commit(&self) -> OffsetCommitRequest {
        let request = self.topic.commit(&self.group, 5).with_member_id(self.id.clone());
        request.with_generation_id_or_member_epoch(self.generation).with_group_instance_id(self.instance.clone())
    }

    pub fn leave(&self, version: i16) -> LeaveGroupRequest {
        let identity =
            MemberIdentity::default().with_member_id(self.id.clone()).with_group_instance_id(self.instance.clone());
        match LeaveGroupRequest::default().with_group_id(self.group.clone()) {
            request if version < 3 => request.with_member_id(self.id.clone()),
            request => request.with_members(vec![identity]),
        }
    }

    async fn is_refused(&self, talk: &mut Talk, who: &str) {
        talk.once(&format!("heartbeat of {who}"), self.heartbeat()).await;
        talk.once(&format!("sync of {who}"), self.sync(&[])).await;
        talk.once(&format!("commit of {who}"), self.commit()).await;
    }
}

pub async fn run(talk: &mut Talk) {
    let topic = talk.topic("classic", 2, &[]).await;
    talk.turn_to_coordinator().await;
    for version in 0..=9 {
        let (mut member, newest) = (Member::new(&format!("life-{version}"), topic), |max: i16| version.min(max));
        member.enter(talk, "join", version).await;
        talk.ask(&format!("sync after v{version}"), newest(5), member.sync(&[0, 1])).await;
        talk.ask(&format!("heartbeat after v{version}"), newest(4), member.heartbeat()).await;
        talk.ask(&format!("leave after v{version}"), newest(5), member.leave(version)).await;
        talk.ask(&format!("leave again after v{version}"), newest(5), member.leave(version)).await;
        talk.quietly(2, &delete_groups(&[&member.group])).await;
    }
    refusals(talk, topic).await;
    rebalance(talk, topic).await;
    static_members(talk, topic).await;
    other_protocol_type(talk, topic).await;
}

async fn refusals(talk: &mut Talk, topic: Topic) {
    let (mut member, nowhere) =
        (Member::new("strict", topic), Member { id: text("m"), generation: 1, ..Member::new("nobody", topic) });
    talk.each("short session", |_| member.join().with_session_timeout_ms(1)).await;
    talk.each("join with no group id", |_| Member::new("", topic).join()).await;
    talk.each("join no group with an id", |_| nowhere.join()).await;
    talk.each("leave no group", |version| nowhere.leave(version)).await;
    talk.once("join with no protocol", Member::new("void", topic).join().with_protocols(Vec::new())).await;
    nowhere.is_refused(talk, "no group").await;
    member.enter(talk, "join strict", 9).await;
    talk.until(6, &describe("strict"), |reply| reply.groups[0].error_code == 0).await;
    talk.once("describe before the sync", describe("strict")).await;
    talk.once("heartbeat before the sync", member.heartbeat()).await;
    talk.once("commit before the sync", member.commit()).await;
    talk.once("sync another protocol", member.sync(&[]).with_protocol_name(Some(text("other")))).await;
    talk.quietly(5, &member.sync(&[0])).await;
    talk.each("describe", |_| describe("strict")).await;
    talk.once("join with another type", Member::new("strict", topic).join().with_protocol_type(text("connect"))).await;
    Member { generation: 9, ..member.clone() }.is_refused(talk, "another generation").await;
    Member { id: text("m"), ..member.clone() }.is_refused(talk, "a stranger").await;
    talk.once("commit from outside", topic.commit("strict", 1)).await;
    talk.once("commit", member.commit()).await;
    talk.once("delete what it reads", delete_offsets("strict", &[topic])).await;
    talk.once("delete with a member", delete_groups(&["strict"])).await;
    let list = |state, kind| {
        ListGroupsRequest::default().with_states_filter(vec![text(state)]).with_types_filter(vec![text(kind)])
    };
    talk.once("list stable", list("stable", "Classic")).await;
    talk.once("list by an odd state", list("odd", "classic")).await;
    talk.once("list another type", list("Stable", "consumer")).await;
    talk.quietly(5, &member.leave(5)).await;
    talk.once("describe when empty", describe("strict")).await;
    talk.once("delete when empty", delete_groups(&["strict"])).await;
}

async fn rebalance(talk: &mut Talk, topic: Topic) {
    let (mut first, mut second) = (Member::new("pair", topic), Member::new("pair", topic));
    first.enter(talk, "first of two", 9).await;
    talk.quietly(5, &first.sync(&[0, 1])).await;
    second.id = talk.quietly(9, &second.join()).await.member_id;
    let mut waiting = talk.another_connection(talk.node).await;
    let sent = waiting.send(&second.join(), 9).await.unwrap();
    talk.until(4, &first.heartbeat(), |reply| reply.error_code == REBALANCE_IN_PROGRESS).await;
    talk.once("describe in a rebalance", describe("pair")).await;
    talk.once("commit in a rebalance", first.commit()).await;
    talk.once("sync in a rebalance", first.sync(&[])).await;
    first.enter(talk, "leader joins again", 9).await;
    let joined = waiting.receive::<JoinGroupRequest>(9, sent).await.unwrap();
    talk.note::<JoinGroupRequest>("second of two", 9, &joined);
    second.generation = joined.generation_id;
    talk.quietly(5, &first.sync(&[0])).await;
    talk.once("sync with nothing assigned", second.sync(&[1])).await;
    second.enter(talk, "follower joins again", 9).await;
    talk.once("no rebalance for that", first.heartbeat()).await;
    talk.quietly(5, &second.leave(5)).await;
    talk.once("rebalance after a leave", first.heartbeat()).await;
}

async fn static_members(talk: &mut Talk, topic: Topic) {
    for version in [5, 9] {
        let fresh = Member { instance: Some(text("box")), ..Member::new(&format!("static-{version}"), topic) };
        let (mut old, mut new, mut newest) = (fresh.clone(), fresh.clone(), fresh.clone());
        old.enter(talk, "static join", version).await;
        new.enter(talk, "static return before the sync", version).await;
        talk.quietly(5, &new.sync(&[0])).await;
        newest.enter(talk, "static return when stable", version).await;
        talk.once(&format!("static sync after v{version}"), newest.sync(&[1])).await;
        new.is_refused(talk, &format!("a replaced member of v{version}")).await;
        talk.ask("join of a replaced member", version, new.join()).await;
        talk.once(&format!("leave of a replaced member of v{version}"), new.leave(5)).await;
        talk.once(&format!("removal by instance after v{version}"), fresh.leave(5)).await;
    }
}

async fn other_protocol_type(talk: &mut Talk, topic: Topic) {
    let mut member = Member::new("workers", topic);
    let joined = talk.ask("join as a worker", 3, member.join().with_protocol_type(text("connect"))).await;
    (member.id, member.generation) = (joined.member_id, joined.generation_id);
    talk.ask("sync as a worker", 3, member.sync(&[0])).await;
    talk.once("describe workers", describe("workers")).await;
    talk.once("delete offsets of workers", delete_offsets("workers", &[topic])).await;
}
