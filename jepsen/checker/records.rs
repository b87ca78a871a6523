//! Checks that each value is at one offset, each offset holds one value, each value read was sent, and no committed
//! value is lost.

use std::collections::BTreeMap;

use super::{Anomaly, AnomalyCause, Findings, ParsedHistory};
use crate::clients::ReadMode;
use crate::history::{LineNumber, OperationOutcome};

const INCONSISTENT_OFFSETS: Anomaly = Anomaly {
    name: "inconsistent-offsets",
    meaning: "One offset was seen with two values.",
    cause: AnomalyCause::Loss,
};
const DUPLICATE: Anomaly =
    Anomaly { name: "duplicate", meaning: "One value was seen at two offsets.", cause: AnomalyCause::Retry };
const LOST_WRITE: Anomaly = Anomaly {
    name: "lost-write",
    meaning: "A value that was acknowledged or shown is missing at the end, though the log has gone on past it.",
    cause: AnomalyCause::Loss,
};
const UNSEEN: Anomaly = Anomaly {
    name: "unseen",
    meaning: "The final read never got to a value that was acknowledged or shown: a lost tail, or a stuck partition.",
    cause: AnomalyCause::Loss,
};
const ABORTED_READ: Anomaly = Anomaly {
    name: "G1a",
    meaning: "A consumer was shown a value whose send or transaction had definitely failed.",
    cause: AnomalyCause::Bug,
};
const PHANTOM: Anomaly = Anomaly {
    name: "phantom",
    meaning: "A consumer was shown a value that nobody sent there.",
    cause: AnomalyCause::Bug,
};

/// The first line of the history that shows a value at an offset. A poll is preferred to a send, since a poll proves
/// that the record was committed.
#[derive(Clone, Copy)]
struct Observation {
    is_polled: bool,
    line: LineNumber,
}

/// Keyed by partition, offset and value.
type Observations<'a> = BTreeMap<(&'a str, i64, u64), Observation>;

pub fn check(parsed: &ParsedHistory, findings: &mut Findings) {
    let mut observations = Observations::new();
    for (poll, offset, value) in parsed.polled() {
        observations
            .entry((&poll.partition, offset, value))
            .or_insert(Observation { is_polled: true, line: poll.line });
    }
    check_polled_values_were_sent(parsed, &observations, findings);
    let sent = parsed.sends.iter().filter_map(|sent| Some(((&*sent.partition, sent.offset?, sent.value), sent.line)));
    let retried = parsed.retries.iter().map(|retry| ((&*retry.partition, retry.offset, retry.value), retry.line));
    for (key, line) in sent.chain(retried) {
        observations.entry(key).or_insert(Observation { is_polled: false, line });
    }
    for ((partition, offset), [(one, first), (other, second)]) in
        conflicts(&observations, |offset, value| (offset, value))
    {
        findings.add(
            &INCONSISTENT_OFFSETS,
            format!("offset {offset} of {partition} holds both {one} and {other}"),
            [first, second],
        );
    }
    for ((partition, value), [(one, first), (other, second)]) in
        conflicts(&observations, |offset, value| (value, offset))
    {
        findings.add(
            &DUPLICATE,
            format!("{value} is at both offset {one} and offset {other} of {partition}"),
            [first, second],
        );
    }
    if parsed.is_complete {
        check_nothing_is_lost(parsed, &observations, findings);
    }
}

/// Finds polled values that nobody sent to that partition, or whose send failed.
fn check_polled_values_were_sent(parsed: &ParsedHistory, polled: &Observations<'_>, findings: &mut Findings) {
    for (&(partition, offset, value), &Observation { line, .. }) in polled {
        let text = || format!("offset {offset} of {partition} holds {value}");
        match parsed.send_of(value).filter(|sent| sent.partition == partition) {
            Some(sent) if parsed.outcome(sent) == OperationOutcome::Failed => {
                findings.add(&ABORTED_READ, text(), [sent.line, line])
            }
            // If the history ends early, the value's send may not have been recorded yet.
            None if parsed.is_complete => findings.add(&PHANTOM, text(), [line]),
            _ => {}
        }
    }
}

/// Finds each key that was observed with several values in one partition. `split` decides whether the offset or the
/// record's value is the key. Returns the two observations with the strongest evidence, and an unpolled one first.
fn conflicts<'a, K: Ord, V: Copy>(
    observations: &Observations<'a>,
    split: impl Fn(i64, u64) -> (K, V),
) -> impl Iterator<Item = ((&'a str, K), [(V, LineNumber); 2])> {
    let mut by_key = BTreeMap::<_, Vec<_>>::new();
    for (&(partition, offset, value), &observation) in observations {
        let (key, observed) = split(offset, value);
        by_key.entry((partition, key)).or_default().push((observed, observation));
    }
    by_key.into_iter().filter_map(|(key, mut observed_values)| {
        observed_values.sort_by_key(|(_, observation)| (observation.is_polled, observation.line));
        Some((key, observed_values.last_chunk::<2>()?.map(|(observed, observation)| (observed, observation.line))))
    })
}

/// Finds values that were acknowledged or polled, and are missing from the final read.
fn check_nothing_is_lost(parsed: &ParsedHistory, observations: &Observations<'_>, findings: &mut Findings) {
    let mut expected = BTreeMap::new();
    for sent in parsed.sends.iter().filter(|sent| parsed.outcome(sent) == OperationOutcome::Ok) {
        expected.insert((sent.partition.as_str(), sent.value), (sent.offset, sent.line));
    }
    for (&(partition, offset, value), observation) in
        observations.iter().filter(|(_, observation)| observation.is_polled)
    {
        let send = parsed.send_of(value).filter(|sent| sent.partition == partition);
        if send.is_some_and(|sent| parsed.outcome(sent) != OperationOutcome::Failed) {
            expected.insert((partition, value), (Some(offset), observation.line));
        }
    }
    let mut at_end = BTreeMap::<&str, BTreeMap<i64, LineNumber>>::new();
    for (poll, offset, value) in parsed.polled_by(ReadMode::Final) {
        expected.remove(&(&poll.partition, value));
        at_end.entry(&poll.partition).or_default().insert(offset, poll.line);
    }
    for ((partition, value), (offset, line)) in expected {
        let record_at_or_after = offset.and_then(|offset| at_end.get(partition)?.range(offset..).next());
        if let (Some(offset), Some((_, later))) = (offset, record_at_or_after) {
            findings.add(&LOST_WRITE, format!("{value} was at offset {offset} of {partition}"), [line, *later]);
        } else {
            findings.add(&UNSEEN, format!("{value} is not in what could be read of {partition}"), [line]);
        }
    }
}
