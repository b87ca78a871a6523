//! IncrementalAlterConfigs, for topics, brokers, loggers and groups.

use floodmark_metadata::decide::Edit;
use floodmark_wire::ApiError;
use kafka_protocol::messages::incremental_alter_configs_request::{AlterConfigsResource, AlterableConfig};
use kafka_protocol::messages::incremental_alter_configs_response::AlterConfigsResourceResponse;
use kafka_protocol::messages::{IncrementalAlterConfigsRequest, IncrementalAlterConfigsResponse};

use super::alter_configs::{Alteration, alter_all, value_of};
use super::shared::invalid;
use super::{Call, Handler};

impl Handler for IncrementalAlterConfigsRequest {
    async fn handle(self, call: &Call<'_>) -> IncrementalAlterConfigsResponse {
        let alterations = self.resources.iter().map(|resource| Alteration {
            resource: (resource.resource_type, &resource.resource_name),
            edits: resource.configs.iter().map(edit).collect(),
            replaces_all: false,
            validate_only: self.validate_only,
        });
        let answer = |(resource, error): (&AlterConfigsResource, Option<ApiError>)| {
            AlterConfigsResourceResponse::default()
                .with_resource_type(resource.resource_type)
                .with_resource_name(resource.resource_name.clone())
                .with_error_code(error.as_ref().map_or(0, ApiError::wire_code))
                .with_error_message(error.and_then(|error| error.wire_message()))
        };
        let errors = alter_all(call, alterations.collect()).await;
        IncrementalAlterConfigsResponse::default()
            .with_responses(self.resources.iter().zip(errors).map(answer).collect())
    }
}

fn edit(config: &AlterableConfig) -> Result<(String, Edit), ApiError> {
    let value = || value_of(&config.name, &config.value);
    let edit = match config.config_operation {
        0 => Edit::Set(value()?),
        1 => Edit::Delete,
        2 => Edit::Append(value()?),
        3 => Edit::Subtract(value()?),
        other => return Err(invalid(format!("Unknown operation type {other}"))),
    };
    Ok((config.name.to_string(), edit))
}
