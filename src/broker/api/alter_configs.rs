//! AlterConfigs, which replaces all of a resource's overrides. This file also holds the code that it shares with
//! IncrementalAlterConfigs.

use floodmark_config::MemberTimers;
use floodmark_metadata::OverridesOwner;
use floodmark_metadata::decide::{AlterSettings, FindTopic, SettingEdit, SettingsTarget, check_topic_name};
use floodmark_metadata::timeline::{AdminAction, AdminChange, ValueChange};
use floodmark_security::Operation;
use floodmark_wire::{ApiError, ErrorCode};
use kafka_protocol::messages::alter_configs_request::AlterConfigsResource;
use kafka_protocol::messages::alter_configs_response::AlterConfigsResourceResponse;
use kafka_protocol::messages::{AlterConfigsRequest, AlterConfigsResponse};
use kafka_protocol::protocol::StrBytes;
use tokio::time::Instant;

use super::common::admin::run_concurrently;
use super::common::config_resources::{
    BROKER_RESOURCE, GROUP_RESOURCE, LOGGER_RESOURCE, TOPIC_RESOURCE, acl_resource_for_config,
};
use super::common::duplicates::find_duplicates;
use super::common::errors::invalid_request;
use super::common::timeouts::admin_deadline;
use super::{Handler, RequestContext};

/// The changes to one resource, from an AlterConfigs or IncrementalAlterConfigs request.
pub struct ResourceAlteration<'a> {
    /// The resource's type and name.
    pub resource: (i8, &'a str),
    /// Each setting's name and edit, or the reason why the request's edits are invalid.
    pub edits: Result<Vec<(String, SettingEdit)>, ApiError>,
    /// Whether overrides that `edits` does not mention are removed.
    pub replaces_all: bool,
    pub validate_only: bool,
}

impl Handler for AlterConfigsRequest {
    async fn handle(self, context: &RequestContext<'_>) -> AlterConfigsResponse {
        let alterations = self.resources.iter().map(|resource| ResourceAlteration {
            resource: (resource.resource_type, &resource.resource_name),
            edits: resource
                .configs
                .iter()
                .map(|config| {
                    Ok((config.name.to_string(), SettingEdit::Set(require_value(&config.name, &config.value)?)))
                })
                .collect(),
            replaces_all: true,
            validate_only: self.validate_only,
        });
        let to_response = |(resource, error): (&AlterConfigsResource, Option<ApiError>)| {
            AlterConfigsResourceResponse::default()
                .with_resource_type(resource.resource_type)
                .with_resource_name(resource.resource_name.clone())
                .with_error_code(error.as_ref().map_or(0, ApiError::wire_code))
                .with_error_message(error.and_then(|error| error.wire_message()))
        };
        let errors = alter_resources(context, alterations.collect()).await;
        AlterConfigsResponse::default().with_responses(self.resources.iter().zip(errors).map(to_response).collect())
    }
}

/// Applies each alteration independently. Returns, in the same order, the error of each one that failed.
pub async fn alter_resources(
    context: &RequestContext<'_>,
    alterations: Vec<ResourceAlteration<'_>>,
) -> Vec<Option<ApiError>> {
    let deadline = admin_deadline(0);
    let duplicates = find_duplicates(alterations.iter().map(|alteration| alteration.resource));
    let work = alterations.into_iter().map(|alteration| {
        let edits = if duplicates.contains(&alteration.resource) {
            Err(invalid_request("Each resource must appear at most once."))
        } else {
            alteration.edits
        };
        alter_resource(context, ResourceAlteration { edits, ..alteration }, deadline)
    });
    run_concurrently(work.collect()).await.into_iter().map(Result::err).collect()
}

async fn alter_resource(
    context: &RequestContext<'_>,
    alteration: ResourceAlteration<'_>,
    deadline: Instant,
) -> Result<(), ApiError> {
    let ResourceAlteration { resource, edits, replaces_all, validate_only } = alteration;
    let broker = context.broker;
    context.authorize_with_reason(Operation::AlterConfigs, acl_resource_for_config(resource))?;
    let edits = edits?;
    if let Some(name) = find_duplicates(edits.iter().map(|(name, _)| name)).first() {
        return Err(invalid_request(format!("Error due to duplicate config keys: {name}")));
    }
    let target = match resource {
        (TOPIC_RESOURCE | GROUP_RESOURCE, "") => return Err(invalid_request("Only brokers have a default resource.")),
        (TOPIC_RESOURCE, name) => {
            check_topic_name(name)?;
            SettingsTarget::Topic(context.forward_to_controller(FindTopic::Named(name.to_owned()), deadline).await?.id)
        }
        (BROKER_RESOURCE, "") => SettingsTarget::Cluster,
        (BROKER_RESOURCE, id) if id.parse() == Ok(broker.id.0) => {
            SettingsTarget::Other(OverridesOwner::Broker(broker.id))
        }
        (LOGGER_RESOURCE, _) if replaces_all => {
            return Err(invalid_request("Loggers are changed by IncrementalAlterConfigs."));
        }
        (LOGGER_RESOURCE, id) if id.parse() == Ok(broker.id.0) => {
            let changes = edits.iter().map(log_level_change).collect::<Result<Vec<_>, _>>()?;
            return alter_loggers(context, &changes, validate_only).await;
        }
        (BROKER_RESOURCE | LOGGER_RESOURCE, id) => {
            return Err(invalid_request(format!("This is broker {}, and not {id}.", broker.id)));
        }
        (GROUP_RESOURCE, id) => SettingsTarget::Other(OverridesOwner::Group(id.into())),
        (other, _) => return Err(invalid_request(format!("Unknown resource type {other}"))),
    };
    let decision = AlterSettings { target, replaces_all, edits, validate_only };
    // The bounds on a group's settings are in the broker's properties file, which the controller cannot see, so they
    // are checked here.
    if resource.0 == GROUP_RESOURCE {
        let image = broker.replicas.image();
        let (_, overrides) = decision.preview(&image)?;
        MemberTimers::read(image.setting_sources(&overrides, broker.id, &broker.config.values))
            .map_err(|error| ApiError::new(ErrorCode::InvalidConfig, error.0))?;
    }
    context.forward_to_controller(decision, deadline).await
}

async fn alter_loggers(
    context: &RequestContext<'_>,
    changes: &[(&str, Option<&str>)],
    validate_only: bool,
) -> Result<(), ApiError> {
    let loggers = &context.broker.loggers;
    let before = loggers.describe();
    loggers.alter(changes, validate_only)?;
    let changed = before.into_iter().zip(loggers.describe()).filter(|(old, new)| old != new);
    let values = changed.map(|((name, old), (_, new))| ValueChange::new(name, Some(old), Some(new)));
    let change = AdminChange::of_node(AdminAction::ChangeLogLevels, context.broker.id).with_values(values);
    context.record_changes(change.unless_without_values()).await;
    Ok(())
}

/// Converts an edit to a logger's name and its new level, where `None` resets the level.
fn log_level_change((name, edit): &(String, SettingEdit)) -> Result<(&str, Option<&str>), ApiError> {
    match edit {
        SettingEdit::Set(level) | SettingEdit::Raise(level) => Ok((name, Some(level))),
        SettingEdit::Delete => Ok((name, None)),
        SettingEdit::Append(_) | SettingEdit::Subtract(_) | SettingEdit::Restrict(_) => {
            Err(invalid_request(format!("The level of {name} is not a list.")))
        }
    }
}

pub fn require_value(name: &str, value: &Option<StrBytes>) -> Result<String, ApiError> {
    value
        .as_ref()
        .map(ToString::to_string)
        .ok_or_else(|| invalid_request(format!("Null value not supported for {name}")))
}
