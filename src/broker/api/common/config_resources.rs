//! The kinds of resource that have settings, as DescribeConfigs and the requests that alter settings name them.

use floodmark_security::Resource;

// Kafka's codes for the types of resource that have settings.
pub const TOPIC_RESOURCE: i8 = 2;
pub const BROKER_RESOURCE: i8 = 4;
pub const LOGGER_RESOURCE: i8 = 8;
pub const GROUP_RESOURCE: i8 = 32;

/// The resource whose ACLs control access to the settings of a config resource, given by its type and name.
pub fn acl_resource_for_config((kind, name): (i8, &str)) -> Resource<'_> {
    match kind {
        TOPIC_RESOURCE => Resource::Topic(name),
        GROUP_RESOURCE => Resource::Group(name),
        _ => Resource::Cluster,
    }
}
