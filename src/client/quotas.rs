//! Listing and changing the quotas of clients.

use floodmark_security::{Named, QuotaEntity};
use floodmark_wire::text;
use kafka_protocol::messages::alter_client_quotas_request::{EntityData, EntryData, OpData};
use kafka_protocol::messages::{AlterClientQuotasRequest, DescribeClientQuotasRequest};

use crate::{Client, Result, check_error_with_message, single_entry};

/// One quota of one entity, such as a user's `producer_byte_rate`.
#[derive(Clone, Debug, PartialEq)]
pub struct QuotaDescription {
    pub entity: QuotaEntity,
    pub name: String,
    pub rate: f64,
}

impl Client {
    /// Lists all quotas, sorted by entity and name.
    pub async fn describe_quotas(&self) -> Result<Vec<QuotaDescription>> {
        let response = self.call_any_broker(&DescribeClientQuotasRequest::default(), 0..=1).await?;
        check_error_with_message(response.error_code, &response.error_message)?;
        let mut quotas = Vec::new();
        for entry in response.entries.iter().flatten() {
            let parts = entry.entity.iter().map(|part| (&*part.entity_type, part.entity_name.as_deref()));
            let entity = QuotaEntity::from_wire(parts)?;
            for value in &entry.values {
                quotas.push(QuotaDescription {
                    entity: entity.clone(),
                    name: value.key.to_string(),
                    rate: value.value,
                });
            }
        }
        quotas.sort_by(|one, other| (&one.entity, &one.name).cmp(&(&other.entity, &other.name)));
        Ok(quotas)
    }

    /// Sets each quota to its rate, or deletes it if the rate is `None`. The changes apply atomically.
    pub async fn alter_quotas(&self, entity: &QuotaEntity, changes: &[(&str, Option<f64>)]) -> Result<()> {
        let parts = entity.0.iter().map(|(kind, name)| {
            EntityData::default().with_entity_type(kind.name().into()).with_entity_name(name.as_deref().map(text))
        });
        let changes = changes.iter().map(|&(name, rate)| {
            OpData::default().with_key(text(name)).with_value(rate.unwrap_or_default()).with_remove(rate.is_none())
        });
        let entry = EntryData::default().with_entity(parts.collect()).with_ops(changes.collect());
        let request = AlterClientQuotasRequest::default().with_entries(vec![entry]);
        let result = single_entry(self.call_any_broker(&request, 0..=1).await?.entries)?;
        check_error_with_message(result.error_code, &result.error_message)
    }
}
