//! AlterClientQuotas. For each entity, either all of its changes are made or none.

use floodmark_security::QuotaEntity;
use kafka_protocol::messages::alter_client_quotas_request::EntryData as RequestEntry;
use kafka_protocol::messages::alter_client_quotas_response::{EntityData, EntryData};
use kafka_protocol::messages::{AlterClientQuotasRequest, AlterClientQuotasResponse};

use super::common::errors::code_and_message;
use super::common::timeouts::admin_deadline;
use super::{AdminContext, AdminHandler};
use crate::service::duplicates::{deduplicate, find_duplicates};
use crate::service::invalid_request;
use crate::service::run_concurrently;

impl AdminHandler for AlterClientQuotasRequest {
    async fn handle(self, context: &AdminContext<'_>) -> AlterClientQuotasResponse {
        let deadline = admin_deadline(0);
        let entity_key = |requested: &RequestEntry| {
            Vec::from_iter(requested.entity.iter().map(|part| (part.entity_type.clone(), part.entity_name.clone())))
        };
        let duplicates = find_duplicates(self.entries.iter().map(entity_key));
        let alter_entity = async |requested: RequestEntry| {
            let entity = if duplicates.contains(&entity_key(&requested)) {
                Err(invalid_request("Each entity must appear at most once."))
            } else {
                let parts = requested.entity.iter().map(|part| (&*part.entity_type, part.entity_name.as_deref()));
                QuotaEntity::from_wire(parts)
            };
            let changes =
                Vec::from_iter(requested.ops.iter().map(|op| (op.key.as_str(), (!op.remove).then_some(op.value))));
            let (code, message) =
                code_and_message(context.service.alter_quotas(entity, &changes, self.validate_only, deadline).await);
            let parts = entity_key(&requested)
                .into_iter()
                .map(|(kind, name)| EntityData::default().with_entity_type(kind).with_entity_name(name));
            EntryData::default().with_error_code(code).with_error_message(message).with_entity(parts.collect())
        };
        let entries =
            run_concurrently(deduplicate(self.entries, entity_key).into_iter().map(alter_entity).collect()).await;
        AlterClientQuotasResponse::default().with_entries(entries)
    }
}
