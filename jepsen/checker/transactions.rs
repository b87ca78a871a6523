//! What a transaction may read, and that it commits as a whole. Writes of different ones may interleave, as in Kafka.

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

/// For each transaction, those that it has read from, with the send and the poll that show it.
type ReadGraph = BTreeMap<u64, BTreeMap<u64, [LineNumber; 2]>>;

pub fn check(case: &ParsedHistory, findings: &mut Findings) {
    let mut reads = ReadGraph::new();
    for (poll, sent) in case.polled().filter_map(|(poll, _, value)| Some((poll, case.send_of(value)?))) {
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
    if case.is_complete {
        check_atomicity(case, findings);
    }
}

/// At least one, if there is any: a depth-first search, which closes a cycle whenever it meets its own path.
fn find_cycles(reads: &ReadGraph) -> Vec<Vec<u64>> {
    let sources = |reader: u64| reads.get(&reader).into_iter().flat_map(BTreeMap::keys).copied();
    let (mut visited, mut cycles) = (BTreeSet::new(), Vec::new());
    for &start in reads.keys() {
        let mut path = Vec::from_iter(visited.insert(start).then(|| (start, sources(start))));
        while let Some((_, unexplored)) = path.last_mut() {
            match unexplored.next() {
                None => drop(path.pop()),
                Some(next) if visited.insert(next) => path.push((next, sources(next))),
                Some(next) => {
                    let cycle = path.iter().map(|(id, _)| *id).skip_while(|id| *id != next);
                    cycles.extend(Some(Vec::from_iter(cycle)).filter(|cycle| !cycle.is_empty()));
                }
            }
        }
    }
    cycles
}

fn check_atomicity(case: &ParsedHistory, findings: &mut Findings) {
    let at_end = case.polled_by(ReadMode::Final);
    let at_end: BTreeMap<u64, LineNumber> = at_end.map(|(poll, _, value)| (value, poll.line)).collect();
    let present: BTreeMap<u64, (u64, LineNumber)> =
        at_end.iter().filter_map(|(value, line)| Some((case.send_of(*value)?.transaction?, (*value, *line)))).collect();
    for sent in case.acknowledged().filter(|sent| !at_end.contains_key(&sent.value)) {
        if let Some((id, (other, line))) = sent.transaction.and_then(|id| present.get_key_value(&id)) {
            findings.add(
                &TORN_TRANSACTION,
                format!("of transaction {id}, {other} is there and {} is not", sent.value),
                [sent.line, *line],
            );
        }
    }
}
