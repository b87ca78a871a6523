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
use crate::client::ParityClient;
use crate::requests::*;
use crate::scenarios::settings::{self, SET};
use crate::scenarios::{
    classic_groups, committed_offsets, consumer_groups, deletion, fetch, reassignment, transactional_reads,
};
use crate::transactional_producer::TransactionalProducer;

/// A topic, a group, a transactional id, a user, a quota and an ACL, all of one name.
#[derive(Clone, Copy)]
pub struct ProbeTarget {
    pub topic: TestTopic,
    pub producer: TransactionalProducer,
    pub group_coordinator: i32,
    pub transaction_coordinator: i32,
}

impl ProbeTarget {
    pub async fn set_up(talk: &mut ParityClient) -> Self {
        const NAME: &str = "hidden";
        let topic = talk.create_topic(NAME, 1, &[]).await;
        talk.produce_unrecorded(topic, batch(&[1])).await;
        talk.call_unrecorded(0, &users::upsert_credentials(&[(NAME, 1, 4096)])).await;
        talk.call_unrecorded(1, &quotas::alter_quota(&[("user", Some(NAME))], quotas::PRODUCER_BYTE_RATE, Some(1e9)))
            .await;
        talk.call_unrecorded(3, &acls::create_acls(&[acls::allow(NAME, acls::READ, acls::TOPIC, NAME)])).await;
        talk.connect_to_group_coordinator().await;
        talk.call_unrecorded(9, &topic.commit(NAME, 1)).await;
        let (group_coordinator, producer) = (talk.node, talk.init_transactional_producer(NAME, 600_000).await);
        talk.call_unrecorded(3, &producer.add_partitions(&[(topic, &[0])], 3)).await;
        Self { topic, producer, group_coordinator, transaction_coordinator: talk.node }
    }

    /// `who` begins the name of each step.
    pub async fn probe_all(self, talk: &mut ParityClient, who: &str) {
        self.probe_partitions(talk, who).await;
        self.probe_topics(talk, who).await;
        self.probe_membership(talk, who).await;
        self.probe_offsets(talk, who).await;
        self.probe_transactions(talk, who).await;
        self.probe_cluster(talk, who).await;
        self.probe_access(talk, who).await;
    }

    pub async fn probe_partitions(self, talk: &mut ParityClient, who: &str) {
        let (topic, step) = (self.topic, |what| format!("{who}: {what}"));
        talk.connect_to(1).await;
        talk.record_all_versions(&step("produce"), |_| topic.produce(batch(&[2]))).await;
        talk.record_all_versions(&step("fetch"), |_| topic.fetch(0)).await;
        talk.record_all_versions(&step("list offsets"), |_| topic.list_offset(LATEST)).await;
        talk.record_all_versions(&step("end of an epoch"), |_| fetch::offset_for_leader_epoch(topic, 0, 0)).await;
        talk.record_all_versions(&step("delete records"), |_| deletion::delete_records(topic, 1)).await;
        let mut producers = transactional_reads::describe_producers(topic);
        producers.topics.truncate(1);
        talk.record_latest(&step("producers"), producers).await;
    }

    pub async fn probe_topics(self, talk: &mut ParityClient, who: &str) {
        let (TestTopic { name, id }, step) = (self.topic, |what| format!("{who}: {what}"));
        talk.connect_to(1).await;
        talk.record_all_versions(&step("metadata"), |version| {
            metadata(&[name]).with_include_topic_authorized_operations(version >= 8)
        })
        .await;
        talk.record_latest(&step("metadata of all"), metadata(&[]).with_topics(None)).await;
        let by_id = MetadataRequestTopic::default().with_name(None).with_topic_id(id);
        talk.record_latest(&step("metadata by id"), metadata(&[]).with_topics(Some(vec![by_id]))).await;
        let one = describe_topic_partitions_request::TopicRequest::default().with_name(text(name));
        talk.record_latest(&step("partitions"), DescribeTopicPartitionsRequest::default().with_topics(vec![one])).await;
        talk.record_latest(&step("partitions of all"), DescribeTopicPartitionsRequest::default()).await;
        talk.record_all_versions(&step("create"), |_| create_topics(vec![new_topic(name, &[], &[])])).await;
        let grown = CreatePartitionsTopic::default().with_name(text(name)).with_count(2).with_assignments(None);
        let grow = CreatePartitionsRequest::default().with_topics(vec![grown]).with_timeout_ms(30_000);
        talk.record_all_versions(&step("grow"), |_| grow.clone()).await;
        let (delete, state) = (DeleteTopicsRequest::default().with_timeout_ms(30_000), DeleteTopicState::default);
        talk.record_versions(&step("delete"), 1..=5, |_| delete.clone().with_topic_names(vec![text(name)])).await;
        talk.record_latest(&step("delete"), delete.clone().with_topics(vec![state().with_name(Some(text(name)))]))
            .await;
        talk.record_latest(&step("delete by id"), delete.with_topics(vec![state().with_topic_id(id)])).await;
        for resource @ (kind, _) in [(2, name), (32, name), (4, "1"), (8, "1")] {
            let (step, key) = (|what| format!("{who}: {what} settings of kind {kind}"), "retention.ms");
            talk.record_all_versions(&step("describe"), |_| settings::describe_configs(resource, &[])).await;
            if kind == 2 || kind == 32 {
                let key = if kind == 2 { key } else { "consumer.session.timeout.ms" };
                talk.record_all_versions(&step("edit"), |_| {
                    settings::incremental_alter_configs(resource, &[(SET, key, Some("50000"))])
                })
                .await;
                talk.record_all_versions(&step("replace"), |_| settings::alter_configs(resource, &[])).await;
            }
        }
    }

    pub async fn probe_membership(self, talk: &mut ParityClient, who: &str) {
        let (TestTopic { name, .. }, step) = (self.topic, |what| format!("{who}: {what}"));
        talk.connect_to(self.group_coordinator).await;
        let member = classic_groups::ClassicGroupMember::new(name, self.topic);
        talk.record_all_versions(&step("join"), |_| member.join()).await;
        talk.record_all_versions(&step("sync"), |_| member.sync(&[0])).await;
        talk.record_all_versions(&step("heartbeat"), |_| member.heartbeat()).await;
        talk.record_all_versions(&step("leave"), |version| member.leave(version)).await;
        talk.record_all_versions(&step("delete a group"), |_| committed_offsets::delete_groups(&[name])).await;
    }

    pub async fn probe_offsets(self, talk: &mut ParityClient, who: &str) {
        let (topic @ TestTopic { name, .. }, step) = (self.topic, |what| format!("{who}: {what}"));
        talk.connect_to(self.group_coordinator).await;
        talk.record_all_versions(&step("subscribe"), |_| {
            consumer_groups::ConsumerProtocolMember::new(name, "m", topic).join()
        })
        .await;
        talk.record_all_versions(&step("commit"), |_| topic.commit(name, 9)).await;
        talk.record_all_versions(&step("offsets"), |version| fetch_offsets(name, Some(topic), version)).await;
        talk.record_versions(&step("all offsets"), 2..=9, |version| fetch_offsets(name, None, version)).await;
        talk.record_latest(&step("delete offsets"), committed_offsets::delete_offsets(name, &[topic])).await;
        let describe = committed_offsets::describe_group(name);
        talk.record_all_versions(&step("group"), |version| {
            describe.clone().with_include_authorized_operations(version >= 3)
        })
        .await;
        talk.record_all_versions(&step("consumer group"), |_| consumer_groups::describe_consumer_group(name)).await;
        talk.record_all_versions(&step("groups"), |_| ListGroupsRequest::default()).await;
    }

    pub async fn probe_transactions(self, talk: &mut ParityClient, who: &str) {
        let (producer, step) = (self.producer, |what| format!("{who}: {what}"));
        self.probe_topics_in_transactions(talk, who).await;
        talk.record_all_versions(&step("take over an id"), |_| {
            crate::transactional_producer::init_producer_id(producer.transactional_id)
        })
        .await;
        talk.record_all_versions(&step("add offsets"), |_| producer.add_offsets(self.topic.name)).await;
        talk.record_all_versions(&step("end"), |_| producer.end_txn(true)).await;
    }

    pub async fn probe_topics_in_transactions(self, talk: &mut ParityClient, who: &str) {
        let (Self { topic, producer, .. }, step) = (self, |what| format!("{who}: {what}"));
        talk.connect_to(1).await;
        talk.record_all_versions(&step("produce in a transaction"), |_| producer.produce(topic, 0, 2)).await;
        talk.record_all_versions(&step("idempotence"), |_| {
            InitProducerIdRequest::default().with_transactional_id(None)
        })
        .await;
        talk.connect_to(self.group_coordinator).await;
        talk.record_all_versions(&step("commit in a transaction"), |_| producer.commit_offset(topic.name, topic, 9))
            .await;
        talk.connect_to(self.transaction_coordinator).await;
        talk.record_all_versions(&step("add partitions"), |version| producer.add_partitions(&[(topic, &[0])], version))
            .await;
        talk.record_latest(&step("transaction"), producer.describe()).await;
        talk.record_all_versions(&step("transactions"), |_| ListTransactionsRequest::default()).await;
    }

    async fn probe_cluster(self, talk: &mut ParityClient, who: &str) {
        let (TestTopic { name, .. }, step) = (self.topic, |what| format!("{who}: {what}"));
        talk.connect_to(1).await;
        for kind in 0..=1 {
            let find = |version| match FindCoordinatorRequest::default().with_key_type(kind) {
                request if version < 4 => request.with_key(text(name)),
                request => request.with_coordinator_keys(vec![text(name)]),
            };
            talk.record_versions(&format!("{who}: coordinator of kind {kind}"), kind.into()..=6, find).await;
        }
        let cluster = DescribeClusterRequest::default().with_include_cluster_authorized_operations(true);
        talk.record_all_versions(&step("cluster"), |_| cluster.clone()).await;
        let defaults = [(SET, "log.retention.ms", Some("50000"))];
        talk.record_latest(&step("edit the defaults"), settings::incremental_alter_configs((4, ""), &defaults)).await;
        talk.record_latest(&step("edit a broker"), settings::incremental_alter_configs((4, "1"), &defaults)).await;
        talk.record_latest(&step("replace a broker's"), settings::alter_configs((4, "1"), &[])).await;
        talk.record_latest(
            &step("edit a logger"),
            settings::incremental_alter_configs((8, "1"), &[(SET, "root", Some("DEBUG"))]),
        )
        .await;
        talk.record_all_versions(&step("resources"), |_| ListConfigResourcesRequest::default()).await;

        let elected = elect_leaders_request::TopicPartitions::default().with_topic(text(name)).with_partitions(vec![0]);
        talk.record_all_versions(&step("elect"), |_| {
            ElectLeadersRequest::default().with_topic_partitions(Some(vec![elected.clone()]))
        })
        .await;
        talk.record_all_versions(&step("reassign"), |_| reassignment::reassign(name, 0, Some(&[2]))).await;
        talk.record_latest(&step("reassignments"), reassignment::list_reassignments(None)).await;
        talk.record_all_versions(&step("directories"), |_| DescribeLogDirsRequest::default().with_topics(None)).await;
        let moved = AlterReplicaLogDirTopic::default().with_name(text(name)).with_partitions(vec![0]);
        let directory = AlterReplicaLogDir::default().with_path(text("/absent")).with_topics(vec![moved]);
        talk.record_all_versions(&step("relocate"), |_| {
            AlterReplicaLogDirsRequest::default().with_dirs(vec![directory.clone()])
        })
        .await;
        let marked = WritableTxnMarkerTopic::default().with_name(text(name)).with_partition_indexes(vec![0]);
        let marker = WritableTxnMarker::default().with_producer_id(self.producer.producer_id.into());
        let markers = WriteTxnMarkersRequest::default().with_markers(vec![marker.with_topics(vec![marked])]);
        talk.record_latest(&step("markers"), markers).await;

        let quorum = describe_quorum_request::TopicData::default().with_topic_name(text("__cluster_metadata"));
        let quorum =
            DescribeQuorumRequest::default().with_topics(vec![quorum.with_partitions(vec![Default::default()])]);
        talk.record_all_versions(&step("quorum"), |_| quorum.clone()).await;
        let feature = FeatureUpdateKey::default().with_feature(text("group.version")).with_max_version_level(1);
        talk.record_all_versions(&step("features"), |_| {
            UpdateFeaturesRequest::default().with_feature_updates(vec![feature.clone()])
        })
        .await;
        talk.record_latest(&step("unregister"), UnregisterBrokerRequest::default().with_broker_id(BrokerId(3))).await;
        let (id, directory) = (3, Uuid::from_u128(7));
        let add = AddRaftVoterRequest::default().with_cluster_id(None).with_voter_id(id).with_timeout_ms(5000);
        talk.record_latest(&step("add a voter"), add.with_voter_directory_id(directory)).await;
        let remove = RemoveRaftVoterRequest::default().with_cluster_id(None).with_voter_id(id);
        talk.record_latest(&step("remove a voter"), remove.with_voter_directory_id(directory)).await;
    }

    async fn probe_access(self, talk: &mut ParityClient, who: &str) {
        let (name, step) = (self.topic.name, |what| format!("{who}: {what}"));
        talk.record_all_versions(&step("ACLs"), |_| acls::describe_all_acls()).await;
        talk.record_all_versions(&step("grant"), |_| {
            acls::create_acls(&[acls::allow("nobody", acls::READ, acls::TOPIC, name)])
        })
        .await;
        talk.record_all_versions(&step("revoke"), |_| acls::delete_acls(acls::describe_all_acls())).await;
        talk.record_latest(&step("users"), users::describe_credentials(&[])).await;
        talk.record_latest(&step("user"), users::describe_credentials(&[name])).await;
        talk.record_latest(&step("set a password"), users::upsert_credentials(&[(name, 2, 4096)])).await;
        talk.record_latest(&step("delete a user"), users::delete_credential(name, 1)).await;
        talk.record_all_versions(&step("quotas"), |_| quotas::describe_quotas(&[])).await;
        talk.record_all_versions(&step("lift a quota"), |_| {
            quotas::alter_quota(&[("user", Some(name))], quotas::PRODUCER_BYTE_RATE, None)
        })
        .await;
    }
}
