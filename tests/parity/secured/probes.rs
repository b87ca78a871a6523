//! A request of every API, at every version, each of which would use or reveal something if it were allowed.

use floodmark_wire::text;
use kafka_protocol::messages::alter_replica_log_dirs_request::{AlterReplicaLogDir, AlterReplicaLogDirTopic};
use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::delete_topics_request::DeleteTopicState;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::update_features_request::FeatureUpdateKey;
use kafka_protocol::messages::write_txn_markers_request::{WritableTxnMarker, WritableTxnMarkerTopic};
use kafka_protocol::messages::*;
use uuid::Uuid;

use super::{acls, quotas, users};
use crate::requests::*;
use crate::scenarios::settings::{self, SET};
use crate::scenarios::{
    classic_groups, committed_offsets, consumer_groups, deletion, fetch, reassignment, transactional_reads,
};
use crate::talk::Talk;
use crate::transactor::Transactor;

/// A topic, a group, a transactional id, a user, a quota and an ACL, all of one name.
#[derive(Clone, Copy)]
pub struct Target {
    pub topic: Topic,
    pub producer: Transactor,
    pub group_coordinator: i32,
    pub transaction_coordinator: i32,
}

impl Target {
    pub async fn set_up(talk: &mut Talk) -> Self {
        const NAME: &str = "hidden";
        let topic = talk.topic(NAME, 1, &[]).await;
        talk.write(topic, batch(&[1])).await;
        talk.quietly(0, &users::set(&[(NAME, 1, 4096)])).await;
        talk.quietly(1, &quotas::alter(&[("user", Some(NAME))], quotas::PRODUCE, Some(1e9))).await;
        talk.quietly(3, &acls::create_acls(&[acls::allow(NAME, acls::READ, acls::TOPIC, NAME)])).await;
        talk.turn_to_coordinator().await;
        talk.quietly(9, &topic.commit(NAME, 1)).await;
        let (group_coordinator, producer) = (talk.node, talk.transactor(NAME, 600_000).await);
        talk.quietly(3, &producer.add(&[(topic, &[0])], 3)).await;
        Self { topic, producer, group_coordinator, transaction_coordinator: talk.node }
    }

    /// `who` begins the name of each step.
    pub async fn probe_all(self, talk: &mut Talk, who: &str) {
        self.probe_partitions(talk, who).await;
        self.probe_topics(talk, who).await;
        self.probe_membership(talk, who).await;
        self.probe_offsets(talk, who).await;
        self.probe_transactions(talk, who).await;
        self.probe_cluster(talk, who).await;
        self.probe_access(talk, who).await;
    }

    pub async fn probe_partitions(self, talk: &mut Talk, who: &str) {
        let (topic, step) = (self.topic, |what| format!("{who}: {what}"));
        talk.turn_to(1).await;
        talk.each(&step("produce"), |_| topic.produce(batch(&[2]))).await;
        talk.each(&step("fetch"), |_| topic.fetch(0)).await;
        talk.each(&step("list offsets"), |_| topic.list_offset(LATEST)).await;
        talk.each(&step("end of an epoch"), |_| fetch::end_of_epoch(topic, 0, 0)).await;
        talk.each(&step("delete records"), |_| deletion::delete(topic, 1)).await;
        let mut producers = transactional_reads::describe_producers(topic);
        producers.topics.truncate(1);
        talk.once(&step("producers"), producers).await;
    }

    pub async fn probe_topics(self, talk: &mut Talk, who: &str) {
        let (Topic { name, id }, step) = (self.topic, |what| format!("{who}: {what}"));
        talk.turn_to(1).await;
        talk.each(&step("metadata"), |version| {
            metadata(&[name]).with_include_topic_authorized_operations(version >= 8)
        })
        .await;
        talk.once(&step("metadata of all"), metadata(&[]).with_topics(None)).await;
        let by_id = MetadataRequestTopic::default().with_name(None).with_topic_id(id);
        talk.once(&step("metadata by id"), metadata(&[]).with_topics(Some(vec![by_id]))).await;
        let one = describe_topic_partitions_request::TopicRequest::default().with_name(text(name));
        talk.once(&step("partitions"), DescribeTopicPartitionsRequest::default().with_topics(vec![one])).await;
        talk.once(&step("partitions of all"), DescribeTopicPartitionsRequest::default()).await;
        talk.each(&step("create"), |_| create(vec![new_topic(name, &[], &[])])).await;
        let grown = CreatePartitionsTopic::default().with_name(text(name)).with_count(2).with_assignments(None);
        let grow = CreatePartitionsRequest::default().with_topics(vec![grown]).with_timeout_ms(30_000);
        talk.each(&step("grow"), |_| grow.clone()).await;
        let (delete, state) = (DeleteTopicsRequest::default().with_timeout_ms(30_000), DeleteTopicState::default);
        talk.each_of(&step("delete"), 1..=5, |_| delete.clone().with_topic_names(vec![text(name)])).await;
        talk.once(&step("delete"), delete.clone().with_topics(vec![state().with_name(Some(text(name)))])).await;
        talk.once(&step("delete by id"), delete.with_topics(vec![state().with_topic_id(id)])).await;
        for resource @ (kind, _) in [(2, name), (32, name), (4, "1"), (8, "1")] {
            let (step, key) = (|what| format!("{who}: {what} settings of kind {kind}"), "retention.ms");
            talk.each(&step("describe"), |_| settings::describe(resource, &[])).await;
            if kind == 2 || kind == 32 {
                let key = if kind == 2 { key } else { "consumer.session.timeout.ms" };
                talk.each(&step("edit"), |_| settings::edit(resource, &[(SET, key, Some("50000"))])).await;
                talk.each(&step("replace"), |_| settings::replace(resource, &[])).await;
            }
        }
    }

    pub async fn probe_membership(self, talk: &mut Talk, who: &str) {
        let (Topic { name, .. }, step) = (self.topic, |what| format!("{who}: {what}"));
        talk.turn_to(self.group_coordinator).await;
        let member = classic_groups::Member::new(name, self.topic);
        talk.each(&step("join"), |_| member.join()).await;
        talk.each(&step("sync"), |_| member.sync(&[0])).await;
        talk.each(&step("heartbeat"), |_| member.heartbeat()).await;
        talk.each(&step("leave"), |version| member.leave(version)).await;
        talk.each(&step("delete a group"), |_| committed_offsets::delete_groups(&[name])).await;
    }

    pub async fn probe_offsets(self, talk: &mut Talk, who: &str) {
        let (topic @ Topic { name, .. }, step) = (self.topic, |what| format!("{who}: {what}"));
        talk.turn_to(self.group_coordinator).await;
        talk.each(&step("subscribe"), |_| consumer_groups::Member::new(name, "m", topic).join()).await;
        talk.each(&step("commit"), |_| topic.commit(name, 9)).await;
        talk.each(&step("offsets"), |version| fetch_offsets(name, Some(topic), version)).await;
        talk.each_of(&step("all offsets"), 2..=9, |version| fetch_offsets(name, None, version)).await;
        talk.once(&step("delete offsets"), committed_offsets::delete_offsets(name, &[topic])).await;
        let describe = committed_offsets::describe(name);
        talk.each(&step("group"), |version| describe.clone().with_include_authorized_operations(version >= 3)).await;
        talk.each(&step("consumer group"), |_| consumer_groups::describe(name)).await;
        talk.each(&step("groups"), |_| ListGroupsRequest::default()).await;
    }

    pub async fn probe_transactions(self, talk: &mut Talk, who: &str) {
        let (producer, step) = (self.producer, |what| format!("{who}: {what}"));
        self.probe_topics_in_transactions(talk, who).await;
        talk.each(&step("take over an id"), |_| crate::transactor::init(producer.id)).await;
        talk.each(&step("add offsets"), |_| producer.add_offsets(self.topic.name)).await;
        talk.each(&step("end"), |_| producer.end(true)).await;
    }

    pub async fn probe_topics_in_transactions(self, talk: &mut Talk, who: &str) {
        let (Self { topic, producer, .. }, step) = (self, |what| format!("{who}: {what}"));
        talk.turn_to(1).await;
        talk.each(&step("produce in a transaction"), |_| producer.produce(topic, 0, 2)).await;
        talk.each(&step("idempotence"), |_| InitProducerIdRequest::default().with_transactional_id(None)).await;
        talk.turn_to(self.group_coordinator).await;
        talk.each(&step("commit in a transaction"), |_| producer.commit_offset(topic.name, topic, 9)).await;
        talk.turn_to(self.transaction_coordinator).await;
        talk.each(&step("add partitions"), |version| producer.add(&[(topic, &[0])], version)).await;
        talk.once(&step("transaction"), producer.describe()).await;
        talk.each(&step("transactions"), |_| ListTransactionsRequest::default()).await;
    }

    async fn probe_cluster(self, talk: &mut Talk, who: &str) {
        let (Topic { name, .. }, step) = (self.topic, |what| format!("{who}: {what}"));
        talk.turn_to(1).await;
        for kind in 0..=1 {
            let find = |version| match FindCoordinatorRequest::default().with_key_type(kind) {
                request if version < 4 => request.with_key(text(name)),
                request => request.with_coordinator_keys(vec![text(name)]),
            };
            talk.each_of(&format!("{who}: coordinator of kind {kind}"), kind.into()..=6, find).await;
        }
        let cluster = DescribeClusterRequest::default().with_include_cluster_authorized_operations(true);
        talk.each(&step("cluster"), |_| cluster.clone()).await;
        let defaults = [(SET, "log.retention.ms", Some("50000"))];
        talk.once(&step("edit the defaults"), settings::edit((4, ""), &defaults)).await;
        talk.once(&step("edit a broker"), settings::edit((4, "1"), &defaults)).await;
        talk.once(&step("replace a broker's"), settings::replace((4, "1"), &[])).await;
        talk.once(&step("edit a logger"), settings::edit((8, "1"), &[(SET, "root", Some("DEBUG"))])).await;
        talk.each(&step("resources"), |_| ListConfigResourcesRequest::default()).await;

        let elected = elect_leaders_request::TopicPartitions::default().with_topic(text(name)).with_partitions(vec![0]);
        talk.each(&step("elect"), |_| {
            ElectLeadersRequest::default().with_topic_partitions(Some(vec![elected.clone()]))
        })
        .await;
        talk.each(&step("reassign"), |_| reassignment::reassign(name, 0, Some(&[2]))).await;
        talk.once(&step("reassignments"), reassignment::list(None)).await;
        talk.each(&step("directories"), |_| DescribeLogDirsRequest::default().with_topics(None)).await;
        let moved = AlterReplicaLogDirTopic::default().with_name(text(name)).with_partitions(vec![0]);
        let directory = AlterReplicaLogDir::default().with_path(text("/absent")).with_topics(vec![moved]);
        talk.each(&step("relocate"), |_| AlterReplicaLogDirsRequest::default().with_dirs(vec![directory.clone()]))
            .await;
        let marked = WritableTxnMarkerTopic::default().with_name(text(name)).with_partition_indexes(vec![0]);
        let marker = WritableTxnMarker::default().with_producer_id(self.producer.producer.into());
        let markers = WriteTxnMarkersRequest::default().with_markers(vec![marker.with_topics(vec![marked])]);
        talk.once(&step("markers"), markers).await;

        let quorum = describe_quorum_request::TopicData::default().with_topic_name(text("__cluster_metadata"));
        let quorum =
            DescribeQuorumRequest::default().with_topics(vec![quorum.with_partitions(vec![Default::default()])]);
        talk.each(&step("quorum"), |_| quorum.clone()).await;
        let feature = FeatureUpdateKey::default().with_feature(text("group.version")).with_max_version_level(1);
        talk.each(&step("features"), |_| UpdateFeaturesRequest::default().with_feature_updates(vec![feature.clone()]))
            .await;
        talk.once(&step("unregister"), UnregisterBrokerRequest::default().with_broker_id(BrokerId(3))).await;
        let (id, directory) = (3, Uuid::from_u128(7));
        let add = AddRaftVoterRequest::default().with_cluster_id(None).with_voter_id(id).with_timeout_ms(5000);
        talk.once(&step("add a voter"), add.with_voter_directory_id(directory)).await;
        let remove = RemoveRaftVoterRequest::default().with_cluster_id(None).with_voter_id(id);
        talk.once(&step("remove a voter"), remove.with_voter_directory_id(directory)).await;
    }

    async fn probe_access(self, talk: &mut Talk, who: &str) {
        let (name, step) = (self.topic.name, |what| format!("{who}: {what}"));
        talk.each(&step("ACLs"), |_| acls::find_all()).await;
        talk.each(&step("grant"), |_| acls::create_acls(&[acls::allow("nobody", acls::READ, acls::TOPIC, name)])).await;
        talk.each(&step("revoke"), |_| acls::delete(acls::find_all())).await;
        talk.once(&step("users"), users::describe(&[])).await;
        talk.once(&step("user"), users::describe(&[name])).await;
        talk.once(&step("set a password"), users::set(&[(name, 2, 4096)])).await;
        talk.once(&step("delete a user"), users::delete(name, 1)).await;
        talk.each(&step("quotas"), |_| quotas::find(&[])).await;
        talk.each(&step("lift a quota"), |_| quotas::alter(&[("user", Some(name))], quotas::PRODUCE, None)).await;
    }
}
