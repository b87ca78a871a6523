//! Keys that are set and deleted in a compacted topic, while every replica is read in full again and again.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result};
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::records::RecordBatchDecoder;
use rdkafka::producer::{BaseProducer, BaseRecord, DeliveryResult, Producer, ProducerContext};
use rdkafka::{ClientContext, Message};
use serde::{Deserialize, Serialize};

use super::{Workload, WorkloadTopic};
use crate::Node;
use crate::checker::{Anomaly, AnomalyCause, Findings, ParsedHistory};
use crate::clients::socket::{NodeSocket, protocol_string};
use crate::clients::{admin, producer};
use crate::history::{HistoryEntry, HistoryEvent, Micros};
use crate::run::Run;
use crate::setup::Acks;

/// Its topic is not listed, since the common checks expect every record to stay.
pub const WORKLOAD: Workload = Workload { name: "compaction", topics: &[], start, finish, check };
const TOPIC: WorkloadTopic = WorkloadTopic {
    name: "table",
    partitions: 1,
    settings: &[
        ("cleanup.policy", "compact"),
        ("segment.ms", "1000"),
        ("min.cleanable.dirty.ratio", "0.01"),
        ("delete.retention.ms", "2000"),
    ],
};
/// A reading that takes longer may rightly see a value and miss its tombstone.
const TOMBSTONE_RETENTION_US: Micros = 2_000_000;
const KEYS: u32 = 300;
/// A shorter run may be over before the first compaction.
const SECONDS_TO_COMPACT: u64 = 30;

const LOST_KEY: Anomaly = Anomaly {
    name: "lost-key",
    meaning: "A replica has no value for a key whose last write gave it one.",
    cause: AnomalyCause::Loss,
};
const STALE_KEY: Anomaly = Anomaly {
    name: "stale-key",
    meaning: "A replica's last value for a key is one that was since replaced or deleted.",
    cause: AnomalyCause::Loss,
};

/// One client makes all of them, in order.
#[derive(Serialize, Deserialize)]
struct KeyUpdate {
    key: u32,
    /// Unique and rising.
    number: u64,
    is_tombstone: bool,
    began_us: Micros,
    /// If it was acknowledged. It is negative if librdkafka took that from the answer to a later batch.
    offset: Option<i64>,
}

impl HistoryEvent for KeyUpdate {
    const KIND: &str = "update";
}

/// All that one replica showed before `end`.
#[derive(Default, Serialize, Deserialize)]
struct TableSnapshot {
    via: Node,
    began_us: Micros,
    end: i64,
    records: i64,
    /// Each key that has a value, with the number of its last update.
    values: Vec<(u32, u64)>,
}

impl HistoryEvent for TableSnapshot {
    const KIND: &str = "table";
}

struct UpdateRecorder(Arc<Run>);

impl ClientContext for UpdateRecorder {}

impl ProducerContext for UpdateRecorder {
    type DeliveryOpaque = Box<KeyUpdate>;

    fn delivery(&self, result: &DeliveryResult<'_>, update: Box<KeyUpdate>) {
        self.0.history.record(&KeyUpdate { offset: result.as_ref().ok().map(Message::offset), ..*update });
    }
}

fn start(run: &Arc<Run>) {
    run.spawn_client(|run| admin::create_topic(run, &TOPIC).and_then(|()| update_keys(run)));
    run.spawn_client(|run| {
        for node in run.setup.node_ids().cycle().take_while(|_| run.is_under_load()) {
            read_table(run, node).inspect(|table| run.history.record(table)).ok();
            sleep(Duration::from_millis(300));
        }
        Ok(())
    });
}

fn finish(run: &Run) -> Result<()> {
    run.setup.node_ids().filter_map(|node| read_table(run, node).ok()).for_each(|table| run.history.record(&table));
    Ok(())
}

/// Low keys change often and high ones seldom.
fn update_keys(run: &Arc<Run>) -> Result<()> {
    while run.is_under_load() {
        let client: BaseProducer<_> =
            producer::config(run, "updater").create_with_context(UpdateRecorder(run.clone()))?;
        while run.is_under_load() && client.client().fatal_error().is_none() {
            let (key, number, is_tombstone) =
                (fastrand::u32(..=fastrand::u32(..KEYS)), run.next_value(), fastrand::u8(..3) == 0);
            let update = Box::new(KeyUpdate { key, number, is_tombstone, began_us: run.history.now(), offset: None });
            let (key, value) = (key.to_string(), number.to_string());
            let record = BaseRecord::with_opaque_to(TOPIC.name, update).key(&key);
            // One that is refused here was never sent.
            drop(client.send(if is_tombstone { record } else { record.payload(&value) }));
            client.poll(Duration::from_millis(20));
        }
        producer::close(run, &client)?;
    }
    Ok(())
}

fn read_table(run: &Run, via: Node) -> Result<TableSnapshot> {
    let (mut socket, mut values) = (NodeSocket::to(run, via), BTreeMap::new());
    let mut table = TableSnapshot { via, began_us: run.history.now(), ..TableSnapshot::default() };
    loop {
        let partitions = vec![FetchPartition::default().with_fetch_offset(table.end).with_partition_max_bytes(1 << 20)];
        let topics = vec![FetchTopic::default().with_topic(protocol_string(TOPIC.name)).with_partitions(partitions)];
        let mut answers = socket
            .call(&FetchRequest::default().with_topics(topics), 12)?
            .responses
            .into_iter()
            .flat_map(|topic| topic.partitions);
        let answer = answers.next().filter(|answer| answer.error_code == 0);
        let (mut bytes, from) = (answer.and_then(|answer| answer.records).context("no such replica")?, table.end);
        for record in RecordBatchDecoder::decode_all(&mut bytes)?
            .into_iter()
            .flat_map(|batch| batch.records)
            .filter(|record| record.offset >= from)
        {
            values.insert(
                parse_number(record.key.as_deref()).context("a key is no number")?,
                parse_number(record.value.as_deref()),
            );
            (table.end, table.records) = (record.offset + 1, table.records + 1);
        }
        if table.end == from {
            table.values = values.into_iter().filter_map(|(key, value)| Some((key, value?))).collect();
            return Ok(table);
        }
    }
}

fn parse_number<T: std::str::FromStr>(field: Option<&[u8]>) -> Option<T> {
    str::from_utf8(field?).ok()?.parse().ok()
}

fn check(case: &ParsedHistory, findings: &mut Findings) -> Result<()> {
    let (mut updates, tables) = (case.history.entries::<KeyUpdate>()?, case.history.entries::<TableSnapshot>()?);
    let compacted = tables.iter().filter(|table| table.records < table.end).count();
    findings.require("readings of a compacted log", compacted, (case.setup.seconds >= SECONDS_TO_COMPACT).into());
    updates.sort_by_key(|update| update.number);
    let (mut begun, mut last) = (updates.iter().peekable(), BTreeMap::new());
    for table in &tables {
        last.extend(
            std::iter::from_fn(|| begun.next_if(|update| update.began_us <= table.at))
                .map(|update| (update.key, update)),
        );
        let values = BTreeMap::from_iter(table.values.iter().copied());
        // Only a key's last update is sure to stay, and only if it is committed and was within reach.
        for update in last.values().filter(|update| {
            case.setup.acks == Acks::All && update.offset.is_some_and(|offset| (0..table.end).contains(&offset))
        }) {
            check_key(table, update, values.get(&update.key).copied(), findings);
        }
    }
    Ok(())
}

fn check_key(
    table: &HistoryEntry<TableSnapshot>,
    update: &HistoryEntry<KeyUpdate>,
    found: Option<u64>,
    findings: &mut Findings,
) {
    let (KeyUpdate { key, number, is_tombstone, .. }, via, lines) = (&**update, table.via, [update.line, table.line]);
    match found {
        None if !is_tombstone => {
            findings.add(&LOST_KEY, format!("node {via} lacks key {key}, set by update {number}"), lines)
        }
        Some(_) if *is_tombstone && table.at.saturating_sub(table.began_us) > TOMBSTONE_RETENTION_US => {}
        Some(old) if old != *number => {
            findings.add(&STALE_KEY, format!("node {via} has update {old} for key {key}, and not {number}"), lines)
        }
        _ => {}
    }
}
