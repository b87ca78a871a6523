//! Checks that a share group with ordering by key is given each key's records in offset order, across failovers too.

use std::collections::BTreeMap;

use super::group_history::{GroupHistory, RecordId, committed_records};
use crate::checker::{Anomaly, AnomalyCause, Findings, ParsedHistory};
use crate::clients::share_session::Delivery;
use crate::history::{HistoryEntry, LineNumber, Micros};

const KEY_SKIP: Anomaly = Anomaly {
    name: "key-skip",
    meaning: "A record was delivered while an earlier record of its key was neither accepted nor dead-lettered.",
    cause: AnomalyCause::Loss,
};
const KEY_REGRESSION: Anomaly = Anomaly {
    name: "key-regression",
    meaning: "A record was delivered to a fetch that was sent after a later record of its key had been delivered.",
    cause: AnomalyCause::StaleLeader,
};

/// A key within one partition.
type PartitionKey<'a> = (&'a str, u8);

pub fn check(parsed: &ParsedHistory, history: &GroupHistory, findings: &mut Findings) {
    check_no_key_goes_back(parsed, history, findings);
    // Only a complete history has the final read and the dead letters.
    if parsed.is_complete {
        check_no_record_is_overtaken(parsed, history, findings);
    }
}

fn key_of<'a>(parsed: &ParsedHistory, record: RecordId<'a>, value: u64) -> Option<PartitionKey<'a>> {
    Some((record.partition, parsed.send_of(value)?.key?))
}

fn check_no_key_goes_back(parsed: &ParsedHistory, history: &GroupHistory, findings: &mut Findings) {
    // For each key, the deliveries that raised its highest offset, which are in order of both time and offset.
    let mut advances = BTreeMap::<PartitionKey<'_>, Vec<(i64, &HistoryEntry<Delivery>)>>::new();
    for (delivery, record, value) in history.delivered() {
        let Some(key) = key_of(parsed, record, value) else { continue };
        let advances = advances.entry(key).or_default();
        let answered_before_this_was_sent = advances.partition_point(|(_, other)| other.at < delivery.began_us);
        if let Some((highest, other)) = advances[..answered_before_this_was_sent].last()
            && *highest > record.offset
        {
            let text = format!("the key {} went from offset {highest} back to {record}", key.1);
            findings.add(&KEY_REGRESSION, text, [other.line, delivery.line]);
        }
        if advances.last().is_none_or(|(highest, _)| *highest < record.offset) {
            advances.push((record.offset, delivery));
        }
    }
}

/// Among the records of a key so far, the one that was certainly unfinished for longest.
#[derive(Clone, Copy)]
struct Blocker {
    offset: i64,
    unfinished_until: Micros,
    /// The poll of the final read that returned the record.
    line: LineNumber,
}

fn check_no_record_is_overtaken(parsed: &ParsedHistory, history: &GroupHistory, findings: &mut Findings) {
    let finish_times = history.earliest_finish_times();
    let mut first_deliveries = BTreeMap::new();
    for (delivery, record, _) in history.delivered() {
        first_deliveries.entry(record).or_insert(delivery);
    }
    let mut blockers = BTreeMap::<PartitionKey<'_>, Blocker>::new();
    for (record, committed) in committed_records(parsed) {
        let Some(key) = key_of(parsed, record, committed.value) else { continue };
        let blocker = blockers.get(&key).copied();
        if let Some((blocker, delivery)) = blocker.zip(first_deliveries.get(&record))
            && delivery.at < blocker.unfinished_until
        {
            let text = format!("{record} overtook offset {}, which also has the key {}", blocker.offset, key.1);
            findings.add(&KEY_SKIP, text, [delivery.line, blocker.line]);
        }
        let unfinished_until = finish_times.get(&record).copied().unwrap_or(Micros::MAX);
        if blocker.is_none_or(|blocker| blocker.unfinished_until < unfinished_until) {
            blockers.insert(key, Blocker { offset: record.offset, unfinished_until, line: committed.line });
        }
    }
}
