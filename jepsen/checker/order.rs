//! Checks that each client moves forwards through a partition, and that a consumer skips no record. A gap in the
//! offsets that holds no committed record is not a skip.
//!
//! Each anomaly has a second form, whose name begins with `int-` (internal), for when it occurs within one poll or one
//! transaction.

use std::collections::BTreeMap;

use super::{Anomaly, AnomalyCause, Findings, ParsedHistory};
use crate::clients::ReadMode;
use crate::history::OperationOutcome;

const POLL_SKIP: [Anomaly; 2] =
    anomaly_pair("poll-skip", "int-poll-skip", "A consumer jumped over a committed record.", AnomalyCause::Loss);
const NONMONOTONIC_POLL: [Anomaly; 2] = anomaly_pair(
    "nonmonotonic-poll",
    "int-nonmonotonic-poll",
    "A consumer was given an offset that is not after its previous one.",
    AnomalyCause::Loss,
);
const NONMONOTONIC_SEND: [Anomaly; 2] = anomaly_pair(
    "nonmonotonic-send",
    "int-nonmonotonic-send",
    "A producer's later record landed before its earlier one.",
    AnomalyCause::Retry,
);

/// Makes an anomaly's two forms: between polls or transactions at index 0, and within one at index 1.
const fn anomaly_pair(
    between: &'static str,
    within: &'static str,
    meaning: &'static str,
    cause: AnomalyCause,
) -> [Anomaly; 2] {
    [Anomaly { name: between, meaning, cause }, Anomaly { name: within, meaning, cause }]
}

pub fn check(parsed: &ParsedHistory, findings: &mut Findings) {
    check_polls(parsed, findings);
    check_sends(parsed, findings);
}

fn check_polls(parsed: &ParsedHistory, findings: &mut Findings) {
    let mut committed = BTreeMap::new();
    for (poll, offset, value) in parsed.polled() {
        if parsed.send_of(value).is_some_and(|sent| parsed.outcome(sent) != OperationOutcome::Failed) {
            committed.entry((&poll.partition, offset)).or_insert(poll.line);
        }
    }
    let mut positions = BTreeMap::new();
    for (poll, offset, _) in parsed.polled() {
        let client = &poll.client;
        let partition = &poll.partition;
        let Some((previous, line)) = positions.insert((client, partition), (offset, poll.line)) else { continue };
        // A rebalance may move a group member's position between two polls.
        if line != poll.line && poll.reading == ReadMode::Subscribed {
            continue;
        }
        let is_internal = line == poll.line;
        let form = usize::from(is_internal);
        let text = || format!("{client} went from offset {previous} to {offset} of {partition}");
        if offset <= previous {
            findings.add(&NONMONOTONIC_POLL[form], text(), [line, poll.line]);
        } else if let Some(((_, skipped), proof)) =
            committed.range((partition, previous + 1)..(partition, offset)).next()
        {
            findings.add(&POLL_SKIP[form], format!("{}, past {skipped}", text()), [line, poll.line, *proof]);
        }
    }
}

fn check_sends(parsed: &ParsedHistory, findings: &mut Findings) {
    let mut sends_with_offsets: Vec<_> = parsed.sends.iter().filter_map(|sent| Some((sent, sent.offset?))).collect();
    // Each client sends its values in rising order, so this is the order in which they were sent.
    sends_with_offsets.sort_by_key(|(sent, _)| sent.value);
    let mut positions = BTreeMap::new();
    for (sent, offset) in sends_with_offsets {
        let client = &sent.client;
        let partition = &sent.partition;
        if let Some((earlier, previous)) = positions.insert((client, partition), (sent, offset))
            && offset <= previous
        {
            let is_internal = sent.transaction.is_some() && sent.transaction == earlier.transaction;
            let form = usize::from(is_internal);
            let text = format!("{client} wrote offset {previous} of {partition}, and then offset {offset}");
            findings.add(&NONMONOTONIC_SEND[form], text, [earlier.line, sent.line]);
        }
    }
}
