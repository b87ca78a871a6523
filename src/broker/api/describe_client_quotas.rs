//! DescribeClientQuotas.

use std::collections::BTreeMap;

use floodmark_security::{Named, Operation, QuotaEntity, QuotaEntityKind, QuotaKind, Resource};
use floodmark_wire::{ApiError, ErrorCode, text};
use kafka_protocol::messages::describe_client_quotas_request::ComponentData;
use kafka_protocol::messages::describe_client_quotas_response::{EntityData, EntryData, ValueData};
use kafka_protocol::messages::{DescribeClientQuotasRequest, DescribeClientQuotasResponse};

use super::shared::invalid_request;
use super::{Handler, RequestContext};

const MATCH_EXACT: i8 = 0;
const MATCH_DEFAULT: i8 = 1;
const MATCH_ANY: i8 = 2;

impl Handler for DescribeClientQuotasRequest {
    async fn handle(self, call: &RequestContext<'_>) -> DescribeClientQuotasResponse {
        let response = DescribeClientQuotasResponse::default();
        match find_matching_quotas(call, &self) {
            Ok(entries) => response.with_entries(Some(entries)),
            Err(error) => {
                response.with_error_code(error.wire_code()).with_error_message(error.wire_message()).with_entries(None)
            }
        }
    }
}

fn find_matching_quotas(
    call: &RequestContext<'_>,
    request: &DescribeClientQuotasRequest,
) -> Result<Vec<EntryData>, ApiError> {
    call.authorize_with_reason(Operation::DescribeConfigs, Resource::Cluster)?;
    let wanted = request.components.iter().map(validate_component).collect::<Result<BTreeMap<_, _>, _>>()?;
    if wanted.len() < request.components.len() || wanted.len() > 1 && wanted.contains_key(&QuotaEntityKind::Ip) {
        return Err(invalid_request("A filter names each entity type at most once, and an ip by itself."));
    }
    let fits = |QuotaEntity(parts): &QuotaEntity| {
        let has = |(kind, asked): (&QuotaEntityKind, &&ComponentData)| {
            parts
                .get(kind)
                .is_some_and(|name| asked.match_type == MATCH_ANY || name.as_deref() == asked._match.as_deref())
        };
        wanted.iter().all(has) && (!request.strict || parts.len() == wanted.len())
    };
    let image = call.broker.replicas.image();
    let found = Vec::from_iter(image.access.quotas.iter().filter(|(entity, ..)| fits(entity)));
    Ok(found.chunk_by(|one, next| one.0 == next.0).map(describe_entity).collect())
}

fn validate_component(asked: &ComponentData) -> Result<(QuotaEntityKind, &ComponentData), ApiError> {
    match (QuotaEntityKind::from_name(&asked.entity_type), asked.match_type, &asked._match) {
        (Some(kind), MATCH_EXACT, Some(_)) | (Some(kind), MATCH_DEFAULT | MATCH_ANY, None) => Ok((kind, asked)),
        (None, ..) if !asked.entity_type.is_empty() => Err(ApiError::new(
            ErrorCode::UnsupportedVersion,
            format!("There is no entity type {:?}.", asked.entity_type),
        )),
        _ => Err(invalid_request("A filter takes an entity type, and a name if and only if it matches exactly.")),
    }
}

/// They share an entity.
fn describe_entity(quotas: &[(&QuotaEntity, QuotaKind, f64)]) -> EntryData {
    let (QuotaEntity(parts), ..) = quotas[0];
    let parts = parts.iter().map(|(kind, name)| {
        EntityData::default().with_entity_type(kind.name().into()).with_entity_name(name.as_deref().map(text))
    });
    let values =
        quotas.iter().map(|&(_, kind, rate)| ValueData::default().with_key(kind.name().into()).with_value(rate));
    EntryData::default().with_entity(parts.collect()).with_values(values.collect())
}
