//! AlterClientQuotas and DescribeClientQuotas.

use floodmark_wire::text;
use kafka_protocol::messages::alter_client_quotas_request::{EntityData, EntryData, OpData};
use kafka_protocol::messages::describe_client_quotas_request::ComponentData;
use kafka_protocol::messages::*;

use crate::client::ParityClient;

pub const PRODUCER_BYTE_RATE: &str = "producer_byte_rate";
const CONNECTION_CREATION_RATE: &str = "connection_creation_rate";
// The match types of DescribeClientQuotas.
const EXACT: i8 = 0;
const DEFAULT: i8 = 1;
const ANY: i8 = 2;

/// The type and the name of each part of a quota entity. A name of `None` stands for the default entity.
type Entity<'a> = &'a [(&'a str, Option<&'a str>)];

/// Sets one quota, or removes it if `rate` is `None`.
pub fn alter_quota(entity: Entity<'_>, key: &str, rate: Option<f64>) -> AlterClientQuotasRequest {
    let parts = entity.iter().map(|(entity_type, name)| {
        EntityData::default().with_entity_type(text(entity_type)).with_entity_name(name.map(text))
    });
    let change = OpData::default().with_key(text(key)).with_value(rate.unwrap_or(0.0)).with_remove(rate.is_none());
    AlterClientQuotasRequest::default()
        .with_entries(vec![EntryData::default().with_entity(parts.collect()).with_ops(vec![change])])
}

pub fn describe_quotas(parts: &[(&str, i8, Option<&str>)]) -> DescribeClientQuotasRequest {
    let component = |&(entity_type, match_type, name): &(&str, i8, Option<&str>)| {
        ComponentData::default()
            .with_entity_type(text(entity_type))
            .with_match_type(match_type)
            .with_match(name.map(text))
    };
    DescribeClientQuotasRequest::default().with_components(parts.iter().map(component).collect())
}

pub async fn run(client: &mut ParityClient) {
    let ann: Entity = &[("user", Some("ann"))];
    let quotas: [(Entity, &str); 5] = [
        (ann, PRODUCER_BYTE_RATE),
        (&[("user", None)], "consumer_byte_rate"),
        (&[("user", Some("ann")), ("client-id", Some("app"))], "request_percentage"),
        (&[("client-id", None)], "controller_mutation_rate"),
        (&[("ip", Some("192.0.2.1"))], CONNECTION_CREATION_RATE),
    ];
    for (entity, key) in quotas {
        client.record_all_versions(key, |_| alter_quota(entity, key, Some(1e9))).await;
    }
    let refused: [(&str, Entity, &str, f64); 9] = [
        ("unknown key", ann, "speed", 1.0),
        ("zero", ann, PRODUCER_BYTE_RATE, 0.0),
        ("a fraction of a byte", ann, PRODUCER_BYTE_RATE, 1.5),
        ("connections of a user", ann, CONNECTION_CREATION_RATE, 1.0),
        ("bytes of an address", &[("ip", None)], PRODUCER_BYTE_RATE, 1.0),
        ("an address and a user", &[("ip", None), ("user", None)], CONNECTION_CREATION_RATE, 1.0),
        ("unknown type", &[("team", Some("a"))], PRODUCER_BYTE_RATE, 1.0),
        ("no entity", &[], PRODUCER_BYTE_RATE, 1.0),
        ("no name", &[("user", Some(""))], PRODUCER_BYTE_RATE, 1.0),
    ];
    for (step, entity, key, rate) in refused {
        client.record_latest(step, alter_quota(entity, key, Some(rate))).await;
    }
    let request = alter_quota(&[("user", Some("bob"))], PRODUCER_BYTE_RATE, Some(1.0)).with_validate_only(true);
    client.record_latest("validate", request).await;
    let request = describe_quotas(&[]);
    client.retry_until(1, &request, |response| response.entries.iter().flatten().count() == quotas.len()).await;

    client.record_all_versions("all", |_| describe_quotas(&[])).await;
    client.record_latest("strictly nothing", describe_quotas(&[]).with_strict(true)).await;
    for (step, match_type, name) in [("one", EXACT, Some("ann")), ("the default", DEFAULT, None), ("any", ANY, None)] {
        client.record_latest(&format!("{step} user"), describe_quotas(&[("user", match_type, name)])).await;
        let request = describe_quotas(&[("user", match_type, name)]).with_strict(true);
        client.record_latest(&format!("{step} user, strictly"), request).await;
    }
    client.record_latest("addresses", describe_quotas(&[("ip", ANY, None)])).await;
    client.record_latest("find an unknown type", describe_quotas(&[("team", ANY, None)])).await;
    client.record_latest("find a type twice", describe_quotas(&[("user", ANY, None), ("user", ANY, None)])).await;
    let request = describe_quotas(&[("user", ANY, None), ("ip", ANY, None)]);
    client.record_latest("find an address and a user", request).await;
    client.record_latest("find exactly no name", describe_quotas(&[("user", EXACT, None)])).await;
    for (entity, key) in quotas {
        client.record_latest(&format!("remove {key}"), alter_quota(entity, key, None)).await;
    }
    client.retry_until(1, &describe_quotas(&[]), |response| response.entries.iter().flatten().count() == 0).await;
}
