//! Setting and finding quotas.

use floodmark_wire::text;
use kafka_protocol::messages::alter_client_quotas_request::{EntityData, EntryData, OpData};
use kafka_protocol::messages::describe_client_quotas_request::ComponentData;
use kafka_protocol::messages::*;

use crate::talk::Talk;

pub const PRODUCE: &str = "producer_byte_rate";
const CONNECT: &str = "connection_creation_rate";
const EXACT: i8 = 0;
const DEFAULT: i8 = 1;
const ANY: i8 = 2;

type Entity<'a> = &'a [(&'a str, Option<&'a str>)];

pub fn alter(entity: Entity<'_>, key: &str, rate: Option<f64>) -> AlterClientQuotasRequest {
    let parts = entity
        .iter()
        .map(|(kind, name)| EntityData::default().with_entity_type(text(kind)).with_entity_name(name.map(text)));
    let change = OpData::default().with_key(text(key)).with_value(rate.unwrap_or(0.0)).with_remove(rate.is_none());
    AlterClientQuotasRequest::default()
        .with_entries(vec![EntryData::default().with_entity(parts.collect()).with_ops(vec![change])])
}

pub fn find(parts: &[(&str, i8, Option<&str>)]) -> DescribeClientQuotasRequest {
    let component = |&(kind, how, name): &(&str, i8, Option<&str>)| {
        ComponentData::default().with_entity_type(text(kind)).with_match_type(how).with_match(name.map(text))
    };
    DescribeClientQuotasRequest::default().with_components(parts.iter().map(component).collect())
}

pub async fn run(talk: &mut Talk) {
    let ann: Entity = &[("user", Some("ann"))];
    let quotas: [(Entity, &str); 5] = [
        (ann, PRODUCE),
        (&[("user", None)], "consumer_byte_rate"),
        (&[("user", Some("ann")), ("client-id", Some("app"))], "request_percentage"),
        (&[("client-id", None)], "controller_mutation_rate"),
        (&[("ip", Some("192.0.2.1"))], CONNECT),
    ];
    for (entity, key) in quotas {
        talk.each(key, |_| alter(entity, key, Some(1e9))).await;
    }
    let refused: [(&str, Entity, &str, f64); 9] = [
        ("unknown key", ann, "speed", 1.0),
        ("zero", ann, PRODUCE, 0.0),
        ("a fraction of a byte", ann, PRODUCE, 1.5),
        ("connections of a user", ann, CONNECT, 1.0),
        ("bytes of an address", &[("ip", None)], PRODUCE, 1.0),
        ("an address and a user", &[("ip", None), ("user", None)], CONNECT, 1.0),
        ("unknown type", &[("team", Some("a"))], PRODUCE, 1.0),
        ("no entity", &[], PRODUCE, 1.0),
        ("no name", &[("user", Some(""))], PRODUCE, 1.0),
    ];
    for (step, entity, key, rate) in refused {
        talk.once(step, alter(entity, key, Some(rate))).await;
    }
    talk.once("validate", alter(&[("user", Some("bob"))], PRODUCE, Some(1.0)).with_validate_only(true)).await;
    talk.until(1, &find(&[]), |reply| reply.entries.iter().flatten().count() == quotas.len()).await;

    talk.each("all", |_| find(&[])).await;
    talk.once("strictly nothing", find(&[]).with_strict(true)).await;
    for (step, how, name) in [("one", EXACT, Some("ann")), ("the default", DEFAULT, None), ("any", ANY, None)] {
        talk.once(&format!("{step} user"), find(&[("user", how, name)])).await;
        talk.once(&format!("{step} user, strictly"), find(&[("user", how, name)]).with_strict(true)).await;
    }
    talk.once("addresses", find(&[("ip", ANY, None)])).await;
    talk.once("find an unknown type", find(&[("team", ANY, None)])).await;
    talk.once("find a type twice", find(&[("user", ANY, None), ("user", ANY, None)])).await;
    talk.once("find an address and a user", find(&[("user", ANY, None), ("ip", ANY, None)])).await;
    talk.once("find exactly no name", find(&[("user", EXACT, None)])).await;
    for (entity, key) in quotas {
        talk.once(&format!("remove {key}"), alter(entity, key, None)).await;
    }
    talk.until(1, &find(&[]), |reply| reply.entries.iter().flatten().count() == 0).await;
}
