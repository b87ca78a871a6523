//! AlterClientQuotas. An entity gets all of its changes or none.

use floodmark_metadata::decide::AccessEdit;
use floodmark_security::{Entity, Entry, Key, Operation, Resource};
use floodmark_wire::ApiError;
use kafka_protocol::messages::alter_client_quotas_request::EntryData as Asked;
use kafka_protocol::messages::alter_client_quotas_response::{EntityData, EntryData};
use kafka_protocol::messages::{AlterClientQuotasRequest, AlterClientQuotasResponse};

use super::shared::{alter_access, code_and_message, concurrently, distinct, invalid, repeated};
use super::{Call, Handler};

impl Handler for AlterClientQuotasRequest {
    async fn handle(self, call: &Call<'_>) -> AlterClientQuotasResponse {
        let permission = call.authorize_with_reason(Operation::AlterConfigs, Resource::Cluster);
        let key = |asked: &Asked| {
            Vec::from_iter(asked.entity.iter().map(|part| (part.entity_type.clone(), part.entity_name.clone())))
        };
        let repeated = repeated(self.entries.iter().map(key));
        let answer = async |asked: Asked| {
            let alter = async {
                permission.clone()?;
                if repeated.contains(&key(&asked)) {
                    return Err(invalid("Each entity must appear at most once."));
                }
                let edits = edits(&asked)?;
                if self.validate_only { Ok(()) } else { alter_access(call, &edits).await }
            };
            let (code, message) = code_and_message(alter.await);
            let parts = key(&asked)
                .into_iter()
                .map(|(kind, name)| EntityData::default().with_entity_type(kind).with_entity_name(name));
            EntryData::default().with_error_code(code).with_error_message(message).with_entity(parts.collect())
        };
        let answers = concurrently(distinct(self.entries, key).into_iter().map(answer).collect()).await;
        AlterClientQuotasResponse::default().with_entries(answers)
    }
}

fn edits(asked: &Asked) -> Result<Vec<AccessEdit>, ApiError> {
    let entity = Entity::from_wire(asked.entity.iter().map(|part| (&*part.entity_type, part.entity_name.as_deref())))?;
    if let Some(key) = repeated(asked.ops.iter().map(|change| &change.key)).first() {
        return Err(invalid(format!("The quota {key} is given twice.")));
    }
    let edits = asked.ops.iter().map(|change| {
        let rate = (!change.remove).then_some(change.value);
        let (kind, entity) = (entity.check(&change.key, rate)?, entity.clone());
        Ok(match rate {
            Some(rate) => AccessEdit::Put(Entry::Quota(entity, kind, rate.to_bits())),
            None => AccessEdit::Remove(Key::Quota(entity, kind)),
        })
    });
    edits.collect()
}
