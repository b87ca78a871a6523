//! AlterConfigs, which replaces all of a resource's overrides, and what it shares with IncrementalAlterConfigs.

use floodmark_config::MemberTimers;
use floodmark_metadata::Owner;
use floodmark_metadata::decide::{AlterSettings, Edit, FindTopic, Subject, check_topic_name};
use floodmark_security::Operation;
use floodmark_wire::{ApiError, ErrorCode};
use kafka_protocol::messages::alter_configs_request::AlterConfigsResource;
use kafka_protocol::messages::alter_configs_response::AlterConfigsResourceResponse;
use kafka_protocol::messages::{AlterConfigsRequest, AlterConfigsResponse};
use kafka_protocol::protocol::StrBytes;
use tokio::time::Instant;

use super::shared::{
    BROKER_RESOURCE, GROUP_RESOURCE, LOGGER_RESOURCE, TOPIC_RESOURCE, admin_deadline, concurrently, invalid,
    owner_of_settings, repeated,
};
use super::{Call, Handler};

/// One resource of either request.
pub struct Alteration<'a> {
    pub resource: (i8, &'a str),
    pub edits: Result<Vec<(String, Edit)>, ApiError>,
    pub replaces_all: bool,
    pub validate_only: bool,
}

impl Handler for AlterConfigsRequest {
    async fn handle(self, call: &Call<'_>) -> AlterConfigsResponse {
        let alterations = self.resources.iter().map(|resource| Alteration {
            resource: (resource.resource_type, &resource.resource_name),
            edits: resource
                .configs
                .iter()
                .map(|config| Ok((config.name.to_string(), Edit::Set(value_of(&config.name, &config.value)?))))
                .collect(),
            replaces_all: true,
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
        AlterConfigsResponse::default().with_responses(self.resources.iter().zip(errors).map(answer).collect())
    }
}

/// The error of each, if it has one.
pub async fn alter_all(call: &Call<'_>, alterations: Vec<Alteration<'_>>) -> Vec<Option<ApiError>> {
    let (deadline, repeated) = (admin_deadline(0), repeated(alterations.iter().map(|each| each.resource)));
    let work = alterations.into_iter().map(|each| {
        let edits = if repeated.contains(&each.resource) {
            Err(invalid("Each resource must appear at most once."))
        } else {
            each.edits
        };
        alter(call, Alteration { edits, ..each }, deadline)
    });
    concurrently(work.collect()).await.into_iter().map(Result::err).collect()
}

async fn alter(call: &Call<'_>, alteration: Alteration<'_>, deadline: Instant) -> Result<(), ApiError> {
    let (Alteration { resource, edits, replaces_all, validate_only }, broker) = (alteration, call.broker);
    call.authorize_with_reason(Operation::AlterConfigs, owner_of_settings(resource))?;
    let edits = edits?;
    if let Some(name) = repeated(edits.iter().map(|(name, _)| name)).first() {
        return Err(invalid(format!("Error due to duplicate config keys: {name}")));
    }
    let subject = match resource {
        (TOPIC_RESOURCE | GROUP_RESOURCE, "") => return Err(invalid("Only brokers have a default resource.")),
        (TOPIC_RESOURCE, name) => {
            check_topic_name(name)?;
            Subject::Topic(broker.forward(FindTopic::Named(name.to_owned()), deadline).await?.id)
        }
        (BROKER_RESOURCE, "") => Subject::Cluster,
        (BROKER_RESOURCE, id) if id.parse() == Ok(broker.id.0) => Subject::Other(Owner::Broker(broker.id)),
        (LOGGER_RESOURCE, _) if replaces_all => return Err(invalid("Loggers are changed by IncrementalAlterConfigs.")),
        (LOGGER_RESOURCE, id) if id.parse() == Ok(broker.id.0) => {
            return broker.loggers.alter(&edits.iter().map(log_level).collect::<Result<Vec<_>, _>>()?, validate_only);
        }
        (BROKER_RESOURCE | LOGGER_RESOURCE, id) => {
            return Err(invalid(format!("This is broker {}, and not {id}.", broker.id)));
        }
        (GROUP_RESOURCE, id) => Subject::Other(Owner::Group(id.into())),
        (other, _) => return Err(invalid(format!("Unknown resource type {other}"))),
    };
    let decision = AlterSettings { subject, replaces_all, edits, validate_only };
    // The bounds on a group's settings are in a broker's file, which the controller does not know.
    if resource.0 == GROUP_RESOURCE {
        let image = broker.replicas.image();
        let (_, overrides) = decision.preview(&image)?;
        MemberTimers::read(image.sources(&overrides, broker.id, &broker.config.values))
            .map_err(|error| ApiError::new(ErrorCode::InvalidConfig, error.0))?;
    }
    broker.forward(decision, deadline).await
}

fn log_level((name, edit): &(String, Edit)) -> Result<(&str, Option<&str>), ApiError> {
    match edit {
        Edit::Set(level) | Edit::Raise(level) => Ok((name, Some(level))),
        Edit::Delete => Ok((name, None)),
        Edit::Append(_) | Edit::Subtract(_) | Edit::Restrict(_) => {
            Err(invalid(format!("The level of {name} is not a list.")))
        }
    }
}

pub fn value_of(name: &str, value: &Option<StrBytes>) -> Result<String, ApiError> {
    value.as_ref().map(ToString::to_string).ok_or_else(|| invalid(format!("Null value not supported for {name}")))
}
