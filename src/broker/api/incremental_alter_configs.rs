//! IncrementalAlterConfigs, for topics and for the cluster's defaults of topic settings.

use floodmark_metadata::decide::{AlterSettings, Edit, FindTopic, check_topic_name};
use floodmark_wire::{ApiError, ErrorCode};
use kafka_protocol::messages::incremental_alter_configs_request::{AlterConfigsResource, AlterableConfig};
use kafka_protocol::messages::incremental_alter_configs_response::AlterConfigsResourceResponse;
use kafka_protocol::messages::{IncrementalAlterConfigsRequest, IncrementalAlterConfigsResponse};
use tokio::time::Instant;

use super::shared::{BROKER_RESOURCE, TOPIC_RESOURCE, admin_deadline, concurrently, repeated};
use super::{Call, Handler};

impl Handler for IncrementalAlterConfigsRequest {
    async fn handle(self, call: &Call<'_>) -> IncrementalAlterConfigsResponse {
        let key = |resource: &AlterConfigsResource| (resource.resource_type, resource.resource_name.clone());
        let (deadline, repeated) = (admin_deadline(0), repeated(self.resources.iter().map(key)));
        let answer = async |resource: &AlterConfigsResource| {
            let outcome = match repeated.contains(&key(resource)) {
                true => Err(invalid("Each resource must appear at most once.")),
                false => alter(call, resource, self.validate_only, deadline).await,
            };
            AlterConfigsResourceResponse::default()
                .with_resource_type(resource.resource_type)
                .with_resource_name(resource.resource_name.clone())
                .with_error_code(outcome.as_ref().err().map_or(0, ApiError::wire_code))
                .with_error_message(outcome.err().and_then(|error| error.wire_message()))
        };
        IncrementalAlterConfigsResponse::default()
            .with_responses(concurrently(self.resources.iter().map(answer).collect()).await)
    }
}

async fn alter(
    call: &Call<'_>,
    resource: &AlterConfigsResource,
    validate_only: bool,
    deadline: Instant,
) -> Result<(), ApiError> {
    if let Some(name) = repeated(resource.configs.iter().map(|config| &config.name)).first() {
        return Err(invalid(format!("Error due to duplicate config keys: {name}")));
    }
    let edits = resource.configs.iter().map(edit).collect::<Result<_, _>>()?;
    let topic = match (resource.resource_type, resource.resource_name.as_str()) {
        (TOPIC_RESOURCE, "") => return Err(invalid("Default topic resources are not allowed.")),
        (TOPIC_RESOURCE, name) => {
            check_topic_name(name)?;
            Some(call.broker.forward(FindTopic::Named(name.to_owned()), deadline).await?.id)
        }
        (BROKER_RESOURCE, "") => None,
        (BROKER_RESOURCE, id) => {
            return Err(invalid(format!(
                "The settings of broker {id} come from its file; only the cluster's default can be altered."
            )));
        }
        (other, _) => return Err(invalid(format!("Unknown resource type {other}"))),
    };
    call.broker.forward(AlterSettings { topic, edits, validate_only }, deadline).await
}

fn edit(config: &AlterableConfig) -> Result<(String, Edit), ApiError> {
    let value = || {
        config
            .value
            .as_ref()
            .map(ToString::to_string)
            .ok_or_else(|| invalid(format!("Null value not supported for {}", config.name)))
    };
    let edit = match config.config_operation {
        0 => Edit::Set(value()?),
        1 => Edit::Delete,
        2 => Edit::Append(value()?),
        3 => Edit::Subtract(value()?),
        other => return Err(invalid(format!("Unknown operation type {other}"))),
    };
    Ok((config.name.to_string(), edit))
}

fn invalid(problem: impl Into<String>) -> ApiError {
    ApiError::new(ErrorCode::InvalidRequest, problem)
}
