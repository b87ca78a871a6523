//! The consumer protocol of KIP-848.

use floodmark_wire::text;
use kafka_protocol::messages::consumer_group_heartbeat_request::TopicPartitions;
use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::*;

use super::committed_offsets::{self, delete_groups, delete_offsets};
use crate::client::ParityClient;
use crate::requests::*;

/// It asks for the range assignor, which leaves no choice of who gets what.
#[derive(Clone)]
pub struct ConsumerProtocolMember {
    group: &'static str,
    id: &'static str,
    topic: TestTopic,
    pub epoch: i32,
}

impl ConsumerProtocolMember {
    pub fn new(group: &'static str, id: &'static str, topic: TestTopic) -> Self {
        Self { group, id, topic, epoch: 0 }
    }

    pub fn heartbeat(&self) -> ConsumerGroupHeartbeatRequest {
        let request = ConsumerGroupHeartbeatRequest::default().with_group_id(text(self.group));
        request.with_member_id(text(self.id)).with_member_epoch(self.epoch)
    }

    pub fn join(&self) -> ConsumerGroupHeartbeatRequest {
        let request = self
            .heartbeat()
            .with_member_epoch(0)
            .with_rebalance_timeout_ms(60_000)
            .with_server_assignor(Some(text("range")));
        request.with_subscribed_topic_names(Some(vec![text(self.topic.name)])).with_topic_partitions(Some(Vec::new()))
    }

    pub fn heartbeat_owning(&self, partitions: &[i32]) -> ConsumerGroupHeartbeatRequest {
        let owned = TopicPartitions::default().with_topic_id(self.topic.id).with_partitions(partitions.to_vec());
        self.heartbeat().with_topic_partitions(Some(vec![owned]))
    }

    pub async fn record_heartbeat(
        &mut self,
        talk: &mut ParityClient,
        step: &str,
        request: impl FnOnce(&Self) -> ConsumerGroupHeartbeatRequest,
    ) {
        self.epoch = talk.record_latest(step, request(self)).await.member_epoch;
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

pub fn describe_consumer_group(id: &str) -> ConsumerGroupDescribeRequest {
    ConsumerGroupDescribeRequest::default().with_group_ids(vec![text(id)])
}

pub async fn run(talk: &mut ParityClient) {
    let topic = talk.create_topic("shared", 2, &[]).await;
    talk.connect_to_group_coordinator().await;
    refusals(talk, topic).await;
    partition_handover(talk, topic).await;
    static_members(talk, topic).await;
    regex_subscriptions(talk, topic).await;
    talk.connect_to(talk.node % 3 + 1).await;
    talk.record_latest("heartbeat elsewhere", ConsumerProtocolMember::new("two", "a", topic).join()).await;
    talk.record_latest("describe elsewhere", describe_consumer_group("two")).await;
}

async fn refusals(talk: &mut ParityClient, topic: TestTopic) {
    let member = ConsumerProtocolMember::new("picky", "a", topic);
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
        ("away with no instance", member.heartbeat().with_member_epoch(-2)),
        ("odd epoch", member.heartbeat().with_member_epoch(-3)),
        ("heartbeat to no group", member.heartbeat().with_member_epoch(1)),
        ("leave no group", member.heartbeat().with_member_epoch(-1)),
    ];
    for (step, request) in refused {
        talk.record_latest(step, request).await;
    }
    talk.record_all_versions("describe no group", |_| describe_consumer_group("nobody")).await;
    talk.record_latest("describe no id", describe_consumer_group("")).await;
    talk.record_latest("describe a classic group", describe_consumer_group("workers")).await;
    talk.record_at("be given an id", 0, member.join().with_member_id(text(""))).await;
}

async fn partition_handover(talk: &mut ParityClient, topic: TestTopic) {
    let (mut a, mut b) =
        (ConsumerProtocolMember::new("two", "a", topic), ConsumerProtocolMember::new("two", "b", topic));
    a.record_heartbeat(talk, "a joins", ConsumerProtocolMember::join).await;
    let first_epoch = a.epoch;
    a.record_heartbeat(talk, "a has all", |a| a.heartbeat_owning(&[0, 1])).await;
    talk.record_all_versions("describe", |_| describe_consumer_group("two").with_include_authorized_operations(true))
        .await;
    b.record_heartbeat(talk, "b joins", |b| b.join().with_rack_id(Some(text("east")))).await;
    talk.record_latest("describe while reconciling", describe_consumer_group("two")).await;
    a.record_heartbeat(talk, "a is to give one up", ConsumerProtocolMember::heartbeat).await;
    a.record_heartbeat(talk, "a has not yet", |a| a.heartbeat_owning(&[0, 1])).await;
    b.record_heartbeat(talk, "b waits", ConsumerProtocolMember::heartbeat).await;
    talk.record_latest("a has, and misses the reply", a.heartbeat_owning(&[0])).await;
    talk.record_latest("a claims too much in its old epoch", a.heartbeat_owning(&[0, 1])).await;
    a.record_heartbeat(talk, "a asks again in its old epoch", |a| a.heartbeat_owning(&[0])).await;
    b.record_heartbeat(talk, "b gets it", ConsumerProtocolMember::heartbeat).await;
    talk.record_latest("later epoch", a.heartbeat().with_member_epoch(99)).await;
    talk.record_latest("stranger", a.heartbeat().with_member_id(text("c"))).await;

    talk.record_versions("commit", 8..=9, |_| a.commit(a.epoch)).await;
    talk.record_latest("commit in an old epoch what it has kept", a.commit(first_epoch)).await;
    talk.record_latest("commit in an old epoch what is another's", b.commit(first_epoch)).await;
    talk.record_latest("commit in a later epoch", a.commit(99)).await;
    talk.record_latest("commit from outside", topic.commit("two", 1)).await;
    talk.record_latest("fetch offsets", a.fetch_offsets(a.epoch)).await;
    talk.record_latest("fetch offsets in an old epoch", a.fetch_offsets(first_epoch)).await;
    talk.record_latest("fetch offsets as a stranger", ConsumerProtocolMember::new("two", "c", topic).fetch_offsets(1))
        .await;
    talk.record_latest("delete what it reads", delete_offsets("two", &[topic])).await;
    talk.record_latest("delete with members", delete_groups(&["two"])).await;
    talk.record_versions("describe as a classic group", 5..=6, |_| committed_offsets::describe_group("two")).await;

    talk.record_latest("b leaves", b.heartbeat().with_member_epoch(-1)).await;
    talk.record_latest("list", ListGroupsRequest::default().with_types_filter(vec![text("consumer")])).await;
    a.record_heartbeat(talk, "a has all again", ConsumerProtocolMember::heartbeat).await;
    a.record_heartbeat(talk, "a joins again", ConsumerProtocolMember::join).await;
    a.record_heartbeat(talk, "a unsubscribes", |a| a.heartbeat().with_subscribed_topic_names(Some(Vec::new()))).await;
    talk.record_latest("a leaves", a.heartbeat().with_member_epoch(-1)).await;
    talk.record_latest("describe when empty", describe_consumer_group("two")).await;
    talk.record_latest("delete when empty", delete_groups(&["two"])).await;
}

async fn static_members(talk: &mut ParityClient, topic: TestTopic) {
    let (mut old, mut new) =
        (ConsumerProtocolMember::new("fixed", "old", topic), ConsumerProtocolMember::new("fixed", "new", topic));
    let fixed = |request: ConsumerGroupHeartbeatRequest| request.with_instance_id(Some(text("box")));
    old.record_heartbeat(talk, "static join", |old| fixed(old.join())).await;
    talk.record_latest("instance is taken", fixed(new.join())).await;
    talk.record_latest("unknown instance", old.heartbeat().with_instance_id(Some(text("other")))).await;
    talk.record_latest("away", fixed(old.heartbeat().with_member_epoch(-2))).await;
    talk.record_latest("describe while away", describe_consumer_group("fixed")).await;
    new.record_heartbeat(talk, "static return", |new| fixed(new.join())).await;
    talk.record_latest("replaced member", fixed(old.heartbeat())).await;
    talk.record_latest("static leave", fixed(new.heartbeat().with_member_epoch(-1))).await;
}

/// Kafka matches a pattern in the background, so only where that ends is compared.
async fn regex_subscriptions(talk: &mut ParityClient, topic: TestTopic) {
    let member = ConsumerProtocolMember::new("matching", "a", topic);
    let join =
        member.join().with_subscribed_topic_names(None).with_subscribed_topic_regex(Some(text(r"\Qsha\Er.d|class")));
    for count in [2, 3] {
        let is_whole = |reply: &ConsumerGroupHeartbeatResponse| {
            reply.assignment.iter().flat_map(|all| &all.topic_partitions).any(|topic| topic.partitions.len() == count)
        };
        let reply = talk.retry_until(1, &join, is_whole).await.with_member_epoch(0);
        talk.record_response::<ConsumerGroupHeartbeatRequest>(&format!("pattern with {count} partitions"), 1, &reply);
        let grown = CreatePartitionsTopic::default().with_name(text(topic.name)).with_count(3).with_assignments(None);
        talk.call_unrecorded(3, &CreatePartitionsRequest::default().with_topics(vec![grown]).with_timeout_ms(30_000))
            .await;
    }
}
