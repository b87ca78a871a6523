//! Authorization probes: a request for every API at every version, each of which would change or reveal something if it
//! were allowed.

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
use crate::scenarios::settings::{self, BROKER_RESOURCE, GROUP_RESOURCE, LOGGER_RESOURCE, SET, TOPIC_RESOURCE};
use crate::scenarios::{
    classic_groups, committed_offsets, consumer_groups, deletion, fetch, reassignment, streams_groups,
    transactional_reads,
};
use crate::share_consumer::*;
use crate::transactional_producer::TransactionalProducer;

/// The resources that the probes aim at: a topic, a group, a transactional id, a user, a quota and an ACL, all with the
/// same name.
#[derive(Clone, Copy)]
pub struct ProbeTarget {
    pub topic: TestTopic,
    pub producer: TransactionalProducer,
    pub group_coordinator: i32,
    pub transaction_coordinator: i32,
}

impl ProbeTarget {
    /// Creates the resources. The client must be logged in as a super user.
    pub async fn set_up(client: &mut ParityClient) -> Self {
        const NAME: &str = "hidden";
        let topic = client.create_topic(NAME, 1, &[]).await;
        client.produce_unrecorded(topic, batch(&[1])).await;
        client.call_unrecorded(0, &users::upsert_credentials(&[(NAME, 1, 4096)])).await;
        let request = quotas::alter_quota(&[("user", Some(NAME))], quotas::PRODUCER_BYTE_RATE, Some(1e9));
        client.call_unrecorded(1, &request).await;
        client.call_unrecorded(3, &acls::create_acls(&[acls::allow(NAME, acls::READ, acls::TOPIC, NAME)])).await;
        client.connect_to_group_coordinator().await;
        client.call_unrecorded(9, &topic.commit(NAME, 1)).await;
        let group_coordinator = client.node;
        let producer = client.init_transactional_producer(NAME, 600_000).await;
        client.call_unrecorded(3, &producer.add_partitions(&[(topic, &[0])], 3)).await;
        Self { topic, producer, group_coordinator, transaction_coordinator: client.node }
    }

    /// Sends every probe. `who` is the prefix of each step label.
    pub async fn probe_all(self, client: &mut ParityClient, who: &str) {
        self.probe_partitions(client, who).await;
        self.probe_topics(client, who).await;
        self.probe_membership(client, who).await;
        self.probe_offsets(client, who).await;
        self.probe_share_groups(client, who).await;
        self.probe_transactions(client, who).await;
        self.probe_cluster(client, who).await;
        self.probe_access(client, who).await;
    }

    pub async fn probe_partitions(self, client: &mut ParityClient, who: &str) {
        let topic = self.topic;
        let step = |what| format!("{who}: {what}");
        client.connect_to(1).await;
        client.record_all_versions(&step("produce"), |_| topic.produce(batch(&[2]))).await;
        client.record_all_versions(&step("fetch"), |_| topic.fetch(0)).await;
        client.record_all_versions(&step("list offsets"), |_| topic.list_offset(LATEST)).await;
        client.record_all_versions(&step("end of an epoch"), |_| fetch::offset_for_leader_epoch(topic, 0, 0)).await;
        client.record_all_versions(&step("delete records"), |_| deletion::delete_records(topic, 1)).await;
        let mut producers = transactional_reads::describe_producers(topic);
        producers.topics.truncate(1);
        client.record_latest(&step("producers"), producers).await;
    }

    pub async fn probe_topics(self, client: &mut ParityClient, who: &str) {
        let TestTopic { name, id } = self.topic;
        let step = |what| format!("{who}: {what}");
        client.connect_to(1).await;
        client
            .record_all_versions(&step("metadata"), |version| {
                metadata(&[name]).with_include_topic_authorized_operations(version >= 8)
            })
            .await;
        client.record_latest(&step("metadata of all"), metadata(&[]).with_topics(None)).await;
        let by_id = MetadataRequestTopic::default().with_name(None).with_topic_id(id);
        client.record_latest(&step("metadata by id"), metadata(&[]).with_topics(Some(vec![by_id]))).await;
        let one = describe_topic_partitions_request::TopicRequest::default().with_name(text(name));
        let request = DescribeTopicPartitionsRequest::default().with_topics(vec![one]);
        client.record_latest(&step("partitions"), request).await;
        client.record_latest(&step("partitions of all"), DescribeTopicPartitionsRequest::default()).await;
        client.record_all_versions(&step("create"), |_| create_topics(vec![new_topic(name, &[], &[])])).await;
        let grown = CreatePartitionsTopic::default().with_name(text(name)).with_count(2).with_assignments(None);
        let grow = CreatePartitionsRequest::default().with_topics(vec![grown]).with_timeout_ms(30_000);
        client.record_all_versions(&step("grow"), |_| grow.clone()).await;
        let delete = DeleteTopicsRequest::default().with_timeout_ms(30_000);
        let state = DeleteTopicState::default;
        client.record_versions(&step("delete"), 1..=5, |_| delete.clone().with_topic_names(vec![text(name)])).await;
        let request = delete.clone().with_topics(vec![state().with_name(Some(text(name)))]);
        client.record_latest(&step("delete"), request).await;
        client.record_latest(&step("delete by id"), delete.with_topics(vec![state().with_topic_id(id)])).await;
        for resource @ (kind, _) in
            [(TOPIC_RESOURCE, name), (GROUP_RESOURCE, name), (BROKER_RESOURCE, "1"), (LOGGER_RESOURCE, "1")]
        {
            let step = |what| format!("{who}: {what} settings of kind {kind}");
            let key = "retention.ms";
            client.record_all_versions(&step("describe"), |_| settings::describe_configs(resource, &[])).await;
            if kind == TOPIC_RESOURCE || kind == GROUP_RESOURCE {
                let key = if kind == TOPIC_RESOURCE { key } else { "consumer.session.timeout.ms" };
                client
                    .record_all_versions(&step("edit"), |_| {
                        settings::incremental_alter_configs(resource, &[(SET, key, Some("50000"))])
                    })
                    .await;
                client.record_all_versions(&step("replace"), |_| settings::alter_configs(resource, &[])).await;
            }
        }
    }

    pub async fn probe_membership(self, client: &mut ParityClient, who: &str) {
        let TestTopic { name, .. } = self.topic;
        let step = |what| format!("{who}: {what}");
        client.connect_to(self.group_coordinator).await;
        let member = classic_groups::ClassicGroupMember::new(name, self.topic);
        client.record_all_versions(&step("join"), |_| member.join()).await;
        client.record_all_versions(&step("sync"), |_| member.sync(&[0])).await;
        client.record_all_versions(&step("heartbeat"), |_| member.heartbeat()).await;
        client.record_all_versions(&step("leave"), |version| member.leave(version)).await;
        client.record_all_versions(&step("delete a group"), |_| committed_offsets::delete_groups(&[name])).await;
    }

    pub async fn probe_offsets(self, client: &mut ParityClient, who: &str) {
        let topic @ TestTopic { name, .. } = self.topic;
        let step = |what| format!("{who}: {what}");
        client.connect_to(self.group_coordinator).await;
        client
            .record_all_versions(&step("subscribe"), |_| {
                consumer_groups::ConsumerProtocolMember::new(name, "m", topic).join()
            })
            .await;
        client.record_all_versions(&step("commit"), |_| topic.commit(name, 9)).await;
        client.record_all_versions(&step("offsets"), |version| fetch_offsets(name, Some(topic), version)).await;
        client.record_versions(&step("all offsets"), 2..=10, |version| fetch_offsets(name, None, version)).await;
        client.record_latest(&step("delete offsets"), committed_offsets::delete_offsets(name, &[topic])).await;
        let describe = committed_offsets::describe_group(name);
        client
            .record_all_versions(&step("group"), |version| {
                describe.clone().with_include_authorized_operations(version >= 3)
            })
            .await;
        client.record_all_versions(&step("consumer group"), |_| consumer_groups::describe_consumer_group(name)).await;
        let thread = streams_groups::StreamsMember::new(name, "m", vec![streams_groups::reading("0", &[name])]);
        client.record_all_versions(&step("stream"), |_| thread.join()).await;
        client.record_all_versions(&step("streams group"), |_| streams_groups::describe_streams_group(name)).await;
        client.record_latest(&step("topology description"), streams_groups::update_description(name)).await;
        client.record_all_versions(&step("groups"), |_| ListGroupsRequest::default()).await;
    }

    pub async fn probe_share_groups(self, client: &mut ParityClient, who: &str) {
        let topic @ TestTopic { name, .. } = self.topic;
        let step = |what| format!("{who}: {what}");
        let consumer = ShareConsumer::new(name, "m", topic);
        client.connect_to(self.group_coordinator).await;
        client.record_latest(&step("share"), consumer.join()).await;
        client.record_latest(&step("share group"), describe_share_group(name)).await;
        client.record_all_versions(&step("share offsets"), |_| describe_share_offsets(name, Some((topic, &[0])))).await;
        client.record_latest(&step("all share offsets"), describe_share_offsets(name, None)).await;
        client.record_latest(&step("alter share offsets"), alter_share_offsets(name, topic, &[(0, 1)])).await;
        client.record_latest(&step("delete share offsets"), delete_share_offsets(name, &[topic])).await;
        client.connect_to(1).await;
        client.record_all_versions(&step("share fetch"), |_| consumer.poll()).await;
        let acknowledge = consumer.acknowledge(&[(0, 0, &[ACCEPT])]);
        client
            .record_all_versions(&step("acknowledge"), |version| {
                acknowledge.clone().with_share_session_epoch(version.into())
            })
            .await;
    }

    pub async fn probe_transactions(self, client: &mut ParityClient, who: &str) {
        let producer = self.producer;
        let step = |what| format!("{who}: {what}");
        self.probe_topics_in_transactions(client, who).await;
        client
            .record_all_versions(&step("take over an id"), |_| {
                crate::transactional_producer::init_producer_id(producer.transactional_id)
            })
            .await;
        client.record_all_versions(&step("add offsets"), |_| producer.add_offsets(self.topic.name)).await;
        client.record_all_versions(&step("end"), |_| producer.end_txn(true)).await;
    }

    pub async fn probe_topics_in_transactions(self, client: &mut ParityClient, who: &str) {
        let Self { topic, producer, .. } = self;
        let step = |what| format!("{who}: {what}");
        client.connect_to(1).await;
        client.record_all_versions(&step("produce in a transaction"), |_| producer.produce(topic, 0, 2)).await;
        client
            .record_all_versions(&step("idempotence"), |_| InitProducerIdRequest::default().with_transactional_id(None))
            .await;
        client.connect_to(self.group_coordinator).await;
        client
            .record_all_versions(&step("commit in a transaction"), |_| producer.commit_offset(topic.name, topic, 9))
            .await;
        client.connect_to(self.transaction_coordinator).await;
        client
            .record_all_versions(&step("add partitions"), |version| producer.add_partitions(&[(topic, &[0])], version))
            .await;
        client.record_latest(&step("transaction"), producer.describe()).await;
        client.record_all_versions(&step("transactions"), |_| ListTransactionsRequest::default()).await;
    }

    async fn probe_cluster(self, client: &mut ParityClient, who: &str) {
        let TestTopic { name, .. } = self.topic;
        let step = |what| format!("{who}: {what}");
        client.connect_to(1).await;
        for kind in 0..=1 {
            let find = |version| match FindCoordinatorRequest::default().with_key_type(kind) {
                request if version < 4 => request.with_key(text(name)),
                request => request.with_coordinator_keys(vec![text(name)]),
            };
            client.record_versions(&format!("{who}: coordinator of kind {kind}"), kind.into()..=6, find).await;
        }
        let cluster = DescribeClusterRequest::default().with_include_cluster_authorized_operations(true);
        client.record_all_versions(&step("cluster"), |_| cluster.clone()).await;
        let defaults = [(SET, "log.retention.ms", Some("50000"))];
        let request = settings::incremental_alter_configs((BROKER_RESOURCE, ""), &defaults);
        client.record_latest(&step("edit the defaults"), request).await;
        let request = settings::incremental_alter_configs((BROKER_RESOURCE, "1"), &defaults);
        client.record_latest(&step("edit a broker"), request).await;
        client.record_latest(&step("replace a broker's"), settings::alter_configs((BROKER_RESOURCE, "1"), &[])).await;
        let request = settings::incremental_alter_configs((LOGGER_RESOURCE, "1"), &[(SET, "root", Some("DEBUG"))]);
        client.record_latest(&step("edit a logger"), request).await;
        client.record_all_versions(&step("resources"), |_| ListConfigResourcesRequest::default()).await;

        let elected = elect_leaders_request::TopicPartitions::default().with_topic(text(name)).with_partitions(vec![0]);
        client
            .record_all_versions(&step("elect"), |_| {
                ElectLeadersRequest::default().with_topic_partitions(Some(vec![elected.clone()]))
            })
            .await;
        client.record_all_versions(&step("reassign"), |_| reassignment::reassign(name, 0, Some(&[2]))).await;
        client.record_latest(&step("reassignments"), reassignment::list_reassignments(None)).await;
        client.record_all_versions(&step("directories"), |_| DescribeLogDirsRequest::default().with_topics(None)).await;
        let moved = AlterReplicaLogDirTopic::default().with_name(text(name)).with_partitions(vec![0]);
        let directory = AlterReplicaLogDir::default().with_path(text("/absent")).with_topics(vec![moved]);
        client
            .record_all_versions(&step("relocate"), |_| {
                AlterReplicaLogDirsRequest::default().with_dirs(vec![directory.clone()])
            })
            .await;
        let marked = WritableTxnMarkerTopic::default().with_name(text(name)).with_partition_indexes(vec![0]);
        let marker = WritableTxnMarker::default().with_producer_id(self.producer.producer_id.into());
        let markers = WriteTxnMarkersRequest::default().with_markers(vec![marker.with_topics(vec![marked])]);
        client.record_all_versions(&step("markers"), |_| markers.clone()).await;

        let quorum = describe_quorum_request::TopicData::default().with_topic_name(text("__cluster_metadata"));
        let quorum =
            DescribeQuorumRequest::default().with_topics(vec![quorum.with_partitions(vec![Default::default()])]);
        client.record_all_versions(&step("quorum"), |_| quorum.clone()).await;
        let feature = FeatureUpdateKey::default().with_feature(text("group.version")).with_max_version_level(1);
        client
            .record_all_versions(&step("features"), |_| {
                UpdateFeaturesRequest::default().with_feature_updates(vec![feature.clone()])
            })
            .await;
        client.record_latest(&step("unregister"), UnregisterBrokerRequest::default().with_broker_id(BrokerId(3))).await;
        client
            .record_latest(
                &step("unregister a controller"),
                UnregisterControllerRequest::default().with_controller_id(3),
            )
            .await;
        let id = 3;
        let directory = Uuid::from_u128(7);
        let add = AddRaftVoterRequest::default().with_cluster_id(None).with_voter_id(id).with_timeout_ms(5000);
        client.record_all_versions(&step("add a voter"), |_| add.clone().with_voter_directory_id(directory)).await;
        let remove = RemoveRaftVoterRequest::default().with_cluster_id(None).with_voter_id(id);
        client.record_latest(&step("remove a voter"), remove.with_voter_directory_id(directory)).await;
    }

    async fn probe_access(self, client: &mut ParityClient, who: &str) {
        let name = self.topic.name;
        let step = |what| format!("{who}: {what}");
        client.record_all_versions(&step("ACLs"), |_| acls::describe_all_acls()).await;
        client
            .record_all_versions(&step("grant"), |_| {
                acls::create_acls(&[acls::allow("nobody", acls::READ, acls::TOPIC, name)])
            })
            .await;
        client.record_all_versions(&step("revoke"), |_| acls::delete_acls(acls::describe_all_acls())).await;
        client.record_latest(&step("users"), users::describe_credentials(&[])).await;
        client.record_latest(&step("user"), users::describe_credentials(&[name])).await;
        client.record_latest(&step("set a password"), users::upsert_credentials(&[(name, 2, 4096)])).await;
        client.record_latest(&step("delete a user"), users::delete_credential(name, 1)).await;
        client.record_all_versions(&step("quotas"), |_| quotas::describe_quotas(&[])).await;
        client
            .record_all_versions(&step("lift a quota"), |_| {
                quotas::alter_quota(&[("user", Some(name))], quotas::PRODUCER_BYTE_RATE, None)
            })
            .await;
    }
}
