//! IncrementalAlterConfigs, for topics, brokers, loggers and groups.

use floodmark_metadata::decide::SettingEdit;
use floodmark_wire::ApiError;
use kafka_protocol::messages::incremental_alter_configs_request::{AlterConfigsResource, AlterableConfig};
use kafka_protocol::messages::incremental_alter_configs_response::AlterConfigsResourceResponse;
use kafka_protocol::messages::{IncrementalAlterConfigsRequest, IncrementalAlterConfigsResponse};

use super::alter_configs::{ResourceAlteration, alter_resources, require_value};
use super::{AdminContext, AdminHandler};
use crate::service::invalid_request;

impl AdminHandler for IncrementalAlterConfigsRequest {
    async fn handle(self, context: &AdminContext<'_>) -> IncrementalAlterConfigsResponse {
        let alterations = self.resources.iter().map(|resource| ResourceAlteration {
            resource: (resource.resource_type, &resource.resource_name),
            edits: resource.configs.iter().map(parse_edit).collect(),
            replaces_all: false,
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
        IncrementalAlterConfigsResponse::default()
            .with_responses(self.resources.iter().zip(errors).map(to_response).collect())
    }
}

fn parse_edit(config: &AlterableConfig) -> Result<(String, SettingEdit), ApiError> {
    let value = || require_value(&config.name, &config.value);
    let edit = match config.config_operation {
        0 => SettingEdit::Set(value()?),
        1 => SettingEdit::Delete,
        2 => SettingEdit::Append(value()?),
        3 => SettingEdit::Subtract(value()?),
        other => return Err(invalid_request(format!("Unknown operation type {other}"))),
    };
    Ok((config.name.to_string(), edit))
}
