//! The consumer protocol of KIP-848.

use floodmark_wire::text;
use kafka_protocol::messages::consumer_group_heartbeat_request::TopicPartitions;
use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::*;

use super::committed_offsets::{self, delete_groups, delete_offsets};
use crate::requests::*;
use crate::talk::Talk;

/// It asks for the range assignor, which leaves no choice of who gets what.
#[derive(Clone)]
pub struct Member {
    group: &'static str,
    id: &'static str,
    topic: Topic,
    pub epoch: i32,
}

impl Member {
    pub fn new(group: &'static str, id: &'static str, topic: Topic) -> Self {
        Self { group, id, topic, epoch: 0 }
    }

    pub fn beat(&self) -> ConsumerGroupHeartbeatRequest {
        let request = ConsumerGroupHeartbeatRequest::default().with_group_id(text(self.group));
        request.with_member_id(text(self.id)).with_member_epoch(self.epoch)
    }

    pub fn join(&self) -> ConsumerGroupHeartbeatRequest {
        let request = self
            .beat()
            .with_member_epoch(0)
            .with_rebalance_timeout_ms(60_000)
            .with_server_assignor(Some(text("range")));
        request.with_subscribed_topic_names(Some(vec![text(self.topic.name)])).with_topic_partitions(Some(Vec::new()))
    }

    pub fn owning(&self, partitions: &[i32]) -> ConsumerGroupHeartbeatRequest {
        let owned = TopicPartitions::default().with_topic_id(self.topic.id).with_partitions(partitions.to_vec());
        self.beat().with_topic_partitions(Some(vec![owned]))
    }

    pub async fn say(
        &mut self,
        talk: &mut Talk,
        step: &str,
        request: impl FnOnce(&Self) -> ConsumerGroupHeartbeatRequest,
    ) {
        self.epoch = talk.once(step, request(self)).await.member_epoch;
    }

    fn commit(&self, epoch: i32) -> OffsetCommitRequest {
        self.topic.commit(self.group, 5).with_member_id(text(self.id)).with_generation_id_or_member_epoch(epoch)
    }

    fn fetch_offsets(&self, epoch: i32) -> OffsetFetchRequest {
        let mut request = fetch_offsets(self.group, None, 9);
        (request.groups[0].member_id, request.groups[0].member_epoch) = (Some(text(self.id)), epoch);
        request
    }
}

pub fn describe(id: &str) -> ConsumerGroupDescribeRequest {
    ConsumerGroupDescribeRequest::default().with_group_ids(vec![text(id)])
}

pub async fn run(talk: &mut Talk) {
    let topic = talk.topic("shared", 2, &[]).await;
    talk.turn_to_coordinator().await;
    refusals(talk, topic).await;
    handover(talk, topic).await;
    static_members(talk, topic).await;
    patterns(talk, topic).await;
    talk.turn_to(talk.node % 3 + 1).await;
    talk.once("heartbeat elsewhere", Member::new("two", "a", topic).join()).await;
    talk.once("describe elsewhere", describe("two")).await;
}

async fn refusals(talk: &mut Talk, topic: Topic) {
    let member = Member::new("picky", "a", topic);
    let refused = [
        ("no group id", member.join().with_group_id(text(""))),
        ("no member id", member.join().with_member_id(text(""))),
        ("empty instance id", member.join().with_instance_id(Some(text("")))),
        ("empty rack", member.join().with_rack_id(Some(text("")))),
        ("no rebalance timeout", member.join().with_rebalance_timeout_ms(-1)),
        ("no list of partitions", member.join().with_topic_partitions(None)),
        ("no subscription", member.join().with_subscribed_topic_names(None)),
        ("unknown assignor", member.join().with_server_assignor(Some(text("odd")))),
        ("bad pattern", member.join().with_subscribed_topic_regex(Some(text("(")))),
        ("away with no instance", member.beat().with_member_epoch(-2)),
        ("odd epoch", member.beat().with_member_epoch(-3)),
        ("heartbeat to no group", member.beat().with_member_epoch(1)),
        ("leave no group", member.beat().with_member_epoch(-1)),
    ];
    for (step, request) in refused {
        talk.once(step, request).await;
    }
    talk.each("describe no group", |_| describe("nobody")).await;
    talk.once("describe no id", describe("")).await;
    talk.once("describe a classic group", describe("workers")).await;
    talk.ask("be given an id", 0, member.join().with_member_id(text(""))).await;
}

async fn handover(talk: &mut Talk, topic: Topic) {
    let (mut a, mut b) = (Member::new("two", "a", topic), Member::new("two", "b", topic));
    a.say(talk, "a joins", Member::join).await;
    let first_epoch = a.epoch;
    a.say(talk, "a has all", |a| a.owning(&[0, 1])).await;
    talk.each("describe", |_| describe("two").with_include_authorized_operations(true)).await;
    b.say(talk, "b joins", |b| b.join().with_rack_id(Some(text("east")))).await;
    talk.once("describe while reconciling", describe("two")).await;
    a.say(talk, "a is to give one up", Member::beat).await;
    a.say(talk, "a has not yet", |a| a.owning(&[0, 1])).await;
    b.say(talk, "b waits", Member::beat).await;
    talk.once("a has, and misses the reply", a.owning(&[0])).await;
    talk.once("a claims too much in its old epoch", a.owning(&[0, 1])).await;
    a.say(talk, "a asks again in its old epoch", |a| a.owning(&[0])).await;
    b.say(talk, "b gets it", Member::beat).await;
    talk.once("later epoch", a.beat().with_member_epoch(99)).await;
    talk.once("stranger", a.beat().with_member_id(text("c"))).await;

    talk.each_of("commit", 8..=9, |_| a.commit(a.epoch)).await;
    talk.once("commit in an old epoch what it has kept", a.commit(first_epoch)).await;
    talk.once("commit in an old epoch what is another's", b.commit(first_epoch)).await;
    talk.once("commit in a later epoch", a.commit(99)).await;
    talk.once("commit from outside", topic.commit("two", 1)).await;
    talk.once("fetch offsets", a.fetch_offsets(a.epoch)).await;
    talk.once("fetch offsets in an old epoch", a.fetch_offsets(first_epoch)).await;
    talk.once("fetch offsets as a stranger", Member::new("two", "c", topic).fetch_offsets(1)).await;
    talk.once("delete what it reads", delete_offsets("two", &[topic])).await;
    talk.once("delete with members", delete_groups(&["two"])).await;
    talk.each_of("describe as a classic group", 5..=6, |_| committed_offsets::describe("two")).await;

    talk.once("b leaves", b.beat().with_member_epoch(-1)).await;
    talk.once("list", ListGroupsRequest::default().with_types_filter(vec![text("consumer")])).await;
    a.say(talk, "a has all again", Member::beat).await;
    a.say(talk, "a joins again", Member::join).await;
    a.say(talk, "a unsubscribes", |a| a.beat().with_subscribed_topic_names(Some(Vec::new()))).await;
    talk.once("a leaves", a.beat().with_member_epoch(-1)).await;
    talk.once("describe when empty", describe("two")).await;
    talk.once("delete when empty", delete_groups(&["two"])).await;
}

async fn static_members(talk: &mut Talk, topic: Topic) {
    let (mut old, mut new) = (Member::new("fixed", "old", topic), Member::new("fixed", "new", topic));
    let fixed = |request: ConsumerGroupHeartbeatRequest| request.with_instance_id(Some(text("box")));
    old.say(talk, "static join", |old| fixed(old.join())).await;
    talk.once("instance is taken", fixed(new.join())).await;
    talk.once("unknown instance", old.beat().with_instance_id(Some(text("other")))).await;
    talk.once("away", fixed(old.beat().with_member_epoch(-2))).await;
    talk.once("describe while away", describe("fixed")).await;
    new.say(talk, "static return", |new| fixed(new.join())).await;
    talk.once("replaced member", fixed(old.beat())).await;
    talk.once("static leave", fixed(new.beat().with_member_epoch(-1))).await;
}

/// Kafka matches a pattern in the background, so only where that ends is compared.
async fn patterns(talk: &mut Talk, topic: Topic) {
    let member = Member::new("matching", "a", topic);
    let join =
        member.join().with_subscribed_topic_names(None).with_subscribed_topic_regex(Some(text(r"\Qsha\Er.d|class")));
    for count in [2, 3] {
        let is_whole = |reply: &ConsumerGroupHeartbeatResponse| {
            reply.assignment.iter().flat_map(|all| &all.topic_partitions).any(|topic| topic.partitions.len() == count)
        };
        let reply = talk.until(1, &join, is_whole).await.with_member_epoch(0);
        talk.note::<ConsumerGroupHeartbeatRequest>(&format!("pattern with {count} partitions"), 1, &reply);
        let grown = CreatePartitionsTopic::default().with_name(text(topic.name)).with_count(3).with_assignments(None);
        talk.quietly(3, &CreatePartitionsRequest::default().with_topics(vec![grown]).with_timeout_ms(30_000)).await;
    }
}
