//! AlterConfigs, which replaces all of a resource's overrides. This file also holds the code that it shares with
//! IncrementalAlterConfigs.

use floodmark_metadata::decide::SettingEdit;
use floodmark_security::Operation;
use floodmark_wire::ApiError;
use kafka_protocol::messages::alter_configs_request::AlterConfigsResource;
use kafka_protocol::messages::alter_configs_response::AlterConfigsResourceResponse;
use kafka_protocol::messages::{AlterConfigsRequest, AlterConfigsResponse};
use kafka_protocol::protocol::StrBytes;

use super::common::config_resources::parse_config_resource;
use super::common::timeouts::admin_deadline;
use super::{AdminContext, AdminHandler};
use crate::service::duplicates::find_duplicates;
use crate::service::{SettingsChange, invalid_request, run_concurrently};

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

impl AdminHandler for AlterConfigsRequest {
    async fn handle(self, context: &AdminContext<'_>) -> AlterConfigsResponse {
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
    context: &AdminContext<'_>,
    alterations: Vec<ResourceAlteration<'_>>,
) -> Vec<Option<ApiError>> {
    let deadline = admin_deadline(0);
    let duplicates = find_duplicates(alterations.iter().map(|alteration| alteration.resource));
    let alter = async |ResourceAlteration { resource, edits, replaces_all, validate_only }| {
        let edits = if duplicates.contains(&resource) {
            Err(invalid_request("Each resource must appear at most once."))
        } else {
            edits
        };
        let resource = parse_config_resource(&context.service, Operation::AlterConfigs, resource)?;
        let change = edits.map(|edits| SettingsChange { edits, replaces_all, validate_only });
        context.service.alter_settings(resource, change, deadline).await
    };
    run_concurrently(alterations.into_iter().map(alter).collect()).await.into_iter().map(Result::err).collect()
}

pub fn require_value(name: &str, value: &Option<StrBytes>) -> Result<String, ApiError> {
    value
        .as_ref()
        .map(ToString::to_string)
        .ok_or_else(|| invalid_request(format!("Null value not supported for {name}")))
}
