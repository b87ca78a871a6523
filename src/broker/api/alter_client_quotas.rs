//! AlterClientQuotas. An entity gets all of its changes or none.

use floodmark_metadata::decide::AccessEdit;
use floodmark_security::{AccessEntry, AccessKey, Operation, QuotaEntity, Resource};
use floodmark_wire::ApiError;
use kafka_protocol::messages::alter_client_quotas_request::EntryData as Asked;
use kafka_protocol::messages::alter_client_quotas_response::{EntityData, EntryData};
use kafka_protocol::messages::{AlterClientQuotasRequest, AlterClientQuotasResponse};

use super::shared::{alter_access, code_and_message, deduplicate, find_duplicates, invalid_request, run_concurrently};
use super::{Handler, RequestContext};

impl Handler for AlterClientQuotasRequest {
    async fn handle(self, call: &RequestContext<'_>) -> AlterClientQuotasResponse {
        let permission = call.authorize_with_reason(Operation::AlterConfigs, Resource::Cluster);
        let key = |asked: &Asked| {
            Vec::from_iter(asked.entity.iter().map(|part| (part.entity_type.clone(), part.entity_name.clone())))
        };
        let repeated = find_duplicates(self.entries.iter().map(key));
        let answer = async |asked: Asked| {
            let alter = async {
                permission.clone()?;
                if repeated.contains(&key(&asked)) {
                    return Err(invalid_request("Each entity must appear at most once."));
                }
                let edits = quota_edits(&asked)?;
                if self.validate_only { Ok(()) } else { alter_access(call, &edits).await }
            };
            let (code, message) = code_and_message(alter.await);
            let parts = key(&asked)
                .into_iter()
                .map(|(kind, name)| EntityData::default().with_entity_type(kind).with_entity_name(name));
            EntryData::default().with_error_code(code).with_error_message(message).with_entity(parts.collect())
        };
        let answers = run_concurrently(deduplicate(self.entries, key).into_iter().map(answer).collect()).await;
        AlterClientQuotasResponse::default().with_entries(answers)
    }
}

fn quota_edits(asked: &Asked) -> Result<Vec<AccessEdit>, ApiError> {
    let entity =
        QuotaEntity::from_wire(asked.entity.iter().map(|part| (&*part.entity_type, part.entity_name.as_deref())))?;
    if let Some(key) = find_duplicates(asked.ops.iter().map(|change| &change.key)).first() {
        return Err(invalid_request(format!("The quota {key} is given twice.")));
    }
    let edits = asked.ops.iter().map(|change| {
        let rate = (!change.remove).then_some(change.value);
        let (kind, entity) = (entity.check(&change.key, rate)?, entity.clone());
        Ok(match rate {
            Some(rate) => AccessEdit::Put(AccessEntry::Quota(entity, kind, rate.to_bits())),
            None => AccessEdit::Remove(AccessKey::Quota(entity, kind)),
        })
    });
    edits.collect()
}
