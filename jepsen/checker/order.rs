//! Each client moves forwards through a partition, and a consumer leaves nothing out. A gap in the offsets is no skip.
//!
//! The names that begin with `int-` are for the same thing within one poll or transaction.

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

const fn anomaly_pair(
    between: &'static str,
    within: &'static str,
    meaning: &'static str,
    cause: AnomalyCause,
) -> [Anomaly; 2] {
    [Anomaly { name: between, meaning, cause }, Anomaly { name: within, meaning, cause }]
}

pub fn check(case: &ParsedHistory, findings: &mut Findings) {
    check_polls(case, findings);
    check_sends(case, findings);
}

fn check_polls(case: &ParsedHistory, findings: &mut Findings) {
    let mut committed = BTreeMap::new();
    for (poll, offset, value) in case.polled() {
        if case.send_of(value).is_some_and(|sent| case.outcome(sent) != OperationOutcome::Failed) {
            committed.entry((&poll.partition, offset)).or_insert(poll.line);
        }
    }
    let mut positions = BTreeMap::new();
    for (poll, offset, _) in case.polled() {
        let (client, partition) = (&poll.client, &poll.partition);
        let Some((previous, line)) = positions.insert((client, partition), (offset, poll.line)) else { continue };
        if line != poll.line && poll.reading == ReadMode::Subscribed {
            continue;
        }
        let (which, text) = (usize::from(line == poll.line), || {
            format!("{client} went from offset {previous} to {offset} of {partition}")
        });
        if offset <= previous {
            findings.add(&NONMONOTONIC_POLL[which], text(), [line, poll.line]);
        } else if let Some(((_, skipped), proof)) =
            committed.range((partition, previous + 1)..(partition, offset)).next()
        {
            findings.add(&POLL_SKIP[which], format!("{}, past {skipped}", text()), [line, poll.line, *proof]);
        }
    }
}

fn check_sends(case: &ParsedHistory, findings: &mut Findings) {
    let mut placed: Vec<_> = case.sends.iter().filter_map(|sent| Some((sent, sent.offset?))).collect();
    placed.sort_by_key(|(sent, _)| sent.value);
    let mut positions = BTreeMap::new();
    for (sent, offset) in placed {
        let (client, partition) = (&sent.client, &sent.partition);
        if let Some((earlier, previous)) =
            positions.insert((client, partition), (sent, offset)).filter(|(_, previous)| offset <= *previous)
        {
            let which = usize::from(sent.transaction.is_some() && sent.transaction == earlier.transaction);
            let text = format!("{client} wrote offset {previous} of {partition}, and then offset {offset}");
            findings.add(&NONMONOTONIC_SEND[which], text, [earlier.line, sent.line]);
        }
    }
}
