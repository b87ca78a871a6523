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

use super::common::endpoints::{BrokerEndpoint, offline_replicas};
use super::common::ids::broker_ids;
use super::{Handler, RequestContext};
use crate::failover::leads_any_partition_of;
use crate::service::duplicates::deduplicate;
use crate::topics::TopicRef;

/// How long a broker stays in responses after it ceases to be active. If one response both drops a broker and moves its
/// partitions, librdkafka can forget their new leaders for up to a second.
const LISTED_AFTER_DEPARTURE: Duration = Duration::from_millis(500);

impl Handler for MetadataRequest {
    async fn handle(self, context: &RequestContext<'_>) -> MetadataResponse {
        let broker = context.broker;
        let listener = &*context.client.listener;
        let requested = self.topics.filter(|topics| context.header.version > 0 || !topics.is_empty());
        let requested =
            requested.map(|topics| deduplicate(topics, |topic| (requested_name(topic).cloned(), topic.topic_id)));
        let auto_creates = self.allow_auto_topic_creation && broker.config.auto_create_topics;
        if auto_creates {
            let image = broker.replicas.image();
            let names = requested.iter().flatten().filter_map(|topic| Some(requested_name(topic)?.as_str()));
            let may_create = |name: &&str| {
                check_topic_name(name).is_ok()
                    && ([OFFSETS_TOPIC, TRANSACTIONS_TOPIC].contains(name) || !is_internal_topic(name))
                    && context.service.is_allowed(Operation::Describe, Resource::Topic(name))
                    && context.service.authorize_topic_creation(name).is_ok()
            };
            let missing: Vec<_> = names.filter(|name| image.topic_named(name).is_none()).filter(may_create).collect();
            broker.server.auto_create_topics(Some(context.service.actor()), &missing).await;
        }

        let names_as_leader = |image: &MetadataImage, id| match &requested {
            None => image.partitions().any(|(_, partition)| partition.leader == Some(id)),
            Some(requested) => requested.iter().any(|requested| {
                find_requested_topic(context, image, requested, auto_creates)
                    .is_ok_and(|topic| leads_any_partition_of(image, topic, id))
            }),
        };
        broker.wait_for_failover(names_as_leader).await;

        let image = broker.replicas.image();
        let describe = |topic: &Topic| describe_topic(&image, topic, context);
        let describe_requested = |requested| {
            find_requested_topic(context, &image, &requested, auto_creates)
                .map_or_else(|error| topic_error(requested, error, context), describe)
        };
        let is_visible =
            |topic: &&Arc<Topic>| context.service.is_allowed(Operation::Describe, Resource::Topic(&topic.name));
        let mut topics: Vec<_> = match requested {
            None => image.topics().filter(is_visible).map(|topic| describe(topic)).collect(),
            Some(requested) => requested.into_iter().map(describe_requested).collect(),
        };
        for topic in topics.iter_mut().filter(|topic| topic.error_code != ErrorCode::TopicAuthorizationFailed.code()) {
            let resource = Resource::Topic(topic.name.as_ref().map_or("", |name| name.as_str()));
            topic.topic_authorized_operations =
                context.service.authorized_operations(resource, self.include_topic_authorized_operations);
        }
        let is_listed = |registration: &&Arc<BrokerRegistration>| {
            if registration.state == BrokerState::Active {
                return true;
            }
            let time_since_departure = broker.replicas.time_since_departure(registration.id_and_epoch());
            time_since_departure.is_some_and(|time| time < LISTED_AFTER_DEPARTURE)
        };
        let listed = image.brokers().filter(is_listed);
        let endpoints = listed.filter_map(|registration| BrokerEndpoint::on_listener(registration, listener));
        let brokers = endpoints.map(|endpoint| {
            MetadataResponseBroker::default()
                .with_node_id(endpoint.id())
                .with_host(endpoint.host())
                .with_port(endpoint.port())
                .with_rack(endpoint.rack())
        });
        MetadataResponse::default()
            .with_brokers(brokers.collect())
            .with_cluster_id(image.cluster_name().map(Into::into))
            .with_controller_id(BrokerId(broker.server.controller_for_clients(&image).0))
            .with_topics(topics)
            .with_cluster_authorized_operations(
                context.service.authorized_operations(Resource::Cluster, self.include_cluster_authorized_operations),
            )
    }
}

/// The name by which a topic is requested. `None` if the request gives an id, which takes precedence.
fn requested_name(requested: &MetadataRequestTopic) -> Option<&TopicName> {
    requested.name.as_ref().filter(|_| requested.topic_id.is_nil())
}

fn find_requested_topic<'a>(
    context: &RequestContext<'_>,
    image: &'a MetadataImage,
    requested: &MetadataRequestTopic,
    auto_creates: bool,
) -> Result<&'a Topic, ErrorCode> {
    let Some(name) = requested_name(requested) else {
        let topic_ref = TopicRef::WithId(requested.topic_id.into());
        return Ok(context.service.authorized_topic(Operation::Describe, &topic_ref, image)?);
    };
    match context.service.authorized_topic_named(Operation::Describe, name, image) {
        Err(error @ ErrorCode::UnknownTopicOrPartition) => {
            // Prefer an error that says why the topic was not, or could not be, created.
            let permission = if auto_creates { context.service.authorize_topic_creation(name) } else { Ok(()) };
            match permission.and(check_topic_name(name)) {
                Ok(()) => Err(error),
                Err(reason) => Err(reason.code()),
            }
        }
        found => Ok(found?),
    }
}

fn topic_error(
    requested: MetadataRequestTopic,
    error: ErrorCode,
    context: &RequestContext<'_>,
) -> MetadataResponseTopic {
    let name = requested_name(&requested).cloned().or_else(|| (context.header.version < 12).then(Default::default));
    MetadataResponseTopic::default()
        .with_error_code(error.code())
        .with_is_internal(name.as_ref().is_some_and(|name| is_internal_topic(name)))
        .with_name(name)
        .with_topic_id(requested.topic_id)
}

fn describe_topic(image: &MetadataImage, topic: &Topic, context: &RequestContext<'_>) -> MetadataResponseTopic {
    let listener = &*context.client.listener;
    let partitions = image.partitions_of(topic.id, 0).map(|(index, partition)| {
        let (leader, error) = match BrokerEndpoint::of_leader(image, partition, listener) {
            Ok(leader) => (leader.id(), 0),
            Err(_) if context.header.version < 6 => (BrokerId(-1), ErrorCode::LeaderNotAvailable.code()),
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
