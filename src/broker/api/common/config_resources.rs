//! The kinds of resource that have settings, as DescribeConfigs and the requests that alter settings name them.

use floodmark_security::{Operation, Resource};
use floodmark_wire::ApiError;

use crate::service::{ConfigResource, Service, invalid_request};

// Kafka's codes for the types of resource that have settings.
pub const TOPIC_RESOURCE: i8 = 2;
pub const BROKER_RESOURCE: i8 = 4;
pub const LOGGER_RESOURCE: i8 = 8;
pub const SUBSCRIPTION_RESOURCE: i8 = 16;
pub const GROUP_RESOURCE: i8 = 32;

/// The resource with this type and name. A caller is told that the type is unknown only if it may do `operation` on the
/// cluster.
pub fn parse_config_resource<'a>(
    service: &Service<'_>,
    operation: Operation,
    (kind, name): (i8, &'a str),
) -> Result<ConfigResource<'a>, ApiError> {
    match kind {
        TOPIC_RESOURCE => Ok(ConfigResource::Topic(name)),
        BROKER_RESOURCE => Ok(ConfigResource::Node(name)),
        LOGGER_RESOURCE => Ok(ConfigResource::Loggers(name)),
        SUBSCRIPTION_RESOURCE => Ok(ConfigResource::Subscription(name)),
        GROUP_RESOURCE => Ok(ConfigResource::Group(name)),
        other => {
            service.authorize_with_reason(operation, Resource::Cluster)?;
            Err(invalid_request(format!("Unknown resource type {other}")))
        }
    }
}
