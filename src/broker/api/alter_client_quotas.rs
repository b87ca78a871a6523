//! AlterClientQuotas. For each entity, either all of its changes are made or none.

use floodmark_metadata::decide::AccessEdit;
use floodmark_security::{AccessEntry, AccessKey, Operation, QuotaEntity, Resource};
use floodmark_wire::ApiError;
use kafka_protocol::messages::alter_client_quotas_request::EntryData as RequestEntry;
use kafka_protocol::messages::alter_client_quotas_response::{EntityData, EntryData};
use kafka_protocol::messages::{AlterClientQuotasRequest, AlterClientQuotasResponse};

use super::common::admin::{alter_access, run_concurrently};
use super::common::duplicates::{deduplicate, find_duplicates};
use super::common::errors::{code_and_message, invalid_request};
use super::{Handler, RequestContext};

impl Handler for AlterClientQuotasRequest {
    async fn handle(self, context: &RequestContext<'_>) -> AlterClientQuotasResponse {
        let permission = context.authorize_with_reason(Operation::AlterConfigs, Resource::Cluster);
        let entity_key = |requested: &RequestEntry| {
            Vec::from_iter(requested.entity.iter().map(|part| (part.entity_type.clone(), part.entity_name.clone())))
        };
        let duplicates = find_duplicates(self.entries.iter().map(entity_key));
        let alter_entity = async |requested: RequestEntry| {
            let alter = async {
                permission.clone()?;
                if duplicates.contains(&entity_key(&requested)) {
                    return Err(invalid_request("Each entity must appear at most once."));
                }
                let edits = quota_edits(&requested)?;
                if self.validate_only { Ok(()) } else { alter_access(context, &edits).await }
            };
            let (code, message) = code_and_message(alter.await);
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

fn quota_edits(requested: &RequestEntry) -> Result<Vec<AccessEdit>, ApiError> {
    let entity =
        QuotaEntity::from_wire(requested.entity.iter().map(|part| (&*part.entity_type, part.entity_name.as_deref())))?;
    if let Some(quota) = find_duplicates(requested.ops.iter().map(|change| &change.key)).first() {
        return Err(invalid_request(format!("The quota {quota} is given twice.")));
    }
    let edits = requested.ops.iter().map(|change| {
        let rate = (!change.remove).then_some(change.value);
        let kind = entity.check(&change.key, rate)?;
        let entity = entity.clone();
        Ok(match rate {
            Some(rate) => AccessEdit::Put(AccessEntry::Quota(entity, kind, rate.to_bits())),
            None => AccessEdit::Remove(AccessKey::Quota(entity, kind)),
        })
    });
    edits.collect()
}
