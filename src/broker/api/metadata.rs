//! Metadata. In v0 an empty list means every topic, before v4 auto-creation cannot be declined, and from v12 a topic
//! may be asked for by id.

use std::sync::Arc;
use std::time::Duration;

use floodmark_metadata::decide::check_topic_name;
use floodmark_metadata::{
    BrokerRegistration, BrokerState, MetadataImage, OFFSETS_TOPIC, TRANSACTIONS_TOPIC, Topic, is_internal_topic,
};
use floodmark_security::{Operation, Resource};
use floodmark_wire::{ErrorCode, text};
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::metadata_response::{
    MetadataResponseBroker, MetadataResponsePartition, MetadataResponseTopic,
};
use kafka_protocol::messages::{BrokerId, MetadataRequest, MetadataResponse, TopicName};

use super::shared::{BrokerEndpoint, broker_ids, deduplicate, offline_replicas};
use super::{Handler, RequestContext};
use crate::failover::leads_any_partition_of;
use crate::topics::TopicRef;

/// If one reply both drops a broker and moves its partitions, librdkafka can forget their new leaders for up to a second.
const LISTED_AFTER_DEPARTURE: Duration = Duration::from_millis(500);

impl Handler for MetadataRequest {
    async fn handle(self, call: &RequestContext<'_>) -> MetadataResponse {
        let (broker, listener) = (call.broker, &*call.client.listener);
        let asked = self.topics.filter(|topics| call.header.version > 0 || !topics.is_empty());
        let asked = asked.map(|topics| deduplicate(topics, |topic| (requested_name(topic).cloned(), topic.topic_id)));
        let creates = self.allow_auto_topic_creation && broker.config.auto_create_topics;
        if creates {
            let image = broker.replicas.image();
            let names = asked.iter().flatten().filter_map(|topic| Some(requested_name(topic)?.as_str()));
            let may_create = |name: &&str| {
                check_topic_name(name).is_ok()
                    && ([OFFSETS_TOPIC, TRANSACTIONS_TOPIC].contains(name) || !is_internal_topic(name))
                    && call.is_allowed(Operation::Describe, Resource::Topic(name))
                    && call.authorize_topic_creation(name).is_ok()
            };
            broker
                .auto_create_topics(
                    &names.filter(|name| image.topic_named(name).is_none()).filter(may_create).collect::<Vec<_>>(),
                )
                .await;
        }

        let names_as_leader = |image: &MetadataImage, id| match &asked {
            None => image.partitions().any(|(_, partition)| partition.leader == Some(id)),
            Some(asked) => asked.iter().any(|asked| {
                find_requested_topic(call, image, asked, creates)
                    .is_ok_and(|topic| leads_any_partition_of(image, topic, id))
            }),
        };
        broker.wait_for_failover(names_as_leader).await;

        let image = broker.replicas.image();
        let describe = |topic: &Topic| describe_topic(&image, topic, call);
        let answer = |asked| {
            find_requested_topic(call, &image, &asked, creates)
                .map_or_else(|error| topic_error(asked, error, call), describe)
        };
        let is_seen = |topic: &&Arc<Topic>| call.is_allowed(Operation::Describe, Resource::Topic(&topic.name));
        let mut topics: Vec<_> = match asked {
            None => image.topics().filter(is_seen).map(|topic| describe(topic)).collect(),
            Some(asked) => asked.into_iter().map(answer).collect(),
        };
        for topic in topics.iter_mut().filter(|topic| topic.error_code != ErrorCode::TopicAuthorizationFailed.code()) {
            let resource = Resource::Topic(topic.name.as_ref().map_or("", |name| name.as_str()));
            topic.topic_authorized_operations =
                call.authorized_operations(resource, self.include_topic_authorized_operations);
        }
        let is_listed = |each: &&Arc<BrokerRegistration>| {
            each.state == BrokerState::Active
                || broker
                    .replicas
                    .time_since_departure(each.id_and_epoch())
                    .is_some_and(|time| time < LISTED_AFTER_DEPARTURE)
        };
        let brokers =
            image.brokers().filter(is_listed).filter_map(|broker| BrokerEndpoint::on_listener(broker, listener)).map(
                |broker| {
                    MetadataResponseBroker::default()
                        .with_node_id(broker.id())
                        .with_host(broker.host())
                        .with_port(broker.port())
                        .with_rack(broker.rack())
                },
            );
        MetadataResponse::default()
            .with_brokers(brokers.collect())
            .with_cluster_id(image.cluster_name().map(Into::into))
            .with_controller_id(BrokerId(broker.controller_for_clients(&image).0))
            .with_topics(topics)
            .with_cluster_authorized_operations(
                call.authorized_operations(Resource::Cluster, self.include_cluster_authorized_operations),
            )
    }
}

/// An id wins over a name.
fn requested_name(asked: &MetadataRequestTopic) -> Option<&TopicName> {
    asked.name.as_ref().filter(|_| asked.topic_id.is_nil())
}

fn find_requested_topic<'a>(
    call: &RequestContext<'_>,
    image: &'a MetadataImage,
    asked: &MetadataRequestTopic,
    creates: bool,
) -> Result<&'a Topic, ErrorCode> {
    let Some(name) = requested_name(asked) else {
        return Ok(call.authorized_topic(Operation::Describe, &TopicRef::WithId(asked.topic_id.into()), image)?);
    };
    match call.authorized_topic_named(Operation::Describe, name, image) {
        Err(error @ ErrorCode::UnknownTopicOrPartition) => {
            let permission = if creates { call.authorize_topic_creation(name) } else { Ok(()) };
            Err(permission.and(check_topic_name(name)).map_or_else(|refusal| refusal.code(), |()| error))
        }
        found => Ok(found?),
    }
}

fn topic_error(asked: MetadataRequestTopic, error: ErrorCode, call: &RequestContext<'_>) -> MetadataResponseTopic {
    let name = requested_name(&asked).cloned().or_else(|| (call.header.version < 12).then(Default::default));
    MetadataResponseTopic::default()
        .with_error_code(error.code())
        .with_is_internal(name.as_ref().is_some_and(|name| is_internal_topic(name)))
        .with_name(name)
        .with_topic_id(asked.topic_id)
}

fn describe_topic(image: &MetadataImage, topic: &Topic, call: &RequestContext<'_>) -> MetadataResponseTopic {
    let listener = &*call.client.listener;
    let partitions = image.partitions_of(topic.id, 0).map(|(index, partition)| {
        let (leader, error) = match BrokerEndpoint::of_leader(image, partition, listener) {
            Ok(leader) => (leader.id(), 0),
            Err(_) if call.header.version < 6 => (BrokerId(-1), ErrorCode::LeaderNotAvailable.code()),
            Err(error) => (BrokerId(-1), error.code()),
        };
        MetadataResponsePartition::default()
            .with_error_code(error)
            .with_partition_index(index)
            .with_leader_id(leader)
            .with_leader_epoch(partition.leader_epoch.0)
            .with_replica_nodes(broker_ids(&partition.replicas))
            .with_isr_nodes(broker_ids(&partition.in_sync_replicas))
            .with_offline_replicas(offline_replicas(image, partition, listener))
    });
    MetadataResponseTopic::default()
        .with_name(Some(text(&topic.name)))
        .with_topic_id(topic.id.uuid())
        .with_is_internal(is_internal_topic(&topic.name))
        .with_partitions(partitions.collect())
}
