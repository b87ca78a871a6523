//! The `compaction` workload: keys are set and deleted in a compacted topic, while every replica is repeatedly read in
//! full.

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

/// [`TOPIC`] is not listed in `topics`, since the common checks expect every record to stay.
pub const WORKLOAD: Workload = Workload { name: "compaction", topics: &[], start, settle: |_| (), finish, check };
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
/// The topic's `delete.retention.ms`. A read that takes longer may legally see a value and miss its tombstone.
const TOMBSTONE_RETENTION_US: Micros = 2_000_000;
const KEYS: u32 = 300;
/// A run that is shorter than this may end before the first compaction, so it is not required to see one.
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

/// A write that sets or deletes a key. One client makes all the updates, in order.
#[derive(Serialize, Deserialize)]
struct KeyUpdate {
    key: u32,
    /// A unique, rising number, which is also the record's value.
    number: u64,
    is_tombstone: bool,
    began_us: Micros,
    /// The offset, if the update was acknowledged. It is negative if librdkafka inferred the acknowledgement from the
    /// response to a later batch.
    offset: Option<i64>,
}

impl HistoryEvent for KeyUpdate {
    const KIND: &str = "update";
}

/// The result of reading one replica from its start up to the offset `end`.
#[derive(Default, Serialize, Deserialize)]
struct TableSnapshot {
    via: Node,
    began_us: Micros,
    end: i64,
    /// How many records were read. Fewer than `end` means that the log has been compacted.
    records: i64,
    /// Each key that has a value, with the number of its last update.
    values: Vec<(u32, u64)>,
}

impl HistoryEvent for TableSnapshot {
    const KIND: &str = "table";
}

/// Records each update in the history when librdkafka reports its delivery.
struct UpdateRecorder(Arc<Run>);

impl ClientContext for UpdateRecorder {}

impl ProducerContext for UpdateRecorder {
    type DeliveryOpaque = Box<KeyUpdate>;

    fn delivery(&self, result: &DeliveryResult<'_>, update: Box<KeyUpdate>) {
        self.0.history.end(update.number, &KeyUpdate { offset: result.as_ref().ok().map(Message::offset), ..*update });
    }
}

fn start(run: &Arc<Run>) {
    run.spawn_client("updater", |run| {
        admin::create_topic(run, &TOPIC)?;
        update_keys(run)
    });
    run.spawn_client("table-reader", |run| {
        for node in run.setup.node_ids().cycle().take_while(|_| run.is_under_load()) {
            record_table(run, node);
            sleep(Duration::from_millis(300));
        }
        Ok(())
    });
}

fn finish(run: &Run) -> Result<()> {
    for node in run.setup.node_ids() {
        record_table(run, node);
    }
    Ok(())
}

/// Reads a node's replica and records it. A failed read is ignored, since the node may be down or have no replica.
fn record_table(run: &Run, node: Node) {
    if let Ok(table) = read_table(run, node) {
        run.history.record(&table);
    }
}

/// Sets and deletes random keys until the load ends. Low keys change often, and high ones seldom.
fn update_keys(run: &Arc<Run>) -> Result<()> {
    while run.is_under_load() {
        let client: BaseProducer<_> =
            producer::config(run, "updater").create_with_context(UpdateRecorder(run.clone()))?;
        while run.is_under_load() && client.client().fatal_error().is_none() {
            let key = fastrand::u32(..=fastrand::u32(..KEYS));
            let number = run.next_value();
            let is_tombstone = fastrand::u8(..3) == 0;
            let update = Box::new(KeyUpdate { key, number, is_tombstone, began_us: run.history.now(), offset: None });
            run.history.begin(number, &*update);
            let key = key.to_string();
            let value = number.to_string();
            let record = BaseRecord::with_opaque_to(TOPIC.name, update).key(&key);
            // An update that the client library refuses never ends, and so is recorded with an unknown outcome.
            let _ = client.send(if is_tombstone { record } else { record.payload(&value) });
            client.poll(Duration::from_millis(20));
        }
        producer::close(run, &client)?;
    }
    Ok(())
}

/// Fetches the whole partition from the node `via`, keeping the last value of each key.
fn read_table(run: &Run, via: Node) -> Result<TableSnapshot> {
    let mut socket = NodeSocket::to(run, via);
    let mut values = BTreeMap::new();
    let mut table = TableSnapshot { via, began_us: run.history.now(), ..TableSnapshot::default() };
    loop {
        let partitions = vec![FetchPartition::default().with_fetch_offset(table.end).with_partition_max_bytes(1 << 20)];
        let topics = vec![FetchTopic::default().with_topic(protocol_string(TOPIC.name)).with_partitions(partitions)];
        let response = socket.call(&FetchRequest::default().with_topics(topics), 12)?;
        let partition = response.responses.into_iter().flat_map(|topic| topic.partitions).next();
        let records = partition.filter(|partition| partition.error_code == 0).and_then(|partition| partition.records);
        let mut bytes = records.context("the node did not serve the partition")?;
        let from = table.end;
        let batches = RecordBatchDecoder::decode_all(&mut bytes)?;
        for record in batches.into_iter().flat_map(|batch| batch.records).filter(|record| record.offset >= from) {
            let key = parse_number(record.key.as_deref()).context("a key is not a number")?;
            values.insert(key, parse_number(record.value.as_deref()));
            table.end = record.offset + 1;
            table.records += 1;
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

fn check(parsed: &ParsedHistory, findings: &mut Findings) -> Result<()> {
    let mut updates = parsed.history.entries::<KeyUpdate>()?;
    let tables = parsed.history.entries::<TableSnapshot>()?;
    let compacted = tables.iter().filter(|table| table.records < table.end).count();
    findings.require("readings of a compacted log", compacted, (parsed.setup.seconds >= SECONDS_TO_COMPACT).into());
    updates.sort_by_key(|update| update.number);
    let mut remaining_updates = updates.iter().peekable();
    let mut last_update_by_key = BTreeMap::new();
    for table in &tables {
        while let Some(update) = remaining_updates.next_if(|update| update.began_us <= table.at) {
            last_update_by_key.insert(update.key, update);
        }
        let values = BTreeMap::from_iter(table.values.iter().copied());
        // Only a key's last update is sure to survive compaction, and only if it is committed and the read got that
        // far.
        for update in last_update_by_key.values() {
            let was_reached = update.offset.is_some_and(|offset| (0..table.end).contains(&offset));
            if parsed.setup.acks == Acks::All && was_reached {
                check_key(table, update, values.get(&update.key).copied(), findings);
            }
        }
    }
    Ok(())
}

/// Compares the value that a read `found` for a key with the key's last `update`.
fn check_key(
    table: &HistoryEntry<TableSnapshot>,
    update: &HistoryEntry<KeyUpdate>,
    found: Option<u64>,
    findings: &mut Findings,
) {
    let KeyUpdate { key, number, is_tombstone, .. } = &**update;
    let via = table.via;
    let lines = [update.line, table.line];
    match found {
        None if !is_tombstone => {
            findings.add(&LOST_KEY, format!("node {via} lacks key {key}, set by update {number}"), lines)
        }
        // The tombstone may have been removed before this slow read got to it.
        Some(_) if *is_tombstone && table.at.saturating_sub(table.began_us) > TOMBSTONE_RETENTION_US => {}
        Some(old) if old != *number => {
            findings.add(&STALE_KEY, format!("node {via} has update {old} for key {key}, and not {number}"), lines)
        }
        _ => {}
    }
}
