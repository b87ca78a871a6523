//! The consumer group protocol of KIP-848.

use floodmark_wire::text;
use kafka_protocol::messages::consumer_group_heartbeat_request::TopicPartitions;
use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::*;

use super::committed_offsets::{self, delete_groups, delete_offsets};
use crate::client::ParityClient;
use crate::requests::*;

/// A member of a group that uses the consumer protocol. It asks for the range assignor, whose result is fully
/// determined, so that Floodmark and Kafka must assign alike.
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

    /// A heartbeat that reports `partitions` as owned.
    pub fn heartbeat_owning(&self, partitions: &[i32]) -> ConsumerGroupHeartbeatRequest {
        let owned = TopicPartitions::default().with_topic_id(self.topic.id).with_partitions(partitions.to_vec());
        self.heartbeat().with_topic_partitions(Some(vec![owned]))
    }

    /// Sends the heartbeat that `request` builds, records the response, and adopts its member epoch.
    pub async fn record_heartbeat(
        &mut self,
        client: &mut ParityClient,
        step: &str,
        request: impl FnOnce(&Self) -> ConsumerGroupHeartbeatRequest,
    ) {
        self.epoch = client.record_latest(step, request(self)).await.member_epoch;
    }

    fn commit(&self, epoch: i32) -> OffsetCommitRequest {
        self.topic.commit(self.group, 5).with_member_id(text(self.id)).with_generation_id_or_member_epoch(epoch)
    }

    fn fetch_offsets(&self, epoch: i32) -> OffsetFetchRequest {
        let mut request = fetch_offsets(self.group, None, 9);
        request.groups[0].member_id = Some(text(self.id));
        request.groups[0].member_epoch = epoch;
        request
    }
}

pub fn describe_consumer_group(id: &str) -> ConsumerGroupDescribeRequest {
    ConsumerGroupDescribeRequest::default().with_group_ids(vec![text(id)])
}

pub async fn run(client: &mut ParityClient) {
    let topic = client.create_topic("shared", 2, &[]).await;
    client.connect_to_group_coordinator().await;
    refusals(client, topic).await;
    partition_handover(client, topic).await;
    static_members(client, topic).await;
    regex_subscriptions(client, topic).await;
    client.connect_to(client.node % 3 + 1).await;
    client.record_latest("heartbeat elsewhere", ConsumerProtocolMember::new("two", "a", topic).join()).await;
    client.record_latest("describe elsewhere", describe_consumer_group("two")).await;
}

async fn refusals(client: &mut ParityClient, topic: TestTopic) {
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
        client.record_latest(step, request).await;
    }
    client.record_all_versions("describe no group", |_| describe_consumer_group("nobody")).await;
    client.record_latest("describe no id", describe_consumer_group("")).await;
    client.record_latest("describe a classic group", describe_consumer_group("workers")).await;
    client.record_at("be given an id", 0, member.join().with_member_id(text(""))).await;
}

async fn partition_handover(client: &mut ParityClient, topic: TestTopic) {
    let mut a = ConsumerProtocolMember::new("two", "a", topic);
    let mut b = ConsumerProtocolMember::new("two", "b", topic);
    a.record_heartbeat(client, "a joins", ConsumerProtocolMember::join).await;
    let first_epoch = a.epoch;
    a.record_heartbeat(client, "a has all", |a| a.heartbeat_owning(&[0, 1])).await;
    client
        .record_all_versions("describe", |_| describe_consumer_group("two").with_include_authorized_operations(true))
        .await;
    b.record_heartbeat(client, "b joins", |b| b.join().with_rack_id(Some(text("east")))).await;
    client.record_latest("describe while reconciling", describe_consumer_group("two")).await;
    a.record_heartbeat(client, "a is to give one up", ConsumerProtocolMember::heartbeat).await;
    a.record_heartbeat(client, "a has not yet", |a| a.heartbeat_owning(&[0, 1])).await;
    b.record_heartbeat(client, "b waits", ConsumerProtocolMember::heartbeat).await;
    client.record_latest("a has, and misses the reply", a.heartbeat_owning(&[0])).await;
    client.record_latest("a claims too much in its old epoch", a.heartbeat_owning(&[0, 1])).await;
    a.record_heartbeat(client, "a asks again in its old epoch", |a| a.heartbeat_owning(&[0])).await;
    b.record_heartbeat(client, "b gets it", ConsumerProtocolMember::heartbeat).await;
    client.record_latest("later epoch", a.heartbeat().with_member_epoch(99)).await;
    client.record_latest("stranger", a.heartbeat().with_member_id(text("c"))).await;

    client.record_versions("commit", 8..=9, |_| a.commit(a.epoch)).await;
    client.record_latest("commit in an old epoch what it has kept", a.commit(first_epoch)).await;
    client.record_latest("commit in an old epoch what is another's", b.commit(first_epoch)).await;
    client.record_latest("commit in a later epoch", a.commit(99)).await;
    client.record_latest("commit from outside", topic.commit("two", 1)).await;
    client.record_latest("fetch offsets", a.fetch_offsets(a.epoch)).await;
    client.record_latest("fetch offsets in an old epoch", a.fetch_offsets(first_epoch)).await;
    let request = ConsumerProtocolMember::new("two", "c", topic).fetch_offsets(1);
    client.record_latest("fetch offsets as a stranger", request).await;
    client.record_latest("delete what it reads", delete_offsets("two", &[topic])).await;
    client.record_latest("delete with members", delete_groups(&["two"])).await;
    client.record_versions("describe as a classic group", 5..=6, |_| committed_offsets::describe_group("two")).await;

    client.record_latest("b leaves", b.heartbeat().with_member_epoch(-1)).await;
    client.record_latest("list", ListGroupsRequest::default().with_types_filter(vec![text("consumer")])).await;
    a.record_heartbeat(client, "a has all again", ConsumerProtocolMember::heartbeat).await;
    a.record_heartbeat(client, "a joins again", ConsumerProtocolMember::join).await;
    a.record_heartbeat(client, "a unsubscribes", |a| a.heartbeat().with_subscribed_topic_names(Some(Vec::new()))).await;
    client.record_latest("a leaves", a.heartbeat().with_member_epoch(-1)).await;
    client.record_latest("describe when empty", describe_consumer_group("two")).await;
    client.record_latest("delete when empty", delete_groups(&["two"])).await;
}

async fn static_members(client: &mut ParityClient, topic: TestTopic) {
    let mut old = ConsumerProtocolMember::new("fixed", "old", topic);
    let mut new = ConsumerProtocolMember::new("fixed", "new", topic);
    let as_static = |request: ConsumerGroupHeartbeatRequest| request.with_instance_id(Some(text("box")));
    old.record_heartbeat(client, "static join", |old| as_static(old.join())).await;
    client.record_latest("instance is taken", as_static(new.join())).await;
    client.record_latest("unknown instance", old.heartbeat().with_instance_id(Some(text("other")))).await;
    client.record_latest("away", as_static(old.heartbeat().with_member_epoch(-2))).await;
    client.record_latest("describe while away", describe_consumer_group("fixed")).await;
    new.record_heartbeat(client, "static return", |new| as_static(new.join())).await;
    client.record_latest("replaced member", as_static(old.heartbeat())).await;
    client.record_latest("static leave", as_static(new.heartbeat().with_member_epoch(-1))).await;
}

/// Kafka resolves a regular expression in the background, so only the final assignment is compared.
async fn regex_subscriptions(client: &mut ParityClient, topic: TestTopic) {
    let member = ConsumerProtocolMember::new("matching", "a", topic);
    let join =
        member.join().with_subscribed_topic_names(None).with_subscribed_topic_regex(Some(text(r"\Qsha\Er.d|class")));
    for count in [2, 3] {
        let has_all_partitions = |response: &ConsumerGroupHeartbeatResponse| {
            response
                .assignment
                .iter()
                .flat_map(|assignment| &assignment.topic_partitions)
                .any(|topic| topic.partitions.len() == count)
        };
        let response = client.retry_until(1, &join, has_all_partitions).await.with_member_epoch(0);
        client.record_response::<ConsumerGroupHeartbeatRequest>(
            &format!("pattern with {count} partitions"),
            1,
            &response,
        );
        let grown = CreatePartitionsTopic::default().with_name(text(topic.name)).with_count(3).with_assignments(None);
        let request = CreatePartitionsRequest::default().with_topics(vec![grown]).with_timeout_ms(30_000);
        client.call_unrecorded(3, &request).await;
    }
}
