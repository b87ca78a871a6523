//! DescribeClientQuotas, which lists the quotas of the entities that match a filter.

use std::collections::BTreeMap;

use floodmark_security::{Named, Operation, QuotaEntity, QuotaEntityKind, QuotaKind, Resource};
use floodmark_wire::{ApiError, ErrorCode, text};
use kafka_protocol::messages::describe_client_quotas_request::ComponentData;
use kafka_protocol::messages::describe_client_quotas_response::{EntityData, EntryData, ValueData};
use kafka_protocol::messages::{DescribeClientQuotasRequest, DescribeClientQuotasResponse};

use super::{Handler, RequestContext};
use crate::service::invalid_request;

const MATCH_EXACT: i8 = 0;
const MATCH_DEFAULT: i8 = 1;
const MATCH_ANY: i8 = 2;

impl Handler for DescribeClientQuotasRequest {
    async fn handle(self, context: &RequestContext<'_>) -> DescribeClientQuotasResponse {
        let response = DescribeClientQuotasResponse::default();
        match find_matching_quotas(context, &self) {
            Ok(entries) => response.with_entries(Some(entries)),
            Err(error) => {
                response.with_error_code(error.wire_code()).with_error_message(error.wire_message()).with_entries(None)
            }
        }
    }
}

fn find_matching_quotas(
    context: &RequestContext<'_>,
    request: &DescribeClientQuotasRequest,
) -> Result<Vec<EntryData>, ApiError> {
    context.service.authorize_with_reason(Operation::DescribeConfigs, Resource::Cluster)?;
    let components = request.components.iter().map(validate_component).collect::<Result<BTreeMap<_, _>, _>>()?;
    let repeats_a_type = components.len() < request.components.len();
    let combines_ip = components.len() > 1 && components.contains_key(&QuotaEntityKind::Ip);
    if repeats_a_type || combines_ip {
        return Err(invalid_request(
            "A filter may name each entity type only once, and cannot combine ip with another type.",
        ));
    }
    let matches_filter = |QuotaEntity(parts): &QuotaEntity| {
        let has_component = |(kind, requested): (&QuotaEntityKind, &&ComponentData)| {
            parts
                .get(kind)
                .is_some_and(|name| requested.match_type == MATCH_ANY || name.as_deref() == requested._match.as_deref())
        };
        components.iter().all(has_component) && (!request.strict || parts.len() == components.len())
    };
    let image = context.broker.replicas.image();
    let matching = Vec::from_iter(image.access.quotas.iter().filter(|(entity, ..)| matches_filter(entity)));
    Ok(matching.chunk_by(|one, next| one.0 == next.0).map(describe_entity).collect())
}

fn validate_component(requested: &ComponentData) -> Result<(QuotaEntityKind, &ComponentData), ApiError> {
    match (QuotaEntityKind::from_name(&requested.entity_type), requested.match_type, &requested._match) {
        (Some(kind), MATCH_EXACT, Some(_)) | (Some(kind), MATCH_DEFAULT | MATCH_ANY, None) => Ok((kind, requested)),
        (None, ..) if !requested.entity_type.is_empty() => Err(ApiError::new(
            ErrorCode::UnsupportedVersion,
            format!("There is no entity type {:?}.", requested.entity_type),
        )),
        _ => Err(invalid_request(
            "A filter needs an entity type. It must have a name for an exact match, and none otherwise.",
        )),
    }
}

/// Describes quotas that all belong to the same entity. `quotas` must not be empty.
fn describe_entity(quotas: &[(&QuotaEntity, QuotaKind, f64)]) -> EntryData {
    let (QuotaEntity(parts), ..) = quotas[0];
    let parts = parts.iter().map(|(kind, name)| {
        EntityData::default().with_entity_type(kind.name().into()).with_entity_name(name.as_deref().map(text))
    });
    let values =
        quotas.iter().map(|&(_, kind, rate)| ValueData::default().with_key(kind.name().into()).with_value(rate));
    EntryData::default().with_entity(parts.collect()).with_values(values.collect())
}
