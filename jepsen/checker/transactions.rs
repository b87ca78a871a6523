//! Checks that a transaction reads only committed writes of other transactions, and that it commits atomically. The
//! writes of different transactions may interleave, as Kafka allows.

use std::collections::{BTreeMap, BTreeSet};

use super::{Anomaly, AnomalyCause, Findings, ParsedHistory};
use crate::clients::ReadMode;
use crate::history::LineNumber;
use crate::setup::join;

const PRECOMMITTED_READ: Anomaly = Anomaly {
    name: "precommitted-read",
    meaning: "A transaction was shown a value that it had sent itself.",
    cause: AnomalyCause::Bug,
};
const READ_CYCLE: Anomaly = Anomaly {
    name: "G1c",
    meaning: "Transactions have read each other's writes in a cycle.",
    cause: AnomalyCause::Bug,
};
const TORN_TRANSACTION: Anomaly = Anomaly {
    name: "torn-transaction",
    meaning: "Some of a transaction's values are there at the end, and some are not.",
    cause: AnomalyCause::Loss,
};

/// For each transaction, the transactions whose writes it has read, each with the send and the poll that show it.
type ReadGraph = BTreeMap<u64, BTreeMap<u64, [LineNumber; 2]>>;

pub fn check(parsed: &ParsedHistory, findings: &mut Findings) {
    let mut reads = ReadGraph::new();
    for (poll, sent) in parsed.polled().filter_map(|(poll, _, value)| Some((poll, parsed.send_of(value)?))) {
        let (Some(reader), Some(writer)) = (poll.transaction, sent.transaction) else { continue };
        if reader == writer {
            findings.add(
                &PRECOMMITTED_READ,
                format!("transaction {reader} read its own {}", sent.value),
                [sent.line, poll.line],
            );
        } else {
            reads.entry(reader).or_default().entry(writer).or_insert([sent.line, poll.line]);
        }
    }
    for cycle in find_cycles(&reads) {
        let lines = cycle.iter().zip(cycle.iter().cycle().skip(1)).flat_map(|(reader, writer)| reads[reader][writer]);
        findings.add(&READ_CYCLE, format!("each of the transactions {} read from the next", join(&cycle, ", ")), lines);
    }
    if parsed.is_complete {
        check_atomicity(parsed, findings);
    }
}

/// Returns at least one cycle if the graph has any. This is a depth-first search, which reports a cycle whenever it
/// reaches a transaction on its current path.
fn find_cycles(reads: &ReadGraph) -> Vec<Vec<u64>> {
    let sources = |reader: u64| reads.get(&reader).into_iter().flat_map(BTreeMap::keys).copied();
    let mut visited = BTreeSet::new();
    let mut cycles = Vec::new();
    for &start in reads.keys() {
        if !visited.insert(start) {
            continue;
        }
        let mut path = vec![(start, sources(start))];
        while let Some((_, unexplored)) = path.last_mut() {
            let Some(next) = unexplored.next() else {
                path.pop();
                continue;
            };
            if visited.insert(next) {
                path.push((next, sources(next)));
            } else if let Some(cycle_start) = path.iter().position(|(id, _)| *id == next) {
                cycles.push(path[cycle_start..].iter().map(|(id, _)| *id).collect());
            }
        }
    }
    cycles
}

/// Finds transactions of which the final read has some acknowledged values and lacks others.
fn check_atomicity(parsed: &ParsedHistory, findings: &mut Findings) {
    let final_records = parsed.polled_by(ReadMode::Final);
    let at_end: BTreeMap<u64, LineNumber> = final_records.map(|(poll, _, value)| (value, poll.line)).collect();
    // For each transaction in the final read, one of its values and the poll that returned it.
    let present: BTreeMap<u64, (u64, LineNumber)> = at_end
        .iter()
        .filter_map(|(value, line)| Some((parsed.send_of(*value)?.transaction?, (*value, *line))))
        .collect();
    for sent in parsed.acknowledged().filter(|sent| !at_end.contains_key(&sent.value)) {
        if let Some((id, (other, line))) = sent.transaction.and_then(|id| present.get_key_value(&id)) {
            findings.add(
                &TORN_TRANSACTION,
                format!("of transaction {id}, {other} is there and {} is not", sent.value),
                [sent.line, *line],
            );
        }
    }
}
