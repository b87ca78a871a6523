//! ListConfigResources. v0 lists only client metrics subscriptions.

use floodmark_metadata::OverridesOwner;
use floodmark_security::{Operation, Resource};
use floodmark_wire::{ErrorCode, text};
use kafka_protocol::messages::list_config_resources_response::ConfigResource;
use kafka_protocol::messages::{ListConfigResourcesRequest, ListConfigResourcesResponse};

use super::common::config_resources::{
    BROKER_RESOURCE, GROUP_RESOURCE, LOGGER_RESOURCE, SUBSCRIPTION_RESOURCE, TOPIC_RESOURCE,
};
use super::{Handler, RequestContext};

const RESOURCE_TYPES: [i8; 5] =
    [TOPIC_RESOURCE, BROKER_RESOURCE, LOGGER_RESOURCE, SUBSCRIPTION_RESOURCE, GROUP_RESOURCE];

impl Handler for ListConfigResourcesRequest {
    async fn handle(self, context: &RequestContext<'_>) -> ListConfigResourcesResponse {
        let image = context.broker.replicas.image();
        let response = ListConfigResourcesResponse::default();
        if let Err(error) = context.service.authorize(Operation::DescribeConfigs, Resource::Cluster) {
            return response.with_error_code(error.code());
        }
        if !self.resource_types.iter().all(|kind| RESOURCE_TYPES.contains(kind)) {
            return response.with_error_code(ErrorCode::UnsupportedVersion.code());
        }
        let is_wanted = |kind: &i8| match context.header.version {
            0 => *kind == SUBSCRIPTION_RESOURCE,
            _ => self.resource_types.is_empty() || self.resource_types.contains(kind),
        };
        let group_id =
            |owner: &OverridesOwner| if let OverridesOwner::Group(id) = owner { Some(id.to_string()) } else { None };
        let names = |kind| match kind {
            TOPIC_RESOURCE => image.topics().map(|topic| topic.name.to_string()).collect(),
            BROKER_RESOURCE | LOGGER_RESOURCE => image.active_brokers().map(|broker| broker.id.to_string()).collect(),
            GROUP_RESOURCE => image.owners_of_overrides().filter_map(group_id).collect(),
            _ => Vec::from_iter(image.subscriptions().map(|(name, _)| name.to_string())),
        };
        let resources = RESOURCE_TYPES.into_iter().filter(is_wanted).flat_map(|kind| {
            names(kind)
                .into_iter()
                .map(move |name| ConfigResource::default().with_resource_type(kind).with_resource_name(text(&name)))
        });
        response.with_config_resources(resources.collect())
    }
}
